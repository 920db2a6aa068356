//! The open calls on one connection, by id. A place is reused without an allocation.

use super::call::{Call, Stop};
use super::completions::CallId;
use crate::task::Task;

/// Records in the status block need ids below 2⁶⁰.
const SERIALS: u32 = (1 << 28) - 1;
/// An empty table that is larger than this gives its memory back.
const KEPT_PLACES: usize = 1 << 14;

pub(super) struct OpenCall {
    pub call: Call,
    /// Why it has been told to stop.
    pub stop: Option<Stop>,
    pub is_revoked: bool,
    /// It has been told to stop while a job above it runs, so its grace has not begun.
    pub is_paused: bool,
    /// Its caller has had an error in its place, or waits no longer.
    pub is_unattended: bool,
    /// It is a pool's job that waits without a thread.
    pub is_suspended: bool,
}

#[derive(Default)]
pub(super) struct CallTable {
    /// A vacant place keeps an empty call, to be filled where it stands: a move stalls the CPU.
    places: Vec<(Option<CallId>, OpenCall)>,
    /// The vacant places. The last is used first, while it is still in the cache.
    vacant: Vec<u32>,
    serial: u32,
}

impl CallTable {
    #[inline]
    pub fn len(&self) -> usize {
        self.places.len() - self.vacant.len()
    }

    /// A new id, for the next [`Self::insert`]. One that is not inserted is simply never used.
    #[inline(always)]
    pub fn next_id(&mut self) -> CallId {
        self.serial = if self.serial == SERIALS { 1 } else { self.serial + 1 };
        let place = self.vacant.last().map_or(self.places.len() as u32, |&place| place);
        CallId(u64::from(self.serial) << 32 | u64::from(place))
    }

    /// Returns an empty call, for the caller to fill in.
    #[inline(always)]
    pub fn insert(&mut self, id: CallId, task: &'static Task) -> &mut Call {
        let at = self.vacant.pop().map_or_else(|| self.add_place(task), |at| at as usize);
        let (place, open) = &mut self.places[at];
        (*place, open.stop, open.is_revoked, open.is_unattended) = (Some(id), None, false, false);
        open.is_suspended = false;
        &mut open.call
    }

    #[inline(never)]
    fn add_place(&mut self, task: &'static Task) -> usize {
        let call = Call::blank(task);
        self.places.push((
            None,
            OpenCall {
                call,
                stop: None,
                is_revoked: false,
                is_paused: false,
                is_unattended: false,
                is_suspended: false,
            },
        ));
        self.places.len() - 1
    }

    #[inline(always)]
    pub fn get(&mut self, id: CallId) -> Option<&mut OpenCall> {
        let (place, open) = self.places.get_mut(id.0 as u32 as usize)?;
        (*place == Some(id)).then_some(open)
    }

    /// Lets `end` have the call, and then drops what is left of it.
    #[inline(always)]
    pub fn remove<R>(&mut self, id: CallId, end: impl FnOnce(&mut OpenCall) -> R) -> Option<R> {
        let (place, open) = self.places.get_mut(id.0 as u32 as usize)?;
        place.take_if(|it| *it == id)?;
        let result = end(open);
        open.call.clear();
        self.vacant.push(id.0 as u32);
        if self.vacant.len() > KEPT_PLACES && self.len() == 0 {
            (self.places, self.vacant) = (Vec::new(), Vec::new());
        }
        Some(result)
    }

    pub fn calls(&self) -> impl Iterator<Item = &OpenCall> {
        self.places.iter().filter(|place| place.0.is_some()).map(|place| &place.1)
    }

    /// The ids of the `chosen` calls, oldest first.
    pub fn ids(&self, mut chosen: impl FnMut(&OpenCall) -> bool) -> Vec<CallId> {
        let mut ids: Vec<_> =
            self.places.iter().filter_map(|(id, open)| id.filter(|_| chosen(open))).collect();
        ids.sort_unstable();
        ids
    }
}

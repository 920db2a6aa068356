//! The calls that this process has made to one peer.

use std::collections::BTreeSet;
use std::task::Waker;
use std::time::Instant;

use ringleader_shm::frame::Payload;
use slab::Slab;

use super::{Peer, Stop};
use crate::task::{Options, Task};
use crate::{Error, Result};

/// A serial number in the high half, so that a late frame cannot name a newer call, and a place in
/// the table in the low half.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct CallId(pub u64);

impl CallId {
    /// In a revocation: whichever item of a pipeline is running.
    pub const ANY_ITEM: Self = Self(1 << 62);

    /// Whether it is the note for an item of a pipeline, and no call.
    pub fn is_item(self) -> bool {
        self.0 >> 62 == 1
    }

    #[inline]
    fn index(self) -> usize {
        self.0 as u32 as usize
    }
}

/// A call's encoded result, or its error.
pub(crate) type Outcome = Result<Payload>;

/// Who gets the outcome of a call.
pub(crate) enum Receiver {
    /// It is kept until the caller takes it.
    Caller(Option<Waker>),
    /// Nobody; a failure is logged.
    Log,
    /// Nobody any more. The service thread watches for it, to free what it holds.
    Abandoned,
    /// It is called with no lock held.
    Callback(Box<dyn FnOnce(Outcome) + Send>),
    /// One of the node's busy pools, with a number of its choice.
    Sink(SinkId, u64),
}

/// A place in [`Node::busy_pools`](super::Node::busy_pools).
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct SinkId(pub usize);

/// Takes outcomes as they come, and may move a job that never started to another peer.
pub(crate) trait Sink: Send + Sync {
    /// No peer's lock is held during this call.
    fn complete(&self, peer: &Peer, completions: Vec<Completion>);

    /// The cluster is shutting down: ends the jobs that are with no peer.
    fn close(&self);
}

pub(crate) struct Completion {
    /// The number in the call's [`Receiver::Sink`].
    pub token: u64,
    pub ending: Ending,
}

pub(crate) enum Ending {
    Finished(Outcome),
    /// The job never started, for this reason.
    Returned(Error),
}

impl Ending {
    #[inline]
    pub fn into_outcome(self) -> Outcome {
        match self {
            Self::Finished(outcome) => outcome,
            Self::Returned(error) => Err(error),
        }
    }
}

/// A call that has not been answered.
pub(super) struct Open {
    pub task: &'static Task,
    pub depth: u16,
    pub receiver: Receiver,
    pub options: Option<Box<Options>>,
    /// Why it was told to stop, and when its grace ends.
    pub stop: Option<Box<(Stop, Option<Instant>)>>,
}

enum Stage {
    Open(Open),
    Done(Outcome),
}

#[derive(Default)]
pub(super) struct Calls {
    table: Slab<(CallId, Stage)>,
    serial: u32,
    open: usize,
    /// How many of those have each depth above zero. Empty if none ever had.
    nested: Vec<usize>,
    /// The open calls that have a time limit or a grace.
    pub timed: BTreeSet<CallId>,
}

impl Calls {
    #[inline]
    pub fn open_count(&self) -> usize {
        self.open
    }

    /// How many open calls have this depth.
    pub fn open_at(&self, depth: u16) -> usize {
        match depth {
            0 => self.open - self.nested.iter().sum::<usize>(),
            _ => self.nested.get(usize::from(depth)).copied().unwrap_or(0),
        }
    }

    #[inline]
    pub fn has_nested(&self) -> bool {
        !self.nested.is_empty()
    }

    #[inline]
    fn count_closed(&mut self, depth: u16) {
        self.open -= 1;
        if depth > 0 {
            self.nested[usize::from(depth)] -= 1;
        }
    }

    /// Whether so many calls are open that frames come and go in runs.
    #[inline]
    pub fn is_streaming(&self) -> bool {
        self.open >= 32
    }

    /// The id that the next [`Self::insert`] will use.
    #[inline]
    pub fn next_id(&self) -> CallId {
        CallId(u64::from(self.serial + 1) << 32 | self.table.vacant_key() as u64)
    }

    #[inline(always)]
    pub fn insert(&mut self, call: Open) {
        if let depth @ 1.. = usize::from(call.depth) {
            self.nested.resize(self.nested.len().max(depth + 1), 0);
            self.nested[depth] += 1;
        }
        self.table.insert((self.next_id(), Stage::Open(call)));
        self.skip_id();
        self.open += 1;
    }

    #[inline(always)]
    pub fn skip_id(&mut self) {
        // Notes need ids below 2⁶³, and pipelines use the upper half of those.
        self.serial = (self.serial + 1) % (1 << 29);
    }

    #[inline]
    fn stage(&mut self, id: CallId) -> Option<&mut Stage> {
        self.table.get_mut(id.index()).filter(|entry| entry.0 == id).map(|entry| &mut entry.1)
    }

    #[inline]
    pub fn get_open(&mut self, id: CallId) -> Option<&mut Open> {
        match self.stage(id)? {
            Stage::Open(call) => Some(call),
            Stage::Done(_) => None,
        }
    }

    /// The open calls, oldest first.
    pub fn open_ids(&self) -> Vec<CallId> {
        let open = self.table.iter().filter(|(_, entry)| matches!(entry.1, Stage::Open(_)));
        let mut ids: Vec<_> = open.map(|(_, entry)| entry.0).collect();
        ids.sort_unstable();
        ids
    }

    /// Marks a call as answered. [`Self::keep`] or [`Self::take`] must follow.
    #[inline]
    pub fn close(&mut self, id: CallId) -> Option<Open> {
        let stage = self.stage(id).filter(|stage| matches!(stage, Stage::Open(_)))?;
        let Stage::Open(call) = std::mem::replace(stage, Stage::Done(Ok(Payload::default())))
        else {
            return None;
        };
        self.count_closed(call.depth);
        if call.options.is_some() || call.stop.is_some() {
            self.timed.remove(&id);
        }
        Some(call)
    }

    /// Removes an open call that has no options, was not stopped, and has a receiver that `fits`.
    /// Nothing but that receiver cares about its end.
    #[inline]
    pub fn remove_if_plain(
        &mut self,
        id: CallId,
        fits: impl Fn(&Receiver) -> bool,
    ) -> Option<Receiver> {
        let is_plain = |call: &&mut Open| {
            call.options.is_none() && call.stop.is_none() && fits(&call.receiver)
        };
        let call = self.get_open(id).filter(is_plain)?;
        let (receiver, depth) = (std::mem::replace(&mut call.receiver, Receiver::Log), call.depth);
        self.table.remove(id.index());
        self.count_closed(depth);
        Some(receiver)
    }

    #[inline]
    pub fn keep(&mut self, id: CallId, outcome: Outcome) {
        self.table[id.index()].1 = Stage::Done(outcome);
    }

    /// Removes a call if it has been answered.
    #[inline]
    pub fn take(&mut self, id: CallId) -> Option<Outcome> {
        self.stage(id).filter(|stage| matches!(stage, Stage::Done(_)))?;
        let (_, Stage::Done(outcome)) = self.table.remove(id.index()) else { return None };
        if self.table.is_empty() && self.table.capacity() > 1 << 14 {
            self.table = Slab::new();
        }
        Some(outcome)
    }
}

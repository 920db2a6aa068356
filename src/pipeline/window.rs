//! The items that are in a pipeline, from their sending until their last result is received.

use std::collections::BTreeMap;
use std::time::Duration;

use ringleader_shm::sys::monotonic_nanos;

use super::stage::position::Position;
use crate::base::latency::Timings;
use crate::base::slot_queue::{Reusable, SlotQueue};

/// With more items than this in flight, only one in so many is timed.
const STRIDE: u64 = 32;

/// When an item was sent.
#[derive(Clone, Copy, Default)]
pub(super) struct Stamp {
    nanos: u64,
    /// How many items it stands for, or zero if it is not timed.
    weight: u64,
}

impl Stamp {
    /// Its item has come out now.
    #[inline(always)]
    fn record_in(self, timings: &mut Timings) {
        if self.weight > 0 {
            let time = Duration::from_nanos(monotonic_nanos().saturating_sub(self.nanos));
            timings.record_many(time, self.weight);
        }
    }
}

impl Reusable for Option<Stamp> {
    #[inline(always)]
    fn clear(&mut self) {
        *self = None;
    }
}

pub(super) struct Window {
    /// The most items in flight.
    pub limit: usize,
    /// The items that are open, or whose results have not all been taken.
    pub in_flight: usize,
    /// From the first item whose results have not all come. `None` for those whose have.
    open: SlotQueue<Option<Stamp>>,
    first: u64,
    /// How many parts of something have come, while some are missing.
    parts_in: BTreeMap<Position, u64>,
    pub finished: u64,
    pub timings: Timings,
}

impl Window {
    pub fn new(limit: usize) -> Self {
        let (open, parts_in, timings) = Default::default();
        Self { limit, in_flight: 0, open, first: 0, parts_in, finished: 0, timings }
    }

    #[inline]
    pub fn has_room(&self) -> bool {
        self.in_flight < self.limit
    }

    #[inline]
    pub fn expects_more(&self) -> bool {
        !self.open.is_empty()
    }

    /// For an item that is sent now, as the `nth`.
    #[inline]
    pub fn stamp(&self, nth: u64) -> Stamp {
        let weight = if self.in_flight < STRIDE as usize { 1 } else { STRIDE };
        let is_timed = weight == 1 || nth.is_multiple_of(STRIDE);
        if is_timed { Stamp { nanos: monotonic_nanos(), weight } } else { Stamp::default() }
    }

    /// Adds the next item.
    #[inline]
    pub fn open(&mut self, stamp: Stamp) {
        *self.open.push() = Some(stamp);
        self.in_flight += 1;
    }

    /// Notes that the envelope of a position has come out. Returns whether it is its item's last.
    #[inline(always)]
    pub fn arrive(&mut self, position: &mut Position) -> bool {
        while let Some(part) = position.parts.pop() {
            let count = self.parts_in.remove(position).unwrap_or(0) + 1;
            if count < part.count {
                self.parts_in.insert(position.clone(), count);
                return false;
            }
        }
        let Some(stamp) = self.close(position.item) else { return false };
        stamp.record_in(&mut self.timings);
        self.finished += 1;
        true
    }

    /// Notes that whole items have come out, if those are the oldest ones in their order.
    #[inline(always)]
    pub fn arrive_in_order(&mut self, items: impl ExactSizeIterator<Item = u64>) -> bool {
        let (count, end) = (items.len(), self.first + items.len() as u64);
        if count > self.open.len() || !items.eq(self.first..end) {
            return false;
        }
        self.open.drop_front(count, |it| it.iter().for_each(|it| it.record_in(&mut self.timings)));
        (self.first, self.finished) = (end, self.finished + count as u64);
        self.drop_closed();
        true
    }

    #[inline]
    pub fn close(&mut self, item: u64) -> Option<Stamp> {
        let stamp = self.open.get_mut(item.wrapping_sub(self.first) as usize)?.take();
        self.drop_closed();
        stamp
    }

    #[inline(always)]
    fn drop_closed(&mut self) {
        while let Some(None) = self.open.get(0) {
            self.open.drop_first();
            self.first += 1;
        }
    }

    pub fn first_open(&self) -> Option<u64> {
        self.expects_more().then_some(self.first)
    }
}

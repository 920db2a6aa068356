//! A queue whose elements are filled and emptied where they stand.
//!
//! To push a new value into a `VecDeque` is to write it field by field and then to copy it in wider
//! pieces, which stalls the CPU for longer than a small item takes otherwise.

use std::ops::{Index, IndexMut};

use ringleader_shm::prefetch_all;

/// How many slots ahead of either end are brought into the cache.
const AHEAD: usize = 8;

/// A value that can be made blank again, as its default is.
pub(crate) trait Reusable: Default {
    fn clear(&mut self);
}

#[derive(Default)]
pub(crate) struct SlotQueue<T> {
    /// Their number is a power of two, or zero. Those outside the queue are blank.
    slots: Vec<T>,
    first: usize,
    len: usize,
}

impl<T: Reusable> SlotQueue<T> {
    #[inline(always)]
    pub fn len(&self) -> usize {
        self.len
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    #[inline(always)]
    fn slot_of(&self, at: usize) -> usize {
        self.first.wrapping_add(at) & self.slots.len().wrapping_sub(1)
    }

    #[inline(always)]
    pub fn get(&self, at: usize) -> Option<&T> {
        (at < self.len).then(|| &self.slots[self.slot_of(at)])
    }

    #[inline(always)]
    pub fn get_mut(&mut self, at: usize) -> Option<&mut T> {
        let slot = self.slot_of(at);
        (at < self.len).then(|| &mut self.slots[slot])
    }

    /// Adds a blank one at the end.
    #[inline(always)]
    pub fn push(&mut self) -> &mut T {
        if self.len == self.slots.len() {
            self.grow();
        }
        let slot = self.slot_of(self.len);
        self.len += 1;
        if self.len > AHEAD {
            self.fetch(self.len + AHEAD);
        }
        &mut self.slots[slot]
    }

    /// Adds one for each of `sources`, which `fill` writes into a blank one.
    #[inline(always)]
    pub fn extend_from<S>(&mut self, mut sources: &mut [S], mut fill: impl FnMut(&mut T, &mut S)) {
        while self.len + sources.len() > self.slots.len() {
            self.grow();
        }
        while !sources.is_empty() {
            let start = self.slot_of(self.len);
            let (slots, run) = (&mut self.slots[start..], std::mem::take(&mut sources));
            let now;
            (now, sources) = run.split_at_mut(run.len().min(slots.len()));
            self.len += now.len();
            slots.iter_mut().zip(now).for_each(|(slot, source)| fill(slot, source));
        }
    }

    /// The first ones, as far as they lie side by side.
    #[inline(always)]
    pub fn front_mut(&mut self) -> &mut [T] {
        let rest = &mut self.slots[self.first..];
        let len = self.len.min(rest.len());
        &mut rest[..len]
    }

    /// Removes up to `count` from the front, once `last_use` has had each.
    #[inline(always)]
    pub fn drop_front(&mut self, mut count: usize, mut last_use: impl FnMut(&mut T)) {
        while count > 0 && self.len > 0 {
            let front = self.front_mut();
            let len = front.len().min(count);
            for slot in &mut front[..len] {
                last_use(slot);
                slot.clear();
            }
            self.first = if self.len > len { self.slot_of(len) } else { 0 };
            (self.len, count) = (self.len - len, count - len);
        }
    }

    #[inline(always)]
    fn fetch(&self, at: usize) {
        self.slots.get(self.slot_of(at)).into_iter().for_each(prefetch_all);
    }

    #[cold]
    fn grow(&mut self) {
        self.slots.rotate_left(std::mem::take(&mut self.first));
        self.slots.resize_with((2 * self.slots.len()).max(2), T::default);
    }

    /// Removes the first, if there is one.
    #[inline(always)]
    pub fn drop_first(&mut self) {
        if let Some(first) = self.get_mut(0) {
            first.clear();
            self.len -= 1;
            // A queue that is often empty so stays in the same few cache lines.
            self.first = if self.len > 0 { self.slot_of(1) } else { 0 };
            if self.len > AHEAD {
                self.fetch(AHEAD);
            }
        }
    }

    pub fn take_first(&mut self) -> Option<T> {
        let first = std::mem::take(self.get_mut(0)?);
        self.drop_first();
        Some(first)
    }

    pub fn take_last(&mut self) -> Option<T> {
        let last = std::mem::take(self.get_mut(self.len.checked_sub(1)?)?);
        self.len -= 1;
        Some(last)
    }

    pub fn clear(&mut self) {
        self.drop_front(self.len, |_| {});
    }

    pub fn iter(&self) -> impl Iterator<Item = &T> {
        (0..self.len).map(|at| &self[at])
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut T> {
        let (wrapped, rest) = self.slots.split_at_mut(self.first);
        rest.iter_mut().chain(wrapped).take(self.len)
    }
}

impl<T: Reusable> Index<usize> for SlotQueue<T> {
    type Output = T;

    #[inline(always)]
    fn index(&self, at: usize) -> &T {
        self.get(at).expect("the queue is that long")
    }
}

impl<T: Reusable> IndexMut<usize> for SlotQueue<T> {
    #[inline(always)]
    fn index_mut(&mut self, at: usize) -> &mut T {
        self.get_mut(at).expect("the queue is that long")
    }
}

impl Reusable for ringleader_shm::frame::Payload {
    #[inline(always)]
    fn clear(&mut self) {
        Self::clear(self);
    }
}

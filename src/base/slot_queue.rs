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
        (self.first + at) & self.slots.len().wrapping_sub(1)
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
        self.fetch(self.len + AHEAD);
        &mut self.slots[slot]
    }

    #[inline(always)]
    fn fetch(&self, at: usize) {
        self.slots.get(self.slot_of(at)).into_iter().for_each(prefetch_all);
    }

    #[cold]
    fn grow(&mut self) {
        self.slots.rotate_left(std::mem::take(&mut self.first));
        self.slots.resize_with((2 * self.len).max(2), T::default);
    }

    /// Removes the first, if there is one.
    #[inline(always)]
    pub fn drop_first(&mut self) {
        if let Some(first) = self.get_mut(0) {
            first.clear();
            // One that is often empty so stays in the same few cache lines.
            (self.first, self.len) = (if self.len > 1 { self.slot_of(1) } else { 0 }, self.len - 1);
            self.fetch(AHEAD);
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
        (0..self.len).for_each(|_| self.drop_first());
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

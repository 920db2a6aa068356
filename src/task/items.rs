//! Where the items of a stream wait for its reader.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::Waker;

use ringleader_shm::frame::Payload;
use ringleader_shm::lock;

use crate::base::Result;

/// A stream goes on while its unread items weigh less than this many bytes.
pub(crate) const WINDOW: u64 = 4 << 20;
/// No item weighs less, so at most 256 are unread.
const LEAST_WEIGHT: u64 = WINDOW / 256;

pub(crate) fn weight_of(item: &Payload) -> u64 {
    LEAST_WEIGHT.max(item.shared_len() as u64)
}

/// An item or the error in its place, and its weight.
pub(crate) type Item = (Result<Payload>, u64);

#[derive(Default)]
pub(crate) struct ItemQueue {
    state: Mutex<(VecDeque<Item>, Option<Waker>)>,
    /// So that the reader can spin without the lock.
    has_items: AtomicBool,
}

impl ItemQueue {
    /// The caller must wake what it returns, once it holds no lock.
    #[must_use]
    pub fn push(&self, item: Item) -> Option<Waker> {
        let (items, waker) = &mut *lock(&self.state);
        items.push_back(item);
        self.has_items.store(true, Relaxed);
        waker.take()
    }

    #[inline]
    pub fn has_items(&self) -> bool {
        self.has_items.load(Relaxed)
    }

    /// Moves all items to the end of `into`. If there are none, `waker` is woken by the next.
    pub fn take(&self, into: &mut VecDeque<Item>, waker: Option<&Waker>) {
        let mut state = lock(&self.state);
        let waker = waker.filter(|_| state.0.is_empty());
        into.append(&mut state.0);
        self.has_items.store(false, Relaxed);
        let _old = waker.map(|waker| state.1.replace(waker.clone()));
        drop(state);
    }
}

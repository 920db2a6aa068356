//! A queue of threads and async tasks that wait for the same thing.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::task::Waker;

/// A waiter's own record of where it stands. It must [leave](Waiters::leave) if it has a place.
#[derive(Default)]
pub(crate) struct Place(Option<u64>);

impl Place {
    #[inline]
    pub fn is_taken(&self) -> bool {
        self.0.is_some()
    }
}

#[derive(Default)]
pub(crate) struct Waiters {
    queue: BTreeMap<u64, Waker>,
}

impl Waiters {
    /// A waiter that comes back keeps its turn.
    pub fn register(&mut self, place: &mut Place, waker: Option<&Waker>) {
        let Some(waker) = waker else { return };
        // One count for all queues, because a place can outlast the queue that it was taken in.
        static TURNS: AtomicU64 = AtomicU64::new(0);
        self.queue
            .insert(*place.0.get_or_insert_with(|| TURNS.fetch_add(1, Relaxed)), waker.clone());
    }

    pub fn leave(&mut self, place: &mut Place) {
        place.0.take().and_then(|key| self.queue.remove(&key));
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }

    pub fn drain(&mut self) -> impl Iterator<Item = Waker> + use<> {
        std::mem::take(&mut self.queue).into_values()
    }

    /// Takes the `count` oldest waiters.
    pub fn pop(&mut self, count: usize) -> impl Iterator<Item = Waker> {
        std::iter::from_fn(|| Some(self.queue.pop_first()?.1)).take(count)
    }
}

//! Hands events from any thread, under any lock, to one thread that waits on a descriptor.

use std::io;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use ringleader_shm::lock;
use ringleader_shm::sys::Flag;

pub(crate) struct EventQueue<T> {
    events: Mutex<Vec<T>>,
    /// It is raised for the first event. The reader lowers it, and then [takes](Self::take).
    pub flag: Flag,
    /// How many were left out by [`Self::push_if_room`].
    pub dropped: AtomicUsize,
}

impl<T> EventQueue<T> {
    pub fn new() -> io::Result<Arc<Self>> {
        Ok(Arc::new(Self { events: Mutex::default(), flag: Flag::new()?, dropped: 0.into() }))
    }

    pub fn push(&self, event: T) {
        self.push_if_room(event, usize::MAX);
    }

    /// Drops the event if `limit` others are waiting.
    pub fn push_if_room(&self, event: T, limit: usize) {
        let mut events = lock(&self.events);
        let waiting = events.len();
        if waiting >= limit {
            self.dropped.fetch_add(1, Relaxed);
            return;
        }
        events.push(event);
        drop(events);
        if waiting == 0 {
            self.flag.raise();
        }
    }

    pub fn take(&self) -> Vec<T> {
        std::mem::take(&mut lock(&self.events))
    }
}

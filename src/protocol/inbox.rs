//! Where the messages of a pipeline wait for the thread that handles them.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::task::Waker;

use ringleader_shm::frame::Payload;
use ringleader_shm::lock;

use super::message::Message;
use crate::base::WorkerId;
use crate::base::waiters::{Place, Waiters};

pub(crate) struct Received {
    pub from: WorkerId,
    pub message: Message,
    pub payload: Payload,
}

#[derive(Default)]
pub(crate) struct Inbox {
    state: Mutex<(Vec<Received>, Waiters)>,
    has_messages: AtomicBool,
    /// It is set before `state` is locked to empty it, and read under that lock.
    is_closed: AtomicBool,
    /// Counts the changes that are not messages.
    changes: AtomicU64,
}

impl Inbox {
    /// The caller must wake what is added to `wakers`, once it holds no lock.
    pub fn push(&self, received: Received, wakers: &mut impl Extend<Waker>) {
        let (messages, waiters) = &mut *lock(&self.state);
        if !self.is_closed.load(Relaxed) {
            messages.push(received);
            self.has_messages.store(true, Relaxed);
            if !waiters.is_empty() {
                wakers.extend(waiters.drain());
            }
        }
    }

    /// Moves the `chosen` messages to `into`.
    pub fn take(&self, into: &mut Vec<Received>, chosen: impl Fn(&Received) -> bool) {
        if self.has_messages() {
            let (messages, _) = &mut *lock(&self.state);
            into.extend(messages.extract_if(.., |message| chosen(message)));
            self.has_messages.store(!messages.is_empty(), Relaxed);
        }
    }

    /// Drops the messages that are left, and all that come later.
    pub fn close(&self) {
        self.is_closed.store(true, Relaxed);
        let _messages = std::mem::take(&mut lock(&self.state).0);
        self.has_messages.store(false, Relaxed);
    }

    pub fn has_messages(&self) -> bool {
        self.has_messages.load(Relaxed)
    }

    pub fn changes(&self) -> u64 {
        self.changes.load(Relaxed)
    }

    /// Makes those who wait look again.
    pub fn notify(&self) {
        let mut state = lock(&self.state);
        self.changes.store(self.changes() + 1, Relaxed);
        let wakers = state.1.drain();
        drop(state);
        wakers.for_each(Waker::wake);
    }

    pub fn register(&self, place: &mut Place, waker: &Waker) {
        lock(&self.state).1.register(place, Some(waker));
    }

    pub fn leave(&self, place: &mut Place) {
        if place.is_taken() {
            lock(&self.state).1.leave(place);
        }
    }
}

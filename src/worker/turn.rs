//! Lets one idle executor thread wait on the rings, while the others wait for it to find a job.

use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::task::Wake;

use ringleader_shm::lock;

/// As a waker, it calls the first thread, which has work that no other can do.
#[derive(Default)]
pub(super) struct Turn {
    state: Mutex<State>,
    for_first: Condvar,
    for_others: Condvar,
}

#[derive(Default)]
struct State {
    is_taken: bool,
    is_first_waiting: bool,
    is_first_called: bool,
}

pub(super) struct TurnGuard<'a>(&'a Turn);

impl Turn {
    fn take_in<'a>(&'a self, mut state: MutexGuard<'_, State>) -> Option<TurnGuard<'a>> {
        (!std::mem::replace(&mut state.is_taken, true)).then(|| TurnGuard(self))
    }

    pub fn take(&self) -> Option<TurnGuard<'_>> {
        let waited = self.for_others.wait_while(lock(&self.state), |it| it.is_taken);
        self.take_in(waited.unwrap_or_else(PoisonError::into_inner))
    }

    pub fn try_take(&self) -> Option<TurnGuard<'_>> {
        self.take_in(lock(&self.state))
    }

    /// Returns when the turn is free, or the first thread has been called.
    pub fn wait_as_first(&self) {
        let mut state = lock(&self.state);
        state.is_first_waiting = true;
        let waited = self.for_first.wait_while(state, |it| it.is_taken && !it.is_first_called);
        let mut state = waited.unwrap_or_else(PoisonError::into_inner);
        (state.is_first_waiting, state.is_first_called) = (false, false);
    }
}

impl Drop for TurnGuard<'_> {
    fn drop(&mut self) {
        let mut state = lock(&self.0.state);
        state.is_taken = false;
        // The first thread is woken too, and not instead: it may find work without taking the turn.
        if state.is_first_waiting {
            self.0.for_first.notify_one();
        }
        self.0.for_others.notify_one();
    }
}

impl Wake for Turn {
    fn wake(self: Arc<Self>) {
        lock(&self.state).is_first_called = true;
        self.for_first.notify_one();
    }
}

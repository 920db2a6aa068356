//! A waiting thread's bell, which peers ring for frames, and threads of its own process for the rest.
//!
//! A thread [sets](Parker::set) it, polls with it as the waker, sleeps, and [clears](Parker::clear)
//! it. Of the wakers that find it set, one rings. That may be a stale one, but its ring follows the
//! ticket, so the thread wakes and polls again.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Wake;
use std::time::Duration;

use crate::doorbell::{Bell, Bells, Sleepers, Ticket};
use crate::sync::AtomicU32;

/// One bell, and a waker for it. The waker must be registered and taken under one lock.
pub struct Parker {
    bells: Bells,
    bell: Bell,
    /// Saves a system call when a thread reads its own reply.
    is_set: AtomicU32,
}

impl Parker {
    /// The only parker of `bell`.
    pub fn new(bells: Bells, bell: Bell) -> Self {
        Self { bells, bell, is_set: AtomicU32::default() }
    }

    /// Begins a sleep on some rings, each with a [wake threshold](Sleepers::mark). The caller must
    /// then poll.
    #[inline]
    pub fn set<'a>(&self, rings: impl IntoIterator<Item = (&'a Sleepers, u32)>) -> Ticket {
        let ticket = self.bells.ticket(self.bell);
        self.is_set.store(1, Relaxed);
        rings
            .into_iter()
            .for_each(|(sleepers, wake_threshold)| sleepers.mark(self.bell, wake_threshold));
        ticket
    }

    /// See [`Bells::sleep`].
    #[inline]
    pub fn sleep(&self, ticket: Ticket, timeout: Option<Duration>) -> Duration {
        self.bells.sleep(self.bell, ticket, timeout)
    }

    /// Ends the sleep. The caller must then drain the rings.
    #[inline]
    pub fn clear<'a>(&self, rings: impl IntoIterator<Item = &'a Sleepers>) {
        self.is_set.store(0, Relaxed);
        rings.into_iter().for_each(|sleepers| sleepers.unmark(self.bell));
    }
}

impl Wake for Parker {
    fn wake(self: Arc<Self>) {
        if self.is_set.swap(0, Relaxed) != 0 {
            self.bells.ring(self.bell);
        }
    }
}

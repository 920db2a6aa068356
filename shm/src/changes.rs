//! Tells threads that poll rings about what they cannot see there.
//!
//! A writer makes its change, counts it, and then takes the wakers. A waiter registers its waker,
//! reads the count, and then looks. It polls for as long as the count is the one that it read.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::sync::AtomicU64;

/// A count of changes. It starts at one, so that zero can stand for never having looked.
pub struct Changes(AtomicU64);

impl Default for Changes {
    fn default() -> Self {
        let changes = Self(AtomicU64::default());
        changes.add();
        changes
    }
}

impl Changes {
    /// Counts one that has been made.
    #[inline]
    pub fn add(&self) {
        // Release: [changed]
        self.0.fetch_add(1, Release);
    }

    /// The count. All that it counts is visible afterwards.
    #[inline(always)]
    pub fn count(&self) -> u64 {
        // Acquire: [changed]
        self.0.load(Acquire)
    }

    /// Whether the count is no longer `seen`.
    #[inline(always)]
    pub fn is_past(&self, seen: u64) -> bool {
        self.0.load(Relaxed) != seen
    }
}

//! A counting semaphore whose limit can be lowered.

use std::sync::{Condvar, Mutex, PoisonError};
use std::time::Duration;

use ringleader_shm::lock;

#[derive(Debug)]
pub(super) struct Semaphore {
    permits: Mutex<Permits>,
    released: Condvar,
}

#[derive(Debug)]
struct Permits {
    taken: usize,
    limit: usize,
}

/// Dropping it gives it back.
pub(super) struct Permit<'a>(&'a Semaphore);

impl Semaphore {
    pub fn new(limit: usize) -> Self {
        Self { permits: Mutex::new(Permits { taken: 0, limit }), released: Condvar::new() }
    }

    pub fn acquire(&self, timeout: Duration) -> Option<Permit<'_>> {
        let is_full = |it: &mut Permits| it.taken >= it.limit;
        let waited = self.released.wait_timeout_while(lock(&self.permits), timeout, is_full);
        let mut permits = waited.unwrap_or_else(PoisonError::into_inner).0;
        (!is_full(&mut permits)).then(|| {
            permits.taken += 1;
            Permit(self)
        })
    }

    /// Permits that are taken stay valid.
    pub fn lower_to(&self, limit: usize) {
        let mut permits = lock(&self.permits);
        permits.limit = permits.limit.min(limit);
    }
}

impl Drop for Permit<'_> {
    fn drop(&mut self) {
        lock(&self.0.permits).taken -= 1;
        self.0.released.notify_all();
    }
}

//! Hands a ring to the service thread, for waiters that have no bell of their own.
//!
//! The service bell stays marked for as long as there are any. A sender rings once for each
//! marking, so the service thread marks it anew before each drain.

use crate::doorbell::{Bell, Sleepers};

/// How many want the service thread to read every frame of a ring. It is kept under the ring's lock.
/// The methods take `None` until the ring exists.
#[derive(Default)]
pub struct Watchers(usize);

impl Watchers {
    /// Adds one. If the ring then has a frame, the caller must ring the service bell.
    #[inline]
    pub fn add(&mut self, ring: Option<&Sleepers>) {
        self.0 += 1;
        if self.0 == 1 {
            self.renew(ring);
        }
    }

    /// Asks for the next frame to ring again.
    #[inline]
    pub fn renew(&self, ring: Option<&Sleepers>) {
        if let Some(sleepers) = ring.filter(|_| self.0 > 0) {
            sleepers.mark(Bell::SERVICE, 0);
        }
    }

    /// Removes one. The service thread drains whenever its bell is rung, so no drain is owed here.
    #[inline]
    pub fn remove(&mut self, ring: Option<&Sleepers>) {
        self.0 -= 1;
        if let Some(sleepers) = ring.filter(|_| self.0 == 0) {
            sleepers.unmark(Bell::SERVICE);
        }
    }
}

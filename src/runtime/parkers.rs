//! The bells that waiting threads borrow to sleep on.

use std::sync::{Arc, Mutex};

use ringleader_shm::doorbell::{Bell, Bells};
use ringleader_shm::{Parker, lock};

/// Those that no thread has borrowed. The second list is for the one idle thread that waits for
/// jobs, because the service thread cannot stand in for it.
pub(super) struct Parkers([Mutex<Vec<Arc<Parker>>>; 2]);

impl Parkers {
    pub fn new(bells: &Bells) -> Self {
        let parker = |bell| Arc::new(Parker::new(bells.clone(), bell));
        let mut for_replies: Vec<_> = Bell::lendable().rev().map(parker).collect();
        let for_jobs = for_replies.drain(..1).collect();
        Self([for_replies, for_jobs].map(Mutex::new))
    }

    pub fn borrow(&self, is_idle_executor: bool) -> Option<Arc<Parker>> {
        lock(&self.0[usize::from(is_idle_executor)]).pop()
    }

    pub fn give_back(&self, is_idle_executor: bool, parker: Arc<Parker>) {
        lock(&self.0[usize::from(is_idle_executor)]).push(parker);
    }
}

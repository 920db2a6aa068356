//! What the scheduler is told, and what it can ask of its surroundings.

use std::time::Instant;

use ringleader_shm::heap::HostSet;

use crate::WorkerId;
use crate::node::{CallId, Outcome, Refusal};
use crate::task::Retry;

pub(super) const INDEX_BITS: u32 = 28;

/// A serial number above a place in the table, so keys sort by age and are not reused.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct JobKey(pub u64);

impl JobKey {
    pub(super) fn index(self) -> usize {
        self.0 as usize & ((1 << INDEX_BITS) - 1)
    }
}

/// Everything outside the scheduler. No method may call back into it.
pub(super) trait World<J> {
    fn now(&self) -> Instant;
    /// How many jobs the worker has from this process, through any pool or none.
    fn load(&self, worker: WorkerId) -> usize;
    fn host(&self, worker: WorkerId) -> u32;
    /// If it succeeds, `Scheduler::completed` will follow once.
    fn send(&mut self, worker: WorkerId, key: JobKey, job: &J) -> Result<CallId, Refusal>;
    fn revoke(&mut self, worker: WorkerId, call: CallId);
    fn cancel(&mut self, worker: WorkerId, call: CallId);
    fn end(&mut self, job: J, worker: Option<WorkerId>, outcome: Outcome);
    /// The scheduler will not name this worker again.
    fn forget(&mut self, worker: WorkerId);
}

/// The options that outlast one attempt.
pub(super) struct Terms {
    pub retry: Retry,
    pub deadline: Option<Instant>,
    /// A worker that it goes to only if there is no other.
    pub shuns: Option<WorkerId>,
    /// The hosts that have its data.
    pub near: Option<HostSet>,
}

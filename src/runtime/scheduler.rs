//! What all the pools of one process share. A job that finds a worker at once never touches its lock.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicU8};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use crate::base::WorkerId;
use crate::base::waiters::Waiters;
use crate::connection::{Connection, Connections, Watch};
use crate::protocol::job_queue::{JobQueue, LineId};
use crate::protocol::membership::Availability;
use crate::protocol::placement::Candidate;

/// A pool's workers, as of one version of the membership.
pub(crate) struct PoolMembers {
    pub version: u64,
    pub workers: Connections,
    /// Whether a replacement is on its way.
    pub expects_more: bool,
    pub availability: Availability,
}

impl PoolMembers {
    /// Those that new jobs of the process `own_id` normally go to.
    pub(super) fn usable(&self, own_id: WorkerId) -> impl Iterator<Item = &Arc<Connection>> {
        let is_other = move |id| id != own_id || id == WorkerId::LEADER || self.workers.len() == 1;
        self.workers
            .iter()
            .filter(move |it| it.accepts() && !it.is_unresponsive() && is_other(it.id))
    }

    /// Fails if no worker takes jobs, and none can be expected.
    pub fn check(&self) -> crate::base::Result<()> {
        if self.workers.iter().any(Candidate::accepts) { Ok(()) } else { self.availability.check() }
    }
}

/// How often the workers that have pool jobs are looked at.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Pace {
    Never,
    /// No job is known to wait behind another.
    Slow,
    Fast,
}

#[derive(Default)]
pub(super) struct Scheduler {
    pub state: Mutex<State>,
    /// Whether jobs wait in a line, so that new ones must not overtake them.
    pub has_lines: AtomicBool,
    /// Whether a job or a thread waits for a worker to finish something. It is set before the workers'
    /// connections are locked to watch them, and read after one has been locked to end a call.
    pub is_waiting: AtomicBool,
    /// A [`Pace`] that the next tick is soon enough for.
    pub pace: AtomicU8,
    /// The time of the next tick, and the pause before it. The pace changes only under this lock.
    pub tick: Mutex<Option<(Instant, Duration)>>,
}

#[derive(Default)]
pub(super) struct State {
    pub queue: JobQueue,
    /// One for each line that has jobs, or threads that wait for room.
    pub lines: BTreeMap<LineId, Line>,
    /// The service thread will look at the queue's timers by this time.
    pub next_service: Option<Instant>,
    /// The version of the membership that the jobs' places have been checked against.
    pub version: u64,
}

pub(super) struct Line {
    pub members: Arc<PoolMembers>,
    pub room_waiters: Waiters,
    /// The workers' replies must be read even if no thread waits for them.
    pub watches: Vec<Watch>,
}

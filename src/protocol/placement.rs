//! Chooses the worker for a pool's job, and decides when a job that waits should move to another.

use std::cell::Cell;
use std::time::{Duration, Instant};

use ringleader_shm::frame::Payload;
use ringleader_shm::heap::HostSet;

use super::call::{Call, Route};
use super::calls::Calls;
use super::label::{Label, Role};
use super::member::Selection;
use crate::base::WorkerId;
use crate::task::EncodedJob;

/// A block of this size is worth placing a job by.
const LARGE: usize = 64 << 10;
/// A worker that has finished nothing for this long may be busy for others, or stopped.
pub(crate) const LONG_STALL: Duration = Duration::from_millis(64);
/// A task's job runs on that task's own worker after it has stalled on this many others.
const MOST_STALLS: usize = 4;

/// A pool's worker, as this process sees it without a lock.
pub(crate) trait Candidate {
    fn id(&self) -> WorkerId;
    fn host(&self) -> u32;
    /// How many of this process's calls it has not answered.
    fn load(&self) -> usize;
    /// Whether it takes jobs at all.
    fn accepts(&self) -> bool;
    fn is_unresponsive(&self) -> bool;
}

/// The process that places a job.
#[derive(Clone, Copy)]
pub(crate) struct Placer {
    pub id: WorkerId,
    pub host: u32,
    /// How many jobs a worker runs at once.
    pub threads: usize,
}

/// The least is the best.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Rank {
    is_own: bool,
    is_unresponsive: bool,
    is_full: bool,
    is_avoided: bool,
    load: usize,
}

thread_local! {
    /// Where this thread's last search ended. Staying with an idle worker keeps that one awake, and
    /// keeps threads apart.
    static LATEST: Cell<usize> = const { Cell::new(0) };
}

impl Placer {
    /// The place of the least loaded of a pool's `workers` that `has_capacity`. The search ends at
    /// the first that is idle, so it is short unless the whole pool is busy.
    ///
    /// Being far from the job's data counts for more than one job, and `avoid` is taken only if the
    /// others are full. A job rather waits than goes to a worker that is unresponsive, or to the
    /// placer's own, unless there is no other. `expects_more` if a replacement is on its way.
    #[inline]
    pub fn choose<C: Candidate>(
        self,
        (workers, expects_more): (&[C], bool),
        (job, route): (&EncodedJob, &Route),
        avoid: Option<WorkerId>,
        mut has_capacity: impl FnMut(&C) -> bool,
    ) -> Option<usize> {
        let near =
            if job.payload.is_plain() { None } else { hosts_with_data(&job.payload, self.host) };
        let prefers_own = route.stalls > 0
            && usize::from(route.stalls) >= MOST_STALLS.min(workers.len().saturating_sub(1))
            && may_share_a_thread(job);
        let (mut at, mut best) = (LATEST.get(), None::<(Rank, usize)>);
        for _ in 0..workers.len() {
            at = if at < workers.len() { at } else { 0 };
            let worker = &workers[at];
            if worker.accepts() {
                let is_own = self.is_own(worker);
                let is_far = near.is_some_and(|near| !near.contains(worker.host()));
                let rank = Rank {
                    is_own: is_own && !prefers_own,
                    is_unresponsive: worker.is_unresponsive(),
                    is_full: !has_capacity(worker),
                    is_avoided: Some(worker.id()) == avoid,
                    load: 2 * worker.load()
                        + 3 * usize::from(is_far)
                        + usize::from(prefers_own && !is_own),
                };
                if rank == Rank::default() {
                    LATEST.set(at);
                    return Some(at);
                }
                best = best.filter(|best| best.0 <= rank).or(Some((rank, at)));
            }
            at += 1;
        }
        let must_wait = |rank: &Rank| {
            rank.is_full
                || rank.is_own && (expects_more || workers.len() > 1) && !may_share_a_thread(job)
        };
        best.filter(|best| !must_wait(&best.0)).map(|best| best.1)
    }

    /// Whether a job there would share the fate of the task that has submitted it.
    #[inline]
    fn is_own(self, worker: &impl Candidate) -> bool {
        worker.id() == self.id && self.id != WorkerId::LEADER
    }

    /// Takes back the jobs in `calls`, those of `worker`, that others could start sooner. If one of a
    /// job's pool is idle, that is all that wait on a stalled worker, and half of those on another.
    ///
    /// `others` tells which kinds of worker a pool has beside this one.
    pub fn rebalance(
        self,
        calls: &mut Calls,
        stalled_for: Option<Duration>,
        mut others: impl FnMut(&Selection) -> Others,
        now: Instant,
    ) {
        let ((all, waiting), is_silent) = (calls.pool_jobs(), calls.is_silent(now));
        let is_long = stalled_for.is_some_and(|time| time >= LONG_STALL);
        let count = match stalled_for {
            _ if is_long || is_silent => all,
            Some(_) => waiting,
            None => waiting.div_ceil(2),
        };
        let has_better = |call: &Call| {
            let others = call.route.pool.as_ref().map(&mut others).unwrap_or_default();
            others.has_idle
                || is_silent && others.has_responsive
                || is_long && others.is_own_idle && may_share_a_thread(&call.job)
        };
        calls.take_back((count, is_long), has_better, now);
    }

    pub fn others<C: Candidate>(self, workers: &[C], beside: WorkerId) -> Others {
        let mut others = Others::default();
        for worker in workers.iter().filter(|it| it.id() != beside && it.accepts()) {
            let is_idle = worker.load() < self.threads;
            if self.is_own(worker) {
                others.is_own_idle = true;
            } else if !worker.is_unresponsive() {
                (others.has_responsive, others.has_idle) = (true, others.has_idle || is_idle);
            }
        }
        others
    }
}

/// What a pool has beside one of its workers.
#[derive(Clone, Copy, Default)]
pub(crate) struct Others {
    pub has_idle: bool,
    pub has_responsive: bool,
    pub is_own_idle: bool,
}

/// Whether a job may run above the task that has submitted it, while other workers are only busy. A
/// kill for its time limit would end that task too, and the task may hold its channel's other end.
fn may_share_a_thread(job: &EncodedJob) -> bool {
    let is_end = |label: Label| matches!(label.role, Role::Sender | Role::Receiver);
    !job.options.has_time_limit() && !Label::all_in(&job.payload).any(is_end)
}

/// The owners of a job's references, or else the hosts that have its largest block, if that is
/// large enough to matter.
fn hosts_with_data(payload: &Payload, here: u32) -> Option<HostSet> {
    let references = Label::all_in(payload).filter(|it| it.role.is_reference());
    let owners = references.fold(None, |hosts: Option<HostSet>, it| {
        Some(hosts.unwrap_or_default().with(it.owner.host))
    });
    let largest = payload.shared_bytes().max_by_key(|it| it.len()).filter(|it| it.len() >= LARGE);
    owners.or(largest.map(|bytes| bytes.hosts().with(here)))
}

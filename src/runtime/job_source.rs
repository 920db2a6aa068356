//! Finds the next job among all peers, which take turns.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Waker;
use std::time::Instant;

use ringleader_shm::frame::Frame;
use ringleader_shm::lock;

use super::node::Node;
use super::wait::Condition;
use crate::base::WorkerId;
use crate::base::waiters::Place;
use crate::connection::{Connection, Connections, Taken};
use crate::protocol::admission::Admission;

/// What an executor thread does next.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Work {
    /// The job that has been put in its frame.
    Job,
    /// [`Node::resume_futures`].
    Futures,
    Stop,
}

/// One thread's view of the peers that jobs come from.
#[derive(Default)]
pub(crate) struct JobSource {
    pub(super) callers: Connections,
    /// The count of changes that the list is as new as.
    pub(super) seen: u64,
    latest: usize,
    is_leader_only: bool,
    /// Futures and new jobs take turns.
    is_turn_of_jobs: bool,
}

impl JobSource {
    pub fn leader_only() -> Self {
        Self { is_leader_only: true, ..Self::default() }
    }

    /// The peer that the latest job came from.
    #[inline]
    pub fn latest(&self) -> &Arc<Connection> {
        &self.callers[self.latest]
    }

    /// Whether a future, or another peer than the latest, may be waiting for its turn.
    #[inline]
    pub fn has_rival(&self, node: &Node) -> bool {
        let is_rival =
            |(at, it): (usize, &Arc<Connection>)| at != self.latest && it.may_have_job(0);
        node.local.job_changes.is_past(self.seen)
            || node.local.wakeups.has_any()
            || self.callers.len() > 1 && self.callers.iter().enumerate().any(is_rival)
    }

    #[inline]
    pub(super) fn has_changed(&self, node: &Node) -> bool {
        self.callers.iter().any(|it| it.has_new_job()) || node.local.job_changes.is_past(self.seen)
    }

    /// Returns whether anything has changed that cannot be seen in the rings.
    #[inline]
    pub(super) fn refresh(&mut self, node: &Node) -> bool {
        let changes = node.local.job_changes.count();
        let has_changed = std::mem::replace(&mut self.seen, changes) != changes;
        if has_changed {
            self.callers = node.connections();
        }
        if has_changed && self.is_leader_only {
            self.callers =
                self.callers.iter().filter(|it| it.id == WorkerId::LEADER).cloned().collect();
        }
        has_changed
    }

    /// Puts the next job of at least `least_depth` in `job`, with a record in `slot`. It never gives
    /// [`Taken::Unconfirmed`].
    #[inline(always)]
    pub(super) fn take(
        &mut self,
        node: &Node,
        (least_depth, only): (u8, Option<&Admission>),
        slot: usize,
        job: &mut Frame,
    ) -> Taken {
        let (mut at, mut outcome) = (self.latest, Taken::Nothing);
        for _ in 0..self.callers.len() {
            at = if at + 1 < self.callers.len() { at + 1 } else { 0 };
            let caller = &self.callers[at];
            while caller.may_have_job(least_depth) {
                let taken = caller.lock().take_job(slot, only, job);
                match taken {
                    Taken::Unconfirmed if !node.confirm_start(caller, slot, job) => continue,
                    Taken::Job | Taken::Unconfirmed => {
                        self.latest = at;
                        return Taken::Job;
                    }
                    Taken::Refused => outcome = Taken::Refused,
                    Taken::Nothing => {}
                }
                break;
            }
            // An idle thread also reads the control lanes, which spares their senders a wake-up.
            if only.is_none() {
                node.drive_if_ready(caller);
            }
        }
        outcome
    }
}

struct NextJob<'a> {
    node: &'a Node,
    source: &'a mut JobSource,
    slot: usize,
    job: &'a mut Frame,
    heeds_stop: bool,
    place: Place,
}

impl Condition for NextJob<'_> {
    type Output = Work;

    #[inline]
    fn connections(&self) -> &[Arc<Connection>] {
        &[]
    }

    #[inline]
    fn callers(&self) -> &[Arc<Connection>] {
        &self.source.callers
    }

    #[inline(always)]
    fn poll(&mut self, node: &Node, waker: Option<&Waker>) -> Option<Work> {
        if waker.is_some() {
            lock(&node.local.job_waiters).register(&mut self.place, waker);
        }
        self.source.refresh(node);
        let is_stopped = self.heeds_stop && node.local.is_stopped.load(Relaxed);
        let (wakeups, is_first) = (&node.local.wakeups, self.slot == 0);
        let has_futures = is_first && wakeups.has_any();
        let may_take = !has_futures || self.source.is_turn_of_jobs;
        if may_take && self.source.take(node, (0, None), self.slot, self.job) == Taken::Job {
            self.source.is_turn_of_jobs = false;
            Some(Work::Job)
        } else if has_futures {
            self.source.is_turn_of_jobs = true;
            Some(Work::Futures)
        } else {
            (is_stopped && !(is_first && wakeups.has_jobs())).then_some(Work::Stop)
        }
    }

    #[inline]
    fn has_changed(&self, node: &Node) -> bool {
        self.source.has_changed(node) || self.source.callers.iter().any(|it| it.has_frames())
    }

    #[inline]
    fn shares_cpu(&self) -> bool {
        self.source.callers.get(self.source.latest).is_some_and(|it| it.shares_cpu())
    }

    fn is_idle_executor(&self) -> bool {
        true
    }
}

impl Drop for NextJob<'_> {
    #[inline]
    fn drop(&mut self) {
        if self.place.is_taken() {
            lock(&self.node.local.job_waiters).leave(&mut self.place);
        }
    }
}

impl Node {
    /// Whether a job that was taken [unconfirmed](Taken::Unconfirmed) may start.
    #[inline(never)]
    pub fn confirm_start(&self, caller: &Arc<Connection>, slot: usize, job: &mut Frame) -> bool {
        self.drive(caller);
        caller.lock().confirm_start(slot, job)
    }

    /// Waits for work for an idle thread. Only one such thread may wait at a time.
    #[inline]
    pub fn next_work(&self, source: &mut JobSource, slot: usize, job: &mut Frame) -> Work {
        let mut next =
            NextJob { node: self, source, slot, job, heeds_stop: true, place: Place::default() };
        self.block_on(&mut next, None).expect("only a deadline ends a wait unmet")
    }

    /// Looks for work once. If there is none, it calls `sleep`, which `waker` must end.
    pub fn work_or_sleep(
        &self,
        (source, job): (&mut JobSource, &mut Frame),
        waker: &Waker,
        sleep: impl FnOnce(),
    ) -> Option<Work> {
        let mut next =
            NextJob { node: self, source, slot: 0, job, heeds_stop: true, place: Place::default() };
        next.poll(self, Some(waker)).or_else(|| {
            sleep();
            None
        })
    }

    /// Like [`Self::next_work`], for a thread that has been told to stop.
    pub fn late_work(
        &self,
        source: &mut JobSource,
        slot: usize,
        job: &mut Frame,
        deadline: Instant,
    ) -> Option<Work> {
        let mut next =
            NextJob { node: self, source, slot, job, heeds_stop: false, place: Place::default() };
        self.block_on(&mut next, Some(deadline))
    }

    /// Until the result is dropped, each job has the service thread unpark the shared executor.
    #[cfg(feature = "bridge")]
    pub fn watch_for_jobs(&self) -> impl Drop + use<> {
        use ringleader_shm::doorbell::{Bell, Sleepers};
        struct Marks(Connections);
        impl Marks {
            fn sleepers(&self) -> impl Iterator<Item = &Sleepers> {
                self.0
                    .iter()
                    .filter_map(|it| Some(it.port()?.sleepers(ringleader_shm::link::Lane::Jobs)))
            }
        }
        impl Drop for Marks {
            fn drop(&mut self) {
                self.sleepers().for_each(|it| it.unmark(Bell::SERVICE));
            }
        }
        let marks = Marks(self.connections());
        marks.sleepers().for_each(|it| it.mark(Bell::SERVICE, 0));
        marks
    }

    /// Like [`Self::next_work`], but never waits.
    #[cfg(feature = "bridge")]
    pub fn poll_work(&self, source: &mut JobSource, job: &mut Frame) -> Option<Work> {
        NextJob { node: self, source, slot: 0, job, heeds_stop: true, place: Place::default() }
            .poll(self, None)
    }
}

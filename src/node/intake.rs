//! Finds the next job among all peers, which take turns.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, OnceLock};
use std::task::Waker;
use std::thread::Thread;
use std::time::{Duration, Instant};

use ringleader_shm::frame::Frame;
use ringleader_shm::link::{Lane, NOTE_SLOTS};
use ringleader_shm::{Changes, lock};

use super::nesting::Admission;
use super::{Condition, Node, Peer, Peers, Place, Waiters};
use crate::WorkerId;
use crate::protocol::flag;

/// How long after an executor has failed to start it is tried again.
const RETRY_PAUSE: Duration = Duration::from_millis(100);

/// What an executor thread does next.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Work {
    /// The job that has been put in its frame.
    Job,
    Stop,
}

pub(super) struct Intake {
    /// Counts what a thread that waits for jobs cannot see in the rings.
    changes: Changes,
    sleepers: Mutex<Waiters>,
    is_stopped: AtomicBool,
    pub is_retiring: AtomicBool,
    /// It has dropped its state, and stays only for its references and channels.
    is_spent: AtomicBool,
    pub has_executor: AtomicBool,
    /// An executor that serves other nodes too, and so cannot sleep on this one's bells.
    shared_executor: OnceLock<Thread>,
    /// For each slot, the call that was told to stop.
    pub cancelled: Box<[AtomicU64]>,
}

impl Intake {
    pub fn new() -> Self {
        Self {
            changes: Changes::default(),
            sleepers: Mutex::default(),
            is_stopped: false.into(),
            is_retiring: false.into(),
            is_spent: false.into(),
            has_executor: false.into(),
            shared_executor: OnceLock::new(),
            cancelled: (0..NOTE_SLOTS).map(|_| AtomicU64::new(0)).collect(),
        }
    }

    /// Whether a job with these flags is returned because the worker is retiring.
    #[inline(always)]
    pub fn declines(&self, flags: u8) -> bool {
        self.is_retiring.load(Relaxed)
            && (flags & flag::MOVABLE != 0 || self.is_spent.load(Relaxed))
    }

    /// Makes the threads that wait for jobs look again, once the caller wakes what it returns.
    pub fn stir(&self) -> impl Iterator<Item = Waker> + use<> {
        self.changes.add();
        self.shared_executor.get().into_iter().for_each(Thread::unpark);
        lock(&self.sleepers).drain()
    }
}

impl Node {
    /// Says that the caller's threads will run this node's jobs. False if others do.
    pub fn claim_executor(&self) -> bool {
        !self.intake.has_executor.swap(true, Relaxed)
    }

    pub(super) fn need_executor(self: &Arc<Self>) {
        self.intake.shared_executor.get().into_iter().for_each(Thread::unpark);
        if !self.intake.has_executor.load(Relaxed) && self.claim_executor() {
            self.start_executor();
        }
    }

    /// For as long as that fails, so do the jobs that come. Only a peer's first job wakes the service
    /// thread, so it is the timer that finds the later ones.
    fn start_executor(self: &Arc<Self>) {
        if let Err(error) = (self.hooks.start_executor)(self) {
            self.peers().iter().for_each(|peer| peer.fail_queued_jobs(&error));
            let node = self.clone();
            self.schedule(Instant::now() + RETRY_PAUSE, move || node.start_executor());
        }
    }

    /// Ends the executor once it finds no job.
    pub fn stop_executor(&self) {
        self.intake.is_stopped.store(true, Relaxed);
        self.intake.stir().for_each(Waker::wake);
    }

    /// If the worker is retiring, it takes no job from now on. Returns whether it is.
    pub fn complete_retirement(&self) -> bool {
        self.intake.is_spent.store(true, Relaxed);
        self.intake.is_retiring.load(Relaxed)
    }

    /// Whether the caller has told `call`, which is noted in `slot`, to stop.
    #[inline]
    pub fn is_cancelled(&self, slot: usize, call: u64) -> bool {
        self.intake.cancelled[slot].load(Relaxed) == call
    }

    /// Waits for work for an idle thread. Only one such thread may wait at a time.
    #[inline]
    pub fn next_work(&self, callers: &mut Callers, slot: usize, job: &mut Frame) -> Work {
        let next = NextJob::new(self, callers, slot, None, job);
        self.wait_alone(next, None).expect("only a deadline ends a wait unmet")
    }

    /// Like [`Self::next_work`], for a thread that has been told to stop. Returns whether it has a job.
    pub fn late_job(
        &self,
        callers: &mut Callers,
        slot: usize,
        job: &mut Frame,
        deadline: Instant,
    ) -> bool {
        let mut next = NextJob::new(self, callers, slot, None, job);
        next.heeds_stop = false;
        self.wait_alone(next, Some(deadline)).is_some()
    }
}

#[cfg(feature = "bridge")]
impl Node {
    /// Says that the calling thread will run this node's jobs among those of others.
    pub fn share_executor(&self) {
        self.intake.shared_executor.get_or_init(std::thread::current);
    }

    /// Like [`Self::next_work`], but never waits.
    pub fn poll_work(&self, callers: &mut Callers, job: &mut Frame) -> Option<Work> {
        NextJob::new(self, callers, 0, None, job).poll(None)
    }

    /// Until the result is dropped, each job has the service thread unpark the shared executor.
    pub fn watch_for_jobs(&self) -> impl Drop + use<> {
        use ringleader_shm::doorbell::{Bell, Sleepers};
        struct Marks(Peers);
        impl Marks {
            fn sleepers(&self) -> impl Iterator<Item = &Sleepers> {
                self.0.iter().filter_map(|peer| Some(peer.port.get()?.sleepers(Lane::Jobs)))
            }
        }
        impl Drop for Marks {
            fn drop(&mut self) {
                self.sleepers().for_each(|it| it.unmark(Bell::SERVICE));
            }
        }
        let marks = Marks(self.peers());
        marks.sleepers().for_each(|it| it.mark(Bell::SERVICE, 0));
        marks
    }
}

/// One thread's view of the peers that jobs come from.
#[derive(Default)]
pub(crate) struct Callers {
    peers: Peers,
    seen: u64,
    latest: usize,
    is_leader_only: bool,
}

impl Callers {
    pub fn leader_only() -> Self {
        Self { is_leader_only: true, ..Self::default() }
    }

    #[cold]
    fn refresh(&mut self, node: &Node, changes: u64) {
        (self.seen, self.peers) = (changes, node.peers());
        if self.is_leader_only {
            self.peers =
                self.peers.iter().filter(|peer| peer.id == WorkerId::LEADER).cloned().collect();
        }
    }

    /// The peer that the latest job came from.
    #[inline]
    pub fn latest(&self) -> &Arc<Peer> {
        &self.peers[self.latest]
    }

    /// Whether another peer than the latest may be waiting for its turn.
    #[inline]
    pub fn has_rival(&self, node: &Node) -> bool {
        let is_rival = |(at, peer): (usize, &Arc<Peer>)| at != self.latest && peer.may_have_job(0);
        node.intake.changes.is_past(self.seen)
            || self.peers.len() > 1 && self.peers.iter().enumerate().any(is_rival)
    }
}

pub(super) struct NextJob<'a> {
    node: &'a Node,
    callers: &'a mut Callers,
    slot: usize,
    only: Option<Admission>,
    job: &'a mut Frame,
    heeds_stop: bool,
    place: Place,
}

impl<'a> NextJob<'a> {
    #[inline]
    pub fn new(
        node: &'a Node,
        callers: &'a mut Callers,
        slot: usize,
        only: Option<Admission>,
        job: &'a mut Frame,
    ) -> Self {
        Self { node, callers, slot, only, job, heeds_stop: only.is_none(), place: Place::default() }
    }
}

impl Condition for NextJob<'_> {
    type Output = Work;

    #[inline]
    fn peers(&self) -> &[Arc<Peer>] {
        &[]
    }

    #[inline]
    fn callers(&self) -> &[Arc<Peer>] {
        &self.callers.peers
    }

    #[inline(always)]
    fn poll(&mut self, waker: Option<&Waker>) -> Option<Work> {
        let (intake, callers) = (&self.node.intake, &mut *self.callers);
        if waker.is_some() {
            lock(&intake.sleepers).register(&mut self.place, waker);
        }
        let changes = intake.changes.count();
        if changes != callers.seen {
            callers.refresh(self.node, changes);
        }
        let is_stopped = self.heeds_stop && intake.is_stopped.load(Relaxed);
        let least_depth =
            self.only.filter(|only| only.awaited.is_none()).map_or(0, |it| it.least_depth);
        let mut at = callers.latest;
        for _ in 0..callers.peers.len() {
            at = if at + 1 < callers.peers.len() { at + 1 } else { 0 };
            let peer = &callers.peers[at];
            if peer.may_have_job(least_depth)
                && peer.lock().take_job(self.slot, self.only, self.job)
            {
                callers.latest = at;
                return Some(Work::Job);
            }
            if self.only.is_none() {
                peer.pump_if_ready();
            }
        }
        is_stopped.then_some(Work::Stop)
    }

    /// An idle thread also reads the express lanes, which spares their senders a wake-up.
    #[inline]
    fn is_stirred(&self) -> bool {
        let has_frame =
            |peer: &Arc<Peer>| peer.is_ready(Lane::Jobs) || self.only.is_none() && peer.has_mail();
        self.callers.peers.iter().any(has_frame)
            || self.node.intake.changes.is_past(self.callers.seen)
    }

    #[inline]
    fn is_crowded(&self) -> bool {
        self.callers.peers.get(self.callers.latest).is_some_and(|peer| peer.shares_cpu())
    }

    fn is_idle_executor(&self) -> bool {
        self.only.is_none()
    }
}

impl Drop for NextJob<'_> {
    #[inline]
    fn drop(&mut self) {
        if self.place.is_taken() {
            lock(&self.node.intake.sleepers).leave(&mut self.place);
        }
    }
}

//! Runs the jobs that peers send.

mod context;
mod exit_timer;
mod panics;
mod readings;
mod retirement;
mod run;
#[cfg(feature = "bridge")]
pub(crate) mod shared;

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, Mutex, Once, OnceLock, mpsc};
use std::time::{Duration, Instant};

pub use context::Context;
pub(crate) use exit_timer::ExitTimer;
pub(crate) use panics::catch;
pub(crate) use readings::{Reading, Reporter};
pub(crate) use retirement::{Retirement, resident};
use ringleader_shm::frame::{Frame, Payload};
use ringleader_shm::lock;
pub(crate) use run::{find_task, run_nested};

use crate::node::{Callers, Node, Peer, Work, cannot};
use crate::protocol::flag;
use crate::task::state;
use crate::{Error, Result, WorkerId, log};

/// The most threads that a process runs jobs on.
pub(crate) const MAX_THREADS: usize = 64;
/// As much as a main thread usually has.
pub(crate) const STACK_BYTES: usize = 8 << 20;
/// How often a worker that has been told to stop looks whether it is still needed.
const FIRST_LOOK: Duration = Duration::from_millis(1);
const SLOWEST_LOOK: Duration = Duration::from_millis(100);

pub(crate) struct Executor {
    node: Arc<Node>,
    retirement: Retirement,
    /// Held by the one idle thread that waits on the rings.
    turn: Mutex<()>,
    /// The threads beside the first that have not ended. Until they have, it does not leave.
    other_threads: AtomicUsize,
    /// Those of them that still take jobs, and so have not begun to drop their state.
    serving_threads: AtomicUsize,
    /// How long dropping the state may take. `None` in a leader, which cannot be killed for it.
    grace: Option<Duration>,
    /// The first panic in a state's `Drop`.
    failure: OnceLock<Error>,
    warning: Once,
}

/// A job that a thread runs before any other, and who sent it.
type FirstJob = (Arc<Peer>, Frame);

impl Executor {
    /// The caller must have [claimed](Node::claim_executor) the node's jobs.
    pub fn new(node: Arc<Node>, retirement: Retirement, grace: Option<Duration>) -> Self {
        let others = node.rules.threads - 1;
        Self {
            node,
            retirement,
            turn: Mutex::new(()),
            other_threads: others.into(),
            serving_threads: others.into(),
            grace,
            failure: OnceLock::new(),
            warning: Once::new(),
        }
    }

    /// Like [`Self::serve`], on a new thread of a leader.
    pub fn start(
        node: &Arc<Node>,
        init_jobs: usize,
        then: impl FnOnce() + Send + 'static,
    ) -> Result<()> {
        let executor = Self::new(node.clone(), Retirement::default(), None);
        let thread = std::thread::Builder::new().name("rl-executor".into()).stack_size(STACK_BYTES);
        let run = move || {
            executor.serve(init_jobs).unwrap_or_else(log::warn);
            then();
        };
        thread.spawn(run).map(drop).map_err(|cause| cannot("start a thread", cause))
    }

    /// Runs jobs on this thread and as many more as the rules ask for, until it is told to stop.
    /// Each thread first gets `init_jobs` jobs of its own. It fails if a state's `Drop` has panicked.
    pub fn serve(&self, init_jobs: usize) -> Result<()> {
        panics::install_hook();
        let mut first_jobs: Vec<Vec<_>> = (0..self.node.rules.threads)
            .map(|thread| (0..init_jobs).filter_map(|_| self.put_aside(thread)).collect())
            .collect();
        std::thread::scope(|scope| {
            while let Some(first) = first_jobs.pop() {
                let thread = first_jobs.len();
                if thread == 0 {
                    self.work(thread, first);
                    continue;
                }
                // A thread that does not start would take its jobs with it, unanswered.
                let (give, take) = mpsc::channel();
                let builder = std::thread::Builder::new().stack_size(STACK_BYTES);
                let started = builder.spawn_scoped(scope, move || {
                    self.work(thread, take.recv().unwrap_or_default());
                    // Release: [thread ended]
                    self.other_threads.fetch_sub(1, Release);
                });
                match started {
                    Ok(_) => drop(give.send(first)),
                    Err(cause) => self.do_without(thread, first, cannot("start a thread", cause)),
                }
            }
        });
        self.node.peers().iter().for_each(Peer::wait_until_sent);
        self.failure.get().cloned().map_or(Ok(()), Err)
    }

    /// A worker that lacks a thread exits and is replaced. A leader goes on with those that it has.
    #[cold]
    fn do_without(&self, thread: usize, first_jobs: Vec<FirstJob>, error: Error) {
        if self.node.id != WorkerId::LEADER {
            self.node.member(WorkerId::LEADER).inspect(|leader| leader.kill(error.clone()));
        }
        for (peer, job) in &first_jobs {
            peer.answer(thread, job, Err(error.clone()));
        }
        self.serving_threads.fetch_sub(1, Relaxed);
        self.other_threads.fetch_sub(1, Relaxed);
        if first_jobs.is_empty() {
            self.node.warn(error.during("the leader runs its jobs on one thread fewer"));
        }
    }

    fn put_aside(&self, thread: usize) -> Option<FirstJob> {
        let (mut callers, mut job) = (Callers::leader_only(), Frame::default());
        (self.node.next_work(&mut callers, thread, &mut job) == Work::Job).then(|| {
            callers.latest().note_end(thread);
            (callers.latest().clone(), job)
        })
    }

    fn work(&self, thread: usize, first_jobs: Vec<FirstJob>) {
        ringleader_shm::wait::allow_moves();
        for (peer, mut job) in first_jobs {
            self.node.catch_up();
            peer.note_start(thread, &job.header);
            run_nested(&peer, thread, &mut job);
        }
        let (mut callers, mut job, mut reply) =
            (Callers::default(), Frame::default(), Payload::default());
        let (mut last_task, mut last_peer, mut is_stopped) = (None, std::ptr::null(), false);
        while self.wait(&mut callers, thread, &mut job, &mut is_stopped) {
            let peer = callers.latest();
            if last_peer != Arc::as_ptr(peer) {
                self.turn_to(peer, &job);
                last_peer = Arc::as_ptr(peer);
            }
            loop {
                if self.retirement.is_due_before_job(&self.node, &job.payload) {
                    self.node.member(WorkerId::LEADER).inspect(|it| it.announce_retirement());
                    peer.return_unreadable(thread, &mut job);
                    break;
                }
                let outcome = run::run(peer, thread, &mut job, &mut reply, &mut last_task);
                if job.header.flags & flag::SETUP == 0
                    && self.retirement.is_due_after_job(&self.node)
                {
                    self.node.member(WorkerId::LEADER).inspect(|it| it.announce_retirement());
                }
                if !peer
                    .answer_and_take(thread, &mut job, outcome, || callers.has_rival(&self.node))
                {
                    break;
                }
            }
        }
        if thread > 0 {
            self.serving_threads.fetch_sub(1, Relaxed);
        }
        self.drop_state();
        context::serve(None);
    }

    /// A panic is kept for the end, because others may still need this process.
    fn drop_state(&self) {
        let dropped = catch(|| {
            state::clear();
            Ok(())
        });
        if let Err(error) = dropped {
            self.failure.get_or_init(|| error.during("cannot drop its state"));
        }
    }

    fn time_state_drop(&self) -> Option<ExitTimer> {
        self.grace.map(|grace| ExitTimer::start(&self.node, grace, "dropped its state"))
    }

    #[cold]
    fn turn_to(&self, peer: &Arc<Peer>, job: &Frame) {
        if context::serve(Some(peer.clone())).is_none() {
            self.node.catch_up();
        }
        if self.node.id == WorkerId::LEADER
            && job.header.flags & flag::MOVABLE != 0
            && self.node.is_leader_working()
        {
            self.warning.call_once(|| {
                log::warn(
                    "this cluster has no workers, so its jobs run in the leader: \
                     timeouts cannot be enforced there, and a crash ends the program",
                );
            });
        }
    }

    /// Returns false when the thread is done.
    #[inline]
    fn wait(
        &self,
        callers: &mut Callers,
        thread: usize,
        job: &mut Frame,
        is_stopped: &mut bool,
    ) -> bool {
        let turn = (self.node.rules.threads > 1).then(|| lock(&self.turn));
        *is_stopped = *is_stopped || self.node.next_work(callers, thread, job) == Work::Stop;
        drop(turn);
        !*is_stopped || thread == 0 && self.linger(callers, thread, job)
    }

    /// A worker that leaves while the cluster goes on first sees its own calls answered. One that is
    /// recycled also stays for as long as others hold its references and channels.
    #[cold]
    fn linger(&self, callers: &mut Callers, thread: usize, job: &mut Frame) -> bool {
        let node = &self.node;
        let (mut pause, mut others_timer) = (Duration::ZERO, None);
        while !node.late_job(callers, thread, job, Instant::now() + pause) {
            node.catch_up();
            // Acquire: [thread ended]
            let has_threads = self.other_threads.load(Acquire) > 0;
            // Only while no thread runs a job, which the kill would cost.
            others_timer = match has_threads && self.serving_threads.load(Relaxed) == 0 {
                true => others_timer.or_else(|| self.time_state_drop()),
                false => None,
            };
            let has_calls = has_threads
                || node.peers().iter().any(|peer| peer.load() > 0)
                || !lock(&node.busy_pools).is_empty();
            if node.is_closing() || !has_calls {
                // Its state may hold handles.
                if !state::is_empty() {
                    let _timer = self.time_state_drop();
                    self.drop_state();
                }
                if node.is_closing() || !(node.complete_retirement() && node.holds_data()) {
                    return false;
                }
            }
            pause = (pause * 2).clamp(FIRST_LOOK, SLOWEST_LOOK);
        }
        true
    }
}

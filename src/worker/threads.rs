//! The threads that run the jobs which peers send.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, Once, OnceLock, mpsc};
use std::task::Waker;
use std::time::{Duration, Instant};

use ringleader_shm::frame::{Frame, Payload};

use super::exit_timer;
use super::turn::Turn;
use crate::base::{Error, Result, WorkerId, cannot, log};
use crate::connection::{Connection, Taken};
use crate::executor::{Retirement, STACK_BYTES, catch, install_panic_hook};
use crate::protocol::{flag, reason};
use crate::runtime::{JobSource, Node, Timer, Work, run_job, serve_caller};
use crate::task::{actors, state};

/// How often a worker that has been told to stop looks whether it is still needed.
const FIRST_LOOK: Duration = Duration::from_millis(1);
const SLOWEST_LOOK: Duration = Duration::from_millis(100);

pub(crate) struct Executor {
    node: Arc<Node>,
    retirement: Retirement,
    turn: Arc<Turn>,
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
type FirstJob = (Arc<Connection>, Frame);

impl Executor {
    /// The caller must have [claimed](Node::claim_executor) the node's jobs.
    pub fn new(node: Arc<Node>, retirement: Retirement, grace: Option<Duration>) -> Self {
        let others = node.config.threads - 1;
        Self {
            node,
            retirement,
            turn: Arc::default(),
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

    /// Runs jobs on this thread and as many more as the config ask for, until it is told to stop.
    /// Each thread first gets `init_jobs` jobs of its own. It fails if a state's `Drop` has panicked.
    pub fn serve(&self, init_jobs: usize) -> Result<()> {
        install_panic_hook();
        let mut first_jobs: Vec<Vec<_>> = (0..self.node.config.threads)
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
        self.node.connections().iter().for_each(|it| _ = self.node.wait_until_sent(it, None));
        self.failure.get().cloned().map_or(Ok(()), Err)
    }

    /// A worker that lacks a thread exits and is replaced. A leader goes on with those that it has.
    #[cold]
    fn do_without(&self, thread: usize, first_jobs: Vec<FirstJob>, error: Error) {
        if self.node.id != WorkerId::LEADER {
            self.node
                .member(WorkerId::LEADER)
                .inspect(|leader| self.node.kill(leader, error.clone()));
        }
        for (caller, job) in &first_jobs {
            caller.answer_now(thread, &job.header, Err(error.clone()));
        }
        self.serving_threads.fetch_sub(1, Relaxed);
        self.other_threads.fetch_sub(1, Relaxed);
        if first_jobs.is_empty() {
            self.node.warn(error.during("the leader runs its jobs on one thread fewer"));
        }
    }

    fn put_aside(&self, thread: usize) -> Option<FirstJob> {
        let (mut source, mut job) = (JobSource::leader_only(), Frame::default());
        (self.node.next_work(&mut source, thread, &mut job) == Work::Job).then(|| {
            source.latest().record_end(thread);
            (source.latest().clone(), job)
        })
    }

    fn work(&self, thread: usize, first_jobs: Vec<FirstJob>) {
        ringleader_shm::wait::allow_moves();
        let (node, heap) = (&*self.node, self.node.endpoint.heap());
        let (mut source, mut job, mut reply) =
            (JobSource::default(), Frame::default(), Payload::default());
        for (caller, mut job) in first_jobs {
            self.turn_to(&caller, &job);
            caller.record_start(thread, &job.header);
            let outcome = run_job((node, &caller), [thread; 2], &mut job, &mut reply, &mut None);
            caller.answer_now(thread, &job.header, outcome);
            serve_caller(None);
        }
        let (mut last_task, mut last_caller, mut is_stopped) = (None, std::ptr::null(), false);
        while let Some(work) = self.wait(&mut source, thread, &mut job, &mut is_stopped) {
            if work == Work::Futures {
                node.resume_futures();
                continue;
            }
            let caller = source.latest();
            if last_caller != Arc::as_ptr(caller) {
                self.turn_to(caller, &job);
                last_caller = Arc::as_ptr(caller);
            }
            loop {
                if self.retirement.is_due_before_job(heap, &job.payload) {
                    node.announce_retirement();
                    caller.lock().give_back(thread, &mut job, reason::NO_DESCRIPTORS);
                    break;
                }
                let outcome =
                    run_job((node, caller), [thread; 2], &mut job, &mut reply, &mut last_task);
                if job.header.flags & flag::SETUP == 0 && self.retirement.is_due_after_job(heap) {
                    node.announce_retirement();
                }
                let mut locked = caller.lock();
                locked.answer(thread, &job.header, outcome);
                let taken = locked.take_next_job(thread, &mut job, || source.has_rival(node));
                drop(locked);
                match taken {
                    Taken::Job => {}
                    Taken::Unconfirmed if node.confirm_start(caller, thread, &mut job) => {}
                    _ => break,
                }
            }
        }
        if thread > 0 {
            self.serving_threads.fetch_sub(1, Relaxed);
        }
        self.drop_state();
        serve_caller(None);
    }

    /// A panic is kept for the end, because others may still need this process.
    fn drop_state(&self) {
        self.node.drop_actors();
        let dropped = catch(|| {
            state::clear();
            Ok(())
        });
        if let Err(error) = dropped {
            self.failure.get_or_init(|| error.during("cannot drop its state"));
        }
    }

    fn time_state_drop(&self) -> Option<Timer> {
        exit_timer::start(&self.node, self.grace?, "dropped its state")
    }

    #[cold]
    fn turn_to(&self, caller: &Arc<Connection>, job: &Frame) {
        if serve_caller(Some(self.node.peer(caller.clone()))).is_none() {
            self.node.catch_up();
        }
        if self.node.id == WorkerId::LEADER
            && job.header.flags & flag::MOVABLE != 0
            && self.node.members(|it| it.leader_works)
        {
            self.warning.call_once(|| {
                log::warn(
                    "this cluster has no workers, so its jobs run in the leader: \
                     timeouts cannot be enforced there, and a crash ends the program",
                );
            });
        }
    }

    /// `None` when the thread is done.
    #[inline]
    fn wait(
        &self,
        source: &mut JobSource,
        thread: usize,
        job: &mut Frame,
        is_stopped: &mut bool,
    ) -> Option<Work> {
        if !*is_stopped {
            let work = match self.node.config.threads {
                1 => self.node.next_work(source, thread, job),
                _ => self.wait_in_turn(source, thread, job),
            };
            *is_stopped = work == Work::Stop;
            if !*is_stopped {
                return Some(work);
            }
        }
        (thread == 0).then(|| self.linger(source, thread, job))?
    }

    #[inline(never)]
    fn wait_in_turn(&self, source: &mut JobSource, thread: usize, job: &mut Frame) -> Work {
        let _turn = loop {
            if let Some(turn) = if thread == 0 { self.turn.try_take() } else { self.turn.take() } {
                break turn;
            }
            let (waker, sleep) = (Waker::from(self.turn.clone()), || self.turn.wait_as_first());
            if let Some(work) = self.node.work_or_sleep((source, job), &waker, sleep) {
                return work;
            }
        };
        self.node.next_work(source, thread, job)
    }

    /// A worker that leaves while the cluster goes on first sees its own calls answered. One that is
    /// recycled also stays for as long as others hold its references, channels and actors.
    #[cold]
    fn linger(&self, source: &mut JobSource, thread: usize, job: &mut Frame) -> Option<Work> {
        let node = &self.node;
        let (mut pause, mut others_timer) = (Duration::ZERO, None);
        loop {
            if let Some(work) = node.late_work(source, thread, job, Instant::now() + pause) {
                return Some(work);
            }
            node.catch_up();
            // Acquire: [thread ended]
            let has_threads = self.other_threads.load(Acquire) > 0;
            // Only while no thread runs a job, which the kill would cost.
            others_timer = match has_threads && self.serving_threads.load(Relaxed) == 0 {
                true => others_timer.or_else(|| self.time_state_drop()),
                false => None,
            };
            let is_closing = node.members(|it| it.is_closing);
            let is_retiring = node.local.is_retiring.load(Relaxed);
            let is_needed = || {
                has_threads || is_retiring && !actors::is_empty() || node.has_open_calls(|_| true)
            };
            if !node.local.wakeups.has_jobs() && (is_closing || !is_needed()) {
                // Its state may hold handles.
                if !(state::is_empty() && actors::is_empty()) {
                    let _timer = self.time_state_drop();
                    self.drop_state();
                }
                node.local.is_spent.store(true, Relaxed);
                if is_closing || !(is_retiring && node.holds_data()) {
                    return None;
                }
            }
            pause = (pause * 2).clamp(FIRST_LOOK, SLOWEST_LOOK);
        }
    }
}

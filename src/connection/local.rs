//! What all the connections of one member of a cluster share.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, fence};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::task::Waker;
use std::thread::Thread;
use std::time::Duration;

use ringleader_shm::doorbell::{Bell, Bells};
use ringleader_shm::link::Endpoint;
use ringleader_shm::liveness::LivenessTable;
use ringleader_shm::sys::Generation;
use ringleader_shm::wait::WaitPolicy;
use ringleader_shm::{Changes, lock};

use super::wakeups::Wakeups;
use crate::base::WorkerId;
use crate::base::waiters::Waiters;
use crate::protocol::ancestry::Ancestry;
use crate::protocol::{MemberInfo, flag};
use crate::task::current::CancelFlags;

/// The settings that every member of a cluster shares.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Config {
    pub wait_policy: WaitPolicy,
    /// How many unanswered jobs a caller may have on one worker.
    pub queue_limit: usize,
    /// How long a task that was told to stop has, before its worker is killed.
    pub cancel_grace: Duration,
    /// How many jobs a worker runs at once.
    pub threads: usize,
    /// Whether a worker's shared memory is read-only to tasks, but for their buffers.
    pub guards_memory: bool,
    /// Whether workers are recycled, for which each job must be counted by itself.
    pub recycles: bool,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            wait_policy: WaitPolicy::default(),
            queue_limit: 1024,
            cancel_grace: Duration::from_millis(100),
            threads: 1,
            guards_memory: false,
            recycles: false,
        }
    }
}

pub(crate) struct Local {
    pub id: WorkerId,
    pub host: u32,
    pub config: Config,
    /// A forked child must leave the connections alone.
    pub generation: Generation,
    pub cancel_flags: Arc<CancelFlags>,
    pub(super) liveness: LivenessTable,
    bells: Bells,
    pub wakeups: Arc<Wakeups>,
    /// No other lock is taken under this one.
    pub ancestry: Mutex<Ancestry>,
    /// Counts what a thread that waits for jobs cannot see in the rings.
    pub job_changes: Changes,
    /// Those threads. Waking them runs no code of the user's, so any lock may be held.
    pub job_waiters: Mutex<Waiters>,
    /// An executor that serves other clusters too, and so cannot sleep on this one's bells.
    pub shared_executor: OnceLock<Thread>,
    /// The executor is to end once it finds no job.
    pub is_stopped: AtomicBool,
    pub is_retiring: AtomicBool,
    /// It has dropped its state, and stays only for its references and channels.
    pub is_spent: AtomicBool,
    /// It has been a pipeline's worker, and takes no more items.
    pub has_left_stage: AtomicBool,
    /// See [`Context::state_epoch`](crate::Context::state_epoch).
    pub state_epoch: AtomicU32,
}

impl Local {
    pub fn new(own: &MemberInfo, config: Config, endpoint: &Endpoint) -> Arc<Self> {
        let notify = |me: Weak<Self>| {
            move || {
                let local = me.upgrade().filter(|it| !it.generation.is_inherited());
                local.inspect(|it| it.notify_executors());
            }
        };
        Arc::new_cyclic(|me| Self {
            wakeups: Wakeups::new(notify(me.clone())),
            id: own.id,
            host: own.host,
            config,
            generation: Generation::current(),
            cancel_flags: CancelFlags::new(config.threads),
            liveness: endpoint.heap().liveness().clone(),
            bells: endpoint.bells().clone(),
            ancestry: Mutex::default(),
            job_changes: Changes::default(),
            job_waiters: Mutex::default(),
            shared_executor: OnceLock::new(),
            is_stopped: false.into(),
            is_retiring: false.into(),
            is_spent: false.into(),
            has_left_stage: false.into(),
            state_epoch: 0.into(),
        })
    }

    pub fn wake_service_thread(&self) {
        self.bells.ring(Bell::SERVICE);
    }

    /// Makes the threads that wait for jobs, or wait within one, look again.
    pub fn notify_executors(&self) {
        self.job_changes.add();
        // SeqCst: [shared executor]. On x86-64 the addition is a fence already.
        if !cfg!(target_arch = "x86_64") {
            fence(SeqCst);
        }
        self.shared_executor.get().into_iter().for_each(Thread::unpark);
        let wakers = lock(&self.job_waiters).drain();
        wakers.for_each(Waker::wake);
    }

    pub fn stop_executor(&self) {
        self.is_stopped.store(true, Relaxed);
        self.notify_executors();
    }

    /// Whether `slot`, on a stack, is one of the first thread's.
    pub fn is_on_first_thread(&self, slot: usize) -> bool {
        slot.is_multiple_of(self.config.threads)
    }

    /// Whether a job with these flags is returned because the worker is retiring.
    #[inline(always)]
    pub(super) fn declines(&self, flags: u16) -> bool {
        self.is_retiring.load(Relaxed)
            && (flags & flag::MOVABLE != 0 || self.is_spent.load(Relaxed))
    }
}

//! The job that this thread is running, and whether it has been told to stop.

use std::cell::{Cell, RefCell};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use ringleader_shm::link::{JOB_SLOTS, STACK_SLOTS};

use super::Task;
use crate::base::{Error, ErrorKind, Result};

/// A running job has a *slot*, which is its place in the status block and in [`CancelFlags`]. A
/// thread's first job has the thread's number. While a task waits, its thread may run another job
/// *above* it, whose slot is higher by the number of threads. A job that is a future has a slot beyond
/// all those.
#[derive(Clone, Copy)]
pub(crate) struct CurrentJob {
    pub task: &'static Task,
    /// The address of the node that it runs for. A process can be in several clusters.
    pub node: usize,
    pub call: u64,
    pub slot: u16,
    /// The slot of its lowest ancestor on this thread with none but ancestors between them, or else
    /// its own. It is cancelled with any of those. For a future, it is the job's [level](Self::level).
    pub first_slot: u16,
    /// Those of its frame, and [`Self::ADMITS_ALL`].
    pub flags: u16,
    /// The depth of the calls that it makes, and the least of those that may start above it.
    pub floor: u8,
}

thread_local! {
    static JOB: Cell<Option<CurrentJob>> = const { Cell::new(None) };
    static FLAGS: RefCell<Option<Arc<CancelFlags>>> = const { RefCell::new(None) };
}

impl CurrentJob {
    /// Any job that is deep enough may start above it, also where no deadlock is in sight. As a `bool`
    /// this would hold the tag of an `Option`, whose copies would then stall the CPU. It shares its bit with
    /// `flag::DETACHED`, which is never sent, and is set only after a job's flags have been copied here.
    pub const ADMITS_ALL: u16 = 1 << 12;

    #[inline]
    pub fn get() -> Option<Self> {
        JOB.get()
    }

    /// Tells it from the other jobs of this process, but for one of another caller that has had the
    /// same number and slot.
    #[inline]
    pub fn key(&self) -> u64 {
        u64::from(self.slot) << 48 ^ self.call
    }

    #[inline]
    pub fn is_future(&self) -> bool {
        usize::from(self.slot) >= STACK_SLOTS
    }

    /// The slot that stands for its place on the thread's stack.
    pub fn level(&self) -> usize {
        if self.is_future() { self.first_slot } else { self.slot }.into()
    }

    /// Makes it this thread's job until the result is dropped.
    #[inline]
    pub fn enter(self) -> impl Drop {
        struct Restore(Option<CurrentJob>);
        impl Drop for Restore {
            #[inline]
            fn drop(&mut self) {
                JOB.set(self.0);
            }
        }
        Restore(JOB.replace(Some(self)))
    }

    /// Sets [`Self::ADMITS_ALL`] for the rest of this thread's job.
    pub fn admit_all_from_now() {
        JOB.set(JOB.get().map(|job| Self { flags: job.flags | Self::ADMITS_ALL, ..job }));
    }
}

/// For each slot, the call that was told to stop, or zero.
pub(crate) struct CancelFlags {
    calls: Box<[AtomicU64]>,
    threads: usize,
}

impl CancelFlags {
    pub fn new(threads: usize) -> Arc<Self> {
        Arc::new(Self { calls: (0..JOB_SLOTS).map(|_| AtomicU64::new(0)).collect(), threads })
    }

    /// Says which flags [`check_cancellation`] reads on this thread.
    pub fn use_on_this_thread(flags: Option<Arc<Self>>) {
        FLAGS.set(flags);
    }

    #[inline]
    pub fn set(&self, slot: usize, call: u64) {
        self.calls[slot].store(call, Relaxed);
    }

    #[inline]
    pub fn is_set(&self, slot: usize, call: u64) -> bool {
        self.calls[slot].load(Relaxed) == call
    }

    #[inline]
    pub fn is_cancelled(&self, job: &CurrentJob) -> bool {
        self.is_set(job.slot.into(), job.call)
            || job.first_slot < job.slot && self.is_inherited(job)
    }

    /// Whether an ancestor beneath the job is cancelled, and cannot return before the job has.
    pub fn is_inherited(&self, job: &CurrentJob) -> bool {
        let beneath = &self.calls[job.first_slot.into()..job.level()];
        beneath.iter().step_by(self.threads).any(|call| call.load(Relaxed) != 0)
    }
}

/// Fails if this thread is running a job that has been told to stop.
#[inline]
pub(crate) fn check_cancellation() -> Result<()> {
    let is_cancelled = |job| {
        let look = |flags: &Arc<CancelFlags>| flags.is_cancelled(&job);
        FLAGS.try_with(|flags| flags.borrow().as_ref().is_some_and(look)) == Ok(true)
    };
    if JOB.get().is_some_and(is_cancelled) { Err(cancelled_wait()) } else { Ok(()) }
}

#[cold]
pub(crate) fn cancelled_wait() -> Error {
    Error::new(ErrorKind::Cancelled, "the job that waits for it was cancelled, or is out of time")
}

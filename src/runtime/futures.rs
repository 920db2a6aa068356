//! The jobs that wait without their thread: async tasks, streams, and methods whose actor is busy.
//!
//! They are all on a process's first executor thread, which polls them between its other jobs.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::sync::Arc;
use std::task::Wake;

use ringleader_shm::frame::Header;

use super::node::{Node, Peer};
use super::telemetry::Measured;
use crate::base::{Error, ErrorKind, Result};
use crate::connection::{Connection, JobWaker, MAX_FUTURES};
use crate::protocol::flag;
use crate::task::Task;
use crate::task::current::CurrentJob;
use crate::task::registry::JobFuture;

pub(super) struct DetachedJob {
    pub future: JobFuture,
    pub caller: Arc<Peer>,
    pub header: Header,
    pub task: &'static Task,
    pub waker: Arc<JobWaker>,
    pub has_been_polled: bool,
    pub measured: Option<Measured>,
}

thread_local! {
    /// By the address of the node, and the slot. One that is being polled is not here.
    static JOBS: RefCell<BTreeMap<(usize, usize), DetachedJob>> = const { RefCell::new(BTreeMap::new()) };
    /// No less than the depth of any of them.
    static DEEPEST: Cell<Option<u8>> = const { Cell::new(None) };
}

/// Whether this thread may have a future of at least this depth.
pub(super) fn has_future_at(depth: u8) -> bool {
    DEEPEST.get().is_some_and(|deepest| deepest >= depth)
}

impl Node {
    /// Lets `job`, which is running on this thread, go on as `future` in a slot of its own.
    pub(super) fn detach(
        &self,
        (caller, job): (&Arc<Connection>, CurrentJob),
        header: &mut Header,
        future: JobFuture,
        measured: Option<Measured>,
    ) -> Result<()> {
        let waker = self.local.wakeups.add_job().ok_or_else(|| {
            let why = format!(
                "a worker has at most {MAX_FUTURES} async jobs, streams and waiting methods"
            );
            Error::new(ErrorKind::Full, why)
        })?;
        caller.record_detachment(job.slot.into(), waker.slot, job.call);
        waker.wake_by_ref();
        let (caller, task) = (self.peer(caller.clone()), job.task);
        let has_been_polled = false;
        self.put_future(DetachedJob {
            future,
            caller,
            header: *header,
            task,
            waker,
            has_been_polled,
            measured,
        });
        header.flags |= flag::DETACHED;
        Ok(())
    }

    pub(super) fn put_future(&self, job: DetachedJob) {
        DEEPEST.set(DEEPEST.get().max(Some(job.header.depth)));
        JOBS.with_borrow_mut(|jobs| jobs.insert((self.address(), job.waker.slot), job));
    }

    pub(super) fn take_future(&self, slot: usize) -> Option<DetachedJob> {
        JOBS.with_borrow_mut(|jobs| {
            let job = jobs.remove(&(self.address(), slot));
            DEEPEST.set(DEEPEST.get().filter(|_| !jobs.is_empty()));
            job
        })
    }
}

//! What a running task can learn and report.

use std::cell::{Cell, RefCell};
use std::fmt;
use std::sync::Arc;

use ringleader_shm::frame::Header;

use crate::codec::parameters::Travels;
use crate::node::Peer;
use crate::protocol::{flag, kind};
use crate::{Result, WorkerId, codec, events};

thread_local! {
    /// The peer that this thread runs jobs for, and the thread's number.
    static STATION: RefCell<Option<(Arc<Peer>, usize)>> = const { RefCell::new(None) };
    /// The call and the flags of the running job.
    static JOB: Cell<Option<(u64, u8)>> = const { Cell::new(None) };
}

/// Makes this thread an executor until the result is dropped.
pub(super) fn enter(peer: &Arc<Peer>, thread: usize) -> impl Drop {
    struct Leave;
    impl Drop for Leave {
        fn drop(&mut self) {
            STATION.take();
        }
    }
    STATION.set(Some((peer.clone(), thread)));
    Leave
}

/// Makes `job` this thread's current one until the result is dropped.
#[inline]
pub(super) fn begin(job: &Header) -> impl Drop {
    struct End;
    impl Drop for End {
        #[inline]
        fn drop(&mut self) {
            JOB.set(None);
        }
    }
    JOB.set(Some((job.call, job.flags)));
    End
}

pub(super) fn is_in_job() -> bool {
    JOB.get().is_some()
}

/// A running job, as its task sees it. A task gets it by taking a `&Context`, which `job` leaves
/// out, or from [`Context::current`]. Clones can go to the task's other threads.
///
/// ```
/// use ringleader::{Context, task};
///
/// #[task]
/// fn count(up_to: u64, context: &Context) -> ringleader::Result<()> {
///     for step in (0..up_to).take_while(|_| !context.is_cancelled()) {
///         context.emit(step)?;
///     }
///     Ok(())
/// }
///
/// let job = count::job(100);
/// ```
#[derive(Clone)]
pub struct Context(Option<Running>);

#[derive(Clone)]
struct Running {
    peer: Arc<Peer>,
    thread: usize,
    call: u64,
    flags: u8,
}

impl Context {
    /// The job that this thread is running. Anywhere else it is a context that is never cancelled
    /// and drops its events, with which a task can be called in place.
    pub fn current() -> Self {
        Self(JOB.get().and_then(|(call, flags)| {
            let (peer, thread) = STATION.with_borrow(Clone::clone)?;
            Some(Running { peer, thread, call, flags })
        }))
    }

    /// The worker that runs the job; outside a job, [`WorkerId::LEADER`].
    pub fn worker_id(&self) -> WorkerId {
        self.0.as_ref().map_or(WorkerId::LEADER, |job| job.peer.node.id)
    }

    /// Whether the job was cancelled or is out of time. A task that then returns within the
    /// [grace](crate::ClusterBuilder::cancel_grace) saves its worker. It takes a nanosecond.
    pub fn is_cancelled(&self) -> bool {
        self.0.as_ref().is_some_and(|job| job.peer.is_cancelled(job.thread, job.call))
    }

    /// Sends `event` to the caller's [`Events`](crate::Events). If the caller has not asked for
    /// events, it is only dropped. It fails if the event cannot be encoded.
    pub fn emit<E: Travels>(&self, event: E) -> Result<()> {
        let Some(job) = self.0.as_ref().filter(|job| job.flags & flag::REPORTED != 0) else {
            return Ok(());
        };
        let task = events::type_tag::<E>();
        let header = Header { kind: kind::EVENT, call: job.call, task, ..Header::default() };
        codec::to_payload(event)
            .and_then(|payload| job.peer.notify(&header, &payload))
            .map_err(|error| error.during("cannot send an event"))
    }
}

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Context").field("worker", &self.worker_id()).finish_non_exhaustive()
    }
}

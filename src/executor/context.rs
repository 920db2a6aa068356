//! What a running task can learn and report.

use std::cell::RefCell;
use std::fmt;
use std::sync::Arc;

use ringleader_shm::frame::Header;

use crate::codec::parameters::Travels;
use crate::node::{Level, Node, Peer};
use crate::protocol::{flag, kind};
use crate::{Artifact, Error, Result, WorkerId, codec, events};

thread_local! {
    /// The peer whose job this thread runs, or ran last.
    static CALLER: RefCell<Option<Arc<Peer>>> = const { RefCell::new(None) };
}

/// Says whose jobs this thread runs now, and returns whose it ran.
pub(super) fn serve(caller: Option<Arc<Peer>>) -> Option<Arc<Peer>> {
    CALLER.replace(caller)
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
    level: Level,
}

impl Context {
    /// The job that this thread is running. Anywhere else it is a context that is never cancelled
    /// and drops its events, with which a task can be called in place.
    pub fn current() -> Self {
        Self(Level::current().and_then(|level| {
            Some(Running { peer: CALLER.try_with(|it| it.borrow().clone()).ok()??, level })
        }))
    }

    pub(crate) fn node(&self) -> Result<&Arc<Node>> {
        let outside = || Error::invalid("outside a job, a context has no cluster");
        let node = self.0.as_ref().map(|job| &job.peer.node).ok_or_else(outside)?;
        node.check_process().map(|()| node)
    }

    /// The peer that has called it, and that peer's number for the call.
    pub(crate) fn call(&self) -> Option<(&Arc<Peer>, u64)> {
        self.0.as_ref().map(|job| (&job.peer, job.level.call))
    }

    pub(crate) fn calling_peer(&self) -> Option<&Arc<Peer>> {
        self.0.as_ref().map(|job| &job.peer)
    }

    /// The worker that runs the job; outside a job, [`WorkerId::LEADER`].
    pub fn worker_id(&self) -> WorkerId {
        self.0.as_ref().map_or(WorkerId::LEADER, |job| job.peer.node.id)
    }

    /// Whether the job was cancelled or is out of time, or its caller has died. A task that then returns
    /// within the [grace](crate::ClusterBuilder::cancel_grace) saves its worker. It takes a nanosecond.
    pub fn is_cancelled(&self) -> bool {
        self.0
            .as_ref()
            .is_some_and(|job| job.peer.node.is_cancelled(job.level.slot as usize, job.level.call))
    }

    /// The file that [`ClusterBuilder::artifact`](crate::ClusterBuilder::artifact) has given this
    /// name. Any other name is `Invalid`.
    pub fn artifact(&self, name: &str) -> Result<Artifact> {
        self.node()?.identity.artifacts.get(name)
    }

    /// Sends `event` to the caller's [`Events`](crate::Events). If the caller has not asked for
    /// events, it is only dropped. It fails if the event cannot be encoded.
    pub fn emit<E: Travels>(&self, event: E) -> Result<()> {
        let Some(job) = self.0.as_ref().filter(|job| job.level.flags & flag::REPORTED != 0) else {
            return Ok(());
        };
        let task = events::type_tag::<E>();
        let header = Header { kind: kind::EVENT, call: job.level.call, task, ..Header::default() };
        (job.peer.node.check_process().and_then(|()| codec::to_payload(event)))
            .and_then(|payload| job.peer.notify(&header, &payload))
            .map_err(|error| error.during("cannot send an event"))
    }
}

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Context").field("worker", &self.worker_id()).finish_non_exhaustive()
    }
}

//! What a running task can learn and report, and the cluster as it sees it.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use ringleader_shm::frame::Header;

use super::pool::Pool;
use super::worker::Worker;
use crate::base::artifact::Artifact;
use crate::base::{Error, Result, WorkerId};
use crate::codec;
use crate::codec::parameters::Travels;
use crate::protocol::{Selection, flag, kind};
use crate::runtime::{Node, Peer, calling_peer};
use crate::task::current::CurrentJob;
use crate::task::events;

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
    caller: Arc<Peer>,
    job: CurrentJob,
}

impl Context {
    /// The job that this thread is running. Anywhere else it is a context that is never cancelled
    /// and drops its events, with which a task can be called in place.
    pub fn current() -> Self {
        Self(CurrentJob::get().and_then(|job| Some(Running { caller: calling_peer()?, job })))
    }

    pub(crate) fn node(&self) -> Result<&Arc<Node>> {
        let outside = || Error::invalid("outside a job, a context has no cluster");
        let node = self.0.as_ref().map(|it| &it.caller.node).ok_or_else(outside)?;
        node.check_process().map(|()| node)
    }

    /// The peer that has called it, and that peer's number for the call.
    pub(crate) fn call(&self) -> Option<(&Peer, u64)> {
        self.0.as_ref().map(|it| (&*it.caller, it.job.call))
    }

    /// The worker that runs the job; outside a job, [`WorkerId::LEADER`].
    pub fn worker_id(&self) -> WorkerId {
        self.0.as_ref().map_or(WorkerId::LEADER, |it| it.caller.node.id)
    }

    /// Whether the job was cancelled or is out of time, or its caller has died. A task that then returns
    /// within the [grace](crate::ClusterBuilder::cancel_grace) saves its worker. It takes a nanosecond.
    pub fn is_cancelled(&self) -> bool {
        self.0.as_ref().is_some_and(|it| it.caller.node.local.cancel_flags.is_cancelled(&it.job))
    }

    /// In a stage: a number that rises when this stage, or one before it, has begun again without its
    /// state. That is no later than for the first item which the loss can have changed. It is 0 until
    /// then, and outside stages.
    pub fn state_epoch(&self) -> u64 {
        self.0.as_ref().map_or(0, |it| it.caller.node.local.state_epoch.load(Relaxed).into())
    }

    /// The file that [`ClusterBuilder::artifact`](crate::ClusterBuilder::artifact) has given this
    /// name. Any other name is `Invalid`.
    pub fn artifact(&self, name: &str) -> Result<Artifact> {
        self.node()?.identity.artifacts.get(name)
    }

    /// Sends `event` to the caller's [`Events`](crate::Events). If the caller has not asked for
    /// events, it is only dropped. It fails if the event cannot be encoded.
    pub fn emit<E: Travels>(&self, event: E) -> Result<()> {
        let reported = self.0.as_ref().filter(|it| it.job.flags & flag::REPORTED != 0);
        let Some(Running { caller, job }) = reported else { return Ok(()) };
        let Peer { node, connection } = &**caller;
        let task = events::type_tag::<E>();
        let header = Header { kind: kind::EVENT, call: job.call, task, ..Header::default() };
        (node.check_process().and_then(|()| codec::to_payload(event)))
            .and_then(|payload| node.report_to(connection, &header, &payload))
            .map_err(|error| error.during("cannot send an event"))
    }
}

/// Outside a job these fail with `Invalid`, or find no workers.
///
/// A call that a task makes is *nested*. While the task waits for it, or for a reference or a
/// channel, its thread runs the jobs that the wait may depend on, and no others.
impl Context {
    /// The pool of all the cluster's workers.
    pub fn pool(&self) -> Result<Pool> {
        Ok(Pool::new(self.node()?, Selection::All))
    }

    /// The cluster's living workers, by id. Whatever the leader knew of them when it last sent
    /// this worker anything is known here.
    pub fn workers(&self) -> Vec<Worker> {
        let workers = self.pool().map(|pool| pool.workers()).unwrap_or_default();
        workers.into_iter().filter(|worker| worker.id() != WorkerId::LEADER).collect()
    }

    /// Those of the [`workers`](Self::workers) that share this one's host.
    pub fn local_workers(&self) -> Vec<Worker> {
        self.workers().into_iter().filter(Worker::is_local).collect()
    }

    /// The member with this id. One that the cluster never had is `Invalid`; one that has ended
    /// gives the cause.
    pub fn worker(&self, id: impl Into<WorkerId>) -> Result<Worker> {
        let node = self.node()?;
        node.catch_up();
        node.find_member(id.into()).map(|it| Worker(node.peer(it)))
    }

    /// The process that runs this job.
    pub fn this_worker(&self) -> Result<Worker> {
        self.worker(self.worker_id())
    }

    /// The process that started the cluster.
    pub fn leader(&self) -> Result<Worker> {
        self.worker(WorkerId::LEADER)
    }

    /// The process that submitted this job.
    pub fn caller(&self) -> Result<Worker> {
        self.worker(self.call().map_or(WorkerId::LEADER, |(caller, _)| caller.connection.id))
    }
}

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Context").field("worker", &self.worker_id()).finish_non_exhaustive()
    }
}

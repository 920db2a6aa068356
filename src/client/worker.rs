//! A handle on one worker process.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::mem::ManuallyDrop;
use std::sync::Arc;

use ringleader_shm::frame::Payload;

use super::archived::{Handle, Words, archive_handle, malformed};
use super::verbs::{Target, define_verbs};
use crate::base::{Result, WorkerId};
use crate::protocol::call::Route;
use crate::protocol::{MemberInfo, Selection, flag};
use crate::runtime::{CallHandle, Condition, Ended, LinkWait, Node, Peer};
use crate::task::EncodedJob;

/// One worker process. It runs this process's jobs in the order in which they were submitted.
///
/// Clones are cheap, and any number of threads may use them at once. Once the process has ended,
/// every job fails at once; a replacement is another `Worker`.
///
/// It can be an argument or a result, and works in any process of its cluster. The leader is a
/// `Worker` too: its jobs run on threads that start with the first one, and that cannot be killed.
#[derive(Clone)]
pub struct Worker(pub(crate) Arc<Peer>);

impl Worker {
    /// Its number in the cluster.
    pub fn id(&self) -> WorkerId {
        self.0.connection.id
    }

    /// Its process id, on its own host.
    pub fn pid(&self) -> u32 {
        self.0.connection.info.pid
    }

    /// Whether it shares this process's host, and so its memory.
    pub fn is_local(&self) -> bool {
        !self.0.connection.is_remote()
    }

    /// Whether its process exists. One that is stopped in a debugger is alive.
    pub fn is_alive(&self) -> bool {
        self.0.node.catch_up();
        self.0.connection.is_alive()
    }

    /// [Cancels](crate::Pending::cancel) what it is running for this process, and returns how many
    /// jobs that is. Queued jobs go on, and an idle worker is left alone.
    pub fn interrupt(&self) -> usize {
        self.0.interrupt()
    }

    define_verbs!();

    /// A job that has retries comes back to this worker through the pools' queue.
    #[inline(always)]
    fn route(&self, job: &EncodedJob, flags: u16) -> ManuallyDrop<Route> {
        let pool = job.has_retries().then(|| Selection::One(self.id()));
        // It owns nothing, and a destructor would make the compiler copy the call's handle.
        ManuallyDrop::new(self.0.node.route_from_here(flags, pool))
    }

    #[inline(always)]
    pub(crate) fn submit_with(&self, job: &mut EncodedJob, flags: u16) -> Result<CallHandle> {
        let route = self.route(job, flags);
        CallHandle::submit(&self.0, &self.0.connection, job, &route).map_err(Into::into)
    }
}

impl Target for Worker {
    #[inline]
    fn node(&self) -> &Arc<Node> {
        &self.0.node
    }

    fn room(&self) -> impl Condition<Output = ()> + Send {
        LinkWait::for_room(&self.0, false)
    }

    #[inline]
    fn seems_to_have_room(&self) -> bool {
        self.0.connection.load() < self.0.node.config.queue_limit
    }

    #[inline(always)]
    fn submit(&self, job: &mut EncodedJob) -> Result<CallHandle> {
        self.submit_with(job, 0)
    }

    fn run(&self, job: &mut EncodedJob, value: &mut Payload) -> Ended {
        let route = self.route(job, flag::BLOCKING);
        CallHandle::call(&self.0, &self.0.connection, (job, &route), value)?
    }

    fn submit_unwanted(&self, job: &mut EncodedJob) -> Result<()> {
        let route = self.route(job, flag::UNWANTED);
        Ok(self.0.node.submit(&self.0.connection, job, &route, None).map(drop)?)
    }
}

impl Handle for Worker {
    fn to_words(&self) -> Result<Vec<u64>> {
        Ok([&self.0.node.identity.cluster[..], &self.0.connection.info.to_words()].concat())
    }

    fn from_words(words: Words) -> Result<Self> {
        let (&cluster, info) = words.numbers.split_first_chunk().ok_or_else(malformed)?;
        Ok(Self(Node::of(cluster)?.peer_for(MemberInfo::from_words(info)?)))
    }
}

archive_handle!(Worker);

impl PartialEq for Worker {
    fn eq(&self, other: &Self) -> bool {
        self.id() == other.id() && Arc::ptr_eq(&self.0.node, &other.0.node)
    }
}

impl Eq for Worker {}

impl Hash for Worker {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.id().hash(state);
    }
}

impl From<&Worker> for WorkerId {
    fn from(worker: &Worker) -> Self {
        worker.id()
    }
}

impl From<Worker> for WorkerId {
    fn from(worker: Worker) -> Self {
        worker.id()
    }
}

impl fmt::Debug for Worker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Worker").field("id", &self.id().get()).field("pid", &self.pid()).finish()
    }
}

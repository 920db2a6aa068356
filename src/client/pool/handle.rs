//! A pool, and how it gives a job to a worker.

use std::fmt;
use std::sync::Arc;

use arc_swap::{ArcSwap, Guard};
use ringleader_shm::frame::Payload;

use crate::base::{Result, WorkerId};
use crate::client::archived::{Handle, Words, archive_handle, malformed};
use crate::client::verbs::{Target, define_verbs};
use crate::client::worker::Worker;
use crate::protocol::call::Route;
use crate::protocol::{MemberInfo, Selection, WorkerSlot, flag};
use crate::runtime::{CallHandle, Condition, Ended, Node, Peer, PoolMembers, PoolWait};
use crate::task::EncodedJob;

/// Some workers, of which each job gets the least busy.
///
/// A job that crashes, hangs or is cancelled costs only itself: the jobs queued behind it move to
/// other workers, and use up no retries. Small jobs are sent ahead in batches, and are taken back
/// within milliseconds if they wait behind a slow one while another worker is idle.
///
/// Clones are cheap, and any number of threads may use them at once. It can be an argument or a
/// result. Each process then places its own jobs, and knows nothing of the others'.
#[derive(Clone)]
pub struct Pool(Arc<Shared>);

struct Shared {
    /// Any member of its cluster, through which it and its calls reach the node.
    home: Arc<Peer>,
    selection: Selection,
    /// For a pool of one worker: how another process can reach that one.
    only: Option<MemberInfo>,
    /// A snapshot, so that the threads which submit share no lock.
    members: ArcSwap<PoolMembers>,
}

impl Pool {
    pub(crate) fn new(node: &Arc<Node>, selection: Selection) -> Self {
        Self::with(node.peer(node.own_connection()), selection, None)
    }

    fn with(home: Arc<Peer>, selection: Selection, only: Option<MemberInfo>) -> Self {
        home.node.catch_up();
        let members = ArcSwap::new(home.node.pool_members(&selection));
        Self(Arc::new(Shared { home, selection, only, members }))
    }

    /// Those of its workers that this process can reach.
    #[inline(always)]
    pub(in crate::client) fn members(&self) -> Guard<Arc<PoolMembers>> {
        let members = self.0.members.load();
        if members.version == self.0.home.node.membership_version() {
            members
        } else {
            self.refresh()
        }
    }

    #[cold]
    fn refresh(&self) -> Guard<Arc<PoolMembers>> {
        let members = self.0.home.node.pool_members(&self.0.selection);
        self.0.members.store(members.clone());
        Guard::from_inner(members)
    }

    /// How many jobs it can run at once. It is at least one.
    pub(super) fn threads(&self) -> usize {
        self.members().workers.len().max(1) * self.0.home.node.config.threads
    }

    /// Whether they can all write to this process's blocks. A worker that is guarded, or beyond a
    /// bridge, cannot.
    pub(super) fn shares_memory_with(&self, members: &PoolMembers) -> bool {
        !self.0.home.node.config.guards_memory && !members.workers.iter().any(|it| it.is_remote())
    }

    /// If it has workers and [shares memory](Self::shares_memory_with) with them: a pool of those and their
    /// replacements, which no worker on another host can join.
    pub(super) fn fixed_if_sharing_memory(&self) -> Option<Self> {
        let (members, node) = (self.members(), &self.0.home.node);
        let slots = members.workers.iter().map(|it| node.slot_of(it)).collect();
        let fixed = match self.0.selection {
            Selection::All => {
                Self::with(self.0.home.clone(), Selection::Slots(Arc::new(slots)), None)
            }
            _ => self.clone(),
        };
        // A worker that is missing now may have its place on another host.
        let members = fixed.members();
        let is_whole = !members.workers.is_empty() && !members.expects_more;
        (is_whole && self.shares_memory_with(&members)).then_some(fixed)
    }

    /// That of a job which this thread submits now.
    #[inline(always)]
    pub(super) fn route(&self, flags: u16) -> Route {
        let pool = Some(self.0.selection.clone());
        self.0.home.node.route_from_here(flags | flag::MOVABLE, pool)
    }

    /// Its living workers, by id.
    pub fn workers(&self) -> Vec<Worker> {
        let node = &self.0.home.node;
        node.catch_up();
        let workers = node.select(&self.0.selection).0.into_iter();
        workers.filter(|it| it.is_alive()).map(|it| Worker(node.peer(it))).collect()
    }

    /// [Interrupts](Worker::interrupt) each of its workers, and returns how many jobs that is.
    pub fn interrupt(&self) -> usize {
        self.workers().iter().map(Worker::interrupt).sum()
    }

    define_verbs!();
}

impl Target for Pool {
    #[inline]
    fn node(&self) -> &Arc<Node> {
        &self.0.home.node
    }

    fn room(&self) -> impl Condition<Output = ()> + Send {
        let line = (self.0.selection.clone(), self.0.home.node.depth());
        PoolWait::for_room(&self.0.home.node, line, self.members().clone())
    }

    #[inline]
    fn seems_to_have_room(&self) -> bool {
        self.0.home.node.pools_have_room()
    }

    #[inline]
    fn submit(&self, job: &mut EncodedJob) -> Result<CallHandle> {
        let (node, route) = (&self.0.home.node, &self.route(0));
        let sent = node.place(&self.members(), (job, route), |to, job| {
            CallHandle::submit(&self.0.home, to, job, route)
        });
        sent.unwrap_or_else(|| Ok(CallHandle::enqueue(&self.0.home, job, route)))
    }

    fn run(&self, job: &mut EncodedJob, value: &mut Payload) -> Ended {
        let (node, route) = (&self.0.home.node, &self.route(flag::BLOCKING));
        match node.place(&self.members(), (job, route), |to, job| {
            CallHandle::call(&self.0.home, to, (job, route), value)
        }) {
            Some(ended) => ended?,
            None => CallHandle::enqueue(&self.0.home, job, route).wait_to_end(value),
        }
    }

    fn submit_unwanted(&self, job: &mut EncodedJob) -> Result<()> {
        let members = self.members();
        members.check().map_err(|error| error.in_task(job.task.name()))?;
        self.0.home.node.submit_to_pool(&members, job, &self.route(flag::UNWANTED), None)
    }
}

/// A pool of this one worker. When it is gone, the pool is `Closed`.
impl From<Worker> for Pool {
    fn from(worker: Worker) -> Self {
        Self::with(worker.0.clone(), Selection::One(worker.id()), Some(worker.0.connection.info))
    }
}

const ALL: u64 = 0;
const SLOTS: u64 = 1;
const ONE: u64 = 2;

impl Handle for Pool {
    fn to_words(&self) -> Result<Vec<u64>> {
        let (form, rest) = match (&self.0.selection, self.0.only) {
            (_, Some(only)) => (ONE, only.to_words().into()),
            (Selection::Slots(slots), _) => (SLOTS, slots.iter().map(|it| it.0.get()).collect()),
            _ => (ALL, Vec::new()),
        };
        Ok([&self.0.home.node.identity.cluster[..], &[form], &rest].concat())
    }

    fn from_words(words: Words) -> Result<Self> {
        let (&[high, low, form], rest) = words.numbers.split_first_chunk().ok_or_else(malformed)?;
        let node = Node::of([high, low])?;
        let slots = || rest.iter().map(|&it| WorkerSlot(WorkerId(it))).collect();
        match form {
            ALL => Ok(Self::new(&node, Selection::All)),
            SLOTS => Ok(Self::new(&node, Selection::Slots(Arc::new(slots())))),
            ONE => Ok(Worker(node.peer_for(MemberInfo::from_words(rest)?)).into()),
            _ => Err(malformed()),
        }
    }
}

archive_handle!(Pool);

impl fmt::Debug for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Pool").field(&self.workers()).finish()
    }
}

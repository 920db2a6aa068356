//! One process's membership of one cluster: its peers, and the ways of waiting for them.
//!
//! A thread that waits for a frame reads the rings itself. The service thread reads them only for
//! urgent frames, for full rings and for async tasks, and runs the timers.
//!
//! Locks are taken in one order: a pipeline's, a supervisor's, the desk's, a pool's, a peer's, the
//! leader's as a peer, an object's, then the node's own.

mod async_wait;
mod calls;
mod conditions;
mod desk;
mod directory;
mod distance;
mod inbound;
mod intake;
mod linking;
mod messages;
mod nesting;
mod objects;
mod outbound;
mod peer;
mod posts;
mod questions;
mod quick;
mod service;
mod session;
mod stopping;
mod telemetry;
mod wait;
mod waiters;

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::Duration;

pub(crate) use async_wait::AsyncWait;
pub(crate) use calls::{CallId, Completion, Ending, Outcome, Receiver, Sink, SinkId};
pub(crate) use conditions::{Reply, Room};
pub(crate) use desk::{Follower, News};
pub(crate) use directory::Fate;
pub(crate) use intake::{Callers, Work};
pub(crate) use messages::{Effects, Message, Run};
pub(crate) use nesting::{Level, promise};
pub(crate) use objects::Object;
pub(crate) use outbound::Refusal;
pub(crate) use peer::{Happening, LastDays, Overseer, Peer, Peers, Watch};
pub(crate) use posts::{Outlook, Posts, Selection, Standing};
pub(crate) use questions::{Answer, Question};
pub(crate) use quick::Headway;
use ringleader_shm::frame::{Frame, Payload};
use ringleader_shm::heap::Heap;
use ringleader_shm::link::Endpoint;
use ringleader_shm::lock;
use ringleader_shm::sys::{Generation, PerProcess};
use ringleader_shm::wait::WaitPolicy;
pub(crate) use service::Reminder;
use slab::Slab;
pub(crate) use stopping::Stop;
pub(crate) use telemetry::{Signal, Telemetry, this_thread};
pub(crate) use wait::Condition;
pub(crate) use waiters::{Place, Waiters};

use crate::artifact::Artifacts;
use crate::protocol::{Card, ClusterId};
use crate::{Error, ErrorKind, Result, Topology, WorkerId};

/// The settings that every member of a cluster shares.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Rules {
    pub wait_policy: WaitPolicy,
    /// How many unanswered jobs a caller may have on one worker.
    pub queue_limit: usize,
    /// How long a task that was told to stop has, before its worker is killed.
    pub cancel_grace: Duration,
    /// How many jobs a worker runs at once.
    pub threads: usize,
}

impl Default for Rules {
    fn default() -> Self {
        Self {
            wait_policy: WaitPolicy::default(),
            queue_limit: 1024,
            cancel_grace: Duration::from_millis(100),
            threads: 1,
        }
    }
}

type SomeObject = Arc<dyn Object>;

/// What the modules above do for a node.
#[derive(Clone, Copy)]
pub(crate) struct Hooks {
    /// Starts threads that run jobs, in a process that has none.
    pub start_executor: fn(&Arc<Node>) -> Result<()>,
    /// Runs and answers a job that a waiting task has taken, with its slot.
    pub run_nested: fn(&Arc<Peer>, usize, &mut Frame),
    /// Makes the object that a message is for, if that message is one that may.
    pub create: fn(&Arc<Node>, Message, &Payload) -> Result<Option<SomeObject>>,
}

/// Who a node is.
pub(crate) struct Identity {
    pub cluster: ClusterId,
    pub card: Card,
    pub topology: Topology,
    pub artifacts: Artifacts,
}

/// This process's nodes, for the handles that arrive to find theirs.
static NODES: PerProcess<Mutex<Vec<Weak<Node>>>> = PerProcess::new();

pub(crate) struct Node {
    pub id: WorkerId,
    pub identity: Identity,
    pub rules: Rules,
    /// A forked child must leave it alone.
    pub generation: Generation,
    pub endpoint: Endpoint,
    /// The pools that have unfinished jobs. They live on without handles, and a shutdown ends them.
    pub busy_pools: Mutex<Slab<Arc<dyn Sink>>>,
    /// Where warnings go, if not straight to the log.
    pub warnings: OnceLock<Box<dyn Fn(Error) + Send + Sync>>,
    pub telemetry: Telemetry,
    hooks: Hooks,
    is_closed: AtomicBool,
    /// Those that have a link. A member can have two: one proposed by each side.
    peers: Mutex<Peers>,
    directory: Mutex<directory::Directory>,
    desk: desk::Desk,
    objects: objects::Objects,
    intake: intake::Intake,
    alarms: wait::Alarms,
    service: service::Service,
}

impl Node {
    /// It must be [dissolved](Self::dissolve), unless it lasts as long as the process.
    pub fn new(
        heap: Arc<Heap>,
        identity: Identity,
        rules: Rules,
        hooks: Hooks,
    ) -> Result<Arc<Self>> {
        let endpoint = Endpoint::new(heap)?;
        endpoint.heap().on_last_handle(objects::report_last_handle);
        let node = Arc::new(Self {
            id: identity.card.id,
            directory: Mutex::new(directory::Directory::new(identity.card)),
            identity,
            rules,
            generation: Generation::current(),
            alarms: wait::Alarms::new(endpoint.bells()),
            endpoint,
            busy_pools: Mutex::default(),
            warnings: OnceLock::new(),
            telemetry: Telemetry::default(),
            hooks,
            is_closed: AtomicBool::new(false),
            peers: Mutex::default(),
            desk: desk::Desk::default(),
            objects: objects::Objects::new(),
            intake: intake::Intake::new(),
            service: service::Service::default(),
        });
        let mut nodes = lock(NODES.get());
        nodes.retain(|node| node.strong_count() > 0);
        nodes.push(Arc::downgrade(&node));
        Ok(node)
    }

    /// This process's node in a cluster.
    pub fn of(cluster: ClusterId) -> Result<Arc<Self>> {
        let nodes: smallvec::SmallVec<[_; 4]> =
            lock(NODES.get()).iter().filter_map(Weak::upgrade).collect();
        let node = nodes.into_iter().rfind(|node| node.identity.cluster == cluster);
        node.ok_or_else(|| Error::invalid("a handle can be used only in its own cluster"))
    }

    /// Ends what is left when the workers are gone: the link to itself, and the objects.
    pub fn dissolve(self: &Arc<Self>, why: &Error) {
        self.stop_executor();
        self.sever(self.id, why);
        self.drop_objects();
        self.stop_service();
        let _peers = lock(&self.directory).clear();
    }

    pub fn peers(&self) -> Peers {
        lock(&self.peers).clone()
    }

    /// Logs without blocking, so that a full stderr cannot hold up deaths and timeouts.
    pub fn warn(&self, error: Error) {
        match self.warnings.get() {
            Some(queue) => queue(error),
            None => crate::log::warn(error),
        }
    }

    /// Refuses users' new jobs from now on. Those already accepted go on.
    pub fn close(&self) {
        self.is_closed.store(true, Relaxed);
    }

    #[inline]
    pub fn check_process(&self) -> Result<()> {
        self.generation.check().map_err(|error| Error::from(error).during("cannot use the cluster"))
    }

    #[inline(always)]
    pub fn is_inherited(&self) -> bool {
        self.generation.is_inherited()
    }

    #[inline]
    pub fn check_open(&self) -> Result<()> {
        self.check_process()?;
        if self.is_closed.load(Relaxed) { Err(shut_down()) } else { Ok(()) }
    }
}

#[cold]
pub(crate) fn shut_down() -> Error {
    Error::new(ErrorKind::Closed, "the cluster is shut down")
}

/// A failure to get a thread or a descriptor that the cluster itself needs.
pub(crate) fn cannot(action: &str, cause: impl Into<std::io::Error>) -> Error {
    Error::new(
        ErrorKind::Launch,
        format!("cannot {action}: {}", ringleader_shm::explain(&cause.into())),
    )
}

//! One process's membership of one cluster: its peers, and the ways of waiting for them.
//!
//! A thread that waits for a frame reads the rings itself. The service thread reads them only for
//! urgent frames, for full rings and for async tasks, and runs the timers.
//!
//! Locks are taken in one order: a supervisor's, a pool's, a peer's, then the node's own.

mod calls;
mod conditions;
mod inbound;
mod outbound;
mod peer;
mod service;
mod session;
mod stopping;
mod wait;
mod waiters;

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

pub(crate) use calls::{CallId, Completion, Ending, Outcome, Receiver, Sink, SinkId};
pub(crate) use conditions::{Reply, Room};
pub(crate) use inbound::Work;
pub(crate) use outbound::Refusal;
pub(crate) use peer::{LastDays, Overseer, Peer, Watch};
use ringleader_shm::link::Endpoint;
use ringleader_shm::lock;
use ringleader_shm::wait::WaitPolicy;
pub(crate) use service::Reminder;
use slab::Slab;
pub(crate) use stopping::Stop;
pub(crate) use wait::{AsyncWait, Condition};
pub(crate) use waiters::{Place, Waiters};

use crate::{Error, ErrorKind, Result, WorkerId};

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

pub(crate) struct Node {
    pub id: WorkerId,
    pub rules: Rules,
    pub endpoint: Endpoint,
    /// The pools that have unfinished jobs. They live on without handles, and a shutdown ends them.
    pub busy_pools: Mutex<Slab<Arc<dyn Sink>>>,
    /// Where warnings go, if not straight to the log.
    pub warnings: OnceLock<Box<dyn Fn(Error) + Send + Sync>>,
    is_closed: AtomicBool,
    peers: Mutex<Arc<[Arc<Peer>]>>,
    alarms: wait::Alarms,
    service: service::Service,
}

impl Node {
    pub fn new(id: WorkerId, rules: Rules) -> Result<Arc<Self>> {
        let endpoint = Endpoint::new(crate::heap::get()?.clone())?;
        Ok(Arc::new(Self {
            id,
            rules,
            alarms: wait::Alarms::new(endpoint.bells()),
            endpoint,
            busy_pools: Mutex::default(),
            warnings: OnceLock::new(),
            is_closed: AtomicBool::new(false),
            peers: Mutex::default(),
            service: service::Service::default(),
        }))
    }

    pub fn peers(&self) -> Arc<[Arc<Peer>]> {
        lock(&self.peers).clone()
    }

    fn add_peer(&self, peer: &Arc<Peer>) {
        let mut peers = lock(&self.peers);
        *peers = peers.iter().chain([peer]).cloned().collect();
    }

    fn remove_peer(&self, id: WorkerId) {
        let mut peers = lock(&self.peers);
        *peers = peers.iter().filter(|peer| peer.id != id).cloned().collect();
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
    pub fn check_open(&self) -> Result<()> {
        if self.is_closed.load(Relaxed) { Err(shut_down()) } else { Ok(()) }
    }
}

#[cold]
pub(crate) fn shut_down() -> Error {
    Error::new(ErrorKind::Closed, "the cluster is shut down")
}

/// A failure to get a thread or a descriptor that the cluster itself needs.
pub(crate) fn cannot(action: &str, cause: impl Into<std::io::Error>) -> Error {
    Error::new(ErrorKind::Launch, format!("cannot {action}: {}", cause.into()))
}

//! What the threads of a bridge share.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, mpsc};
use std::time::{Duration, Instant};

use ringleader_shm::lock;

use super::shared_worker::SharedWorker;
use crate::message::SessionId;
use crate::relay::{Joining, QueueSender};
use crate::{Error, HostInfo, Key, Store};

/// What the main thread of a launched bridge is told.
pub(super) enum Event {
    /// It listens, and will wait so long.
    Begun(Duration),
    Connected,
    Gone,
    Failed(Error),
}

pub(super) struct ServerState {
    pub is_plain: bool,
    pub program: Option<PathBuf>,
    pub store: Option<Store>,
    pub shared_worker: Option<SharedWorker>,
    /// If it was launched for one leader: told when that has connected, and when it has gone.
    pub launcher: Option<mpsc::Sender<Event>>,
    pub began: Instant,
    pub jobs_served: Arc<AtomicU64>,
    /// For each session, its secret and where its further connections go.
    pub sessions: Mutex<HashMap<SessionId, (Key, QueueSender<Joining>)>>,
}

impl ServerState {
    pub fn host_info(&self) -> HostInfo {
        HostInfo {
            uptime: self.began.elapsed(),
            jobs_served: self.jobs_served.load(Relaxed),
            clients: lock(&self.sessions).len(),
            accepts_programs: self.program.is_none() && self.store.is_some(),
            ..HostInfo::of_this_host()
        }
    }
}

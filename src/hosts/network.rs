//! A cluster's connections to other hosts. They all run through the leader's own bridge, which is
//! started for the first of them.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use ringleader_bridge::hub::Hub;
use ringleader_bridge::{ArtifactCache, SpawnSpec};
use ringleader_shm::heap::Heap;
use ringleader_shm::lock;

use super::semaphore::Semaphore;
use crate::base::artifact::Artifacts;
use crate::base::{Result, shut_down};
use crate::protocol::compatibility::Compatibility;
use crate::supervisor::Command;

/// How many launches may be under way once a server has been too busy. A stock sshd takes ten.
pub(super) const PARALLEL_AFTER_OVERLOAD: usize = 8;

/// What every host needs in order to start the cluster's workers.
pub(crate) struct Deployment {
    pub command: Arc<Command>,
    pub spawn_spec: SpawnSpec,
    pub compatibility: Compatibility,
    pub artifacts: Artifacts,
    pub may_spin: bool,
    pub leaves_signals: bool,
    /// The leader's own bridge starts from `command`, and not from the leader's executable.
    pub is_interpreter: bool,
}

pub(crate) struct Network {
    pub(super) deployment: Deployment,
    /// The program, for launched hosts.
    pub(super) artifact_cache: ArtifactCache,
    /// Limits the launches that are tried again, whose launchers may share no limit of their own.
    pub(super) retries: Semaphore,
    heap: Arc<Heap>,
    /// `Err` once the cluster is shut down.
    hub: Mutex<Result<Option<Arc<Hub>>>>,
    hosts_numbered: AtomicU32,
}

impl Network {
    pub fn new(deployment: Deployment, heap: Arc<Heap>) -> Arc<Self> {
        Arc::new(Self {
            deployment,
            artifact_cache: ArtifactCache::default(),
            retries: Semaphore::new(PARALLEL_AFTER_OVERLOAD),
            heap,
            hub: Mutex::new(Ok(None)),
            hosts_numbered: 0.into(),
        })
    }

    pub(super) fn new_host_number(&self) -> u32 {
        self.hosts_numbered.fetch_add(1, Relaxed) + 1
    }

    pub(super) fn hub(&self) -> Result<Arc<Hub>> {
        let mut hub = lock(&self.hub);
        let hub = hub.as_mut().map_err(|closed| closed.clone())?;
        if let Some(hub) = hub.as_ref().filter(|hub| hub.is_alive()) {
            return Ok(hub.clone());
        }
        let command = match self.deployment.is_interpreter {
            true => self.deployment.command.clone(),
            false => Arc::new(Command::new(None, Vec::new(), Vec::new(), None)?),
        };
        let Deployment { may_spin, leaves_signals, .. } = self.deployment;
        let new = Hub::start(&self.heap, may_spin, leaves_signals, |socket| command.spawn(socket));
        Ok(hub
            .insert(Arc::new(new.map_err(|it| it.during("cannot start the leader's own bridge"))?))
            .clone())
    }

    pub fn flush_output(&self, deadline: Option<Instant>) {
        let hub = lock(&self.hub).clone();
        hub.into_iter().flatten().for_each(|hub| hub.flush(deadline));
    }

    pub fn shut_down(&self) {
        let hub = std::mem::replace(&mut *lock(&self.hub), Err(shut_down()));
        hub.into_iter().flatten().for_each(|hub| hub.stop());
    }
}

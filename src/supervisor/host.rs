//! Where workers are started: on this host, or behind a bridge.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::process::ExitStatus;
use std::sync::Arc;
use std::time::Instant;

use ringleader_shm::sys::{Process, Socket};

use super::command::Command;
use crate::base::artifact::Artifacts;
use crate::base::{Error, Result, WorkerId};
use crate::client::Worker;
use crate::protocol::compatibility::Compatibility;

/// The name of the leader's own host.
pub(crate) const LOCAL: &str = "local";

/// How a worker has ended.
#[cfg_attr(not(feature = "bridge"), allow(dead_code))]
pub(crate) enum End {
    Exited(Option<ExitStatus>),
    /// It could not be started, or is out of reach.
    Gone(Error),
    /// It is shared, and goes on for others.
    Left,
}

/// A worker's process, or what stands for it. It becomes readable at the worker's end.
pub(crate) trait ProcessHandle: AsFd + Send + Sync {
    /// Its id, if it is this process's child.
    fn pid(&self) -> Option<u32>;
    fn kill(&self);
    /// Waits for its end.
    fn reap(&self) -> End;
}

impl ProcessHandle for Process {
    fn pid(&self) -> Option<u32> {
        Some(self.pid())
    }

    fn kill(&self) {
        self.kill();
    }

    fn reap(&self) -> End {
        End::Exited(self.reap())
    }
}

/// A worker, and the pipes from its stdout and stderr.
pub(super) type Started = (Box<dyn ProcessHandle>, [OwnedFd; 2]);

type Spawn = dyn Fn(WorkerId, &Socket) -> Result<Started> + Send + Sync;

/// A site for as long as it is connected.
pub(crate) struct ConnectedHost {
    pub name: String,
    pub host: u32,
    pub cpus: usize,
    pub compatibility: Compatibility,
    pub artifacts: Artifacts,
    /// Its worker is not started for this cluster, and outlives it.
    pub is_shared: bool,
    /// The test harness prints a preamble before the worker starts.
    pub is_test: bool,
    /// Starts a worker, which waits for its handshake on the socket.
    pub spawn: Box<Spawn>,
}

impl ConnectedHost {
    pub fn local(
        command: Arc<Command>,
        compatibility: Compatibility,
        artifacts: Artifacts,
    ) -> Self {
        Self {
            name: LOCAL.into(),
            host: 0,
            cpus: std::thread::available_parallelism().map_or(1, usize::from),
            compatibility,
            artifacts,
            is_shared: false,
            is_test: command.is_test,
            spawn: Box::new(move |_, socket| {
                command.spawn(socket).map(|it| (Box::new(it.process) as _, it.output))
            }),
        }
    }

    /// Names the host in an error, unless it is the leader's.
    pub fn locate(&self, error: Error) -> Error {
        if self.name == LOCAL { error } else { error.on_host(&self.name) }
    }
}

/// A launch gives up at a time, and when a descriptor becomes readable.
#[derive(Clone, Copy)]
pub(crate) struct LaunchLimit<'a> {
    pub deadline: Option<Instant>,
    pub abort: BorrowedFd<'a>,
}

/// What a host's launcher is told about its workers.
#[cfg_attr(not(feature = "bridge"), allow(dead_code))]
pub(crate) enum Hook {
    Registered(Worker),
    Interrupted(WorkerId),
    Removed(WorkerId),
}

/// A host, whose slots outlast any one connection to it.
pub(crate) trait WorkerHost: Send + Sync {
    fn name(&self) -> &str;
    fn is_shared(&self) -> bool;
    /// Whether its workers run another program than the cluster's, which lacks the user's tasks. They
    /// are given neither the cluster's init jobs nor its replays.
    fn is_foreign(&self) -> bool {
        false
    }
    /// Connects to it, unless it is connected.
    fn reach(&self, launch_limit: LaunchLimit<'_>) -> Result<Arc<ConnectedHost>>;
    /// It runs the user's code.
    fn hook(&self, _: Hook) {}
    /// Ends the connection, and whatever was launched for it.
    fn close(&self) {}
}

impl WorkerHost for Arc<ConnectedHost> {
    fn name(&self) -> &str {
        &self.name
    }

    fn is_shared(&self) -> bool {
        self.is_shared
    }

    fn reach(&self, _: LaunchLimit<'_>) -> Result<Arc<ConnectedHost>> {
        Ok(self.clone())
    }
}

//! A running worker process.

use std::os::fd::BorrowedFd;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use ringleader_shm::liveness::Lease;
use ringleader_shm::lock;
use ringleader_shm::sys::Sentinel;

use super::handshake::Launched;
use super::host::{End, ProcessHandle, WorkerHost};
use super::pipes::Pipes;
use crate::base::{Error, ErrorKind};
use crate::connection::{Connection, ExitReport};
use crate::protocol::MemberInfo;
use crate::runtime::{Node, Timer};

pub(super) struct Child {
    pub connection: Arc<Connection>,
    pub pipes: Arc<Pipes>,
    /// Whether it has run its init jobs. A standby has, and has not joined.
    pub is_prepared: AtomicBool,
    /// Whether users have been told of it.
    pub has_joined: AtomicBool,
    pub site: Arc<dyn WorkerHost>,
    /// The end of its grace, once it is being removed.
    pub grace: Mutex<Option<Timer>>,
    pub sentinel: Option<Sentinel>,
    process: Box<dyn ProcessHandle>,
    /// Whether the leader has killed it, which an unknown exit status would not show.
    was_killed: AtomicBool,
    lease: Mutex<Option<Lease>>,
}

impl Child {
    pub fn new(
        node: &Node,
        launched: Launched,
        site: Arc<dyn WorkerHost>,
        serial: u64,
    ) -> Arc<Self> {
        let Launched { info, process, pipes, lease, link, sentinel } = launched;
        Arc::new(Self {
            connection: node.add_linked(MemberInfo { serial, ..info }, link),
            pipes: Arc::new(pipes),
            is_prepared: AtomicBool::new(false),
            has_joined: AtomicBool::new(false),
            site,
            grace: Mutex::default(),
            sentinel,
            process,
            was_killed: AtomicBool::new(false),
            lease: Mutex::new(Some(lease)),
        })
    }

    /// It becomes readable when the process has ended.
    pub fn exit_fd(&self) -> BorrowedFd<'_> {
        self.process.as_fd()
    }

    pub fn kill(&self) {
        self.was_killed.store(true, Relaxed);
        self.process.kill();
    }

    pub fn has_joined(&self) -> bool {
        self.has_joined.load(Relaxed)
    }

    pub fn is_prepared(&self) -> bool {
        self.is_prepared.load(Relaxed)
    }

    /// Ends the process's group, and waits for the process.
    pub fn reap(&self) -> End {
        self.process.kill();
        self.process.reap()
    }

    /// After a hang-up: its end, if it can run no more and only has its memory to free.
    pub fn early_end(&self) -> Option<End> {
        let status =
            self.sentinel.as_ref()?.early_exit_status(self.process.pid()?, self.exit_fd())?;
        self.process.kill();
        Some(End::Exited(Some(status)))
    }

    /// Fails the calls that it leaves. It also says whether the end was an orderly one, as far as is
    /// known.
    pub fn close(&self, node: &Node, end: End) -> (ExitReport, bool) {
        // Only now can it no longer write to what it held.
        lock(&self.lease)
            .take()
            .filter(|_| matches!(end, End::Left))
            .into_iter()
            .for_each(Lease::hand_over);
        let is_orderly = match &end {
            End::Exited(status) => status.map_or(!self.was_killed.load(Relaxed), |it| it.success()),
            End::Left => true,
            End::Gone(_) => false,
        };
        let died =
            |how: &str| Error::new(ErrorKind::WorkerDied, format!("the worker died ({how})"));
        let (death, status) = match end {
            End::Exited(Some(status)) => (died(&status.to_string()), Some(status)),
            End::Exited(None) => (died("status unknown"), None),
            End::Gone(why) => (
                why.on_host(self.site.name())
                    .with_kind(ErrorKind::WorkerDied)
                    .with_unknown_outcome(true),
                None,
            ),
            End::Left => (
                Error::new(ErrorKind::WorkerDied, "the shared worker has left the cluster")
                    .with_unknown_outcome(true),
                None,
            ),
        };
        (
            node.close_connection(&self.connection, death.with_exit(status, self.pipes.finish())),
            is_orderly,
        )
    }
}

//! A leader's handle on its hub.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::Instant;

use ringleader_shm::heap::Heap;
use ringleader_shm::lock;
use ringleader_shm::sys::{Process, Socket, Spawned, output_pipe, spawn_thread, wait_readable};

use super::OPENING;
use super::requests::{self, Attach, Attached, Request};
use crate::exit_socket::{End, ExitSocket};
use crate::{Error, Result};

const ENDED: &str = "the leader's own bridge has ended";

/// A child process of the leader.
pub struct Hub {
    process: Arc<Process>,
    requests: Socket,
    watcher: Mutex<Option<JoinHandle<()>>>,
}

/// Keeps a host in the cluster.
pub struct Attachment(Socket);

fn is_readable(fd: BorrowedFd<'_>) -> bool {
    wait_readable(&[fd], Some(Instant::now())).is_some()
}

impl Attachment {
    /// False once the host is lost.
    pub fn is_alive(&self) -> bool {
        !is_readable(self.0.as_fd())
    }
}

impl Hub {
    /// `spawn` must start a program that gives the first packet of that socket to [`serve`](super::serve).
    pub fn start<E: From<Error>>(
        heap: &Arc<Heap>,
        may_spin: bool,
        leaves_signals: bool,
        spawn: impl FnOnce(&Socket) -> std::result::Result<Spawned, E>,
    ) -> std::result::Result<Self, E> {
        let prepare = || Ok::<_, Error>((heap.admit()?, Socket::pair()?));
        let (lease, (requests, theirs)) = prepare()?;
        let fields = format!(
            "\nkey={}\nmay_spin={may_spin}\nleave_signals={leaves_signals}\n",
            lease.key().0
        );
        let Spawned { process, output } = spawn(&theirs)?;
        let process = Arc::new(process);
        let (watched, tidied) = (process.clone(), heap.clone());
        let watcher = spawn_thread("rl-hub", move || {
            watched.reap();
            drop((lease, output));
            tidied.tidy();
        });
        let watcher = watcher.map_err(|cause| {
            process.kill();
            process.reap();
            Error::from(cause).during("cannot start a thread")
        })?;
        let watcher = Mutex::new(Some(watcher));
        let hub = Self { process, requests, watcher };
        let opening = [OPENING, fields.as_bytes()].concat();
        hub.requests.send(&opening, &[heap.liveness_file()]).map_err(Error::from)?;
        Ok(hub)
    }

    /// False once its process has ended.
    pub fn is_alive(&self) -> bool {
        !is_readable(self.process.as_fd())
    }

    fn ask(&self, request: &Request, fds: &[BorrowedFd<'_>]) -> Result<Socket> {
        let (ours, theirs) = Socket::pair()?;
        let sent = requests::send(&self.requests, request, &[&[theirs.as_fd()], fds].concat());
        sent.map(|()| ours).map_err(|error| error.during("cannot reach the leader's own bridge"))
    }

    /// Has it connect to a host, over `stream` if there is one. It gives up at `deadline`, and when
    /// `abort` becomes readable.
    pub fn attach(
        &self,
        attach: Attach,
        stream: Option<BorrowedFd<'_>>,
        deadline: Option<Instant>,
        abort: BorrowedFd<'_>,
    ) -> Result<(Attachment, Attached)> {
        let socket = self.ask(&Request::Attach(Box::new(attach)), stream.as_slice())?;
        if wait_readable(&[socket.as_fd(), abort], deadline) != Some(0) {
            return Err(Error::broken("it was not ready within the start-up timeout"));
        }
        let answer = Some(socket.next()?).filter(|it| !it.bytes.is_empty());
        let (attached, _) =
            requests::read::<Result<_>>(answer.ok_or_else(|| Error::broken(ENDED))?)?;
        Ok((Attachment(socket), attached?))
    }

    /// Starts a worker on a host, once its greeting has come to `socket`. Returns its exit socket,
    /// and pipes from its stdout and stderr.
    pub fn spawn(&self, host: u32, id: u32, socket: &Socket) -> Result<(ExitSocket, [OwnedFd; 2])> {
        let ((stdout, to_stdout), (stderr, to_stderr)) = (output_pipe()?, output_pipe()?);
        let fds = [socket.as_fd(), to_stdout.as_fd(), to_stderr.as_fd()];
        let exit_socket = self.ask(&Request::Spawn { host, id }, &fds)?;
        Ok((ExitSocket::new(exit_socket, End::Lost(ENDED.into())), [stdout, stderr]))
    }

    /// Waits until all that the workers have printed so far is in their pipes, or until `deadline`.
    pub fn flush(&self, deadline: Option<Instant>) {
        if let Ok(socket) = self.ask(&Request::Flush, &[]) {
            wait_readable(&[socket.as_fd()], deadline);
        }
    }

    /// Ends its process, and so every session, and waits for that.
    pub fn stop(&self) {
        self.process.kill();
        lock(&self.watcher).take().map(JoinHandle::join);
    }
}

impl Drop for Hub {
    fn drop(&mut self) {
        self.stop();
    }
}

//! Has this host's workers forked from a server, where starting their program would be slow.
//!
//! Such a worker is watched and killed as a child is. Only its exit status comes from the server. A
//! server that has died or is silent is replaced, and its workers go on.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use ringleader_shm::lock;
use ringleader_shm::sys::{Process, Socket, Spawned, output_pipe, wait_readable};

use super::command::Command;
use super::host::{ConnectedHost, End, LaunchLimit, ProcessHandle, Started, WorkerHost};
use super::pipes::{OutputStream, Pipes};
use crate::base::{Error, ErrorKind, Result, cannot};
use crate::protocol::forking::{FORK, REAP, number_in};

/// How long a server that has started may take to answer.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(5);

pub(crate) struct ForkingHost {
    connected: Arc<ConnectedHost>,
    server: Arc<Mutex<Option<Arc<Server>>>>,
    is_foreign: bool,
}

impl ForkingHost {
    /// `local` is the host as it would be without a server. See [`WorkerHost::is_foreign`].
    pub fn new(
        local: ConnectedHost,
        command: Arc<Command>,
        startup_timeout: Duration,
        is_foreign: bool,
    ) -> Self {
        let server = Arc::<Mutex<Option<Arc<Server>>>>::default();
        let current = server.clone();
        let spawn = move |_, socket: &Socket| {
            let mut current = lock(&current);
            if let Some(Ok(started)) = current.as_ref().map(|it| it.fork(socket, ANSWER_TIMEOUT)) {
                return started;
            }
            let forked = Server::start(&command)
                .and_then(|server| current.insert(server).fork(socket, startup_timeout));
            forked.map_err(|error| command.explain(error))?
        };
        let connected = Arc::new(ConnectedHost { spawn: Box::new(spawn), ..local });
        Self { connected, server, is_foreign }
    }
}

impl WorkerHost for ForkingHost {
    fn name(&self) -> &str {
        &self.connected.name
    }

    fn is_shared(&self) -> bool {
        false
    }

    fn is_foreign(&self) -> bool {
        self.is_foreign
    }

    fn reach(&self, _: LaunchLimit<'_>) -> Result<Arc<ConnectedHost>> {
        Ok(self.connected.clone())
    }

    fn close(&self) {
        lock(&self.server).take().inspect(|server| _ = server.end());
    }
}

struct Server {
    process: Process,
    pipes: Pipes,
    /// Locked from a request until its answer.
    socket: Mutex<Socket>,
}

impl Server {
    fn start(command: &Command) -> Result<Arc<Self>> {
        let (socket, theirs) = Socket::pair().map_err(|cause| cannot("make a socket", cause))?;
        let Spawned { process, output } = command.spawn(&theirs)?;
        Ok(Arc::new(Self { process, pipes: Pipes::new(output), socket: Mutex::new(socket) }))
    }

    /// The outer error is the server's own failure.
    fn fork(self: &Arc<Self>, socket: &Socket, timeout: Duration) -> Result<Result<Started>> {
        let failed = |cause| cannot("fork a worker", cause);
        let [(stdout, their_stdout), (stderr, their_stderr)] = match [output_pipe(), output_pipe()]
        {
            [Ok(stdout), Ok(stderr)] => [stdout, stderr],
            [Err(cause), _] | [_, Err(cause)] => return Ok(Err(failed(cause))),
        };
        let descriptors = [socket.as_fd(), their_stdout.as_fd(), their_stderr.as_fd()];
        let process = match self.ask(FORK, &descriptors, timeout)? {
            pid @ 1.. => Process::adopt(pid),
            errno => Err(io::Error::from_raw_os_error(errno.wrapping_neg())),
        };
        let forked = |process| Forked { process, server: self.clone(), status: OnceLock::new() };
        Ok(process.map(|it| (Box::new(forked(it)) as _, [stdout, stderr])).map_err(failed))
    }

    /// A server that gives no answer is ended.
    fn ask(&self, request: &[u8], files: &[BorrowedFd<'_>], timeout: Duration) -> Result<i32> {
        let (socket, deadline) = (lock(&self.socket), Instant::now().checked_add(timeout));
        let mut is_late = false;
        if socket.send(request, files).is_ok() {
            loop {
                let open = OutputStream::BOTH.into_iter().filter(|&it| !self.pipes.is_over(it));
                let mut fds = vec![socket.as_fd(), self.process.as_fd()];
                fds.extend(open.map(|stream| self.pipes.fd(stream)));
                let ready = wait_readable(&fds, deadline);
                is_late = ready.is_none() || deadline.is_some_and(|it| it <= Instant::now());
                if is_late || ready < Some(2) {
                    break;
                }
                // The tail of its stderr is kept.
                OutputStream::BOTH.into_iter().for_each(|stream| self.pipes.discard(stream));
            }
        }
        if let Some(answer) = socket.receive().ok().flatten().and_then(|it| number_in(&it.bytes)) {
            return Ok(answer);
        }
        // Its socket closes a moment before its exit status is settled.
        if !is_late {
            wait_readable(&[self.process.as_fd()], Some(Instant::now() + ANSWER_TIMEOUT));
        }
        let status = self.end();
        let why = match status {
            _ if is_late => format!("the fork server did not answer within {timeout:?}"),
            Some(status) => format!("the fork server ended ({status})"),
            None => "the fork server ended".into(),
        };
        Err(Error::new(ErrorKind::Launch, why).with_exit(status, self.pipes.finish()))
    }

    fn end(&self) -> Option<ExitStatus> {
        self.process.kill();
        self.process.reap()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.end();
    }
}

struct Forked {
    process: Process,
    server: Arc<Server>,
    status: OnceLock<Option<ExitStatus>>,
}

impl AsFd for Forked {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.process.as_fd()
    }
}

impl ProcessHandle for Forked {
    fn pid(&self) -> Option<u32> {
        Some(self.process.pid())
    }

    fn kill(&self) {
        self.process.kill();
    }

    fn reap(&self) -> End {
        End::Exited(*self.status.get_or_init(|| {
            wait_readable(&[self.as_fd()], None);
            let request = [REAP, &self.process.pid().to_le_bytes()].concat();
            let status = self.server.ask(&request, &[], ANSWER_TIMEOUT).ok()?;
            (status >= 0).then(|| ExitStatus::from_raw(status))
        }))
    }
}

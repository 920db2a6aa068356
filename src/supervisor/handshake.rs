//! The leader's side of starting: it spawns workers and waits for their greetings, all at once.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use ringleader_shm::link::{HalfLink, Introduction, Link, Port};
use ringleader_shm::liveness::{Key, Lease};
use ringleader_shm::sys::{Sentinel, Socket, allow_descriptors, wait_readable};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::host::{ConnectedHost, End, LaunchLimit, ProcessHandle};
use super::pipes::{OutputStream, Pipes};
use crate::base::{Error, ErrorKind, Result, cannot, shut_down};
use crate::protocol::MemberInfo;
use crate::protocol::handshake::Handshake;
use crate::runtime::Node;
use crate::worker::WorkerSettings;

/// A program that prints more than this before it greets is taken not to be a worker.
const MAX_EARLY_OUTPUT: usize = 1 << 20;
/// A socket, a pidfd, a kill switch, three pipes, and a few segments.
const DESCRIPTORS_PER_WORKER: u64 = 13;
/// How long a process that has closed its socket gets to show its exit status.
const LAST_WORDS: Duration = Duration::from_secs(1);

/// A worker that has greeted.
pub(crate) struct Launched {
    /// It has no serial number yet.
    pub info: MemberInfo,
    pub process: Box<dyn ProcessHandle>,
    pub pipes: Pipes,
    pub lease: Lease,
    pub link: (Link, Port),
    pub sentinel: Option<Sentinel>,
}

/// Starts all of `workers`, or none.
pub(crate) fn launch(
    node: &Node,
    workers: &[(WorkerSettings, Arc<ConnectedHost>)],
    timeout: Duration,
    LaunchLimit { deadline, abort }: LaunchLimit<'_>,
) -> Result<Vec<Launched>> {
    let total = (node.connections().len() + workers.len()) as u64;
    allow_descriptors(total * DESCRIPTORS_PER_WORKER);

    let mut starters = Starters(Vec::new());
    for (settings, venue) in workers {
        let failed = |error: Error| {
            let kind =
                if error.kind() == ErrorKind::Refused { error.kind() } else { ErrorKind::Launch };
            venue.locate(error.with_kind(kind)).on_worker(settings.id)
        };
        starters.0.push(Starter::spawn(node, settings, venue).map_err(failed)?);
    }
    while let Some(silent) = starters.0.iter().position(|starter| starter.answer.is_none()) {
        let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        if left == Some(Duration::ZERO) {
            let why = format!(
                "it did not greet within {timeout:?}; does its `main` begin with `ringleader::init()`?"
            );
            return Err(starters.0[silent].fail(Error::new(ErrorKind::Launch, why)));
        }
        for at in wait_for_news(&starters.0, abort, left)? {
            let starter = &mut starters.0[at];
            starter.listen().map_err(|error| starter.fail(error))?;
        }
    }
    std::mem::take(&mut starters.0).into_iter().map(Starter::finish).collect()
}

/// Kills and reaps the workers of a launch that has failed.
struct Starters(Vec<Starter>);

impl Drop for Starters {
    fn drop(&mut self) {
        self.0.iter().for_each(|starter| starter.process.kill());
        for starter in &self.0 {
            starter.process.reap();
        }
    }
}

/// Returns the places of the starters that have something to look at.
fn wait_for_news(
    starters: &[Starter],
    abort: BorrowedFd<'_>,
    left: Option<Duration>,
) -> Result<Vec<usize>> {
    let silent = starters.iter().enumerate().filter(|(_, starter)| starter.answer.is_none());
    let sources = silent.flat_map(|(at, starter)| {
        let open = OutputStream::BOTH.into_iter().filter(|&stream| !starter.pipes.is_over(stream));
        let pipes = open.map(|stream| starter.pipes.fd(stream));
        pipes.chain([starter.socket.as_fd(), starter.process.as_fd()]).map(move |fd| (at, fd))
    });
    let (owners, fds): (Vec<_>, Vec<_>) = sources.unzip();
    let mut fds: Vec<_> = fds
        .into_iter()
        .chain([abort])
        .map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN))
        .collect();
    match poll(&mut fds, left.and_then(|left| Timespec::try_from(left).ok()).as_ref()) {
        Ok(_) | Err(rustix::io::Errno::INTR) => {}
        Err(cause) => return Err(cannot("wait for workers", cause)),
    }
    if fds.last().is_some_and(|abort| !abort.revents().is_empty()) {
        return Err(shut_down());
    }
    let ready = owners.into_iter().zip(&fds).filter(|(_, fd)| !fd.revents().is_empty());
    let mut ready: Vec<_> = ready.map(|(at, _)| at).collect();
    ready.dedup();
    Ok(ready)
}

struct Starter {
    info: MemberInfo,
    venue: Arc<ConnectedHost>,
    process: Box<dyn ProcessHandle>,
    pipes: Pipes,
    lease: Lease,
    socket: Socket,
    half: HalfLink,
    answer: Option<Introduction>,
    sentinel: Option<Sentinel>,
}

impl Starter {
    fn spawn(node: &Node, settings: &WorkerSettings, venue: &Arc<ConnectedHost>) -> Result<Self> {
        if venue.is_shared && settings.config.guards_memory {
            let why = "a shared worker serves other clusters too, so it cannot have `guard_memory`";
            return Err(Error::new(ErrorKind::Refused, why));
        }
        let heap = node.endpoint.heap();
        // A shared worker may keep what it has been sent for longer than this process lives.
        let lease = heap.liveness().admit((!venue.is_shared).then(|| heap.key()))?;
        let (half, rings) = node.endpoint.offer()?;
        let (socket, theirs) = Socket::pair().map_err(|cause| cannot("make a socket", cause))?;
        let handshake = settings
            .write(venue.compatibility.handshake())
            .with("host", venue.host)
            .with("artifacts", venue.artifacts.describe()?)
            .with("cluster_high", node.identity.cluster[0])
            .with("cluster_low", node.identity.cluster[1])
            .with("pid", std::process::id())
            .with("key", heap.key().0)
            .with("inbox", half.inbox().0)
            .with("your_key", lease.key().0);
        let descriptors = [rings.as_fd(), node.endpoint.bell_file(), heap.liveness_file()];
        let (process, output) = (venue.spawn)(settings.id, &theirs)?;
        if let Err(cause) = socket.send(&handshake.to_bytes(), &descriptors) {
            // A bridge waits for the handshake until the socket is closed.
            drop(socket);
            process.kill();
            process.reap();
            return Err(cannot("greet", cause));
        }
        let WorkerSettings { id, slot, .. } = *settings;
        let info = MemberInfo { id, slot, serial: 0, host: venue.host, pid: 0, key: lease.key() };
        let (venue, pipes) = (venue.clone(), Pipes::new(output));
        Ok(Self { info, venue, process, pipes, lease, socket, half, answer: None, sentinel: None })
    }

    fn listen(&mut self) -> Result<()> {
        let launch_error = |why: &str| Error::new(ErrorKind::Launch, why);
        let has_ended = self.has_ended_within(Duration::ZERO);
        let message = self.socket.receive().map_err(|cause| cannot("read its greeting", cause))?;
        let Some(mut message) =
            message.filter(|message| !message.bytes.is_empty() || !self.has_hung_up())
        else {
            let printed: usize = OutputStream::BOTH.map(|it| self.pipes.read(it)).iter().sum();
            return if printed > MAX_EARLY_OUTPUT {
                Err(launch_error("it printed more than 1 MiB instead of greeting"))
            } else if has_ended || self.has_hung_up() && self.has_ended_within(LAST_WORDS) {
                Err(launch_error("it exited before it greeted"))
            } else if self.has_hung_up() {
                Err(launch_error("it closed its socket instead of greeting"))
            } else {
                Ok(())
            };
        };
        let handshake = Handshake::parse(&message.bytes)?;
        self.sentinel = Sentinel::take_from(&mut message.descriptors);
        let mut descriptors = message.descriptors.into_iter();
        let bells = descriptors.next();
        self.venue.compatibility.check(&handshake, descriptors.next())?;
        let bells = bells.ok_or_else(|| launch_error("its greeting lacks its descriptors"))?;
        let inbox = Key(handshake.require("inbox")?);
        self.info.key = Key(handshake.require("key")?);
        self.info.pid = self.process.pid().map_or_else(|| handshake.require("pid"), Ok)?;
        // The other end of the link is the bridge, if one has said so.
        let process = handshake.get("relay").map_or(self.info.key, Key);
        self.answer = Some(Introduction { process, inbox, bells });
        if self.venue.is_test {
            self.pipes.discard(OutputStream::Stdout);
        }
        Ok(())
    }

    fn has_hung_up(&self) -> bool {
        let mut fds = [PollFd::new(&self.socket, PollFlags::empty())];
        poll(&mut fds, Some(&Timespec::default())).is_ok_and(|ready| ready > 0)
    }

    fn has_ended_within(&self, time: Duration) -> bool {
        wait_readable(&[self.process.as_fd()], Some(Instant::now() + time)).is_some()
    }

    /// Ends the process, and adds what is known about it to `error`.
    fn fail(&self, error: Error) -> Error {
        let had_ended = self.has_ended_within(Duration::ZERO);
        self.process.kill();
        let (error, status) = match self.process.reap() {
            End::Exited(Some(status)) if had_ended => {
                (Error::new(error.kind(), format!("{} ({status})", error.message())), Some(status))
            }
            End::Gone(why) if had_ended => (why, None),
            _ => (error, None),
        };
        self.venue.locate(error).on_worker(self.info.id).with_exit(status, self.pipes.finish())
    }

    fn finish(self) -> Result<Launched> {
        let Self { info, process, pipes, lease, socket, half, answer, sentinel, .. } = self;
        match half.join(socket, answer.expect("every starter has answered")) {
            Ok(link) => Ok(Launched { info, process, pipes, lease, link, sentinel }),
            Err(error) => {
                process.kill();
                process.reap();
                Err(Error::from(error).with_kind(ErrorKind::Launch).on_worker(info.id))
            }
        }
    }
}

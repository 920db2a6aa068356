//! The leader's side. Threads copy between the launcher's streams and a socket, which can be waited
//! on with a deadline, and can be handed to the hub.

use std::collections::VecDeque;
use std::ffi::OsString;
use std::io::{self, IoSlice, Read, Write};
use std::net::{Shutdown, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::{Arc, Mutex, mpsc};
use std::time::{Duration, Instant};

use ringleader_shm::lock;
use ringleader_shm::sys::spawn_thread;
use rustix::event::{PollFd, PollFlags, poll};

use super::{LaunchConfig, Plan, marks, script};
use crate::artifact_cache::CachedArtifact;
use crate::{ArtifactCache, Error, Key, Result, VERSION, wire};

/// How much of what a launcher prints is kept for errors.
const TAIL: usize = 8 << 10;
/// How long a bridge waits for a leader that has no deadline.
const LONGEST_WAIT: Duration = Duration::from_secs(24 * 3600);

type Reader = Box<dyn Read + Send>;
type Writer = Box<dyn Write + Send>;

fn copy(mut from: impl Read, mut to: impl Write) -> io::Result<()> {
    let mut bytes = vec![0; 64 << 10];
    while let len @ 1.. = from.read(&mut bytes)? {
        to.write_all(&bytes[..len]).and_then(|()| to.flush())?;
    }
    Ok(())
}

/// A socket whose bytes go to `writer`, and that `fill` writes to.
fn join(writer: Writer, fill: impl FnOnce(&UnixStream) + Send + 'static) -> io::Result<UnixStream> {
    let (ours, theirs) = UnixStream::pair()?;
    let outgoing = theirs.try_clone()?;
    spawn_thread("rl-launcher", move || {
        let _ = copy(&outgoing, writer);
        let _ = outgoing.shutdown(Shutdown::Read);
    })?;
    spawn_thread("rl-launcher", move || {
        fill(&theirs);
        let _ = theirs.shutdown(Shutdown::Write);
    })?;
    Ok(ours)
}

/// A socket that stands for a pair of streams.
pub fn splice(reader: Reader, writer: Writer) -> Result<UnixStream> {
    Ok(join(writer, |socket| drop(copy(reader, socket)))?)
}

/// A shell on another host, and then the bridge that it has become. Dropping it ends that.
pub struct Talk {
    socket: UnixStream,
    tail: Arc<Mutex<VecDeque<u8>>>,
    /// It is disconnected when the launcher's stdout and stderr have ended.
    silence: Mutex<mpsc::Receiver<()>>,
    deadline: Option<Instant>,
}

fn ended() -> Error {
    Error::broken("its launcher ended before the bridge was ready")
}

impl Talk {
    /// No method waits past `deadline`, or after its `abort` has become readable.
    pub fn new(
        stdin: Writer,
        stdout: Reader,
        stderr: Option<Reader>,
        deadline: Option<Instant>,
    ) -> Result<Self> {
        let (tail, (speaking, silence)) = (Arc::<Mutex<VecDeque<u8>>>::default(), mpsc::channel());
        let keep = {
            let tail = tail.clone();
            move |bytes: &[u8]| {
                let (mut tail, _speaking) = (lock(&tail), &speaking);
                tail.extend(bytes);
                let excess = tail.len().saturating_sub(TAIL);
                tail.drain(..excess);
            }
        };
        if let Some(mut stderr) = stderr {
            let (keep, mut bytes) = (keep.clone(), [0; 4096]);
            spawn_thread("rl-launcher", move || {
                while let Ok(len @ 1..) = stderr.read(&mut bytes) {
                    keep(&bytes[..len]);
                }
            })?;
        }
        let socket = join(stdin, move |socket| drop(marks::sift(stdout, socket, keep)))?;
        Ok(Self { socket, tail, silence: Mutex::new(silence), deadline })
    }

    /// The end of what the launcher has printed, once it has finished or `timeout` has passed.
    pub fn tail(&self, timeout: Duration) -> Vec<u8> {
        let _ = lock(&self.silence).recv_timeout(timeout);
        lock(&self.tail).iter().copied().collect()
    }

    fn wait(&self, event: PollFlags, abort: BorrowedFd<'_>) -> Result<()> {
        let left = self.deadline.map(|it| it.saturating_duration_since(Instant::now()));
        let mut fds = [PollFd::new(&self.socket, event), PollFd::new(&abort, PollFlags::IN)];
        let _ = poll(&mut fds, left.and_then(|it| it.try_into().ok()).as_ref());
        match left == Some(Duration::ZERO) || !fds[1].revents().is_empty() {
            true => Err(Error::broken("its bridge was not ready within the start-up timeout")),
            false => Ok(()),
        }
    }

    fn write(&self, mut bytes: &[u8], abort: BorrowedFd<'_>) -> Result<()> {
        while !bytes.is_empty() {
            bytes =
                &bytes[wire::write(self.as_fd(), &[IoSlice::new(bytes)]).map_err(|_| ended())?..];
            if !bytes.is_empty() {
                self.wait(PollFlags::OUT, abort)?;
            }
        }
        Ok(())
    }

    fn read_line(&self, abort: BorrowedFd<'_>) -> Result<String> {
        let (mut line, mut byte) = (Vec::new(), [0]);
        while byte != *b"\n" {
            match wire::read(self.as_fd(), &mut byte).map_err(|_| ended())? {
                0 => self.wait(PollFlags::IN, abort)?,
                _ if line.len() > TAIL => return Err(Error::malformed()),
                _ => line.extend(byte),
            }
        }
        Ok(String::from_utf8_lossy(&line).trim().into())
    }

    /// Starts the bridge, and returns where it listens. `on_login` is called once the host answers.
    pub fn start(&self, start: Start<'_>, on_login: impl FnOnce()) -> Result<Option<SocketAddr>> {
        let Start { plan, artifact_cache, program, arguments, key, is_plain, has_artifacts, abort } =
            start;
        let giving = |error: Error| error.during("cannot give it the program");
        let copy = plan
            .program
            .is_none()
            .then(|| artifact_cache.get(program))
            .transpose()
            .map_err(giving)?;
        self.write(&script::write(plan, copy.as_deref(), arguments)?, abort)?;
        let mut line = self.read_line(abort)?;
        on_login();
        if let Some((artifact, host)) = copy.as_ref().zip(line.strip_prefix("needs ")) {
            self.send(artifact, host, abort).map_err(giving)?;
            line = self.read_line(abort)?;
        }
        let version = line.strip_prefix("ready ").ok_or_else(Error::malformed)?;
        if version != VERSION.to_string() {
            return Err(crate::handshake::mismatch(version));
        }
        let timeout =
            self.deadline.map_or(LONGEST_WAIT, |it| it.saturating_duration_since(Instant::now()));
        let (key, listen, digest) = (key.clone(), plan.listen.clone(), copy.map(|it| it.digest));
        let config = LaunchConfig { key, is_plain, listen, timeout, digest, has_artifacts };
        self.write(marks::line(format_args!("begin {}", config.to_line())).as_bytes(), abort)?;
        Ok(self
            .read_line(abort)?
            .strip_prefix("listening ")
            .ok_or_else(Error::malformed)?
            .parse()
            .ok())
    }

    fn send(&self, artifact: &CachedArtifact, host: &str, abort: BorrowedFd<'_>) -> Result<()> {
        let mut words = host.split(' ');
        let (architecture, has_loader) =
            (words.next().unwrap_or_default(), words.next() == Some("yes"));
        artifact.runtime.clone()?.check_for(
            architecture,
            has_loader,
            words.nth(1).map(Into::into),
        )?;
        let mut space = vec![0; 256 << 10];
        for offset in (0..artifact.len).step_by(space.len()) {
            let chunk = &mut space[..(artifact.len - offset).min(256 << 10) as usize];
            artifact.file.read_exact_at(chunk, offset)?;
            self.write(chunk, abort)?;
        }
        Ok(())
    }

    /// Makes its own socket a connection to the bridge.
    pub fn stream(&self, abort: BorrowedFd<'_>) -> Result<()> {
        self.write(marks::line("stream").as_bytes(), abort)
    }

    /// Ends the bridge's stdin.
    pub fn close(&self) {
        let _ = self.socket.shutdown(Shutdown::Write);
    }
}

/// What [`Talk::start`] needs.
#[allow(missing_docs)]
pub struct Start<'a> {
    pub plan: &'a Plan,
    pub artifact_cache: &'a ArtifactCache,
    /// The file that is copied, unless the plan names one on the host.
    pub program: &'a Path,
    /// Those after its name.
    pub arguments: &'a [OsString],
    pub key: &'a Key,
    pub is_plain: bool,
    pub has_artifacts: bool,
    pub abort: BorrowedFd<'a>,
}

impl AsFd for Talk {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl Drop for Talk {
    fn drop(&mut self) {
        let _ = self.socket.shutdown(Shutdown::Both);
    }
}

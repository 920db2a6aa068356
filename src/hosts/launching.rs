//! What a launcher is, and what it is given and gives.

use std::ffi::OsString;
use std::fmt;
use std::io::{Read, Write};
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};

use ringleader_bridge::launch::Plan;
use ringleader_shm::sys::{Pidfd, unblock_signals_of, wait_readable};

use super::semaphore::Semaphore;
use super::terminal::Prompts;
use crate::base::{Result, WorkerId, cannot};
use crate::client::Worker;

/// How long a launcher's process has to end by itself, and then after SIGTERM.
const GRACE: Duration = Duration::from_secs(1);

/// A way to start a process on another host. [`Host::launched`](crate::Host::launched) uses one.
///
/// For each host, [`launch`](Self::launch) and [`connect`](Self::connect) are called on a thread of
/// their own, and [`kill`](Self::kill) once when the cluster is done with it or has lost it. A lost
/// host is launched again. The three hooks run on the thread that passes on the workers' output.
///
/// ```
/// use ringleader::launcher::{Launch, Launcher, Shell};
///
/// struct Lxc;
///
/// impl Launcher for Lxc {
///     fn launch(&self, launch: &Launch<'_>) -> ringleader::Result<Shell> {
///         Shell::spawn(std::process::Command::new("lxc").args(["exec", launch.host, "--", "sh"]))
///     }
/// }
///
/// let host = ringleader::Host::launched("box", Lxc);
/// ```
#[allow(unused_variables)]
pub trait Launcher: Send + Sync + 'static {
    /// What the shell does before it becomes the bridge.
    fn setup(&self) -> Setup {
        Setup::default()
    }

    /// Starts `sh` on the host, and should not wait for it. On a host with no shell it may start
    /// the program itself instead, with `RINGLEADER_BRIDGE=-`.
    fn launch(&self, launch: &Launch<'_>) -> Result<Shell>;

    /// Says how the traffic gets to the bridge, which is at `address` if it was told to
    /// [listen](Setup::listen). By default it goes there, and otherwise through the shell.
    fn connect(&self, host: &str, address: Option<SocketAddr>) -> Result<Transport> {
        Ok(match address {
            None => Transport::Shell,
            Some(any) if any.ip().is_unspecified() => {
                Transport::Tcp(format!("{host}:{}", any.port()))
            }
            Some(address) => Transport::Tcp(address.to_string()),
        })
    }

    /// Cleans up after the host's bridge, whose stdin has been closed. By default it drops `shell`.
    fn kill(&self, host: &str, shell: Shell) {}

    /// A worker of the host has joined the cluster.
    fn registered(&self, host: &str, worker: &Worker) {}

    /// The leader has [interrupted](Worker::interrupt) a worker of the host.
    fn interrupted(&self, host: &str, worker: WorkerId) {}

    /// A worker of the host that had joined has left or died.
    fn removed(&self, host: &str, worker: WorkerId) {}
}

/// What a [`Launcher`] is asked for.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct Launch<'a> {
    /// As it was given to [`Host::launched`](crate::Host::launched).
    pub host: &'a str,
    /// What is left of the cluster's start-up timeout.
    pub timeout: Duration,
    /// Whether the cluster leaves signals to its leader.
    pub(crate) leaves_signals: bool,
}

/// How the traffic gets to a launched bridge. It is encrypted on any of them, unless the host is
/// [plain](crate::Host::plain).
#[non_exhaustive]
pub enum Transport {
    /// Through the shell's stdin and stdout, which must pass any byte at once.
    Shell,
    /// To this `host:port`. Other hosts try it too.
    Tcp(String),
    /// Through any pair of streams that leads to the bridge's address.
    Stream(Box<dyn Read + Send>, Box<dyn Write + Send>),
}

impl fmt::Debug for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Shell => f.write_str("Shell"),
            Self::Tcp(address) => f.debug_tuple("Tcp").field(address).finish(),
            Self::Stream(..) => f.debug_tuple("Stream").finish_non_exhaustive(),
        }
    }
}

/// How a launched host starts its bridge. In its paths, `~/` is the home folder there.
#[derive(Debug, Clone, Default)]
#[must_use]
pub struct Setup {
    pub(super) plan: Plan,
    /// Has a permit for each launch that may be under way.
    pub(super) launches: Option<Arc<Semaphore>>,
    /// Tells from the output of a launcher that has failed whether its server was only too busy.
    pub(super) is_overload: Option<fn(&str) -> bool>,
    /// Is added to the error of a launch that fails.
    pub(super) hint: Option<String>,
}

impl Setup {
    /// Where the host has the program. By default it is copied there, unless that build is in the
    /// [store](Self::store) already.
    pub fn program(mut self, path: impl Into<PathBuf>) -> Self {
        self.plan.program = Some(path.into().into());
        self
    }

    /// The working folder of the bridge and its workers. The default is the shell's.
    pub fn current_dir(mut self, folder: impl Into<PathBuf>) -> Self {
        self.plan.folder = Some(folder.into().into());
        self
    }

    /// Sets a variable for the bridge and its workers.
    pub fn env(mut self, name: impl Into<OsString>, value: impl Into<OsString>) -> Self {
        self.plan.environment.push((name.into(), value.into()));
        self
    }

    /// Where the host keeps up to 10 GiB of programs and artifacts. The default is `ringleader` in
    /// `$XDG_CACHE_HOME` or `~/.cache`.
    pub fn store(mut self, folder: impl Into<PathBuf>) -> Self {
        self.plan.store = Some(folder.into().into());
        self
    }

    /// Has the bridge listen on TCP; port 0 is any. With no host it takes the address that ssh or
    /// Slurm has reached it at, or else all.
    pub fn listen(mut self, host: Option<&str>, port: u16) -> Self {
        self.plan.listen = Some((host.map(|it| it.trim_matches(['[', ']']).into()), port));
        self
    }

    pub(crate) fn without_listener(mut self) -> Self {
        self.plan.listen = None;
        self
    }

    /// How many hosts may be between their launch and their first answer, and at least one. Clones
    /// made after this call share the limit.
    pub fn max_parallel(mut self, launches: usize) -> Self {
        self.launches = Some(Arc::new(Semaphore::new(launches.max(1))));
        self
    }

    pub(crate) fn retry_if(self, is_overload: fn(&str) -> bool) -> Self {
        Self { is_overload: Some(is_overload), ..self }
    }

    pub(crate) fn hint(self, hint: Option<String>) -> Self {
        Self { hint, ..self }
    }
}

pub(super) struct Streams {
    pub stdin: Box<dyn Write + Send>,
    pub stdout: Box<dyn Read + Send>,
    pub stderr: Option<Box<dyn Read + Send>>,
}

/// The streams of a shell on another host. If it is a local process that leads there, dropping this
/// gives that a second to end, and then SIGTERM and SIGKILL.
pub struct Shell {
    pub(super) streams: Option<Streams>,
    /// With its pidfd, which stays its own whoever reaps it.
    process: Option<(Child, Pidfd)>,
}

impl Shell {
    /// Starts `command` with pipes for its streams. It gets a process group of its own, so that
    /// Ctrl-C does not reach it. If it prompts, it is lent the terminal until its host answers.
    pub fn spawn(command: &mut Command) -> Result<Self> {
        unblock_signals_of(
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()),
        );
        let spawned = command.process_group(0).spawn();
        let failed = |cause| cannot(&format!("start {:?}", command.get_program()), cause);
        let mut child = spawned.map_err(failed)?;
        let streams = child.stdin.take().zip(child.stdout.take()).map(|(stdin, stdout)| Streams {
            stdin: Box::new(stdin),
            stdout: Box::new(stdout),
            stderr: child.stderr.take().map(|it| Box::new(it) as _),
        });
        match Pidfd::of(&child) {
            Ok(pidfd) => Ok(Self { streams, process: pidfd.map(|pidfd| (child, pidfd)) }),
            Err(cause) => {
                let _ = child.kill().and_then(|()| child.wait());
                Err(failed(cause))
            }
        }
    }

    /// One that is reached in any other way. Dropping `stdin` must end the shell's.
    pub fn over(stdin: impl Write + Send + 'static, stdout: impl Read + Send + 'static) -> Self {
        Self {
            streams: Some(Streams {
                stdin: Box::new(stdin),
                stdout: Box::new(stdout),
                stderr: None,
            }),
            process: None,
        }
    }

    /// The local process, if there is one.
    pub fn pid(&self) -> Option<u32> {
        self.process.as_ref().map(|it| it.0.id())
    }

    pub(super) fn allow_prompts(&self, host: &str) -> Result<Option<Prompts>> {
        let Some((child, pidfd)) = &self.process else { return Ok(None) };
        Prompts::allow(host, child.id(), pidfd.as_fd())
    }

    fn has_ended_soon(&self) -> bool {
        self.process
            .iter()
            .all(|it| wait_readable(&[it.1.as_fd()], Some(Instant::now() + GRACE)).is_some())
    }

    /// How the local process has ended, if it does so soon.
    pub(super) fn status(&mut self) -> Option<ExitStatus> {
        self.has_ended_soon().then(|| self.process.as_mut()?.0.try_wait().ok()?)?
    }
}

impl Drop for Shell {
    fn drop(&mut self) {
        self.streams = None;
        for signal in [Pidfd::terminate, Pidfd::kill] {
            if !self.has_ended_soon() {
                self.process.iter().for_each(|it| signal(&it.1));
            }
        }
        self.status();
    }
}

impl fmt::Debug for Shell {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Shell").field("pid", &self.pid()).finish()
    }
}

//! Starts a program in a process group of its own.
//!
//! It stays in its parent's session, because the kernel may schedule each session as a group, and a
//! yield does not hand the CPU from one group to another. But where there is a terminal, a program
//! other than this one gets a session of its own: it may be a wrapper that keeps the terminal.
//!
//! `std::process::Command` can place a descriptor only after a full `fork`, whose cost grows with the
//! parent's memory. `posix_spawn` does it without copying page tables.

use std::ffi::{CString, OsStr, OsString, c_char, c_int, c_short};
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::ptr;
use std::sync::OnceLock;

use rustix::fs::{Mode, OFlags, fcntl_setfl};
use rustix::pipe::{PipeFlags, pipe_with};
use rustix::process::{getpid, getsid};

use super::socket::VARIABLE;
use super::{Process, Socket};
use crate::crash::Point;

/// The descriptor at which a program finds its socket.
const SOCKET_FD: c_int = 3;
const OWN_DESCRIPTORS: &str = "/proc/self/fd";

/// A path to the running executable, even after its file has been replaced or removed.
/// `/proc/self/exe` itself would be valgrind under valgrind.
pub fn own_executable() -> io::Result<PathBuf> {
    static EXECUTABLE: OnceLock<OwnedFd> = OnceLock::new();
    let fd = match EXECUTABLE.get() {
        Some(fd) => fd,
        None => {
            // Above the descriptors that are overwritten in the child.
            let file = std::fs::File::open("/proc/self/exe")?;
            let fd = rustix::io::fcntl_dupfd_cloexec(file, SOCKET_FD + 1)?;
            EXECUTABLE.get_or_init(|| fd)
        }
    };
    Ok(format!("{OWN_DESCRIPTORS}/{}", fd.as_raw_fd()).into())
}

/// What to start. Its stdin is `/dev/null`.
#[derive(Debug)]
pub struct Program<'a> {
    /// The file to execute; a bare name is looked up in `PATH`.
    pub path: &'a OsStr,
    /// All arguments, starting with the program's own name.
    pub arguments: &'a [OsString],
    /// The whole environment, as `NAME=value`.
    pub environment: &'a [OsString],
    /// The working folder, if not the parent's.
    pub folder: Option<&'a Path>,
    /// What it will find as [`Socket::inherited`].
    pub socket: &'a Socket,
}

/// A started program.
#[derive(Debug)]
pub struct Spawned {
    /// The process and its group.
    pub process: Process,
    /// Non-blocking pipes from its stdout and stderr, in that order.
    pub output: [OwnedFd; 2],
}

impl Program<'_> {
    /// Starts it. Write to its socket only afterwards: if this process dies before the program is
    /// tied to it, finding that socket empty and closed is what makes the program exit.
    pub fn spawn(&self) -> io::Result<Spawned> {
        let path = c_string(self.path)?;
        let arguments = CStrings::new(self.arguments)?;
        let prefix = format!("{VARIABLE}=");
        let inherited =
            self.environment.iter().filter(|it| !it.as_bytes().starts_with(prefix.as_bytes()));
        let place = format!("{prefix}{SOCKET_FD}:{}", self.socket.inode()?);
        let environment =
            CStrings::new(&inherited.cloned().chain([place.into()]).collect::<Vec<_>>())?;
        let folder = self.folder.map(|folder| c_string(folder.as_os_str())).transpose()?;
        let (stdout, child_stdout) = output_pipe()?;
        let (stderr, child_stderr) = output_pipe()?;
        let passed = above_stdio(self.socket.as_fd().try_clone_to_owned()?)?;

        let mut actions = MaybeUninit::uninit();
        let mut attributes = MaybeUninit::uninit();
        let mut signals = MaybeUninit::uninit();
        let (actions, attributes, signals) =
            (actions.as_mut_ptr(), attributes.as_mut_ptr(), signals.as_mut_ptr());
        let may_stay = Path::new(self.path).starts_with(OWN_DESCRIPTORS) || terminal().is_none();
        let apart =
            if may_stay { libc::POSIX_SPAWN_SETPGROUP } else { libc::POSIX_SPAWN_SETSID.into() };
        let flags = apart | libc::POSIX_SPAWN_SETSIGMASK | libc::POSIX_SPAWN_SETSIGDEF;
        let mut pid = 0;
        // SAFETY: each C object is initialised before its use and destroyed once after it, and
        // every string, array and descriptor that they name outlives the call to spawn.
        unsafe {
            check(libc::posix_spawn_file_actions_init(actions))?;
            libc::posix_spawnattr_init(attributes);
            let mut start = || {
                let copy = |from: &OwnedFd, to| {
                    check(libc::posix_spawn_file_actions_adddup2(actions, from.as_raw_fd(), to))
                };
                copy(&child_stdout, 1)?;
                copy(&child_stderr, 2)?;
                copy(&passed, SOCKET_FD)?;
                let null = c"/dev/null".as_ptr();
                check(libc::posix_spawn_file_actions_addopen(actions, 0, null, libc::O_RDONLY, 0))?;
                if let Some(folder) = &folder {
                    check(libc::posix_spawn_file_actions_addchdir_np(actions, folder.as_ptr()))?;
                }
                libc::sigemptyset(signals);
                check(libc::posix_spawnattr_setsigmask(attributes, signals))?;
                // Rust programs ignore SIGPIPE, which other programs do not expect to inherit.
                libc::sigaddset(signals, libc::SIGPIPE);
                check(libc::posix_spawnattr_setsigdefault(attributes, signals))?;
                check(libc::posix_spawnattr_setflags(attributes, flags as c_short))?;
                let (argv, envp) = (arguments.pointers.as_ptr(), environment.pointers.as_ptr());
                check(libc::posix_spawnp(&mut pid, path.as_ptr(), actions, attributes, argv, envp))
            };
            let started = start();
            libc::posix_spawnattr_destroy(attributes);
            libc::posix_spawn_file_actions_destroy(actions);
            started?;
        }
        Point::ChildStarted.pass();
        Ok(Spawned { process: Process::adopt(pid)?, output: [stdout, stderr] })
    }
}

fn terminal() -> Option<OwnedFd> {
    let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
    rustix::fs::open("/dev/tty", flags, Mode::empty()).ok()
}

/// Gives up the controlling terminal, which would stop a background process that used it.
pub fn leave_terminal() {
    // The leader of a session would hang up on itself.
    if let Some(terminal) = terminal().filter(|_| getsid(None) != Ok(getpid())) {
        // SAFETY: this request takes no argument.
        unsafe { libc::ioctl(terminal.as_raw_fd(), libc::TIOCNOTTY) };
    }
}

/// A pipe whose reading end does not block.
pub fn output_pipe() -> io::Result<(OwnedFd, OwnedFd)> {
    let (reader, writer) = pipe_with(PipeFlags::CLOEXEC)?;
    fcntl_setfl(&reader, OFlags::NONBLOCK)?;
    Ok((reader, above_stdio(writer)?))
}

/// In a parent that has closed its stdio, a new descriptor can get one of those numbers, and
/// setting up the child's stdio would overwrite it.
fn above_stdio(fd: OwnedFd) -> io::Result<OwnedFd> {
    if fd.as_raw_fd() > 2 { Ok(fd) } else { Ok(rustix::io::fcntl_dupfd_cloexec(&fd, 3)?) }
}

/// A null-terminated array of C strings.
struct CStrings {
    _strings: Vec<CString>,
    pointers: Vec<*mut c_char>,
}

impl CStrings {
    fn new(texts: &[OsString]) -> io::Result<Self> {
        let strings = texts.iter().map(|text| c_string(text)).collect::<io::Result<Vec<_>>>()?;
        let pointers = strings.iter().map(|s| s.as_ptr().cast_mut()).chain([ptr::null_mut()]);
        Ok(Self { pointers: pointers.collect(), _strings: strings })
    }
}

fn c_string(text: &OsStr) -> io::Result<CString> {
    CString::new(text.as_bytes()).map_err(|_| {
        io::Error::new(io::ErrorKind::InvalidInput, format!("{text:?} contains a NUL byte"))
    })
}

fn check(code: c_int) -> io::Result<()> {
    if code == 0 { Ok(()) } else { Err(io::Error::from_raw_os_error(code)) }
}

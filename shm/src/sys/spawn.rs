//! Starts a program in a process group of its own.
//!
//! It stays in its parent's session, because the kernel may schedule each session as a group, and a
//! yield does not hand the CPU from one group to another. But where there is a terminal, a program
//! other than this one gets a session of its own: it may be a wrapper that keeps the terminal.
//!
//! `std::process::Command` can place a descriptor only after a full `fork`, whose cost grows with the
//! parent's memory. `posix_spawn` does it without copying page tables.

use std::ffi::{CString, OsStr, OsString, c_int};
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use nix::fcntl::{FcntlArg, FdFlag, OFlag, fcntl, open};
use nix::spawn::{PosixSpawnAttr, PosixSpawnFlags, posix_spawnp};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::stat::Mode;
use nix::unistd::{getpid, getsid, pipe2};

use super::socket::VARIABLE;
use super::{Process, Socket, WorkingDir};
use crate::crash::Point;

/// The descriptor at which a program finds its socket, unless it inherits another file there.
const SOCKET_FD: RawFd = 3;
const OWN_DESCRIPTORS: &str = "/proc/self/fd";

static EXECUTABLE: OnceLock<OwnedFd> = OnceLock::new();

/// A path to the running executable, even after its file has been replaced or removed.
/// `/proc/self/exe` itself would be valgrind under valgrind.
pub fn own_executable() -> io::Result<PathBuf> {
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
    /// Its working folder.
    pub base: &'a WorkingDir,
    /// Another one instead, which may be relative to `base`.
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
        self.start(Path::new(self.path).starts_with(OWN_DESCRIPTORS) || terminal().is_none())
    }

    /// Like [`Self::spawn`], for another program that is known to call [`leave_terminal`].
    pub fn spawn_in_session(&self) -> io::Result<Spawned> {
        self.start(true)
    }

    fn start(&self, may_stay: bool) -> io::Result<Spawned> {
        let path = c_string(self.path)?;
        let arguments = c_strings(self.arguments)?;
        let prefix = format!("{VARIABLE}=");
        let inherited =
            self.environment.iter().filter(|it| !it.as_bytes().starts_with(prefix.as_bytes()));
        let socket_fd = spare_descriptor();
        let place = format!("{prefix}{socket_fd}:{}", self.socket.inode()?);
        let environment = c_strings(inherited.chain([&place.into()]))?;
        let (stdout, child_stdout) = output_pipe()?;
        let (stderr, child_stderr) = output_pipe()?;
        let passed = above_stdio(self.socket.as_fd().try_clone_to_owned()?)?;

        let pid = self.base.spawn_in(self.folder, |mut actions| {
            actions.add_dup2(child_stdout.as_raw_fd(), 1)?;
            actions.add_dup2(child_stderr.as_raw_fd(), 2)?;
            actions.add_dup2(passed.as_raw_fd(), socket_fd)?;
            actions.add_open(0, c"/dev/null", OFlag::O_RDONLY, Mode::empty())?;
            let attributes = Self::attributes(may_stay)?;
            Ok(posix_spawnp(&path, &actions, &attributes, &arguments, &environment)?)
        })?;
        Point::ChildStarted.pass();
        Ok(Spawned { process: Process::adopt(pid.as_raw())?, output: [stdout, stderr] })
    }

    fn attributes(may_stay: bool) -> io::Result<PosixSpawnAttr> {
        let apart = match may_stay {
            true => PosixSpawnFlags::POSIX_SPAWN_SETPGROUP,
            false => PosixSpawnFlags::from_bits_retain(libc::POSIX_SPAWN_SETSID.into()),
        };
        let signals =
            PosixSpawnFlags::POSIX_SPAWN_SETSIGMASK | PosixSpawnFlags::POSIX_SPAWN_SETSIGDEF;
        let mut attributes = PosixSpawnAttr::init()?;
        attributes.set_flags(apart | signals)?;
        attributes.set_sigmask(&SigSet::empty())?;
        // Rust programs ignore SIGPIPE, which other programs do not expect to inherit. With
        // SIGCHLD ignored, the program could not wait for children of its own.
        attributes.set_sigdefault(&(Signal::SIGPIPE | Signal::SIGCHLD))?;
        Ok(attributes)
    }
}

/// The lowest number at which a child would inherit nothing, such as the pipes of make's jobserver.
fn spare_descriptor() -> RawFd {
    let is_needed = |number| {
        // SAFETY: it is not -1, and `F_GETFD` only fails on a number that is not open.
        let flags = fcntl(unsafe { BorrowedFd::borrow_raw(number) }, FcntlArg::F_GETFD);
        flags.is_ok_and(|flags| flags & FdFlag::FD_CLOEXEC.bits() == 0)
            || EXECUTABLE.get().is_some_and(|it| it.as_raw_fd() == number)
    };
    let mut number = SOCKET_FD;
    while is_needed(number) {
        number += 1;
    }
    number
}

fn terminal() -> Option<OwnedFd> {
    open("/dev/tty", OFlag::O_RDONLY | OFlag::O_NONBLOCK | OFlag::O_CLOEXEC, Mode::empty()).ok()
}

/// Gives up the controlling terminal, which would stop a background process that used it.
pub fn leave_terminal() {
    nix::ioctl_none_bad!(detach, libc::TIOCNOTTY);
    // The leader of a session would hang up on itself.
    if let Some(terminal) = terminal().filter(|_| getsid(None) != Ok(getpid())) {
        // SAFETY: this request takes no argument.
        let _ = unsafe { detach(terminal.as_raw_fd()) };
    }
}

/// A pipe whose reading end does not block.
pub fn output_pipe() -> io::Result<(OwnedFd, OwnedFd)> {
    let (reader, writer) = pipe2(OFlag::O_CLOEXEC)?;
    fcntl(&reader, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
    Ok((reader, above_stdio(writer)?))
}

/// Lets a pipe hold `bytes`.
pub fn grow_pipe(pipe: impl AsFd, bytes: usize) -> io::Result<()> {
    fcntl(pipe, FcntlArg::F_SETPIPE_SZ(bytes.try_into().unwrap_or(c_int::MAX)))?;
    Ok(())
}

/// In a parent that has closed its stdio, a new descriptor can get one of those numbers, and
/// setting up the child's stdio would overwrite it.
fn above_stdio(fd: OwnedFd) -> io::Result<OwnedFd> {
    if fd.as_raw_fd() > 2 { Ok(fd) } else { Ok(rustix::io::fcntl_dupfd_cloexec(&fd, 3)?) }
}

fn c_strings<'a>(texts: impl IntoIterator<Item = &'a OsString>) -> io::Result<Vec<CString>> {
    texts.into_iter().map(|text| c_string(text)).collect()
}

fn c_string(text: &OsStr) -> io::Result<CString> {
    CString::new(text.as_bytes()).map_err(|_| {
        io::Error::new(io::ErrorKind::InvalidInput, format!("{text:?} contains a NUL byte"))
    })
}

//! A child process whose group cannot outlive this one.
//!
//! The parent holds both ends of a socket pair, each set to send SIGKILL to the child's group when
//! it becomes readable. Closing either end fires the other, and the kernel closes them however the
//! parent ends. The kernel remembers the group itself and not its number, so the signal can never
//! reach a group that has reused the number. `PR_SET_PDEATHSIG` would not do: it fires when the
//! spawning thread ends, and it misses grandchildren. A fork of the parent closes its copies at once.

use std::ffi::c_int;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use rustix::io::{Errno, retry_on_intr};
use rustix::net::SendFlags;
use rustix::process::{self, Pid, PidfdFlags, Signal, WaitId, WaitIdOptions, WaitOptions};

use super::CloseOnFork;
use crate::Error;

const F_SETSIG: c_int = 10;

/// A child that leads its own process group. Dropping this kills the group.
/// Its descriptor becomes readable when the child has ended.
#[derive(Debug)]
pub struct Process {
    pid: u32,
    pidfd: OwnedFd,
    kill_switch: [CloseOnFork; 2],
}

impl Process {
    /// Takes charge of a child that was just started in a new group. It may be that of another process
    /// which has yet to reap it; then only that one learns its status.
    pub fn adopt(raw_pid: i32) -> io::Result<Self> {
        let pid = Pid::from_raw(raw_pid).ok_or(Errno::SRCH)?;
        let watch = || {
            let pidfd = process::pidfd_open(pid, PidfdFlags::empty())
                .map_err(|cause| io::Error::other(Error::denied("use pidfd_open", cause)))?;
            let kill_switch = CloseOnFork::open(|| {
                UnixStream::pair().map(|(one, other)| [one.into(), other.into()])
            })?;
            kill_switch.iter().try_for_each(|end| kill_when_readable(end, raw_pid))?;
            Ok(Self { pid: raw_pid as u32, pidfd, kill_switch })
        };
        watch().inspect_err(|_: &io::Error| {
            // While it is our unreaped child, its number is still its own.
            let peek = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
            if process::waitid(WaitId::Pid(pid), peek).is_ok() {
                let _ = process::kill_process(pid, Signal::KILL);
                let _ = retry_on_intr(|| process::waitpid(Some(pid), WaitOptions::empty()));
            }
        })
    }

    /// Its process id.
    pub fn pid(&self) -> u32 {
        self.pid
    }

    /// Sends SIGKILL to the child and its group.
    pub fn kill(&self) {
        let flags = SendFlags::NOSIGNAL | SendFlags::DONTWAIT;
        let _ = rustix::net::send(&self.kill_switch[0], &[0], flags);
        let _ = process::pidfd_send_signal(&self.pidfd, Signal::KILL);
    }

    /// Waits for the child's end. `None` if the host program reaped it first.
    pub fn reap(&self) -> Option<ExitStatus> {
        let wait = || process::waitid(WaitId::PidFd(self.pidfd.as_fd()), WaitIdOptions::EXITED);
        let status = retry_on_intr(wait).ok()??;
        let core_dumped = if status.dumped() { 0x80 } else { 0 };
        let by_signal = status.terminating_signal().map(|signal| signal | core_dumped);
        by_signal.or(status.exit_status().map(|code| code << 8)).map(ExitStatus::from_raw)
    }
}

impl AsFd for Process {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.pidfd.as_fd()
    }
}

fn kill_when_readable(end: &CloseOnFork, group: i32) -> io::Result<()> {
    let settings =
        [(libc::F_SETOWN, -group), (F_SETSIG, libc::SIGKILL), (libc::F_SETFL, libc::O_ASYNC)];
    for (command, value) in settings {
        // SAFETY: these commands take an integer and touch no memory.
        if unsafe { libc::fcntl(end.as_fd().as_raw_fd(), command, value) } == -1 {
            return Err(io::Error::last_os_error());
        }
    }
    Ok(())
}

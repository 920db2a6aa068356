//! Names a process in a way that stays its own, whoever reaps it.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::process::Child;

use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};

/// It becomes readable when the process has ended.
#[derive(Debug)]
pub struct Pidfd(OwnedFd);

impl Pidfd {
    /// `None` if something else in this program has reaped the child.
    pub fn of(child: &Child) -> io::Result<Option<Self>> {
        match pidfd_open(Pid::from_child(child), PidfdFlags::empty()) {
            Err(Errno::SRCH) => Ok(None),
            opened => Ok(Some(Self(opened?))),
        }
    }

    /// Sends SIGTERM.
    pub fn terminate(&self) {
        let _ = pidfd_send_signal(&self.0, Signal::TERM);
    }

    /// Sends SIGKILL.
    pub fn kill(&self) {
        let _ = pidfd_send_signal(&self.0, Signal::KILL);
    }
}

impl AsFd for Pidfd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

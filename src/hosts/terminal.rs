//! Lends the terminal to a launcher that asks its user something.
//!
//! A launcher has a process group of its own, so the terminal's signals do not reach it. To the
//! terminal that makes it a background job, which the kernel stops when it prompts. The leader then
//! does what a shell does for `fg`, and takes the terminal back once the host has answered.

use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Mutex;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill, killpg};
use nix::sys::termios::{SetArg, tcgetattr, tcsetattr};
use nix::sys::wait::{Id, WaitPidFlag, WaitStatus, waitid};
use nix::unistd::{Pid, getpgrp, tcgetpgrp, tcsetpgrp};
use ringleader_shm::sys::{spawn_thread, wait_readable};

use crate::base::{Result, cannot, log};

/// A pidfd does not signal that its process has stopped, so this is how often that is asked.
const POLL_INTERVAL: Duration = Duration::from_millis(20);
/// How long a launcher that has closed its output may take to show its exit status.
const EXIT_DELAY: Duration = Duration::from_millis(200);

/// Filled for the launcher that has the terminal, so that prompts come one at a time.
static LENT: Mutex<()> = Mutex::new(());

/// Lets one launcher prompt, until this is dropped.
pub(super) struct Prompts {
    /// A message says that the host has answered, and a disconnection that it never will.
    login: Option<Sender<()>>,
    thread: Option<JoinHandle<()>>,
}

impl Prompts {
    /// `pid` is a child that leads its process group. `None` where there is no terminal.
    pub fn allow(host: &str, pid: u32, pidfd: BorrowedFd<'_>) -> Result<Option<Self>> {
        let Ok(terminal) = File::open("/dev/tty") else { return Ok(None) };
        let pidfd = pidfd.try_clone_to_owned().map_err(|it| cannot("copy a descriptor", it))?;
        let (login, logged_in) = mpsc::channel();
        let (host, group) = (host.to_owned(), Pid::from_raw(pid as i32));
        let watcher = Watcher { host, terminal, group, pidfd, logged_in };
        // That thread blocks SIGTTOU, which lets it take the terminal back from the background.
        let thread = spawn_thread("rl-terminal", move || watcher.run());
        let thread = thread.map_err(|cause| cannot("start a thread", cause))?;
        Ok(Some(Self { login: Some(login), thread: Some(thread) }))
    }

    pub fn end_after_login(self) {
        self.login.iter().for_each(|login| _ = login.send(()));
    }
}

impl Drop for Prompts {
    fn drop(&mut self) {
        self.login = None;
        self.thread.take().map(JoinHandle::join);
    }
}

struct Watcher {
    host: String,
    terminal: File,
    group: Pid,
    pidfd: OwnedFd,
    logged_in: Receiver<()>,
}

impl Watcher {
    /// It leaves the launcher unreaped, so the id of its group stays its own.
    fn status(&self, wanted: WaitPidFlag) -> Option<WaitStatus> {
        let flags = wanted | WaitPidFlag::WNOHANG | WaitPidFlag::WNOWAIT;
        waitid(Id::PIDFd(self.pidfd.as_fd()), flags).ok()
    }

    fn is_stopped(&self) -> bool {
        matches!(self.status(WaitPidFlag::WSTOPPED), Some(WaitStatus::Stopped(..)))
    }

    fn is_foreground(&self, group: Pid) -> bool {
        tcgetpgrp(&self.terminal) == Ok(group)
    }

    /// Waits a moment. Once the login is over, it says whether that succeeded.
    fn outcome(&self) -> Option<bool> {
        match self.logged_in.recv_timeout(POLL_INTERVAL) {
            Err(RecvTimeoutError::Timeout) => None,
            received => Some(received.is_ok()),
        }
    }

    fn run(self) {
        let mut has_warned = false;
        while self.outcome().is_none() {
            let Some(_turn) = self.is_stopped().then(|| LENT.try_lock().ok()).flatten() else {
                continue;
            };
            if self.is_foreground(getpgrp()) {
                return self.lend();
            }
            if !std::mem::replace(&mut has_warned, true) {
                log::warn(format_args!(
                    "the launcher of host `{}` has a question; bring this program to the foreground",
                    self.host.escape_debug()
                ));
            }
        }
    }

    fn lend(&self) {
        let modes = tcgetattr(&self.terminal);
        let has_logged_in = loop {
            // It stops again on Ctrl-Z, or if the user's shell has moved the terminal meanwhile.
            if self.is_stopped()
                && [getpgrp(), self.group].into_iter().any(|it| self.is_foreground(it))
                && tcsetpgrp(&self.terminal, self.group).is_ok()
            {
                let _ = killpg(self.group, Signal::SIGCONT);
            }
            if let Some(outcome) = self.outcome() {
                break outcome;
            }
        };
        if self.is_foreground(self.group) {
            let _ = tcsetpgrp(&self.terminal, getpgrp());
            // A prompt that is given up would leave the echo off.
            let _ = modes.and_then(|modes| tcsetattr(&self.terminal, SetArg::TCSANOW, &modes));
        }
        if !has_logged_in {
            self.pass_on_interrupt();
        }
    }

    /// Ctrl-C at a prompt is meant for the whole program, but has reached only the launcher.
    fn pass_on_interrupt(&self) {
        wait_readable(&[self.pidfd.as_fd()], Some(Instant::now() + EXIT_DELAY));
        if let Some(WaitStatus::Signaled(_, signal @ (Signal::SIGINT | Signal::SIGQUIT), _)) =
            self.status(WaitPidFlag::WEXITED)
        {
            let _ = kill(Pid::this(), signal);
        }
    }
}

//! What this process does with signals.

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

/// Sends SIGKILL to this process.
pub fn kill_self() {
    let _ = kill(Pid::this(), Signal::SIGKILL);
}

//! What this process does with signals.

use std::ffi::c_int;
use std::io;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::atomic::{AtomicI32, Ordering::Relaxed};

use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, kill, raise, sigaction};
use nix::unistd::Pid;

/// Sends SIGKILL to this process.
pub fn kill_self() {
    let _ = kill(Pid::this(), Signal::SIGKILL);
}

/// Makes SIGTERM and SIGINT do nothing to this process, and to no other. It takes a handler,
/// because every program that the process starts would inherit an ignored or blocked signal.
pub fn survive_termination_signals() -> io::Result<()> {
    static SURVIVOR: AtomicI32 = AtomicI32::new(0);

    /// A child that was forked and has not executed still has this handler.
    extern "C" fn end_unless_survivor(number: c_int) {
        if Pid::this().as_raw() != SURVIVOR.load(Relaxed)
            && let Ok(signal) = Signal::try_from(number)
        {
            let _ = restore_default(signal).and_then(|()| raise(signal));
        }
    }

    SURVIVOR.store(Pid::this().as_raw(), Relaxed);
    let handler = SigHandler::Handler(end_unless_survivor);
    let action = SigAction::new(handler, SaFlags::SA_RESTART, SigSet::empty());
    for signal in [Signal::SIGTERM, Signal::SIGINT] {
        // SAFETY: the handler makes only calls that are async-signal-safe.
        unsafe { sigaction(signal, &action) }?;
    }
    Ok(())
}

/// Starts a program with SIGTERM ignored. That lasts unless it sets handlers of its own.
pub fn ignore_sigterm_in(command: &mut Command) {
    let action = SigAction::new(SigHandler::SigIgn, SaFlags::empty(), SigSet::empty());
    // SAFETY: the closure runs between fork and exec, and `sigaction` is async-signal-safe. It
    // installs no handler, and the previous one is not called.
    unsafe { command.pre_exec(move || Ok(sigaction(Signal::SIGTERM, &action).map(drop)?)) };
}

/// Undoes an inherited `SIG_IGN` for SIGCHLD, under which the kernel discards children's exit status.
pub fn keep_exit_statuses() -> io::Result<()> {
    Ok(restore_default(Signal::SIGCHLD)?)
}

fn restore_default(signal: Signal) -> nix::Result<()> {
    let action = SigAction::new(SigHandler::SigDfl, SaFlags::empty(), SigSet::empty());
    // SAFETY: it installs no handler, and the previous one is not called.
    unsafe { sigaction(signal, &action) }.map(drop)
}

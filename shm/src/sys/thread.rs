//! Background threads that stay out of the host program's way.

use std::io;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::thread::{Builder, JoinHandle};

use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::signal::{SigSet, SigmaskHow, Signal};

/// Starts a thread that blocks every signal but faults, so that a program which takes its signals
/// with `sigwait` or a signalfd still gets them all.
pub fn spawn_thread(name: &str, run: impl FnOnce() + Send + 'static) -> io::Result<JoinHandle<()>> {
    spawn_with(Builder::new().name(name.to_owned()), run)
}

pub(super) fn spawn_with(
    builder: Builder,
    run: impl FnOnce() + Send + 'static,
) -> io::Result<JoinHandle<()>> {
    let mut blocked = SigSet::all();
    for fault in [Signal::SIGSEGV, Signal::SIGBUS, Signal::SIGILL, Signal::SIGFPE] {
        blocked.remove(fault);
    }
    let before = blocked.thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
    let thread = builder.spawn(run);
    // It fails only for an unknown operation.
    let _ = before.thread_set_mask();
    thread
}

/// Keeps a program from inheriting the blocked signals of a thread that [`spawn_thread`] started.
pub fn unblock_signals_of(command: &mut Command) {
    // The closure costs a full fork.
    if SigSet::thread_get_mask().is_ok_and(|blocked| blocked.contains(Signal::SIGTERM)) {
        // SAFETY: it runs between fork and exec, and calls only functions that are async-signal-safe.
        unsafe { command.pre_exec(|| Ok(SigSet::empty().thread_set_mask()?)) };
    }
}

/// The kernel's id of the calling thread.
pub fn thread_id() -> u32 {
    nix::unistd::gettid().as_raw() as u32
}

/// How often the calling thread has lost its CPU without going to sleep.
pub(crate) fn preemptions() -> u64 {
    getrusage(UsageWho::RUSAGE_THREAD).map_or(0, |it| it.involuntary_context_switches() as u64)
}

//! Background threads that stay out of the host program's way.

use std::io;
use std::mem::MaybeUninit;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::ptr;
use std::thread::{Builder, JoinHandle};

/// Starts a thread that blocks every signal but faults, so that a program which takes its signals
/// with `sigwait` or a signalfd still gets them all.
pub fn spawn_thread(name: &str, run: impl FnOnce() + Send + 'static) -> io::Result<JoinHandle<()>> {
    let (mut blocked, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: `sigfillset` fills `blocked` and `pthread_sigmask` fills `before`, as far as the C
    // library reads them. That may be only their first word, so Rust never reads them.
    unsafe {
        libc::sigfillset(blocked.as_mut_ptr());
        for fault in [libc::SIGSEGV, libc::SIGBUS, libc::SIGILL, libc::SIGFPE] {
            libc::sigdelset(blocked.as_mut_ptr(), fault);
        }
        libc::pthread_sigmask(libc::SIG_BLOCK, blocked.as_ptr(), before.as_mut_ptr());
    }
    let thread = Builder::new().name(name.to_owned()).spawn(run);
    // SAFETY: `before` was filled above.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), ptr::null_mut()) };
    thread
}

/// Keeps a program from inheriting the blocked signals of a thread that [`spawn_thread`] started.
pub fn unblock_signals_of(command: &mut Command) {
    let mut signals = MaybeUninit::uninit();
    // SAFETY: `pthread_sigmask` fills what the C library reads of `signals`. The closure runs between
    // fork and exec, and calls only functions that are async-signal-safe.
    unsafe {
        libc::pthread_sigmask(libc::SIG_BLOCK, ptr::null(), signals.as_mut_ptr());
        // The closure costs a full fork.
        if libc::sigismember(signals.as_ptr(), libc::SIGTERM) == 1 {
            command.pre_exec(move || {
                libc::sigemptyset(signals.as_mut_ptr());
                libc::pthread_sigmask(libc::SIG_SETMASK, signals.as_ptr(), ptr::null_mut());
                Ok(())
            });
        }
    }
}

/// How often the calling thread has lost its CPU without going to sleep.
pub(crate) fn preemptions() -> u64 {
    let mut usage = MaybeUninit::<libc::rusage>::zeroed();
    // SAFETY: the pointer is to a whole `rusage`, whose integers are valid also as zeros.
    unsafe {
        libc::getrusage(libc::RUSAGE_THREAD, usage.as_mut_ptr());
        usage.assume_init().ru_nivcsw as u64
    }
}

//! Linux system calls behind safe types.

mod build_id;
mod closures;
mod cpu;
mod epoll;
mod flag;
mod fork;
#[cfg(not(loom))]
pub(crate) mod futex;
mod limits;
mod mapped_file;
mod memory;
#[cfg(feature = "page")]
mod page;
mod pidfd;
mod process;
mod protection;
mod sentinel;
mod signal;
mod socket;
mod spawn;
mod thread;
mod working_dir;

pub use build_id::gnu_build_id;
pub use closures::{AtLoad, captures_nothing, closure_of, run_at_load};
pub use cpu::{allowed_cpus, load_average, pin_main_thread_alike, pin_thread, pin_threads_but};
pub(crate) use cpu::{current_cpu, leave_cpu};
pub use epoll::{Epoll, EventFlags};
pub use flag::Flag;
pub use fork::{CloseOnFork, ForkGuard, Generation, PerProcess, exit_forked_child};
pub use limits::{
    allow_descriptors, descriptor_limit, file_size_limit, limit_data_size, memory_limit,
};
pub use mapped_file::MappedFile;
pub(crate) use memory::is_memory_file;
pub use memory::{Mapping, MemoryFile, nameless_file};
#[cfg(feature = "page")]
pub use page::{Page, PageReader};
pub use pidfd::Pidfd;
pub use process::Process;
pub(crate) use protection::{Protected, is_guarded};
pub use protection::{WriteWindow, guard_memory};
pub use sentinel::{Sentinel, StartingSentinel};
pub use signal::{ignore_sigterm_in, keep_exit_statuses, kill_self, survive_termination_signals};
pub use socket::{Message, Socket, is_same_user, wait_readable};
pub use spawn::{Program, Spawned, grow_pipe, leave_terminal, output_pipe, own_executable};
pub(crate) use thread::preemptions;
pub use thread::{spawn_thread, thread_id, unblock_signals_of};
pub use working_dir::WorkingDir;

/// Nanoseconds on the clock that all processes of a host share.
#[inline]
pub fn monotonic_nanos() -> u64 {
    nanos_on(rustix::time::ClockId::Monotonic)
}

/// The same as of the kernel's last tick, up to 10 ms ago. It is several times as quick to read.
#[inline]
pub fn coarse_nanos() -> u64 {
    nanos_on(rustix::time::ClockId::MonotonicCoarse)
}

#[inline]
fn nanos_on(clock: rustix::time::ClockId) -> u64 {
    let time = rustix::time::clock_gettime(clock);
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

/// Up to 256 bytes that are fit for a key.
pub fn random_bytes<const N: usize>() -> std::io::Result<[u8; N]> {
    // So few are never cut short.
    const { assert!(N <= 256) };
    let mut bytes = [0; N];
    let fill = || rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::empty());
    rustix::io::retry_on_intr(fill)?;
    Ok(bytes)
}

/// Makes C's `stdout` write each line at once. On a pipe it would keep them, and a crash lose them.
pub fn flush_c_output_by_line() {
    unsafe extern "C" {
        static mut stdout: *mut libc::FILE;
    }
    // SAFETY: the C library sets `stdout` before `main`. With no buffer, only its mode changes.
    unsafe { libc::setvbuf(stdout, std::ptr::null_mut(), libc::_IOLBF, 0) };
}

/// Has `handler` run when this process calls `exit` or returns from `main`. Forked children inherit it.
pub fn at_exit(handler: extern "C" fn()) {
    // SAFETY: the handler is a safe function without arguments. It fails only if memory runs out.
    unsafe { libc::atexit(handler) };
}

/// The version of the GNU C library that this process runs with, if it runs with one.
pub fn glibc_version() -> Option<String> {
    #[cfg(target_env = "gnu")]
    // SAFETY: it returns a constant string.
    return unsafe { std::ffi::CStr::from_ptr(libc::gnu_get_libc_version()) }
        .to_str()
        .ok()
        .map(Into::into);
    #[cfg(not(target_env = "gnu"))]
    None
}

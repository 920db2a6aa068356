//! Linux system calls behind safe types.

mod build_id;
mod limits;
mod memory;
mod process;
mod socket;
mod spawn;
mod thread;

pub use build_id::gnu_build_id;
pub use limits::{allow_descriptors, memory_limit};
pub use memory::{Mapping, MemoryFile};
pub use process::Process;
pub use socket::{Message, Socket};
pub use spawn::{Program, Spawned};
pub use thread::spawn_thread;

/// Nanoseconds on the clock that all processes of a host share.
pub fn monotonic_nanos() -> u64 {
    let time = rustix::time::clock_gettime(rustix::time::ClockId::Monotonic);
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

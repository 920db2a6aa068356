//! Linux system calls behind safe types.

mod build_id;
mod limits;
mod memory;
mod process;
mod socket;
mod spawn;
mod thread;

pub use build_id::gnu_build_id;
pub use limits::{memory_limit, raise_descriptor_limit};
pub use memory::{Mapping, MemoryFile};
pub use process::Process;
pub use socket::{Message, Socket};
pub use spawn::{Program, Spawned};
pub use thread::spawn_thread;

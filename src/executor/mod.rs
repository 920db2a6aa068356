//! Runs one job on this thread: finds its task, catches its panic, and measures it.

pub(crate) mod metrics;
mod panics;
pub(crate) mod reactor;
mod retirement;

pub(crate) use panics::{catch, install_panic_hook};
pub(crate) use retirement::Retirement;

pub(crate) use crate::task::registry::find as find_task;

/// The most threads that a process runs jobs on.
pub(crate) const MAX_THREADS: usize = 64;
/// As much as a main thread usually has.
pub(crate) const STACK_BYTES: usize = 8 << 20;

//! Runs one job on this thread: finds its task, catches its panic, and measures it.

pub(crate) mod metrics;
mod panics;
mod retirement;

pub(crate) use panics::{catch, install_panic_hook};
pub(crate) use retirement::Retirement;

use crate::base::{Error, Result};
use crate::task::{Task, registry};

/// The most threads that a process runs jobs on.
pub(crate) const MAX_THREADS: usize = 64;
/// As much as a main thread usually has.
pub(crate) const STACK_BYTES: usize = 8 << 20;

pub(crate) fn find_task(id: u64) -> Result<&'static Task> {
    let task = registry::all().get(&id).copied();
    task.ok_or_else(|| Error::invalid("the worker's program has no such task"))
}

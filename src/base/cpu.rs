//! Pins threads to CPUs.

use crate::base::{Error, Result};

/// Lets the calling thread run only on `cpu`. Threads and workers that it starts later inherit
/// this, so start the cluster first. [`ClusterBuilder::pin_workers`](crate::ClusterBuilder::pin_workers)
/// pins the other side.
pub fn pin_current_thread(cpu: usize) -> Result<()> {
    ringleader_shm::sys::pin_thread(cpu).map_err(|_| {
        Error::invalid(format!("cannot pin to CPU {cpu}: there is none that this process may use"))
    })
}

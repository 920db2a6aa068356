//! Pins threads to CPUs.

use rustix::thread::{CpuSet, sched_setaffinity};

use crate::{Error, Result};

/// Lets the calling thread run only on `cpu`. Threads and workers that it starts later inherit
/// this, so start the cluster first. [`ClusterBuilder::pin_workers`](crate::ClusterBuilder::pin_workers)
/// pins the other side.
pub fn pin_current_thread(cpu: usize) -> Result<()> {
    let mut set = CpuSet::new();
    if cpu < CpuSet::MAX_CPU {
        set.set(cpu);
    }
    sched_setaffinity(None, &set).map_err(|_| {
        Error::invalid(format!("cannot pin to CPU {cpu}: there is none that this process may use"))
    })
}

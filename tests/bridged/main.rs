//! The library across bridges: the tests of `tests/cluster` again, and those of bridges themselves.

#![allow(dead_code)]

#[path = "../support/mod.rs"]
mod support;

#[path = "../cluster/common.rs"]
mod common;
mod stand;
mod tap;

mod crashes;
mod golden;
mod hosts;
mod keys;
mod launchers;
mod lifecycle;
mod limits;
mod losses;
mod machine_files;
mod machine_formats;
mod namespaces;
mod orphans;
mod provisioning;
mod refusals;
mod sharing;
mod ssh;
mod stores;
mod terminal;

#[path = "../cluster"]
mod behaviour {
    pub mod actors;
    pub mod archives;
    pub mod async_tasks;
    pub mod asynchronous;
    pub mod batches;
    pub mod buffers;
    pub mod calls;
    pub mod channels;
    pub mod checkpoints;
    pub mod closures;
    pub mod crash_points;
    pub mod descriptors;
    pub mod errors;
    pub mod events;
    pub mod exiting;
    pub mod gauges;
    pub mod graphs;
    pub mod guarded;
    pub mod handles;
    pub mod inheritance;
    pub mod maps;
    pub mod membership;
    pub mod output;
    pub mod peers;
    pub mod pipelines;
    pub mod pools;
    pub mod random_graphs;
    pub mod ranges;
    pub mod recycled_stages;
    pub mod references;
    pub mod saved_jobs;
    pub mod slow_peers;
    pub mod standbys;
    pub mod state;
    pub mod stopping;
    pub mod streams;
    pub mod thread_limits;
    pub mod topics;
    pub mod values;
    pub mod waiting_tasks;
    pub mod watching;
}

#[path = "../cluster/faults"]
mod faults {
    mod deaths;
    mod extremes;
    mod memory;

    fn via(worker: &ringleader::Worker) -> ringleader::Worker {
        worker.clone()
    }
}

use std::sync::LazyLock;

use behaviour::*;
use ringleader::ClusterBuilder;

/// One worker is on another host, and a second on a third. Of more, the first is with the leader
/// and the others share a host.
fn place(builder: ClusterBuilder, workers: usize) -> ClusterBuilder {
    static HOSTS: LazyLock<[stand::Stand; 2]> =
        LazyLock::new(|| [(); 2].map(|()| stand::Stand::new(&[])));
    let (here, last) = (usize::from(workers > 2), usize::from(workers > 1));
    let host = |at: usize, count| HOSTS[at].host().workers(count);
    builder.workers(here).connect(host(0, workers - here - last)).connect(host(1, last))
}

ringleader::init_tests!();

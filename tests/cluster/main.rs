//! The library through its public API, with real processes.

#[path = "../support/mod.rs"]
mod support;

mod checkpoints;
mod common;

mod actors;
mod archives;
mod async_tasks;
mod asynchronous;
mod batches;
mod buffers;
mod calls;
mod channels;
mod closures;
mod costs;
mod crash_points;
mod descriptors;
mod errors;
mod events;
mod exiting;
mod forks;
mod gauges;
mod graphs;
mod guarded;
mod handles;
mod inheritance;
mod launching;
mod leaks;
mod limits;
mod maps;
mod membership;
mod output;
mod peers;
mod pipelines;
mod pools;
mod random_graphs;
mod ranges;
mod recycled_stages;
mod references;
mod saved_jobs;
mod slow_peers;
mod standbys;
mod state;
mod stopping;
mod streams;
mod surroundings;
mod thread_limits;
mod topics;
mod values;
mod waiting_tasks;
mod watching;

// The tests of faults run twice: with jobs given to a worker, and to a pool.

#[path = "faults"]
mod direct {
    mod deaths;
    mod extremes;
    mod memory;

    fn via(worker: &ringleader::Worker) -> ringleader::Worker {
        worker.clone()
    }
}

#[path = "faults"]
#[allow(clippy::duplicate_mod)]
mod pooled {
    mod deaths;
    mod extremes;
    mod memory;

    fn via(worker: &ringleader::Worker) -> ringleader::Pool {
        worker.clone().into()
    }
}

ringleader::init_tests!();

/// A write of the library's own that has no window shows here, as a fault. `GUARD_MEMORY=1` runs any
/// test in this way, though those that count costs then fail, and those of a million calls take minutes.
#[test]
fn the_features_work_with_guarded_workers() {
    support::watchdog();
    let mut tests = std::process::Command::new(std::env::current_exe().unwrap());
    tests.args(["handles::", "stopping::", "state::", "standbys::"]);
    let output = tests.env("GUARD_MEMORY", "1").output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stdout));
}

fn place(builder: ringleader::ClusterBuilder, workers: usize) -> ringleader::ClusterBuilder {
    match std::env::var_os("GUARD_MEMORY") {
        Some(_) => builder.workers(workers).guard_memory(),
        None => builder.workers(workers),
    }
}

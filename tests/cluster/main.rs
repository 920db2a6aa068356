//! The library through its public API, with real processes.

#[path = "../support/mod.rs"]
mod support;

mod checkpoints;
mod common;

mod actors;
mod archives;
mod async_tasks;
mod asynchronous;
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

fn place(builder: ringleader::ClusterBuilder, workers: usize) -> ringleader::ClusterBuilder {
    builder.workers(workers)
}

//! What the user holds of a cluster.

use std::fmt;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use ringleader_shm::sys::ForkGuard;

use crate::base::{Result, WorkerId, log};
use crate::client::{Pool, Worker};
use crate::observe::Timeline;
use crate::observe::status::{ClusterStatus, Publisher, Sampler};
use crate::pipeline::{Graph, PipelineBuilder, Pipelines};
use crate::supervisor::{Membership, Supervisor};
use crate::task::Job;

/// The workers of this process, its *leader*. No worker outlives it, however it ends.
///
/// Dropping the cluster [shuts it down](Self::shutdown); [`Worker`] and [`Pool`] handles do not
/// keep it alive. A process may hold several clusters.
pub struct Cluster {
    pub(super) supervisor: ForkGuard<Arc<Supervisor>>,
    pub(super) pool: Pool,
    pub(super) sampler: ForkGuard<Arc<Sampler>>,
    pub(super) publisher: ForkGuard<Publisher>,
    pub(super) timeline: ForkGuard<Option<Timeline>>,
    pub(super) pipelines: Arc<Pipelines>,
    #[cfg(feature = "bridge")]
    pub(super) network: ForkGuard<Arc<crate::hosts::Network>>,
    /// `None` unless they are skipped.
    #[cfg(feature = "bridge")]
    pub(super) failed_hosts: Option<std::sync::Mutex<Vec<(String, crate::Error)>>>,
}

impl Cluster {
    /// This process, as a worker: to pass to tasks, or to own references and channels.
    pub fn leader(&self) -> Worker {
        let node = &self.supervisor.node;
        Worker(node.peer(node.own_connection()))
    }

    /// The living workers, by id. Those of pipelines are not among them.
    pub fn workers(&self) -> Vec<Worker> {
        self.supervisor.get().map_or(Vec::new(), |it| it.workers())
    }

    /// For the Python package: like [`workers`](Self::workers), with those of stages and lone actors.
    #[doc(hidden)]
    pub fn __every_worker(&self) -> Vec<Worker> {
        self.supervisor.get().map(|it| it.every_worker()).unwrap_or_default()
    }

    /// The worker with this id. An id that the cluster never had is `Invalid`; that of a worker
    /// that has ended is `WorkerDied`.
    pub fn worker(&self, id: impl Into<WorkerId>) -> Result<Worker> {
        self.supervisor.get()?.worker(id.into())
    }

    /// The pool of all workers, which new ones join.
    pub fn pool(&self) -> Pool {
        self.pool.clone()
    }

    /// A pool of the given workers (or ids) and their replacements.
    /// The [`leader`](Self::leader) may be one of them. Others fail as in [`worker`](Self::worker).
    pub fn pool_of(&self, workers: impl IntoIterator<Item: Into<WorkerId>>) -> Result<Pool> {
        self.supervisor.get()?.pool_of(&workers.into_iter().map(Into::into).collect::<Vec<_>>())
    }

    /// Begins a [`Pipeline`](crate::Pipeline) that takes items of type `I`. Its stages get workers
    /// of their own, with this cluster's settings.
    pub fn pipeline<I>(&self) -> PipelineBuilder<I, I> {
        PipelineBuilder::new(self.supervisor.clone(), self.pipelines.clone())
    }

    /// Begins a [graph](crate::graph). Its stages get workers of their own, as a pipeline's do.
    pub fn graph(&self) -> Graph {
        Graph::new(self.supervisor.clone(), self.pipelines.clone())
    }

    /// Starts more workers, in parallel: all of them, or none. A cluster has at most 4,096.
    ///
    /// They start on this host. In a cluster that was started with no workers here and has other
    /// hosts, they go to those in turn.
    pub fn add_workers(&self, count: usize) -> Result<Vec<Worker>> {
        self.supervisor.get()?.add_workers(None, count)
    }

    /// Like [`add_workers`](Self::add_workers), on one of the [hosts](Self::hosts), or on `"local"`.
    pub fn add_workers_on(&self, host: &str, count: usize) -> Result<Vec<Worker>> {
        self.supervisor.get()?.add_workers(Some(host), count)
    }

    /// The names of the other hosts that it has been connected to, also those that are lost for now.
    pub fn hosts(&self) -> Vec<String> {
        self.supervisor.site_names()
    }

    /// The name of a worker's host, which is `"local"` for the leader's.
    /// It fails as [`worker`](Self::worker) does.
    pub fn host_of(&self, worker: impl Into<WorkerId>) -> Result<String> {
        self.supervisor.get()?.site_name_of(worker.into())
    }

    /// Removes the given workers (or ids) and waits until they have ended.
    ///
    /// They take no new jobs and finish those they have; after the
    /// [grace](crate::ClusterBuilder::shutdown_grace) they are killed. If one of them is unknown or dead,
    /// it fails as [`worker`](Self::worker) does, and none is removed.
    pub fn remove_workers(&self, workers: impl IntoIterator<Item: Into<WorkerId>>) -> Result<()> {
        self.start_removing(workers).map(Removal::wait)
    }

    /// Like [`remove_workers`](Self::remove_workers), but returns at once.
    pub fn start_removing(
        &self,
        workers: impl IntoIterator<Item: Into<WorkerId>>,
    ) -> Result<Removal> {
        let workers: Vec<_> = workers.into_iter().map(Into::into).collect();
        self.supervisor.get()?.dismiss(&workers)?;
        Ok(Removal { supervisor: self.supervisor.clone(), workers })
    }

    /// [Broadcasts](Pool::broadcast) a job, and runs it on every later worker before that one
    /// takes other jobs. A later worker on which it fails does not join. If it fails on any
    /// worker now, it is not replayed.
    pub fn broadcast_and_replay<T>(&self, job: Job<'_, T>) -> Vec<Result<T>> {
        match self.supervisor.get() {
            Ok(supervisor) => supervisor.broadcast_and_replay(job),
            Err(error) => vec![Err(error.into())],
        }
    }

    /// [Interrupts](Worker::interrupt) every worker, and returns how many jobs that is.
    pub fn interrupt(&self) -> usize {
        self.supervisor.get().map_or(0, |it| {
            it.node.connections().iter().map(|to| it.node.peer(to.clone()).interrupt()).sum()
        })
    }

    /// What each worker and pipeline is doing. It asks the workers, which answer while they run
    /// tasks, and waits up to a second for one that does not.
    ///
    /// In a cluster with no [name](crate::ClusterBuilder::name), jobs are measured from the first call on.
    pub fn status(&self) -> ClusterStatus {
        self.sampler.sample()
    }

    /// Every join, departure and death from now on. The channel closes with the cluster.
    pub fn subscribe(&self) -> mpsc::Receiver<Membership> {
        self.supervisor.subscribe()
    }

    /// Waits until every whole line that the workers have printed so far has been passed on, and
    /// every `tracing` event of the jobs whose results have come.
    /// An [output callback](crate::ClusterBuilder::on_output) must not call this.
    pub fn flush_output(&self) {
        #[cfg(feature = "bridge")]
        self.network.flush_output(None);
        self.supervisor.flush_output();
    }

    /// Refuses new jobs, lets the accepted ones finish within the
    /// [grace](crate::ClusterBuilder::shutdown_grace), and then kills what is left, whose jobs fail with
    /// `Closed`. It fails only if a killed worker does not disappear. A second call does nothing.
    pub fn shutdown(&self) -> Result<()> {
        let outcome = self.supervisor.get()?.shut_down(|| self.pipelines.wind_down());
        self.supervisor.close_local_site();
        #[cfg(feature = "bridge")]
        self.network.shut_down();
        self.publisher.stop();
        self.timeline.iter().for_each(|timeline| timeline.finish());
        outcome
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        if self.supervisor.get().is_ok() {
            self.shutdown().unwrap_or_else(log::warn);
        }
    }
}

impl fmt::Debug for Cluster {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Cluster").field(&self.workers()).finish()
    }
}

/// Workers that are being removed. The removal goes on if this is dropped.
pub struct Removal {
    supervisor: Arc<Supervisor>,
    workers: Vec<WorkerId>,
}

impl Removal {
    /// Waits until all have ended.
    pub fn wait(self) {
        let _ = self.wait_timeout(Duration::MAX);
    }

    /// Waits for at most `timeout`. The `TimedOut` error names those that are still running.
    pub fn wait_timeout(&self, timeout: Duration) -> Result<()> {
        self.supervisor.node.check_process()?;
        self.supervisor.wait_until_gone(&self.workers, timeout)
    }
}

impl fmt::Debug for Removal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Removal").field(&self.workers).finish()
    }
}

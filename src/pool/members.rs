//! The cluster, as a task sees it.

use crate::node::Selection;
use crate::{Context, Pool, Result, Worker, WorkerId};

/// Outside a job these fail with `Invalid`, or find no workers.
///
/// A call that a task makes is *nested*. While the task waits for it, or for a reference or a
/// channel, its thread runs the calls that are nested deeper than the task, and no others.
impl Context {
    /// The pool of all the cluster's workers.
    pub fn pool(&self) -> Result<Pool> {
        Ok(Pool::of_posts(self.node()?, Selection::Shared))
    }

    /// The cluster's living workers, by id. Whatever the leader knew of them when it last sent
    /// this worker anything is known here.
    pub fn workers(&self) -> Vec<Worker> {
        let workers = self.pool().map(|pool| pool.workers()).unwrap_or_default();
        workers.into_iter().filter(|worker| worker.id() != WorkerId::LEADER).collect()
    }

    /// Those of the [`workers`](Self::workers) that share this one's host.
    pub fn local_workers(&self) -> Vec<Worker> {
        self.workers().into_iter().filter(Worker::is_local).collect()
    }

    /// The member with this id. One that the cluster never had is `Invalid`; one that has ended
    /// gives the cause.
    pub fn worker(&self, id: impl Into<WorkerId>) -> Result<Worker> {
        let node = self.node()?;
        node.catch_up();
        node.find_member(id.into()).map(Worker)
    }

    /// The process that runs this job.
    pub fn this_worker(&self) -> Result<Worker> {
        self.worker(self.worker_id())
    }

    /// The process that started the cluster.
    pub fn leader(&self) -> Result<Worker> {
        self.worker(WorkerId::LEADER)
    }

    /// The process that submitted this job.
    pub fn caller(&self) -> Result<Worker> {
        self.worker(self.calling_peer().map_or(WorkerId::LEADER, |peer| peer.id))
    }
}

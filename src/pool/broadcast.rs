//! One job on every worker.

use super::Pool;
use crate::handle::Claim;
use crate::task::{Decode, Request};
use crate::{Error, Job, Pending, Result, Worker};

/// A job that is written once and can be sent any number of times.
pub(crate) struct Broadcast<T> {
    pub request: Request,
    decode: Decode<T>,
}

impl<T> Broadcast<T> {
    pub fn new(job: Job<'_, T>) -> Result<Self> {
        let decode = job.decoder();
        let request = job.into_request()?;
        request.check_repeatable("its job cannot go to every worker")?;
        if request.has_retries() {
            let why = "a job for every worker cannot have retries";
            return Err(Error::invalid(why).in_task(request.task.name()));
        }
        Ok(Self { request, decode })
    }

    pub fn send(&self, workers: &[Worker], flags: u8) -> Vec<Pending<T>> {
        let claim =
            |worker: &Worker| worker.send(&self.request, flags).unwrap_or_else(Claim::Refused);
        workers
            .iter()
            .map(|worker| Pending::new(self.request.task, self.decode, claim(worker)))
            .collect()
    }
}

impl Pool {
    /// Runs a job once on each of the pool's [`workers`](Self::workers), in parallel, and returns
    /// their results in that order. Its arguments are written once.
    ///
    /// If the job cannot be sent at all, or the pool has no workers and none coming, the one
    /// result is that error. [`Cluster::broadcast_and_replay`](crate::Cluster::broadcast_and_replay)
    /// also reaches workers that join later.
    pub fn broadcast<T>(&self, job: Job<'_, T>) -> Vec<Result<T>> {
        let checked = self.0.node.check_open().and_then(|()| self.target().check_hope());
        match checked.and_then(|()| Broadcast::new(job)) {
            Ok(job) => job.send(&self.workers(), 0).into_iter().map(Pending::wait).collect(),
            Err(error) => vec![Err(error)],
        }
    }
}

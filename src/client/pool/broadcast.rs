//! One job on every worker.

use super::handle::Pool;
use crate::base::{Error, Result};
use crate::client::pending::Pending;
use crate::client::verbs::Target;
use crate::client::worker::Worker;
use crate::task::{Decode, EncodedJob, Job};

/// A job that is written once and can be sent any number of times.
pub(crate) struct Broadcast<T> {
    pub encoded: EncodedJob,
    decode: Decode<T>,
}

impl<T> Broadcast<T> {
    pub fn new(job: Job<'_, T>) -> Result<Self> {
        let decode = job.decoder();
        let encoded = job.encode()?;
        encoded.check_repeatable("its job cannot go to every worker")?;
        if encoded.has_retries() {
            let why = "a job for every worker cannot have retries";
            return Err(Error::invalid(why).in_task(encoded.task.name()));
        }
        Ok(Self { encoded, decode })
    }

    pub fn send(&self, workers: &[Worker], flags: u16) -> Vec<Pending<T>> {
        let calls =
            workers.iter().map(|worker| worker.submit_with(&mut self.encoded.share(), flags));
        calls.map(|call| Pending::new(self.encoded.task, self.decode, call)).collect()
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
        let checked = self.node().check_open().and_then(|()| self.members().check());
        match checked.and_then(|()| Broadcast::new(job)) {
            Ok(job) => job.send(&self.workers(), 0).into_iter().map(Pending::wait).collect(),
            Err(error) => vec![Err(error)],
        }
    }
}

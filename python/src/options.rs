//! What `Executor.options` sets.

use std::time::Duration;

use pyo3::prelude::*;
use ringleader::Job;

#[pyclass(frozen, module = "ringleader._native")]
pub struct Options {
    pub timeout: Option<Duration>,
    pub retries: u32,
}

#[pymethods]
impl Options {
    #[new]
    fn new(timeout: Option<f64>, retries: u32) -> Self {
        // Python has refused negative times. One that is too long to state is no limit.
        Self { timeout: timeout.and_then(|it| Duration::try_from_secs_f64(it).ok()), retries }
    }
}

impl Options {
    pub fn apply<'a, T>(&self, job: Job<'a, T>) -> Job<'a, T> {
        self.timeout.into_iter().fold(job.retries(self.retries), Job::timeout)
    }
}

//! A call of a task that returns an iterator or a stream.

use std::fmt;
use std::time::{Duration, Instant};

use super::job::Job;

/// A streaming task with its arguments. `name::job(..)` makes one for each
/// [`task`](macro@crate::task) that returns `impl Iterator<Item = T>` or `impl Stream<Item = T>`.
/// Give it to [`Worker::stream`](crate::Worker::stream), [`Pool::stream`](crate::Pool::stream) or
/// [`Graph::source`](crate::graph::Graph::source). A source refuses the options below.
#[must_use = "a job does nothing until it is streamed, or is the source of a graph"]
pub struct StreamingJob<'a, T>(pub(crate) Job<'a, T>);

impl<T> StreamingJob<'_, T> {
    /// [Limits](Job::timeout) each attempt at the whole stream, with the time that it waits for its
    /// reader.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self(self.0.timeout(timeout))
    }

    /// See [`Job::deadline`].
    pub fn deadline(self, deadline: Instant) -> Self {
        Self(self.0.deadline(deadline))
    }

    /// Allows this many further attempts after `WorkerDied` or `TimedOut`. Each skips as many items as
    /// have been read, so the task must yield the same items every time.
    pub fn retries(self, retries: u32) -> Self {
        Self(self.0.retries(retries))
    }
}

impl<T> fmt::Debug for StreamingJob<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("StreamingJob").field("task", &self.0.task().name()).finish_non_exhaustive()
    }
}

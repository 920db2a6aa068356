//! A call of a task that returns an iterator.

use std::fmt;

use super::job::Job;

/// A streaming task with its arguments. `name::job(..)` makes one for each
/// [`task`](macro@crate::task) that returns `impl Iterator<Item = T>`. Give it to
/// [`Graph::source`](crate::graph::Graph::source).
#[must_use = "a job does nothing until it is the source of a graph"]
pub struct StreamingJob<'a, T>(pub(crate) Job<'a, T>);

impl<T> fmt::Debug for StreamingJob<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("StreamingJob").field("task", &self.0.task().name()).finish_non_exhaustive()
    }
}

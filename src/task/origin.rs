//! Where a job comes from, for those who watch a cluster.

use std::any::Any;
use std::sync::{OnceLock, Weak};

/// Set once a cluster of this process is watched. Until then a job has no origin, and costs no more.
pub(crate) static CAPTURE: OnceLock<fn() -> Option<Origin>> = OnceLock::new();

#[derive(Clone)]
pub(crate) struct Origin {
    /// When it was submitted, in nanoseconds of the host's monotonic clock.
    pub time: u64,
    pub thread: u32,
    pub span: tracing::Span,
    /// If a task has submitted it: the peer that called that task, and its call.
    pub job: Option<(Weak<dyn Any + Send + Sync>, u64)>,
}

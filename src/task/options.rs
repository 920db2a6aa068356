//! What a caller can ask for beside the call itself.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::origin::Origin;
use crate::events::Reporter;
use crate::{Error, ErrorKind};

#[derive(Clone, Default)]
pub(crate) struct Options {
    pub timeout: Option<Duration>,
    pub deadline: Option<Instant>,
    pub retry: Retry,
    pub reporter: Option<Reporter>,
    pub origin: Option<Origin>,
}

type Predicate = Arc<dyn Fn(&Error) -> bool + Send + Sync>;

/// Whether, and after what pause, a failed job is tried again.
#[derive(Clone, Default)]
pub(crate) struct Retry {
    pub left: u32,
    /// The next pause. It doubles each time, up to the longest.
    pub pause: Duration,
    pub longest_pause: Duration,
    pub predicate: Option<Predicate>,
}

impl Retry {
    /// Uses up a retry on `error`, if it deserves one, and returns the pause before it.
    pub fn after(&mut self, error: &Error) -> Option<Duration> {
        let left = self.left.checked_sub(1)?;
        let deserves = match (error.kind(), &self.predicate) {
            (ErrorKind::Cancelled | ErrorKind::Closed, _) => false,
            (_, Some(accepts)) => {
                catch_unwind(AssertUnwindSafe(|| accepts(error))).unwrap_or(false)
            }
            (kind, None) => matches!(kind, ErrorKind::WorkerDied | ErrorKind::TimedOut),
        };
        deserves.then(|| {
            self.left = left;
            let next = self.pause.saturating_mul(2).min(self.longest_pause);
            std::mem::replace(&mut self.pause, next)
        })
    }
}

//! What a caller can ask for beside the call itself.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::{Duration, Instant};

use ringleader_shm::OptionalBox;

use super::events::Reporter;
use super::items::ItemQueue;
use super::origin::Origin;
use crate::base::{Error, ErrorKind};

/// A timeout and retries need no allocation.
#[derive(Clone, Default)]
pub(crate) struct Options {
    pub timeout: Option<Duration>,
    /// How many more attempts are allowed.
    pub retries: u32,
    /// Dropping its future does not cancel it.
    pub finishes_on_drop: bool,
    pub rare: OptionalBox<RareOptions>,
}

type Predicate = Arc<dyn Fn(&Error) -> bool + Send + Sync>;

/// Dropping these can run the user's code, so no lock may be held for that.
#[derive(Clone, Default)]
pub(crate) struct RareOptions {
    pub deadline: Option<Instant>,
    pub retry_if: Option<Predicate>,
    /// The pause before the next retry. It doubles each time, up to the longest.
    pub pause: Duration,
    pub longest_pause: Duration,
    pub reporter: Option<Reporter>,
    pub origin: Option<Origin>,
    /// Where the items of a streaming task go.
    pub items: Option<Arc<ItemQueue>>,
}

impl Options {
    /// Moves `other` into options that have no rare ones. It goes field by field, even within the timeout:
    /// to copy a whole struct that has just been written stalls the CPU.
    #[inline(always)]
    pub fn take_from(&mut self, other: &mut Self) {
        self.timeout = other.timeout.map(|it| Duration::new(it.as_secs(), it.subsec_nanos()));
        (self.retries, self.finishes_on_drop) = (other.retries, other.finishes_on_drop);
        if other.rare.is_some() {
            self.rare = other.rare.take().into();
        }
    }

    #[inline]
    pub fn deadline(&self) -> Option<Instant> {
        self.rare.as_ref()?.deadline
    }

    pub fn has_time_limit(&self) -> bool {
        self.timeout.is_some() || self.deadline().is_some()
    }

    /// Uses up a retry on `error`, if it deserves one, and returns the pause before it.
    pub fn retry_after(&mut self, error: &Error) -> Option<Duration> {
        let left = self.retries.checked_sub(1)?;
        let deserves = match (error.kind(), self.rare.as_ref().and_then(|it| it.retry_if.as_ref()))
        {
            (ErrorKind::Cancelled | ErrorKind::Closed, _) => false,
            (_, Some(accepts)) => {
                catch_unwind(AssertUnwindSafe(|| accepts(error))).unwrap_or(false)
            }
            (_, None) => error.is_retried_by_default(),
        };
        deserves.then(|| {
            self.retries = left;
            let Some(rare) = &mut *self.rare else { return Duration::ZERO };
            let next = rare.pause.saturating_mul(2).min(rare.longest_pause);
            std::mem::replace(&mut rare.pause, next)
        })
    }
}

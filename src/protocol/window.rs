//! How many pool jobs one worker is sent ahead.
//!
//! It gets as many as it has lately finished in a few milliseconds. Tiny jobs therefore travel in
//! batches, and slow ones two at a time.

use std::time::{Duration, Instant};

/// How much work is sent ahead. It outlasts a time slice, for which the caller may be away.
const HORIZON: Duration = Duration::from_millis(4);
/// The most jobs that are sent ahead. They fill less than half a ring.
pub(crate) const MAX_WINDOW: usize = 1000;

pub(super) struct Window {
    threads: usize,
    size: usize,
    period_start: Option<Instant>,
    /// The jobs that have finished in this period with another waiting behind them.
    done_in_period: usize,
    has_progressed: bool,
    /// The first tick since a job last finished.
    stalled_since: Option<Instant>,
    is_stalled: bool,
}

impl Window {
    pub fn new(threads: usize) -> Self {
        Self {
            threads,
            size: 2 * threads,
            period_start: None,
            done_in_period: 0,
            has_progressed: false,
            stalled_since: None,
            is_stalled: false,
        }
    }

    #[inline]
    pub fn size(&self) -> usize {
        if self.is_stalled { self.threads } else { self.size }
    }

    #[inline]
    pub fn is_stalled(&self) -> bool {
        self.is_stalled
    }

    /// A job has finished, and `left` are still open.
    #[inline]
    pub fn finished(&mut self, left: usize) {
        (self.has_progressed, self.is_stalled) = (true, false);
        if left >= self.threads {
            self.done_in_period += 1;
            self.size = self.size.max(self.done_in_period.min(MAX_WINDOW));
        }
    }

    /// Returns for how long it has had pool jobs and finished none, if that is a tick or more.
    pub fn tick(&mut self, has_jobs: bool, now: Instant) -> Option<Duration> {
        let elapsed = now - *self.period_start.get_or_insert(now);
        if elapsed >= HORIZON {
            let done = std::mem::take(&mut self.done_in_period) as u128;
            let size = (done * HORIZON.as_nanos() / elapsed.as_nanos()) as usize;
            self.size = size.min(MAX_WINDOW).max(2 * self.threads);
            self.period_start = has_jobs.then_some(now);
        }
        if std::mem::take(&mut self.has_progressed) || !has_jobs {
            self.stalled_since = None;
        }
        let stalled_for = self.stalled_since.map(|since| now - since);
        self.is_stalled = stalled_for.is_some();
        self.stalled_since = self.stalled_since.or(has_jobs.then_some(now));
        stalled_for
    }

    /// Its jobs have been taken back, so those that come next have not been waiting.
    pub fn forget_stall(&mut self) {
        (self.stalled_since, self.is_stalled) = (None, false);
    }
}

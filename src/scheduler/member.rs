//! What the scheduler knows about one worker.
//!
//! A worker is sent as many jobs ahead as it has lately finished in a few milliseconds. Tiny jobs
//! therefore travel in batches, and slow ones two at a time.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::JobKey;
use crate::WorkerId;
use crate::node::CallId;

/// How much work is queued ahead. It outlasts a time slice, for which the caller may be away.
const HORIZON: Duration = Duration::from_millis(4);
/// The most jobs that are queued ahead. They fill half a ring.
pub(crate) const MAX_WINDOW: usize = 1024;

pub(super) struct Placed {
    pub key: JobKey,
    pub call: CallId,
    pub is_revoked: bool,
}

pub(super) struct Member {
    pub id: WorkerId,
    /// False for one that only finishes the jobs it has.
    pub accepts: bool,
    /// In the order in which they were sent.
    pub jobs: VecDeque<Placed>,
    /// It has finished nothing for a whole tick.
    pub is_stalled: bool,
    has_progressed: bool,
    threads: usize,
    window: usize,
    period_start: Instant,
    done_in_period: usize,
}

impl Member {
    pub fn new(id: WorkerId, threads: usize, now: Instant) -> Self {
        Self {
            id,
            accepts: true,
            jobs: VecDeque::new(),
            is_stalled: false,
            has_progressed: false,
            threads,
            window: 2 * threads,
            period_start: now,
            done_in_period: 0,
        }
    }

    /// How many more jobs it should be sent.
    #[inline]
    pub fn room(&self) -> usize {
        let window = if self.is_stalled { self.threads } else { self.window };
        if self.accepts { window.saturating_sub(self.jobs.len()) } else { 0 }
    }

    /// Forgets a job that has come back.
    #[inline]
    pub fn release(&mut self, key: JobKey, has_run: bool) {
        let is_it = |placed: &Placed| placed.key == key;
        // Jobs finish from the front, and are revoked from the back.
        if self.jobs.front().is_some_and(is_it) {
            self.jobs.pop_front();
        } else if has_run {
            self.jobs.iter().position(is_it).and_then(|at| self.jobs.remove(at));
        } else {
            self.jobs.iter().rposition(is_it).and_then(|at| self.jobs.remove(at));
        }
        if has_run {
            self.done_in_period += 1;
            (self.has_progressed, self.is_stalled) = (true, false);
        }
    }

    pub fn resize_window(&mut self, now: Instant) {
        let elapsed = now.saturating_duration_since(self.period_start);
        let wanted = if elapsed < HORIZON {
            self.window.max(self.done_in_period)
        } else {
            self.period_start = now;
            let done = std::mem::take(&mut self.done_in_period);
            (done as u128 * HORIZON.as_nanos() / elapsed.as_nanos()) as usize
        };
        self.window = wanted.min(MAX_WINDOW).max(2 * self.threads);
    }

    /// Returns whether it has finished anything since the last tick.
    pub fn tick(&mut self) -> bool {
        self.is_stalled = !self.has_progressed && !self.jobs.is_empty();
        std::mem::take(&mut self.has_progressed)
    }

    /// The jobs that cannot have started, newest first. `load` counts other callers' jobs too.
    pub fn waiting(&mut self, load: usize) -> impl DoubleEndedIterator<Item = &mut Placed> {
        let count = load.saturating_sub(self.threads).min(self.jobs.len());
        self.jobs.iter_mut().rev().take(count).filter(|placed| !placed.is_revoked)
    }
}

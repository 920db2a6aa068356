//! When the calls on one connection must be looked at.
//!
//! A timeout counts from the start of its job, which only the worker knows. So sending a job with
//! one sets no timer and reads no clock. Instead the worker's records are *polled* often enough for
//! the shortest timeout that is open, and a job that is found running gets an exact timer.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use super::completions::CallId;

const SHORTEST_POLL: Duration = Duration::from_millis(1);
/// Timeouts are sorted into classes by the logarithm of their milliseconds.
const CLASSES: usize = 24;

/// What is due for a call.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Timer {
    Deadline,
    /// Its timeout has passed while the worker has given no sign of life.
    Silence,
    /// The grace of a stopped call has ended.
    Grace,
    /// Its caller is not to wait any longer for the worker, or for the worker's death.
    Release,
}

#[derive(Default)]
pub(super) struct TimeLimits {
    /// How many open calls have a timeout, in each class and in all.
    counts: [u32; CLASSES],
    timed: usize,
    /// When the next poll is due, and the shortest class that this is soon enough for.
    poll: Option<(Instant, usize)>,
    /// Both hold the same timers. The second finds those of a call that has ended.
    by_time: BTreeSet<(Instant, CallId, Timer)>,
    by_call: BTreeSet<(CallId, Timer, Instant)>,
}

#[inline]
fn class_of(timeout: Duration) -> usize {
    let millis =
        timeout.as_secs().saturating_mul(1000).saturating_add(timeout.subsec_millis().into());
    (millis.max(1).ilog2() as usize).min(CLASSES - 1)
}

impl TimeLimits {
    /// Returns whether the next poll comes too late for it, so that one must be scheduled.
    #[inline]
    pub fn add_timeout(&mut self, timeout: Duration) -> bool {
        let class = class_of(timeout);
        (self.counts[class], self.timed) = (self.counts[class] + 1, self.timed + 1);
        self.poll.is_none_or(|(_, covered)| class < covered)
    }

    #[inline]
    pub fn remove_timeout(&mut self, timeout: Duration) {
        self.counts[class_of(timeout)] -= 1;
        self.timed -= 1;
    }

    pub fn has_timeouts(&self) -> bool {
        self.timed > 0
    }

    /// Schedules a poll within a quarter of the shortest open timeout, if there is one.
    pub fn schedule_poll(&mut self, now: Instant) {
        if let Some(class) = self.counts.iter().position(|&count| count > 0) {
            let time = now + SHORTEST_POLL.max(Duration::from_micros(250 << class));
            self.poll = Some((self.poll.map_or(time, |(due, _)| due.min(time)), class));
        }
    }

    /// Makes the poll that is scheduled come by `time`.
    pub fn poll_by(&mut self, time: Instant) {
        self.poll.iter_mut().for_each(|(due, _)| *due = time.min(*due));
    }

    pub fn take_poll(&mut self, now: Instant) -> bool {
        self.poll.take_if(|(due, _)| *due <= now).is_some()
    }

    /// Replaces the call's timer of this kind. A time that is too far off to be named never comes.
    pub fn set(&mut self, call: CallId, timer: Timer, time: Option<Instant>) {
        self.clear(call, |it| it == timer);
        self.by_time.extend(time.map(|time| (time, call, timer)));
        self.by_call.extend(time.map(|time| (call, timer, time)));
    }

    fn timers_of(&self, call: CallId) -> impl Iterator<Item = (Timer, Instant)> {
        let earliest = self.by_time.first().map(|first| (call, Timer::Deadline, first.0));
        let rest = earliest.into_iter().flat_map(|start| self.by_call.range(start..));
        rest.take_while(move |it| it.0 == call).map(|it| (it.1, it.2))
    }

    pub fn has(&self, call: CallId, timer: Timer) -> bool {
        self.timers_of(call).any(|it| it.0 == timer)
    }

    #[inline]
    pub fn has_timers(&self) -> bool {
        !self.by_time.is_empty()
    }

    pub fn clear(&mut self, call: CallId, chosen: impl Fn(Timer) -> bool) {
        while let Some((timer, time)) = { self.timers_of(call).find(|it| chosen(it.0)) } {
            self.by_time.remove(&(time, call, timer));
            self.by_call.remove(&(call, timer, time));
        }
    }

    pub fn take_due(&mut self, now: Instant) -> Option<(CallId, Timer)> {
        let &(_, call, timer) = self.by_time.first().filter(|first| first.0 <= now)?;
        self.clear(call, |it| it == timer);
        Some((call, timer))
    }

    pub fn next_time(&self) -> Option<Instant> {
        self.by_time.first().map(|it| it.0).into_iter().chain(self.poll.map(|it| it.0)).min()
    }
}

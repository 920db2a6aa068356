//! What a stage has done since it began, and in the last few seconds.

use std::collections::VecDeque;
use std::time::Duration;

use super::stage::frames::Sample;
use crate::base::figures::RecentFigures;
use crate::base::latency::Timings;

/// Recent figures cover so many whole seconds, and the one that has begun.
const RECENT_SECONDS: u64 = 2;

#[derive(Default)]
struct Second {
    number: u64,
    calls: u64,
    busy: Duration,
    timings: Timings,
}

/// Times are counted from the start of the graph.
#[derive(Default)]
pub(super) struct Figures {
    pub finished: u64,
    pub failed: u64,
    pub deaths: u64,
    pub busy: Duration,
    pub timings: Timings,
    seconds: VecDeque<Second>,
}

impl Figures {
    pub fn add(&mut self, sample: Sample, now: Duration) {
        let oldest = now.as_secs().saturating_sub(RECENT_SECONDS);
        self.seconds.retain(|it| it.number >= oldest);
        let next = self.seconds.back().map_or(oldest, |it| it.number + 1);
        self.seconds
            .extend((next..=now.as_secs()).map(|number| Second { number, ..Second::default() }));

        let (time, calls) = (Duration::from_nanos(sample.nanos), sample.calls.into());
        let mut busy = Duration::from_nanos(sample.busy_nanos);
        self.busy += busy;
        self.timings.record_many(time, calls);
        if let Some(latest) = self.seconds.back_mut() {
            latest.calls += calls;
            latest.timings.record_many(time, calls);
        }
        // A long call belongs to each second that it has lasted through.
        let mut end = now;
        for second in self.seconds.iter_mut().rev() {
            let share = busy.min(end.saturating_sub(Duration::from_secs(second.number)));
            (second.busy, busy, end) = (second.busy + share, busy - share, end - share);
        }
    }

    /// `running` says for each worker how long its present call has lasted.
    pub fn recent(&self, now: Duration, running: &[Duration]) -> RecentFigures {
        let oldest = now.as_secs().saturating_sub(RECENT_SECONDS);
        let span = (now - Duration::from_secs(oldest)).max(Duration::from_micros(1));
        let mut busy: Duration = running.iter().map(|&it| it.min(span)).sum();
        let (mut calls, mut timings) = (0, Timings::default());
        for second in self.seconds.iter().filter(|it| it.number >= oldest) {
            (calls, busy) = (calls + second.calls, busy + second.busy);
            timings.add(&second.timings);
        }
        RecentFigures {
            busy: (busy.div_duration_f64(span) / running.len().max(1) as f64).min(1.0),
            rate: calls as f64 / span.as_secs_f64(),
            latency: timings.latency(),
        }
    }
}

//! Decides which calls of a stage's task are timed. Two readings of the clock cost more than a
//! quick task does.

use std::time::{Duration, Instant};

use ringleader_shm::sys::coarse_nanos;

use super::frames::Sample;

/// After a call as quick as this, only one in `STRIDE` is timed.
const QUICK: Duration = Duration::from_micros(2);
const STRIDE: u8 = 64;

pub(super) struct Sampler {
    /// How many more calls go untimed.
    skips: u8,
    /// The calls since the latest sample.
    calls: u8,
    latest: Instant,
    /// The coarse clock when items last came.
    tick: u64,
}

impl Sampler {
    pub fn new() -> Self {
        Self { skips: 0, calls: 0, latest: Instant::now(), tick: 0 }
    }

    /// Counts a call. Returns the time, if it is to be timed.
    #[inline(always)]
    pub fn begin(&mut self) -> Option<Instant> {
        self.calls += 1;
        let skips = self.skips;
        self.skips = skips.saturating_sub(1);
        (skips == 0).then(Instant::now)
    }

    /// How many of the next calls go untimed.
    #[inline(always)]
    pub fn untimed(&self) -> usize {
        self.skips.into()
    }

    /// Ends a timed call.
    pub fn end(&mut self, began: Instant, now: Instant) -> Sample {
        let (time, calls) = (now - began, std::mem::take(&mut self.calls));
        let busy = (time * calls.into()).min(now - std::mem::replace(&mut self.latest, now));
        self.skips = if time < QUICK { STRIDE - 1 } else { 0 };
        Sample { nanos: time.as_nanos() as u64, calls, busy_nanos: busy.as_nanos() as u64 }
    }

    /// Items have come. However rare they are, one is timed every few milliseconds.
    pub fn note_arrival(&mut self) {
        let tick = coarse_nanos();
        if std::mem::replace(&mut self.tick, tick) != tick {
            self.skips = 0;
        }
    }
}

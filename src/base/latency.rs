//! Percentiles of times.

use std::time::Duration;

use hdrhistogram::Histogram;

/// Percentiles of some times, to within 1 %. All are zero while there are none.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[cfg_attr(feature = "status", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct Latency {
    /// The median.
    pub p50: Duration,
    /// The 90th percentile.
    pub p90: Duration,
    /// The 99th percentile.
    pub p99: Duration,
    /// The longest.
    pub max: Duration,
}

pub(crate) struct Timings(Histogram<u64>);

impl Default for Timings {
    fn default() -> Self {
        Self(Histogram::new(2).expect("two digits are a valid precision"))
    }
}

impl Timings {
    pub fn record(&mut self, time: Duration) {
        let _ = self.0.record(time.as_nanos() as u64);
    }

    /// One time that stands for `count` of them.
    pub fn record_many(&mut self, time: Duration, count: u64) {
        let _ = self.0.record_n(time.as_nanos() as u64, count);
    }

    pub fn add(&mut self, other: &Self) {
        let _ = self.0.add(&other.0);
    }

    pub fn count(&self) -> u64 {
        self.0.len()
    }

    pub fn latency(&self) -> Latency {
        let at = |quantile| Duration::from_nanos(self.0.value_at_quantile(quantile));
        Latency { p50: at(0.5), p90: at(0.9), p99: at(0.99), max: at(1.0) }
    }
}

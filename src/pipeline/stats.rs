//! What a pipeline has done so far.

use std::time::Duration;

use hdrhistogram::Histogram;

use crate::Worker;

/// The figures of a [`Pipeline`](crate::Pipeline) since it started.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct PipelineStats {
    /// In the order in which they were added.
    pub stages: Vec<StageStats>,
    /// The items that have been sent, dropped ones too.
    pub sent: u64,
    /// The items that [`drop_oldest`](crate::PipelineBuilder::drop_oldest) has dropped.
    pub dropped: u64,
    /// The items whose results are all ready.
    pub finished: u64,
    /// Finished items a second, from the first item until now or the pipeline's end.
    pub rate: f64,
    /// From an item's sending until its last result is ready.
    pub latency: Latency,
}

/// The figures of one stage.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct StageStats {
    /// The path of its task.
    pub task: &'static str,
    /// Its living workers. They take other jobs while they have no item.
    pub workers: Vec<Worker>,
    /// How many of its workers have died.
    pub deaths: u64,
    /// The items on which its task has returned.
    pub items: u64,
    /// Those items a second, over the same time as [`PipelineStats::rate`].
    pub rate: f64,
    /// The items that wait or run in it now.
    pub queued: usize,
    /// How long its task takes for an item.
    pub latency: Latency,
}

/// Percentiles of some times, to within 1 %. All are zero while there are none.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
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

pub(super) struct Timings(Histogram<u64>);

impl Default for Timings {
    fn default() -> Self {
        Self(Histogram::new(2).expect("two digits are a valid precision"))
    }
}

impl Timings {
    pub fn record(&mut self, time: Duration) {
        let _ = self.0.record(time.as_nanos() as u64);
    }

    pub fn count(&self) -> u64 {
        self.0.len()
    }

    pub fn latency(&self) -> Latency {
        let at = |quantile| Duration::from_nanos(self.0.value_at_quantile(quantile));
        Latency { p50: at(0.5), p90: at(0.9), p99: at(0.99), max: at(1.0) }
    }
}

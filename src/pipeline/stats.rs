//! What a pipeline has done so far.

use crate::{Latency, Worker};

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

impl PipelineStats {
    /// The stage whose task takes longest for each of its workers, once any has finished an item.
    pub fn slowest_stage(&self) -> Option<&StageStats> {
        // A fan-out gives the later stages more items.
        let busy = |it: &&StageStats| {
            it.latency.p50.as_nanos() * u128::from(it.items) / it.workers.len().max(1) as u128
        };
        self.stages.iter().filter(|it| it.items > 0).max_by_key(busy)
    }
}

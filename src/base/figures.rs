//! The values that describe a cluster at one moment.

use std::fmt;
use std::time::Duration;

use crate::base::WorkerId;
use crate::base::latency::Latency;

/// What a cluster is doing. [`Cluster::status`](crate::Cluster::status) gives it.
#[derive(Debug, Clone, PartialEq)]
#[cfg_attr(feature = "status", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct ClusterStatus {
    /// Its [name](crate::ClusterBuilder::name).
    pub name: Option<String>,
    /// The leader's process id.
    pub pid: u32,
    /// How long it has been running.
    pub uptime: Duration,
    /// How old these figures are. A published page is renewed twice a second, unless its leader is
    /// stopped.
    pub age: Duration,
    /// By id, with those of pipelines.
    pub workers: Vec<WorkerStatus>,
    /// Those that have not ended, oldest first.
    pub pipelines: Vec<PipelineStatus>,
}

/// What a worker is doing, in a word.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "status", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub enum WorkerState {
    /// It runs its init jobs.
    Starting,
    /// It waits for a job.
    Idle,
    /// It runs a job.
    Running,
    /// It has not answered for a second, as when it is stopped. Its figures are the last known.
    Silent,
    /// It has been removed or recycled, and finishes its jobs.
    Leaving,
    /// Its process has ended, and its replacement has not come up.
    Dead,
}

impl fmt::Display for WorkerState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

/// One worker's figures. Rates and percentiles are those of about the last second, or of the time
/// since the look before this one if that is longer.
#[derive(Debug, Clone, PartialEq)]
#[cfg_attr(feature = "status", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct WorkerStatus {
    /// Its id.
    pub id: WorkerId,
    /// Its process id on its own host, unless it is dead.
    pub pid: Option<u32>,
    /// The name of its host, or `local`.
    pub host: String,
    /// What it is doing.
    pub state: WorkerState,
    /// The task that it has been running for longest, and for how long.
    pub task: Option<(String, Duration)>,
    /// The jobs that it has been sent, by any member, and has not begun.
    pub queued: usize,
    /// The jobs, and the items of a pipeline, that it has finished while it was measured.
    pub calls: u64,
    /// Those a second.
    pub rate: f64,
    /// How long its tasks ran. While none ends, it stays as it was.
    pub latency: Latency,
    /// How many cores' worth of CPU it uses.
    pub cpu: f64,
    /// The bytes of its private resident memory.
    pub memory: u64,
    /// The bytes of its shared heap that anyone holds.
    pub shared: u64,
    /// How many workers it is the replacement of.
    pub restarts: u64,
}

impl WorkerStatus {
    pub(crate) fn new(
        id: WorkerId,
        pid: Option<u32>,
        host: &str,
        state: WorkerState,
        restarts: u64,
    ) -> Self {
        let (host, latency) = (host.into(), Latency::default());
        Self {
            id,
            pid,
            host,
            state,
            task: None,
            queued: 0,
            calls: 0,
            rate: 0.0,
            latency,
            cpu: 0.0,
            memory: 0,
            shared: 0,
            restarts,
        }
    }
}

/// One pipeline's figures since it started. [`Pipeline::status`](crate::Pipeline::status) gives it.
#[derive(Debug, Clone, PartialEq)]
#[cfg_attr(feature = "status", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct PipelineStatus {
    /// In the order in which they were added.
    pub stages: Vec<StageStatus>,
    /// The place of the stage whose task takes longest for each of its workers, once any has
    /// finished an item.
    pub slowest: Option<usize>,
    /// The items that have been sent, dropped ones too.
    pub sent: u64,
    /// The items that [`drop_oldest`](crate::PipelineBuilder::drop_oldest) has dropped.
    pub dropped: u64,
    /// The items whose results are all ready.
    pub finished: u64,
    /// Those a second, from the first item until now or the pipeline's end.
    pub rate: f64,
    /// From an item's sending until its last result is ready.
    pub latency: Latency,
}

/// One stage of a [`PipelineStatus`].
#[derive(Debug, Clone, PartialEq)]
#[cfg_attr(feature = "status", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct StageStatus {
    /// The path of its task.
    pub task: String,
    /// Its living workers. They take other jobs while they have no item.
    pub workers: Vec<WorkerId>,
    /// How many of its workers have died.
    pub deaths: u64,
    /// The items that wait or run in it now.
    pub queued: usize,
    /// The items on which its task has returned.
    pub finished: u64,
    /// Those a second, over the same time as [`PipelineStatus::rate`].
    pub rate: f64,
    /// How long its task takes for an item.
    pub latency: Latency,
}

//! The values that describe a cluster at one moment.

use std::collections::BTreeSet;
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
    /// The pipelines and graphs that have not ended, oldest first.
    pub pipelines: Vec<PipelineStatus>,
    /// The leader's own process. Its calls are the jobs that it has run for others.
    #[cfg_attr(feature = "status", serde(default))]
    pub leader: Option<WorkerStatus>,
    /// The fullest channels and topics of each process, up to 32 of them, by owner.
    #[cfg_attr(feature = "status", serde(default))]
    pub channels: Vec<ChannelStatus>,
}

/// How full a [channel](crate::Worker::channel) or a [topic](crate::Worker::topic) is.
#[derive(Debug, Clone, PartialEq)]
#[cfg_attr(feature = "status", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct ChannelStatus {
    /// The process that keeps it.
    pub owner: WorkerId,
    /// The items that it holds. For a topic, about how many its slowest subscriber has not received.
    pub len: usize,
    /// How many it can hold.
    pub capacity: usize,
    /// For a topic, how many subscribers it has.
    pub subscribers: Option<usize>,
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
    /// It is prepared, and waits to take [another's place](crate::ClusterBuilder::standby).
    Standby,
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

/// The figures of a pipeline or a graph since it started. [`Pipeline::status`](crate::Pipeline::status)
/// gives it.
#[derive(Debug, Clone, PartialEq)]
#[cfg_attr(feature = "status", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct PipelineStatus {
    /// With the sources, in the order in which they were added.
    pub stages: Vec<StageStatus>,
    /// The place of the stage whose workers have been busiest in the last few seconds; or, if none has
    /// been busy then, since the start.
    pub slowest: Option<usize>,
    /// The items that have been sent or that sources have yielded, dropped ones too.
    pub sent: u64,
    /// The items that [`drop_oldest`](crate::PipelineBuilder::drop_oldest) has dropped, on all edges.
    pub dropped: u64,
    /// The items whose results are all ready. For a graph: the results that have come to its outputs,
    /// and the calls of its sinks.
    pub finished: u64,
    /// Those a second, from the first item until now or the pipeline's end.
    pub rate: f64,
    /// From an item's sending until its last result is ready. A graph does not measure it.
    pub latency: Latency,
    /// What is connected to what, in the order of the receivers.
    #[cfg_attr(feature = "status", serde(default))]
    pub edges: Vec<EdgeStatus>,
}

/// What is at one end of an [`EdgeStatus`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[cfg_attr(feature = "status", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub enum EdgeEnd {
    /// An input. They are numbered from 0, in the order in which they were added.
    Input(usize),
    /// A stage or a source, by its place in [`PipelineStatus::stages`].
    Stage(usize),
    /// An output, numbered as inputs are.
    Output(usize),
}

/// One way that items take.
#[derive(Debug, Clone, PartialEq)]
#[cfg_attr(feature = "status", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct EdgeStatus {
    /// Where they come from.
    pub from: EdgeEnd,
    /// Where they go.
    pub to: EdgeEnd,
    /// The items that are on it now, with any that its receiver is working on.
    pub queued: usize,
    /// How many items it has dropped, if it is one that drops. Flows that are merged and then drop share
    /// one queue, whose figures are all under the first of their edges.
    pub dropped: Option<u64>,
}

/// What a stage has done in the last two to three seconds.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
#[cfg_attr(feature = "status", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct RecentFigures {
    /// The share of that time which its workers have spent in its task, from 0 to 1. It is 0 for a
    /// source, whose task also waits.
    pub busy: f64,
    /// The calls of its task a second.
    pub rate: f64,
    /// How long those took.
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
    /// How long its task takes for an item. Of calls that take under 2 µs, one in 64 is timed.
    pub latency: Latency,
    /// Its [name](crate::Stage::name).
    #[cfg_attr(feature = "status", serde(default))]
    pub name: String,
    /// The items that have failed in it, also by a crash.
    #[cfg_attr(feature = "status", serde(default))]
    pub failed: u64,
    /// Its figures of the last few seconds.
    #[cfg_attr(feature = "status", serde(default))]
    pub recent: RecentFigures,
}

impl PipelineStatus {
    /// Its shape, as a [Mermaid](https://mermaid.js.org) flowchart. Edges that drop are dotted.
    pub fn to_mermaid(&self) -> String {
        let names: Vec<_> = self.stages.iter().map(|it| it.name.as_str()).collect();
        mermaid(&names, &self.edges)
    }
}

pub(crate) fn mermaid(names: &[&str], edges: &[EdgeStatus]) -> String {
    // Any other character could be taken for Mermaid's syntax, or for HTML.
    let escape = |it: char| match it.is_alphanumeric() || it == ' ' || it == '_' {
        true => it.to_string(),
        false => format!("#{};", u32::from(it)),
    };
    let id = |end| match end {
        EdgeEnd::Input(nth) => format!("input{nth}"),
        EdgeEnd::Stage(nth) => format!("stage{nth}"),
        EdgeEnd::Output(nth) => format!("output{nth}"),
    };
    let ends: BTreeSet<_> = edges.iter().flat_map(|it| [it.from, it.to]).collect();
    let vertices = ends.into_iter().map(|end| match end {
        EdgeEnd::Input(nth) => format!("    {}([\"input {}\"])\n", id(end), nth + 1),
        EdgeEnd::Output(nth) => format!("    {}([\"output {}\"])\n", id(end), nth + 1),
        EdgeEnd::Stage(nth) => {
            let name: String =
                names.get(nth).into_iter().flat_map(|it| it.chars()).map(escape).collect();
            format!("    {}[\"{name}\"]\n", id(end))
        }
    });
    let arrows = edges.iter().map(|edge| {
        let arrow = if edge.dropped.is_some() { "-.->" } else { "-->" };
        format!("    {} {arrow} {}\n", id(edge.from), id(edge.to))
    });
    ["flowchart LR\n".to_owned()].into_iter().chain(vertices).chain(arrows).collect()
}

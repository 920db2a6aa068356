//! What a leader tells a worker in its handshake.

use std::time::Duration;

use ringleader_shm::wait::WaitPolicy;
use tracing::level_filters::LevelFilter;

use crate::base::topology::Topology;
use crate::base::{Result, WorkerId};
use crate::connection::Config;
use crate::protocol::WorkerSlot;
use crate::protocol::handshake::Handshake;
use crate::runtime::Node;

const SHUTDOWN_GRACE: Duration = Duration::from_secs(5);

#[derive(Debug, Clone)]
pub(crate) struct WorkerSettings {
    pub id: WorkerId,
    pub slot: WorkerSlot,
    pub topology: Topology,
    pub config: Config,
    /// Its name in `ps`.
    pub name: String,
    pub cpu: Option<usize>,
    /// How many of the first jobs go to each executor thread.
    pub init_jobs: usize,
    pub heap_limit: Option<usize>,
    pub memory_limit: Option<u64>,
    pub recycle_after: Option<u64>,
    pub recycle_above: Option<u64>,
    pub shutdown_grace: Duration,
    /// Whether it outlives SIGTERM and SIGINT.
    pub leaves_signals: bool,
    /// Whether it measures its jobs from the start, and whether it tells the timeline of each.
    pub is_measured: bool,
    pub has_timeline: bool,
    /// The events of `tracing` that it sends to the leader.
    pub log_level: LevelFilter,
}

impl Default for WorkerSettings {
    fn default() -> Self {
        Self {
            id: WorkerId::LEADER,
            slot: WorkerSlot(WorkerId::LEADER),
            topology: Topology::default(),
            config: Config::default(),
            name: String::new(),
            cpu: None,
            init_jobs: 0,
            heap_limit: None,
            memory_limit: None,
            recycle_after: None,
            recycle_above: None,
            shutdown_grace: SHUTDOWN_GRACE,
            leaves_signals: false,
            is_measured: false,
            has_timeline: false,
            log_level: LevelFilter::OFF,
        }
    }
}

impl WorkerSettings {
    /// Has `node` record what the settings ask for.
    pub fn watch(&self, node: &Node) {
        if self.is_measured {
            node.start_measuring();
        }
        if self.has_timeline {
            node.start_timeline();
        }
        if self.has_timeline || self.log_level != LevelFilter::OFF {
            super::forwarding::capture_origins(self.has_timeline);
        }
    }

    pub fn write(&self, handshake: Handshake) -> Handshake {
        handshake
            .with("id", self.id)
            .with("slot", self.slot.0)
            .with("topology", self.topology.describe_for(self.slot.0))
            .with("queue_limit", self.config.queue_limit)
            .with("cancel_grace", self.config.cancel_grace.as_nanos().min(u64::MAX.into()))
            .with("name", &self.name)
            .with("wait", format_args!("{:?}", self.config.wait_policy))
            .with("threads", self.config.threads)
            .with("init_jobs", self.init_jobs)
            .with("shutdown_grace", self.shutdown_grace.as_nanos().min(u64::MAX.into()))
            .with("leave_signals", self.leaves_signals)
            .with("guard_memory", self.config.guards_memory)
            .with("measured", self.is_measured)
            .with("timeline", self.has_timeline)
            .with("log_level", self.log_level)
            .with_some("cpu", self.cpu)
            .with_some("heap_limit", self.heap_limit)
            .with_some("memory_limit", self.memory_limit)
            .with_some("recycle_after", self.recycle_after)
            .with_some("recycle_above", self.recycle_above)
    }

    pub fn read(handshake: &Handshake) -> Result<Self> {
        let wait_policy = match handshake.require::<String>("wait")?.as_str() {
            "Spin" => WaitPolicy::Spin,
            "Sleep" => WaitPolicy::Sleep,
            _ => WaitPolicy::Adaptive,
        };
        let slot = WorkerSlot(WorkerId(handshake.require("slot")?));
        Ok(Self {
            id: WorkerId(handshake.require("id")?),
            slot,
            topology: Topology::parse_for(slot.0, &handshake.require::<String>("topology")?),
            config: Config {
                wait_policy,
                guards_memory: handshake.get("guard_memory").unwrap_or(false),
                recycles: ["recycle_after", "recycle_above"]
                    .iter()
                    .any(|it| handshake.get::<u64>(it).is_some()),
                threads: handshake.require("threads")?,
                queue_limit: handshake.require("queue_limit")?,
                cancel_grace: Duration::from_nanos(handshake.require("cancel_grace")?),
            },
            name: handshake.require("name")?,
            cpu: handshake.get("cpu"),
            init_jobs: handshake.require("init_jobs")?,
            heap_limit: handshake.get("heap_limit"),
            memory_limit: handshake.get("memory_limit"),
            recycle_after: handshake.get("recycle_after"),
            recycle_above: handshake.get("recycle_above"),
            shutdown_grace: handshake
                .get("shutdown_grace")
                .map_or(SHUTDOWN_GRACE, Duration::from_nanos),
            leaves_signals: handshake.get("leave_signals").unwrap_or(false),
            is_measured: handshake.require("measured")?,
            has_timeline: handshake.require("timeline")?,
            log_level: handshake.require("log_level")?,
        })
    }
}

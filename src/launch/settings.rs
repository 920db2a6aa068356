//! What a leader tells a worker in its greeting.

use std::time::Duration;

use ringleader_shm::wait::WaitPolicy;
use tracing::level_filters::LevelFilter;

use crate::node::{Node, Rules};
use crate::protocol::Post;
use crate::protocol::greeting::Greeting;
use crate::{Result, Topology, WorkerId};

const SHUTDOWN_GRACE: Duration = Duration::from_secs(5);

#[derive(Debug, Clone)]
pub(crate) struct WorkerSettings {
    pub id: WorkerId,
    pub post: Post,
    pub topology: Topology,
    pub rules: Rules,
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
            post: Post(WorkerId::LEADER),
            topology: Topology::default(),
            rules: Rules::default(),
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
            node.telemetry.start_measuring();
        }
        if self.has_timeline {
            node.telemetry.start_timeline();
        }
        if self.has_timeline || self.log_level != LevelFilter::OFF {
            crate::forwarding::capture_origins(self.has_timeline);
        }
    }

    pub fn write(&self, greeting: Greeting) -> Greeting {
        greeting
            .with("id", self.id)
            .with("post", self.post.0)
            .with("topology", self.topology.describe_for(self.post.0))
            .with("queue_limit", self.rules.queue_limit)
            .with("cancel_grace", self.rules.cancel_grace.as_nanos().min(u64::MAX.into()))
            .with("name", &self.name)
            .with("wait", format_args!("{:?}", self.rules.wait_policy))
            .with("threads", self.rules.threads)
            .with("init_jobs", self.init_jobs)
            .with("shutdown_grace", self.shutdown_grace.as_nanos().min(u64::MAX.into()))
            .with("leave_signals", self.leaves_signals)
            .with("measured", self.is_measured)
            .with("timeline", self.has_timeline)
            .with("log_level", self.log_level)
            .with_some("cpu", self.cpu)
            .with_some("heap_limit", self.heap_limit)
            .with_some("memory_limit", self.memory_limit)
            .with_some("recycle_after", self.recycle_after)
            .with_some("recycle_above", self.recycle_above)
    }

    pub fn read(greeting: &Greeting) -> Result<Self> {
        let wait_policy = match greeting.require::<String>("wait")?.as_str() {
            "Spin" => WaitPolicy::Spin,
            "Sleep" => WaitPolicy::Sleep,
            _ => WaitPolicy::Adaptive,
        };
        let post = Post(WorkerId(greeting.require("post")?));
        Ok(Self {
            id: WorkerId(greeting.require("id")?),
            post,
            topology: Topology::parse_for(post.0, &greeting.require::<String>("topology")?),
            rules: Rules {
                wait_policy,
                threads: greeting.require("threads")?,
                queue_limit: greeting.require("queue_limit")?,
                cancel_grace: Duration::from_nanos(greeting.require("cancel_grace")?),
            },
            name: greeting.require("name")?,
            cpu: greeting.get("cpu"),
            init_jobs: greeting.require("init_jobs")?,
            heap_limit: greeting.get("heap_limit"),
            memory_limit: greeting.get("memory_limit"),
            recycle_after: greeting.get("recycle_after"),
            recycle_above: greeting.get("recycle_above"),
            shutdown_grace: greeting
                .get("shutdown_grace")
                .map_or(SHUTDOWN_GRACE, Duration::from_nanos),
            leaves_signals: greeting.get("leave_signals").unwrap_or(false),
            is_measured: greeting.require("measured")?,
            has_timeline: greeting.require("timeline")?,
            log_level: greeting.require("log_level")?,
        })
    }
}

//! `ringleader ps`.

use ringleader::Latency;
use ringleader::status::{
    ChannelStatus, ClusterStatus, EdgeEnd, EdgeStatus, PipelineStatus, StageStatus, WorkerStatus,
    named_clusters,
};
use serde_json::{Value, json};

use crate::columns;
use crate::output::{Result, print};

pub const NONE: &str = "No named cluster is running. Start a program with RINGLEADER_NAME=NAME.";

pub fn run(as_json: bool) -> Result {
    let clusters = named_clusters()?;
    if as_json {
        return print(&format!("{:#}\n", Value::from_iter(clusters.iter().map(cluster))));
    }
    if clusters.is_empty() {
        eprintln!("{NONE}");
    }
    let text = |cluster| {
        columns::lines(cluster, None).into_iter().map(|line| line.1 + "\n").collect::<String>()
    };
    print(&clusters.iter().map(text).collect::<Vec<_>>().join("\n"))
}

fn latency(it: &Latency) -> Value {
    let [p50, p90, p99, max] = [it.p50, it.p90, it.p99, it.max].map(|it| it.as_secs_f64());
    json!({ "p50": p50, "p90": p90, "p99": p99, "max": max })
}

fn cluster(it: &ClusterStatus) -> Value {
    json!({
        "name": it.name,
        "pid": it.pid,
        "uptime": it.uptime.as_secs_f64(),
        "age": it.age.as_secs_f64(),
        "workers": Value::from_iter(it.workers.iter().map(worker)),
        "pipelines": Value::from_iter(it.pipelines.iter().map(pipeline)),
        "leader": it.leader.as_ref().map(worker),
        "channels": Value::from_iter(it.channels.iter().map(channel)),
    })
}

fn worker(it: &WorkerStatus) -> Value {
    json!({
        "id": it.id.get(),
        "pid": it.pid,
        "host": it.host,
        "state": it.state.to_string(),
        "task": it.task.as_ref().map(|task| &task.0),
        "running_for": it.task.as_ref().map(|task| task.1.as_secs_f64()),
        "queued": it.queued,
        "calls": it.calls,
        "rate": it.rate,
        "latency": latency(&it.latency),
        "cpu": it.cpu,
        "memory": it.memory,
        "shared": it.shared,
        "restarts": it.restarts,
    })
}

fn channel(it: &ChannelStatus) -> Value {
    json!({ "owner": it.owner.get(), "len": it.len, "capacity": it.capacity, "subscribers": it.subscribers })
}

fn stage(it: &StageStatus) -> Value {
    json!({
        "name": it.name,
        "task": it.task,
        "workers": Value::from_iter(it.workers.iter().map(|id| id.get())),
        "queued": it.queued,
        "finished": it.finished,
        "failed": it.failed,
        "deaths": it.deaths,
        "latency": latency(&it.latency),
        "recent": { "busy": it.recent.busy, "rate": it.recent.rate, "latency": latency(&it.recent.latency) },
    })
}

fn edge(it: &EdgeStatus) -> Value {
    let end = |end| match end {
        EdgeEnd::Input(nth) => json!({ "input": nth }),
        EdgeEnd::Stage(nth) => json!({ "stage": nth }),
        EdgeEnd::Output(nth) => json!({ "output": nth }),
        _ => Value::Null,
    };
    json!({ "from": end(it.from), "to": end(it.to), "queued": it.queued, "dropped": it.dropped })
}

fn pipeline(it: &PipelineStatus) -> Value {
    json!({
        "stages": Value::from_iter(it.stages.iter().map(stage)),
        "edges": Value::from_iter(it.edges.iter().map(edge)),
        "slowest": it.slowest,
        "finished": it.finished,
        "rate": it.rate,
        "mermaid": it.to_mermaid(),
    })
}

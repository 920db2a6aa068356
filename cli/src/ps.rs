//! `ringleader ps`.

use ringleader::Latency;
use ringleader::status::{
    ClusterStatus, PipelineStatus, StageStatus, WorkerStatus, named_clusters,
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

fn pipeline(it: &PipelineStatus) -> Value {
    let stage = |it: &StageStatus| {
        let workers = Value::from_iter(it.workers.iter().map(|id| id.get()));
        json!({ "task": it.task, "workers": workers, "queued": it.queued, "latency": latency(&it.latency) })
    };
    let stages = Value::from_iter(it.stages.iter().map(stage));
    json!({ "stages": stages, "slowest": it.slowest, "finished": it.finished, "rate": it.rate })
}

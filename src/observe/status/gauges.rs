//! A cluster's figures, through the `metrics` facade.
//!
//! The facade cannot remove a series. So those of a worker or a stage that has gone are set to zero,
//! and a new worker takes over a `worker` label that is free on its host.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use metrics::{Label, counter, gauge};

use crate::base::WorkerId;
use crate::base::figures::{ClusterStatus, PipelineStatus, WorkerState, WorkerStatus};

#[derive(Default)]
pub(super) struct Gauges {
    cluster: String,
    /// For each host, its `worker` labels and who has each now.
    labels: BTreeMap<String, BTreeMap<u64, Option<WorkerId>>>,
    /// Each worker's calls that have been counted.
    calls: BTreeMap<WorkerId, u64>,
    /// The `pipeline`, `stage` and `task` labels of the last sample.
    stages: BTreeSet<(usize, usize, String)>,
}

impl Gauges {
    pub fn publish(&mut self, status: &ClusterStatus) {
        self.cluster = status.name.clone().unwrap_or_default();
        self.publish_workers(&status.workers);
        self.publish_pipelines(&status.pipelines);
    }

    fn publish_workers(&mut self, workers: &[WorkerStatus]) {
        let workers: BTreeMap<_, _> = workers.iter().map(|it| (it.id, it)).collect();
        self.assign_labels(&workers);
        let mut calls = std::mem::take(&mut self.calls);
        calls.retain(|id, _| workers.contains_key(id));
        for (host, labels) in &self.labels {
            let nobody = WorkerStatus::new(WorkerId(0), None, host, WorkerState::Dead, 0);
            for (&label, holder) in labels {
                let worker = holder.map_or(&nobody, |id| workers[&id]);
                let counted = calls.entry(worker.id).or_default();
                let new_calls = worker.calls.saturating_sub(*counted);
                *counted += new_calls;
                self.set_worker(label, worker, new_calls);
            }
        }
        self.calls = calls;
    }

    /// A worker that is leaving gives way, so that a host has no more labels than it has ever had
    /// workers in service.
    fn assign_labels(&mut self, workers: &BTreeMap<WorkerId, &WorkerStatus>) {
        let mut labelled = BTreeSet::new();
        for holder in self.labels.values_mut().flat_map(BTreeMap::values_mut) {
            holder.take_if(|id| !workers.contains_key(id));
            labelled.extend(*holder);
        }
        let is_leaving = |id: &WorkerId| workers[id].state == WorkerState::Leaving;
        for (id, worker) in
            workers.iter().filter(|it| !labelled.contains(it.0) && !is_leaving(it.0))
        {
            let labels = self.labels.entry(worker.host.clone()).or_default();
            let free = labels.iter().find(|it| it.1.as_ref().is_none_or(is_leaving));
            let unused = || (id.get()..).find(|it| !labels.contains_key(it));
            let label = free.map(|it| *it.0).or_else(unused).unwrap_or_default();
            labels.insert(label, Some(*id));
        }
    }

    fn publish_pipelines(&mut self, pipelines: &[PipelineStatus]) {
        let mut gone = std::mem::take(&mut self.stages);
        for (number, pipeline) in pipelines.iter().enumerate() {
            for (at, stage) in pipeline.stages.iter().enumerate() {
                let key = (number, at, stage.task.clone());
                self.set_stage(&key, stage.queued, stage.latency.p50, pipeline.slowest == Some(at));
                gone.remove(&key);
                self.stages.insert(key);
            }
        }
        gone.iter().for_each(|key| self.set_stage(key, 0, Duration::ZERO, false));
    }

    fn set_stage(
        &self,
        (pipeline, stage, task): &(usize, usize, String),
        queued: usize,
        p50: Duration,
        is_slowest: bool,
    ) {
        let labels = [
            ("cluster", self.cluster.clone()),
            ("pipeline", pipeline.to_string()),
            ("stage", stage.to_string()),
            ("task", task.clone()),
        ];
        gauge!("ringleader_stage_queued", &labels).set(queued as f64);
        gauge!("ringleader_stage_p50_seconds", &labels).set(p50);
        gauge!("ringleader_stage_is_slowest", &labels).set(u8::from(is_slowest));
    }

    fn set_worker(&self, label: u64, worker: &WorkerStatus, new_calls: u64) {
        let labels = [
            ("cluster", self.cluster.clone()),
            ("worker", label.to_string()),
            ("host", worker.host.clone()),
        ];
        let labels = Vec::from(labels.map(|(name, value)| Label::new(name, value)));
        counter!("ringleader_worker_calls_total", labels.clone()).increment(new_calls);
        for (name, value) in [
            ("ringleader_worker_id", worker.id.get() as f64),
            (
                "ringleader_worker_up",
                f64::from(!matches!(worker.state, WorkerState::Dead | WorkerState::Silent)),
            ),
            (
                "ringleader_worker_running_seconds",
                worker.task.as_ref().map_or(0.0, |it| it.1.as_secs_f64()),
            ),
            ("ringleader_worker_queued", worker.queued as f64),
            ("ringleader_worker_calls_per_second", worker.rate),
            ("ringleader_worker_p50_seconds", worker.latency.p50.as_secs_f64()),
            ("ringleader_worker_p99_seconds", worker.latency.p99.as_secs_f64()),
            ("ringleader_worker_cpu_cores", worker.cpu),
            ("ringleader_worker_memory_bytes", worker.memory as f64),
            ("ringleader_worker_shared_bytes", worker.shared as f64),
            ("ringleader_worker_restarts", worker.restarts as f64),
        ] {
            gauge!(name, labels.clone()).set(value);
        }
    }
}

impl Drop for Gauges {
    fn drop(&mut self) {
        self.publish_workers(&[]);
        self.publish_pipelines(&[]);
    }
}

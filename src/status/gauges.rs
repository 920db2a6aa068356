//! A cluster's figures, through the `metrics` facade.

use std::collections::BTreeSet;

use metrics::{Label, counter, gauge};

use super::{ClusterStatus, WorkerState, WorkerStatus};

/// The facade cannot remove a series, so those of workers that have gone are set to zero.
#[derive(Default)]
pub(super) struct Gauges {
    cluster: String,
    known: BTreeSet<(u64, String)>,
}

impl Gauges {
    pub fn publish(&mut self, status: &ClusterStatus) {
        self.cluster = status.name.clone().unwrap_or_default();
        let now = status.workers.iter().map(|it| (it.id.get(), it.host.clone())).collect();
        self.clear_all_but(now);
        status.workers.iter().for_each(|worker| self.set(worker));
        for (number, pipeline) in status.pipelines.iter().enumerate() {
            for (at, stage) in pipeline.stages.iter().enumerate() {
                let labels = [
                    ("cluster", self.cluster.clone()),
                    ("pipeline", number.to_string()),
                    ("stage", at.to_string()),
                    ("task", stage.task.clone()),
                ];
                gauge!("ringleader_stage_queued", &labels).set(stage.queued as f64);
                gauge!("ringleader_stage_p50_seconds", &labels).set(stage.latency.p50);
                gauge!("ringleader_stage_is_slowest", &labels)
                    .set(u8::from(pipeline.slowest == Some(at)));
            }
        }
    }

    fn clear_all_but(&mut self, now: BTreeSet<(u64, String)>) {
        for (id, host) in std::mem::replace(&mut self.known, now).difference(&self.known) {
            self.set(&WorkerStatus::new((*id).into(), None, host, WorkerState::Dead, 0));
        }
    }

    fn set(&self, worker: &WorkerStatus) {
        let labels = [
            ("cluster", self.cluster.clone()),
            ("worker", worker.id.to_string()),
            ("host", worker.host.clone()),
        ];
        let labels = Vec::from(labels.map(|(name, value)| Label::new(name, value)));
        counter!("ringleader_worker_calls_total", labels.clone()).absolute(worker.calls);
        for (name, value) in [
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
        self.clear_all_but(BTreeSet::new());
    }
}

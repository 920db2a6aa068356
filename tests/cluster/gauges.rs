//! What a named cluster reports through the `metrics` facade.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use metrics::{Counter, Gauge, Histogram, Key, KeyName, Metadata, SharedString, Unit};

use crate::common::*;

/// Every series so far, by its name and the values of its labels other than `host`.
#[derive(Clone, Default)]
struct Recorder(Arc<Mutex<BTreeMap<String, Arc<AtomicU64>>>>);

impl Recorder {
    /// Only a test that runs [`alone`] can have one.
    fn install() -> Self {
        let recorder = Self::default();
        metrics::set_global_recorder(recorder.clone()).unwrap();
        recorder
    }

    fn cell(&self, key: &Key) -> Arc<AtomicU64> {
        let labels =
            key.labels().filter(|it| it.key() != "host").map(|it| format!(" {}", it.value()));
        let series = key.name().to_owned() + &labels.collect::<String>();
        self.0.lock().unwrap().entry(series).or_default().clone()
    }

    /// The values of the series that begin so.
    fn counters(&self, start: &str) -> Vec<u64> {
        let all = self.0.lock().unwrap();
        all.iter().filter(|it| it.0.starts_with(start)).map(|it| it.1.load(SeqCst)).collect()
    }

    fn gauges(&self, start: &str) -> Vec<f64> {
        self.counters(start).into_iter().map(f64::from_bits).collect()
    }
}

impl metrics::Recorder for Recorder {
    fn describe_counter(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
    fn describe_gauge(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
    fn describe_histogram(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
    fn register_counter(&self, key: &Key, _: &Metadata<'_>) -> Counter {
        Counter::from_arc(self.cell(key))
    }
    fn register_gauge(&self, key: &Key, _: &Metadata<'_>) -> Gauge {
        Gauge::from_arc(self.cell(key))
    }
    fn register_histogram(&self, _: &Key, _: &Metadata<'_>) -> Histogram {
        Histogram::noop()
    }
}

#[test]
fn a_named_cluster_reports_to_the_metrics_facade() {
    alone(|| {
        let recorder = Recorder::install();
        let gauge = |name| recorder.gauges(&format!("ringleader_worker_{name} measured 2"))[0];
        let (cluster, worker) = with_worker(builder(1).name("measured"));
        worker.call(add::job(1, 2)).unwrap();
        until(|| recorder.counters("ringleader_worker_calls_total measured 2") == [1]);
        assert!(gauge("memory_bytes") > 0.0 && gauge("up") == 1.0);
        drop(cluster);
        assert_eq!(gauge("up"), 0.0);
    });
}

#[test]
fn new_workers_take_over_the_series_of_those_that_have_gone() {
    alone(|| {
        let recorder = Recorder::install();
        let calls = || recorder.counters("ringleader_worker_calls_total");
        let cluster = builder(1).name("measured").recycle_after(2).start().unwrap();
        let pool = cluster.pool();
        for round in 1..=3 {
            pool.call(add::job(1, 2)).unwrap();
            // The second job of an earlier worker counts if a sample caught it.
            let id = cluster.workers()[0].id().get() as f64;
            until(|| {
                assert_eq!(recorder.gauges("ringleader_worker_up").len(), 1);
                recorder.gauges("ringleader_worker_id") == [id] && calls()[0] >= round
            });
            pool.call(add::job(1, 2)).unwrap();
        }
        pool.call(add::job(1, 2)).unwrap();
        cluster.remove_workers(cluster.workers()).unwrap();
        until(|| recorder.gauges("ringleader_worker_up") == [0.0]);
        let id = cluster.add_workers(1).unwrap()[0].id().get() as f64;
        until(|| recorder.gauges("ringleader_worker_id") == [id]);
        assert!((3..=7).contains(&calls()[0]));
    });
}

#[test]
fn a_pipeline_that_has_ended_has_no_slowest_stage() {
    #[task]
    fn same(number: u64) -> u64 {
        number
    }
    alone(|| {
        let recorder = Recorder::install();
        let cluster = builder(1).name("measured").start().unwrap();
        let pipeline = cluster.pipeline::<u64>().then(same::stage()).start().unwrap();
        pipeline.send(1).unwrap();
        until(|| recorder.gauges("ringleader_stage_is_slowest") == [1.0]);
        drop(pipeline);
        until(|| recorder.gauges("ringleader_stage_") == [0.0; 3]);
    });
}

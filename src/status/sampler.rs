//! Asks every worker for its figures.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use ringleader_shm::frame::Payload;
use ringleader_shm::lock;

use super::{ClusterStatus, WorkerState, WorkerStatus};
use crate::executor::Reading;
use crate::node::{Condition, Question};
use crate::protocol::{ObjectId, verb};
use crate::supervision::{Place, Supervisor};
use crate::{Latency, WorkerId, codec};

/// How long a worker has to answer.
const PATIENCE: Duration = Duration::from_secs(1);

#[derive(Default)]
struct Record {
    /// A worker that is silent is not asked again, or its ring would fill. With its deadline.
    question: Option<(Question, Instant)>,
    reading: Reading,
}

pub(crate) struct Sampler {
    pub name: Option<String>,
    supervisor: Arc<Supervisor>,
    began: Instant,
    records: Mutex<BTreeMap<WorkerId, Record>>,
}

impl Sampler {
    pub fn new(supervisor: Arc<Supervisor>, name: Option<String>) -> Arc<Self> {
        Arc::new(Self { name, supervisor, began: Instant::now(), records: Mutex::default() })
    }

    pub fn sample(&self) -> ClusterStatus {
        let (node, mut records, places) =
            (&self.supervisor.node, lock(&self.records), self.supervisor.roll());
        let mut before = std::mem::take(&mut *records);
        for peer in places.iter().filter_map(|place| place.peer.as_ref()) {
            let mut record = before.remove(&peer.id).unwrap_or_default();
            // A late answer is as old as its question.
            record.collect(|question, _| question.poll(None));
            record.question = record.question.or_else(|| {
                let mut question =
                    peer.ask(ObjectId(0), verb::MEASURE, &mut Payload::default()).ok()?;
                question.set_aside();
                Some((question, Instant::now() + PATIENCE))
            });
            records.insert(peer.id, record);
        }
        records.values_mut().for_each(|it| {
            it.collect(|question, deadline| node.wait_alone(question, Some(deadline)))
        });
        let mut unanswered = BTreeMap::<u64, usize>::new();
        let own = places
            .iter()
            .filter_map(|it| it.peer.as_ref())
            .map(|peer| (peer.id.get(), peer.load()));
        for (id, count) in
            records.values().flat_map(|it| it.reading.unanswered.iter().copied()).chain(own)
        {
            *unanswered.entry(id).or_default() += count;
        }
        let describe = |place: Place| match records.get(&place.status.id) {
            Some(record) => record.describe(unanswered[&place.status.id.get()], place),
            None => place.status,
        };
        let workers = places.into_iter().map(describe).collect();
        drop(records);
        let (name, pid, uptime) = (self.name.clone(), std::process::id(), self.began.elapsed());
        ClusterStatus {
            name,
            pid,
            uptime,
            age: Duration::ZERO,
            workers,
            pipelines: self.supervisor.pipelines(),
        }
    }
}

impl Record {
    fn collect(
        &mut self,
        wait: impl FnOnce(&mut Question, Instant) -> Option<<Question as Condition>::Output>,
    ) {
        let Some(answer) = self.question.as_mut().and_then(|it| wait(&mut it.0, it.1)) else {
            return;
        };
        self.question = None;
        if let Ok(reading) = answer.and_then(|mut it| {
            codec::decode_owned::<Reading, rkyv::with::Identity>(&mut it.payload)
        }) {
            self.reading = reading;
        }
    }

    fn describe(&self, unanswered: usize, Place { status, is_stage, .. }: Place) -> WorkerStatus {
        let Reading {
            ref running,
            running_jobs,
            calls,
            rate,
            latency: [p50, p90, p99, max],
            cpu,
            memory,
            shared,
            ..
        } = self.reading;
        let state = match status.state {
            _ if self.question.is_some() => WorkerState::Silent,
            WorkerState::Idle if running.is_some() => WorkerState::Running,
            state => state,
        };
        // A stage's assignment is a call that stays open, and its items are none.
        let queued = unanswered.saturating_sub(if is_stage { 1 } else { running_jobs });
        let latency = Latency { p50, p90, p99, max };
        WorkerStatus {
            state,
            task: running.clone(),
            queued,
            calls,
            rate,
            latency,
            cpu,
            memory,
            shared,
            ..status
        }
    }
}

//! Asks every worker for its figures.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use ringleader_shm::frame::Payload;
use ringleader_shm::lock;

use crate::base::WorkerId;
use crate::base::figures::{ChannelStatus, ClusterStatus, WorkerState, WorkerStatus};
use crate::base::latency::Latency;
use crate::codec;
use crate::executor::metrics::Metrics;
use crate::pipeline::Pipelines;
use crate::protocol::{ObjectId, opcode};
use crate::runtime::{Condition, Request};
use crate::supervisor::{Supervisor, WorkerRow};

/// How long a worker has to answer.
const TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Default)]
struct Record {
    /// A worker that is silent is not asked again, or its ring would fill. With its deadline.
    request: Option<(Request, Instant)>,
    metrics: Metrics,
}

pub(crate) struct Sampler {
    pub name: Option<String>,
    supervisor: Arc<Supervisor>,
    pipelines: Arc<Pipelines>,
    began: Instant,
    records: Mutex<BTreeMap<WorkerId, Record>>,
}

impl Sampler {
    pub fn new(
        supervisor: Arc<Supervisor>,
        pipelines: Arc<Pipelines>,
        name: Option<String>,
    ) -> Arc<Self> {
        Arc::new(Self {
            name,
            supervisor,
            pipelines,
            began: Instant::now(),
            records: Mutex::default(),
        })
    }

    pub fn sample(&self) -> ClusterStatus {
        let (node, mut records, rows) =
            (&self.supervisor.node, lock(&self.records), self.supervisor.worker_table());
        let mut before = std::mem::take(&mut *records);
        for peer in rows.iter().filter_map(|row| row.connection.as_ref()) {
            let mut record = before.remove(&peer.id).unwrap_or_default();
            // A late answer is as old as its request.
            record.collect(|request, _| request.poll(node, None));
            record.request = record.request.or_else(|| {
                let mut request = node
                    .peer(peer.clone())
                    .request(ObjectId(0), opcode::MEASURE, &mut Payload::default())
                    .ok()?;
                request.set_aside();
                Some((request, Instant::now() + TIMEOUT))
            });
            records.insert(peer.id, record);
        }
        records
            .values_mut()
            .for_each(|it| it.collect(|request, deadline| node.block_on(request, Some(deadline))));
        let mut unanswered = BTreeMap::<u64, usize>::new();
        let own = rows
            .iter()
            .filter_map(|it| it.connection.as_ref())
            .map(|peer| (peer.id.get(), peer.load()));
        for (id, count) in
            records.values().flat_map(|it| it.metrics.unanswered.iter().copied()).chain(own)
        {
            *unanswered.entry(id).or_default() += count;
        }
        let pipelines =
            self.pipelines.statuses(|id, depth| *unanswered.entry(id.get()).or_default() += depth);
        let describe = |row: WorkerRow| match records.get(&row.status.id) {
            Some(record) => record.describe(unanswered[&row.status.id.get()], row),
            None => row.status,
        };
        let workers = rows.into_iter().map(describe).collect();

        // What was sent to its channels on credit is still in its rings.
        node.connections().iter().for_each(|it| node.drive_if_ready(it));
        let (own, pid) = (Record { request: None, metrics: node.metrics() }, std::process::id());
        let status = WorkerStatus::new(node.id, Some(pid), "local", WorkerState::Idle, 0);
        let unanswered =
            unanswered.get(&node.id.get()).copied().unwrap_or(0) + node.own_connection().load();
        let leader =
            own.describe(unanswered, WorkerRow { status, connection: None, is_stage: false });
        let channels =
            [(&node.id, &own)].into_iter().chain(records.iter()).flat_map(|(&owner, record)| {
                let describe = move |&(len, capacity, subscribers)| ChannelStatus {
                    owner,
                    len,
                    capacity,
                    subscribers,
                };
                record.metrics.channels.iter().map(describe)
            });
        ClusterStatus {
            name: self.name.clone(),
            pid,
            uptime: self.began.elapsed(),
            age: Duration::ZERO,
            workers,
            pipelines,
            leader: Some(leader),
            channels: channels.collect(),
        }
    }
}

impl Record {
    fn collect(
        &mut self,
        wait: impl FnOnce(&mut Request, Instant) -> Option<<Request as Condition>::Output>,
    ) {
        let Some(answer) = self.request.as_mut().and_then(|it| wait(&mut it.0, it.1)) else {
            return;
        };
        self.request = None;
        if let Ok(metrics) = answer.and_then(|mut it| {
            codec::decode_owned::<Metrics, rkyv::with::Identity>(&mut it.payload)
        }) {
            self.metrics = metrics;
        }
    }

    fn describe(
        &self,
        unanswered: usize,
        WorkerRow { status, is_stage, .. }: WorkerRow,
    ) -> WorkerStatus {
        let Metrics {
            ref running,
            running_jobs,
            calls,
            rate,
            latency: [p50, p90, p99, max],
            cpu,
            memory,
            shared,
            ..
        } = self.metrics;
        let state = match status.state {
            _ if self.request.is_some() => WorkerState::Silent,
            WorkerState::Idle if running.is_some() => WorkerState::Running,
            state => state,
        };
        // A stage's assignment is a call that stays open.
        let queued = unanswered.saturating_sub(usize::from(is_stage) + running_jobs);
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

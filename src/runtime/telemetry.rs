//! What a process records about its jobs for those who watch, and how that gets to the leader.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use ringleader_shm::doorbell::Urgency;
use ringleader_shm::frame::{Header, Payload};
use ringleader_shm::lock;
use ringleader_shm::sys::monotonic_nanos;

use super::node::{Node, Report, TraceEntry};
use super::object_table::Object;
use crate::base::WorkerId;
use crate::connection::Connection;
use crate::executor::metrics::Metrics;
use crate::protocol::completions::CallId;
use crate::protocol::{MemberInfo, Step, TraceEvent, kind};
use crate::task::Task;

/// The most entries that wait to be written to a timeline.
const MAX_TRACE_ENTRIES: usize = 1 << 20;
/// The most channels and topics that a process tells of.
const MAX_CHANNELS: usize = 32;

pub(crate) fn this_thread() -> u32 {
    thread_local!(static ID: u32 = ringleader_shm::sys::thread_id());
    ID.with(|id| *id)
}

/// A job that is being measured, until this is dropped.
pub(crate) struct Measured {
    node: Arc<Node>,
    number: u64,
    began: Option<TraceEvent>,
}

impl Drop for Measured {
    fn drop(&mut self) {
        lock(&self.node.meter).end(self.number);
        if let Some(began) = self.began {
            self.node.record(TraceEvent { step: Step::Ended, time: monotonic_nanos(), ..began });
        }
    }
}

impl Node {
    #[inline(always)]
    pub fn is_measuring(&self) -> bool {
        self.is_measuring.load(Relaxed)
    }

    pub fn start_measuring(&self) {
        self.is_measuring.store(true, Relaxed);
    }

    pub fn start_timeline(&self) {
        self.has_timeline.store(true, Relaxed);
        self.start_measuring();
    }

    /// `None` while nobody has asked for figures.
    pub fn measure(&self, task: &'static Task, from: WorkerId, call: u64) -> Option<Measured> {
        if !self.is_measuring() {
            return None;
        }
        let began = self.has_timeline.load(Relaxed).then(|| {
            let (time, thread) = (monotonic_nanos(), this_thread());
            TraceEvent { step: Step::Began, time, thread, other: from, call, task: task.id() }
        });
        began.into_iter().for_each(|event| self.record(event));
        let number = lock(&self.meter).begin(task);
        Some(Measured { node: self.to_arc(), number, began })
    }

    /// From the first time on, jobs are measured.
    pub fn metrics(&self) -> Metrics {
        self.start_measuring();
        let loads =
            self.connections().iter().map(|it| (it.id.get(), it.load())).collect::<Vec<_>>();
        let metrics = lock(&self.meter).read();
        Metrics {
            unanswered: loads.into_iter().filter(|it| it.1 > 0).collect(),
            shared: self.endpoint.heap().usage().held as u64,
            channels: self.fullest_channels(),
            ..metrics
        }
    }

    fn fullest_channels(&self) -> Vec<(usize, usize, Option<usize>)> {
        let describe = |object: Object| match object {
            Object::Channel(it) => {
                Some(it.state.lock().channel.fullness()).map(|it| (it.0, it.1, None))
            }
            Object::Topic(it) => {
                Some(lock(&it.state).fullness()).map(|it| (it.0, it.1, Some(it.2)))
            }
            Object::Reference(_) => None,
        };
        let queues = lock(&self.objects).queues();
        let mut channels: Vec<_> = queues.into_iter().filter_map(describe).collect();
        channels.sort_by_key(|it| std::cmp::Reverse(it.0));
        channels.truncate(MAX_CHANNELS);
        channels
    }

    /// It goes into the ring at once, where it outlasts a crash.
    pub(super) fn record(&self, event: TraceEvent) {
        if !self.has_timeline.load(Relaxed) {
            return;
        } else if self.id == WorkerId::LEADER {
            return self.add_to_timeline(self.identity.info, event);
        }
        let Some(leader) = self.member(WorkerId::LEADER) else { return };
        let mut payload = Payload::default();
        payload.set_body(bytemuck::cast_slice(&event.to_words()));
        // The clock of another host is known by when its events arrive.
        let urgency = if leader.is_remote() { Urgency::Urgent } else { Urgency::Silent };
        let _ = leader.lock().send(
            &Header { kind: kind::TRACE, ..Header::default() },
            &payload,
            urgency,
        );
    }

    pub(super) fn add_to_timeline(&self, from: MemberInfo, event: TraceEvent) {
        if let Some(trace) = self.trace.get() {
            trace
                .push_if_room(TraceEntry::Event(from, event, monotonic_nanos()), MAX_TRACE_ENTRIES);
        }
    }

    /// A worker passes an event of `tracing` to whoever called the task that has made the call.
    pub(super) fn on_log(&self, from: &Connection, header: Header, payload: Payload) {
        let mut locked = from.lock();
        let call = locked.calls.get(CallId(header.call));
        let origin = call.and_then(|it| it.job.options.rare.as_ref()?.origin.clone());
        drop(locked);
        if self.id == WorkerId::LEADER {
            return self.report(Report::Log(
                WorkerId(header.task),
                payload,
                origin.map(|it| it.span),
            ));
        }
        let caller = origin.and_then(|it| it.job).and_then(|(caller, call)| {
            let caller: Arc<Connection> = caller.upgrade()?.downcast().ok()?;
            caller.is_alive().then_some((caller, call))
        });
        if let Some((to, call)) = caller.or_else(|| Some((self.member(WorkerId::LEADER)?, 0))) {
            let _ = to.lock().send(&Header { call, ..header }, &payload, Urgency::Urgent);
        }
    }
}

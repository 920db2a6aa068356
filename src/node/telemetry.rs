//! What a process records about its jobs for those who watch, and how that gets to the leader.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Instant;

use ringleader_shm::doorbell::Urgency;
use ringleader_shm::frame::{Header, Payload};
use ringleader_shm::lock;
use ringleader_shm::sys::monotonic_nanos;

use super::session::Session;
use super::{CallId, Node, Peer};
use crate::WorkerId;
use crate::latency::Timings;
use crate::protocol::{Card, Moment, Step, kind};
use crate::task::Task;
use crate::task::origin::Origin;

/// What the leader hears.
pub(crate) enum Signal {
    Moment(Card, Moment),
    /// An encoded event of this worker's, and the span of the call that has led to it.
    Log(WorkerId, Payload, Option<tracing::Span>),
}

#[derive(Default)]
pub(crate) struct Telemetry {
    is_measuring: AtomicBool,
    has_timeline: AtomicBool,
    pub meter: Mutex<Meter>,
    /// The leader's. It may be called under any lock, and must not block.
    pub listener: OnceLock<Box<dyn Fn(Signal) + Send + Sync>>,
}

/// The jobs of this process since it began to measure.
#[derive(Default)]
pub(crate) struct Meter {
    /// With their slots, in the order in which they began.
    pub running: Vec<(usize, &'static Task, Instant)>,
    pub calls: u64,
    /// Since they were last taken.
    pub times: Timings,
}

impl Telemetry {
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
}

pub(crate) fn this_thread() -> u32 {
    thread_local!(static ID: u32 = ringleader_shm::sys::thread_id());
    ID.with(|id| *id)
}

/// A job that is being measured, until this is dropped.
pub(crate) struct Measured<'a> {
    node: &'a Arc<Node>,
    slot: usize,
    began: Option<Moment>,
}

impl Node {
    /// `None` while nobody has asked for figures.
    pub fn measure(
        self: &Arc<Self>,
        slot: usize,
        task: &'static Task,
        from: WorkerId,
        call: u64,
    ) -> Option<Measured<'_>> {
        if !self.telemetry.is_measuring() {
            return None;
        }
        let began = self.telemetry.has_timeline.load(Relaxed).then(|| {
            let (time, thread) = (monotonic_nanos(), this_thread());
            Moment { step: Step::Began, time, thread, other: from, call, task: task.id() }
        });
        began.into_iter().for_each(|moment| self.record(moment));
        lock(&self.telemetry.meter).running.push((slot, task, Instant::now()));
        Some(Measured { node: self, slot, began })
    }

    /// It goes into the ring at once, where it outlasts a crash.
    fn record(self: &Arc<Self>, moment: Moment) {
        if let Some(listener) = self.telemetry.listener.get() {
            return listener(Signal::Moment(self.identity.card, moment));
        }
        let Some(leader) = self.member(WorkerId::LEADER) else { return };
        let mut payload = Payload::default();
        payload.set_body(bytemuck::cast_slice(&moment.to_words()));
        // The clock of another host is known by when its moments arrive.
        let urgency = if leader.is_distant() { Urgency::Urgent } else { Urgency::Silent };
        let _ = leader.lock().send(
            &Header { kind: kind::MOMENT, ..Header::default() },
            &payload,
            urgency,
        );
    }
}

impl Drop for Measured<'_> {
    fn drop(&mut self) {
        let mut meter = lock(&self.node.telemetry.meter);
        if let Some(at) = meter.running.iter().rposition(|it| it.0 == self.slot) {
            let time = meter.running.remove(at).2.elapsed();
            meter.times.record(time);
            meter.calls += 1;
        }
        drop(meter);
        let ended =
            self.began.map(|began| Moment { step: Step::Ended, time: monotonic_nanos(), ..began });
        ended.into_iter().for_each(|moment| self.node.record(moment));
    }
}

impl Session<'_> {
    #[cold]
    pub(super) fn record_call(
        &mut self,
        &Origin { time, thread, .. }: &Origin,
        call: CallId,
        task: u64,
    ) {
        if self.peer.node.telemetry.has_timeline.load(Relaxed) {
            let moment = Moment {
                step: Step::Called,
                time,
                thread,
                other: self.peer.id,
                call: call.0,
                task,
            };
            self.later.then(move |peer| peer.node.record(moment));
        }
    }

    pub(super) fn receive_moment(&mut self, payload: &Payload) {
        let heard = self.peer.node.telemetry.listener.get().zip(Moment::parse(payload.body()));
        heard
            .into_iter()
            .for_each(|(listener, moment)| listener(Signal::Moment(self.peer.card, moment)));
    }

    /// A worker passes it to whoever called the task that has made the call.
    pub(super) fn receive_log(&mut self, header: Header, payload: Payload) {
        let node = &self.peer.node;
        let origin = self
            .state
            .calls
            .get_open(CallId(header.call))
            .and_then(|it| it.options.as_ref()?.origin.as_ref());
        if let Some(listener) = node.telemetry.listener.get() {
            return listener(Signal::Log(
                WorkerId(header.task),
                payload,
                origin.map(|it| it.span.clone()),
            ));
        }
        let caller = origin.and_then(|it| it.job.as_ref()).and_then(|(peer, call)| {
            Some((peer.upgrade()?.downcast::<Peer>().ok().filter(|it| it.is_alive())?, *call))
        });
        let Some((to, call)) = caller.or_else(|| Some((node.member(WorkerId::LEADER)?, 0))) else {
            return;
        };
        let may_lock = to.id == WorkerId::LEADER && self.peer.id != to.id;
        let send =
            move || drop(to.lock().send(&Header { call, ..header }, &payload, Urgency::Urgent));
        // At once if it may, so that the reply to that call cannot overtake it.
        if may_lock { send() } else { self.later.then(move |_| send()) }
    }
}

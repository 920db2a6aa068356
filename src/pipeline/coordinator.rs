//! The leader's part in a running pipeline: it sends items in, reads the records, and sends again
//! what was with the dead.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ringleader_shm::doorbell::Urgency;
use ringleader_shm::frame::Payload;

use super::journal::Journal;
use super::layout::Layout;
use super::stage::{Envelope, Router};
use super::workers::StageWorkers;
use crate::base::figures::{PipelineStatus, StageStatus};
use crate::base::{Error, Result, WorkerId};
use crate::connection::{Connection, Connections};
use crate::protocol::completions::Completions;
use crate::protocol::inbox::{Inbox, Received};
use crate::protocol::message::Message;
use crate::protocol::{ObjectId, opcode};
use crate::runtime::Node;

pub(super) struct Coordinator {
    node: Arc<Node>,
    id: ObjectId,
    pub layout: Layout,
    pub journal: Journal,
    pub workers: StageWorkers,
    /// The way into each step. Only the first is used unless a worker dies.
    routers: Vec<Router>,
    /// The most items in flight.
    pub window: usize,
    /// Items that have no position yet, each with the time of its sending.
    waiting: VecDeque<(Payload, Instant)>,
    /// The envelopes of the latest item, until the first step has room for them.
    unsent: VecDeque<Envelope>,
    /// Some entries may be for a worker that is dead, or for none yet.
    has_unassigned: bool,
    envelopes_sent: u64,
    messages: Vec<Received>,
    /// The workers of the last step, and those with the workers of the first.
    exits: Connections,
    ends: Connections,
    sent: u64,
    dropped: u64,
    began: Option<Instant>,
    pub ended: Option<Instant>,
}

impl Coordinator {
    pub fn new(node: &Arc<Node>, id: ObjectId, layout: Layout) -> Self {
        Self {
            node: node.clone(),
            id,
            journal: Journal::new(&layout),
            workers: StageWorkers::default(),
            routers: (0..layout.modes.len())
                .map(|step| Router::new(layout.route_into(step)))
                .collect(),
            window: layout.window(),
            layout,
            waiting: VecDeque::new(),
            unsent: VecDeque::new(),
            has_unassigned: false,
            envelopes_sent: 0,
            messages: Vec::new(),
            exits: Connections::default(),
            ends: Connections::default(),
            sent: 0,
            dropped: 0,
            began: None,
            ended: None,
        }
    }

    pub fn has_room(&self) -> bool {
        self.waiting.is_empty()
            && self.unsent.is_empty()
            && self.journal.sink.in_flight() < self.window
    }

    pub fn is_empty(&self) -> bool {
        self.waiting.is_empty() && !self.journal.sink.expects_more()
    }

    /// Whether an item waits that the progress of others could let in.
    pub fn is_held_up(&self) -> bool {
        !(self.unsent.is_empty() && self.waiting.is_empty()) && self.journal.sink.expects_more()
    }

    /// Whether there is something to read from the first or the last step.
    pub fn has_frames(&self) -> bool {
        let peers = if self.unsent.is_empty() { &self.exits } else { &self.ends };
        peers.iter().any(|peer| peer.has_frames())
    }

    /// Whose frames a waiter must read: one for room, or one for a result.
    pub fn peers_to_watch(&self, wants_room: bool) -> Connections {
        if wants_room || !self.unsent.is_empty() { self.ends.clone() } else { self.exits.clone() }
    }

    /// Takes an item, and drops the oldest if more than `most_waiting` wait.
    pub fn accept(&mut self, item: Payload, most_waiting: usize) -> Result<()> {
        let now = Instant::now();
        self.began.get_or_insert(now);
        self.sent += 1;
        self.waiting.push_back((item, now));
        let launched = self.launch();
        if self.waiting.len() > most_waiting {
            self.waiting.pop_front();
            self.dropped += 1;
        }
        launched
    }

    /// Reads the records and acts on deaths and retirements. Returns whether there was anything.
    pub fn catch_up(&mut self, inbox: &Inbox) -> Result<bool> {
        // The rings of these have been read to the end.
        let dead: Vec<_> = self
            .workers
            .by_id
            .values()
            .filter(|worker| !worker.peer.is_alive())
            .map(|it| it.peer.id)
            .collect();
        let step_of =
            |received: &Received| self.workers.by_id.get(&received.from).map(|worker| worker.step);
        // From the back, so that for each record the one that led to it is here too.
        for step in (0..self.layout.modes.len()).rev() {
            self.workers
                .by_id
                .values()
                .filter(|worker| worker.step == step)
                .for_each(|worker| self.node.drive(&worker.peer));
            inbox
                .take(&mut self.messages, |received| step_of(received).is_none_or(|it| it == step));
        }
        self.messages.sort_by_key(step_of);
        let has_news = !(self.messages.is_empty() && dead.is_empty());
        let mut retired = Vec::new();
        for Received { from, message, payload } in self.messages.drain(..) {
            let Some(step) = self.workers.by_id.get(&from).map(|worker| worker.step) else {
                continue;
            };
            if message.opcode == opcode::CREDIT {
                self.routers[0].credit(from, message.number);
                continue;
            }
            if message.opcode == opcode::FINISH {
                retired.push(from);
                continue;
            }
            let envelope =
                Envelope::read(payload).map_err(|it| it.during("cannot keep track of an item"))?;
            self.has_unassigned |=
                step + 1 < self.routers.len() && !self.workers.by_id.contains_key(&envelope.target);
            let time = (message.number > 0).then(|| Duration::from_nanos(message.number));
            self.journal.record(&self.layout, step, envelope, time);
        }
        // Handling them then costs no item, but what they held goes on as after a death.
        retired.iter().for_each(|&worker| self.workers.retire(worker));
        for worker in dead.into_iter().chain(retired) {
            self.workers.handle_exit(worker, &self.layout, &mut self.journal);
            self.repeat_envelopes_of(worker)?;
            self.has_unassigned = true;
        }
        Ok(has_news)
    }

    /// Takes on the replacements.
    pub fn reassign(&mut self, ends: &Arc<Completions>) -> Result<()> {
        self.workers.assign(&self.node, (self.id, &self.layout, &self.journal), ends)?;
        let is_assigned = |id| self.workers.by_id.contains_key(&id);
        self.routers.iter_mut().for_each(|router| router.refresh(&self.node, is_assigned));
        let last = self.routers.len() - 1;
        let of_steps = |steps: [usize; 2]| {
            self.workers
                .by_id
                .values()
                .filter(|worker| steps.contains(&worker.step))
                .map(|it| it.peer.clone())
                .collect()
        };
        (self.exits, self.ends) = (of_steps([last, last]), of_steps([0, last]));
        Ok(())
    }

    /// A worker may die between a record and its envelope. The target drops those that it has had.
    fn repeat_envelopes_of(&mut self, dead: WorkerId) -> Result<()> {
        let entries = self.journal.entries.values_mut().map(|entry| &mut entry.envelope);
        let mut envelopes: Vec<_> = entries.filter(|envelope| envelope.sender == dead).collect();
        envelopes.sort_by_key(|envelope| envelope.number);
        envelopes.into_iter().try_for_each(|envelope| match self.node.member(envelope.target) {
            Some(target) => send(envelope, (&self.node, &target), self.id, Urgency::Urgent),
            None => Ok(()),
        })
    }

    /// Sends all that can be sent.
    pub fn launch(&mut self) -> Result<()> {
        if std::mem::take(&mut self.has_unassigned) {
            self.send_unassigned()?;
        }
        loop {
            while let Some(next) =
                self.unsent.front_mut().and_then(|it| self.routers[0].address(it))
            {
                let Some(mut envelope) = self.unsent.pop_front() else { break };
                self.envelopes_sent += 1;
                (envelope.sender, envelope.number) = (WorkerId::LEADER, self.envelopes_sent);
                send(&mut envelope, (&self.node, &next), self.id, Urgency::Prompt)?;
                self.journal.enter(&self.layout, 0, envelope);
            }
            let has_room = self.unsent.is_empty() && self.journal.sink.in_flight() < self.window;
            let Some((item, sent)) = has_room.then(|| self.waiting.pop_front()).flatten() else {
                return Ok(());
            };
            let envelopes = self
                .layout
                .shape_into(0)
                .envelopes(self.journal.sink.expect(sent), Some(Ok([item].into())));
            self.unsent.extend(
                envelopes.into_iter().map(|envelope| Envelope { wants_credit: true, ..envelope }),
            );
        }
    }

    fn send_unassigned(&mut self) -> Result<()> {
        for (&(step, _), entry) in &mut self.journal.entries {
            let envelope = &mut entry.envelope;
            // A new worker can be sent an envelope before the leader has given it its assignment.
            let is_coming = || {
                !self.workers.retired.contains(&envelope.target)
                    && self.node.member(envelope.target).is_some_and(|it| it.is_alive())
            };
            if self.workers.by_id.contains_key(&envelope.target) {
                continue;
            }
            self.has_unassigned = true;
            if is_coming() {
                continue;
            }
            envelope.wants_credit = false;
            if let Some(next) = self.routers[step].address(envelope) {
                self.envelopes_sent += 1;
                (envelope.sender, envelope.number) = (WorkerId::LEADER, self.envelopes_sent);
                send(envelope, (&self.node, &next), self.id, Urgency::Urgent)?;
            }
        }
        Ok(())
    }

    /// Fails every item that is not finished.
    pub fn abort(&mut self, error: &Error) {
        for (_, sent) in self.waiting.drain(..) {
            self.journal.sink.expect(sent);
        }
        self.journal.sink.abort(error);
        self.journal.entries.clear();
        self.unsent.clear();
    }

    pub fn status(&self) -> PipelineStatus {
        let time = self.began.map(|began| self.ended.unwrap_or_else(Instant::now) - began);
        let rate = |count: u64| {
            time.filter(|it| !it.is_zero()).map_or(0.0, |it| count as f64 / it.as_secs_f64())
        };
        let mut queued = vec![0; self.layout.stages.len()];
        self.journal
            .entries
            .keys()
            .for_each(|(step, at)| queued[self.layout.stage_at(*step, at)] += 1);
        let stages = self.journal.progress.iter().enumerate().map(|(stage, progress)| {
            let by_id = self
                .workers
                .by_id
                .values()
                .filter(|worker| worker.stage == stage && worker.peer.is_alive());
            StageStatus {
                task: self.layout.stages[stage].task.name().into(),
                workers: by_id.map(|worker| worker.peer.id).collect(),
                deaths: progress.deaths,
                finished: progress.timings.count(),
                rate: rate(progress.timings.count()),
                queued: queued[stage],
                latency: progress.timings.latency(),
            }
        });
        let timings = &self.journal.sink.timings;
        let stages: Vec<_> = stages.collect();
        // A fan-out gives the later stages more items.
        let busy = |it: &StageStatus| {
            it.latency.p50.as_nanos() * u128::from(it.finished) / it.workers.len().max(1) as u128
        };
        let started = (0..stages.len()).filter(|&at| stages[at].finished > 0);
        PipelineStatus {
            slowest: started.max_by_key(|&at| busy(&stages[at])),
            stages,
            sent: self.sent,
            dropped: self.dropped,
            finished: timings.count(),
            rate: rate(timings.count()),
            latency: timings.latency(),
        }
    }
}

fn send(
    envelope: &mut Envelope,
    (node, to): (&Node, &Arc<Connection>),
    pipeline: ObjectId,
    urgency: Urgency,
) -> Result<()> {
    let message = Message { object: pipeline, opcode: opcode::ENVELOPE, number: 0 };
    envelope
        .send((node, to), message, urgency, |it| it.during("cannot send the item").on_worker(to.id))
}

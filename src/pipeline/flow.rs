//! The leader's part in a running pipeline: it sends items in, reads the records, and sends again
//! what was with the dead.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ringleader_shm::doorbell::Urgency;
use ringleader_shm::frame::Payload;

use super::crew::Crew;
use super::journal::Journal;
use super::layout::Layout;
use crate::figures::{PipelineStatus, StageStatus};
use crate::node::{Message, Node, Outcome, Peer, Peers};
use crate::protocol::{ObjectId, verb};
use crate::stage::{Letter, Mailbox, Outflow, Parcel};
use crate::{Error, Result, WorkerId};

pub(super) struct Flow {
    node: Arc<Node>,
    id: ObjectId,
    pub layout: Layout,
    pub journal: Journal,
    pub crew: Crew,
    /// The way into each step. Only the first is used unless a worker dies.
    outflows: Vec<Outflow>,
    /// The most items in flight.
    pub window: usize,
    /// Items that have no position yet, each with the time of its sending.
    waiting: VecDeque<(Payload, Instant)>,
    /// The parcels of the latest item, until the first step has room for them.
    unsent: VecDeque<Parcel>,
    /// Some entries may be for a worker that is dead, or for none yet.
    has_strays: bool,
    parcels_sent: u64,
    letters: Vec<Letter>,
    /// The workers of the last step, and those with the workers of the first.
    exits: Peers,
    ends: Peers,
    sent: u64,
    dropped: u64,
    began: Option<Instant>,
    pub ended: Option<Instant>,
}

impl Flow {
    pub fn new(node: &Arc<Node>, id: ObjectId, layout: Layout) -> Self {
        Self {
            node: node.clone(),
            id,
            journal: Journal::new(&layout),
            crew: Crew::default(),
            outflows: (0..layout.modes.len())
                .map(|step| Outflow::new(layout.route_into(step)))
                .collect(),
            window: layout.window(),
            layout,
            waiting: VecDeque::new(),
            unsent: VecDeque::new(),
            has_strays: false,
            parcels_sent: 0,
            letters: Vec::new(),
            exits: Peers::default(),
            ends: Peers::default(),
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
    pub fn has_mail(&self) -> bool {
        let peers = if self.unsent.is_empty() { &self.exits } else { &self.ends };
        peers.iter().any(|peer| peer.has_mail())
    }

    /// Whose frames a waiter must read: one for room, or one for a result.
    pub fn peers_to_watch(&self, wants_room: bool) -> Peers {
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
    pub fn catch_up(&mut self, mailbox: &Mailbox) -> Result<bool> {
        // The rings of these have been read to the end.
        let dead: Vec<_> = self
            .crew
            .hands
            .values()
            .filter(|hand| !hand.peer.is_alive())
            .map(|it| it.peer.id)
            .collect();
        let step_of = |letter: &Letter| self.crew.hands.get(&letter.from).map(|hand| hand.step);
        // From the back, so that for each record the one that led to it is here too.
        for step in (0..self.layout.modes.len()).rev() {
            self.crew
                .hands
                .values()
                .filter(|hand| hand.step == step)
                .for_each(|hand| hand.peer.pump());
            mailbox.take(&mut self.letters, |letter| step_of(letter).is_none_or(|it| it == step));
        }
        self.letters.sort_by_key(step_of);
        let has_news = !(self.letters.is_empty() && dead.is_empty());
        let mut retired = Vec::new();
        for Letter { from, message, payload } in self.letters.drain(..) {
            let Some(step) = self.crew.hands.get(&from).map(|hand| hand.step) else { continue };
            if message.verb == verb::RECEIPT {
                self.outflows[0].receipt(from, message.number);
                continue;
            }
            if message.verb == verb::FINISH {
                retired.push(from);
                continue;
            }
            let parcel =
                Parcel::read(payload).map_err(|it| it.during("cannot keep track of an item"))?;
            self.has_strays |=
                step + 1 < self.outflows.len() && !self.crew.hands.contains_key(&parcel.target);
            let time = (message.number > 0).then(|| Duration::from_nanos(message.number));
            self.journal.record(&self.layout, step, parcel, time);
        }
        // Mourning them then costs no item, but what they held goes on as after a death.
        retired.iter().for_each(|&worker| self.crew.retire(worker));
        for worker in dead.into_iter().chain(retired) {
            self.crew.mourn(worker, &self.layout, &mut self.journal);
            self.repeat_parcels_of(worker)?;
            self.has_strays = true;
        }
        Ok(has_news)
    }

    /// Takes on the replacements.
    pub fn restaff(&mut self, on_end: impl Fn(Outcome) + Clone + Send + 'static) -> Result<()> {
        self.crew.recruit(&self.node, (self.id, &self.layout, &self.journal), on_end)?;
        let is_hand = |id| self.crew.hands.contains_key(&id);
        self.outflows.iter_mut().for_each(|outflow| outflow.refresh(&self.node, is_hand));
        let last = self.outflows.len() - 1;
        let of_steps = |steps: [usize; 2]| {
            self.crew
                .hands
                .values()
                .filter(|hand| steps.contains(&hand.step))
                .map(|it| it.peer.clone())
                .collect()
        };
        (self.exits, self.ends) = (of_steps([last, last]), of_steps([0, last]));
        Ok(())
    }

    /// A worker may die between a record and its parcel. The target drops those that it has had.
    fn repeat_parcels_of(&mut self, dead: WorkerId) -> Result<()> {
        let entries = self.journal.entries.values_mut().map(|entry| &mut entry.parcel);
        let mut parcels: Vec<_> = entries.filter(|parcel| parcel.sender == dead).collect();
        parcels.sort_by_key(|parcel| parcel.number);
        parcels.into_iter().try_for_each(|parcel| match self.node.member(parcel.target) {
            Some(target) => send(parcel, &target, self.id, Urgency::Urgent),
            None => Ok(()),
        })
    }

    /// Sends all that can be sent.
    pub fn launch(&mut self) -> Result<()> {
        if std::mem::take(&mut self.has_strays) {
            self.send_strays()?;
        }
        loop {
            while let Some(next) =
                self.unsent.front_mut().and_then(|it| self.outflows[0].address(it))
            {
                let Some(mut parcel) = self.unsent.pop_front() else { break };
                self.parcels_sent += 1;
                (parcel.sender, parcel.number) = (WorkerId::LEADER, self.parcels_sent);
                send(&mut parcel, &next, self.id, Urgency::Prompt)?;
                self.journal.enter(&self.layout, 0, parcel);
            }
            let has_room = self.unsent.is_empty() && self.journal.sink.in_flight() < self.window;
            let Some((item, sent)) = has_room.then(|| self.waiting.pop_front()).flatten() else {
                return Ok(());
            };
            let parcels = self
                .layout
                .shape_into(0)
                .parcels(self.journal.sink.expect(sent), Some(Ok([item].into())));
            self.unsent
                .extend(parcels.into_iter().map(|parcel| Parcel { wants_receipt: true, ..parcel }));
        }
    }

    fn send_strays(&mut self) -> Result<()> {
        for (&(step, _), entry) in &mut self.journal.entries {
            let parcel = &mut entry.parcel;
            // A new worker can be sent a parcel before the leader has given it its assignment.
            let is_coming = || {
                !self.crew.retired.contains(&parcel.target)
                    && self.node.member(parcel.target).is_some_and(|it| it.is_alive())
            };
            if self.crew.hands.contains_key(&parcel.target) {
                continue;
            }
            self.has_strays = true;
            if is_coming() {
                continue;
            }
            parcel.wants_receipt = false;
            if let Some(next) = self.outflows[step].address(parcel) {
                self.parcels_sent += 1;
                (parcel.sender, parcel.number) = (WorkerId::LEADER, self.parcels_sent);
                send(parcel, &next, self.id, Urgency::Urgent)?;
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
            let hands =
                self.crew.hands.values().filter(|hand| hand.stage == stage && hand.peer.is_alive());
            StageStatus {
                task: self.layout.stages[stage].task.name().into(),
                workers: hands.map(|hand| hand.peer.id).collect(),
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

fn send(parcel: &mut Parcel, to: &Peer, pipeline: ObjectId, urgency: Urgency) -> Result<()> {
    let message = Message { object: pipeline, verb: verb::PARCEL, number: 0 };
    parcel.send(to, message, urgency, |it| it.during("cannot send the item").on_worker(to.id))
}

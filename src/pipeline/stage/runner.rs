//! What the worker of a stage does: one long job that takes envelopes in and sends envelopes on.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use ringleader_shm::doorbell::Urgency;
use ringleader_shm::frame::{Header, Payload};
use rkyv::{Archive, Deserialize, Serialize};

use super::{Content, Envelope, Few, Position, Reorder, Route, Router, Shape};
use crate::base::{Error, Result, WorkerId};
use crate::client::Context;
use crate::connection::{Connection, Connections};
use crate::executor::{self, Retirement, find_task};
use crate::protocol::call::Stop;
use crate::protocol::inbox::{Inbox, Received};
use crate::protocol::membership::SlotState;
use crate::protocol::message::Message;
use crate::protocol::{ObjectId, WorkerSlot, failure, flag, opcode};
use crate::runtime::{InboxWait, Node};
use crate::task::Task;
use crate::task::current::CurrentJob;

/// How a stage's task is called.
#[derive(Clone, Copy, PartialEq, Eq, Archive, Serialize, Deserialize)]
pub(crate) enum Mode {
    Map,
    Filter,
    FanOut,
    /// One of the two stages of a fork.
    Branch,
    JoinParts,
    JoinBranches,
}

impl Mode {
    pub fn joins(self) -> bool {
        matches!(self, Self::JoinParts | Self::JoinBranches)
    }

    /// The position of what the task is called on, for an envelope at `position`.
    pub fn input_of(self, position: &Position) -> Position {
        if self.joins() { position.parent() } else { position.clone() }
    }

    /// The position by which a stage that works in order sorts what it has got at `position`.
    pub fn turn_of(self, position: &Position) -> Position {
        if self.joins() || self == Self::Branch { position.parent() } else { position.clone() }
    }
}

#[derive(Archive, Serialize, Deserialize)]
pub(crate) struct Assignment {
    pub pipeline: u64,
    pub task: u64,
    pub mode: Mode,
    pub shape: Shape,
    pub timeout: Option<Duration>,
    pub recycle_after: Option<u64>,
    pub recycle_above: Option<u64>,
    /// Where it begins, if it must work in order.
    pub first: Option<Position>,
    pub upstream: Vec<u64>,
    /// How many credits go in one message.
    pub credit_batch: u64,
    /// `None` for the last stage.
    pub route: Option<Route>,
}

#[crate::task(name = "ringleader::run_stage")]
pub(crate) fn run_stage(assignment: Assignment, context: &Context) -> Result<()> {
    let node = context.node()?;
    let job = node.current_job().ok_or_else(|| Error::invalid("it is not a job of a pipeline"))?;
    // It never ends by itself, so every job may run while it waits.
    let job = CurrentJob { floor: 0, admits_all: true, ..job };
    let _current = job.enter();
    ringleader_shm::wait::allow_moves_in_chain();
    let mut runner = Runner {
        node,
        leader: node.find_member(WorkerId::LEADER)?,
        job,
        slot: usize::from(job.slot) + node.config.threads,
        task: find_task(assignment.task)?,
        retirement: Retirement::new(assignment.recycle_after, assignment.recycle_above)?,
        inbox: node.open_inbox(ObjectId(assignment.pipeline))?,
        changes_seen: u64::MAX,
        messages: Vec::new(),
        upstream: Connections::default(),
        senders: BTreeMap::new(),
        halves: BTreeMap::new(),
        order: Reorder::new(assignment.first.clone()),
        ready: VecDeque::new(),
        router: assignment.route.clone().map(Router::new),
        sent: 0,
        must_retire: false,
        is_finished: false,
        assignment,
    };
    runner.run()
}

/// The envelopes that one call of the task is made on.
type Unit = Few<Envelope>;

#[derive(Default)]
struct Account {
    /// The highest number that has come from this sender.
    latest: u64,
    /// Those that it is owed.
    credits: u64,
}

struct Runner<'a> {
    node: &'a Arc<Node>,
    leader: Arc<Connection>,
    job: CurrentJob,
    /// That of its items' records.
    slot: usize,
    task: &'static Task,
    assignment: Assignment,
    retirement: Retirement,
    inbox: Arc<Inbox>,
    changes_seen: u64,
    messages: Vec<Received>,
    upstream: Connections,
    senders: BTreeMap<WorkerId, Account>,
    /// The parts that wait for their siblings, by their parent.
    halves: BTreeMap<Position, Unit>,
    order: Reorder<Unit>,
    ready: VecDeque<Unit>,
    router: Option<Router>,
    sent: u64,
    must_retire: bool,
    is_finished: bool,
}

impl Runner<'_> {
    fn run(&mut self) -> Result<()> {
        loop {
            self.read_messages()?;
            match self.ready.pop_front() {
                _ if self.must_retire => return self.retire(),
                _ if self.is_finished => return Ok(()),
                Some(unit) => {
                    let has_called = self.work_on(unit)?;
                    self.must_retire |=
                        has_called && self.retirement.is_due_after_job(self.node.endpoint.heap());
                }
                None => self.wait(self.upstream.clone())?,
            }
        }
    }

    fn wait(&self, peers: Connections) -> Result<()> {
        self.node.wait_for(InboxWait::new(self.node, &self.inbox, peers, self.changes_seen))
    }

    /// Leaves the stage between two items. The leader has a copy of every envelope that waits here or
    /// is still to come, and sends those to other workers, as it does after a death.
    fn retire(&self) -> Result<()> {
        self.inbox.close();
        let last_word = self.message(opcode::FINISH, 0);
        self.node.tell(&self.leader, last_word, &mut Payload::default(), Urgency::Urgent)?;
        self.node.announce_retirement();
        Ok(())
    }

    fn message(&self, opcode: u16, number: u64) -> Message {
        Message { object: ObjectId(self.assignment.pipeline), opcode, number }
    }

    fn read_messages(&mut self) -> Result<()> {
        if std::mem::replace(&mut self.changes_seen, self.node.membership_version())
            != self.changes_seen
        {
            self.find_neighbours()?;
        }
        let mut messages = std::mem::take(&mut self.messages);
        self.inbox.take(&mut messages, |_| true);
        for Received { from, message, payload } in messages.drain(..) {
            match message.opcode {
                opcode::ENVELOPE
                    if self.retirement.is_due_before_job(self.node.endpoint.heap(), &payload) =>
                {
                    self.must_retire = true;
                }
                opcode::ENVELOPE => self.admit(
                    Envelope::read(payload).map_err(|it| it.during("cannot receive an item"))?,
                ),
                opcode::CREDIT => {
                    self.router.iter_mut().for_each(|router| router.credit(from, message.number))
                }
                _ => self.is_finished = true,
            }
        }
        self.messages = messages;
        Ok(())
    }

    fn find_neighbours(&mut self) -> Result<()> {
        let holder =
            |&slot: &u64| match self.node.members(|it| it.state_of(WorkerSlot(WorkerId(slot)))) {
                Some(SlotState::Filled(id)) => self.node.member(id),
                _ => self.node.member(WorkerId(slot)).filter(|peer| peer.id == WorkerId::LEADER),
            };
        let mut upstream: Vec<_> = self.assignment.upstream.iter().filter_map(holder).collect();
        // A neighbour that had a link to this worker when this worker made its own uses that one.
        let is_upstream =
            |peer: &&Arc<Connection>| self.assignment.upstream.contains(&peer.info.slot.0.get());
        upstream.extend(self.node.connections().iter().filter(is_upstream).cloned());
        upstream.sort_by_key(Arc::as_ptr);
        upstream.dedup_by(|a, b| Arc::ptr_eq(a, b));
        self.upstream = upstream.into();
        let Some(router) = &mut self.router else { return Ok(()) };
        router.refresh(self.node, |_| true);
        // The leader must read the records of envelopes that went to a worker already dead.
        self.leader.lock().notify();
        // Nobody else would send the envelopes of a link again whose ends are both alive.
        router
            .peers()
            .iter()
            .find_map(|peer| peer.lock().end().filter(|why| !why.ended_worker()))
            .map_or(Ok(()), Err)
    }

    fn admit(&mut self, envelope: Envelope) {
        let latest = &mut self.senders.entry(envelope.sender).or_default().latest;
        if envelope.number <= *latest {
            return;
        }
        *latest = envelope.number;
        let (turn, siblings) =
            (self.assignment.mode.turn_of(&envelope.position), envelope.position.siblings());
        let mut unit = Unit::from([envelope]);
        if self.assignment.mode.joins() {
            // An envelope that is held back must not keep out the one that it waits for.
            self.send_credits(&mut unit);
            let parts = self.halves.entry(turn.clone()).or_default();
            parts.append(&mut unit);
            if (parts.len() as u64) < siblings {
                return;
            }
            unit = self.halves.remove(&turn).unwrap_or_default();
            unit.sort_by(|a, b| a.position.cmp(&b.position));
        }
        if !self.order.is_due(&turn) {
            self.send_credits(&mut unit);
        }
        self.order.push(turn, unit, |unit| self.ready.push_back(unit));
    }

    fn send_credits(&mut self, unit: &mut Unit) {
        for envelope in unit.iter_mut().filter(|envelope| envelope.wants_credit) {
            envelope.wants_credit = false;
            let owed = &mut self.senders.entry(envelope.sender).or_default().credits;
            *owed += 1;
            if *owed < self.assignment.credit_batch {
                continue;
            }
            let count = std::mem::take(owed);
            let credit = self.message(opcode::CREDIT, count);
            let mut links = self.upstream.iter().filter(|peer| peer.id == envelope.sender);
            // Of two links, the sender watches only one.
            let (sender, urgency) = match (links.next(), links.next()) {
                (Some(only), None) => (Some(only.clone()), Urgency::Prompt),
                _ => (self.node.member(envelope.sender), Urgency::Urgent),
            };
            sender.map(|sender| self.node.tell(&sender, credit, &mut Payload::default(), urgency));
        }
    }

    /// Returns whether the task was called.
    fn work_on(&mut self, mut unit: Unit) -> Result<bool> {
        let flags = if self.assignment.timeout.is_some() { flag::TIMED } else { 0 };
        let header = Header { flags, call: unit[0].record_id().0, ..Header::default() };
        let input = self.assignment.mode.input_of(&unit[0].position);
        self.leader.record_start(self.slot, &header);
        let (results, time) = self.results_of(&mut unit, &header);
        self.leader.record_pause(self.slot);
        let mut envelopes = self.assignment.shape.envelopes(input, results);
        envelopes.last_mut().into_iter().for_each(|last| last.is_last = true);
        let forwarded = {
            // Jobs that run while it waits for room must leave the item's record alone.
            let slot = self.slot as u16;
            let _current = CurrentJob { slot, first_slot: slot, ..self.job }.enter();
            envelopes.into_iter().try_for_each(|envelope| self.forward(envelope, time))
        };
        self.leader.record_end(self.slot);
        self.send_credits(&mut unit);
        forwarded.map(|()| time > 0)
    }

    /// Also returns the nanoseconds that the task took, or zero if it was not called.
    fn results_of(&self, unit: &mut Unit, header: &Header) -> (Option<Result<Few<Payload>>>, u64) {
        if let Some(failed) = unit.iter_mut().find(|envelope| envelope.content == Content::Error) {
            return (Some(Err(failure::decode(&mut failed.payload))), 0);
        }
        let is_absent = |envelope: &Envelope| match self.assignment.mode {
            Mode::JoinParts => envelope.position.parts.last().is_some_and(|part| part.count == 0),
            _ => envelope.content == Content::Nothing,
        };
        if unit.iter().any(is_absent) {
            return (None, 0);
        }
        let began = Instant::now();
        let mut results = executor::catch(|| {
            let _measured = self.node.measure(self.slot, self.task, unit[0].sender, header.call);
            let _current = self.node.job_in(self.slot, self.task, header).enter();
            self.call(unit)
        });
        if let Some(timeout) = self
            .assignment
            .timeout
            .filter(|_| self.node.local.cancel_flags.is_set(self.slot, header.call))
        {
            results = Err(Stop::Timeout(timeout).error());
        }
        let results =
            results.map_err(|error| error.in_task(self.task.name()).on_worker(self.node.id));
        (Some(results), began.elapsed().as_nanos().max(1) as u64)
    }

    fn call(&self, unit: &mut Unit) -> Result<Few<Payload>> {
        let unfit = || Error::invalid("its types do not fit this kind of stage");
        let mut arguments = if self.assignment.mode.joins() {
            let values = unit.iter_mut().filter(|envelope| envelope.content == Content::Value);
            self.task.gather.ok_or_else(unfit)?(
                values.map(|it| std::mem::take(&mut it.payload)).collect(),
            )?
        } else {
            std::mem::take(&mut unit[0].payload)
        };
        if matches!(self.assignment.mode, Mode::Filter | Mode::FanOut) {
            let mut parts = Vec::new();
            return self.task.scatter.ok_or_else(unfit)?(&mut arguments, &mut parts)
                .map(|()| parts.into());
        }
        let mut result = Payload::default();
        (self.task.run)(&mut arguments, &mut result).map(|()| [result].into())
    }

    fn forward(&mut self, mut envelope: Envelope, time: u64) -> Result<()> {
        self.sent += 1;
        (envelope.sender, envelope.number, envelope.wants_credit) = (self.node.id, self.sent, true);
        let next = self.wait_for_room(&mut envelope)?;
        if self.is_finished {
            return Ok(());
        }
        let urgency = if next.is_some() { Urgency::Silent } else { Urgency::Prompt };
        let record = self.message(opcode::JOURNAL, time);
        envelope.send((self.node, &self.leader), record, urgency, |it| self.cannot_send(it))?;
        let Some(next) = next else {
            self.node.wait_until_sent(&self.leader, None);
            return Ok(());
        };
        // The next stage may change the item's buffers, and its record must not overtake this one.
        self.node.wait_until_delivered(&self.leader, None);
        envelope.send(
            (self.node, &next),
            self.message(opcode::ENVELOPE, 0),
            Urgency::Prompt,
            |it| self.cannot_send(it),
        )
    }

    fn cannot_send(&self, error: Error) -> Error {
        error.during("cannot send its result").in_task(self.task.name()).on_worker(self.node.id)
    }

    /// Returns the worker that the envelope is for; none in the last stage, or once it is all over.
    fn wait_for_room(&mut self, envelope: &mut Envelope) -> Result<Option<Arc<Connection>>> {
        loop {
            if self.router.as_ref().is_some_and(Router::has_choice) {
                self.router
                    .iter()
                    .flat_map(|it| it.peers().iter())
                    .for_each(|peer| self.node.drive_if_ready(peer));
                self.read_messages()?;
            }
            let Some(router) = self.router.as_mut().filter(|_| !self.is_finished) else {
                return Ok(None);
            };
            if let Some(next) = router.address(envelope) {
                return Ok(Some(next));
            }
            let peers = router.peers().clone();
            self.wait(peers)?;
            self.read_messages()?;
        }
    }
}

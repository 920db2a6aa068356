//! What the worker of a stage does: one long job that takes parcels in and sends parcels on.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use ringleader_shm::doorbell::Urgency;
use ringleader_shm::frame::{Header, Payload};
use rkyv::{Archive, Deserialize, Serialize};

use super::{Content, Few, Letter, Mailbox, Outflow, Parcel, Position, Reorder, Route, Shape};
use crate::executor::{self, Retirement, find_task};
use crate::node::{Level, Message, Node, Peer, Peers, Standing, Stop};
use crate::protocol::{ObjectId, Post, failure, flag, verb};
use crate::task::Task;
use crate::{Context, Error, Result, WorkerId};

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

    /// The position of what the task is called on, for a parcel at `position`.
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
    /// How many receipts go in one message.
    pub receipt_lot: u64,
    /// `None` for the last stage.
    pub route: Option<Route>,
}

#[crate::task(name = "ringleader::run_stage")]
pub(crate) fn run_stage(assignment: Assignment, context: &Context) -> Result<()> {
    let (node, id) = (context.node()?, ObjectId(assignment.pipeline));
    node.add_object(id, Arc::new(Mailbox::default()));
    let (Some(mailbox), Some(level)) = (node.object::<Mailbox>(id), Level::current()) else {
        return Err(Error::invalid("it is not a job of a pipeline"));
    };
    node.add_follower(Arc::downgrade(&mailbox) as _);
    let _open = level.open_to_all();
    ringleader_shm::wait::allow_moves_in_chain();
    let mut runner = Runner {
        node,
        leader: node.find_member(WorkerId::LEADER)?,
        slot: level.next_slot(node),
        task: find_task(assignment.task)?,
        retirement: Retirement::new(assignment.recycle_after, assignment.recycle_above)?,
        mailbox,
        changes_seen: u64::MAX,
        letters: Vec::new(),
        upstream: Peers::default(),
        senders: BTreeMap::new(),
        halves: BTreeMap::new(),
        order: Reorder::new(assignment.first.clone()),
        ready: VecDeque::new(),
        outflow: assignment.route.clone().map(Outflow::new),
        sent: 0,
        must_retire: false,
        is_finished: false,
        assignment,
    };
    runner.run()
}

/// The parcels that one call of the task is made on.
type Unit = Few<Parcel>;

#[derive(Default)]
struct Account {
    /// The highest number that has come from this sender.
    latest: u64,
    /// Those that it is owed.
    receipts: u64,
}

struct Runner<'a> {
    node: &'a Arc<Node>,
    leader: Arc<Peer>,
    slot: usize,
    task: &'static Task,
    assignment: Assignment,
    retirement: Retirement,
    mailbox: Arc<Mailbox>,
    changes_seen: u64,
    letters: Vec<Letter>,
    upstream: Peers,
    senders: BTreeMap<WorkerId, Account>,
    /// The parts that wait for their siblings, by their parent.
    halves: BTreeMap<Position, Unit>,
    order: Reorder<Unit>,
    ready: VecDeque<Unit>,
    outflow: Option<Outflow>,
    sent: u64,
    must_retire: bool,
    is_finished: bool,
}

impl Runner<'_> {
    fn run(&mut self) -> Result<()> {
        loop {
            self.read_mail()?;
            match self.ready.pop_front() {
                _ if self.is_finished => return Ok(()),
                _ if self.must_retire => return self.retire(),
                Some(unit) => {
                    let has_called = self.work_on(unit)?;
                    self.must_retire |= has_called && self.retirement.is_due_after_job(self.node);
                }
                None => {
                    self.node.wait_for(self.mailbox.news(self.upstream.clone(), self.changes_seen))
                }
            }
        }
    }

    /// Leaves the stage between two items. The leader has a copy of every parcel that waits here or
    /// is still to come, and sends those to other workers, as it does after a death.
    fn retire(&self) -> Result<()> {
        self.mailbox.close();
        let last_word = self.message(verb::FINISH, 0);
        self.leader.tell(last_word, &mut Payload::default(), Urgency::Urgent)?;
        self.leader.announce_retirement();
        Ok(())
    }

    fn message(&self, verb: u8, number: u64) -> Message {
        Message { object: ObjectId(self.assignment.pipeline), verb, number }
    }

    fn read_mail(&mut self) -> Result<()> {
        if std::mem::replace(&mut self.changes_seen, self.mailbox.changes()) != self.changes_seen {
            self.find_neighbours()?;
        }
        let mut letters = std::mem::take(&mut self.letters);
        self.mailbox.take(&mut letters, |_| true);
        for Letter { from, message, payload } in letters.drain(..) {
            match message.verb {
                verb::PARCEL if self.retirement.is_due_before_job(self.node, &payload) => {
                    self.must_retire = true;
                }
                verb::PARCEL => self.admit(
                    Parcel::read(payload).map_err(|it| it.during("cannot receive an item"))?,
                ),
                verb::RECEIPT => self
                    .outflow
                    .iter_mut()
                    .for_each(|outflow| outflow.receipt(from, message.number)),
                _ => self.is_finished = true,
            }
        }
        self.letters = letters;
        Ok(())
    }

    fn find_neighbours(&mut self) -> Result<()> {
        let holder = |&post: &u64| match self.node.standing(Post(WorkerId(post))) {
            Some(Standing::Held(id)) => self.node.member(id),
            _ => self.node.member(WorkerId(post)).filter(|peer| peer.id == WorkerId::LEADER),
        };
        let mut upstream: Vec<_> = self.assignment.upstream.iter().filter_map(holder).collect();
        // A neighbour that had a link to this worker when this worker made its own uses that one.
        let is_upstream =
            |peer: &&Arc<Peer>| self.assignment.upstream.contains(&peer.card.post.0.get());
        upstream.extend(self.node.peers().iter().filter(is_upstream).cloned());
        upstream.sort_by_key(Arc::as_ptr);
        upstream.dedup_by(|a, b| Arc::ptr_eq(a, b));
        self.upstream = upstream.into();
        let Some(outflow) = &mut self.outflow else { return Ok(()) };
        outflow.refresh(self.node, |_| true);
        // The leader must read the records of parcels that went to a worker already dead.
        self.leader.nudge();
        // Nobody else would send the parcels of a link again whose ends are both alive.
        outflow
            .peers()
            .iter()
            .find_map(|peer| peer.end().filter(|why| !why.ended_worker()))
            .map_or(Ok(()), Err)
    }

    fn admit(&mut self, parcel: Parcel) {
        let latest = &mut self.senders.entry(parcel.sender).or_default().latest;
        if parcel.number <= *latest {
            return;
        }
        *latest = parcel.number;
        let (turn, siblings) =
            (self.assignment.mode.turn_of(&parcel.position), parcel.position.siblings());
        let mut unit = Unit::from([parcel]);
        if self.assignment.mode.joins() {
            // A parcel that is held back must not keep out the one that it waits for.
            self.send_receipts(&mut unit);
            let parts = self.halves.entry(turn.clone()).or_default();
            parts.append(&mut unit);
            if (parts.len() as u64) < siblings {
                return;
            }
            unit = self.halves.remove(&turn).unwrap_or_default();
            unit.sort_by(|a, b| a.position.cmp(&b.position));
        }
        if !self.order.is_due(&turn) {
            self.send_receipts(&mut unit);
        }
        self.order.push(turn, unit, |unit| self.ready.push_back(unit));
    }

    fn send_receipts(&mut self, unit: &mut Unit) {
        for parcel in unit.iter_mut().filter(|parcel| parcel.wants_receipt) {
            parcel.wants_receipt = false;
            let owed = &mut self.senders.entry(parcel.sender).or_default().receipts;
            *owed += 1;
            if *owed < self.assignment.receipt_lot {
                continue;
            }
            let count = std::mem::take(owed);
            let receipt = self.message(verb::RECEIPT, count);
            let mut links = self.upstream.iter().filter(|peer| peer.id == parcel.sender);
            // Of two links, the sender watches only one.
            let (sender, urgency) = match (links.next(), links.next()) {
                (Some(only), None) => (Some(only.clone()), Urgency::Prompt),
                _ => (self.node.member(parcel.sender), Urgency::Urgent),
            };
            sender.map(|sender| sender.tell(receipt, &mut Payload::default(), urgency));
        }
    }

    /// Returns whether the task was called.
    fn work_on(&mut self, mut unit: Unit) -> Result<bool> {
        let flags = if self.assignment.timeout.is_some() { flag::TIMED } else { 0 };
        let header = Header { flags, call: unit[0].note().0, ..Header::default() };
        let input = self.assignment.mode.input_of(&unit[0].position);
        self.leader.note_start(self.slot, &header);
        let (results, time) = self.results_of(&mut unit, &header);
        self.leader.stop_clock(self.slot);
        let mut parcels = self.assignment.shape.parcels(input, results);
        parcels.last_mut().into_iter().for_each(|last| last.is_last = true);
        let forwarded = {
            // Jobs that run while it waits for room must leave its note alone.
            let _level = Level::enter(self.node, self.slot, &header);
            let _open = Level::current().map(Level::open_to_all);
            parcels.into_iter().try_for_each(|parcel| self.forward(parcel, time))
        };
        self.leader.note_end(self.slot);
        self.send_receipts(&mut unit);
        forwarded.map(|()| time > 0)
    }

    /// Also returns the nanoseconds that the task took, or zero if it was not called.
    fn results_of(&self, unit: &mut Unit, header: &Header) -> (Option<Result<Few<Payload>>>, u64) {
        if let Some(failed) = unit.iter_mut().find(|parcel| parcel.content == Content::Error) {
            return (Some(Err(failure::decode(&mut failed.payload))), 0);
        }
        let is_absent = |parcel: &Parcel| match self.assignment.mode {
            Mode::JoinParts => parcel.position.parts.last().is_some_and(|part| part.count == 0),
            _ => parcel.content == Content::Nothing,
        };
        if unit.iter().any(is_absent) {
            return (None, 0);
        }
        let began = Instant::now();
        let mut results = executor::catch(|| {
            let _measured = self.node.measure(self.slot, self.task, unit[0].sender, header.call);
            let _level = Level::enter(self.node, self.slot, header);
            self.call(unit)
        });
        if let Some(timeout) =
            self.assignment.timeout.filter(|_| self.node.is_cancelled(self.slot, header.call))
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
            let values = unit.iter_mut().filter(|parcel| parcel.content == Content::Value);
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

    fn forward(&mut self, mut parcel: Parcel, time: u64) -> Result<()> {
        self.sent += 1;
        (parcel.sender, parcel.number, parcel.wants_receipt) = (self.node.id, self.sent, true);
        let next = self.wait_for_room(&mut parcel)?;
        if self.is_finished {
            return Ok(());
        }
        let urgency = if next.is_some() { Urgency::Silent } else { Urgency::Prompt };
        let record = self.message(verb::RECORD, time);
        parcel.send(&self.leader, record, urgency, |it| self.cannot_send(it))?;
        let Some(next) = next else {
            self.leader.wait_until_sent();
            return Ok(());
        };
        // The next stage may change the item's buffers, and its record must not overtake this one.
        self.leader.wait_until_delivered();
        parcel
            .send(&next, self.message(verb::PARCEL, 0), Urgency::Prompt, |it| self.cannot_send(it))
    }

    fn cannot_send(&self, error: Error) -> Error {
        error.during("cannot send its result").in_task(self.task.name()).on_worker(self.node.id)
    }

    /// Returns the worker that the parcel is for; none in the last stage, or once it is all over.
    fn wait_for_room(&mut self, parcel: &mut Parcel) -> Result<Option<Arc<Peer>>> {
        loop {
            if self.outflow.as_ref().is_some_and(Outflow::has_choice) {
                self.outflow
                    .iter()
                    .flat_map(|it| it.peers().iter())
                    .for_each(|peer| peer.pump_if_ready());
                self.read_mail()?;
            }
            let Some(outflow) = self.outflow.as_mut().filter(|_| !self.is_finished) else {
                return Ok(None);
            };
            if let Some(next) = outflow.address(parcel) {
                return Ok(Some(next));
            }
            self.node.wait_for(self.mailbox.news(outflow.peers().clone(), self.changes_seen));
            self.read_mail()?;
        }
    }
}

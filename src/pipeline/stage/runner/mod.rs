//! The loop of a stage's worker: it takes envelopes in, calls the task, and sends the results on.

mod state;

use std::collections::VecDeque;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use ringleader_shm::doorbell::Urgency;
use ringleader_shm::frame::{Frame, Payload};
use ringleader_shm::wait::{give_way, offer_cpu};

use super::assignment::{Assignment, Mode};
use super::calling::{Record, copy_exclusive_buffers};
use super::envelope::{Content, Envelope, has_plain_value};
use super::forwarder::Forwarder;
use super::frames::{Activity, EnvelopeId, command, mark, stage_header};
use super::intake::Intake;
use super::neighbours::Side;
use super::pacing::Pacer;
use super::position::Part;
use super::sampling::Sampler;
use crate::base::{Error, ErrorKind, Result};
use crate::executor::{Retirement, find_task};
use crate::protocol::call::Stop;
use crate::protocol::{failure, kind};
use crate::runtime::Node;
use crate::task::Task;
use crate::task::results::Results;

/// A checkpoint is taken early when the items since the last one hold this much.
const REPLAY_BYTES: usize = 64 << 20;
/// A worker that has had so many items in a row expects more, and sleeps until several have come.
const STREAK: u32 = 64;
/// How long a worker leaves its rings unread while a batch is far from full.
const BATCH_NAP: Duration = Duration::from_millis(1);

/// What has come of one call of the task, until all of it is sent.
#[derive(Default)]
struct Pending {
    /// How many of the intake's envelopes it was made of, or zero if nothing is pending.
    members: usize,
    error: Option<Error>,
    /// The next envelope's place among those that are made of them. Their count is zero if they had
    /// no value.
    part: Part,
    marks: u8,
    /// When a call that is timed has begun and ended.
    times: Option<(Instant, Instant)>,
}

/// The items since the latest checkpoint.
struct Replayable {
    checkpoint_every: u64,
    items: u64,
    bytes: usize,
}

impl Replayable {
    #[inline]
    fn is_full(&self) -> bool {
        self.items >= self.checkpoint_every || self.bytes >= REPLAY_BYTES
    }
}

pub(super) struct Runner<'a> {
    node: &'a Node,
    task: &'static Task,
    mode: Mode,
    /// Its task takes a `Vec` or a pair that is made of several envelopes.
    gathers: bool,
    timeout: Option<Duration>,
    intake: Intake,
    forwarder: Forwarder<'a>,
    item_record: Record<'a>,
    job_record: Record<'a>,
    sampler: Sampler,
    retirement: Retirement,
    replayable: Option<Replayable>,
    frames: Vec<Frame>,
    /// The leader's frames that must wait until no task is running.
    commands: VecDeque<Frame>,
    /// The items of a replay that are waiting for the rest of their batch.
    replayed: Vec<Payload>,
    replay_steps: u32,
    pending: Pending,
    results: Results,
    /// The envelopes that have come since it last waited for one.
    streak: u32,
    pacer: Pacer,
    has_begun: bool,
    saves_failures: bool,
    /// The pending error is with the leader, which saves its item.
    awaits_saving: bool,
    is_closing: bool,
    is_congested: bool,
    must_retire: bool,
    is_dismissed: bool,
}

/// Parts the frames at the start that are neighbours in one lane, and have small plain values, from the rest.
#[inline(always)]
fn split_off_plain(frames: &mut [Frame]) -> (&mut [Frame], &mut [Frame]) {
    let mut id = EnvelopeId::from_word(frames.first().map_or(0, |it| it.header.task));
    let is_plain = |Frame { header, payload }: &&Frame| {
        header.kind == kind::ENVELOPE
            && header.task == id.advance().to_word()
            && has_plain_value(header)
            && payload.is_plain()
    };
    frames.split_at_mut(frames.iter().take_while(is_plain).count())
}

fn unfit() -> Error {
    Error::invalid("its types do not fit this kind of stage")
}

/// Makes the argument of a task that joins, or takes a batch.
fn gather(task: &Task, values: Vec<Payload>) -> Result<Payload> {
    task.gather.ok_or_else(unfit)?(values)
}

#[inline(always)]
fn call(
    task: &Task,
    arguments: &mut Payload,
    is_replayable: bool,
    results: &mut Results,
) -> Result<()> {
    if is_replayable {
        copy_exclusive_buffers(arguments)?;
    }
    let outcome = task.staged.ok_or_else(unfit)?(arguments, results);
    arguments.clear();
    outcome
}

impl<'a> Runner<'a> {
    /// It uses two slots of the status block.
    pub fn new(node: &'a Node, assignment: Assignment, [items, jobs]: [usize; 2]) -> Result<Self> {
        let task = find_task(assignment.task)?;
        let forwarder = Forwarder::new(node, task, &assignment)?;
        let Assignment { incoming, timeout, checkpoint_every, .. } = assignment;
        let results =
            forwarder.new_results(matches!(incoming.mode, Mode::Filter | Mode::FanOut))?;
        node.local.state_epoch.store(forwarder.router.epoch, Relaxed);
        // The first checkpoint comes before any item, because init jobs may not give the same again.
        let replayable =
            checkpoint_every.map(|it| Replayable { checkpoint_every: it, items: it, bytes: 0 });
        Ok(Self {
            node,
            task,
            mode: incoming.mode,
            gathers: incoming.mode.joins() || incoming.batching.is_some(),
            timeout,
            intake: Intake::new(incoming),
            item_record: Record::new(node, &forwarder.neighbours.leader, items),
            job_record: Record::new(node, &forwarder.neighbours.leader, jobs),
            forwarder,
            sampler: Sampler::new(),
            retirement: Retirement::new(assignment.recycle_after, assignment.recycle_above)?,
            replayable,
            frames: Vec::new(),
            commands: VecDeque::new(),
            replayed: Vec::new(),
            replay_steps: 0,
            pending: Pending::default(),
            results,
            streak: 0,
            pacer: Pacer::default(),
            has_begun: false,
            saves_failures: assignment.saves_failures,
            awaits_saving: false,
            is_closing: false,
            is_congested: false,
            must_retire: false,
            is_dismissed: false,
        })
    }

    pub fn run(&mut self) -> Result<()> {
        while !self.is_dismissed {
            if self.forwarder.neighbours.is_outdated() {
                self.forwarder.refresh()?.into_iter().for_each(|lane| self.intake.report(lane));
            }
            self.send_credits();
            if self.awaits_saving {
                // No job may come between a call and its journal entry.
                self.wait(Side::Nobody)?;
                if !self.awaits_saving {
                    self.send_pending()?;
                }
            } else if let Some(command) = self.commands.pop_front() {
                self.obey(command)?;
            } else if !self.has_begun {
                self.wait(Side::Nobody)?;
            } else if self.pending.members > 0 {
                self.send_pending()?;
            } else if self
                .replayable
                .as_ref()
                .is_some_and(|it| it.is_full() || self.must_retire && it.items > 0)
            {
                self.take_checkpoint()?;
            } else if self.must_retire {
                return self.retire();
            } else {
                let is_closing = self.is_closing;
                match self.intake.next_unit(|deadline| is_closing || deadline <= Instant::now()) {
                    None => self.wait(Side::Senders)?,
                    // Its results are committed all at once, so it cannot stop between them.
                    Some(_) if self.replayable.is_some() && !self.forwarder.router.has_room() => {
                        self.wait(Side::Receivers)?;
                    }
                    Some(_) if self.work_on_plain_items()? => {}
                    Some(members) => self.work_on(members)?,
                }
            }
        }
        // One that was due to be recycled stays for its references, though its graph is over.
        if self.must_retire { self.retire() } else { Ok(()) }
    }

    /// Handles the frames that have come from one side. Returns how many there were.
    fn read(&mut self, side: Side) -> Result<usize> {
        self.forwarder.neighbours.take_frames(side, &mut self.frames);
        let (count, heap) = (self.frames.len(), self.node.endpoint.heap());
        let mut rest = &mut self.frames[..];
        loop {
            let plain;
            (plain, rest) = split_off_plain(rest);
            if let Some(first) = plain.first().map(|it| EnvelopeId::from_word(it.header.task)) {
                self.streak = self.streak.saturating_add(plain.len() as u32);
                self.intake.receive_plain(first, plain);
                continue;
            }
            let Some(Frame { header, payload }) = rest.split_off_first_mut() else { break };
            match (header.kind, header.flags) {
                // The leader sends it again to a worker that has descriptors to spare.
                (kind::ENVELOPE, _) if self.retirement.is_due_before_job(heap, payload) => {
                    self.must_retire = true;
                }
                (kind::ENVELOPE, _) => {
                    let id = EnvelopeId::from_word(header.task);
                    let received = self.intake.receive(id, |it| it.read(header, payload));
                    received.map_err(|it| it.during("cannot receive an item"))?;
                    self.streak = self.streak.saturating_add(1);
                }
                (_, command::CREDIT) => {
                    self.forwarder.router.credit(header.task as usize, header.call as u32);
                }
                (_, command::SAVE) => {
                    (self.pending.error, self.awaits_saving) =
                        (Some(failure::decode(payload)), false);
                }
                (_, command::CLOSE) => self.is_closing = true,
                (_, command::DISMISS) => self.is_dismissed = true,
                _ => self
                    .commands
                    .push_back(Frame { header: *header, payload: std::mem::take(payload) }),
            }
        }
        self.frames.clear();
        if self.intake.is_congested(self.is_congested) != self.is_congested {
            self.is_congested = !self.is_congested;
            let is_congested = self.is_congested.into();
            self.forwarder.tell(stage_header(
                command::CONGESTED,
                mark::ATTENTION,
                is_congested,
                0,
            ))?;
        }
        Ok(count)
    }

    #[inline(never)]
    fn wait(&mut self, side: Side) -> Result<()> {
        let is_for_items = matches!(side, Side::Senders);
        if is_for_items && self.pacer.should_lag() {
            self.forwarder.neighbours.end_batches();
            give_way(self.node.config.wait_policy);
        }
        let count = self.read(side)?;
        if is_for_items {
            self.pacer.note_read(count);
        }
        if count > 0 {
            self.sampler.note_arrival();
            return Ok(());
        }
        self.intake.report_balanced();
        self.send_credits();
        // The leader learns from the journal that a stage has finished.
        if self.is_closing && self.intake.ready.is_empty() {
            self.forwarder.announce()?;
        }
        let Side::Senders = side else { return self.forwarder.wait(side, 0, None) };
        let (streak, deadline) = (std::mem::take(&mut self.streak), self.intake.batch_deadline());
        if streak > 0 && self.intake.batch_room() > (4 * streak).max(STREAK) as usize {
            let nap = deadline.into_iter().chain([Instant::now() + BATCH_NAP]).min();
            self.forwarder.wait(Side::Nobody, 0, nap)?;
            // Timers that are close fire together, so a source has often just sent an item. A batch can wait
            // until that has passed two stages on this CPU.
            (0..2).for_each(|_| offer_cpu());
            return Ok(());
        }
        self.forwarder.wait(side, if streak >= STREAK { streak.min(1024) / 2 } else { 0 }, deadline)
    }

    #[inline(always)]
    fn send_credits(&mut self) {
        while let Some((at, lane, credits)) = self.intake.next_report() {
            let Some(sender) = &self.forwarder.neighbours.senders.holders[at] else { continue };
            let (marks, urgency) = if lane.is_attended {
                (mark::ATTENTION, Urgency::Urgent)
            } else {
                (0, Urgency::Prompt)
            };
            let header =
                stage_header(command::CREDIT, marks, credits.into(), lane.sender.lane.into());
            // A sender that cannot be linked to is about to be replaced, and its successor is told.
            let _ = self.node.send_stream(sender, &header, &Payload::default(), urgency);
        }
    }

    /// Works through a run of quick items, for as long as each has one small result for the one next
    /// worker. What is the same for all of them is looked at once. Returns whether there was any.
    #[inline(never)]
    fn work_on_plain_items(&mut self) -> Result<bool> {
        let Self { intake, results, forwarder, item_record: record, replayable, .. } = self;
        if self.gathers || self.mode == Mode::FanOut || self.timeout.is_some() {
            return Ok(false);
        }
        let most = self.sampler.untimed().min(forwarder.router.plain_room());
        let most = replayable.as_ref().map_or(most, |it| {
            most.min((it.checkpoint_every - it.items).min(most as u64) as usize)
        });
        let (task, heap, mut count, mut unusual) = (self.task, self.node.endpoint.heap(), 0, None);
        let inputs = intake.ready.front_mut().iter_mut().take(most);
        for input in inputs.take_while(|it| it.is_plain() && it.payload.is_plain()) {
            self.sampler.begin();
            if let Some(replayable) = replayable {
                (replayable.items, replayable.bytes) =
                    (replayable.items + 1, replayable.bytes + input.weight());
            }
            record.start(Activity::Item(input.id), false, false);
            let outcome = record.run(task, || call(task, &mut input.payload, false, results));
            let value = results.values.get(0);
            let Some(value) = value.filter(|it| outcome.is_ok() && it.is_plain()) else {
                unusual = Some(outcome);
                break;
            };
            forwarder.forward_plainly(input, value)?;
            results.values.drop_first();
            count += 1;
            if self.retirement.is_due_after_job(heap) {
                self.must_retire = true;
                break;
            }
        }
        intake.finish(count);
        let Some(outcome) = unusual else {
            record.end();
            return Ok(count > 0);
        };
        record.pause();
        (self.pending.members, self.pending.marks) = (1, mark::CALLED);
        self.pending.part = Part { index: 0, count: 1 };
        outcome.unwrap_or_else(|error| self.on_failure(error));
        Ok(true)
    }

    /// Calls the task on the first `members` envelopes of the intake, unless they have no value.
    #[inline(never)]
    fn work_on(&mut self, members: usize) -> Result<()> {
        let first = &self.intake.ready[0];
        let is_plain = !self.gathers && first.content == Content::Value && first.notes.is_none();
        (self.pending.members, self.pending.part, self.pending.marks) =
            (members, Part { index: 0, count: 1 }, 0);
        if is_plain || self.prepare()? {
            self.call_task();
        }
        if self.awaits_saving { Ok(()) } else { self.send_pending() }
    }

    /// Deals with all that is unusual about the envelopes. Returns whether the task is to be called.
    #[inline(never)]
    fn prepare(&mut self) -> Result<bool> {
        let (count, pending) = (self.pending.members, &mut self.pending);
        let members = || self.intake.ready.iter().take(count);
        let epoch =
            members().map(|it| it.notes().epoch).fold(self.forwarder.router.epoch, u32::max);
        self.forwarder.router.epoch = epoch;
        self.node.local.state_epoch.store(epoch, Relaxed);

        // The record names only the first.
        let others: Vec<EnvelopeId> = members().skip(1).map(|it| it.id).collect();
        self.forwarder.write_members(&others)?;
        if let Some(failed) = members().find(|it| it.content == Content::Error) {
            pending.error = Some(failed.error());
            pending.part = failed.notes().unsent.unwrap_or(pending.part);
            return Ok(false);
        }
        let has_value = match self.mode {
            Mode::JoinParts => {
                members().all(|it| it.position.parts.last().is_some_and(|it| it.count > 0))
            }
            Mode::JoinBranches => members().all(|it| it.content == Content::Value),
            _ => members().any(|it| it.content == Content::Value),
        };
        pending.part.count = has_value.into();
        Ok(has_value)
    }

    #[inline(always)]
    fn call_task(&mut self) {
        let Self { intake, results, pending, item_record: record, .. } = self;
        let ready = &mut intake.ready;
        if let Some(replayable) = &mut self.replayable {
            replayable.items += pending.members as u64;
            for member in ready.iter().take(pending.members) {
                replayable.bytes += member.weight();
                pending.marks |=
                    if member.payload.check().is_err() { mark::UNREPEATABLE } else { 0 };
            }
        }
        let began = self.sampler.begin();
        record.start(Activity::Item(ready[0].id), self.timeout.is_some(), began.is_some());
        let (task, is_replayable) = (self.task, self.replayable.is_some());
        let mut outcome = record.run(
            task,
            #[inline(always)]
            || match self.gathers {
                false => call(task, &mut ready[0].payload, is_replayable, results),
                true => {
                    let values = ready
                        .iter_mut()
                        .take(pending.members)
                        .filter(|it| it.content == Content::Value);
                    let values = values.map(|it| std::mem::take(&mut it.payload)).collect();
                    call(task, &mut gather(task, values)?, is_replayable, results)
                }
            },
        );
        record.pause();
        if let Some(began) = began {
            pending.times = Some((began, Instant::now()));
        }
        if let Some(timeout) = self.timeout.filter(|_| record.is_out_of_time()) {
            (outcome, pending.marks) = (Err(Stop::Timeout(timeout).error()), mark::UNREPEATABLE);
        }
        pending.marks |= mark::CALLED;
        match outcome {
            Ok(()) => pending.part.count = results.values.len().max(1) as u64,
            Err(error) => self.on_failure(error),
        }
    }

    #[cold]
    fn on_failure(&mut self, error: Error) {
        self.results.clear();
        // Memory may be short at one time and not at another.
        if error.kind() == ErrorKind::OutOfMemory {
            self.pending.marks |= mark::UNREPEATABLE;
        }
        self.pending.marks |= mark::FAILED;
        let error = self.forwarder.blame(error);
        if self.saves_failures && matches!(error.kind(), ErrorKind::Panicked | ErrorKind::TimedOut)
        {
            let first = self.intake.ready[0].id.to_word();
            let header = stage_header(command::SAVE, mark::ATTENTION, 0, first);
            let sent = self.forwarder.write(&header, &failure::encode(&error), Urgency::Urgent);
            self.awaits_saving = sent.is_ok();
        }
        self.pending.error = Some(error);
    }

    /// Sends envelopes while there is room.
    #[inline(always)]
    fn send_pending(&mut self) -> Result<()> {
        let Self { pending, forwarder, results, mode, .. } = self;
        let (input, keeps_positions) =
            (&self.intake.ready[0], forwarder.router.numbering.is_none());
        let has_output = !results.values.is_empty()
            || !forwarder.router.lanes.is_empty()
                && (pending.error.is_some()
                    || keeps_positions && input.content != Content::Elsewhere);
        if !has_output {
            let own_error = pending.error.take().filter(|_| pending.marks & mark::FAILED != 0);
            let marks = pending.marks | mark::COMMIT | mark::LAST;
            forwarder.write_finished(input.id, marks, own_error.as_ref())?;
            return self.finish_pending();
        }
        loop {
            if self.replayable.is_none() && !forwarder.router.has_room() {
                return self.wait(Side::Receivers);
            }
            let is_last = pending.part.index + 1 >= pending.part.count;
            let marks = match is_last {
                true => pending.marks | mark::COMMIT | mark::LAST,
                false if self.replayable.is_none() => mark::COMMIT,
                false => 0,
            };
            let place = |envelope: &mut Envelope<&mut Payload>| {
                if keeps_positions {
                    envelope.sequence = input.sequence;
                    envelope.position.set(&input.position);
                    match mode {
                        Mode::FanOut => envelope.position.parts.push(pending.part),
                        Mode::JoinParts => _ = envelope.position.parts.pop(),
                        _ => {}
                    }
                }
            };
            forwarder.forward(input.id, (results, pending.error.take()), place, marks)?;
            if is_last {
                return self.finish_pending();
            }
            pending.part.index += 1;
        }
    }

    #[inline(always)]
    fn finish_pending(&mut self) -> Result<()> {
        self.item_record.end();
        self.intake.finish(std::mem::take(&mut self.pending.members));
        if self.pending.marks & mark::CALLED == 0 {
            return if self.forwarder.must_announce(Instant::now()) {
                self.forwarder.announce()
            } else {
                Ok(())
            };
        }
        self.must_retire |= self.retirement.is_due_after_job(self.node.endpoint.heap());
        if let Some(replayable) = &mut self.replayable
            && self.pending.marks & mark::UNREPEATABLE != 0
        {
            replayable.bytes = REPLAY_BYTES;
        }
        if self.pending.times.is_some() { self.look_around() } else { Ok(()) }
    }

    /// What is done after each slow call, and now and then among quick ones.
    #[inline(never)]
    fn look_around(&mut self) -> Result<()> {
        let Some((began, now)) = self.pending.times.take() else { return Ok(()) };
        self.forwarder.send_sample(self.sampler.end(began, now), now)?;
        self.intake.report_balanced();
        self.read(Side::Receivers).map(drop)
    }

    /// Leaves the stage between two items. The leader has a copy of every envelope that waits here or
    /// is still to come, and sends those to the replacement, as it does after a death.
    fn retire(&self) -> Result<()> {
        self.forwarder.tell(stage_header(command::RETIRED, mark::ATTENTION, 0, 0))?;
        self.node.announce_retirement();
        Ok(())
    }
}

//! Sends a worker's results on, each after its journal entry.

use std::borrow::BorrowMut;
use std::collections::VecDeque;
use std::time::Instant;

use ringleader_shm::doorbell::Urgency;
use ringleader_shm::frame::{Header, INLINE_LIMIT, Payload};

use super::assignment::{Assignment, Delivery};
use super::envelope::{Content, Envelope};
use super::frames::{
    EnvelopeId, EnvelopeRange, LOOK_EVERY, NO_LANE, Sample, command, mark, stage_header,
};
use super::neighbours::{EAGER_LINKS, Neighbours, Side};
use super::router::{Lane, Router, Target, Targets};
use crate::base::{Error, Result, WorkerId};
use crate::protocol::{failure, kind};
use crate::runtime::Node;
use crate::task::Task;
use crate::task::results::Results;

/// The leader is asked to read the journal, and so to let go of what is finished, when new entries
/// hold this much.
const ANNOUNCE_BYTES: usize = 32 << 20;

pub(super) struct Forwarder<'a> {
    pub neighbours: Neighbours<'a>,
    pub router: Router,
    task: &'static Task,
    targets: Targets,
    /// Envelopes that must not go before their entries are committed.
    uncommitted: Vec<(Envelope, Targets)>,
    /// When it last wrote an entry, as far as that was timed.
    latest_entry: Option<Instant>,
    /// When it last asked the leader to read the journal, and the shared memory of the entries since.
    announced: Option<Instant>,
    unannounced_bytes: usize,
}

/// The mark and the urgency that a journal entry for this lane needs.
#[inline(always)]
fn urgency_of(lane: &Lane) -> (u8, Urgency) {
    match lane.plan.delivery {
        Delivery::Direct if lane.is_open => (0, Urgency::Silent),
        Delivery::Direct | Delivery::Attended => (mark::ATTENTION, Urgency::Urgent),
        Delivery::Awaited => (0, Urgency::Batchable),
    }
}

#[inline(always)]
fn entry_without_lane(input: EnvelopeId, marks: u8) -> Header {
    let task = u64::from(NO_LANE) << 48 | input.to_word();
    Header { kind: kind::JOURNAL, flags: 0, depth: marks, call: 0, task }
}

impl<'a> Forwarder<'a> {
    pub fn new(node: &'a Node, task: &'static Task, assignment: &Assignment) -> Result<Self> {
        if assignment.build.as_ref().is_some_and(|build| *build != crate::base::build::identity()) {
            return Err(Error::invalid(
                "the closure of `route_by` runs in the stage before, which must have the leader's build",
            ));
        }
        let router = Router::new(assignment.outgoing.clone());
        Ok(Self {
            neighbours: Neighbours::new(node, assignment)?,
            router,
            task,
            targets: Targets::new(),
            uncommitted: Vec::new(),
            latest_entry: None,
            announced: None,
            unannounced_bytes: 0,
        })
    }

    /// Where a task can put the results that it is to forward.
    pub fn new_results(&self, splits: bool) -> Result<Results> {
        let (discards, key_functions) =
            (self.router.lanes.is_empty(), self.router.key_functions()?);
        Ok(Results { splits, discards, key_functions, ..Results::default() })
    }

    /// Learns who is at the far ends of the lanes. Returns the incoming ones that have a new sender.
    pub fn refresh(&mut self) -> Result<Vec<usize>> {
        let [senders, receivers] = self.neighbours.refresh()?;
        for at in receivers {
            let holder = self.neighbours.receivers.holders[at].as_ref().map(|it| it.id);
            let lane = &mut self.router.lanes[at];
            lane.is_open = holder.is_some();
            if lane.plan.delivery == Delivery::Direct {
                let number = lane.plan.sent;
                self.redirect(EnvelopeId { lane: at as u16, number }, holder)?;
                // If it fails, so does the first item's frame, which the leader then sends.
                if let Some(receiver) = &self.neighbours.receivers.holders[at]
                    && self.router.lanes.len() <= EAGER_LINKS
                    && self.neighbours.node.ensure_link(receiver).is_ok()
                {
                    receiver.lock().prefault_stream();
                }
            }
        }
        Ok(senders)
    }

    fn redirect(&self, first: EnvelopeId, holder: Option<WorkerId>) -> Result<()> {
        let holder = holder.map_or(0, WorkerId::get);
        self.tell(stage_header(command::REDIRECT, mark::ATTENTION, holder, first.to_word()))
    }

    /// Sends the leader a frame, and waits until that would outlast this process.
    #[inline(always)]
    pub fn write(&self, header: &Header, payload: &Payload, urgency: Urgency) -> Result<()> {
        let Neighbours { node, leader, .. } = &self.neighbours;
        let urgency = if header.depth & mark::ATTENTION != 0 { Urgency::Urgent } else { urgency };
        if node.send_stream(leader, header, payload, urgency)? {
            node.wait_until_sent(leader, None);
        }
        Ok(())
    }

    /// The same for a frame that is only a header.
    pub fn tell(&self, header: Header) -> Result<()> {
        self.write(&header, &Payload::default(), Urgency::Silent)
    }

    /// Writes the journal entries that say which envelopes a call takes beside its first.
    pub fn write_members(&self, ids: &[EnvelopeId]) -> Result<()> {
        let runs: Vec<u64> = EnvelopeRange::all_of(ids).map(|it| it.0).collect();
        runs.chunks(INLINE_LIMIT / size_of::<EnvelopeRange>()).try_for_each(|runs| {
            let mut payload = Payload::default();
            payload.set_body(bytemuck::cast_slice(runs));
            self.write(&entry_without_lane(EnvelopeId::NONE, 0), &payload, Urgency::Silent)
        })
    }

    /// Writes the last journal entry of a call that has nothing to send.
    #[inline]
    pub fn write_finished(
        &self,
        input: EnvelopeId,
        marks: u8,
        error: Option<&Error>,
    ) -> Result<()> {
        let header = entry_without_lane(input, marks);
        let Some(error) = error else { return self.tell(header) };
        let header = Header { depth: marks | mark::ATTENTION, ..header };
        failure::send(error, |payload| self.write(&header, &payload, Urgency::Urgent))
    }

    /// Sends the next of the results, or else `error` or nothing, along each edge, whether or not there is
    /// room. It was made of `input`, and `place` gives it its position. Without `COMMIT` among the marks,
    /// it goes with the next one that has it.
    #[inline(always)]
    pub fn forward(
        &mut self,
        input: EnvelopeId,
        (results, error): (&mut Results, Option<Error>),
        place: impl FnOnce(&mut Envelope<&mut Payload>),
        marks: u8,
    ) -> Result<()> {
        let content = if results.values.is_empty() { Content::Nothing } else { Content::Value };
        if content == Content::Nothing {
            results.values.push();
        }
        let mut envelope = Envelope::new(&mut results.values[0], content);
        error.inspect(|error| envelope.set_error(error));
        place(&mut envelope);
        let sent = self.send(input, &mut envelope, &mut results.keys, marks);
        drop(envelope);
        results.values.drop_first();
        sent
    }

    /// Like [`Self::forward`] for a small value that is its input's only result, where the router has
    /// [room for that](Router::plain_room).
    #[inline(always)]
    pub fn forward_plainly(&mut self, input: &Envelope, value: &Payload) -> Result<()> {
        let ((sequence, call), id) =
            self.router.route_plainly((input.sequence, input.position.item));
        let (flags, lane) = (sequence << 3 | Content::Value as u16, &self.router.lanes[0]);
        let (attention, urgency) = urgency_of(lane);
        let depth = mark::COMMIT | mark::LAST | mark::CALLED | attention;
        self.write(
            &Header { kind: kind::JOURNAL, flags, depth, call, task: input.id.to_word() },
            value,
            urgency,
        )?;
        if let (Delivery::Direct, Some(holder)) =
            (lane.plan.delivery, &self.neighbours.receivers.holders[0])
        {
            let header = Header { kind: kind::ENVELOPE, flags, depth: 0, call, task: id.to_word() };
            if self.neighbours.node.send_stream(holder, &header, value, Urgency::Batchable).is_err()
            {
                self.redirect(EnvelopeId { lane: 0, ..id }, None)?;
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn send(
        &mut self,
        input: EnvelopeId,
        envelope: &mut Envelope<&mut Payload>,
        keys: &mut VecDeque<u64>,
        marks: u8,
    ) -> Result<()> {
        let is_value = envelope.content == Content::Value;
        self.unannounced_bytes += envelope.payload.shared_len();
        self.router.route(envelope, || keys.pop_front().filter(|_| is_value), &mut self.targets);
        for (at, target) in self.targets.iter().enumerate() {
            let marks = if at + 1 == self.targets.len() { marks } else { 0 };
            match target.is_bypassed {
                true => self.write_entry(input, target, &mut envelope.elsewhere(), marks)?,
                false => self.write_entry(input, target, envelope, marks)?,
            }
        }
        if marks & mark::COMMIT == 0 {
            let mut kept = Envelope::default();
            kept.copy(envelope, true);
            self.uncommitted.push((kept, self.targets.clone()));
            return Ok(());
        }
        if !self.uncommitted.is_empty() {
            for (mut earlier, targets) in std::mem::take(&mut self.uncommitted) {
                targets.iter().try_for_each(|target| self.deliver(target, &mut earlier))?;
            }
        }
        for target in &self.targets {
            self.deliver(target, envelope)?;
        }
        Ok(())
    }

    #[inline(always)]
    fn write_entry(
        &self,
        input: EnvelopeId,
        target: &Target,
        envelope: &mut Envelope<impl BorrowMut<Payload>>,
        marks: u8,
    ) -> Result<()> {
        let (mut attention, mut urgency) = (0, Urgency::Silent);
        // Entries are read in order, so only the last of a commit wakes the leader.
        for other in self.targets.iter().filter(|_| marks & mark::COMMIT != 0) {
            match urgency_of(&self.router.lanes[other.lane]) {
                (0, Urgency::Silent) => {}
                (0, more) => urgency = more,
                (more, _) => attention = more,
            }
        }
        if let Some(key) = target.key {
            envelope.notes.get_or_insert_default().key = key;
        }
        let task = (target.lane as u64) << 48 | input.to_word();
        let (node, leader) = (self.neighbours.node, &self.neighbours.leader);
        let (frame, urgency) = (
            (kind::JOURNAL, marks | attention, task),
            if attention == 0 { urgency } else { Urgency::Urgent },
        );
        let is_backlogged = match envelope.send((node, leader), frame, urgency) {
            Ok(is_backlogged) => is_backlogged,
            Err(error) => envelope.send_error(
                &self.blame(error.during("cannot send its result")),
                (node, leader),
                frame,
            )?,
        };
        if is_backlogged {
            node.wait_until_sent(leader, None);
        }
        Ok(())
    }

    /// Sends it straight to the next worker, unless the leader passes it on.
    #[inline(always)]
    fn deliver(
        &self,
        target: &Target,
        envelope: &mut Envelope<impl BorrowMut<Payload>>,
    ) -> Result<()> {
        let is_direct = self.router.lanes[target.lane].plan.delivery == Delivery::Direct;
        let (Some(holder), true) = (&self.neighbours.receivers.holders[target.lane], is_direct)
        else {
            return Ok(());
        };
        let (to, frame) =
            ((self.neighbours.node, holder), (kind::ENVELOPE, 0, target.id.to_word()));
        let sent = match target.is_bypassed {
            true => envelope.elsewhere().send(to, frame, Urgency::Batchable),
            false => envelope.send(to, frame, Urgency::Batchable),
        };
        if sent.is_err() {
            // The leader then sends this one, and those after it.
            self.redirect(EnvelopeId { lane: target.lane as u16, ..target.id }, None)?;
        }
        Ok(())
    }

    pub fn blame(&self, error: Error) -> Error {
        error.in_task(self.task.name()).on_worker(self.neighbours.node.id)
    }

    /// Whether to ask the leader now to read the new entries. It looks again by itself after it has found some,
    /// so while they keep coming its service thread need not be woken.
    pub fn must_announce(&mut self, now: Instant) -> bool {
        let is_first = self.latest_entry.replace(now).is_none_or(|it| now - it >= LOOK_EVERY / 2);
        // The leader stops looking when a link stalls, and this worker cannot see that.
        let is_overdue = self.announced.is_none_or(|it| now - it >= 10 * LOOK_EVERY);
        let is_due = is_first || is_overdue || self.unannounced_bytes >= ANNOUNCE_BYTES;
        if is_due {
            (self.announced, self.unannounced_bytes) = (Some(now), 0);
        }
        is_due
    }

    pub fn announce(&self) -> Result<()> {
        self.tell(stage_header(command::ANNOUNCE, mark::ATTENTION, 0, 0))
    }

    pub fn send_sample(&mut self, sample: Sample, now: Instant) -> Result<()> {
        let marks = if self.must_announce(now) { mark::ATTENTION } else { 0 };
        self.tell(sample.to_header(marks))
    }

    /// Waits for frames from one side, once all that this worker has sent will be seen.
    pub fn wait(&self, side: Side, wake_threshold: u32, until: Option<Instant>) -> Result<()> {
        self.neighbours.end_batches();
        self.neighbours.wait(side, wake_threshold, until)
    }
}

//! Sends a worker's results on, each after its journal entry.

use std::time::{Duration, Instant};

use ringleader_shm::doorbell::Urgency;
use ringleader_shm::frame::{Header, Payload};

use super::assignment::{Assignment, Delivery};
use super::envelope::{Content, Envelope};
use super::frames::{EnvelopeId, NO_LANE, command, mark, stage_header};
use super::neighbours::{Neighbours, Side};
use super::router::{Router, Target, Targets};
use crate::base::{Error, Result, WorkerId};
use crate::protocol::{compatibility, failure, kind};
use crate::runtime::Node;
use crate::task::Task;
use crate::task::results::Results;

/// The leader is asked to read the journal this long after an entry, so that it lets go of what is
/// finished, and its figures are current.
const ANNOUNCE_AFTER: Duration = Duration::from_millis(20);

pub(super) struct Forwarder<'a> {
    pub neighbours: Neighbours<'a>,
    pub router: Router,
    pub results: Results,
    task: &'static Task,
    targets: Targets,
    /// Envelopes that must not go before their entries are committed.
    uncommitted: Vec<(Envelope, Targets)>,
    /// When the entries that the leader has not been told of will have waited long enough.
    pub announcement: Option<Instant>,
}

impl<'a> Forwarder<'a> {
    pub fn new(node: &'a Node, task: &'static Task, assignment: &Assignment) -> Result<Self> {
        if assignment.build.as_ref().is_some_and(|build| *build != compatibility::build()) {
            return Err(Error::invalid(
                "the closure of `route_by` runs in the stage before, which must have the leader's build",
            ));
        }
        let router = Router::new(assignment.outgoing.clone());
        let results = Results {
            discards: router.lanes.is_empty(),
            key_functions: router.key_functions()?,
            ..Results::default()
        };
        Ok(Self {
            neighbours: Neighbours::new(node, assignment)?,
            router,
            results,
            task,
            targets: Targets::new(),
            uncommitted: Vec::new(),
            announcement: None,
        })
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

    /// Writes a journal entry that has no envelope: `count` envelopes from `first` on are taken.
    #[inline]
    pub fn write_taken(
        &self,
        (first, count): (EnvelopeId, u64),
        marks: u8,
        error: Option<&Error>,
    ) -> Result<()> {
        let task = u64::from(NO_LANE) << 48 | first.to_word();
        let header = Header { kind: kind::JOURNAL, flags: 0, depth: marks, call: count, task };
        let Some(error) = error else { return self.tell(header) };
        let header = Header { depth: marks | mark::ATTENTION, ..header };
        self.write(&header, &failure::encode(error), Urgency::Urgent)
            .or_else(|_| self.write(&header, &failure::encode_short(error), Urgency::Urgent))
    }

    /// Sends an envelope that was made of `input` along each edge, whether or not there is room.
    /// Without `COMMIT` among the marks, it goes with the next one that has it.
    #[inline(always)]
    pub fn forward(&mut self, input: EnvelopeId, envelope: &mut Envelope, marks: u8) -> Result<()> {
        let (keys, is_value) = (&mut self.results.keys, envelope.content == Content::Value);
        self.router.route(envelope, || keys.pop_front().filter(|_| is_value), &mut self.targets);
        for (at, target) in self.targets.iter().enumerate() {
            let marks = if at + 1 == self.targets.len() { marks } else { 0 };
            match target.is_bypassed {
                true => self.write_entry(input, target, &mut envelope.elsewhere(), marks)?,
                false => self.write_entry(input, target, envelope, marks)?,
            }
        }
        if marks & mark::COMMIT == 0 {
            self.uncommitted.push((std::mem::take(envelope), self.targets.clone()));
            return Ok(());
        }
        if !self.uncommitted.is_empty() {
            for (mut earlier, targets) in std::mem::take(&mut self.uncommitted) {
                targets.iter().try_for_each(|target| self.deliver(target, &mut earlier))?;
            }
        }
        self.targets.iter().try_for_each(|target| self.deliver(target, envelope))
    }

    #[inline(always)]
    fn write_entry(
        &self,
        input: EnvelopeId,
        target: &Target,
        envelope: &mut Envelope,
        marks: u8,
    ) -> Result<()> {
        let (mut attention, mut urgency) = (0, Urgency::Silent);
        // Entries are read in order, so only the last of a commit wakes the leader.
        for other in self.targets.iter().filter(|_| marks & mark::COMMIT != 0) {
            let lane = &self.router.lanes[other.lane];
            match lane.plan.delivery {
                Delivery::Direct if lane.is_open => {}
                Delivery::Direct | Delivery::Attended => attention = mark::ATTENTION,
                Delivery::Awaited => urgency = Urgency::Batchable,
            }
        }
        if let Some(key) = target.key {
            envelope.notes.get_or_insert_default().key = key;
        }
        let task = (target.lane as u64) << 48 | input.to_word();
        envelope.send(
            Header { kind: kind::JOURNAL, depth: marks | attention, task, ..Header::default() },
            #[inline(always)]
            |header, payload| self.write(header, payload, urgency),
            |error| self.blame(error.during("cannot send its result")),
        )
    }

    /// Sends it straight to the next worker, unless the leader passes it on.
    #[inline(always)]
    fn deliver(&self, target: &Target, envelope: &mut Envelope) -> Result<()> {
        let is_direct = self.router.lanes[target.lane].plan.delivery == Delivery::Direct;
        let (Some(holder), true) = (&self.neighbours.receivers.holders[target.lane], is_direct)
        else {
            return Ok(());
        };
        let header =
            Header { kind: kind::ENVELOPE, task: target.id.to_word(), ..Header::default() };
        let send = |header: &Header, payload: &Payload| {
            self.neighbours.node.send_stream(holder, header, payload, Urgency::Batchable)
        };
        let sent = match target.is_bypassed {
            true => envelope.elsewhere().send_as_is(header, send),
            false => envelope.send_as_is(header, send),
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

    /// Notes that there are new entries. Returns the mark for the next frame to the leader.
    pub fn note_entries(&mut self, now: Instant) -> u8 {
        let is_due = *self.announcement.get_or_insert(now + ANNOUNCE_AFTER) <= now;
        if is_due {
            self.announcement = None;
        }
        if is_due { mark::ATTENTION } else { 0 }
    }

    /// Asks the leader to read the journal.
    pub fn announce(&mut self) -> Result<()> {
        self.announcement = None;
        self.tell(stage_header(command::ANNOUNCE, mark::ATTENTION, 0, 0))
    }

    /// Waits for frames from one side, once all that this worker has sent will be seen.
    pub fn wait(&mut self, side: Side, wake_threshold: u32, until: Option<Instant>) -> Result<()> {
        self.neighbours.end_batches();
        let deadline = until.into_iter().chain(self.announcement).min();
        self.neighbours.wait(side, wake_threshold, deadline)?;
        match self.announcement {
            Some(due) if due <= Instant::now() => self.announce(),
            _ => Ok(()),
        }
    }
}

//! All that the leader knows of a running graph. It is told of entries and deaths, and says what must
//! be sent.

use std::collections::BTreeMap;
use std::time::Duration;

use ringleader_shm::frame::{Frame, Header, Payload};

use super::figures::Figures;
use super::lanes::Lane;
use super::layout::{Kind, Layout};
use super::ports::Port;
use super::recovery::{Recovery, Step};
use super::stage::assignment::{Incoming, IncomingLane, Outgoing, OutgoingLane};
use super::stage::envelope::{Content, Envelope, has_plain_value};
use super::stage::frames::{EnvelopeId, EnvelopeRange, NO_LANE, Sample, command, is_after, mark};
use super::stage::router::Targets;
use super::stage_plan::Purpose;
use super::window::Window;
use crate::base::{Error, Result, WorkerId};
use crate::protocol::call::Stop;
use crate::protocol::completions::Outcome;
use crate::protocol::{failure, kind};

pub(super) struct Journal {
    pub layout: Layout,
    pub lanes: Vec<Lane>,
    /// These two have an element for each instance.
    pub ports: Vec<Option<Port>>,
    pub recoveries: Vec<Recovery>,
    /// One for each vertex.
    pub figures: Vec<Figures>,
    /// For each vertex: it must send nothing new, because a later one is congested.
    pub paused: Vec<bool>,
    /// A port has become congested, or is so no longer.
    pub is_congestion_changed: bool,
    /// The instances that are inputs.
    pub inputs: Vec<usize>,
    /// Only a pipeline has one.
    pub window: Option<Window>,
    /// How many envelopes the lanes hold.
    pub unfinished: usize,
    /// Counts the times that a stage has lost its state.
    pub epoch: u32,
    /// The results of the applied jobs that a thread waits for, by number and then by worker.
    pub job_results: BTreeMap<u32, Vec<Option<Outcome>>>,
    pub finish_errors: Vec<Error>,
    /// New errors that no output shows.
    pub errors: Vec<Error>,
    /// The lanes for which the leader has envelopes to send.
    pub to_deliver: Vec<usize>,
    /// The lanes whose senders are workers, and must be told of their credit.
    pub to_credit: Vec<usize>,
    /// The ports that have something to do.
    pub active_ports: Vec<usize>,
    pub targets: Targets,
}

#[cold]
fn malformed() -> Error {
    Error::invalid("cannot keep track of an item: a worker's journal names one that is not there")
}

impl Journal {
    pub fn new(layout: Layout) -> Self {
        let recovery = |instance| Recovery::new(layout.vertex_of(instance).sequences);
        let mut journal = Self {
            lanes: layout.lanes.iter().map(|_| Lane::default()).collect(),
            ports: Vec::new(),
            recoveries: (0..layout.instances.len()).map(recovery).collect(),
            figures: layout.vertices.iter().map(|_| Figures::default()).collect(),
            paused: vec![false; layout.vertices.len()],
            is_congestion_changed: false,
            inputs: layout
                .vertices
                .iter()
                .filter(|it| matches!(it.kind, Kind::Input { .. }))
                .map(|it| it.instances.start)
                .collect(),
            window: layout.is_pipeline.then(|| Window::new(layout.window())),
            layout,
            unfinished: 0,
            epoch: 0,
            job_results: BTreeMap::new(),
            finish_errors: Vec::new(),
            errors: Vec::new(),
            to_deliver: Vec::new(),
            to_credit: Vec::new(),
            active_ports: Vec::new(),
            targets: Targets::new(),
        };
        let port = |at| {
            let vertex = journal.layout.vertex_of(at);
            let new = || Port::new(journal.incoming(at), journal.outgoing(at), vertex.keep());
            vertex.stage().is_none().then(new)
        };
        journal.ports = (0..journal.recoveries.len()).map(port).collect();
        journal
    }

    /// The lanes into an instance, for one that begins now.
    pub fn incoming(&self, instance: usize) -> Incoming {
        let (layout, vertex) = (&self.layout, self.layout.vertex_of(instance));
        let lane =
            |&at: &usize| IncomingLane { next: self.lanes[at].first, ..layout.lanes[at].incoming };
        Incoming {
            lanes: layout.instances[instance].incoming.iter().map(lane).collect(),
            turns: self.recoveries[instance].turns.clone(),
            mode: vertex.mode(),
            batching: vertex.stage().and_then(|it| it.batching),
        }
    }

    /// The same for the lanes out of it.
    pub fn outgoing(&self, instance: usize) -> Outgoing {
        let (layout, vertex) = (&self.layout, self.layout.vertex_of(instance));
        let lane = |&at: &usize| {
            let (sent, credited) = (self.lanes[at].sent, self.lanes[at].credit());
            OutgoingLane { sent, credited, ..layout.lanes[at].outgoing }
        };
        let (recovery, sequence) = (&self.recoveries[instance], instance - vertex.instances.start);
        Outgoing {
            branches: vertex.branches.clone(),
            lanes: layout.instances[instance].outgoing.iter().map(lane).collect(),
            numbering: vertex.renumbers.then_some((sequence as u16, recovery.next_item)),
            epoch: recovery.epoch,
        }
    }

    #[inline]
    pub fn port(&mut self, instance: usize) -> &mut Port {
        self.ports[instance].as_mut().expect("only the leader's instances are asked for")
    }

    /// The lane of an instance that its frames give this number.
    #[inline(always)]
    fn lane_of(lanes: &[usize], number: u16) -> Result<usize> {
        lanes.get(usize::from(number)).copied().ok_or_else(malformed)
    }

    pub fn unfinished(&mut self, instance: usize, id: EnvelopeId) -> Option<&mut Envelope> {
        let lane = Self::lane_of(&self.layout.instances[instance].incoming, id.lane).ok()?;
        self.lanes[lane].unfinished(id.number)
    }

    /// Enters the run of entries at the start of `frames` that each make one plain value of the oldest
    /// envelope in one lane, for one other lane. Returns how many those are.
    #[inline(never)]
    pub fn enter_plain(&mut self, instance: usize, frames: &mut [Frame]) -> usize {
        const MARKS: u8 = mark::COMMIT | mark::LAST | mark::CALLED;
        let (layout, recovery) = (&self.layout, &mut self.recoveries[instance]);
        let (place, lanes) =
            (&layout.instances[instance], frames.first().map_or(0, |it| it.header.task >> 32));
        let ends = (
            place.incoming.get(usize::from(lanes as u16)),
            place.outgoing.get((lanes >> 16) as usize),
        );
        let ((Some(&from), Some(&to)), Some(stage)) = (ends, layout.stage_of(instance)) else {
            return 0;
        };
        let Ok([incoming, outgoing]) = self.lanes.get_disjoint_mut([from, to]) else { return 0 };
        let (plan, is_open) = (
            &layout.lanes[to],
            !(recovery.open.taken.is_empty() && recovery.open.uncommitted.is_empty()),
        );
        if layout.lanes[from].incoming.is_sorted
            || is_open
            || recovery.open.latest_part.is_some()
            || !recovery.interrupted.is_empty()
        {
            return 0;
        }
        let mut id = EnvelopeId { lane: lanes as u16, number: incoming.first };
        let is_plain = |(Frame { header, .. }, input): &(&Frame, &Envelope)| {
            header.kind == kind::JOURNAL
                && header.depth & !mark::ATTENTION == MARKS
                && header.task == lanes << 32 | u64::from(id.advance().number)
                && has_plain_value(header)
                && input.is_plain()
        };
        let count = frames.iter().zip(incoming.oldest()).take_while(is_plain).count();
        let frames = &mut frames[..count];
        let Some(last) = frames.last() else { return 0 };
        recovery.next_item = last.header.call.wrapping_add(1);
        self.figures[place.vertex].finished += count as u64;
        if stage.checkpoint_every.is_some() {
            let (epoch, marks) = (recovery.epoch, mark::LAST | mark::CALLED);
            incoming.finish_oldest(count, |input| {
                let payload = std::mem::take(&mut input.payload);
                recovery.steps.push(Step::Item { payload, epoch, marks });
            });
        } else {
            incoming.finish_oldest(count, |_| {});
        }
        if let Some(port) = &mut self.ports[plan.receiver] {
            let first = EnvelopeId { lane: plan.at_receiver, number: outgoing.sent };
            let is_output = matches!(layout.vertex_of(plan.receiver).kind, Kind::Output { .. });
            if !(is_output && port.collect_plain(first, frames, self.window.as_mut())) {
                port.intake.receive_plain(first, frames);
            }
            outgoing.sent = outgoing.sent.wrapping_add(count as u32);
            self.unfinished -= count;
            self.activate(plan.receiver);
        } else if outgoing.push_plain(plan.at_receiver, frames) {
            self.list_for_delivery(to);
        }
        count
    }

    /// Enters a worker's journal entry. Those that it was made of must have been entered.
    #[inline(never)]
    pub fn enter(&mut self, instance: usize, header: &Header, payload: &mut Payload) -> Result<()> {
        let (lane, input) = ((header.task >> 48) as u16, EnvelopeId::from_word(header.task));
        let (marks, recovery) = (header.depth, &mut self.recoveries[instance]);
        if lane != NO_LANE {
            let lane = Self::lane_of(&self.layout.instances[instance].outgoing, lane)?;
            let mut read = |envelope: &mut Envelope| {
                envelope
                    .read(header, payload)
                    .map_err(|it| it.during("cannot keep track of an item"))
            };
            if marks & mark::COMMIT == 0 {
                let mut envelope = Envelope::default();
                return read(&mut envelope)
                    .map(|()| recovery.open.uncommitted.push((lane, envelope)));
            }
            recovery.next_item = header.call.wrapping_add(1);
            if !recovery.open.uncommitted.is_empty() {
                self.commit(instance)?;
            }
            let mut part = None;
            self.push(
                lane,
                #[inline(always)]
                |envelope| read(envelope).map(|()| part = envelope.position.parts.last().copied()),
            )?;
            if marks & mark::LAST == 0 {
                self.recoveries[instance].open.latest_part = part.map(|part| (input, part));
            }
        } else if marks & mark::COMMIT == 0 {
            let runs = payload.body().as_chunks().0.iter();
            recovery.open.taken.extend(runs.map(|it| EnvelopeRange(u64::from_ne_bytes(*it))));
        } else if marks & mark::FAILED != 0 {
            self.errors.push(failure::decode(payload));
        }
        if marks & mark::LAST == 0 { Ok(()) } else { self.finish_call(instance, input, marks) }
    }

    /// Enters what a worker says of its lanes, or a part of its checkpoint. Other commands do nothing.
    #[inline]
    pub fn enter_command(
        &mut self,
        instance: usize,
        header: &Header,
        payload: &mut Payload,
    ) -> Result<()> {
        let place = &self.layout.instances[instance];
        match header.flags {
            command::CREDIT => {
                self.credit(Self::lane_of(&place.incoming, header.task as u16)?, header.call as u32)
            }
            command::REDIRECT => {
                let first = EnvelopeId::from_word(header.task);
                let at = Self::lane_of(&place.outgoing, first.lane)?;
                self.lanes[at].direct_to = Some(WorkerId(header.call)).filter(|_| header.call != 0);
                self.lanes[at].resend_from(first.number);
                self.list_for_delivery(at);
            }
            command::CHECKPOINT => {
                payload.check().map_err(|it| Error::from(it).during("cannot keep a checkpoint"))?;
                let items = self.layout.stage_of(instance).and_then(|it| it.checkpoint_every);
                let (recovery, is_last) =
                    (&mut self.recoveries[instance], header.depth & mark::LAST != 0);
                recovery.add_to_checkpoint(header.task, std::mem::take(payload), is_last);
                recovery.reserve_steps(items.unwrap_or(0));
            }
            _ => {}
        }
        Ok(())
    }

    #[inline(never)]
    fn commit(&mut self, instance: usize) -> Result<()> {
        let mut earlier = std::mem::take(&mut self.recoveries[instance].open.uncommitted);
        for (lane, envelope) in earlier.drain(..) {
            self.push(lane, |blank| {
                *blank = envelope;
                Ok(())
            })?;
        }
        self.recoveries[instance].open.uncommitted = earlier;
        Ok(())
    }

    /// Adds an envelope to a lane. `fill` writes it into a blank one.
    #[inline(always)]
    pub fn push(
        &mut self,
        at: usize,
        fill: impl FnOnce(&mut Envelope) -> Result<()>,
    ) -> Result<()> {
        let (plan, lane) = (&self.layout.lanes[at], &mut self.lanes[at]);
        if let Some(port) = &mut self.ports[plan.receiver] {
            port.intake.receive(EnvelopeId { lane: plan.at_receiver, number: lane.sent }, fill)?;
            lane.sent = lane.sent.wrapping_add(1);
            self.activate(plan.receiver);
            return Ok(());
        }
        self.unfinished += 1;
        if lane.push(plan.at_receiver, fill)? {
            self.list_for_delivery(at);
        }
        Ok(())
    }

    #[inline(always)]
    pub fn list_for_delivery(&mut self, lane: usize) {
        if !std::mem::replace(&mut self.lanes[lane].is_listed, true) {
            self.to_deliver.push(lane);
        }
    }

    #[inline(always)]
    fn finish_call(&mut self, instance: usize, input: EnvelopeId, marks: u8) -> Result<()> {
        let (figures, recovery) = (
            &mut self.figures[self.layout.instances[instance].vertex],
            &mut self.recoveries[instance],
        );
        figures.finished += u64::from(marks & mark::CALLED != 0);
        figures.failed += u64::from(marks & mark::FAILED != 0);
        recovery.open.latest_part = None;
        if input.lane == NO_LANE {
            recovery.death = None;
            if marks & mark::CALLED != 0 {
                (recovery.yielded, recovery.setbacks) = (recovery.yielded + 1, 0);
            }
            return Ok(());
        } else if recovery.open.taken.is_empty() {
            return self.finish(instance, input, marks);
        }
        let call = std::mem::take(&mut recovery.open);
        let mut members = call.members(input).peekable();
        while let Some(id) = members.next() {
            self.finish(
                instance,
                id,
                if members.peek().is_some() { marks & !mark::LAST } else { marks },
            )?;
        }
        Ok(())
    }

    /// Lets go of an envelope that a worker has finished, or keeps it for a replay.
    #[inline(always)]
    fn finish(&mut self, instance: usize, id: EnvelopeId, marks: u8) -> Result<()> {
        let at = Self::lane_of(&self.layout.instances[instance].incoming, id.lane)?;
        let (lane, recovery) = (&mut self.lanes[at], &mut self.recoveries[instance]);
        let (stage, envelope) =
            self.layout.stage_of(instance).zip(lane.unfinished(id.number)).ok_or_else(malformed)?;
        let plan = &self.layout.lanes[at].incoming;
        recovery.epoch = recovery.epoch.max(envelope.notes().epoch);
        let sequence = usize::from(plan.first_sequence.wrapping_add(envelope.sequence));
        if plan.is_sorted
            && let Some(turn) = recovery.turns.get_mut(sequence)
        {
            *turn = stage.mode.input_of(&envelope.position).successor();
        }
        let is_repeatable = marks & (mark::CALLED | mark::UNREPEATABLE) == mark::CALLED;
        if is_repeatable && stage.checkpoint_every.is_some() {
            let has_value = if envelope.content == Content::Value { mark::CALLED } else { 0 };
            let (payload, epoch) = (std::mem::take(&mut envelope.payload), recovery.epoch);
            let marks = marks & (mark::LAST | mark::FAILED) | has_value;
            recovery.steps.push(Step::Item { payload, epoch, marks });
        } else if envelope.content == Content::Error && stage.purpose == Purpose::Sink {
            self.errors.push(envelope.error());
        }
        if !recovery.interrupted.is_empty() {
            recovery.interrupted.retain(|it| *it != id);
        }
        lane.finish(id.number);
        self.unfinished -= 1;
        Ok(())
    }

    pub fn add_sample(&mut self, instance: usize, sample: Sample, now: Duration) {
        self.figures[self.layout.instances[instance].vertex].add(sample, now);
    }

    /// A lane's receiver has given credit, which its sender has not heard of.
    #[inline]
    pub fn credit(&mut self, at: usize, credits: u32) {
        let (plan, lane) = (&self.layout.lanes[at], &mut self.lanes[at]);
        if is_after(credits, lane.credited) {
            lane.credited = credits;
        }
        match &mut self.ports[plan.sender] {
            Some(port) => {
                port.router.credit(plan.at_sender.into(), credits);
                self.activate(plan.sender);
            }
            None => self.to_credit.push(at),
        }
    }

    /// Has the next [`Journal::run_ports`] look at a port.
    #[inline(always)]
    pub fn activate(&mut self, instance: usize) {
        if !std::mem::replace(&mut self.port(instance).is_listed, true) {
            self.active_ports.push(instance);
        }
    }

    /// A worker has run the first of its jobs.
    pub fn finish_job(&mut self, instance: usize, marks: u8, outcome: Outcome) {
        let Some(stage) = self.layout.stage_of(instance) else { return };
        let Some(order) = self.recoveries[instance].orders.pop_front() else { return };
        let is_unrepeatable = marks & mark::UNREPEATABLE != 0;
        let is_replayed = stage.checkpoint_every.is_some() && !is_unrepeatable;
        self.recoveries[instance].add_job(&order, outcome.is_err(), is_replayed);
        let nth = instance - self.layout.vertex_of(instance).instances.start;
        match (outcome.map_err(|it| it.in_task(order.job.task.name())), order.is_finish) {
            (Err(error), true) => self.finish_errors.push(error),
            (outcome, _) => {
                self.job_results
                    .get_mut(&order.number)
                    .into_iter()
                    .zip([outcome])
                    .for_each(|(all, it)| all[nth] = Some(it));
            }
        }
    }

    /// The error of a job that has returned when it was told that its time was up.
    pub fn timeout_of_job(&self, instance: usize) -> Option<Error> {
        let order = self.recoveries[instance].orders.front()?;
        Some(Stop::Timeout(order.job.options.timeout?).error())
    }
}

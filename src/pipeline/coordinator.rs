//! The leader's part in a running graph: it reads the workers' frames into the journal, and sends
//! what the journal asks for.

use std::sync::Arc;
use std::task::Waker;
use std::time::Instant;

use ringleader_shm::doorbell::Urgency;
use ringleader_shm::frame::{Frame, Header, Payload};

use super::closing::{Phase, next_phase};
use super::journal::Journal;
use super::layout::{Kind, Layout};
use super::recovery::Order;
use super::saving::{FailedItem, Saving};
use super::stage::assignment::{Delivery, Mode};
use super::stage::frames::{EnvelopeId, Sample, command, mark, stage_header};
use super::status::Times;
use super::workers::StageWorkers;
use crate::base::{Error, ErrorKind, Result};
use crate::connection::Connections;
use crate::protocol::completions::CallId;
use crate::protocol::{failure, kind};
use crate::runtime::Node;
use crate::task::EncodedJob;

/// The most errors that wait to be taken. Later ones are only counted.
const MAX_ERRORS: usize = 1024;

pub(super) struct Coordinator {
    node: Arc<Node>,
    pub journal: Journal,
    pub workers: StageWorkers,
    /// For each vertex.
    pub phases: Vec<Phase>,
    /// An input or a source has ended, so others may.
    pub is_closing: bool,
    /// For each instance: its frames that have been read.
    frames: Vec<Vec<Frame>>,
    /// For each instance in the leader: whose frames a thread that waits there must read.
    pub watched: Vec<Connections>,
    /// How many frames have been read since a thread last had to wait.
    pub streak: usize,
    /// The instances that may have been left asleep until more envelopes come.
    batching: Vec<usize>,
    /// Entries have been read since the latest look was scheduled, so more may follow unannounced.
    pub has_recent_news: bool,
    /// Some worker may be sending to one that is dead, and waking nobody.
    pub has_stale_lanes: bool,
    /// When the sources that have been told to stop are killed.
    stop_deadline: Option<Instant>,
    next_job: u32,
    saving: Saving,
    /// Those that no output shows, until the user takes them.
    pub errors: Vec<Error>,
    pub are_finish_errors_seen: bool,
    pub times: Times,
}

impl Coordinator {
    pub fn new(node: &Arc<Node>, layout: Layout, attendant: Waker) -> Self {
        let (instances, started) = (&layout.instances, Instant::now());
        let assigned = instances.iter().map(|_| None).collect();
        let has_source = layout.stages().any(|it| it.1.mode == Mode::Source);
        Self {
            node: node.clone(),
            workers: StageWorkers {
                assigned,
                retired: <_>::default(),
                ends: <_>::default(),
                attendant,
            },
            phases: vec![Phase::Open; layout.vertices.len()],
            is_closing: false,
            frames: instances.iter().map(|_| Vec::new()).collect(),
            watched: vec![Connections::default(); instances.len()],
            streak: 0,
            has_recent_news: false,
            has_stale_lanes: false,
            stop_deadline: None,
            next_job: 0,
            saving: Saving::default(),
            errors: Vec::new(),
            are_finish_errors_seen: false,
            batching: Vec::new(),
            times: Times { started, began: has_source.then_some(started), ended: None },
            journal: Journal::new(layout),
        }
    }

    /// Reads the journal entries, and acts on deaths. Returns whether there was anything, and whether
    /// a worker has left.
    pub fn catch_up(&mut self) -> Result<(bool, bool)> {
        // From the back, so that for each entry the one that led to it is read too.
        let (mut has_news, mut dead) = (false, Vec::new());
        for (instance, worker) in self.workers.assigned.iter().enumerate().rev() {
            let Some(peer) = worker.as_ref().map(|it| &it.peer) else { continue };
            // First, so that the ring of one that is dead is read to its end.
            let is_dead = !peer.is_alive();
            dead.extend(is_dead.then_some(instance));
            if has_news || is_dead || peer.has_frames() || peer.has_stream_frames() {
                self.node.take_stream(peer, &mut self.frames[instance]);
                has_news |= is_dead || !self.frames[instance].is_empty();
            }
        }
        self.has_recent_news |= has_news;
        let mut has_left = false;
        for instance in 0..if has_news { self.frames.len() } else { 0 } {
            has_left |= !self.frames[instance].is_empty() && self.handle_frames(instance)?;
        }
        for &instance in &dead {
            self.handle_death(instance)?;
        }
        while let Some(item) = self.saving.take_done() {
            has_left |= self.workers.assigned[item.instance].is_none();
            has_news = true;
            self.handle_saved(item)?;
        }
        Ok((has_news, has_left || !dead.is_empty()))
    }

    fn handle_saved(
        &mut self,
        FailedItem { instance, first, survivor, error }: FailedItem,
    ) -> Result<()> {
        let Some(survivor) = survivor else {
            self.journal.report_failure(instance, first, error);
            return Ok(());
        };
        let mut worker = self.workers.assigned[instance].iter().filter(|it| it.peer.id == survivor);
        let header = stage_header(command::SAVE, 0, 0, 0);
        worker.try_for_each(|it| failure::send(&error, |why| it.send(&self.node, header, &why)))
    }

    /// Returns whether the worker has left.
    fn handle_frames(&mut self, instance: usize) -> Result<bool> {
        let (mut frames, now) = (std::mem::take(&mut self.frames[instance]), Instant::now());
        self.workers.assigned[instance].iter_mut().for_each(|it| it.heard = now);
        self.streak += frames.len();
        let mut rest = &mut frames[..];
        while let [first, ..] = rest {
            let plain = if first.header.kind == kind::JOURNAL {
                self.journal.enter_plain(instance, rest)
            } else {
                0
            };
            let Some((Frame { header, payload }, later)) =
                std::mem::take(&mut rest)[plain..].split_first_mut()
            else {
                break;
            };
            rest = later;
            match header.kind {
                kind::JOURNAL => self.journal.enter(instance, header, payload)?,
                _ => self.handle_command(instance, header, payload, now)?,
            }
        }
        frames.clear();
        self.frames[instance] = frames;
        Ok(self.workers.assigned[instance].is_none())
    }

    fn handle_command(
        &mut self,
        instance: usize,
        header: &Header,
        payload: &mut Payload,
        now: Instant,
    ) -> Result<()> {
        let (journal, Some(worker)) = (&mut self.journal, &mut self.workers.assigned[instance])
        else {
            return Ok(());
        };
        let place = &journal.layout.instances[instance];
        match header.flags {
            command::SAMPLE => {
                journal.add_sample(instance, Sample::of(header), now - self.times.started)
            }
            command::APPLIED => {
                let timeout = journal
                    .timeout_of_job(instance)
                    .filter(|_| header.depth & mark::UNREPEATABLE != 0);
                let error = timeout.or_else(|| {
                    (header.depth & mark::FAILED != 0).then(|| failure::decode(payload))
                });
                let outcome = error.map_or_else(
                    || Ok(std::mem::take(payload)),
                    |it| Err(it.on_worker(worker.peer.id)),
                );
                journal.finish_job(instance, header.depth, outcome);
            }
            command::CONGESTED => {
                worker.is_congested = header.call != 0;
                self.spread_congestion();
            }
            command::SAVE => {
                let (first, error) = (EnvelopeId::from_word(header.task), failure::decode(payload));
                let item = FailedItem { instance, first, survivor: Some(worker.peer.id), error };
                let call = std::mem::take(&mut journal.recoveries[instance].open);
                let unsaved = journal.unsaved(&item, &call);
                journal.recoveries[instance].open = call;
                self.saving.start(&self.node, item, unsaved, &self.workers.attendant);
            }
            command::SYNC => worker.syncs += 1,
            command::BEGUN => {
                worker.has_begun = true;
                // One that has checkpoints has got further only when it has saved one.
                if journal.layout.stage_of(instance).is_some_and(|it| it.checkpoint_every.is_none())
                {
                    journal.recoveries[instance].setbacks = 0;
                }
            }
            command::RETIRED => {
                self.workers.retired.insert(worker.peer.id);
                self.vacate(instance);
            }
            command::ENDED => (self.phases[place.vertex], self.is_closing) = (Phase::Done, true),
            _ => journal.enter_command(instance, header, payload)?,
        }
        Ok(())
    }

    fn handle_death(&mut self, instance: usize) -> Result<()> {
        let vertex = self.journal.layout.instances[instance].vertex;
        let (Some(worker), Some(stage)) =
            (&self.workers.assigned[instance], self.journal.layout.stage_of(instance))
        else {
            return Ok(());
        };
        if stage.mode == Mode::Source && self.phases[vertex] == Phase::Draining {
            self.phases[vertex] = Phase::Done;
        } else if self.phases[vertex] != Phase::Done {
            let save = |item, unsaved| {
                self.saving.start(&self.node, item, unsaved, &self.workers.attendant)
            };
            let save = self.node.saves_failed_jobs().then_some(save);
            self.journal.handle_death(instance, worker.death(stage.task.name()), save)?;
        }
        self.vacate(instance);
        Ok(())
    }

    fn vacate(&mut self, instance: usize) {
        self.workers.assigned[instance].take().inspect(|it| it.peer.lock().close_stream());
        self.journal.vacate(instance);
        self.spread_congestion();
    }

    /// Takes on the replacements.
    pub fn reassign(&mut self) -> Result<()> {
        self.workers.retired.retain(|&id| self.node.member(id).is_some());
        for instance in 0..self.frames.len() {
            let phase = self.phases[self.journal.layout.instances[instance].vertex];
            if self.workers.assigned[instance].is_none()
                && phase != Phase::Done
                && !self.saving.is_awaited_by(instance)
                && let Some(worker) =
                    self.workers.assign(&self.node, &mut self.journal, instance)?
                && phase > Phase::Open
            {
                worker.tell(&self.node, command::CLOSE, 0, 0);
            }
        }
        let layout = &self.journal.layout;
        for (at, instance) in
            layout.instances.iter().enumerate().filter(|it| layout.stage_of(it.0).is_none())
        {
            let mut others: Vec<_> =
                instance.incoming.iter().map(|&it| layout.lanes[it].sender).collect();
            others.extend(instance.outgoing.iter().map(|&it| layout.lanes[it].receiver));
            if layout.is_pipeline && at == 0 {
                // Room is also made by an item that comes out with no result.
                let output = layout.instances.last().into_iter().flat_map(|it| &it.incoming);
                others.extend(output.map(|&it| layout.lanes[it].sender));
            }
            others.sort_unstable();
            others.dedup();
            self.watched[at] = others
                .iter()
                .filter_map(|&it| Some(self.workers.assigned[it].as_ref()?.peer.clone()))
                .collect();
        }
        self.has_stale_lanes = true;
        Ok(())
    }

    /// Brings [`Self::has_stale_lanes`] up to date.
    pub fn look_for_stale_lanes(&mut self) {
        let mut lanes = self.journal.layout.lanes.iter().zip(&self.journal.lanes);
        self.has_stale_lanes = lanes.any(|(plan, lane)| {
            let is_sending =
                self.phases[self.journal.layout.instances[plan.sender].vertex] != Phase::Done;
            plan.outgoing.delivery == Delivery::Direct
                && is_sending
                && self.workers.assigned[plan.sender].is_some()
                && lane.holder.is_some_and(|it| lane.direct_to != Some(it))
        });
    }

    /// Pauses the inputs, sources and queues whose items reach a congested vertex with no queue between.
    /// A pipeline's window does that for it.
    fn spread_congestion(&mut self) {
        let journal = &mut self.journal;
        let mut presses = vec![false; journal.paused.len()];
        for at in (0..if journal.layout.is_pipeline { 0 } else { presses.len() }).rev() {
            let vertex = &journal.layout.vertices[at];
            let is_congested = |it: usize| match &journal.ports[it] {
                Some(port) => port.is_congested,
                None => self.workers.assigned[it].as_ref().is_some_and(|it| it.is_congested),
            };
            let is_paused = vertex.receivers.iter().any(|&it| presses[it]);
            let is_queue = matches!(vertex.kind, Kind::Queue { .. });
            presses[at] = vertex.instances.clone().any(is_congested) || is_paused && !is_queue;
            let first = vertex.instances.start;
            if std::mem::replace(&mut journal.paused[at], is_paused)
                && journal.ports[first].is_some()
            {
                journal.activate(first);
            }
        }
    }

    /// Sends an item straight to an input's only worker, if that has room and all items before it.
    #[inline(always)]
    pub fn send_plainly(&mut self, input: usize, item: &mut Payload) -> bool {
        let Some((envelope, instance)) = self.journal.launch_plainly(input, item) else {
            return false;
        };
        // A lane has a holder only while its instance has a worker.
        let Some(receiver) = &mut self.workers.assigned[instance] else { return true };
        let frame = (kind::ENVELOPE, 0, envelope.id.to_word());
        // A body in private memory can always be sent.
        let _ = envelope.send((&self.node, &receiver.peer), frame, Urgency::Batchable);
        if !std::mem::replace(&mut receiver.is_batching, true) {
            self.batching.push(instance);
        }
        true
    }

    /// Does all that the journal asks for. With `may_batch`, more items are likely to follow.
    #[inline(never)]
    pub fn flush(&mut self, may_batch: bool) -> Result<()> {
        self.journal.run_ports();
        if std::mem::take(&mut self.journal.is_congestion_changed) {
            self.spread_congestion();
            self.journal.run_ports();
        }
        while let Some(at) = self.journal.to_deliver.pop() {
            self.deliver(at, may_batch)?;
        }
        while let Some(at) = self.journal.to_credit.pop() {
            let (plan, credits) = (&self.journal.layout.lanes[at], self.journal.lanes[at].credited);
            if let Some(sender) = &self.workers.assigned[plan.sender] {
                sender.tell(&self.node, command::CREDIT, credits.into(), plan.at_sender.into());
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn deliver(&mut self, at: usize, may_batch: bool) -> Result<()> {
        let lane = &mut self.journal.lanes[at];
        lane.is_listed = false;
        let instance = self.journal.layout.lanes[at].receiver;
        let Some(receiver) = &mut self.workers.assigned[instance] else { return Ok(()) };
        if may_batch && !std::mem::replace(&mut receiver.is_batching, true) {
            self.batching.push(instance);
        }
        while let Some((envelope, is_last)) = lane.next_undelivered() {
            let urgency = match is_last {
                false => Urgency::Silent,
                true if may_batch => Urgency::Batchable,
                true => Urgency::Prompt,
            };
            let (to, frame) =
                ((&*self.node, &receiver.peer), (kind::ENVELOPE, 0, envelope.id.to_word()));
            if let Err(error) = envelope.send(to, frame, urgency) {
                envelope.send_error(
                    &error.during("cannot send the item").on_worker(to.1.id),
                    to,
                    frame,
                )?;
            }
        }
        Ok(())
    }

    /// Wakes the workers that were left asleep until more envelopes would have come.
    pub fn end_batches(&mut self) {
        for instance in self.batching.drain(..) {
            if let Some(worker) = &mut self.workers.assigned[instance] {
                worker.is_batching = false;
                worker.peer.lock().end_stream_batch();
            }
        }
    }

    /// What follows the reading of frames: it lets sources go on, and reports new errors.
    pub fn answer(&mut self) {
        for (instance, worker) in self.workers.assigned.iter_mut().enumerate() {
            let is_paused = || self.journal.paused[self.journal.layout.instances[instance].vertex];
            if let Some(source) = worker.as_mut().filter(|it| it.syncs > 0 && !is_paused()) {
                (0..std::mem::take(&mut source.syncs))
                    .for_each(|_| source.tell(&self.node, command::SYNCED, 0, 0));
            }
        }
        for error in
            self.journal.errors.drain(..).take(MAX_ERRORS.saturating_sub(self.errors.len()))
        {
            self.node.warn(error.clone());
            self.errors.push(error);
        }
    }

    /// Has each worker of a stage run a job between two items. Returns the job's number.
    pub fn order(&mut self, vertex: usize, job: &Arc<EncodedJob>, is_finish: bool) -> Result<u32> {
        self.next_job = self.next_job.wrapping_add(1);
        for instance in self.journal.layout.vertices[vertex].instances.clone() {
            let order = Order {
                number: self.next_job,
                job: job.clone(),
                is_finish,
                was_interrupted: false,
            };
            self.workers.assigned[instance]
                .iter()
                .try_for_each(|it| it.send_order(&self.node, &order))?;
            self.journal.recoveries[instance].orders.push_back(order);
        }
        Ok(self.next_job)
    }

    /// Whether an output will get no more. That of a pipeline ends only with its tees and `finish` jobs,
    /// since whoever has read to its end is likely to drop it.
    #[inline]
    pub fn has_ended(&self, output: usize) -> bool {
        let layout = &self.journal.layout;
        self.times.ended.is_some()
            || !layout.is_pipeline && self.phases[layout.instances[output].vertex] == Phase::Done
    }

    /// Lets the end of the items pass on as far as it can. Returns whether it has.
    pub fn pass_on_the_end(&mut self) -> Result<bool> {
        let mut has_passed = false;
        for at in 0..self.phases.len() {
            while let Some(phase) = next_phase(&self.journal, &self.phases, at) {
                (self.phases[at], has_passed) = (phase, true);
                let vertex = &self.journal.layout.vertices[at];
                if phase == Phase::Draining {
                    let workers = self.workers.assigned[vertex.instances.clone()].iter().flatten();
                    workers.for_each(|it| it.tell(&self.node, command::CLOSE, 0, 0));
                } else if let (Phase::Finishing, Some(stage)) = (phase, vertex.stage()) {
                    stage
                        .finish_jobs
                        .clone()
                        .iter()
                        .try_for_each(|job| self.order(at, job, true).map(drop))?;
                }
            }
        }
        Ok(has_passed)
    }

    pub fn stop_sources(&mut self) {
        for (at, _) in self.journal.layout.stages().filter(|it| it.1.mode == Mode::Source) {
            let instance = self.journal.layout.vertices[at].instances.start;
            match (&self.workers.assigned[instance], self.phases[at]) {
                (Some(source), Phase::Open) => {
                    source.tell(&self.node, command::CLOSE, 0, 0);
                    source.peer.lock().cancel_item(CallId::ANY_ITEM);
                    self.phases[at] = Phase::Draining;
                    self.stop_deadline = Instant::now().checked_add(self.node.config.cancel_grace);
                }
                (None, _) => self.phases[at] = Phase::Done,
                _ => {}
            }
        }
        self.is_closing = true;
    }

    /// Stops the work that is out of time, and returns when to look again.
    pub fn check_times(&mut self) -> Option<Instant> {
        let (journal, is_late) =
            (&self.journal, self.stop_deadline.take_if(|it| *it <= Instant::now()).is_some());
        let has_source = journal
            .layout
            .stages()
            .any(|(at, it)| it.mode == Mode::Source && self.phases[at] != Phase::Done);
        let mut next = self.stop_deadline;
        for (instance, worker) in self.workers.assigned.iter_mut().enumerate() {
            let (Some(worker), Some(stage)) = (worker, journal.layout.stage_of(instance)) else {
                continue;
            };
            let phase = self.phases[journal.layout.instances[instance].vertex];
            if is_late && stage.mode == Mode::Source && phase == Phase::Draining {
                let why = Error::new(
                    ErrorKind::Cancelled,
                    "the source was killed because it did not stop",
                );
                self.node.kill(&worker.peer, why);
            }
            let recovery = &journal.recoveries[instance];
            let of_job =
                recovery.orders.front().and_then(|it| Some((it.number, it.job.options.timeout?)));
            let of_item =
                stage.timeout.filter(|_| has_source || journal.unfinished > 0 || !worker.has_begun);
            next = next
                .into_iter()
                .chain(worker.check_time(&self.node, stage.task.name(), (of_item, of_job)))
                .min();
        }
        // While a timer is set, new items set none.
        let soonest = journal.layout.shortest_timeout.and_then(|it| Instant::now().checked_add(it));
        next.map(|next| soonest.map_or(next, |soonest| soonest.min(next)))
    }
}

//! The loop of a source's worker: it sends on what its task's iterator yields.

use std::time::Instant;

use ringleader_shm::frame::{Frame, Payload};

use super::assignment::Assignment;
use super::calling::Record;
use super::forwarder::Forwarder;
use super::frames::{Activity, EnvelopeId, command, mark, stage_header};
use super::neighbours::Side;
use super::sampling::Sampler;
use crate::base::{Error, ErrorKind, Result};
use crate::executor::find_task;
use crate::protocol::failure;
use crate::runtime::Node;
use crate::task::current::CurrentJob;
use crate::task::results::{ItemSink, Results};

/// After so many items or bytes, a source asks the leader to read all journals and to answer. It goes
/// on for a few such rounds without an answer, and so cannot fill the memory of a congested graph.
const SYNC_ITEMS: u32 = 1024;
const SYNC_BYTES: usize = 8 << 20;
const MOST_UNSYNCED: u32 = 4;

struct Source<'a> {
    forwarder: Forwarder<'a>,
    results: Results,
    /// The job that its waits belong to, which lets other jobs run.
    waiting_job: CurrentJob,
    skipped: usize,
    sampler: Sampler,
    /// When the iterator was asked for its next item, if that is timed.
    began: Option<Instant>,
    frames: Vec<Frame>,
    arguments: Option<Payload>,
    /// The error that its predecessor has died with.
    death: Option<Error>,
    since_sync: (u32, usize),
    unsynced: u32,
    is_stopped: bool,
    failure: Option<Error>,
}

pub(super) fn run(
    node: &Node,
    assignment: &Assignment,
    slot: usize,
    job: CurrentJob,
) -> Result<()> {
    let task = find_task(assignment.task)?;
    let stream = task.stream.ok_or_else(|| Error::invalid("it returns no iterator"))?;
    let forwarder = Forwarder::new(node, task, assignment)?;
    let mut source = Source {
        results: forwarder.new_results(false)?,
        forwarder,
        waiting_job: job,
        skipped: assignment.skipped as usize,
        sampler: Sampler::new(),
        began: None,
        frames: Vec::new(),
        arguments: None,
        death: None,
        since_sync: (0, 0),
        unsynced: 0,
        is_stopped: false,
        failure: None,
    };
    source.wait_until(|it| it.arguments.is_some())?;
    if let Some(death) = source.death.take() {
        source.forward(Err(death), 0)?;
    }
    if let Some(mut arguments) = source.arguments.take().filter(|_| !source.is_stopped) {
        let mut record = Record::new(node, &source.forwarder.neighbours.leader, slot);
        record.start(Activity::Item(EnvelopeId::NONE), false, false);
        let outcome = record.run(task, || stream(&mut arguments, &mut source));
        record.end();
        source.failure.take().map_or(Ok(()), Err)?;
        source.read()?;
        // A stream that was waiting when it was stopped has only been dropped.
        let is_cut_off = |error: &Error| source.is_stopped && error.kind() == ErrorKind::Cancelled;
        if outcome.as_ref().is_err_and(|error| !is_cut_off(error)) {
            source.send_item(outcome)?;
        }
    }
    source.forwarder.neighbours.end_batches();
    source.forwarder.tell(stage_header(command::ENDED, mark::ATTENTION, 0, 0))
}

impl Source<'_> {
    fn read(&mut self) -> Result<()> {
        if self.forwarder.neighbours.is_outdated() {
            self.forwarder.refresh()?;
        }
        self.forwarder.neighbours.take_frames(Side::Receivers, &mut self.frames);
        for Frame { header, mut payload } in self.frames.drain(..) {
            match header.flags {
                command::CREDIT => {
                    self.forwarder.router.credit(header.task as usize, header.call as u32);
                }
                command::REPLAY => self.death = Some(failure::decode(&mut payload)),
                command::BEGIN => self.arguments = Some(payload),
                command::SYNCED => self.unsynced = self.unsynced.saturating_sub(1),
                _ => self.is_stopped = true,
            }
        }
        Ok(())
    }

    /// A source that has been stopped waits for nothing.
    #[inline(never)]
    fn wait_until(&mut self, is_met: impl Fn(&Self) -> bool) -> Result<()> {
        let _current = self.waiting_job.enter();
        loop {
            self.read()?;
            if is_met(self) || self.is_stopped {
                return Ok(());
            }
            self.forwarder.wait(Side::Receivers, 0, None)?;
        }
    }

    #[inline(always)]
    fn may_send(&self) -> bool {
        self.forwarder.router.has_room() && self.unsynced < MOST_UNSYNCED
    }

    #[inline(always)]
    fn forward(&mut self, outcome: Result<()>, marks: u8) -> Result<()> {
        if !self.may_send() || self.forwarder.neighbours.is_outdated() {
            self.wait_until(Self::may_send)?;
        }
        if outcome.is_err() {
            self.results.clear();
        }
        let bytes = self.results.values.get(0).map_or(0, |it| it.shared_len().max(it.body().len()));
        self.since_sync = (self.since_sync.0 + 1, self.since_sync.1 + bytes);
        let marks = marks | mark::COMMIT | mark::LAST;
        self.forwarder.forward(EnvelopeId::NONE, (&mut self.results, outcome.err()), |_| {}, marks)
    }

    #[inline(always)]
    fn send_item(&mut self, outcome: Result<()>) -> Result<()> {
        let times = self.began.take().map(|began| (began, Instant::now()));
        let marks = if outcome.is_ok() { mark::CALLED } else { mark::CALLED | mark::FAILED };
        self.forward(outcome.map_err(|error| self.forwarder.blame(error)), marks)?;
        if self.since_sync.0 >= SYNC_ITEMS || self.since_sync.1 >= SYNC_BYTES {
            (self.since_sync, self.unsynced) = ((0, 0), self.unsynced + 1);
            self.forwarder.tell(stage_header(command::SYNC, mark::ATTENTION, 0, 0))?;
        }
        if let Some((began, now)) = times {
            self.forwarder.send_sample(self.sampler.end(began, now), now)?;
            self.read()?;
        }
        self.began = self.sampler.begin();
        Ok(())
    }
}

impl ItemSink for Source<'_> {
    fn skipped(&self) -> usize {
        self.skipped
    }

    #[inline]
    fn results(&mut self) -> &mut Results {
        &mut self.results
    }

    fn send(&mut self, outcome: Result<()>) -> bool {
        self.failure = self.send_item(outcome).err();
        self.failure.is_none() && !self.is_stopped
    }
}

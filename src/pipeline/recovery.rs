//! What the leader keeps about one worker of a graph, so that a replacement can go on where it stopped.

use std::collections::VecDeque;
use std::sync::Arc;

use ringleader_shm::frame::{Header, Payload};

use super::stage::envelope::Envelope;
use super::stage::frames::{EnvelopeId, EnvelopeRange, command, mark, stage_header};
use super::stage::position::{Part, Position};
use crate::base::{Error, Result};
use crate::task::EncodedJob;

/// The most items of a replay that room is made for in advance.
const MOST_RESERVED_STEPS: u64 = 1 << 14;

/// A job that a worker is to run between two items.
pub(super) struct Order {
    pub number: u32,
    pub job: Arc<EncodedJob>,
    /// It is one of the stage's `finish` jobs, and was not applied.
    pub is_finish: bool,
    /// A kill from outside has cut it short once.
    pub was_interrupted: bool,
}

/// Something that has changed a worker's state since its checkpoint.
pub(super) enum Step {
    /// The marks are `CALLED` if it has a value, `LAST` for the last of one call, and `FAILED`.
    Item {
        payload: Payload,
        epoch: u32,
        marks: u8,
    },
    Job {
        job: Arc<EncodedJob>,
        has_failed: bool,
    },
}

/// The entries of a call whose last entry has not come.
#[derive(Default)]
pub(super) struct OpenCall {
    /// The envelopes that it takes beside its first.
    pub taken: Vec<EnvelopeRange>,
    /// With their lanes.
    pub uncommitted: Vec<(usize, Envelope)>,
    /// The latest part of a fan-out that has been committed, with the envelope that it was made of.
    pub latest_part: Option<(EnvelopeId, Part)>,
}

impl OpenCall {
    pub fn members(&self, first: EnvelopeId) -> impl Iterator<Item = EnvelopeId> {
        [first].into_iter().chain(self.taken.iter().flat_map(|it| it.ids()))
    }
}

#[derive(Default)]
pub(super) struct Recovery {
    pub open: OpenCall,
    /// For each sequence, the position after the last that it has finished.
    pub turns: Vec<Position>,
    /// The position of its next result, if it numbers them.
    pub next_item: u64,
    pub epoch: u32,
    /// The envelopes that a kill from outside has cut short once.
    pub interrupted: Vec<EnvelopeId>,
    /// The jobs that it has not finished.
    pub orders: VecDeque<Order>,
    /// Those that have been applied, and how many of them before the checkpoint.
    pub applied: Vec<Arc<EncodedJob>>,
    applied_before_checkpoint: usize,
    checkpoint: Vec<(u64, Payload)>,
    next_checkpoint: Vec<(u64, Payload)>,
    pub steps: Vec<Step>,
    /// Rises with each death that has brought it no further.
    pub setbacks: u32,
    /// For a source: how many items it has yielded, and the error that its stream is owed.
    pub yielded: u64,
    pub death: Option<Error>,
}

impl Recovery {
    pub fn new(sequences: usize) -> Self {
        Self { turns: vec![Position::default(); sequences], ..Self::default() }
    }

    pub fn add_to_checkpoint(&mut self, key: u64, value: Payload, is_last: bool) {
        self.next_checkpoint.push((key, value));
        if is_last {
            self.checkpoint = std::mem::take(&mut self.next_checkpoint);
            self.applied_before_checkpoint = self.applied.len();
            self.steps.clear();
            self.setbacks = 0;
        }
    }

    /// Makes room for the items up to the next checkpoint, and touches its pages. To grow the list, or to
    /// fault them in, would delay the results that wait meanwhile.
    pub fn reserve_steps(&mut self, items: u64) {
        let (len, room) = (self.steps.len(), items.min(MOST_RESERVED_STEPS) as usize);
        if self.steps.capacity() < room {
            let blank = || Step::Item { payload: Payload::default(), epoch: 0, marks: 0 };
            self.steps.resize_with(room, blank);
            std::hint::black_box(&mut self.steps).truncate(len);
        }
    }

    /// A job has run. With `is_replayed` the worker has checkpoints.
    pub fn add_job(&mut self, order: &Order, has_failed: bool, is_replayed: bool) {
        if !has_failed && !order.is_finish {
            self.applied.push(order.job.clone());
        }
        if is_replayed {
            self.steps.push(Step::Job { job: order.job.clone(), has_failed });
        }
    }

    /// Forgets what its worker has left half written, and returns the call that was open.
    pub fn take_unfinished(&mut self) -> OpenCall {
        self.next_checkpoint.clear();
        std::mem::take(&mut self.open)
    }

    /// Gives `send` the frames that bring a new worker to the state of the old one. Applied jobs may
    /// have changed more than a checkpoint holds, so they all run again.
    pub fn replay(&self, send: impl Fn(Header, &Payload) -> Result<()>) -> Result<()> {
        let reapply = |job: &EncodedJob, marks| {
            send(stage_header(command::REAPPLY, marks, 0, job.task.id()), &job.payload)
        };
        if self.checkpoint.is_empty() {
            return self.applied.iter().try_for_each(|job| reapply(job, 0));
        }
        self.applied[..self.applied_before_checkpoint]
            .iter()
            .try_for_each(|job| reapply(job, 0))?;
        for (key, value) in &self.checkpoint {
            send(stage_header(command::RESTORE, 0, 0, *key), value)?;
        }
        self.steps.iter().try_for_each(|step| match step {
            Step::Item { payload, epoch, marks } => {
                send(stage_header(command::REPLAY, *marks, (*epoch).into(), 0), payload)
            }
            Step::Job { job, has_failed } => {
                reapply(job, if *has_failed { mark::FAILED } else { 0 })
            }
        })
    }
}

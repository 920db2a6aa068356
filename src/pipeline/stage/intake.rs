//! The receiving end of lanes. It drops second copies, restores the order, gathers joins and batches,
//! and counts the credit that is due.

use std::collections::{BTreeMap, VecDeque};
use std::time::Instant;

use ringleader_shm::frame::Frame;

use super::assignment::{Batching, Incoming, IncomingLane, Mode};
use super::envelope::{Content, Envelope};
use super::frames::{EnvelopeId, is_after};
use super::position::{Position, Reorder};
use crate::base::Result;
use crate::base::slot_queue::SlotQueue;

/// The most envelopes in a batch, with those that hold nothing.
pub(crate) const MAX_BATCH: usize = 1 << 16;
/// With more than this held back for an earlier item, the sources are asked to wait.
const CONGESTION_BYTES: usize = 16 << 20;

struct Lane {
    plan: IncomingLane,
    /// Those that have overtaken one which the leader sends again.
    early: BTreeMap<u32, Envelope>,
    credits: u32,
    /// How many of those the sender has been told of.
    reported: u32,
    is_due: bool,
}

impl Lane {
    #[inline(always)]
    fn credit(&mut self, at: usize, due: &mut Vec<usize>) {
        self.credits = self.credits.wrapping_add(1);
        if self.credits.wrapping_sub(self.reported) == self.plan.credit_batch {
            self.report(at, due);
        }
    }

    fn report(&mut self, at: usize, due: &mut Vec<usize>) {
        if self.plan.credit_batch > 0 && self.credits != 0 && !self.is_due {
            self.is_due = true;
            due.push(at);
        }
    }
}

/// The batch that is being filled at the front of the queue.
#[derive(Default)]
struct OpenBatch {
    envelopes: usize,
    values: usize,
    since: Option<Instant>,
}

pub(crate) struct Intake {
    lanes: Vec<Lane>,
    mode: Mode,
    batching: Option<Batching>,
    /// For each sequence.
    orders: Vec<Reorder<Vec<Envelope>>>,
    /// The envelopes that wait for others to be joined with, by the position of the whole.
    parts: BTreeMap<Position, Vec<Envelope>>,
    held_bytes: usize,
    /// Those whose turn has come. What one call of the task takes is side by side.
    pub ready: SlotQueue<Envelope>,
    batch: OpenBatch,
    /// The lanes whose credits must be reported.
    due: Vec<usize>,
}

impl Intake {
    pub fn new(Incoming { lanes, turns, mode, batching }: Incoming) -> Self {
        let lane = |plan: IncomingLane| Lane {
            plan,
            early: BTreeMap::new(),
            credits: plan.next,
            reported: plan.next,
            is_due: false,
        };
        Self {
            lanes: lanes.into_iter().map(lane).collect(),
            mode,
            batching,
            orders: turns.into_iter().map(Reorder::new).collect(),
            parts: BTreeMap::new(),
            held_bytes: 0,
            ready: SlotQueue::default(),
            batch: OpenBatch::default(),
            due: Vec::new(),
        }
    }

    /// Takes in the envelope of this id, which `fill` writes into a blank one.
    #[inline(always)]
    pub fn receive(
        &mut self,
        id: EnvelopeId,
        fill: impl FnOnce(&mut Envelope) -> Result<()>,
    ) -> Result<()> {
        let (at, is_in_turn) = (usize::from(id.lane), self.is_in_turn(id));
        let Some(Lane { plan, .. }) = self.lanes.get_mut(at) else { return Ok(()) };
        let envelope = self.ready.push();
        let filled = fill(envelope);
        (envelope.id, envelope.sequence) =
            (id, envelope.sequence.wrapping_add(plan.first_sequence));
        if is_in_turn && filled.is_ok() && envelope.content != Content::Finished {
            self.count_received(id.lane, 1);
        } else if let Some(envelope) = self.ready.take_last().filter(|_| filled.is_ok()) {
            self.put_in_sequence(at, envelope);
        }
        filled
    }

    /// The same for frames that each have a plain value, from `first` on in one lane.
    #[inline]
    pub fn receive_plain(&mut self, first: EnvelopeId, frames: &mut [Frame]) {
        let mut id = first;
        if self.is_in_turn(first) {
            let offset = self.lanes[usize::from(first.lane)].plan.first_sequence;
            self.ready.extend_from(frames, |envelope, frame| {
                envelope.read_plain(frame, id.advance());
                envelope.sequence = envelope.sequence.wrapping_add(offset);
            });
            return self.count_received(first.lane, frames.len());
        }
        for Frame { header, payload } in frames {
            // Only tags can be unreadable.
            let _ = self.receive(id.advance(), |it| it.read(header, payload));
        }
    }

    /// Whether the envelope of this id, and those behind it in its lane, would be ready at once.
    #[inline(always)]
    pub fn is_in_turn(&self, id: EnvelopeId) -> bool {
        self.lanes.get(usize::from(id.lane)).is_some_and(|Lane { plan, early, .. }| {
            id.number == plan.next && early.is_empty() && !plan.is_sorted && !self.mode.joins()
        })
    }

    /// So many envelopes have been taken [in their turn](Self::is_in_turn).
    #[inline(always)]
    pub fn count_received(&mut self, lane: u16, count: usize) {
        let next = &mut self.lanes[usize::from(lane)].plan.next;
        *next = next.wrapping_add(count as u32);
    }

    #[inline(never)]
    fn put_in_sequence(&mut self, at: usize, envelope: Envelope) {
        let Lane { plan, early, .. } = &mut self.lanes[at];
        if envelope.id.number != plan.next {
            if is_after(envelope.id.number, plan.next) {
                early.entry(envelope.id.number).or_insert(envelope);
            }
            return;
        }
        let mut next = Some(envelope);
        while let Some(envelope) = next {
            let Lane { plan, early, .. } = &mut self.lanes[at];
            plan.next = plan.next.wrapping_add(1);
            next = early.remove(&plan.next);
            match envelope.content {
                Content::Finished => self.credit(at),
                _ if plan.is_sorted || self.mode.joins() => self.join_and_sort(at, envelope),
                _ => *self.ready.push() = envelope,
            }
        }
    }

    fn join_and_sort(&mut self, at: usize, mut envelope: Envelope) {
        let turn = self.mode.input_of(&envelope.position);
        let (sequence, size) = (usize::from(envelope.sequence), self.size_of_join(&envelope));
        let is_sorted = self.lanes[at].plan.is_sorted && sequence < self.orders.len();
        if !self.mode.joins() && (!is_sorted || self.orders[sequence].take_turn(&turn)) {
            *self.ready.push() = envelope;
        } else {
            // An envelope that is held back must not keep out the one that it waits for.
            envelope.is_credited = true;
            self.credit(at);
            self.held_bytes += envelope.weight();
            let mut unit = self.parts.remove(&turn).unwrap_or_default();
            unit.push(envelope);
            if unit.len() < size {
                return drop(self.parts.insert(turn, unit));
            }
            // The lanes of a fork's left branch come first.
            unit.sort_by(|a, b| (&a.position, a.id.lane).cmp(&(&b.position, b.id.lane)));
            if is_sorted && !self.orders[sequence].take_turn(&turn) {
                return self.orders[sequence].hold(turn, unit);
            }
            self.release(unit);
        }
        while let Some(unit) = self.orders.get_mut(sequence).and_then(Reorder::pop) {
            self.release(unit);
        }
    }

    fn release(&mut self, unit: Vec<Envelope>) {
        self.held_bytes -= unit.iter().map(Envelope::weight).sum::<usize>();
        unit.into_iter().for_each(|envelope| *self.ready.push() = envelope);
    }

    #[inline]
    fn size_of_join(&self, member: &Envelope) -> usize {
        match self.mode {
            Mode::JoinParts => member.position.siblings() as usize,
            Mode::JoinBranches => 2,
            _ => 1,
        }
    }

    /// How many envelopes the next call of the task takes, if they are all here. A batch that is not
    /// full counts once it `is_late`.
    #[inline(always)]
    pub fn next_unit(&mut self, is_late: impl FnOnce(Instant) -> bool) -> Option<usize> {
        let first = self.ready.get(0)?;
        match self.batching {
            None => Some(self.size_of_join(first).min(self.ready.len())),
            Some(batching) => self.next_batch(batching, is_late),
        }
    }

    fn next_batch(
        &mut self,
        Batching { count, .. }: Batching,
        is_late: impl FnOnce(Instant) -> bool,
    ) -> Option<usize> {
        while self.batch.values < count && self.batch.envelopes < MAX_BATCH {
            let Some(next) = self.ready.get_mut(self.batch.envelopes) else {
                let is_due = self.batch.values == 0 || self.batch_deadline().is_some_and(is_late);
                return is_due.then_some(self.batch.envelopes);
            };
            match next.content {
                // An error goes on by itself, in its turn.
                Content::Error => return Some(self.batch.envelopes.max(1)),
                Content::Value => {
                    self.batch.since.get_or_insert_with(Instant::now);
                    self.batch.values += 1;
                }
                _ if std::mem::replace(&mut next.is_credited, true) => {}
                _ => {
                    let lane = next.id.lane.into();
                    self.credit(lane);
                }
            }
            self.batch.envelopes += 1;
        }
        Some(self.batch.envelopes)
    }

    /// When the batch that is being filled goes as it is. An age too long to count lasts for a year.
    pub fn batch_deadline(&self) -> Option<Instant> {
        let year = std::time::Duration::from_secs(365 * 24 * 3600);
        Some(self.batch.since? + self.batching?.age.min(year))
    }

    /// How many values that batch lacks.
    pub fn batch_room(&self) -> usize {
        let batching = self.batching.filter(|_| self.batch.values > 0);
        batching.map_or(0, |it| it.count.saturating_sub(self.batch.values))
    }

    /// Removes the first `count` envelopes that are ready, which are finished.
    #[inline(always)]
    pub fn finish(&mut self, count: usize) {
        self.ready.drop_front(count, |envelope| {
            if !envelope.is_credited {
                let at = usize::from(envelope.id.lane);
                self.lanes[at].credit(at, &mut self.due);
            }
        });
        if self.batch.envelopes > 0 {
            self.batch = OpenBatch::default();
        }
    }

    /// Counts that one envelope has left the lane `at`.
    #[inline(always)]
    pub fn credit(&mut self, at: usize) {
        self.lanes[at].credit(at, &mut self.due);
    }

    /// Has the lane's credits reported, whether or not they make a batch.
    pub fn report(&mut self, at: usize) {
        self.lanes[at].report(at, &mut self.due);
    }

    /// The same for all lanes whose senders look for the least busy worker.
    pub fn report_balanced(&mut self) {
        for at in 0..self.lanes.len() {
            if self.lanes[at].plan.is_balanced && self.lanes[at].credits != self.lanes[at].reported
            {
                self.report(at);
            }
        }
    }

    #[inline(always)]
    pub fn has_reports(&self) -> bool {
        !self.due.is_empty()
    }

    /// A lane whose sender must be told of its credits, and their count since the lane began.
    #[inline]
    pub fn next_report(&mut self) -> Option<(usize, IncomingLane, u32)> {
        let at = self.due.pop()?;
        let lane = &mut self.lanes[at];
        (lane.reported, lane.is_due) = (lane.credits, false);
        Some((at, lane.plan, lane.credits))
    }

    /// Whether it holds back too much. If it `was` so, that lasts until half has gone.
    pub fn is_congested(&self, was: bool) -> bool {
        self.held_bytes > if was { CONGESTION_BYTES / 2 } else { CONGESTION_BYTES }
    }

    /// Gives up waiting for earlier items, and returns what was held back for them.
    pub fn take_held(&mut self) -> VecDeque<Envelope> {
        self.held_bytes = 0;
        self.orders.iter_mut().flat_map(Reorder::drain).flatten().collect()
    }
}

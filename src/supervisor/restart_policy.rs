//! Decides when a worker is replaced, and when pools should stop hoping for one.
//!
//! A death during or after a job is the job's fault, and the worker's slot is refilled at once. Any
//! other early end is a setback, and each setback in a row doubles the pause.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use crate::base::{Error, ErrorKind, WorkerId};
use crate::connection::ExitReport;
use crate::protocol::WorkerSlot;
use crate::protocol::membership::SlotState;

const FIRST_PAUSE: Duration = Duration::from_millis(25);
/// The longest pause while jobs still wait for the slot, and once they no longer do.
const LONGEST_HOPEFUL_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// A worker that lives this long has started well.
const INFANCY: Duration = Duration::from_secs(1);
/// After this many workers in a row have failed to run a job, jobs stop waiting for the slot.
const MAX_FAILURES: u32 = 5;

/// Start a worker for this slot, after this pause.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Order(pub WorkerSlot, pub Duration);

#[derive(Default)]
struct Record {
    /// Who holds it, and since when. While nobody does, one [`Order`] for it is outstanding.
    holder: Option<(WorkerId, Instant)>,
    setbacks: u32,
    failures: u32,
    last_failure: Option<Error>,
}

impl Record {
    fn fail(&mut self, error: Error) {
        self.failures = self.failures.saturating_add(1);
        self.last_failure = Some(error);
    }

    fn is_hopeless(&self) -> bool {
        self.holder.is_none() && self.failures >= MAX_FAILURES
    }

    fn set_back(&mut self, slot: WorkerSlot) -> Order {
        let pause = FIRST_PAUSE * (1 << self.setbacks.min(16));
        self.setbacks = self.setbacks.saturating_add(1);
        Order(
            slot,
            pause.min(if self.is_hopeless() { LONGEST_PAUSE } else { LONGEST_HOPEFUL_PAUSE }),
        )
    }
}

pub(super) struct RestartPolicy {
    replaces_the_dead: bool,
    slots: BTreeMap<WorkerSlot, Record>,
}

impl RestartPolicy {
    pub fn new(replaces_the_dead: bool) -> Self {
        Self { replaces_the_dead, slots: BTreeMap::new() }
    }

    pub fn slot_of(&self, worker: WorkerId) -> Option<WorkerSlot> {
        let holds = |record: &Record| record.holder.is_some_and(|holder| holder.0 == worker);
        self.slots.iter().find(|(_, record)| holds(record)).map(|(&slot, _)| slot)
    }

    pub fn holder_of(&self, slot: WorkerSlot) -> Option<WorkerId> {
        Some(self.slots.get(&slot)?.holder?.0)
    }

    pub fn slots(&self) -> impl ExactSizeIterator<Item = WorkerSlot> {
        self.slots.keys().copied()
    }

    /// Makes a slot vacant, or adds one that is.
    pub fn vacate(&mut self, slot: WorkerSlot) -> Order {
        self.slots.insert(slot, Record::default());
        Order(slot, Duration::ZERO)
    }

    /// A worker has come up. False if its slot no longer exists.
    pub fn joined(&mut self, slot: WorkerSlot, worker: WorkerId, now: Instant) -> bool {
        if slot == WorkerSlot(worker) {
            self.slots.insert(slot, Record::default());
        }
        self.slots.get_mut(&slot).map(|record| record.holder = Some((worker, now))).is_some()
    }

    pub fn launch_failed(&mut self, slot: WorkerSlot, error: Error) -> Option<Order> {
        let record = self.slots.get_mut(&slot)?;
        record.fail(error);
        Some(record.set_back(slot))
    }

    pub fn retired(&mut self, worker: WorkerId) -> Option<Order> {
        self.slot_of(worker).map(|slot| self.vacate(slot))
    }

    pub fn died(
        &mut self,
        worker: WorkerId,
        exit_report: &ExitReport,
        now: Instant,
    ) -> Option<Order> {
        let slot = self.slot_of(worker)?;
        if !self.replaces_the_dead {
            self.slots.remove(&slot);
            return None;
        }
        let record = self.slots.get_mut(&slot)?;
        let (_, since) = record.holder?;
        if exit_report.started_a_job || (now - since >= INFANCY && !exit_report.left_jobs_waiting) {
            return self.retired(worker);
        }
        record.holder = None;
        if exit_report.left_jobs_waiting {
            record.fail(exit_report.error.clone());
        }
        Some(record.set_back(slot))
    }

    /// Abolishes the slot of `worker`.
    pub fn dismiss(&mut self, worker: WorkerId) {
        self.slot_of(worker).and_then(|slot| self.slots.remove(&slot));
    }

    pub fn has(&self, slot: WorkerSlot) -> bool {
        self.slots.contains_key(&slot)
    }

    pub fn abolish(&mut self, slot: WorkerSlot) {
        self.slots.remove(&slot);
    }

    pub fn dismiss_all(&mut self) {
        self.slots.clear();
    }

    pub fn slot_states(&self) -> impl Iterator<Item = (WorkerSlot, SlotState)> {
        let hopeless = |error: Error| {
            let action = format!("{MAX_FAILURES} replacements in a row have failed; the last");
            SlotState::Failed(error.during(&action).with_kind(ErrorKind::Launch))
        };
        self.slots.iter().map(move |(&slot, record)| {
            let failure = record.last_failure.as_ref().filter(|_| record.is_hopeless());
            let vacancy = || failure.cloned().map_or(SlotState::Vacant, hopeless);
            (slot, record.holder.map_or_else(vacancy, |(holder, _)| SlotState::Filled(holder)))
        })
    }
}

#[cfg(test)]
mod tests;

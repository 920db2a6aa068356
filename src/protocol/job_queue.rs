//! The pool jobs that are with no worker: those that none has capacity for, and those that rest
//! before a retry.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Instant;

use slab::Slab;

use super::call::{Call, CallEvent, Stop};
use super::completions::{Completions, JobKey, Location};
use super::member::Selection;
use crate::base::{Error, WorkerId};

/// A key is a place in the table, below a serial number.
const PLACE_BITS: u32 = 28;
/// Set in the keys of new jobs, so that those which have been sent before come first.
const NEW: u64 = 1 << 63;

/// Jobs wait in one line for each pool and depth, so that none is behind a job that waits for it.
pub(crate) type LineId = (Selection, u8);

pub(crate) struct QueuedJob {
    pub call: Call,
    /// The worker that it has failed or stalled on.
    pub avoid: Option<WorkerId>,
    key: JobKey,
}

#[derive(Default)]
pub(crate) struct JobQueue {
    jobs: Slab<QueuedJob>,
    serial: u64,
    /// None of them is empty.
    lines: BTreeMap<LineId, BTreeSet<JobKey>>,
    /// The jobs that are in no line, with the ends of their rests.
    resting: BTreeMap<JobKey, Option<Instant>>,
    /// The ends of rests, and deadlines.
    timers: BTreeSet<(Instant, JobKey)>,
    pub events: Vec<CallEvent>,
}

pub(crate) fn line_of(call: &Call) -> LineId {
    (call.route.pool.clone().unwrap_or(Selection::All), call.route.depth)
}

fn place_of(key: JobKey) -> usize {
    key.0 as usize & ((1 << PLACE_BITS) - 1)
}

impl JobQueue {
    pub fn is_empty(&self) -> bool {
        self.jobs.is_empty()
    }

    pub fn has_lines(&self) -> bool {
        !self.lines.is_empty()
    }

    pub fn lines(&self) -> Vec<LineId> {
        self.lines.keys().cloned().collect()
    }

    pub fn len_of(&self, line: &LineId) -> usize {
        self.lines.get(line).map_or(0, BTreeSet::len)
    }

    /// When [`Self::on_timer`] must next be called.
    pub fn next_time(&self) -> Option<Instant> {
        self.timers.first().map(|timer| timer.0)
    }

    /// Adds a job that has never been sent.
    pub fn push(&mut self, call: Call) {
        self.insert(call, None, NEW).into_iter().for_each(|key| self.line_up(key));
    }

    /// Adds a job that has come back from `worker` without starting.
    pub fn push_returned(&mut self, call: Call, worker: WorkerId) {
        self.insert(call, Some(worker), 0).into_iter().for_each(|key| self.line_up(key));
    }

    /// Adds a job that has failed on `worker` if it deserves a retry, and otherwise ends it.
    pub fn push_failed(&mut self, mut call: Call, worker: WorkerId, error: Error, now: Instant) {
        let has_time = call.job.options.deadline().is_none_or(|deadline| now < deadline);
        let may_retry = has_time && !call.is_cancelled();
        let Some(pause) = may_retry.then(|| call.job.options.retry_after(&error)).flatten() else {
            return call.fail_after_running(error, &mut self.events);
        };
        let Some(key) = self.insert(call, Some(worker), 0) else { return };
        if pause.is_zero() {
            return self.line_up(key);
        }
        let end = now.checked_add(pause);
        self.resting.insert(key, end);
        self.timers.extend(end.map(|end| (end, key)));
    }

    fn insert(&mut self, call: Call, avoid: Option<WorkerId>, age: u64) -> Option<JobKey> {
        if call.is_cancelled() {
            call.fail(Stop::Cancel.error(), &mut self.events);
            return None;
        }
        self.serial = (self.serial + (1 << PLACE_BITS)) % NEW;
        let key = JobKey(age | self.serial | self.jobs.vacant_key() as u64);
        if let Some((completions, _)) = &call.target {
            self.events
                .extend(completions.set_location(Location::Queued(key)).map(CallEvent::Wake));
        }
        self.timers.extend(call.job.options.deadline().map(|deadline| (deadline, key)));
        self.jobs.insert(QueuedJob { call, avoid, key });
        Some(key)
    }

    fn line_up(&mut self, key: JobKey) {
        self.lines.entry(line_of(&self.jobs[place_of(key)].call)).or_default().insert(key);
    }

    pub fn front(&mut self, line: &LineId) -> Option<&mut QueuedJob> {
        Some(&mut self.jobs[place_of(*self.lines.get(line)?.first()?)])
    }

    pub fn pop(&mut self, line: &LineId) -> Option<Call> {
        let key = self.front(line)?.key;
        self.remove(key)
    }

    fn remove(&mut self, key: JobKey) -> Option<Call> {
        self.jobs.get(place_of(key)).filter(|job| job.key == key)?;
        let call = self.jobs.remove(place_of(key)).call;
        for time in [call.job.options.deadline(), self.resting.remove(&key).flatten()] {
            time.map(|time| self.timers.remove(&(time, key)));
        }
        let line = line_of(&call);
        if self.lines.get_mut(&line).is_some_and(|keys| keys.remove(&key) && keys.is_empty()) {
            self.lines.remove(&line);
        }
        if self.jobs.is_empty() && self.jobs.capacity() > 1 << 14 {
            self.jobs = Slab::new();
        }
        Some(call)
    }

    fn end(&mut self, key: JobKey, error: Error) {
        if let Some(call) = self.remove(key) {
            call.fail(error, &mut self.events);
        }
    }

    pub fn cancel(&mut self, key: JobKey) {
        self.end(key, Stop::Cancel.error());
    }

    /// Ends the resting jobs of a map that has been dropped. Its others end when their turn comes.
    pub fn cancel_resting(&mut self, completions: &Arc<Completions>) {
        self.end_resting(&Stop::Cancel.error(), |call| call.reports_to(completions));
    }

    /// Ends the resting jobs that are `chosen` with `error`.
    pub fn end_resting(&mut self, error: &Error, chosen: impl Fn(&Call) -> bool) {
        let keys = self.resting.keys().filter(|&&key| chosen(&self.jobs[place_of(key)].call));
        keys.copied().collect::<Vec<_>>().into_iter().for_each(|key| self.end(key, error.clone()));
    }

    /// The pools that have resting jobs.
    pub fn resting_pools(&self) -> BTreeSet<Selection> {
        self.resting.keys().map(|&key| line_of(&self.jobs[place_of(key)].call).0).collect()
    }

    pub fn on_timer(&mut self, now: Instant) {
        while let Some(&(time, key)) = self.timers.first().filter(|timer| timer.0 <= now) {
            if self.jobs[place_of(key)].call.job.options.deadline().is_some_and(|it| it <= now) {
                self.end(key, Stop::Deadline.error());
            } else {
                self.timers.remove(&(time, key));
                self.resting.remove(&key);
                self.line_up(key);
            }
        }
    }
}

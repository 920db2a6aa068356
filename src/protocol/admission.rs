//! Decides which job may start above a task that is waiting.
//!
//! A call is one deeper than the task that makes it, and only a deeper job may start above a task.
//! So the deepest call can always start, and no stack holds more tasks than there are depths. The
//! deepest may be a method that waits for its actor, though. So what the actor's running method has
//! called counts as deep enough anywhere; above another such job, only once a probe has found a cycle.
//!
//! But the task cannot go on until that job has ended, and may hold a lock that the job wants. So a
//! deeper job starts only if the task's wait may depend on it. That is known at once for the task's
//! own children, and is otherwise found by a [probe](super::probes).

use std::collections::VecDeque;

use ringleader_shm::frame::Frame;
use ringleader_shm::heap::Token;
use smallvec::SmallVec;

use super::frames::{flag, kind};
use super::label::{Label, ObjectId};
use crate::base::WorkerId;

/// What a wait is for.
#[derive(Clone, Default)]
pub(crate) enum Awaited {
    /// Jobs that this process has submitted.
    #[default]
    Calls,
    /// An answer that no task can hold up, so that there is no need to start a job meanwhile.
    Answer,
    /// References, each with its owner, who runs its job. `is_open` if one has no job, or a channel
    /// is awaited too.
    References { results: SmallVec<[(ObjectId, WorkerId); 1]>, is_open: bool },
    /// One end of a channel, and whether this process has no other handle on that.
    Channel { end: Token, is_only_handle: bool },
}

impl Awaited {
    pub fn results(&self) -> &[(ObjectId, WorkerId)] {
        if let Self::References { results, .. } = self { results } else { &[] }
    }

    /// Whether any job in the cluster might end the wait, so that no probe can tell.
    pub fn is_open(&self) -> bool {
        matches!(self, Self::Channel { .. } | Self::References { is_open: true, .. })
    }
}

/// A probe that has come back: a task of `from` waits for this process, which waits for that task.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Cycle {
    pub from: WorkerId,
    /// That task waits for this reference, and not for a call.
    pub reference: Option<ObjectId>,
}

pub(crate) struct Admission {
    pub own_id: WorkerId,
    /// The least depth of a job that may start.
    pub floor: u8,
    pub admits_all: bool,
    /// The task has the flag [`FOR_ACTOR`](flag::FOR_ACTOR).
    pub is_for_actor: bool,
    /// The task is on the first thread, where [pinned](flag::PINNED) jobs run.
    pub takes_pinned: bool,
    pub awaited: Awaited,
    /// The workers that have the awaited calls, or may get them.
    pub callees: SmallVec<[WorkerId; 2]>,
    pub cycles: Vec<Cycle>,
    /// The references that the jobs on this thread's stack will set.
    pub promises: Vec<ObjectId>,
}

pub(crate) enum Choice {
    /// The job at this place in the queue.
    Start(usize),
    /// There is a job that would start if a probe showed that it must.
    Refused,
    Nothing,
}

fn reference_of(job: &Frame) -> Option<ObjectId> {
    (job.header.flags & flag::KEPT != 0).then(|| Some(Label::at_end_of(&job.payload)?.object))?
}

impl Admission {
    /// The references of this process that the wait depends on. Their jobs start at any depth.
    pub fn needed_references(&self) -> impl Iterator<Item = ObjectId> {
        let own = self.awaited.results().iter().filter(|it| it.1 == self.own_id).map(|it| it.0);
        own.chain(self.cycles.iter().filter_map(|cycle| cycle.reference))
    }

    /// Chooses among the jobs of `caller`.
    pub fn choose(&self, caller: WorkerId, queued: &VecDeque<Frame>) -> Choice {
        let is_needed = |id| self.needed_references().any(|it| it == id);
        // Those that were submitted before a needed job come first.
        let needed_depth = self.needed_references().next().and_then(|_| {
            queued
                .iter()
                .find(|job| reference_of(job).is_some_and(is_needed))
                .map(|it| it.header.depth)
        });
        let may_take = |job: &Frame| {
            job.header.kind == kind::JOB
                && (self.takes_pinned || job.header.flags & flag::PINNED == 0)
        };
        let mut choice = Choice::Nothing;
        for (at, job) in queued.iter().enumerate().filter(|it| may_take(it.1)) {
            let is_deep = job.header.depth >= self.floor || job.header.flags & flag::FOR_ACTOR != 0;
            let is_needed = Some(job.header.depth) == needed_depth;
            if !(is_deep || is_needed || job.header.flags & flag::KEPT != 0) {
                continue;
            }
            // It would wait for a job beneath it.
            if Label::all_in(&job.payload).any(|it| self.promises.contains(&it.object)) {
                continue;
            }
            let needs_cycle = self.is_for_actor && job.header.depth < self.floor;
            let may_start = if needs_cycle {
                self.has_cycle_with(caller)
            } else {
                self.may_depend_on(caller, job)
            };
            if is_needed || is_deep && may_start {
                // One caller's jobs of one depth keep their order. So do the methods that its tasks
                // call: the depth of an actor or a future varies with where it runs.
                let is_nested_method =
                    |it: &Frame| it.header.flags & flag::PINNED != 0 && it.header.depth > 0;
                let is_before = |other: &Frame| {
                    may_take(other)
                        && (other.header.depth == job.header.depth
                            || is_nested_method(job) && is_nested_method(other))
                        && !Label::all_in(&other.payload)
                            .any(|it| self.promises.contains(&it.object))
                };
                return Choice::Start(queued.iter().position(is_before).unwrap_or(at));
            }
            choice = Choice::Refused;
        }
        choice
    }

    fn has_cycle_with(&self, caller: WorkerId) -> bool {
        self.cycles.iter().any(|cycle| cycle.from == caller && cycle.reference.is_none())
    }

    fn may_depend_on(&self, caller: WorkerId, job: &Frame) -> bool {
        let is_own = caller == self.own_id;
        let has_awaited_channel = |end: &Token| {
            let channel = Label::parse(end.label()).map(|it| it.object).ok();
            Label::all_in(&job.payload).any(|it| Some(it.object) == channel)
        };
        self.admits_all
            || self.has_cycle_with(caller)
            || self.callees.contains(&caller) && (is_own || job.header.flags & flag::BLOCKING != 0)
            || is_own && self.awaited.is_open()
            || matches!(&self.awaited, Awaited::Channel { end, .. } if has_awaited_channel(end))
    }
}

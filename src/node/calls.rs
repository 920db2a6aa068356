//! The calls that this process has made to one peer.

use std::collections::BTreeSet;
use std::task::Waker;
use std::time::Instant;

use ringleader_shm::frame::Payload;

use super::{Peer, Stop};
use crate::task::{Options, Task};
use crate::{Error, Result};

/// A serial number in the high half, so that a late frame cannot name a newer call, and a place in
/// the table in the low half.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct CallId(pub u64);

impl CallId {
    /// In a revocation: whichever item of a pipeline is running.
    pub const ANY_ITEM: Self = Self(1 << 62);

    /// Whether it is the note for an item of a pipeline, and no call.
    pub fn is_item(self) -> bool {
        self.0 >> 62 == 1
    }

    #[inline]
    fn index(self) -> usize {
        self.0 as u32 as usize
    }
}

/// A call's encoded result, or its error.
pub(crate) type Outcome = Result<Payload>;

/// Who gets the outcome of a call.
pub(crate) enum Receiver {
    /// It is kept until the caller takes it.
    Caller(Option<Waker>),
    /// Nobody; a failure is logged.
    Log,
    /// Nobody any more. The service thread watches for it, to free what it holds.
    Abandoned,
    /// It is called with no lock held.
    Callback(Box<dyn FnOnce(Outcome) + Send>),
    /// One of the node's busy pools, with a number of its choice.
    Sink(SinkId, u64),
}

/// A place in [`Node::busy_pools`](super::Node::busy_pools).
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct SinkId(pub usize);

/// Takes outcomes as they come, and may move a job that never started to another peer.
pub(crate) trait Sink: Send + Sync {
    /// No peer's lock is held during this call.
    fn complete(&self, peer: &Peer, completions: Vec<Completion>);

    /// The cluster is shutting down: ends the jobs that are with no peer.
    fn close(&self);
}

pub(crate) struct Completion {
    /// The number in the call's [`Receiver::Sink`].
    pub token: u64,
    pub ending: Ending,
}

pub(crate) enum Ending {
    Finished(Outcome),
    /// The job never started, for this reason.
    Returned(Error),
}

impl Ending {
    #[inline]
    pub fn into_outcome(self) -> Outcome {
        match self {
            Self::Finished(outcome) => outcome,
            Self::Returned(error) => Err(error),
        }
    }
}

/// A call that has not been answered.
pub(super) struct Open {
    pub task: &'static Task,
    pub depth: u16,
    pub receiver: Receiver,
    pub options: Option<Box<Options>>,
    /// Why it was told to stop, and when its grace ends.
    pub stop: Option<Box<(Stop, Option<Instant>)>>,
}

/// Who gets the result of a *plain* call: one with no options and no waker, that was not stopped.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Taker {
    Caller,
    Sink(SinkId, u64),
}

/// Most calls go from `Plain` to `Vacant`, which moves and drops nothing.
#[repr(u8)]
enum Stage {
    /// With the next vacant place.
    Vacant(usize),
    Plain(u16, &'static Task, Taker),
    Open(Open),
    Done(Outcome),
}

impl Stage {
    /// Replaces a stage that is `Vacant` or `Plain`.
    #[inline(always)]
    fn overwrite(&mut self, with: Self) {
        debug_assert!(matches!(self, Self::Vacant(_) | Self::Plain(..)));
        std::mem::forget(std::mem::replace(self, with));
    }
}

#[derive(Default)]
pub(super) struct Calls {
    table: Vec<(CallId, Stage)>,
    /// The first vacant place, or the table's length.
    vacant: usize,
    /// How many calls are `Done`.
    done: usize,
    serial: u32,
    open: usize,
    /// How many of those have each depth above zero. Empty if none ever had.
    nested: Vec<usize>,
    /// The open calls that have a time limit or a grace.
    pub timed: BTreeSet<CallId>,
}

impl Calls {
    #[inline]
    pub fn open_count(&self) -> usize {
        self.open
    }

    /// How many open calls have this depth.
    pub fn open_at(&self, depth: u16) -> usize {
        match depth {
            0 => self.open - self.nested.iter().sum::<usize>(),
            _ => self.nested.get(usize::from(depth)).copied().unwrap_or(0),
        }
    }

    #[inline]
    pub fn has_nested(&self) -> bool {
        !self.nested.is_empty()
    }

    #[inline]
    fn count_closed(&mut self, depth: u16) {
        self.open -= 1;
        if depth > 0 {
            self.nested[usize::from(depth)] -= 1;
        }
    }

    /// Whether so many calls are open that frames come and go in runs.
    #[inline]
    pub fn is_streaming(&self) -> bool {
        self.open >= 32
    }

    /// The id that the next [`Self::insert`] will use.
    #[inline]
    pub fn next_id(&self) -> CallId {
        CallId(u64::from(self.serial + 1) << 32 | self.vacant as u64)
    }

    #[inline(always)]
    pub fn insert(
        &mut self,
        task: &'static Task,
        depth: u16,
        receiver: Receiver,
        options: Option<&Options>,
    ) {
        let (id, at) = (self.next_id(), self.vacant);
        if depth > 0 || at == self.table.len() {
            self.prepare(depth);
        }
        let (slot, stage) = &mut self.table[at];
        if let Stage::Vacant(next) = *stage {
            (*slot, self.vacant) = (id, next);
        }
        match (receiver, options) {
            (Receiver::Caller(None), None) => {
                stage.overwrite(Stage::Plain(depth, task, Taker::Caller));
            }
            (Receiver::Sink(sink, token), None) => {
                stage.overwrite(Stage::Plain(depth, task, Taker::Sink(sink, token)));
            }
            (receiver, options) => {
                let options = options.cloned().map(Box::new);
                *stage = Stage::Open(Open { task, depth, receiver, options, stop: None });
            }
        }
        self.skip_id();
        self.open += 1;
    }

    #[inline(never)]
    fn prepare(&mut self, depth: u16) {
        if let depth @ 1.. = usize::from(depth) {
            self.nested.resize(self.nested.len().max(depth + 1), 0);
            self.nested[depth] += 1;
        }
        if self.vacant == self.table.len() {
            self.table.push((CallId(0), Stage::Vacant(self.vacant + 1)));
        }
    }

    #[inline(always)]
    pub fn skip_id(&mut self) {
        // Notes need ids below 2⁶³, and pipelines use the upper half of those.
        self.serial = (self.serial + 1) % (1 << 29);
    }

    #[inline(always)]
    fn stage(&mut self, id: CallId) -> Option<&mut Stage> {
        self.table.get_mut(id.index()).filter(|entry| entry.0 == id).map(|entry| &mut entry.1)
    }

    #[inline(always)]
    pub fn is_open(&mut self, id: CallId) -> bool {
        matches!(self.stage(id), Some(Stage::Plain(..) | Stage::Open(_)))
    }

    /// An open call, which is no longer plain afterwards.
    pub fn get_open(&mut self, id: CallId) -> Option<&mut Open> {
        let stage = self.stage(id)?;
        if let Stage::Plain(depth, task, taker) = *stage {
            let receiver = match taker {
                Taker::Caller => Receiver::Caller(None),
                Taker::Sink(sink, token) => Receiver::Sink(sink, token),
            };
            *stage = Stage::Open(Open { task, depth, receiver, options: None, stop: None });
        }
        if let Stage::Open(call) = stage { Some(call) } else { None }
    }

    /// The open calls, oldest first.
    pub fn open_ids(&self) -> Vec<CallId> {
        let open = self.table.iter().filter(|it| matches!(it.1, Stage::Plain(..) | Stage::Open(_)));
        let mut ids: Vec<_> = open.map(|entry| entry.0).collect();
        ids.sort_unstable();
        ids
    }

    /// Marks a call as answered. [`Self::keep`] or [`Self::take`] must follow.
    pub fn close(&mut self, id: CallId) -> Option<Open> {
        self.get_open(id)?;
        let done = Stage::Done(Ok(Payload::default()));
        let Stage::Open(call) = std::mem::replace(self.stage(id)?, done) else { return None };
        self.count_closed(call.depth);
        self.done += 1;
        self.timed.remove(&id);
        Some(call)
    }

    pub fn keep(&mut self, id: CallId, outcome: Outcome) {
        self.table[id.index()].1 = Stage::Done(outcome);
    }

    /// If the call is plain, who gets its result.
    #[inline(always)]
    pub fn taker(&mut self, id: CallId) -> Option<Taker> {
        if let Stage::Plain(.., taker) = *self.stage(id)? { Some(taker) } else { None }
    }

    /// Ends a plain call. Its `result`, if given, is kept for [`Self::take`].
    #[inline(always)]
    pub fn end_plain(&mut self, id: CallId, result: Option<&mut Payload>) {
        let stage = &mut self.table[id.index()].1;
        let Stage::Plain(depth, ..) = *stage else { return };
        match result {
            Some(result) => {
                stage.overwrite(Stage::Done(Ok(std::mem::take(result))));
                self.done += 1;
            }
            None => stage.overwrite(Stage::Vacant(std::mem::replace(&mut self.vacant, id.index()))),
        }
        self.count_closed(depth);
        self.shrink_if_empty();
    }

    /// Removes a call if it has been answered.
    #[inline]
    pub fn take(&mut self, id: CallId) -> Option<Outcome> {
        let vacant = Stage::Vacant(self.vacant);
        let stage = self.stage(id).filter(|stage| matches!(stage, Stage::Done(_)))?;
        let Stage::Done(outcome) = std::mem::replace(stage, vacant) else { return None };
        (self.vacant, self.done) = (id.index(), self.done - 1);
        self.shrink_if_empty();
        Some(outcome)
    }

    #[inline(always)]
    fn shrink_if_empty(&mut self) {
        if self.table.len() > 1 << 14 && self.open + self.done == 0 {
            (self.table, self.vacant) = (Vec::new(), 0);
        }
    }
}

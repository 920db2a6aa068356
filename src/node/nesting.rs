//! Calls that tasks make.
//!
//! A call is one deeper than the task that makes it. While a task waits, its thread runs only jobs
//! that are deeper than the task. The deepest call can therefore always start, and no stack holds
//! more tasks than there are depths.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::num::NonZeroUsize;
use std::ptr::NonNull;
use std::sync::Arc;
use std::task::Waker;
use std::time::Instant;

use ringleader_shm::frame::{Frame, Header};
use ringleader_shm::link::NOTE_SLOTS;

use super::intake::NextJob;
use super::{Callers, Condition, Node, Peer};
use crate::protocol::{Label, ObjectId, flag, kind};
use crate::{Error, ErrorKind, Result};

const MAX_DEPTH: usize = 128;

/// The job that a thread is running.
#[derive(Clone, Copy)]
pub(crate) struct Level {
    /// The address of its node.
    node: NonZeroUsize,
    pub call: u64,
    pub slot: u32,
    /// The depth of the calls that it makes, and the least of those that may start above it.
    floor: u16,
    pub flags: u8,
}

thread_local! {
    static LEVEL: Cell<Option<Level>> = const { Cell::new(None) };
    /// The references that the jobs on this thread's stack will set.
    static PROMISES: RefCell<Vec<ObjectId>> = const { RefCell::new(Vec::new()) };
}

/// Keeps jobs that are given `reference` from starting above this one, until the result is dropped.
pub(crate) fn promise(reference: ObjectId) -> impl Drop {
    struct Kept;
    impl Drop for Kept {
        fn drop(&mut self) {
            PROMISES.with_borrow_mut(Vec::pop);
        }
    }
    PROMISES.with_borrow_mut(|promises| promises.push(reference));
    Kept
}

/// The jobs that a waiting task lets its thread start.
#[derive(Clone, Copy)]
pub(super) struct Admission {
    pub least_depth: u16,
    /// Also the job whose result goes here, whatever its depth.
    pub awaited: Option<ObjectId>,
}

impl Admission {
    /// The place of the job to start among one caller's.
    pub fn choose(self, queued: &VecDeque<Frame>) -> Option<usize> {
        let is_awaited = |job: &&Frame| {
            job.header.flags & flag::KEPT != 0
                && Label::at_end_of(&job.payload).map(|it| it.object) == self.awaited
        };
        // Those that were submitted before it come first.
        let awaited_depth =
            self.awaited.and_then(|_| queued.iter().find(is_awaited)).map(|it| it.header.depth);
        let is_deep = |depth| depth >= self.least_depth || Some(depth) == awaited_depth;
        PROMISES.with_borrow(|promises| {
            let would_wait_for_us = |job: &Frame| {
                !promises.is_empty()
                    && Label::all_in(&job.payload).any(|it| promises.contains(&it.object))
            };
            queued.iter().position(|job| {
                job.header.kind == kind::JOB && is_deep(job.header.depth) && !would_wait_for_us(job)
            })
        })
    }
}

impl Level {
    #[inline]
    pub fn current() -> Option<Self> {
        LEVEL.get()
    }

    /// Makes `job` this thread's current one until the result is dropped.
    #[inline]
    pub fn enter(node: &Node, slot: usize, job: &Header) -> impl Drop + use<> {
        let (node, floor) = (NonNull::from(node).addr(), job.depth.saturating_add(1));
        Self { node, call: job.call, slot: slot as u32, floor, flags: job.flags }.install()
    }

    /// Lets jobs of any depth start above this one, until the result is dropped.
    pub fn open_to_all(self) -> impl Drop {
        Self { floor: 0, ..self }.install()
    }

    /// The slot of a job that runs above this one.
    pub fn next_slot(self, node: &Node) -> usize {
        self.slot as usize + node.rules.threads
    }

    #[inline]
    fn install(self) -> impl Drop {
        struct Restore(Option<Level>);
        impl Drop for Restore {
            #[inline]
            fn drop(&mut self) {
                LEVEL.set(self.0);
            }
        }
        Restore(LEVEL.replace(Some(self)))
    }
}

impl Node {
    /// The job that this thread is running for this node.
    #[inline]
    pub(super) fn level(&self) -> Option<Level> {
        LEVEL.get().filter(|level| level.node == NonNull::from(self).addr())
    }

    /// The depth of a call that this thread makes now.
    #[inline]
    pub fn depth(&self) -> u16 {
        self.level().map_or(0, |level| level.floor)
    }

    /// A thread needs a slot for each depth, one for depth zero and one for a pipeline's stage.
    fn max_depth(&self) -> usize {
        MAX_DEPTH.min(NOTE_SLOTS / self.rules.threads - 2)
    }

    pub(super) fn check_depth(&self, depth: u16) -> Result<()> {
        let why = || format!("calls are nested more than {} deep", self.max_depth());
        match usize::from(depth) <= self.max_depth() {
            true => Ok(()),
            false => Err(Error::new(ErrorKind::TooLarge, why())),
        }
    }

    /// Waits for a task's `condition`, and meanwhile runs the jobs that are deeper than the task.
    #[inline(never)]
    pub(super) fn wait_helping<T>(
        &self,
        condition: &mut dyn Condition<Output = T>,
        level: Level,
        deadline: Option<Instant>,
    ) -> Option<T> {
        if let Some(output) = condition.poll(None) {
            return Some(output);
        }
        let (mut callers, mut job, slot) =
            (Callers::default(), Frame::default(), level.next_slot(self));
        if condition.is_brief() || usize::from(level.floor) > self.max_depth() {
            return self.wait_alone(condition, deadline);
        }
        let (least_depth, awaited) = (level.floor, condition.awaited_job());
        loop {
            let next = NextJob::new(
                self,
                &mut callers,
                slot,
                Some(Admission { least_depth, awaited }),
                &mut job,
            );
            if let Some(output) = self.wait_alone(Either(condition, next), deadline)? {
                return Some(output);
            }
            condition.set_aside();
            job.header.depth = job.header.depth.max(level.floor);
            (self.hooks.run_nested)(callers.latest(), slot, &mut job);
            if deadline.is_some_and(|deadline| Instant::now() >= deadline) {
                return condition.poll(None);
            }
        }
    }
}

/// Gives the condition's output, or `None` for a job.
struct Either<'a, T>(&'a mut dyn Condition<Output = T>, NextJob<'a>);

impl<T> Condition for Either<'_, T> {
    type Output = Option<T>;

    fn peers(&self) -> &[Arc<Peer>] {
        self.0.peers()
    }

    fn callers(&self) -> &[Arc<Peer>] {
        self.1.callers()
    }

    fn poll(&mut self, waker: Option<&Waker>) -> Option<Option<T>> {
        self.0.poll(waker).map(Some).or_else(|| self.1.poll(waker).map(|_| None))
    }

    fn is_stirred(&self) -> bool {
        self.0.is_stirred() || self.1.is_stirred()
    }

    fn is_crowded(&self) -> bool {
        self.0.is_crowded()
    }

    fn patience(&self) -> u32 {
        self.0.patience()
    }
}

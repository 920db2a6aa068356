//! What every form of `map` shares: how far to read ahead, and in which order to yield.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::task::{Context, Poll};

use ringleader_shm::frame::Payload;
use slab::Slab;

use super::handle::Pool;
use crate::base::{Error, Result, WorkerId};
use crate::client::pending::undecodable;
use crate::client::verbs::{Target, write};
use crate::protocol::RESULT_BUDGET;
use crate::protocol::call::Route;
use crate::protocol::completions::Completion;
use crate::runtime::{AsyncWait, MapCalls, Node};
use crate::task::{Decode, EncodedJob, Job, Task};

/// The most bytes of results that wait to be yielded, beside enough to keep each worker busy.
const HELD_BYTES: usize = 64 << 20;
/// How many jobs are read ahead of the results, for each worker.
const READ_AHEAD: usize = 4096;

/// What [`Pool::map`](crate::Pool::map) takes: any `IntoIterator`, of [jobs](IntoJob). It is there for
/// the error that a closure gets.
#[diagnostic::on_unimplemented(
    message = "`map` takes an iterator of jobs, and `{Self}` is none",
    label = "not an iterator of jobs",
    note = "make a job of a closure and its argument: `pool.map(items.map(|item| ringleader::job(item, |item| ..)))`",
    note = "for a range of integers there is `pool.map_range(range, shared, |shared, index| ..)`"
)]
pub trait Jobs: Sized {
    /// Its `IntoIterator::Item`.
    type Item;
    /// Its `IntoIterator::IntoIter`.
    type Iter: Iterator<Item = Self::Item>;

    #[doc(hidden)]
    fn __iter(self) -> Self::Iter;
}

// With `I::IntoIter` in place of `Iter`, the compiler would only say that a closure is no iterator.
#[diagnostic::do_not_recommend]
impl<J, Iter: Iterator<Item = J>, I: IntoIterator<Item = J, IntoIter = Iter>> Jobs for I {
    type Item = J;
    type Iter = Iter;

    fn __iter(self) -> Iter {
        self.into_iter()
    }
}

/// A [`Job`], or a `Result` of one.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a job",
    note = "make one with `name::job(..)` for a `#[task]`, or with `ringleader::job(argument, closure)`"
)]
pub trait IntoJob<'a>: sealed::Sealed {
    /// The job's result.
    type Output;

    #[doc(hidden)]
    fn into_job(self) -> Result<Job<'a, Self::Output>>;
}

mod sealed {
    pub trait Sealed {}
    impl<T> Sealed for super::Job<'_, T> {}
    impl<T> Sealed for super::Result<super::Job<'_, T>> {}
}

impl<'a, T> IntoJob<'a> for Job<'a, T> {
    type Output = T;

    #[inline]
    fn into_job(self) -> Result<Self> {
        Ok(self)
    }
}

impl<'a, T> IntoJob<'a> for Result<Job<'a, T>> {
    type Output = T;

    #[inline]
    fn into_job(self) -> Self {
        self
    }
}

/// A job that has been read and not yielded.
struct Slot<T> {
    /// Its place in the source.
    index: usize,
    state: State<T>,
    /// It stands apart so that it is filled in place, which saves two copies.
    value: Payload,
}

enum State<T> {
    Running(&'static Task, Decode<T>),
    Done(&'static Task, Decode<T>, WorkerId),
    Failed(Error),
}

impl<T> Slot<T> {
    #[inline(always)]
    fn new(index: usize, state: State<T>) -> Self {
        Self { index, state, value: Payload::default() }
    }

    #[inline(always)]
    fn is_running(&self) -> bool {
        matches!(self.state, State::Running(..))
    }
}

pub(super) struct MapWindow<T> {
    node: Arc<Node>,
    calls: MapCalls,
    is_ordered: bool,
    pub limit: Option<usize>,
    slots: Slab<Slot<T>>,
    /// Slots in the order of yielding. An unordered map adds them as they finish.
    order: VecDeque<usize>,
    /// The jobs that workers have returned because too many results were unread, and their slots,
    /// by their places in the source.
    deferred: BTreeMap<usize, (usize, Box<EncodedJob>)>,
    read: usize,
    running: usize,
    held_bytes: usize,
    /// How many jobs may run at once, judging by the size of the latest result.
    most_running: usize,
    /// How many more results may be yielded before the workers are looked at.
    yields_until_look: usize,
    /// The task that was iterating over it has been cancelled.
    is_cancelled: bool,
    polling: AsyncWait,
}

impl<T> MapWindow<T> {
    pub fn new(pool: &Pool, is_ordered: bool) -> Self {
        let route: Route = pool.route(0);
        let window = Self {
            node: pool.node().clone(),
            calls: MapCalls::new(pool.node(), route, pool.members().clone()),
            is_ordered,
            limit: None,
            slots: Slab::new(),
            order: VecDeque::new(),
            deferred: BTreeMap::new(),
            read: 0,
            running: 0,
            held_bytes: 0,
            most_running: usize::MAX,
            yields_until_look: 0,
            is_cancelled: false,
            polling: AsyncWait::default(),
        };
        window.publish_room();
        window
    }

    /// How many jobs have been read and not yielded.
    pub fn len(&self) -> usize {
        self.slots.len()
    }

    /// Whether another job should be read from the source.
    #[inline]
    pub fn wants_job(&self) -> bool {
        self.slots.len() < self.limit.unwrap_or(READ_AHEAD * self.calls.workers())
            && self.deferred.is_empty()
            && self.may_send()
    }

    #[inline]
    fn may_send(&self) -> bool {
        let workers = self.calls.workers();
        (!self.calls.is_full() || self.slots.len() < 2 * workers)
            // Other callers may keep the pool full for ever.
            && (self.calls.capacity() > 0 || self.running < workers)
            && self.running < self.most_running
            && !self.is_cancelled
    }

    #[inline]
    fn publish_room(&self) {
        // Each worker can add its budget to what is here.
        let on_the_way = self.calls.workers() * RESULT_BUDGET;
        let most_held = HELD_BYTES.saturating_sub(on_the_way).max(HELD_BYTES / 4);
        self.calls.set_room(most_held.saturating_sub(self.held_bytes));
    }

    #[inline]
    pub fn push(&mut self, job: Result<Job<'_, T>>) {
        match job {
            Ok(mut job) => {
                self.push_with(job.task(), job.decoder(), |node, it| write(node, &mut job, it))
            }
            Err(error) => self.add(Err(error)),
        }
    }

    /// Adds a job that `write` writes.
    #[inline(always)]
    pub fn push_with(
        &mut self,
        task: &'static Task,
        decode: Decode<T>,
        write: impl FnOnce(&Node, &mut EncodedJob) -> Result<()>,
    ) {
        let (slot, mut encoded) = (self.slots.vacant_key(), EncodedJob::blank(task));
        let sent =
            write(&self.node, &mut encoded).and_then(|()| self.calls.submit(&mut encoded, slot));
        self.running += usize::from(sent.is_ok());
        self.add(sent.map(|()| State::Running(task, decode)));
    }

    #[inline(always)]
    fn add(&mut self, state: Result<State<T>>) {
        if self.is_ordered || state.is_err() {
            self.order.push_back(self.slots.vacant_key());
        }
        self.slots.insert(Slot::new(self.read, state.unwrap_or_else(State::Failed)));
        self.read += 1;
    }

    /// The place in the source that the next job gets.
    pub fn next_place(&self) -> usize {
        self.read
    }

    /// Whether the task that was iterating over it has been cancelled.
    pub fn is_cancelled(&self) -> bool {
        self.is_cancelled
    }

    /// Sends the deferred jobs that there is room for, and the one that nothing can be yielded without.
    #[cold]
    fn resubmit(&mut self) {
        while let Some((_, &(slot, _))) = self.deferred.first_key_value() {
            let is_needed = self.order.front().map_or(self.running == 0, |&next| next == slot);
            let next = (is_needed || self.may_send()).then(|| self.deferred.pop_first());
            let Some((_, (_, mut job))) = next.flatten() else { return };
            match self.calls.submit(&mut job, slot) {
                Ok(()) => self.running += 1,
                Err(error) => self.end(slot, State::Failed(error)),
            }
        }
    }

    /// Takes in what has finished, now and then, so that workers are fed while results are yielded.
    #[inline]
    pub fn look_if_due(&mut self) {
        if let Err(error) = self.node.check_process() {
            self.fail_running(&error);
        } else if self.yields_until_look == 0 {
            self.calls.collect();
            self.sort_arrivals();
        } else if !self.deferred.is_empty() {
            self.resubmit();
        }
    }

    pub fn look_now(&mut self) {
        self.yields_until_look = 0;
        self.look_if_due();
    }

    #[cold]
    fn fail_running(&mut self, error: &Error) {
        let running = self.slots.iter().filter(|it| it.1.is_running());
        for slot in running.map(|it| it.0).collect::<Vec<_>>() {
            self.end(slot, State::Failed(error.clone()));
        }
        self.deferred.clear();
        self.running = 0;
    }

    #[inline]
    fn end(&mut self, slot: usize, state: State<T>) {
        self.slots[slot].state = state;
        if !self.is_ordered {
            self.order.push_back(slot);
        }
    }

    /// Whether the next result is here.
    #[inline]
    pub fn has_outcome(&self) -> bool {
        self.order.front().is_some_and(|&slot| !self.slots[slot].is_running())
    }

    #[inline]
    pub fn pop(&mut self) -> Option<(usize, Result<T>)> {
        self.has_outcome().then_some(())?;
        let Slot { index, state, mut value } = self.slots.remove(self.order.pop_front()?);
        self.yields_until_look = self.yields_until_look.saturating_sub(1);
        match state {
            State::Done(task, decode, worker) => {
                self.held_bytes -= size_of_result(&value);
                self.publish_room();
                Some((index, decode(&mut value).map_err(|error| undecodable(error, task, worker))))
            }
            State::Failed(error) => Some((index, Err(error))),
            State::Running(..) => None,
        }
    }

    /// Blocks until something has changed. If the waiting task is cancelled, that error is all that
    /// is left to yield.
    pub fn wait(&mut self) {
        if let Err(error) = self.node.wait(&mut self.calls, None) {
            let first = self.slots.iter().map(|it| it.1.index).min().unwrap_or(self.read);
            self.calls.abandon();
            (self.slots, self.deferred, self.is_cancelled) = (Slab::new(), BTreeMap::new(), true);
            self.order = [self.slots.insert(Slot::new(first, State::Failed(error)))].into();
        }
        self.sort_arrivals();
    }

    pub fn poll_wait(&mut self, context: &Context<'_>) -> Poll<()> {
        self.polling.poll(&self.node, &mut self.calls, context).map(|()| self.sort_arrivals())
    }

    fn sort_arrivals(&mut self) {
        self.yields_until_look = 1 + self.running / 4;
        let (mut arrivals, mut latest_size) = (std::mem::take(&mut self.calls.arrivals), None);
        self.running -= arrivals.len();
        for arrival in &mut arrivals {
            match *arrival {
                Completion::Value { token, worker, ref mut value } => {
                    let slot = &mut self.slots[token];
                    let State::Running(task, decode) = slot.state else { continue };
                    self.held_bytes += *latest_size.insert(size_of_result(value));
                    slot.value.take_from(value);
                    self.end(token, State::Done(task, decode, worker));
                }
                Completion::Failed { token, ref error } => {
                    self.end(token, State::Failed(error.clone()))
                }
                Completion::Deferred { token, ref mut job } => {
                    let blank = Box::new(EncodedJob::blank(job.task));
                    let job = std::mem::replace(job, blank);
                    self.deferred.insert(self.slots[token].index, (token, job));
                }
            }
        }
        arrivals.clear();
        self.calls.arrivals = arrivals;
        self.publish_room();
        if let Some(size) = latest_size {
            let each = (RESULT_BUDGET / size.max(1)).max(self.node.config.threads + 1);
            self.most_running = each * self.calls.workers();
        }
        if !self.deferred.is_empty() {
            self.resubmit();
        }
    }
}

#[inline]
fn size_of_result(value: &Payload) -> usize {
    value.shared_len().max(value.body().len())
}

impl<T> Drop for MapWindow<T> {
    fn drop(&mut self) {
        if self.running > 0 && !self.is_cancelled && !self.node.is_inherited() {
            self.calls.abandon();
        }
    }
}

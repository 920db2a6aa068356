//! What every form of `map` shares: how far to read ahead, and in which order to yield.

mod batches;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use ringleader_shm::frame::Payload;
use ringleader_shm::heap::Log;
use slab::Slab;

use super::batch::{Batch, Batching, Logged};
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
/// Batches are taken apart when nothing has finished for so long, so that their jobs can move.
const STALL: Duration = Duration::from_millis(10);

/// A job that has been read and not yielded, or several neighbours.
struct Slot<T> {
    /// Its place in the source, or the first one's.
    index: usize,
    state: State<T>,
    /// It has been sent as a batch, though it may stand for only one job by now.
    is_batch: bool,
    /// It stands apart so that it is filled in place, which saves two copies.
    value: Payload,
}

enum State<T> {
    Running(&'static Task, Decode<T>),
    Done(&'static Task, Decode<T>, WorkerId),
    Failed(Error),
    Logged(Box<Logged<T>>),
}

impl<T> Slot<T> {
    #[inline(always)]
    fn new(index: usize, state: State<T>) -> Self {
        Self { index, state, is_batch: false, value: Payload::default() }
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
    /// The jobs that workers have returned because too many results were unread, or that a batch has left
    /// undone, and their slots, by their places in the source.
    deferred: BTreeMap<usize, (usize, Box<EncodedJob>)>,
    batching: Batching,
    /// The latest jobs, which have no slot yet.
    unsent: Option<Batch<T>>,
    /// Those that are running, by their slots, and when they were sent.
    batches: BTreeMap<usize, (Batch<T>, Log, Instant)>,
    /// The log that results are being yielded from, and the next one's place in the source.
    reading: Option<(usize, Logged<T>)>,
    logged_value: Payload,
    /// How many jobs have been given a slot, and how many of those have been yielded.
    read: usize,
    yielded: usize,
    /// How many calls are open.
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
            batching: Batching::new(pool),
            unsent: None,
            batches: BTreeMap::new(),
            reading: None,
            logged_value: Payload::default(),
            read: 0,
            yielded: 0,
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
    #[inline]
    pub fn len(&self) -> usize {
        self.read - self.yielded + self.unsent.as_ref().map_or(0, Batch::len)
    }

    /// Whether another job should be read from the source.
    #[inline]
    pub fn wants_job(&self) -> bool {
        // While batches are under way, it waits until there is room for a whole one.
        let margin = || if self.batches.is_empty() { 0 } else { self.batching.len() };
        let limit = || READ_AHEAD * self.calls.workers() - margin();
        self.unsent.is_some()
            || self.len() < self.limit.unwrap_or_else(limit)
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
    pub fn push(&mut self, job: Result<&mut Job<'_, T>>) {
        match job {
            Ok(job) => self.push_with(job.task(), job.decoder(), |node, it| write(node, job, it)),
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
        let mut encoded = EncodedJob::blank(task);
        let written = write(&self.node, &mut encoded);
        self.send(written.map(|()| &mut encoded), decode);
    }

    #[inline]
    fn send(&mut self, job: Result<&mut EncodedJob>, decode: Decode<T>) {
        let state = job.and_then(|job| {
            self.calls.submit(job, self.slots.vacant_key(), false)?;
            Ok(State::Running(job.task, decode))
        });
        self.add(state);
    }

    #[inline(always)]
    fn add(&mut self, state: Result<State<T>>) {
        if self.is_ordered || state.is_err() {
            self.order.push_back(self.slots.vacant_key());
        }
        self.running += usize::from(state.is_ok());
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
            match self.calls.submit(&mut job, slot, self.slots[slot].is_batch) {
                Ok(()) => self.running += 1,
                Err(error) => {
                    self.split(slot);
                    self.end(slot, State::Failed(error));
                }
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
        self.split_all();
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
        self.reading.is_some()
            || self.order.front().is_some_and(|&slot| !self.slots[slot].is_running())
    }

    /// The next result, if it is in the log that is being read.
    #[inline(always)]
    pub fn pop_logged(&mut self) -> Option<(usize, Result<T>)> {
        let (index, results) = self.reading.as_mut()?;
        let next = (*index, results.next(&mut self.logged_value));
        (*index, self.yielded) = (*index + 1, self.yielded + 1);
        if results.left == 0 {
            self.end_reading();
        }
        Some(next)
    }

    #[inline(never)]
    fn end_reading(&mut self) {
        self.held_bytes -= self.reading.take().map_or(0, |it| it.1.log.size());
    }

    #[inline]
    pub fn pop(&mut self) -> Option<(usize, Result<T>)> {
        if self.reading.is_some() || !self.has_outcome() {
            return self.pop_logged();
        }
        let Slot { index, state, mut value, .. } = self.slots.remove(self.order.pop_front()?);
        self.yielded += usize::from(!matches!(state, State::Logged(_)));
        self.yields_until_look = self.yields_until_look.saturating_sub(1);
        match state {
            State::Done(task, decode, worker) => {
                self.held_bytes -= size_of_result(&value);
                self.publish_room();
                Some((index, decode(&mut value).map_err(|error| undecodable(error, task, worker))))
            }
            State::Failed(error) => Some((index, Err(error))),
            State::Logged(results) => {
                self.reading = Some((index, *results));
                self.pop_logged()
            }
            State::Running(..) => None,
        }
    }

    /// Blocks until something has changed. If the waiting task is cancelled, that error is all that
    /// is left to yield.
    pub fn wait(&mut self) {
        let deadline = (!self.batches.is_empty()).then(|| Instant::now() + STALL);
        match self.node.wait(&mut self.calls, deadline) {
            Ok(Some(())) => {}
            Ok(None) => self.split_all(),
            Err(error) => {
                let first = self.slots.iter().map(|it| it.1.index).min().unwrap_or(self.read);
                self.abandon();
                (self.slots, self.deferred) = (Slab::new(), BTreeMap::new());
                self.order = [self.slots.insert(Slot::new(first, State::Failed(error)))].into();
                (self.yielded, self.is_cancelled) = (self.read - 1, true);
            }
        }
        self.sort_arrivals();
    }

    /// Discards the outcomes of its jobs, and cancels those that have not started.
    fn abandon(&mut self) {
        std::mem::take(&mut self.batches).values().for_each(|(_, log, _)| _ = log.close());
        self.calls.abandon();
    }

    pub fn poll_wait(&mut self, context: &Context<'_>) -> Poll<()> {
        self.polling.poll(&self.node, &mut self.calls, context).map(|()| self.sort_arrivals())
    }

    fn sort_arrivals(&mut self) {
        self.yields_until_look = 1 + self.running / 4;
        let (mut arrivals, mut latest_size) = (std::mem::take(&mut self.calls.arrivals), None);
        self.running -= arrivals.len();
        let mut finished = arrivals.len();
        for arrival in &mut arrivals {
            if !self.batches.is_empty()
                && let Completion::Value { token, .. } | Completion::Failed { token, .. } = *arrival
            {
                finished += self.split(token);
            }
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
        if !self.batches.is_empty() {
            self.split_overdue();
        }
        self.publish_room();
        self.batching.count(finished, latest_size);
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
            self.abandon();
        }
    }
}

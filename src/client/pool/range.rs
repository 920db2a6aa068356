//! Maps a range of integers, in parts that are as long as a worker gets through in a moment.

use std::collections::BTreeMap;
use std::error::Error as StdError;
use std::fmt;
use std::iter::FusedIterator;
use std::marker::PhantomData;
use std::ops::Range;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use futures_core::Stream;
use ringleader_shm::frame::{INLINE_LIMIT, Payload};
use ringleader_shm::heap::Log;
use rkyv::with::Identity;

use super::handle::Pool;
use super::range_part::{Part, RangeClosure, RangeIndex};
use super::window::MapWindow;
use crate::base::{Error, Result};
use crate::client::verbs::Target;
use crate::codec::{self, parameters::Travels};
use crate::task::Task;
use crate::task::closure::{Fallible, Whole, refuse_captures};

/// How long a worker goes on with one part. Parts are sized to take half of it.
const TIME_SLICE: Duration = Duration::from_millis(2);
/// The most bytes of results in the log of one part.
const MOST_LOGGED: usize = 512 << 10;
/// How many parts each thread of the pool is given ahead; and how many items, where each is a part.
const PARTS_AHEAD: usize = 4;
const ITEMS_AHEAD: usize = 256;
/// No new part is begun while so many bytes of results, or so many parts for each thread, are unread.
const MOST_HELD: usize = 32 << 20;
const MOST_PARTS: usize = 1024;
/// So many short results are copied out of a log at once.
const SHORT_RUN: u64 = 128;

impl Pool {
    /// Calls `closure(&shared, index)` on the workers for each index of a range, and yields the results
    /// in order. The rules of [`job`](crate::job) hold for the closure.
    ///
    /// Workers get the range in parts of about a millisecond, so an item costs about 20 ns. Still
    /// each runs at most once, and one that panics or crashes is an error in its own place only.
    /// `shared` is decoded for each part: put a large value in a [`Shared`](crate::Shared). While the pool
    /// has a worker on another host, and under [`guard_memory`](crate::ClusterBuilder::guard_memory), each
    /// item is a job of its own.
    ///
    /// It is lazy, as [`map`](Self::map) is.
    ///
    /// ```
    /// # fn main() -> ringleader::Result<()> {
    /// # ringleader::init();
    /// # let cluster = ringleader::Cluster::builder().workers(2).start()?;
    /// let words = ringleader::Shared::new(&vec!["a".to_owned(), "few".to_owned()])?;
    /// let lengths = cluster.pool().map_range(0..2, words, |words, at: usize| words[at].len());
    /// assert_eq!(lengths.collect::<Result<Vec<_>, _>>()?, [1, 3]);
    /// # Ok(()) }
    /// ```
    pub fn map_range<N, S, T, F>(&self, range: Range<N>, shared: S, closure: F) -> MapRange<T>
    where
        N: RangeIndex,
        S: Travels,
        T: Travels,
        F: Fn(&S, N) -> T + Send,
    {
        const { refuse_captures::<F>() }
        MapRange::new(self, range, shared, RangeClosure::<S, N, F, Whole>::task(closure))
    }

    /// Like [`map_range`](Self::map_range), for a closure that can fail.
    pub fn try_map_range<N, S, T, E, F>(
        &self,
        range: Range<N>,
        shared: S,
        closure: F,
    ) -> MapRange<T>
    where
        N: RangeIndex,
        S: Travels,
        T: Travels,
        E: Into<Box<dyn StdError + Send + Sync>>,
        F: Fn(&S, N) -> Result<T, E> + Send,
    {
        const { refuse_captures::<F>() }
        MapRange::new(self, range, shared, RangeClosure::<S, N, F, Fallible>::task(closure))
    }
}

/// The results of [`Pool::map_range`].
#[must_use = "no item is run until results are asked for"]
pub struct MapRange<T> {
    parts: Parts,
    /// The results that are yielded next: first these bodies from the last, and then `current`.
    short: Vec<u128>,
    current: Results,
    /// How many results follow those in `short`.
    left: u64,
    value: Payload,
    result: PhantomData<fn() -> T>,
}

/// Items, counted from the start of the range.
#[derive(Clone, Copy)]
struct Items {
    start: u64,
    end: u64,
    /// How often they have been tried.
    attempts: u32,
}

/// Those of some neighbouring items: first so many in a log, and then so many times the job's outcome.
#[derive(Default)]
struct Results {
    log: Option<Log>,
    logged: u64,
    last: Option<(Result<Payload>, u64)>,
}

impl Results {
    fn size(&self) -> usize {
        let value = self.last.as_ref().and_then(|it| it.0.as_ref().ok());
        let of_value = value.map_or(0, |it| it.shared_len().max(it.body().len()));
        self.log.as_ref().map_or(0, Log::size) + of_value
    }

    fn len(&self) -> u64 {
        self.logged + self.last.as_ref().map_or(0, |it| it.1)
    }
}

struct Parts {
    pool: Pool,
    task: &'static Task,
    shared: Result<Payload>,
    /// The bits of the range's first index.
    first: u64,
    timeout: Option<Duration>,
    retries: u32,
    window: MapWindow<Payload>,
    /// These two are by their first items.
    unsent: BTreeMap<u64, Items>,
    done: BTreeMap<u64, Results>,
    /// By their places in the window.
    running: BTreeMap<usize, (Items, Option<Log>)>,
    /// The first item that has not been taken from `done`.
    next: u64,
    held_bytes: usize,
    /// How many items a part should have, and how many bytes of a log each takes.
    part_len: u64,
    item_size: usize,
}

impl<T> MapRange<T> {
    fn new<N: RangeIndex>(
        pool: &Pool,
        range: Range<N>,
        shared: impl Travels,
        task: &'static Task,
    ) -> Self {
        let first = range.start.to_bits();
        let left = if range.is_empty() { 0 } else { range.end.to_bits().wrapping_sub(first) };
        let shared = codec::to_payload(shared).and_then(|it| match it.is_exclusive() {
            true => Err(Error::invalid("a `BufferMut` moves only once: freeze it")),
            false => Ok(it),
        });
        let all = (left > 0).then_some((0, Items { start: 0, end: left, attempts: 0 }));
        let parts = Parts {
            pool: pool.clone(),
            task,
            shared: shared
                .map_err(|it| it.during("cannot encode the shared value").in_task(task.name())),
            first,
            timeout: None,
            retries: 0,
            window: MapWindow::new(pool, false),
            unsent: all.into_iter().collect(),
            done: BTreeMap::new(),
            running: BTreeMap::new(),
            next: 0,
            held_bytes: 0,
            part_len: 1,
            item_size: Log::size_of_body(8),
        };
        Self {
            parts,
            short: Vec::new(),
            current: Results::default(),
            left,
            value: Payload::default(),
            result: PhantomData,
        }
    }

    /// [Limits](crate::Job::timeout) each item, to within a hundredth. The clock is then read for each.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.parts.timeout = Some(timeout);
        self
    }

    /// Allows each item this many further attempts after `WorkerDied` or `TimedOut`.
    pub fn retries(mut self, retries: u32) -> Self {
        self.parts.retries = retries;
        self
    }
}

impl Parts {
    fn send(&mut self) {
        let threads = self.pool.threads();
        let has_logs = self.pool.shares_memory_with(&self.pool.members());
        let ahead = threads * if has_logs { PARTS_AHEAD } else { ITEMS_AHEAD };
        while let Some(entry) = self.unsent.first_entry() {
            let is_full = self.held_bytes >= MOST_HELD || self.done.len() >= threads * MOST_PARTS;
            let may_send = !is_full && self.running.len() < ahead && self.window.wants_job();
            if !may_send && *entry.key() != self.next {
                return;
            }
            let items = entry.remove();
            let is_tail = self.unsent.is_empty();
            // Toward the end parts get shorter, so that all threads finish together.
            let share =
                (items.end - items.start).div_ceil(if is_tail { 2 * threads as u64 } else { 1 });
            let len = if has_logs && items.attempts == 0 { self.part_len.min(share) } else { 1 };
            let (part, rest) = (items.start..items.start + len, items.start + len..items.end);
            self.put_back(Items { start: rest.start, ..items });
            self.send_part(Items { end: part.end, ..items }, has_logs);
        }
    }

    fn put_back(&mut self, items: Items) {
        self.unsent.extend((items.start < items.end).then_some((items.start, items)));
    }

    fn send_part(&mut self, items: Items, has_log: bool) {
        let len = items.end - items.start;
        // Without one, the worker runs only the first item.
        let capacity = (len as usize - 1) * self.item_size;
        let heap = self.pool.node().endpoint.heap();
        let may_allocate = has_log && !self.pool.node().is_inherited();
        let log = may_allocate.then(|| Log::new(heap, capacity).ok()).flatten();
        let time_slice = self.timeout.map_or(TIME_SLICE, |it| TIME_SLICE.min(it / 100));
        let part = Part { first: self.first.wrapping_add(items.start), len, time_slice };
        let (place, attachment) = (self.window.next_place(), log.as_ref().map(Log::attachment));
        self.running.insert(place, (items, log));
        self.window.push_with(
            self.task,
            |value| Ok(std::mem::take(value)),
            |node, job| {
                node.check_open().map_err(|error| error.in_task(job.task.name()))?;
                job.payload = self.shared.as_ref().map_err(Error::clone)?.share();
                job.options.timeout = self.timeout;
                part.attach(attachment, &mut job.payload);
                Ok(())
            },
        );
    }

    fn on_outcome(&mut self, place: usize, outcome: Result<Payload>) {
        let Some((items, log)) = self.running.remove(&place) else { return };
        let logged = log.as_ref().map_or(0, Log::count).min(items.end - items.start - 1);
        if let (Ok(value), Some(used)) = (&outcome, log.as_ref().and_then(Log::note)) {
            self.learn(logged + 1, used, value);
        }
        let error = outcome.as_ref().err();
        // A worker that is out of reach may have gone on to any of the rest.
        let is_unknown = error.is_some_and(Error::is_outcome_unknown) && log.is_some();
        let start = items.start + logged;
        let end = if is_unknown { items.end } else { start + 1 };
        self.put_back(Items { start: end, ..items });
        let is_retried =
            items.attempts < self.retries && error.is_some_and(Error::is_retried_by_default);
        if is_retried {
            self.put_back(Items { start, end, attempts: items.attempts + 1 });
        }
        let last = (!is_retried).then_some((outcome, end - start));
        let results = Results { log: log.filter(|_| logged > 0), logged, last };
        if results.len() > 0 {
            self.held_bytes += results.size();
            self.done.insert(items.start, results);
        }
    }

    /// So many items have `used` so many thousandths of a time slice, and the last has given `value`.
    fn learn(&mut self, count: u64, used: u64, value: &Payload) {
        let len = value.body().len().min(INLINE_LIMIT);
        self.item_size =
            Log::size_of_body(len).max((7 * self.item_size / 8).next_multiple_of(8) - 8);
        let fitting = (500 * count / used.max(1)).min((MOST_LOGGED / self.item_size) as u64);
        self.part_len = if value.is_plain() { fitting.clamp(1, 16 * self.part_len) } else { 1 };
    }

    /// The next results, unless they must be waited for. An error ends the map.
    fn take(&mut self) -> Result<Option<Results>> {
        self.window.look_now();
        loop {
            while let Some((place, outcome)) = self.window.pop() {
                match outcome {
                    Err(error) if self.window.is_cancelled() => return Err(error),
                    outcome => self.on_outcome(place, outcome),
                }
            }
            let results = self.done.remove(&self.next);
            if let Some(results) = &results {
                self.next += results.len();
                self.held_bytes -= results.size();
            }
            self.send();
            // A job that is refused is over at once.
            if results.is_some() || !self.window.has_outcome() {
                return Ok(results);
            }
        }
    }
}

impl<T: Travels> MapRange<T> {
    /// The next result, if it is a number or as small, and has been copied out of its log.
    #[inline(always)]
    fn next_short(&mut self) -> Option<Result<T>> {
        let body = rkyv::util::Align(self.short.pop()?);
        let body = &bytemuck::bytes_of(&*body)[..size_of::<T::Wire>().min(size_of::<u128>())];
        Some(codec::decode_plain(body, |it| self.undecodable(it)))
    }

    fn copy_short_run(&mut self) {
        let (Some(log), most) = (&mut self.current.log, self.current.logged.min(SHORT_RUN)) else {
            return;
        };
        log.read_short(size_of::<T::Wire>(), most, &mut self.short);
        self.current.logged -= self.short.len() as u64;
        self.left -= self.short.len() as u64;
    }

    fn next_logged(&mut self) -> Option<Result<T>> {
        self.current.logged = self.current.logged.checked_sub(1)?;
        self.left -= 1;
        Some(match self.current.log.as_mut().is_some_and(|log| log.read(&mut self.value)) {
            true => self.decode(),
            false => Err(self.undecodable(Error::invalid("its log is damaged"))),
        })
    }

    fn decode(&mut self) -> Result<T> {
        codec::decode_owned::<T, Identity>(&mut self.value).map_err(|it| self.undecodable(it))
    }

    #[cold]
    fn undecodable(&self, error: Error) -> Error {
        error.during("cannot decode its result").in_task(self.parts.task.name())
    }

    #[inline(never)]
    fn next_with(
        &mut self,
        mut wait: impl FnMut(&mut MapWindow<Payload>) -> Poll<()>,
    ) -> Poll<Option<Result<T>>> {
        while self.left > 0 || !self.short.is_empty() {
            if self.short.is_empty() {
                self.copy_short_run();
            }
            if let Some(result) = self.next_short().or_else(|| self.next_logged()) {
                return Poll::Ready(Some(result));
            } else if let Some((outcome, times)) = self.current.last.take() {
                let again = outcome.as_ref().err().filter(|_| times > 1);
                self.current.last = again.map(|error| (Err(error.clone()), times - 1));
                self.left -= 1;
                let result = outcome.map(|value| self.value = value).and_then(|()| self.decode());
                self.value.clear();
                return Poll::Ready(Some(result));
            }
            self.current = Results::default();
            match self.parts.take() {
                Ok(Some(results)) => self.current = results,
                Ok(None) => ready!(wait(&mut self.parts.window)),
                Err(error) => {
                    self.left = 0;
                    return Poll::Ready(Some(Err(error)));
                }
            }
        }
        Poll::Ready(None)
    }

    /// The same results for async code.
    pub fn into_stream(self) -> impl Stream<Item = Result<T>> + Send + Unpin {
        RangeStream(self)
    }
}

impl<T: Travels> Iterator for MapRange<T> {
    type Item = Result<T>;

    #[inline(always)]
    fn next(&mut self) -> Option<Result<T>> {
        self.next_short().or_else(|| {
            let wait = |window: &mut MapWindow<_>| {
                window.wait();
                Poll::Ready(())
            };
            if let Poll::Ready(next) = self.next_with(wait) { next } else { None }
        })
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        let left = self.left as usize + self.short.len();
        (left, Some(left))
    }
}

impl<T: Travels> ExactSizeIterator for MapRange<T> {}

impl<T: Travels> FusedIterator for MapRange<T> {}

struct RangeStream<T>(MapRange<T>);

impl<T: Travels> Stream for RangeStream<T> {
    type Item = Result<T>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Result<T>>> {
        self.0.next_with(|window| window.poll_wait(context))
    }
}

impl<T> fmt::Debug for MapRange<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MapRange")
            .field("left", &(self.left + self.short.len() as u64))
            .finish_non_exhaustive()
    }
}

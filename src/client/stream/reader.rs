//! Reads what a streaming job yields.

use std::fmt;
use std::iter::FusedIterator;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures_core::Stream;
use ringleader_shm::frame::Attachment;

use crate::base::{Error, Result};
use crate::client::actor::ActorHandle;
use crate::client::pool::Pool;
use crate::client::verbs::Target;
use crate::client::waiting::{Waiting, blocking};
use crate::client::worker::Worker;
use crate::runtime::{Next, StreamCall};
use crate::task::{Decode, EncodedJob, StreamingJob, Task};

/// The items of a streaming job, as an iterator. See [`Worker::stream`].
///
/// An item that is an `Err` is an error in its place, and the rest go on. If the job itself fails,
/// panics or dies, that error follows all that it had sent, and is the last.
///
/// Dropping it stops the job and drops its iterator, before the next item. That kills no worker.
#[must_use = "dropping it stops the job"]
pub struct Streamed<T> {
    task: &'static Task,
    decode: Decode<T>,
    source: Source,
    /// `None` once it has ended.
    job: Option<Result<EncodedJob>>,
    attempt: Option<StreamCall>,
    items_read: u64,
}

enum Source {
    Worker(Worker),
    Pool(Pool),
    Actor(ActorHandle),
}

impl Worker {
    /// Starts a task that returns an iterator or a stream, and gives its items as they come.
    ///
    /// The task runs ahead of its reader by up to 256 items, or 4 MiB. While it waits, the worker runs
    /// other jobs.
    ///
    /// ```
    /// #[ringleader::task]
    /// fn squares() -> impl Iterator<Item = u64> {
    ///     (1..).map(|n| n * n)
    /// }
    /// # fn main() -> ringleader::Result<()> {
    /// # ringleader::init();
    /// # let cluster = ringleader::Cluster::builder().workers(1).start()?;
    /// # let worker = &cluster.workers()[0];
    ///
    /// let first = worker.stream(squares::job()).take(3);
    /// assert_eq!(first.collect::<Result<Vec<_>, _>>()?, [1, 4, 9]);
    /// # Ok(()) }
    /// ```
    pub fn stream<T>(&self, job: StreamingJob<'_, T>) -> Streamed<T> {
        Streamed::new(Source::Worker(self.clone()), job)
    }
}

impl Pool {
    /// [Streams](Worker::stream) a job on the least busy worker.
    pub fn stream<T>(&self, job: StreamingJob<'_, T>) -> Streamed<T> {
        Streamed::new(Source::Pool(self.clone()), job)
    }
}

/// For the code that `#[actor]` writes.
pub fn stream_method<T>(actor: &ActorHandle, job: StreamingJob<'_, T>) -> Streamed<T> {
    Streamed::new(Source::Actor(actor.clone()), job)
}

fn start(target: &impl Target, job: &mut EncodedJob, skipped: u64) -> Result<StreamCall> {
    target.node().check_open().map_err(|error| error.in_task(job.task.name()))?;
    let mut attempt = job.next_attempt();
    attempt.payload.push(Attachment::Tag([skipped, 0, 0]));
    StreamCall::start(&mut attempt, |job| target.submit(job))
}

impl<T> Streamed<T> {
    fn new(source: Source, StreamingJob(job): StreamingJob<'_, T>) -> Self {
        let (task, decode) = (job.task(), job.decoder());
        let is_free = match &source {
            Source::Actor(actor) => actor.check_not_held(Waiting::Blocking),
            _ => Ok(()),
        };
        let job = Some(is_free.map_err(|it| it.in_task(task.name())).and_then(|()| job.encode()));
        let mut this = Self { task, decode, source, job, attempt: None, items_read: 0 };
        // An actor that must be restarted first is waited for with the first item.
        if !matches!(&this.source, Source::Actor(actor) if actor.known_worker().is_none()) {
            blocking(this.try_again(Waiting::Blocking));
        }
        this
    }

    async fn try_again(&mut self, waiting: Waiting) {
        let (Some(Ok(job)), skipped) = (&mut self.job, self.items_read) else { return };
        let started = match &self.source {
            Source::Worker(worker) => start(worker, job, skipped),
            Source::Pool(pool) => start(pool, job, skipped),
            Source::Actor(actor) => {
                actor.worker(&job.options, waiting).await.and_then(|it| start(&it, job, skipped))
            }
        };
        match started {
            Ok(attempt) => self.attempt = Some(attempt),
            Err(error) => self.job = Some(Err(error)),
        }
    }

    async fn next_item(&mut self, waiting: Waiting) -> Option<Result<T>> {
        loop {
            let (Some(Ok(job)), attempt) = (&mut self.job, &mut self.attempt) else {
                return self.job.take()?.err().map(Err);
            };
            let Some(call) = attempt else {
                self.try_again(waiting).await;
                continue;
            };
            let end = match call.pop() {
                Some(Next::Item(item)) => {
                    self.items_read += 1;
                    let undecodable =
                        |it: Error| it.during("cannot decode an item").in_task(self.task.name());
                    return Some(
                        item.and_then(|mut it| (self.decode)(&mut it).map_err(undecodable)),
                    );
                }
                Some(Next::End(end)) => end,
                None => {
                    let (node, arrival) = call.arrival();
                    let Err(cancelled) = waiting.until(node, arrival).await else { continue };
                    Err(cancelled)
                }
            };
            self.attempt = None;
            match end {
                Err(error) if job.options.retry_after(&error).is_some() => {}
                end => self.job = end.err().map(Err),
            }
        }
    }

    /// Stops the job as [`Pending::cancel`](crate::Pending::cancel) does: if it is stuck in making an
    /// item, its worker is killed. The items that have come can still be read.
    pub fn cancel(&self) {
        self.attempt.iter().for_each(StreamCall::cancel);
    }

    /// The same items, for async code.
    pub fn into_stream(self) -> impl Stream<Item = Result<T>> + Send + Unpin
    where
        T: 'static,
    {
        ItemStream(next_of(self))
    }
}

type NextItem<T> = Pin<Box<dyn Future<Output = (Option<Result<T>>, Streamed<T>)> + Send>>;

fn next_of<T: 'static>(mut items: Streamed<T>) -> NextItem<T> {
    Box::pin(async move { (items.next_item(Waiting::Async).await, items) })
}

struct ItemStream<T>(NextItem<T>);

impl<T: 'static> Stream for ItemStream<T> {
    type Item = Result<T>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Result<T>>> {
        let (item, rest) = ready!(self.0.as_mut().poll(context));
        self.0 = next_of(rest);
        Poll::Ready(item)
    }
}

impl<T> Iterator for Streamed<T> {
    type Item = Result<T>;

    fn next(&mut self) -> Option<Result<T>> {
        blocking(self.next_item(Waiting::Blocking))
    }
}

impl<T> FusedIterator for Streamed<T> {}

impl<T> fmt::Debug for Streamed<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Streamed").field("task", &self.task.name()).finish_non_exhaustive()
    }
}

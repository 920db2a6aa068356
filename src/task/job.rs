//! A call that has not been made yet.

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ringleader_shm::frame::Payload;
use smallbox::space::S8;
use smallbox::{SmallBox, smallbox};

use super::events::{EventSender, Events};
use super::origin::{self, Origin};
use super::{Options, RareOptions, Task};
use crate::base::{Error, Result};
use crate::codec::Attachments;
use crate::codec::parameters::Travels;

/// Reads a task's result.
pub(crate) type Decode<T> = fn(&mut Payload) -> Result<T>;

type WriteArguments<'a> = dyn Fn(&mut Payload) -> Result<Attachments> + Send + 'a;

/// A task with its arguments, ready to be given to a [`Worker`](crate::Worker) or a
/// [`Pool`](crate::Pool). `name::job(..)` makes one for each [`task`](macro@crate::task), and
/// [`job`](crate::job) for a closure.
///
/// It borrows or owns its arguments, up to 64 bytes of them without allocating. They are written
/// once, when the job is submitted.
#[must_use = "a job does nothing until it is given to a worker or a pool"]
pub struct Job<'a, T> {
    task: &'static Task,
    /// `None` once they are written.
    arguments: Option<SmallBox<WriteArguments<'a>, S8>>,
    decode: Decode<T>,
    options: Options,
}

/// A job whose arguments have been written.
pub(crate) struct EncodedJob {
    pub task: &'static Task,
    pub payload: Payload,
    pub options: Options,
}

impl EncodedJob {
    /// One with an empty payload, for [`Job::write`].
    #[inline]
    pub fn blank(task: &'static Task) -> Self {
        Self { task, payload: Payload::default(), options: Options::default() }
    }

    #[cold]
    fn note_origin(&mut self, capture: fn() -> Option<Origin>) {
        if let Some(origin) = capture() {
            self.options.rare.get_or_insert_default().origin = Some(origin);
        }
    }

    /// For one that is kept for later workers, and must not keep a span open until then.
    pub fn without_origin(mut self) -> Self {
        self.options.rare.iter_mut().for_each(|options| options.origin = None);
        self
    }

    /// A copy, for one more worker.
    pub fn share(&self) -> Self {
        Self { task: self.task, payload: self.payload.share(), options: self.options.clone() }
    }

    /// The job for one attempt, for a caller that retries by itself. The last attempt gets the payload.
    pub fn next_attempt(&mut self) -> Self {
        let payload = if self.has_retries() {
            self.payload.share()
        } else {
            std::mem::take(&mut self.payload)
        };
        Self { task: self.task, payload, options: Options { retries: 0, ..self.options.clone() } }
    }

    #[inline(always)]
    pub fn has_retries(&self) -> bool {
        self.options.retries > 0
    }

    /// Refuses a payload that can be delivered only once.
    pub fn check_repeatable(&self, because: &str) -> Result<()> {
        if self.payload.is_exclusive() {
            let why = format!("a `BufferMut` moves only once, so {because}");
            return Err(Error::invalid(why).in_task(self.task.name()));
        }
        Ok(())
    }
}

impl<'a, T> Job<'a, T> {
    #[inline]
    pub(crate) fn new(
        task: &'static Task,
        decode: Decode<T>,
        arguments: impl Fn(&mut Payload) -> Result<Attachments> + Send + 'a,
    ) -> Self {
        Self { task, arguments: Some(smallbox!(arguments)), decode, options: Options::default() }
    }

    fn with(mut self, change: impl FnOnce(&mut RareOptions)) -> Self {
        change(self.options.rare.get_or_insert_default());
        self
    }

    /// Limits each attempt, counted from the task's start. Past it the job is stopped as by
    /// [`Pending::cancel`](crate::Pending::cancel), and fails with `TimedOut`. A worker that has
    /// stopped answering altogether is charged for the time in which the job waits for it.
    #[inline]
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.options.timeout = Some(timeout);
        self
    }

    /// Like [`timeout`](Self::timeout), but covers queueing and all attempts.
    pub fn deadline(self, deadline: Instant) -> Self {
        self.with(|options| options.deadline = Some(deadline))
    }

    /// Allows this many further attempts after `WorkerDied` or `TimedOut`, on another worker where
    /// there is one. Without it a job runs at most once.
    #[inline]
    pub fn retries(mut self, retries: u32) -> Self {
        self.options.retries = retries;
        self
    }

    /// Decides which errors are retried, instead of `WorkerDied` and `TimedOut`. `Cancelled` and
    /// `Closed` never are. The predicate must be quick, and must not use the cluster.
    pub fn retry_if(self, predicate: impl Fn(&Error) -> bool + Send + Sync + 'static) -> Self {
        self.with(|options| options.retry_if = Some(Arc::new(predicate)))
    }

    /// Pauses before each retry: for `first`, then twice as long each time, up to `longest`.
    /// By default there is no pause.
    pub fn backoff(self, first: Duration, longest: Duration) -> Self {
        self.with(|options| {
            options.pause = first.min(longest);
            options.longest_pause = longest;
        })
    }

    /// Lets the job run to its end although the future of its
    /// [`call_async`](crate::Worker::call_async) is dropped. Otherwise that cancels it, and a job that
    /// does not stop in time costs its worker, with the other jobs and the actors there.
    #[inline]
    pub fn finish_on_drop(mut self) -> Self {
        self.options.finishes_on_drop = true;
        self
    }

    /// Sends the job's start, and what it [emits](crate::Context::emit), to a channel that other
    /// jobs may share. `number` tells its events from theirs.
    pub fn report_to<E>(self, sender: &EventSender<E>, number: u64) -> Self {
        self.with(|options| options.reporter = Some(sender.reporter(number)))
    }

    /// [Reports](Self::report_to) to a channel of its own, which ends with the job.
    pub fn with_events<E: Travels>(self) -> (Self, Events<E>) {
        let (sender, events) = Events::channel();
        (self.report_to(&sender, 0), events)
    }

    #[inline]
    pub(crate) fn task(&self) -> &'static Task {
        self.task
    }

    #[inline]
    pub(crate) fn options(&self) -> &Options {
        &self.options
    }

    #[inline]
    pub(crate) fn decoder(&self) -> Decode<T> {
        self.decode
    }

    /// Writes the arguments and drops them, in place: moving a new job stalls the CPU.
    #[inline(always)]
    pub(crate) fn write(&mut self, encoded: &mut EncodedJob) -> Result<()> {
        encoded.options.take_from(&mut self.options);
        if let Some(capture) = origin::CAPTURE.get() {
            encoded.note_origin(*capture);
        }
        self.write_arguments(&mut encoded.payload)?;
        if encoded.has_retries() {
            encoded.check_repeatable("its job cannot have retries")
        } else {
            Ok(())
        }
    }

    /// The part of [`Self::write`] that is not about its options.
    #[inline(always)]
    pub(crate) fn write_arguments(&mut self, payload: &mut Payload) -> Result<()> {
        let task = self.task;
        let attachments = self.arguments.as_ref().expect("a job is written once")(payload);
        self.arguments = None;
        attachments
            .and_then(|attachments| attachments.commit(payload))
            .map_err(|error| error.during("cannot encode its arguments").in_task(task.name()))
    }

    #[inline]
    pub(crate) fn encode(mut self) -> Result<EncodedJob> {
        let mut encoded = EncodedJob::blank(self.task);
        self.write(&mut encoded).map(|()| encoded)
    }
}

impl<T> fmt::Debug for Job<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Job").field("task", &self.task.name()).finish_non_exhaustive()
    }
}

//! A call that has not been made yet.

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ringleader_shm::Seldom;
use ringleader_shm::frame::Payload;
use smallbox::space::S8;
use smallbox::{SmallBox, smallbox};

use super::origin::{self, Origin};
use super::{Options, Task};
use crate::codec::Enclosures;
use crate::codec::parameters::Travels;
use crate::{Error, EventSender, Events, Result};

/// Reads a task's result.
pub(crate) type Decode<T> = fn(&mut Payload) -> Result<T>;

type WriteArguments<'a> = dyn Fn(&mut Payload) -> Result<Enclosures> + Send + 'a;

/// A task with its arguments, ready to be given to a [`Worker`](crate::Worker) or a
/// [`Pool`](crate::Pool). `name::job(..)` makes one for each [`task`](macro@crate::task).
///
/// It borrows or owns its arguments, up to 64 bytes of them without allocating. They are written
/// once, when the job is submitted.
#[must_use = "a job does nothing until it is given to a worker or a pool"]
pub struct Job<'a, T> {
    task: &'static Task,
    /// `None` once they are written.
    arguments: Option<SmallBox<WriteArguments<'a>, S8>>,
    decode: Decode<T>,
    options: Seldom<Options>,
}

/// A job whose arguments have been written.
pub(crate) struct Request {
    pub task: &'static Task,
    pub payload: Payload,
    pub options: Seldom<Options>,
}

impl Request {
    #[cold]
    fn note_origin(&mut self, capture: fn() -> Option<Origin>) {
        if let Some(origin) = capture() {
            self.options.get_or_insert_default().origin = Some(origin);
        }
    }

    /// For one that is kept for later workers, and must not keep a span open until then.
    pub fn without_origin(mut self) -> Self {
        self.options.iter_mut().for_each(|options| options.origin = None);
        self
    }

    /// Moves the contents out.
    pub fn take(&mut self) -> Self {
        Self {
            task: self.task,
            payload: std::mem::take(&mut self.payload),
            options: std::mem::take(&mut self.options),
        }
    }

    #[inline(always)]
    pub fn has_retries(&self) -> bool {
        self.options.as_ref().is_some_and(|options| options.retry.left > 0)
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
    pub(super) fn new(
        task: &'static Task,
        decode: Decode<T>,
        arguments: impl Fn(&mut Payload) -> Result<Enclosures> + Send + 'a,
    ) -> Self {
        Self { task, arguments: Some(smallbox!(arguments)), decode, options: Seldom::default() }
    }

    fn with(mut self, change: impl FnOnce(&mut Options)) -> Self {
        change(self.options.get_or_insert_default());
        self
    }

    /// Limits each attempt, counted from the task's start. Past it the job is stopped as by
    /// [`Pending::cancel`](crate::Pending::cancel), and fails with `TimedOut`.
    pub fn timeout(self, timeout: Duration) -> Self {
        self.with(|options| options.timeout = Some(timeout))
    }

    /// Like [`timeout`](Self::timeout), but covers queueing and all attempts.
    pub fn deadline(self, deadline: Instant) -> Self {
        self.with(|options| options.deadline = Some(deadline))
    }

    /// Allows this many further attempts after `WorkerDied` or `TimedOut`, on another worker where
    /// there is one. Without it a job runs at most once.
    pub fn retries(self, retries: u32) -> Self {
        self.with(|options| options.retry.left = retries)
    }

    /// Decides which errors are retried, instead of `WorkerDied` and `TimedOut`. `Cancelled` and
    /// `Closed` never are. The predicate must be quick, and must not use the cluster.
    pub fn retry_if(self, predicate: impl Fn(&Error) -> bool + Send + Sync + 'static) -> Self {
        self.with(|options| options.retry.predicate = Some(Arc::new(predicate)))
    }

    /// Pauses before each retry: for `first`, then twice as long each time, up to `longest`.
    /// By default there is no pause.
    pub fn backoff(self, first: Duration, longest: Duration) -> Self {
        self.with(|options| {
            options.retry.pause = first.min(longest);
            options.retry.longest_pause = longest;
        })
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
    pub(crate) fn decoder(&self) -> Decode<T> {
        self.decode
    }

    /// A request with an empty payload, for [`Self::write`].
    #[inline]
    pub(crate) fn blank_request(&self) -> Request {
        Request { task: self.task, payload: Payload::default(), options: Seldom::default() }
    }

    /// Writes the arguments and drops them, in place: moving a new job stalls the CPU.
    #[inline(always)]
    pub(crate) fn write(&mut self, request: &mut Request) -> Result<()> {
        let task = self.task;
        std::mem::swap(&mut request.options, &mut self.options);
        if let Some(capture) = origin::CAPTURE.get() {
            request.note_origin(*capture);
        }
        let enclosures =
            self.arguments.as_ref().expect("a job is written once")(&mut request.payload);
        self.arguments = None;
        enclosures
            .and_then(|enclosures| enclosures.commit(&mut request.payload))
            .map_err(|error| error.during("cannot encode its arguments").in_task(task.name()))?;
        if request.has_retries() {
            request.check_repeatable("its job cannot have retries")
        } else {
            Ok(())
        }
    }

    #[inline]
    pub(crate) fn into_request(mut self) -> Result<Request> {
        let mut request = self.blank_request();
        self.write(&mut request).map(|()| request)
    }
}

impl<T> fmt::Debug for Job<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Job").field("task", &self.task.name()).finish_non_exhaustive()
    }
}

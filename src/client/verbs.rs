//! The verbs that [`Worker`](crate::Worker) and [`Pool`](crate::Pool) share.

use std::fmt;
use std::sync::Arc;

use ringleader_shm::frame::Payload;

use super::pending::{Pending, undecodable};
use crate::base::{Error, ErrorKind, Result};
use crate::runtime::{CallHandle, Condition, Ended, Node};
use crate::task::{EncodedJob, Job};

/// Something that jobs can be given to. It takes them whether or not there is room.
pub(crate) trait Target {
    fn node(&self) -> &Arc<Node>;

    /// Met when a job may be submitted.
    fn room(&self) -> impl Condition<Output = ()> + Send;

    /// A quick look, which may miss room that has just been made.
    fn seems_to_have_room(&self) -> bool;

    fn submit(&self, job: &mut EncodedJob) -> Result<CallHandle>;

    /// Submits a job and waits for it.
    fn run(&self, job: &mut EncodedJob, value: &mut Payload) -> Ended;

    /// Submits a job whose failure is logged.
    fn submit_unwanted(&self, job: &mut EncodedJob) -> Result<()>;
}

#[inline(always)]
pub(super) fn write<T>(node: &Node, job: &mut Job<'_, T>, encoded: &mut EncodedJob) -> Result<()> {
    let task = job.task();
    node.check_open().map_err(|error| error.in_task(task.name()))?;
    job.write(encoded)
}

/// This much is inlined where the job is made, and its task, options and types are known.
#[inline(always)]
pub(super) fn call<T>(target: &impl Target, job: &mut Job<'_, T>) -> Result<T> {
    let (task, decode) = (job.task(), job.decoder());
    wait_for_room(target)?;
    let mut encoded = EncodedJob::blank(task);
    let mut value = Payload::default();
    write(target.node(), job, &mut encoded)?;
    let worker = target.run(&mut encoded, &mut value)?;
    encoded.payload.clear_lent();
    decode(&mut value).map_err(|error| undecodable(error, task, worker))
}

#[inline(always)]
pub(super) fn start<T>(target: &impl Target, job: &mut Job<'_, T>) -> Pending<T> {
    let (task, decode) = (job.task(), job.decoder());
    // Made as part of a tuple, it would be copied, which stalls the CPU.
    let mut encoded = EncodedJob::blank(task);
    let call = write(target.node(), job, &mut encoded).and_then(|()| target.submit(&mut encoded));
    Pending::new(task, decode, call)
}

/// It fails only in a task that is cancelled meanwhile.
#[inline(always)]
pub(super) fn wait_for_room(target: &impl Target) -> Result<()> {
    #[cold]
    fn wait(target: &impl Target) -> Result<()> {
        target.node().wait_for(target.room())
    }
    if target.node().is_inherited() || target.seems_to_have_room() { Ok(()) } else { wait(target) }
}

#[inline(always)]
pub(super) fn spawn<T>(target: &impl Target, job: &mut Job<'_, T>) -> Pending<T> {
    match wait_for_room(target) {
        Ok(()) => start(target, job),
        Err(error) => Pending::new(job.task(), job.decoder(), Err(error)),
    }
}

#[expect(clippy::result_large_err, reason = "the job is given back, with no allocation")]
pub(super) fn try_spawn<'a, T>(
    target: &impl Target,
    mut job: Job<'a, T>,
) -> Result<Pending<T>, Full<'a, T>> {
    let node = target.node();
    match node.is_inherited()
        || target.seems_to_have_room()
        || target.room().poll(node, None).is_some()
    {
        true => Ok(start(target, &mut job)),
        false => Err(Full(job)),
    }
}

pub(super) fn cast<T>(target: &impl Target, job: &mut Job<'_, T>) -> Result<()> {
    wait_for_room(target)?;
    let mut encoded = EncodedJob::blank(job.task());
    write(target.node(), job, &mut encoded)?;
    target.submit_unwanted(&mut encoded)
}

/// Defines the verbs on a [`Target`].
macro_rules! define_verbs {
    () => {
        /// Runs a job and waits for its result.
        #[inline(always)]
        pub fn call<T>(&self, mut job: $crate::Job<'_, T>) -> $crate::Result<T> {
            $crate::client::verbs::call(self, &mut job)
        }

        /// Runs a job from async code, on any runtime, without blocking the thread. The job is
        /// submitted when the future is first polled; dropping the future
        /// [cancels](crate::Pending::cancel) it, unless it is to
        /// [finish](crate::Job::finish_on_drop).
        pub fn call_async<'a, T>(
            &self,
            job: $crate::Job<'a, T>,
        ) -> impl Future<Output = $crate::Result<T>> + Send + use<'a, T> {
            $crate::client::call_future::CallFuture::new(self.clone(), job)
        }

        /// Runs a job and gives its result in place, without copying it out of shared memory.
        pub fn view<T>(&self, job: $crate::Job<'_, T>) -> $crate::Result<$crate::View<T>>
        where
            T: rkyv::Archive<Archived: $crate::codec::Checked>,
        {
            self.spawn(job).into_view()
        }

        /// Submits a job. It returns at once while this process's queue is under its
        /// [limit](crate::ClusterBuilder::queue_limit), and otherwise when there is room.
        /// If the job is not accepted, the `Pending` holds the error.
        #[inline(always)]
        pub fn spawn<T>(&self, mut job: $crate::Job<'_, T>) -> $crate::Pending<T> {
            $crate::client::verbs::spawn(self, &mut job)
        }

        /// Like [`spawn`](Self::spawn), but gives the job back instead of waiting for room.
        #[expect(clippy::result_large_err, reason = "the job is given back, with no allocation")]
        pub fn try_spawn<'a, T>(
            &self,
            job: $crate::Job<'a, T>,
        ) -> $crate::Result<$crate::Pending<T>, $crate::Full<'a, T>> {
            $crate::client::verbs::try_spawn(self, job)
        }

        /// Submits a job whose result nobody wants, and returns once it is queued. If it fails,
        /// that is logged: through `tracing` if there is a subscriber, else on stderr.
        pub fn cast<T>(&self, mut job: $crate::Job<'_, T>) -> $crate::Result<()> {
            $crate::client::verbs::cast(self, &mut job)
        }
    };
}
pub(super) use define_verbs;

/// The queue is at its limit. This holds the job that did not fit, untouched.
pub struct Full<'a, T>(Job<'a, T>);

impl<'a, T> Full<'a, T> {
    /// The job, to submit again.
    pub fn into_job(self) -> Job<'a, T> {
        self.0
    }

    fn to_error(&self) -> Error {
        Error::new(ErrorKind::Full, "the queue is full").in_task(self.0.task().name())
    }
}

impl<T> From<Full<'_, T>> for Error {
    fn from(full: Full<'_, T>) -> Self {
        full.to_error()
    }
}

impl<T> fmt::Display for Full<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.to_error().fmt(f)
    }
}

impl<T> fmt::Debug for Full<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Full").field(&self.0).finish()
    }
}

impl<T> std::error::Error for Full<'_, T> {}

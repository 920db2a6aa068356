//! The verbs that [`Worker`](crate::Worker) and [`Pool`](crate::Pool) share.

use std::fmt;
use std::sync::Arc;

use super::{Claim, Pending};
use crate::node::{Condition, Node};
use crate::scheduler::{Address, Dispatcher};
use crate::task::{Decode, Request};
use crate::{Error, ErrorKind, Job, Result};

/// Something that jobs can be given to.
pub(crate) trait Target {
    fn node(&self) -> &Node;

    /// Met when a job may be submitted.
    fn room(&self) -> impl Condition<Output = ()> + Send;

    /// A quick look, which may miss room that has just been made.
    fn seems_to_have_room(&self) -> bool;

    /// Submits a job whether or not there is room. Without `is_awaited`, a failure is logged.
    fn submit(&self, request: &mut Request, is_awaited: bool) -> Result<Claim>;

    /// Like [`Self::submit`], with a refusal in the claim.
    #[inline(always)]
    fn submit_awaited(&self, request: &mut Request) -> Claim {
        self.submit(request, true).unwrap_or_else(Claim::Refused)
    }

    /// Submits a job and waits for it. It may reuse the request's payload for the result.
    fn run<T>(&self, request: &mut Request, decode: Decode<T>) -> Result<T> {
        Pending::new(request.task, decode, self.submit(request, true)?).wait()
    }
}

pub(crate) fn submit_to_pool(pool: &Arc<Dispatcher>, request: Request, is_awaited: bool) -> Claim {
    if !is_awaited {
        pool.accept(request, Address::Log);
        return Claim::Spent;
    }
    let mailbox = pool.open_mailbox();
    Claim::Pooled(pool.clone(), pool.accept(request, Address::Mailbox(mailbox, 0)).0, mailbox)
}

#[inline(always)]
pub(crate) fn write<T>(
    target: &impl Target,
    job: &mut Job<'_, T>,
    request: &mut Request,
) -> Result<()> {
    target.node().check_open().map_err(|error| error.in_task(job.task().name()))?;
    job.write(request)
}

#[inline(always)]
pub(crate) fn call<T>(target: &impl Target, job: &mut Job<'_, T>) -> Result<T> {
    wait_for_room(target);
    let (mut request, decode) = (job.blank_request(), job.decoder());
    write(target, job, &mut request)?;
    target.run(&mut request, decode)
}

#[inline(always)]
pub(super) fn start<T>(target: &impl Target, job: &mut Job<'_, T>) -> Pending<T> {
    let (mut request, decode) = (job.blank_request(), job.decoder());
    let claim = match write(target, job, &mut request) {
        Ok(()) => target.submit_awaited(&mut request),
        Err(error) => Claim::Refused(error),
    };
    Pending::new(request.task, decode, claim)
}

#[inline(always)]
pub(crate) fn wait_for_room(target: &impl Target) {
    #[cold]
    fn wait(target: &impl Target) {
        target.node().wait_for(target.room());
    }
    if !target.node().is_inherited() && !target.seems_to_have_room() {
        wait(target);
    }
}

#[inline(always)]
pub(crate) fn spawn<T>(target: &impl Target, job: &mut Job<'_, T>) -> Pending<T> {
    wait_for_room(target);
    start(target, job)
}

pub(crate) fn try_spawn<'a, T>(
    target: &impl Target,
    mut job: Job<'a, T>,
) -> Result<Pending<T>, Full<'a, T>> {
    match target.node().is_inherited()
        || target.seems_to_have_room()
        || target.room().poll(None).is_some()
    {
        true => Ok(start(target, &mut job)),
        false => Err(Full(job)),
    }
}

pub(crate) fn cast<T>(target: &impl Target, job: &mut Job<'_, T>) -> Result<()> {
    wait_for_room(target);
    let mut request = job.blank_request();
    write(target, job, &mut request)?;
    target.submit(&mut request, false).map(drop)
}

/// Defines the verbs on a type whose `target` gives a `Cow` of a [`Target`].
macro_rules! define_verbs {
    () => {
        /// Runs a job and waits for its result.
        #[inline]
        pub fn call<T>(&self, mut job: $crate::Job<'_, T>) -> $crate::Result<T> {
            $crate::handle::verbs::call(&*self.target(), &mut job)
        }

        /// Runs a job from async code, on any runtime, without blocking the thread. The job is
        /// submitted when the future is first polled; dropping the future
        /// [cancels](crate::Pending::cancel) it.
        pub fn call_async<'a, T>(
            &self,
            job: $crate::Job<'a, T>,
        ) -> impl Future<Output = $crate::Result<T>> + Send + use<'a, T> {
            $crate::handle::Call::new(self.target().into_owned(), job)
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
        #[inline]
        pub fn spawn<T>(&self, mut job: $crate::Job<'_, T>) -> $crate::Pending<T> {
            $crate::handle::verbs::spawn(&*self.target(), &mut job)
        }

        /// Like [`spawn`](Self::spawn), but gives the job back instead of waiting for room.
        pub fn try_spawn<'a, T>(
            &self,
            job: $crate::Job<'a, T>,
        ) -> $crate::Result<$crate::Pending<T>, $crate::Full<'a, T>> {
            $crate::handle::verbs::try_spawn(&*self.target(), job)
        }

        /// Submits a job whose result nobody wants, and returns once it is queued. If it fails,
        /// that is logged: through `tracing` if there is a subscriber, else on stderr.
        pub fn cast<T>(&self, mut job: $crate::Job<'_, T>) -> $crate::Result<()> {
            $crate::handle::verbs::cast(&*self.target(), &mut job)
        }
    };
}
pub(crate) use define_verbs;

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

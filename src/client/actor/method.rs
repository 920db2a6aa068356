//! A call of an actor's method.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use super::handle::ActorHandle;
use crate::base::{Error, Result};
use crate::client::pending::Pending;
use crate::client::verbs::{self, Target};
use crate::client::waiting::{Waiting, blocking};
use crate::client::worker::Worker;
use crate::runtime::LinkWait;
use crate::task::{Job, Options, Task};

/// A method of an [actor](macro@crate::actor) with its arguments. [`call`](Self::call) it, or `.await`
/// it on any runtime.
///
/// As a future it is submitted when it is first polled. Dropping it after that only discards the
/// result: the method runs to its end.
#[must_use = "a method does not run until it is called, spawned or awaited"]
pub struct MethodCall<'a, T> {
    actor: ActorHandle,
    /// `None` once it has been polled.
    job: Option<Job<'a, T>>,
    running: Option<Pin<Box<dyn Future<Output = Result<T>> + Send + 'a>>>,
}

/// For the code that `#[actor]` writes.
#[inline(always)]
pub fn method_call<'a, T>(actor: &ActorHandle, job: Job<'a, T>) -> MethodCall<'a, T> {
    MethodCall { actor: actor.clone(), job: Some(job), running: None }
}

#[cold]
fn already_polled() -> Error {
    Error::invalid("the call has been polled, so it can only be awaited")
}

fn in_task<T>(result: Result<T>, task: &Task) -> Result<T> {
    result.map_err(|error| error.in_task(task.name()))
}

impl<'a, T> MethodCall<'a, T> {
    #[inline(always)]
    fn with(self, change: impl FnOnce(Job<'a, T>) -> Job<'a, T>) -> Self {
        Self { job: self.job.map(change), ..self }
    }

    /// [Limits](Job::timeout) each attempt, with any wait behind an async method of the actor. An async
    /// method is dropped then. Any other that goes on past the grace costs its worker.
    #[inline(always)]
    pub fn timeout(self, timeout: Duration) -> Self {
        self.with(|job| job.timeout(timeout))
    }

    /// See [`Job::deadline`].
    pub fn deadline(self, deadline: Instant) -> Self {
        self.with(|job| job.deadline(deadline))
    }

    /// Allows this many further attempts after `WorkerDied` or `TimedOut`, on the actor's next life if
    /// it [has one](crate::NewActor::restart). Such a call cannot be spawned or cast.
    pub fn retries(self, retries: u32) -> Self {
        self.with(|job| job.retries(retries))
    }

    /// Runs the method and waits for its result.
    #[inline(always)]
    pub fn call(mut self) -> Result<T> {
        let Some(job) = &mut self.job else { return Err(already_polled()) };
        in_task(self.actor.check_not_held(Waiting::Blocking), job.task())?;
        match self.actor.known_life() {
            Some(life) if job.options().retries == 0 => verbs::call(&life.worker, job),
            _ => blocking(run(&self.actor, job, Waiting::Blocking)),
        }
    }

    fn submit<R>(&mut self, submit: impl FnOnce(&Worker, &mut Job<'a, T>) -> R) -> Result<R> {
        let job = self.job.as_mut().ok_or_else(already_polled)?;
        let worker = match job.options().retries {
            0 => blocking(worker_with_room(&self.actor, job.options(), Waiting::Blocking)),
            _ => Err(Error::invalid("a method with retries must be called or awaited")),
        };
        in_task(worker, job.task()).map(|worker| submit(&worker, job))
    }

    /// Submits it as [`Worker::spawn`] does.
    ///
    /// # Panics
    ///
    /// If it has been polled as a future.
    #[track_caller]
    pub fn spawn(mut self) -> Pending<T> {
        let job = self.job.as_ref().expect("a call that has been polled cannot be spawned");
        let (task, decode) = (job.task(), job.decoder());
        let is_free = in_task(self.actor.check_not_held(Waiting::Async), task);
        is_free
            .and_then(|()| self.submit(verbs::spawn))
            .unwrap_or_else(|error| Pending::new(task, decode, Err(error)))
    }

    /// Submits it as [`Worker::cast`] does.
    pub fn cast(mut self) -> Result<()> {
        self.submit(verbs::cast)?
    }
}

async fn worker_with_room(
    actor: &ActorHandle,
    options: &Options,
    waiting: Waiting,
) -> Result<Worker> {
    let worker = actor.worker(options, waiting).await?;
    worker.node().check_open()?;
    if !worker.seems_to_have_room() {
        waiting.until(worker.node(), LinkWait::for_room(&worker.0, true)).await?;
    }
    Ok(worker)
}

async fn run<T>(actor: &ActorHandle, job: &mut Job<'_, T>, waiting: Waiting) -> Result<T> {
    let (task, decode) = (job.task(), job.decoder());
    let mut encoded = crate::task::EncodedJob::blank(task);
    job.write(&mut encoded)?;
    loop {
        let worker = in_task(worker_with_room(actor, &encoded.options, waiting).await, task)?;
        let call = worker.submit(&mut encoded.next_attempt());
        match waiting.for_result(Pending::new(task, decode, call)).await {
            Err(error) if encoded.options.retry_after(&error).is_some() => {}
            result => return result,
        }
    }
}

impl<T> Unpin for MethodCall<'_, T> {}

impl<'a, T: 'a> Future for MethodCall<'a, T> {
    type Output = Result<T>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<T>> {
        if let Some(mut job) = self.job.take() {
            let actor = self.actor.clone();
            self.running = Some(Box::pin(async move {
                in_task(actor.check_not_held(Waiting::Async), job.task())?;
                run(&actor, &mut job, Waiting::Async).await
            }));
        }
        let polled = self.running.as_mut().map(|it| it.as_mut().poll(context));
        self.running.take_if(|_| matches!(polled, Some(Poll::Ready(_))));
        polled.unwrap_or_else(|| {
            Poll::Ready(Err(Error::invalid("its result has already been taken")))
        })
    }
}

impl<T> fmt::Debug for MethodCall<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MethodCall").field("actor", &self.actor).field("job", &self.job).finish()
    }
}

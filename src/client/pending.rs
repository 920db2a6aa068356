//! A job that has been submitted.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use ringleader_shm::frame::Payload;
use rkyv::Archive;

use super::view::View;
use crate::base::{Error, Result, WorkerId};
use crate::codec::Checked;
use crate::runtime::{AsyncWait, CallHandle, Ended, Reply};
use crate::task::{Decode, Task};

enum State {
    Open(CallHandle),
    /// The job was not accepted.
    Refused(Error),
    /// The outcome has been taken.
    Spent,
}

#[cold]
pub(super) fn undecodable(error: Error, task: &Task, worker: WorkerId) -> Error {
    error.during("cannot decode its result").in_task(task.name()).on_worker(worker)
}

/// The future result of a job: wait for it, or `.await` it on any runtime.
///
/// Dropping it discards the result. The job still runs, unless it was [cancelled](Self::cancel).
pub struct Pending<T> {
    task: &'static Task,
    decode: Decode<T>,
    state: State,
    polling: AsyncWait,
}

impl<T> Pending<T> {
    #[inline]
    pub(crate) fn new(task: &'static Task, decode: Decode<T>, call: Result<CallHandle>) -> Self {
        let state = call.map_or_else(State::Refused, State::Open);
        Self { task, decode, state, polling: AsyncWait::default() }
    }

    /// Blocks until the job has ended.
    #[inline]
    pub fn wait(mut self) -> Result<T> {
        self.wait_until(None).expect("only a deadline ends a wait unmet")
    }

    /// Blocks for at most `timeout`. `None` means that the job has not ended; it goes on.
    /// A result is given once: asking again is an `Invalid` error.
    pub fn wait_timeout(&mut self, timeout: Duration) -> Option<Result<T>> {
        self.wait_until(Instant::now().checked_add(timeout))
    }

    /// Whether [`wait`](Self::wait) would return at once.
    pub fn is_ready(&self) -> bool {
        self.call().is_none_or(CallHandle::is_ready)
    }

    /// Stops the job, which then fails with `Cancelled`. It does not block.
    ///
    /// A queued job is dropped. A running one [can see it](crate::Context::is_cancelled), and its
    /// worker is killed unless it returns within the
    /// [grace](crate::ClusterBuilder::cancel_grace). A job that has ended keeps its result.
    pub fn cancel(&self) {
        self.call().into_iter().for_each(CallHandle::cancel);
    }

    /// For the Python package: like [`cancel`](Self::cancel), but a job that has started goes on, and only
    /// loses its retries. One that has not is ready when this returns, unless its worker is out of reach.
    #[doc(hidden)]
    pub fn __withdraw(&self) {
        self.call().into_iter().for_each(CallHandle::withdraw);
    }

    /// For the Python package: whether a worker is running the job now.
    #[doc(hidden)]
    pub fn __is_running(&self) -> bool {
        self.call().is_some_and(CallHandle::is_running)
    }

    /// Blocks until the job has ended, and gives its result in place.
    pub fn into_view(mut self) -> Result<View<T>>
    where
        T: Archive<Archived: Checked>,
    {
        let mut payload = Payload::default();
        let worker = self.fetch(None, &mut payload).expect("only a deadline ends a wait unmet")?;
        View::new(payload).map_err(|error| undecodable(error, self.task, worker))
    }

    /// The call, if it is open and this process is not a fork of its caller.
    #[inline(always)]
    fn call(&self) -> Option<&CallHandle> {
        match &self.state {
            State::Open(call) if !call.node().is_inherited() => Some(call),
            _ => None,
        }
    }

    #[inline(always)]
    fn wait_until(&mut self, deadline: Option<Instant>) -> Option<Result<T>> {
        let mut payload = Payload::default();
        let ended = self.fetch(deadline, &mut payload)?;
        Some(self.spend(ended, &mut payload))
    }

    #[inline(always)]
    fn fetch(&mut self, deadline: Option<Instant>, value: &mut Payload) -> Option<Ended> {
        match &mut self.state {
            State::Open(call) if !call.node().is_inherited() => {
                call.take_value(true, value).or_else(|| call.wait(deadline, value))
            }
            _ => Some(self.refusal()),
        }
    }

    #[inline(always)]
    fn spend(&mut self, ended: Ended, payload: &mut Payload) -> Result<T> {
        self.state = State::Spent;
        let worker = ended?;
        (self.decode)(payload).map_err(|error| undecodable(error, self.task, worker))
    }

    #[cold]
    fn refusal(&self) -> Ended {
        match &self.state {
            State::Open(call) => call.node().check_process().map(|()| call.node().id),
            State::Refused(error) => Err(error.clone()),
            State::Spent => {
                Err(Error::invalid("its result has already been taken").in_task(self.task.name()))
            }
        }
    }
}

impl<T> Future for Pending<T> {
    type Output = Result<T>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<T>> {
        let (this, mut payload) = (self.get_mut(), Payload::default());
        let ended = match &mut this.state {
            State::Open(call) if !call.node().is_inherited() => {
                if this.polling.steps_aside(call.node(), context) {
                    return Poll::Pending;
                } else if let Some(ended) = call.take_value(this.polling.is_new(), &mut payload) {
                    this.polling.finish();
                    ended
                } else {
                    let (node, reply) = Reply::new(call, &mut payload);
                    ready!(this.polling.poll_now(node, &mut { reply }, context))
                }
            }
            _ => this.refusal(),
        };
        Poll::Ready(this.spend(ended, &mut payload))
    }
}

impl<T> fmt::Debug for Pending<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pending").field("task", &self.task.name()).finish_non_exhaustive()
    }
}

#[cfg(test)]
#[test]
fn it_is_small_enough_to_be_moved_without_a_call_of_memcpy() {
    assert!(size_of::<Pending<u64>>() <= 128, "it has {} bytes", size_of::<Pending<u64>>());
}

//! The future of `call_async`. An `async` block would be twice the size, and runtimes move it about.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use super::pending::Pending;
use super::verbs::{Target, start};
use crate::base::Result;
use crate::task::Job;

pub(crate) struct CallFuture<'a, A, T>(State<'a, A, T>);

enum State<'a, A, T> {
    /// With the wait for room, once there has been none.
    Unsent(A, Job<'a, T>, Option<Pin<Box<dyn Future<Output = ()> + Send>>>),
    /// With whether the job goes on when the future is dropped.
    Sent(Pending<T>, bool),
}

impl<'a, A, T> CallFuture<'a, A, T> {
    #[inline]
    pub fn new(target: A, job: Job<'a, T>) -> Self {
        Self(State::Unsent(target, job, None))
    }
}

impl<A, T> Unpin for CallFuture<'_, A, T> {}

impl<A: Target + Clone + Send + Sync + 'static, T> Future for CallFuture<'_, A, T> {
    type Output = Result<T>;

    #[inline]
    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<T>> {
        loop {
            let (target, job, room) = match &mut self.0 {
                State::Sent(pending, _) => return Pin::new(pending).poll(context),
                State::Unsent(target, job, room) => (target, job, room),
            };
            if !target.node().is_inherited() && (room.is_some() || !target.seems_to_have_room()) {
                let wait = || -> Pin<Box<dyn Future<Output = ()> + Send>> {
                    let target = target.clone();
                    Box::pin(async move { target.node().wait_async(target.room()).await })
                };
                ready!(room.get_or_insert_with(wait).as_mut().poll(context));
            }
            let finishes_on_drop = job.options().finishes_on_drop;
            self.0 = State::Sent(start(target, job), finishes_on_drop);
        }
    }
}

impl<A, T> Drop for CallFuture<'_, A, T> {
    #[inline]
    fn drop(&mut self) {
        if let State::Sent(pending, false) = &self.0 {
            pending.cancel();
        }
    }
}

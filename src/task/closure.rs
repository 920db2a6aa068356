//! Jobs that call a closure.

use std::error::Error as StdError;
use std::marker::PhantomData;

use ringleader_shm::frame::Payload;
use ringleader_shm::sys::{captures_nothing, closure_of};
use rkyv::with::Identity;

use super::glue::{reply, with_arguments};
use super::job::Job;
use super::registry::{Instance, Run, Task, TaskId, listed};
use crate::base::{Error, Result};
use crate::codec;
use crate::codec::parameters::{Owned, Travels};

/// Stops the build, in the function that a closure is given to, if that closure captures something.
pub(crate) const fn refuse_captures<F>() {
    assert!(
        captures_nothing::<F>(),
        "this closure runs in another process, so it cannot capture anything: pass the value as an argument"
    );
}

/// The task of a closure of the type `F`, as the instance `I`.
pub(crate) const fn task_of<I, F>(run: Run) -> Task {
    Task::new(TaskId::of::<I>(), std::any::type_name::<F>, ("", 0, 0), "", run)
}

/// Makes a job's outcome of what a closure returns, `R`.
pub(crate) trait Outcome<R> {
    type Value: Travels;

    fn of(returned: R) -> Result<Self::Value>;
}

/// What is returned is the value.
pub(crate) struct Whole;

impl<T: Travels> Outcome<T> for Whole {
    type Value = T;

    #[inline(always)]
    fn of(returned: T) -> Result<T> {
        Ok(returned)
    }
}

/// An `Err` makes the job fail.
pub(crate) struct Fallible;

impl<T: Travels, E: Into<Box<dyn StdError + Send + Sync>>> Outcome<Result<T, E>> for Fallible {
    type Value = T;

    #[inline(always)]
    fn of(returned: Result<T, E>) -> Result<T> {
        returned.map_err(Error::failed)
    }
}

/// The closure `F`, which takes an `A`.
pub(crate) struct Closure<A, F, O>(PhantomData<(A, F, O)>);

impl<A: Travels, R, F: Fn(A) -> R + Send, O: Outcome<R>> Closure<A, F, O> {
    /// Its task. That this needs the closure is what lets the task make it again.
    #[inline(always)]
    pub fn task(_closure: F) -> &'static Task {
        listed::<Self>()
    }

    #[inline(always)]
    fn call(payload: &mut Payload) -> Result<O::Value> {
        // SAFETY: only `task` lists this function, and it has been given the closure.
        let closure = unsafe { closure_of::<F>() };
        with_arguments::<Owned<A, Identity>, _>(payload, |argument| O::of(closure(argument)))
    }
}

impl<A: Travels, R, F: Fn(A) -> R + Send, O: Outcome<R>> Instance for Closure<A, F, O> {
    const TASK: &'static Task = &task_of::<Self, F>(|payload, result| {
        reply::<O::Value, Identity>(Self::call(payload)?, result)
    })
    .staged(|payload, results| results.push::<O::Value, Identity>(Self::call(payload)?), None)
    .without_parts();
}

#[inline(always)]
fn job_of<A: Travels + Send, T: Travels>(task: &'static Task, argument: A) -> Job<'static, T> {
    Job::new(task, codec::decode_owned::<T, Identity>, move |payload| {
        codec::encode::<Owned<A, Identity>>(&argument, payload)
    })
}

/// A job that calls a closure, or a function, with one argument. For several, pass a tuple.
///
/// The closure cannot capture anything, since it runs in another process. Large data that many jobs
/// read goes in a [`Shared`](crate::Shared). The worker must run the same build as the caller;
/// otherwise the job fails with `Refused`.
///
/// ```
/// # fn main() -> ringleader::Result<()> {
/// # ringleader::init();
/// # let cluster = ringleader::Cluster::builder().workers(1).start()?;
/// # let pool = cluster.pool();
/// let gain = 6;
/// let product = pool.call(ringleader::job((gain, 7), |(gain, x): (u64, u64)| gain * x))?;
/// assert_eq!(product, 42);
/// # Ok(()) }
/// ```
#[inline(always)]
pub fn job<A, T, F>(argument: A, closure: F) -> Job<'static, T>
where
    A: Travels + Send,
    T: Travels,
    F: Fn(A) -> T + Send,
{
    const { refuse_captures::<F>() }
    job_of(Closure::<A, F, Whole>::task(closure), argument)
}

/// Like [`job`], for a closure that can fail. Its caller gets the `Ok` value, or an error of the kind
/// `Failed` with the text and the causes of the `Err`.
#[inline(always)]
pub fn try_job<A, T, E, F>(argument: A, closure: F) -> Job<'static, T>
where
    A: Travels + Send,
    T: Travels,
    E: Into<Box<dyn StdError + Send + Sync>>,
    F: Fn(A) -> Result<T, E> + Send,
{
    const { refuse_captures::<F>() }
    job_of(Closure::<A, F, Fallible>::task(closure), argument)
}

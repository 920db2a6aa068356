//! What the code that `#[task]` writes calls.

use std::convert::Infallible;
use std::error::Error as StdError;
use std::marker::PhantomData;
use std::sync::atomic::AtomicU64;

use ringleader_shm::frame::Payload;
use ringleader_shm::sys::{Generation, exit_forked_child};

use super::registry::{Start, TaskId};
use super::{Job, StreamingJob, Task};
use crate::base::{Error, Result};
use crate::codec::buffer::{Buffer, BufferMut};
use crate::codec::parameters::{Parameter, Travels};
use crate::codec::{self, Attachments, lookup};

/// A job whose result is read with the rkyv wrapper `W`.
#[inline]
pub fn job<'a, T: Travels<W>, W: 'static>(
    task: &'static Task,
    arguments: impl Fn(&mut Payload) -> Result<Attachments> + Send + 'a,
) -> Job<'a, T> {
    Job::new(task, codec::decode_owned::<T, W>, arguments)
}

/// The same for a task that returns an iterator.
pub fn streaming_job<'a, T: Travels<W>, W: 'static>(
    task: &'static Task,
    arguments: impl Fn(&mut Payload) -> Result<Attachments> + Send + 'a,
) -> StreamingJob<'a, T> {
    StreamingJob(job::<T, W>(task, arguments))
}

/// One of the library's own tasks that work on the first thread's actors.
pub(crate) const fn pinned_task(
    id: &'static AtomicU64,
    name: fn() -> &'static str,
    start: Start,
) -> Task {
    Task::new(TaskId::Named(id), name, (file!(), 0, 0), "", refuse_call).suspending(start)
}

/// What a streaming task, or a method, does if a peer calls it as others are called.
pub fn refuse_call(_: &mut Payload, _: &mut Payload) -> Result<()> {
    Err(Error::invalid("it is a stream or a method in the worker's program"))
}

/// Decodes the arguments and gives them to `call`.
#[inline(always)]
pub fn with_arguments<P: Parameter, R>(
    payload: &mut Payload,
    call: impl for<'a> FnOnce(P::Value<'a>) -> Result<R>,
) -> Result<R> {
    let (_view, arguments) = arguments::<P>(payload)?;
    exit_if_forked(|| call(arguments), Result::is_err)
}

/// Decodes the arguments, which can be used for as long as the first part of the result is kept.
#[inline(always)]
pub fn arguments<P: Parameter>(
    payload: &mut Payload,
) -> Result<(impl Sized + use<P>, P::Value<'_>)> {
    let view = P::IN_PLACE.then(|| lookup::register_view(payload));
    match codec::decode::<P>(payload) {
        Ok(arguments) => Ok((view, arguments)),
        Err(error) => Err(error.during("cannot decode its arguments")),
    }
}

/// Runs a task's code.
#[inline(always)]
pub(crate) fn exit_if_forked<R>(run: impl FnOnce() -> R, has_failed: impl Fn(&R) -> bool) -> R {
    // The code of a Rust program that panics.
    let mut exit = ExitIfForked(Generation::current(), 101);
    let result = run();
    exit.1 = has_failed(&result).into();
    result
}

/// Ends a child that a task has forked when it leaves the task, so that it does not serve as a twin.
struct ExitIfForked(Generation, i32);

impl Drop for ExitIfForked {
    #[inline(always)]
    fn drop(&mut self) {
        if self.0.is_inherited() {
            exit_forked_child(self.1);
        }
    }
}

/// Encodes a task's result.
#[inline(always)]
pub fn reply<T: Travels<W>, W: 'static>(value: T, reply: &mut Payload) -> Result<()> {
    codec::encode_owned::<T, W>(value, reply)
        .map_err(|error| error.during("cannot encode its result"))
}

/// The same for an async task.
pub async fn reply_later<T: Travels<W>, W: 'static>(
    value: impl Future<Output = Result<T>>,
) -> Result<Payload> {
    let mut payload = Payload::default();
    reply::<T, W>(value.await?, &mut payload).map(|()| payload)
}

/// What `downcast` gives: anyhow's errors give an `E`, and boxes a box.
pub trait Downcast<E> {
    /// The `E`.
    fn unbox(self) -> E;
}

impl<E> Downcast<E> for E {
    fn unbox(self) -> E {
        self
    }
}

impl<E> Downcast<E> for Box<E> {
    fn unbox(self) -> E {
        *self
    }
}

/// Finds a `Result`, a `SystemTime` or a buffer by its type: the inherent constant hides the trait's.
pub struct Probe<R: ?Sized>(PhantomData<R>);

impl<T, E> Probe<Result<T, E>> {
    /// Found first.
    pub const IS_RESULT: bool = true;
}

impl Probe<std::time::SystemTime> {
    /// Found first.
    pub const IS_TIME: bool = true;
}

impl<T> Probe<Buffer<T>> {
    /// Found first.
    pub const IS_BUFFER: bool = true;
}

impl<T> Probe<BufferMut<T>> {
    /// Found first.
    pub const IS_BUFFER: bool = true;
}

/// The answers of a [`Probe`] for every other type.
pub trait Otherwise {
    /// Found only if there is no inherent one.
    const IS_TIME: bool = false;
    /// Found only if there is no inherent one.
    const IS_BUFFER: bool = false;
    /// Found only if there is no inherent one.
    const IS_RESULT: bool = false;
}

impl<R: ?Sized> Otherwise for Probe<R> {}

/// Splits what a task returns into what its caller gets and what makes it fail.
pub trait Returned<const IS_RESULT: bool> {
    /// What the caller gets.
    type Value;
    /// What makes the job fail.
    type Error;
    /// One or the other.
    fn split(self) -> Result<Self::Value, Self::Error>;
}

impl<T> Returned<false> for T {
    type Value = T;
    type Error = Infallible;

    #[inline]
    fn split(self) -> Result<T, Infallible> {
        Ok(self)
    }
}

impl<T, E> Returned<true> for Result<T, E> {
    type Value = T;
    type Error = E;

    #[inline]
    fn split(self) -> Self {
        self
    }
}

/// A task's error. Method lookup tries [`ViaSendBox`] on it first, then [`ViaBox`] on a reference;
/// no one bound covers both `Box<dyn Error>` and `Box<dyn Error + Send + Sync>`.
pub struct Failure<E>(pub Option<E>);

/// Converts errors that are `Send + Sync`.
pub trait ViaSendBox {
    /// Makes it `Failed`.
    fn into_failure(self) -> Error;
}

impl<E: Into<Box<dyn StdError + Send + Sync>>> ViaSendBox for Failure<E> {
    fn into_failure(self) -> Error {
        Error::failed(self.0.expect("a failure is converted once"))
    }
}

/// Gives the compile error for a type that neither way converts.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be the error of a task",
    label = "it does not convert to a boxed error",
    note = "implement `std::error::Error` for it, or send it whole with `#[task(typed_error)]`"
)]
pub trait TaskError {
    /// Boxes it.
    fn into_box(self) -> Box<dyn StdError>;
}

#[diagnostic::do_not_recommend]
impl<E: Into<Box<dyn StdError>>> TaskError for E {
    fn into_box(self) -> Box<dyn StdError> {
        self.into()
    }
}

/// Converts all other errors.
pub trait ViaBox<E> {
    /// Makes it `Failed`.
    fn into_failure(self) -> Error
    where
        E: TaskError;
}

impl<E> ViaBox<E> for &mut Failure<E> {
    fn into_failure(self) -> Error
    where
        E: TaskError,
    {
        Error::from_dyn(&*self.0.take().expect("a failure is converted once").into_box())
    }
}

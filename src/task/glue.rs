//! What the code that `#[task]` writes calls.

use std::convert::Infallible;
use std::error::Error as StdError;
use std::marker::PhantomData;

use ringleader_shm::frame::Payload;
use ringleader_shm::sys::{Generation, exit_forked_child};

use super::{Job, StreamingJob, Task};
use crate::base::{Error, Result};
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

/// What such a task does if it is called as others are.
pub fn refuse_call(_: &mut Payload, _: &mut Payload) -> Result<()> {
    Err(Error::invalid("a task that returns an iterator runs only as the source of a graph"))
}

/// Decodes the arguments and gives them to `call`.
#[inline(always)]
pub fn with_arguments<P: Parameter, R>(
    payload: &mut Payload,
    call: impl for<'a> FnOnce(P::Value<'a>) -> Result<R>,
) -> Result<R> {
    let _view = P::IN_PLACE.then(|| lookup::register_view(payload));
    let arguments = codec::decode::<P>(payload);
    let arguments = arguments.map_err(|error| error.during("cannot decode its arguments"))?;
    // The code of a Rust program that panics.
    let mut exit = ExitIfForked(Generation::current(), 101);
    let result = call(arguments);
    exit.1 = result.is_err().into();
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

/// Compiles only for a fit parameter, so that an error points at that one and not only at the task.
pub const fn check<P: Parameter>() {}

/// Finds a `Result` by its type: the inherent constant hides the trait's.
pub struct Probe<R: ?Sized>(PhantomData<R>);

impl<T, E> Probe<Result<T, E>> {
    /// Found first.
    pub const IS_RESULT: bool = true;
}

/// The answer of a [`Probe`] for every other type.
pub trait NotResult {
    /// Found only if there is no inherent one.
    const IS_RESULT: bool = false;
}

impl<R: ?Sized> NotResult for Probe<R> {}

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

//! What the code that `#[task]` writes for a stage calls.
//!
//! A list of one parameter has the layout of that parameter, so one stage's result is the next
//! one's arguments as it stands.

use std::marker::PhantomData;

use super::settings::{Encode, Stage};
use crate::base::{Error, Result};
use crate::codec;
use crate::codec::parameters::Travels;
use crate::task::Task;
use crate::task::registry::Gather;
use crate::task::results::Results;

/// A stage whose result is read with the rkyv wrapper `W`.
pub fn stage<I, O: Travels<W>, W: 'static>(task: &'static Task, encode: Encode<I>) -> Stage<I, O> {
    Stage::new(task, encode, codec::decode_owned::<O, W>)
}

type Split<T> = fn(T, &mut Results) -> Result<()>;

/// Finds by its type whether a value has parts: the inherent constants hide those of [`NoParts`].
pub struct Parts<T>(PhantomData<T>);

/// The answers of [`Parts`] for every other type.
pub trait NoParts<T> {
    /// Found only if there is no inherent one.
    const SPLIT: Option<Split<T>> = None;
    /// Found only if there is no inherent one.
    const GATHER: Option<Gather> = None;
}

impl<T> NoParts<T> for Parts<T> {}

fn split<T: Travels>(values: impl IntoIterator<Item = T>, results: &mut Results) -> Result<()> {
    values.into_iter().try_for_each(|value| results.push::<T, rkyv::with::Identity>(value))
}

impl<T: Travels> Parts<Option<T>> {
    /// Found first.
    pub const SPLIT: Option<Split<Option<T>>> = Some(split);
}

impl<T: Travels> Parts<Vec<T>>
where
    Vec<T>: Travels,
{
    /// Found first.
    pub const SPLIT: Option<Split<Vec<T>>> = Some(split);
    /// Found first.
    pub const GATHER: Option<Gather> = Some(|mut parts| {
        codec::to_payload(parts.iter_mut().map(codec::decode_owned).collect::<Result<Vec<T>>>()?)
    });
}

impl<A: Travels, B: Travels> Parts<(A, B)>
where
    (A, B): Travels,
{
    /// Found first.
    pub const GATHER: Option<Gather> = Some(|mut parts| {
        let [a, b] = &mut parts[..] else { return Err(Error::invalid("a pair needs two parts")) };
        codec::to_payload::<(A, B)>((codec::decode_owned(a)?, codec::decode_owned(b)?))
    });
}

/// Calls the task of a stage.
#[inline(always)]
pub fn run_item<T: Travels<W>, W: 'static>(
    split: Option<Split<T>>,
    call: impl FnOnce() -> Result<T>,
    results: &mut Results,
) -> Result<()> {
    let value = call()?;
    match results.splits {
        false => results.push::<T, W>(value),
        true => split.ok_or_else(|| Error::invalid("its result has no parts"))?(value, results),
    }
}

/// Gives the error for `stage()` on a task that cannot be one. Nothing implements it.
#[diagnostic::on_unimplemented(
    message = "this task cannot be a stage",
    label = "a stage gets one item at a time, and gives one result for it",
    note = "take exactly one owned value or one `&Archived<T>`, beside `#[state]` and `&Context`",
    note = "put several values in a tuple or a `#[data]` type, and settings in the state"
)]
pub trait TakesOneItem {}

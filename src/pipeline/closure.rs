//! Stages that call a closure.

use std::error::Error as StdError;

use rkyv::with::Identity;

use super::settings::Stage;
use crate::codec;
use crate::codec::parameters::{Owned, Travels};
use crate::task::Task;
use crate::task::closure::{Closure, Fallible, Whole, refuse_captures};

fn stage_of<I: Travels, O: Travels>(task: &'static Task) -> Stage<I, O> {
    super::glue::stage::<I, O, Identity>(task, |item, payload| {
        codec::encode::<Owned<I, Identity>>(item, payload)
    })
}

/// A stage that calls a closure, or a function, on each item. The rules of [`job`](crate::job) hold.
/// It gives one result for each item: a stage that filters, fans out, joins or takes a batch must be a
/// [`task`](macro@crate::task). A closure has no name to show in a status, so [give it one](Stage::name).
pub fn stage<I: Travels, O: Travels, F: Fn(I) -> O + Send>(closure: F) -> Stage<I, O> {
    const { refuse_captures::<F>() }
    stage_of(Closure::<I, F, Whole>::task(closure))
}

/// Like [`stage`], for a closure that can fail. Its `Err` is an error in the item's place.
pub fn try_stage<I, O, E, F>(closure: F) -> Stage<I, O>
where
    I: Travels,
    O: Travels,
    E: Into<Box<dyn StdError + Send + Sync>>,
    F: Fn(I) -> Result<O, E> + Send,
{
    const { refuse_captures::<F>() }
    stage_of(Closure::<I, F, Fallible>::task(closure))
}

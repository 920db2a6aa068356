//! What the user holds of a pipeline.

use std::fmt;
use std::time::Duration;

use super::ends::{Input, Output};
use super::running::{RunningGraph, StageHandle};
use crate::base::figures::PipelineStatus;
use crate::base::{Error, Result};
use crate::client::channel::SendError;

/// Stages with workers of their own, which hand each item straight to the next. It is a
/// [graph](crate::graph) with one input and one output, whose items keep their numbers.
///
/// Send items in and receive results, from any threads; or let [`map`](Self::map) do both. A stage
/// that fails, crashes or times out gives an error in the place of the item that it was working
/// on. Its worker is replaced, and every other item comes out exactly once. If a worker cannot be
/// replaced, every unfinished item fails with the reason, and the pipeline ends.
///
/// The workers leave when a closed pipeline has finished its items, or when it is dropped.
///
/// ```
/// use ringleader::task;
///
/// #[task]
/// fn words(line: String) -> Vec<String> {
///     line.split_whitespace().map(String::from).collect()
/// }
///
/// #[task]
/// fn shout(word: String) -> String {
///     word.to_uppercase()
/// }
/// # fn main() -> ringleader::Result<()> {
/// # ringleader::init();
///
/// let cluster = ringleader::Cluster::builder().workers(0).start()?;
/// let pipeline = cluster.pipeline().flat_map(words::stage()).then(shout::stage().workers(2)).start()?;
/// let shouted = pipeline.map(["to be", "or not"].map(String::from));
/// assert_eq!(shouted.collect::<Result<Vec<_>, _>>()?, ["TO", "BE", "OR", "NOT"]);
/// # Ok(()) }
/// ```
pub struct Pipeline<I, O> {
    // Dropped first, so that it ends at once instead of being closed.
    pub(super) graph: RunningGraph,
    pub(super) input: Input<I>,
    pub(super) output: Output<O>,
    /// Its input drops the oldest items.
    pub(super) is_live: bool,
}

impl<I, O> Pipeline<I, O> {
    /// Sends an item in. It waits while the stages are full, and so also while results are not
    /// received: the pipeline holds as many items as the bounds of all its workers add up to.
    pub fn send(&self, item: I) -> Result<(), SendError<I>> {
        self.input.send(item)
    }

    /// Like [`send`](Self::send), but fails with `Full` instead of waiting.
    pub fn try_send(&self, item: I) -> Result<(), SendError<I>> {
        self.input.try_send(item)
    }

    /// Like [`send`](Self::send), but fails with `TimedOut` after `timeout`.
    pub fn send_timeout(&self, item: I, timeout: Duration) -> Result<(), SendError<I>> {
        self.input.send_timeout(item, timeout)
    }

    /// [`send`](Self::send) for async code.
    pub async fn send_async(&self, item: I) -> Result<(), SendError<I>> {
        self.input.send_async(item).await
    }

    /// Takes no more items. The results of those that it has still come out.
    pub fn close(&self) {
        self.input.close();
    }

    /// Waits for the next result. `None` means that the pipeline has ended, or that the job which
    /// waits for it has been cancelled.
    pub fn recv(&self) -> Option<Result<O>> {
        self.output.recv()
    }

    /// Like [`recv`](Self::recv), with the number of the item that the result has come of. Items
    /// are numbered from 0, less those that are dropped.
    pub fn recv_numbered(&self) -> Option<(u64, Result<O>)> {
        self.output.recv_numbered()
    }

    /// Like [`recv`](Self::recv), but gives `Ok(None)` after `timeout`, and `Closed` at the end.
    /// A zero timeout only looks.
    pub fn recv_timeout(&self, timeout: Duration) -> Result<Option<O>> {
        self.output.recv_timeout(timeout)
    }

    /// [`recv`](Self::recv) for async code. Dropping the future loses no result.
    pub async fn recv_async(&self) -> Option<Result<O>> {
        self.output.recv_async().await
    }

    /// The results, until the pipeline has ended.
    pub fn iter(&self) -> impl Iterator<Item = Result<O>> {
        self.output.iter()
    }

    /// What it and its stages have done so far.
    pub fn status(&self) -> PipelineStatus {
        self.graph.status()
    }

    /// The stage of this [name](crate::Stage::name).
    pub fn stage(&self, name: &str) -> Result<StageHandle<'_>> {
        self.graph.stage(name)
    }

    /// Closes it, and waits until every item is finished and the stages'
    /// [`finish`](crate::Stage::finish) jobs have run. The results that have not been received are
    /// kept.
    ///
    /// It fails if the pipeline could not go on, or if a `finish` job has failed. The error is the
    /// first of these, and its message lists any others.
    pub fn finish(&self) -> Result<()> {
        self.graph.finish()
    }

    /// [`finish`](Self::finish) for async code.
    pub async fn finish_async(&self) -> Result<()> {
        self.graph.finish_async().await
    }

    /// The errors that its results do not show. See [`RunningGraph::take_errors`].
    pub fn take_errors(&self) -> Vec<Error> {
        self.graph.take_errors()
    }

    /// See [`Output::state_epoch`].
    pub fn state_epoch(&self) -> u64 {
        self.output.state_epoch()
    }
}

impl<I, O> fmt::Debug for Pipeline<I, O> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pipeline").finish_non_exhaustive()
    }
}

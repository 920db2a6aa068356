//! What the user holds of a pipeline.

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ringleader_shm::frame::Payload;

use super::engine::{Attempt, Engine};
use super::stage::Encode;
use crate::base::figures::PipelineStatus;
use crate::base::{Error, ErrorKind, Result};
use crate::client::channel::{SendError, write_item};
use crate::protocol::completions::Outcome;
use crate::task::Decode;

/// Stages with workers of their own, which worker each item straight to the next.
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
    pub(super) engine: Arc<Engine>,
    pub(super) encode: Encode<I>,
    pub(super) decode: Decode<O>,
}

impl<I, O> Pipeline<I, O> {
    /// Sends an item in. It waits while the stages are full, and so also while results are not
    /// received: the pipeline holds as many items as the bounds of all its workers add up to.
    pub fn send(&self, item: I) -> Result<(), SendError<I>> {
        self.send_if(self.wait_for_room(None), item, ErrorKind::Full)
    }

    /// Like [`send`](Self::send), but fails with `Full` instead of waiting.
    pub fn try_send(&self, item: I) -> Result<(), SendError<I>> {
        self.send_if(self.engine.room().ok(), item, ErrorKind::Full)
    }

    /// Like [`send`](Self::send), but fails with `TimedOut` after `timeout`.
    pub fn send_timeout(&self, item: I, timeout: Duration) -> Result<(), SendError<I>> {
        let room = self.wait_for_room(Instant::now().checked_add(timeout));
        self.send_if(room, item, ErrorKind::TimedOut)
    }

    /// [`send`](Self::send) for async code.
    pub async fn send_async(&self, item: I) -> Result<(), SendError<I>> {
        self.send_if(Some(self.repeat_async(|| self.engine.room()).await), item, ErrorKind::Full)
    }

    /// Takes no more items. The results of those that it has still come out.
    pub fn close(&self) {
        self.engine.close();
    }

    /// Waits for the next result. `None` means that the pipeline has ended, or that the job which
    /// waits for it has been cancelled.
    pub fn recv(&self) -> Option<Result<O>> {
        self.recv_numbered().map(|(_, result)| result)
    }

    /// Like [`recv`](Self::recv), with the number of the item that the result has come of. Items
    /// are numbered from 0, less those that are dropped.
    pub fn recv_numbered(&self) -> Option<(u64, Result<O>)> {
        match self.repeat(None, || self.engine.result(false)) {
            Ok(found) => found?.map(|(item, outcome)| (item, self.decode(outcome))),
            // The job that waits is cancelled. To give errors for ever would keep it from ending.
            Err(_) => None,
        }
    }

    /// Like [`recv`](Self::recv), but gives `Ok(None)` after `timeout`, and `Closed` at the end.
    /// A zero timeout only looks.
    pub fn recv_timeout(&self, timeout: Duration) -> Result<Option<O>> {
        let found =
            self.repeat(Instant::now().checked_add(timeout), || self.engine.result(false))?;
        let ended = || Error::new(ErrorKind::Closed, "the pipeline has ended");
        found.map(|result| self.decode(result.ok_or_else(ended)?.1)).transpose()
    }

    /// [`recv`](Self::recv) for async code. Dropping the future loses no result.
    pub async fn recv_async(&self) -> Option<Result<O>> {
        self.repeat_async(|| self.engine.result(false))
            .await
            .map(|(_, outcome)| self.decode(outcome))
    }

    /// The results, until the pipeline has ended.
    pub fn iter(&self) -> impl Iterator<Item = Result<O>> {
        std::iter::from_fn(|| self.recv())
    }

    /// What it and its stages have done so far.
    pub fn status(&self) -> PipelineStatus {
        Engine::status(&self.engine)
    }

    pub(super) fn send_if(
        &self,
        room: Option<Result<()>>,
        item: I,
        if_none: ErrorKind,
    ) -> Result<(), SendError<I>> {
        if let Err(error) = room.unwrap_or_else(|| Err(Error::new(if_none, "the pipeline is full")))
        {
            return Err(SendError::new(error, Some(item)));
        }
        let mut payload = Payload::default();
        let kept = write_item(item, &mut payload, self.encode)?;
        self.engine.accept(payload).map_err(|error| SendError::new(error, kept))
    }

    pub(super) fn decode(&self, outcome: Outcome) -> Result<O> {
        (self.decode)(&mut outcome?)
            .map_err(|error| error.during("cannot decode a result of the pipeline"))
    }

    fn wait_for_room(&self, deadline: Option<Instant>) -> Option<Result<()>> {
        self.repeat(deadline, || self.engine.room())
            .unwrap_or_else(|cancelled| Some(Err(cancelled)))
    }

    fn repeat<T>(
        &self,
        deadline: Option<Instant>,
        attempt: impl Fn() -> Attempt<T>,
    ) -> Result<Option<T>> {
        loop {
            match attempt() {
                Ok(answer) => return Ok(Some(answer)),
                Err(_) if deadline.is_some_and(|deadline| Instant::now() >= deadline) => {
                    return Ok(None);
                }
                Err(mut news) => _ = self.engine.node().wait(&mut news, deadline)?,
            }
        }
    }

    async fn repeat_async<T>(&self, attempt: impl Fn() -> Attempt<T>) -> T {
        loop {
            let news = match attempt() {
                Ok(answer) => return answer,
                Err(news) => news,
            };
            self.engine.node().wait_async(news).await;
        }
    }
}

impl<I, O> Drop for Pipeline<I, O> {
    fn drop(&mut self) {
        self.engine.abandon();
    }
}

impl<I, O> fmt::Debug for Pipeline<I, O> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pipeline").finish_non_exhaustive()
    }
}

//! Feeds a pipeline from an iterator, on the thread that takes its results.

use std::fmt;

use super::handle::Pipeline;
use super::ports::Arrival;
use crate::base::{Error, ErrorKind, Result};

/// The results of [`Pipeline::map`].
#[must_use = "no item is sent until results are asked for"]
pub struct Outputs<'a, S: Iterator, O> {
    pipeline: &'a Pipeline<S::Item, O>,
    /// `None` once it has ended.
    items: Option<S>,
    /// The job that was iterating over it has been cancelled.
    is_cancelled: bool,
    /// Whether the latest item or result has left room for an item, until that has been acted on.
    has_room: Option<bool>,
    /// Why the latest item was not sent, until the results before it have come out.
    unsent: Option<Error>,
}

impl<I, O> Pipeline<I, O> {
    /// Sends `items` as there is room, closes the pipeline after the last, and yields the results.
    /// An item that cannot be sent is an error in its place among them. For a source that may block
    /// while results are ready, send from another thread instead.
    pub fn map<S: IntoIterator<Item = I>>(&self, items: S) -> Outputs<'_, S::IntoIter, O> {
        Outputs {
            pipeline: self,
            items: Some(items.into_iter()),
            is_cancelled: false,
            has_room: None,
            unsent: None,
        }
    }
}

impl<S: Iterator, O> Outputs<'_, S, O> {
    /// Sends items until there is no more room, or one if the source is live.
    #[inline(always)]
    fn fill(&mut self, mut room: Result<()>) -> Result<()> {
        self.has_room = None;
        while self.feed(room)? {
            if self.pipeline.is_live {
                return Ok(());
            }
            room = Ok(());
        }
        self.has_room = Some(false);
        Ok(())
    }

    /// Sends one item, or closes the pipeline after the last. Returns whether there is room for another.
    #[inline(always)]
    fn feed(&mut self, room: Result<()>) -> Result<bool> {
        let Some(item) = self.items.as_mut().and_then(Iterator::next) else {
            self.items = None;
            self.pipeline.close();
            return Ok(false);
        };
        // The rest of the items would all be refused alike.
        self.items.take_if(|_| room.is_err());
        Ok(self.pipeline.input.send_if(room.map(Some), item, ErrorKind::Full)?)
    }
}

impl<S: Iterator, O> Iterator for Outputs<'_, S, O> {
    type Item = Result<O>;

    fn next(&mut self) -> Option<Result<O>> {
        // While items stream, each result makes room for one more, and the next result is here.
        let pipeline = self.pipeline;
        if self.has_room == Some(true) && self.items.is_some() && !pipeline.is_live {
            if let Err(error) = self.fill(Ok(())) {
                return Some(self.next_before(error));
            }
            let mut arrival = Arrival::default();
            if pipeline.graph.engine.known_result(pipeline.output.instance(), &mut arrival) {
                self.has_room = Some(arrival.leaves_room);
                return Some(pipeline.output.open(&mut arrival));
            }
        }
        self.feed_and_wait()
    }
}

impl<S: Iterator, O> Outputs<'_, S, O> {
    #[inline(never)]
    fn feed_and_wait(&mut self) -> Option<Result<O>> {
        if let Some(error) = self.unsent.take() {
            return Some(self.next_before(error));
        }
        let (pipeline, engine) = (self.pipeline, &self.pipeline.graph.engine);
        let (output, mut arrival) = (pipeline.output.instance(), Arrival::default());
        while !self.is_cancelled {
            let has_room = self.has_room.take();
            let room = self.items.as_ref().and_then(|_| match has_room {
                Some(true) => Some(Ok(())),
                Some(false) if !pipeline.is_live => None,
                _ => engine.known_room(),
            });
            // Results come first for a live source, which always has room, and for a refusal.
            let is_plain = matches!(room, Some(Ok(()))) && !pipeline.is_live;
            let found =
                (!is_plain).then(|| engine.result(output, self.items.is_some(), &mut arrival));
            match (found, room) {
                (Some(Ok(true)), _) => {
                    self.has_room = Some(arrival.leaves_room);
                    return Some(pipeline.output.open(&mut arrival));
                }
                (Some(Err(news)), None | Some(Err(_))) => {
                    // Reading the journal may have made room.
                    if self.items.is_none() || !matches!(engine.known_room(), Some(Ok(()))) {
                        let Err(error) = engine.node().wait_for(*news) else { continue };
                        self.is_cancelled = true;
                        return Some(Err(error));
                    }
                }
                (_, Some(room)) => {
                    if let Err(error) = self.fill(room) {
                        return Some(self.next_before(error));
                    }
                }
                (_, None) if self.items.is_none() => return None,
                (_, None) => {}
            }
        }
        None
    }

    /// The next result of the items before one that was not sent, or after the last its `error`.
    #[cold]
    fn next_before(&mut self, error: Error) -> Result<O> {
        let (pipeline, engine) = (self.pipeline, &self.pipeline.graph.engine);
        let mut arrival = Arrival::default();
        // A live source must not be held up, and its results have no places.
        let has_come = !pipeline.is_live
            && engine
                .wait_for(|| match engine.result(pipeline.output.instance(), true, &mut arrival) {
                    Err(_) if engine.is_empty() => Ok(false),
                    attempt => attempt,
                })
                .inspect_err(|_| self.is_cancelled = true)?;
        if !has_come {
            return Err(error);
        }
        self.unsent = Some(error);
        pipeline.output.open(&mut arrival)
    }
}

impl<S: Iterator, O> fmt::Debug for Outputs<'_, S, O> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Outputs").finish_non_exhaustive()
    }
}

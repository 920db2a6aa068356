//! What the user holds of a graph that runs, and of one of its stages.

use std::fmt;
use std::sync::Arc;

use super::engine::Engine;
use super::settings::repeatable;
use crate::base::figures::PipelineStatus;
use crate::base::{Error, Result};
use crate::task::Job;

/// A [graph](crate::graph) whose workers have started. They leave when all its inputs and sources
/// have ended and their items are finished.
///
/// Dropping it ends the graph at once, with what it holds, and runs no `finish` job.
#[must_use = "a graph ends when this is dropped"]
pub struct RunningGraph {
    pub(super) engine: Arc<Engine>,
}

impl RunningGraph {
    /// The stage of this [name](crate::Stage::name).
    pub fn stage(&self, name: &str) -> Result<StageHandle<'_>> {
        let vertex = self.engine.look(|layout| layout.find_stage(name))??;
        Ok(StageHandle { engine: &self.engine, vertex })
    }

    /// Closes the inputs, and waits until the sources have ended, every item is finished and the
    /// stages' [`finish`](crate::Stage::finish) jobs have run. The outputs keep all results that have
    /// not been received, however many.
    ///
    /// It fails if the graph could not go on, or if a `finish` job has failed. The error is the first
    /// of these, and its message lists any others.
    pub fn finish(&self) -> Result<()> {
        self.engine.drain();
        self.engine.wait_for(|| self.engine.end()).and_then(first_of)
    }

    /// [`finish`](Self::finish) for async code.
    pub async fn finish_async(&self) -> Result<()> {
        self.engine.drain();
        first_of(self.engine.wait_async(|| self.engine.end()).await)
    }

    /// Asks the sources for no more items. Those that they have yielded go on. A source whose iterator
    /// does not return within the [grace](crate::ClusterBuilder::cancel_grace) is killed.
    pub fn stop_sources(&self) {
        self.engine.stop_sources();
    }

    /// The errors since the last call that no output shows: of items that have failed in a sink or on
    /// their way to one, and of deaths by which a stage has lost its state. Up to 1,024 are kept, and
    /// logged as warnings.
    pub fn take_errors(&self) -> Vec<Error> {
        self.engine.take_errors()
    }

    /// What it and its stages have done so far.
    pub fn status(&self) -> PipelineStatus {
        self.engine.status()
    }
}

fn first_of(errors: Vec<Error>) -> Result<()> {
    let mut errors = errors.into_iter();
    let Some(first) = errors.next() else { return Ok(()) };
    Err(errors.fold(first, |first, other| first.followed_by(&format!("; also {other:#}"))))
}

impl Drop for RunningGraph {
    fn drop(&mut self) {
        self.engine.abandon();
    }
}

impl fmt::Debug for RunningGraph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RunningGraph").finish_non_exhaustive()
    }
}

/// A stage of a pipeline or a graph that is running.
#[derive(Clone, Copy)]
pub struct StageHandle<'a> {
    engine: &'a Engine,
    vertex: usize,
}

impl StageHandle<'_> {
    /// Runs `job` on each of the stage's workers, between two items, and returns their results or the
    /// first error. Items that are waiting then, or are sent later, see what it has changed.
    ///
    /// Where it has succeeded it is kept until the graph ends, and each replacement runs it again.
    ///
    /// It fails with `Invalid` for a source, and with `Closed` once the stage has had its last item.
    pub fn apply<T>(&self, job: Job<'_, T>) -> Result<Vec<T>> {
        let (engine, decode) = (self.engine, job.decoder());
        let number = engine.apply(self.vertex, repeatable(job)?)?;
        let outcomes = engine.wait_for(|| engine.applied(self.vertex, number));
        engine.forget_applied(number);
        outcomes??.into_iter().map(|outcome| decode(&mut outcome?)).collect()
    }
}

impl fmt::Debug for StageHandle<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("StageHandle").finish_non_exhaustive()
    }
}

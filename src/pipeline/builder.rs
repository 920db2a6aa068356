//! Chains stages.

use std::any::Any;
use std::fmt;
use std::sync::Arc;

use super::engine::{Engine, Pipelines};
use super::handle::Pipeline;
use super::layout::Layout;
use super::stage::{Encode, Mode, Settings, Stage};
use crate::base::{Error, Result};
use crate::codec;
use crate::codec::parameters::Travels;
use crate::supervisor::Supervisor;
use crate::task::Decode;

/// The stages of a [`Pipeline`] that takes `I` and so far gives `O`.
#[must_use = "no worker is started until `start` is called"]
pub struct PipelineBuilder<I, O> {
    supervisor: Arc<Supervisor>,
    pipelines: Arc<Pipelines>,
    /// Each has one stage, or the two of a fork.
    steps: Vec<(Mode, Vec<Settings>)>,
    is_ordered: bool,
    live_queue: Option<usize>,
    encode: Option<Encode<I>>,
    decode: Option<Decode<O>>,
}

impl<I> PipelineBuilder<I, I> {
    pub(crate) fn new(supervisor: Arc<Supervisor>, pipelines: Arc<Pipelines>) -> Self {
        Self {
            supervisor,
            pipelines,
            steps: Vec::new(),
            is_ordered: true,
            live_queue: None,
            encode: None,
            decode: None,
        }
    }
}

impl<I: 'static, O: 'static> PipelineBuilder<I, O> {
    fn step<P>(
        mut self,
        mode: Mode,
        stages: Vec<Settings>,
        encode: impl Any,
        decode: Decode<P>,
    ) -> PipelineBuilder<I, P> {
        self.steps.push((mode, stages));
        // The first stage takes what the pipeline takes.
        let encode = self.encode.or_else(|| (&encode as &dyn Any).downcast_ref().copied());
        let Self { supervisor, pipelines, steps, is_ordered, live_queue, .. } = self;
        PipelineBuilder {
            supervisor,
            pipelines,
            steps,
            is_ordered,
            live_queue,
            encode,
            decode: Some(decode),
        }
    }

    /// Adds a stage that turns each item into another.
    pub fn then<P>(self, stage: Stage<O, P>) -> PipelineBuilder<I, P> {
        self.step(Mode::Map, vec![stage.settings], stage.encode, stage.decode)
    }

    /// Adds a stage that drops the items for which it returns `None`.
    pub fn filter_map<P: Travels>(self, stage: Stage<O, Option<P>>) -> PipelineBuilder<I, P> {
        self.step(Mode::Filter, vec![stage.settings], stage.encode, codec::decode_owned)
    }

    /// Adds a stage that fans out: each element of its result goes on as an item of its own.
    pub fn flat_map<P: Travels>(self, stage: Stage<O, Vec<P>>) -> PipelineBuilder<I, P> {
        self.step(Mode::FanOut, vec![stage.settings], stage.encode, codec::decode_owned)
    }

    /// Adds a stage that joins what the latest unjoined [`flat_map`](Self::flat_map) has made of one
    /// item, in order. If a part has failed, the first such error takes the place of the whole.
    pub fn join<P>(self, stage: Stage<Vec<O>, P>) -> PipelineBuilder<I, P>
    where
        O: Travels,
    {
        self.step(Mode::JoinParts, vec![stage.settings], (), stage.decode)
    }

    /// Gives each item to both `left` and `right`, which work side by side, and their two results
    /// to `join`. An item with a `BufferMut` cannot go both ways, and is `Invalid`.
    pub fn fork<A: Travels, B: Travels, P>(
        self,
        left: Stage<O, A>,
        right: Stage<O, B>,
        join: Stage<(A, B), P>,
    ) -> PipelineBuilder<I, P> {
        self.step(Mode::Branch, vec![left.settings, right.settings], left.encode, left.decode).step(
            Mode::JoinBranches,
            vec![join.settings],
            (),
            join.decode,
        )
    }

    /// Lets results come out as they are ready, instead of in the order of the items.
    pub fn unordered(mut self) -> Self {
        self.is_ordered = false;
        self
    }

    /// For a live source: sending never waits. Up to `waiting` items (and at least one) are kept
    /// while the pipeline is full, and the oldest of them is dropped to make room for a new one.
    /// [`PipelineStatus::dropped`](crate::status::PipelineStatus::dropped) counts those.
    pub fn drop_oldest(mut self, waiting: usize) -> Self {
        self.live_queue = Some(waiting.max(1));
        self
    }

    /// Starts the workers of all stages, in parallel, and returns when they are ready.
    pub fn start(self) -> Result<Pipeline<I, O>> {
        self.supervisor.node.check_process()?;
        let layout = Layout::new(self.steps, self.is_ordered, self.supervisor.recycling_limits())?;
        let (Some(encode), Some(decode)) = (self.encode, self.decode) else {
            return Err(Error::invalid("a pipeline needs a stage"));
        };
        let engine = Engine::start(self.supervisor, layout, self.live_queue)?;
        self.pipelines.add(&engine);
        Ok(Pipeline { engine, encode, decode })
    }
}

impl<I, O> fmt::Debug for PipelineBuilder<I, O> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let tasks = self.steps.iter().flat_map(|step| &step.1).map(|stage| stage.task.name());
        f.debug_tuple("PipelineBuilder").field(&tasks.collect::<Vec<_>>()).finish()
    }
}

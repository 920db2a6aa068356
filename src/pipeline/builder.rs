//! Chains stages.

use std::any::Any;
use std::fmt;
use std::sync::Arc;

use super::ends::{Binding, Bound, Input, Output};
use super::handle::Pipeline;
use super::layout::{Draft, Kind, Layout};
use super::pipelines::Pipelines;
use super::running::RunningGraph;
use super::settings::{Encode, Settings, Stage};
use super::stage::assignment::Mode;
use super::stage_plan::Purpose;
use crate::base::{Error, Result};
use crate::codec;
use crate::codec::parameters::Travels;
use crate::supervisor::Supervisor;
use crate::task::Decode;

const MAX_STEPS: usize = 1024;

/// All that does not depend on the types of the items.
struct Chain {
    supervisor: Arc<Supervisor>,
    pipelines: Arc<Pipelines>,
    /// The first is the input.
    drafts: Vec<Draft>,
    /// The vertices that send to the next step: one, or the two of a fork.
    latest: Vec<usize>,
    steps: usize,
    is_ordered: bool,
}

impl Chain {
    fn add(&mut self, draft: Draft) -> usize {
        self.drafts.push(draft);
        self.drafts.len() - 1
    }

    fn check(&self) -> Result<()> {
        if self.steps > MAX_STEPS {
            return Err(Error::invalid(format!("a pipeline has at most {MAX_STEPS} steps")));
        }
        let mut fan_outs = 0;
        for draft in &self.drafts {
            let Kind::Stage(stage) = &draft.kind else { continue };
            fan_outs +=
                i32::from(stage.mode == Mode::FanOut) - i32::from(stage.mode == Mode::JoinParts);
            if fan_outs < 0 {
                return Err(Error::invalid("a `join` needs a `flat_map` before it")
                    .in_task(stage.settings.task.name()));
            }
        }
        Ok(())
    }
}

/// The stages of a [`Pipeline`] that takes `I` and so far gives `O`.
#[must_use = "no worker is started until `start` is called"]
pub struct PipelineBuilder<I, O> {
    chain: Chain,
    encode: Option<Encode<I>>,
    decode: Option<Decode<O>>,
}

impl<I> PipelineBuilder<I, I> {
    pub(crate) fn new(supervisor: Arc<Supervisor>, pipelines: Arc<Pipelines>) -> Self {
        let drafts = vec![Draft { kind: Kind::Input { keep: None }, senders: Vec::new() }];
        let chain =
            Chain { supervisor, pipelines, drafts, latest: vec![0], steps: 0, is_ordered: true };
        Self { chain, encode: None, decode: None }
    }
}

impl<I: 'static, O: 'static> PipelineBuilder<I, O> {
    fn step<P>(
        self,
        mode: Mode,
        stages: Vec<Settings>,
        encode: impl Any,
        decode: Decode<P>,
    ) -> PipelineBuilder<I, P> {
        let mut chain = self.chain;
        let senders = std::mem::take(&mut chain.latest);
        for settings in stages {
            let vertex = chain.add(Draft::stage(settings, mode, Purpose::Results, senders.clone()));
            chain.latest.push(vertex);
        }
        chain.steps += 1;
        // The first stage takes what the pipeline takes.
        let encode = self.encode.or_else(|| (&encode as &dyn Any).downcast_ref().copied());
        PipelineBuilder { chain, encode, decode: Some(decode) }
    }

    fn add_tee(mut self, settings: Settings, keep: Option<usize>) -> Self {
        let mut senders = self.chain.latest.clone();
        if let Some(keep) = keep {
            senders = vec![self.chain.add(Draft { kind: Kind::Queue { keep }, senders })];
        }
        self.chain.add(Draft::stage(settings, Mode::Map, Purpose::Tee, senders));
        self.chain.steps += 1;
        self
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
        self.step(Mode::Map, vec![left.settings, right.settings], left.encode, left.decode).step(
            Mode::JoinBranches,
            vec![join.settings],
            (),
            join.decode,
        )
    }

    /// Also gives each item to a stage on the side, whose results are not kept. The items wait for it
    /// as for any other. For its errors, see [`Pipeline::take_errors`].
    ///
    /// An item with a `BufferMut` cannot go both ways, and is `Invalid`.
    pub fn tee<P>(self, stage: Stage<O, P>) -> Self {
        self.add_tee(stage.settings, None)
    }

    /// Like [`tee`](Self::tee), for a stage that must never hold the others back. Up to `waiting`
    /// items (and at least one) are kept while it is full, and the oldest is dropped for a new one.
    pub fn tee_or_drop<P>(self, stage: Stage<O, P>, waiting: usize) -> Self {
        self.add_tee(stage.settings, Some(waiting.max(1)))
    }

    /// Lets results come out as they are ready, instead of in the order of the items.
    pub fn unordered(mut self) -> Self {
        self.chain.is_ordered = false;
        self
    }

    /// For a live source: sending never waits. Up to `waiting` items (and at least one) are kept
    /// while the pipeline is full, and the oldest of them is dropped to make room for a new one.
    /// [`PipelineStatus::dropped`](crate::status::PipelineStatus::dropped) counts those.
    pub fn drop_oldest(mut self, waiting: usize) -> Self {
        self.chain.drafts[0].kind = Kind::Input { keep: Some(waiting.max(1)) };
        self
    }

    /// Starts the workers of all stages, in parallel, and returns when they are ready.
    pub fn start(self) -> Result<Pipeline<I, O>> {
        let mut chain = self.chain;
        chain.supervisor.node.check_process().and_then(|()| chain.check())?;
        let (Some(encode), Some(decode)) = (self.encode, self.decode) else {
            return Err(Error::invalid("a pipeline needs a stage"));
        };
        let is_live = chain.drafts[0].kind.keep().is_some();
        let output =
            chain.add(Draft { kind: Kind::Output { keep: None }, senders: chain.latest.clone() });
        let layout = Layout::start(chain.drafts, (true, chain.is_ordered), &chain.supervisor)?;
        let graph = RunningGraph { engine: chain.pipelines.start(chain.supervisor, layout)? };
        let bind = |vertex| {
            let binding = Arc::<Binding>::default();
            Bound::new(&graph.engine, vertex).map(|it| binding.bind(it)).map(|()| binding)
        };
        let (input, output) = (Input::new(bind(0)?, encode), Output::new(bind(output)?, decode));
        Ok(Pipeline { graph, input, output, is_live })
    }
}

impl<I, O> fmt::Debug for PipelineBuilder<I, O> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let tasks = self.chain.drafts.iter().filter_map(|draft| match &draft.kind {
            Kind::Stage(stage) => Some(stage.settings.task.name()),
            _ => None,
        });
        f.debug_tuple("PipelineBuilder").field(&tasks.collect::<Vec<_>>()).finish()
    }
}

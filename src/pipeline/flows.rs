//! Builds a graph by saying where each flow of items goes.

use std::cell::{Cell, RefCell};
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use rkyv::with::Identity;

use super::ends::{Binding, Bound, Input, Output};
use super::layout::{Draft, Kind, Layout};
use super::pipelines::Pipelines;
use super::running::RunningGraph;
use super::settings::{Settings, Source, Stage};
use super::stage::assignment::{Batching, Mode};
use super::stage_plan::Purpose;
use super::status;
use crate::base::{Error, Result, figures};
use crate::codec;
use crate::codec::parameters::{Owned, Travels};
use crate::supervisor::Supervisor;
use crate::task::Decode;

const MAX_VERTICES: usize = 1 << 13;

/// A graph that is being put together. [`Cluster::graph`](crate::Cluster::graph) begins one.
#[must_use = "no worker is started until `start` is called"]
pub struct Graph {
    supervisor: Arc<Supervisor>,
    pipelines: Arc<Pipelines>,
    drafts: RefCell<Vec<Draft>>,
    /// The inputs and outputs, with their vertices.
    ends: RefCell<Vec<(usize, Arc<Binding>)>>,
    has_foreign_flow: Cell<bool>,
}

impl Graph {
    pub(crate) fn new(supervisor: Arc<Supervisor>, pipelines: Arc<Pipelines>) -> Self {
        let (drafts, ends, has_foreign_flow) = Default::default();
        Self { supervisor, pipelines, drafts, ends, has_foreign_flow }
    }

    fn add(&self, draft: Draft) -> usize {
        self.drafts.borrow_mut().push(draft);
        self.drafts.borrow().len() - 1
    }

    fn add_end(&self, draft: Draft) -> (usize, Arc<Binding>) {
        let end = (self.add(draft), Arc::<Binding>::default());
        self.ends.borrow_mut().push(end.clone());
        end
    }

    fn flow<T>(&self, vertex: usize, decode: Decode<T>) -> Flow<'_, T> {
        Flow { graph: self, edges: vec![Edges { senders: vec![vertex], keep: None }], decode }
    }

    /// A way for the leader to send items in, once the graph has started, and the flow of those.
    pub fn input<T: Travels>(&self) -> (Input<T>, Flow<'_, T>) {
        let (vertex, binding) =
            self.add_end(Draft { kind: Kind::Input { keep: None }, senders: Vec::new() });
        let input =
            Input::new(binding, |item, payload| codec::encode::<Owned<T, Identity>>(item, payload));
        (input, self.flow(vertex, codec::decode_owned))
    }

    /// The flow of what a streaming task yields, in a worker of its own.
    pub fn source<T>(&self, source: impl Into<Source<T>>) -> Flow<'_, T> {
        let Source { settings, decode } = source.into();
        self.flow(
            self.add(Draft::stage(settings, Mode::Source, Purpose::Results, Vec::new())),
            decode,
        )
    }

    /// Its shape so far, as a [Mermaid](https://mermaid.js.org) flowchart.
    pub fn to_mermaid(&self) -> String {
        let drafts = self.drafts.borrow();
        let names = drafts.iter().filter_map(|it| match &it.kind {
            Kind::Stage(stage) => Some(stage.settings.name()),
            _ => None,
        });
        let edges = status::edges(drafts.iter().map(|it| (&it.kind, &it.senders[..])));
        figures::mermaid(
            &names.collect::<Vec<_>>(),
            &edges.into_iter().map(|it| it.0).collect::<Vec<_>>(),
        )
    }

    /// Starts the workers of all stages and sources, in parallel, and returns when they are ready.
    ///
    /// It fails with `Invalid`, and names the stage, if a flow ends in neither an output nor a sink.
    pub fn start(self) -> Result<RunningGraph> {
        self.supervisor.node.check_process()?;
        let drafts = self.drafts.into_inner();
        if self.has_foreign_flow.get() {
            return Err(Error::invalid("a flow was merged with one of another graph"));
        } else if !(1..=MAX_VERTICES).contains(&drafts.len()) {
            return Err(Error::invalid(format!(
                "a graph needs an input or a source, and has at most {MAX_VERTICES} stages, inputs, \
                 outputs and edges that drop"
            )));
        }
        let layout = Layout::start(drafts, (false, true), &self.supervisor)?;
        let running = RunningGraph { engine: self.pipelines.start(self.supervisor, layout)? };
        for (vertex, binding) in self.ends.into_inner() {
            binding.bind(Bound::new(&running.engine, vertex)?);
        }
        Ok(running)
    }
}

/// Edges that have yet to be given their receiver. With `keep` they share a queue that drops.
#[derive(Clone)]
struct Edges {
    senders: Vec<usize>,
    keep: Option<usize>,
}

/// Items of type `T` at some point of a [`Graph`]. Each clone gets all of them, so clones make
/// branches. An item with a `BufferMut` cannot go two ways, and is `Invalid` there.
#[must_use = "a flow must end in an output or a sink"]
pub struct Flow<'g, T> {
    graph: &'g Graph,
    edges: Vec<Edges>,
    decode: Decode<T>,
}

impl<'g, T> Flow<'g, T> {
    /// The vertices that send to a new one.
    fn into_senders(self) -> Vec<usize> {
        let senders = self.edges.into_iter().flat_map(|Edges { senders, keep }| match keep {
            Some(keep) => vec![self.graph.add(Draft { kind: Kind::Queue { keep }, senders })],
            None => senders,
        });
        senders.collect()
    }

    fn add_stage(
        self,
        settings: Settings,
        mode: Mode,
        purpose: Purpose,
        batching: Option<Batching>,
    ) -> usize {
        let graph = self.graph;
        let mut draft = Draft::stage(settings, mode, purpose, self.into_senders());
        if let Kind::Stage(stage) = &mut draft.kind {
            stage.batching = batching;
        }
        graph.add(draft)
    }

    fn step<P>(
        self,
        settings: Settings,
        mode: Mode,
        batching: Option<Batching>,
        decode: Decode<P>,
    ) -> Flow<'g, P> {
        let graph = self.graph;
        graph.flow(self.add_stage(settings, mode, Purpose::Results, batching), decode)
    }

    /// Adds a stage that turns each item into another.
    pub fn then<P>(self, stage: Stage<T, P>) -> Flow<'g, P> {
        self.step(stage.settings, Mode::Map, None, stage.decode)
    }

    /// Adds a stage that drops the items for which it returns `None`.
    pub fn filter_map<P: Travels>(self, stage: Stage<T, Option<P>>) -> Flow<'g, P> {
        self.step(stage.settings, Mode::Filter, None, codec::decode_owned)
    }

    /// Adds a stage that fans out: each element of its result goes on as an item of its own.
    pub fn flat_map<P: Travels>(self, stage: Stage<T, Vec<P>>) -> Flow<'g, P> {
        self.step(stage.settings, Mode::FanOut, None, codec::decode_owned)
    }

    /// The items of both flows, as they come. Each keeps its own order.
    pub fn merge(mut self, other: Self) -> Self {
        match std::ptr::eq(self.graph, other.graph) {
            true => self.edges.extend(other.edges),
            false => self.graph.has_foreign_flow.set(true),
        }
        self
    }

    /// Makes the edge to whatever comes next one that never holds its sender back. Up to `waiting`
    /// items (and at least one) wait on it, beside those at the next stage's workers. The oldest is
    /// dropped to make room for a new one, and [counted](crate::status::EdgeStatus::dropped).
    pub fn drop_oldest(mut self, waiting: usize) -> Self {
        let senders = self.edges.into_iter().flat_map(|it| it.senders).collect();
        self.edges = vec![Edges { senders, keep: Some(waiting.max(1)) }];
        self
    }

    /// Gathers the items for a stage that takes a `Vec` of them. A batch goes when it has `count`
    /// items, at most 65,536, or when its first has waited for `age`. Each worker makes its own.
    pub fn batch(self, count: usize, age: Duration) -> Batches<'g, T>
    where
        T: Travels,
    {
        Batches { flow: self, batching: Batching { count, age } }
    }

    /// Ends the flow in a stage whose results are not kept. For its errors, see
    /// [`RunningGraph::take_errors`].
    pub fn sink<P>(self, stage: Stage<T, P>) {
        self.add_stage(stage.settings, Mode::Map, Purpose::Sink, None);
    }

    /// Ends the flow in the leader. The output holds 64 results, or as many as the `bound` of the
    /// stage before it if that is more, and then holds that stage back.
    pub fn output(mut self) -> Output<T> {
        let keep = if let [only] = &mut self.edges[..] { only.keep.take() } else { None };
        let (graph, decode) = (self.graph, self.decode);
        let draft = Draft { kind: Kind::Output { keep }, senders: self.into_senders() };
        Output::new(graph.add_end(draft).1, decode)
    }
}

impl<T> Clone for Flow<'_, T> {
    fn clone(&self) -> Self {
        Self { graph: self.graph, edges: self.edges.clone(), decode: self.decode }
    }
}

/// A flow whose next stage takes its items in [batches](Flow::batch). An error ends a batch, and goes
/// on by itself. If the stage fails, one error takes the place of the whole batch.
#[must_use = "batches must go to a stage"]
pub struct Batches<'g, T> {
    flow: Flow<'g, T>,
    batching: Batching,
}

impl<'g, T> Batches<'g, T> {
    /// Adds a stage that turns each batch into one item.
    pub fn then<P>(self, stage: Stage<Vec<T>, P>) -> Flow<'g, P> {
        self.flow.step(stage.settings, Mode::Map, Some(self.batching), stage.decode)
    }

    /// Adds a stage that turns each batch into any number of items.
    pub fn flat_map<P: Travels>(self, stage: Stage<Vec<T>, Vec<P>>) -> Flow<'g, P> {
        self.flow.step(stage.settings, Mode::FanOut, Some(self.batching), codec::decode_owned)
    }

    /// See [`Flow::sink`].
    pub fn sink<P>(self, stage: Stage<Vec<T>, P>) {
        self.flow.add_stage(stage.settings, Mode::Map, Purpose::Sink, Some(self.batching));
    }
}

impl fmt::Debug for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Graph").finish_non_exhaustive()
    }
}

impl<T> fmt::Debug for Flow<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Flow").finish_non_exhaustive()
    }
}

impl<T> fmt::Debug for Batches<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Batches").field("count", &self.batching.count).finish_non_exhaustive()
    }
}

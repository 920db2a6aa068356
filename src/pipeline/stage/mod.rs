//! The stages of pipelines: their settings, and what their workers do.
//!
//! Items go from stage to stage as *envelopes*. An item that is filtered out or has failed goes on as
//! an envelope too, so every position is accounted for at every stage. Before a worker forwards a
//! envelope it leaves a *record* of it in its ring to the leader, which wakes nobody. The leader so
//! holds every unfinished envelope, and can send it again whoever dies.

mod envelope;
pub mod glue;
mod router;
mod runner;
mod sorting;

use std::fmt;
use std::time::Duration;

use ringleader_shm::frame::Payload;

use crate::base::Result;
use crate::client::pool::Broadcast;
use crate::codec::Attachments;
use crate::task::{Decode, EncodedJob, Job, Task};

pub(crate) use envelope::{Content, Envelope, Few, Position, Shape};
pub(crate) use router::{Route, Router};
pub(crate) use runner::{Assignment, Mode, run_stage};
pub(crate) use sorting::Reorder;

pub(crate) type Encode<I> = fn(&I, &mut Payload) -> Result<Attachments>;

/// One step of a [`Pipeline`](crate::Pipeline), from `I` to `O`, with workers of its own.
///
/// `name::stage()` makes one for each [`task`](macro@crate::task) that takes one value or one
/// `&Archived<_>`, beside its state and its context.
#[must_use = "a stage does nothing until it is in a pipeline"]
pub struct Stage<I, O> {
    pub(crate) settings: Settings,
    pub(crate) encode: Encode<I>,
    pub(crate) decode: Decode<O>,
}

pub(crate) struct Settings {
    pub task: &'static Task,
    pub workers: usize,
    pub bound: usize,
    pub cpus: Vec<usize>,
    pub hosts: Vec<String>,
    pub timeout: Option<Duration>,
    pub init_jobs: Vec<Result<EncodedJob>>,
    pub allows_recycling: bool,
}

impl<I, O> Stage<I, O> {
    fn new(task: &'static Task, encode: Encode<I>, decode: Decode<O>) -> Self {
        let settings = Settings {
            task,
            workers: 1,
            bound: 8,
            cpus: Vec::new(),
            hosts: Vec::new(),
            timeout: None,
            init_jobs: Vec::new(),
            allows_recycling: false,
        };
        Self { settings, encode, decode }
    }

    /// How many workers it has. The default is one, which gets the items in order unless the
    /// pipeline is [unordered](crate::PipelineBuilder::unordered).
    pub fn workers(mut self, count: usize) -> Self {
        self.settings.workers = count;
        self
    }

    /// How many items may wait or run at each of its workers, from 1 to 65,536. The default is 8.
    /// The workers before it share that number, but each may always send one.
    pub fn bound(mut self, items: usize) -> Self {
        self.settings.bound = items;
        self
    }

    /// Adds a job that each of its workers, and each replacement, runs first. That of a
    /// `#[task(state)]` function gives the stage its state.
    pub fn init(mut self, job: Job<'_, ()>) -> Self {
        self.settings.init_jobs.push(Broadcast::new(job).map(|job| job.encoded.without_origin()));
        self
    }

    /// Pins each of its workers to one of `cpus`, in turn.
    pub fn pin_workers(mut self, cpus: impl IntoIterator<Item = usize>) -> Self {
        self.settings.cpus = cpus.into_iter().collect();
        self
    }

    /// Starts each of its workers on one of `hosts`, in turn. These are the names of
    /// [`Cluster::hosts`](crate::Cluster::hosts), and `"local"`. By default they go where
    /// [`Cluster::add_workers`](crate::Cluster::add_workers) would put them.
    pub fn on(mut self, hosts: impl IntoIterator<Item: Into<String>>) -> Self {
        self.settings.hosts = hosts.into_iter().map(Into::into).collect();
        self
    }

    /// Lets a stage that has state be [recycled](crate::ClusterBuilder::recycle_after), as other
    /// stages are. Each replacement makes the state anew.
    ///
    /// A stage has state if its task takes some, or if it has an [`init`](Self::init) job.
    pub fn allow_recycling(mut self) -> Self {
        self.settings.allows_recycling = true;
        self
    }

    /// Limits the time for each item, as [`Job::timeout`] does.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.settings.timeout = Some(timeout);
        self
    }
}

impl<I, O> fmt::Debug for Stage<I, O> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Settings { task, workers, bound, .. } = &self.settings;
        f.debug_struct("Stage")
            .field("task", &task.name())
            .field("workers", workers)
            .field("bound", bound)
            .finish_non_exhaustive()
    }
}

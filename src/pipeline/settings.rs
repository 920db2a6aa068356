//! Stages and sources, as users describe them.

use std::fmt;
use std::hash::Hash;
use std::time::Duration;

use ringleader_shm::frame::Payload;

use crate::base::{Error, Result};
use crate::client::pool::Broadcast;
use crate::codec::Attachments;
use crate::task::{Decode, EncodedJob, Job, StreamingJob, Task, keys};

pub(super) type Encode<I> = fn(&I, &mut Payload) -> Result<Attachments>;

/// One step of a [`Pipeline`](crate::Pipeline) or a [graph](crate::graph), from `I` to `O`, with
/// workers of its own.
///
/// `name::stage()` makes one for each [`task`](macro@crate::task) that takes one value or one
/// `&Archived<_>`, beside its state and its context.
#[must_use = "a stage does nothing until it is in a pipeline"]
pub struct Stage<I, O> {
    pub(super) settings: Settings,
    pub(super) encode: Encode<I>,
    pub(super) decode: Decode<O>,
}

pub(super) struct Settings {
    pub task: &'static Task,
    pub name: Option<String>,
    /// Its name if it is given none. Several stages can have the same.
    pub default_name: String,
    pub workers: usize,
    pub bound: usize,
    pub cpus: Vec<usize>,
    pub standbys: usize,
    pub hosts: Vec<String>,
    pub timeout: Option<Duration>,
    pub init_jobs: Vec<Result<EncodedJob>>,
    pub finish_jobs: Vec<Result<EncodedJob>>,
    pub allows_recycling: bool,
    /// The id of the closure that it routes by.
    pub key: Option<u64>,
    pub checkpoint_every: Option<u64>,
    pub source_job: Option<Result<EncodedJob>>,
    pub is_resumable: bool,
    /// Its workers are Python processes.
    #[cfg(feature = "serde")]
    pub is_python: bool,
}

impl Settings {
    fn new(task: &'static Task) -> Self {
        Self {
            task,
            name: None,
            default_name: task.short_name().into(),
            workers: 1,
            bound: 8,
            cpus: Vec::new(),
            standbys: 0,
            hosts: Vec::new(),
            timeout: None,
            init_jobs: Vec::new(),
            finish_jobs: Vec::new(),
            allows_recycling: false,
            key: None,
            checkpoint_every: None,
            source_job: None,
            is_resumable: false,
            #[cfg(feature = "serde")]
            is_python: false,
        }
    }

    pub fn name(&self) -> &str {
        self.name.as_deref().unwrap_or(&self.default_name)
    }
}

/// Encodes a job that is kept for any number of workers.
pub(super) fn repeatable<T>(job: Job<'_, T>) -> Result<EncodedJob> {
    Broadcast::new(job).map(|job| job.encoded.without_origin())
}

impl<I, O> Stage<I, O> {
    pub(super) fn new(task: &'static Task, encode: Encode<I>, decode: Decode<O>) -> Self {
        Self { settings: Settings::new(task), encode, decode }
    }

    /// What [`Pipeline::stage`](crate::Pipeline::stage) finds it by, and what its status shows. No two
    /// stages may be given the same. The default is its task's name, without the path.
    pub fn name(mut self, name: impl Into<String>) -> Self {
        self.settings.name = Some(name.into());
        self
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
        self.settings.init_jobs.push(repeatable(job));
        self
    }

    /// Adds a job that each of its workers runs after the last item, for example to flush a file.
    /// [`Pipeline::finish`](crate::Pipeline::finish) returns its error.
    pub fn finish<T>(mut self, job: Job<'_, T>) -> Self {
        self.settings.finish_jobs.push(repeatable(job));
        self
    }

    /// Sends all items with equal keys to one of its workers, in their order. A stage that joins, or
    /// takes a batch, cannot have this.
    ///
    /// `key` runs in the stage before this one, so it cannot capture anything:
    ///
    /// ```compile_fail
    /// # #[ringleader::task] fn count(n: u64) -> u64 { n }
    /// let shards = std::hint::black_box(4);
    /// let stage = count::stage().route_by(move |n: &u64| n % shards);
    /// ```
    pub fn route_by<K: Hash>(mut self, key: impl Fn(&I) -> K + Copy + Send + Sync + 'static) -> Self
    where
        I: 'static,
    {
        self.settings.key = Some(keys::list(key));
        self
    }

    /// Keeps its state through a crash. Each worker saves the state that a
    /// `#[task(state, checkpoint)]` job has made after this many items, or once they hold 64 MiB. A
    /// replacement loads that, and runs the items since again without sending their results.
    ///
    /// The task must make the same state of the same items, and what else it does is done again. It
    /// gets a copy of each `BufferMut`.
    pub fn checkpoint_every(mut self, items: u64) -> Self {
        self.settings.checkpoint_every = Some(items);
        self
    }

    /// Keeps this many more workers on each of its hosts, which have run its init jobs, as
    /// [`ClusterBuilder::standby`](crate::ClusterBuilder::standby) does for the pool.
    pub fn standby(mut self, count: usize) -> Self {
        self.settings.standbys = count;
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
    /// stages are. Each replacement makes the state anew, or has it from a checkpoint.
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

/// Where a [graph](crate::graph)'s items begin: a task that returns an iterator, in a worker of its
/// own. A [`StreamingJob`] converts into one with the default settings.
///
/// If the worker dies, an error goes down the stream, and a new worker runs the job from its start.
#[must_use = "a source does nothing until it is in a graph"]
pub struct Source<T> {
    pub(super) settings: Settings,
    pub(super) decode: Decode<T>,
}

impl<T> Source<T> {
    /// A source that runs `job`.
    pub fn new(job: StreamingJob<'_, T>) -> Self {
        let (mut settings, decode) = (Settings::new(job.0.task()), job.0.decoder());
        let options = job.0.options();
        settings.source_job = Some(if options.has_time_limit() || options.retries > 0 {
            let why = "a source has no timeout, deadline or retries: it runs until it ends or is \
                       stopped, and runs again after a death";
            Err(Error::invalid(why).in_task(settings.task.name()))
        } else {
            repeatable(job.0)
        });
        Self { settings, decode }
    }

    /// See [`Stage::name`].
    pub fn name(mut self, name: impl Into<String>) -> Self {
        self.settings.name = Some(name.into());
        self
    }

    /// See [`Stage::init`].
    pub fn init(mut self, job: Job<'_, ()>) -> Self {
        self.settings.init_jobs.push(repeatable(job));
        self
    }

    /// Pins its worker to a CPU.
    pub fn pin_worker(mut self, cpu: usize) -> Self {
        self.settings.cpus = vec![cpu];
        self
    }

    /// Starts its worker on this host, as [`Stage::on`] does.
    pub fn on(mut self, host: impl Into<String>) -> Self {
        self.settings.hosts = vec![host.into()];
        self
    }

    /// Says that the job yields the same items every time, as one that reads a file does. After a
    /// death the new worker skips those that were sent, and the stream shows nothing of it.
    pub fn resumable(mut self) -> Self {
        self.settings.is_resumable = true;
        self
    }
}

impl<T> From<StreamingJob<'_, T>> for Source<T> {
    fn from(job: StreamingJob<'_, T>) -> Self {
        Self::new(job)
    }
}

impl<T> fmt::Debug for Source<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Source").field("task", &self.settings.task.name()).finish_non_exhaustive()
    }
}

//! A cluster's settings.

use std::ffi::OsString;
use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use ringleader_shm::sys::ForkGuard;
use ringleader_shm::wait::WaitPolicy;

use super::{Cluster, defaults};
use crate::base::artifact::Artifacts;
use crate::base::topology::Topology;
use crate::base::{Error, Result};
use crate::client::Pool;
use crate::client::pool::Broadcast;
use crate::executor::MAX_THREADS;
use crate::observe::Timeline;
use crate::observe::status::{Publisher, Sampler};
use crate::pipeline::Pipelines;
use crate::protocol::Selection;
use crate::protocol::compatibility::Compatibility;
use crate::supervisor::{
    Command, ConnectedHost, Destination, Folder, ForkingHost, OutputLine, Plan, Standbys,
    Supervisor, WorkerHost,
};
use crate::task::{EncodedJob, Job};
use crate::worker::WorkerSettings;

const MAX_QUEUE_LIMIT: usize = 1 << 24;
const MAX_NAME: usize = 256;

const THREAD_COUNT_VARIABLES: [&str; 7] = [
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "BLIS_NUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "POLARS_MAX_THREADS",
    "RAYON_NUM_THREADS",
];

/// The settings of a [`Cluster`]. They hold for all its workers, also those that come later.
#[derive(Default)]
#[must_use = "no worker is started until `start` is called"]
pub struct ClusterBuilder {
    workers: Option<usize>,
    settings: WorkerSettings,
    program: Option<PathBuf>,
    allows_other_builds: bool,
    /// If this host's workers fork from a server, the variables that only that one gets.
    fork_server: Option<Vec<(OsString, Option<OsString>)>>,
    /// This process is an interpreter, whose executable alone does not become a bridge.
    #[cfg_attr(not(any(feature = "bridge", feature = "serde")), allow(dead_code))]
    is_interpreter: bool,
    arguments: Vec<OsString>,
    environment: Vec<(OsString, Option<OsString>)>,
    folder: Option<PathBuf>,
    cpus: Vec<usize>,
    pub(super) init_jobs: Vec<Result<EncodedJob>>,
    startup_timeout: Option<Duration>,
    leaves_the_dead: bool,
    standbys: usize,
    failed_jobs: Option<PathBuf>,
    failed_jobs_limit: Option<u64>,
    output: Option<Destination>,
    artifacts: Vec<(String, PathBuf)>,
    name: Option<String>,
    timeline: Option<PathBuf>,
    #[cfg(feature = "bridge")]
    pub(super) hosts: Option<Vec<crate::Host>>,
    #[cfg(feature = "bridge")]
    pub(super) skips_failed_hosts: bool,
}

impl Cluster {
    /// The default settings, to change and [start](ClusterBuilder::start).
    pub fn builder() -> ClusterBuilder {
        ClusterBuilder::default()
    }
}

impl ClusterBuilder {
    /// How many workers to start on this host. The default is the number in `RINGLEADER_WORKERS`,
    /// or else that of the CPUs that this process may use, by its affinity and its cgroup; or none,
    /// if the cluster has other hosts.
    ///
    /// With none and no other host, the pool runs its jobs on a thread of the leader, for debugging.
    /// Timeouts cannot be enforced there, and a crash ends the program.
    pub fn workers(mut self, count: usize) -> Self {
        self.workers = Some(count);
        self
    }

    /// How many jobs each worker runs at once, from 1 (the default) to 64. A death, also one for a
    /// timeout, then costs all the jobs that the worker is running.
    pub fn threads_per_worker(mut self, threads: usize) -> Self {
        self.settings.config.threads = threads;
        self
    }

    /// Adds a job that each worker runs before any other, once on each of its threads. That of a
    /// `#[task(state)]` function gives the thread its state. If it fails, so does the launch.
    pub fn init(mut self, job: Job<'_, ()>) -> Self {
        self.init_jobs.push(Broadcast::new(job).map(|job| job.encoded.without_origin()));
        self
    }

    /// Names a file, such as a model or a table, that tasks read in place through
    /// [`Context::artifact`](crate::Context::artifact). Each other host is sent it once, unless its
    /// store has it. The file is mapped, so it must not change while the cluster or an
    /// [`Artifact`](crate::Artifact) of it lasts; to replace it, rename another file over it.
    pub fn artifact(mut self, name: impl Into<String>, path: impl Into<PathBuf>) -> Self {
        self.artifacts.push((name.into(), path.into()));
        self
    }

    /// Starts this program instead of the leader's own executable. It may be a wrapper that
    /// executes the real one. A bare name is looked up in `PATH`.
    pub fn program(mut self, program: impl Into<PathBuf>) -> Self {
        self.program = Some(program.into());
        self
    }

    /// Accepts workers of another build, if the tasks that both have agree in their signatures
    /// and in the fields of their [`data`](macro@crate::data) types.
    pub fn allow_other_builds(mut self) -> Self {
        self.allows_other_builds = true;
        self
    }

    /// Makes the workers Python processes, whose pool takes [`python::job`](crate::python::job) and no
    /// Rust task. They fork from the interpreter that `RINGLEADER_PYTHON` names, or else from `python3`,
    /// which must have the package `ringleader`. [`env`](Self::env) can set that variable;
    /// [`program`](Self::program) and [`args`](Self::args) do not choose the interpreter.
    #[cfg(feature = "serde")]
    pub fn python(self) -> Self {
        let builder = Self { fork_server: Some(Vec::new()), ..self };
        builder.program("python3").allow_other_builds()
    }

    /// For the Python package, whose [`program`](Self::program) calls `serve_interpreter`. That is also
    /// the leader's own bridge, and this host's fork server, which alone gets `variables`.
    #[doc(hidden)]
    pub fn __in_interpreter(
        self,
        variables: impl IntoIterator<Item = (OsString, OsString)>,
    ) -> Self {
        let variables = variables.into_iter().map(|(name, value)| (name, Some(value))).collect();
        Self { fork_server: Some(variables), is_interpreter: true, ..self }.allow_other_builds()
    }

    /// Adds command-line arguments for the workers, which have none by default.
    pub fn args(mut self, arguments: impl IntoIterator<Item: Into<OsString>>) -> Self {
        self.arguments.extend(arguments.into_iter().map(Into::into));
        self
    }

    /// Sets a variable in the workers' environment, which is otherwise the leader's at the start,
    /// or on another host its bridge's.
    pub fn env(mut self, name: impl Into<OsString>, value: impl Into<OsString>) -> Self {
        self.environment.push((name.into(), Some(value.into())));
        self
    }

    /// Removes a variable from the workers' environment.
    pub fn env_remove(mut self, name: impl Into<OsString>) -> Self {
        self.environment.push((name.into(), None));
        self
    }

    /// Keeps OpenMP, the BLAS libraries, NumExpr, Polars and rayon to one thread in each worker,
    /// so that N workers do not start N² threads.
    pub fn single_threaded_libraries(self) -> Self {
        THREAD_COUNT_VARIABLES.into_iter().fold(self, |builder, name| builder.env(name, "1"))
    }

    /// The workers' working folder. The default is the leader's at the start, or on another host
    /// its bridge's.
    pub fn current_dir(mut self, folder: impl Into<PathBuf>) -> Self {
        self.folder = Some(folder.into());
        self
    }

    /// Drops what the workers print. Errors still carry the tail of a dead worker's stderr.
    pub fn silence_output(self) -> Self {
        self.on_output(|_| {})
    }

    /// Gives each line that a worker prints to `callback`, instead of printing it after the
    /// worker's id. It runs on one thread; while it blocks, so may workers that print.
    pub fn on_output(mut self, callback: impl FnMut(OutputLine<'_>) + Send + 'static) -> Self {
        self.output = Some(Destination::Callback(Box::new(callback)));
        self
    }

    /// Gives the cluster a name of up to 256 bytes, under which `ringleader ps` and `ringleader top`
    /// show it to this user. The default is `RINGLEADER_NAME`, or else none.
    ///
    /// Its workers then time each job, and are asked for their figures twice a second.
    pub fn name(mut self, name: impl Into<String>) -> Self {
        self.name = Some(name.into());
        self
    }

    /// Writes a timeline of all jobs that [Perfetto](https://ui.perfetto.dev) opens. The default is
    /// the file that `RINGLEADER_TRACE` names, or else none.
    pub fn trace_to(mut self, file: impl Into<PathBuf>) -> Self {
        self.timeline = Some(file.into());
        self
    }

    /// Which workers may talk to each other. By default any two can.
    pub fn topology(mut self, topology: Topology) -> Self {
        self.settings.topology = topology;
        self
    }

    /// How callers and workers wait for each other.
    pub fn wait_policy(mut self, policy: WaitPolicy) -> Self {
        self.settings.config.wait_policy = policy;
        self
    }

    /// Pins each worker's tasks to one of `cpus`, in turn. A replacement gets its predecessor's.
    pub fn pin_workers(mut self, cpus: impl IntoIterator<Item = usize>) -> Self {
        self.cpus = cpus.into_iter().collect();
        self
    }

    /// How many unfinished jobs this process may have on a worker before `spawn` waits; a pool
    /// takes that many for each of its workers. From 1 to 2²⁴; the default is 1,024. Threads that
    /// submit at the same instant can each pass it by one.
    pub fn queue_limit(mut self, jobs: usize) -> Self {
        self.settings.config.queue_limit = jobs;
        self
    }

    /// Limits the shared memory that each worker allocates, as
    /// [`set_heap_limit`](crate::set_heap_limit) does for this process.
    pub fn heap_limit(mut self, bytes: usize) -> Self {
        self.settings.heap_limit = Some(bytes);
        self
    }

    /// A hard cap on each worker's private memory (`RLIMIT_DATA`, which counts what is mapped and
    /// not what is touched). An allocation past it fails, which normally aborts the worker.
    pub fn memory_limit(mut self, bytes: usize) -> Self {
        self.settings.memory_limit = Some(bytes as u64);
        self
    }

    /// Replaces a worker when it has run this many jobs. Pool jobs queued on it move on;
    /// those given to its `Worker` still run, and later ones are `Closed`.
    ///
    /// The worker of a stage counts items, and hands over those that it has not started. A stage
    /// with state is recycled only if it [allows](crate::Stage::allow_recycling) that.
    pub fn recycle_after(mut self, jobs: u64) -> Self {
        self.settings.recycle_after = Some(jobs);
        self.settings.config.recycles = true;
        self
    }

    /// Like [`recycle_after`](Self::recycle_after), when a job leaves the worker with more private
    /// resident memory than this. The check costs a system call for each job.
    pub fn recycle_above(mut self, bytes: usize) -> Self {
        self.settings.recycle_above = Some(bytes as u64);
        self.settings.config.recycles = true;
        self
    }

    /// Whether a worker that dies, or is killed for a timeout, is replaced. By default it is.
    pub fn replace_dead_workers(mut self, replace: bool) -> Self {
        self.leaves_the_dead = !replace;
        self
    }

    /// Keeps this many more workers, at most 64, on each host that has any. They run the init jobs and
    /// the replayed broadcasts, and then sleep. One takes the place of a worker that dies or is
    /// recycled at once, and is replaced in the background. They start after the others.
    pub fn standby(mut self, count: usize) -> Self {
        self.standbys = count;
        self
    }

    /// For tasks that may write anywhere, as C libraries do. To a task, all shared memory is then
    /// read-only but for the [`BufferMut`](crate::BufferMut)s that it has, so a stray write kills its
    /// worker and changes nobody else's data.
    ///
    /// A call then takes tens of microseconds, and a `BufferMut` that shares a page is copied.
    /// It guards against accidents, not against hostile code. Shared workers are refused.
    pub fn guard_memory(mut self) -> Self {
        self.settings.config.guards_memory = true;
        self
    }

    /// Writes each job of this process, and each item of a stage, that crashes, panics or times out to a
    /// file in `folder`, with its buffers and the init jobs. [`Error::saved_job`] names the file, and
    /// [`replay`](crate::replay) or `RINGLEADER_REPLAY` runs it again. Arguments are kept until their
    /// job has ended, as with retries.
    pub fn save_failed_jobs(mut self, folder: impl Into<PathBuf>) -> Self {
        self.failed_jobs = Some(folder.into());
        self
    }

    /// How many bytes the [saved jobs](Self::save_failed_jobs) in the folder may take. Past that, or
    /// past 1,000 files, no more are saved. The default is 1 GiB.
    pub fn saved_jobs_limit(mut self, bytes: u64) -> Self {
        self.failed_jobs_limit = Some(bytes);
        self
    }

    /// How long workers may take to come up, init jobs included. The default is the number of
    /// seconds in `RINGLEADER_STARTUP_TIMEOUT`, or else 60.
    pub fn startup_timeout(mut self, timeout: Duration) -> Self {
        self.startup_timeout = Some(timeout);
        self
    }

    /// How long a task that is cancelled or out of time has to return, before its worker is
    /// killed. The default is 100 ms.
    pub fn cancel_grace(mut self, grace: Duration) -> Self {
        self.settings.config.cancel_grace = grace;
        self
    }

    /// How long a shutdown or a removal lets workers finish their jobs and exit, before it kills.
    /// A recycled worker has as long to drop its state. The default is 5 s.
    pub fn shutdown_grace(mut self, grace: Duration) -> Self {
        self.settings.shutdown_grace = grace;
        self
    }

    /// Makes the workers, and the bridges that are started for this cluster, take no notice of
    /// SIGTERM and SIGINT. Slurm and systemd send these to every process, and with this setting a
    /// leader that handles them can still finish its jobs. Workers end with their leader as ever.
    ///
    /// Programs that tasks start get the default dispositions.
    pub fn leave_signals_to_leader(mut self) -> Self {
        self.settings.leaves_signals = true;
        self
    }

    /// Starts the workers, in parallel, and returns when all are ready.
    pub fn start(mut self) -> Result<Cluster> {
        let config = self.settings.config;
        check_range("threads_per_worker", config.threads as u64, MAX_THREADS as u64)?;
        check_range("queue_limit", config.queue_limit as u64, MAX_QUEUE_LIMIT as u64)?;
        check_range("recycle_after", self.settings.recycle_after.unwrap_or(1), u64::MAX)?;
        self.settings.topology.validate()?;
        if self.standbys > 0 && matches!(self.settings.topology, Topology::Pairs(_)) {
            return Err(Error::invalid(
                "a standby cannot have each worker's links in `Topology::Pairs`",
            ));
        }
        let name = self
            .name
            .or_else(|| Some(defaults::variable(defaults::NAME)?.to_string_lossy().into()));
        if name.as_ref().is_some_and(|name| !(1..=MAX_NAME).contains(&name.len())) {
            return Err(Error::invalid(format!(
                "a cluster's name must have from 1 to {MAX_NAME} bytes"
            )));
        }
        let timeline =
            self.timeline.or_else(|| defaults::variable(defaults::TRACE).map(Into::into));
        let (dispatch, log_level) = crate::supervisor::subscriber();
        (self.settings.is_measured, self.settings.has_timeline) =
            (name.is_some(), timeline.is_some());
        self.settings.log_level = log_level;
        let compatibility =
            if self.allows_other_builds { Compatibility::Tasks } else { Compatibility::Build };
        let local_compatibility =
            if self.program.is_some() { compatibility } else { Compatibility::Executable };
        let artifacts = Artifacts::find(self.artifacts)?;
        // A cluster that a worker starts is not meant.
        let unset = [defaults::WORKERS, defaults::MACHINE_FILE, defaults::NAME, defaults::TRACE]
            .map(|name| (name.into(), None));
        let environment = [&unset[..], &self.environment].concat();
        let local_environment = [&environment[..], self.fork_server.as_deref().unwrap_or_default()];
        let (folder, forks) = (self.folder.clone(), self.fork_server.is_some());
        let mut command =
            Command::new(self.program, self.arguments, local_environment.concat(), folder)?;
        command.leaves_terminal = forks;
        #[cfg(feature = "serde")]
        if forks && !self.is_interpreter {
            command = command.for_python();
        }
        let command = Arc::new(command);
        let local = ConnectedHost::local(command.clone(), local_compatibility, artifacts.clone());
        #[cfg(feature = "bridge")]
        let hosts = self.hosts.map_or_else(defaults::hosts, Ok)?;
        #[cfg(feature = "bridge")]
        let (has_hosts, deployment) = {
            let spawn_spec = ringleader_bridge::SpawnSpec {
                arguments: command.arguments.clone(),
                environment,
                folder: self.folder.map(Into::into),
                is_shared: false,
            };
            let (command, artifacts) = (command.clone(), artifacts.clone());
            let may_spin = config.wait_policy != WaitPolicy::Sleep;
            (
                !hosts.is_empty(),
                crate::hosts::Deployment {
                    command,
                    spawn_spec,
                    compatibility,
                    artifacts,
                    may_spin,
                    leaves_signals: self.settings.leaves_signals,
                    is_interpreter: self.is_interpreter,
                },
            )
        };
        #[cfg(not(feature = "bridge"))]
        let has_hosts = defaults::refuse_hosts().map(|()| false)?;
        let workers = self.workers.map_or_else(|| defaults::workers(local.cpus, has_hosts), Ok)?;
        let startup_timeout = self.startup_timeout.map_or_else(defaults::startup_timeout, Ok)?;
        let local: Arc<dyn WorkerHost> = match forks {
            true => Arc::new(ForkingHost::new(local, command.clone(), startup_timeout, false)),
            false => Arc::new(Arc::new(local)),
        };
        let plan = Plan {
            command,
            artifacts,
            local,
            prefers_local: workers > 0,
            settings: self.settings,
            cpus: self.cpus,
            init_jobs: self.init_jobs.into_iter().collect::<Result<_>>()?,
            startup_timeout,
            replaces_the_dead: !self.leaves_the_dead,
            standbys: Standbys::new(self.standbys)?,
            failed_jobs: self
                .failed_jobs
                .map(|it| Folder::new(&it, self.failed_jobs_limit))
                .transpose()?,
        };
        let supervisor =
            Supervisor::start(plan, self.output.unwrap_or(Destination::Prefixed), dispatch)?;
        let pipelines = Arc::<Pipelines>::default();
        let mut cluster = Cluster {
            sampler: ForkGuard::new(Sampler::new(supervisor.clone(), pipelines.clone(), name)),
            pipelines,
            publisher: ForkGuard::new(Publisher::default()),
            timeline: ForkGuard::new(None),
            pool: Pool::new(&supervisor.node, Selection::All),
            #[cfg(feature = "bridge")]
            network: ForkGuard::new(crate::hosts::Network::new(
                deployment,
                supervisor.node.endpoint.heap().clone(),
            )),
            #[cfg(feature = "bridge")]
            failed_hosts: self.skips_failed_hosts.then(Default::default),
            supervisor: ForkGuard::new(supervisor),
        };
        super::exit::flush_output_at_exit(&cluster);
        let timeline = timeline.map(|file| Timeline::start(&file, &cluster.supervisor.node));
        cluster.timeline = ForkGuard::new(timeline.transpose()?);
        match workers {
            #[cfg(feature = "bridge")]
            _ if has_hosts => drop(cluster.start_hosts(workers, hosts)?),
            0 => cluster.supervisor.start_local_executor()?,
            _ => drop(cluster.add_workers(workers)?),
        }
        cluster.publisher.start(&cluster.sampler).map(|()| cluster)
    }
}

fn check_range(name: &str, value: u64, most: u64) -> Result<()> {
    match (1..=most).contains(&value) {
        true => Ok(()),
        false => Err(Error::invalid(format!("`{name}` must be from 1 to {most}, not {value}"))),
    }
}

impl fmt::Debug for ClusterBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ClusterBuilder").field("workers", &self.workers).finish_non_exhaustive()
    }
}

//! The settings of one stage, once they have been checked.

use std::sync::Arc;
use std::time::Duration;

use super::settings::Settings;
use super::stage::assignment::{Batching, Mode};
use super::stage::intake::MAX_BATCH;
use crate::base::{Error, Result};
use crate::supervisor::{Standbys, Supervisor, WorkerHost};
use crate::task::{EncodedJob, Task};

const MAX_BOUND: usize = 1 << 16;

/// What becomes of a stage's results.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Purpose {
    Results,
    Sink,
    /// A sink beside a pipeline, whose own output shows the errors of earlier stages.
    Tee,
}

pub(super) struct StageDraft {
    pub settings: Settings,
    pub mode: Mode,
    pub batching: Option<Batching>,
    pub purpose: Purpose,
}

pub(super) struct StagePlan {
    pub task: &'static Task,
    pub name: String,
    pub mode: Mode,
    pub batching: Option<Batching>,
    pub purpose: Purpose,
    pub timeout: Option<Duration>,
    pub checkpoint_every: Option<u64>,
    pub finish_jobs: Vec<Arc<EncodedJob>>,
    pub source_job: Option<EncodedJob>,
    pub is_resumable: bool,
    /// The cluster's `recycle_after` and `recycle_above`, if they hold for it.
    pub recycling_limits: (Option<u64>, Option<u64>),
    pub key: Option<u64>,
    pub workers: usize,
    pub bound: usize,
    pub cpus: Vec<usize>,
    pub standbys: Option<Arc<Standbys>>,
    pub hosts: Vec<String>,
    /// Where its workers start, if they are not of the cluster's program.
    pub site: Option<Arc<dyn WorkerHost>>,
    pub init_jobs: Arc<[EncodedJob]>,
}

impl StagePlan {
    pub fn new(draft: StageDraft, supervisor: &Supervisor) -> Result<Self> {
        let StageDraft { settings, mode, batching, purpose } = draft;
        let name = settings.name().to_owned();
        let Settings { task, workers, bound, key, checkpoint_every, .. } = settings;
        let refuse = |why: String| Err(Error::invalid(why).in_task(task.name()));
        let init_jobs: Arc<[_]> = settings.init_jobs.into_iter().collect::<Result<_>>()?;
        let mut all_init_jobs = supervisor.init_jobs().iter().chain(init_jobs.iter());
        if workers == 0 {
            return refuse("a stage needs a worker".into());
        } else if !(1..=MAX_BOUND).contains(&bound) {
            return refuse(format!("a stage's `bound` must be from 1 to {MAX_BOUND}, not {bound}"));
        } else if let Some(it) = batching.filter(|it| !(1..=MAX_BATCH).contains(&it.count)) {
            return refuse(format!("a batch has from 1 to {MAX_BATCH} items, not {}", it.count));
        } else if !task.knows_parts
            && (mode.joins() || batching.is_some() || matches!(mode, Mode::Filter | Mode::FanOut))
        {
            let why = "a stage that filters, fans out, joins or takes a batch must be a `#[task]`";
            return refuse(why.into());
        } else if key.is_some() && (mode.joins() || batching.is_some()) {
            return refuse("a stage that takes a batch or joins cannot have `route_by`".into());
        } else if checkpoint_every == Some(0) {
            return refuse("`checkpoint_every` needs at least one item".into());
        } else if checkpoint_every.is_some() && !all_init_jobs.any(|it| it.task.is_checkpointed) {
            return refuse(
                "`checkpoint_every` needs the `init` job of a `#[task(state, checkpoint)]` function".into(),
            );
        }
        if task.changes_state && workers > 1 && key.is_none() {
            supervisor.node.warn(Error::invalid(format!(
                "the stage {name:?} changes its state on {workers} workers, and any of them may get \
                 any item; `route_by` gives the items of one key to one worker"
            )));
        }
        #[cfg(feature = "serde")]
        let site = match settings.is_python {
            true if settings.hosts.iter().any(|it| it != "local") => {
                return refuse("a Python stage runs only on the leader's host".into());
            }
            is_python => is_python.then(|| supervisor.python_site()),
        };
        #[cfg(not(feature = "serde"))]
        let site = None;
        let has_state = task.takes_state || !init_jobs.is_empty();
        let is_recyclable = mode != Mode::Source && (settings.allows_recycling || !has_state);
        let finish_jobs = settings.finish_jobs.into_iter().map(|job| job.map(Arc::new));
        Ok(Self {
            task,
            name,
            mode,
            batching,
            purpose,
            timeout: settings.timeout,
            checkpoint_every,
            finish_jobs: finish_jobs.collect::<Result<_>>()?,
            source_job: settings.source_job.transpose()?,
            is_resumable: settings.is_resumable,
            recycling_limits: if is_recyclable {
                supervisor.recycling_limits()
            } else {
                (None, None)
            },
            key,
            workers,
            bound,
            cpus: settings.cpus,
            standbys: Standbys::new(settings.standbys)?,
            hosts: settings.hosts,
            site,
            init_jobs,
        })
    }

    /// Whether a new worker lacks something that the old one had.
    pub fn loses_state(&self) -> bool {
        match self.mode {
            Mode::Source => !self.is_resumable,
            _ => self.task.takes_state && self.checkpoint_every.is_none(),
        }
    }
}

//! The fixed shape of a pipeline: its steps, their stages and their slots.

use std::sync::Arc;
use std::time::Duration;

use super::stage::{Assignment, Mode, Position, Route, Settings, Shape};
use crate::base::{Error, Result, WorkerId};
use crate::protocol::{ObjectId, WorkerSlot};
use crate::supervisor::{Role, Supervisor};
use crate::task::{EncodedJob, Task};

const MAX_BOUND: usize = 1 << 16;
const MAX_STEPS: usize = 1024;

pub(super) struct StagePlan {
    /// Its place in [`Layout::modes`].
    pub step: usize,
    pub task: &'static Task,
    pub timeout: Option<Duration>,
    pub slots: Vec<WorkerSlot>,
    workers: usize,
    bound: usize,
    cpus: Vec<usize>,
    hosts: Vec<String>,
    init_jobs: Arc<[EncodedJob]>,
    is_recyclable: bool,
}

pub(super) struct Layout {
    /// One for each step. A step is one stage, or the two of a fork.
    pub modes: Vec<Mode>,
    pub stages: Vec<StagePlan>,
    pub is_ordered: bool,
    /// The cluster's `recycle_after` and `recycle_above`.
    recycling_limits: (Option<u64>, Option<u64>),
}

impl StagePlan {
    fn new(step: usize, settings: Settings) -> Result<Self> {
        let Settings { task, workers, bound, cpus, hosts, timeout, init_jobs, allows_recycling } =
            settings;
        let refuse = |why: String| Err(Error::invalid(why).in_task(task.name()));
        if workers == 0 {
            return refuse("a stage needs a worker".into());
        }
        if !(1..=MAX_BOUND).contains(&bound) {
            return refuse(format!("a stage's `bound` must be from 1 to {MAX_BOUND}, not {bound}"));
        }
        let is_recyclable = allows_recycling || !task.takes_state && init_jobs.is_empty();
        let init_jobs = init_jobs.into_iter().collect::<Result<_>>()?;
        Ok(Self {
            step,
            task,
            timeout,
            slots: Vec::new(),
            workers,
            bound,
            cpus,
            hosts,
            init_jobs,
            is_recyclable,
        })
    }
}

impl Layout {
    pub fn new(
        steps: Vec<(Mode, Vec<Settings>)>,
        is_ordered: bool,
        recycling_limits: (Option<u64>, Option<u64>),
    ) -> Result<Self> {
        if steps.len() > MAX_STEPS {
            return Err(Error::invalid(format!("a pipeline has at most {MAX_STEPS} steps")));
        }
        let (mut layout, mut fan_outs) =
            (Self { modes: Vec::new(), stages: Vec::new(), is_ordered, recycling_limits }, 0);
        for (step, (mode, stages)) in steps.into_iter().enumerate() {
            fan_outs += i32::from(mode == Mode::FanOut) - i32::from(mode == Mode::JoinParts);
            if fan_outs < 0 {
                return Err(Error::invalid("a `join` needs a `flat_map` before it")
                    .in_task(stages[0].task.name()));
            }
            layout.modes.push(mode);
            for settings in stages {
                layout.stages.push(StagePlan::new(step, settings)?);
            }
        }
        Ok(layout)
    }

    /// Starts a worker for each slot.
    pub fn start_workers(&mut self, supervisor: &Supervisor) -> Result<()> {
        supervisor.check_room(
            self.stages.iter().fold(0, |sum, stage| stage.workers.saturating_add(sum)),
        )?;
        let slots = self.stages.iter().flat_map(|stage| {
            (0..stage.workers).map(|nth| {
                let host = nth.checked_rem(stage.hosts.len()).map(|at| stage.hosts[at].as_str());
                let cpu = nth.checked_rem(stage.cpus.len()).map(|at| stage.cpus[at]);
                let site = supervisor.site(host).map_err(|it| it.in_task(stage.task.name()))?;
                Ok((site, Some(Role { cpu, init_jobs: stage.init_jobs.clone() })))
            })
        });
        let workers = supervisor.add_slots(slots.collect::<Result<_>>()?)?;
        let mut slots = workers.into_iter().map(|it| it.0.connection.info.slot);
        self.stages
            .iter_mut()
            .for_each(|stage| stage.slots = slots.by_ref().take(stage.workers).collect());
        Ok(())
    }

    /// The most items that are in the pipeline, or wait to be received.
    pub fn window(&self) -> usize {
        self.stages.iter().map(|stage| stage.workers * stage.bound).sum()
    }

    fn stages_of(&self, step: usize) -> impl Iterator<Item = &StagePlan> {
        self.stages.iter().filter(move |stage| stage.step == step)
    }

    /// The place in `stages` of the one that gets an envelope at `position` in `step`.
    pub fn stage_at(&self, step: usize, position: &Position) -> usize {
        let branch = position.parts.last().filter(|_| self.modes[step] == Mode::Branch);
        self.stages.partition_point(|stage| stage.step < step)
            + branch.map_or(0, |it| it.index.min(1) as usize)
    }

    /// The shape of what goes into `step`, which may be one past the last.
    pub fn shape_into(&self, step: usize) -> Shape {
        let fans_out = step.checked_sub(1).is_some_and(|before| self.modes[before] == Mode::FanOut);
        Shape { fans_out, forks: self.modes.get(step) == Some(&Mode::Branch) }
    }

    fn slots_before(&self, step: usize) -> Vec<u64> {
        let Some(before) = step.checked_sub(1) else { return vec![WorkerId::LEADER.get()] };
        self.stages_of(before).flat_map(|stage| &stage.slots).map(|slot| slot.0.get()).collect()
    }

    pub fn route_into(&self, step: usize) -> Route {
        let senders = self.slots_before(step).len();
        let branch = |stage: &StagePlan| {
            (stage.slots.iter().map(|it| it.0.get()).collect(), (stage.bound / senders).max(1))
        };
        Route {
            branches: self.stages_of(step).map(branch).collect(),
            keeps_siblings_together: self.modes[step].joins(),
        }
    }

    pub fn works_in_order(&self, stage: usize) -> bool {
        self.is_ordered && self.stages[stage].workers == 1
    }

    /// `next` is the position after the last that the stage has finished.
    pub fn assignment(&self, pipeline: ObjectId, stage: usize, next: &Position) -> Assignment {
        let StagePlan { step, task, timeout, workers, bound, is_recyclable, .. } =
            self.stages[stage];
        let (recycle_after, recycle_above) =
            if is_recyclable { self.recycling_limits } else { (None, None) };
        let upstream = self.slots_before(step);
        Assignment {
            pipeline: pipeline.0,
            task: task.id(),
            mode: self.modes[step],
            shape: self.shape_into(step + 1),
            timeout,
            recycle_after,
            recycle_above,
            first: self.works_in_order(stage).then(|| next.clone()),
            // Among several workers, the credits also tell who is least busy.
            credit_batch: if workers == 1 { (bound / upstream.len() / 2).max(1) as u64 } else { 1 },
            upstream,
            route: (step + 1 < self.modes.len()).then(|| self.route_into(step + 1)),
        }
    }
}

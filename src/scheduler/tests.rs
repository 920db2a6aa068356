//! The scheduler in a made-up world of workers and time.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use proptest::prelude::*;

use super::logic::Scheduler;
use super::world::{JobKey, Terms, World};
use crate::node::{CallId, Ending, Outcome, Outlook, Refusal};
use crate::task::Retry;
use crate::{Error, ErrorKind, WorkerId};

struct Attempt {
    key: JobKey,
    job: usize,
    is_revoked: bool,
    is_cancelled: bool,
}

#[derive(Default)]
struct History {
    retries: u32,
    runs: u32,
    successes: u32,
    ends: Vec<Option<ErrorKind>>,
}

struct Fake {
    now: Instant,
    /// The living workers' queues. The first attempt of each is running.
    queues: BTreeMap<WorkerId, VecDeque<Attempt>>,
    jobs: Vec<History>,
}

impl Fake {
    fn attempt(&mut self, worker: WorkerId, call: CallId) -> Option<&mut Attempt> {
        self.queues.get_mut(&worker)?.iter_mut().find(|attempt| attempt.key.0 == call.0)
    }
}

impl World<usize> for Fake {
    fn now(&self) -> Instant {
        self.now
    }

    fn load(&self, worker: WorkerId) -> usize {
        self.queues.get(&worker).map_or(0, VecDeque::len)
    }

    fn host(&self, worker: WorkerId) -> u32 {
        worker.get() as u32 % 2
    }

    fn send(&mut self, worker: WorkerId, key: JobKey, &job: &usize) -> Result<CallId, Refusal> {
        assert!(self.jobs[job].ends.is_empty(), "job {job} is sent after its end");
        assert!(
            self.queues.values().flatten().all(|it| it.job != job),
            "job {job} is in two places"
        );
        let queue = self.queues.get_mut(&worker).ok_or_else(|| Refusal::Gone(death()))?;
        queue.push_back(Attempt { key, job, is_revoked: false, is_cancelled: false });
        Ok(CallId(key.0))
    }

    fn revoke(&mut self, worker: WorkerId, call: CallId) {
        self.attempt(worker, call).into_iter().for_each(|it| it.is_revoked = true);
    }

    fn cancel(&mut self, worker: WorkerId, call: CallId) {
        self.attempt(worker, call).into_iter().for_each(|it| it.is_cancelled = true);
    }

    fn end(&mut self, job: usize, _: Option<WorkerId>, outcome: Outcome) {
        self.jobs[job].ends.push(outcome.err().map(|error| error.kind()));
    }

    fn forget(&mut self, worker: WorkerId) {
        assert_eq!(self.load(worker), 0);
    }
}

fn death() -> Error {
    Error::new(ErrorKind::WorkerDied, "died").with_exit(None, String::new())
}

#[derive(Debug, Clone)]
enum Step {
    Submit {
        retries: u32,
        pause_ms: u64,
        deadline_ms: Option<u64>,
    },
    Cancel {
        job: usize,
        even_if_running: bool,
    },
    Succeed(usize),
    TimeOut(usize),
    /// The worker reads its revocations.
    Acknowledge(usize),
    Die(usize),
    Join,
    Dismiss(usize),
    /// The supervisor tells the pool who its workers are.
    Update {
        is_hopeful: bool,
    },
    Wait {
        ms: u64,
    },
}

struct Run {
    scheduler: Scheduler<usize>,
    world: Fake,
    keys: Vec<JobKey>,
    staff: Vec<WorkerId>,
    next_worker: u64,
}

impl Run {
    fn new(workers: usize) -> Self {
        let world = Fake { now: Instant::now(), queues: BTreeMap::new(), jobs: Vec::new() };
        let mut run = Self {
            scheduler: Scheduler::new(1),
            world,
            keys: vec![],
            staff: vec![],
            next_worker: 2,
        };
        (0..workers).for_each(|_| run.apply(&Step::Join));
        run
    }

    fn submit(&mut self) {
        self.apply(&Step::Submit { retries: 0, pause_ms: 0, deadline_ms: None });
    }

    fn apply(&mut self, step: &Step) {
        let Self { scheduler, world, .. } = self;
        match *step {
            Step::Submit { retries, pause_ms, deadline_ms } => {
                let pause = Duration::from_millis(pause_ms);
                let retry =
                    Retry { left: retries, pause, longest_pause: pause * 2, predicate: None };
                let deadline = deadline_ms.map(|ms| world.now + Duration::from_millis(ms));
                world.jobs.push(History { retries, ..History::default() });
                let near = (retries == 1).then(|| ringleader_shm::heap::HostSet::default().with(0));
                let terms = Some(Box::new(Terms { retry, deadline, shuns: None, near }));
                self.keys.push(scheduler.submit(self.keys.len(), terms, world));
            }
            Step::Cancel { job, even_if_running } => {
                if let Some(at) = job.checked_rem(self.keys.len()) {
                    scheduler.cancel(self.keys[at], even_if_running, world);
                }
            }
            Step::Succeed(nth) | Step::TimeOut(nth) | Step::Acknowledge(nth) | Step::Die(nth) => {
                let at = nth.checked_rem(world.queues.len());
                if let Some(&worker) = at.and_then(|at| world.queues.keys().nth(at)) {
                    self.staff.retain(|&it| it != worker || !matches!(step, Step::Die(_)));
                    scheduler.completed(worker, world.act(worker, step), world);
                }
            }
            Step::Join => {
                self.staff.push(WorkerId(self.next_worker));
                world.queues.insert(WorkerId(self.next_worker), VecDeque::new());
                self.next_worker += 1;
                self.apply(&Step::Update { is_hopeful: true });
            }
            Step::Dismiss(nth) => {
                _ = nth.checked_rem(self.staff.len()).map(|at| self.staff.remove(at))
            }
            Step::Update { is_hopeful } => {
                let outlook = if is_hopeful { Outlook::Hopeful } else { Outlook::Fixed };
                scheduler.set_workers(&self.staff, outlook, world);
            }
            Step::Wait { ms } => {
                let end = world.now + Duration::from_millis(ms);
                while let Some(time) = scheduler.next_time().filter(|&time| time <= end) {
                    world.now = world.now.max(time);
                    scheduler.advance(world);
                }
                world.now = end;
            }
        }
    }

    fn loads(&self) -> Vec<usize> {
        self.world.queues.values().map(VecDeque::len).collect()
    }
}

impl Fake {
    /// What a worker does in a step, and the attempts that it ends.
    fn act(&mut self, worker: WorkerId, step: &Step) -> Vec<(JobKey, Ending)> {
        let mut queue = self.queues.remove(&worker).unwrap_or_default();
        let mut endings = Vec::new();
        let error = |attempt: &Attempt, other: Error| match attempt.is_cancelled {
            true => Ending::Finished(Err(Error::new(ErrorKind::Cancelled, ""))),
            false => Ending::Finished(Err(other)),
        };
        let dies = matches!(step, Step::Die(_));
        let is_taken_back = |attempt: &Attempt| dies || attempt.is_revoked || attempt.is_cancelled;
        let (returned, kept): (Vec<_>, _) =
            queue.drain(queue.len().min(1)..).partition(is_taken_back);
        queue.extend(kept);
        if !matches!(step, Step::Acknowledge(_))
            && let Some(attempt) = queue.pop_front()
        {
            self.jobs[attempt.job].runs += 1;
            endings.push((
                attempt.key,
                match step {
                    Step::Succeed(_) if !attempt.is_cancelled => {
                        self.jobs[attempt.job].successes += 1;
                        Ending::Finished(Ok(Default::default()))
                    }
                    Step::Die(_) => error(&attempt, death()),
                    _ => error(&attempt, Error::new(ErrorKind::TimedOut, "")),
                },
            ));
        }
        let reason = if dies { death() } else { Error::new(ErrorKind::Cancelled, "") };
        endings.extend(returned.iter().map(|it| (it.key, Ending::Returned(reason.clone()))));
        self.queues.extend((!dies).then_some((worker, queue)));
        endings
    }
}

fn step() -> impl Strategy<Value = Step> {
    let nth = || 0..64_usize;
    prop_oneof![
        10 => (0..3_u32, 0..3_u64, proptest::option::weighted(0.2, 1..30_u64))
            .prop_map(|(retries, pause_ms, deadline_ms)| Step::Submit { retries, pause_ms, deadline_ms }),
        2 => (nth(), any::<bool>()).prop_map(|(job, even_if_running)| Step::Cancel { job, even_if_running }),
        6 => nth().prop_map(Step::Succeed),
        2 => nth().prop_map(Step::TimeOut),
        3 => nth().prop_map(Step::Acknowledge),
        1 => nth().prop_map(Step::Die),
        2 => Just(Step::Join),
        1 => nth().prop_map(Step::Dismiss),
        2 => any::<bool>().prop_map(|is_hopeful| Step::Update { is_hopeful }),
        3 => (0..10_u64).prop_map(|ms| Step::Wait { ms }),
    ]
}

proptest! {
    #![proptest_config(crate::seeded(1000))]

    #[test]
    fn every_job_ends_exactly_once_and_truthfully(steps in proptest::collection::vec(step(), 0..120), is_rescued: bool) {
        let mut run = Run::new(1);
        steps.iter().for_each(|step| run.apply(step));
        run.apply(&if is_rescued { Step::Join } else { Step::Update { is_hopeful: false } });
        for _ in 0..steps.len() {
            run.apply(&Step::Wait { ms: 5 });
            (0..run.loads().len()).for_each(|nth| run.apply(&Step::Succeed(nth)));
        }
        run.apply(&Step::Wait { ms: 100 });
        prop_assert_eq!((run.scheduler.live_jobs(), run.scheduler.next_time()), (0, None));
        for job in &run.world.jobs {
            prop_assert_eq!(job.ends.len(), 1);
            prop_assert!(job.runs <= 1 + job.retries);
            prop_assert_eq!(job.successes, u32::from(job.ends[0].is_none()));
        }
    }

    #[test]
    fn in_time_no_job_waits_while_a_worker_is_idle(steps in proptest::collection::vec(step(), 0..120)) {
        let mut run = Run::new(2);
        steps.iter().for_each(|step| run.apply(step));
        run.apply(&Step::Update { is_hopeful: true });
        // Every running job is slow from now on.
        for _ in 0..run.loads().len() + 1 {
            run.apply(&Step::Wait { ms: 200 });
            (0..run.loads().len()).for_each(|nth| run.apply(&Step::Acknowledge(nth)));
        }
        let has_waiting = run.scheduler.has_queue() || run.loads().iter().any(|&load| load > 1);
        prop_assert!(!has_waiting || run.staff.iter().all(|&worker| run.world.load(worker) > 0));
    }
}

#[test]
fn quick_jobs_are_sent_far_ahead_and_slow_ones_are_not() {
    for (ms, expected) in [(0, 1024), (10, 2)] {
        let mut run = Run::new(1);
        (0..2500).for_each(|_| run.submit());
        for _ in 0..1200 {
            run.apply(&Step::Wait { ms });
            run.apply(&Step::Succeed(0));
        }
        assert_eq!(run.loads(), [expected]);
    }
}

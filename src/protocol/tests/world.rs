//! A caller's pools' queue and its calls to a few workers, which are models.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ringleader_shm::frame::Payload;

use crate::base::{Error, ErrorKind, WorkerId};
use crate::protocol::call::{Call, CallEvent, Route, Stop};
use crate::protocol::calls::{Calls, Status, Transmit};
use crate::protocol::completions::{CallId, Completion, Completions, Location};
use crate::protocol::job_queue::JobQueue;
use crate::protocol::placement::{Candidate, Placer};
use crate::protocol::{Selection, flag};
use crate::task::{EncodedJob, registry};

pub const GRACE: Duration = Duration::from_millis(20);
const TICK: Duration = Duration::from_millis(2);
const PLACER: Placer = Placer { id: WorkerId::LEADER, host: 0, threads: 1 };

#[derive(Debug, Clone)]
pub struct Plan {
    /// `None` if it hangs.
    pub duration: Option<Duration>,
    pub heeds_cancellation: bool,
    pub timeout: Option<Duration>,
    pub retries: u32,
}

pub struct Job {
    pub plan: Plan,
    completions: Arc<Completions>,
    pub starts: u32,
    /// Whether its worker was killed from outside, or stopped, while it had the job.
    pub is_disturbed: bool,
    pub is_cancelled: bool,
    pub ends: Vec<Result<(), ErrorKind>>,
}

struct Running {
    call: CallId,
    job: usize,
    started: Instant,
    is_told_to_stop: bool,
}

pub struct Worker {
    id: WorkerId,
    calls: Calls,
    jobs_lane: VecDeque<(CallId, usize)>,
    control_lane: VecDeque<Transmit>,
    /// Each call with whether it has run. Without one it is the answer to a ping.
    replies: VecDeque<Option<(CallId, bool)>>,
    running: Option<Running>,
    pub is_stopped: bool,
}

impl Candidate for Worker {
    fn id(&self) -> WorkerId {
        self.id
    }

    fn host(&self) -> u32 {
        0
    }

    fn load(&self) -> usize {
        self.calls.len()
    }

    fn accepts(&self) -> bool {
        true
    }

    fn is_unresponsive(&self) -> bool {
        self.calls.is_unresponsive()
    }
}

impl Worker {
    fn new(id: u64) -> Self {
        let (id, (jobs_lane, control_lane, replies)) = (WorkerId(id), Default::default());
        let calls = Calls::new(id, 1, GRACE);
        Self { id, calls, jobs_lane, control_lane, replies, running: None, is_stopped: false }
    }

    fn run(&mut self, jobs: &mut [Job], now: Instant) {
        while let Some(frame) = self.control_lane.pop_front() {
            let Transmit::Revoke { call, cancels } = frame else {
                self.replies.push_back(None);
                continue;
            };
            let queued = self.jobs_lane.iter().position(|it| it.0 == call);
            self.replies.extend(
                queued.and_then(|at| self.jobs_lane.remove(at)).map(|_| Some((call, false))),
            );
            self.running
                .iter_mut()
                .filter(|it| it.call == call)
                .for_each(|it| it.is_told_to_stop |= cancels);
        }
        loop {
            if let Some(running) = &self.running {
                let plan = &jobs[running.job].plan;
                let has_finished = plan.duration.is_some_and(|it| now >= running.started + it);
                if !(has_finished || running.is_told_to_stop && plan.heeds_cancellation) {
                    return;
                }
                self.replies.push_back(self.running.take().map(|it| (it.call, true)));
            }
            let Some((call, job)) = self.jobs_lane.pop_front() else { return };
            jobs[job].starts += 1;
            self.running = Some(Running { call, job, started: now, is_told_to_stop: false });
        }
    }

    fn read_replies(&mut self) {
        for reply in self.replies.drain(..) {
            self.calls.is_heard = true;
            match reply {
                Some((call, true)) => self.calls.on_value(call, &mut Payload::default()),
                Some((call, false)) => self.calls.on_returned(call, &Stop::Cancel.error()),
                None => {}
            }
        }
    }
}

pub struct World {
    pub now: Instant,
    pub jobs: Vec<Job>,
    pub workers: Vec<Worker>,
    queue: JobQueue,
    next_id: u64,
}

impl World {
    pub fn new(workers: u64) -> Self {
        let (next_id, workers) = (2 + workers, (2..2 + workers).map(Worker::new).collect());
        Self { now: Instant::now(), jobs: Vec::new(), workers, queue: JobQueue::default(), next_id }
    }

    pub fn submit(&mut self, plan: Plan) {
        let mut job =
            EncodedJob::blank(registry::all().values().next().expect("the library has tasks"));
        (job.options.timeout, job.options.retries) = (plan.timeout, plan.retries);
        let route = Route { flags: flag::MOVABLE, pool: Some(Selection::All), ..Route::default() };
        let completions = Arc::<Completions>::default();
        self.queue.push(Call {
            job,
            route,
            target: Some((completions.clone(), self.jobs.len())),
            obstacle: None,
        });
        let ends = Vec::new();
        self.jobs.push(Job {
            plan,
            completions,
            starts: 0,
            is_disturbed: false,
            is_cancelled: false,
            ends,
        });
        self.settle();
    }

    pub fn cancel(&mut self, job: usize) {
        let Job { completions, is_cancelled, .. } = &mut self.jobs[job];
        completions.cancel();
        *is_cancelled = true;
        match completions.location() {
            Some(Location::Queued(key)) => self.queue.cancel(key),
            Some(Location::Sent(worker, call)) => {
                let worker = self.workers.iter_mut().find(|it| it.id == worker);
                worker.map(|it| it.calls.stop(call, Stop::Cancel, self.now));
            }
            None => {}
        }
        self.settle();
    }

    /// Kills a worker from outside.
    pub fn crash(&mut self, at: usize) {
        self.workers[at].running.iter().for_each(|it| self.jobs[it.job].is_disturbed = true);
        self.replace(at);
        self.settle();
    }

    fn replace(&mut self, at: usize) {
        let mut dead = std::mem::replace(&mut self.workers[at], Worker::new(self.next_id));
        self.next_id += 1;
        dead.read_replies();
        let death = Error::new(ErrorKind::WorkerDied, "it died").with_exit(None, String::new());
        dead.calls.on_death(&death, |call| dead.running.as_ref().is_some_and(|it| it.call == call));
        self.act(dead.id, std::mem::take(&mut dead.calls.events));
    }

    /// Returns whether the worker must be killed.
    fn act(&mut self, worker: WorkerId, events: Vec<CallEvent>) -> bool {
        let mut must_kill = false;
        for event in events {
            match event {
                CallEvent::Returned(call, _) => self.queue.push_returned(*call, worker),
                CallEvent::Failed(call, error) => {
                    self.queue.push_failed(*call, worker, error, self.now)
                }
                CallEvent::Kill(_) => must_kill = true,
                _ => {}
            }
        }
        must_kill
    }

    /// What the driver does.
    fn settle(&mut self) {
        for at in 0..self.workers.len() {
            let (worker, now) = (&mut self.workers[at], self.now);
            worker.read_replies();
            while let Some(transmit) = worker.calls.transmits.pop_front() {
                let Transmit::StatusRequest { kill } = transmit else {
                    worker.control_lane.push_back(transmit);
                    continue;
                };
                let running = Vec::from_iter(
                    worker.running.iter().map(|it| (it.call, Some(now - it.started), false)),
                );
                let is_kill_ordered = running.iter().any(|it| Some(it.0) == kill);
                worker
                    .calls
                    .on_status(&Status { running, is_kill_ordered, is_complete: true }, now);
            }
            let (id, events) = (worker.id, std::mem::take(&mut worker.calls.events));
            if self.act(id, events) {
                self.replace(at);
            }
        }
        while self.place_first() {}
        for job in &mut self.jobs {
            while let Some(completion) = job.completions.poll(None, |it| it.pop()) {
                job.ends.push(if let Completion::Failed { error, .. } = completion {
                    Err(error.kind())
                } else {
                    Ok(())
                });
            }
        }
    }

    fn place_first(&mut self) -> bool {
        let line = (Selection::All, 0);
        let Some(first) = self.queue.front(&line) else { return false };
        let (job, has_capacity) =
            ((&first.call.job, &first.call.route), |it: &Worker| it.calls.capacity(0, 1024) > 0);
        let Some(at) = PLACER.choose((&self.workers, false), job, first.avoid, has_capacity) else {
            return false;
        };
        let (mut call, worker) =
            (self.queue.pop(&line).expect("it has a front"), &mut self.workers[at]);
        let (id, (completions, job)) =
            (worker.calls.next_id(), call.target.clone().expect("all are awaited"));
        let _no_waker = completions.set_location(Location::Sent(worker.id, id));
        worker.jobs_lane.push_back((id, job));
        worker.calls.open(id, (&mut call.job, &call.route), call.target, || self.now);
        true
    }

    pub fn advance(&mut self, time: Duration) {
        for _ in 0..time.div_duration_f32(TICK).ceil() as usize {
            self.now += TICK;
            for worker in &mut self.workers {
                let jobs = worker
                    .jobs_lane
                    .iter()
                    .map(|it| it.1)
                    .chain(worker.running.iter().map(|it| it.job));
                match worker.is_stopped {
                    true => jobs.for_each(|job| self.jobs[job].is_disturbed = true),
                    false => worker.run(&mut self.jobs, self.now),
                }
            }
            self.settle();
            self.queue.on_timer(self.now);
            for at in 0..self.workers.len() {
                let others = PLACER.others(&self.workers, self.workers[at].id);
                let calls = &mut self.workers[at].calls;
                calls.on_timer(self.now);
                let stalled_for = calls.tick(self.now);
                PLACER.rebalance(calls, stalled_for, |_| others, self.now);
            }
            self.settle();
        }
    }

    pub fn is_quiet(&self) -> bool {
        self.queue.is_empty()
            && self.workers.iter().all(|it| it.calls.len() == 0 && it.running.is_none())
    }

    pub fn has_timers(&self) -> bool {
        self.queue.next_time().is_some()
            || self.workers.iter().any(|it| it.calls.next_time().is_some())
    }
}

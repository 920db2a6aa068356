//! Decides where each job goes, and what happens when it comes back. Every job ends exactly once.
//!
//! A job is *queued* here, *resting* before a retry, or *placed* on a worker. Placed jobs that wait
//! behind another are revoked when some worker is idle, and move once their return is confirmed.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use ringleader_shm::heap::HostSet;
use slab::Slab;

use super::member::{Member, Placed};
use super::world::{INDEX_BITS, JobKey, Terms, World};
use crate::node::{CallId, Ending, Outlook, Refusal, Stop};
use crate::{Error, WorkerId};

/// How often workers with waiting jobs are looked at, while they make progress and while none does.
const SHORTEST_TICK: Duration = Duration::from_millis(2);
const LONGEST_TICK: Duration = Duration::from_millis(64);
/// A streak adds one job for so many that its worker has.
const STREAK_SHARE: usize = 16;

struct Entry<J> {
    key: JobKey,
    job: J,
    terms: Option<Box<Terms>>,
    placed: Option<(WorkerId, CallId)>,
    /// When its rest ends or its deadline passes, while it is not placed.
    timer: Option<Instant>,
    failed_on: Option<WorkerId>,
    is_cancelled: bool,
}

pub(super) struct Scheduler<J> {
    threads: usize,
    members: Vec<Member>,
    pub outlook: Outlook,
    jobs: Slab<Entry<J>>,
    serial: u64,
    queue: BTreeSet<JobKey>,
    timers: BTreeSet<(Instant, JobKey)>,
    next_tick: Option<(Instant, Duration)>,
    /// A member that the next jobs go to without a choice, and how many of them.
    streak: (usize, usize),
}

impl<J> Scheduler<J> {
    pub fn new(threads: usize) -> Self {
        Self {
            threads,
            members: Vec::new(),
            outlook: Outlook::Hopeful,
            jobs: Slab::new(),
            serial: 0,
            queue: BTreeSet::new(),
            timers: BTreeSet::new(),
            next_tick: None,
            streak: (0, 0),
        }
    }

    /// The jobs that have not ended.
    pub fn live_jobs(&self) -> usize {
        self.jobs.len()
    }

    pub fn has_queue(&self) -> bool {
        !self.queue.is_empty()
    }

    /// How many more jobs would be sent at once.
    pub fn room(&self) -> usize {
        self.members.iter().map(Member::room).sum()
    }

    pub fn workers(&self) -> impl Iterator<Item = WorkerId> {
        self.members.iter().filter(|member| member.accepts).map(|member| member.id)
    }

    pub fn place_of(&self, key: JobKey) -> Option<WorkerId> {
        Some(self.jobs.get(key.index()).filter(|entry| entry.key == key)?.placed?.0)
    }

    /// When [`Self::advance`] must next be called.
    pub fn next_time(&self) -> Option<Instant> {
        let tick = self.next_tick.map(|tick| tick.0);
        self.timers.first().map(|timer| timer.0).into_iter().chain(tick).min()
    }

    /// From now on only `workers` get jobs.
    pub fn set_workers(
        &mut self,
        workers: &[WorkerId],
        outlook: Outlook,
        world: &mut impl World<J>,
    ) {
        (self.outlook, self.streak) = (outlook, (0, 0));
        self.members.iter_mut().for_each(|member| member.accepts &= workers.contains(&member.id));
        for &id in workers {
            if self.members.iter().all(|member| member.id != id) {
                self.members.push(Member::new(id, self.threads, world.now()));
            }
        }
        self.tick_soon(world);
        self.settle(world);
    }

    #[inline]
    pub fn submit(
        &mut self,
        job: J,
        terms: Option<Box<Terms>>,
        world: &mut impl World<J>,
    ) -> JobKey {
        self.serial = self.serial.wrapping_add(1 << INDEX_BITS);
        let key = JobKey(self.serial | self.jobs.vacant_key() as u64);
        let entry = Entry {
            key,
            job,
            terms,
            placed: None,
            timer: None,
            failed_on: None,
            is_cancelled: false,
        };
        self.jobs.insert(entry);
        if self.has_queue() || !self.try_place(key, world) {
            self.enqueue(key);
            self.settle(world);
        }
        key
    }

    /// Ends a job that has not started. With `even_if_running`, one that has is told to stop.
    pub fn cancel(&mut self, key: JobKey, even_if_running: bool, world: &mut impl World<J>) {
        let Some(entry) = self.jobs.get_mut(key.index()).filter(|it| it.key == key) else { return };
        entry.is_cancelled = true;
        match entry.placed {
            Some((worker, call)) if even_if_running => world.cancel(worker, call),
            Some((worker, call)) => world.revoke(worker, call),
            None => self.end_unplaced(key, Stop::Cancel.error(), world),
        }
    }

    /// Placed jobs have come back from `worker`.
    pub fn completed(
        &mut self,
        worker: WorkerId,
        endings: impl IntoIterator<Item = (JobKey, Ending)>,
        world: &mut impl World<J>,
    ) {
        let Some(at) = self.members.iter().position(|member| member.id == worker) else { return };
        let now = world.now();
        for (key, ending) in endings {
            self.members[at].release(key, matches!(ending, Ending::Finished(_)));
            match ending {
                Ending::Finished(Ok(payload)) => {
                    world.end(self.jobs.remove(key.index()).job, Some(worker), Ok(payload));
                }
                // The cause says more than that the pool is closed.
                Ending::Finished(Err(error)) | Ending::Returned(error)
                    if error.ended_worker() && self.depends_on(worker) =>
                {
                    world.end(self.jobs.remove(key.index()).job, Some(worker), Err(error));
                }
                Ending::Finished(Err(error)) => self.failed(key, worker, error, now, world),
                Ending::Returned(_) if self.jobs[key.index()].is_cancelled => {
                    self.end_unplaced(key, Stop::Cancel.error(), world);
                }
                Ending::Returned(_) => {
                    // The worker that it failed on is better than waiting behind a slow job.
                    self.jobs[key.index()].failed_on = None;
                    self.enqueue(key);
                }
            }
        }
        self.members[at].resize_window(now);
        self.settle(world);
        self.steal(false, world);
    }

    /// Whether it has no other worker, and can expect none.
    fn depends_on(&self, worker: WorkerId) -> bool {
        matches!(self.outlook, Outlook::Fixed) && self.workers().all(|other| other == worker)
    }

    fn failed(
        &mut self,
        key: JobKey,
        worker: WorkerId,
        error: Error,
        now: Instant,
        world: &mut impl World<J>,
    ) {
        let entry = &mut self.jobs[key.index()];
        let has_time = |terms: &&mut Terms| terms.deadline.is_none_or(|deadline| now < deadline);
        let terms = entry.terms.as_deref_mut().filter(has_time).filter(|_| !entry.is_cancelled);
        let retry = terms.and_then(|terms| Some((terms.retry.after(&error)?, terms.deadline)));
        let Some((pause, deadline)) = retry else {
            return world.end(self.jobs.remove(key.index()).job, Some(worker), Err(error));
        };
        (entry.placed, entry.failed_on) = (None, Some(worker));
        if pause.is_zero() {
            return self.enqueue(key);
        }
        entry.timer = now.checked_add(pause).into_iter().chain(deadline).min();
        self.timers.extend(entry.timer.map(|time| (time, key)));
    }

    /// Acts on the timers that are due.
    pub fn advance(&mut self, world: &mut impl World<J>) {
        let now = world.now();
        while let Some(&(_, key)) = self.timers.first().filter(|timer| timer.0 <= now) {
            self.unqueue(key);
            if self.deadline_of(key).is_some_and(|deadline| deadline <= now) {
                self.end_unplaced(key, Stop::Deadline.error(), world);
            } else {
                self.enqueue(key);
            }
        }
        self.settle(world);
        let Some((_, pause)) = self.next_tick.take_if(|tick| tick.0 <= now) else { return };
        let moving = self.members.iter_mut().map(Member::tick).filter(|&moved| moved).count();
        self.steal(true, world);
        let waits = |member: &mut Member| member.waiting(world.load(member.id)).next().is_some();
        if self.members.len() > 1 && self.members.iter_mut().any(waits) {
            let pause = if moving > 0 { SHORTEST_TICK } else { LONGEST_TICK.min(pause * 2) };
            self.next_tick = Some((now + pause, pause));
        }
    }

    #[inline]
    fn ticks_soon(&self) -> bool {
        self.next_tick.is_some_and(|it| it.1 <= SHORTEST_TICK)
    }

    fn tick_soon(&mut self, world: &impl World<J>) {
        if self.members.len() > 1 && !self.jobs.is_empty() && !self.ticks_soon() {
            self.next_tick = Some((world.now() + SHORTEST_TICK, SHORTEST_TICK));
        }
    }

    /// If a worker is idle, revokes all that waits on stalled workers and, at a tick, half of what
    /// waits on the others.
    fn steal(&mut self, is_tick: bool, world: &mut impl World<J>) {
        let is_idle = |member: &Member| member.accepts && world.load(member.id) < self.threads;
        if self.has_queue() || !self.members.iter().any(is_idle) {
            return;
        }
        self.streak = (0, 0);
        for member in self.members.iter_mut().filter(|member| is_tick || member.is_stalled) {
            let (id, load) = (member.id, world.load(member.id));
            let share =
                if member.is_stalled { load } else { member.waiting(load).count().div_ceil(2) };
            for placed in member.waiting(load).take(share) {
                placed.is_revoked = true;
                world.revoke(id, placed.call);
            }
        }
    }

    /// Places what can be placed, drops workers that are done, and fails what can never run.
    fn settle(&mut self, world: &mut impl World<J>) {
        while self.queue.first().copied().is_some_and(|key| self.try_place(key, world)) {}
        let is_done = |member: &mut Member| !member.accepts && member.jobs.is_empty();
        self.members.extract_if(.., is_done).for_each(|member| world.forget(member.id));
        if self.workers().next().is_some() {
            return;
        }
        let Err(error) = self.outlook.check() else { return };
        let unplaced = self.jobs.iter().filter(|(_, entry)| entry.placed.is_none());
        for key in unplaced.map(|(_, entry)| entry.key).collect::<Vec<_>>() {
            self.end_unplaced(key, error.clone(), world);
        }
    }

    /// Returns whether the job has been placed or ended.
    #[inline]
    fn try_place(&mut self, key: JobKey, world: &mut impl World<J>) -> bool {
        loop {
            let Some(at) = self.member_for(key, world) else { return false };
            let (entry, member) = (&self.jobs[key.index()], &mut self.members[at]);
            let worker = member.id;
            match world.send(worker, key, &entry.job) {
                Ok(call) => {
                    member.jobs.push_back(Placed { key, call, is_revoked: false });
                    self.unqueue(key);
                    self.jobs[key.index()].placed = Some((worker, call));
                    if !self.ticks_soon() && world.load(worker) > self.threads {
                        self.tick_soon(world);
                    }
                }
                Err(Refusal::Failed(error)) => self.end_unplaced(key, error, world),
                Err(Refusal::Gone(_)) => {
                    member.accepts = false;
                    continue;
                }
            }
            return true;
        }
    }

    /// Behind a long queue a few more jobs hardly matter, so a choice then stands for several.
    #[inline]
    fn member_for(&mut self, key: JobKey, world: &impl World<J>) -> Option<usize> {
        let Entry { terms, failed_on, .. } = &self.jobs[key.index()];
        if terms.is_some() || failed_on.is_some() {
            let shuns = terms.as_ref().and_then(|terms| terms.shuns);
            let shuns = shuns.filter(|&shunned| self.workers().any(|worker| worker == shunned));
            return self.choose(failed_on.or(shuns), terms.as_ref().and_then(|it| it.near), world);
        }
        let (at, left) = self.streak;
        let is_deep =
            |member: &Member| member.room() > 0 && member.jobs.len() > left * STREAK_SHARE / 2;
        if left > 0 && self.members.get(at).is_some_and(is_deep) {
            self.streak.1 -= 1;
            return Some(at);
        }
        let at = self.choose(None, None, world)?;
        self.streak = (at, self.members[at].jobs.len() / STREAK_SHARE);
        Some(at)
    }

    /// The least loaded worker that has room, where being far from the job's data counts for more
    /// than one job. A retry goes to another one even if that is full.
    fn choose(
        &self,
        failed_on: Option<WorkerId>,
        near: Option<HostSet>,
        world: &impl World<J>,
    ) -> Option<usize> {
        let (mut chosen, mut least) = (None, usize::MAX);
        for (at, member) in self.members.iter().enumerate() {
            if member.room() > 0 || member.accepts && failed_on.is_some() {
                let load = if Some(member.id) == failed_on {
                    usize::MAX - 1
                } else {
                    let is_far = near.is_some_and(|near| !near.contains(world.host(member.id)));
                    2 * world.load(member.id) + 3 * usize::from(is_far)
                };
                if load < least {
                    (chosen, least) = (Some(at), load);
                }
            }
        }
        chosen
    }

    fn deadline_of(&self, key: JobKey) -> Option<Instant> {
        self.jobs[key.index()].terms.as_ref()?.deadline
    }

    fn enqueue(&mut self, key: JobKey) {
        let deadline = self.deadline_of(key);
        let entry = &mut self.jobs[key.index()];
        (entry.placed, entry.timer) = (None, deadline);
        self.timers.extend(deadline.map(|time| (time, key)));
        self.queue.insert(key);
    }

    #[inline]
    fn unqueue(&mut self, key: JobKey) {
        if self.has_queue() {
            self.queue.remove(&key);
        }
        if let Some(time) = self.jobs[key.index()].timer.take() {
            self.timers.remove(&(time, key));
        }
    }

    fn end_unplaced(&mut self, key: JobKey, error: Error, world: &mut impl World<J>) {
        self.unqueue(key);
        world.end(self.jobs.remove(key.index()).job, None, Err(error));
    }
}

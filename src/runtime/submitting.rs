//! Sends a job to one worker. Every call takes this way: a worker's, a pool's, a map's and a retry.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use ringleader_shm::lock;

use super::node::Node;
use super::scheduler::Pace;
use crate::base::{Error, ErrorKind};
use crate::connection::{Connection, Locked, Refusal};
use crate::protocol::call::{Route, Stop, Target};
use crate::protocol::completions::{CallId, Completions};
use crate::protocol::placement::{Candidate, LONG_STALL};
use crate::protocol::{Step, TraceEvent, flag};
use crate::task::EncodedJob;

pub(super) const FAST_TICK: Duration = Duration::from_millis(2);
pub(super) const SLOW_TICK: Duration = LONG_STALL;

impl Node {
    /// Comes before the lock is taken for [`Self::send_job`].
    #[inline(always)]
    pub fn check_job(
        &self,
        to: &Arc<Connection>,
        job: &EncodedJob,
        route: &Route,
    ) -> Result<(), Refusal> {
        if job.options.rare.is_some() || route.depth > 0 || to.port().is_none() {
            self.prepare_job(to, job, route)
                .map_err(|it| describe(Refusal::Failed(it), to, job))?;
        }
        Ok(())
    }

    /// Puts a job in the ring. The connection must stay locked until the call is
    /// [opened](Self::open_call), so that no reply is read before that.
    #[inline(always)]
    pub fn send_job(
        to: &mut Locked<'_>,
        job: &EncodedJob,
        route: &Route,
    ) -> Result<CallId, Refusal> {
        to.send_job(job, route).map_err(|refusal| describe(refusal, to.connection, job))
    }

    #[inline(never)]
    fn prepare_job(
        &self,
        to: &Arc<Connection>,
        job: &EncodedJob,
        route: &Route,
    ) -> Result<(), Error> {
        if job.options.deadline().is_some_and(|deadline| deadline <= Instant::now()) {
            return Err(Stop::Deadline.error());
        } else if usize::from(route.depth) > self.max_depth() {
            let why = format!("calls are nested more than {} deep", self.max_depth());
            return Err(Error::new(ErrorKind::TooLarge, why));
        }
        if to.accepts() { self.ensure_link(to) } else { Ok(()) }
    }

    /// Sends a job and opens its call. What the call need not keep is left in `job`.
    #[inline(always)]
    pub fn submit(
        &self,
        to: &Arc<Connection>,
        job: &mut EncodedJob,
        route: &Route,
        target: Option<(&Arc<Completions>, usize)>,
    ) -> Result<CallId, Refusal> {
        let target = target.map(|(completions, token)| (completions.clone(), token));
        self.check_job(to, job, route)?;
        let (id, traced) = {
            let mut locked = to.lock();
            let id = Self::send_job(&mut locked, job, route)?;
            (id, self.open_call(&mut locked, id, (job, route), target))
        };
        self.record_call(traced);
        Ok(id)
    }

    /// Moves out of `job` what the call must keep. Its result is for [`Self::record_call`].
    #[inline(always)]
    pub(super) fn open_call(
        &self,
        to: &mut Locked<'_>,
        id: CallId,
        (job, route): (&mut EncodedJob, &Route),
        target: Option<Target>,
    ) -> Option<Box<TraceEvent>> {
        let origin = job.options.rare.as_ref().and_then(|it| it.origin.as_ref());
        let traced = origin.filter(|_| self.has_timeline.load(Relaxed)).map(|origin| {
            let (time, thread, other) = (origin.time, origin.thread, to.connection.id);
            Box::new(TraceEvent {
                step: Step::Called,
                time,
                thread,
                other,
                call: id.0,
                task: job.task.id(),
            })
        });
        to.open_call(id, (job, route), target);
        let pace = if to.calls.len() > self.config.threads { Pace::Fast } else { Pace::Slow };
        if route.flags & flag::MOVABLE != 0 && self.scheduler.pace.load(Relaxed) < pace as u8 {
            self.quicken_ticks(pace);
        }
        traced
    }

    /// No connection's lock may be held.
    #[inline(always)]
    pub(super) fn record_call(&self, traced: Option<Box<TraceEvent>>) {
        traced.into_iter().for_each(|event| self.record(*event));
    }

    #[cold]
    pub(super) fn quicken_ticks(&self, pace: Pace) {
        let mut tick = lock(&self.scheduler.tick);
        if self.scheduler.pace.fetch_max(pace as u8, Relaxed) < pace as u8 {
            let pause = if pace == Pace::Fast { FAST_TICK } else { SLOW_TICK };
            let time = Instant::now() + pause;
            *tick = Some((tick.map_or(time, |(earlier, _)| earlier.min(time)), pause));
            drop(tick);
            self.local.wake_service_thread();
        }
    }
}

#[cold]
fn describe(refusal: Refusal, to: &Connection, job: &EncodedJob) -> Refusal {
    let describe = |error: Error| error.in_task(job.task.name()).on_worker(to.id);
    match refusal {
        Refusal::Gone(error) => Refusal::Gone(describe(error)),
        Refusal::Failed(error) => Refusal::Failed(describe(error)),
    }
}

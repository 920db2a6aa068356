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

/// A job that is in the ring. Its connection stays locked, so that no reply is read before the call
/// is [opened](Node::open_call).
pub(crate) struct Sent<'a> {
    pub locked: Locked<'a>,
    pub id: CallId,
}

impl Node {
    #[inline(always)]
    pub fn send_job<'a>(
        &self,
        to: &'a Arc<Connection>,
        job: &EncodedJob,
        route: &Route,
    ) -> Result<Sent<'a>, Refusal> {
        let describe = |refusal| describe(refusal, to, job);
        if job.options.rare.is_some() || route.depth > 0 || to.port().is_none() {
            self.prepare_job(to, job, route).map_err(|error| describe(Refusal::Failed(error)))?;
        }
        let mut locked = to.lock();
        let id = locked.send_job(job, route).map_err(describe)?;
        Ok(Sent { locked, id })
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
        let sent = self.send_job(to, job, route)?;
        Ok(self.open_call(sent, job, route, target))
    }

    /// Moves out of `job` what the call must keep.
    #[inline(always)]
    pub(super) fn open_call(
        &self,
        Sent { mut locked, id }: Sent<'_>,
        job: &mut EncodedJob,
        route: &Route,
        target: Option<Target>,
    ) -> CallId {
        let (worker, is_movable) = (locked.connection.id, route.flags & flag::MOVABLE != 0);
        let origin = job.options.rare.as_ref().and_then(|it| it.origin.as_ref());
        let origin = origin.map(|origin| (origin.time, origin.thread));
        locked.open_call(id, (job, route), target);
        let pace = if locked.calls.len() > self.config.threads { Pace::Fast } else { Pace::Slow };
        drop(locked);
        if is_movable && self.scheduler.pace.load(Relaxed) < pace as u8 {
            self.quicken_ticks(pace);
        }
        if let Some((time, thread)) = origin {
            let (step, task) = (Step::Called, job.task.id());
            self.record(TraceEvent { step, time, thread, other: worker, call: id.0, task });
        }
        id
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

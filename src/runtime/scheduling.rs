//! Finds workers for the pool jobs that could not be sent at once, have come back, or are retried.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, MutexGuard};
use std::time::Instant;

use ringleader_shm::lock;

use super::effects::Effects;
use super::node::Node;
use super::scheduler::{Line, Pace, PoolMembers, State};
use crate::base::{Error, ErrorKind};
use crate::connection::{Connection, Refusal, Watch};
use crate::protocol::call::{Call, CallEvent, Stop};
use crate::protocol::completions::Location;
use crate::protocol::job_queue::{JobQueue, LineId, line_of};
use crate::protocol::membership::Availability;
use crate::protocol::placement::{Candidate, Placer};

impl Node {
    #[inline]
    pub fn placer(&self) -> Placer {
        Placer { id: self.id, host: self.identity.info.host, threads: self.config.threads }
    }

    /// Whether a new pool job must be queued, because others wait before it.
    #[inline]
    pub fn has_queued_jobs(&self) -> bool {
        self.scheduler.has_lines.load(Relaxed)
    }

    pub(super) fn scheduler(&self) -> MutexGuard<'_, State> {
        lock(&self.scheduler.state)
    }

    /// Queues a job that has never been sent.
    pub(super) fn push_job(&self, call: Call, effects: &mut Effects) {
        let (mut state, line) = (self.scheduler(), line_of(&call));
        let is_first = state.queue.len_of(&line) == 0;
        state.queue.push(call);
        // Those before it have found no worker, and whatever changes that will place them.
        if is_first {
            self.place_jobs(&mut state, effects)
        } else {
            self.settle_queue(&mut state, effects)
        }
    }

    /// Takes a job that has come back from `worker` with `error`, whether or not it `has_run`.
    pub(super) fn reschedule(
        &self,
        worker: &Arc<Connection>,
        (call, error, has_run): (Call, Error, bool),
        effects: &mut Effects,
    ) {
        let (mut state, (pool, _)) = (self.scheduler(), line_of(&call));
        let is_only_worker = || {
            let members = self.pool_members(&pool);
            matches!(members.availability, Availability::Fixed) && members.check().is_err()
        };
        if !worker.accepts() && error.kind() != ErrorKind::Closed && is_only_worker() {
            // The cause says more than that the pool has no workers.
            let fail = if has_run { Call::fail_after_running } else { Call::fail };
            fail(call, error, &mut state.queue.events);
        } else if has_run {
            state.queue.push_failed(call, worker.id, error, Instant::now());
        } else {
            state.queue.push_returned(call, worker.id);
        }
        self.settle_queue(&mut state, effects);
    }

    pub(super) fn line<'a>(&self, state: &'a mut State, id: &LineId) -> &'a mut Line {
        let line = state.lines.entry(id.clone()).or_insert_with(|| Line {
            members: self.pool_members(&id.0),
            room_waiters: <_>::default(),
            watches: Vec::new(),
        });
        if line.members.version != self.membership_version() {
            line.members = self.pool_members(&id.0);
        }
        self.scheduler.is_waiting.store(true, Relaxed);
        Watch::cover(&mut line.watches, &line.members.workers);
        line
    }

    /// How many more jobs may be submitted to a line before its pool is at the limit.
    pub(super) fn room_in(&self, members: &PoolMembers, depth: u8, queued: usize) -> usize {
        let limit = self.config.queue_limit.saturating_mul(members.workers.len().max(1));
        let left = |sent: usize| limit.saturating_sub(queued + sent);
        match left(members.workers.iter().map(|it| it.load()).sum()) {
            // Loads also count calls of other depths, and those that are no pool's.
            0 => left(
                members.workers.iter().map(|it| it.lock().calls.counts_at(depth).movable).sum(),
            ),
            room => room,
        }
    }

    /// Sends what can be sent, fails what can never be, and wakes those who wait for room.
    pub(super) fn place_jobs(&self, state: &mut State, effects: &mut Effects) {
        let mut ids = state.queue.lines();
        ids.extend(state.lines.keys().filter(|id| state.queue.len_of(id) == 0).cloned());
        for id in ids {
            let members = self.line(state, &id).members.clone();
            while self.place_first(&mut state.queue, &id, &members) {}
            let queued = state.queue.len_of(&id);
            let waiters = &mut self.line(state, &id).room_waiters;
            if !waiters.is_empty() {
                effects.wakers.extend(waiters.pop(self.room_in(&members, id.1, queued)));
            }
            if queued == 0 && waiters.is_empty() {
                state.lines.remove(&id);
            }
        }
        self.settle_queue(state, effects);
    }

    /// Returns whether anything has changed.
    fn place_first(&self, queue: &mut JobQueue, id: &LineId, members: &PoolMembers) -> bool {
        let Some(first) = queue.front(id) else { return false };
        if first.call.is_over_budget() && !first.call.is_cancelled() {
            queue.pop(id).into_iter().for_each(|call| call.defer(&mut queue.events));
            return true;
        }
        let Call { job, route, .. } = &first.call;
        let pool = (&members.workers[..], members.expects_more);
        let choose =
            || self.placer().choose(pool, (job, route), first.avoid, |it| it.capacity(id.1) > 0);
        let sent = match members.check() {
            _ if first.call.is_cancelled() => Err(Refusal::Failed(Stop::Cancel.error())),
            Err(error) => Err(Refusal::Failed(error)),
            Ok(()) => match choose() {
                Some(at) => self.check_job(&members.workers[at], job, route).and_then(|()| {
                    let mut locked = members.workers[at].lock();
                    Self::send_job(&mut locked, job, route).map(|id| (locked, id))
                }),
                None => return false,
            },
        };
        let sent = match sent {
            Err(Refusal::Gone(_)) => return true,
            Err(Refusal::Failed(error)) => Err(error),
            Ok(sent) => Ok(sent),
        };
        let Some(mut call) = queue.pop(id) else { return false };
        match sent {
            Err(error) => call.fail(error, &mut queue.events),
            Ok((mut locked, id)) => {
                let mut is_abandoned = false;
                if let Some((completions, _)) = &call.target {
                    let waker = completions.set_location(Location::Sent(locked.connection.id, id));
                    queue.events.extend(waker.map(CallEvent::Wake));
                    is_abandoned = completions.is_abandoned();
                }
                let traced =
                    self.open_call(&mut locked, id, (&mut call.job, &call.route), call.target);
                if is_abandoned {
                    locked.leave_unattended(id);
                }
                drop(locked);
                self.record_call(traced);
            }
        }
        true
    }

    /// Follows every change of the queue.
    pub(super) fn settle_queue(&self, state: &mut State, effects: &mut Effects) {
        let has_lines = state.queue.has_lines();
        self.scheduler.has_lines.store(has_lines, Relaxed);
        self.scheduler.is_waiting.store(has_lines || !state.lines.is_empty(), Relaxed);
        state.queue.events.drain(..).for_each(|event| effects.add(event));
        if let Some(time) = state.queue.next_time()
            && state.next_service.is_none_or(|next| time < next)
        {
            state.next_service = Some(time);
            self.local.wake_service_thread();
        }
        if has_lines && self.scheduler.pace.load(Relaxed) == Pace::Never as u8 {
            self.quicken_ticks(Pace::Slow);
        }
    }

    /// Whether any call of this process has not ended. Frames that have come must have been read.
    pub fn has_open_calls(&self, counts: impl Fn(&Connection) -> bool) -> bool {
        // Under this lock no job can leave the queue, so none that moves is missed.
        let state = self.scheduler();
        let is_busy = |it: &Arc<Connection>| counts(it) && it.lock().has_open_calls();
        !state.queue.is_empty() || self.connections().iter().any(is_busy)
    }
}

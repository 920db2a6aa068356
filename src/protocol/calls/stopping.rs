//! Takes jobs back, and stops those that are cancelled or out of time.
//!
//! Both begin with a revocation, and a look at the worker's records. A job that has neither a record
//! nor a reply will never start, so it is settled at once, even if the worker is stopped. A running
//! job is told to stop. If it still has its record when the grace ends, the worker is killed.
//!
//! Whatever the peer does, the caller of a stopped job gets its error soon after the grace. The call
//! then stays open without that caller, so that the kill still happens.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::state::{Calls, KillOrder, StatusRequest, Transmit};
use crate::base::{Error, ErrorKind, WorkerId};
use crate::protocol::call::{Call, CallEvent, Route, Stop};
use crate::protocol::call_table::OpenCall;
use crate::protocol::completions::{CallId, Completions};
use crate::protocol::frames::flag;
use crate::protocol::member::Selection;
use crate::protocol::time_limits::Timer;
use crate::task::EncodedJob;

/// How long the caller of a stopped job waits for a bridge to send the worker's records.
const STATUS_TIMEOUT: Duration = Duration::from_millis(300);
/// How long it waits for a kill that has been ordered. The leader, who does it, may be stopped.
const KILL_TIMEOUT: Duration = Duration::from_secs(3);
/// How often a kill is tried again while it would hit another job.
const KILL_RETRY: Duration = Duration::from_millis(20);
/// A healthy worker answers a ping within this time, also on a busy machine. No job is charged less.
const LEAST_SILENCE: Duration = Duration::from_millis(250);
/// After so much silence, pools prefer other workers.
const SUSPICIOUS_SILENCE: Duration = Duration::from_millis(50);

/// The answer to a status request. Every reply that the worker had sent by then has been handled.
#[derive(Default)]
pub(crate) struct Status {
    /// The calls that have records, each with the time that it has run, or `None` if it is paused,
    /// and whether it is suspended.
    pub running: Vec<(CallId, Option<Duration>, bool)>,
    pub is_kill_ordered: bool,
    /// The worker has been given every earlier revocation, and `running` lacks no record.
    pub is_complete: bool,
}

impl Calls {
    /// Tells a call to stop. Returns whether it was open, and not stopped yet.
    pub fn stop(&mut self, id: CallId, why: Stop, now: Instant) -> bool {
        let Some(open) = self.table.get(id).filter(|open| open.stop.is_none()) else {
            return false;
        };
        (open.stop, open.is_revoked) = (Some(why), true);
        self.limits.clear(id, |_| true);
        self.limits.set(id, Timer::Grace, now.checked_add(self.grace));
        self.revoke(id, true);
        self.request_status(None, now);
        true
    }

    /// Tells a job to stop whose caller has gone, as if by its death: nobody is killed for it.
    pub fn orphan(&mut self, id: CallId, now: Instant) {
        self.leave_unattended(id);
        self.revoke(id, true);
        self.request_status(None, now);
    }

    /// Asks for a job back, whether or not it is a pool's. If it has started, it goes on.
    pub fn withdraw(&mut self, id: CallId, now: Instant) {
        if self.table.get(id).is_some_and(|open| !std::mem::replace(&mut open.is_revoked, true)) {
            self.revoke(id, false);
            self.request_status(None, now);
        }
    }

    fn revoke(&mut self, call: CallId, cancels: bool) {
        self.revoked.push(call);
        self.transmits.push_back(Transmit::Revoke { call, cancels });
    }

    /// Asks for the `count` newest of the `chosen` pool jobs back. Those that have started stay.
    pub fn take_back(
        &mut self,
        (count, is_stall): (usize, bool),
        mut chosen: impl FnMut(&Call) -> bool,
        now: Instant,
    ) {
        if self.movable == 0 || count == 0 {
            return;
        }
        let ids = self.table.ids(|it| it.call.is_movable() && !it.is_revoked && chosen(&it.call));
        // Newest first, which is where a worker looks for them.
        for &id in ids.iter().rev().take(count) {
            if let Some(open) = self.table.get(id) {
                open.is_revoked = true;
                open.call.route.stalls = open.call.route.stalls.saturating_add(is_stall.into());
            }
            self.revoke(id, false);
        }
        if !ids.is_empty() {
            self.request_status(None, now);
        }
    }

    /// Takes back the jobs of a map that has been dropped, and leaves the others unattended.
    pub fn take_back_all_of(&mut self, completions: &Arc<Completions>, now: Instant) {
        for id in self.table.ids(|open| open.call.reports_to(completions)) {
            self.leave_unattended(id);
        }
        self.take_back((usize::MAX, false), |call| call.reports_to(completions), now);
    }

    /// Has the worker killed if it is still running `call`, which may be an item of a pipeline.
    pub fn kill_if_running(&mut self, call: CallId, why: Stop, task: &'static str, now: Instant) {
        self.request_status(Some(KillOrder { call, why, task }), now);
    }

    /// Asks for the worker's records. Returns how many requests are now unanswered.
    pub fn refresh_status(&mut self, now: Instant) -> usize {
        self.request_status(None, now);
        self.status_requests.len()
    }

    pub fn awaits_status(&self) -> bool {
        !self.status_requests.is_empty()
    }

    fn request_status(&mut self, kill: Option<KillOrder>, now: Instant) {
        let revoked = std::mem::take(&mut self.revoked);
        self.status_requests.push_back(StatusRequest { sent: now, kill, revoked });
        self.transmits.push_back(Transmit::StatusRequest { kill: kill.map(|it| it.call) });
    }

    pub fn on_status(&mut self, status: &Status, now: Instant) {
        let Some(request) = self.status_requests.pop_front() else { return };
        let record_of = |id| status.running.iter().find(|it| it.0 == id).map(|it| it.1);
        for id in request.revoked.into_iter().filter(|&id| record_of(id).is_none()) {
            // The worker must have let go of a `BufferMut` before another can be given it.
            let is_free = |call: &Call| !call.job.payload.is_exclusive();
            if status.is_complete && self.get(id).is_some_and(is_free) {
                (self.is_bypassed, self.is_heard) = (true, false);
                self.on_returned(id, &Stop::Cancel.error());
            }
        }
        for &(id, ran, is_suspended) in &status.running {
            // A job cannot stop while another has its thread, so its grace begins anew after that.
            let lacks_thread = ran.is_none() || is_suspended;
            if let Some(open) = self.table.get(id).filter(|open| open.stop.is_some())
                && std::mem::replace(&mut open.is_paused, lacks_thread)
                && !lacks_thread
            {
                self.limits.set(id, Timer::Grace, now.checked_add(self.grace));
            }
            let timeout = self.get(id).and_then(|call| call.job.options.timeout);
            let (Some(timeout), Some(ran)) = (timeout, ran) else { continue };
            match timeout.saturating_sub(ran) {
                Duration::ZERO => _ = self.stop(id, Stop::Timeout(timeout), now),
                left => now.checked_add(left).into_iter().for_each(|it| self.limits.poll_by(it)),
            }
        }
        if let Some(order) = request.kill {
            self.end_grace(order, status, record_of(order.call), now);
        }
    }

    fn end_grace(
        &mut self,
        KillOrder { call, why, task }: KillOrder,
        status: &Status,
        record: Option<Option<Duration>>,
        now: Instant,
    ) {
        if status.is_kill_ordered {
            let reason =
                format!("the worker was killed because `{task}` {}", why.error().message());
            self.events.push(CallEvent::Kill(Error::new(ErrorKind::WorkerDied, reason)));
            return self.limits.set(call, Timer::Release, Some(now + KILL_TIMEOUT));
        }
        match record {
            None if status.is_complete => self.end_with(call, why.error()),
            Some(_) if self.worker == WorkerId::LEADER => {
                let sequel = "but goes on running: that cannot be enforced in the leader";
                self.end_with(call, why.error_and(sequel));
            }
            _ if self.table.get(call).is_some() => {
                self.release(call, why.error().with_unknown_outcome(record.is_none()));
                self.limits.set(call, Timer::Grace, Some(now + KILL_RETRY));
            }
            _ => {}
        }
    }

    /// Gives the caller `error`, and keeps the call open for nobody.
    fn release(&mut self, id: CallId, error: Error) {
        self.limits.clear(id, |timer| timer == Timer::Release);
        self.leave_unattended(id);
        let Some(open) = self.table.get(id) else { return };
        let nobody = Arc::new(Completions::default());
        nobody.abandon();
        let mut job = EncodedJob::blank(open.call.job.task);
        job.options.timeout = open.call.job.options.timeout;
        let route =
            Route { pool: None, flags: open.call.route.flags & !flag::SAVED, ..open.call.route };
        let call = std::mem::replace(
            &mut open.call,
            Call { job, route, target: Some((nobody, 0)), obstacle: None },
        );
        self.fail(call, error);
    }

    /// Acts on what is due. Every frame that has come must have been handled.
    pub fn on_timer(&mut self, now: Instant) {
        if self.limits.take_poll(now) && self.limits.has_timeouts() {
            self.limits.schedule_poll(now);
            self.watch_for_silence(now);
            if !self.awaits_status() {
                self.request_status(None, now);
            }
        }
        while let Some((id, timer)) = self.limits.take_due(now) {
            let Some(open) = self.table.get(id) else { continue };
            let OpenCall { stop, is_paused, .. } = *open;
            let (timeout, task) = (open.call.job.options.timeout, open.call.job.task);
            match (timer, stop, timeout) {
                (Timer::Deadline, ..) => _ = self.stop(id, Stop::Deadline, now),
                (Timer::Silence, _, Some(timeout)) if !self.is_heard => {
                    self.stop(id, Stop::Timeout(timeout), now);
                }
                (Timer::Grace, Some(why), _) if is_paused => {
                    self.release(id, why.error());
                    self.limits.set(id, Timer::Grace, Some(now + KILL_RETRY));
                    if !self.awaits_status() {
                        self.request_status(None, now);
                    }
                }
                (Timer::Grace, Some(why), _) => {
                    self.kill_if_running(id, why, task.name(), now);
                    let asked = self.status_requests.front().map_or(now, |oldest| oldest.sent);
                    self.limits.set(id, Timer::Release, Some(asked + STATUS_TIMEOUT));
                }
                (Timer::Release, Some(why), _) => {
                    let error = why.error_and("and the worker does not answer");
                    self.release(id, error.with_unknown_outcome(true));
                }
                _ => {}
            }
        }
    }

    /// A worker that is busy still answers pings, and the jobs that wait for it are not charged. One
    /// that is stopped or out of reach does not, so its jobs' timeouts count from the ping.
    fn watch_for_silence(&mut self, now: Instant) {
        if std::mem::take(&mut self.is_heard) {
            self.is_bypassed = false;
            if self.pinged.take().is_some() && self.limits.has_timers() {
                for id in self.table.ids(|open| open.call.job.options.timeout.is_some()) {
                    self.limits.clear(id, |timer| timer == Timer::Silence);
                }
            }
            return;
        }
        let Some(pinged) = self.pinged else {
            self.pinged = Some(now);
            return self.transmits.push_back(Transmit::Ping);
        };
        for id in self.table.ids(|open| open.stop.is_none()) {
            let timeout = self.get(id).and_then(|call| call.job.options.timeout);
            if let Some(timeout) = timeout.filter(|_| !self.limits.has(id, Timer::Silence)) {
                // It may have been sent at any time since the last poll.
                let end = now.checked_add(timeout).map(|end| end.max(pinged + LEAST_SILENCE));
                self.limits.set(id, Timer::Silence, end);
            }
        }
    }

    /// Whether pools should avoid it, because it may be stopped.
    #[inline]
    pub fn is_unresponsive(&self) -> bool {
        self.is_bypassed && !self.is_heard
    }

    /// Whether it has left a ping unanswered for a while.
    pub fn is_silent(&self, now: Instant) -> bool {
        !self.is_heard && self.pinged.is_some_and(|pinged| now - pinged >= SUSPICIOUS_SILENCE)
    }

    /// Adjusts the window. Returns for how long the worker has finished no job, if it has a pool's.
    pub fn tick(&mut self, now: Instant) -> Option<Duration> {
        self.window.tick(self.movable > 0, now)
    }

    /// How many pool jobs it has, and how many of those cannot have started.
    pub fn pool_jobs(&self) -> (usize, usize) {
        (self.movable, self.len().saturating_sub(self.threads).min(self.movable))
    }

    /// The pools that its jobs are from.
    pub fn pools(&self) -> Vec<Selection> {
        let mut pools = Vec::new();
        for pool in self.table.calls().filter_map(|it| it.call.route.pool.as_ref()) {
            if !pools.contains(pool) {
                pools.push(pool.clone());
            }
        }
        pools
    }

    /// Whether a pool job has been opened since the last call.
    pub fn take_pool_activity(&mut self) -> bool {
        std::mem::take(&mut self.has_pool_activity)
    }
}

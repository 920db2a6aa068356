//! Opens calls, and gives each exactly one end.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ringleader_shm::frame::Payload;

use crate::base::{Error, WorkerId};
use crate::protocol::call::{Call, CallEvent, Route, Stop, Target};
use crate::protocol::call_table::{CallTable, OpenCall};
use crate::protocol::completions::{CallId, Completions};
use crate::protocol::frames::flag;
use crate::protocol::time_limits::{TimeLimits, Timer};
use crate::protocol::window::Window;
use crate::task::EncodedJob;

/// With so many calls open, frames come and go in runs.
const STREAM: usize = 32;

/// What must be sent to the peer, in this order.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Transmit {
    /// Asks for a job back. With `cancels`, one that has started is told to stop.
    Revoke {
        call: CallId,
        cancels: bool,
    },
    Ping,
    /// Asks for the worker's records, after ordering a kill for `kill` if that is running. Each
    /// gets one [`Calls::on_status`], in order.
    StatusRequest {
        kill: Option<CallId>,
    },
}

/// A job whose grace has ended. It may be an item of a pipeline, which is no call.
#[derive(Clone, Copy)]
pub(super) struct KillOrder {
    pub call: CallId,
    pub why: Stop,
    pub task: &'static str,
}

pub(super) struct StatusRequest {
    pub sent: Instant,
    pub kill: Option<KillOrder>,
    /// The calls whose revocations were sent before it.
    pub revoked: Vec<CallId>,
}

/// The calls of one depth.
#[derive(Clone, Copy, Default)]
pub(crate) struct Counts {
    pub open: usize,
    /// Those of them that a pool may move, and those that it could until they were suspended.
    pub movable: usize,
    suspended: usize,
}

pub(crate) struct Calls {
    pub(super) worker: WorkerId,
    pub(super) threads: usize,
    pub(super) grace: Duration,
    pub(super) table: CallTable,
    by_depth: Vec<Counts>,
    pub(super) movable: usize,
    unattended: usize,
    pub(super) window: Window,
    pub(super) limits: TimeLimits,
    /// The calls that have been revoked since the last status request.
    pub(super) revoked: Vec<CallId>,
    pub(super) status_requests: VecDeque<StatusRequest>,
    /// Whether the peer has given a sign of life since the last poll.
    pub is_heard: bool,
    /// When the peer was sent a ping that nothing has followed.
    pub(super) pinged: Option<Instant>,
    /// Jobs were taken back without the peer's help, and it has not been heard since.
    pub(super) is_bypassed: bool,
    /// Whether it has answered a job.
    pub has_answered: bool,
    pub(super) has_pool_activity: bool,
    pub transmits: VecDeque<Transmit>,
    pub events: Vec<CallEvent>,
}

impl Calls {
    pub fn new(worker: WorkerId, threads: usize, grace: Duration) -> Self {
        Self {
            worker,
            threads,
            grace,
            table: CallTable::default(),
            by_depth: vec![Counts::default()],
            movable: 0,
            unattended: 0,
            window: Window::new(threads),
            limits: TimeLimits::default(),
            revoked: Vec::new(),
            status_requests: VecDeque::new(),
            is_heard: false,
            pinged: None,
            is_bypassed: false,
            has_answered: false,
            has_pool_activity: false,
            transmits: VecDeque::new(),
            // With room, so that the first call that has a waker does not allocate.
            events: Vec::with_capacity(1),
        }
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.table.len()
    }

    #[inline]
    pub fn is_streaming(&self) -> bool {
        self.len() >= STREAM
    }

    #[inline]
    pub fn counts_at(&self, depth: u8) -> Counts {
        self.by_depth.get(usize::from(depth)).copied().unwrap_or_default()
    }

    pub fn has_method(&self) -> bool {
        self.table.calls().any(|it| it.call.job.task.is_method)
    }

    pub fn has_nested(&self) -> bool {
        self.by_depth.len() > 1
    }

    /// How many more pool jobs it should be sent. Each depth has a window to itself, because the
    /// shallower calls may wait for the deeper.
    #[inline]
    pub fn capacity(&self, depth: u8, queue_limit: usize) -> usize {
        let Counts { movable, suspended, .. } = self.counts_at(depth);
        self.window.size().min(queue_limit.saturating_sub(suspended)).saturating_sub(movable)
    }

    /// Whether the end of a call may change what pools think of the worker.
    #[inline(always)]
    pub fn concerns_pools(&self) -> bool {
        self.movable > 0
            || self.by_depth[0].suspended > 0
            || self.is_bypassed
            || self.window.is_stalled()
    }

    /// Whether replies must be read although no thread waits for them.
    pub fn has_unattended(&self) -> bool {
        self.unattended > 0
    }

    /// The id for a job that is about to be sent.
    #[inline(always)]
    pub fn next_id(&mut self) -> CallId {
        self.table.next_id()
    }

    /// Adds a call that has just been sent. Returns whether that has set a timer.
    #[inline(always)]
    pub fn open(
        &mut self,
        id: CallId,
        (job, route): (&mut EncodedJob, &Route),
        target: Option<Target>,
        now: impl FnOnce() -> Instant,
    ) -> bool {
        let call = self.table.insert(id, job.task);
        call.fill(job, route, target);
        let (depth, is_movable) = (usize::from(call.route.depth), usize::from(call.is_movable()));
        let (timeout, deadline) = (call.job.options.timeout, call.job.options.deadline());
        if depth >= self.by_depth.len() {
            self.by_depth.resize(depth + 1, Counts::default());
        }
        self.by_depth[depth].open += 1;
        self.by_depth[depth].movable += is_movable;
        self.movable += is_movable;
        self.has_pool_activity |= is_movable > 0;
        let needs_poll = timeout.is_some_and(|timeout| self.limits.add_timeout(timeout));
        let needs_timer = needs_poll || deadline.is_some();
        needs_timer.then(|| self.start_timing(id, deadline, now())).is_some()
    }

    #[cold]
    fn start_timing(&mut self, id: CallId, deadline: Option<Instant>, now: Instant) {
        self.limits.schedule_poll(now);
        self.limits.set(id, Timer::Deadline, deadline);
    }

    /// When [`Self::on_timer`] must next be called.
    pub fn next_time(&self) -> Option<Instant> {
        self.limits.next_time()
    }

    #[inline]
    pub fn get(&mut self, id: CallId) -> Option<&Call> {
        self.table.get(id).map(|open| &open.call)
    }

    /// Whether `id` is open, and reports to `completions`.
    pub fn is_for(&mut self, id: CallId, completions: &Arc<Completions>) -> bool {
        self.get(id).is_some_and(|call| call.reports_to(completions))
    }

    /// Says that nobody will wait for the call.
    pub fn leave_unattended(&mut self, id: CallId) {
        if let Some(open) = self.table.get(id) {
            self.unattended += usize::from(!std::mem::replace(&mut open.is_unattended, true));
        }
    }

    /// The job waits without a thread, so it takes no place in the window and cannot be taken back.
    pub fn on_suspended(&mut self, id: CallId) {
        if let Some(open) = self.table.get(id).filter(|open| open.call.is_movable()) {
            (open.call.route.flags, open.is_suspended) =
                (open.call.route.flags & !flag::MOVABLE, true);
            let counts = &mut self.by_depth[usize::from(open.call.route.depth)];
            counts.movable -= 1;
            counts.suspended += 1;
            self.movable -= 1;
            self.window.finished(self.movable);
        }
    }

    /// Removes a call, once `end` has had it and the list of events.
    #[inline(always)]
    fn close_with<R>(
        &mut self,
        id: CallId,
        end: impl FnOnce(&mut OpenCall, &mut Vec<CallEvent>) -> R,
    ) -> Option<R> {
        self.table.remove(
            id,
            #[inline(always)]
            |open| {
                let (depth, is_movable) =
                    (open.call.route.depth, usize::from(open.call.is_movable()));
                let counts = &mut self.by_depth[usize::from(depth)];
                counts.open -= 1;
                counts.movable -= is_movable;
                counts.suspended -= usize::from(open.is_suspended);
                self.movable -= is_movable;
                self.unattended -= usize::from(open.is_unattended);
                if let Some(timeout) = open.call.job.options.timeout {
                    self.limits.remove_timeout(timeout);
                }
                if self.limits.has_timers() {
                    self.limits.clear(id, |_| true);
                }
                end(open, &mut self.events)
            },
        )
    }

    /// Removes a call, and returns it with the reason why it was stopped.
    #[inline(never)]
    fn close(&mut self, id: CallId) -> Option<(Call, Option<Stop>)> {
        self.close_with(id, |open, _| {
            // It may be retried.
            open.call.route.flags |= if open.is_suspended { flag::MOVABLE } else { 0 };
            (open.call.take(), open.stop)
        })
    }

    /// Notes that a job has run, or that one which was never opened has.
    #[inline(always)]
    pub fn count_answer(&mut self) {
        (self.is_heard, self.has_answered) = (true, true);
        self.window.finished(self.len());
    }

    /// Whether the value of `id` may be given straight to its caller, with [`Self::forget`].
    #[inline(always)]
    pub fn is_plain(&mut self, id: CallId) -> bool {
        self.table.get(id).is_some_and(|it| it.stop.is_none() && it.call.job.options.rare.is_none())
    }

    #[inline(always)]
    pub fn forget(&mut self, id: CallId) -> Option<Arc<Completions>> {
        let target = self.close_with(id, |open, _| open.call.target.take());
        self.count_answer();
        Some(target??.0)
    }

    /// The worker has answered `id`. A reply to a call that is not open is late, and is ignored.
    #[inline(always)]
    pub fn on_value(&mut self, id: CallId, value: &mut Payload) {
        let worker = self.worker;
        // A reference has got the value already, and all who read it must see the same.
        let open = self.table.get(id).filter(|open| open.call.route.flags & flag::KEPT == 0);
        if let Some(why) = open.and_then(|open| open.stop) {
            return self.on_failure(id, why.error());
        }
        self.close_with(id, |open, events| open.call.succeed(worker, value, events));
        self.count_answer();
    }

    pub fn on_failure(&mut self, id: CallId, error: Error) {
        if let Some((call, stop)) = self.close(id) {
            self.fail(call, stop.map_or(error, Stop::error));
        }
        self.count_answer();
    }

    /// The job of `id` never started, and never will.
    pub fn on_returned(&mut self, id: CallId, why: &Error) {
        match self.close(id) {
            Some((call, Some(stop))) => self.fail_unstarted(call, stop.error()),
            Some((call, None)) if call.route.pool.is_some() => {
                self.events.push(CallEvent::Returned(Box::new(call), why.clone()));
            }
            Some((call, None)) => self.fail_unstarted(call, why.clone()),
            None => {}
        }
        if self.movable == 0 {
            self.window.forget_stall();
        }
    }

    /// The worker has returned `id` because too many results are unread.
    pub fn on_over_budget(&mut self, id: CallId) {
        match self.close(id) {
            Some((call, Some(stop))) => self.fail_unstarted(call, stop.error()),
            Some((call, None)) if call.is_cancelled() => self.fail(call, Stop::Cancel.error()),
            Some((call, None)) => call.defer(&mut self.events),
            None => {}
        }
    }

    /// Ends a call that may be running, with `error`.
    pub(super) fn end_with(&mut self, id: CallId, error: Error) {
        if let Some((call, _)) = self.close(id) {
            self.fail(call, error);
        }
    }

    #[cold]
    pub(super) fn fail(&mut self, call: Call, error: Error) {
        let error = error.in_task(call.job.task.name()).on_worker(self.worker);
        match call.job.has_retries() && call.route.pool.is_some() {
            true => self.events.push(CallEvent::Failed(Box::new(call), error)),
            false => call.fail_after_running(error, &mut self.events),
        }
    }

    /// There is nothing to be learned from saving it.
    fn fail_unstarted(&mut self, mut call: Call, error: Error) {
        if !call.job.has_retries() {
            call.route.flags &= !flag::SAVED;
        }
        self.fail(call, error);
    }

    /// The peer is gone. Those of its jobs that `may_have_run` fail, and the others are returned.
    pub fn on_death(&mut self, death: &Error, may_have_run: impl Fn(CallId) -> bool) {
        for id in self.table.ids(|_| true) {
            match self.table.get(id).and_then(|open| open.stop) {
                _ if !may_have_run(id) => self.on_returned(id, death),
                Some(why) if death.ended_worker() => self.end_with(id, why.error_after_kill(death)),
                Some(why) => self.end_with(id, why.error()),
                None => self.end_with(id, death.clone()),
            }
        }
        (self.limits, self.table) = Default::default();
        self.transmits.clear();
        self.status_requests.clear();
    }
}

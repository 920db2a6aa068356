//! Hands the peer's jobs to the executor threads, and sends their replies.
//!
//! A job has a record in shared memory from before it starts until its reply is in the ring. After
//! a death, its caller therefore knows that every other unanswered job never started.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use ringleader_shm::doorbell::Urgency;
use ringleader_shm::frame::{Frame, Header, INLINE_LIMIT, Payload};
use ringleader_shm::link::{Lane, Link, RunningJob};
use ringleader_shm::lock;
use ringleader_shm::sys::{kill_self, monotonic_nanos};
use ringleader_shm::wait::SpinWait;

use super::state::{Connection, Jobs, Locked};
use crate::base::{Error, ErrorKind, Result};
use crate::protocol::admission::{Admission, Choice};
use crate::protocol::ancestry::Ancestor;
use crate::protocol::call::CallEvent;
use crate::protocol::completions::CallId;
use crate::protocol::{RESULT_BUDGET, failure, flag, kind, reason};

/// How long a thread waits for a kill that has been ordered. A caller that dies never asks for it.
const KILL_TIMEOUT: Duration = Duration::from_secs(1);

/// How an attempt to take a job has ended.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Taken {
    Job,
    /// The job may have been revoked. Read the control lane, and then [`Locked::confirm_start`].
    Unconfirmed,
    /// There are only jobs that the waiting task does not let in.
    Refused,
    Nothing,
}

/// For a thread whose job has got a kill order. No other job may start on it.
#[cold]
fn await_kill() -> ! {
    loop {
        std::thread::sleep(KILL_TIMEOUT);
        kill_self();
    }
}

impl Connection {
    /// Whether it has sent a job that has not been looked at.
    #[inline]
    pub fn has_new_job(&self) -> bool {
        self.is_ready(Lane::Jobs) && !self.is_blocked.load(Relaxed)
    }

    /// Whether it may have a job of at least this depth.
    #[inline]
    pub fn may_have_job(&self, least_depth: u8) -> bool {
        (self.is_ready(Lane::Jobs) || self.queue_ceiling.load(Relaxed) > least_depth.into())
            && !self.is_blocked.load(Relaxed)
    }

    /// One of its calls to this process, as any member names it.
    pub fn call_from(&self, call: u64) -> Ancestor {
        Ancestor::new(self.id, self.local.id, CallId(call))
    }

    /// [Answers](Locked::answer) a job that no other is likely to follow.
    pub fn answer_now(&self, slot: usize, job: &Header, outcome: Result<&mut Payload>) {
        let mut locked = self.lock();
        locked.answer(slot, job, outcome);
        locked.end_batch();
    }

    /// Tells the peer that `job` starts now.
    #[inline(always)]
    pub fn record_start(&self, slot: usize, job: &Header) {
        let started = if job.flags & flag::TIMED == 0 { 0 } else { monotonic_nanos() };
        self.local.cancel_flags.set(slot, 0);
        if let Some(port) = self.port() {
            port.record_start(slot, RunningJob::new(job.call, started));
        }
    }

    /// Tells the peer that the job in `slot` is not running.
    #[inline]
    pub fn record_end(&self, slot: usize) {
        if self.port().is_some_and(|port| !port.record_end(slot)) {
            await_kill();
        }
    }

    /// Moves the record of a job that becomes a future from a thread's slot to its own.
    pub fn record_detachment(&self, from: usize, to: usize, call: u64) {
        // So that a revocation finds it in one slot or the other.
        let locked = self.lock();
        let flags = &self.local.cancel_flags;
        flags.set(to, if flags.is_set(from, call) { call } else { 0 });
        self.port().inspect(|port| port.copy_record(from, to));
        drop(locked);
        self.record_end(from);
    }

    /// Tells the peer whether the future in `slot` is without its thread from now on.
    pub fn record_suspension(&self, slot: usize, is_suspended: bool) {
        if self.port().is_some_and(|port| !port.record_suspension(slot, is_suspended)) {
            await_kill();
        }
    }

    /// Tells the peer that the job in `slot` is not to be charged, or killed for, from now on.
    pub fn record_pause(&self, slot: usize) {
        if self.port().is_some_and(|port| !port.record_pause(slot)) {
            await_kill();
        }
    }
}

impl Locked<'_> {
    /// Puts the next job in `job`, and gives it a record in `slot`.
    #[inline(always)]
    pub fn take_job(&mut self, slot: usize, only: Option<&Admission>, job: &mut Frame) -> Taken {
        while self.jobs.undelivered.is_empty() {
            if only.is_some() || !self.jobs.queued.is_empty() {
                match self.take_queued(slot, only) {
                    Ok(frame) => *job = frame,
                    Err(taken) => return taken,
                }
            } else if !self.receive_job(job) {
                break;
            } else if job.header.kind != kind::JOB || !self.jobs.revoked_early.is_empty() {
                self.queue_job(std::mem::take(job));
                continue;
            } else if slot > 0 && job.header.flags & flag::PINNED != 0 {
                self.queue_job(std::mem::take(job));
                self.connection.local.notify_executors();
                continue;
            }
            let Header { kind, call, flags, .. } = job.header;
            if kind != kind::JOB {
                self.on_marker(&job.header);
                continue;
            } else if self.connection.local.declines(flags) {
                self.return_job(job, reason::RETIRED);
                continue;
            } else if flags & flag::BUDGETED != 0 && self.jobs.unread_bytes >= RESULT_BUDGET as u64
            {
                self.return_job(job, reason::OVER_BUDGET);
                continue;
            }
            let connection = self.connection;
            let Some(link) = &mut self.link else { break };
            if flags & flag::STREAMED != 0 {
                link.read_ahead(Lane::Jobs);
            }
            connection.record_start(slot, &job.header);
            if !link.is_ready(Lane::Control) {
                return Taken::Job;
            }
            self.jobs.starting.push(call);
            return Taken::Unconfirmed;
        }
        Taken::Nothing
    }

    /// Whether a job that was [unconfirmed](Taken::Unconfirmed) may start. If not, it is returned.
    pub fn confirm_start(&mut self, slot: usize, job: &mut Frame) -> bool {
        let starting = self.jobs.starting.iter().position(|&call| call == job.header.call);
        let is_confirmed = starting.map(|at| self.jobs.starting.swap_remove(at)).is_some();
        if !is_confirmed {
            self.give_back(slot, job, reason::REVOKED);
        }
        is_confirmed
    }

    /// Returns a job that has a record, and has not started.
    pub fn give_back(&mut self, slot: usize, job: &mut Frame, reason: u16) {
        self.connection.record_end(slot);
        self.return_job(job, reason);
    }

    /// The two ways are kept apart, because a header that could come from either goes through memory.
    #[inline(always)]
    fn receive_job(&mut self, job: &mut Frame) -> bool {
        #[inline(never)]
        fn receive_any(locked: &mut Locked<'_>, job: &mut Frame) -> bool {
            locked.next_frame(Lane::Jobs, &mut job.payload).map(|it| job.header = it).is_some()
        }
        let line = self
            .link
            .as_mut()
            .and_then(|it| it.receive_line(Lane::Jobs, |_| true, &mut job.payload));
        line.map(|it| job.header = it).is_some() || receive_any(self, job)
    }

    #[inline(always)]
    pub(super) fn next_frame(&mut self, lane: Lane, payload: &mut Payload) -> Option<Header> {
        match self.link.as_mut()?.receive(lane, payload) {
            Ok(header) => header,
            Err(error) => {
                self.break_off(&error);
                None
            }
        }
    }

    /// Gives up on a peer whose frames can no longer be trusted.
    #[cold]
    pub(super) fn break_off(&mut self, why: &dyn std::fmt::Display) {
        let why =
            Error::new(ErrorKind::WorkerDied, format!("killed for breaking the protocol: {why}"));
        self.link = None;
        self.expect_kill(&why);
        self.calls.events.push(CallEvent::Kill(why));
        self.connection.local.wake_service_thread();
    }

    /// Acts on a frame that is in the jobs lane only to keep its place among the jobs.
    #[cold]
    fn on_marker(&mut self, header: &Header) {
        match header.kind {
            kind::BUDGET => {
                self.jobs.unread_bytes = self.jobs.unread_bytes.saturating_sub(header.call)
            }
            _ => self.connection.local.stop_executor(),
        }
    }

    fn take_queued(&mut self, slot: usize, only: Option<&Admission>) -> Result<Frame, Taken> {
        let choice = match only {
            None if slot == 0 => Choice::Start(0),
            None => {
                let is_free = |job: &Frame| job.header.flags & flag::PINNED == 0;
                if !self.jobs.queued.iter().any(is_free) {
                    self.queue_jobs();
                }
                self.jobs.queued.iter().position(is_free).map_or(Choice::Nothing, Choice::Start)
            }
            Some(only) => {
                self.queue_jobs();
                // A task that never ends must not keep budgeted jobs from starting above it.
                while let Some(marker) = self.pop_budget_marker() {
                    self.on_marker(&marker.header);
                }
                only.choose(self.connection.id, &self.jobs.queued)
            }
        };
        let job = match choice {
            Choice::Start(at) => self.jobs.queued.remove(at).ok_or(Taken::Nothing),
            Choice::Refused => Err(Taken::Refused),
            Choice::Nothing => Err(Taken::Nothing),
        };
        if job.is_err() || self.jobs.queued.is_empty() {
            self.measure_queue();
        }
        job
    }

    fn pop_budget_marker(&mut self) -> Option<Frame> {
        let has_budget = self.jobs.unread_bytes > 0;
        let at = self
            .jobs
            .queued
            .iter()
            .take_while(|_| has_budget)
            .position(|it| it.header.kind == kind::BUDGET)?;
        self.jobs.queued.remove(at)
    }

    fn measure_queue(&self) {
        let depths = self.jobs.queued.iter().map(|frame| u32::from(frame.header.depth) + 1);
        self.connection.queue_ceiling.store(depths.max().unwrap_or(0), Relaxed);
    }

    /// Moves all jobs from the ring to the private queue, where any thread can choose among them.
    pub fn queue_jobs(&mut self) {
        let (mut payload, before) = (Payload::default(), self.jobs.queued.len());
        while let Some(header) = self.next_frame(Lane::Jobs, &mut payload) {
            self.queue_job(Frame { header, payload: std::mem::take(&mut payload) });
        }
        if self.jobs.queued.len() > before {
            self.connection.local.notify_executors();
        }
    }

    #[inline(never)]
    fn queue_job(&mut self, mut job: Frame) {
        if job.header.kind == kind::ANCESTORS {
            let call = self.connection.call_from(job.header.call);
            return lock(&self.connection.local.ancestry).insert(call, &job.payload);
        } else if job.header.kind == kind::JOB && !self.jobs.revoked_early.is_empty() {
            // Ids rise, so the revocations of lower ones had merely come too late.
            self.jobs.revoked_early = self.jobs.revoked_early.split_off(&job.header.call);
            if self.jobs.revoked_early.remove(&job.header.call) {
                return self.return_job(&mut job, reason::REVOKED);
            }
        }
        self.connection.queue_ceiling.fetch_max(u32::from(job.header.depth) + 1, Relaxed);
        self.jobs.queued.push_back(job);
    }

    /// The jobs that have not started, for a task that wonders why its wait does not end.
    pub fn queued_jobs(&mut self) -> impl Iterator<Item = &Frame> {
        self.queue_jobs();
        self.jobs.queued.iter().filter(|job| job.header.kind == kind::JOB)
    }

    #[cold]
    fn return_job(&mut self, job: &mut Frame, reason: u16) {
        // Its buffers must be released before its caller can send them elsewhere.
        job.payload.clear();
        let header = Header {
            kind: kind::RETURNED,
            flags: reason,
            call: job.header.call,
            ..Header::default()
        };
        self.signal(Lane::Control, header, Urgency::Urgent);
    }

    pub(super) fn on_revocation(&mut self, header: &Header) {
        self.queue_jobs();
        self.jobs.starting.retain(|&call| call != header.call);
        let found = self
            .jobs
            .queued
            .iter()
            .rposition(|it| it.header.kind == kind::JOB && it.header.call == header.call);
        if let Some(mut job) = found.and_then(|at| self.jobs.queued.remove(at)) {
            if self.jobs.queued.is_empty() {
                self.measure_queue();
            }
            return self.return_job(&mut job, reason::REVOKED);
        }
        let revoked = CallId(header.call);
        if self.connection.is_remote() && !revoked.is_item() {
            self.jobs.revoked_early.insert(revoked.0);
        }
        if header.flags & flag::CANCEL != 0 {
            self.cancel_running(|call| {
                call == revoked || revoked == CallId::ANY_ITEM && call.is_item()
            });
        }
    }

    fn cancel_running(&self, chosen: impl Fn(CallId) -> bool) {
        let local = &self.connection.local;
        for (slot, call) in self.connection.port().into_iter().flat_map(|port| port.own_jobs()) {
            // The slot of a job that has been answered may be another's by now.
            if chosen(CallId(call)) && !self.jobs.undelivered.contains(&slot) {
                local.cancel_flags.set(slot, call);
                local.wakeups.wake_job(slot);
                local.notify_executors();
            }
        }
    }

    /// Drops the jobs of a peer that has ended, and tells those that are running to stop.
    pub(super) fn drop_jobs(&mut self) {
        self.queue_jobs();
        self.cancel_running(|_| true);
        self.jobs = Jobs::default();
        lock(&self.connection.local.ancestry).forget(self.connection.id);
        self.measure_queue();
    }

    /// Answers every job that has not started with `error`.
    #[cold]
    pub fn fail_queued_jobs(&mut self, error: &Error) {
        self.queue_jobs();
        for job in
            std::mem::take(&mut self.jobs.queued).iter().filter(|it| it.header.kind == kind::JOB)
        {
            self.send_failure(job.header.call, error, Urgency::Urgent);
        }
        self.measure_queue();
    }

    /// Answers `job`. It never waits: if the ring is full, the job keeps its record until the reply
    /// has gone, and only this peer's other jobs wait for that.
    #[inline(always)]
    pub fn answer(&mut self, slot: usize, job: &Header, outcome: Result<&mut Payload>) {
        if job.flags & flag::DETACHED != 0 {
            return;
        }
        // The end of such a job also ends its events.
        let urgency =
            if job.flags & flag::REPORTED != 0 { Urgency::Urgent } else { Urgency::Batchable };
        let sent = outcome.and_then(|value| {
            let mut reply = Header { kind: kind::VALUE, call: job.call, ..Header::default() };
            if job.flags & flag::BUDGETED != 0 {
                (reply.flags, reply.task) = (flag::BUDGETED, value.shared_len() as u64);
            }
            let sent = self.send(&reply, value, urgency);
            value.clear();
            sent.map_err(|error| error.during("cannot send its result"))?;
            self.jobs.unread_bytes += reply.task;
            Ok(())
        });
        if let Err(error) = sent {
            // The caller's process must act on these, whether or not a thread waits there.
            let needs_action = flag::REPORTED | flag::KEPT | flag::UNWANTED | flag::RETRIED;
            let urgency = if job.flags & needs_action != 0 { Urgency::Urgent } else { urgency };
            self.send_failure(job.call, &error, urgency);
        }
        if self.has_backlog() {
            self.connection.record_pause(slot);
            self.jobs.undelivered.push(slot);
            self.connection.is_blocked.store(true, Relaxed);
        } else {
            self.connection.record_end(slot);
        }
    }

    #[inline(never)]
    fn send_failure(&mut self, call: u64, error: &Error, urgency: Urgency) {
        let reply = Header { kind: kind::FAILURE, call, ..Header::default() };
        if let Some(text) = error.as_cause().filter(|text| text.len() <= INLINE_LIMIT) {
            let mut payload = Payload::default();
            payload.set_body(text.as_bytes());
            return drop(self.send(&Header { flags: flag::TEXT, ..reply }, &payload, urgency));
        }
        let _ = failure::send(error, |payload| self.send(&reply, &payload, urgency));
    }

    /// The replies that waited for room are in the ring now.
    pub(super) fn on_delivered(&mut self) {
        if !self.jobs.undelivered.is_empty() {
            let connection = self.connection;
            self.jobs.undelivered.drain(..).for_each(|slot| connection.record_end(slot));
            connection.is_blocked.store(false, Relaxed);
            connection.local.notify_executors();
        }
    }

    /// Wakes a caller that was left asleep until more replies would have come.
    #[inline]
    pub fn end_batch(&mut self) {
        if let Some(link) = &mut self.link {
            link.end_batch(Lane::Control);
        }
    }

    /// Replaces the `job` that has just been answered with this peer's next. If the caller is awake,
    /// it keeps the lock for a microsecond or two to see, unless the thread `is_wanted_elsewhere`.
    #[inline(always)]
    pub fn take_next_job(
        &mut self,
        slot: usize,
        job: &mut Frame,
        is_wanted_elsewhere: impl Fn() -> bool,
    ) -> Taken {
        if is_wanted_elsewhere() {
            self.end_batch();
            return Taken::Nothing;
        }
        let (connection, config) = (self.connection, &self.connection.local.config);
        let may_stay = job.header.flags & flag::STREAMED == 0 && config.threads == 1;
        let expects_job = |link: &Link| link.expects_answer(Lane::Jobs);
        if may_stay && self.link.as_ref().is_some_and(expects_job) || !connection.may_have_job(0) {
            self.end_batch();
            let Some(link) = self.link.as_mut().filter(|link| !link.has_wakes()) else {
                return Taken::Nothing;
            };
            let (mut spin, shares_cpu) =
                (SpinWait::new(config.wait_policy), connection.shares_cpu());
            link.ran_dry(Lane::Jobs, spin.may_poll(shares_cpu));
            let is_distracted = || link.is_ready(Lane::Control) || is_wanted_elsewhere();
            if !(may_stay && link.watch_for_answer(Lane::Jobs, &spin, shares_cpu, is_distracted)) {
                return Taken::Nothing;
            }
            spin.finish();
        }
        let taken = self.take_job(slot, None, job);
        if taken == Taken::Nothing {
            self.end_batch();
        }
        taken
    }

    /// Asks to be replaced, and returns movable jobs from now on.
    pub fn announce_retirement(&mut self) {
        if !self.connection.local.is_retiring.swap(true, Relaxed) {
            let header = Header { kind: kind::RETIRING, ..Header::default() };
            self.signal(Lane::Control, header, Urgency::Urgent);
        }
    }
}

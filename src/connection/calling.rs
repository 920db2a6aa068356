//! Sends jobs to the peer, and what the calls' state machine asks for.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use ringleader_shm::doorbell::Urgency;
use ringleader_shm::frame::{Header, Payload};
use ringleader_shm::link::{Lane, Link, RunningJob};
use ringleader_shm::lock;
use ringleader_shm::sys::monotonic_nanos;
use ringleader_shm::wait::{SpinWait, note_waking_peer};

use super::local::Local;
use super::state::{Locked, State};
use crate::base::{Error, WorkerId};
use crate::protocol::ancestry::Ancestor;
use crate::protocol::call::{Route, Stop, Target};
use crate::protocol::calls::{Calls, Status, Transmit};
use crate::protocol::completions::{CallId, Completions};
use crate::protocol::{flag, kind};
use crate::task::EncodedJob;

/// Why a job was not sent.
pub(crate) enum Refusal {
    /// The peer takes no more jobs.
    Gone(Error),
    /// Something is wrong with this job.
    Failed(Error),
}

impl From<Refusal> for Error {
    fn from((Refusal::Gone(error) | Refusal::Failed(error)): Refusal) -> Self {
        error
    }
}

#[inline(always)]
fn flags_of(job: &EncodedJob, route: &Route) -> u16 {
    let when = |condition: bool, flag| if condition { flag } else { 0 };
    let mut flags = route.flags
        | when(job.options.timeout.is_some(), flag::TIMED)
        | when(job.has_retries(), flag::RETRIED);
    if job.task.start.is_some() || job.options.rare.is_some() {
        let is_reported = job.options.rare.as_ref().is_some_and(|it| it.reporter.is_some());
        // One that prepares a thread keeps that to its end.
        flags |= when(job.task.start.is_some() && flags & flag::SETUP == 0, flag::PINNED)
            | when(is_reported, flag::REPORTED);
    }
    flags
}

#[inline(never)]
fn send_ancestors(link: &mut Link, local: &Local, job: CallId, parent: Ancestor) {
    let list = lock(&local.ancestry).list_for_child(parent);
    let header = Header { kind: kind::ANCESTORS, call: job.0, ..Header::default() };
    // Only an attachment can make a frame fail.
    let _ = link.send(Lane::Jobs, &header, &list, Urgency::Silent);
}

/// Each record, with the time that its job has run, and whether that is suspended.
pub(super) fn running_times(
    jobs: impl Iterator<Item = RunningJob>,
) -> Vec<(CallId, Option<Duration>, bool)> {
    let ran = |job: &RunningJob| match job.started {
        0 => Duration::ZERO,
        started => Duration::from_nanos(monotonic_nanos().saturating_sub(started)),
    };
    jobs.map(|job| (CallId(job.call), (!job.is_paused).then(|| ran(&job)), job.is_suspended))
        .collect()
}

impl Locked<'_> {
    /// Sends a job, whatever the queue's length. Before the lock is released, the call must be
    /// [opened](Self::open_call), or its value must have [come](Self::watch_for_value).
    #[inline(always)]
    pub fn send_job(&mut self, job: &EncodedJob, route: &Route) -> Result<CallId, Refusal> {
        if route.flags & flag::BUDGETED != 0 && self.budget_due > 0 {
            let call = std::mem::take(&mut self.budget_due);
            let header = Header { kind: kind::BUDGET, call, ..Header::default() };
            self.signal(Lane::Jobs, header, Urgency::Silent);
        }
        let (connection, task) = (self.connection, job.task.id());
        let is_refused = self.refusal.is_some() && !(job.task.is_method && self.takes_methods());
        let (State { link: Some(link), calls, is_first_call, .. }, false) =
            (&mut **self, is_refused)
        else {
            return Err(Refusal::Gone(self.refusal()));
        };
        let streamed = if calls.is_streaming() { flag::STREAMED } else { 0 };
        let (id, flags) = (calls.next_id(), flags_of(job, route) | streamed);
        let header = Header { kind: kind::JOB, flags, depth: route.depth, call: id.0, task };
        if route.depth > 1 {
            send_ancestors(link, &connection.local, id, route.parent(connection.local.id));
        }
        let urgency = if *is_first_call { Urgency::Urgent } else { Urgency::Prompt };
        if let Err(error) = link.send(Lane::Jobs, &header, &job.payload, urgency) {
            return Err(Refusal::Failed(Error::from(error).during("cannot send the job")));
        }
        *is_first_call = false;
        // At once, so that other threads choose other workers meanwhile.
        connection.load.store(calls.len() + 1, Relaxed);
        Ok(id)
    }

    /// A worker that has been recycled takes no more jobs, but stays for its actors.
    #[cold]
    pub fn takes_methods(&self) -> bool {
        self.end.is_none() && self.kill_reason.is_none()
    }

    #[inline(always)]
    pub fn open_call(
        &mut self,
        id: CallId,
        job: (&mut EncodedJob, &Route),
        target: Option<Target>,
    ) {
        if self.calls.open(id, job, target, Instant::now) {
            self.schedule_service();
        }
        if self.calls.concerns_pools() {
            self.publish_capacity();
        }
    }

    /// Says that nobody will wait for the call.
    pub fn leave_unattended(&mut self, id: CallId) {
        self.calls.leave_unattended(id);
        self.publish();
    }

    /// Follows [`Self::send_job`]. If no other call is open, it keeps the lock for the microsecond or
    /// two in which a quick value comes. Such a call never needs to be opened.
    #[inline(always)]
    pub fn watch_for_value(&mut self, id: CallId, into: &mut Payload) -> bool {
        if self.calls.len() > 0 {
            return false;
        } else if self.link.as_ref().is_some_and(Link::has_wakes) {
            note_waking_peer();
            return false;
        }
        let has_come = self.receive_value(id, true, into);
        if has_come {
            self.end_call(Calls::count_answer);
        }
        has_come
    }

    /// Takes the value of an open call, if that is the next frame. With `may_watch`, the only open
    /// call's value is given a moment to come. Returns the call's completion queue, which gets nothing.
    #[inline(always)]
    pub fn take_value(
        &mut self,
        id: CallId,
        may_watch: bool,
        into: &mut Payload,
    ) -> Option<Arc<Completions>> {
        let may_watch = may_watch && self.calls.len() == 1;
        if self.has_observers()
            || !self.calls.is_plain(id)
            || !self.receive_value(id, may_watch, into)
        {
            return None;
        }
        self.end_call(
            #[inline(always)]
            |calls| calls.forget(id),
        )
    }

    #[inline(always)]
    fn end_call<R>(&mut self, end: impl FnOnce(&mut Calls) -> R) -> R {
        let concerned_pools = self.calls.concerns_pools();
        let result = end(&mut self.calls);
        self.publish_load();
        if concerned_pools {
            self.publish_capacity();
        }
        result
    }

    /// It reads no further than that one frame: the next line is likely to be in the peer's cache.
    #[inline(always)]
    fn receive_value(&mut self, id: CallId, may_watch: bool, into: &mut Payload) -> bool {
        let connection = self.connection;
        // A frame that came before it may not have had its effect yet.
        let State { link: Some(link), calls, is_dispatching: false, .. } = &mut **self else {
            return false;
        };
        let mut spin = SpinWait::new(connection.local.config.wait_policy);
        if calls.is_streaming() {
            link.read_ahead(Lane::Control);
        } else if may_watch
            && !link.watch_for_answer(Lane::Control, &spin, connection.shares_cpu(), || false)
        {
            return false;
        }
        let is_it = |reply: &Header| reply.call == id.0 && reply.kind == kind::VALUE;
        let has_come = link.receive_line(Lane::Control, is_it, into).is_some();
        if has_come && may_watch {
            spin.finish();
        }
        has_come
    }

    /// Tells work that has a record as `call`, and is no call of this process, to stop.
    pub fn cancel_item(&mut self, call: CallId) {
        self.send_revocation(call, true);
    }

    fn send_revocation(&mut self, call: CallId, cancels: bool) {
        let flags = if cancels { flag::CANCEL } else { 0 };
        let header = Header { kind: kind::REVOKE, flags, call: call.0, ..Header::default() };
        self.signal(Lane::Control, header, Urgency::Urgent);
    }

    /// Sends what the calls have asked for.
    #[cold]
    pub(super) fn transmit(&mut self) {
        while let Some(transmit) = self.calls.transmits.pop_front() {
            match transmit {
                Transmit::Revoke { call, cancels } => {
                    match self.link.as_mut().is_some_and(|link| link.withdraw(call.0)) {
                        true => self.calls.on_returned(call, &Stop::Cancel.error()),
                        false => self.send_revocation(call, cancels),
                    }
                }
                Transmit::Ping => {
                    let header = Header { kind: kind::PING, ..Header::default() };
                    self.signal(Lane::Control, header, Urgency::Urgent);
                }
                Transmit::StatusRequest { kill } => {
                    self.request_status(kill.filter(|_| self.connection.id != WorkerId::LEADER));
                }
            }
        }
    }

    /// The records of a peer on another host come from its bridge, once that has all earlier frames.
    fn request_status(&mut self, kill: Option<CallId>) {
        if self.connection.is_remote() {
            let call = kill.map_or(0, |call| call.0);
            let header = Header { kind: kind::STATUS_REQUEST, call, ..Header::default() };
            return self.signal(Lane::Control, header, Urgency::Prompt);
        }
        let port = self.connection.port();
        let status = Status {
            is_kill_ordered: kill.zip(port).is_some_and(|(call, port)| port.order_kill(call.0)),
            running: running_times(self.connection.running_jobs().into_iter()),
            is_complete: self.link.is_some() && !self.has_backlog(),
        };
        self.statuses.push_back(status);
    }

    /// The service thread's turn begins. It must then read the frames, and call [`Self::on_timer`].
    pub fn begin_service(&mut self, now: Instant) {
        self.next_service = Some(now);
        self.renew_watch();
        self.link.iter_mut().for_each(Link::exchange_files);
    }

    /// Acts on the calls' timers. Returns whether any was due, so that the frames must be read again.
    pub fn on_timer(&mut self, now: Instant) -> bool {
        if self.calls.next_time().is_none_or(|time| now < time) {
            self.next_service = self.calls.next_time();
            return false;
        }
        let transfers = self.connection.port().map_or(0, |port| port.transfers());
        self.calls.is_heard |= std::mem::replace(&mut self.transfers_seen, transfers) != transfers;
        self.calls.on_timer(now);
        true
    }

    /// When the service thread must next come.
    pub fn next_service(&self) -> Option<Instant> {
        self.next_service
    }
}

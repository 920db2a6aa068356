//! Hands a peer's jobs to the executor threads, and sends their replies.
//!
//! A job is noted in shared memory from before it starts until its reply is in the ring. After a
//! death, the supervisor therefore knows that every other unanswered job never started.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use ringleader_shm::doorbell::Urgency;
use ringleader_shm::frame::{Frame, Header, Payload};
use ringleader_shm::link::{Lane, Link, Note};
use ringleader_shm::sys::{kill_self, monotonic_nanos};
use ringleader_shm::wait::Vigil;

use super::Peer;
use super::calls::CallId;
use super::conditions::Room;
use super::nesting::Admission;
use super::session::Session;
use crate::protocol::{failure, flag, kind};
use crate::{Error, Result};

/// How long a condemned worker waits for its kill, which a caller that has died never asks for.
const REPRIEVE: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Inbound {
    /// Frames taken out of the jobs lane early, to revoke one of them or to reach a deeper one.
    queued: VecDeque<Frame>,
    /// The call that was taken last, until it starts or is revoked. It is set only under the lock.
    about_to_start: Option<u64>,
}

impl Peer {
    /// Whether it may have a job of at least this depth.
    #[inline]
    pub(super) fn may_have_job(&self, least_depth: u16) -> bool {
        self.is_ready(Lane::Jobs) || self.queue_ceiling.load(Relaxed) > least_depth.into()
    }

    /// Tells the peer that `job` starts now.
    #[inline(always)]
    pub fn note_start(&self, slot: usize, job: &Header) {
        let started = if job.flags & flag::TIMED == 0 { 0 } else { monotonic_nanos() };
        self.node.intake.cancelled[slot].store(0, Relaxed);
        if let Some(port) = self.port.get() {
            port.post_note(slot, Note { call: job.call, started });
        }
    }

    /// Tells the peer that the job in `slot` can no longer time out.
    pub fn stop_clock(&self, slot: usize) {
        self.port.get().into_iter().for_each(|port| port.stop_clock(slot));
    }

    /// Tells the peer that the job in `slot` is not running. If the peer is having this process
    /// killed for that job, it does not return, so that no other job can start.
    #[inline]
    pub fn note_end(&self, slot: usize) {
        if self.port.get().is_some_and(|port| !port.clear_note(slot)) {
            await_kill();
        }
    }

    /// Answers `job`, and replaces it with this peer's next. False if there is none. If the caller
    /// is awake, it keeps the lock for a microsecond or two to see, unless `is_wanted_elsewhere`.
    #[inline(always)]
    pub fn answer_and_take(
        self: &Arc<Self>,
        slot: usize,
        job: &mut Frame,
        outcome: Result<&mut Payload>,
        is_wanted_elsewhere: impl Fn() -> bool,
    ) -> bool {
        let mut session = self.answer_and_lock(slot, &job.header, outcome);
        if is_wanted_elsewhere() {
            session.end_batch();
            return false;
        }
        let may_stay = job.header.flags & flag::STREAMED == 0 && self.node.rules.threads == 1;
        let expects_job = |link: &Link| link.expects_answer(Lane::Jobs);
        if may_stay && session.state.link.as_ref().is_some_and(expects_job) || !self.may_have_job(0)
        {
            session.end_batch();
            let Some(link) = session.state.link.as_mut().filter(|link| !link.has_due()) else {
                return false;
            };
            let (mut vigil, crowded) = (Vigil::new(self.node.rules.wait_policy), self.shares_cpu());
            link.ran_dry(Lane::Jobs, vigil.may_poll(crowded));
            let is_distracted = || link.is_ready(Lane::Express) || is_wanted_elsewhere();
            if !(may_stay && link.watch_for_answer(Lane::Jobs, &vigil, crowded, is_distracted)) {
                return false;
            }
            vigil.finish();
        }
        let has_next = session.take_job(slot, None, job);
        if !has_next {
            session.end_batch();
        }
        has_next
    }

    /// Answers `job`, and takes no other.
    pub fn answer(self: &Arc<Self>, slot: usize, job: &Frame, outcome: Result<&mut Payload>) {
        self.answer_and_lock(slot, &job.header, outcome).end_batch();
    }

    /// Gives back a job whose arguments this worker has no descriptor for.
    #[cold]
    pub fn return_unreadable(&self, slot: usize, job: &mut Frame) {
        self.note_end(slot);
        self.lock().return_job(job, flag::RETIRED | flag::NO_DESCRIPTORS);
    }

    /// Like [`Self::answer`], but never waits. The job stays noted until [`Self::end_if_sent`].
    #[cfg(feature = "bridge")]
    pub fn post_answer(&self, job: &Frame, outcome: Result<&mut Payload>) {
        self.reply_and_lock(&job.header, outcome).end_batch();
    }

    /// False while the answer waits for room.
    #[cfg(feature = "bridge")]
    pub fn end_if_sent(&self, slot: usize) -> bool {
        let is_sent = !self.lock().has_backlog();
        is_sent.then(|| self.note_end(slot)).is_some()
    }

    #[inline(always)]
    fn answer_and_lock(
        self: &Arc<Self>,
        slot: usize,
        job: &Header,
        outcome: Result<&mut Payload>,
    ) -> Session<'_> {
        let mut session = self.reply_and_lock(job, outcome);
        if session.has_backlog() {
            drop(session);
            self.wait_until_sent();
            session = self.lock();
        }
        self.note_end(slot);
        session
    }

    #[inline(always)]
    fn reply_and_lock(&self, job: &Header, outcome: Result<&mut Payload>) -> Session<'_> {
        let mut session = self.lock();
        // Such a job's end also ends its events, or its hold on a reference.
        let is_urgent = job.flags & (flag::REPORTED | flag::KEPT) != 0;
        let urgency = if is_urgent { Urgency::Urgent } else { Urgency::Batchable };
        let reply = Header { kind: kind::VALUE, call: job.call, ..Header::default() };
        let sent = outcome.and_then(|payload| {
            let sent = session.send(&reply, payload, urgency);
            payload.clear();
            sent.map_err(|error| error.during("cannot send its result"))
        });
        if let Err(error) = sent {
            drop(session);
            self.send_failure(job.call, &error);
            session = self.lock();
        }
        session
    }

    #[cold]
    fn send_failure(&self, call: u64, error: &Error) {
        let reply = Header { kind: kind::FAILURE, call, ..Header::default() };
        let send = |payload| self.lock().send(&reply, &payload, Urgency::Urgent);
        let _ = send(failure::encode(error)).or_else(|_| send(failure::encode_short(error)));
    }

    /// Answers every job that has not started with `error`. It never waits.
    #[cold]
    pub(super) fn fail_queued_jobs(&self, error: &Error) {
        let mut session = self.lock();
        session.queue_jobs();
        let jobs = std::mem::take(&mut session.state.inbound.queued);
        session.measure_queue();
        drop(session);
        jobs.into_iter().map(|job| job.header.call).for_each(|call| self.send_failure(call, error));
    }

    /// Sends a frame about a running job.
    pub fn notify(self: &Arc<Self>, header: &Header, payload: &Payload) -> Result<()> {
        self.lock().send(header, payload, Urgency::Urgent)?;
        self.wait_until_sent();
        Ok(())
    }

    /// Waits until nothing that was sent could be lost with this process.
    pub fn wait_until_sent(self: &Arc<Self>) {
        if self.lock().has_backlog() {
            self.node.wait_alone(Room::in_ring(self), None);
        }
    }

    /// Asks to be replaced, and returns movable jobs from now on.
    pub fn announce_retirement(&self) {
        let mut session = self.lock();
        if !self.node.intake.is_retiring.swap(true, Relaxed) {
            let header = Header { kind: kind::RETIRING, ..Header::default() };
            session.signal(Lane::Express, header, Urgency::Urgent);
        }
    }
}

#[cold]
fn await_kill() -> ! {
    loop {
        std::thread::sleep(REPRIEVE);
        kill_self();
    }
}

impl Session<'_> {
    #[inline]
    fn end_batch(&mut self) {
        if let Some(link) = &mut self.state.link {
            link.end_batch(Lane::Express);
        }
    }

    /// Puts the next job in `job`, and notes it in `slot`. False if there is none.
    #[inline(always)]
    pub(super) fn take_job(
        &mut self,
        slot: usize,
        only: Option<Admission>,
        job: &mut Frame,
    ) -> bool {
        loop {
            if only.is_some() || !self.state.inbound.queued.is_empty() {
                let Some(frame) = self.take_queued(only) else { return false };
                *job = frame;
            } else if !self.receive_job(job) {
                return false;
            }
            let Header { kind, call, flags, .. } = job.header;
            if kind != kind::JOB {
                self.later.then(|peer| peer.node.stop_executor());
                continue;
            }
            if flags & flag::STREAMED != 0
                && let Some(link) = &mut self.state.link
            {
                link.read_ahead(Lane::Jobs);
            }
            self.peer.note_start(slot, &job.header);
            let is_declined = self.peer.node.intake.declines(flags);
            if !(is_declined || self.is_ready(Lane::Express) && self.is_revoked(call)) {
                return true;
            }
            self.peer.note_end(slot);
            self.return_job(job, if is_declined { flag::RETIRED } else { 0 });
        }
    }

    /// The two ways are kept apart, because a header that could come from either goes through memory.
    #[inline(always)]
    fn receive_job(&mut self, job: &mut Frame) -> bool {
        #[inline(never)]
        fn receive_any(session: &mut Session<'_>, job: &mut Frame) -> bool {
            session.receive(Lane::Jobs, &mut job.payload).map(|it| job.header = it).is_some()
        }
        let line = self
            .state
            .link
            .as_mut()
            .and_then(|it| it.receive_line(Lane::Jobs, |_| true, &mut job.payload));
        line.map(|it| job.header = it).is_some() || receive_any(self, job)
    }

    /// A job that was revoked before this point never runs.
    fn is_revoked(&mut self, call: u64) -> bool {
        self.state.inbound.about_to_start = Some(call);
        self.pump();
        self.state.inbound.about_to_start.take().is_none()
    }

    fn take_queued(&mut self, only: Option<Admission>) -> Option<Frame> {
        if only.is_some() {
            self.queue_jobs();
        }
        let queued = &mut self.state.inbound.queued;
        let at = only.map_or(Some(0), |only| only.choose(queued));
        let job = at.and_then(|at| queued.remove(at));
        if job.is_none() || queued.is_empty() {
            self.measure_queue();
        }
        job
    }

    fn measure_queue(&self) {
        let depths =
            self.state.inbound.queued.iter().map(|frame| u32::from(frame.header.depth) + 1);
        self.peer.queue_ceiling.store(depths.max().unwrap_or(0), Relaxed);
    }

    /// Moves all jobs from the ring to the private queue, where any thread can choose among them.
    pub(super) fn queue_jobs(&mut self) {
        let (mut payload, before) = (Payload::default(), self.state.inbound.queued.len());
        while let Some(header) = self.receive(Lane::Jobs, &mut payload) {
            self.peer.queue_ceiling.fetch_max(u32::from(header.depth) + 1, Relaxed);
            let payload = std::mem::take(&mut payload);
            self.state.inbound.queued.push_back(Frame { header, payload });
        }
        if self.state.inbound.queued.len() > before {
            self.later.wake(self.peer.node.intake.stir());
            if !self.peer.node.intake.has_executor.load(Relaxed) {
                self.later.then(|peer| peer.node.need_executor());
            }
        }
    }

    /// Drops the jobs of a peer that has ended, and tells those that are running to stop.
    pub(super) fn drop_inbound(&mut self) {
        self.queue_jobs();
        self.state.inbound = Inbound::default();
        self.measure_queue();
        for (slot, call) in self.peer.port.get().into_iter().flat_map(|port| port.own_notes()) {
            self.peer.node.intake.cancelled[slot].store(call, Relaxed);
        }
    }

    #[cold]
    fn return_job(&mut self, job: &mut Frame, flags: u8) {
        // Its buffers must be released before its caller can send them elsewhere.
        job.payload.clear();
        let header =
            Header { kind: kind::RETURNED, flags, call: job.header.call, ..Header::default() };
        self.signal(Lane::Express, header, Urgency::Urgent);
    }

    pub(super) fn revoke_inbound(&mut self, header: &Header) {
        self.queue_jobs();
        self.state.inbound.about_to_start.take_if(|call| *call == header.call);
        let queued = &mut self.state.inbound.queued;
        let found = queued.iter().rposition(|frame| frame.header.call == header.call);
        if let Some(mut job) = found.and_then(|at| queued.remove(at)) {
            if queued.is_empty() {
                self.measure_queue();
            }
            self.return_job(&mut job, 0);
        } else if header.flags & flag::CANCEL != 0
            && let Some(port) = self.peer.port.get()
            && let Some((slot, call)) = port.own_notes().find(|&(_, call)| {
                call == header.call
                    || CallId(header.call) == CallId::ANY_ITEM && CallId(call).is_item()
            })
        {
            self.peer.node.intake.cancelled[slot].store(call, Relaxed);
        }
    }
}

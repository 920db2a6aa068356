//! Hands a peer's jobs to the executor threads, and sends their replies.
//!
//! A job is noted in shared memory from before it starts until its reply is in the ring. After a
//! death, the supervisor therefore knows that every other unanswered job never started.

use std::collections::VecDeque;
use std::slice;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Waker;

use ringleader_shm::doorbell::Urgency;
use ringleader_shm::frame::{Frame, Header, Payload};
use ringleader_shm::link::{Lane, Note};
use ringleader_shm::sys::monotonic_nanos;

use super::conditions::{Lookout, Room};
use super::session::Session;
use super::{Condition, Peer};
use crate::protocol::{failure, flag, kind};
use crate::{Error, Result};

/// What an executor thread does next.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Work {
    /// The job that has been put in its frame.
    Job,
    Stop,
}

#[derive(Default)]
pub(super) struct Inbound {
    /// Frames taken out of the jobs lane early, so that one of them could be revoked.
    queued: VecDeque<Frame>,
    /// The call that was taken last, until it starts or is revoked. It is set only under the lock.
    about_to_start: Option<u64>,
    is_retiring: bool,
    is_stopped: bool,
}

impl Peer {
    /// Waits for work for thread number `executor`. Only one thread may wait at a time.
    #[inline]
    pub fn next_work(self: &Arc<Self>, executor: usize, job: &mut Frame) -> Work {
        self.node.wait_for(NextWork(Lookout::new(self), executor, job))
    }

    /// Tells the supervisor that `job` starts now.
    #[inline]
    pub fn note_start(&self, executor: usize, job: &Header) {
        let started = if job.flags & flag::TIMED == 0 { 0 } else { monotonic_nanos() };
        self.port.post_note(executor, Note { call: job.call, started });
    }

    /// Tells the supervisor that the job which was just taken is not running after all.
    /// False if the supervisor is killing the worker for it, so that no other job may start.
    pub fn put_aside(&self, executor: usize) -> bool {
        self.port.clear_note(executor)
    }

    /// Answers `job`, and replaces it with the next if there is one.
    #[inline]
    pub fn answer(
        self: &Arc<Self>,
        executor: usize,
        job: &mut Frame,
        outcome: Result<&mut Payload>,
    ) -> Option<Work> {
        let mut session = self.answer_and_lock(executor, &job.header, outcome);
        session.take_work(executor, job)
    }

    /// Answers `job`, and takes no other.
    pub fn answer_only(
        self: &Arc<Self>,
        executor: usize,
        job: &Frame,
        outcome: Result<&mut Payload>,
    ) {
        self.answer_and_lock(executor, &job.header, outcome).end_batch();
    }

    #[inline(always)]
    fn answer_and_lock(
        self: &Arc<Self>,
        executor: usize,
        job: &Header,
        outcome: Result<&mut Payload>,
    ) -> Session<'_> {
        let mut session = self.lock();
        // The end of a reported job ends its events, which someone may be waiting for.
        let urgency =
            if job.flags & flag::REPORTED == 0 { Urgency::Batchable } else { Urgency::Urgent };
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
        if session.state.link.as_ref().is_some_and(|link| link.has_backlog(Lane::Express)) {
            drop(session);
            self.wait_until_sent();
            session = self.lock();
        }
        if !self.port.clear_note(executor) {
            drop(session);
            // Our supervisor is killing us.
            loop {
                std::thread::park();
            }
        }
        session
    }

    #[cold]
    fn send_failure(&self, call: u64, error: &Error) {
        let reply = Header { kind: kind::FAILURE, call, ..Header::default() };
        let send = |payload| self.lock().send(&reply, &payload, Urgency::Urgent);
        let _ = send(failure::encode(error)).or_else(|_| send(failure::encode_short(error)));
    }

    /// Sends a frame about a running job.
    pub fn notify(self: &Arc<Self>, header: &Header, payload: &Payload) -> Result<()> {
        self.lock().send(header, payload, Urgency::Urgent)?;
        self.wait_until_sent();
        Ok(())
    }

    /// Waits until nothing that was sent could be lost with this process.
    pub fn wait_until_sent(self: &Arc<Self>) {
        self.node.wait_for(Room::in_ring(self));
    }

    /// Whether the caller has told `call`, on thread number `executor`, to stop.
    #[inline]
    pub fn is_cancelled(&self, executor: usize, call: u64) -> bool {
        self.cancelled[executor].load(Relaxed) == call
    }

    /// Asks to be replaced, and returns movable jobs from now on.
    pub fn announce_retirement(&self) {
        let mut session = self.lock();
        if !std::mem::replace(&mut session.state.inbound.is_retiring, true) {
            let header = Header { kind: kind::RETIRING, ..Header::default() };
            session.signal(Lane::Express, header, Urgency::Urgent);
        }
    }
}

impl Session<'_> {
    #[inline(always)]
    fn send(&mut self, header: &Header, payload: &Payload, urgency: Urgency) -> Result<()> {
        let Some(link) = &mut self.state.link else { return Ok(()) };
        Ok(link.send(Lane::Express, header, payload, urgency)?)
    }

    #[inline]
    fn end_batch(&mut self) {
        if let Some(link) = &mut self.state.link {
            link.end_batch(Lane::Express);
        }
    }

    #[inline(always)]
    fn take_work(&mut self, executor: usize, job: &mut Frame) -> Option<Work> {
        loop {
            if !self.state.inbound.queued.is_empty() {
                *job = self.state.inbound.queued.pop_front()?;
            } else if let Some(header) = self.receive(Lane::Jobs, &mut job.payload) {
                job.header = header;
            } else {
                self.end_batch();
                self.pump();
                let is_over = self.state.inbound.is_stopped || self.state.link.is_none();
                match self.state.inbound.queued.is_empty() {
                    true => return is_over.then_some(Work::Stop),
                    false => continue,
                }
            }
            let Header { kind, call, flags, .. } = job.header;
            if kind != kind::JOB {
                self.state.inbound.is_stopped = true;
                self.stir();
                continue;
            }
            if flags & flag::STREAMED != 0
                && let Some(link) = &self.state.link
            {
                link.read_ahead(Lane::Jobs);
            }
            self.peer.note_start(executor, &job.header);
            // A job that was revoked before this point never runs.
            self.state.inbound.about_to_start = Some(call);
            self.pump();
            let is_revoked = self.state.inbound.about_to_start.take().is_none();
            let must_move = self.state.inbound.is_retiring && flags & flag::MOVABLE != 0;
            if !(must_move || is_revoked) {
                return Some(Work::Job);
            }
            if !self.peer.put_aside(executor) {
                return Some(Work::Stop);
            }
            self.return_job(job);
        }
    }

    #[cold]
    fn return_job(&mut self, job: &mut Frame) {
        // Its buffers must be released before its caller can send them elsewhere.
        job.payload.clear();
        let header = Header { kind: kind::RETURNED, call: job.header.call, ..Header::default() };
        self.signal(Lane::Express, header, Urgency::Urgent);
    }

    pub(super) fn revoke_inbound(&mut self, header: &Header) {
        let mut payload = Payload::default();
        while let Some(header) = self.receive(Lane::Jobs, &mut payload) {
            let payload = std::mem::take(&mut payload);
            self.state.inbound.queued.push_back(Frame { header, payload });
        }
        self.stir();
        self.state.inbound.about_to_start.take_if(|call| *call == header.call);
        let queued = &mut self.state.inbound.queued;
        let found = queued.iter().rposition(|frame| frame.header.call == header.call);
        if let Some(mut job) = found.and_then(|at| queued.remove(at)) {
            self.return_job(&mut job);
        } else if header.flags & flag::CANCEL != 0
            && let Some(executor) = self.peer.port.executor_of(header.call)
            && let Some(cancelled) = self.peer.cancelled.get(executor)
        {
            cancelled.store(header.call, Relaxed);
        }
    }
}

struct NextWork<'a>(Lookout<'a>, usize, &'a mut Frame);

impl Condition for NextWork<'_> {
    type Output = Work;
    const LANE: Lane = Lane::Jobs;

    #[inline]
    fn peers(&self) -> &[Arc<Peer>] {
        slice::from_ref(self.0.peer)
    }

    /// It needs no waker: whichever thread moves a job, the job's arrival has rung this one.
    #[inline(always)]
    fn poll(&mut self, _: Option<&Waker>) -> Option<Work> {
        let mut session = self.0.peer.lock();
        let work = session.take_work(self.1, self.2);
        self.0.catch_up(&session);
        work
    }

    #[inline]
    fn is_stirred(&self) -> bool {
        self.0.peer.port.is_ready(Lane::Jobs) || self.0.is_stirred()
    }
}

//! Reads the control lane, and ends the connection.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use ringleader_shm::doorbell::Urgency;
use ringleader_shm::frame::{Header, Payload};
use ringleader_shm::link::kind::{DIED, GARBLED, KILL_ORDERED, TRUNCATED};
use ringleader_shm::link::{Lane, Link, RunningJob, pop_file};

use super::calling::running_times;
use super::state::{Event, Locked, Reader};
use super::streams::is_of_stream;
use crate::base::{Error, ErrorKind, Result};
use crate::protocol::call::{CallEvent, Stop};
use crate::protocol::calls::Status;
use crate::protocol::channel::Item;
use crate::protocol::completions::CallId;
use crate::protocol::message::Message;
use crate::protocol::{failure, flag, kind, opcode, reason};
use crate::task::events::Emission;

/// What a dead peer had been doing.
#[derive(Debug, Clone)]
pub(crate) struct ExitReport {
    pub error: Error,
    pub started_a_job: bool,
    pub left_jobs_waiting: bool,
}

fn recycled() -> Error {
    Error::new(ErrorKind::Closed, "the worker was recycled")
}

impl Locked<'_> {
    /// Handles frames up to the first that concerns more than this connection, and returns that one.
    /// Whatever else the driver must do is put in `reader`. The driver acts on all of it, and calls
    /// again until there is nothing.
    #[inline]
    pub fn receive(&mut self, reader: &mut Reader) -> Option<Header> {
        if self.link.as_mut().is_some_and(Link::flush) {
            self.on_flushed();
        }
        let for_driver = loop {
            if !self.calls.transmits.is_empty() {
                self.transmit();
            }
            let is_streaming = self.calls.is_streaming();
            if let Some(link) = self.link.as_mut().filter(|_| is_streaming) {
                link.read_ahead(Lane::Control);
            }
            let may_look = !std::mem::take(&mut reader.is_drained) || !self.statuses.is_empty();
            match may_look.then(|| self.next_frame(Lane::Control, &mut reader.payload)).flatten() {
                Some(header) if self.handle(&header, reader) => {}
                Some(header) => break Some(header),
                None => match self.statuses.pop_front() {
                    Some(status) => self.on_status(&status),
                    None => break None,
                },
            }
        };
        self.publish();
        std::mem::swap(&mut reader.call_events, &mut self.calls.events);
        std::mem::swap(&mut reader.events, &mut self.events);
        // A waker can wait, but a call that moves must be seen somewhere.
        let is_waker = |event: &CallEvent| matches!(event, CallEvent::Wake(_));
        self.is_dispatching = for_driver.is_some() || !reader.call_events.iter().all(is_waker);
        for_driver
    }

    /// Whether [`Self::receive`] must be called again once its results have been acted on.
    #[inline]
    pub fn is_dispatching(&self) -> bool {
        self.is_dispatching
    }

    /// Whether [`Self::receive`] has events to give, although no frame may have come.
    pub fn has_events(&self) -> bool {
        !(self.calls.events.is_empty() && self.events.is_empty())
    }

    #[cold]
    fn on_flushed(&mut self) {
        if !self.has_backlog() {
            self.on_delivered();
        }
        self.wake_waiters();
    }

    fn on_status(&mut self, status: &Status) {
        self.calls.on_status(status, Instant::now());
        self.statuses_received += 1;
        let wakers = self.link_waiters.drain();
        self.calls.events.extend(wakers.map(CallEvent::Wake));
    }

    /// False if the frame is for the driver.
    #[inline(always)]
    fn handle(&mut self, header: &Header, reader: &mut Reader) -> bool {
        if header.kind != kind::VALUE {
            return self.handle_other(header, reader);
        }
        if header.flags & flag::BUDGETED != 0 {
            self.budget_due = self.budget_due.saturating_add(header.task);
        }
        self.calls.on_value(CallId(header.call), &mut reader.payload);
        true
    }

    #[inline(never)]
    fn handle_other(&mut self, header: &Header, reader: &mut Reader) -> bool {
        let (call, payload) = (CallId(header.call), &mut reader.payload);
        // That one comes from a bridge, and says nothing about the process.
        self.calls.is_heard |= header.kind != kind::STATUS_REPLY;
        match header.kind {
            kind::FAILURE if header.flags & flag::TEXT != 0 => {
                let text = str::from_utf8(payload.body()).unwrap_or("its text is damaged");
                self.calls.on_failure(call, Error::of_task(text.into()));
            }
            kind::FAILURE => self.calls.on_failure(call, failure::decode(payload)),
            kind::RETURNED => self.on_returned(call, header.flags),
            kind::REVOKE => self.on_revocation(header),
            kind::SUSPENDED => self.calls.on_suspended(call),
            kind::YIELDED => self.on_yielded(header, payload),
            kind::READ => self.on_read(header),
            kind::STARTED => self.report(call, None),
            kind::EVENT => self.report(call, Some((header.task, std::mem::take(payload)))),
            kind::RETIRING => {
                self.ask_to_exit(recycled());
                self.events.push(Event::Retiring);
            }
            kind::MESSAGE => return self.handle_message(header, reader),
            _ if is_of_stream(header) => reader.is_drained = self.on_stream_frame(header, payload),
            kind::RESPONSE => self.on_response(header, payload),
            kind::NOTIFY => {}
            kind::PING => {
                let answer = Header { kind: kind::NOTIFY, ..Header::default() };
                self.signal(Lane::Control, answer, Urgency::Prompt);
            }
            kind::DRAIN => self.link.iter_mut().for_each(|link| link.report(Lane::Control)),
            kind::STATUS_REPLY => {
                let records = bytemuck::try_cast_slice(payload.body()).unwrap_or_default();
                self.on_status(&Status {
                    running: running_times(records.iter().copied().map(RunningJob::from_words)),
                    is_kill_ordered: header.flags & KILL_ORDERED != 0,
                    is_complete: header.flags & TRUNCATED == 0 && payload.check().is_ok(),
                });
            }
            kind::ENDED => {
                self.fate = Some(header.flags);
                if header.flags == GARBLED {
                    self.break_off(&"its bridge cannot read its frames");
                }
                return false;
            }
            kind::REQUEST | kind::CONTROL | kind::LINKED | kind::LINK_OFFER | kind::RELEASE => {
                return false;
            }
            kind::LOG | kind::TRACE | kind::PROBE => return false,
            other => self.break_off(&format_args!("a frame has the unknown kind {other}")),
        }
        true
    }

    fn handle_message(&mut self, header: &Header, reader: &mut Reader) -> bool {
        let message = Message::of(header);
        match (message.opcode, &mut self.link) {
            (opcode::GRANT | opcode::RECALL, _) => self.on_credit(message),
            (opcode::PREFETCH, _) => self.on_prefetch(message.object, &reader.payload),
            (opcode::PUBLISHED | opcode::CAUGHT_UP | opcode::UNPUBLISHED, _) => {
                self.on_publication(header, &mut reader.payload);
            }
            (opcode::COPY, _) => reader.is_drained = self.on_copy(header, &reader.payload),
            (opcode::ITEM, Some(link)) => {
                reader.items.push_back(Item::take_from(&mut reader.payload));
                let push = |len, body| Item::push_small(&mut reader.items, len, body);
                reader.is_drained = link.receive_small(Lane::Control, header, push);
                return false;
            }
            _ => return false,
        }
        true
    }

    fn on_returned(&mut self, call: CallId, why: u16) {
        match why {
            reason::OVER_BUDGET => return self.calls.on_over_budget(call),
            reason::NO_DESCRIPTORS => self.refuse(Error::new(
                ErrorKind::Closed,
                "the worker has no free descriptor (see `ulimit -n`), and is being replaced",
            )),
            reason::RETIRED if self.refusal.is_none() => self.refuse(recycled()),
            reason::RETIRED => {}
            _ => return self.calls.on_returned(call, &Stop::Cancel.error()),
        }
        let why = self.refusal();
        self.calls.on_returned(call, &why);
    }

    fn report(&mut self, call: CallId, emission: Option<Emission>) {
        let worker = self.connection.id;
        let reporter =
            self.calls.get(call).and_then(|it| it.job.options.rare.as_ref()?.reporter.as_ref());
        let waker = reporter.and_then(|reporter| reporter.report(worker, emission));
        self.calls.events.extend(waker.map(CallEvent::Wake));
    }

    /// Completes a link that this process has offered, with the peer's first frame.
    pub fn complete_link(&mut self, payload: &mut Payload) -> Result<()> {
        let Some(port) = self.connection.port() else { return Ok(()) };
        pop_file(payload).and_then(|bells| port.learn_bells(bells))?;
        self.wake_waiters();
        Ok(())
    }

    fn is_relayed(&self) -> bool {
        self.connection.is_remote() && self.connection.is_linked()
    }

    /// Whether frames may still come from a peer on another host that is known to have ended.
    pub fn is_still_heard(&self) -> bool {
        self.is_relayed()
            && self.fate.is_none()
            && self.link.as_ref().is_some_and(Link::peer_has_lease)
    }

    /// Drops the link to a peer that may be alive, so that any of its jobs may have run.
    pub fn drop_link(&mut self, why: &Error) {
        // Pools would otherwise choose it again and again until it is closed.
        if self.refusal.is_none() {
            self.refuse(why.clone().with_unknown_outcome(false));
        }
        self.drop_jobs();
        self.link = None;
    }

    /// Records the end of the peer, whose frames have all been read, and ends every open call.
    pub fn close(&mut self, death: Error) -> ExitReport {
        self.drop_jobs();
        // Replies and records may have been lost on their way.
        let is_unknown = death.is_outcome_unknown() || self.is_relayed() && self.fate != Some(DIED);
        let error = self.kill_reason.take().map_or(death.clone(), |it| it.with_exit_of(&death));
        let error = error.on_worker(self.connection.id).with_unknown_outcome(is_unknown);
        if self.refusal.as_ref().is_none_or(|refusal| refusal.kind() != ErrorKind::Closed) {
            self.refuse(error.clone().with_unknown_outcome(false));
        }
        self.end = Some(error.clone());
        // If the link is gone already, replies were lost with it, and any job may have run.
        let is_exact = self.link.take().is_some() && !is_unknown;
        self.connection.is_alive.store(false, Relaxed);

        let running = self.connection.running_jobs();
        let started_a_job = self.calls.has_answered || !running.is_empty();
        let left_jobs_waiting = self.calls.len() > 0;
        self.calls.on_death(&error, |call| !is_exact || running.iter().any(|it| it.call == call.0));
        self.fail_requests(&error);
        self.prefetched.clear();
        self.wake_waiters();
        ExitReport { error, started_a_job, left_jobs_waiting }
    }
}

//! Takes jobs back, and stops those that are cancelled or out of time.
//!
//! A stopped call is revoked. If its job is still queued, the worker returns it. If it is running,
//! the task is told, and when the grace ends with the call still noted as running, the worker is
//! killed. A worker that answers nothing and runs nothing is paused, and is left alone.

use std::sync::Arc;
use std::time::{Duration, Instant};

use ringleader_shm::doorbell::Urgency;
use ringleader_shm::frame::Header;
use ringleader_shm::link::{Lane, Note};
use ringleader_shm::sys::monotonic_nanos;

use super::calls::{CallId, Ending};
use super::session::Session;
use super::{Happening, Peer};
use crate::protocol::{flag, kind};
use crate::{Error, ErrorKind};

/// How often a queued job with a short timeout is looked at, to see whether it has started.
const SHORTEST_CHECK: Duration = Duration::from_millis(1);

/// Why a job is stopped.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Stop {
    Cancel,
    Timeout(Duration),
    Deadline,
}

impl Stop {
    #[cold]
    pub fn error(self) -> Error {
        match self {
            Self::Cancel => Error::new(ErrorKind::Cancelled, "was cancelled"),
            Self::Timeout(it) => Error::new(ErrorKind::TimedOut, format!("timed out after {it:?}")),
            Self::Deadline => Error::new(ErrorKind::TimedOut, "passed its deadline"),
        }
    }

    fn error_and(self, sequel: &str) -> Error {
        let error = self.error();
        Error::new(error.kind(), format!("{}, {sequel}", error.message()))
    }

    pub fn error_after_kill(self, death: &Error) -> Error {
        let is_lost = death.is_outcome_unknown() && death.exit_status().is_none();
        let sequel =
            if is_lost { "and the worker went out of reach" } else { "and the worker was killed" };
        self.error_and(sequel).with_exit_of(death)
    }
}

/// A call whose grace has ended.
#[derive(Clone, Copy)]
pub(super) struct Sentence {
    pub call: CallId,
    why: Stop,
    task: &'static str,
}

impl Peer {
    pub fn cancel(&self, call: CallId) {
        let mut session = self.lock();
        session.pump();
        session.stop(call, Stop::Cancel);
    }

    /// Cancels what the peer is running for this process, and returns how many jobs that is.
    pub fn interrupt(self: &Arc<Self>) -> usize {
        if self.node.is_inherited() {
            return 0;
        }
        self.overseer.note(Happening::Interruption);
        if self.is_distant() && self.load() > 0 {
            self.wait_until_delivered();
        }
        let mut session = self.lock();
        let running = self.notes();
        session.pump();
        running.iter().filter(|note| session.stop(CallId(note.call), Stop::Cancel)).count()
    }

    /// Tells work that the peer has noted as `call`, and that is no call of this process, to stop.
    pub fn cancel_noted(&self, call: CallId) {
        self.lock().revoke(call, flag::CANCEL);
    }

    /// The same for whichever item of a pipeline it is running.
    pub fn cancel_any_item(&self) {
        self.lock().revoke(CallId::ANY_ITEM, flag::CANCEL);
    }

    /// Kills the peer if it is still running what it has noted as `call`.
    pub fn kill_if_running(&self, call: CallId, why: Stop, task: &'static str) {
        self.lock().end_grace(Sentence { call, why, task });
    }

    /// Asks for jobs back. Each is returned unless it has started.
    pub fn revoke(&self, calls: impl IntoIterator<Item = CallId>) {
        let mut session = self.lock();
        calls.into_iter().for_each(|call| session.revoke(call, 0));
    }
}

impl Session<'_> {
    fn revoke(&mut self, call: CallId, flags: u8) {
        if self.state.link.as_mut().is_some_and(|link| link.withdraw(call.0)) {
            self.finish(call, Ending::Returned(Stop::Cancel.error()));
        } else {
            let header = Header { kind: kind::REVOKE, flags, call: call.0, ..Header::default() };
            self.signal(Lane::Express, header, Urgency::Urgent);
        }
    }

    /// Returns whether the call was open and not stopped yet.
    fn stop(&mut self, id: CallId, why: Stop) -> bool {
        let Some(call) = self.state.calls.get_open(id).filter(|call| call.stop.is_none()) else {
            return false;
        };
        let grace_end = Instant::now().checked_add(self.peer.node.rules.cancel_grace);
        call.stop = Some(Box::new((why, grace_end)));
        if let Some(time) = grace_end {
            self.check_time_of(id, time);
        }
        self.revoke(id, flag::CANCEL);
        true
    }

    /// Makes sure that `call` is looked at no later than `time`.
    pub(super) fn check_time_of(&mut self, call: CallId, time: Instant) {
        self.state.calls.timed.insert(call);
        if self.state.time_check.needs(time) {
            let peer = self.peer.me.clone();
            self.peer.node.schedule(time, move || {
                let Some(peer) = peer.upgrade() else { return };
                let mut session = peer.lock();
                if session.state.time_check.fired(time) && session.check_times() {
                    session.refresh_notes();
                }
            });
        }
    }

    /// Returns whether any call is left to look at again.
    pub(super) fn check_times(&mut self) -> bool {
        let now = Instant::now();
        let notes = self.peer.notes();
        self.pump();
        let mut next = None;
        for id in self.state.calls.timed.clone() {
            let note = notes.iter().find(|note| note.call == id.0);
            next = next.into_iter().chain(self.check(id, note, now).map(|time| (time, id))).min();
        }
        next.map(|(time, id)| self.check_time_of(id, time)).is_some()
    }

    /// Acts if the call's time is up; else returns when to look again.
    fn check(&mut self, id: CallId, note: Option<&Note>, now: Instant) -> Option<Instant> {
        let call = self.state.calls.get_open(id)?;
        if let Some(&(why, grace_end)) = call.stop.as_deref() {
            if grace_end? > now {
                return grace_end;
            }
            let task = call.task.name();
            self.end_grace(Sentence { call: id, why, task });
            return None;
        }
        let options = call.options.as_deref()?;
        let timeout = options.timeout.and_then(|timeout| {
            let left = note.map_or(timeout.max(SHORTEST_CHECK), |note| {
                let ran = Duration::from_nanos(monotonic_nanos().saturating_sub(note.started));
                timeout.saturating_sub(ran)
            });
            Some((now.checked_add(left)?, Stop::Timeout(timeout)))
        });
        let deadline = options.deadline.map(|deadline| (deadline, Stop::Deadline));
        let (time, why) = deadline.into_iter().chain(timeout).min_by_key(|limit| limit.0)?;
        if time > now {
            return Some(time);
        }
        self.stop(id, why);
        None
    }

    fn end_grace(&mut self, sentence: Sentence) {
        self.state.calls.timed.remove(&sentence.call);
        if self.peer.is_distant() {
            self.inspect(Some(sentence));
            return;
        }
        let is_condemned = self.peer.overseer.can_kill()
            && self.peer.port.get().is_some_and(|port| port.condemn(sentence.call.0));
        self.carry_out(sentence, is_condemned);
    }

    pub(super) fn carry_out(
        &mut self,
        Sentence { call: id, why, task }: Sentence,
        is_condemned: bool,
    ) {
        if is_condemned {
            let reason =
                format!("the worker was killed because `{task}` {}", why.error().message());
            return self.kill(Error::new(ErrorKind::WorkerDied, reason));
        }
        self.pump();
        let is_running = self.peer.notes().iter().any(|note| note.call == id.0);
        let Some(call) = self.state.calls.get_open(id) else { return };
        call.stop = None;
        let error = match is_running {
            true => why.error_and("but goes on running: that cannot be enforced in the leader"),
            false => why.error(),
        };
        self.finish(id, Ending::Finished(Err(error)));
    }
}

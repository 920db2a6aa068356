//! Makes calls to a peer, and hands out their outcomes.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use ringleader_shm::doorbell::Urgency;
use ringleader_shm::frame::Header;
use ringleader_shm::link::Lane;

use super::calls::{CallId, Completion, Ending, Open, Receiver};
use super::session::Session;
use super::{Peer, Stop};
use crate::Error;
use crate::events::Emission;
use crate::protocol::{flag, kind};
use crate::task::{Options, Request};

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

impl Peer {
    /// Sends a job, whatever the queue's length. It calls no sink, so a pool may hold its lock.
    #[inline(always)]
    pub fn submit(
        &self,
        request: &Request,
        mut flags: u8,
        depth: u16,
        receiver: Receiver,
    ) -> Result<CallId, Refusal> {
        let Request { task, payload, options } = request;
        let describe = |error: Error| error.in_task(task.name()).on_worker(self.id);
        let mut check_at = None;
        if let Some(options) = &**options {
            flags |= flags_for(options);
            check_at = first_check(options).map_err(|error| Refusal::Failed(describe(error)))?;
        }
        if depth > 0 {
            self.node.check_depth(depth).map_err(|error| Refusal::Failed(describe(error)))?;
        }
        let task_id = task.id();

        let mut session = self.lock();
        if session.state.link.is_none() && session.state.refusal.is_none() {
            session.connect().map_err(|error| Refusal::Failed(describe(error)))?;
        }
        let state = &mut *session.state;
        let (None, Some(link)) = (&state.refusal, &mut state.link) else {
            let refusal = state.refusal.clone().unwrap_or_else(super::shut_down);
            return Err(Refusal::Gone(describe(refusal)));
        };
        if state.calls.is_streaming() {
            flags |= flag::STREAMED;
        }
        let call = state.calls.next_id();
        let header = Header { kind: kind::JOB, flags, depth, call: call.0, task: task_id };
        let urgency = if state.is_first_call { Urgency::Urgent } else { Urgency::Prompt };
        if let Err(error) = link.send(Lane::Jobs, &header, payload, urgency) {
            return Err(Refusal::Failed(describe(
                Error::from(error).during("cannot send the job"),
            )));
        }
        state.is_first_call = false;
        state.calls.insert(task, depth, receiver, options.as_deref());
        self.load.store(state.calls.open_count(), Relaxed);
        if let Some(options) = &**options {
            check_at.into_iter().for_each(|time| session.check_time_of(call, time));
            options.origin.iter().for_each(|origin| session.record_call(origin, call, task_id));
        }
        Ok(call)
    }

    /// Whether `call` has its outcome.
    pub fn is_answered(&self, call: CallId) -> bool {
        let mut session = self.lock();
        session.pump();
        !session.state.calls.is_open(call)
    }

    /// Discards the outcome of `call`, now or when it comes.
    pub fn abandon(&self, call: CallId) {
        let mut session = self.lock();
        if let Some(open) = session.state.calls.get_open(call) {
            let _old = std::mem::replace(&mut open.receiver, Receiver::Abandoned);
            session.add_watcher();
            session.pump();
            drop(session);
        } else {
            let _outcome = session.state.calls.take(call);
            drop(session);
        }
    }

    /// Refuses new calls with `why`, and asks the worker to exit after those that it has.
    pub fn stop(&self, why: Error) {
        self.lock().refuse_and_stop(why);
    }

    /// Why it takes no more calls.
    pub fn refusal(&self) -> Error {
        self.lock().state.refusal.clone().unwrap_or_else(super::shut_down)
    }

    /// Kills the process. The calls that it leaves unanswered fail with `why`.
    pub fn kill(&self, why: Error) {
        self.lock().kill(why);
    }

    /// Forgets the jobs that prepared the worker, so that [`Self::close`] tells of real ones.
    pub fn forget_answers(&self) {
        self.lock().state.has_answered = false;
    }
}

fn flags_for(options: &Options) -> u8 {
    let when = |condition: bool, flag| if condition { flag } else { 0 };
    when(options.timeout.is_some(), flag::TIMED) | when(options.reporter.is_some(), flag::REPORTED)
}

/// The earliest time at which a job that is sent now can run out of time.
fn first_check(options: &Options) -> Result<Option<Instant>, Error> {
    let now = Instant::now();
    if options.deadline.is_some_and(|deadline| deadline <= now) {
        return Err(Stop::Deadline.error());
    }
    let timeout = options.timeout.and_then(|timeout| now.checked_add(timeout));
    Ok(timeout.into_iter().chain(options.deadline).min())
}

impl Session<'_> {
    /// Gives an open call its ending. A frame for any other call is late, and is ignored.
    #[inline]
    pub(super) fn finish(&mut self, id: CallId, mut ending: Ending) {
        let Some(call) = self.state.calls.close(id) else { return };
        if call.stop.is_some() || !matches!(ending, Ending::Finished(Ok(_))) {
            ending = self.explain(&call, ending);
        }
        self.update_load();
        if call.options.is_some() {
            // The last reporter's drop wakes the reader of its channel.
            self.later.then(move |_| drop(call.options));
        }
        match (call.receiver, ending) {
            (Receiver::Caller(waker), ending) => {
                self.state.calls.keep(id, ending.into_outcome());
                return self.later.wake(waker);
            }
            (Receiver::Callback(callback), ending) => {
                self.later.then(move |_| callback(ending.into_outcome()));
            }
            (Receiver::Sink(sink, token), ending) => {
                self.later.batch_for(sink).push(Completion { token, ending });
            }
            (Receiver::Log, Ending::Finished(Err(error)) | Ending::Returned(error)) => {
                self.later.then(move |peer| peer.node.warn(error));
            }
            (Receiver::Log, Ending::Finished(Ok(_))) => {}
            (Receiver::Abandoned, _) => self.remove_watcher(),
        }
        self.state.calls.take(id);
    }

    /// Forgets a plain call whose caller has read its result.
    #[inline(always)]
    pub(super) fn end_plain(&mut self, call: CallId) {
        self.state.calls.end_plain(call, None);
        self.state.has_answered = true;
        self.update_load();
    }

    /// Follows the closing of a call.
    #[inline(always)]
    pub(super) fn update_load(&mut self) {
        let load = self.state.calls.open_count();
        self.peer.load.store(load, Relaxed);
        self.stir();
        if !self.state.room_waiters.is_empty() {
            self.admit_waiters(load);
        }
    }

    #[inline(never)]
    fn admit_waiters(&mut self, load: usize) {
        // Waiters at different depths cannot take turns.
        let limit = match self.state.calls.has_nested() {
            true => usize::MAX,
            false => self.peer.node.rules.queue_limit,
        };
        self.later.wake(self.state.room_waiters.admit(load, limit));
    }

    /// Names the task and the worker in an error. A call that was told to stop fails for that
    /// reason, however it ended.
    #[cold]
    fn explain(&self, call: &Open, ending: Ending) -> Ending {
        let name = |error: Error| error.in_task(call.task.name()).on_worker(self.peer.id);
        match (call.stop.as_deref(), ending) {
            (None, Ending::Finished(outcome)) => Ending::Finished(outcome.map_err(name)),
            (None, Ending::Returned(error)) => Ending::Returned(name(error)),
            (Some((stop, _)), Ending::Finished(Err(death))) if death.ended_worker() => {
                Ending::Finished(Err(name(stop.error_after_kill(&death))))
            }
            (Some((stop, _)), _) => Ending::Finished(Err(name(stop.error()))),
        }
    }

    pub(super) fn report(&mut self, call: CallId, emission: Option<Emission>) {
        let options = self.state.calls.get_open(call).and_then(|call| call.options.as_ref());
        if let Some(reporter) = options.and_then(|options| options.reporter.as_ref()) {
            self.later.wake(reporter.report(self.peer.id, emission));
        }
    }

    pub(super) fn refuse_and_stop(&mut self, why: Error) {
        if self.state.refusal.is_none() {
            self.state.refusal = Some(why.on_worker(self.peer.id));
            self.signal(
                Lane::Jobs,
                Header { kind: kind::STOP, ..Header::default() },
                Urgency::Prompt,
            );
            self.wake_room_waiters();
        }
    }
}

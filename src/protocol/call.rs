//! One job, with all that its caller's process must know to see it to its end.

use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use ringleader_shm::frame::{Attachment, Payload};
use ringleader_shm::heap::Token;

use super::ancestry::Ancestor;
use super::completions::{CallId, Completion, Completions};
use super::frames::flag;
use super::member::Selection;
use super::saved_job::Obstacle;
use crate::base::{Error, ErrorKind, WorkerId};
use crate::task::{EncodedJob, RareOptions, Task};

/// How a job is sent.
#[derive(Clone, Default)]
pub(crate) struct Route {
    pub flags: u16,
    /// How many calls enclose it.
    pub depth: u8,
    /// The id of the call whose task has made this one. It is not kept as an [`Ancestor`], which would make each
    /// open call larger, and a stream of them slower.
    pub parent: u64,
    /// The low half of the id of the member that has made that call.
    pub parent_caller: u32,
    /// Where it goes if it comes back, or is retried. Without one, that is its end.
    pub pool: Option<Selection>,
    /// How often it has been taken back from a worker that was not getting to it.
    pub stalls: u8,
}

impl Route {
    /// The call whose task has made this one in the process `own`.
    pub fn parent(&self, own: WorkerId) -> Ancestor {
        Ancestor::new(WorkerId(self.parent_caller.into()), own, CallId(self.parent))
    }
}

/// A call is owned by one place at a time: the table of a connection, or the pools' queue.
pub(crate) struct Call {
    /// Its payload is kept only while it may have to be sent again, or saved. Otherwise that is empty, or
    /// holds only the token of the reference that the result is for.
    pub job: EncodedJob,
    pub route: Route,
    /// Without one, a failure is logged.
    pub target: Option<Target>,
    /// Why its payload has not been kept, if it is to be saved and has no pool.
    pub obstacle: Option<Obstacle>,
}

/// A completion queue, and the token that a completion gets there.
pub(crate) type Target = (Arc<Completions>, usize);

/// What the caller's process must do, once it holds no connection's lock.
pub(crate) enum CallEvent {
    Wake(Waker),
    /// These are only to be dropped.
    Dispose(Box<RareOptions>),
    Warn(Error),
    /// The job of this reference has failed, which its owner must be told.
    FailReference(Token, Error),
    /// A job that has a pool never started on this worker, for this reason.
    Returned(Box<Call>, Error),
    /// A job that has retries left has failed.
    Failed(Box<Call>, Error),
    /// A job has failed for good, and is to be saved before its caller is told.
    Save(Box<Call>, Error),
    /// The worker must be killed, for this reason.
    Kill(Error),
}

impl Call {
    #[inline]
    pub fn is_movable(&self) -> bool {
        self.route.flags & flag::MOVABLE != 0
    }

    pub fn blank(task: &'static Task) -> Self {
        Self { job: EncodedJob::blank(task), route: Route::default(), target: None, obstacle: None }
    }

    pub fn new(job: &mut EncodedJob, route: &Route, target: Option<Target>) -> Self {
        let mut call = Self::blank(job.task);
        call.fill(job, route, target);
        call
    }

    /// Moves out of `job` what an empty call must keep of it.
    #[inline(always)]
    pub fn fill(&mut self, job: &mut EncodedJob, route: &Route, target: Option<Target>) {
        (self.job.task, self.target) = (job.task, target);
        self.job.options.take_from(&mut job.options);
        (self.route.flags, self.route.depth, self.route.stalls) =
            (route.flags, route.depth, route.stalls);
        (self.route.parent, self.route.parent_caller) = (route.parent, route.parent_caller);
        if route.pool.is_some() {
            self.route.pool.clone_from(&route.pool);
            self.job.payload.take_from(&mut job.payload);
        } else if route.flags & flag::SAVED != 0 {
            self.keep_for_saving(job);
        } else if route.flags & flag::KEPT != 0 {
            self.job.payload = only_last_attachment(&mut job.payload);
        }
    }

    /// A `BufferMut` that was kept in vain would keep a queued job from being settled at once.
    #[inline(never)]
    fn keep_for_saving(&mut self, job: &mut EncodedJob) {
        let reference = (self.route.flags & flag::KEPT != 0).then(|| job.payload.pop()).flatten();
        self.obstacle = Obstacle::of(job);
        if self.obstacle.is_none() {
            self.job.payload.take_from(&mut job.payload);
        }
        reference.into_iter().for_each(|it| self.job.payload.push(it));
    }

    #[inline(always)]
    pub fn clear(&mut self) {
        self.job.payload.clear();
        self.job.options.rare.clear();
        (self.route.pool, self.target) = (None, None);
    }

    /// Moves the contents out.
    pub fn take(&mut self) -> Self {
        std::mem::replace(self, Self::blank(self.job.task))
    }

    pub fn is_cancelled(&self) -> bool {
        self.target.as_ref().is_some_and(|(completions, _)| completions.is_cancelled())
    }

    /// Whether it must go back to its map, which holds too many results.
    pub fn is_over_budget(&self) -> bool {
        self.route.flags & flag::BUDGETED != 0
            && self.target.as_ref().is_some_and(|(completions, _)| completions.is_full())
    }

    pub fn reports_to(&self, completions: &Arc<Completions>) -> bool {
        self.target.as_ref().is_some_and(|target| Arc::ptr_eq(&target.0, completions))
    }

    /// Hands the value to whoever waits for it.
    #[inline(always)]
    pub fn succeed(&mut self, worker: WorkerId, value: &mut Payload, events: &mut Vec<CallEvent>) {
        events.extend(self.job.options.rare.take().map(CallEvent::Dispose));
        if let Some((completions, token)) = &self.target {
            events.extend(completions.push_value(*token, worker, value).map(CallEvent::Wake));
        }
    }

    #[cold]
    pub fn fail(mut self, error: Error, events: &mut Vec<CallEvent>) {
        let error = error.in_task(self.job.task.name());
        events.extend(self.job.options.rare.take().map(CallEvent::Dispose));
        if self.route.flags & flag::KEPT != 0
            && let Some(Attachment::Token(token)) = self.job.payload.pop()
        {
            events.push(CallEvent::FailReference(token, error.clone()));
        }
        events.extend(match self.target {
            Some((completions, token)) => {
                completions.push(Completion::Failed { token, error }).map(CallEvent::Wake)
            }
            None => Some(CallEvent::Warn(error)),
        });
    }

    /// [Fails](Self::fail) a job that has run, or may have.
    #[cold]
    pub fn fail_after_running(self, error: Error, events: &mut Vec<CallEvent>) {
        use ErrorKind::{Panicked, TimedOut, WorkerDied};
        match error.kind() {
            Panicked | TimedOut | WorkerDied
                if self.route.flags & (flag::SAVED | flag::SETUP) == flag::SAVED =>
            {
                events.push(CallEvent::Save(Box::new(self), error));
            }
            _ => self.fail(error, events),
        }
    }

    /// Gives the job back to the map that it came from.
    pub fn defer(self, events: &mut Vec<CallEvent>) {
        if let Some((completions, token)) = self.target {
            let deferred = Completion::Deferred { token, job: Box::new(self.job) };
            events.extend(completions.push(deferred).map(CallEvent::Wake));
        }
    }
}

fn only_last_attachment(payload: &mut Payload) -> Payload {
    if payload.attachments().len() == 1 && payload.block().is_none() {
        return std::mem::take(payload);
    }
    let mut rest = Payload::default();
    payload.pop().into_iter().for_each(|last| rest.push(last));
    rest
}

/// Why a job is stopped.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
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

    pub fn error_and(self, sequel: &str) -> Error {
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

//! The one error type.

use std::backtrace::{Backtrace, BacktraceStatus};
use std::borrow::Cow;
use std::cell::Cell;
use std::fmt::{self, Write};
use std::path::Path;
use std::process::ExitStatus;
use std::sync::LazyLock;

use crate::base::WorkerId;

/// The longest chain of causes that is kept.
pub(crate) const MAX_CAUSES: usize = 64;
const FAILED: &str = "failed";

/// A result whose error is ringleader's.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, in a form to match on.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The task returned an error. [`std::error::Error::source`] gives it and its causes.
    Failed,
    /// The task panicked. The worker lives on.
    Panicked,
    /// The worker's process ended, or its host was lost. See [`Error::exit_status`] and [`Error::stderr`].
    WorkerDied,
    /// A timeout or a deadline passed.
    TimedOut,
    /// The job was cancelled.
    Cancelled,
    /// The cluster is shut down, the worker was retired, a pool has no workers and none coming, or
    /// a channel or pipeline is closed.
    Closed,
    /// A worker did not come up, or its host could not be reached.
    Launch,
    /// A peer's greeting does not match ours, a bridge said no, or the [topology](crate::Topology)
    /// has no such link.
    Refused,
    /// A frame, a job or a setting is malformed.
    Invalid,
    /// One value passes a stated limit.
    TooLarge,
    /// The shared heap, the address space or the descriptors are used up.
    OutOfMemory,
    /// A queue is at its limit.
    Full,
}

/// A failure of a call or of a cluster. Its text names the task, the worker and the cause.
#[derive(Clone)]
pub struct Error(Box<Details>);

#[derive(Clone)]
struct Details {
    kind: ErrorKind,
    message: Cow<'static, str>,
    task: Option<&'static str>,
    worker: Option<WorkerId>,
    cause: Option<Box<Cause>>,
    backtrace: Option<String>,
    exit_status: Option<ExitStatus>,
    stderr: Option<String>,
    origin: Option<Error>,
    saved_job: Option<Box<Path>>,
    is_outcome_unknown: bool,
}

/// The text of an error from another process, and of those beneath it.
#[derive(Debug, Clone)]
struct Cause {
    message: String,
    source: Option<Box<Cause>>,
}

impl Error {
    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The worker that it concerns.
    pub fn worker(&self) -> Option<WorkerId> {
        self.0.worker
    }

    /// The path of the task that it concerns.
    pub fn task(&self) -> Option<&'static str> {
        self.0.task
    }

    /// How the worker's process ended, if it did. It is unknown in a program that ignores SIGCHLD
    /// or reaps all children itself.
    pub fn exit_status(&self) -> Option<ExitStatus> {
        self.0.exit_status
    }

    /// The last 8 KiB that a dead worker wrote to stderr, with control characters escaped.
    pub fn stderr(&self) -> Option<&str> {
        self.0.stderr.as_deref()
    }

    /// The worker's backtrace: that of a panic, or the one that the task's error carried.
    pub fn backtrace(&self) -> Option<&str> {
        self.0.backtrace.as_deref()
    }

    /// Whether the worker went out of reach, so that the job may have run in full, in part or not at
    /// all, and may even be running still. The kind is then [`ErrorKind::WorkerDied`], unless the job
    /// had been told to stop.
    pub fn is_outcome_unknown(&self) -> bool {
        self.0.is_outcome_unknown
    }

    /// The file that the job was [saved](crate::ClusterBuilder::save_failed_jobs) in. If it could not
    /// be, the error's text says why.
    pub fn saved_job(&self) -> Option<&Path> {
        self.0.saved_job.as_deref()
    }

    /// Where the trouble began. If a task failed by passing on an `Error`, from a nested call or a
    /// [`Remote`](crate::Remote), it is the first one of that chain; otherwise it is this error.
    /// It is found also inside an `anyhow::Error` or a similar wrapper.
    pub fn origin(&self) -> &Self {
        self.0.origin.as_ref().unwrap_or(self)
    }

    /// Wraps an error of your own as [`ErrorKind::Failed`], to put it in the place of a job in
    /// [`Pool::map`](crate::Pool::map). Its text, its causes and its backtrace are kept.
    pub fn failed(error: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Self {
        Self::from_dyn(&*error.into())
    }

    #[cold]
    pub(crate) fn from_dyn(error: &(dyn std::error::Error + 'static)) -> Self {
        let (mut causes, mut origin) = (Vec::new(), None);
        for cause in std::iter::successors(Some(error), |it| it.source()).take(MAX_CAUSES) {
            let (text, ours) = identify(cause);
            causes.push(text);
            // The text of one of ours includes its causes.
            if let Some(ours) = ours {
                origin = Some(ours.origin().clone());
                break;
            }
        }
        // Stable Rust cannot ask an error for its backtrace, but anyhow and eyre print theirs.
        static HAS_BACKTRACES: LazyLock<bool> =
            LazyLock::new(|| Backtrace::capture().status() == BacktraceStatus::Captured);
        let debug = HAS_BACKTRACES.then(|| format!("{error:?}"));
        let backtrace =
            debug.and_then(|it| Some(it.split_once("Stack backtrace:\n")?.1.to_owned()));
        let failed =
            Self::with_message(ErrorKind::Failed, Cow::Borrowed(FAILED)).with_causes(causes);
        failed.with_backtrace(backtrace).with_origin(origin)
    }

    #[cold]
    pub(crate) fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self::with_message(kind, Cow::Owned(message.into()))
    }

    /// That of a task which has returned an error with this text.
    pub(crate) fn of_task(cause: String) -> Self {
        let mut error = Self::with_message(ErrorKind::Failed, Cow::Borrowed(FAILED));
        error.0.cause = Some(Box::new(Cause { message: cause, source: None }));
        error
    }

    /// The other way round, if the error has nothing else.
    pub(crate) fn as_cause(&self) -> Option<&str> {
        match &*self.0 {
            Details {
                kind: ErrorKind::Failed,
                message,
                cause: Some(cause),
                task: None,
                worker: None,
                backtrace: None,
                origin: None,
                stderr: None,
                ..
            } if message == FAILED && cause.source.is_none() => Some(&cause.message),
            _ => None,
        }
    }

    fn with_message(kind: ErrorKind, message: Cow<'static, str>) -> Self {
        Self(Box::new(Details {
            kind,
            message,
            task: None,
            worker: None,
            cause: None,
            backtrace: None,
            exit_status: None,
            stderr: None,
            origin: None,
            saved_job: None,
            is_outcome_unknown: false,
        }))
    }

    #[cold]
    pub(crate) fn invalid(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Invalid, message)
    }

    pub(crate) fn message(&self) -> &str {
        &self.0.message
    }

    pub(crate) fn causes(&self) -> impl Iterator<Item = &str> {
        std::iter::successors(self.0.cause.as_deref(), |cause| cause.source.as_deref())
            .map(|cause| cause.message.as_str())
    }

    /// Says what was being done when this happened.
    pub(crate) fn during(mut self, action: &str) -> Self {
        self.0.message = format!("{action}: {}", self.0.message).into();
        self
    }

    pub(crate) fn followed_by(mut self, text: &str) -> Self {
        self.0.message.to_mut().push_str(text);
        self
    }

    pub(crate) fn on_host(self, name: &str) -> Self {
        self.during(&format!("host `{}`", name.escape_debug()))
    }

    pub(crate) fn with_kind(mut self, kind: ErrorKind) -> Self {
        self.0.kind = kind;
        self
    }

    pub(crate) fn in_task(mut self, task: &'static str) -> Self {
        self.0.task = Some(task);
        self
    }

    pub(crate) fn on_worker(mut self, worker: WorkerId) -> Self {
        self.0.worker = Some(worker);
        self
    }

    /// `messages` go from the outermost cause to the root.
    pub(crate) fn with_causes(mut self, messages: Vec<String>) -> Self {
        let wrap = |source, message| Some(Box::new(Cause { message, source }));
        self.0.cause = messages.into_iter().rev().fold(None, wrap);
        self
    }

    pub(crate) fn with_backtrace(mut self, backtrace: Option<String>) -> Self {
        self.0.backtrace = backtrace;
        self
    }

    pub(crate) fn with_origin(mut self, origin: Option<Self>) -> Self {
        self.0.origin = origin;
        self
    }

    pub(crate) fn with_exit(mut self, status: Option<ExitStatus>, stderr: String) -> Self {
        self.0.exit_status = status;
        self.0.stderr = Some(stderr);
        self
    }

    pub(crate) fn with_saved_job(mut self, file: Option<&Path>) -> Self {
        self.0.saved_job = file.map(Into::into);
        self
    }

    pub(crate) fn with_unknown_outcome(mut self, is_unknown: bool) -> Self {
        self.0.is_outcome_unknown = is_unknown;
        self
    }

    pub(crate) fn is_retried_by_default(&self) -> bool {
        matches!(self.kind(), ErrorKind::WorkerDied | ErrorKind::TimedOut)
    }

    /// Whether the worker's process ended with it.
    pub(crate) fn ended_worker(&self) -> bool {
        self.0.stderr.is_some()
    }

    /// Takes over what `death` knows about the end of the process.
    pub(crate) fn with_exit_of(self, death: &Self) -> Self {
        self.with_exit(death.exit_status(), death.stderr().unwrap_or_default().to_owned())
            .with_unknown_outcome(death.is_outcome_unknown())
    }
}

#[cold]
pub(crate) fn shut_down() -> Error {
    Error::new(ErrorKind::Closed, "the cluster is shut down")
}

/// A failure to get a thread or a descriptor that the cluster itself needs.
pub(crate) fn cannot(action: &str, cause: impl Into<std::io::Error>) -> Error {
    let cause = ringleader_shm::explain(&cause.into());
    Error::new(ErrorKind::Launch, format!("cannot {action}: {cause}"))
}

thread_local! {
    /// Whether [`identify`] is running on this thread.
    static IS_IDENTIFYING: Cell<bool> = const { Cell::new(false) };
    /// The last error that was displayed meanwhile.
    static DISPLAYED: Cell<Option<Error>> = const { Cell::new(None) };
}

/// The text of `error`, and the [`Error`] that it is or stands for.
///
/// A transparent wrapper, such as anyhow's box or `io::Error::other`, hides what it holds from both
/// `downcast_ref` and `source`, and `Error::provide` is unstable. But it forwards `Display`, so
/// ours reports itself from there.
fn identify(error: &dyn std::error::Error) -> (String, Option<Error>) {
    IS_IDENTIFYING.set(true);
    let mut text = String::with_capacity(64);
    let _ = write!(text, "{error}");
    IS_IDENTIFYING.set(false);
    let displayed = DISPLAYED.try_with(Cell::take).ok().flatten();
    let ours = displayed.filter(|it| it.to_string() == text);
    (text, ours)
}

impl From<ringleader_shm::Error> for Error {
    #[cold]
    fn from(error: ringleader_shm::Error) -> Self {
        match error {
            ringleader_shm::Error::Exhausted(text) | ringleader_shm::Error::NoDescriptors(text) => {
                Self::new(ErrorKind::OutOfMemory, text)
            }
            ringleader_shm::Error::TooLarge(text) => Self::new(ErrorKind::TooLarge, text),
            ringleader_shm::Error::Malformed(text) => Self::invalid(text),
        }
    }
}

#[cfg(feature = "bridge")]
impl From<ringleader_bridge::Error> for Error {
    fn from(error: ringleader_bridge::Error) -> Self {
        let kind = match error.kind {
            ringleader_bridge::Kind::Refused => ErrorKind::Refused,
            ringleader_bridge::Kind::Broken => ErrorKind::Launch,
            ringleader_bridge::Kind::Invalid => ErrorKind::Invalid,
        };
        Self::new(kind, crate::base::log::printable(error.to_string().as_bytes()))
    }
}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        Self::failed(error)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if IS_IDENTIFYING.get() {
            let _ = DISPLAYED.try_with(|it| it.set(Some(self.clone())));
        }
        match (self.0.task, self.0.worker) {
            (Some(task), Some(worker)) => write!(f, "task `{task}` on worker {worker}: ")?,
            (Some(task), None) => write!(f, "task `{task}`: ")?,
            (None, Some(worker)) => write!(f, "worker {worker}: ")?,
            (None, None) => {}
        }
        f.write_str(&self.0.message)?;
        self.causes().try_for_each(|cause| write!(f, ": {cause}"))?;
        if self.is_outcome_unknown() {
            f.write_str("; the outcome is unknown")?;
        }
        match self.stderr().map(str::trim_end) {
            Some(tail) if !tail.is_empty() => write!(f, "\nits stderr ended with:\n{tail}"),
            _ => Ok(()),
        }
    }
}

/// Readable, because `main` and `unwrap` print this form.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.0.kind)?;
        self.backtrace().map_or(Ok(()), |trace| write!(f, "\nbacktrace of the worker:\n{trace}"))
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.0.cause.as_deref().map(|cause| cause as _)
    }
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Cause {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.source.as_deref().map(|cause| cause as _)
    }
}

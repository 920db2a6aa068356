//! An error as the body of a frame.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use ringleader_shm::frame::Payload;
use rkyv::with::Identity;
use rkyv::{Archive, Deserialize, Serialize};

use crate::base::error::MAX_CAUSES;
use crate::base::{Error, ErrorKind, Result, WorkerId};
use crate::codec;
use crate::task::registry;

/// How many bytes of its text, and of a worker's stderr, a short error keeps.
const SHORT: usize = 800;

const KINDS: [ErrorKind; 12] = [
    ErrorKind::Invalid,
    ErrorKind::Failed,
    ErrorKind::Panicked,
    ErrorKind::TooLarge,
    ErrorKind::OutOfMemory,
    ErrorKind::WorkerDied,
    ErrorKind::TimedOut,
    ErrorKind::Cancelled,
    ErrorKind::Closed,
    ErrorKind::Launch,
    ErrorKind::Refused,
    ErrorKind::Full,
];

/// An error without its origin.
#[derive(Archive, Serialize, Deserialize)]
pub(crate) struct Report {
    /// Its place in [`KINDS`].
    kind: u8,
    message: String,
    causes: Vec<String>,
    backtrace: Option<String>,
    task: Option<u64>,
    worker: Option<u64>,
    /// If a process ended with it: the status that `waitpid` gave, and the tail of its stderr.
    exit: Option<(Option<i32>, String)>,
    is_outcome_unknown: bool,
    saved_job: Option<Vec<u8>>,
}

impl Report {
    fn new(error: &Error) -> Self {
        Self {
            kind: KINDS.iter().position(|&kind| kind == error.kind()).unwrap_or(0) as u8,
            message: error.message().into(),
            causes: error.causes().map(str::to_owned).collect(),
            backtrace: error.backtrace().map(str::to_owned),
            task: error.task().and_then(registry::id_named),
            worker: error.worker().map(WorkerId::get),
            is_outcome_unknown: error.is_outcome_unknown(),
            saved_job: error.saved_job().map(|it| it.as_os_str().as_bytes().into()),
            exit: error
                .stderr()
                .map(|it| (error.exit_status().map(ExitStatus::into_raw), it.into())),
        }
    }

    /// One that fits in a ring, and so needs no room in the heap.
    pub fn short(error: &Error) -> Self {
        let mut report = Self { backtrace: None, saved_job: None, ..Self::new(error) };
        let parts: Vec<_> = [report.message].into_iter().chain(report.causes.drain(..)).collect();
        report.message = parts.join(": ");
        let cut = |text: &str, at| (0..=at).rfind(|&at| text.is_char_boundary(at)).unwrap_or(0);
        report.message.truncate(cut(&report.message, SHORT));
        if let Some((_, tail)) = &mut report.exit {
            tail.drain(..cut(tail, tail.len().saturating_sub(SHORT)));
        }
        report
    }

    pub fn into_error(mut self) -> Error {
        self.causes.truncate(MAX_CAUSES);
        let kind = KINDS.get(usize::from(self.kind)).copied().unwrap_or(ErrorKind::Invalid);
        let mut error = Error::new(kind, self.message)
            .with_causes(self.causes)
            .with_backtrace(self.backtrace)
            .with_saved_job(self.saved_job.as_deref().map(|it| OsStr::from_bytes(it).as_ref()))
            .with_unknown_outcome(self.is_outcome_unknown);
        if let Some(task) = self.task.and_then(|id| registry::find(id).ok()) {
            error = error.in_task(task.name());
        }
        if let Some((status, stderr)) = self.exit {
            error = error.with_exit(status.map(ExitStatus::from_raw), stderr);
        }
        self.worker.map(WorkerId).into_iter().fold(error, Error::on_worker)
    }
}

/// An error, and its origin if that is another.
type Wire = (Report, Option<Box<Report>>);

pub(crate) fn encode(error: &Error) -> Payload {
    let origin = Some(error.origin()).filter(|&origin| !std::ptr::eq(origin, error));
    let wire = (Report::new(error), origin.map(Report::new).map(Box::new));
    codec::to_payload::<Wire>(wire).unwrap_or_else(|_| encode_short(error))
}

pub(crate) fn encode_short(error: &Error) -> Payload {
    codec::to_payload::<Wire>((Report::short(error), None)).unwrap_or_default()
}

/// Gives `send` the error in full; and if that fails, in a form that needs no room in the heap.
#[cold]
pub(crate) fn send<T>(error: &Error, mut send: impl FnMut(Payload) -> Result<T>) -> Result<T> {
    send(encode(error)).or_else(|_| send(encode_short(error)))
}

#[cold]
pub(crate) fn decode(payload: &mut Payload) -> Error {
    match codec::decode_owned::<Wire, Identity>(payload) {
        Err(error) => error.during("cannot decode its error"),
        Ok((report, origin)) => report.into_error().with_origin(origin.map(|it| it.into_error())),
    }
}

//! The file that a failed job is saved in. `docs/protocol.md` has its layout.

use std::borrow::Cow;
use std::fmt;

use ringleader_shm::frame::{Attachment, Payload};

use super::compatibility::rkyv_format;
use crate::base::log::printable;
use crate::base::{Error, ErrorKind, Result, heap};
use crate::task::{EncodedJob, registry};

const MARK: &[u8; 14] = b"ringleader job";
const VERSION: u16 = 1;

/// The file's contents, in pieces.
#[derive(Default)]
pub(crate) struct Contents<'a>(pub Vec<Cow<'a, [u8]>>);

impl<'a> Contents<'a> {
    /// `jobs` are those that prepare a worker, and last the one that has failed with `error`.
    pub fn new(error: &Error, jobs: &[&'a EncodedJob]) -> Result<Self, String> {
        let mut this = Self(vec![MARK.into(), VERSION.to_le_bytes().to_vec().into()]);
        this.bytes(rkyv_format().into_bytes());
        this.bytes(error.to_string().into_bytes());
        this.number(jobs.len() as u64);
        for (at, job) in jobs.iter().enumerate() {
            if let Some(why) = Obstacle::of(job) {
                let init_job = format!("the init job `{}`", job.task.name());
                return Err(format!(
                    "{} {why}",
                    if at + 1 < jobs.len() { &init_job } else { "it" }
                ));
            }
            this.bytes(job.task.name().as_bytes());
            this.number(job.task.id());
            this.bytes(job.task.full_signature().into_bytes());
            this.bytes(job.payload.body());
            this.number(job.payload.attachments().len() as u64);
            for attachment in job.payload.attachments() {
                if let Attachment::Shared(buffer) = attachment {
                    this.bytes(&**buffer);
                }
            }
        }
        Ok(this)
    }

    fn number(&mut self, number: u64) {
        self.0.push(number.to_le_bytes().to_vec().into());
    }

    fn bytes(&mut self, bytes: impl Into<Cow<'a, [u8]>>) {
        let bytes = bytes.into();
        self.number(bytes.len() as u64);
        self.0.push(bytes);
    }
}

/// What keeps a job from being saved. Its text is said of that job.
#[derive(Clone, Copy)]
pub(crate) enum Obstacle {
    Method,
    BufferMut,
    Handle,
    Part,
}

impl Obstacle {
    pub fn of(job: &EncodedJob) -> Option<Self> {
        job.task.is_method.then_some(Self::Method).or(Self::in_payload(&job.payload))
    }

    pub fn in_payload(payload: &Payload) -> Option<Self> {
        payload.attachments().iter().find_map(|attachment| match attachment {
            Attachment::Shared(_) => None,
            Attachment::Exclusive(_) => Some(Self::BufferMut),
            Attachment::Token(_) => Some(Self::Handle),
            _ => Some(Self::Part),
        })
    }
}

impl fmt::Display for Obstacle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Method => "needs its actor, whose state is not known",
            Self::BufferMut => "held a `BufferMut`, which it may have changed in place",
            Self::Handle => "held a channel, a topic, a reference or an actor",
            Self::Part => "is a stream, or a part of a range or of a buffer",
        })
    }
}

struct Reader<'a>(&'a [u8]);

impl<'a> Reader<'a> {
    fn take(&mut self, len: u64) -> Result<&'a [u8]> {
        let taken = self.0.split_off(..usize::try_from(len).unwrap_or(usize::MAX));
        taken.ok_or_else(|| Error::invalid("it is cut short"))
    }

    fn number(&mut self) -> Result<u64> {
        self.take(8).map(bytemuck::pod_read_unaligned).map(u64::from_le)
    }

    fn bytes(&mut self) -> Result<&'a [u8]> {
        self.number().and_then(|len| self.take(len))
    }

    fn job(&mut self) -> Result<EncodedJob> {
        let (name, id, signature) = (printable(self.bytes()?), self.number()?, self.bytes()?);
        let task = registry::find(id).map_err(|_| {
            let why = "a closure or a generic task needs the build that has saved it";
            Error::new(ErrorKind::Refused, format!("this program has no task `{name}`; {why}"))
        })?;
        check_same(&format!("task `{name}`"), signature, &task.full_signature())?;
        let copy = |bytes| Result::<_>::Ok(heap::get()?.copy(bytes)?.freeze());
        let mut payload = Payload::default();
        payload.set_block(copy(self.bytes()?)?);
        for _ in 0..self.number()? {
            payload.push(Attachment::Shared(copy(self.bytes()?)?));
        }
        Ok(EncodedJob { payload, ..EncodedJob::blank(task) })
    }
}

fn check_same(what: &str, saved: &[u8], ours: &str) -> Result<()> {
    if saved == ours.as_bytes() {
        return Ok(());
    }
    let why = format!("{what} was `{}`, and is `{ours}` in this program", printable(saved));
    Err(Error::new(ErrorKind::Refused, why))
}

/// The jobs that prepare a worker, and the one that has failed.
pub(crate) fn parse(bytes: &[u8]) -> Result<(Vec<EncodedJob>, EncodedJob)> {
    let mut reader =
        Reader(bytes.strip_prefix(MARK).ok_or_else(|| Error::invalid("it is not a saved job"))?);
    let version = u16::from_le(bytemuck::pod_read_unaligned(reader.take(2)?));
    if version != VERSION {
        let why = format!("it has format {version}, and this release reads format {VERSION}");
        return Err(Error::new(ErrorKind::Refused, why));
    }
    check_same("rkyv's format", reader.bytes()?, &rkyv_format())?;
    let _error = reader.bytes()?;
    let mut jobs = (0..reader.number()?).map(|_| reader.job()).collect::<Result<Vec<_>>>()?;
    match jobs.pop() {
        Some(failed) if reader.0.is_empty() => Ok((jobs, failed)),
        _ => Err(Error::invalid("it is damaged")),
    }
}

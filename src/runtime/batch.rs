//! Runs a *batch*: several small jobs of one task, which a map has sent as one.
//!
//! Each result is appended to a log in the caller's memory before the next job begins. The first that is
//! not ends the batch, and is its outcome: the last job's, one that is large or late, a failure, a crash, or
//! one that has found the log closed. So the outcome belongs to one job, and those after it have not begun.

use std::sync::Arc;
use std::time::Duration;

use ringleader_shm::frame::{Attachment, Payload};
use ringleader_shm::heap::LogWriter;
use ringleader_shm::sys::{coarse_nanos, monotonic_nanos};

use super::node::Node;
use crate::base::{Error, Result};
use crate::connection::Connection;
use crate::protocol::flag;
use crate::task::current::CurrentJob;

/// No job of a batch begins later than this after the first, so that other callers get their turns.
const TIME_SLICE: Duration = Duration::from_millis(10);

/// The time slice in nanoseconds, and then each job's arguments after a byte with their length.
pub(crate) struct BatchArguments(Vec<u8>);

impl BatchArguments {
    /// The most bytes of one job.
    pub const LONGEST: usize = u8::MAX as usize;

    /// For about so many jobs like `first`, each of which has this timeout.
    pub fn new(first: &[u8], jobs: usize, timeout: Option<Duration>) -> Self {
        // No job may follow one that its caller has seen to be out of time.
        let time_slice = timeout.map_or(TIME_SLICE, |it| TIME_SLICE.min(it / 2));
        let mut bytes = Vec::with_capacity(8 + jobs * (1 + first.len()));
        bytes.extend((time_slice.as_nanos() as u64).to_le_bytes());
        Self(bytes)
    }

    #[inline(always)]
    pub fn push(&mut self, body: &[u8]) {
        self.0.push(body.len() as u8);
        self.0.extend_from_slice(body);
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }

    pub fn bodies(&self) -> impl Iterator<Item = &[u8]> {
        bodies_in(&self.0[8..])
    }
}

#[inline(always)]
fn bodies_in(mut bytes: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let (&len, rest) = bytes.split_first()?;
        let body;
        (body, bytes) = rest.split_at_checked(len.into())?;
        Some(body)
    })
}

/// `arguments` has those of all the jobs attached, and then the log.
pub(super) fn run_batch(
    (node, caller): (&Node, &Arc<Connection>),
    job: CurrentJob,
    arguments: &mut Payload,
    reply: &mut Payload,
) -> Result<()> {
    let malformed = || Error::invalid("the batch lacks its jobs");
    arguments.check()?;
    let (Some(log), Some(Attachment::Shared(all))) = (arguments.pop(), arguments.pop()) else {
        return Err(malformed());
    };
    let (time_slice, bodies) = all.split_first_chunk().ok_or_else(malformed)?;
    let mut bodies = bodies_in(bodies);
    let may_go_on = !caller.is_remote() && !node.config.recycles;
    let mut log = may_go_on.then(|| LogWriter::open(log)).flatten();
    let record = caller.port().filter(|_| job.flags & flag::TIMED != 0);
    let clock = || if record.is_some() { monotonic_nanos() } else { coarse_nanos() };
    let end = clock().saturating_add(u64::from_le_bytes(*time_slice));
    arguments.set_body(bodies.next().ok_or_else(malformed)?);
    loop {
        if node.is_measuring() {
            let _measured = node.measure(job.task, caller.id, job.call);
            (job.task.run)(arguments, reply)?;
        } else {
            (job.task.run)(arguments, reply)?;
        }
        let (Some(log), Some(next)) = (&mut log, bodies.next()) else { return Ok(()) };
        // Before the append, which the CPU cannot overlap with anything.
        arguments.set_body(next);
        let now = clock();
        if now > end
            || node.local.cancel_flags.is_cancelled(&job)
            || !log.append_unless_closed(reply)
        {
            return Ok(());
        }
        record.inspect(|port| port.record_restart(job.slot.into(), now));
        reply.rewind();
    }
}

//! Runs one job.

use std::sync::Arc;

use ringleader_shm::doorbell::Urgency;
use ringleader_shm::frame::{Attachment, Frame, Header, Payload};

use super::{context, panics};
use crate::node::{Level, Message, Peer, Stop, promise};
use crate::protocol::{Label, flag, kind, verb};
use crate::task::{Task, registry};
use crate::{Error, Result};

/// Runs and answers a job on a thread that may be in the middle of another.
pub(crate) fn run_nested(peer: &Arc<Peer>, slot: usize, job: &mut Frame) {
    let (outer, mut reply) = (context::serve(Some(peer.clone())), Payload::default());
    let outcome = run(peer, slot, job, &mut reply, &mut None);
    peer.answer(slot, job, outcome);
    context::serve(outer);
}

#[inline(always)]
pub(super) fn run<'a>(
    peer: &Arc<Peer>,
    slot: usize,
    job: &mut Frame,
    reply: &'a mut Payload,
    last_task: &mut Option<&'static Task>,
) -> Result<&'a mut Payload> {
    let task = match *last_task {
        Some(task) if task.id() == job.header.task => Ok(task),
        _ => find_task(job.header.task).inspect(|&task| *last_task = Some(task)),
    };
    let outcome = task.and_then(|task| {
        let _level = Level::enter(&peer.node, slot, &job.header);
        match job.header.flags & (flag::REPORTED | flag::KEPT) {
            0 if !peer.node.telemetry.is_measuring() => {
                panics::catch(|| (task.run)(&mut job.payload, reply))
            }
            _ => panics::catch(|| run_unusual(peer, slot, task, job, reply)),
        }
    });
    // Before the reply, so that the caller can reuse the arguments' memory while it is warm.
    job.payload.clear();
    if outcome.is_err() || job.header.flags & (flag::UNWANTED | flag::KEPT) != 0 {
        reply.clear();
    }
    outcome.map(|()| reply)
}

#[inline(never)]
fn run_unusual(
    peer: &Arc<Peer>,
    slot: usize,
    task: &'static Task,
    job: &mut Frame,
    reply: &mut Payload,
) -> Result<()> {
    let Header { flags, call, .. } = job.header;
    // A stage measures each of its items instead.
    let _measured =
        (flags & flag::STANDING == 0).then(|| peer.node.measure(slot, task, peer.id, call));
    if flags & flag::REPORTED != 0 {
        peer.notify(
            &Header { kind: kind::STARTED, call, ..Header::default() },
            &Payload::default(),
        )?;
    }
    if flags & flag::KEPT == 0 {
        return (task.run)(&mut job.payload, reply);
    }
    job.payload.check()?;
    let (Some(label), Some(Attachment::Token(token))) =
        (Label::at_end_of(&job.payload), job.payload.pop())
    else {
        return Err(Error::invalid("the job lacks the reference that its result is for"));
    };
    let tell = |verb, payload: &mut Payload| {
        payload.push(Attachment::Token(token.clone()));
        peer.node.own_peer().tell(
            Message { object: label.object, verb, number: 0 },
            payload,
            Urgency::Prompt,
        )
    };
    tell(verb::EXPECT, &mut Payload::default())?;
    let _promise = promise(label.object);
    (task.run)(&mut job.payload, reply)?;
    // A failure goes to the reference through the caller, who knows why a job was stopped.
    if peer.node.is_cancelled(slot, call) {
        return Err(Stop::Cancel.error());
    }
    if reply.is_exclusive() {
        return Err(Error::invalid("a reference cannot hold a `BufferMut`: freeze it"));
    }
    tell(verb::KEEP, reply)
}

pub(crate) fn find_task(id: u64) -> Result<&'static Task> {
    let task = registry::all().get(&id).copied();
    task.ok_or_else(|| Error::invalid("the worker's program has no such task"))
}

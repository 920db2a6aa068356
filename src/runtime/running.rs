//! Runs a job that has been taken from a peer, with all that its flags ask for.

use std::cell::RefCell;
use std::sync::Arc;

use ringleader_shm::doorbell::Urgency;
use ringleader_shm::frame::{Attachment, Frame, Header, Payload};
use ringleader_shm::lock;

use super::batch::run_batch;
use super::link_wait::LinkWait;
use super::node::Node;
use super::object_table::{Object, OwnedReference};
use crate::base::{Error, Result, WorkerId};
use crate::connection::Connection;
use crate::executor::{catch, find_task};
use crate::protocol::call::Stop;
use crate::protocol::message::Outbox;
use crate::protocol::{Label, ObjectId, flag, kind};
use crate::task::Task;
use crate::task::actors::{self, ActorKey, OnEnd};
use crate::task::current::CurrentJob;
use crate::task::registry::JobFuture;

thread_local! {
    /// The references that the jobs on this thread's stack will set.
    pub(super) static PROMISES: RefCell<Vec<ObjectId>> = const { RefCell::new(Vec::new()) };
}

impl Node {
    /// What a job is to its thread, if that runs no ancestor of it.
    #[inline(always)]
    pub fn job_in(&self, slot: usize, task: &'static Task, header: &Header) -> CurrentJob {
        CurrentJob {
            task,
            node: self.address(),
            call: header.call,
            slot: slot as u16,
            first_slot: slot as u16,
            flags: header.flags,
            floor: header.depth.saturating_add(1),
        }
    }

    /// Asks the leader for a replacement, and returns movable jobs from now on.
    #[cold]
    pub fn announce_retirement(&self) {
        self.member(WorkerId::LEADER).inspect(|leader| leader.lock().announce_retirement());
    }

    /// Adds an actor to this thread. It lives for as long as the reference that the running job is for.
    pub fn add_actor(&self, key: ActorKey, on_end: OnEnd) -> Result<()> {
        let id = PROMISES.with_borrow(|it| it.last().copied());
        let (Some(id), Some(Object::Reference(reference))) =
            (id, id.and_then(|id| self.object(id)))
        else {
            return Err(Error::invalid("an actor needs a reference"));
        };
        actors::add([key, id.0], self.address(), on_end);
        reference.actor.get_or_init(|| ([key, id.0], self.local.wakeups.clone()));
        Ok(())
    }

    /// Sends a frame about a running job, and waits until it would outlast a crash. A job that is
    /// told to stop waits no longer.
    pub fn report_to(
        &self,
        caller: &Arc<Connection>,
        header: &Header,
        payload: &Payload,
    ) -> Result<()> {
        caller.lock().send(header, payload, Urgency::Urgent)?;
        self.block_on_until_cancelled(&mut LinkWait::until_sent(self, caller), None).map(drop)
    }
}

/// Runs `job`, which has a record in `slot`, and leaves its value in `reply`. The caller must have
/// been [named](super::node::serve_caller). `last_task` saves the search for a task that was run just before.
#[inline(always)]
pub(crate) fn run_job<'a>(
    (node, caller): (&Node, &Arc<Connection>),
    [first_slot, slot]: [usize; 2],
    job: &mut Frame,
    reply: &'a mut Payload,
    last_task: &mut Option<(u64, &'static Task)>,
) -> Result<&'a mut Payload> {
    caller.port().inspect(|port| port.record_confirmation(slot));
    let outcome = run_task((node, caller), [first_slot, slot], job, reply, last_task);
    // Before the reply, so that the caller can reuse the arguments' memory while it is warm.
    job.payload.clear();
    if outcome.is_err() || job.header.flags & flag::UNWANTED != 0 {
        reply.clear();
    }
    outcome.map(|()| reply)
}

#[inline(always)]
fn run_task(
    (node, caller): (&Node, &Arc<Connection>),
    [first_slot, slot]: [usize; 2],
    job: &mut Frame,
    reply: &mut Payload,
    last_task: &mut Option<(u64, &'static Task)>,
) -> Result<()> {
    let task = match *last_task {
        Some((id, task)) if id == job.header.task => task,
        _ => last_task.insert((job.header.task, find_task(job.header.task)?)).1,
    };
    let current =
        CurrentJob { first_slot: first_slot as u16, ..node.job_in(slot, task, &job.header) };
    let _current = current.enter();
    match job.header.flags & (flag::REPORTED | flag::KEPT | flag::PINNED | flag::BATCH) {
        0 if !node.is_measuring() => catch(|| (task.run)(&mut job.payload, reply))?,
        _ => catch(|| run_unusual(node, caller, job, reply))?,
    }
    // Its own caller has not stopped it, and would take what it has got so far for its result.
    let is_cut_short = first_slot < slot && node.local.cancel_flags.is_inherited(&current);
    if is_cut_short { Err(Stop::Cancel.error()) } else { Ok(()) }
}

#[inline(never)]
fn run_unusual(
    node: &Node,
    caller: &Arc<Connection>,
    job: &mut Frame,
    reply: &mut Payload,
) -> Result<()> {
    let current = CurrentJob::get().expect("the job has been entered");
    let CurrentJob { task, call, flags, .. } = current;
    if flags & flag::BATCH != 0 {
        return run_batch((node, caller), current, &mut job.payload, reply);
    }
    // A stage measures each of its items instead.
    let is_measured = flags & flag::STAGE == 0 && node.is_measuring();
    let measured = is_measured.then(|| node.measure(task, caller.id, call)).flatten();
    if flags & flag::REPORTED != 0 {
        let started = Header { kind: kind::STARTED, call, ..Header::default() };
        caller.lock().send(&started, &Payload::default(), Urgency::Urgent)?;
    }
    let future = match flags & flag::KEPT {
        0 => start(current, &mut job.payload, reply)?,
        _ => start_for_reference(node, current, &mut job.payload, reply)?,
    };
    match future {
        None => Ok(()),
        Some(future) => node.detach((caller, current), &mut job.header, future, measured),
    }
}

#[inline(always)]
fn start(
    job: CurrentJob,
    arguments: &mut Payload,
    reply: &mut Payload,
) -> Result<Option<JobFuture>> {
    match job.task.start.filter(|_| job.flags & flag::PINNED != 0) {
        Some(start) => start(arguments, reply),
        None => (job.task.run)(arguments, reply).map(|()| None),
    }
}

#[inline(never)]
fn start_for_reference(
    node: &Node,
    current: CurrentJob,
    arguments: &mut Payload,
    reply: &mut Payload,
) -> Result<Option<JobFuture>> {
    struct Promise;
    impl Drop for Promise {
        fn drop(&mut self) {
            PROMISES.with_borrow_mut(Vec::pop);
        }
    }
    arguments.check()?;
    let lacking = || Error::invalid("the job lacks the reference that its result is for");
    let (Some(label), Some(Attachment::Token(token))) =
        (Label::at_end_of(arguments), arguments.pop())
    else {
        return Err(lacking());
    };
    let reference = node.reference_for(token)?.ok_or_else(lacking)?;
    lock(&reference.state).has_started = true;
    PROMISES.with_borrow_mut(|promises| promises.push(label.object));
    let _promise = Promise;
    let Some(future) = start(current, arguments, reply)? else {
        return set_reference(node, (label.object, &reference), reply).map(|()| None);
    };
    let node = node.to_arc();
    Ok(Some(Box::pin(async move {
        let mut reply = future.await?;
        set_reference(&node, (label.object, &reference), &mut reply).map(|()| reply)
    })))
}

/// The reply is left with a copy of a small value, which saves its caller a request.
fn set_reference(
    node: &Node,
    (id, reference): (ObjectId, &OwnedReference),
    reply: &mut Payload,
) -> Result<()> {
    if CurrentJob::get().is_some_and(|job| node.local.cancel_flags.is_cancelled(&job)) {
        return Err(Stop::Cancel.error());
    } else if reply.is_exclusive() {
        return Err(Error::invalid("a reference cannot hold a `BufferMut`: freeze it"));
    }
    let value = if reply.is_plain() { reply.share() } else { std::mem::take(reply) };
    node.with_effects(|effects| {
        let (mut state, mut outbox) = (lock(&reference.state), Outbox::default());
        state.set(Ok(value), &mut outbox);
        node.send_outbox(outbox, effects);
        drop(state);
        // With its caller dead, nobody else may tell that no handle is left.
        if reference.token.is_alone() {
            node.review(id, effects);
        }
    });
    Ok(())
}

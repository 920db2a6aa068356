//! The ways to a new reference.

use std::sync::Arc;

use ringleader_shm::doorbell::Urgency;
use ringleader_shm::frame::{Attachment, Payload};

use super::handle::Remote;
use crate::base::{Error, Result};
use crate::client::address::Address;
use crate::client::pool::Pool;
use crate::client::verbs::{Target, wait_for_room, write};
use crate::client::worker::Worker;
use crate::codec::parameters::Travels;
use crate::connection::Refusal;
use crate::protocol::call::Route;
use crate::protocol::message::Message;
use crate::protocol::{ObjectId, Role, flag, opcode};
use crate::runtime::{CallHandle, Node, Peer};
use crate::task::{EncodedJob, Job};

fn mint(owner: &Arc<Peer>, role: Role) -> Result<Address> {
    Address::mint(owner, ObjectId(owner.node.new_number()), role, 0)
}

fn encode<T>(node: &Node, mut job: Job<'_, T>) -> Result<EncodedJob> {
    let mut encoded = EncodedJob::blank(job.task());
    write(node, &mut job, &mut encoded)?;
    if encoded.has_retries() {
        let why = "a reference lives and dies with its worker, so its job cannot have retries";
        return Err(Error::invalid(why).in_task(encoded.task.name()));
    }
    Ok(encoded)
}

fn submit<T>(worker: &Worker, job: &mut EncodedJob) -> Result<Remote<T>, Refusal> {
    let Peer { node, connection } = &*worker.0;
    let address = wait_for_room(worker).and_then(|()| mint(&worker.0, Role::Result));
    let address = address.map_err(|it| Refusal::Failed(it.in_task(job.task.name())))?;
    job.payload.push(Attachment::Token(address.token.clone()));
    let route = node.route_from_here(flag::KEPT, None);
    let call = CallHandle::submit(&worker.0, connection, job, &route)
        .inspect_err(|_| drop(job.payload.pop()))?;
    Ok(Remote::new(address, Some(call)))
}

impl Worker {
    /// Submits a job as [`spawn`](Self::spawn) does, and keeps its result on this worker.
    ///
    /// If the job fails, the reference holds that error. The job cannot have retries, and its
    /// result cannot hold a `BufferMut`.
    pub fn keep<T>(&self, job: Job<'_, T>) -> Result<Remote<T>> {
        Ok(submit(self, &mut encode(self.node(), job)?)?)
    }

    /// A reference of this worker that anyone may [set](Remote::set) once.
    pub fn empty_remote<T: Travels>(&self) -> Result<Remote<T>> {
        let address = self.0.end().map_or_else(|| mint(&self.0, Role::Slot), Err)?;
        let message = Message { object: address.label.object, opcode: opcode::EXPECT, number: 0 };
        let mut payload = Payload::default();
        payload.push(Attachment::Token(address.token.clone()));
        self.0.node.tell(&self.0.connection, message, &mut payload, Urgency::Urgent)?;
        Ok(Remote::new(address, None))
    }

    /// A reference of this worker that has `value`.
    pub fn put<T: Travels>(&self, value: T) -> Result<Remote<T>> {
        let remote = self.empty_remote()?;
        remote.set(value).map(|()| remote)
    }
}

impl Pool {
    /// [Keeps](Worker::keep) a job's result on the least busy worker. Unlike the pool's other jobs
    /// it stays there, also if that worker is slow or dies.
    pub fn keep<T>(&self, job: Job<'_, T>) -> Result<Remote<T>> {
        let (node, route) = (self.node(), Route::default());
        let mut job = encode(node, job)?;
        loop {
            let members = self.members();
            let in_task = |error: Error| error.in_task(job.task.name());
            members.check().map_err(in_task)?;
            let Some(worker) = node.least_busy(&members, &job, &route, |_| true) else {
                node.wait_for(node.membership_after(members.version)).map_err(in_task)?;
                continue;
            };
            match submit(&Worker(node.peer(worker.clone())), &mut job) {
                Err(Refusal::Gone(_)) => {}
                submitted => return Ok(submitted?),
            }
        }
    }
}

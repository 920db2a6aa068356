//! The ways to a new reference.

use std::sync::Arc;

use ringleader_shm::doorbell::Urgency;
use ringleader_shm::frame::{Attachment, Payload};
use ringleader_shm::lock;

use super::{Address, Known, Remote, Shared};
use crate::handle::verbs::{wait_for_room, write};
use crate::node::{Message, Outcome, Peer, Receiver, Refusal};
use crate::protocol::{ObjectId, Role, failure, flag, verb};
use crate::scheduler::Staffed;
use crate::task::Request;
use crate::{Error, Job, Pool, Result, Travels, Worker, WorkerId};

fn mint<T>(owner: &Arc<Peer>, role: Role) -> Result<Remote<T>> {
    Address::mint(owner, ObjectId(owner.node.new_number()), role, 0).map(Remote::new)
}

fn request_for<T>(worker: &Worker, mut job: Job<'_, T>) -> Result<Request> {
    let mut request = job.blank_request();
    write(worker, &mut job, &mut request)?;
    if request.has_retries() {
        let why = "a reference lives and dies with its worker, so its job cannot have retries";
        return Err(Error::invalid(why).in_task(request.task.name()));
    }
    Ok(request)
}

fn submit<T>(worker: &Worker, request: &mut Request) -> Result<Remote<T>, Refusal> {
    wait_for_room(worker);
    let remote = mint(&worker.0, Role::Result)
        .map_err(|it| Refusal::Failed(it.in_task(request.task.name())))?;
    let shared = remote.0.clone();
    request.payload.push(Attachment::Token(shared.address.token.clone()));
    let receiver = Receiver::Callback(Box::new(move |outcome| shared.job_ended(outcome)));
    let submitted = worker.0.submit(request, flag::KEPT, worker.0.node.depth(), receiver);
    request.payload.pop();
    submitted.map(|_| remote)
}

impl Shared {
    fn tell(&self, verb: u8, mut payload: Payload) -> Result<()> {
        let Address { owner, label, token } = &self.address;
        payload.push(Attachment::Token(token.clone()));
        owner.tell(Message { object: label.object, verb, number: 0 }, &mut payload, Urgency::Urgent)
    }

    /// A value has gone straight to the reference. An error goes there from here.
    fn job_ended(&self, outcome: Outcome) {
        let news = match outcome {
            Ok(_) => Known::Ready,
            Err(error) if !self.address.owner.is_alive() => Known::Failed(error),
            Err(error) => {
                let fail = |payload| self.tell(verb::FAIL, payload);
                let _ =
                    fail(failure::encode(&error)).or_else(|_| fail(failure::encode_short(&error)));
                return;
            }
        };
        let mut known = lock(&self.known);
        if let Known::Nothing = *known {
            *known = news;
        }
    }
}

impl Worker {
    /// Submits a job as [`spawn`](Self::spawn) does, and keeps its result on this worker.
    ///
    /// If the job fails, the reference holds that error. The job cannot have retries, and its
    /// result cannot hold a `BufferMut`.
    pub fn keep<T>(&self, job: Job<'_, T>) -> Result<Remote<T>> {
        Ok(submit(self, &mut request_for(self, job)?)?)
    }

    /// A reference of this worker that anyone may [set](Remote::set) once.
    pub fn empty_remote<T: Travels>(&self) -> Result<Remote<T>> {
        let remote = self.0.end().map_or_else(|| mint::<T>(&self.0, Role::Slot), Err)?;
        remote.0.tell(verb::EXPECT, Payload::default()).map(|()| remote)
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
        let (pool, task) = (self.target(), job.task().name());
        let choose = |except: &[WorkerId]| {
            pool.node
                .wait_for(Staffed::new(&pool, except))
                .map(Worker)
                .map_err(|it| it.in_task(task))
        };
        let (mut worker, mut leaving) = (choose(&[])?, Vec::new());
        let mut request = request_for(&worker, job)?;
        loop {
            match submit(&worker, &mut request) {
                Err(Refusal::Gone(_)) => leaving.push(worker.id()),
                submitted => return Ok(submitted?),
            }
            worker = choose(&leaving)?;
        }
    }
}

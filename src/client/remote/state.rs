//! What one process knows of a reference, and how it learns more.

use std::sync::Mutex;
use std::time::Instant;

use ringleader_shm::frame::{Attachment, Payload};
use ringleader_shm::lock;

use crate::base::{Error, Result};
use crate::client::address::Address;
use crate::protocol::admission::Awaited;
use crate::protocol::message::Response;
use crate::protocol::{Role, code, opcode};
use crate::runtime::{CallHandle, Ended, Reply, Request};

pub(super) struct Shared {
    pub address: Address,
    known: Mutex<Known>,
    /// The job that will set it, if this handle has submitted that and no thread is waiting for it.
    /// Its reply saves a request, and has the exact error if the owner dies.
    call: Mutex<Option<CallHandle>>,
}

/// It never changes back.
enum Known {
    Nothing,
    Ready,
    Value(Payload),
    Failed(Error),
}

/// The value if that was asked for, or else an empty payload.
pub(super) type Found = Result<Payload>;

/// Puts the call back, unless it has ended.
struct BorrowedCall<'a>(&'a Shared, Option<CallHandle>);

impl Drop for BorrowedCall<'_> {
    fn drop(&mut self) {
        if let Some(call) = self.1.take().filter(CallHandle::is_open) {
            *lock(&self.0.call) = Some(call);
        }
    }
}

fn unanswered() -> Error {
    Error::invalid("the owner no longer has the reference")
}

impl Shared {
    pub fn new(address: Address, call: Option<CallHandle>) -> Self {
        Self { address, known: Mutex::new(Known::Nothing), call: Mutex::new(call) }
    }

    fn borrow_call(&self) -> BorrowedCall<'_> {
        let is_usable = !self.address.node().is_inherited();
        BorrowedCall(self, is_usable.then(|| lock(&self.call).take()).flatten())
    }

    fn awaited(&self) -> Awaited {
        let label = &self.address.label;
        let result = (label.role == Role::Result).then_some((label.object, label.owner.id));
        Awaited::References { is_open: result.is_none(), results: result.into_iter().collect() }
    }

    /// What is known without waiting, or asking the owner.
    pub fn recall(&self, opcode: u16) -> Option<Found> {
        let mut value = Payload::default();
        if let Some(call) = self.borrow_call().1.as_mut().filter(|call| call.is_ready()) {
            self.on_job_ended(opcode, call.wait_to_end(&mut value), value);
        }
        self.known(opcode)
    }

    fn known(&self, opcode: u16) -> Option<Found> {
        if let Err(error) = self.address.node().check_process() {
            return Some(Err(error));
        }
        match &*lock(&self.known) {
            Known::Failed(error) => Some(Err(error.clone())),
            Known::Value(value) if opcode == opcode::READ => Some(Ok(value.share())),
            Known::Ready | Known::Value(_) if opcode != opcode::READ => {
                Some(Ok(Payload::default()))
            }
            _ => None,
        }
    }

    /// The reply has a copy of a small value. That counts as fetched only if the owner still lives.
    fn on_job_ended(&self, opcode: u16, ended: Ended, value: Payload) {
        let is_fetched = opcode == opcode::READ
            && !value.body().is_empty()
            && self.address.owner.connection.is_alive();
        self.learn(match ended {
            Ok(_) if is_fetched => Known::Value(value),
            Ok(_) => Known::Ready,
            Err(error) => Known::Failed(error),
        });
    }

    fn learn(&self, news: Known) {
        let mut known = lock(&self.known);
        if matches!((&*known, &news), (Known::Nothing, _) | (Known::Ready, Known::Value(_))) {
            *known = news;
        }
    }

    pub fn request(&self, opcode: u16, mut payload: Payload) -> Result<Request> {
        payload.push(Attachment::Token(self.address.token.clone()));
        let mut request = self.address.request(opcode, &mut payload)?;
        if matches!(opcode, opcode::AWAIT | opcode::READ) {
            request.awaited = self.awaited();
        }
        Ok(request)
    }

    /// `None` if the owner has no outcome yet.
    fn on_response(&self, opcode: u16, response: Result<Response>) -> Option<Found> {
        match response.and_then(|it| Ok(it.payload.check().map(|()| it)?)) {
            Ok(Response { code: code::DONE, payload, .. }) => {
                self.learn(if opcode == opcode::READ {
                    Known::Value(payload.share())
                } else {
                    Known::Ready
                });
                Some(Ok(payload))
            }
            Ok(_) => None,
            // The job's caller knows more than that its worker is dead.
            Err(error) => self.recall(opcode).or(Some(Err(error))),
        }
    }

    /// `None` at the deadline, or if the owner has no outcome for a request that does not wait.
    pub fn find(&self, opcode: u16, deadline: Option<Instant>) -> Option<Found> {
        let (node, mut value) = (self.address.node(), Payload::default());
        let mut borrowed = self.borrow_call();
        if let Some(call) =
            borrowed.1.as_mut().filter(|it| opcode & opcode::AT_ONCE == 0 || it.is_ready())
        {
            let ended = match call.take_value(true, &mut value) {
                Some(ended) => ended,
                None => match node
                    .wait(&mut Reply::new(call, &mut value).1.awaiting(self.awaited()), deadline)
                {
                    Ok(ended) => ended?,
                    Err(error) => return Some(Err(error)),
                },
            };
            self.on_job_ended(opcode, ended, value);
        }
        drop(borrowed);
        self.known(opcode).or_else(|| match self.request(opcode, Payload::default()) {
            Ok(mut request) => match node.wait(&mut request, deadline) {
                Ok(response) => self.on_response(opcode, response?),
                Err(error) => Some(Err(error)),
            },
            Err(error) => self.on_response(opcode, Err(error)),
        })
    }

    pub fn find_now(&self, opcode: u16) -> Found {
        self.find(opcode, None).unwrap_or_else(|| Err(unanswered()))
    }

    pub async fn find_async(&self, opcode: u16) -> Found {
        let (node, mut value) = (self.address.node(), Payload::default());
        if let Some(call) = &mut self.borrow_call().1 {
            let ended = node.wait_async(Reply::new(call, &mut value).1).await;
            self.on_job_ended(opcode, ended, value);
        }
        if let Some(found) = self.known(opcode) {
            return found;
        }
        let response = match self.request(opcode, Payload::default()) {
            Ok(request) => node.wait_async(request).await,
            Err(error) => Err(error),
        };
        self.on_response(opcode, response).unwrap_or_else(|| Err(unanswered()))
    }
}

//! A message to an object that gets a response.
//!
//! A request wakes nobody at first, because a thread of the owner is often reading that ring anyway.
//! The requester notifies the owner before it goes to sleep.

use std::slice;
use std::sync::Arc;
use std::task::Waker;

use ringleader_shm::doorbell::Urgency;
use ringleader_shm::frame::Payload;
use ringleader_shm::wait::WaitPolicy;

use super::node::{Node, Peer};
use super::wait::Condition;
use crate::base::Result;
use crate::connection::{Connection, Connections};
use crate::protocol::admission::Awaited;
use crate::protocol::message::{Message, Response};
use crate::protocol::{ObjectId, kind, opcode};

/// A response to wait for. Dropping it before that withdraws the request.
pub(crate) struct Request {
    owner: Arc<Peer>,
    object: ObjectId,
    number: u64,
    /// For a request to this process: the other peers whose frames may bring the response about.
    pub sources: Option<Connections>,
    pub awaited: Awaited,
    /// It is a take, whose item goes back to the channel if the request is dropped.
    pub puts_back: bool,
    must_notify: bool,
    is_withdrawn: bool,
    is_settled: bool,
    /// The version of the owner's connection that has been looked at.
    seen: u64,
}

impl Peer {
    /// Sends a request to one of its objects. The payload is treated as by [`Node::tell`].
    pub fn request(
        self: &Arc<Self>,
        object: ObjectId,
        opcode: u16,
        payload: &mut Payload,
    ) -> Result<Request> {
        let Self { node, connection } = &**self;
        node.check_process()?;
        node.check_route(&connection.info)?;
        let number = node.new_number();
        let must_notify = node.config.wait_policy == WaitPolicy::Adaptive && !connection.is_self();
        let urgency = if must_notify { Urgency::Prompt } else { Urgency::Urgent };
        let (header, seen) =
            (Message { object, opcode, number }.header(kind::REQUEST), connection.version());
        connection.lock().expect_response(number)?;
        if let Err(error) =
            node.with_effects(|it| node.send_message(connection, (header, payload), urgency, it))
        {
            let _waiting = connection.lock().forget_request(number, None);
            return Err(error.on_worker(connection.id));
        }
        Ok(Request {
            owner: self.clone(),
            object,
            number,
            sources: None,
            awaited: Awaited::Answer,
            puts_back: false,
            must_notify,
            is_withdrawn: false,
            is_settled: false,
            seen,
        })
    }
}

impl Request {
    /// Has the owner respond now, with `NOT_NOW` unless it has responded already.
    pub fn withdraw(&mut self) {
        self.awaited = Awaited::Answer;
        if !std::mem::replace(&mut self.is_withdrawn, true) {
            self.tell_owner(opcode::WITHDRAW);
        }
    }

    fn tell_owner(&mut self, opcode: u16) {
        let message = Message { object: self.object, opcode, number: self.number };
        let _ = self.owner.node.tell(
            &self.owner.connection,
            message,
            &mut Payload::default(),
            Urgency::Urgent,
        );
        self.must_notify = false;
    }

    fn retract(&mut self) {
        // Copies of the items behind this one must not overtake it.
        self.owner.connection.lock().want_prefetch(self.object, false);
        self.tell_owner(opcode::RETRACT);
    }

    /// Gives the channel back the item that this take has got.
    pub fn put_back(&mut self, response: Result<Response>) {
        self.retract();
        self.owner.node.put_back(&self.owner.connection, self.object, response);
    }
}

impl Condition for Request {
    type Output = Result<Response>;

    #[inline]
    fn connections(&self) -> &[Arc<Connection>] {
        self.sources.as_deref().unwrap_or(slice::from_ref(&self.owner.connection))
    }

    fn poll(&mut self, node: &Node, waker: Option<&Waker>) -> Option<Result<Response>> {
        if let Err(error) = node.check_process() {
            return Some(Err(error));
        }
        self.connections().iter().for_each(|it| node.drive_if_ready(it));
        let version = self.owner.connection.version();
        if std::mem::replace(&mut self.seen, version) == version && waker.is_none() {
            return None;
        }
        let mut old_waker = waker.cloned();
        let response = self.owner.connection.lock().take_response(self.number, &mut old_waker);
        self.is_settled = response.is_some();
        if response.is_none() && waker.is_some() {
            self.set_aside();
        }
        response
    }

    #[inline]
    fn has_changed(&self, _: &Node) -> bool {
        self.owner.connection.version() != self.seen
            || self.connections().iter().any(|it| it.has_frames())
    }

    fn awaited(&self) -> Awaited {
        self.awaited.clone()
    }

    fn set_aside(&mut self) {
        if std::mem::take(&mut self.must_notify) {
            self.owner.connection.lock().notify();
        }
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        if self.is_settled || self.owner.node.is_inherited() {
            return;
        }
        if self.puts_back {
            self.retract()
        } else {
            self.withdraw()
        }
        let channel = self.puts_back.then_some(self.object);
        let _rest = self.owner.connection.lock().forget_request(self.number, channel);
        if self.puts_back {
            self.owner.node.drive(&self.owner.connection);
        }
    }
}

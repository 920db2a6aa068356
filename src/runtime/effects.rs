//! What has been decided under a lock, and must be done once none is held.

use std::sync::Arc;
use std::task::Waker;

use smallvec::SmallVec;

use crate::base::Result;
use crate::connection::Connection;
use crate::protocol::ObjectId;
use crate::protocol::call::CallEvent;
use crate::protocol::message::Response;

#[derive(Default)]
#[must_use]
pub(super) struct Effects {
    pub wakers: SmallVec<[Waker; 2]>,
    pub actions: Vec<Action>,
}

pub(super) enum Action {
    /// One that ends a call, and does not move it.
    Call(CallEvent),
    /// The response to a retracted take goes back to this owner's channel.
    PutBack(Arc<Connection>, ObjectId, Result<Response>),
    /// The connection has events that no frame has brought.
    Drive(Arc<Connection>),
    /// This channel answers no receiver until these have been driven.
    ReadFor(ObjectId, Vec<Arc<Connection>>),
}

impl Effects {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.wakers.is_empty() && self.actions.is_empty()
    }

    pub fn add(&mut self, event: CallEvent) {
        match event {
            CallEvent::Wake(waker) => self.wakers.push(waker),
            event => self.actions.push(Action::Call(event)),
        }
    }
}

//! Messages to *objects*: the references, channels and topics that one process keeps for others.

use ringleader_shm::doorbell::Urgency;
use ringleader_shm::frame::{Header, Payload};
use ringleader_shm::link::Cursor;

use super::completions::Outcome;
use super::failure;
use super::frames::{code, kind, opcode};
use super::label::ObjectId;
use crate::base::WorkerId;

#[derive(Debug, Clone, Copy)]
pub(crate) struct Message {
    pub object: ObjectId,
    pub opcode: u16,
    /// A request's number, or whatever the opcode needs.
    pub number: u64,
}

impl Message {
    #[inline]
    pub fn of(header: &Header) -> Self {
        Self { object: ObjectId(header.task), opcode: header.flags, number: header.call }
    }

    #[inline]
    pub fn header(self, kind: u8) -> Header {
        Header { kind, flags: self.opcode, depth: 0, call: self.number, task: self.object.0 }
    }
}

pub(crate) struct Response {
    /// Any [code] but `FAILED`, which is an error instead.
    pub code: u16,
    pub value: u64,
    pub payload: Payload,
}

/// A process that uses an object, as the object's owner sees it.
pub(crate) trait Client: Clone {
    fn id(&self) -> WorkerId;
    /// Whether it is the owner itself.
    fn is_owner(&self) -> bool;
    /// False once all that it has sent has been handled, and no more will come.
    fn is_alive(&self) -> bool;
    /// False as soon as its process is known to have ended.
    fn can_receive(&self) -> bool;
    /// Whether a frame that it has sent is waiting in its ring.
    fn has_unread_frames(&self) -> bool;
    /// Whether some thread may have read one of its frames, and not yet handled it.
    fn is_being_read(&self) -> bool;
    /// A cursor that it shares with the owner, if it is on the owner's host and one is free.
    fn open_cursor(&self) -> Option<Cursor>;
}

/// Someone who waits for a response.
pub(crate) struct Requester<C> {
    pub client: C,
    pub number: u64,
    pub opcode: u16,
    /// It wants `NOT_NOW` rather than a wait.
    pub is_impatient: bool,
}

impl<C: Client> Requester<C> {
    pub fn new(from: &C, Message { opcode, number, .. }: Message) -> Self {
        let is_impatient = opcode & opcode::AT_ONCE != 0;
        Self { client: from.clone(), number, opcode: opcode & !opcode::AT_ONCE, is_impatient }
    }

    /// What a withdrawal finds it by.
    pub fn key(&self) -> (WorkerId, u64) {
        (self.client.id(), self.number)
    }
}

pub(crate) struct Outgoing<C> {
    pub to: C,
    pub header: Header,
    pub payload: Payload,
    pub urgency: Urgency,
}

/// The frames that an object wants sent. They must go in this order, before it handles the next.
pub(crate) struct Outbox<C>(pub smallvec::SmallVec<[Outgoing<C>; 2]>);

impl<C> Default for Outbox<C> {
    #[inline]
    fn default() -> Self {
        Self(smallvec::SmallVec::new())
    }
}

impl<C: Client> Outbox<C> {
    pub fn tell(&mut self, to: &C, message: Message, payload: Payload, urgency: Urgency) {
        self.0.push(Outgoing {
            to: to.clone(),
            header: message.header(kind::MESSAGE),
            payload,
            urgency,
        });
    }

    pub fn respond(&mut self, to: Requester<C>, Response { code, value, payload }: Response) {
        let header =
            Header { kind: kind::RESPONSE, flags: code, depth: 0, call: to.number, task: value };
        self.0.push(Outgoing { to: to.client, header, payload, urgency: Urgency::Prompt });
    }

    /// Responds with nothing but a code.
    pub fn reply(&mut self, to: Requester<C>, code: u16) {
        self.give(to, code, Ok(Payload::default()));
    }

    /// Responds with a code and a payload, or else with an error.
    pub fn give(&mut self, to: Requester<C>, code: u16, outcome: Outcome) {
        let (code, payload) = match outcome {
            Ok(payload) => (code, payload),
            Err(error) => (code::FAILED, failure::encode(&error)),
        };
        self.respond(to, Response { code, value: 0, payload });
    }
}

/// Requests that wait, in the order of their arrival. Any of them is found without a search.
pub(crate) struct WaitingLine<T> {
    by_arrival: std::collections::BTreeMap<u64, ((WorkerId, u64), T)>,
    by_key: std::collections::BTreeMap<(WorkerId, u64), u64>,
    arrivals: u64,
}

impl<T> Default for WaitingLine<T> {
    fn default() -> Self {
        Self { by_arrival: <_>::default(), by_key: <_>::default(), arrivals: 0 }
    }
}

impl<T> WaitingLine<T> {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.by_arrival.is_empty()
    }

    pub fn push(&mut self, key: (WorkerId, u64), waiter: T) {
        self.arrivals += 1;
        self.by_key.insert(key, self.arrivals);
        self.by_arrival.insert(self.arrivals, (key, waiter));
    }

    pub fn get(&self, key: (WorkerId, u64)) -> Option<&T> {
        Some(&self.by_arrival.get(self.by_key.get(&key)?)?.1)
    }

    pub fn iter(&self) -> impl Iterator<Item = &T> {
        self.by_arrival.values().map(|entry| &entry.1)
    }

    pub fn pop(&mut self) -> Option<T> {
        let (key, waiter) = self.by_arrival.pop_first()?.1;
        self.by_key.remove(&key);
        Some(waiter)
    }

    pub fn remove(&mut self, key: (WorkerId, u64)) -> Option<T> {
        Some(self.by_arrival.remove(&self.by_key.remove(&key)?)?.1)
    }

    pub fn remove_all(&mut self, chosen: impl Fn(&T) -> bool) -> Vec<T> {
        let keys: Vec<_> =
            self.by_arrival.values().filter(|it| chosen(&it.1)).map(|it| it.0).collect();
        keys.into_iter().filter_map(|key| self.remove(key)).collect()
    }
}

//! A topic, as its owner keeps it: who subscribes, and how far each has read.
//!
//! Each item goes straight to every subscriber, who gives credit as it receives them. One that keeps
//! only the newest gives it as they arrive. While such a one has none, its newest items wait here.

use std::collections::VecDeque;

use ringleader_shm::doorbell::Urgency;
use ringleader_shm::frame::{Attachment, Payload};
use ringleader_shm::heap::Token;

use super::frames::{code, opcode};
use super::label::ObjectId;
use super::message::{Client, Message, Outbox, Requester, Response, WaitingLine};
use crate::base::{Error, ErrorKind};

/// In the number of a `PUBLISHED` message: it has taken the last credit, so more must come at once.
pub(crate) const EXHAUSTS: u64 = 1;
/// The same: the item could not be sent, and the body says why.
pub(crate) const UNSENT: u64 = 2;

pub(crate) fn closed() -> Error {
    Error::new(ErrorKind::Closed, "the topic is closed")
}

struct Subscriber<C> {
    client: C,
    id: ObjectId,
    /// These count from its first item.
    sent: u64,
    credited: u64,
    /// How many of the newest items it wants, if it may miss others.
    keep: Option<usize>,
    /// It has been sent its last credit's item, and has not answered.
    is_behind: bool,
    newest: VecDeque<Payload>,
    dropped: u64,
}

impl<C: Client> Subscriber<C> {
    #[inline]
    fn unread(&self) -> u64 {
        self.sent - self.credited
    }

    fn tell(
        &self,
        (opcode, number): (u16, u64),
        payload: Payload,
        urgency: Urgency,
        outbox: &mut Outbox<C>,
    ) {
        outbox.tell(&self.client, Message { object: self.id, opcode, number }, payload, urgency);
    }

    fn catch_up(&mut self, outbox: &mut Outbox<C>) {
        for item in std::mem::take(&mut self.newest) {
            self.sent += 1;
            self.tell((opcode::PUBLISHED, 0), item, Urgency::Silent, outbox);
        }
        (self.credited, self.is_behind) = (self.sent, false);
        self.tell((opcode::CAUGHT_UP, self.dropped), Payload::default(), Urgency::Prompt, outbox);
    }
}

pub(crate) struct Topic<C> {
    capacity: u64,
    subscribers: Vec<Subscriber<C>>,
    /// Items that wait until every subscriber has room.
    offers: WaitingLine<(Requester<C>, Payload)>,
    is_closed: bool,
}

impl<C: Client> Topic<C> {
    pub fn new(capacity: usize) -> Self {
        Self {
            capacity: capacity as u64,
            subscribers: Vec::new(),
            offers: WaitingLine::default(),
            is_closed: false,
        }
    }

    /// The processes that subscribe, each as often as it does.
    pub fn clients(&self) -> impl Iterator<Item = &C> {
        self.subscribers.iter().map(|it| &it.client)
    }

    /// How many items its slowest subscriber has not given credit for.
    #[inline]
    fn depth(&self) -> u64 {
        self.subscribers.iter().map(Subscriber::unread).max().unwrap_or(0)
    }

    /// That number, its capacity, and how many subscribe.
    pub fn fullness(&self) -> (usize, usize, usize) {
        (self.depth() as usize, self.capacity as usize, self.subscribers.len())
    }

    /// Whether the next item may take some subscriber's last credit.
    #[inline]
    pub fn is_nearly_full(&self) -> bool {
        self.depth() + 1 >= self.capacity
    }

    #[inline]
    fn has_room(&self) -> bool {
        self.subscribers.iter().all(|it| it.keep.is_some() || it.unread() < self.capacity)
    }

    /// Publishes an item of the owner's own, if there is room and nobody waits for that.
    #[inline]
    pub fn try_publish(&mut self, item: &Payload, outbox: &mut Outbox<C>) -> bool {
        let may_publish = !self.is_closed && self.offers.is_empty() && self.has_room();
        if may_publish {
            self.publish(item, outbox);
        }
        may_publish
    }

    #[inline]
    fn publish(&mut self, item: &Payload, outbox: &mut Outbox<C>) {
        for subscriber in &mut self.subscribers {
            if let Some(keep) = subscriber.keep.filter(|_| subscriber.is_behind) {
                if subscriber.newest.len() >= keep {
                    subscriber.newest.pop_front();
                    subscriber.dropped += 1;
                }
                subscriber.newest.push_back(item.share());
                continue;
            }
            subscriber.sent += 1;
            if subscriber.keep.is_some() && subscriber.client.is_owner() {
                subscriber.credited = subscriber.sent;
            }
            let is_last = subscriber.unread() >= self.capacity;
            subscriber.is_behind = is_last && subscriber.keep.is_some();
            // Its service thread then drops what is old, and gives credit.
            let urgency = if subscriber.is_behind { Urgency::Urgent } else { Urgency::Prompt };
            subscriber.tell(
                (opcode::PUBLISHED, if is_last { EXHAUSTS } else { 0 }),
                item.share(),
                urgency,
                outbox,
            );
        }
    }

    /// Each subscriber is given `token`, so that its death is noticed.
    pub fn handle(
        &mut self,
        from: &C,
        message: Message,
        (payload, token): (&mut Payload, &Token),
        outbox: &mut Outbox<C>,
    ) {
        let requester = Requester::new(from, message);
        let [id, number] = bytemuck::try_pod_read_unaligned(payload.body()).unwrap_or([0_u64; 2]);
        let at =
            self.subscribers.iter().position(|it| it.id.0 == id && it.client.id() == from.id());
        let subscriber = at.map(|at| &mut self.subscribers[at]);
        match (requester.opcode, subscriber) {
            (opcode::OFFER, _) => match payload.check() {
                Err(error) => outbox.give(requester, code::FAILED, Err(error.into())),
                Ok(())
                    if requester.is_impatient
                        && !self.is_closed
                        && !(self.offers.is_empty() && self.has_room()) =>
                {
                    outbox.reply(requester, code::NOT_NOW);
                }
                Ok(()) => self.offers.push(requester.key(), (requester, std::mem::take(payload))),
            },
            (opcode::WITHDRAW, _) => {
                self.offers
                    .remove(requester.key())
                    .into_iter()
                    .for_each(|it| outbox.reply(it.0, code::NOT_NOW));
            }
            (opcode::SUBSCRIBE, _) if self.is_closed => {
                outbox.give(requester, code::FAILED, Err(closed()))
            }
            (opcode::SUBSCRIBE, _) => {
                let (client, id, newest) = (from.clone(), ObjectId(id), VecDeque::new());
                self.subscribers.push(Subscriber {
                    client,
                    id,
                    sent: 0,
                    credited: 0,
                    keep: None,
                    is_behind: false,
                    newest,
                    dropped: 0,
                });
                let mut payload = Payload::default();
                payload.push(Attachment::Token(token.clone()));
                outbox.give(requester, code::DONE, Ok(payload));
            }
            (opcode::KEEP, subscriber) => {
                if let Some(subscriber) = subscriber {
                    subscriber.keep = Some((number as usize).max(1));
                    subscriber.catch_up(outbox);
                }
                outbox.reply(requester, code::DONE);
            }
            (opcode::CONSUMED, Some(subscriber)) => {
                subscriber.credited = number.clamp(subscriber.credited, subscriber.sent);
                if subscriber.is_behind && subscriber.unread() == 0 {
                    subscriber.catch_up(outbox);
                }
            }
            (opcode::DETACH, _) => drop(at.map(|at| self.subscribers.remove(at))),
            (opcode::LENGTH, _) => {
                let value = self.clients().filter(|it| it.can_receive()).count() as u64;
                outbox.respond(
                    requester,
                    Response { code: code::DONE, value, payload: <_>::default() },
                );
            }
            (opcode::OPEN | opcode::CLOSE, _) => {
                self.is_closed |= requester.opcode == opcode::CLOSE;
                self.settle(outbox);
                outbox.reply(requester, code::DONE);
            }
            _ => {}
        }
        self.settle(outbox);
    }

    /// Does all that the state now allows.
    fn settle(&mut self, outbox: &mut Outbox<C>) {
        while let Some((publisher, item)) =
            (self.is_closed || self.has_room()).then(|| self.offers.pop()).flatten()
        {
            if self.is_closed {
                outbox.give(publisher, code::FAILED, Err(closed()));
            } else {
                self.publish(&item, outbox);
                outbox.reply(publisher, code::DONE);
            }
        }
        for mut subscriber in self.subscribers.extract_if(.., |_| self.is_closed) {
            subscriber.catch_up(outbox);
            subscriber.tell((opcode::UNPUBLISHED, 0), Payload::default(), Urgency::Prompt, outbox);
        }
    }

    /// Some handles or processes may be gone.
    pub fn review(&mut self, has_handles: bool, outbox: &mut Outbox<C>) {
        self.is_closed |= !has_handles;
        self.subscribers.retain(|it| it.client.is_alive());
        self.offers.remove_all(|offer| !offer.0.client.is_alive());
        self.settle(outbox);
    }
}

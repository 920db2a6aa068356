//! This process's subscriptions to the peer's topics: the items that have come, and the credit for them.

use ringleader_shm::doorbell::Urgency;
use ringleader_shm::frame::{Header, Payload};
use ringleader_shm::link::Lane;

use super::requests::lost_with;
use super::state::{Inbox, Locked, State};
use crate::base::Result;
use crate::protocol::call::CallEvent;
use crate::protocol::message::Message;
use crate::protocol::topic::{EXHAUSTS, UNSENT, closed};
use crate::protocol::{ObjectId, failure, kind, opcode};

/// Credit that a subscriber must send to a topic's owner.
pub(crate) struct Receipt {
    pub message: Message,
    pub payload: Payload,
    pub urgency: Urgency,
}

/// The body of a message about a subscription.
pub(crate) fn about(id: ObjectId, number: u64) -> Payload {
    let mut payload = Payload::default();
    payload.set_body(bytemuck::cast_slice(&[id.0, number]));
    payload
}

impl Inbox {
    /// Counts an item that no longer takes up room.
    #[inline(always)]
    fn count(&mut self, id: ObjectId, marks: u64) -> Option<Receipt> {
        self.consumed += 1;
        let is_urgent = marks & EXHAUSTS != 0;
        (is_urgent || self.consumed - self.reported >= self.credit_batch).then(|| {
            self.reported = self.consumed;
            Receipt {
                message: Message { object: self.topic, opcode: opcode::CONSUMED, number: 0 },
                payload: about(id, self.consumed),
                urgency: if is_urgent { Urgency::Urgent } else { Urgency::Prompt },
            }
        })
    }

    fn trim(&mut self) {
        while self.keep.is_some_and(|keep| self.items.len() > keep) {
            self.items.pop_front();
            self.dropped_here += 1;
        }
    }
}

impl Locked<'_> {
    pub fn open_subscription(&mut self, id: ObjectId, topic: ObjectId, capacity: usize) {
        let credit_batch = (capacity as u64 / 2).max(1);
        self.subscriptions.insert(id, Inbox { topic, credit_batch, ..Inbox::default() });
    }

    pub fn close_subscription(&mut self, id: ObjectId) {
        self.subscriptions.remove(&id);
    }

    /// From now on, only so many items are kept.
    pub fn keep_newest(&mut self, id: ObjectId, count: usize) {
        let Some(inbox) = self.subscriptions.get_mut(&id) else { return };
        if inbox.keep.replace(count).is_none() {
            inbox.consumed += inbox.items.len() as u64;
        }
        inbox.trim();
    }

    /// Handles a message of a topic's owner.
    pub fn on_publication(&mut self, header: &Header, payload: &mut Payload) {
        let Message { object: id, opcode, number } = Message::of(header);
        let Some(inbox) = self.subscriptions.get_mut(&id) else { return payload.clear() };
        let mut receipt = None;
        match opcode {
            opcode::PUBLISHED => {
                inbox.items.push_back((std::mem::take(payload), number));
                if inbox.keep.is_some() {
                    inbox.is_behind |= number & EXHAUSTS != 0;
                    receipt = inbox.count(id, number);
                    inbox.trim();
                }
            }
            opcode::CAUGHT_UP => {
                (inbox.is_behind, inbox.dropped_there) = (false, number);
                inbox.catch_ups += 1;
            }
            _ => inbox.is_ended = true,
        }
        if let Some(Receipt { message, payload, urgency }) =
            receipt.filter(|_| !self.connection.is_self())
        {
            let _ = self.send(&message.header(kind::MESSAGE), &payload, urgency);
        }
        self.count_change();
        let wakers = self.link_waiters.drain();
        self.calls.events.extend(wakers.map(CallEvent::Wake));
    }

    /// Puts the next item in `item`. `None` if there is none yet. The error is the topic's end, or
    /// stands for one item.
    #[inline(always)]
    pub fn take_publication(
        &mut self,
        id: ObjectId,
        item: &mut Payload,
    ) -> Option<(Result<()>, Option<Receipt>)> {
        let State { subscriptions, link, end, .. } = &mut **self;
        let inbox = subscriptions.get_mut(&id)?;
        let is_it =
            |it: &Header| (it.kind, it.flags, it.task) == (kind::MESSAGE, opcode::PUBLISHED, id.0);
        let marks = match inbox.items.pop_front() {
            Some((first, marks)) => {
                *item = first;
                marks
            }
            None if inbox.is_ended => return Some((Err(closed()), None)),
            None => match link.as_mut().filter(|_| inbox.keep.is_none() && end.is_none()) {
                Some(link) => link.receive_line(Lane::Control, is_it, item)?.call,
                None => return end.clone().map(|why| (Err(lost_with(why)), None)),
            },
        };
        let receipt = inbox.keep.is_none().then(|| inbox.count(id, marks)).flatten();
        Some((if marks & UNSENT == 0 { Ok(()) } else { Err(failure::decode(item)) }, receipt))
    }

    /// Whether [`Self::take_publication`] has something.
    pub fn has_publication(&self, id: ObjectId) -> bool {
        self.end.is_some()
            || self.subscriptions.get(&id).is_some_and(|it| it.is_ended || !it.items.is_empty())
    }

    /// If the owner may hold newer items than are here: how often it has sent such ones before.
    pub fn lag_of(&self, id: ObjectId) -> Option<u64> {
        self.subscriptions
            .get(&id)
            .filter(|it| it.is_behind && self.end.is_none())
            .map(|it| it.catch_ups)
    }

    /// The owner does not answer, so what is here counts as the newest.
    pub fn forget_lag(&mut self, id: ObjectId) {
        self.subscriptions.get_mut(&id).into_iter().for_each(|it| it.is_behind = false);
    }

    pub fn dropped_publications(&self, id: ObjectId) -> u64 {
        self.subscriptions.get(&id).map_or(0, |it| it.dropped_here + it.dropped_there)
    }
}

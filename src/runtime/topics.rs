//! Publishes to a topic that this process owns, and waits for the items of any.

use std::slice;
use std::sync::Arc;
use std::task::Waker;

use ringleader_shm::frame::Payload;
use ringleader_shm::lock;

use super::node::{Node, Peer};
use super::object_table::{Object, OwnedTopic};
use super::wait::Condition;
use crate::base::waiters::Place;
use crate::connection::{Connection, Connections};
use crate::protocol::ObjectId;
use crate::protocol::admission::Awaited;
use crate::protocol::message::Outbox;

impl Node {
    pub fn owned_topic(&self, id: ObjectId) -> Option<Arc<OwnedTopic>> {
        if let Object::Topic(topic) = self.object(id)? { Some(topic) } else { None }
    }
}

impl OwnedTopic {
    /// The connections to its subscribers.
    pub fn clients(&self) -> Connections {
        lock(&self.state).clients().cloned().collect()
    }

    /// Publishes an item if there is room.
    #[inline]
    pub fn try_publish(&self, node: &Node, item: &Payload) -> bool {
        let mut topic = lock(&self.state);
        if topic.is_nearly_full() && topic.clients().any(|it| it.has_frames()) {
            // Credit wakes nobody until it is needed.
            drop(topic);
            self.clients().iter().for_each(|it| node.drive_if_ready(it));
            topic = lock(&self.state);
        }
        node.with_effects(|effects| {
            let (mut topic, mut outbox) = (topic, Outbox::default());
            let is_published = topic.try_publish(item, &mut outbox);
            node.send_outbox(outbox, effects);
            is_published
        })
    }
}

/// Met when a subscription has an item or has ended; or else when it has caught up with its topic.
pub(crate) struct SubscriptionWait<'a> {
    owner: &'a Peer,
    id: ObjectId,
    /// For the second kind, the [lag](crate::connection::Locked::lag_of) that it waits out.
    lag: Option<u64>,
    awaited: Awaited,
    seen: u64,
    place: Place,
}

impl<'a> SubscriptionWait<'a> {
    pub fn for_item(owner: &'a Peer, id: ObjectId, awaited: Awaited) -> Self {
        Self { owner, id, lag: None, awaited, seen: 0, place: Place::default() }
    }

    pub fn to_catch_up(owner: &'a Peer, id: ObjectId, lag: u64) -> Self {
        Self {
            owner,
            id,
            lag: Some(lag),
            awaited: Awaited::Answer,
            seen: 0,
            place: Place::default(),
        }
    }
}

impl Condition for SubscriptionWait<'_> {
    type Output = ();

    fn connections(&self) -> &[Arc<Connection>] {
        slice::from_ref(&self.owner.connection)
    }

    fn poll(&mut self, node: &Node, waker: Option<&Waker>) -> Option<()> {
        node.drive_if_ready(&self.owner.connection);
        let mut locked = self.owner.connection.lock();
        self.seen = self.owner.connection.version();
        let is_met = match self.lag {
            Some(lag) => locked.lag_of(self.id) != Some(lag),
            None => locked.has_publication(self.id),
        };
        locked.link_waiters.register(&mut self.place, waker.filter(|_| !is_met));
        is_met.then_some(())
    }

    fn has_changed(&self, _: &Node) -> bool {
        self.owner.connection.has_frames() || self.owner.connection.version() != self.seen
    }

    fn awaited(&self) -> Awaited {
        self.awaited.clone()
    }
}

impl Drop for SubscriptionWait<'_> {
    fn drop(&mut self) {
        if self.place.is_taken() && !self.owner.node.is_inherited() {
            self.owner.connection.lock().link_waiters.leave(&mut self.place);
        }
    }
}

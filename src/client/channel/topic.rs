//! One stream of items for any number of subscribers.

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;
use std::time::Duration;

use ringleader_shm::frame::{Attachment, Payload};
use rkyv::with::Identity;

use super::end::End;
use super::error::SendError;
use super::subscription::Subscription;
use crate::base::{Error, ErrorKind, Result};
use crate::client::address::{Address, TimeLimit};
use crate::client::archived::{Handle, Words, archive_handle};
use crate::client::worker::Worker;
use crate::codec;
use crate::codec::parameters::{Owned, Travels};
use crate::protocol::message::Response;
use crate::protocol::{ObjectId, Role, code, opcode};
use crate::runtime::{OwnedTopic, Request};

const MAX_CAPACITY: usize = 1 << 16;

/// Gives each item that is published to every [`Subscription`]. A large item is written once, and all
/// subscribers on its host read that memory. [`Worker::topic`] makes one.
///
/// It can be cloned and passed to any process of the cluster, there to publish or to subscribe. The
/// topic is closed when the last clone is dropped. A task that was given one holds it until it returns,
/// so [`close`](Self::close) a topic whose subscribers read to its end.
pub struct Topic<T>(Arc<Shared>, PhantomData<fn(T) -> T>);

struct Shared {
    end: End,
    /// The topic itself, in its owner.
    local: Option<Arc<OwnedTopic>>,
}

impl Worker {
    /// A topic that this worker owns. Each subscriber may be `capacity` items behind, from 1 to
    /// 65,536, before publishing waits for it.
    ///
    /// Let the publisher own it: items then go straight to the subscribers, who also learn of its
    /// death. Other processes publish through the owner, with a round trip for each item.
    ///
    /// ```
    /// # fn main() -> ringleader::Result<()> {
    /// # ringleader::init();
    /// # let cluster = ringleader::Cluster::builder().workers(1).start()?;
    /// let prices = cluster.leader().topic::<f64>(16)?;
    /// let (all, latest) = (prices.subscribe(), prices.subscribe().drop_oldest(1));
    /// prices.publish(1.5)?;
    /// prices.publish(2.5)?;
    /// assert_eq!((all.recv()?, latest.recv()?), (1.5, 2.5));
    /// # Ok(()) }
    /// ```
    pub fn topic<T: Travels>(&self, capacity: usize) -> Result<Topic<T>> {
        if !(1..=MAX_CAPACITY).contains(&capacity) {
            let kind = if capacity == 0 { ErrorKind::Invalid } else { ErrorKind::TooLarge };
            return Err(Error::new(
                kind,
                format!("a topic's capacity is from 1 to {MAX_CAPACITY}, not {capacity}"),
            ));
        }
        let (node, mut payload) = (&self.0.node, Payload::default());
        let object = ObjectId(node.new_number());
        let mint = |role| Address::mint(&self.0, object, role, capacity);
        let (handle, subscribers) = (mint(Role::Topic)?, mint(Role::Subscriber)?);
        payload
            .attach([&handle, &subscribers].map(|it| Attachment::Token(it.token.clone())).into());
        node.wait_for(handle.request(opcode::OPEN, &mut payload)?)??;
        Ok(Topic::new(handle))
    }
}

/// The item stays with the publisher, so that it can be given back.
#[inline(always)]
fn write<T: Travels>(item: &T, payload: &mut Payload) -> Result<()> {
    let attachments = codec::encode::<Owned<T, Identity>>(item, payload);
    let attachments = attachments.map_err(|error| error.during("cannot encode the item"))?;
    match attachments.has_moves() {
        true => Err(Error::invalid("a `BufferMut` cannot go to many subscribers: freeze it")),
        false => attachments.commit(payload),
    }
}

fn is_accepted(response: Result<Response>, if_declined: ErrorKind) -> Result<()> {
    match response?.code {
        code::DONE => Ok(()),
        _ => Err(Error::new(if_declined, "a subscriber of the topic has no room")),
    }
}

impl Shared {
    #[inline(always)]
    fn publish_here(&self, item: &Payload) -> Result<bool> {
        let owner = &self.end.address.owner;
        owner.node.check_process()?;
        let topic = self.local.as_ref().filter(|_| owner.connection.is_alive());
        Ok(topic.is_some_and(|it| it.try_publish(&owner.node, item)))
    }

    fn offer(&self, item: &mut Payload, flags: u16) -> Result<Request> {
        let mut request = self.end.request(opcode::OFFER | flags, item, 0)?;
        request.sources = self.local.as_deref().map(OwnedTopic::clients);
        Ok(request)
    }

    #[inline(never)]
    fn publish_slowly(&self, item: &mut Payload, flags: u16, limit: TimeLimit) -> Result<()> {
        let silent = || {
            Error::new(
                ErrorKind::TimedOut,
                "the topic's owner does not answer, and may yet get the item",
            )
        };
        let response = self.end.wait_or_withdraw(&mut self.offer(item, flags)?, limit)?;
        is_accepted(
            response.ok_or_else(silent)?,
            if flags == 0 { ErrorKind::TimedOut } else { ErrorKind::Full },
        )
    }
}

impl<T> Topic<T> {
    fn new(address: Address) -> Self {
        let local = address.node().owned_topic(address.label.object);
        Self(Arc::new(Shared { end: End::new(address), local }), PhantomData)
    }

    /// Gets every item that is published from now on, and so waits for the owner to answer. If that
    /// cannot be, as when the topic is closed, receiving tells why.
    pub fn subscribe(&self) -> Subscription<T> {
        Subscription::new(&self.0.end.address)
    }

    /// How many subscriptions it has.
    pub fn subscriber_count(&self) -> Result<usize> {
        self.0.end.request_and_wait(opcode::LENGTH).map(|count| count as usize)
    }

    /// Takes no more items. Subscribers still get those that were published.
    pub fn close(&self) -> Result<()> {
        self.0.end.request_and_wait(opcode::CLOSE).map(drop)
    }

    /// The process that keeps it.
    pub fn owner(&self) -> Worker {
        Worker(self.0.end.address.owner.clone())
    }
}

impl<T: Travels> Topic<T> {
    /// Sends an item to all subscribers; with none, it is dropped. It waits while one of them has no
    /// room, unless that one [drops the oldest](Subscription::drop_oldest).
    #[inline]
    pub fn publish(&self, item: T) -> Result<(), SendError<T>> {
        self.publish_with(item, 0, || TimeLimit::NONE)
    }

    /// Like [`publish`](Self::publish), but fails with `Full` instead of waiting for room. It may wait
    /// for the owner's answer.
    pub fn try_publish(&self, item: T) -> Result<(), SendError<T>> {
        self.publish_with(item, opcode::AT_ONCE, TimeLimit::at_once)
    }

    /// Like [`publish`](Self::publish), but fails with `TimedOut` after `timeout`.
    pub fn publish_timeout(&self, item: T, timeout: Duration) -> Result<(), SendError<T>> {
        self.publish_with(item, 0, || TimeLimit::after(timeout))
    }

    /// [`publish`](Self::publish) for async code. If the future is dropped, the item may or may not
    /// have been published.
    pub async fn publish_async(&self, item: T) -> Result<(), SendError<T>> {
        let mut payload = Payload::default();
        let outcome = match write(&item, &mut payload).and_then(|()| self.0.publish_here(&payload))
        {
            Ok(false) => match self.0.offer(&mut payload, 0) {
                Ok(request) => is_accepted(
                    self.0.end.address.node().wait_async(request).await,
                    ErrorKind::Full,
                ),
                Err(error) => Err(error),
            },
            done => done.map(drop),
        };
        outcome.map_err(|error| SendError::new(error, Some(item)))
    }

    #[inline(always)]
    fn publish_with(
        &self,
        item: T,
        flags: u16,
        limit: impl FnOnce() -> TimeLimit,
    ) -> Result<(), SendError<T>> {
        let mut payload = Payload::default();
        let outcome = match write(&item, &mut payload).and_then(|()| self.0.publish_here(&payload))
        {
            Ok(false) => self.0.publish_slowly(&mut payload, flags, limit()),
            done => done.map(drop),
        };
        outcome.map_err(|error| SendError::new(error, Some(item)))
    }
}

impl<T> Clone for Topic<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone(), PhantomData)
    }
}

impl<T> Handle for Topic<T> {
    fn to_words(&self) -> Result<Vec<u64>> {
        Words::for_token(&self.0.end.address.token)
    }

    fn from_words(words: Words) -> Result<Self> {
        Address::open(words.token()?, &[Role::Topic]).map(Self::new)
    }
}

archive_handle!(Topic<T>);

impl<T> fmt::Debug for Topic<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (owner, capacity) = (self.owner().id().get(), self.0.end.address.label.capacity);
        f.debug_struct("Topic").field("owner", &owner).field("capacity", &capacity).finish()
    }
}

//! The end of a topic that items come out of.

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ringleader_shm::doorbell::Urgency;
use ringleader_shm::frame::{Attachment, Payload};
use ringleader_shm::heap::Token;
use ringleader_shm::wait::SpinWait;
use rkyv::Archive;

use crate::base::{Error, ErrorKind, Result};
use crate::client::address::{Address, TimeLimit};
use crate::client::archived::malformed;
use crate::client::view::View;
use crate::codec::parameters::Travels;
use crate::codec::{self, Checked};
use crate::connection::{Receipt, about};
use crate::protocol::admission::Awaited;
use crate::protocol::message::Message;
use crate::protocol::{ObjectId, opcode};
use crate::runtime::{Peer, SubscriptionWait};
use crate::task::current::check_cancellation;

/// Receives the items of a [`Topic`](crate::Topic), in their order, in the process that has
/// subscribed. When it is dropped, or that process dies, the publisher goes on without it.
///
/// After the last item of a closed topic, receiving fails with `Closed`. It fails with `WorkerDied`
/// instead if the owner has died.
#[must_use = "the subscription ends when this is dropped"]
pub struct Subscription<T> {
    owner: Arc<Peer>,
    topic: ObjectId,
    id: ObjectId,
    /// The owner learns from this that the process has died. Or why it could not subscribe.
    token: Result<Token>,
    keeps_newest: bool,
    item: PhantomData<fn() -> T>,
}

#[cold]
fn undecodable(error: Error) -> Error {
    error.during("cannot decode an item of the topic")
}

impl<T> Subscription<T> {
    pub(super) fn new(topic: &Address) -> Self {
        let (Peer { node, connection }, label) = (&*topic.owner, topic.label);
        let id = ObjectId(node.new_number());
        let token = node.check_process().and_then(|()| {
            connection.lock().open_subscription(id, label.object, label.capacity);
            match node
                .wait_for(topic.request(opcode::SUBSCRIBE, &mut about(id, 0))?)??
                .payload
                .pop()
            {
                Some(Attachment::Token(token)) => Ok(token),
                _ => Err(malformed()),
            }
        });
        Self {
            owner: topic.owner.clone(),
            topic: label.object,
            id,
            token,
            keeps_newest: false,
            item: PhantomData,
        }
    }

    /// Keeps only the `count` newest items (and at least one) that have not been received, and never
    /// holds the publisher back, even while this process is stopped.
    ///
    /// A receive then first asks the owner for any newer items that it has held back. If the owner is
    /// stopped, even `try_recv` waits a second for that.
    pub fn drop_oldest(mut self, count: usize) -> Self {
        let Peer { node, connection } = &*self.owner;
        if self.token.is_ok() && !node.is_inherited() {
            connection.lock().keep_newest(self.id, count.max(1));
            self.keeps_newest = true;
            // A topic that is gone has sent its last item, or has ended with its owner.
            let request =
                self.owner.request(self.topic, opcode::KEEP, &mut about(self.id, count as u64));
            request.ok().map(|mut it| node.block_on(&mut it, TimeLimit::at_once().last));
        }
        self
    }

    /// How many items it has missed by [dropping the oldest](Self::drop_oldest).
    pub fn dropped(&self) -> u64 {
        match self.owner.node.is_inherited() {
            true => 0,
            false => self.owner.connection.lock().dropped_publications(self.id),
        }
    }

    #[inline(always)]
    fn check(&self) -> Result<&Token> {
        self.owner.node.check_process()?;
        self.token.as_ref().map_err(Error::clone)
    }

    /// Reads the ring, so that old items are dropped. Returns what to wait for if the owner has newer ones.
    fn refresh(&self) -> Option<SubscriptionWait<'_>> {
        self.owner.node.drive(&self.owner.connection);
        let lag = self.owner.connection.lock().lag_of(self.id)?;
        Some(SubscriptionWait::to_catch_up(&self.owner, self.id, lag))
    }

    #[inline(never)]
    fn catch_up(&self, deadline: Option<Instant>) {
        let limit = TimeLimit::after(Duration::ZERO).last;
        let limit = if deadline.is_some() { limit } else { TimeLimit::at_once().last };
        if self.refresh().is_some_and(|mut it| self.owner.node.block_on(&mut it, limit).is_none()) {
            self.owner.connection.lock().forget_lag(self.id);
        }
    }

    /// Puts the next item in `item`, if one is here.
    #[inline(always)]
    fn take(&self, item: &mut Payload) -> Option<Result<()>> {
        let Peer { node, connection } = &*self.owner;
        loop {
            let taken = connection.lock().take_publication(self.id, item);
            if let Some((outcome, receipt)) = taken {
                if let Some(Receipt { message, mut payload, urgency }) = receipt {
                    let _ = node.tell(connection, message, &mut payload, urgency);
                }
                return Some(outcome);
            } else if !connection.has_frames() {
                return None;
            }
            node.drive(connection);
        }
    }

    fn wait_for_item(&self, token: &Token) -> SubscriptionWait<'_> {
        let awaited = Awaited::Channel { end: token.clone(), is_only_handle: false };
        SubscriptionWait::for_item(&self.owner, self.id, awaited)
    }

    /// False at the deadline.
    #[inline(always)]
    fn receive(&self, item: &mut Payload, deadline: Option<Instant>) -> Result<bool> {
        let (token, Peer { node, connection }) = (self.check()?, &*self.owner);
        loop {
            check_cancellation()?;
            if self.keeps_newest {
                self.catch_up(deadline);
            }
            if let Some(outcome) = self.take(item) {
                return outcome.map(|()| true);
            }
            // The next item is often a moment away, and a wait takes longer than that to set up.
            let mut spin = SpinWait::new(node.config.wait_policy);
            if spin.watch(connection.shares_cpu(), || connection.has_frames()) {
                spin.finish();
                if deadline.is_none_or(|it| Instant::now() < it) {
                    continue;
                }
            }
            if node.wait(&mut self.wait_for_item(token), deadline)?.is_none() {
                return Ok(false);
            }
        }
    }
}

impl<T: Travels> Subscription<T> {
    /// Waits for an item.
    #[inline]
    pub fn recv(&self) -> Result<T> {
        let mut item = Payload::default();
        self.receive(&mut item, None)?;
        codec::decode_owned(&mut item).map_err(undecodable)
    }

    /// Like [`recv`](Self::recv), but gives `None` instead of waiting for an item.
    pub fn try_recv(&self) -> Result<Option<T>> {
        let mut item = Payload::default();
        self.check()?;
        if self.keeps_newest {
            self.catch_up(None);
        }
        let taken = self.take(&mut item).transpose()?;
        taken.map(|()| codec::decode_owned(&mut item).map_err(undecodable)).transpose()
    }

    /// Like [`recv`](Self::recv), but gives `None` after `timeout`.
    pub fn recv_timeout(&self, timeout: Duration) -> Result<Option<T>> {
        let mut item = Payload::default();
        let has_item = self.receive(&mut item, Instant::now().checked_add(timeout))?;
        has_item.then(|| codec::decode_owned(&mut item).map_err(undecodable)).transpose()
    }

    /// [`recv`](Self::recv) for async code. Dropping the future loses no item.
    pub async fn recv_async(&self) -> Result<T> {
        let (token, node, mut item) = (self.check()?, &self.owner.node, Payload::default());
        loop {
            if let Some(catching_up) = self.keeps_newest.then(|| self.refresh()).flatten() {
                node.wait_async(catching_up).await;
            }
            if let Some(outcome) = self.take(&mut item) {
                return outcome.and_then(|()| codec::decode_owned(&mut item).map_err(undecodable));
            }
            node.wait_async(self.wait_for_item(token)).await;
        }
    }

    /// The items, until the topic is closed. If it ends in another way, the last is that error.
    pub fn iter(&self) -> impl Iterator<Item = Result<T>> {
        let mut has_ended = false;
        std::iter::from_fn(move || {
            let item = (!has_ended).then(|| self.recv())?;
            let kind = item.as_ref().err().map(Error::kind);
            has_ended = self.check().is_err()
                || matches!(
                    kind,
                    Some(ErrorKind::Closed | ErrorKind::WorkerDied | ErrorKind::Cancelled)
                );
            Some(item).filter(|_| kind != Some(ErrorKind::Closed))
        })
    }
}

impl<T: Archive<Archived: Checked>> Subscription<T> {
    /// Like [`recv`](Self::recv), but gives the item in place, so that a large one is not copied.
    pub fn recv_view(&self) -> Result<View<T>> {
        let mut item = Payload::default();
        self.receive(&mut item, None)?;
        View::new(item).map_err(undecodable)
    }
}

impl<T> Drop for Subscription<T> {
    fn drop(&mut self) {
        let Peer { node, connection } = &*self.owner;
        if !node.is_inherited() {
            connection.lock().close_subscription(self.id);
            let message = Message { object: self.topic, opcode: opcode::DETACH, number: 0 };
            let _ = node.tell(connection, message, &mut about(self.id, 0), Urgency::Urgent);
        }
    }
}

impl<T> fmt::Debug for Subscription<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Subscription")
            .field("owner", &self.owner.connection.id.get())
            .finish_non_exhaustive()
    }
}

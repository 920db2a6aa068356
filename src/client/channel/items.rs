//! A channel as an iterator, and as a stream.

use std::fmt;
use std::iter::FusedIterator;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures_core::Stream;

use super::receiver::{Received, Receiver, Taking, certain, decode};
use crate::base::{ErrorKind, Result, WorkerId};
use crate::client::address::TimeLimit;
use crate::codec::parameters::Travels;
use crate::protocol::channel::Item;
use crate::protocol::opcode;

impl<T: Travels> Receiver<T> {
    /// The items until the channel is closed, with any death as an error among them.
    pub fn iter(&self) -> Items<T> {
        self.clone().into_iter()
    }
}

/// The items of a channel. See [`Receiver::iter`].
#[must_use = "no item is received until it is asked for"]
pub struct Items<T> {
    /// `None` once it has ended.
    receiver: Option<Receiver<T>>,
    /// The workers whose deaths have been yielded.
    dead: Vec<WorkerId>,
}

impl<T: Travels> Items<T> {
    #[inline]
    fn yielded(&mut self, received: Received) -> Option<Result<T>> {
        match received {
            Received::Item(Item::Death(error)) => {
                self.dead.extend(error.worker());
                Some(Err(error))
            }
            Received::Ended(error) => {
                let has_owner = self.receiver.take()?.end().address.owner.connection.is_alive();
                let is_old = error.worker().is_some_and(|worker| self.dead.contains(&worker));
                (!has_owner || error.kind() != ErrorKind::Closed && !is_old).then_some(Err(error))
            }
            Received::Interrupted(error) => self.receiver.take().map(|_| Err(error)),
            other => Some(certain(other.open(decode))),
        }
    }
}

impl<T: Travels> Iterator for Items<T> {
    type Item = Result<T>;

    #[inline]
    fn next(&mut self) -> Option<Result<T>> {
        let end = &self.receiver.as_ref()?.0;
        if let Some(item) = end.take_small(Some, || None) {
            return Some(item);
        }
        let received = end.receive(opcode::TAKE, TimeLimit::NONE);
        self.yielded(received)
    }
}

impl<T: Travels> FusedIterator for Items<T> {}

impl<T: Travels> Items<T> {
    /// The same items, for async code.
    pub fn into_stream(self) -> impl Stream<Item = Result<T>> + Send + Unpin {
        ItemStream(self, Taking::default())
    }
}

struct ItemStream<T>(Items<T>, Taking);

impl<T: Travels> Stream for ItemStream<T> {
    type Item = Result<T>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Result<T>>> {
        let Self(Items { receiver: Some(receiver), .. }, taking) = &mut *self else {
            return Poll::Ready(None);
        };
        let received = ready!(taking.poll(&receiver.0, context));
        Poll::Ready(self.0.yielded(received))
    }
}

impl<T: Travels> IntoIterator for Receiver<T> {
    type Item = Result<T>;
    type IntoIter = Items<T>;

    fn into_iter(self) -> Items<T> {
        Items { receiver: Some(self), dead: Vec::new() }
    }
}

impl<T: Travels> IntoIterator for &Receiver<T> {
    type Item = Result<T>;
    type IntoIter = Items<T>;

    fn into_iter(self) -> Items<T> {
        self.iter()
    }
}

impl<T> fmt::Debug for Items<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Items").field(&self.receiver).finish()
    }
}

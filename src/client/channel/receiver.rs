//! The end of a channel that items come out of.

use std::marker::PhantomData;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use ringleader_shm::frame::{Payload, SmallBody};
use rkyv::Archive;

use super::end::{End, define_end};
use crate::base::{Error, Result};
use crate::client::address::{Readiness, TimeLimit};
use crate::client::view::View;
use crate::codec::parameters::Travels;
use crate::codec::{self, Checked};
use crate::protocol::channel::Item;
use crate::protocol::message::Response;
use crate::protocol::{Role, code, failure, opcode};
use crate::runtime::{AsyncWait, Node, Peer, Request};
use crate::task::current::check_cancellation;

/// Takes items out of a [channel](crate::Worker::channel). Each item goes to one receiver.
///
/// When a closed channel is empty, receiving fails with `Closed`. It fails with `WorkerDied`
/// instead if the owner has died, or a process died with a sender. If other senders were left, that
/// death is also an error in the place of an item, and their items follow it.
///
/// When the last receiver in any process is dropped, the channel is closed and emptied.
///
/// In a job that has been cancelled, a receive that could wait takes no item, and fails with
/// `Cancelled`.
pub struct Receiver<T>(pub(super) Arc<Shared>, PhantomData<fn() -> T>);

pub(super) struct Shared {
    end: End,
    /// Whether the connection to the owner keeps the copies of items that it is sent in advance.
    wants_prefetch: AtomicBool,
}

impl Drop for Shared {
    fn drop(&mut self) {
        let Peer { node, connection } = &*self.end.address.owner;
        if *self.wants_prefetch.get_mut() && !node.is_inherited() {
            connection.lock().want_prefetch(self.end.address.label.object, false);
        }
    }
}

pub(super) enum Received {
    Item(Item),
    Nothing,
    Ended(Error),
    /// The task that waits is cancelled, or would wait for ever.
    Interrupted(Error),
}

impl Received {
    #[inline]
    pub fn open<R>(self, read: impl FnOnce(Item) -> Result<R>) -> Result<Option<R>> {
        match self {
            Self::Item(item) => read(item).map(Some),
            Self::Nothing => Ok(None),
            Self::Ended(error) | Self::Interrupted(error) => Err(error),
        }
    }
}

impl Shared {
    /// Gives `wrap` the next item, if it is small and can be had without a request. An `Option` around the
    /// result would cost a copy of the item.
    #[inline(always)]
    pub fn take_small<T: Travels, R>(
        &self,
        wrap: impl FnOnce(Result<T>) -> R,
        otherwise: impl FnOnce() -> R,
    ) -> R {
        let (may_take, mut body) = (check_cancellation().is_ok(), SmallBody::default());
        match self.end.owned().filter(|_| may_take).map(|it| it.pop_small(&mut body)) {
            // With a constant length, the bytes go from the queue to the value in registers.
            Some(Some(len)) if len == size_of::<T::Wire>() => {
                wrap(decode_small(size_of::<T::Wire>(), &body))
            }
            Some(Some(len)) => out_of_line(move || wrap(decode(Item::Small { len, body }))),
            None if may_take => out_of_line(|| {
                let mut body = SmallBody::default();
                match self.take_copy(true, &mut body) {
                    Some(len) if len == size_of::<T::Wire>() => {
                        wrap(decode_small(size_of::<T::Wire>(), &body))
                    }
                    Some(len) => wrap(decode(Item::Small { len, body })),
                    None => otherwise(),
                }
            }),
            _ => out_of_line(otherwise),
        }
    }

    #[inline(always)]
    fn take_copy(&self, may_linger: bool, body: &mut SmallBody) -> Option<usize> {
        let address = &self.end.address;
        let may_have_copies = self.wants_prefetch.load(Relaxed) && !address.node().is_inherited();
        may_have_copies.then(|| address.owner.take_copy(address.label.object, may_linger, body))?
    }

    /// The next item, if it can be had without a request.
    fn pop(&self, opcode: u16) -> Option<Item> {
        let mut body = SmallBody::default();
        match self.end.owned() {
            _ if opcode & !opcode::AT_ONCE != opcode::TAKE => None,
            Some(channel) => channel.pop(self.end.address.node(), opcode == opcode::TAKE),
            None => self.take_copy(false, &mut body).map(|len| Item::Small { len, body }),
        }
    }

    fn request(self: &Arc<Self>, opcode: u16) -> Result<Request> {
        let Peer { node, connection } = &*self.end.address.owner;
        if self.end.local.is_none() && !node.is_inherited() {
            self.wants_prefetch.store(true, Relaxed);
            connection.lock().want_prefetch(self.end.address.label.object, true);
        }
        self.end.request(opcode, &mut Payload::default(), Arc::strong_count(self))
    }

    pub fn receive(self: &Arc<Self>, opcode: u16, limit: TimeLimit) -> Received {
        let check = || if opcode == opcode::TAKE { check_cancellation() } else { Ok(()) };
        loop {
            if let Err(error) = check() {
                return Received::Interrupted(error);
            } else if let Some(item) = self.pop(opcode) {
                return Received::Item(item);
            }
            let mut request = match self.request(opcode) {
                Ok(request) => request,
                Err(error) => return Received::Ended(error),
            };
            let response = match self.end.wait_or_withdraw(&mut request, limit) {
                Ok(Some(response)) => response,
                Ok(None) => return Received::Nothing,
                Err(error) => return Received::Interrupted(error),
            };
            if check().is_err() {
                request.put_back(response);
            } else if let Some(received) = self.interpret(response) {
                return received;
            }
        }
    }

    /// `None` if the request must be made again.
    fn interpret(&self, response: Result<Response>) -> Option<Received> {
        Some(match response {
            Ok(Response { code: code::AGAIN, .. }) => return None,
            Ok(Response { code: code::DONE, payload, .. }) => Received::Item(Item::Any(payload)),
            Ok(Response { code: code::ENDED, mut payload, .. }) => {
                Received::Ended(failure::decode(&mut payload))
            }
            Ok(_) => Received::Nothing,
            Err(error) if self.end.address.owner.connection.is_alive() => {
                Received::Item(Item::Death(error))
            }
            Err(error) => Received::Ended(error),
        })
    }
}

/// One receive by async code. Dropping it loses no item.
#[derive(Default)]
pub(super) struct Taking(Option<Request>, AsyncWait);

impl Taking {
    pub fn poll(&mut self, receiver: &Arc<Shared>, context: &Context<'_>) -> Poll<Received> {
        loop {
            let request = match &mut self.0 {
                Some(request) => request,
                None => match receiver.pop(opcode::TAKE | opcode::AT_ONCE) {
                    Some(item) => return Poll::Ready(Received::Item(item)),
                    None => match receiver.request(opcode::TAKE) {
                        Ok(request) => self.0.insert(request),
                        Err(error) => return Poll::Ready(Received::Ended(error)),
                    },
                },
            };
            let response = ready!(self.1.poll(receiver.end.address.node(), request, context));
            self.0 = None;
            if let Some(received) = receiver.interpret(response) {
                return Poll::Ready(received);
            }
        }
    }
}

/// Keeps a slow branch from being inlined. If one that reads a `Result`'s error is, the compiler copies the
/// value in pieces of two sizes in the fast branch too, and store forwarding then stalls the CPU.
#[inline(never)]
fn out_of_line<R>(run: impl FnOnce() -> R) -> R {
    run()
}

#[inline(always)]
fn decode_small<T: Travels>(len: usize, body: &SmallBody) -> Result<T> {
    codec::decode_plain(&bytemuck::cast_slice(body)[..len], undecodable)
}

pub(super) fn decode<T: Travels>(item: Item) -> Result<T> {
    match item {
        Item::Small { len, body } => decode_small(len, &body),
        item => codec::decode_owned(&mut item.into_outcome()?).map_err(undecodable),
    }
}

#[cold]
fn undecodable(error: Error) -> Error {
    error.during("cannot decode an item of the channel")
}

fn view<T: Archive<Archived: Checked>>(item: Item) -> Result<View<T>> {
    View::new(item.into_outcome()?).map_err(undecodable)
}

pub(super) fn certain<R>(found: Result<Option<R>>) -> Result<R> {
    found?.ok_or_else(|| Error::invalid("the owner no longer has the channel"))
}

impl<T> Receiver<T> {
    pub(super) fn new(end: End) -> Self {
        Self(Arc::new(Shared { end, wants_prefetch: false.into() }), PhantomData)
    }

    pub(super) fn end(&self) -> &End {
        &self.0.end
    }
}

impl<T: Travels> Receiver<T> {
    /// Waits for an item.
    #[inline]
    pub fn recv(&self) -> Result<T> {
        let wait = || certain(self.0.receive(opcode::TAKE, TimeLimit::NONE).open(decode));
        self.0.take_small(|item| item, wait)
    }

    /// Like [`recv`](Self::recv), but gives `None` instead of waiting for an item. It may wait for
    /// the owner's answer.
    pub fn try_recv(&self) -> Result<Option<T>> {
        self.0.receive(opcode::TAKE | opcode::AT_ONCE, TimeLimit::at_once()).open(decode)
    }

    /// Like [`recv`](Self::recv), but gives `None` after `timeout`.
    pub fn recv_timeout(&self, timeout: Duration) -> Result<Option<T>> {
        let limit = TimeLimit::after(timeout);
        match self.0.receive(opcode::TAKE, limit) {
            // A short timeout may pass before the owner has heard from the senders.
            Received::Nothing
                if limit.last.is_some_and(|last| std::time::Instant::now() < last) =>
            {
                self.0
                    .receive(opcode::TAKE | opcode::AT_ONCE, TimeLimit::until(limit.last))
                    .open(decode)
            }
            received => received.open(decode),
        }
    }

    /// [`recv`](Self::recv) for async code. Dropping the future loses no item.
    pub async fn recv_async(&self) -> Result<T> {
        let mut taking = Taking::default();
        let received = std::future::poll_fn(|context| taking.poll(&self.0, context)).await;
        certain(received.open(decode))
    }
}

impl<T: Archive<Archived: Checked>> Receiver<T> {
    /// Like [`recv`](Self::recv), but gives the item in place.
    pub fn recv_view(&self) -> Result<View<T>> {
        certain(self.0.receive(opcode::TAKE, TimeLimit::NONE).open(view))
    }

    /// Waits for an item, and gives it in place without taking it. A `BufferMut` in it stays out of
    /// reach.
    pub fn peek(&self) -> Result<View<T>> {
        certain(self.0.receive(opcode::READ, TimeLimit::NONE).open(view))
    }

    /// Like [`peek`](Self::peek), but gives `None` instead of waiting for an item.
    pub fn try_peek(&self) -> Result<Option<View<T>>> {
        self.0.receive(opcode::READ | opcode::AT_ONCE, TimeLimit::at_once()).open(view)
    }
}

define_end!(Receiver, Role::Receiver);

impl<T> Readiness for Receiver<T> {
    fn node(&self) -> &Arc<Node> {
        self.end().address.node()
    }

    fn ask_if_ready(&self, flags: u16) -> Option<Request> {
        self.0.request(opcode::AWAIT | flags).ok()
    }
}

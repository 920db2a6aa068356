//! The end of a channel that items come out of.

use std::fmt;
use std::iter::FusedIterator;
use std::marker::PhantomData;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use futures_core::Stream;
use ringleader_shm::doorbell::Urgency;
use ringleader_shm::frame::{Payload, SmallBody};
use rkyv::Archive;

use super::item::{Item, decode_small, undecodable};
use super::{End, define_end};
use crate::codec::Checked;
use crate::node::{Answer, AsyncWait, Message, Node, Question};
use crate::protocol::{Role, code, failure, verb};
use crate::remote::{Readiness, answer_deadline};
use crate::{Error, ErrorKind, Result, Travels, View, WorkerId};

/// Takes items out of a [channel](crate::Worker::channel). Each item goes to one receiver.
///
/// When a closed channel is empty, receiving fails with `Closed`. It fails with `WorkerDied`
/// instead if the owner has died, or a process died with a sender. If other senders were left, that
/// death is also an error in the place of an item, and their items follow it.
///
/// When the last receiver in any process is dropped, the channel is closed and emptied.
pub struct Receiver<T>(Arc<End>, PhantomData<fn() -> T>);

enum Received {
    Item(Item),
    Nothing,
    Ended(Error),
}

impl Received {
    #[inline]
    fn open<R>(self, read: impl FnOnce(Item) -> Result<R>) -> Result<Option<R>> {
        match self {
            Self::Item(item) => read(item).map(Some),
            Self::Nothing => Ok(None),
            Self::Ended(error) => Err(error),
        }
    }
}

impl End {
    #[inline(always)]
    fn pop_small<T: Travels>(&self) -> Option<Result<T>> {
        let mut body = SmallBody::default();
        let len = self.owned()?.pop_small(&mut body)?;
        Some(decode_small(len, &body))
    }

    fn pop(&self, verb: u8) -> Option<Item> {
        self.owned().filter(|_| verb & !verb::AT_ONCE == verb::TAKE)?.pop(verb == verb::TAKE)
    }

    #[inline]
    fn receive(&self, verb: u8, deadline: Option<Instant>) -> Received {
        self.pop(verb).map_or_else(|| self.ask_for_item(verb, deadline), Received::Item)
    }

    fn ask_for_item(&self, verb: u8, deadline: Option<Instant>) -> Received {
        let deadline = if verb & verb::AT_ONCE == 0 { deadline } else { answer_deadline() };
        loop {
            let mut question = match self.ask(verb, &mut Payload::default()) {
                Ok(question) => question,
                Err(error) => return Received::Ended(error),
            };
            let answer = self.wait_or_withdraw(&mut question, deadline);
            match answer.map(|answer| self.interpret(answer)) {
                Some(Some(received)) => return received,
                Some(None) => {}
                None if verb & !verb::AT_ONCE == verb::TAKE => {
                    self.put_back_if_late(&mut question);
                    return Received::Nothing;
                }
                None => return Received::Nothing,
            }
        }
    }

    /// `None` if it must be asked again.
    fn interpret(&self, answer: Result<Answer>) -> Option<Received> {
        Some(match answer {
            Ok(Answer { code: code::AGAIN, .. }) => return None,
            Ok(Answer { code: code::DONE, payload, .. }) => Received::Item(Item::Any(payload)),
            Ok(Answer { code: code::ENDED, mut payload, .. }) => {
                Received::Ended(failure::decode(&mut payload))
            }
            Ok(_) => Received::Nothing,
            Err(error) if self.address.owner.is_alive() => Received::Item(Item::Obituary(error)),
            Err(error) => Received::Ended(error),
        })
    }

    fn put_back_if_late(&self, question: &mut Question) {
        let (owner, object) = (self.address.owner.clone(), self.address.label.object);
        question.on_late_answer = Some(Box::new(move |answer| {
            let put_back = |code: u8, payload: &mut Payload| {
                owner.tell(
                    Message { object, verb: verb::PUT_BACK, number: code.into() },
                    payload,
                    Urgency::Urgent,
                )
            };
            let (code, mut payload) = match answer {
                Ok(answer) => (answer.code, answer.payload),
                Err(obituary) => (code::FAILED, failure::encode_short(&obituary)),
            };
            let _ = put_back(code, &mut payload)
                .or_else(|_| put_back(code::NOT_NOW, &mut Payload::default()));
        }));
    }
}

/// One receive by async code. Dropping it loses no item.
#[derive(Default)]
struct Taking(Option<Question>, AsyncWait);

impl Taking {
    fn poll(&mut self, end: &End, context: &Context<'_>) -> Poll<Received> {
        loop {
            let question = match &mut self.0 {
                Some(question) => question,
                None => {
                    if let Some(item) = end.pop(verb::TAKE | verb::AT_ONCE) {
                        return Poll::Ready(Received::Item(item));
                    }
                    match end.ask(verb::TAKE, &mut Payload::default()) {
                        Ok(question) => end.put_back_if_late(self.0.insert(question)),
                        Err(error) => return Poll::Ready(Received::Ended(error)),
                    }
                    continue;
                }
            };
            let answer = ready!(self.1.poll(end.address.node(), question, context));
            self.0 = None;
            if let Some(received) = end.interpret(answer) {
                return Poll::Ready(received);
            }
        }
    }
}

fn view<T: Archive<Archived: Checked>>(item: Item) -> Result<View<T>> {
    View::new(item.into_outcome()?).map_err(undecodable)
}

fn certain<R>(found: Result<Option<R>>) -> Result<R> {
    found?.ok_or_else(|| Error::invalid("the owner no longer has the channel"))
}

impl<T> Receiver<T> {
    pub(super) fn new(end: End) -> Self {
        Self(Arc::new(end), PhantomData)
    }

    fn end(&self) -> &End {
        &self.0
    }
}

impl<T: Travels> Receiver<T> {
    /// Waits for an item.
    #[inline]
    pub fn recv(&self) -> Result<T> {
        self.0.pop_small().unwrap_or_else(|| {
            certain(self.0.receive(verb::TAKE, None).open(|mut item| item.decode()))
        })
    }

    /// Like [`recv`](Self::recv), but gives `None` instead of waiting for an item. It may wait for
    /// the owner's answer.
    pub fn try_recv(&self) -> Result<Option<T>> {
        self.0.receive(verb::TAKE | verb::AT_ONCE, None).open(|mut item| item.decode())
    }

    /// Like [`recv`](Self::recv), but gives `None` after `timeout`.
    pub fn recv_timeout(&self, timeout: Duration) -> Result<Option<T>> {
        let received = self.0.receive(verb::TAKE, Instant::now().checked_add(timeout));
        // A short timeout may pass before the owner has heard from the senders.
        received
            .open(|mut item| item.decode())?
            .map_or_else(|| self.try_recv(), |item| Ok(Some(item)))
    }

    /// [`recv`](Self::recv) for async code. Dropping the future loses no item.
    pub async fn recv_async(&self) -> Result<T> {
        let mut taking = Taking::default();
        let received = std::future::poll_fn(|context| taking.poll(&self.0, context)).await;
        certain(received.open(|mut item| item.decode()))
    }

    /// The items until the channel is closed, with any death as an error among them.
    pub fn iter(&self) -> Items<T> {
        self.clone().into_iter()
    }
}

impl<T: Archive<Archived: Checked>> Receiver<T> {
    /// Like [`recv`](Self::recv), but gives the item in place.
    pub fn recv_view(&self) -> Result<View<T>> {
        certain(self.0.receive(verb::TAKE, None).open(view))
    }

    /// Waits for an item, and gives it in place without taking it. A `BufferMut` in it stays out of
    /// reach.
    pub fn peek(&self) -> Result<View<T>> {
        certain(self.0.receive(verb::READ, None).open(view))
    }

    /// Like [`peek`](Self::peek), but gives `None` instead of waiting for an item.
    pub fn try_peek(&self) -> Result<Option<View<T>>> {
        self.0.receive(verb::READ | verb::AT_ONCE, None).open(view)
    }
}

define_end!(Receiver, Role::Receiver);

impl<T> Readiness for Receiver<T> {
    fn node(&self) -> &Arc<Node> {
        self.0.address.node()
    }

    fn ask_if_ready(&self, flags: u8) -> Option<Question> {
        self.0.ask(verb::AWAIT | flags, &mut Payload::default()).ok()
    }
}

/// The items of a channel. See [`Receiver::iter`].
#[must_use = "no item is received until it is asked for"]
pub struct Items<T> {
    /// `None` once it has ended.
    receiver: Option<Receiver<T>>,
    /// The workers whose deaths have been yielded.
    mourned: Vec<WorkerId>,
}

impl<T: Travels> Items<T> {
    #[inline]
    fn yielded(&mut self, received: Received) -> Option<Result<T>> {
        match received {
            Received::Item(Item::Obituary(error)) => {
                self.mourned.extend(error.worker());
                Some(Err(error))
            }
            Received::Ended(error) => {
                let has_owner = self.receiver.take()?.0.address.owner.is_alive();
                let is_old = error.worker().is_some_and(|worker| self.mourned.contains(&worker));
                (!has_owner || error.kind() != ErrorKind::Closed && !is_old).then_some(Err(error))
            }
            other => Some(certain(other.open(|mut item| item.decode()))),
        }
    }
}

impl<T: Travels> Iterator for Items<T> {
    type Item = Result<T>;

    #[inline]
    fn next(&mut self) -> Option<Result<T>> {
        let end = &self.receiver.as_ref()?.0;
        if let Some(item) = end.pop_small() {
            return Some(item);
        }
        let received = end.receive(verb::TAKE, None);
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
        Items { receiver: Some(self), mourned: Vec::new() }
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

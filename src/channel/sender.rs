//! The end of a channel that items go into.

use std::cell::Cell;
use std::marker::PhantomData;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use ringleader_shm::doorbell::Urgency;
use ringleader_shm::frame::{Attachment, Payload};
use rkyv::with::Identity;

use super::credit::Credit;
use super::queue::closed;
use super::{End, SendError, define_end, write_item};
use crate::codec::parameters::Owned;
use crate::node::{Answer, Question, Room};
use crate::protocol::{ObjectId, Role, code, verb};
use crate::remote::answer_deadline;
use crate::{Error, ErrorKind, Result, Travels, codec};

/// Sends items into a [channel](crate::Worker::channel), in the order of its calls.
///
/// When the last sender in any process is dropped, the channel is closed. That also goes for a task
/// that fails or panics; only the death of a sender's process is an error for the receivers.
pub struct Sender<T>(Arc<Shared>, PhantomData<fn(T)>);

struct Shared {
    end: End,
    /// Made with the first offer, except in the owner.
    credit: OnceLock<Arc<Credit>>,
}

impl Drop for Shared {
    fn drop(&mut self) {
        if let Some(credit) = self.credit.get().filter(|_| !self.end.address.node().is_inherited())
        {
            let owner = &self.end.address.owner;
            owner.node.remove_object(credit.id);
            let _ =
                owner.tell(credit.message(verb::DETACH), &mut Payload::default(), Urgency::Urgent);
        }
    }
}

thread_local! {
    /// It keeps its memory from one item to the next.
    static SCRATCH: Cell<Option<Box<Payload>>> = const { Cell::new(None) };
}

#[derive(Clone, Copy)]
enum Patience {
    None,
    Until(Option<Instant>),
}

impl Shared {
    /// `None` without credit, and otherwise whether the item waits for room in the ring.
    #[inline(always)]
    fn send_on_credit(&self, payload: &Payload) -> Result<Option<bool>> {
        self.end.address.node().check_process()?;
        let Some(credit) = self.credit.get() else { return Ok(None) };
        self.end.address.owner.tell_on_credit(credit.message(verb::ITEM), payload, &credit.left)
    }

    /// Empties the payload, unless it fails.
    fn offer(&self, payload: &mut Payload, flags: u8) -> Result<Question> {
        let node = self.end.address.node();
        node.check_route(&self.end.address.owner.card)?;
        let new_credit = || {
            let credit =
                Arc::new(Credit::new(ObjectId(node.new_number()), self.end.address.label.object));
            node.add_object(credit.id, credit.clone());
            credit
        };
        let credit = self.end.local.is_none().then(|| self.credit.get_or_init(new_credit));
        payload.push(Attachment::Tag([credit.map_or(0, |credit| credit.id.0), 0, 0]));
        let question = self.end.ask(verb::OFFER | flags, payload);
        match question {
            Ok(_) => payload.rewind(),
            Err(_) => drop(payload.pop()),
        }
        question
    }

    /// If it fails, the payload holds the item again, or else is empty.
    #[inline(always)]
    fn send(&self, payload: &mut Payload, patience: Patience) -> Result<()> {
        loop {
            if let Some(is_backlogged) = self.send_on_credit(payload)? {
                if is_backlogged {
                    self.end.address.owner.wait_until_sent();
                }
                return Ok(());
            }
            if self.offer_and_wait(payload, patience)? {
                return Ok(());
            }
        }
    }

    #[inline(never)]
    fn offer_and_wait(&self, payload: &mut Payload, patience: Patience) -> Result<bool> {
        let (flags, deadline, declined) = match patience {
            Patience::None => {
                (verb::AT_ONCE, answer_deadline(), (ErrorKind::Full, "the channel is full"))
            }
            Patience::Until(deadline) => {
                (0, deadline, (ErrorKind::TimedOut, "the channel stayed full"))
            }
        };
        let mut question = self.offer(payload, flags)?;
        let answer = self.end.wait_or_withdraw(&mut question, deadline);
        let silent = || {
            let why = "the channel's owner does not answer, and may yet get the item";
            Err(Error::new(ErrorKind::TimedOut, why).on_worker(self.end.address.owner.id))
        };
        is_accepted(answer.unwrap_or_else(silent)?, payload, declined)
    }

    async fn send_async(&self, payload: &mut Payload) -> Result<()> {
        let owner = &self.end.address.owner;
        loop {
            if let Some(is_backlogged) = self.send_on_credit(payload)? {
                if is_backlogged {
                    owner.node.wait_async(Room::in_ring(owner)).await;
                }
                return Ok(());
            }
            let answer = owner.node.wait_async(self.offer(payload, 0)?).await?;
            if is_accepted(answer, payload, (ErrorKind::Full, "the channel is full"))? {
                return Ok(());
            }
        }
    }
}

/// An item that is not accepted comes back, into `payload`. False means that it must be sent again.
fn is_accepted(answer: Answer, payload: &mut Payload, declined: (ErrorKind, &str)) -> Result<bool> {
    if answer.code == code::DONE {
        return Ok(true);
    }
    *payload = answer.payload;
    match answer.code {
        code::AGAIN => Ok(false),
        code::ENDED => Err(closed()),
        _ => Err(Error::new(declined.0, declined.1)),
    }
}

#[inline(always)]
fn write<T: Travels>(item: T, payload: &mut Payload) -> Result<Option<T>, SendError<T>> {
    write_item(item, payload, |item, payload| codec::encode::<Owned<T, Identity>>(item, payload))
}

#[cold]
fn give_back<T: Travels>(error: Error, kept: Option<T>, payload: &mut Payload) -> SendError<T> {
    SendError::new(
        error,
        kept.or_else(|| payload.is_exclusive().then(|| codec::decode_owned(payload).ok())?),
    )
}

impl<T> Sender<T> {
    pub(super) fn new(end: End) -> Self {
        Self(Arc::new(Shared { end, credit: OnceLock::new() }), PhantomData)
    }

    fn end(&self) -> &End {
        &self.0.end
    }
}

impl<T: Travels> Sender<T> {
    /// Sends an item, waiting for room. Once it returns, the item outlives this process.
    #[inline]
    pub fn send(&self, item: T) -> Result<(), SendError<T>> {
        self.send_with(item, Patience::Until(None))
    }

    /// Like [`send`](Self::send), but fails with `Full` instead of waiting for room. It may wait
    /// for the owner's answer.
    pub fn try_send(&self, item: T) -> Result<(), SendError<T>> {
        self.send_with(item, Patience::None)
    }

    /// Like [`send`](Self::send), but fails with `TimedOut` after `timeout`.
    pub fn send_timeout(&self, item: T, timeout: Duration) -> Result<(), SendError<T>> {
        self.send_with(item, Patience::Until(Instant::now().checked_add(timeout)))
    }

    /// [`send`](Self::send) for async code. If the future is dropped, the item may or may not have
    /// been sent.
    pub async fn send_async(&self, item: T) -> Result<(), SendError<T>> {
        let mut payload = Payload::default();
        let kept = write(item, &mut payload)?;
        self.0.send_async(&mut payload).await.map_err(|error| give_back(error, kept, &mut payload))
    }

    #[inline]
    fn send_with(&self, item: T, patience: Patience) -> Result<(), SendError<T>> {
        // There is none if a nested task sends while this one waits.
        let mut payload = SCRATCH.try_with(Cell::take).ok().flatten().unwrap_or_default();
        let sent = match write(item, &mut payload) {
            Ok(kept) => match self.0.send(&mut payload, patience) {
                Ok(()) => Ok(()),
                Err(error) => Err(give_back(error, kept, &mut payload)),
            },
            Err(error) => Err(error),
        };
        payload.rewind();
        let _ = SCRATCH.try_with(|scratch| scratch.set(Some(payload)));
        sent
    }
}

define_end!(Sender, Role::Sender);

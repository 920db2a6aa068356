//! The end of a channel that items go into.

use std::cell::Cell;
use std::marker::PhantomData;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use ringleader_shm::frame::{Attachment, Payload, SmallBody};
use rkyv::with::Identity;

use super::end::{End, define_end};
use super::error::{SendError, write_item};
use crate::base::{Error, ErrorKind, Result};
use crate::client::address::TimeLimit;
use crate::codec;
use crate::codec::parameters::{Owned, Travels};
use crate::connection::Credit;
use crate::protocol::channel::closed;
use crate::protocol::message::Response;
use crate::protocol::{ObjectId, Role, code, opcode};
use crate::runtime::{LinkWait, Peer, Request};

/// Sends items into a [channel](crate::Worker::channel), in the order of its calls.
///
/// When the last sender in any process is dropped, the channel is closed. That also goes for a task
/// that fails or panics; only the death of a sender's process is an error for the receivers.
pub struct Sender<T>(Arc<Shared>, PhantomData<fn(T)>);

struct Shared {
    end: End,
    /// Made with the first offer, except in the owner.
    account: OnceLock<ObjectId>,
}

impl Drop for Shared {
    fn drop(&mut self) {
        let Peer { node, connection } = &*self.end.address.owner;
        if let Some(&account) = self.account.get().filter(|_| !node.is_inherited()) {
            connection.lock().close_account(account);
        }
    }
}

thread_local! {
    /// It keeps its memory from one item to the next.
    static SCRATCH: Cell<Option<Box<Payload>>> = const { Cell::new(None) };
}

/// Whether a send waits for room, and for how long.
#[derive(Clone, Copy)]
enum Wait {
    No,
    For(Duration),
    Always,
}

impl Wait {
    fn limit(self) -> TimeLimit {
        match self {
            Self::No => TimeLimit::at_once(),
            Self::For(timeout) => TimeLimit::after(timeout),
            Self::Always => TimeLimit::NONE,
        }
    }
}

fn full() -> Error {
    Error::new(ErrorKind::Full, "the channel is full")
}

impl Shared {
    /// Puts the item in this process's own queue, or sends it on credit.
    #[inline(always)]
    fn send_unasked(&self, item: &mut Payload, may_linger: bool) -> Result<Credit> {
        let Peer { node, connection } = &*self.end.address.owner;
        node.check_process()?;
        match (self.account.get(), &self.end.local) {
            (Some(&account), _) => {
                node.drive_if_ready(connection);
                connection.lock().send_on_credit(account, item)
            }
            (None, Some(channel))
                if connection.is_alive() && channel.try_push(node, item, may_linger) =>
            {
                Ok(Credit::Sent)
            }
            (None, _) => Ok(Credit::None),
        }
    }

    /// Sends a small item to another process, if there is credit and its ring has room.
    #[inline(always)]
    fn try_send_small(&self, len: usize, body: &SmallBody) -> bool {
        let Peer { node, connection } = &*self.end.address.owner;
        self.account.get().filter(|_| !node.is_inherited()).is_some_and(|&account| {
            node.drive_if_ready(connection);
            connection.lock().try_send_small_on_credit(account, len, body)
        })
    }

    /// Empties the payload, unless it fails.
    fn offer(self: &Arc<Self>, payload: &mut Payload, flags: u16) -> Result<Request> {
        let Peer { node, connection } = &*self.end.address.owner;
        node.check_route(&connection.info)?;
        let open_account = || {
            let account = ObjectId(node.new_number());
            connection.lock().open_account(account, self.end.address.label.object);
            account
        };
        let account = self.end.local.is_none().then(|| self.account.get_or_init(open_account));
        payload.push(Attachment::Tag([account.map_or(0, |account| account.0), 0, 0]));
        let request = self.end.request(opcode::OFFER | flags, payload, Arc::strong_count(self));
        match request {
            Ok(_) => payload.rewind(),
            Err(_) => drop(payload.pop()),
        }
        request
    }

    /// If it fails, the payload holds the item again, or else is empty.
    #[inline(always)]
    fn send(self: &Arc<Self>, payload: &mut Payload, wait: Wait) -> Result<()> {
        match self.send_unasked(payload, !matches!(wait, Wait::No))? {
            Credit::Sent => Ok(()),
            credit => self.send_slowly(credit, payload, wait),
        }
    }

    #[inline(never)]
    fn send_slowly(
        self: &Arc<Self>,
        mut credit: Credit,
        payload: &mut Payload,
        wait: Wait,
    ) -> Result<()> {
        let (Peer { node, connection }, limit) = (&*self.end.address.owner, wait.limit());
        while let Credit::None = credit {
            let (flags, mut declined) = match wait {
                Wait::No => (opcode::AT_ONCE, None),
                _ => (0, Some(Error::new(ErrorKind::TimedOut, "the channel stayed full"))),
            };
            let mut request = self.offer(payload, flags)?;
            let response = self.end.wait_or_withdraw(&mut request, limit).unwrap_or_else(|error| {
                // The task is cancelled, and gets its item back unless that has been accepted.
                declined = Some(error);
                request.withdraw();
                node.block_on(&mut request, TimeLimit::after(Duration::ZERO).last)
            });
            let Some(response) = response else {
                let kind = declined.map_or(ErrorKind::TimedOut, |it| it.kind());
                let why = "the channel's owner does not answer, and may yet get the item";
                return Err(Error::new(kind, why).on_worker(connection.id));
            };
            credit = match is_accepted(response?, payload, declined)? {
                true => Credit::Sent,
                false => self.send_unasked(payload, false)?,
            };
        }
        if let Credit::Backlogged = credit {
            // The item is on its way, however this wait ends.
            let _ = node.wait(&mut LinkWait::until_sent(node, connection), limit.last);
        }
        Ok(())
    }

    async fn send_async(self: &Arc<Self>, payload: &mut Payload) -> Result<()> {
        let Peer { node, connection } = &*self.end.address.owner;
        loop {
            match self.send_unasked(payload, false)? {
                Credit::Sent => return Ok(()),
                Credit::Backlogged => {
                    node.wait_async(LinkWait::until_sent(node, connection)).await;
                    return Ok(());
                }
                Credit::None => {}
            }
            let response = node.wait_async(self.offer(payload, 0)?).await?;
            if is_accepted(response, payload, None)? {
                return Ok(());
            }
        }
    }
}

/// An item that is not accepted comes back, into `payload`. False means that it must be sent again.
fn is_accepted(response: Response, payload: &mut Payload, declined: Option<Error>) -> Result<bool> {
    if response.code == code::DONE {
        return Ok(true);
    }
    *payload = response.payload;
    match response.code {
        code::AGAIN => Ok(false),
        code::ENDED => Err(closed()),
        _ => Err(declined.unwrap_or_else(full)),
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
        Self(Arc::new(Shared { end, account: OnceLock::new() }), PhantomData)
    }

    fn end(&self) -> &End {
        &self.0.end
    }
}

impl<T: Travels> Sender<T> {
    /// Sends an item, waiting for room. Once it returns, the item outlives this process.
    #[inline]
    pub fn send(&self, item: T) -> Result<(), SendError<T>> {
        self.send_with(item, Wait::Always)
    }

    /// Like [`send`](Self::send), but fails with `Full` instead of waiting for room. It may wait
    /// for the owner's answer.
    pub fn try_send(&self, item: T) -> Result<(), SendError<T>> {
        self.send_with(item, Wait::No)
    }

    /// Like [`send`](Self::send), but fails with `TimedOut` after `timeout`.
    pub fn send_timeout(&self, item: T, timeout: Duration) -> Result<(), SendError<T>> {
        self.send_with(item, Wait::For(timeout))
    }

    /// [`send`](Self::send) for async code. If the future is dropped, the item may or may not have
    /// been sent.
    pub async fn send_async(&self, item: T) -> Result<(), SendError<T>> {
        let mut payload = Payload::default();
        let kept = write(item, &mut payload)?;
        self.0.send_async(&mut payload).await.map_err(|error| give_back(error, kept, &mut payload))
    }

    #[inline]
    fn send_with(&self, item: T, wait: Wait) -> Result<(), SendError<T>> {
        let mut body = SmallBody::default();
        match codec::encode_flat(&item, &mut body) {
            Some(len) if self.0.try_send_small(len, &body) => Ok(()),
            _ => self.send_any(item, wait),
        }
    }

    #[inline]
    fn send_any(&self, item: T, wait: Wait) -> Result<(), SendError<T>> {
        // There is none if a nested task sends while this one waits.
        let mut payload = SCRATCH.try_with(Cell::take).ok().flatten().unwrap_or_default();
        let sent = match write(item, &mut payload) {
            Ok(kept) => match self.0.send(&mut payload, wait) {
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

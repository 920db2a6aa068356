//! A channel's items and waiters, and who is served next.

use std::collections::VecDeque;

use ringleader_shm::doorbell::Urgency;
use ringleader_shm::frame::{Attachment, Payload, SmallBody};
use ringleader_shm::link::Cursor;

use super::credit::{Accounts, MAX_AHEAD};
use super::item::Item;
use super::unread::Unread;
use crate::base::{Error, ErrorKind, WorkerId};
use crate::protocol::failure;
use crate::protocol::frames::{code, opcode};
use crate::protocol::label::ObjectId;
use crate::protocol::message::{Client, Message, Outbox, Requester, Response, WaitingLine};

/// A process that has taken so many items in a row is sent the next ones in advance.
const TAKES_BEFORE_PREFETCH: usize = 8;

pub(crate) fn closed() -> Error {
    Error::new(ErrorKind::Closed, "the channel is closed")
}

/// The items at the front of the queue have been copied to one receiver. They stay in the queue
/// until the cursor shows that it has taken them.
struct Prefetch<C> {
    receiver: C,
    cursor: Cursor,
    copied: usize,
}

pub(crate) struct Channel<C> {
    id: ObjectId,
    capacity: usize,
    items: VecDeque<Item>,
    offers: WaitingLine<(Requester<C>, Item)>,
    /// Those who take, read or await, and wait for an item.
    receivers: WaitingLine<Requester<C>>,
    /// The offers and receivers that will not wait, but cannot be refused while credit is out.
    impatient: Vec<(WorkerId, u64)>,
    /// Those who want the length, which is not known while credit is out.
    counters: Vec<Requester<C>>,
    accounts: Accounts<C>,
    /// Items sent on credit lie unseen in the rings, which only the owner's receivers read in time.
    has_other_receivers: bool,
    /// For each retracted take whose item may yet come back, who made it.
    retractions: Vec<C>,
    unread: Unread<C>,
    prefetch: Option<Prefetch<C>>,
    /// Who has taken the latest items, and how many in a row.
    streak: Option<(C, usize)>,
    is_closed: bool,
    /// A sender has died, and it is not yet known how.
    awaits_cause: bool,
    /// The first death of a sender.
    death: Option<Error>,
    /// How many items the owner may remove before credit is worth granting.
    until_grant: usize,
}

impl<C: Client> Channel<C> {
    pub fn new(id: ObjectId, capacity: usize) -> Self {
        Self {
            id,
            capacity,
            items: VecDeque::new(),
            offers: WaitingLine::default(),
            receivers: WaitingLine::default(),
            impatient: Vec::new(),
            counters: Vec::new(),
            accounts: Accounts::new(),
            has_other_receivers: false,
            retractions: Vec::new(),
            unread: Unread::new(),
            prefetch: None,
            streak: None,
            is_closed: false,
            awaits_cause: false,
            death: None,
            until_grant: 0,
        }
    }

    #[inline]
    fn room(&self) -> usize {
        self.capacity.saturating_sub(self.items.len() + self.accounts.promised())
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.items.is_empty()
    }

    /// How many items have come and have not been taken, and how many it can hold.
    pub fn fullness(&self) -> (usize, usize) {
        let taken = self.prefetch.as_ref().map_or(0, |it| it.cursor.unseen().min(it.copied));
        (self.items.len() - taken, self.capacity)
    }

    /// The next item for a receiver in the owner, if nobody waits before it. If the second value is
    /// true, the owner must [settle](Self::settle).
    #[inline(always)]
    pub fn pop(&mut self) -> Option<(Item, bool)> {
        if !self.is_free_to_pop() {
            return None;
        }
        let item = self.items.pop_front()?;
        self.until_grant = self.until_grant.saturating_sub(1);
        Some((item, self.until_grant == 0 || !self.offers.is_empty()))
    }

    /// Like [`Self::pop`], for a small item whose going concerns nobody else. Returns its length.
    #[inline(always)]
    pub fn pop_small(&mut self, into: &mut SmallBody) -> Option<usize> {
        let is_quiet = self.is_free_to_pop() && self.offers.is_empty() && self.until_grant > 1;
        let Some(&Item::Small { len, ref body }) = self.items.front().filter(|_| is_quiet) else {
            return None;
        };
        *into = *body;
        self.until_grant -= 1;
        // It has nothing to drop.
        std::mem::forget(self.items.pop_front());
        Some(len)
    }

    #[inline(always)]
    fn is_free_to_pop(&self) -> bool {
        self.receivers.is_empty() && self.retractions.is_empty() && self.prefetch.is_none()
    }

    /// Adds an item for a sender in the owner, if there is room and nobody waits for that. The
    /// owner must then [settle](Self::settle) if there [are receivers](Self::has_receivers).
    #[inline(always)]
    pub fn try_push(&mut self, payload: &mut Payload) -> bool {
        if self.room() == 0 || self.prefetch.as_ref().is_some_and(|it| it.copied >= MAX_AHEAD) {
            self.drop_taken(Cursor::newly_taken);
        }
        let has_room = self.room() > 0 && self.offers.is_empty() && !self.is_closed;
        if has_room {
            self.items.push_back(Item::take_from(payload));
        }
        has_room
    }

    #[inline]
    pub fn has_offers(&self) -> bool {
        !self.offers.is_empty()
    }

    #[inline]
    pub fn has_receivers(&self) -> bool {
        !self.receivers.is_empty()
    }

    #[inline]
    pub fn is_prefetching(&self) -> bool {
        self.prefetch.is_some()
    }

    /// Adds items that were sent on credit, which empties `items`.
    pub fn append(
        &mut self,
        account: ObjectId,
        items: &mut VecDeque<Item>,
        outbox: &mut Outbox<C>,
    ) {
        self.accounts.spent(account, items.len());
        match self.items.is_empty() {
            true => std::mem::swap(&mut self.items, items),
            false => self.items.append(items),
        }
        if self.has_receivers() || !self.counters.is_empty() {
            self.settle(outbox);
        }
    }

    pub fn handle(
        &mut self,
        from: &C,
        message: Message,
        payload: &mut Payload,
        outbox: &mut Outbox<C>,
    ) {
        let (requester, account) = (Requester::new(from, message), ObjectId(message.number));
        let key = requester.key();
        self.impatient.extend(requester.is_impatient.then_some(key));
        match requester.opcode {
            opcode::OFFER => {
                let has_credit = match payload.pop() {
                    Some(Attachment::Tag([id @ (1..), ..])) => {
                        self.accounts.offered(from, ObjectId(id))
                    }
                    _ => false,
                };
                match payload.check() {
                    Err(error) => outbox.give(requester, code::FAILED, Err(error.into())),
                    Ok(()) if has_credit => {
                        outbox.give(requester, code::AGAIN, Ok(std::mem::take(payload)))
                    }
                    Ok(()) => self.offers.push(key, (requester, Item::take_from(payload))),
                }
            }
            opcode::TAKE | opcode::READ | opcode::AWAIT => {
                self.end_prefetch();
                self.has_other_receivers |= !from.is_owner();
                self.receivers.push(key, requester);
            }
            opcode::LENGTH => self.counters.push(requester),
            opcode @ (opcode::WITHDRAW | opcode::RETRACT) => {
                self.refuse(key, outbox);
                self.retractions.extend((opcode == opcode::RETRACT).then(|| from.clone()));
            }
            opcode::PUT_BACK => {
                self.end_prefetch();
                let retracted = self.retractions.iter().position(|it| it.id() == from.id());
                retracted.map(|at| self.retractions.swap_remove(at));
                match message.number as u16 {
                    code::DONE => self.items.push_front(Item::take_from(payload)),
                    code::FAILED => self.items.push_front(Item::Death(failure::decode(payload))),
                    _ => {}
                }
            }
            opcode::YIELD | opcode::DETACH => self.accounts.close(account),
            opcode::OPEN | opcode::CLOSE => {
                self.is_closed |= requester.opcode == opcode::CLOSE;
                // After the recalls, so that no sender has credit once `close` has returned.
                self.settle(outbox);
                return outbox.reply(requester, code::DONE);
            }
            _ => {}
        }
        self.unread.sender = Some(from.id());
        self.settle(outbox);
        self.unread.sender = None;
    }

    /// The clients whose rings the owner must read, after any change. If there are any, it must then
    /// [say so](Self::settle_after_reading).
    #[inline]
    pub fn take_unread(&mut self) -> Vec<C> {
        self.unread.begin_reading()
    }

    pub fn settle_after_reading(&mut self, read: &[WorkerId], outbox: &mut Outbox<C>) {
        self.unread.end_reading(read);
        self.settle(outbox);
        self.unread.read.clear();
    }

    /// Responds to the offer or the receiver of `key` with `NOT_NOW`, if it is waiting.
    fn refuse(&mut self, key: (WorkerId, u64), outbox: &mut Outbox<C>) {
        if let Some((sender, item)) = self.offers.remove(key) {
            outbox.give(sender, code::NOT_NOW, item.into_outcome());
        } else if let Some(receiver) = self.receivers.remove(key) {
            outbox.reply(receiver, code::NOT_NOW);
        }
    }

    /// Does all that the state now allows.
    pub fn settle(&mut self, outbox: &mut Outbox<C>) {
        while let Some((sender, item)) = self.is_closed.then(|| self.offers.pop()).flatten() {
            outbox.give(sender, code::ENDED, item.into_outcome());
        }
        self.drop_taken(Cursor::newly_taken);
        self.accept_offers(outbox);
        while self.serve_receiver(outbox) {
            self.accept_offers(outbox);
        }
        while !self.offers.is_empty() && self.drop_taken(Cursor::newly_taken_or_ask_for_notice) {
            self.accept_offers(outbox);
        }
        self.answer_the_impatient(outbox);
        self.begin_prefetch(outbox);

        let is_credit_in_the_way = !self.offers.is_empty() && self.items.len() < self.capacity;
        let must_see_all = self.has_other_receivers || !self.counters.is_empty();
        if self.is_closed || must_see_all || is_credit_in_the_way {
            self.accounts.recall(outbox);
        } else if self.offers.is_empty() {
            self.until_grant = self.accounts.grant(self.room(), self.capacity, outbox);
        }
    }

    fn accept_offers(&mut self, outbox: &mut Outbox<C>) {
        while let Some((sender, item)) = (self.room() > 0).then(|| self.offers.pop()).flatten() {
            self.items.push_back(item);
            outbox.reply(sender, code::DONE);
        }
    }

    /// Responds to the first receiver that can be served. Returns whether there was one.
    fn serve_receiver(&mut self, outbox: &mut Outbox<C>) -> bool {
        let has_item = !(self.items.is_empty() && self.offers.is_empty());
        let is_complete =
            self.accounts.promised() == 0 && self.retractions.is_empty() && !self.awaits_cause;
        if !(has_item || self.is_closed && is_complete) {
            return false;
        }
        // The item that a process will put back comes before the next one that it takes.
        let is_retracting = |id| self.retractions.iter().any(|it| it.id() == id);
        let first = self.receivers.iter().find(|it| !is_retracting(it.client.id()));
        let is_ready = |it: &&Requester<C>| match has_item {
            true => it.opcode != opcode::TAKE || !self.unread.must_wait_for(Some(&it.client)),
            false => !self.unread.must_wait_for(None),
        };
        let first = first.filter(is_ready).map(Requester::key);
        let Some(receiver) = first.and_then(|key| self.receivers.remove(key)) else { return false };
        let next = self.items.front().or(self.offers.iter().next().map(|offer| &offer.1));
        match (receiver.opcode, next) {
            _ if !receiver.client.can_receive() => {}
            (opcode::TAKE, Some(_)) => self.give_next(receiver, outbox),
            (opcode::READ, Some(item)) => outbox.give(receiver, code::DONE, item.share()),
            (_, Some(_)) => outbox.reply(receiver, code::DONE),
            (_, None) => {
                let why = failure::encode_short(&self.death.clone().unwrap_or_else(closed));
                outbox.give(receiver, code::ENDED, Ok(why));
            }
        }
        true
    }

    fn give_next(&mut self, receiver: Requester<C>, outbox: &mut Outbox<C>) {
        let item = self.items.pop_front().or_else(|| {
            let (sender, item) = self.offers.pop()?;
            outbox.reply(sender, code::DONE);
            Some(item)
        });
        let before = self.streak.take().filter(|it| it.0.id() == receiver.client.id());
        if before.is_none() && !receiver.client.is_owner() {
            self.unread.takers.insert(receiver.client.id(), receiver.client.clone());
        }
        self.streak = Some((receiver.client.clone(), before.map_or(1, |it| it.1 + 1)));
        if let Some(item) = item {
            outbox.give(receiver, code::DONE, item.into_outcome());
        }
    }

    fn answer_the_impatient(&mut self, outbox: &mut Outbox<C>) {
        // The owner's own threads have read the rings before they ask.
        let has_no_credit = self.accounts.promised() == 0;
        let sees_all = |it: &Requester<C>| has_no_credit || it.client.is_owner();
        for counter in self.counters.extract_if(.., |it| sees_all(it)) {
            let len = self.items.iter().filter(|item| !matches!(item, Item::Death(_))).count();
            let response =
                Response { code: code::DONE, value: len as u64, payload: <_>::default() };
            outbox.respond(counter, response);
        }
        for key in std::mem::take(&mut self.impatient) {
            let is_retracting = self.retractions.iter().any(|it| it.id() == key.0);
            let must_wait = match self.receivers.get(key) {
                // The end of a closed channel is a moment away.
                Some(receiver) => {
                    !sees_all(receiver)
                        || self.is_closed
                        || is_retracting
                        || self.unread.is_waiting()
                }
                None => self.offers.get(key).is_some() && self.items.len() < self.capacity,
            };
            if must_wait { self.impatient.push(key) } else { self.refuse(key, outbox) }
        }
    }

    /// Drops the items that `look` finds taken. Returns whether there were any.
    #[inline]
    fn drop_taken(&mut self, look: impl FnOnce(&mut Cursor) -> usize) -> bool {
        let Some(prefetch) = &mut self.prefetch else { return false };
        let taken = look(&mut prefetch.cursor).min(prefetch.copied);
        prefetch.copied -= taken;
        self.items.drain(..taken);
        taken > 0
    }

    fn begin_prefetch(&mut self, outbox: &mut Outbox<C>) {
        if let Some((receiver, TAKES_BEFORE_PREFETCH..)) = &self.streak
            && self.is_free_to_pop()
            && self.capacity > 1
            && let Some(cursor) = receiver.open_cursor()
        {
            let message = Message { object: self.id, opcode: opcode::PREFETCH, number: 0 };
            let mut payload = Payload::default();
            payload.set_body(bytemuck::bytes_of(&cursor.start().0));
            outbox.tell(receiver, message, payload, Urgency::Silent);
            self.prefetch = Some(Prefetch { receiver: receiver.clone(), cursor, copied: 0 });
        }
    }

    /// After this, the queue holds exactly the items that have not been taken.
    fn end_prefetch(&mut self) {
        if let Some(Prefetch { cursor, copied, .. }) = self.prefetch.take() {
            self.items.drain(..cursor.close().min(copied));
        }
    }

    /// The next item that is to be sent to a receiver as a `COPY`. Call it until there is none, after
    /// every change and once the outbox has been sent. Copying pauses at an item that is not small.
    #[inline(always)]
    pub fn next_copy(&mut self) -> Option<(&C, usize, &SmallBody)> {
        let prefetch = self.prefetch.as_mut().filter(|it| it.copied < MAX_AHEAD)?;
        let Item::Small { len, body } = self.items.get(prefetch.copied)? else { return None };
        prefetch.copied += 1;
        Some((&prefetch.receiver, *len, body))
    }

    /// Has the owner's own receivers ask again, so that they watch the ring of a new client too.
    pub fn restart_own_receivers(&mut self, outbox: &mut Outbox<C>) {
        for receiver in self.receivers.remove_all(|it| it.client.is_owner()) {
            outbox.reply(receiver, code::AGAIN);
        }
    }

    /// A process has died with a sender. If others are left, receivers get that in an item's place.
    pub fn sender_died(&mut self, why: Error, has_senders: bool) {
        let death = why.with_kind(ErrorKind::WorkerDied).during("a sender of the channel is gone");
        if !self.is_closed {
            self.items.extend(has_senders.then(|| Item::Death(death.clone())));
            self.death.get_or_insert(death);
        }
    }

    /// Some handles or processes may be gone. `awaits_cause` if a sender's has, and not how.
    pub fn review(
        &mut self,
        [has_senders, has_receivers]: [bool; 2],
        awaits_cause: bool,
        outbox: &mut Outbox<C>,
    ) {
        self.awaits_cause = awaits_cause;
        self.is_closed |= !has_receivers || !(has_senders || awaits_cause);
        if !has_receivers || self.streak.as_ref().is_some_and(|it| !it.0.is_alive()) {
            self.end_prefetch();
            self.streak = None;
        }
        if !has_receivers {
            self.items.clear();
        }
        let is_over = !(has_senders || has_receivers);
        for receiver in self.receivers.remove_all(|it| is_over || !it.client.is_alive()) {
            outbox.reply(receiver, code::NOT_NOW);
        }
        self.offers.remove_all(|offer| !offer.0.client.is_alive());
        self.retractions.retain(Client::is_alive);
        self.unread.takers.retain(|_, it| it.is_alive());
        self.accounts.forget_the_dead();
        self.settle(outbox);
    }
}

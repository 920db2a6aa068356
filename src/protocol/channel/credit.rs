//! Room that a channel's owner has promised to senders.

use std::collections::BTreeMap;

use ringleader_shm::doorbell::Urgency;
use ringleader_shm::frame::Payload;

use crate::protocol::frames::opcode;
use crate::protocol::label::ObjectId;
use crate::protocol::message::{Client, Message, Outbox};

/// The most items that are sent ahead to one process, or by one. So many small ones fit in a ring,
/// with room to spare.
pub(super) const MAX_AHEAD: usize = 768;

struct Account<C> {
    sender: C,
    credit: usize,
    /// It has been asked to yield its credit, and has not yet.
    is_recalled: bool,
}

/// An account is opened by its sender's offer, and closed when the sender has yielded.
pub(super) struct Accounts<C> {
    open: BTreeMap<ObjectId, Account<C>>,
    /// The sum of their credit. Some of it may be items in the rings by now.
    promised: usize,
    /// Whether any credit has been granted since the last recall.
    has_granted: bool,
}

impl<C: Client> Accounts<C> {
    pub fn new() -> Self {
        Self { open: BTreeMap::new(), promised: 0, has_granted: false }
    }

    #[inline]
    pub fn promised(&self) -> usize {
        self.promised
    }

    /// Notes an offer. Returns whether it has crossed a grant, so that its sender has credit by now.
    pub fn offered(&mut self, from: &C, id: ObjectId) -> bool {
        let new = || Account { sender: from.clone(), credit: 0, is_recalled: false };
        let account = self.open.entry(id).or_insert_with(new);
        !account.is_recalled && account.credit > 0
    }

    #[inline]
    pub fn spent(&mut self, id: ObjectId, items: usize) {
        if let Some(account) = self.open.get_mut(&id) {
            let spent = items.min(account.credit);
            account.credit -= spent;
            self.promised -= spent;
        }
    }

    pub fn close(&mut self, id: ObjectId) {
        self.promised -= self.open.remove(&id).map_or(0, |account| account.credit);
    }

    pub fn forget_the_dead(&mut self) {
        self.open.retain(|_, account| account.sender.is_alive());
        self.promised = self.open.values().map(|account| account.credit).sum();
    }

    pub fn recall(&mut self, outbox: &mut Outbox<C>) {
        if !std::mem::take(&mut self.has_granted) {
            return;
        }
        for (&object, account) in self.open.iter_mut().filter(|it| it.1.credit > 0) {
            if !std::mem::replace(&mut account.is_recalled, true) {
                let message = Message { object, opcode: opcode::RECALL, number: 0 };
                outbox.tell(&account.sender, message, Payload::default(), Urgency::Urgent);
            }
        }
    }

    /// Shares out `room`, in portions that are worth a frame. Returns the size of such a portion.
    pub fn grant(&mut self, mut room: usize, capacity: usize, outbox: &mut Outbox<C>) -> usize {
        let share = MAX_AHEAD.min(capacity / self.open.len().max(1));
        let portion = (share / 4).max(1);
        for (&object, account) in self.open.iter_mut().filter(|it| !it.1.is_recalled) {
            if room.min(share) < portion {
                break;
            }
            let more = room.min(share.saturating_sub(account.credit));
            if more >= portion {
                (room, account.credit) = (room - more, account.credit + more);
                (self.promised, self.has_granted) = (self.promised + more, true);
                let message = Message { object, opcode: opcode::GRANT, number: more as u64 };
                // A sender looks for it before it offers, and an offer's response wakes it.
                outbox.tell(&account.sender, message, Payload::default(), Urgency::Silent);
            }
        }
        portion
    }
}

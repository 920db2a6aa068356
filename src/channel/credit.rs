//! Room that an owner has promised to senders, as each side counts it.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use ringleader_shm::doorbell::Urgency;
use ringleader_shm::frame::Payload;

use crate::node::{Effects, Message, Object, Peer};
use crate::protocol::{ObjectId, verb};

/// The most that one sender has. So many small items fit in a ring, with room to spare.
const MAX_CREDIT: usize = 768;

/// A sender's side. It changes only under the lock of the owner's peer, so an item that it allows
/// is in the ring before any `YIELD`.
pub(super) struct Credit {
    pub id: ObjectId,
    pub channel: ObjectId,
    pub left: AtomicU64,
}

impl Credit {
    pub fn new(id: ObjectId, channel: ObjectId) -> Self {
        Self { id, channel, left: AtomicU64::new(0) }
    }

    #[inline]
    pub fn message(&self, verb: u8) -> Message {
        Message { object: self.channel, verb, number: self.id.0 }
    }
}

impl Object for Credit {
    fn handle(&self, owner: &Peer, message: Message, _: &mut Payload, effects: &mut Effects) {
        if message.verb == verb::GRANT {
            self.left.store(self.left.load(Relaxed).saturating_add(message.number), Relaxed);
        } else {
            self.left.store(0, Relaxed);
            effects.tell(owner, self.message(verb::YIELD), Urgency::Urgent);
        }
    }
}

#[derive(PartialEq, Eq)]
enum Standing {
    Active,
    Recalled,
    /// It has yielded, and gets no more until it offers again.
    Idle,
}

struct Account {
    peer: Arc<Peer>,
    id: ObjectId,
    credit: usize,
    standing: Standing,
}

/// The owner's side.
#[derive(Default)]
pub(super) struct Accounts {
    list: Vec<Account>,
    /// The sum of their credit. Some of it may be items in the rings by now.
    promised: usize,
}

impl Accounts {
    #[inline]
    pub fn promised(&self) -> usize {
        self.promised
    }

    #[inline]
    fn find(&mut self, id: ObjectId) -> Option<&mut Account> {
        self.list.iter_mut().find(|account| account.id == id)
    }

    /// Notes an offer. Returns whether it has crossed a grant, so that its sender has credit by now.
    pub fn offered(&mut self, from: &Peer, id: ObjectId) -> bool {
        let Some(account) = self.find(id) else {
            self.list.push(Account {
                peer: from.handle(),
                id,
                credit: 0,
                standing: Standing::Active,
            });
            return false;
        };
        if account.standing == Standing::Idle {
            account.standing = Standing::Active;
        }
        account.standing == Standing::Active && account.credit > 0
    }

    #[inline]
    pub fn spent(&mut self, id: ObjectId, items: usize) {
        if let Some(account) = self.find(id) {
            let spent = items.min(account.credit);
            account.credit -= spent;
            self.promised -= spent;
        }
    }

    pub fn yielded(&mut self, id: ObjectId) {
        if let Some(account) = self.find(id) {
            account.standing = Standing::Idle;
            self.promised -= std::mem::take(&mut account.credit);
        }
    }

    /// Closes the account `id`, and those of the dead.
    pub fn close(&mut self, id: Option<ObjectId>) {
        self.list.retain(|account| Some(account.id) != id && account.peer.is_alive());
        self.promised = self.list.iter().map(|account| account.credit).sum();
    }

    pub fn recall(&mut self, effects: &mut Effects) {
        for account in
            self.list.iter_mut().filter(|it| it.standing == Standing::Active && it.credit > 0)
        {
            account.standing = Standing::Recalled;
            let message = Message { object: account.id, verb: verb::RECALL, number: 0 };
            effects.tell(&account.peer, message, Urgency::Urgent);
        }
    }

    /// Shares out `room`, in lots that are worth a frame. Returns the size of such a lot.
    pub fn grant(&mut self, mut room: usize, capacity: usize, effects: &mut Effects) -> usize {
        let is_active = |account: &&mut Account| account.standing == Standing::Active;
        let active = self.list.iter_mut().filter(is_active).count();
        let share = MAX_CREDIT.min(capacity / active.max(1));
        let lot = (share / 4).max(1);
        for account in self.list.iter_mut().filter(is_active) {
            let more = room.min(share.saturating_sub(account.credit));
            if more >= lot {
                (room, account.credit, self.promised) =
                    (room - more, account.credit + more, self.promised + more);
                let message =
                    Message { object: account.id, verb: verb::GRANT, number: more as u64 };
                // A sender looks for it before it offers, and an offer's answer wakes it.
                effects.tell(&account.peer, message, Urgency::Silent);
            }
        }
        lot
    }
}

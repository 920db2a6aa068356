//! A channel's items and waiters, and who is served next.

use std::collections::VecDeque;
use std::sync::Arc;

use ringleader_shm::frame::Payload;

use super::credit::Accounts;
use super::item::Item;
use crate::node::{Effects, Message, Peer};
use crate::protocol::{code, failure, verb};
use crate::{Error, ErrorKind};

pub(super) fn closed() -> Error {
    Error::new(ErrorKind::Closed, "the channel is closed")
}

/// Someone who waits for an answer.
pub(super) struct Asker {
    peer: Arc<Peer>,
    number: u64,
    verb: u8,
    is_impatient: bool,
}

impl Asker {
    pub fn new(from: &Peer, Message { verb, number, .. }: Message) -> Self {
        let is_impatient = verb & verb::AT_ONCE != 0;
        Self { peer: from.handle(), number, verb: verb & !verb::AT_ONCE, is_impatient }
    }

    fn reply(&self, code: u8, effects: &mut Effects) {
        effects.reply(&self.peer, self.number, code);
    }

    /// Answers with an item: one that is received, or one that goes back to its sender.
    pub fn give(&self, code: u8, item: crate::node::Outcome, effects: &mut Effects) {
        match item {
            Ok(payload) => effects.answer(&self.peer, self.number, code, 0, payload),
            Err(error) => effects.refuse(&self.peer, self.number, &error),
        }
    }
}

#[derive(Default)]
pub(super) struct Queue {
    pub capacity: usize,
    pub items: VecDeque<Item>,
    pub offers: VecDeque<(Asker, Item)>,
    /// Those who take, read, await or count.
    pub takers: VecDeque<Asker>,
    pub accounts: Accounts,
    /// Items sent on credit lie unseen in the rings, which only the owner's receivers read in time.
    pub has_distant_receivers: bool,
    /// For each retracted take whose item may yet come back, who made it.
    pub retractions: Vec<Arc<Peer>>,
    pub is_closed: bool,
    /// A sender has died, and it is not yet known how.
    pub awaits_news: bool,
    /// The first death of a sender.
    pub death: Option<Error>,
    /// How many items may be removed before credit is worth granting.
    pub until_grant: usize,
}

impl Queue {
    fn room(&self) -> usize {
        self.capacity.saturating_sub(self.items.len() + self.accounts.promised())
    }

    /// Does all that the state now allows.
    pub fn settle(&mut self, effects: &mut Effects) {
        if self.is_closed {
            self.decline(|_| true, code::ENDED, effects);
        }
        self.accept_offers(effects);
        let mut at = 0;
        while let Some(taker) = self.takers.remove(at) {
            if self.serve(&taker, effects) {
                self.accept_offers(effects);
            } else {
                self.takers.insert(at, taker);
                at += 1;
            }
        }
        let is_credit_in_the_way = !self.offers.is_empty() && self.items.len() < self.capacity;
        if !is_credit_in_the_way {
            self.decline(|asker| asker.is_impatient, code::NOT_NOW, effects);
        }
        let must_see_all =
            self.has_distant_receivers || self.takers.iter().any(|it| !it.peer.is_self());
        if self.is_closed || must_see_all || is_credit_in_the_way {
            self.accounts.recall(effects);
        } else if self.offers.is_empty() {
            self.until_grant = self.accounts.grant(self.room(), self.capacity, effects);
        }
    }

    fn accept_offers(&mut self, effects: &mut Effects) {
        for (asker, item) in self.offers.drain(..self.room().min(self.offers.len())) {
            self.items.push_back(item);
            asker.reply(code::DONE, effects);
        }
    }

    /// Gives items back to their senders.
    fn decline(&mut self, chosen: impl Fn(&Asker) -> bool, code: u8, effects: &mut Effects) {
        while let Some((asker, item)) = self
            .offers
            .iter()
            .position(|offer| chosen(&offer.0))
            .and_then(|at| self.offers.remove(at))
        {
            asker.give(code, item.into_outcome(), effects);
        }
    }

    /// Returns whether it has been answered.
    fn serve(&mut self, taker: &Asker, effects: &mut Effects) -> bool {
        // The owner's own threads have read the rings before they ask.
        let sees_all = taker.peer.is_self() || self.accounts.promised() == 0;
        if taker.verb == verb::LENGTH {
            let len = self.items.iter().filter(|item| !matches!(item, Item::Obituary(_))).count();
            if sees_all {
                effects.answer(
                    &taker.peer,
                    taker.number,
                    code::DONE,
                    len as u64,
                    Payload::default(),
                );
            }
            return sees_all;
        }
        // The item that it will put back comes before the next.
        if self.retractions.iter().any(|peer| peer.id == taker.peer.id) {
            return false;
        }
        let next = self.items.front().or(self.offers.front().map(|offer| &offer.1));
        match (taker.verb, next) {
            (verb::TAKE, Some(_)) => {
                let item = self.items.pop_front().or_else(|| {
                    let (sender, item) = self.offers.pop_front()?;
                    sender.reply(code::DONE, effects);
                    Some(item)
                });
                item.into_iter()
                    .for_each(|item| taker.give(code::DONE, item.into_outcome(), effects));
            }
            (verb::READ, Some(item)) => taker.give(code::DONE, item.share(), effects),
            (_, Some(_)) => taker.reply(code::DONE, effects),
            (_, None) if self.is_closed && self.is_complete() => {
                let why = failure::encode_short(&self.death.clone().unwrap_or_else(closed));
                taker.give(code::ENDED, Ok(why), effects);
            }
            // The end of a closed channel is a moment away.
            (_, None) if taker.is_impatient && sees_all && !self.is_closed => {
                taker.reply(code::NOT_NOW, effects)
            }
            (_, None) => return false,
        }
        true
    }

    fn is_complete(&self) -> bool {
        self.accounts.promised() == 0 && self.retractions.is_empty() && !self.awaits_news
    }

    pub fn withdraw(&mut self, from: &Peer, number: u64, effects: &mut Effects) {
        let is_it = |asker: &Asker| asker.number == number && asker.peer.id == from.id;
        self.decline(is_it, code::NOT_NOW, effects);
        self.dismiss(is_it, code::NOT_NOW, effects);
    }

    /// Has the owner's own receivers ask again, to watch other rings.
    pub fn restart_local_takers(&mut self, effects: &mut Effects) {
        self.dismiss(|taker| taker.peer.is_self(), code::AGAIN, effects);
    }

    pub fn dismiss(&mut self, chosen: impl Fn(&Asker) -> bool, code: u8, effects: &mut Effects) {
        self.takers.retain(|taker| {
            !chosen(taker) || {
                taker.reply(code, effects);
                false
            }
        });
    }

    pub fn forget_the_dead(&mut self) {
        self.offers.retain(|offer| offer.0.peer.is_alive());
        self.takers.retain(|taker| taker.peer.is_alive());
        self.retractions.retain(|peer| peer.is_alive());
        self.accounts.close(None);
    }
}

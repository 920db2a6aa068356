//! A channel, as its owner keeps it.

use std::sync::{Arc, Weak};

use ringleader_shm::QuickLock;
use ringleader_shm::frame::{Attachment, Payload, SmallBody};
use ringleader_shm::heap::Token;
use ringleader_shm::roster::Key;

use super::item::Item;
use super::queue::{Asker, Queue};
use crate::handle::archived::malformed;
use crate::node::{Effects, Fate, Message, Node, Object, Peer, Peers, Run};
use crate::protocol::{Label, ObjectId, code, failure, verb};
use crate::{ErrorKind, Result};

/// So many items at one reading of the rings mean that a sender is running ahead.
const STREAM: usize = 8;
/// A receiver then lets it get ahead again, for some microseconds at most.
const MAX_LAGS: usize = 4;

pub(super) struct Channel {
    node: Weak<Node>,
    /// The owner's own holds on the tokens of the two ends.
    senders: Token,
    receivers: Token,
    state: QuickLock<State>,
}

#[derive(Default)]
struct State {
    queue: Queue,
    /// The other processes that have used it.
    clients: Peers,
    /// Senders that have died, of whom the news has not come yet.
    missing: Vec<Key>,
    /// How many items have come since the queue was last found empty.
    arrivals: usize,
}

pub(crate) fn create(node: &Arc<Node>, payload: &Payload) -> Result<Arc<dyn Object>> {
    payload.check()?;
    let [Attachment::Token(senders), Attachment::Token(receivers)] = payload.attachments() else {
        return Err(malformed());
    };
    let queue = Queue { capacity: Label::parse(senders.label())?.capacity, ..Queue::default() };
    Ok(Arc::new(Channel {
        node: Arc::downgrade(node),
        senders: senders.duplicate()?,
        receivers: receivers.duplicate()?,
        state: QuickLock::new(State { queue, ..State::default() }),
    }))
}

impl Channel {
    pub fn clients(&self) -> Peers {
        self.state.lock().clients.clone()
    }

    /// Takes in the items that were sent on credit.
    pub fn read_rings(&self) {
        self.clients().iter().for_each(|client| client.pump());
    }

    /// Like [`Self::pop`], for a small item whose going concerns nobody else. Returns its length.
    #[inline(always)]
    pub fn pop_small(&self, body: &mut SmallBody) -> Option<usize> {
        let queue = &mut self.state.lock().queue;
        let is_quiet =
            queue.takers.is_empty() && queue.retractions.is_empty() && queue.offers.is_empty();
        let Some(&Item::Small { len, ref chunks }) =
            queue.items.front().filter(|_| is_quiet && queue.until_grant > 1)
        else {
            return None;
        };
        *body = *chunks;
        queue.until_grant -= 1;
        // It has nothing to drop.
        std::mem::forget(queue.items.pop_front());
        Some(len)
    }

    /// The next item, for a receiver in the owner, if one is here and nobody waits before it.
    pub fn pop(&self, may_linger: bool) -> Option<Item> {
        let mut state = self.state.lock();
        if state.queue.items.is_empty() {
            let lags = (std::mem::take(&mut state.arrivals) / STREAM).min(MAX_LAGS);
            drop(state);
            // Reading right behind the sender would take each line from it while it writes there.
            (0..lags).filter(|_| may_linger).for_each(|_| ringleader_shm::wait::lag_behind());
            self.read_rings();
            state = self.state.lock();
        }
        let queue = &mut state.queue;
        if queue.items.is_empty() || !queue.takers.is_empty() || !queue.retractions.is_empty() {
            return None;
        }
        queue.until_grant = queue.until_grant.saturating_sub(1);
        let is_due = queue.until_grant == 0 || !queue.offers.is_empty();
        let item = queue.items.pop_front();
        drop(state);
        if is_due {
            self.pass_room_on();
        }
        item
    }

    #[inline(never)]
    fn pass_room_on(&self) {
        self.read_rings();
        let mut effects = Effects::default();
        self.state.lock().queue.settle(&mut effects);
        effects.run();
    }

    fn handle_other(
        state: &mut State,
        from: &Peer,
        message: Message,
        payload: &mut Payload,
        effects: &mut Effects,
    ) {
        let (queue, number) = (&mut state.queue, message.number);
        match message.verb & !verb::AT_ONCE {
            verb::OFFER => {
                let has_credit = match payload.pop() {
                    Some(Attachment::Tag([id, ..])) if id != 0 => {
                        queue.accounts.offered(from, ObjectId(id))
                    }
                    _ => false,
                };
                match (payload.check(), Asker::new(from, message)) {
                    (Err(error), asker) => asker.give(code::FAILED, Err(error.into()), effects),
                    (_, asker) if has_credit => {
                        asker.give(code::AGAIN, Ok(std::mem::take(payload)), effects)
                    }
                    (_, asker) => queue.offers.push_back((asker, Item::take_from(payload))),
                }
            }
            verb @ (verb::TAKE | verb::READ | verb::AWAIT | verb::LENGTH) => {
                queue.has_distant_receivers |= verb != verb::LENGTH && !from.is_self();
                queue.takers.push_back(Asker::new(from, message));
            }
            verb @ (verb::WITHDRAW | verb::RETRACT) => {
                queue.withdraw(from, number, effects);
                queue.retractions.extend((verb == verb::RETRACT).then(|| from.handle()));
            }
            verb::PUT_BACK => {
                let retracted = queue.retractions.iter().position(|peer| peer.id == from.id);
                retracted.map(|at| queue.retractions.swap_remove(at));
                match number as u8 {
                    code::DONE => queue.items.push_front(Item::take_from(payload)),
                    code::FAILED => {
                        queue.items.push_front(Item::Obituary(failure::decode(payload)))
                    }
                    _ => {}
                }
            }
            verb::ITEM => {
                queue.accounts.spent(ObjectId(number), 1);
                queue.items.push_back(Item::take_from(payload));
            }
            verb::YIELD => queue.accounts.yielded(ObjectId(number)),
            verb::DETACH => queue.accounts.close(Some(ObjectId(number))),
            verb::CLOSE => queue.is_closed = true,
            _ => {}
        }
        queue.settle(effects);
        // After the recalls, so that no sender has credit once `close` has returned.
        if matches!(message.verb, verb::OPEN | verb::CLOSE) {
            effects.reply(from, number, code::DONE);
        }
        if !from.is_self() && !state.clients.iter().any(|client| std::ptr::eq(&**client, from)) {
            state.clients = state.clients.iter().cloned().chain([from.handle()]).collect();
            queue.restart_local_takers(effects);
        }
    }
}

impl Object for Channel {
    fn handle(&self, from: &Peer, message: Message, payload: &mut Payload, effects: &mut Effects) {
        Self::handle_other(&mut self.state.lock(), from, message, payload, effects);
        payload.rewind();
    }

    fn handle_run(
        &self,
        from: &Peer,
        message: Message,
        payload: &mut Payload,
        mut run: Run<'_>,
        effects: &mut Effects,
    ) {
        if message.verb != verb::ITEM {
            return self.handle(from, message, payload, effects);
        }
        let State { queue, arrivals, .. } = &mut *self.state.lock();
        let before = queue.items.len();
        queue.items.push_back(Item::take_from(payload));
        loop {
            // Filled where it stands: moving an item that has just been written stalls the CPU.
            queue.items.push_back(Item::Small { len: 0, chunks: SmallBody::default() });
            let Some(Item::Small { len, chunks }) = queue.items.back_mut() else { break };
            let Some(received) = run.next_into(chunks) else { break };
            *len = received;
        }
        queue.items.pop_back();
        *arrivals += queue.items.len() - before;
        queue.accounts.spent(ObjectId(message.number), queue.items.len() - before);
        if !queue.takers.is_empty() {
            queue.settle(effects);
        }
    }

    fn review(&self, effects: &mut Effects) -> bool {
        let Some(node) = self.node.upgrade() else { return false };
        let State { queue, clients, missing, .. } = &mut *self.state.lock();
        // In this order, so that no sender can be missed by dying in between.
        let (has_senders, has_receivers) = (!self.senders.is_alone(), !self.receivers.is_alone());
        missing.extend(self.senders.take_dead_holders());
        missing.sort_unstable();
        missing.dedup();
        missing.retain(|&process| {
            let Fate::Ended(why) = node.fate_of(process) else { return true };
            let death =
                why.with_kind(ErrorKind::WorkerDied).during("a sender of the channel is gone");
            if !queue.is_closed {
                queue.items.extend(has_senders.then(|| Item::Obituary(death.clone())));
                queue.death.get_or_insert(death);
            }
            false
        });
        queue.awaits_news = !missing.is_empty();
        queue.is_closed |= !has_receivers || !(has_senders || queue.awaits_news);
        if !has_receivers {
            queue.items.clear();
            queue.dismiss(|_| !has_senders, code::NOT_NOW, effects);
        }
        *clients = clients.iter().filter(|client| client.is_alive()).cloned().collect();
        queue.forget_the_dead();
        queue.settle(effects);
        has_senders || has_receivers
    }

    fn holds_data(&self) -> bool {
        true
    }
}

//! This host's part in counting the holders of tokens.
//!
//! A token has one block on each host. Away from its home, the bridge holds that block until it is
//! the only holder. At its home, the bridge holds it for as long as any other host does, so the
//! owner needs to look only at its own host. The hub knows which hosts those are; a host that has
//! sent a token keeps it until the hub has counted the receiver.

use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap};
use std::num::NonZeroU32;
use std::sync::Arc;

use ringleader_shm::crash::Point;
use ringleader_shm::heap::{Heap, Home, Token};
use ringleader_shm::liveness::Key;

use super::network::Network;
use crate::message::{Control, HUB, HostId, TokenEvent};

thread_local! {
    /// The labels of the tokens that may have only one reference left on this host.
    static LONELY: RefCell<Vec<Vec<u8>>> = const { RefCell::new(Vec::new()) };
}

pub fn note_lonely(label: &[u8]) {
    let _ = LONELY.try_with(|labels| labels.borrow_mut().push(label.into()));
}

pub fn take_lonely() -> Vec<Vec<u8>> {
    LONELY.take()
}

struct Entry {
    token: Token,
    /// How often it has been sent to each host without the hub's having counted that.
    uncounted: BTreeMap<HostId, usize>,
    /// At its home: whether another host holds it.
    is_wanted: bool,
}

#[derive(Default)]
pub struct Tokens(HashMap<Vec<u8>, Entry>);

impl Tokens {
    fn entry(&mut self, token: &Token) -> &mut Entry {
        let new = || Entry { token: token.clone(), uncounted: BTreeMap::new(), is_wanted: false };
        self.0.entry(token.label().into()).or_insert_with(new)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn export(&mut self, token: &Token, to: HostId) {
        *self.entry(token).uncounted.entry(to).or_default() += 1;
        Point::TokenExported.pass();
    }

    /// Returns a reference of its own, for the frame.
    pub fn import(
        &mut self,
        label: &[u8],
        from: HostId,
        heap: &Arc<Heap>,
        network: &mut Network,
    ) -> ringleader_shm::Result<Token> {
        network.tell(HUB, Control::Token(label.into(), TokenEvent::Arrived(from)));
        let known = self.0.get(label).map(|entry| entry.token.clone());
        let token = known.map_or_else(|| heap.mint(label), Ok);
        let token = token.inspect_err(|_| {
            network.tell(HUB, Control::Token(label.into(), TokenEvent::Released))
        })?;
        // The sender holds it until the hub has heard of this arrival.
        self.entry(&token).is_wanted = true;
        Point::TokenImported.pass();
        token.duplicate()
    }

    /// Acts on what the hub says.
    pub fn hear(&mut self, label: &[u8], event: &TokenEvent, network: &mut Network) {
        let Some(entry) = self.0.get_mut(label) else { return };
        match *event {
            TokenEvent::Counted(host) => {
                entry.uncounted.entry(host).and_modify(|count| *count -= 1);
                entry.uncounted.retain(|_, count| *count > 0);
            }
            TokenEvent::Wanted => entry.is_wanted = true,
            TokenEvent::Unwanted => entry.is_wanted = false,
            TokenEvent::Died(key) => {
                NonZeroU32::new(key | 1 << 31)
                    .into_iter()
                    .for_each(|it| entry.token.add_dead_holder(Key(it)));
                note_lonely(label);
            }
            TokenEvent::Arrived(_) | TokenEvent::Released => {}
        }
        self.review(label, network);
    }

    pub fn review(&mut self, label: &[u8], network: &mut Network) {
        if self.0.get(label).is_some_and(|entry| !entry.is_needed(network)) {
            self.0.remove(label);
        }
    }

    pub fn review_all(&mut self, network: &mut Network) {
        self.0.retain(|_, entry| entry.is_needed(network));
    }

    /// The hub will count nothing more for `host`.
    pub fn write_off(&mut self, host: HostId, network: &mut Network) {
        for entry in self.0.values_mut() {
            entry.uncounted.remove(&host);
        }
        self.review_all(network);
    }
}

impl Entry {
    /// It tells the hub what follows from the answer.
    fn is_needed(&self, network: &mut Network) -> bool {
        let (label, here) = (self.token.label(), network.here);
        if Home::of(label).host == here {
            return self.is_wanted || !self.uncounted.is_empty();
        }
        let mut tell = |event| network.tell(HUB, Control::Token(label.into(), event));
        // In this order, so that no holder can be missed by dying in between.
        let is_needed = !(self.uncounted.is_empty() && self.token.is_alone());
        for dead in self.token.take_dead_holders() {
            tell(TokenEvent::Died(Key::remote(here, Some(dead)).0.get()));
        }
        if !is_needed {
            Point::TokenReturned.pass();
            tell(TokenEvent::Released);
        }
        is_needed
    }
}

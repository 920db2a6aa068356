//! The ways to a channel's items that need no request: in its owner, and through copies.

use std::sync::Arc;

use ringleader_shm::frame::{Payload, SmallBody};
use ringleader_shm::wait::lag_behind;

use super::node::{Node, Peer};
use super::object_table::{Object, OwnedChannel};
use super::objects::send_copies;
use crate::connection::Connections;
use crate::protocol::ObjectId;
use crate::protocol::channel::Item;
use crate::protocol::message::Outbox;

/// So many items at one reading of the rings mean that a sender is running ahead.
const STREAM: usize = 8;
/// One side then lets the other get ahead, for some microseconds at most.
const MAX_LAGS: usize = 4;
/// So many items at one reading mean that the sender is far enough ahead already.
const FAR_AHEAD: usize = 64;
/// Items that are read from the rings into an empty queue need no second copy. But the owner's own senders may
/// keep it from ever being empty.
const GRANTS_UNTIL_READING: usize = 8;

impl Node {
    pub fn owned_channel(&self, id: ObjectId) -> Option<Arc<OwnedChannel>> {
        if let Object::Channel(channel) = self.object(id)? { Some(channel) } else { None }
    }
}

impl Peer {
    /// The next item of this peer's `channel`, if that has been sent in advance. With `may_linger`,
    /// a copy gets a moment to come.
    #[inline(always)]
    pub fn take_copy(
        &self,
        channel: ObjectId,
        may_linger: bool,
        body: &mut SmallBody,
    ) -> Option<usize> {
        let taken = self.connection.lock().take_copy(channel, body);
        taken.or_else(|| self.take_new_copy(channel, may_linger, body))
    }

    #[inline(never)]
    fn take_new_copy(
        &self,
        channel: ObjectId,
        may_linger: bool,
        body: &mut SmallBody,
    ) -> Option<usize> {
        let Self { node, connection } = self;
        let mut lags = if may_linger && !connection.shares_cpu() { 2 * MAX_LAGS } else { 0 };
        loop {
            let mut locked = connection.lock();
            let taken = locked.take_copy(channel, body);
            let will_lag = lags > 0 && locked.is_prefetching(channel);
            drop(locked);
            if taken.is_some() || !will_lag && !connection.has_frames() {
                return taken;
            } else if will_lag {
                // Reading right behind the owner would take each line from it while it writes there.
                lag_behind();
                lags -= 1;
            }
            node.drive_if_ready(connection);
        }
    }
}

impl OwnedChannel {
    /// The other processes that have used it.
    pub fn clients(&self) -> Connections {
        self.state.lock().clients.clone()
    }

    /// Takes in the items that were sent on credit.
    pub fn read_rings(&self, node: &Node) {
        self.clients().iter().for_each(|client| node.drive(client));
    }

    /// Like [`Self::pop`], for a small item whose going concerns nobody else. Returns its length.
    #[inline(always)]
    pub fn pop_small(&self, body: &mut SmallBody) -> Option<usize> {
        self.state.lock().channel.pop_small(body)
    }

    /// The next item, if one is here and nobody waits before it.
    pub fn pop(&self, node: &Node, may_linger: bool) -> Option<Item> {
        let mut state = self.state.lock();
        if state.channel.is_empty() {
            let arrivals = std::mem::take(&mut state.arrivals);
            state.grants = 0;
            let lags = if arrivals < FAR_AHEAD { MAX_LAGS.min(arrivals / STREAM) } else { 0 };
            drop(state);
            // Reading right behind the sender would take each line from it while it writes there.
            (0..lags).filter(|_| may_linger).for_each(|_| lag_behind());
            self.read_rings(node);
            state = self.state.lock();
        }
        let (item, must_settle) = state.channel.pop()?;
        state.grants += usize::from(must_settle);
        let must_read =
            state.channel.has_offers() || must_settle && state.grants >= GRANTS_UNTIL_READING;
        if must_read {
            state.grants = 0;
        }
        drop(state);
        if must_read {
            self.read_rings(node);
        }
        if must_settle {
            self.settle(node);
        }
        Some(item)
    }

    /// Adds an item if there is room. With `may_linger`, a receiver that is taking copies gets a few
    /// microseconds to make some.
    #[inline(always)]
    pub fn try_push(&self, node: &Node, item: &mut Payload, may_linger: bool) -> bool {
        let mut lags = if may_linger { MAX_LAGS } else { 0 };
        loop {
            let mut state = self.state.lock();
            if state.channel.try_push(item) {
                send_copies(self.id, &mut state);
                let has_receivers = state.channel.has_receivers();
                drop(state);
                if has_receivers {
                    self.settle(node);
                }
                return true;
            } else if lags == 0 || !state.channel.is_prefetching() {
                return false;
            }
            drop(state);
            lag_behind();
            lags -= 1;
        }
    }

    #[inline(never)]
    fn settle(&self, node: &Node) {
        node.with_effects(|effects| {
            let (state, mut outbox) = (&mut *self.state.lock(), Outbox::default());
            state.channel.settle(&mut outbox);
            node.send_for_channel((self.id, state), outbox, effects);
        });
    }
}

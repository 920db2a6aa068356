//! Keeps a request from overtaking the retraction that has led to it.
//!
//! A receiver is cancelled and retracts its take; its caller hears of that, and sends an item or looks
//! for the channel's end. The two frames come through different rings. So before an item goes to a
//! waiting receiver, or the end is told, the frames that may retract a take must have been handled.

use std::collections::BTreeMap;

use crate::base::WorkerId;
use crate::protocol::message::Client;

pub(super) struct Unread<C> {
    /// The other processes that have been given items.
    pub takers: BTreeMap<WorkerId, C>,
    /// Whose frame this thread is handling.
    pub sender: Option<WorkerId>,
    /// Those whose rings have just been read. What they have sent since is later than any request here.
    pub read: Vec<WorkerId>,
    /// Those whose frames the owner is to read, and whether it has begun to.
    wanted: Vec<C>,
    is_reading: bool,
}

impl<C: Client> Unread<C> {
    pub fn new() -> Self {
        Self {
            takers: BTreeMap::new(),
            sender: None,
            read: Vec::new(),
            wanted: Vec::new(),
            is_reading: false,
        }
    }

    /// Whether the answer must wait for the frames of `client`, or with `None` for those of all takers.
    pub fn must_wait_for(&mut self, client: Option<&C>) -> bool {
        let all = client.is_none().then(|| self.takers.values()).into_iter().flatten();
        // In this order, because a frame goes from the ring to its reader.
        let is_unread = |it: &&C| {
            !self.read.contains(&it.id())
                && (it.has_unread_frames() || self.sender != Some(it.id()) && it.is_being_read())
        };
        let unread: Vec<_> = client.into_iter().chain(all).filter(is_unread).cloned().collect();
        let must_wait = !unread.is_empty();
        if must_wait && !self.is_reading {
            self.wanted = unread;
        }
        must_wait
    }

    pub fn is_waiting(&self) -> bool {
        self.is_reading || !self.wanted.is_empty()
    }

    #[inline]
    pub fn begin_reading(&mut self) -> Vec<C> {
        self.is_reading |= !self.wanted.is_empty();
        std::mem::take(&mut self.wanted)
    }

    pub fn end_reading(&mut self, read: &[WorkerId]) {
        (self.is_reading, self.read) = (false, read.into());
    }
}

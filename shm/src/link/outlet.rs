//! The sending end of one lane: a ring, and a private queue for what does not fit in it yet.

use std::collections::VecDeque;

use smallvec::SmallVec;

use super::courier::Grant;
use crate::doorbell::{Bell, Due, Ringer, Urgency};
use crate::ring::{LINE, Producer};

struct Parcel {
    words: Vec<u64>,
    grants: SmallVec<[Grant; 2]>,
    urgency: Urgency,
}

pub struct Outlet {
    producer: Producer,
    ringer: Ringer,
    backlog: VecDeque<Parcel>,
    /// Whether the peer's service thread can drain this lane when it is full.
    is_drainable: bool,
}

impl Outlet {
    pub fn new(producer: Producer, ringer: Ringer, is_drainable: bool) -> Self {
        Self { producer, ringer, backlog: VecDeque::new(), is_drainable }
    }

    #[inline]
    pub fn has_backlog(&self) -> bool {
        !self.backlog.is_empty()
    }

    /// Publishes a record now, if there is room and nothing is waiting before it.
    #[inline(always)]
    pub fn try_send<const N: usize>(
        &mut self,
        parts: [&[u64]; N],
        urgency: Urgency,
        due: &mut Due,
    ) -> bool {
        let sent = !self.has_backlog() && self.producer.try_push(parts);
        self.ring_if(sent, urgency, due)
    }

    /// Like [`Self::try_send`], for the first `len` of `words`.
    #[inline(always)]
    pub fn try_send_line(
        &mut self,
        words: [u64; LINE - 1],
        len: usize,
        urgency: Urgency,
        due: &mut Due,
    ) -> bool {
        let sent = !self.has_backlog() && self.producer.try_push_line(words, len);
        self.ring_if(sent, urgency, due)
    }

    /// The same for two lines.
    #[inline(always)]
    pub fn try_send_pair(
        &mut self,
        word: impl Fn(usize) -> u64,
        len: usize,
        urgency: Urgency,
        due: &mut Due,
    ) -> bool {
        let sent = !self.has_backlog() && self.producer.try_push_pair(word, len);
        self.ring_if(sent, urgency, due)
    }

    #[inline(always)]
    fn ring_if(&mut self, sent: bool, urgency: Urgency, due: &mut Due) -> bool {
        if sent && let Some(bell) = self.ringer.published(urgency) {
            due.add(bell);
        }
        sent
    }

    #[inline]
    pub fn end_batch(&mut self, due: &mut Due) {
        if let Some(bell) = self.ringer.end_batch() {
            due.add(bell);
        }
    }

    #[cold]
    pub fn queue(
        &mut self,
        parts: [&[u64]; 3],
        grants: SmallVec<[Grant; 2]>,
        urgency: Urgency,
        due: &mut Due,
    ) {
        let is_first = !self.has_backlog();
        self.backlog.push_back(Parcel { words: parts.concat(), grants, urgency });
        if is_first {
            self.producer.want_room(true);
            self.publish_backlog(true, due);
        }
    }

    #[inline]
    pub fn flush(&mut self, due: &mut Due) -> bool {
        if !self.has_backlog() {
            return false;
        }
        self.publish_backlog(false, due);
        !self.has_backlog()
    }

    fn publish_backlog(&mut self, mut must_tell_if_full: bool, due: &mut Due) {
        while self.backlog.front().is_some_and(|next| self.producer.try_push([&next.words])) {
            let Some(parcel) = self.backlog.pop_front() else { break };
            parcel.grants.into_iter().for_each(Grant::delivered);
            if let Some(bell) = self.ringer.published(parcel.urgency) {
                due.add(bell);
            }
            must_tell_if_full = true;
        }
        if !self.has_backlog() {
            self.producer.want_room(false);
            self.end_batch(due);
        } else if must_tell_if_full && self.is_drainable {
            due.add(Bell::SERVICE);
        }
    }

    /// Drops the queued record that starts with `call`. False if there is none.
    pub fn withdraw(&mut self, call: u64, due: &mut Due) -> bool {
        let found = self.backlog.iter().position(|parcel| parcel.words[0] == call);
        found
            .and_then(|at| self.backlog.remove(at))
            .map(|_| self.publish_backlog(false, due))
            .is_some()
    }
}

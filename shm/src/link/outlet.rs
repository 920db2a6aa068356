//! The sending end of one lane: a ring, and a private queue for what does not fit in it yet.

use std::collections::VecDeque;

use smallvec::SmallVec;

use super::courier::Grant;
use super::tally::Tally;
use crate::doorbell::{Bell, Due, Ringer, Urgency};
use crate::ring::{LINE, Producer};

/// How a record is sent.
#[derive(Clone, Copy)]
pub struct Postage {
    pub urgency: Urgency,
    /// What it adds to the outlet's [`Tally`].
    pub weight: usize,
}

struct Parcel {
    words: Vec<u64>,
    grants: SmallVec<[Grant; 2]>,
    /// It waits until the link has sent so many descriptors.
    after_files: u64,
    postage: Postage,
}

pub struct Outlet {
    producer: Producer,
    ringer: Ringer,
    backlog: VecDeque<Parcel>,
    pub files_sent: u64,
    /// Only on a link to or from a bridge.
    tally: Option<Box<Tally>>,
    /// Whether the peer's service thread can drain this lane when it is full.
    is_drainable: bool,
}

impl Outlet {
    pub fn new(producer: Producer, ringer: Ringer, is_drainable: bool) -> Self {
        Self {
            producer,
            ringer,
            backlog: VecDeque::new(),
            files_sent: 0,
            tally: None,
            is_drainable,
        }
    }

    pub fn keep_tally(&mut self, tally: Tally) {
        self.tally = Some(Box::new(tally));
        self.want_room(false);
    }

    /// The weight of the records that the peer has reported as read since the last call.
    pub fn settle_tally(&mut self) -> usize {
        self.tally.as_mut().map_or(0, |tally| tally.settle(self.producer.freed()))
    }

    #[inline]
    pub fn has_backlog(&self) -> bool {
        !self.backlog.is_empty()
    }

    #[inline(always)]
    pub fn claim_line(&self) {
        self.producer.claim_line();
    }

    #[inline(always)]
    fn is_plain(&self) -> bool {
        !self.has_backlog() && self.tally.is_none()
    }

    /// Publishes a record now, if there is room and nothing is waiting before it.
    #[inline(always)]
    pub fn try_send(&mut self, parts: [&[u64]; 3], postage: Postage, due: &mut Due) -> bool {
        !self.has_backlog() && self.publish(parts, postage, due)
    }

    #[inline(always)]
    fn publish(&mut self, parts: [&[u64]; 3], postage: Postage, due: &mut Due) -> bool {
        let urgency = match &mut self.tally {
            None => self.producer.try_push(parts).then_some(postage.urgency),
            Some(tally) => tally.try_push(&mut self.producer, parts, postage),
        };
        urgency.is_some_and(|urgency| self.ring_if(true, urgency, due))
    }

    /// Like [`Self::try_send`], for the first `len` of `words`. It fails where a tally is kept.
    #[inline(always)]
    pub fn try_send_line(
        &mut self,
        words: [u64; LINE - 1],
        len: usize,
        urgency: Urgency,
        due: &mut Due,
    ) -> bool {
        let sent = self.is_plain() && self.producer.try_push_line(words, len);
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
        let sent = self.is_plain() && self.producer.try_push_pair(word, len);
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

    fn want_room(&mut self, wanted: bool) {
        self.producer.want_room(wanted || self.tally.as_ref().is_some_and(|it| it.is_of_bridge()));
    }

    #[cold]
    pub fn queue(
        &mut self,
        parts: [&[u64]; 3],
        grants: SmallVec<[Grant; 2]>,
        after_files: u64,
        postage: Postage,
        due: &mut Due,
    ) {
        let is_first = !self.has_backlog();
        self.backlog.push_back(Parcel { words: parts.concat(), grants, after_files, postage });
        if is_first {
            self.want_room(true);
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
        while let Some(parcel) = self.backlog.pop_front() {
            if parcel.after_files > self.files_sent
                || !self.publish([&parcel.words, &[], &[]], parcel.postage, due)
            {
                self.backlog.push_front(parcel);
                break;
            }
            parcel.grants.into_iter().for_each(Grant::delivered);
            must_tell_if_full = true;
        }
        if !self.has_backlog() {
            self.want_room(false);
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

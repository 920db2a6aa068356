//! The sending end of one lane: a ring, and a private queue for what does not fit in it yet.

use std::collections::VecDeque;

use super::flow_window::FlowWindow;
use super::lane::SendOptions;
use super::transfer::{Grant, Grants};
use crate::doorbell::{Bell, Notifier, PendingWakes, Urgency};
use crate::ring::Producer;

struct QueuedRecord {
    words: Vec<u64>,
    grants: Grants,
    /// It waits until the link has sent so many descriptors.
    after_files: u64,
    options: SendOptions,
}

pub struct Sender {
    producer: Producer,
    notifier: Notifier,
    backlog: VecDeque<QueuedRecord>,
    pub files_sent: u64,
    /// Only on a link to or from a bridge.
    flow_window: Option<Box<FlowWindow>>,
    /// Whether the peer's service thread can drain this lane when it is full.
    is_drainable: bool,
}

impl Sender {
    pub fn new(producer: Producer, notifier: Notifier, is_drainable: bool) -> Self {
        Self {
            producer,
            notifier,
            backlog: VecDeque::new(),
            files_sent: 0,
            flow_window: None,
            is_drainable,
        }
    }

    pub fn set_flow_window(&mut self, flow_window: FlowWindow) {
        self.flow_window = Some(Box::new(flow_window));
        self.want_room(false);
    }

    /// The weight of the records that the peer has reported as read since the last call.
    pub fn settle_flow_window(&mut self) -> usize {
        self.flow_window.as_mut().map_or(0, |flow_window| flow_window.settle(self.producer.freed()))
    }

    #[inline]
    pub fn has_backlog(&self) -> bool {
        !self.backlog.is_empty()
    }

    #[inline(always)]
    pub fn claim_line(&self) {
        self.producer.claim_line();
    }

    pub fn prefault(&self) {
        self.producer.prefault();
    }

    #[inline(always)]
    fn is_plain(&self) -> bool {
        !self.has_backlog() && self.flow_window.is_none()
    }

    /// Whether [`Self::try_send_line`] would succeed.
    #[inline(always)]
    pub fn has_line(&mut self) -> bool {
        self.is_plain() && self.producer.has_line()
    }

    /// Publishes a record now, if there is room and nothing is waiting before it.
    #[inline(always)]
    pub fn try_send(
        &mut self,
        parts: [&[u64]; 3],
        options: SendOptions,
        wakes: &mut PendingWakes,
    ) -> bool {
        !self.has_backlog() && self.publish(parts, options, wakes)
    }

    #[inline(always)]
    fn publish(
        &mut self,
        parts: [&[u64]; 3],
        options: SendOptions,
        wakes: &mut PendingWakes,
    ) -> bool {
        let urgency = match &mut self.flow_window {
            None => self.producer.try_push(parts).then_some(options.urgency),
            Some(flow_window) => flow_window.try_push(&mut self.producer, parts, options),
        };
        urgency.is_some_and(|urgency| self.ring_if(true, urgency, wakes))
    }

    /// Like [`Self::try_send`], with [`Producer::try_push_line`]. It fails where a flow window is kept.
    #[inline(always)]
    pub fn try_send_line(
        &mut self,
        word: impl Fn(usize) -> u64,
        len: usize,
        urgency: Urgency,
        wakes: &mut PendingWakes,
    ) -> bool {
        let sent = self.is_plain() && self.producer.try_push_line(word, len);
        self.ring_if(sent, urgency, wakes)
    }

    /// The same for two lines.
    #[inline(always)]
    pub fn try_send_pair(
        &mut self,
        word: impl Fn(usize) -> u64,
        len: usize,
        urgency: Urgency,
        wakes: &mut PendingWakes,
    ) -> bool {
        let sent = self.is_plain() && self.producer.try_push_pair(word, len);
        self.ring_if(sent, urgency, wakes)
    }

    #[inline(always)]
    fn ring_if(&mut self, sent: bool, urgency: Urgency, wakes: &mut PendingWakes) -> bool {
        if sent && let Some(bell) = self.notifier.published(urgency) {
            wakes.add(bell);
        }
        sent
    }

    #[inline]
    pub fn end_batch(&mut self, wakes: &mut PendingWakes) {
        if let Some(bell) = self.notifier.end_batch() {
            wakes.add(bell);
        }
    }

    fn want_room(&mut self, wanted: bool) {
        self.producer
            .want_room(wanted || self.flow_window.as_ref().is_some_and(|it| it.is_of_bridge()));
    }

    #[cold]
    pub fn queue(
        &mut self,
        parts: [&[u64]; 3],
        grants: Grants,
        after_files: u64,
        options: SendOptions,
        wakes: &mut PendingWakes,
    ) {
        let is_first = !self.has_backlog();
        self.backlog.push_back(QueuedRecord {
            words: parts.concat(),
            grants,
            after_files,
            options,
        });
        if is_first {
            self.want_room(true);
            self.publish_backlog(true, wakes);
        }
    }

    #[inline]
    pub fn flush(&mut self, wakes: &mut PendingWakes) -> bool {
        if !self.has_backlog() {
            return false;
        }
        self.publish_backlog(false, wakes);
        !self.has_backlog()
    }

    fn publish_backlog(&mut self, mut must_tell_if_full: bool, wakes: &mut PendingWakes) {
        while let Some(mut queued) = self.backlog.pop_front() {
            if queued.after_files > self.files_sent
                || !self.publish([&queued.words, &[], &[]], queued.options, wakes)
            {
                self.backlog.push_front(queued);
                break;
            }
            queued.grants.iter_mut().for_each(Grant::delivered);
            must_tell_if_full = true;
        }
        if !self.has_backlog() {
            self.want_room(false);
            self.end_batch(wakes);
        } else if must_tell_if_full && self.is_drainable {
            wakes.add(Bell::SERVICE);
        }
    }

    /// Drops the queued records that start with `call`. False if there is none.
    pub fn withdraw(&mut self, call: u64, wakes: &mut PendingWakes) -> bool {
        let before = self.backlog.len();
        self.backlog.retain(|queued| queued.words[0] != call);
        let is_found = self.backlog.len() < before;
        if is_found {
            self.publish_backlog(false, wakes);
        }
        is_found
    }
}

//! The leader's copy of every envelope that a worker has not finished.

use ringleader_shm::frame::Frame;

use super::stage::envelope::{Content, Envelope};
use super::stage::frames::{EnvelopeId, is_after};
use crate::base::slot_queue::SlotQueue;
use crate::base::{Result, WorkerId};

#[derive(Default)]
pub(super) struct Lane {
    /// From the first that is not finished. Those behind it that are have no contents.
    envelopes: SlotQueue<Envelope>,
    /// The number of that one.
    pub first: u32,
    /// The number of the next.
    pub sent: u32,
    pub finished: u32,
    /// The most credit that its receiver is known to have given.
    pub credited: u32,
    /// The worker that receives it now has been sent all before this number.
    delivered: u32,
    /// That worker.
    pub holder: Option<WorkerId>,
    /// The worker that its sender sends it to without the leader's help.
    pub direct_to: Option<WorkerId>,
    /// It is among those that the leader has something to send for.
    pub is_listed: bool,
}

impl Lane {
    /// Adds the next envelope, which `fill` writes into a blank one. Returns whether the leader must
    /// send it.
    #[inline(always)]
    pub fn push(
        &mut self,
        lane: u16,
        fill: impl FnOnce(&mut Envelope) -> Result<()>,
    ) -> Result<bool> {
        let envelope = self.envelopes.push();
        fill(envelope)?;
        envelope.id = EnvelopeId { lane, number: self.sent };
        Ok(self.count_sent(1))
    }

    /// The same for frames that each have a plain value.
    #[inline(always)]
    pub fn push_plain(&mut self, lane: u16, frames: &mut [Frame]) -> bool {
        let mut id = EnvelopeId { lane, number: self.sent };
        self.envelopes.extend_from(frames, |it, frame| it.read_plain(frame, id.advance()));
        self.count_sent(frames.len() as u32)
    }

    /// Whether it has a receiver, which has been sent all of its envelopes.
    #[inline(always)]
    pub fn is_all_delivered(&self) -> bool {
        self.holder.is_some() && self.delivered == self.sent
    }

    /// Adds a blank envelope to [such a lane](Self::is_all_delivered), for the leader to fill and send now.
    #[inline(always)]
    pub fn push_delivered(&mut self) -> &mut Envelope {
        self.sent = self.sent.wrapping_add(1);
        self.delivered = self.sent;
        self.envelopes.push()
    }

    #[inline(always)]
    fn count_sent(&mut self, count: u32) -> bool {
        let is_sent = self.direct_to == self.holder && self.is_all_delivered();
        self.sent = self.sent.wrapping_add(count);
        if is_sent {
            self.delivered = self.sent;
        }
        self.delivered != self.sent
    }

    /// Some of the envelopes from the first on.
    #[inline(always)]
    pub fn oldest(&mut self) -> &[Envelope] {
        self.envelopes.front_mut()
    }

    #[inline(always)]
    pub fn unfinished(&mut self, number: u32) -> Option<&mut Envelope> {
        let at = number.wrapping_sub(self.first) as usize;
        self.envelopes.get_mut(at).filter(|it| it.content != Content::Finished)
    }

    pub fn all_unfinished(&mut self) -> impl Iterator<Item = &mut Envelope> {
        self.envelopes.iter_mut().filter(|it| it.content != Content::Finished)
    }

    /// Those that its receiver may have got.
    pub fn all_delivered(&mut self) -> impl Iterator<Item = &mut Envelope> {
        let delivered = self.delivered;
        self.all_unfinished().filter(move |it| is_after(delivered, it.id.number))
    }

    /// Lets go of an [unfinished](Self::unfinished) envelope.
    #[inline(always)]
    pub fn finish(&mut self, number: u32) {
        if number == self.first {
            return self.finish_oldest(1, |_| {});
        }
        self.finished = self.finished.wrapping_add(1);
        let at = number.wrapping_sub(self.first) as usize;
        let id = self.envelopes[at].id;
        self.envelopes[at] = Envelope { id, content: Content::Finished, ..Envelope::default() };
    }

    /// The same for the first `count`, once `last_use` has had each.
    #[inline(always)]
    pub fn finish_oldest(&mut self, count: usize, last_use: impl FnMut(&mut Envelope)) {
        self.envelopes.drop_front(count, last_use);
        self.finished = self.finished.wrapping_add(count as u32);
        self.first = self.first.wrapping_add(count as u32);
        while self.envelopes.get(0).is_some_and(|it| it.content == Content::Finished) {
            self.envelopes.drop_first();
            self.first = self.first.wrapping_add(1);
        }
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.sent.wrapping_sub(self.finished) as usize
    }

    /// How many items wait or run at its receiver.
    pub fn depth(&self) -> usize {
        self.envelopes
            .iter()
            .filter(|it| matches!(it.content, Content::Value | Content::Error))
            .count()
    }

    /// The credit that a new sender begins with. Where credits bypass the leader, `credited` may be any
    /// distance behind.
    pub fn credit(&self) -> u32 {
        std::cmp::min_by_key(self.finished, self.credited, |&it| self.sent.wrapping_sub(it))
    }

    /// Its receiver may lack the envelopes from `number` on.
    pub fn resend_from(&mut self, number: u32) {
        if is_after(self.delivered, number) {
            self.delivered = number;
        }
    }

    /// The next envelope that the leader must send, and whether it is the last.
    #[inline(always)]
    pub fn next_undelivered(&mut self) -> Option<(&mut Envelope, bool)> {
        if is_after(self.first, self.delivered) {
            self.delivered = self.first;
        }
        let envelope = self.envelopes.get_mut(self.delivered.wrapping_sub(self.first) as usize)?;
        self.delivered = self.delivered.wrapping_add(1);
        Some((envelope, self.delivered == self.sent))
    }

    /// Lets go of all, and returns them.
    pub fn clear(&mut self) -> impl Iterator<Item = Envelope> + use<> {
        (self.first, self.finished) = (self.sent, self.sent);
        let mut envelopes = std::mem::take(&mut self.envelopes);
        std::iter::from_fn(move || envelopes.take_first())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_sender_has_the_latest_credit_however_much_the_lane_has_carried() {
        for sent in [100, (1 << 31) + 100, u32::MAX] {
            let credit =
                |credited| Lane { sent, finished: sent - 5, credited, ..Lane::default() }.credit();
            assert_eq!([credit(0), credit(sent - 2)], [sent - 5, sent - 2]);
        }
    }
}

//! This process's side of the peer's channels: its senders' credit, and the items that it is sent in
//! advance. Both change under the connection's lock, so an item that credit allows is in the ring
//! before that credit is yielded.

use ringleader_shm::doorbell::Urgency;
use ringleader_shm::frame::{Header, Payload, SmallBody};
use ringleader_shm::link::{CursorPosition, Lane, Link};

use super::state::{Locked, Prefetched, State};
use crate::base::Result;
use crate::protocol::message::Message;
use crate::protocol::{ObjectId, kind, opcode};

/// What has become of an item that was to be sent on credit.
pub(crate) enum Credit {
    Sent,
    /// It waits for room in the ring, where it would be lost with this process.
    Backlogged,
    /// The sender has none, so the item must be offered.
    None,
}

impl Locked<'_> {
    /// Readies for the credit of a new sender.
    pub fn open_account(&mut self, account: ObjectId, channel: ObjectId) {
        self.credits.insert(account, (channel, 0));
    }

    pub fn close_account(&mut self, account: ObjectId) {
        if let Some((channel, _)) = self.credits.remove(&account) {
            self.tell_channel(channel, opcode::DETACH, account.0);
        }
    }

    fn tell_channel(&mut self, object: ObjectId, opcode: u16, number: u64) {
        let header = Message { object, opcode, number }.header(kind::MESSAGE);
        self.signal(Lane::Control, header, Urgency::Urgent);
    }

    /// If the sender has credit: the link, the header for an item, and that credit.
    #[inline(always)]
    fn credit_of(&mut self, account: ObjectId) -> Option<(&mut Link, Header, &mut u64)> {
        let State { link: Some(link), credits, .. } = &mut **self else { return None };
        let (channel, left) = credits.get_mut(&account).filter(|it| it.1 > 0)?;
        let message = Message { object: *channel, opcode: opcode::ITEM, number: account.0 };
        Some((link, message.header(kind::MESSAGE), left))
    }

    /// The frames that have come must have been read, because one may recall the credit.
    #[inline(always)]
    pub fn send_on_credit(&mut self, account: ObjectId, item: &Payload) -> Result<Credit> {
        let Some((link, header, left)) = self.credit_of(account) else { return Ok(Credit::None) };
        link.send(Lane::Control, &header, item, Urgency::Prompt)?;
        *left -= 1;
        Ok(if link.has_backlog(Lane::Control) { Credit::Backlogged } else { Credit::Sent })
    }

    /// The same for a small body, if it can go into the ring now.
    #[inline(always)]
    pub fn try_send_small_on_credit(
        &mut self,
        account: ObjectId,
        len: usize,
        body: &SmallBody,
    ) -> bool {
        let Some((link, header, left)) = self.credit_of(account) else { return false };
        let is_sent = link.try_send_small(Lane::Control, &header, (len, body), Urgency::Prompt);
        *left -= u64::from(is_sent);
        is_sent
    }

    pub(super) fn on_credit(&mut self, Message { object: account, opcode, number }: Message) {
        let Some((channel, left)) = self.credits.get_mut(&account) else { return };
        if opcode == opcode::GRANT {
            *left = left.saturating_add(number);
        } else {
            let channel = *channel;
            *left = 0;
            self.tell_channel(channel, opcode::YIELD, account.0);
        }
    }

    /// Says whether this process has a receiver of `channel`, for which copies of items are kept.
    pub fn want_prefetch(&mut self, channel: ObjectId, is_wanted: bool) {
        match is_wanted {
            true => _ = self.prefetched.entry(channel).or_default(),
            false => _ = self.prefetched.remove(&channel),
        }
    }

    pub(super) fn on_prefetch(&mut self, channel: ObjectId, payload: &Payload) {
        if let Some(prefetched) = self.prefetched.get_mut(&channel) {
            prefetched.items.clear();
            prefetched.position =
                bytemuck::try_pod_read_unaligned(payload.body()).ok().map(CursorPosition);
        }
    }

    /// Returns whether the ring held nothing but more copies.
    pub(super) fn on_copy(&mut self, header: &Header, payload: &Payload) -> bool {
        let State { link: Some(link), prefetched, .. } = &mut **self else { return false };
        let Some(Prefetched { position: Some(_), items }) =
            prefetched.get_mut(&ObjectId(header.task))
        else {
            return false;
        };
        items.extend(payload.small_body());
        link.receive_small(Lane::Control, header, |len, body| {
            // Filled where it stands: moving what has just been written stalls the CPU.
            items.push_back(Default::default());
            items.back_mut().into_iter().for_each(|it| *it = (len, body));
        })
    }

    /// Whether the owner of `channel` is sending copies, as far as is known.
    pub fn is_prefetching(&self, channel: ObjectId) -> bool {
        self.prefetched.get(&channel).is_some_and(|it| it.position.is_some())
    }

    /// Takes the next item of `channel`, if a copy is here and the owner has not withdrawn it.
    #[inline(always)]
    pub fn take_copy(&mut self, channel: ObjectId, into: &mut SmallBody) -> Option<usize> {
        let port = self.connection.port()?;
        let prefetched = self.prefetched.get_mut(&channel)?;
        let &(len, ref body) = prefetched.items.front()?;
        let Some(wants_notice) = port.advance_cursor(prefetched.position.as_mut()?) else {
            prefetched.position = None;
            prefetched.items.clear();
            return None;
        };
        *into = *body;
        prefetched.items.pop_front();
        if wants_notice {
            self.tell_channel(channel, opcode::TAKEN, 0);
        }
        Some(len)
    }

    /// Sends a copy of a small item of this process's `channel`. A receiver that sleeps has asked for
    /// its next item, so this wakes nobody.
    #[inline(always)]
    pub fn send_copy(&mut self, channel: ObjectId, len: usize, body: &SmallBody) {
        let header =
            Message { object: channel, opcode: opcode::COPY, number: 0 }.header(kind::MESSAGE);
        if let Some(link) = &mut self.link {
            link.send_small(Lane::Control, &header, (len, body), Urgency::Silent);
        }
    }
}

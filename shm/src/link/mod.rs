//! Frames between two processes: two rings each way, and a socket for descriptors.

mod courier;
mod files;
pub mod kind;
mod outlet;
mod port;
mod proposal;
mod relay;
mod setup;
mod tally;
mod wire;

use std::os::fd::{AsFd, BorrowedFd};

use courier::{Courier, Grant};
use outlet::{Outlet, Postage};
use port::Leave;
pub use port::{NOTE_SLOTS, Note, Port};
pub use proposal::{Addressing, Proposal, pop_file};
pub use relay::{Finding, RelayEnd, Relayed};
pub use setup::{Endpoint, HalfLink, Introduction};
use tally::{HEAVY, Tally};
use wire::Manifest;

use crate::cadence::Cadence;
use crate::doorbell::{Bell, Due, Urgency};
use crate::frame::{Header, Payload, SmallBody};
use crate::ring::Consumer;
use crate::wait::Vigil;
use crate::{Error, Result};

/// One of the two rings in each direction.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Lane {
    /// Read only as fast as jobs are run.
    Jobs,
    /// Can always be drained, so nothing in it waits behind a job.
    Express,
}

impl Lane {
    /// Both, by their numbers.
    pub const BOTH: [Self; 2] = [Self::Jobs, Self::Express];
}

/// One end of a link. No method blocks; the bells that become due are rung through its [`Port`].
pub struct Link {
    outlets: [Outlet; 2],
    inlets: [Consumer; 2],
    cadences: [Cadence; 2],
    /// The host that the peer, a bridge, relays to. It is dropped before the socket is closed.
    far: Option<(u32, Leave)>,
    courier: Courier,
    due: Due,
}

/// The socket. It hangs up when the other end of the link is gone.
impl AsFd for Link {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.courier.transfer.socket()
    }
}

impl Link {
    /// Says, before the first frame, that the peer is a bridge that relays to `host`.
    pub fn lead_to(&mut self, host: u32, port: &Port) {
        self.far = Some((host, port.leave()));
        self.outlets
            .iter_mut()
            .zip(Tally::toward_bridge())
            .for_each(|(it, tally)| it.keep_tally(tally));
    }

    /// Sends a frame. If the ring is full, the frame waits in private memory for [`Self::flush`].
    ///
    /// The payload's exclusive attachments become the peer's. The caller must drop them, or keep
    /// them untouched until it knows that the peer has dropped the frame without opening it.
    #[inline(always)]
    pub fn send(
        &mut self,
        lane: Lane,
        header: &Header,
        payload: &Payload,
        urgency: Urgency,
    ) -> Result<()> {
        match self.try_send_line(lane, header, payload, urgency) {
            true => Ok(()),
            false => self.send_longer(lane, header, payload, urgency),
        }
    }

    fn send_longer(
        &mut self,
        lane: Lane,
        header: &Header,
        payload: &Payload,
        urgency: Urgency,
    ) -> Result<()> {
        match self.try_send_pair(lane, header, payload, urgency) {
            true => Ok(()),
            false => self.send_any(lane, header, payload, urgency),
        }
    }

    /// Like [`Self::try_send_line`], for most frames that take two.
    #[inline(always)]
    pub fn try_send_pair(
        &mut self,
        lane: Lane,
        header: &Header,
        payload: &Payload,
        urgency: Urgency,
    ) -> bool {
        let Some((head, body, len)) = wire::to_pair(header, payload) else { return false };
        let word = |at: usize| if at < head.len() { head[at] } else { body[at - head.len()] };
        self.outlets[lane as usize].try_send_pair(word, len, urgency, &mut self.due)
    }

    /// Sends a frame if it fits in one cache line, and the ring has room.
    #[inline(always)]
    pub fn try_send_line(
        &mut self,
        lane: Lane,
        header: &Header,
        payload: &Payload,
        urgency: Urgency,
    ) -> bool {
        let Some((words, len)) = wire::to_line(header, payload) else { return false };
        self.outlets[lane as usize].try_send_line(words, len, urgency, &mut self.due)
    }

    #[inline(never)]
    fn send_any(
        &mut self,
        lane: Lane,
        header: &Header,
        payload: &Payload,
        urgency: Urgency,
    ) -> Result<()> {
        let weight = self.far.as_ref().map_or(0, |far| weigh(payload, far.0));
        self.post(lane, header, payload, Postage { urgency, weight })
    }

    #[inline(always)]
    fn post(
        &mut self,
        lane: Lane,
        header: &Header,
        payload: &Payload,
        postage: Postage,
    ) -> Result<()> {
        let (inline, inline_len) = match payload.place() {
            Ok(_) => (&[][..], 0),
            Err(words) => (words, payload.body().len()),
        };
        let mut head = wire::head(header, inline_len);
        let outlet = &mut self.outlets[lane as usize];
        if payload.is_plain() && outlet.try_send([&head, &[], inline], postage, &mut self.due) {
            return Ok(());
        }
        let manifest = Manifest::new(payload, &mut self.courier);
        self.due.merge(std::mem::take(&mut self.courier.due));
        let mut manifest = manifest?;
        let after_files = if payload.is_plain() { 0 } else { self.courier.transfer.awaited() };
        manifest.describe_in(&mut head);
        let grants = std::mem::take(&mut manifest.grants);
        let parts = [&head, manifest.words(), inline];
        if after_files == 0 && outlet.try_send(parts, postage, &mut self.due) {
            grants.into_iter().for_each(Grant::delivered);
        } else {
            outlet.queue(parts, grants, after_files, postage, &mut self.due);
        }
        Ok(())
    }

    /// Keeps descriptors moving both ways. Call it when the service bell has rung, before a flush.
    pub fn exchange_files(&mut self) {
        self.courier.exchange_files();
        self.due.merge(std::mem::take(&mut self.courier.due));
        self.outlets.iter_mut().for_each(|it| it.files_sent = self.courier.transfer.sent());
    }

    /// Moves waiting frames into the rings. The service bell is rung when this is worth calling.
    /// Returns whether that emptied a lane's backlog.
    #[inline]
    pub fn flush(&mut self) -> bool {
        let [jobs, express] = &mut self.outlets;
        jobs.flush(&mut self.due) | express.flush(&mut self.due)
    }

    /// Whether frames are waiting for room in `lane`. They are lost if this process dies.
    #[inline]
    pub fn has_backlog(&self, lane: Lane) -> bool {
        self.outlets[lane as usize].has_backlog()
    }

    /// Takes back the job of `call` if it is still waiting for room.
    pub fn withdraw(&mut self, call: u64) -> bool {
        self.outlets[Lane::Jobs as usize].withdraw(call, &mut self.due)
    }

    /// Whether [`Self::receive`] has something to look at.
    #[inline(always)]
    pub fn is_ready(&self, lane: Lane) -> bool {
        self.inlets[lane as usize].is_ready()
    }

    /// Like [`Vigil::watch`], for a frame in `lane` that answers the one just sent in the other,
    /// and will be answered there in turn. It also ends when `is_distracted`.
    #[inline(always)]
    pub fn watch_for_answer(
        &self,
        lane: Lane,
        vigil: &Vigil,
        crowded: bool,
        is_distracted: impl Fn() -> bool,
    ) -> bool {
        let (cadence, outlet) = (&self.cadences[lane as usize], &self.outlets[1 - lane as usize]);
        cadence.hold_back();
        // The CPU of the peer, reading ahead, may have taken that line at either time.
        outlet.claim_line();
        let is_there = self.is_ready(lane);
        let is_stirred =
            is_there || vigil.watch(crowded, || self.is_ready(lane) || is_distracted());
        outlet.claim_line();
        cadence.learn(is_stirred && !is_there);
        is_stirred
    }

    /// Whether [`Self::watch_for_answer`] has lately paid, so that `lane` should not be looked at
    /// before it.
    #[inline(always)]
    pub fn expects_answer(&self, lane: Lane) -> bool {
        self.cadences[lane as usize].is_steady()
    }

    /// Takes the next frame of `lane`, putting its contents in `payload`.
    /// After an error the link is of no further use.
    #[inline(always)]
    pub fn receive(&mut self, lane: Lane, payload: &mut Payload) -> Result<Option<Header>> {
        match self.receive_line(lane, |_| true, payload) {
            None if self.is_ready(lane) => self.receive_any(lane, payload),
            header => Ok(header),
        }
    }

    /// Takes the next frame of `lane` if it is one cache line, and is `wanted`.
    #[inline(always)]
    pub fn receive_line(
        &mut self,
        lane: Lane,
        wanted: impl FnOnce(&Header) -> bool,
        payload: &mut Payload,
    ) -> Option<Header> {
        let header = wire::from_line(self.inlets[lane as usize].peek_line()?, wanted, payload)?;
        self.skip(lane, 1);
        Some(header)
    }

    /// Takes the next frame of `lane` if it has `header`, a small body and nothing else. Returns the
    /// body's length.
    #[inline(always)]
    pub fn receive_small(
        &mut self,
        lane: Lane,
        header: &Header,
        body: &mut SmallBody,
    ) -> Option<usize> {
        let (len, lines) = wire::small_body(&self.inlets[lane as usize], header, body)?;
        self.skip(lane, lines);
        Some(len)
    }

    #[inline(always)]
    fn skip(&mut self, lane: Lane, lines: usize) {
        let inlet = &mut self.inlets[lane as usize];
        inlet.skip(lines);
        if inlet.take_room_made() {
            self.due.add(Bell::SERVICE);
        }
    }

    fn receive_any(&mut self, lane: Lane, payload: &mut Payload) -> Result<Option<Header>> {
        let inlet = &mut self.inlets[lane as usize];
        let popped = inlet.pop(
            #[inline(always)]
            |record| wire::read(record, payload, &mut self.courier),
        );
        if self.far.is_some() && (payload.weight(|_| true) >= HEAVY || payload.check().is_err()) {
            inlet.report();
        }
        if inlet.take_room_made() {
            self.due.add(Bell::SERVICE);
        }
        match popped? {
            Some(None) => Err(Error::malformed("a frame is shorter than a header")),
            Some(header) => Ok(header),
            None => Ok(None),
        }
    }

    /// Tells the peer now how much of `lane` has been read, which is otherwise done eight times a lap.
    pub fn report(&mut self, lane: Lane) {
        self.inlets[lane as usize].report();
        self.due.add(Bell::SERVICE);
    }

    /// Whether the peer's end still has its seat in the roster.
    pub fn is_peer_seated(&self) -> bool {
        self.courier.is_peer_seated()
    }

    /// Says that more frames are probably waiting in `lane`.
    #[inline]
    pub fn read_ahead(&mut self, lane: Lane) {
        self.inlets[lane as usize].read_ahead();
    }

    /// See [`Consumer::horizon`].
    pub fn horizon(&mut self, lane: Lane) -> u64 {
        self.inlets[lane as usize].horizon()
    }

    /// The position of the next frame in `lane`.
    #[inline(always)]
    pub fn position(&self, lane: Lane) -> u64 {
        self.inlets[lane as usize].head()
    }

    /// Says that `lane` is empty. See [`Consumer::ran_dry`].
    #[inline]
    pub fn ran_dry(&mut self, lane: Lane, may_poll: bool) {
        self.inlets[lane as usize].ran_dry(may_poll);
    }

    /// Wakes a sleeper that was left waiting for more [`Urgency::Batchable`] frames in `lane`.
    #[inline]
    pub fn end_batch(&mut self, lane: Lane) {
        self.outlets[lane as usize].end_batch(&mut self.due);
    }

    /// Whether [`Self::take_due`] has a bell.
    #[inline(always)]
    pub fn has_due(&self) -> bool {
        !self.due.is_empty()
    }

    /// The peer's bells that must be rung for what was done since the last call.
    #[inline]
    pub fn take_due(&mut self) -> Due {
        std::mem::take(&mut self.due)
    }
}

/// The bytes that must be copied to `host` for a frame, if it is heavy.
fn weigh(payload: &Payload, host: u32) -> usize {
    if payload.is_plain() {
        return 0;
    }
    let weight = payload.weight(|bytes| !bytes.hosts().contains(host));
    payload.shared_bytes().for_each(|bytes| bytes.note_sent_to(host));
    if weight >= HEAVY { weight } else { 0 }
}

//! Frames between two processes: two rings each way, and a socket for descriptors.

mod cursor;
mod files;
mod flow_window;
pub mod kind;
mod lane;
mod offer;
mod port;
mod relay;
mod sender;
mod setup;
mod transfer;
mod wire;

use std::os::fd::{AsFd, BorrowedFd};

pub use cursor::{Cursor, CursorPosition};
use flow_window::{FlowWindow, HEAVY};
pub use lane::Lane;
use lane::SendOptions;
pub use offer::{Addressing, LinkOffer, pop_file};
use port::Leave;
pub use port::{JOB_SLOTS, Port, RunningJob, STACK_SLOTS};
pub use relay::{RelayEnd, Relayed, RelayedJob};
use sender::Sender;
pub use setup::{Endpoint, HalfLink, Introduction};
use transfer::{DescriptorTransfer, Grant};
use wire::Manifest;

use crate::doorbell::{Bell, PendingWakes, Urgency};
use crate::frame::{Frame, Header, Payload, SmallBody};
use crate::poll_delay::PollDelay;
use crate::ring::{Consumer, LINE};
use crate::wait::SpinWait;
use crate::{Error, Result};

/// One end of a link. No method blocks; the bells that become due are rung through its [`Port`].
pub struct Link {
    senders: [Sender; 2],
    receivers: [Consumer; 2],
    poll_delays: [PollDelay; 2],
    /// The host that the peer, a bridge, relays to. It is dropped before the socket is closed.
    remote: Option<(u32, Leave)>,
    transfer: DescriptorTransfer,
    wakes: PendingWakes,
}

/// The socket. It hangs up when the other end of the link is gone.
impl AsFd for Link {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.transfer.file_queue.socket()
    }
}

impl Link {
    /// Says, before the first frame, that the peer is a bridge that relays to `host`.
    pub fn lead_to(&mut self, host: u32, port: &Port) {
        self.remote = Some((host, port.leave()));
        self.senders
            .iter_mut()
            .zip(FlowWindow::toward_bridge())
            .for_each(|(it, flow_window)| it.set_flow_window(flow_window));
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
            false => self.send_longer(lane, *header, payload, urgency),
        }
    }

    /// It takes the header by value, so that only this way puts it in memory.
    fn send_longer(
        &mut self,
        lane: Lane,
        header: Header,
        payload: &Payload,
        urgency: Urgency,
    ) -> Result<()> {
        let is_sent = self.try_send_pair(lane, &header, payload, urgency)
            || self.try_send_packed(lane, &header, payload, urgency);
        if is_sent { Ok(()) } else { self.send_any(lane, &header, payload, urgency) }
    }

    /// Like [`Self::try_send_line`], for a lone buffer in a segment that the peer has.
    #[inline(always)]
    fn try_send_packed(
        &mut self,
        lane: Lane,
        header: &Header,
        payload: &Payload,
        urgency: Urgency,
    ) -> bool {
        let sender = &mut self.senders[lane as usize];
        // The room comes first, because nothing would release a reference that is not sent.
        let Some((attachment, body)) = payload.as_lone_attachment().filter(|_| sender.has_line())
        else {
            return false;
        };
        let Some(descriptor) = self.transfer.grant_at_once(attachment, wire::PACKED_LIMIT) else {
            return false;
        };
        let words = wire::pack(header, descriptor, body);
        sender.try_send_line(|at| words[at], words.len(), urgency, &mut self.wakes)
    }

    /// Like [`Self::try_send_line`], for most frames that take two.
    #[inline(always)]
    fn try_send_pair(
        &mut self,
        lane: Lane,
        header: &Header,
        payload: &Payload,
        urgency: Urgency,
    ) -> bool {
        let Some((head, body, len)) = wire::to_pair(header, payload) else { return false };
        let word = wire::joined(head, body);
        self.senders[lane as usize].try_send_pair(word, len, urgency, &mut self.wakes)
    }

    /// Like [`Self::send`], for the first `len` bytes of `body` and no attachments.
    #[inline(always)]
    pub fn send_small(
        &mut self,
        lane: Lane,
        header: &Header,
        (len, body): (usize, &SmallBody),
        urgency: Urgency,
    ) {
        if !self.try_send_small(lane, header, (len, body), urgency) {
            let (head, body) = (wire::head(header, len), bytemuck::cast_slice(body));
            let (parts, sender) =
                ([&head[..], &[], &body[..len.div_ceil(8)]], &mut self.senders[lane as usize]);
            let options = SendOptions { urgency, weight: 0 };
            if !sender.try_send(parts, options, &mut self.wakes) {
                sender.queue(parts, <_>::default(), 0, options, &mut self.wakes);
            }
        }
    }

    /// The same, if it can go into the ring as one or two whole lines.
    #[inline(always)]
    pub fn try_send_small(
        &mut self,
        lane: Lane,
        header: &Header,
        (len, body): (usize, &SmallBody),
        urgency: Urgency,
    ) -> bool {
        let (head, body) = (wire::head(header, len), bytemuck::cast_ref::<_, [u64; 12]>(body));
        let word = wire::joined(head, body);
        let (sender, words) = (&mut self.senders[lane as usize], head.len() + len.div_ceil(8));
        match words < LINE {
            true => sender.try_send_line(word, words, urgency, &mut self.wakes),
            false => sender.try_send_pair(word, words, urgency, &mut self.wakes),
        }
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
        let Some((head, body, len)) = wire::to_line(header, payload) else { return false };
        let word = wire::joined(head, body);
        self.senders[lane as usize].try_send_line(word, len, urgency, &mut self.wakes)
    }

    #[inline(never)]
    fn send_any(
        &mut self,
        lane: Lane,
        header: &Header,
        payload: &Payload,
        urgency: Urgency,
    ) -> Result<()> {
        let weight = self.remote.as_ref().map_or(0, |remote| weigh(payload, remote.0));
        self.post(lane, header, payload, SendOptions { urgency, weight })
    }

    #[inline(always)]
    fn post(
        &mut self,
        lane: Lane,
        header: &Header,
        payload: &Payload,
        options: SendOptions,
    ) -> Result<()> {
        let (inline, inline_len) = match payload.place() {
            Ok(_) => (&[][..], 0),
            Err(words) => (words, payload.body().len()),
        };
        let mut head = wire::head(header, inline_len);
        let sender = &mut self.senders[lane as usize];
        if payload.is_plain() && sender.try_send([&head, &[], inline], options, &mut self.wakes) {
            return Ok(());
        }
        let mut manifest = Manifest::default();
        let filled = manifest.fill(payload, &mut self.transfer);
        self.wakes.merge(std::mem::take(&mut self.transfer.wakes));
        filled?;
        let after_files = if payload.is_plain() { 0 } else { self.transfer.file_queue.awaited() };
        manifest.describe_in(&mut head);
        let parts = [&head, manifest.descriptors.as_flattened(), inline];
        if after_files == 0 && sender.try_send(parts, options, &mut self.wakes) {
            manifest.grants.iter_mut().for_each(Grant::delivered);
        } else {
            let grants = std::mem::take(&mut manifest.grants);
            sender.queue(parts, grants, after_files, options, &mut self.wakes);
        }
        Ok(())
    }

    /// Keeps descriptors moving both ways. Call it when the service bell has rung, before a flush.
    pub fn exchange_files(&mut self) {
        self.transfer.exchange_files();
        self.wakes.merge(std::mem::take(&mut self.transfer.wakes));
        self.senders.iter_mut().for_each(|it| it.files_sent = self.transfer.file_queue.sent());
    }

    /// Moves waiting frames into the rings. The service bell is rung when this is worth calling.
    /// Returns whether that emptied a lane's backlog.
    #[inline]
    pub fn flush(&mut self) -> bool {
        let [jobs, control] = &mut self.senders;
        jobs.flush(&mut self.wakes) | control.flush(&mut self.wakes)
    }

    /// Whether frames are waiting for room in `lane`. They are lost if this process dies.
    #[inline]
    pub fn has_backlog(&self, lane: Lane) -> bool {
        self.senders[lane as usize].has_backlog()
    }

    /// Takes back the job of `call`, with what goes ahead of it, if it is still waiting for room.
    pub fn withdraw(&mut self, call: u64) -> bool {
        self.senders[Lane::Jobs as usize].withdraw(call, &mut self.wakes)
    }

    /// Whether [`Self::receive`] has something to look at.
    #[inline(always)]
    pub fn is_ready(&self, lane: Lane) -> bool {
        self.receivers[lane as usize].is_ready()
    }

    /// Like [`SpinWait::watch`], for a frame in `lane` that answers the one just sent in the other,
    /// and will be answered there in turn. It also ends when `is_distracted`.
    #[inline(always)]
    pub fn watch_for_answer(
        &self,
        lane: Lane,
        spin_wait: &SpinWait,
        shares_cpu: bool,
        is_distracted: impl Fn() -> bool,
    ) -> bool {
        let (poll_delay, sender) =
            (&self.poll_delays[lane as usize], &self.senders[1 - lane as usize]);
        poll_delay.hold_back();
        // The CPU of the peer, reading ahead, may have taken that line at either time.
        sender.claim_line();
        self.receivers[lane as usize].expect_record();
        let is_there = self.is_ready(lane);
        let has_work =
            is_there || spin_wait.watch(shares_cpu, || self.is_ready(lane) || is_distracted());
        sender.claim_line();
        poll_delay.learn(has_work && !is_there);
        has_work
    }

    /// Whether [`Self::watch_for_answer`] has lately paid, so that `lane` should not be looked at
    /// before it.
    #[inline(always)]
    pub fn expects_answer(&self, lane: Lane) -> bool {
        self.poll_delays[lane as usize].is_steady()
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
        let receiver = &mut self.receivers[lane as usize];
        let (header, len, body) = wire::from_line(receiver.peek_line()?, wanted)?;
        payload.set_line(len, body);
        receiver.skip(1);
        self.note_room(lane);
        Some(header)
    }

    /// The same for a [run](Consumer::read_run) of such frames. Returns whether that was all that the ring held.
    #[inline(always)]
    pub fn receive_lines(
        &mut self,
        lane: Lane,
        mut wanted: impl FnMut(&Header) -> bool,
        into: &mut Vec<Frame>,
    ) -> bool {
        let has_drained = self.receivers[lane as usize].read_run(
            #[inline(always)]
            |len, (line, _)| {
                let (header, len, body) = wire::from_line((len, line), &mut wanted)?;
                into.push(Frame { header, payload: Payload::of_line(len, body) });
                Some(1)
            },
        );
        self.note_room(lane);
        has_drained
    }

    /// Like [`Self::receive_lines`], for frames that have `header`, a small body and nothing else. `take` gets
    /// each body with its length.
    #[inline(always)]
    pub fn receive_small(
        &mut self,
        lane: Lane,
        header: &Header,
        mut take: impl FnMut(usize, SmallBody),
    ) -> bool {
        let head = wire::head(header, 0);
        let has_drained = self.receivers[lane as usize].read_run(
            #[inline(always)]
            |words, lines| {
                let (len, body) = wire::small_body(words, lines, head)?;
                take(len, body);
                Some(1 + usize::from(words >= LINE))
            },
        );
        self.note_room(lane);
        has_drained
    }

    /// Follows the reading of frames.
    #[inline(always)]
    fn note_room(&mut self, lane: Lane) {
        if self.receivers[lane as usize].take_room_made() {
            self.wakes.add(Bell::SERVICE);
        }
    }

    fn receive_any(&mut self, lane: Lane, payload: &mut Payload) -> Result<Option<Header>> {
        let receiver = &mut self.receivers[lane as usize];
        let popped = receiver.pop(
            #[inline(always)]
            |record| wire::read(record, payload, &mut self.transfer),
        );
        if self.remote.is_some() && (payload.weight(|_| true) >= HEAVY || payload.check().is_err())
        {
            receiver.report();
        }
        self.note_room(lane);
        match popped? {
            Some(None) => Err(Error::malformed("a frame is shorter than a header")),
            Some(header) => Ok(header),
            None => Ok(None),
        }
    }

    /// Tells the peer now how much of `lane` has been read, which is otherwise done eight times a lap.
    pub fn report(&mut self, lane: Lane) {
        self.receivers[lane as usize].report();
        self.wakes.add(Bell::SERVICE);
    }

    /// Maps the pages of `lane` both ways now. Otherwise every 64th frame of a first lap waits for one.
    pub fn prefault(&self, lane: Lane) {
        self.senders[lane as usize].prefault();
        self.receivers[lane as usize].prefault();
    }

    /// Whether the peer's end still has its lease in the liveness table.
    pub fn peer_has_lease(&self) -> bool {
        self.transfer.peer_has_lease()
    }

    /// Says that more frames are probably waiting in `lane`.
    #[inline]
    pub fn read_ahead(&mut self, lane: Lane) {
        self.receivers[lane as usize].read_ahead();
    }

    /// Says that `lane` is empty. See [`Consumer::ran_dry`].
    #[inline]
    pub fn ran_dry(&mut self, lane: Lane, may_poll: bool) {
        self.receivers[lane as usize].ran_dry(may_poll);
    }

    /// Wakes a sleeper that was left waiting for more [`Urgency::Batchable`] frames in `lane`.
    #[inline]
    pub fn end_batch(&mut self, lane: Lane) {
        self.senders[lane as usize].end_batch(&mut self.wakes);
    }

    /// Whether [`Self::take_wakes`] has a bell.
    #[inline(always)]
    pub fn has_wakes(&self) -> bool {
        !self.wakes.is_empty()
    }

    /// The peer's bells that must be rung for what was done since the last call.
    #[inline]
    pub fn take_wakes(&mut self) -> PendingWakes {
        std::mem::take(&mut self.wakes)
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

//! A bridge's end of a link. It stands for a process of another host.

use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use super::outlet::Postage;
use super::tally::Tally;
use super::{Lane, Link, Note, Port, wire};
use crate::Result;
use crate::doorbell::{Bell, Urgency};
use crate::frame::{Header, Payload};
use crate::sys::monotonic_nanos;

/// What there is to know about a frame beside its contents.
#[derive(Debug, Clone, Copy)]
pub struct Relayed {
    /// Its lane.
    pub lane: Lane,
    /// Its header.
    pub header: Header,
    /// How its receiver is to be woken.
    pub urgency: Urgency,
}

/// A [`Note`] for a host with another clock: the call, and if it is timed, the nanoseconds that it
/// has run.
pub type Finding = (u64, Option<u64>);

/// Reads both lanes in the order in which they were written.
pub struct RelayEnd {
    link: Link,
    port: Port,
    /// The lane of the latest frame that was read.
    lane: Lane,
    /// For each lane, the position after each frame that still takes up its lines, and whether
    /// the other host will give credit for it.
    unfreed: [VecDeque<(u64, bool)>; 2],
}

impl AsFd for RelayEnd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.link.as_fd()
    }
}

impl RelayEnd {
    /// The process must have been given an eventfd as this end's bells.
    pub fn new((mut link, port): (Link, Port)) -> Self {
        for lane in 0..2 {
            link.inlets[lane].stop_reporting();
            link.outlets[lane].keep_tally(Tally::of_bridge());
        }
        Self { link, port, lane: Lane::Jobs, unfreed: Default::default() }
    }

    /// Completes a link that this end proposed.
    pub fn learn_bells(&self, file: OwnedFd) -> Result<()> {
        self.port.learn_bells(file)
    }

    /// Whether [`Self::receive`] has something to look at.
    pub fn is_ready(&self) -> bool {
        Lane::BOTH.into_iter().any(|lane| self.link.is_ready(lane))
    }

    /// Takes the next frame. Its lines stay taken until it is [credited](Self::credit), unless it
    /// `is_for_bridge`.
    pub fn receive(
        &mut self,
        payload: &mut Payload,
        is_for_bridge: impl FnOnce(&Header) -> bool,
    ) -> Result<Option<Relayed>> {
        let Some((lane, urgency)) = self.next_lane() else { return Ok(None) };
        let Some(header) = self.link.receive_any(lane, payload)? else { return Ok(None) };
        let (position, is_relayed) =
            (self.link.inlets[lane as usize].head(), !is_for_bridge(&header));
        self.lane = lane;
        self.unfreed[lane as usize].push_back((position, is_relayed));
        if !is_relayed {
            self.credit(lane, 0);
        }
        Ok(Some(Relayed { lane, header, urgency }))
    }

    fn next_lane(&mut self) -> Option<(Lane, Urgency)> {
        let (same, other) = (self.lane, Lane::BOTH[1 - self.lane as usize]);
        let mut peek = |lane: Lane| wire::peek_marks(&mut self.link.inlets[lane as usize]);
        let turning = match peek(same) {
            Some((urgency, false)) => return Some((same, urgency)),
            turning => turning,
        };
        let Some((turned, _)) = peek(other) else { return turning.map(|it| (same, it.0)) };
        // Whatever was written before that frame is visible now.
        Some(peek(same).filter(|it| !it.1).map_or((other, turned), |it| (same, it.0)))
    }

    /// The process on the other host has read so many more frames of `lane`.
    pub fn credit(&mut self, lane: Lane, mut frames: usize) {
        let (unfreed, mut freed) = (&mut self.unfreed[lane as usize], None);
        while let Some(&(position, is_relayed)) = unfreed.front().filter(|it| frames > 0 || !it.1) {
            unfreed.pop_front();
            (freed, frames) = (Some(position), frames - usize::from(is_relayed));
        }
        let inlet = &mut self.link.inlets[lane as usize];
        freed.into_iter().for_each(|position| inlet.free_up_to(position));
        if inlet.take_room_made() {
            self.link.due.add(Bell::SERVICE);
        }
    }

    /// Gives the process a frame from the other host, or else the reason why its contents are lost.
    pub fn deliver(&mut self, Relayed { lane, header, urgency }: Relayed, payload: &Payload) {
        let postage = Postage { urgency, weight: 1 };
        let Err(error) = self.link.post(lane, &header, payload, postage) else { return };
        let mut text = Payload::default();
        text.set_body(&error.to_bytes());
        let mut head = wire::head(&header, text.body().len());
        wire::mark_lost(&mut head);
        let parts = [&head, &[][..], text.place().err().unwrap_or_default()];
        self.link.outlets[lane as usize].queue(
            parts,
            <_>::default(),
            0,
            postage,
            &mut self.link.due,
        );
    }

    /// Gives the process a frame of the bridge's own.
    pub fn tell(&mut self, header: &Header, payload: &Payload, urgency: Urgency) -> Result<()> {
        self.link.post(Lane::Express, header, payload, Postage { urgency, weight: 0 })
    }

    /// Moves waiting frames into the rings, and returns how many delivered frames of each lane the
    /// process has read since the last call.
    pub fn collect_credit(&mut self) -> [usize; 2] {
        self.link.exchange_files();
        self.link.flush();
        self.link.outlets.each_mut().map(|outlet| outlet.settle_tally())
    }

    /// Whether express frames for the process wait for room.
    pub fn has_backlog(&self) -> bool {
        self.link.has_backlog(Lane::Express)
    }

    /// Whether express frames of the process wait for room.
    pub fn is_held_up(&self) -> bool {
        self.link.inlets[Lane::Express as usize].is_room_wanted()
    }

    /// Wakes the process for what has been done since the last call.
    pub fn ring(&mut self) {
        Lane::BOTH.into_iter().for_each(|lane| self.link.end_batch(lane));
        self.port.ring(self.link.take_due());
    }

    /// Says whether the next frame must wake the bridge. After asking for that, look once more.
    pub fn doze(&self, is_dozing: bool) {
        for sleepers in Lane::BOTH.map(|lane| self.port.sleepers(lane)) {
            if is_dozing { sleepers.mark(Bell::SERVICE, 0) } else { sleepers.unmark(Bell::SERVICE) }
        }
    }

    /// See [`Port::shares_cpu`].
    pub fn shares_cpu(&self) -> bool {
        self.port.shares_cpu()
    }

    /// See [`Port::condemn`].
    pub fn condemn(&self, call: u64) -> bool {
        self.port.condemn(call)
    }

    /// What the process is running, or was when it died.
    pub fn findings(&self) -> Vec<Finding> {
        let ran = |started| (started > 0).then(|| monotonic_nanos().saturating_sub(started));
        self.port.peer_notes().map(|note| (note.call, ran(note.started))).collect()
    }

    /// Shows the process what its peer on the other host is running.
    pub fn show(&self, findings: &[Finding]) {
        let started = |ran| monotonic_nanos().saturating_sub(ran).max(1);
        self.port.replace_notes(
            findings.iter().map(|&(call, ran)| Note { call, started: ran.map_or(0, started) }),
        );
    }

    /// Whether the process has dropped its end, rather than ended.
    pub fn was_dropped(&self) -> bool {
        self.port.has_peer_left()
    }

    /// Whether the process's end may still be in use. Its socket hangs up sooner, unless a fork of
    /// the process has kept that open.
    pub fn is_peer_seated(&self) -> bool {
        self.link.is_peer_seated()
    }
}

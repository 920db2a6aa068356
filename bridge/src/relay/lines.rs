//! Moves frames between the lines and the network.
//!
//! A line is *hot*, and polled, while frames pass. Otherwise its process wakes the relay, so idle
//! lines cost nothing.

use std::sync::atomic::Ordering::Relaxed;

use ringleader_shm::crash::Point;
use ringleader_shm::frame::{Frame, Header, Payload};
use ringleader_shm::link::{Lane, RelayEnd, kind, pop_file};
use ringleader_shm::sys::{EventFlags, Flag};
use ringleader_shm::wait::Vigil;

use super::line::{Arrival, Chore, Line};
use super::{Relay, Source, frames, tokens};
use crate::message::{Control, HostId, LineId, LineNews};
use crate::{Error, Result};

/// After so many turns with no frame, a line is no longer polled.
const HOT_TURNS: u32 = 256;
/// A socket, an eventfd, a worker's process and pipes, and a few segments.
const DESCRIPTORS_PER_LINE: u64 = 16;

fn is_for_bridge(header: &Header) -> bool {
    (kind::LINKED..=kind::DRAIN).contains(&header.kind)
}

impl Relay {
    pub fn has_line(&self, id: LineId) -> bool {
        self.lines.contains_key(&id)
    }

    /// Makes room for the descriptors of one more line.
    pub fn allow_for_line(&self, others: usize) {
        self.allowance.raise_to((self.lines.len() + others + 1) as u64 * DESCRIPTORS_PER_LINE);
    }

    pub fn add_line(&mut self, id: LineId, host: HostId, end: RelayEnd, poke: Flag) -> Result<()> {
        if self.has_line(id) || id >> 56 != 0 {
            return Err(Error::malformed());
        }
        self.poller.add(&end, Source::Hangup, id, EventFlags::empty())?;
        let poked = self.poller.add(&poke, Source::Poke, id, EventFlags::IN | EventFlags::ET);
        poked.inspect_err(|_| self.poller.remove(&end))?;
        let mut line = Line::new(end, poke, host);
        if self.network.is_gone(host) {
            line.cut_short();
            self.waiting.insert(id);
        }
        self.lines.insert(id, line);
        self.heat(id);
        Ok(())
    }

    fn remove_line(&mut self, id: LineId) {
        let Some(mut line) = self.lines.remove(&id) else { return };
        line.end.ring();
        self.poller.remove(&line.end);
        self.poller.remove(&line.poke);
        self.waiting.remove(&id);
        self.review_soon();
    }

    /// Ends a line whose process has ended, or has dropped it.
    pub fn close_line(&mut self, id: LineId) {
        self.read_line(id);
        let fate = |line: &Line| if line.end.was_dropped() { kind::DROPPED } else { kind::DIED };
        self.end_line(id, self.lines.get(&id).map_or(kind::DROPPED, fate));
    }

    fn end_line(&mut self, id: LineId, fate: u8) {
        if let Some(line) = self.lines.get(&id) {
            let end = LineNews::End { fate, notes: line.end.findings() };
            self.network.tell(line.host, Control::Line(id, end));
            self.remove_line(id);
        }
    }

    #[inline]
    pub(super) fn heat(&mut self, id: LineId) -> Option<&mut Line> {
        let line = self.lines.get_mut(&id)?;
        if line.idle_turns.replace(0).is_none() {
            line.end.doze(false);
            self.hot.push(id);
        }
        Some(line)
    }

    /// The process has written, or has made room.
    pub(super) fn poked(&mut self, id: LineId) {
        let Some(line) = self.heat(id) else { return };
        let (host, credit) = (line.host, line.end.collect_credit());
        if credit != [0, 0] {
            self.network.tell(host, Control::Line(id, LineNews::Credit(credit)));
        }
        self.advance(id);
    }

    /// Wakes the processes of the hot lines, and reads their frames. Returns whether there were any.
    pub(super) fn poll_lines(&mut self, is_dozing: bool) -> bool {
        let (mut has_read, mut at) = (false, 0);
        while let Some(&id) = self.hot.get(at) {
            let is_cold = self.lines.get_mut(&id).is_none_or(|line| {
                line.end.ring();
                line.idle_turns =
                    line.idle_turns.map(|it| it + 1).filter(|&it| it < HOT_TURNS && !is_dozing);
                line.idle_turns.is_none() && {
                    line.end.doze(true);
                    true
                }
            });
            if is_cold {
                self.hot.swap_remove(at);
            } else {
                at += 1;
            }
            has_read |= self.read_line(id);
        }
        has_read
    }

    /// A quick job's reply is then passed on without a turn's system calls before it.
    pub(super) fn watch_for_reply(&mut self, vigil: Vigil) {
        let has_frame = || self.hot_lines().any(|line| line.end.is_ready());
        if vigil.expectant().watch(self.is_crowded(), has_frame) {
            self.poll_lines(false);
            self.network.flush();
        }
    }

    fn hot_lines(&self) -> impl Iterator<Item = &Line> {
        self.hot.iter().filter_map(|id| self.lines.get(id))
    }

    /// Whether a process that has lately been heard from waits on this CPU.
    pub(super) fn is_crowded(&self) -> bool {
        // Each is told this thread's CPU, so none is skipped.
        self.hot_lines().filter(|it| it.end.shares_cpu()).count() > 0
    }

    fn read_line(&mut self, id: LineId) -> bool {
        let mut has_read = false;
        while let Some(line) = self.lines.get_mut(&id) {
            let (host, payload) = (line.host, &mut self.scratch);
            let relayed = match line.end.receive(payload, is_for_bridge) {
                Ok(Some(relayed)) => relayed,
                Ok(None) => {
                    if line.has_undrained && line.end.is_held_up() {
                        line.has_undrained = false;
                        self.network.tell(host, Control::Line(id, LineNews::Drain));
                    }
                    break;
                }
                Err(_) => {
                    self.end_line(id, kind::GARBLED);
                    break;
                }
            };
            has_read = true;
            if is_for_bridge(&relayed.header) {
                let payload = std::mem::take(payload);
                self.obey(id, host, Frame { header: relayed.header, payload });
                continue;
            }
            Point::FrameTaken.pass();
            line.has_undrained |= relayed.lane == Lane::Express;
            if payload.is_plain() {
                frames::send_plain(&mut self.network, host, id, &relayed, payload.body());
            } else {
                let mut payload = std::mem::take(payload);
                self.customs(host).send(id, &relayed, &mut payload);
                self.sweep.soon(super::FIRST_SWEEP);
            }
        }
        if has_read {
            self.heat(id);
        }
        has_read
    }

    /// Acts on a frame that a process has sent to its bridge.
    fn obey(&mut self, id: LineId, host: HostId, mut frame: Frame) {
        match frame.header.kind {
            kind::LINKED => {
                let learn = |line: &Line| line.end.learn_bells(pop_file(&mut frame.payload)?);
                if self.lines.get(&id).map(learn).is_some_and(|learnt| learnt.is_err()) {
                    self.end_line(id, kind::DROPPED);
                }
            }
            kind::PROPOSAL => self.take_proposal(id, frame),
            kind::RELEASE if frame.payload.body().is_empty() => self.review_soon(),
            kind::RELEASE => tokens::note_lonely(frame.payload.body()),
            kind::INSPECT => {
                self.network
                    .tell(host, Control::Line(id, LineNews::Inspect { call: frame.header.call }));
            }
            _ => {}
        }
    }

    #[inline]
    pub(super) fn receive_frame(&mut self, from: HostId, message: &[u8]) -> Result<()> {
        let (id, relayed, rest) =
            frames::read(message, &mut self.scratch).ok_or_else(Error::malformed)?;
        Point::FrameArrived.pass();
        self.has_delivered_job |= relayed.lane == Lane::Jobs;
        self.jobs += u64::from(relayed.lane == Lane::Jobs && relayed.header.task != 0);
        if rest.is_empty()
            && let Some(line) = self.lines.get_mut(&id)
            && line.arrivals.is_empty()
            && line.host == from
        {
            line.end.deliver(relayed, &self.scratch);
            if line.idle_turns != Some(0) {
                self.heat(id);
            }
            return Ok(());
        }
        let payload: Payload = std::mem::take(&mut self.scratch);
        // Its blocks and tokens are accounted for even if its line is gone.
        let contents = if rest.is_empty() {
            payload.into()
        } else {
            self.customs(from).receive(rest, payload)?
        };
        self.arrive(from, id, Arrival::Frame(relayed, contents));
        Ok(())
    }

    pub(super) fn count_jobs(&mut self) {
        if self.jobs > 0 {
            self.jobs_served.fetch_add(std::mem::take(&mut self.jobs), Relaxed);
        }
    }

    pub(super) fn hear_of_line(&mut self, from: HostId, id: LineId, news: LineNews) {
        match news {
            LineNews::Open { from: proposer, to, key, body } => {
                self.open_line(id, from, (proposer, to, key), &body)
            }
            LineNews::Credit(frames) => {
                if let Some(line) = self.heat(id).filter(|line| line.host == from) {
                    Lane::BOTH
                        .into_iter()
                        .zip(frames)
                        .for_each(|(lane, it)| line.end.credit(lane, it));
                }
            }
            news => self.arrive(from, id, Arrival::News(news)),
        }
    }

    fn arrive(&mut self, from: HostId, id: LineId, arrival: Arrival) {
        let Some(line) = self.lines.get_mut(&id).filter(|line| line.host == from) else { return };
        line.arrivals.push_back(arrival);
        if line.arrivals.len() == 1 {
            self.advance(id);
        }
    }

    pub(super) fn advance_all(&mut self) {
        self.waiting.clone().into_iter().for_each(|id| self.advance(id));
    }

    pub(super) fn advance(&mut self, id: LineId) {
        while let Some(line) = self.heat(id) {
            match line.advance() {
                None => {
                    if line.arrivals.is_empty() {
                        self.waiting.remove(&id)
                    } else {
                        self.waiting.insert(id)
                    };
                    return;
                }
                Some(Chore::Remove) => self.remove_line(id),
                Some(Chore::Inspect { call }) => {
                    let is_condemned = call != 0 && line.end.condemn(call);
                    let (host, notes) = (line.host, line.end.findings());
                    // A job that is in no note has its reply in the ring, if it has run.
                    self.read_line(id);
                    let findings = LineNews::Findings { call, is_condemned, notes };
                    self.network.tell(host, Control::Line(id, findings));
                }
            }
        }
    }
}

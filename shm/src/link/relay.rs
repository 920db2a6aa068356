//! A bridge's end of a link. It stands for a process of another host.

use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use super::flow_window::FlowWindow;
use super::lane::SendOptions;
use super::{Lane, Link, Port, RunningJob, kind, wire};
use crate::Result;
use crate::doorbell::{Bell, Urgency};
use crate::frame::{Header, INLINE_LIMIT, Payload};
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

/// A [`RunningJob`] for a host with another clock: the call; if it is timed, the nanoseconds that it
/// has run; and whether it is confirmed.
pub type RelayedJob = (u64, Option<u64>, bool);

fn by_local_clock(&(call, ran, is_confirmed): &RelayedJob) -> RunningJob {
    // The lowest bit is not part of the time, and zero means none.
    let started = ran.map_or(0, |ran| monotonic_nanos().saturating_sub(ran).max(2));
    RunningJob { is_confirmed, ..RunningJob::from_words([call, started]) }
}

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
            link.receivers[lane].stop_reporting();
            link.senders[lane].set_flow_window(FlowWindow::of_bridge());
        }
        Self { link, port, lane: Lane::Jobs, unfreed: Default::default() }
    }

    /// Completes a link that this end offered.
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
            (self.link.receivers[lane as usize].head(), !is_for_bridge(&header));
        self.lane = lane;
        self.unfreed[lane as usize].push_back((position, is_relayed));
        if !is_relayed {
            self.credit(lane, 0);
        }
        Ok(Some(Relayed { lane, header, urgency }))
    }

    fn next_lane(&mut self) -> Option<(Lane, Urgency)> {
        let (same, other) = (self.lane, Lane::BOTH[1 - self.lane as usize]);
        let mut peek = |lane: Lane| wire::peek_marks(&mut self.link.receivers[lane as usize]);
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
        let receiver = &mut self.link.receivers[lane as usize];
        freed.into_iter().for_each(|position| receiver.free_up_to(position));
        if receiver.take_room_made() {
            self.link.wakes.add(Bell::SERVICE);
        }
    }

    /// Gives the process a frame from the other host, or else the reason why its contents are lost.
    pub fn deliver(&mut self, Relayed { lane, header, urgency }: Relayed, payload: &Payload) {
        let options = SendOptions { urgency, weight: 1 };
        let Err(error) = self.link.post(lane, &header, payload, options) else { return };
        let mut text = Payload::default();
        text.set_body(&error.to_bytes());
        let mut head = wire::head(&header, text.body().len());
        wire::mark_lost(&mut head);
        let parts = [&head, &[][..], text.place().err().unwrap_or_default()];
        self.link.senders[lane as usize].queue(
            parts,
            <_>::default(),
            0,
            options,
            &mut self.link.wakes,
        );
    }

    /// Gives the process a frame of the bridge's own.
    pub fn tell(&mut self, header: &Header, payload: &Payload, urgency: Urgency) -> Result<()> {
        self.link.post(Lane::Control, header, payload, SendOptions { urgency, weight: 0 })
    }

    /// Moves waiting frames into the rings, and returns how many delivered frames of each lane the
    /// process has read since the last call.
    pub fn collect_credit(&mut self) -> [usize; 2] {
        self.link.exchange_files();
        self.link.flush();
        self.link.senders.each_mut().map(|sender| sender.settle_flow_window())
    }

    /// Whether control frames for the process wait for room.
    pub fn has_backlog(&self) -> bool {
        self.link.has_backlog(Lane::Control)
    }

    /// Whether control frames of the process wait for room.
    pub fn is_held_up(&self) -> bool {
        self.link.receivers[Lane::Control as usize].is_room_wanted()
    }

    /// Wakes the process for what has been done since the last call.
    pub fn ring(&mut self) {
        Lane::BOTH.into_iter().for_each(|lane| self.link.end_batch(lane));
        self.port.ring(self.link.take_wakes());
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

    /// See [`Port::order_kill`].
    pub fn order_kill(&self, call: u64) -> bool {
        self.port.order_kill(call)
    }

    /// What the process is running, or was when it died.
    pub fn running_jobs(&self) -> Vec<RelayedJob> {
        let ran = |started| (started > 0).then(|| monotonic_nanos().saturating_sub(started));
        self.port
            .peer_jobs()
            .map(|job| (job.to_words()[0], ran(job.started), job.is_confirmed))
            .collect()
    }

    /// Shows the process what its peer on the other host is running.
    pub fn show(&self, jobs: &[RelayedJob]) {
        self.port.replace_records(jobs.iter().map(by_local_clock));
    }

    /// Answers the process's request for the status of its peer. The frame has its own copy of the
    /// records, because the status block may have changed again by the time that it is read.
    pub fn send_status(&mut self, jobs: &[RelayedJob], is_kill_ordered: bool) {
        self.show(jobs);
        let records = jobs.iter().map(|job| by_local_clock(job).to_words());
        let records = records.collect::<Vec<_>>();
        let (body, mut payload) = (bytemuck::cast_slice(&records), Payload::default());
        let flags = if is_kill_ordered { kind::KILL_ORDERED } else { 0 };
        let mut header = Header { kind: kind::STATUS_REPLY, flags, ..Header::default() };
        if body.len() > INLINE_LIMIT {
            if let Ok(block) = self.link.transfer.heap().copy(body) {
                payload.set_block(block.freeze());
                if self.tell(&header, &payload, Urgency::Urgent).is_ok() {
                    return;
                }
            }
            header.flags |= kind::TRUNCATED;
        }
        payload.set_body(&body[..body.len().min(INLINE_LIMIT)]);
        let _ = self.tell(&header, &payload, Urgency::Urgent);
    }

    /// See [`Port::transfers`].
    pub fn count_transfer(&self) {
        self.port.count_transfer();
    }

    /// Whether the process has dropped its end, rather than ended.
    pub fn was_dropped(&self) -> bool {
        self.port.has_peer_left()
    }

    /// Whether the process's end may still be in use. Its socket hangs up sooner, unless a fork of
    /// the process has kept that open.
    pub fn peer_has_lease(&self) -> bool {
        self.link.peer_has_lease()
    }
}

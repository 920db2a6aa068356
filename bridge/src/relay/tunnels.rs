//! Moves frames between the tunnels and the network.
//!
//! A tunnel is *hot*, and polled, while frames pass. Otherwise its process wakes the relay, so idle
//! tunnels cost nothing.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;

use ringleader_shm::crash::Point;
use ringleader_shm::frame::{Frame, Header, Payload};
use ringleader_shm::link::{Lane, RelayEnd, kind, pop_file};
use ringleader_shm::sys::{EventFlags, Flag};
use ringleader_shm::wait::SpinWait;

use super::tunnel::{Arrival, DeferredAction, Tunnel};
use super::{Relay, Source, frames, tokens};
use crate::message::{Control, HostId, TunnelEvent, TunnelId};
use crate::{Error, Result};

/// After so many turns with no frame, a tunnel is no longer polled.
const HOT_TURNS: u32 = 256;
/// A socket, an eventfd, a worker's process and pipes, and a few segments.
const DESCRIPTORS_PER_TUNNEL: u64 = 16;

fn is_for_bridge(header: &Header) -> bool {
    (kind::LINKED..=kind::DRAIN).contains(&header.kind)
}

impl Relay {
    pub fn has_tunnel(&self, id: TunnelId) -> bool {
        self.tunnels.contains_key(&id)
    }

    /// Makes room for the descriptors of one more tunnel.
    pub fn allow_for_tunnel(&self, others: usize) {
        self.descriptor_budget
            .raise_to((self.tunnels.len() + others + 1) as u64 * DESCRIPTORS_PER_TUNNEL);
    }

    pub fn add_tunnel(
        &mut self,
        id: TunnelId,
        host: HostId,
        end: RelayEnd,
        notify_flag: Flag,
    ) -> Result<()> {
        if self.has_tunnel(id) || id >> 56 != 0 {
            return Err(Error::malformed());
        }
        self.poller.add(&end, Source::Hangup, id, EventFlags::empty())?;
        let notified =
            self.poller.add(&notify_flag, Source::Notify, id, EventFlags::IN | EventFlags::ET);
        notified.inspect_err(|_| self.poller.remove(&end))?;
        let mut tunnel = Tunnel::new(end, notify_flag, host);
        if self.network.is_gone(host) {
            tunnel.cut_short();
            self.waiting.insert(id);
        }
        self.tunnels.insert(id, tunnel);
        self.heat(id);
        Ok(())
    }

    fn remove_tunnel(&mut self, id: TunnelId) {
        let Some(mut tunnel) = self.tunnels.remove(&id) else { return };
        tunnel.end.ring();
        self.poller.remove(&tunnel.end);
        self.poller.remove(&tunnel.notify_flag);
        self.waiting.remove(&id);
        self.review_soon();
    }

    /// Ends a tunnel whose process has ended, or has dropped it.
    pub fn close_tunnel(&mut self, id: TunnelId) {
        self.read_tunnel(id);
        let fate =
            |tunnel: &Tunnel| if tunnel.end.was_dropped() { kind::DROPPED } else { kind::DIED };
        self.end_tunnel(id, self.tunnels.get(&id).map_or(kind::DROPPED, fate));
    }

    fn end_tunnel(&mut self, id: TunnelId, fate: u16) {
        if let Some(tunnel) = self.tunnels.get(&id) {
            let end = TunnelEvent::End { fate, jobs: tunnel.end.running_jobs() };
            self.network.tell(tunnel.host, Control::Tunnel(id, end));
            self.remove_tunnel(id);
        }
    }

    #[inline]
    pub(super) fn heat(&mut self, id: TunnelId) -> Option<&mut Tunnel> {
        let tunnel = self.tunnels.get_mut(&id)?;
        if tunnel.idle_turns.replace(0).is_none() {
            tunnel.end.doze(false);
            self.hot.push(id);
        }
        Some(tunnel)
    }

    /// The process has written, or has made room.
    pub(super) fn notified(&mut self, id: TunnelId) {
        let Some(tunnel) = self.heat(id) else { return };
        let (host, credit) = (tunnel.host, tunnel.end.collect_credit());
        if credit != [0, 0] {
            self.network.tell(host, Control::Tunnel(id, TunnelEvent::Credit(credit)));
        }
        self.advance(id);
    }

    /// Wakes the processes of the hot tunnels, and reads their frames. Returns whether there were
    /// any.
    pub(super) fn poll_tunnels(&mut self, is_dozing: bool) -> bool {
        let (mut has_read, mut at) = (false, 0);
        while let Some(&id) = self.hot.get(at) {
            let is_cold = self.tunnels.get_mut(&id).is_none_or(|tunnel| {
                tunnel.end.ring();
                tunnel.idle_turns =
                    tunnel.idle_turns.map(|it| it + 1).filter(|&it| it < HOT_TURNS && !is_dozing);
                tunnel.idle_turns.is_none() && {
                    tunnel.end.doze(true);
                    true
                }
            });
            if is_cold {
                self.hot.swap_remove(at);
            } else {
                at += 1;
            }
            has_read |= self.read_tunnel(id);
        }
        has_read
    }

    /// A quick job's reply is then passed on without a turn's system calls before it.
    pub(super) fn watch_for_reply(&mut self, spin_wait: SpinWait) {
        let has_frame = || self.hot_tunnels().any(|tunnel| tunnel.end.is_ready());
        if spin_wait.expectant().watch(self.shares_cpu(), has_frame) {
            self.poll_tunnels(false);
            self.network.flush();
        }
    }

    fn hot_tunnels(&self) -> impl Iterator<Item = &Tunnel> {
        self.hot.iter().filter_map(|id| self.tunnels.get(id))
    }

    /// Whether a process that has lately been heard from waits on this CPU.
    pub(super) fn shares_cpu(&self) -> bool {
        // Each is told this thread's CPU, so none is skipped.
        self.hot_tunnels().filter(|it| it.end.shares_cpu()).count() > 0
    }

    fn read_tunnel(&mut self, id: TunnelId) -> bool {
        let mut has_read = false;
        while let Some(tunnel) = self.tunnels.get_mut(&id) {
            let (host, payload) = (tunnel.host, &mut self.scratch);
            let relayed = match tunnel.end.receive(payload, is_for_bridge) {
                Ok(Some(relayed)) => relayed,
                Ok(None) => {
                    if tunnel.has_undrained && tunnel.end.is_held_up() {
                        tunnel.has_undrained = false;
                        self.network.tell(host, Control::Tunnel(id, TunnelEvent::Drain));
                    }
                    break;
                }
                Err(_) => {
                    self.end_tunnel(id, kind::GARBLED);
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
            tunnel.has_undrained |= relayed.lane == Lane::Control;
            if payload.is_plain() {
                frames::send_plain(&mut self.network, host, id, &relayed, payload.body());
            } else {
                let mut payload = std::mem::take(payload);
                self.translator(host).send(id, &relayed, &mut payload);
                self.sweep.soon(super::FIRST_SWEEP);
            }
        }
        if has_read {
            self.heat(id);
        }
        has_read
    }

    /// Acts on a frame that a process has sent to its bridge.
    fn obey(&mut self, id: TunnelId, host: HostId, mut frame: Frame) {
        match frame.header.kind {
            kind::LINKED => {
                let learn = |tunnel: &Tunnel| tunnel.end.learn_bells(pop_file(&mut frame.payload)?);
                if self.tunnels.get(&id).map(learn).is_some_and(|learnt| learnt.is_err()) {
                    self.end_tunnel(id, kind::DROPPED);
                }
            }
            kind::LINK_OFFER => self.take_offer(id, frame),
            kind::RELEASE if frame.payload.body().is_empty() => self.review_soon(),
            kind::RELEASE => tokens::note_lonely(frame.payload.body()),
            kind::STATUS_REQUEST => {
                self.network.tell(
                    host,
                    Control::Tunnel(id, TunnelEvent::StatusRequest { call: frame.header.call }),
                );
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
            && let Some(tunnel) = self.tunnels.get_mut(&id)
            && tunnel.arrivals.is_empty()
            && tunnel.host == from
        {
            tunnel.end.deliver(relayed, &self.scratch);
            if tunnel.idle_turns != Some(0) {
                self.heat(id);
            }
            return Ok(());
        }
        let payload: Payload = std::mem::take(&mut self.scratch);
        // Its blocks and tokens are accounted for even if its tunnel is gone.
        let contents = if rest.is_empty() {
            payload.into()
        } else {
            self.translator(from).receive(rest, payload)?
        };
        self.arrive(from, id, Arrival::Frame(relayed, contents));
        Ok(())
    }

    /// Frames wait behind large blocks, so the processes must know that the link is not stalled.
    pub(super) fn count_transfer(tunnels: &BTreeMap<TunnelId, Tunnel>, host: HostId) {
        tunnels
            .values()
            .filter(|tunnel| tunnel.host == host)
            .for_each(|tunnel| tunnel.end.count_transfer());
    }

    pub(super) fn count_jobs(&mut self) {
        if self.jobs > 0 {
            self.jobs_served.fetch_add(std::mem::take(&mut self.jobs), Relaxed);
        }
    }

    pub(super) fn hear_of_tunnel(&mut self, from: HostId, id: TunnelId, event: TunnelEvent) {
        match event {
            TunnelEvent::Open { from: offerer, to, key, body } => {
                self.open_tunnel(id, from, (offerer, to, key), &body)
            }
            TunnelEvent::Credit(frames) => {
                if let Some(tunnel) = self.heat(id).filter(|tunnel| tunnel.host == from) {
                    Lane::BOTH
                        .into_iter()
                        .zip(frames)
                        .for_each(|(lane, it)| tunnel.end.credit(lane, it));
                }
            }
            event => self.arrive(from, id, Arrival::Event(event)),
        }
    }

    fn arrive(&mut self, from: HostId, id: TunnelId, arrival: Arrival) {
        let Some(tunnel) = self.tunnels.get_mut(&id).filter(|tunnel| tunnel.host == from) else {
            return;
        };
        tunnel.arrivals.push_back(arrival);
        if tunnel.arrivals.len() == 1 {
            self.advance(id);
        }
    }

    pub(super) fn advance_all(&mut self) {
        self.waiting.clone().into_iter().for_each(|id| self.advance(id));
    }

    pub(super) fn advance(&mut self, id: TunnelId) {
        while let Some(tunnel) = self.heat(id) {
            match tunnel.advance() {
                None => {
                    if tunnel.arrivals.is_empty() {
                        self.waiting.remove(&id)
                    } else {
                        self.waiting.insert(id)
                    };
                    return;
                }
                Some(DeferredAction::Remove) => self.remove_tunnel(id),
                Some(DeferredAction::StatusRequest { call }) => {
                    let is_kill_ordered = call != 0 && tunnel.end.order_kill(call);
                    let (host, jobs) = (tunnel.host, tunnel.end.running_jobs());
                    // A job that has no record has its reply in the ring, if it has run.
                    self.read_tunnel(id);
                    let reply = TunnelEvent::StatusReply { is_kill_ordered, jobs };
                    self.network.tell(host, Control::Tunnel(id, reply));
                }
            }
        }
    }
}

//! New tunnels between workers. An offer for another host is taken up by the offerer's bridge, and
//! the other host's bridge makes an offer of its own.

use std::num::NonZeroU32;
use std::os::fd::AsFd;

use ringleader_shm::crash::Point;
use ringleader_shm::doorbell::Urgency;
use ringleader_shm::frame::{Frame, Header, INLINE_LIMIT, Payload};
use ringleader_shm::link::{Addressing, LinkOffer, RelayEnd, kind};
use ringleader_shm::liveness::Key;
use ringleader_shm::sys::Flag;

use super::Relay;
use super::tunnel::Tunnel;
use crate::message::{Control, HUB, HostId, TunnelEvent, TunnelId};
use crate::{Error, Result};

impl Relay {
    /// Gives a frame to the process at this end of a tunnel. False if there is no such tunnel.
    pub(super) fn tell(&mut self, id: TunnelId, Frame { header, payload }: &Frame) -> Result<bool> {
        let Some(tunnel) = self.heat(id) else { return Ok(false) };
        tunnel.end.tell(header, payload, Urgency::Urgent)?;
        Ok(true)
    }

    /// An offer has come over the tunnel `via`.
    pub(super) fn take_offer(&mut self, via: TunnelId, mut frame: Frame) {
        let Err(error) = self.try_offer(&mut frame) else { return };
        // It looks like a failed offer the other way, which ends the attempt on both sides.
        let task = frame.header.task.rotate_left(32);
        let header = Header { kind: kind::LINK_OFFER, flags: 1, task, ..Header::default() };
        let mut payload = Payload::default();
        payload.set_body(&ringleader_shm::Error::Exhausted(error.to_string()).to_bytes());
        let _ = self.tell(via, &Frame { header, payload });
    }

    fn try_offer(&mut self, frame: &mut Frame) -> Result<()> {
        let heap = self.endpoint.heap().clone();
        let lease = LinkOffer::lease_in(&frame.header, heap.liveness())?;
        let Addressing { from, to, host, key } = Addressing::of(frame)?;
        if host == self.network.here {
            // The offerer hears of an end from the leader.
            return self.tell(to.into(), frame).map(|is_told| {
                if is_told {
                    lease.hand_over()
                }
            });
        }
        self.allow_for_tunnel(0);
        lease.move_under(heap.key());
        let offer = LinkOffer::from_frame(frame, lease)?;
        if !heap.liveness().is_alive(offer.offerer_inbox) {
            // What it has sent may have been freed before the move.
            return Ok(());
        }
        let end = RelayEnd::new(self.endpoint.accept_offer(offer, None)?);
        self.tunnel_serial = self.tunnel_serial.wrapping_add(1);
        let id = (u64::from(self.network.here) + 1) << 32 | u64::from(self.tunnel_serial);
        self.add_tunnel(id, host, end, Flag::new()?)?;
        Point::OfferTaken.pass();
        let open =
            TunnelEvent::Open { from, to, key: key.0.get(), body: frame.payload.body().into() };
        self.network.tell(host, Control::Tunnel(id, open));
        let told = self.tunnels.get_mut(&id).map_or(Ok(()), Tunnel::send_bells);
        self.advance(id);
        told
    }

    pub(super) fn open_tunnel(
        &mut self,
        id: TunnelId,
        host: HostId,
        ends: (u32, u32, u32),
        body: &[u8],
    ) {
        let fate = match self.offer_link(id, host, ends, body) {
            Ok(true) => return,
            Ok(false) => kind::DIED,
            Err(_) => kind::DROPPED,
        };
        self.network.tell(host, Control::Tunnel(id, TunnelEvent::End { fate, jobs: Vec::new() }));
    }

    /// False if one of the two workers has ended.
    fn offer_link(
        &mut self,
        id: TunnelId,
        host: HostId,
        (from, to, key): (u32, u32, u32),
        body: &[u8],
    ) -> Result<bool> {
        let key = NonZeroU32::new(key).map(Key).filter(|_| body.len() <= INLINE_LIMIT);
        let (key, here) = (key.ok_or_else(Error::malformed)?, self.network.here);
        self.allow_for_tunnel(0);
        let ((link, mut offer), notify_flag) = (self.endpoint.offer_link(Some(key))?, Flag::new()?);
        offer.files[2] = notify_flag.as_fd().try_clone_to_owned()?;
        let (frame, lease) = offer.into_frame(Addressing { from, to, host: here, key }, body);
        // The hub has tunnels only to the leader, which passes it on.
        if !self.tell(if here == HUB { from } else { to }.into(), &frame)? {
            return Ok(false);
        }
        lease.hand_over();
        Point::OfferMade.pass();
        self.add_tunnel(id, host, RelayEnd::new(link), notify_flag).map(|()| true)
    }
}

//! New lines between workers. A proposal for another host is taken up by the proposer's bridge, and
//! the other host's bridge makes a proposal of its own.

use std::num::NonZeroU32;
use std::os::fd::AsFd;

use ringleader_shm::crash::Point;
use ringleader_shm::doorbell::Urgency;
use ringleader_shm::frame::{Frame, Header, INLINE_LIMIT, Payload};
use ringleader_shm::link::{Addressing, Proposal, RelayEnd, kind};
use ringleader_shm::roster::Key;
use ringleader_shm::sys::Flag;

use super::Relay;
use super::line::Line;
use crate::message::{Control, HUB, HostId, LineId, LineNews};
use crate::{Error, Result};

impl Relay {
    /// Gives a frame to the process at this end of a line. False if there is no such line.
    pub(super) fn tell(&mut self, id: LineId, Frame { header, payload }: &Frame) -> Result<bool> {
        let Some(line) = self.heat(id) else { return Ok(false) };
        line.end.tell(header, payload, Urgency::Urgent)?;
        Ok(true)
    }

    /// A proposal has come over the line `via`.
    pub(super) fn take_proposal(&mut self, via: LineId, mut frame: Frame) {
        let Err(error) = self.try_proposal(&mut frame) else { return };
        // It looks like a failed proposal the other way, which ends the attempt on both sides.
        let task = frame.header.task.rotate_left(32);
        let header = Header { kind: kind::PROPOSAL, flags: 1, task, ..Header::default() };
        let mut payload = Payload::default();
        payload.set_body(&ringleader_shm::Error::Exhausted(error.to_string()).to_bytes());
        let _ = self.tell(via, &Frame { header, payload });
    }

    fn try_proposal(&mut self, frame: &mut Frame) -> Result<()> {
        let heap = self.endpoint.heap().clone();
        let seat = Proposal::seat_in(&frame.header, heap.roster())?;
        let Addressing { from, to, host, key } = Addressing::of(frame)?;
        if host == self.network.here {
            // The proposer hears of an end from the leader.
            return self.tell(to.into(), frame).map(|is_told| {
                if is_told {
                    seat.hand_over()
                }
            });
        }
        self.allow_for_line(0);
        seat.move_under(heap.key());
        let proposal = Proposal::from_frame(frame, seat)?;
        if !heap.roster().is_alive(proposal.proposer_inbox) {
            // What it has sent may have been freed before the move.
            return Ok(());
        }
        let end = RelayEnd::new(self.endpoint.take_up(proposal, None)?);
        self.line_serial = self.line_serial.wrapping_add(1);
        let id = (u64::from(self.network.here) + 1) << 32 | u64::from(self.line_serial);
        self.add_line(id, host, end, Flag::new()?)?;
        Point::ProposalTaken.pass();
        let open = LineNews::Open { from, to, key: key.0.get(), body: frame.payload.body().into() };
        self.network.tell(host, Control::Line(id, open));
        let told = self.lines.get_mut(&id).map_or(Ok(()), Line::send_bells);
        self.advance(id);
        told
    }

    pub(super) fn open_line(
        &mut self,
        id: LineId,
        host: HostId,
        ends: (u32, u32, u32),
        body: &[u8],
    ) {
        let fate = match self.propose(id, host, ends, body) {
            Ok(true) => return,
            Ok(false) => kind::DIED,
            Err(_) => kind::DROPPED,
        };
        self.network.tell(host, Control::Line(id, LineNews::End { fate, notes: Vec::new() }));
    }

    /// False if one of the two workers has ended.
    fn propose(
        &mut self,
        id: LineId,
        host: HostId,
        (from, to, key): (u32, u32, u32),
        body: &[u8],
    ) -> Result<bool> {
        let key = NonZeroU32::new(key).map(Key).filter(|_| body.len() <= INLINE_LIMIT);
        let (key, here) = (key.ok_or_else(Error::malformed)?, self.network.here);
        self.allow_for_line(0);
        let ((link, mut proposal), poke) = (self.endpoint.propose(Some(key))?, Flag::new()?);
        proposal.files[2] = poke.as_fd().try_clone_to_owned()?;
        let (frame, seat) = proposal.into_frame(Addressing { from, to, host: here, key }, body);
        // The hub has lines only to the leader, which passes it on.
        if !self.tell(if here == HUB { from } else { to }.into(), &frame)? {
            return Ok(false);
        }
        seat.hand_over();
        Point::ProposalMade.pass();
        self.add_line(id, host, RelayEnd::new(link), poke).map(|()| true)
    }
}

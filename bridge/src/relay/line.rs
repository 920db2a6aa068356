//! This host's half of a link between processes of two hosts.

use std::collections::VecDeque;
use std::os::fd::AsFd;

use ringleader_shm::crash::Point;
use ringleader_shm::doorbell::Urgency;
use ringleader_shm::frame::{Attachment, Header, Payload};
use ringleader_shm::link::{RelayEnd, Relayed, kind};
use ringleader_shm::sys::Flag;

use super::frames::Contents;
use crate::message::{HostId, LineNews};

/// What the other half has sent. Each waits for those before it.
pub enum Arrival {
    Frame(Relayed, Contents),
    /// Any but `Open` and `Credit`, which wait for nothing.
    News(LineNews),
    /// The last frame has been given to the process.
    Closing,
}

/// What is left to the relay after [`Line::advance`].
pub enum Chore {
    Inspect { call: u64 },
    Remove,
}

pub struct Line {
    pub end: RelayEnd,
    pub poke: Flag,
    pub host: HostId,
    pub arrivals: VecDeque<Arrival>,
    /// How many turns have found nothing in its rings. `None` while it is not polled.
    pub idle_turns: Option<u32>,
    /// Express frames have been sent on since the other half was last asked to drain them.
    pub has_undrained: bool,
}

impl Line {
    pub fn new(end: RelayEnd, poke: Flag, host: HostId) -> Self {
        end.doze(true);
        Self { end, poke, host, arrivals: VecDeque::new(), idle_turns: None, has_undrained: false }
    }

    /// Tells the proposer of the link how to wake the bridge.
    pub fn send_bells(&mut self) -> crate::Result<()> {
        let mut payload = Payload::default();
        payload.push(Attachment::File(self.poke.as_fd().try_clone_to_owned()?));
        Ok(self.end.tell(
            &Header { kind: kind::LINKED, ..Header::default() },
            &payload,
            Urgency::Urgent,
        )?)
    }

    fn signal(&mut self, kind: u8, flags: u8, call: u64) {
        let header = Header { kind, flags, call, ..Header::default() };
        let _ = self.end.tell(&header, &Payload::default(), Urgency::Urgent);
    }

    /// Hands on the arrivals that are due, up to one that needs the relay.
    pub fn advance(&mut self) -> Option<Chore> {
        loop {
            let is_due = match self.arrivals.front()? {
                Arrival::Frame(_, contents) => contents.is_whole(),
                Arrival::News(LineNews::Inspect { .. }) | Arrival::Closing => {
                    !self.end.has_backlog()
                }
                _ => true,
            };
            match is_due.then(|| self.arrivals.pop_front())?? {
                Arrival::Frame(relayed, contents) => {
                    self.end.deliver(relayed, &contents.into_payload());
                    Point::FrameDelivered.pass();
                }
                Arrival::News(LineNews::Drain) => self.signal(kind::DRAIN, 0, 0),
                Arrival::News(LineNews::Inspect { call }) => return Some(Chore::Inspect { call }),
                Arrival::News(LineNews::Findings { call, is_condemned, notes }) => {
                    self.end.show(&notes);
                    self.signal(kind::FINDINGS, is_condemned.into(), call);
                }
                Arrival::News(LineNews::End { fate, notes }) => {
                    self.end.show(&notes);
                    self.signal(kind::ENDED, fate, 0);
                    self.arrivals = [Arrival::Closing].into();
                }
                Arrival::News(LineNews::Open { .. } | LineNews::Credit(_)) => {}
                Arrival::Closing => return Some(Chore::Remove),
            }
        }
    }

    /// The other host is lost, and with it the blocks that have not come.
    pub fn cut_short(&mut self) {
        let is_stuck =
            |it: &Arrival| matches!(it, Arrival::Frame(_, contents) if !contents.is_whole());
        let stuck = self.arrivals.iter().position(is_stuck);
        self.arrivals.truncate(stuck.unwrap_or(usize::MAX));
        self.arrivals
            .push_back(Arrival::News(LineNews::End { fate: kind::LOST, notes: Vec::new() }));
    }
}

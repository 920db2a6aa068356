//! This host's half of a link between processes of two hosts.

use std::collections::VecDeque;
use std::os::fd::AsFd;

use ringleader_shm::crash::Point;
use ringleader_shm::doorbell::Urgency;
use ringleader_shm::frame::{Attachment, Header, Payload};
use ringleader_shm::link::{RelayEnd, Relayed, kind};
use ringleader_shm::sys::Flag;

use super::frames::Contents;
use crate::message::{HostId, TunnelEvent};

/// What the other half has sent. Each waits for those before it.
pub enum Arrival {
    Frame(Relayed, Contents),
    /// Any but `Open` and `Credit`, which wait for nothing.
    Event(TunnelEvent),
    /// The last frame has been given to the process.
    Closing,
}

/// What is left to the relay after [`Tunnel::advance`].
pub enum DeferredAction {
    StatusRequest { call: u64 },
    Remove,
}

pub struct Tunnel {
    pub end: RelayEnd,
    pub notify_flag: Flag,
    pub host: HostId,
    pub arrivals: VecDeque<Arrival>,
    /// How many turns have found nothing in its rings. `None` while it is not polled.
    pub idle_turns: Option<u32>,
    /// Control frames have been sent on since the other half was last asked to drain them.
    pub has_undrained: bool,
}

impl Tunnel {
    pub fn new(end: RelayEnd, notify_flag: Flag, host: HostId) -> Self {
        end.doze(true);
        Self {
            end,
            notify_flag,
            host,
            arrivals: VecDeque::new(),
            idle_turns: None,
            has_undrained: false,
        }
    }

    /// Tells the offerer of the link how to wake the bridge.
    pub fn send_bells(&mut self) -> crate::Result<()> {
        let mut payload = Payload::default();
        payload.push(Attachment::File(self.notify_flag.as_fd().try_clone_to_owned()?));
        Ok(self.end.tell(
            &Header { kind: kind::LINKED, ..Header::default() },
            &payload,
            Urgency::Urgent,
        )?)
    }

    fn signal(&mut self, kind: u8, flags: u16) {
        let header = Header { kind, flags, ..Header::default() };
        let _ = self.end.tell(&header, &Payload::default(), Urgency::Urgent);
    }

    /// Hands on the arrivals that are due, up to one that needs the relay.
    pub fn advance(&mut self) -> Option<DeferredAction> {
        loop {
            let is_due = match self.arrivals.front()? {
                Arrival::Frame(_, contents) => contents.is_whole(),
                Arrival::Event(TunnelEvent::StatusRequest { .. }) | Arrival::Closing => {
                    !self.end.has_backlog()
                }
                _ => true,
            };
            match is_due.then(|| self.arrivals.pop_front())?? {
                Arrival::Frame(relayed, contents) => {
                    self.end.deliver(relayed, &contents.into_payload());
                    Point::FrameDelivered.pass();
                }
                Arrival::Event(TunnelEvent::Drain) => self.signal(kind::DRAIN, 0),
                Arrival::Event(TunnelEvent::StatusRequest { call }) => {
                    return Some(DeferredAction::StatusRequest { call });
                }
                Arrival::Event(TunnelEvent::StatusReply { is_kill_ordered, jobs }) => {
                    self.end.send_status(&jobs, is_kill_ordered);
                }
                Arrival::Event(TunnelEvent::End { fate, jobs }) => {
                    self.end.show(&jobs);
                    self.signal(kind::ENDED, fate);
                    self.arrivals = [Arrival::Closing].into();
                }
                Arrival::Event(TunnelEvent::Open { .. } | TunnelEvent::Credit(_)) => {}
                Arrival::Closing => return Some(DeferredAction::Remove),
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
            .push_back(Arrival::Event(TunnelEvent::End { fate: kind::LOST, jobs: Vec::new() }));
    }
}

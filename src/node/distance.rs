//! Peers on other hosts. The other end of such a peer's link is this host's bridge.
//!
//! Its notes are those of the latest *inspection*, which is a round trip. It is also the only way
//! to condemn a call, and to know that earlier frames have arrived.

use std::collections::VecDeque;
use std::sync::Arc;

use ringleader_shm::doorbell::Urgency;
use ringleader_shm::frame::{Header, Payload};
use ringleader_shm::link::kind::{DIED, DROPPED, GARBLED};
use ringleader_shm::link::{Lane, Port};

use super::session::Session;
use super::stopping::Sentence;
use super::{Node, Peer, Room};
use crate::WorkerId;
use crate::protocol::kind;

#[derive(Default)]
pub(super) struct Distance {
    /// The inspections that have not been answered, each with the call that hangs on it.
    inspections: VecDeque<Option<Sentence>>,
    pub answered: u64,
    /// How the bridge has said that the link ended.
    fate: Option<u8>,
}

impl Peer {
    /// Whether it is on another host.
    #[inline]
    pub fn is_distant(&self) -> bool {
        self.card.host != self.node.identity.card.host
    }

    /// Has the notes of a distant peer brought up to date soon.
    pub fn refresh_notes(&self) {
        self.lock().refresh_notes();
    }

    /// Waits until nothing that was sent could be lost with this process or its host, and until
    /// the peer's notes are at least as new as this call.
    pub fn wait_until_delivered(self: &Arc<Self>) {
        if !self.is_distant() {
            return self.wait_until_sent();
        }
        let inspection = self.lock().inspect(None);
        self.node.wait_alone(Room::after_inspection(self, inspection), None);
    }

    /// Whether frames may still come from a peer that is known to have ended.
    pub(super) fn is_still_heard(&self) -> bool {
        let mut session = self.lock();
        session.pump();
        session.is_relayed()
            && session.state.distance.fate.is_none()
            && session.state.link.as_ref().is_some_and(|link| link.is_peer_seated())
    }
}

impl Session<'_> {
    fn is_relayed(&self) -> bool {
        self.peer.is_distant() && self.peer.port.get().is_some_and(Port::is_taken_up)
    }

    /// Whether replies and notes may have been lost on their way.
    pub(super) fn is_cut_short(&self) -> bool {
        self.is_relayed() && self.state.distance.fate != Some(DIED)
    }

    pub(super) fn refresh_notes(&mut self) {
        if self.peer.is_distant() && self.state.distance.inspections.is_empty() {
            self.inspect(None);
        }
    }

    /// Returns how many inspections will have been answered with this one.
    pub(super) fn inspect(&mut self, sentence: Option<Sentence>) -> u64 {
        let call = sentence.filter(|_| self.peer.overseer.can_kill()).map_or(0, |it| it.call.0);
        self.signal(
            Lane::Express,
            Header { kind: kind::INSPECT, call, ..Header::default() },
            Urgency::Prompt,
        );
        let distance = &mut self.state.distance;
        distance.inspections.push_back(sentence);
        distance.answered + distance.inspections.len() as u64
    }

    pub(super) fn receive_findings(&mut self, header: &Header) {
        let Some(sentence) = self.state.distance.inspections.pop_front() else { return };
        self.state.distance.answered += 1;
        self.wake_room_waiters();
        let is_condemned = header.flags != 0;
        if sentence.is_some() || !self.state.calls.timed.is_empty() {
            self.later.then(move |peer| {
                let mut session = peer.lock();
                sentence.into_iter().for_each(|it| session.carry_out(it, is_condemned));
                session.check_times();
            });
        }
    }

    /// The leader tells of deaths and of lost hosts, but not of a link that two workers have lost.
    pub(super) fn receive_end(&mut self, header: &Header) {
        self.state.distance.fate = Some(header.flags);
        if header.flags == GARBLED {
            self.break_off(&"its bridge cannot read its frames");
        } else if header.flags == DROPPED && self.peer.id.min(self.peer.node.id) != WorkerId::LEADER
        {
            self.receive_notice(*header, Payload::default());
        }
    }
}

impl Node {
    /// A peer whose link leads to this host's bridge, or to the leader, who has such a one.
    pub(super) fn way_to_bridge(self: &Arc<Self>) -> Option<Arc<Peer>> {
        match self.id {
            WorkerId::LEADER => self.peers().iter().find(|peer| peer.is_distant()).cloned(),
            _ => self.member(WorkerId::LEADER),
        }
    }
}

//! Chooses the worker of the next stage that an envelope goes to.

use std::sync::Arc;

use rkyv::{Archive, Deserialize, Serialize};

use super::{Envelope, Position};
use crate::base::{WorkerId, hash};
use crate::connection::{Connection, Connections};
use crate::protocol::WorkerSlot;
use crate::protocol::membership::SlotState;
use crate::runtime::Node;

/// The way into one stage, or into the two branches of a fork.
#[derive(Clone, Archive, Serialize, Deserialize)]
pub(crate) struct Route {
    /// For each branch, its slots and how many envelopes one sender may have at each.
    pub branches: Vec<(Vec<u64>, usize)>,
    /// It joins, so all parts of one thing must meet at one slot.
    pub keeps_siblings_together: bool,
}

struct Lane {
    slot: WorkerSlot,
    holder: Option<Arc<Connection>>,
    in_flight: usize,
}

pub(crate) struct Router {
    route: Route,
    lanes: Vec<Vec<Lane>>,
    peers: Connections,
    turn: usize,
}

impl Router {
    pub fn new(route: Route) -> Self {
        let lane =
            |&slot: &u64| Lane { slot: WorkerSlot(WorkerId(slot)), holder: None, in_flight: 0 };
        let lanes =
            route.branches.iter().map(|(slots, _)| slots.iter().map(lane).collect()).collect();
        Self { route, lanes, peers: Connections::default(), turn: 0 }
    }

    /// Whether credits matter even while there is room.
    pub fn has_choice(&self) -> bool {
        self.lanes.iter().any(|lanes| lanes.len() > 1)
    }

    /// Those whose credits it waits for.
    pub fn peers(&self) -> &Connections {
        &self.peers
    }

    /// Learns who holds the slots now and `is_ready`. A replacement starts with no envelopes.
    pub fn refresh(&mut self, node: &Node, is_ready: impl Fn(WorkerId) -> bool) {
        for lane in self.lanes.iter_mut().flatten() {
            let holder = match node.members(|it| it.state_of(lane.slot)) {
                Some(SlotState::Filled(id)) if is_ready(id) => Some(id),
                _ => None,
            };
            if holder != lane.holder.as_ref().map(|peer| peer.id) {
                (lane.holder, lane.in_flight) = (holder.and_then(|id| node.member(id)), 0);
            }
        }
        self.peers = self.lanes.iter().flatten().filter_map(|lane| lane.holder.clone()).collect();
    }

    pub fn credit(&mut self, from: WorkerId, count: u64) {
        let is_it = |lane: &&mut Lane| lane.holder.as_ref().is_some_and(|peer| peer.id == from);
        if let Some(lane) = self.lanes.iter_mut().flatten().find(is_it) {
            lane.in_flight = lane.in_flight.saturating_sub(count as usize);
        }
    }

    /// Gives an envelope its target, and returns it. `None` if no fit worker is alive, or has room for
    /// an envelope that wants a credit.
    pub fn address(&mut self, envelope: &mut Envelope) -> Option<Arc<Connection>> {
        let branch = envelope
            .position
            .parts
            .last()
            .filter(|_| self.lanes.len() > 1)
            .map_or(0, |it| it.index as usize);
        let (lanes, credit) = (self.lanes.get_mut(branch)?, self.route.branches[branch].1);
        let (first, choices) = match self.route.keeps_siblings_together {
            true => (meeting_point(&envelope.position), 1),
            false => (self.turn, lanes.len()),
        };
        let is_fit = |lane: &Lane| {
            lane.holder.as_ref().is_some_and(|peer| peer.is_alive())
                && (lane.in_flight < credit || !envelope.wants_credit)
        };
        let places = (0..choices).map(|step| first.wrapping_add(step) % lanes.len());
        let at = places.filter(|&at| is_fit(&lanes[at])).min_by_key(|&at| lanes[at].in_flight)?;
        self.turn = at + 1;
        lanes[at].in_flight += usize::from(envelope.wants_credit);
        lanes[at].holder.clone().inspect(|peer| envelope.target = peer.id)
    }
}

fn meeting_point(position: &Position) -> usize {
    let outer = position.parts.split_last().map_or(&[][..], |it| it.1);
    outer.iter().fold(position.item, |sum, part| hash::extend(sum, &part.index.to_le_bytes()))
        as usize
}

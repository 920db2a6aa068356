//! Chooses the worker of the next stage that a parcel goes to.

use std::sync::Arc;

use rkyv::{Archive, Deserialize, Serialize};

use super::{Parcel, Position};
use crate::node::{Node, Peer, Peers, Standing};
use crate::protocol::Post;
use crate::{WorkerId, hash};

/// The way into one stage, or into the two branches of a fork.
#[derive(Clone, Archive, Serialize, Deserialize)]
pub(crate) struct Route {
    /// For each branch, its posts and how many parcels one sender may have at each.
    pub branches: Vec<(Vec<u64>, usize)>,
    /// It joins, so all parts of one thing must meet at one post.
    pub keeps_siblings_together: bool,
}

struct Lane {
    post: Post,
    holder: Option<Arc<Peer>>,
    unreceipted: usize,
}

pub(crate) struct Outflow {
    route: Route,
    lanes: Vec<Vec<Lane>>,
    peers: Peers,
    turn: usize,
}

impl Outflow {
    pub fn new(route: Route) -> Self {
        let lane = |&post: &u64| Lane { post: Post(WorkerId(post)), holder: None, unreceipted: 0 };
        let lanes =
            route.branches.iter().map(|(posts, _)| posts.iter().map(lane).collect()).collect();
        Self { route, lanes, peers: Peers::default(), turn: 0 }
    }

    /// Whether receipts matter even while there is room.
    pub fn has_choice(&self) -> bool {
        self.lanes.iter().any(|lanes| lanes.len() > 1)
    }

    /// Those whose receipts it waits for.
    pub fn peers(&self) -> &Peers {
        &self.peers
    }

    /// Learns who holds the posts now and `is_ready`. A replacement starts with no parcels.
    pub fn refresh(&mut self, node: &Arc<Node>, is_ready: impl Fn(WorkerId) -> bool) {
        for lane in self.lanes.iter_mut().flatten() {
            let holder = match node.standing(lane.post) {
                Some(Standing::Held(id)) if is_ready(id) => Some(id),
                _ => None,
            };
            if holder != lane.holder.as_ref().map(|peer| peer.id) {
                (lane.holder, lane.unreceipted) = (holder.and_then(|id| node.member(id)), 0);
            }
        }
        self.peers = self.lanes.iter().flatten().filter_map(|lane| lane.holder.clone()).collect();
    }

    pub fn receipt(&mut self, from: WorkerId, count: u64) {
        let is_it = |lane: &&mut Lane| lane.holder.as_ref().is_some_and(|peer| peer.id == from);
        if let Some(lane) = self.lanes.iter_mut().flatten().find(is_it) {
            lane.unreceipted = lane.unreceipted.saturating_sub(count as usize);
        }
    }

    /// Gives a parcel its target, and returns it. `None` if no fit worker is alive, or has room for
    /// a parcel that wants a receipt.
    pub fn address(&mut self, parcel: &mut Parcel) -> Option<Arc<Peer>> {
        let branch = parcel
            .position
            .parts
            .last()
            .filter(|_| self.lanes.len() > 1)
            .map_or(0, |it| it.index as usize);
        let (lanes, credit) = (self.lanes.get_mut(branch)?, self.route.branches[branch].1);
        let (first, choices) = match self.route.keeps_siblings_together {
            true => (meeting_point(&parcel.position), 1),
            false => (self.turn, lanes.len()),
        };
        let is_fit = |lane: &Lane| {
            lane.holder.as_ref().is_some_and(|peer| peer.is_alive())
                && (lane.unreceipted < credit || !parcel.wants_receipt)
        };
        let places = (0..choices).map(|step| first.wrapping_add(step) % lanes.len());
        let at = places.filter(|&at| is_fit(&lanes[at])).min_by_key(|&at| lanes[at].unreceipted)?;
        self.turn = at + 1;
        lanes[at].unreceipted += usize::from(parcel.wants_receipt);
        lanes[at].holder.clone().inspect(|peer| parcel.target = peer.id)
    }
}

fn meeting_point(position: &Position) -> usize {
    let outer = position.parts.split_last().map_or(&[][..], |it| it.1);
    outer.iter().fold(position.item, |sum, part| hash::extend(sum, &part.index.to_le_bytes()))
        as usize
}

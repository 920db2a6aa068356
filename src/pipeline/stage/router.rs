//! The sending end of lanes. It chooses one on each edge for an envelope, and knows which have room.

use ringleader_shm::frame::Payload;

use super::assignment::{Branch, Choice, Mode, Outgoing, OutgoingLane, UNLIMITED};
use super::envelope::Envelope;
use super::frames::{EnvelopeId, is_after};
use super::position::Position;
use crate::base::{Error, Result, hash};
use crate::task::keys::{self, KeyFunction};

/// How far a worker may fall behind in reading of the items that went to other workers.
const MOST_ELSEWHERE: u32 = 1 << 14;

pub(crate) struct Lane {
    pub plan: OutgoingLane,
    /// Its receiver is alive.
    pub is_open: bool,
    /// The epoch that its receiver has been told of.
    epoch: u32,
}

impl Lane {
    #[inline]
    fn in_flight(&self) -> u32 {
        let OutgoingLane { limit, sent, credited, .. } = self.plan;
        if limit == UNLIMITED { 0 } else { sent.wrapping_sub(credited) }
    }
}

struct Edge {
    plan: Branch,
    first_lane: usize,
    /// Among its own lanes, the one that was chosen last.
    latest: usize,
}

/// A lane that gets an envelope.
#[derive(Clone, Copy)]
pub(crate) struct Target {
    pub lane: usize,
    /// What its receiver will know the envelope by.
    pub id: EnvelopeId,
    /// It is only told that the item has gone [elsewhere](Envelope::elsewhere).
    pub is_bypassed: bool,
    /// The hash of the item's key, if the receiver routes by it.
    pub key: Option<u64>,
}

pub(crate) type Targets = Vec<Target>;

pub(crate) struct Router {
    edges: Vec<Edge>,
    pub lanes: Vec<Lane>,
    /// See [`Outgoing::numbering`].
    pub numbering: Option<(u16, u64)>,
    pub epoch: u32,
}

impl Router {
    pub fn new(Outgoing { branches, lanes, numbering, epoch }: Outgoing) -> Self {
        let edges = branches.into_iter().scan(0, |next, plan| {
            Some(Edge { plan, first_lane: std::mem::replace(next, *next + plan.lanes), latest: 0 })
        });
        let lanes = lanes.into_iter().map(|plan| Lane { plan, is_open: true, epoch: 0 }).collect();
        Self { edges: edges.collect(), lanes, numbering, epoch }
    }

    /// Those whose results [`Self::route`] needs, in its order.
    pub fn key_functions(&self) -> Result<Vec<KeyFunction>> {
        self.edges.iter().filter_map(|edge| edge.plan.key).map(keys::find).collect()
    }

    /// `credits` counts from the lane's beginning, so an old frame does no harm.
    #[inline]
    pub fn credit(&mut self, lane: usize, credits: u32) {
        if let Some(Lane { plan, .. }) = self.lanes.get_mut(lane)
            && is_after(credits, plan.credited)
            && !is_after(credits, plan.sent)
        {
            plan.credited = credits;
        }
    }

    /// Whether another envelope may go. Where its lane depends on the envelope, it goes even if that
    /// lane is full, and the next one waits.
    #[inline(always)]
    pub fn has_room(&self) -> bool {
        if let [only] = &self.lanes[..] {
            only.in_flight() < only.plan.limit
        } else {
            self.all_have_room()
        }
    }

    fn all_have_room(&self) -> bool {
        self.edges.iter().all(|edge| match &self.lanes[edge.first_lane..][..edge.plan.lanes] {
            [only] => only.in_flight() < only.plan.limit,
            lanes if edge.plan.choice == Choice::LeastBusy => {
                lanes.iter().any(|lane| lane.is_open && lane.in_flight() < lane.plan.limit)
            }
            lanes => {
                let is_near = |lane: &Lane| lane.in_flight() <= lane.plan.limit + MOST_ELSEWHERE;
                lanes[edge.latest].in_flight() <= lanes[edge.latest].plan.limit
                    && (!edge.plan.tells_others || lanes.iter().all(is_near))
            }
        })
    }

    /// How many envelopes may go by [`Self::route_plainly`]. That needs a single lane, whose receiver
    /// wants nothing but the items.
    #[inline(always)]
    pub fn plain_room(&self) -> usize {
        match (&self.lanes[..], &self.edges[..]) {
            ([lane], [edge]) if edge.plan.key.is_none() && lane.epoch == self.epoch => {
                lane.plan.limit.saturating_sub(lane.in_flight()) as usize
            }
            _ => 0,
        }
    }

    /// Like [`Self::route`] where there is [room for that](Self::plain_room). It takes the sequence and
    /// the item's number that the envelope would keep, and returns those that it gets and its id.
    #[inline(always)]
    pub fn route_plainly(&mut self, mut place: (u16, u64)) -> ((u16, u64), EnvelopeId) {
        if let Some(next) = &mut self.numbering {
            (place, next.1) = (*next, next.1 + 1);
        }
        let plan = &mut self.lanes[0].plan;
        let id = EnvelopeId { lane: plan.receiver.lane, number: plan.sent };
        plan.sent = plan.sent.wrapping_add(1);
        (place, id)
    }

    /// Numbers a new envelope, and gives it a place in one lane of each edge. `next_key` gives the hashes
    /// of a value's keys.
    #[inline(always)]
    pub fn route(
        &mut self,
        envelope: &mut Envelope<&mut Payload>,
        mut next_key: impl FnMut() -> Option<u64>,
        targets: &mut Targets,
    ) {
        if let Some((sequence, next)) = &mut self.numbering {
            (envelope.sequence, envelope.position.item) = (*sequence, *next);
            *next += 1;
        }
        if self.edges.len() > 1 && envelope.payload.is_exclusive() {
            envelope
                .set_error(&Error::invalid("a `BufferMut` cannot go to both branches: freeze it"));
        }
        targets.clear();
        for edge in &mut self.edges {
            let key = edge.plan.key.map(|_| next_key().unwrap_or(envelope.position.item));
            let lanes = &mut self.lanes[edge.first_lane..][..edge.plan.lanes];
            if lanes.len() > 1 {
                edge.latest = edge.choose(lanes, &envelope.position, key);
            }
            let told =
                if edge.plan.tells_others { 0..lanes.len() } else { edge.latest..edge.latest + 1 };
            for at in told {
                let (Lane { plan, epoch, .. }, is_bypassed) = (&mut lanes[at], at != edge.latest);
                let id = EnvelopeId { lane: plan.receiver.lane, number: plan.sent };
                plan.sent = plan.sent.wrapping_add(1);
                if *epoch != self.epoch && !is_bypassed {
                    *epoch = self.epoch;
                    envelope.notes.get_or_insert_default().epoch = self.epoch;
                }
                let key = key.filter(|_| edge.plan.choice != Choice::ByKey);
                targets.push(Target { lane: edge.first_lane + at, id, is_bypassed, key });
            }
        }
    }
}

impl Edge {
    #[inline(never)]
    fn choose(&self, lanes: &[Lane], position: &Position, key: Option<u64>) -> usize {
        match self.plan.choice {
            Choice::ByKey => (key.unwrap_or(0) % lanes.len() as u64) as usize,
            Choice::ToJoin(mode) => (meeting_point(mode, position) % lanes.len() as u64) as usize,
            Choice::LeastBusy => {
                let in_turn = (1..=lanes.len()).map(|step| (self.latest + step) % lanes.len());
                in_turn.min_by_key(|&at| (!lanes[at].is_open, lanes[at].in_flight())).unwrap_or(0)
            }
        }
    }
}

fn meeting_point(mode: Mode, position: &Position) -> u64 {
    let whole = mode.input_of(position);
    whole.parts.iter().fold(whole.item, |sum, part| hash::extend(sum, &part.index.to_le_bytes()))
}

#[cfg(test)]
mod tests {
    use super::super::assignment::{Address, Delivery};
    use super::*;

    #[test]
    fn only_a_lane_with_a_limit_fills_up_however_much_it_has_carried() {
        let has_room = |limit, sent, credited| {
            let (receiver, delivery) = (Address { slot: 1, lane: 0 }, Delivery::Direct);
            let branch =
                Branch { lanes: 1, choice: Choice::LeastBusy, key: None, tells_others: false };
            let lanes = vec![OutgoingLane { receiver, delivery, limit, sent, credited }];
            Router::new(Outgoing { branches: vec![branch], lanes, ..Outgoing::default() })
                .has_room()
        };
        for sent in [3, 1 << 30, 1 << 31, u32::MAX] {
            assert!(has_room(UNLIMITED, sent, 0));
            assert!(
                has_room(8, sent, sent.wrapping_sub(7)) && !has_room(8, sent, sent.wrapping_sub(8))
            );
        }
    }
}

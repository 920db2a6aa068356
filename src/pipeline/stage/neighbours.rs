//! The processes at the far ends of a worker's lanes, as the membership changes.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Instant;

use ringleader_shm::frame::Frame;

use super::assignment::Assignment;
use crate::base::{Result, WorkerId};
use crate::connection::{Connection, Connections};
use crate::protocol::WorkerSlot;
use crate::protocol::membership::SlotState;
use crate::runtime::{Node, StreamWait};

/// With so many lanes on one side or fewer, their links are made ready before the first item needs them.
pub(super) const EAGER_LINKS: usize = 8;

/// Whose frames end a wait, beside the leader's.
#[derive(Clone, Copy)]
pub(super) enum Side {
    Senders,
    Receivers,
    Nobody,
}

/// The far ends of the lanes on one side.
#[derive(Default)]
pub(super) struct Ends {
    slots: Vec<u64>,
    /// For each lane, unless its slot is vacant.
    pub holders: Vec<Option<Arc<Connection>>>,
    /// The leader, and every link to a process in those slots. Two workers that link at the same
    /// time have two.
    connections: Connections,
}

pub(super) struct Neighbours<'a> {
    pub node: &'a Node,
    pub leader: Arc<Connection>,
    pub senders: Ends,
    pub receivers: Ends,
    only_leader: Connections,
    /// That of the membership which has been looked at.
    version: u64,
}

impl Ends {
    fn new(slots: impl Iterator<Item = u64>) -> Self {
        let slots: Vec<_> = slots.collect();
        Self { holders: vec![None; slots.len()], slots, connections: Connections::default() }
    }

    /// Returns the lanes whose holders have changed.
    fn refresh(&mut self, node: &Node, leader: &Arc<Connection>) -> Vec<usize> {
        let holder = |slot| match node.members(|it| it.state_of(WorkerSlot(WorkerId(slot)))) {
            _ if slot == leader.id.get() => Some(leader.clone()),
            Some(SlotState::Filled(id)) => node.member(id),
            _ => None,
        };
        let slots: BTreeSet<u64> = self.slots.iter().copied().collect();
        let by_slot: BTreeMap<_, _> = slots.iter().map(|&slot| (slot, holder(slot))).collect();
        let linked = node.connections();
        let linked = linked.iter().filter(|it| slots.contains(&node.slot_of(it).0.get()));
        let mut connections: Vec<_> =
            linked.chain(by_slot.values().flatten()).chain([leader]).cloned().collect();
        connections.sort_by_key(Arc::as_ptr);
        connections.dedup_by(|a, b| Arc::ptr_eq(a, b));
        if self.slots.len() <= EAGER_LINKS {
            connections.iter().for_each(|it| it.lock().prefault_stream());
        }
        self.connections = connections.into();

        let id_of = |holder: &Option<Arc<Connection>>| holder.as_ref().map(|it| it.id);
        let has_changed = |&at: &usize| {
            let before = std::mem::replace(&mut self.holders[at], by_slot[&self.slots[at]].clone());
            id_of(&before) != id_of(&self.holders[at])
        };
        (0..self.slots.len()).filter(has_changed).collect()
    }
}

impl<'a> Neighbours<'a> {
    pub fn new(node: &'a Node, Assignment { incoming, outgoing, .. }: &Assignment) -> Result<Self> {
        let leader = node.find_member(WorkerId::LEADER)?;
        Ok(Self {
            node,
            only_leader: [leader.clone()].into(),
            leader,
            senders: Ends::new(incoming.lanes.iter().map(|it| it.sender.slot)),
            receivers: Ends::new(outgoing.lanes.iter().map(|it| it.receiver.slot)),
            version: u64::MAX,
        })
    }

    #[inline]
    pub fn is_outdated(&self) -> bool {
        self.node.membership_version() != self.version
    }

    /// Returns the incoming and the outgoing lanes whose holders have changed.
    pub fn refresh(&mut self) -> Result<[Vec<usize>; 2]> {
        self.version = self.node.membership_version();
        let changed =
            [&mut self.senders, &mut self.receivers].map(|it| it.refresh(self.node, &self.leader));
        // Nobody would send the envelopes again that were lost with a link whose ends are both alive.
        let mut receivers = self.receivers.holders.iter().flatten();
        let broken = receivers.find_map(|it| it.lock().end().filter(|why| !why.ended_worker()));
        broken.map_or(Ok(changed), Err)
    }

    fn on(&self, side: Side) -> &Connections {
        match side {
            Side::Senders => &self.senders.connections,
            Side::Receivers => &self.receivers.connections,
            Side::Nobody => &self.only_leader,
        }
    }

    /// Adds the frames that seem to have come from one side.
    #[inline]
    pub fn take_frames(&self, side: Side, into: &mut Vec<Frame>) {
        for connection in self.on(side).iter() {
            if connection.has_frames() || connection.has_stream_frames() {
                self.node.take_stream(connection, into);
            }
        }
    }

    /// Wakes the receivers that were left asleep until more envelopes would have come.
    pub fn end_batches(&self) {
        self.receivers.connections.iter().for_each(|it| it.lock().end_stream_batch());
    }

    /// Waits for frames, or for a change of the membership. Other jobs may run meanwhile.
    pub fn wait(&self, side: Side, wake_threshold: u32, deadline: Option<Instant>) -> Result<()> {
        let mut wait = StreamWait::or_membership(self.on(side).clone(), self.node, self.version);
        wait.wake_threshold = wake_threshold;
        self.node.wait(&mut wait, deadline).map(drop)
    }
}

//! How the members of a cluster, and groups of them, are named.

use std::num::NonZeroU32;
use std::sync::Arc;

use ringleader_shm::liveness::Key;

use crate::base::{Error, Result, WorkerId};

/// Random, so that a handle cannot be taken for one of another cluster.
pub(crate) type ClusterId = [u64; 2];

/// A place in a cluster that a worker fills, and then each of its replacements. It is named after
/// the first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct WorkerSlot(pub WorkerId);

/// The workers that a pool is made of.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Selection {
    /// Those of all slots but the pipelines'.
    All,
    Slots(Arc<Vec<WorkerSlot>>),
    /// This process, and no replacement.
    One(WorkerId),
}

/// All that is needed to reach a member.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct MemberInfo {
    pub id: WorkerId,
    /// The one that it was started for. A standby moves on to [another](super::membership::Members::slot_of).
    pub slot: WorkerSlot,
    /// How many members were announced before it. Whoever has heard of more, and does not know
    /// this one, knows that it has ended.
    pub serial: u64,
    /// The leader's is zero. A host that is connected again has a new one.
    pub host: u32,
    pub pid: u32,
    pub key: Key,
}

impl MemberInfo {
    pub fn of_leader(pid: u32, key: Key) -> Self {
        let id = WorkerId::LEADER;
        Self { id, slot: WorkerSlot(id), serial: 0, host: 0, pid, key }
    }

    pub fn to_words(self) -> [u64; 5] {
        let process = u64::from(self.pid) << 32 | u64::from(self.key.0.get());
        [self.id.get(), self.slot.0.get(), self.serial, self.host.into(), process]
    }

    pub fn from_words(words: &[u64]) -> Result<Self> {
        let malformed = || Error::invalid("a worker's description is malformed");
        let &[id, slot, serial, host, process] = words else { return Err(malformed()) };
        let key = Key(NonZeroU32::new(process as u32).ok_or_else(malformed)?);
        let (id, slot) = (WorkerId(id), WorkerSlot(WorkerId(slot)));
        Ok(Self { id, slot, serial, host: host as u32, pid: (process >> 32) as u32, key })
    }
}

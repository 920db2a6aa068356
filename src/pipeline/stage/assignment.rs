//! What the leader tells a worker about its place in a graph.

use std::time::Duration;

use rkyv::{Archive, Deserialize, Serialize};

use super::position::Position;

/// How a stage's task is called.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Archive, Serialize, Deserialize)]
pub(crate) enum Mode {
    #[default]
    Map,
    Filter,
    FanOut,
    /// On all parts of one fan-out.
    JoinParts,
    /// On what the two branches of a fork have made of one item.
    JoinBranches,
    /// Once, for an iterator.
    Source,
}

impl Mode {
    pub fn joins(self) -> bool {
        matches!(self, Self::JoinParts | Self::JoinBranches)
    }

    /// The position of what the task is called on, for an envelope at `position`.
    #[inline]
    pub fn input_of(self, position: &Position) -> Position {
        if self == Self::JoinParts { position.parent() } else { position.clone() }
    }
}

#[derive(Debug, Clone, Copy, Archive, Serialize, Deserialize)]
pub(crate) struct Batching {
    pub count: usize,
    pub age: Duration,
}

/// The far end of a lane, as one of its ends needs to know it.
#[derive(Clone, Copy, Archive, Serialize, Deserialize)]
pub(crate) struct Address {
    /// The slot that the lane's frames are exchanged with. It is the leader's for a lane that
    /// passes through the leader.
    pub slot: u64,
    /// The number that frames to that slot give the lane.
    pub lane: u16,
}

#[derive(Clone, Copy, Archive, Serialize, Deserialize)]
pub(crate) struct IncomingLane {
    pub sender: Address,
    /// What is added to the sequence of its envelopes.
    pub first_sequence: u16,
    /// Its envelopes must be put in order with those of other lanes.
    pub is_sorted: bool,
    /// How many credits go in one frame, or zero if the sender needs none.
    pub credit_batch: u32,
    /// Its sender chooses the least busy worker, so credits do not wait for a full batch for long.
    pub is_balanced: bool,
    /// Credits need the leader's attention.
    pub is_attended: bool,
    /// The number of its first envelope that is not finished.
    pub next: u32,
}

#[derive(Clone, Default, Archive, Serialize, Deserialize)]
pub(crate) struct Incoming {
    pub lanes: Vec<IncomingLane>,
    /// For each sequence, the position after the last that has been finished.
    pub turns: Vec<Position>,
    pub mode: Mode,
    pub batching: Option<Batching>,
}

/// When the leader must read the journal entries for a lane.
#[derive(Clone, Copy, PartialEq, Eq, Archive, Serialize, Deserialize)]
pub(crate) enum Delivery {
    /// In its own time, because the envelope goes straight to the next worker.
    Direct,
    /// When a thread waits for a result.
    Awaited,
    /// At once, to pass the envelope on or to drop an older one.
    Attended,
}

/// The limit of a lane that never makes its sender wait, and gives no credit.
pub(crate) const UNLIMITED: u32 = 1 << 30;

#[derive(Clone, Copy, Archive, Serialize, Deserialize)]
pub(crate) struct OutgoingLane {
    pub receiver: Address,
    pub delivery: Delivery,
    /// How many envelopes may be out without credit.
    pub limit: u32,
    pub sent: u32,
    pub credited: u32,
}

/// How the lane for an envelope is chosen among those of one edge.
#[derive(Clone, Copy, PartialEq, Eq, Archive, Serialize, Deserialize)]
pub(crate) enum Choice {
    LeastBusy,
    ByKey,
    /// So that the envelopes which a stage of this mode joins meet at one worker.
    ToJoin(Mode),
}

/// One edge, as a sender sees it.
#[derive(Clone, Copy, Archive, Serialize, Deserialize)]
pub(crate) struct Branch {
    /// How many lanes it has. They follow those of the branch before it.
    pub lanes: usize,
    pub choice: Choice,
    /// The id of the closure that gives each item's key.
    pub key: Option<u64>,
    /// Each of the other lanes is told that the position has gone elsewhere.
    pub tells_others: bool,
}

#[derive(Clone, Default, Archive, Serialize, Deserialize)]
pub(crate) struct Outgoing {
    pub branches: Vec<Branch>,
    pub lanes: Vec<OutgoingLane>,
    /// The sequence and the next position, if it numbers its results anew. Otherwise they have the
    /// positions of the items that they were made of.
    pub numbering: Option<(u16, u64)>,
    pub epoch: u32,
}

#[derive(Archive, Serialize, Deserialize)]
pub(crate) struct Assignment {
    pub task: u64,
    /// The leader's build, if closures are named that only that build has.
    pub build: Option<String>,
    pub incoming: Incoming,
    pub outgoing: Outgoing,
    pub timeout: Option<Duration>,
    pub checkpoint_every: Option<u64>,
    pub recycle_after: Option<u64>,
    pub recycle_above: Option<u64>,
    /// Whether the leader saves the items that panic or time out.
    pub saves_failures: bool,
    /// For a source: how many items to skip.
    pub skipped: u64,
}

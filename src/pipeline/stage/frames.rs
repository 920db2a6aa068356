//! The numbers in the frames of a graph, and in its workers' running-job records.
//! `docs/protocol.md` has the layouts.

use std::time::Duration;

use ringleader_shm::frame::Header;

use crate::protocol::completions::CallId;
use crate::protocol::kind;

/// The bits of a header's `depth`.
pub(crate) mod mark {
    pub(crate) use crate::protocol::frames::ATTENTION;

    /// The envelope's last attachments are tags with its parts and its notes.
    pub const TAGGED: u8 = 1 << 1;
    /// The journal entries up to this one count. A death discards those that follow.
    pub const COMMIT: u8 = 1 << 2;
    /// It is the last entry for its input, the last value of a checkpoint, or the last of a batch.
    pub const LAST: u8 = 1 << 3;
    /// The task was called.
    pub const CALLED: u8 = 1 << 4;
    /// The task or the job has failed.
    pub const FAILED: u8 = 1 << 5;
    /// A replay would not do the same again, so a checkpoint follows.
    pub const UNREPEATABLE: u8 = 1 << 6;
    /// The job has a timeout.
    pub const TIMED: u8 = 1 << 7;
}

/// The `flags` of a `STAGE` frame. The comments name its `call` and its `task`.
pub(crate) mod command {
    /// Either way: how many envelopes of a lane have been taken, and that lane's number.
    pub const CREDIT: u16 = 0;

    /// To a worker: run a job between two items. Its number, and its task.
    pub const APPLY: u16 = 1;
    /// To a replacement: run again a job that was applied. Nothing, and its task.
    pub const REAPPLY: u16 = 2;
    /// To a replacement: a value of a checkpoint. Nothing, and its key.
    pub const RESTORE: u16 = 3;
    /// To a replacement: an item to run again. The state's epoch at that time.
    pub const REPLAY: u16 = 4;
    /// To a stage: it may begin. To a source: the same, with its job's arguments.
    pub const BEGIN: u16 = 5;
    /// To a stage: no more items will come. To a source: stop.
    pub const CLOSE: u16 = 6;
    /// To a source: answers a `SYNC`.
    pub const SYNCED: u16 = 7;
    /// To a worker: the graph is over.
    pub const DISMISS: u16 = 8;

    /// To the leader: a job's result. Its number.
    pub const APPLIED: u16 = 9;
    /// To the leader: a value of a checkpoint. Nothing, and its key.
    pub const CHECKPOINT: u16 = 10;
    /// To the leader: a `Sample` of the task's time.
    pub const SAMPLE: u16 = 11;
    /// To the leader: from some number on, a lane's envelopes go to this worker, or to none. The
    /// worker, and the lane with that number.
    pub const REDIRECT: u16 = 12;
    /// To the leader: whether it holds back too many envelopes for an earlier one.
    pub const CONGESTED: u16 = 13;
    /// To the leader: a source asks whether it may go on.
    pub const SYNC: u16 = 14;
    /// To the leader: there are entries to read.
    pub const ANNOUNCE: u16 = 15;
    /// To the leader: its replay is over.
    pub const BEGUN: u16 = 16;
    /// To the leader: it is being recycled, and has sent its last entry.
    pub const RETIRED: u16 = 17;
    /// To the leader: a source has sent its last item.
    pub const ENDED: u16 = 18;

    /// To the leader: the error of an item that is to be saved. Nothing, and its first envelope. Back
    /// to the worker: the error as it is to be sent on.
    pub const SAVE: u16 = 19;
}

#[inline]
pub(crate) fn stage_header(command: u16, marks: u8, call: u64, task: u64) -> Header {
    Header { kind: kind::STAGE, flags: command, depth: marks, call, task }
}

/// What the error of a graph begins with whose replay has gone wrong.
pub(crate) const NOT_RESTORED: &str =
    "cannot restore the stage's state, because what had worked has failed in the replay";

/// The same for a checkpoint.
pub(crate) const NOT_SAVED: &str = "cannot save its state";

/// For as long as the leader finds new journal entries, it looks again after this long. So a worker asks it to
/// read only the first after a pause.
pub(crate) const LOOK_EVERY: Duration = Duration::from_millis(100);

/// Stands for no lane.
pub(crate) const NO_LANE: u16 = u16::MAX;

/// An envelope's lane, by its place among those of one worker, and its number in that lane.
/// Numbers wrap around.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct EnvelopeId {
    pub lane: u16,
    pub number: u32,
}

/// Neighbouring envelopes of one lane, in one word: the first one's id, and above it how many follow.
#[derive(Clone, Copy)]
pub(crate) struct EnvelopeRange(pub u64);

impl EnvelopeRange {
    pub fn all_of(ids: &[EnvelopeId]) -> impl Iterator<Item = Self> {
        ids.chunk_by(|a, b| a.lane == b.lane && a.number.wrapping_add(1) == b.number)
            .flat_map(|run| run.chunks(1 << 16))
            .map(|run| Self((run.len() as u64 - 1) << 48 | run[0].to_word()))
    }

    pub fn ids(self) -> impl Iterator<Item = EnvelopeId> {
        let mut id = EnvelopeId::from_word(self.0);
        (0..1 + (self.0 >> 48)).map(move |_| id.advance())
    }
}

impl EnvelopeId {
    /// Returns it, and becomes the next one in its lane.
    #[inline(always)]
    pub fn advance(&mut self) -> Self {
        std::mem::replace(self, Self { number: self.number.wrapping_add(1), ..*self })
    }

    /// For the entries of a source, which are made of nothing.
    pub const NONE: Self = Self { lane: NO_LANE, number: 0 };

    #[inline]
    pub fn to_word(self) -> u64 {
        u64::from(self.lane) << 32 | u64::from(self.number)
    }

    #[inline]
    pub fn from_word(word: u64) -> Self {
        Self { lane: (word >> 32) as u16, number: word as u32 }
    }
}

/// Whether a number that wraps around is ahead of another.
#[inline]
pub(crate) fn is_after(number: u32, other: u32) -> bool {
    number.wrapping_sub(other) as i32 > 0
}

/// What a worker's running-job record says that it is doing.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Activity {
    /// It works on this envelope, and on any that were joined or batched with it.
    Item(EnvelopeId),
    /// It runs the applied job of this number.
    Job(u32),
    /// It runs an item again, so many steps into a replay.
    Replay(u32),
    /// It takes another step of a replay, which has no timeout.
    Restore,
    /// It writes a checkpoint.
    Save,
}

impl Activity {
    #[inline]
    pub fn to_call(self) -> CallId {
        let (tag, word) = match self {
            Self::Item(id) => (1, id.to_word()),
            Self::Job(number) => (2, number.into()),
            Self::Replay(step) => (3, step.into()),
            Self::Restore => (4, 0),
            Self::Save => (5, 0),
        };
        CallId(CallId::ANY_ITEM.0 | tag << 48 | word)
    }

    pub fn of(call: CallId) -> Option<Self> {
        match (call.0 >> 48) as u8 {
            _ if !call.is_item() => None,
            1 => Some(Self::Item(EnvelopeId::from_word(call.0))),
            2 => Some(Self::Job(call.0 as u32)),
            3 => Some(Self::Replay(call.0 as u32)),
            4 => Some(Self::Restore),
            5 => Some(Self::Save),
            _ => None,
        }
    }
}

/// The time of one call of a stage's task. Quick calls are not all timed.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Sample {
    pub nanos: u64,
    /// How many calls it stands for.
    pub calls: u8,
    /// How long those are reckoned to have taken.
    pub busy_nanos: u64,
}

impl Sample {
    pub fn to_header(self, marks: u8) -> Header {
        let rest = self.busy_nanos << 8 | u64::from(self.calls);
        stage_header(command::SAMPLE, marks, self.nanos, rest)
    }

    pub fn of(header: &Header) -> Self {
        Self { nanos: header.call, calls: header.task as u8, busy_nanos: header.task >> 8 }
    }
}

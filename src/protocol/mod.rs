//! What frames and greetings mean. `docs/protocol.md` describes both.

mod card;
pub(crate) mod failure;
pub(crate) mod greeting;
pub(crate) mod identity;
mod label;
mod moment;

pub(crate) use card::{Card, ClusterId, Post};
pub(crate) use label::{Label, ObjectId, Role};
pub(crate) use moment::{Moment, Step};

/// Changes with the layout or meaning of anything that two processes share.
pub(crate) const VERSION: u32 = 2;

/// The values of a header's `kind`.
pub(crate) mod kind {
    pub use ringleader_shm::link::kind::{
        DRAIN, ENDED, FINDINGS, INSPECT, LINKED, PROPOSAL, RELEASE,
    };

    /// Runs a task.
    pub const JOB: u8 = 1;
    /// Ends the worker, after the jobs before it.
    pub const STOP: u8 = 2;
    /// Answers a job with its result.
    pub const VALUE: u8 = 3;
    /// Answers a job with an error.
    pub const FAILURE: u8 = 4;
    /// Answers a job that never started, and never will.
    pub const RETURNED: u8 = 5;
    /// Asks for a job back.
    pub const REVOKE: u8 = 6;
    /// A reported job has started.
    pub const STARTED: u8 = 7;
    /// A reported job has emitted a value, whose type is in the header's `task`.
    pub const EVENT: u8 = 8;
    /// The worker wants to be replaced.
    pub const RETIRING: u8 = 9;
    /// For the object in the header's `task`, with a [verb](super::verb) in its `flags`.
    pub const MESSAGE: u8 = 10;
    /// A message that gets exactly one answer.
    pub const QUESTION: u8 = 11;
    /// Answers a question, with a [code](super::code) in its `flags` and a number in its `task`.
    pub const ANSWER: u8 = 12;
    /// Only wakes the peer, to read what came before.
    pub const NUDGE: u8 = 13;
    /// Concerns members and links, with a [topic](super::topic) in its `flags`.
    pub const NOTICE: u8 = 14;
    /// An event of `tracing` from the worker in the header's `task`, on its way up through the calls.
    pub const LOG: u8 = 22;
    /// A [moment](super::Moment) for the leader's timeline.
    pub const MOMENT: u8 = 23;
}

/// What a notice is about. On the way to the leader its `task` is the member that it is for, and
/// on the way from the leader it is the member that it came from.
pub(crate) mod topic {
    /// Changes of the membership.
    pub const NEWS: u8 = 1;
    /// The links between the two cannot be used, and why.
    pub const SEVERANCE: u8 = 2;
    /// Asks the leader to kill that member, and says why.
    pub const KILL: u8 = 3;
}

/// What a message or a question wants of an object.
pub(crate) mod verb {
    /// The asker no longer waits for the answer to the question of this number.
    pub const WITHDRAW: u8 = 0;
    /// Answers when a reference has its outcome, or a channel has an item or has ended.
    pub const AWAIT: u8 = 1;
    /// Like `AWAIT`, with the value or a copy of the next item.
    pub const READ: u8 = 2;
    /// Gives a reference its value.
    pub const SET: u8 = 3;
    /// Gives a reference its error.
    pub const FAIL: u8 = 4;
    /// Makes a channel.
    pub const OPEN: u8 = 5;
    /// Like `READ`, and removes the item.
    pub const TAKE: u8 = 6;
    /// Returns what a retracted `TAKE` got. Its number is that answer's code.
    pub const PUT_BACK: u8 = 7;
    /// An item, which is answered when the channel has accepted it.
    pub const OFFER: u8 = 8;
    /// An item that the sender has credit for.
    pub const ITEM: u8 = 9;
    /// Gives a sender credit.
    pub const GRANT: u8 = 10;
    /// Asks a sender to give up its credit.
    pub const RECALL: u8 = 11;
    /// The sender has given up its credit.
    pub const YIELD: u8 = 12;
    /// The sender is gone.
    pub const DETACH: u8 = 13;
    pub const CLOSE: u8 = 14;
    pub const LENGTH: u8 = 15;
    /// An item of a pipeline, for a stage.
    pub const PARCEL: u8 = 16;
    /// A stage has room for this number of parcels more from the receiver.
    pub const RECEIPT: u8 = 17;
    /// A copy of a parcel that a stage has made, for the leader.
    pub const RECORD: u8 = 18;
    /// To a stage: the pipeline is over. From one: it is being recycled, and has sent its last record.
    pub const FINISH: u8 = 19;
    /// Withdraws a `TAKE`. A `PUT_BACK` follows, with an item or without.
    pub const RETRACT: u8 = 20;
    /// Like `SET`, unanswered, from the executor that has run the reference's job.
    pub const KEEP: u8 = 21;
    /// Says only that a reference exists, so that a retiring owner stays for it.
    pub const EXPECT: u8 = 22;
    /// Asks a process for its figures.
    pub const MEASURE: u8 = 23;
    /// Beside the verb of a question: answer `NOT_NOW` rather than wait.
    pub const AT_ONCE: u8 = 0x80;
}

/// How a question is answered.
pub(crate) mod code {
    pub const DONE: u8 = 0;
    /// The body is an error.
    pub const FAILED: u8 = 1;
    /// It would have to wait, or was withdrawn.
    pub const NOT_NOW: u8 = 2;
    /// The body is the error that a channel has ended with.
    pub const ENDED: u8 = 3;
    /// The asker must ask again.
    pub const AGAIN: u8 = 4;
}

/// The bits of a header's `flags`.
pub(crate) mod flag {
    /// On a job: note the time at which it starts.
    pub const TIMED: u8 = 1;
    /// On a job: send its start and its events.
    pub const REPORTED: u8 = 2;
    /// On a job: another worker would do as well, so a retiring one returns it.
    pub const MOVABLE: u8 = 4;
    /// On a job: it prepares the worker, and does not count towards its retirement.
    pub const SETUP: u8 = 8;
    /// On a job: its caller has many in flight, and cares more for their rate than for each one.
    pub const STREAMED: u8 = 16;
    /// On a job: nobody will read its value, so send an empty one.
    pub const UNWANTED: u8 = 32;
    /// On a job: its value goes to the reference whose token is its last attachment.
    pub const KEPT: u8 = 64;
    /// On a job: it lasts as long as a pipeline, and is not counted as work.
    pub const STANDING: u8 = 128;
    /// On a revocation: if the job has started, tell it to stop.
    pub const CANCEL: u8 = 1;
    /// On a returned job: the worker is retiring, and wants no more.
    pub const RETIRED: u8 = 1;
    /// Beside that: it retires because it has no free descriptor.
    pub const NO_DESCRIPTORS: u8 = 2;
}

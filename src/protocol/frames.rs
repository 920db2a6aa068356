//! The numbers in a frame's header.

/// Changes with the layout or meaning of anything that two processes share.
pub(crate) const VERSION: u32 = 2;
/// A worker returns [budgeted](flag::BUDGETED) jobs while so many bytes of their results are unread.
pub(crate) const RESULT_BUDGET: usize = 4 << 20;

/// In the `depth` of a pipeline's frame: the leader must act on it, though no thread may be waiting.
pub(crate) const ATTENTION: u8 = 1;

/// The values of a header's `kind`.
pub(crate) mod kind {
    pub use ringleader_shm::link::kind::{
        DRAIN, ENDED, LINK_OFFER, LINKED, RELEASE, STATUS_REPLY, STATUS_REQUEST,
    };

    /// Runs a task.
    pub const JOB: u8 = 1;
    /// Ends the worker, after the jobs before it.
    pub const STOP: u8 = 2;
    /// Answers a job with its result.
    pub const VALUE: u8 = 3;
    /// Answers a job with an error.
    pub const FAILURE: u8 = 4;
    /// Answers a job that never started, and never will. Its `flags` are a [reason](super::reason).
    pub const RETURNED: u8 = 5;
    /// Asks for a job back.
    pub const REVOKE: u8 = 6;
    /// A reported job has started.
    pub const STARTED: u8 = 7;
    /// A reported job has emitted a value, whose type is in the header's `task`.
    pub const EVENT: u8 = 8;
    /// The worker wants to be replaced.
    pub const RETIRING: u8 = 9;
    /// For the object in the header's `task`, with an [opcode](super::opcode) in its `flags`.
    pub const MESSAGE: u8 = 10;
    /// A message that gets exactly one response.
    pub const REQUEST: u8 = 11;
    /// Answers a request, with a [code](super::code) in its `flags` and a number in its `task`.
    pub const RESPONSE: u8 = 12;
    /// Says nothing. It wakes the peer to read what came before, or answers a ping.
    pub const NOTIFY: u8 = 13;
    /// Concerns members and links, with a [subject](super::subject) in its `flags`.
    pub const CONTROL: u8 = 14;
    /// An event of `tracing` from the worker in the header's `task`, on its way up through the calls.
    pub const LOG: u8 = 22;
    /// An event for the leader's timeline.
    pub const TRACE: u8 = 23;
    /// Asks for a sign of life.
    pub const PING: u8 = 24;
    /// Looks for a cycle of waiting tasks.
    pub const PROBE: u8 = 25;
    /// In the jobs lane: the caller has read as many bytes of budgeted results as `call` says.
    pub const BUDGET: u8 = 26;
    /// An item of a pipeline, for a stage.
    pub const ENVELOPE: u8 = 27;
    /// For the leader: what a stage has taken, and a copy of an envelope that it has made of that.
    pub const JOURNAL: u8 = 28;
    /// Anything else that concerns a pipeline, with a command in its `flags`.
    pub const STAGE: u8 = 29;
    /// A movable job has started, and waits without its thread.
    pub const SUSPENDED: u8 = 30;
    /// An item that a streaming job has yielded. The header's `task` is its weight.
    pub const YIELDED: u8 = 31;
    /// The caller has read items of a streaming job, of the weight in the header's `task`.
    pub const READ: u8 = 32;
    /// In the jobs lane, ahead of the job `call`: the calls that it descends from.
    pub const ANCESTORS: u8 = 33;
}

/// What a control message is about. On the way to the leader its `task` is the member that it is
/// for, and on the way from the leader it is the member that it came from.
pub(crate) mod subject {
    /// Changes of the membership.
    pub const MEMBERSHIP: u16 = 1;
    /// The links between the two cannot be used, and why.
    pub const DISCONNECT: u16 = 2;
    /// Asks the leader to kill that member, and says why.
    pub const KILL: u16 = 3;
}

/// What a message or a request wants of an object.
pub(crate) mod opcode {
    /// The requester no longer waits for the response to the request of this number.
    pub const WITHDRAW: u16 = 0;
    /// Responds when a reference has its outcome, or a channel has an item or has ended.
    pub const AWAIT: u16 = 1;
    /// Like `AWAIT`, with the value or a copy of the next item.
    pub const READ: u16 = 2;
    /// Gives a reference its value.
    pub const SET: u16 = 3;
    /// Gives a reference its error.
    pub const FAIL: u16 = 4;
    /// Makes a channel or a topic.
    pub const OPEN: u16 = 5;
    /// Like `READ`, and removes the item.
    pub const TAKE: u16 = 6;
    /// Returns what a retracted `TAKE` got. Its number is that response's code.
    pub const PUT_BACK: u16 = 7;
    /// An item, which gets its response when the channel has accepted it.
    pub const OFFER: u16 = 8;
    /// An item that the sender has credit for.
    pub const ITEM: u16 = 9;
    /// Gives a sender credit.
    pub const GRANT: u16 = 10;
    /// Asks a sender to give up its credit.
    pub const RECALL: u16 = 11;
    /// The sender has given up its credit.
    pub const YIELD: u16 = 12;
    /// The sender, or the subscription, is gone.
    pub const DETACH: u16 = 13;
    pub const CLOSE: u16 = 14;
    pub const LENGTH: u16 = 15;
    /// Makes a subscription to a topic. Its body, like those of the next two and of a topic's `DETACH`,
    /// is the subscription's id and a number.
    pub const SUBSCRIBE: u16 = 16;
    /// The subscription wants only so many of the newest items.
    pub const KEEP: u16 = 17;
    /// It has had so many items since it began.
    pub const CONSUMED: u16 = 18;
    /// To a subscription: an item.
    pub const PUBLISHED: u16 = 19;
    /// Withdraws a `TAKE`. A `PUT_BACK` follows, with an item or without.
    pub const RETRACT: u16 = 20;
    /// Says only that a reference exists, so that a retiring owner stays for it.
    pub const EXPECT: u16 = 22;
    /// Asks a process for its metrics.
    pub const MEASURE: u16 = 23;
    /// To a receiver: copies of the channel's next items follow. The body is a cursor's position.
    pub const PREFETCH: u16 = 24;
    /// One such copy.
    pub const COPY: u16 = 25;
    /// The receiver has taken a copy, as the owner has asked to be told.
    pub const TAKEN: u16 = 26;
    /// To a subscription: it has been sent the newest item, and so many have been dropped for it.
    pub const CAUGHT_UP: u16 = 27;
    /// To a subscription: the topic is closed.
    pub const UNPUBLISHED: u16 = 28;
    /// Beside the opcode of a request: respond with `NOT_NOW` rather than wait.
    pub const AT_ONCE: u16 = 0x80;
}

/// How a request is answered.
pub(crate) mod code {
    pub const DONE: u16 = 0;
    /// The body is an error.
    pub const FAILED: u16 = 1;
    /// It would have to wait, or was withdrawn.
    pub const NOT_NOW: u16 = 2;
    /// The body is the error that a channel has ended with.
    pub const ENDED: u16 = 3;
    /// The requester must ask again.
    pub const AGAIN: u16 = 4;
}

/// Why a job is returned.
pub(crate) mod reason {
    pub const REVOKED: u16 = 0;
    /// The worker is retiring, and wants no more.
    pub const RETIRED: u16 = 1;
    /// It retires because it has no free descriptor.
    pub const NO_DESCRIPTORS: u16 = 2;
    /// Too many bytes of budgeted results are unread.
    pub const OVER_BUDGET: u16 = 3;
}

/// The bits of a header's `flags`.
pub(crate) mod flag {
    /// On a job: record the time at which it starts.
    pub const TIMED: u16 = 1;
    /// On a job: send its start and its events.
    pub const REPORTED: u16 = 1 << 1;
    /// On a job: another worker would do as well, so a retiring one returns it.
    pub const MOVABLE: u16 = 1 << 2;
    /// On a job: it prepares the worker, and does not count towards its retirement.
    pub const SETUP: u16 = 1 << 3;
    /// On a job: its caller has many in flight, and cares more for their rate than for each one.
    pub const STREAMED: u16 = 1 << 4;
    /// On a job: nobody will read its value, so send an empty one.
    pub const UNWANTED: u16 = 1 << 5;
    /// On a job: its value goes to the reference whose token is its last attachment.
    pub const KEPT: u16 = 1 << 6;
    /// On a job: it lasts as long as a pipeline, and is not counted as work.
    pub const STAGE: u16 = 1 << 7;
    /// On a job: the thread that has sent it is blocked until it ends.
    pub const BLOCKING: u16 = 1 << 8;
    /// On a job: if it fails, its caller may try it again.
    pub const RETRIED: u16 = 1 << 9;
    /// On a job: it is returned while too many bytes of such jobs' results are unread. On its value:
    /// the header's `task` says how many it adds.
    pub const BUDGETED: u16 = 1 << 10;
    /// On a job: it may become a future, or use an actor, so only the first thread takes it.
    pub const PINNED: u16 = 1 << 11;
    /// On a job, and never sent: it has become a future, which will answer it.
    pub const DETACHED: u16 = 1 << 12;
    /// On a job: a method of an actor has made it, or a job that one has made.
    pub const FOR_ACTOR: u16 = 1 << 13;
    /// On a job: its caller keeps it, to save it if it fails.
    pub const SAVED: u16 = 1 << 14;
    /// On a job: it stands for several of its task, whose arguments and log are attached.
    pub const BATCH: u16 = 1 << 15;
    /// On a yielded item: the body is an error.
    pub const FAILED: u16 = 1;
    /// On a failure: the body is only the text of the error that the task has returned.
    pub const TEXT: u16 = 1;
    /// On a revocation: if the job has started, tell it to stop.
    pub const CANCEL: u16 = 1;
}

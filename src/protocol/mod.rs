//! What frames and greetings mean. `docs/protocol.md` describes both.

pub(crate) mod failure;
pub(crate) mod greeting;
pub(crate) mod identity;

/// Changes with the layout or meaning of anything that two processes share.
pub(crate) const VERSION: u32 = 1;

/// The values of a header's `kind`.
pub(crate) mod kind {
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
    /// On a revocation: if the job has started, tell it to stop.
    pub const CANCEL: u8 = 1;
}

//! What frames mean, and the state machines that react to them. `docs/protocol.md` has the layouts.
//!
//! Nothing here reads a ring or a clock. A state machine is told what has arrived and what time it
//! is, and says what must be sent. So the tests can run several against each other in virtual time.

pub(crate) mod admission;
pub(crate) mod ancestry;
pub(crate) mod call;
mod call_table;
pub(crate) mod calls;
pub(crate) mod channel;
pub(crate) mod compatibility;
pub(crate) mod completions;
pub(crate) mod failure;
pub(crate) mod forking;
pub(crate) mod frames;
pub(crate) mod handshake;
pub(crate) mod job_queue;
mod label;
mod member;
pub(crate) mod membership;
pub(crate) mod message;
pub(crate) mod placement;
pub(crate) mod probes;
pub(crate) mod reference;
pub(crate) mod saved_job;
mod time_limits;
pub(crate) mod topic;
mod trace_event;
mod window;

pub(crate) use frames::{RESULT_BUDGET, code, flag, kind, opcode, reason, subject};
pub(crate) use label::{Label, ObjectId, Role};
pub(crate) use member::{ClusterId, MemberInfo, Selection, WorkerSlot};
pub(crate) use trace_event::{Step, TraceEvent};
pub(crate) use window::MAX_WINDOW;

#[cfg(test)]
mod tests;

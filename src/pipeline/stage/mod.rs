//! What the workers of a graph do, and the frames that they exchange.
//!
//! Each worker of a stage has a *lane* to each worker of the next stage: a numbered sequence of
//! *envelopes*, which outlives the processes at its ends. The receiver gives *credit* as it takes
//! them, and the sender waits when too many are out.
//!
//! Before a worker sends an envelope, it leaves a copy in its ring to the leader, which wakes
//! nobody. This *journal entry* also names the envelope that it was made of. The leader therefore
//! has every envelope that no worker has finished, and can send it again whoever dies.

// What travels.
pub(crate) mod assignment;
pub(super) mod envelope;
pub(super) mod frames;
pub(super) mod position;

// The two ends of lanes, with no I/O. The leader has them too, for a graph's inputs and outputs.
pub(super) mod intake;
pub(super) mod router;

// A worker's parts. Each uses only those before it.
mod neighbours;
mod pacing;

mod forwarder;

mod calling;
mod sampling;

mod runner;
mod source;

mod serving;

pub(super) use serving::run_stage;

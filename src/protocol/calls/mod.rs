//! The calls that this process has made to one peer, as a state machine.
//!
//! `state` opens and ends calls. `stopping` takes them back, stops them, and enforces their limits.

mod state;
mod stopping;

pub(crate) use state::{Calls, Transmit};
pub(crate) use stopping::Status;

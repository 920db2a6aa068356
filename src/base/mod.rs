//! Ids, errors, logging, and the small tools that every other folder uses.

pub(crate) mod artifact;
pub(crate) mod build;
pub(crate) mod cpu;
pub(crate) mod error;
pub(crate) mod event_queue;
pub(crate) mod figures;
pub(crate) mod hash;
pub(crate) mod heap;
mod id;
pub(crate) mod latency;
pub(crate) mod linked;
pub(crate) mod log;
pub(crate) mod slot_queue;
pub(crate) mod topology;
pub(crate) mod waiters;

pub use error::{Error, ErrorKind, Result};
pub(crate) use error::{cannot, shut_down};
pub use id::WorkerId;

//! Starts worker processes, from both sides: the leader's and the worker's.

pub(crate) mod boot;
mod command;
mod handshake;
mod pipes;
pub mod readiness;
mod settings;
mod site;

pub(crate) use command::Command;
pub(crate) use handshake::{Launched, launch};
pub use pipes::OutputStream;
pub(crate) use pipes::Pipes;
pub(crate) use settings::WorkerSettings;
pub(crate) use site::{End, Hook, LOCAL, Life, Patience, Site, Venue};

/// The most workers that a cluster has at once.
pub(crate) const MAX_WORKERS: usize = 4096;

//! Starts worker processes, from both sides: the leader's and the worker's.

mod boot;
mod command;
pub mod entry;
mod handshake;
mod pipes;
mod settings;

pub(crate) use command::Command;
pub(crate) use handshake::{Launched, launch};
pub use pipes::OutputStream;
pub(crate) use pipes::Pipes;
pub(crate) use settings::WorkerSettings;

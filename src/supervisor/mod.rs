//! Starts, watches and replaces worker processes. `restart_policy` decides about replacement, with no
//! processes and no clock of its own; [`Supervisor`] carries its decisions out.

mod command;
mod folder;
mod logs;
mod pipes;
mod poller;
mod prefix;
mod restart_policy;

mod host;
mod output;

mod fork_server;
mod handshake;

mod child;

mod state;

// What a supervisor does. Each uses only those before it.
mod hosts;
mod worker_table;

mod saving;
mod standbys;

mod spawning;

mod leaving;
mod local;

mod watching;

pub(crate) use command::Command;
pub(crate) use folder::Folder;
pub(crate) use fork_server::ForkingHost;
pub(crate) use host::{ConnectedHost, WorkerHost};
#[cfg(feature = "bridge")]
pub(crate) use host::{End, Hook, LOCAL, LaunchLimit, ProcessHandle};
#[cfg(feature = "bridge")]
pub(crate) use hosts::{in_parallel, reach_all};
pub(crate) use logs::subscriber;
pub(crate) use output::Destination;
pub use output::OutputLine;
pub use pipes::OutputStream;
#[cfg(feature = "bridge")]
pub(crate) use state::MAX_WORKERS;
pub use state::Membership;
pub(crate) use state::{Plan, Role, Standbys, Supervisor};
pub(crate) use worker_table::WorkerRow;

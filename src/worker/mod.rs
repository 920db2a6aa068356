//! A worker process: how it starts, the threads that run its jobs, and how it leaves.

mod exit_timer;
pub(crate) mod fork_server;
pub(crate) mod forwarding;
pub mod readiness;

mod settings;
mod threads;
mod turn;

pub(crate) mod boot;
#[cfg(feature = "bridge")]
pub(crate) mod shared;

pub(crate) use settings::WorkerSettings;
pub(crate) use threads::Executor;

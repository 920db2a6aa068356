//! The bridges of `ringleader`: they relay frames between rings and TCP, and know nothing of tasks.
//!
//! This crate is released in step with `ringleader` and has no stable API of its own.
//! A leader's own bridge is the [`hub`] of its cluster. Each other host has a [`server`], with one
//! session for that cluster. Both run a `relay`.
//!
//! Each module uses only those before it: `error`, `log` → `key`, `host_info` → `store` →
//! `artifact_cache` → [`exit_socket`] → `message` → `wire` → `handshake` → [`launch`], `relay` →
//! [`server`], [`hub`].

#![cfg(target_os = "linux")]
#![forbid(unsafe_code)]

mod error;
mod log;

mod host_info;
mod key;

mod store;

mod artifact_cache;

pub mod exit_socket;

mod message;

mod wire;

mod handshake;

pub mod launch;

mod relay;

pub mod hub;
pub mod server;

#[cfg(feature = "_fuzzing")]
#[doc(hidden)]
pub mod fuzzing;

pub use artifact_cache::ArtifactCache;
pub use error::{Error, Kind, Result};
pub use host_info::HostInfo;
pub use key::Key;
pub use message::SpawnSpec;
pub use store::Store;

/// Changes with anything that two bridges send each other.
const VERSION: u32 = 2;

//! The transport under `ringleader`: rings, doorbells and the shared heap.
//!
//! This crate is released in step with `ringleader` and has no stable API of its own.
//! Each module uses only those before it:
//! `error`, [`crash`] → [`sys`] → `modelled` → `sync` → `changes`, `lock`, `optional_box` → [`ring`] →
//! [`doorbell`] → `parker`, `watchers`, `poll_delay`, `contention` → [`wait`] → [`liveness`] →
//! [`heap`] → [`frame`] → [`link`].
//!
//! Every acquire or release ordering carries a label in square brackets, which its partner shares.

#[cfg(not(all(
    target_os = "linux",
    target_endian = "little",
    any(target_arch = "x86_64", target_arch = "aarch64")
)))]
compile_error!("ringleader runs only on Linux, on x86-64 or aarch64");

#[cfg(target_os = "linux")]
mod changes;
#[cfg(target_os = "linux")]
mod contention;
#[cfg(target_os = "linux")]
mod error;
#[cfg(target_os = "linux")]
mod lock;
#[cfg(target_os = "linux")]
mod optional_box;
#[cfg(target_os = "linux")]
mod parker;
#[cfg(target_os = "linux")]
mod poll_delay;
#[cfg(target_os = "linux")]
mod sync;
#[cfg(target_os = "linux")]
mod watchers;

#[cfg(target_os = "linux")]
pub mod crash;
#[cfg(target_os = "linux")]
pub mod doorbell;
#[cfg(target_os = "linux")]
pub mod frame;
#[cfg(target_os = "linux")]
pub mod heap;
#[cfg(target_os = "linux")]
pub mod link;
#[cfg(target_os = "linux")]
pub mod liveness;
#[cfg(loom)]
pub mod modelled;
#[cfg(target_os = "linux")]
pub mod ring;
#[cfg(target_os = "linux")]
pub mod sys;
#[cfg(target_os = "linux")]
pub mod wait;

#[cfg(target_os = "linux")]
pub use {
    changes::Changes,
    error::{Error, Result, explain},
    lock::{Lock, LockGuard},
    optional_box::OptionalBox,
    parker::Parker,
    sync::{Atomics, lock, prefetch_all},
    watchers::Watchers,
};

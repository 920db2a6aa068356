//! The transport under `ringleader`: rings, doorbells and the shared heap.
//!
//! This crate is released in step with `ringleader` and has no stable API of its own.
//! Each module uses only those before it:
//! `error`, [`crash`] → [`sys`] → `modelled` → `sync` → `quick_lock`, `changes`, `seldom` → [`ring`] → [`doorbell`] →
//! `alarm`, `watchers`, `cadence`, `contention` → [`wait`] → [`roster`] → [`heap`] → [`frame`] → [`link`].
//!
//! Every acquire or release ordering carries a label in square brackets, which its partner shares.

#[cfg(not(all(
    target_os = "linux",
    target_endian = "little",
    any(target_arch = "x86_64", target_arch = "aarch64")
)))]
compile_error!("ringleader runs only on Linux, on x86-64 or aarch64");

#[cfg(target_os = "linux")]
mod alarm;
#[cfg(target_os = "linux")]
mod cadence;
#[cfg(target_os = "linux")]
mod changes;
#[cfg(target_os = "linux")]
mod contention;
#[cfg(target_os = "linux")]
mod error;
#[cfg(target_os = "linux")]
mod quick_lock;
#[cfg(target_os = "linux")]
mod seldom;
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
#[cfg(loom)]
pub mod modelled;
#[cfg(target_os = "linux")]
pub mod ring;
#[cfg(target_os = "linux")]
pub mod roster;
#[cfg(target_os = "linux")]
pub mod sys;
#[cfg(target_os = "linux")]
pub mod wait;

#[cfg(target_os = "linux")]
pub use {
    alarm::Alarm,
    changes::Changes,
    error::{Error, Result, explain},
    quick_lock::{QuickGuard, QuickLock},
    seldom::Seldom,
    sync::{Atomics, lock},
    watchers::Watchers,
};

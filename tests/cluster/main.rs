//! The library through its public API, with real processes.

#[path = "../support/mod.rs"]
mod support;

mod common;

mod asynchronous;
mod buffers;
mod calls;
mod costs;
mod deaths;
mod errors;
mod events;
mod launching;
mod maps;
mod membership;
mod memory;
mod output;
mod pools;
mod state;
mod stopping;
mod values;

ringleader::init_tests!();

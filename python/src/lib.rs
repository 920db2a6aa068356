//! The extension module `ringleader._native`. It joins Python to the library, which does all
//! supervision, scheduling and transport. `ringleader/_native.pyi` describes it for Python.
//!
//! No thread of the library ever takes the GIL, but for a worker's main thread. What the others have
//! for Python waits in a queue that a Python thread reads, so that the interpreter can exit at any time.

mod actor;
mod block;
mod call;
mod errors;
mod from_rust;
mod function;
mod hosts;
mod options;
mod output;
mod parcel;
mod pool;
mod reply;
mod startup;
mod tasks;
mod waiting;
mod worker;

#[pyo3::pymodule(gil_used = true)]
mod _native {
    #[pymodule_export]
    use crate::{
        actor::Actor,
        block::{Block, find_shared},
        call::{Call, Collector, take_results},
        function::Function,
        hosts::Hosts,
        options::Options,
        output::{Output, note_output, send_log},
        pool::Pool,
        startup::serve,
        worker::is_caller_leader,
    };

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}

//! Tasks, and the jobs that call them.

pub mod actors;
pub mod checks;
pub(crate) mod closure;
pub(crate) mod current;
pub(crate) mod events;
pub mod glue;
pub(crate) mod items;
mod job;
pub(crate) mod keys;
mod options;
pub(crate) mod origin;
pub mod registry;
pub mod results;
pub mod state;
mod streaming;

pub use job::Job;
pub(crate) use job::{Decode, EncodedJob};
pub(crate) use options::{Options, RareOptions};
pub use registry::Task;
pub use streaming::StreamingJob;

//! Tasks, and the jobs that call them.

pub(crate) mod current;
pub(crate) mod events;
pub mod glue;
mod job;
mod options;
pub(crate) mod origin;
pub mod registry;
pub mod state;

pub use job::Job;
pub(crate) use job::{Decode, EncodedJob};
pub(crate) use options::{Options, RareOptions};
pub use registry::Task;

//! Tasks, and the jobs that call them.

pub mod glue;
mod job;
mod options;
pub(crate) mod origin;
pub mod registry;
pub mod state;

pub use job::Job;
pub(crate) use job::{Decode, Request};
pub(crate) use options::{Options, Retry};
pub use registry::Task;

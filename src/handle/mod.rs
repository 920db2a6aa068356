//! What users hold: a worker, and the results of jobs.

mod pending;
pub(crate) mod verbs;
mod view;
mod worker;

pub use pending::Pending;
pub(crate) use pending::{Claim, Finished};
pub use verbs::Full;
pub use view::View;
pub use worker::Worker;

//! What users hold: a worker, and the results of jobs.

pub(crate) mod archived;
mod call;
mod pending;
pub(crate) mod verbs;
mod view;
mod worker;

pub use archived::ArchivedHandle;
pub(crate) use call::Call;
pub use pending::Pending;
pub(crate) use pending::{Claim, Finished};
pub use verbs::Full;
pub use view::View;
pub use worker::Worker;

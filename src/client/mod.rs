//! What users hold: workers, pools, results, references, channels, actors and streams.

pub(crate) mod archived;
mod view;

mod pending;

mod verbs;

mod call_future;
mod waiting;

mod worker;

pub(crate) mod pool;

mod address;

pub(crate) mod channel;
mod context;
mod remote;

pub mod actor;
mod select;

pub mod stream;

pub use archived::ArchivedHandle;
pub use context::Context;
pub use pending::Pending;
pub use pool::Pool;
pub use remote::Remote;
pub use select::{Select, Selectable};
pub use verbs::Full;
pub use view::View;
pub use worker::Worker;

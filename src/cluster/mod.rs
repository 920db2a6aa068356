//! A group of worker processes, owned by the process that started them.

mod defaults;
mod handle;

mod exit;

mod builder;

#[cfg(feature = "bridge")]
mod connecting;

mod replay;

pub use builder::ClusterBuilder;
pub use handle::{Cluster, Removal};
pub use replay::replay;
pub(crate) use replay::replay_if_asked;

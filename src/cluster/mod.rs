//! A group of worker processes, owned by the process that started them.

mod defaults;
mod handle;

mod exit;

mod builder;

#[cfg(feature = "bridge")]
mod connecting;

pub use builder::ClusterBuilder;
pub use handle::{Cluster, Removal};

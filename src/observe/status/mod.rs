//! What a cluster is doing: the figures that `ringleader top` shows.
//!
//! ```
//! # fn main() -> ringleader::Result<()> {
//! # ringleader::init();
//! let cluster = ringleader::Cluster::builder().workers(2).start()?;
//! for worker in cluster.status().workers {
//!     println!("{}: {}, {} queued", worker.id, worker.state, worker.queued);
//! }
//! # Ok(()) }
//! ```

#[cfg(feature = "metrics")]
mod gauges;
#[cfg(feature = "status")]
pub(crate) mod page;
mod publisher;
mod sampler;

#[cfg(feature = "status")]
pub use page::named_clusters;
pub(crate) use publisher::Publisher;
pub(crate) use sampler::Sampler;

pub use crate::base::figures::{
    ChannelStatus, ClusterStatus, EdgeEnd, EdgeStatus, PipelineStatus, RecentFigures, StageStatus,
    WorkerState, WorkerStatus,
};

//! A group of workers that is used as one.

mod handle;

mod batch;
mod broadcast;
mod jobs;
mod range_part;

mod window;

mod stream;

mod map;

mod chunks;
mod range;
mod reduce;

pub(crate) use broadcast::Broadcast;
pub use handle::Pool;
pub use jobs::{IntoJob, Jobs};
pub use map::{Map, MapUnordered};
pub use range::MapRange;
pub use range_part::RangeIndex;
pub use stream::{MapStream, MapUnorderedStream};

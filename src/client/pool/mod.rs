//! A group of workers that is used as one.

mod handle;

mod broadcast;
mod window;

mod stream;

mod map;

mod reduce;

pub(crate) use broadcast::Broadcast;
pub use handle::Pool;
pub use map::{Map, MapUnordered};
pub use stream::{MapStream, MapUnorderedStream};
pub use window::IntoJob;

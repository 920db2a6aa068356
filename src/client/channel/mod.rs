//! The two ends of a bounded queue between any processes. `protocol::channel` has the queue.

mod end;
mod error;

mod receiver;
mod sender;

mod items;
mod making;

pub use error::SendError;
pub(crate) use error::write_item;
pub use items::Items;
pub use receiver::Receiver;
pub use sender::Sender;

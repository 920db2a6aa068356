//! The ends of channels and topics, between any processes. `protocol` has their owners' parts.

mod end;
mod error;

mod receiver;
mod sender;
mod subscription;

mod items;
mod making;
mod topic;

pub use error::SendError;
pub(crate) use error::write_item;
pub use items::Items;
pub use receiver::Receiver;
pub use sender::Sender;
pub use subscription::Subscription;
pub use topic::Topic;

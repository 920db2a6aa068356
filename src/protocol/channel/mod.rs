//! A channel, as its owner keeps it.
//!
//! In general each item is *offered* by its sender and *taken* by its receiver, with a request each.
//! Two cases need no request for each item:
//!
//! - While only the owner receives, senders get *credit* for a share of the free room.
//! - While only one other process on the owner's host receives, it is sent copies of the items in
//!   advance. That is a *prefetch*.

mod credit;
mod item;
mod unread;

mod queue;

pub(crate) use item::Item;
pub(crate) use queue::{Channel, closed};

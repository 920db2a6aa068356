//! Spreads jobs over workers. [`logic`] decides, with no processes and no clock of its own;
//! [`Dispatcher`] carries its decisions out.

mod conditions;
mod dispatcher;
mod logic;
mod member;
mod switchboard;
#[cfg(test)]
mod tests;
mod world;

pub(crate) use conditions::{Appetite, Mail, PoolRoom, Staffed, Tracked};
pub(crate) use dispatcher::Dispatcher;
pub(crate) use member::MAX_WINDOW;
pub(crate) use switchboard::{Address, Delivery, MailboxId};
pub(crate) use world::JobKey;

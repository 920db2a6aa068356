//! One link to one peer: what is sent over it, and what becomes of the frames that arrive.
//!
//! A connection knows nothing of other connections. What concerns the rest of the process comes out
//! of [`Locked::receive`], for the runtime's driver to act on.

mod calling;
mod channels;
mod wakeups;

mod items;
mod local;
mod receiving;
mod requests;
mod serving;
mod state;
mod streams;
mod subscriptions;

pub(crate) use calling::Refusal;
pub(crate) use channels::Credit;
pub(crate) use local::{Config, Local};
pub(crate) use receiving::ExitReport;
pub(crate) use serving::Taken;
pub(crate) use state::{Connection, Connections, Event, Locked, Reader, Watch};
pub(crate) use subscriptions::{Receipt, about};
pub(crate) use wakeups::{JobWaker, MAX_FUTURES, Wakeup, Wakeups};

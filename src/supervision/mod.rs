//! Watches over worker processes. [`keeper`] decides about replacement, with no processes and no
//! clock of its own; [`Supervisor`] carries its decisions out.

mod child;
mod keeper;
mod leaving;
mod local;
mod output;
mod poller;
mod prefix;
mod recruiting;
mod roll;
mod sites;
mod supervisor;

pub(crate) use output::Destination;
pub use output::OutputLine;
pub(crate) use roll::Place;
#[cfg(feature = "bridge")]
pub(crate) use sites::{in_parallel, reach_all};
pub use supervisor::Membership;
pub(crate) use supervisor::{Lodger, Plan, Role, Supervisor};

//! The two lanes of a link, and the options with which a record is sent in one.

use crate::doorbell::Urgency;

/// One of the two rings in each direction.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Lane {
    /// Read only as fast as jobs are run.
    Jobs,
    /// Can always be drained, so nothing in it waits behind a job.
    Control,
}

impl Lane {
    /// Both, by their numbers.
    pub const BOTH: [Self; 2] = [Self::Jobs, Self::Control];
}

/// How a record is sent.
#[derive(Clone, Copy)]
pub struct SendOptions {
    pub urgency: Urgency,
    /// What it adds to the sender's flow window.
    pub weight: usize,
}

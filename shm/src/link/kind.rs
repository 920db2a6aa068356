//! The kinds of frame that concern links themselves. A bridge acts on these, and relays all others.

/// The first frame from the end that accepted a link. It brings that end's bells.
pub const LINKED: u8 = 15;
/// The far end of a new link, as a [`LinkOffer`](super::LinkOffer).
pub const LINK_OFFER: u8 = 16;
/// The token whose label is the body may have only one reference left on this host. With no body,
/// any token may.
pub const RELEASE: u8 = 17;
/// Asks a bridge for the running jobs of the process that it stands for, once that has all earlier
/// frames. If `call` is not zero, that call is to get a kill order.
pub const STATUS_REQUEST: u8 = 18;
/// Answers `STATUS_REQUEST`. Its body is the [records](super::RunningJob::to_words).
pub const STATUS_REPLY: u8 = 19;
/// A bridge's last frame. Its `flags` are one of the four at the end of this file.
pub const ENDED: u8 = 20;
/// From a bridge: the sender's control ring is full, so [report](super::Link::report) what is read.
pub const DRAIN: u8 = 21;

/// On a status reply: the call has got its kill order.
pub const KILL_ORDERED: u16 = 1;
/// On a status reply: there were more records than fit in it.
pub const TRUNCATED: u16 = 2;

/// The process has ended. All that it sent has come, and its last records are in the status block.
pub const DIED: u16 = 0;
/// The process has dropped its end of the link.
pub const DROPPED: u16 = 1;
/// Its host cannot be reached.
pub const LOST: u16 = 2;
/// The process has written something that is no frame.
pub const GARBLED: u16 = 3;

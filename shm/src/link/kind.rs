//! The kinds of frame that concern links themselves. A bridge acts on these, and relays all others.

/// The first frame from the end that took up a link. It brings that end's bells.
pub const LINKED: u8 = 15;
/// The far end of a new link, as a [`Proposal`](super::Proposal).
pub const PROPOSAL: u8 = 16;
/// The token whose label is the body may have only one hold left on this host. With no body, any
/// token may.
pub const RELEASE: u8 = 17;
/// Asks a bridge for the notes of the process that it stands for, once that has all earlier frames.
/// If `call` is not zero, that call is to be condemned.
pub const INSPECT: u8 = 18;
/// Answers `INSPECT`, with the same `call`; `flags` is 1 if it was condemned. The notes are on the
/// bridge's board.
pub const FINDINGS: u8 = 19;
/// A bridge's last frame. Its `flags` are one of the four below.
pub const ENDED: u8 = 20;
/// From a bridge: the sender's express ring is full, so [report](super::Link::report) what is read.
pub const DRAIN: u8 = 21;

/// The process has ended. All that it sent has come, and its last notes are on the board.
pub const DIED: u8 = 0;
/// The process has dropped its end of the link.
pub const DROPPED: u8 = 1;
/// Its host cannot be reached.
pub const LOST: u8 = 2;
/// The process has written something that is no frame.
pub const GARBLED: u8 = 3;

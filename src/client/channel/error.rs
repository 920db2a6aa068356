//! An item that was not sent.

use std::fmt;

use ringleader_shm::frame::Payload;

use crate::base::{Error, ErrorKind, Result};
use crate::codec::Attachments;

/// Why an item did not go into a channel, a topic or a pipeline, and the item.
///
/// Its kind is `Closed`, `Full`, `TimedOut`, `WorkerDied` for a dead owner, or that of a failure to
/// encode. `?` turns it into an [`Error`].
pub struct SendError<T> {
    error: Error,
    item: Option<T>,
}

impl<T> SendError<T> {
    pub(crate) fn new(error: Error, item: Option<T>) -> Self {
        Self { error, item }
    }

    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.error.kind()
    }

    /// The item. Only one with a `BufferMut` can be missing: when the owner died or fell silent
    /// with it, or the buffer was still shared.
    pub fn into_item(self) -> Option<T> {
        self.item
    }
}

/// Writes an item into an empty payload. It is given back, unless it had to move there.
#[inline(always)]
pub(crate) fn write_item<T>(
    item: T,
    payload: &mut Payload,
    encode: impl FnOnce(&T, &mut Payload) -> Result<Attachments>,
) -> Result<Option<T>, SendError<T>> {
    let failed = |error: Error, item| SendError::new(error.during("cannot encode the item"), item);
    let attachments = match encode(&item, payload) {
        Ok(attachments) => attachments,
        Err(error) => return Err(failed(error, Some(item))),
    };
    let kept = Some(item).filter(|_| !attachments.has_moves());
    match attachments.commit(payload) {
        Ok(()) => Ok(kept),
        Err(error) => Err(failed(error, kept)),
    }
}

impl<T> From<SendError<T>> for Error {
    fn from(unsent: SendError<T>) -> Self {
        unsent.error
    }
}

impl<T> fmt::Display for SendError<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.error, f)
    }
}

impl<T> fmt::Debug for SendError<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.error, f)
    }
}

impl<T> std::error::Error for SendError<T> {}

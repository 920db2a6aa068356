//! What a leader asks of a fork server. Each request is one packet, and gets one with a number.

/// It comes with the new worker's socket, stdout and stderr. The answer is its process id, or the
/// negated `errno`.
pub(crate) const FORK: &[u8] = b"ringleader fork";
/// It is followed by the id of a worker that has ended. The answer is its wait status, or -1.
pub(crate) const REAP: &[u8] = b"ringleader reap";

pub(crate) fn number_in(bytes: &[u8]) -> Option<i32> {
    bytes.try_into().ok().map(i32::from_le_bytes)
}

//! An error as the body of a frame.

use ringleader_shm::frame::Payload;
use rkyv::with::Identity;

use crate::error::MAX_CAUSES;
use crate::{Error, ErrorKind, codec};

/// A kind, by its place in this list; a message; its causes; a backtrace.
type Wire = (u8, String, Vec<String>, Option<String>);

const KINDS: [ErrorKind; 5] = [
    ErrorKind::Invalid,
    ErrorKind::Failed,
    ErrorKind::Panicked,
    ErrorKind::TooLarge,
    ErrorKind::OutOfMemory,
];

fn code(error: &Error) -> u8 {
    KINDS.iter().position(|&kind| kind == error.kind()).unwrap_or(0) as u8
}

pub(crate) fn encode(error: &Error) -> Payload {
    let causes = error.causes().map(str::to_owned).collect();
    let wire = (code(error), error.message().into(), causes, error.backtrace().map(str::to_owned));
    codec::to_payload::<Wire>(wire).unwrap_or_else(|_| encode_short(error))
}

/// Only the start of the text, so that it needs no room in the heap.
pub(crate) fn encode_short(error: &Error) -> Payload {
    let text = error.to_string().chars().take(400).collect();
    codec::to_payload::<Wire>((code(error), text, Vec::new(), None)).unwrap_or_default()
}

#[cold]
pub(crate) fn decode(payload: &mut Payload) -> Error {
    match codec::decode_owned::<Wire, Identity>(payload) {
        Err(error) => error.during("cannot decode its error"),
        Ok((code, message, mut causes, backtrace)) => {
            causes.truncate(MAX_CAUSES);
            let kind = KINDS.get(usize::from(code)).copied().unwrap_or(ErrorKind::Invalid);
            Error::new(kind, message).with_causes(causes).with_backtrace(backtrace)
        }
    }
}

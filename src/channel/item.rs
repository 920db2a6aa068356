//! An item in a channel's queue.

use ringleader_shm::frame::{BodyWriter, Payload, SmallBody};

use crate::node::Outcome;
use crate::{Error, Result, Travels, codec};

pub(super) enum Item {
    /// It needs no allocation.
    Small {
        len: usize,
        chunks: SmallBody,
    },
    Any(Payload),
    /// A sender has died, and others are left.
    Obituary(Error),
}

impl Item {
    #[inline(always)]
    pub fn take_from(payload: &mut Payload) -> Self {
        match payload.small_body() {
            Some((len, chunks)) => Self::Small { len, chunks },
            None => Self::Any(std::mem::take(payload)),
        }
    }

    pub fn decode<T: Travels>(&mut self) -> Result<T> {
        match self {
            Self::Small { len, chunks } => decode_small(*len, chunks),
            Self::Any(payload) => codec::decode_owned(payload).map_err(undecodable),
            Self::Obituary(error) => Err(error.clone()),
        }
    }

    pub fn into_outcome(self) -> Outcome {
        match self {
            Self::Any(payload) => Ok(payload),
            other => other.share(),
        }
    }

    /// A copy, less any `BufferMut`.
    pub fn share(&self) -> Outcome {
        match self {
            Self::Small { len, chunks } => {
                let mut payload = Payload::default();
                BodyWriter::new(&mut payload).write(&bytemuck::cast_slice(chunks)[..*len]);
                Ok(payload)
            }
            Self::Any(payload) => Ok(payload.share()),
            Self::Obituary(error) => Err(error.clone()),
        }
    }
}

#[inline(always)]
pub(super) fn decode_small<T: Travels>(len: usize, body: &SmallBody) -> Result<T> {
    codec::decode_plain(&bytemuck::cast_slice(body)[..len]).map_err(undecodable)
}

#[cold]
pub(super) fn undecodable(error: Error) -> Error {
    error.during("cannot decode an item of the channel")
}

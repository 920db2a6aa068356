//! An item in a channel's queue.

use ringleader_shm::frame::{BodyWriter, Payload, SmallBody};

use crate::base::Error;
use crate::protocol::completions::Outcome;

pub(crate) enum Item {
    /// It needs no allocation.
    Small {
        len: usize,
        body: SmallBody,
    },
    Any(Payload),
    /// A sender has died, and others are left.
    Death(Error),
}

impl Item {
    #[inline(always)]
    pub fn take_from(payload: &mut Payload) -> Self {
        match payload.small_body() {
            Some((len, body)) => Self::Small { len, body },
            None => Self::Any(std::mem::take(payload)),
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
            Self::Small { len, body } => {
                let mut payload = Payload::default();
                BodyWriter::new(&mut payload).write(&bytemuck::cast_slice(body)[..*len]);
                Ok(payload)
            }
            Self::Any(payload) => Ok(payload.share()),
            Self::Death(error) => Err(error.clone()),
        }
    }
}

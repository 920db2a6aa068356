//! An item in a channel's queue.

use std::collections::VecDeque;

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

    /// It is filled where it stands: moving an item that has just been written stalls the CPU.
    #[inline(always)]
    pub fn push_small(items: &mut VecDeque<Self>, len: usize, body: SmallBody) {
        items.push_back(Self::Small { len: 0, body: SmallBody::default() });
        if let Some(Self::Small { len: own_len, body: own_body }) = items.back_mut() {
            (*own_len, *own_body) = (len, body);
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

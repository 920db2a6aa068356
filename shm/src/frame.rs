//! What travels on a link: a header, a body and attachments.

use std::sync::Arc;

use smallvec::SmallVec;

use crate::Result;
use crate::heap::{Bytes, BytesMut, Heap};

/// The longest body that is copied through a ring. Longer ones lie in the sender's heap.
pub const INLINE_LIMIT: usize = 2048;

/// The fields that route a frame. The transport gives them no meaning.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Header {
    /// What the frame is.
    pub kind: u8,
    /// Options of that kind.
    pub flags: u8,
    /// How many calls enclose this one.
    pub depth: u16,
    /// The call that it belongs to, as numbered by the caller.
    pub call: u64,
    /// The task that is called.
    pub task: u64,
}

/// A received frame.
#[derive(Debug)]
pub struct Frame {
    /// Its header.
    pub header: Header,
    /// Its contents, unless they were malformed or could not be mapped.
    pub payload: Result<Payload>,
}

/// The contents of a frame.
#[derive(Debug, Default)]
pub struct Payload {
    /// The encoded value.
    pub body: Body,
    /// What the body refers to by index.
    pub attachments: Vec<Attachment>,
}

impl Payload {
    /// A second payload with the same contents, unless an attachment is exclusive.
    pub fn try_clone(&self) -> Option<Self> {
        let attachments = self.attachments.iter().map(|attachment| match attachment {
            Attachment::Shared(bytes) => Some(Attachment::Shared(bytes.clone())),
            _ => None,
        });
        Some(Self { attachments: attachments.collect::<Option<_>>()?, body: self.body.clone() })
    }
}

/// A resource that is listed beside the body, so that it can be relayed or released unread.
#[derive(Debug)]
pub enum Attachment {
    /// Bytes that sender and receiver both may read.
    Shared(Bytes),
    /// Bytes that become the receiver's alone.
    Exclusive(BytesMut),
    /// What is left when an exclusive attachment has been taken out.
    Taken,
}

/// The bytes of an encoded value, aligned to 16.
#[derive(Debug, Clone)]
pub enum Body {
    /// In private memory.
    Inline(Inline),
    /// In the shared heap.
    Block(Bytes),
}

impl Default for Body {
    #[inline]
    fn default() -> Self {
        Self::Inline(Inline::zeroed(0))
    }
}

impl std::ops::Deref for Body {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        match self {
            Self::Inline(inline) => &bytemuck::cast_slice(&inline.chunks)[..inline.len],
            Self::Block(bytes) => bytes,
        }
    }
}

/// A short body. Up to 64 bytes need no allocation.
#[derive(Debug, Clone)]
pub struct Inline {
    len: usize,
    chunks: SmallVec<[u128; 4]>,
}

impl Inline {
    #[inline]
    pub(crate) fn zeroed(len: usize) -> Self {
        let mut inline = Self { len, chunks: SmallVec::from_buf([0; 4]) };
        if len > 64 {
            inline.grow(len);
        }
        inline
    }

    #[inline(never)]
    fn grow(&mut self, len: usize) {
        self.chunks.resize(len.max(256).next_power_of_two() / 16, 0);
    }

    #[inline]
    pub(crate) fn words(&self) -> &[u64] {
        &bytemuck::cast_slice(&self.chunks)[..self.len.div_ceil(8)]
    }

    #[inline]
    pub(crate) fn words_mut(&mut self) -> &mut [u64] {
        &mut bytemuck::cast_slice_mut(&mut self.chunks)[..self.len.div_ceil(8)]
    }
}

/// Writes a body. Past its capacity it only counts, so that a second pass can go straight into a
/// block of the exact size.
pub struct BodyWriter {
    position: usize,
    inline: Inline,
    block: Option<BytesMut>,
}

impl Default for BodyWriter {
    #[inline]
    fn default() -> Self {
        Self { position: 0, inline: Inline::zeroed(0), block: None }
    }
}

impl BodyWriter {
    /// The bytes written or counted so far.
    #[inline]
    pub fn position(&self) -> usize {
        self.position
    }

    /// Appends `bytes`, or counts them if they do not fit.
    #[inline]
    pub fn write(&mut self, bytes: &[u8]) {
        let (start, end) = (self.position, self.position.saturating_add(bytes.len()));
        self.position = end;
        if self.block.is_none() && end <= self.inline.chunks.len() * 16 {
            bytemuck::cast_slice_mut(&mut self.inline.chunks)[start..end].copy_from_slice(bytes);
        } else {
            self.write_long(start, bytes);
        }
    }

    fn write_long(&mut self, start: usize, bytes: &[u8]) {
        let target = match &mut self.block {
            Some(block) => block,
            None if self.position > INLINE_LIMIT => return,
            None => {
                self.inline.grow(self.position);
                bytemuck::cast_slice_mut(&mut self.inline.chunks)
            }
        };
        if let Some(target) = target.get_mut(start..self.position) {
            target.copy_from_slice(bytes);
        }
    }

    /// Whether some bytes were only counted.
    #[inline]
    pub fn overflowed(&self) -> bool {
        self.position > self.block.as_ref().map_or(INLINE_LIMIT, |block| block.len())
    }

    /// Starts again, in a block that holds as much as was counted.
    pub fn restart_in(&mut self, heap: &Arc<Heap>) -> Result<()> {
        self.block = None;
        self.block = Some(heap.allocate(std::mem::take(&mut self.position))?);
        Ok(())
    }

    /// The body. Panics if it [overflowed](Self::overflowed).
    #[inline]
    pub fn finish(mut self) -> Body {
        assert!(!self.overflowed());
        match self.block {
            Some(block) => Body::Block(block.freeze().slice(0..self.position)),
            None => {
                self.inline.len = self.position;
                Body::Inline(self.inline)
            }
        }
    }
}

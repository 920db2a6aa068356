//! What travels on a link: a header, a body and attachments.
//!
//! A payload is filled and read where it stands. Moving one just after it was written stalls the
//! CPU for longer than the rest of a small call takes.

use std::num::NonZeroUsize;
use std::sync::Arc;

use crate::heap::{Bytes, BytesMut, Heap};
use crate::{Error, Result};

/// The longest body that is copied through a ring. Longer ones lie in the sender's heap.
pub const INLINE_LIMIT: usize = 2048;
/// The longest body that needs no allocation.
const SHORT_LIMIT: usize = 48;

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
#[derive(Debug, Default)]
pub struct Frame {
    /// Its header.
    pub header: Header,
    /// Its contents, which must be [checked](Payload::check).
    pub payload: Payload,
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

/// The contents of a frame: the bytes of an encoded value, aligned to 16, and what they refer to.
#[derive(Debug, Default)]
pub struct Payload {
    short: [u128; SHORT_LIMIT / 16],
    extra: Option<Box<Extra>>,
    len: PrivateLen,
}

/// The length of a body in private memory, plus one. As a whole word with a spare value, it lets
/// enums around a payload be copied in aligned pieces.
#[derive(Debug, Clone, Copy)]
struct PrivateLen(NonZeroUsize);

impl PrivateLen {
    #[inline]
    fn new(len: usize) -> Self {
        Self(NonZeroUsize::MIN.saturating_add(len))
    }

    #[inline]
    fn get(self) -> usize {
        self.0.get() - 1
    }
}

impl Default for PrivateLen {
    #[inline]
    fn default() -> Self {
        Self::new(0)
    }
}

#[derive(Debug, Default)]
struct Extra {
    body: LongBody,
    attachments: Vec<Attachment>,
}

#[derive(Debug, Default, Clone)]
enum LongBody {
    #[default]
    None,
    Private(Vec<u128>),
    Block(Bytes),
    /// It was malformed, or could not be mapped.
    Lost(Error),
}

impl LongBody {
    #[inline]
    fn or_short<'a>(&'a self, short: &'a [u128], len: PrivateLen) -> &'a [u8] {
        let chunks = match self {
            Self::Block(bytes) => return bytes,
            Self::Private(chunks) => chunks,
            Self::None | Self::Lost(_) => short,
        };
        &bytemuck::cast_slice(chunks)[..len.get()]
    }
}

impl Payload {
    /// The encoded value.
    #[inline]
    pub fn body(&self) -> &[u8] {
        match &self.extra {
            None => &bytemuck::cast_slice(&self.short)[..self.len.get()],
            Some(extra) => extra.body.or_short(&self.short, self.len),
        }
    }

    /// What the body refers to by index.
    #[inline]
    pub fn attachments(&self) -> &[Attachment] {
        self.extra.as_ref().map_or(&[], |extra| &extra.attachments)
    }

    /// The body, and the attachments if there are any.
    #[inline]
    pub fn parts(&mut self) -> (&[u8], Option<&mut Vec<Attachment>>) {
        let Some(extra) = &mut self.extra else {
            return (&bytemuck::cast_slice(&self.short)[..self.len.get()], None);
        };
        let Extra { body, attachments } = &mut **extra;
        let body = body.or_short(&self.short, self.len);
        (body, Some(attachments).filter(|attachments| !attachments.is_empty()))
    }

    /// Gives it attachments.
    pub fn attach(&mut self, attachments: Vec<Attachment>) {
        if !attachments.is_empty() {
            self.extra.get_or_insert_default().attachments = attachments;
        }
    }

    /// Fails if a received payload was malformed or could not be mapped.
    #[inline]
    pub fn check(&self) -> Result<()> {
        match self.extra.as_deref() {
            Some(Extra { body: LongBody::Lost(error), .. }) => Err(error.clone()),
            _ => Ok(()),
        }
    }

    /// Empties it, releasing what it holds.
    #[inline]
    pub fn clear(&mut self) {
        (self.extra, self.len) = (None, PrivateLen::default());
    }

    /// A second payload with the same contents, unless an attachment is exclusive.
    pub fn try_clone(&self) -> Option<Self> {
        let Some(extra) = &self.extra else { return Some(Self { extra: None, ..*self }) };
        let attachments = extra.attachments.iter().map(|attachment| match attachment {
            Attachment::Shared(bytes) => Some(Attachment::Shared(bytes.clone())),
            _ => None,
        });
        let copy =
            Extra { attachments: attachments.collect::<Option<_>>()?, body: extra.body.clone() };
        Some(Self { extra: Some(Box::new(copy)), ..*self })
    }

    /// The body's words, if it is short and there is nothing else.
    #[inline]
    pub(crate) fn as_plain(&self) -> Option<&[u64]> {
        self.extra
            .is_none()
            .then(|| &bytemuck::cast_slice(&self.short)[..self.len.get().div_ceil(8)])
    }

    /// The body if it is in the shared heap; else its words.
    pub(crate) fn place(&self) -> std::result::Result<&Bytes, &[u64]> {
        let chunks = match self.extra.as_ref().map(|extra| &extra.body) {
            Some(LongBody::Block(bytes)) => return Ok(bytes),
            Some(LongBody::Private(chunks)) => chunks.as_slice(),
            _ => &self.short,
        };
        Err(&bytemuck::cast_slice(chunks)[..self.len.get().div_ceil(8)])
    }

    /// Lengthens a body in private memory, and returns all the room that it has.
    #[inline]
    pub(crate) fn grow_to(&mut self, len: usize) -> &mut [u128] {
        if len > SHORT_LIMIT {
            return self.grow_long(len);
        }
        self.len = PrivateLen::new(len);
        &mut self.short
    }

    fn grow_long(&mut self, len: usize) -> &mut [u128] {
        let chunks = len.max(256).next_power_of_two() / 16;
        if self.len.get() <= SHORT_LIMIT {
            let mut long = Vec::with_capacity(chunks);
            long.extend(self.short);
            self.set_long(LongBody::Private(long));
        }
        self.len = PrivateLen::new(len);
        let LongBody::Private(long) = &mut self.extra.get_or_insert_default().body else {
            unreachable!("only a private body grows");
        };
        long.resize(chunks, 0);
        long
    }

    pub(crate) fn set_block(&mut self, bytes: Bytes) {
        self.set_long(LongBody::Block(bytes));
    }

    pub(crate) fn set_lost(&mut self, error: Error) {
        self.clear();
        self.set_long(LongBody::Lost(error));
    }

    fn set_long(&mut self, body: LongBody) {
        self.len = PrivateLen::default();
        self.extra.get_or_insert_default().body = body;
    }
}

/// Writes a body. Past its capacity it only counts, so that a second pass can go straight into a
/// block of the exact size.
pub struct BodyWriter<'a> {
    payload: &'a mut Payload,
    position: usize,
    block: Option<BytesMut>,
}

impl<'a> BodyWriter<'a> {
    /// Starts the body of an empty payload.
    #[inline]
    pub fn new(payload: &'a mut Payload) -> Self {
        Self { payload, position: 0, block: None }
    }

    /// The bytes written or counted so far.
    #[inline]
    pub fn position(&self) -> usize {
        self.position
    }

    /// Appends `bytes`, or counts them if they do not fit.
    #[inline(always)]
    pub fn write(&mut self, bytes: &[u8]) {
        let (start, end) = (self.position, self.position.saturating_add(bytes.len()));
        self.position = end;
        if end > SHORT_LIMIT || self.block.is_some() {
            self.write_long(start, bytes);
        } else if !bytes.is_empty() {
            bytemuck::cast_slice_mut(self.payload.grow_to(end))[start..end].copy_from_slice(bytes);
        }
    }

    fn write_long(&mut self, start: usize, bytes: &[u8]) {
        let target = match &mut self.block {
            Some(block) => block,
            None if self.position > INLINE_LIMIT => return,
            None => bytemuck::cast_slice_mut(self.payload.grow_to(self.position)),
        };
        if let Some(target) = target.get_mut(start..self.position) {
            target.copy_from_slice(bytes);
        }
    }

    /// Completes the body, and returns true; or, if some bytes were only counted, returns false.
    #[inline]
    pub fn finish(&mut self) -> bool {
        if self.block.is_none() {
            return self.position <= INLINE_LIMIT;
        }
        let block = self.block.take().filter(|block| self.position <= block.len());
        block.map(|block| self.payload.set_block(block.freeze().slice(0..self.position))).is_some()
    }

    /// Starts again, in a block that holds as much as was counted.
    pub fn restart_in(&mut self, heap: &Arc<Heap>) -> Result<()> {
        self.block = Some(heap.allocate(std::mem::take(&mut self.position))?);
        Ok(())
    }
}

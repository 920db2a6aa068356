//! What travels on a link: a header, a body and attachments.
//!
//! A payload is filled and read where it stands. Moving one just after it was written stalls the
//! CPU for longer than the rest of a small call takes.

mod writer;

use std::cell::Cell;
use std::num::NonZeroUsize;
use std::os::fd::OwnedFd;

pub use writer::BodyWriter;

use crate::heap::{Bytes, BytesMut, Token};
use crate::{Error, OptionalBox, Result};

/// The longest body that is copied through a ring. Longer ones lie in the sender's heap.
pub const INLINE_LIMIT: usize = 2048;
/// The longest body that needs no allocation.
const SHORT_LIMIT: usize = 48;

/// The words of a body that fit in a cache line beside the stamp and the header.
pub(crate) const LINE_WORDS: usize = 4;

/// Room for a body that fits in two.
pub type SmallBody = [u128; 6];

/// The fields that route a frame. The transport gives them no meaning.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Header {
    /// What the frame is.
    pub kind: u8,
    /// Options of that kind.
    pub flags: u16,
    /// How many calls enclose this one.
    pub depth: u8,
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
    /// A reference that keeps something alive in another process.
    Token(Token),
    /// A descriptor. It travels only in the control lane.
    File(OwnedFd),
    /// Numbers for those who pass the frame on without opening its body.
    Tag([u64; 3]),
    /// What is left when an attachment has been taken out.
    Taken,
}

impl Attachment {
    /// Fails in a forked child, which holds no reference to it.
    #[inline]
    pub fn check(&self) -> Result<()> {
        match self {
            Self::Shared(bytes) => bytes.check(),
            Self::Exclusive(bytes) => bytes.check(),
            Self::Token(token) => token.check(),
            Self::File(_) | Self::Tag(_) | Self::Taken => Ok(()),
        }
    }

    /// Another attachment for the same thing, if there can be two.
    pub fn try_clone(&self) -> Option<Self> {
        match self {
            Self::Shared(bytes) => Some(Self::Shared(bytes.clone())),
            Self::Token(token) => Some(Self::Token(token.clone())),
            Self::Tag(words) => Some(Self::Tag(*words)),
            Self::Exclusive(_) | Self::File(_) | Self::Taken => None,
        }
    }
}

/// The contents of a frame: the bytes of an encoded value, aligned to 16, and what they refer to.
#[derive(Debug, Default)]
pub struct Payload {
    short: [u128; SHORT_LIMIT / 16],
    extra: OptionalBox<Extra>,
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

/// A list with room for more attachments is not kept for the next payload.
const MOST_SPARE: usize = 16;

thread_local! {
    /// An empty one, so that a call with a buffer need not allocate.
    static SPARE: Cell<Option<Box<Extra>>> = const { Cell::new(None) };
}

impl Extra {
    #[inline(never)]
    fn take_spare() -> Box<Self> {
        SPARE.try_with(Cell::take).ok().flatten().unwrap_or_default()
    }

    #[inline(never)]
    fn recycle(mut self: Box<Self>) {
        self.attachments.clear();
        self.body = LongBody::None;
        if self.attachments.capacity() <= MOST_SPARE {
            let _ = SPARE.try_with(|spare| spare.set(Some(self)));
        }
    }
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
            Self::Private(chunks) if len.get() > SHORT_LIMIT => chunks,
            _ => short,
        };
        &bytemuck::cast_slice(chunks)[..len.get()]
    }
}

impl Payload {
    /// The encoded value.
    #[inline]
    pub fn body(&self) -> &[u8] {
        match &*self.extra {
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
    #[inline(always)]
    pub fn parts(&mut self) -> (&[u8], Option<&mut Vec<Attachment>>) {
        let Some(extra) = &mut *self.extra else {
            return (&bytemuck::cast_slice(&self.short)[..self.len.get()], None);
        };
        let Extra { body, attachments } = &mut **extra;
        let body = body.or_short(&self.short, self.len);
        (body, Some(attachments).filter(|attachments| !attachments.is_empty()))
    }

    /// Gives it attachments.
    pub fn attach(&mut self, attachments: Vec<Attachment>) {
        if !attachments.is_empty() {
            self.extra.get_or_insert_with(Extra::take_spare).attachments = attachments;
        }
    }

    /// Moves `attachments` behind those that it has.
    #[inline]
    pub fn append(&mut self, attachments: &mut Vec<Attachment>) {
        match &mut self.extra.get_or_insert_with(Extra::take_spare).attachments {
            own if own.is_empty() => std::mem::swap(own, attachments),
            own => own.append(attachments),
        }
    }

    /// Adds an attachment after those that the body refers to.
    #[inline]
    pub fn push(&mut self, attachment: Attachment) {
        self.extra.get_or_insert_with(Extra::take_spare).attachments.push(attachment);
    }

    /// Like [`Self::push`], for one that is made where it will stand.
    #[inline(always)]
    pub(crate) fn push_with(&mut self, make: impl FnOnce() -> Result<Attachment>) -> Result<()> {
        let attachments = &mut self.extra.get_or_insert_with(Extra::take_spare).attachments;
        attachments.reserve(1);
        let len = attachments.len();
        attachments.spare_capacity_mut()[0].write(make()?);
        // SAFETY: the element after the last has just been written.
        unsafe { attachments.set_len(len + 1) };
        Ok(())
    }

    /// Removes the last attachment.
    pub fn pop(&mut self) -> Option<Attachment> {
        self.extra.as_mut()?.attachments.pop()
    }

    /// The body, if it is in the shared heap.
    #[inline(always)]
    pub fn block(&self) -> Option<&Bytes> {
        if let LongBody::Block(bytes) = &self.extra.as_ref()?.body { Some(bytes) } else { None }
    }

    /// The body and the attachments that are immutable bytes in the shared heap.
    pub fn shared_bytes(&self) -> impl Iterator<Item = &Bytes> {
        let attached = self.attachments().iter().filter_map(|attachment| match attachment {
            Attachment::Shared(bytes) => Some(bytes),
            _ => None,
        });
        self.block().into_iter().chain(attached)
    }

    /// How many bytes of the shared heap it holds.
    #[inline]
    pub fn shared_len(&self) -> usize {
        if self.extra.is_none() { 0 } else { self.weight(|_| true) }
    }

    /// How many bytes of the shared heap it holds, less the immutable ones that do not `count`.
    pub(crate) fn weight(&self, counts: impl Fn(&Bytes) -> bool) -> usize {
        let exclusive = self.attachments().iter().map(|attachment| match attachment {
            Attachment::Exclusive(bytes) => bytes.len(),
            _ => 0,
        });
        self.shared_bytes().filter(|it| counts(it)).map(|it| it.len()).chain(exclusive).sum()
    }

    /// Empties it, and gives it a copy of `body`, which has at most [`INLINE_LIMIT`] bytes.
    #[inline]
    pub fn set_body(&mut self, body: &[u8]) {
        assert!(body.len() <= INLINE_LIMIT);
        self.rewind();
        bytemuck::cast_slice_mut(self.grow_to(body.len()))[..body.len()].copy_from_slice(body);
    }

    /// Whether it can be delivered only once.
    pub fn is_exclusive(&self) -> bool {
        self.attachments().iter().any(|it| matches!(it, Attachment::Exclusive(_)))
    }

    /// Fails if a received payload was malformed, could not be mapped, or is a forked child's copy.
    #[inline(always)]
    pub fn check(&self) -> Result<()> {
        match self.extra.as_deref() {
            Some(Extra { body: LongBody::Lost(error), .. }) => Err(error.clone()),
            Some(Extra { body: LongBody::Block(bytes), .. }) => bytes.0.generation.check(),
            _ => Ok(()),
        }
    }

    /// Empties it, releasing what it holds.
    #[inline(always)]
    pub fn clear(&mut self) {
        self.len = PrivateLen::default();
        // Unlike `take`, this stores nothing if there is none.
        if let Some(extra) = self.extra.take_if(|_| true) {
            extra.recycle();
        }
    }

    /// Like [`Self::clear`], once a peer has finished with it. Whatever happens next to its buffer, being
    /// sent again or freed, looks at counts that the peer has just changed.
    #[inline(always)]
    pub fn clear_lent(&mut self) {
        if let Some(Attachment::Shared(first)) = self.attachments().first() {
            first.prefetch_count();
        }
        self.clear();
    }

    /// Like [`Self::clear`], but keeps private memory for the next body.
    #[inline(always)]
    pub fn rewind(&mut self) {
        self.len = PrivateLen::default();
        match self.extra.as_deref() {
            None => {}
            Some(Extra { body: LongBody::Private(_), attachments }) if attachments.is_empty() => {}
            Some(_) => self.clear(),
        }
    }

    /// Takes the contents of `other`, which is left empty. It copies word by word, because wider loads of
    /// what has just been written stall the CPU.
    #[inline(always)]
    pub fn take_from(&mut self, other: &mut Self) {
        let words = bytemuck::cast_mut::<_, [u64; SHORT_LIMIT / 8]>(&mut self.short);
        for (word, source) in
            words.iter_mut().zip(bytemuck::cast_ref::<_, [u64; SHORT_LIMIT / 8]>(&other.short))
        {
            // SAFETY: it is a reference. Only as a volatile read does it stay apart from its neighbours.
            *word = unsafe { std::ptr::read_volatile(source) };
        }
        self.len = std::mem::take(&mut other.len);
        if other.extra.is_some() || self.extra.is_some() {
            self.extra = std::mem::take(&mut other.extra);
        }
    }

    /// A second payload with the same contents, less the attachments of which there can be only one.
    pub fn share(&self) -> Self {
        let copy = |extra: &Extra| {
            let shared =
                extra.attachments.iter().map(|it| it.try_clone().unwrap_or(Attachment::Taken));
            Box::new(Extra { attachments: shared.collect(), body: extra.body.clone() })
        };
        Self { extra: self.extra.as_deref().map(copy).into(), ..*self }
    }

    /// The body's length and words, if it fits in one line of a ring and there is nothing else.
    #[inline(always)]
    pub(crate) fn as_line(&self) -> Option<(usize, &[u64; LINE_WORDS])> {
        let words = bytemuck::cast_slice(&self.short).first_chunk()?;
        (self.extra.is_none() && self.len.get() <= LINE_WORDS * 8)
            .then_some((self.len.get(), words))
    }

    /// The only attachment, with the length and the word of a body that is no longer than that.
    #[inline(always)]
    pub(crate) fn as_lone_attachment(&self) -> Option<(&Attachment, (usize, u64))> {
        let Extra { body: LongBody::None, attachments } = self.extra.as_deref()? else {
            return None;
        };
        let ([only], len @ 1..=8) = (&attachments[..], self.len.get()) else { return None };
        Some((only, (len, bytemuck::cast_slice(&self.short)[0])))
    }

    /// The other way round.
    #[inline(always)]
    pub(crate) fn set_line(&mut self, len: usize, words: [u64; LINE_WORDS]) {
        self.rewind();
        bytemuck::cast_slice_mut(&mut self.short)[..LINE_WORDS].copy_from_slice(&words);
        self.len = PrivateLen::new(len);
    }

    /// A new one with such a body.
    #[inline(always)]
    pub(crate) fn of_line(len: usize, [a, b, c, d]: [u64; LINE_WORDS]) -> Self {
        let short = bytemuck::cast([a, b, c, d, 0, 0]);
        Self { short, extra: OptionalBox::default(), len: PrivateLen::new(len) }
    }

    /// The length and a copy of a body that is [plain](Self::is_plain), and small.
    #[inline(always)]
    pub fn small_body(&self) -> Option<(usize, SmallBody)> {
        let short = || std::array::from_fn(|at| self.short.get(at).copied().unwrap_or(0));
        let long = self.long_but_small().map(|(len, body)| (len, *body));
        long.or_else(|| {
            (self.len.get() <= SHORT_LIMIT && self.is_plain()).then(|| (self.len.get(), short()))
        })
    }

    #[inline(always)]
    pub(crate) fn long_but_small(&self) -> Option<(usize, &SmallBody)> {
        let Extra { body: LongBody::Private(long), attachments } = self.extra.as_deref()? else {
            return None;
        };
        let fits = (SHORT_LIMIT + 1..=size_of::<SmallBody>()).contains(&self.len.get());
        Some((self.len.get(), long.first_chunk().filter(|_| fits && attachments.is_empty())?))
    }

    /// Whether it is nothing but a body in private memory.
    #[inline(always)]
    pub fn is_plain(&self) -> bool {
        self.extra.as_ref().is_none_or(|extra| {
            extra.attachments.is_empty()
                && matches!(extra.body, LongBody::None | LongBody::Private(_))
        })
    }

    /// The body if it is in the shared heap; else its words.
    #[inline]
    pub(crate) fn place(&self) -> std::result::Result<&Bytes, &[u64]> {
        let chunks = match self.extra.as_ref().map(|extra| &extra.body) {
            Some(LongBody::Block(bytes)) => return Ok(bytes),
            Some(LongBody::Private(chunks)) if self.len.get() > SHORT_LIMIT => chunks.as_slice(),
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

    #[inline(always)]
    fn grow_long(&mut self, len: usize) -> &mut [u128] {
        let before = std::mem::replace(&mut self.len, PrivateLen::new(len)).get();
        let has_room = |extra: &Extra| matches!(&extra.body, LongBody::Private(long) if long.len() * 16 >= len);
        if !self.extra.as_deref().is_some_and(has_room) {
            self.make_room(len);
        }
        let Some(Extra { body: LongBody::Private(long), .. }) = self.extra.as_deref_mut() else {
            unreachable!("room has just been made");
        };
        if (1..=SHORT_LIMIT).contains(&before) {
            long[..self.short.len()].copy_from_slice(&self.short);
        }
        long
    }

    #[inline(never)]
    fn make_room(&mut self, len: usize) {
        let body = &mut self.extra.get_or_insert_with(Extra::take_spare).body;
        let mut long =
            if let LongBody::Private(long) = std::mem::take(body) { long } else { Vec::new() };
        long.resize(len.max(256).next_power_of_two() / 16, 0);
        *body = LongBody::Private(long);
    }

    /// Makes `bytes` the body.
    pub fn set_block(&mut self, bytes: Bytes) {
        self.set_long(LongBody::Block(bytes));
    }

    /// Empties it, and makes [`Self::check`] fail.
    pub fn set_lost(&mut self, error: Error) {
        self.clear();
        self.set_long(LongBody::Lost(error));
    }

    fn set_long(&mut self, body: LongBody) {
        self.len = PrivateLen::default();
        self.extra.get_or_insert_with(Extra::take_spare).body = body;
    }
}

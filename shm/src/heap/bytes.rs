//! Safe views of a block's bytes.

use std::any::TypeId;
use std::fmt;
use std::ops::{Deref, DerefMut, Range};
use std::sync::Arc;

use rustix::param::page_size;

use super::Block;
use super::guards::GUARDED;
use super::write_access::WriteAccess;
use crate::sync::lock;
use crate::sys::{Generation, is_guarded};
use crate::{Error, Result};

/// A mapped range of a held block.
#[derive(Clone)]
pub struct Span {
    pub block: Arc<Block>,
    /// From the start of the segment.
    pub offset: usize,
    pub len: usize,
    address: *mut u8,
    /// A copy of the segment's. Its references do not count for a forked child.
    pub generation: Generation,
}

// SAFETY: `address` points into a mapping that `block` keeps alive, and any thread may use it.
unsafe impl Send for Span {}
// SAFETY: a shared span only reads.
unsafe impl Sync for Span {}

impl Span {
    #[inline(always)]
    pub fn new(block: Block, offset: usize, len: usize, writable: bool) -> Result<Self> {
        if offset.checked_add(len).is_none_or(|end| end > block.segment.len) {
            return Err(Error::malformed("a block lies outside its segment"));
        }
        let address = block.segment.address(offset..offset + len, writable)?;
        Ok(Self {
            generation: block.segment.generation(),
            block: Arc::new(block),
            offset,
            len,
            address,
        })
    }

    pub fn has_own_pages(&self, owns_last_page: bool) -> bool {
        self.offset.is_multiple_of(page_size())
            && (owns_last_page || self.len.is_multiple_of(page_size()))
    }

    /// See [`BytesMut::guard`].
    #[inline]
    pub fn guard(&self) {
        if self.len >= GUARDED && !self.generation.is_inherited() {
            self.block.segment.guard(self.block.entry(), self.offset..self.offset + self.len);
        }
    }

    fn part(&self, range: Range<usize>) -> Self {
        assert!(range.start <= range.end && range.end <= self.len);
        Self {
            block: self.block.clone(),
            offset: self.offset + range.start,
            len: range.len(),
            address: self.address.wrapping_add(range.start),
            generation: self.generation,
        }
    }

    #[inline]
    pub fn as_slice(&self) -> &[u8] {
        self.generation.assert_current();
        // SAFETY: the range is mapped, and the reference keeps its creator from reusing it. Only
        // the one `BytesMut` of a range writes to it, and that needs `&mut` to this very span.
        // Peers could map it for writing, and are trusted not to.
        unsafe { std::slice::from_raw_parts(self.address, self.len) }
    }
}

/// Bytes in the shared heap that nobody changes.
#[derive(Clone)]
pub struct Bytes(pub(crate) Span);

impl Bytes {
    /// Fails in a forked child, where reading them would panic.
    #[inline]
    pub fn check(&self) -> Result<()> {
        self.0.generation.check()
    }

    /// Says that they are about to be sent, which writes to a line that their last receiver has.
    #[inline]
    pub fn prefetch_count(&self) {
        self.0.block.segment.refcounts.prefetch(self.0.block.entry());
    }

    /// Calls `validate`, unless this process has found these very bytes valid as that type.
    #[inline]
    pub fn validate_once<E>(
        &self,
        as_type: TypeId,
        validate: impl FnOnce(&[u8]) -> std::result::Result<(), E>,
    ) -> std::result::Result<(), E> {
        let Span { block, offset, len, .. } = &self.0;
        let (segment, entry) = (&block.segment, block.entry());
        let verdict = (segment.refcounts.epoch_of(entry).0, *offset..offset + len, as_type);
        if lock(&segment.validated).get(&entry) != Some(&verdict) {
            validate(self)?;
            lock(&segment.validated).insert(entry, verdict);
        }
        Ok(())
    }

    /// A part of these bytes, in constant time. Panics if the range is out of bounds.
    pub fn slice(&self, range: Range<usize>) -> Self {
        Self(self.0.part(range))
    }
}

/// Bytes in the shared heap that no other handle, in any process, reads or writes.
pub struct BytesMut {
    span: Span,
    /// Only in a guarded process.
    access: Option<Arc<WriteAccess>>,
    /// Whether the rest of its last page is unused.
    owns_last_page: bool,
}

impl BytesMut {
    /// In a guarded process, the span must [have its pages to itself](Span::has_own_pages).
    ///
    /// # Safety
    ///
    /// The span must have been made writable, and nothing else may use its bytes.
    #[inline]
    pub(crate) unsafe fn assume_exclusive(span: Span, owns_last_page: bool) -> Self {
        let access = || WriteAccess::new(span.block.clone(), span.offset..span.offset + span.len);
        Self { access: is_guarded().then(access), span, owns_last_page }
    }

    pub(crate) fn span(&self) -> &Span {
        &self.span
    }

    pub(crate) fn owns_last_page(&self) -> bool {
        self.owns_last_page
    }

    /// Gives a guarded process access. The first write does that too, but cannot fail.
    #[inline]
    pub fn allow_writes(&self) -> Result<()> {
        self.access.as_ref().map_or(Ok(()), |it| it.open())
    }

    /// Gives up a guarded process's access until its next write, unless another part needs it.
    #[inline]
    pub fn deny_writes(&self) {
        self.access.iter().filter(|it| Arc::strong_count(it) == 1).for_each(|it| it.close());
    }

    /// See [`Bytes::check`].
    #[inline]
    pub fn check(&self) -> Result<()> {
        self.span.generation.check()
    }

    /// If they are 64 KiB or more, makes running off the ends of their block a fault in this process.
    #[inline]
    pub fn guard(&self) {
        if self.access.is_none() {
            self.span.guard();
        }
    }

    /// Gives up the right to write.
    pub fn freeze(self) -> Bytes {
        Bytes(self.span)
    }

    /// Cuts off the first `len` bytes and returns them. Panics if there are fewer.
    pub fn split_to(&mut self, len: usize) -> Self {
        let front = self.span.part(0..len);
        self.span = self.span.part(len..self.span.len);
        Self { span: front, access: self.access.clone(), owns_last_page: false }
    }

    /// Takes in `next` if it directly follows these bytes in the same block, else returns it.
    pub fn unsplit(&mut self, next: Self) -> std::result::Result<(), Self> {
        let (ours, theirs) = (&self.span.block, &next.span.block);
        let same_block =
            Arc::ptr_eq(&ours.segment, &theirs.segment) && ours.entry() == theirs.entry();
        let same_access =
            self.access.as_ref().map(Arc::as_ptr) == next.access.as_ref().map(Arc::as_ptr);
        if !same_block || !same_access || self.span.offset + self.span.len != next.span.offset {
            return Err(next);
        }
        self.span.len += next.span.len;
        self.owns_last_page = next.owns_last_page;
        Ok(())
    }
}

impl Deref for Bytes {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        self.0.as_slice()
    }
}

impl Deref for BytesMut {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        self.span.as_slice()
    }
}

impl DerefMut for BytesMut {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        self.span.generation.assert_current();
        // If the kernel refuses, a write faults.
        let _ = self.allow_writes();
        // SAFETY: the range is mapped for writing, and this is the only handle on it.
        unsafe { std::slice::from_raw_parts_mut(self.span.address, self.span.len) }
    }
}

impl fmt::Debug for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Bytes({})", self.0.len)
    }
}

impl fmt::Debug for BytesMut {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "BytesMut({})", self.span.len)
    }
}

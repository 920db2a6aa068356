//! The shared heap: blocks that any process of a tree can hold, and that outlive their creator.
//!
//! A process allocates only from its own segments. To pass a block on, it counts a reference for
//! the receiver in the segment's [refcount table](refcounts) and sends the block's place. The
//! creator reuses the block when no living holder is left.

mod aliased;
mod allocator;
mod block;
mod bytes;
mod claims;
mod copies;
mod extents;
mod guards;
mod imports;
mod log;
mod reclaimer;
pub mod refcounts;
mod segment;
mod state;
mod token;
mod words;
mod write_access;

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

pub(crate) use block::{Block, Inbox, too_many_holders};
pub(crate) use bytes::Span;
pub use bytes::{Bytes, BytesMut};
pub use claims::{Claimant, Claims};
pub use copies::{BlockName, Fingerprint, HostSet};
pub use log::{Log, LogWriter};
use reclaimer::NEGLIGIBLE;
pub(crate) use segment::{Segment, SegmentId};
pub use state::Heap;
use state::Reclaimer;
pub use token::{Home, Token};

use crate::liveness::Key;
use crate::sync::lock;
use crate::sys::{MemoryFile, allow_descriptors};
use crate::{Error, Result};

/// How much of a heap's memory is in what state.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct HeapUsage {
    /// The bytes of this process's blocks that it or any other process still holds.
    pub held: usize,
    /// Free bytes that are kept for reuse. They go back to the system when they lie idle.
    pub cached: usize,
    /// The most that `held` and `cached` can add up to.
    pub limit: usize,
}

impl Heap {
    /// Frees, in the background, what processes that have lost their leases held and made.
    pub fn tidy(self: &Arc<Self>) {
        if self.imports.has_orphans() || lock(&self.allocator).lent_bytes() > NEGLIGIBLE {
            Reclaimer::wake(self);
        }
    }

    /// Like [`Self::tidy`], after the end of one process of this host.
    pub fn tidy_after(self: &Arc<Self>, process: Key) {
        if self.imports.has_orphans() || lock(&self.allocator).may_have_lent_to(process) {
            self.tidy();
        }
    }

    /// Sets the most bytes that this process's blocks may take together.
    pub fn set_limit(&self, bytes: usize) {
        lock(&self.allocator).limit = Some(bytes);
    }

    /// The state of this process's own blocks.
    pub fn usage(&self) -> HeapUsage {
        let mut allocator = lock(&self.allocator);
        allocator.check_lent();
        let limit = allocator.limit();
        HeapUsage { held: allocator.taken_bytes(), cached: allocator.warm_bytes(), limit }
    }

    /// A block of `len` bytes that are zero or left from an earlier block of this heap.
    pub fn allocate(self: &Arc<Self>, len: usize) -> Result<BytesMut> {
        Ok(self.allocate_block(len)?.0)
    }

    /// A block of `len` zeros.
    pub fn allocate_zeroed(self: &Arc<Self>, len: usize) -> Result<BytesMut> {
        let (mut bytes, is_zeroed) = self.allocate_block(len)?;
        if !is_zeroed {
            bytes.fill(0);
        }
        Ok(bytes)
    }

    /// A block that holds a copy of `source`.
    pub fn copy(self: &Arc<Self>, source: &[u8]) -> Result<BytesMut> {
        let mut bytes = self.allocate(source.len())?;
        bytes.copy_from_slice(source);
        Ok(bytes)
    }

    fn allocate_block(self: &Arc<Self>, len: usize) -> Result<(BytesMut, bool)> {
        let new = lock(&self.allocator).allocate(len).inspect_err(|error| {
            self.has_lacked_descriptor.fetch_or(matches!(error, Error::NoDescriptors(_)), Relaxed);
        })?;
        let block = Block::made(self.clone(), new.segment, new.allocation);
        let span = Span::new(block, new.start, len, true)?;
        // SAFETY: the allocator has just set these bytes aside, and they are mapped for writing.
        let bytes = unsafe { BytesMut::assume_exclusive(span, new.has_own_pages) };
        bytes.allow_writes().map(|()| (bytes, new.is_zeroed))
    }

    /// Keeps a segment that a peer sent.
    pub(crate) fn import(self: &Arc<Self>, id: SegmentId, len: usize, fd: OwnedFd) -> Result<()> {
        if len == 0 || len > segment::MAX_LEN {
            return Err(Error::malformed(format!("a segment claims to have {len} bytes")));
        }
        self.imports.add(id, len, MemoryFile::adopt(fd, Segment::file_len(len))?);
        // As many again are left for links and workers.
        allow_descriptors(2 * self.imports.len() as u64);
        // Its creator may have died before this process had anything of it to let go of.
        if self.imports.has_orphans() {
            Reclaimer::wake(self);
        }
        Ok(())
    }

    /// Whether an allocation has failed because no descriptor was free.
    #[inline]
    pub fn lacks_descriptors(&self) -> bool {
        self.has_lacked_descriptor.load(Relaxed)
    }

    /// The same, after which that is forgotten.
    pub fn take_descriptor_shortage(&self) -> bool {
        self.has_lacked_descriptor.swap(false, Relaxed)
    }

    /// How many descriptors it has for other processes' segments.
    pub fn imported_segments(&self) -> usize {
        self.imports.len()
    }

    pub(crate) fn has_segment(&self, id: SegmentId) -> bool {
        id.creator == self.key || self.imports.contains(id)
    }

    pub(crate) fn segment(&self, id: SegmentId) -> Result<Option<Arc<Segment>>> {
        if id.creator == self.key {
            return Ok(lock(&self.allocator).segment(id.index).cloned());
        }
        self.imports.open(id)
    }
}

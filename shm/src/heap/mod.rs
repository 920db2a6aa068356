//! The shared heap: blocks that any process of a tree can hold, and that outlive their maker.
//!
//! A process allocates only from its own segments. To pass a block on, it counts a hold for the
//! receiver in the segment's [`ledger`] and sends the block's place. The maker reuses the block
//! when no living holder is left.

mod allocator;
mod block;
mod bytes;
mod copies;
mod extents;
mod imports;
mod janitor;
pub mod ledger;
mod segment;
mod token;

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};

use allocator::{Allocator, Lot};
pub(crate) use block::{Block, Inbox, too_many_holders};
pub(crate) use bytes::Span;
pub use bytes::{Bytes, BytesMut};
pub use copies::{BlockName, HostSet, Imprint};
use imports::Imports;
use janitor::{Janitor, NEGLIGIBLE};
pub(crate) use segment::{Segment, SegmentId};
pub use token::{Home, Token};

use crate::roster::{Key, Roster, SEATS, Seat};
use crate::sync::{Atomics, lock};
use crate::sys::{MemoryFile, allow_descriptors};
use crate::{Error, Result};

/// The roster's file has a futex for each seat, and then the seats.
const FUTEX_BYTES: usize = SEATS * 4;
const ROSTER_BYTES: usize = FUTEX_BYTES + (SEATS + 1) * 8;

fn map_roster(file: &MemoryFile) -> Result<Roster> {
    let seats = file.map(FUTEX_BYTES, ROSTER_BYTES - FUTEX_BYTES, true)?;
    Ok(Roster::new(Atomics::over(seats), Atomics::over(file.map(0, FUTEX_BYTES, true)?)))
}

/// One process's part of the shared heap.
pub struct Heap {
    key: Key,
    roster: Roster,
    roster_file: MemoryFile,
    /// The first process of a tree keeps its own seat; a supervisor keeps a worker's.
    _seat: Option<Seat>,
    allocator: Mutex<Allocator>,
    imports: Imports,
    janitor: Janitor,
    has_lacked_descriptor: AtomicBool,
    last_handle_hook: OnceLock<fn(&[u8])>,
}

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
    /// The heap of the first process of a tree.
    pub fn found() -> Result<Arc<Self>> {
        let file = MemoryFile::create("ringleader-roster", ROSTER_BYTES)?;
        let roster = map_roster(&file)?;
        let seat = roster.admit(None)?;
        Ok(Self::new(seat.key(), roster, file, Some(seat)))
    }

    /// The heap of a process that was [admitted](Self::admit) under `key`.
    pub fn join(roster: OwnedFd, key: Key) -> Result<Arc<Self>> {
        let file = MemoryFile::adopt(roster, ROSTER_BYTES).map_err(|_| {
            Error::malformed(
                "its shared memory has another layout; its bridge must be of the same release",
            )
        })?;
        Ok(Self::new(key, map_roster(&file)?, file, None))
    }

    fn new(key: Key, roster: Roster, roster_file: MemoryFile, seat: Option<Seat>) -> Arc<Self> {
        Arc::new(Self {
            key,
            allocator: Mutex::new(Allocator::new(key, roster.clone())),
            imports: Imports::new(roster.clone()),
            roster,
            roster_file,
            _seat: seat,
            janitor: Janitor::default(),
            has_lacked_descriptor: AtomicBool::new(false),
            last_handle_hook: OnceLock::new(),
        })
    }

    /// Whether it belongs to a process that this one was forked from.
    pub fn is_inherited(&self) -> bool {
        self.roster.generation().is_inherited()
    }

    /// This process's key.
    pub fn key(&self) -> Key {
        self.key
    }

    /// The descriptor that another process needs to [join](Self::join).
    pub fn roster_file(&self) -> BorrowedFd<'_> {
        self.roster_file.as_fd()
    }

    /// A new key that lives no longer than this process.
    pub fn admit(&self) -> Result<Seat> {
        self.roster.admit(Some(self.key))
    }

    /// The table of who is alive.
    pub fn roster(&self) -> &Roster {
        &self.roster
    }

    /// Frees, in the background, what processes that have lost their seats held and made.
    pub fn tidy(self: &Arc<Self>) {
        if self.imports.has_orphans() || lock(&self.allocator).lent_bytes() > NEGLIGIBLE {
            Janitor::summon(self);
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
        let block = Block::made(self.clone(), new.segment, new.lot);
        let span = Span::new(block, new.lot.extent.start, len, true)?;
        // SAFETY: the allocator has just set these bytes aside, and they are mapped for writing.
        Ok((unsafe { BytesMut::assume_exclusive(span) }, new.is_zeroed))
    }

    fn free(self: &Arc<Self>, lot: Lot) {
        let mut allocator = lock(&self.allocator);
        allocator.free(lot);
        let spare = allocator.warm_bytes() + allocator.lent_bytes();
        drop(allocator);
        if spare > NEGLIGIBLE {
            Janitor::notify(self);
        }
    }

    /// Keeps a segment that a peer sent.
    pub(crate) fn import(self: &Arc<Self>, id: SegmentId, len: usize, fd: OwnedFd) -> Result<()> {
        if len == 0 || len > segment::MAX_LEN {
            return Err(Error::malformed(format!("a segment claims to have {len} bytes")));
        }
        self.imports.add(id, len, MemoryFile::adopt(fd, Segment::file_len(len))?);
        // As many again are left for links and workers.
        allow_descriptors(2 * self.imports.len() as u64);
        // Its maker may have died before this process had anything of it to let go of.
        if self.imports.has_orphans() {
            Janitor::summon(self);
        }
        Ok(())
    }

    /// Whether an allocation has failed since the last call because no descriptor was free.
    #[inline]
    pub fn take_descriptor_shortage(&self) -> bool {
        self.has_lacked_descriptor.load(Relaxed) && self.has_lacked_descriptor.swap(false, Relaxed)
    }

    /// How many descriptors it has for other processes' segments.
    pub fn imported_segments(&self) -> usize {
        self.imports.len()
    }

    pub(crate) fn has_segment(&self, id: SegmentId) -> bool {
        id.maker == self.key || self.imports.contains(id)
    }

    pub(crate) fn segment(&self, id: SegmentId) -> Result<Option<Arc<Segment>>> {
        if id.maker == self.key {
            return Ok(lock(&self.allocator).segment(id.index).cloned());
        }
        self.imports.open(id)
    }
}

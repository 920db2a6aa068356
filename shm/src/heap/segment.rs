//! One memfd of a heap: a refcount table, then the bytes of its blocks.

use std::any::TypeId;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::{
    AtomicBool,
    Ordering::{Relaxed, SeqCst},
};
use std::sync::{Arc, Mutex, OnceLock};

use super::guards::{Guards, has_guards};
use super::refcounts::{BlockEntry, BlockRef, MAX_ENTRIES, RefcountTable};
use crate::liveness::{Key, LivenessTable};
use crate::sync::{Atomics, futex, lock};
use crate::sys::{Generation, Mapping, MemoryFile, is_guarded};
use crate::{Error, Result};

/// Blocks start and end on multiples of this.
pub const GRANULE: usize = 256;
/// A multiple of the page size on every supported kernel.
pub const PAGE: usize = 64 << 10;
/// The largest segment, and so the largest block: an entry counts granules in 32 bits.
pub const MAX_LEN: usize = (1 << 32) * GRANULE - PAGE;

/// In a process's word of the liveness table: its reclaimer sleeps until any of its blocks is
/// released.
pub const AWAITS_RELEASE: u32 = 1;
/// In that word: its reclaimer is to make a round.
pub const ROUND_REQUESTED: u32 = 2;

/// Names a segment among all the processes of a liveness table.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct SegmentId {
    pub creator: Key,
    pub index: u32,
}

impl SegmentId {
    pub fn word(self) -> u64 {
        u64::from(self.index) << 32 | self.creator.word()
    }

    pub fn from_word(word: u64) -> Result<Self> {
        let creator =
            Key::from_word(word).ok_or_else(|| Error::malformed("a segment has no maker"))?;
        Ok(Self { creator, index: (word >> 32) as u32 })
    }
}

pub struct Segment {
    pub id: SegmentId,
    /// The bytes that blocks can use.
    pub len: usize,
    pub refcounts: RefcountTable,
    /// Closed early only after the creator's death, to save descriptors.
    file: Mutex<Option<Arc<MemoryFile>>>,
    data: OnceLock<Mapping>,
    writable: AtomicBool,
    /// A second mapping of the same bytes, for writing.
    alias: OnceLock<Mapping>,
    guards: Guards,
    pub(super) validated: Mutex<BTreeMap<BlockEntry, Validated>>,
}

/// For a block that this process has validated: its epoch, those bytes, and as which type.
type Validated = (u64, Range<usize>, TypeId);

impl Segment {
    /// How many blocks a segment of `len` bytes can hold at once.
    pub fn entries_for(len: usize) -> usize {
        (len / 1024).clamp(1024, MAX_ENTRIES)
    }

    fn refcounts_len(len: usize) -> usize {
        (RefcountTable::words_for(Self::entries_for(len)) * 8).next_multiple_of(PAGE)
    }

    pub fn file_len(len: usize) -> usize {
        Self::refcounts_len(len) + len
    }

    /// A new segment of this process, mapped for writing.
    pub fn create(id: SegmentId, len: usize, liveness: &LivenessTable) -> Result<Self> {
        let file = MemoryFile::create("ringleader-heap", Self::file_len(len))?;
        let segment = Self::open(id, len, Arc::new(file), liveness)?;
        segment.address(0..0, true)?;
        Ok(segment)
    }

    /// Maps only the refcount table, so that references can be released even if the rest does not
    /// fit.
    pub fn open(
        id: SegmentId,
        len: usize,
        file: Arc<MemoryFile>,
        liveness: &LivenessTable,
    ) -> Result<Self> {
        let words = Atomics::over(file.map(0, Self::refcounts_len(len), true)?);
        Ok(Self {
            id,
            len,
            refcounts: RefcountTable::new(words, Self::entries_for(len), liveness.clone()),
            file: Mutex::new(Some(file)),
            data: OnceLock::new(),
            writable: AtomicBool::new(false),
            alias: OnceLock::new(),
            guards: Guards::default(),
            validated: Mutex::default(),
        })
    }

    /// Makes bytes usable, and returns their address. The segment is mapped read-only until someone
    /// needs to write, and in a guarded process it stays so.
    #[inline(always)]
    pub fn address(&self, bytes: Range<usize>, writable: bool) -> Result<*mut u8> {
        let data = self.data()?;
        if writable && !self.writable.load(Relaxed) && !is_guarded() {
            data.allow_writes(0..self.len)?;
            self.writable.store(true, Relaxed);
        }
        self.guards.clear(data, bytes.clone())?;
        Ok(data.start().wrapping_add(bytes.start))
    }

    /// Like [`Self::address`] for writing, but the segment's buffers stay read-only where they are.
    pub(super) fn aliased_address(&self, bytes: Range<usize>) -> Result<*mut u8> {
        let is_read_only = !self.writable.load(Relaxed) && !is_guarded();
        let Some(file) = is_read_only.then(|| self.file()).flatten() else {
            return self.address(bytes, true);
        };
        let alias = match self.alias.get() {
            Some(alias) => alias,
            None => {
                let mapping = file.map(Self::refcounts_len(self.len), self.len, true)?;
                self.alias.get_or_init(|| mapping)
            }
        };
        Ok(alias.start().wrapping_add(bytes.start))
    }

    /// Guards those ends of the large block on `entry` that are also ends of `bytes`, which are writable.
    pub fn guard(&self, entry: BlockEntry, bytes: Range<usize>) {
        let block = self.place(entry);
        let end = Some(bytes.end.next_multiple_of(GRANULE)).filter(|&it| it == block.end);
        let start = Some(bytes.start).filter(|&it| it == block.start);
        if let Some(data) = self.data.get().filter(|_| has_guards(block.len())) {
            self.guards.set(data, start, end);
        }
    }

    #[inline]
    pub fn data(&self) -> Result<&Mapping> {
        self.data.get().map_or_else(|| self.map(), Ok)
    }

    #[cold]
    fn map(&self) -> Result<&Mapping> {
        let Some(file) = self.file() else {
            return Ok(self.data.get().expect("the file is closed only once it is mapped"));
        };
        let mapping = file.map(Self::refcounts_len(self.len), self.len, false)?;
        Ok(self.data.get_or_init(|| mapping))
    }

    pub fn file(&self) -> Option<Arc<MemoryFile>> {
        lock(&self.file).clone()
    }

    /// Gives up the descriptor. Blocks stay readable, but can be passed on only as copies.
    pub fn close_file(&self) {
        if self.data.get().is_some() {
            lock(&self.file).take();
        }
    }

    /// That of the process which has mapped it.
    #[inline(always)]
    pub fn generation(&self) -> Generation {
        self.refcounts.liveness().generation()
    }

    /// Ends a reference, and wakes the segment's creator if it waits for that.
    #[inline]
    pub fn release(&self, reference: BlockRef) {
        self.refcounts.release(reference);
        let word = self.refcounts.liveness().futex_of(self.id.creator);
        // SeqCst: [reclaim]
        if !cfg!(loom) && word.load(SeqCst) == AWAITS_RELEASE {
            self.refcounts.liveness().swap_futex(self.id.creator, ROUND_REQUESTED);
            futex::wake(word);
        }
    }

    /// Zeroes bytes that nobody holds, and gives their pages back to the system.
    pub fn punch(&self, range: Range<usize>) -> bool {
        let offset = Self::refcounts_len(self.len) + range.start;
        self.file().is_some_and(|file| file.punch(offset, range.len()))
    }

    /// Where the block on `entry` lies.
    pub fn place(&self, entry: BlockEntry) -> Range<usize> {
        let (start, len) = self.refcounts.place(entry);
        let bytes = |granules: usize| (granules * GRANULE).min(self.len);
        bytes(start as usize)..bytes(start as usize + len as usize)
    }

    /// Punches out everything but the held blocks. Only for a segment whose creator is dead.
    pub fn trim(&self) {
        let mut held: Vec<_> =
            self.refcounts.held_entries().map(|entry| self.place(entry)).collect();
        held.sort_unstable_by_key(|range| range.start);
        let mut gap_start = 0;
        for block in held.into_iter().chain(std::iter::once(self.len..self.len)) {
            self.punch(gap_start..block.start);
            gap_start = block.end;
        }
    }
}

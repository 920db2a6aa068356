//! Counts, in shared memory, who holds each block of a segment.
//!
//! A block has an *entry* of one cache line: a version, its place, its epoch and five *cells*. A
//! cell counts the references of one holder on one entry. A block with more holders uses cells in a
//! spill area.
//!
//! Only a process that holds a block can give a reference to it. It raises the receiver's count,
//! then the version, and may then release its own reference. A scan could read the receiver's cell
//! before the raise and the sender's after the release; it then sees the version change, and calls
//! the block held. Cells of dead holders count for nothing, and can be taken over, unless they are
//! *traced*: those stay until someone has asked who died.
//!
//! After a death, nobody should have to read every entry to find what the dead process held. So
//! each group of entries has a word in which a process sets a bit, chosen by its key, before it
//! holds one.

use std::ops::Range;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};

use crate::liveness::{Key, LivenessTable};
use crate::ring::LINE;
use crate::sync::{AtomicU64, Atomics, fence, prefetch};

/// The most entries that a refcount table can have.
pub(crate) const MAX_ENTRIES: usize = 1 << 20;
/// Spill cells for each entry of the refcount table.
const SPILL_PER_ENTRY: usize = 8;

/// How many entries share a word of marks.
pub(super) const GROUP: usize = 256;

/// In the table's first line: one more than the highest entry ever used.
const ENTRIES_USED: usize = 0;
/// In an entry: the version in the high half, and how many spill cells to scan in the low half.
const VERSION: usize = 0;
/// In an entry: the block's start and length, in granules.
const PLACE: usize = 1;
/// In an entry: twice the number of blocks that it has stood for, plus one while the creator holds
/// it.
const EPOCH: usize = 2;
const FIRST_CELL: usize = 3;

/// A cell is a holder (32 bits), an entry (20), this flag and a count (11).
const TRACED: u64 = 1 << 11;
/// A full count takes a second cell.
const COUNT: u64 = TRACED - 1;

/// The number of a block within its segment.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct BlockEntry(pub u32);

/// One count in one cell.
#[derive(Debug, Clone, Copy)]
pub struct BlockRef {
    /// Whose it is.
    pub holder: Key,
    /// What it holds.
    pub entry: BlockEntry,
    /// The index of the cell's word in the refcount table.
    pub cell: u32,
}

#[inline]
fn tag(holder: Key, entry: BlockEntry) -> u64 {
    holder.word() << 32 | u64::from(entry.0) << 12
}

/// The refcount table of one segment.
pub struct RefcountTable {
    words: Atomics<AtomicU64>,
    entries: usize,
    liveness: LivenessTable,
}

impl RefcountTable {
    /// The words that a refcount table of `entries` takes.
    pub fn words_for(entries: usize) -> usize {
        Self::marks_at(entries) + entries.div_ceil(GROUP)
    }

    #[inline]
    fn marks_at(entries: usize) -> usize {
        LINE + entries * (LINE + SPILL_PER_ENTRY)
    }

    #[inline]
    fn marks_of(&self, entry: BlockEntry) -> &AtomicU64 {
        &self.words[Self::marks_at(self.entries) + entry.0 as usize / GROUP]
    }

    /// Says that `process` is about to hold `entry`.
    #[inline]
    pub(crate) fn mark(&self, entry: BlockEntry, process: Key) {
        if !self.may_be_held_by(entry, process) {
            let _window = self.words.write_window();
            self.marks_of(entry).fetch_or(mark_of(process), Relaxed);
        }
    }

    /// False if `process` has never held an entry of this one's group.
    #[inline]
    pub(crate) fn may_be_held_by(&self, entry: BlockEntry, process: Key) -> bool {
        self.marks_of(entry).load(Relaxed) & mark_of(process) != 0
    }

    /// False if `process` has never held any entry.
    pub(crate) fn may_have_holder(&self, process: Key) -> bool {
        let used = self.words[ENTRIES_USED].load(Relaxed).min(self.entries as u64) as u32;
        (0..used).step_by(GROUP).any(|entry| self.may_be_held_by(BlockEntry(entry), process))
    }

    /// Lays a refcount table over `words`.
    pub fn new(words: Atomics<AtomicU64>, entries: usize, liveness: LivenessTable) -> Self {
        assert!(entries <= MAX_ENTRIES && words.len() >= Self::words_for(entries));
        Self { words, entries, liveness }
    }

    #[inline]
    fn start_of(entry: BlockEntry) -> usize {
        LINE + entry.0 as usize * LINE
    }

    /// The word index of an entry's `nth` cell: its own first, then a run of the spill area.
    #[inline]
    fn cell_of(&self, entry: BlockEntry, nth: usize) -> usize {
        let Some(spilled) = nth.checked_sub(LINE - FIRST_CELL) else {
            return Self::start_of(entry) + FIRST_CELL + nth;
        };
        let scattered = (u64::from(entry.0).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32) as usize;
        LINE + self.entries * LINE + (scattered + spilled) % self.spill_cells()
    }

    #[inline]
    fn spill_cells(&self) -> usize {
        self.entries * SPILL_PER_ENTRY
    }

    /// The creator assigns a new block to an entry that nobody holds.
    pub(crate) fn assign(&self, entry: BlockEntry, start: u32, len: u32) {
        let at = Self::start_of(entry);
        let _window = self.words.write_window();
        self.take_traces(entry, drop);
        self.words[at + VERSION].store(0, Relaxed);
        self.words[at + EPOCH].store((self.epoch_of(entry).0 + 1) << 1 | 1, Relaxed);
        self.words[at + PLACE].store(u64::from(start) << 32 | u64::from(len), Relaxed);
        if self.words[ENTRIES_USED].load(Relaxed) <= entry.0.into() {
            self.words[ENTRIES_USED].store(u64::from(entry.0) + 1, Relaxed);
        }
    }

    /// The creator records that it has let go of the block.
    pub(crate) fn disown(&self, entry: BlockEntry) {
        let _window = self.words.write_window();
        self.words[Self::start_of(entry) + EPOCH].store(self.epoch_of(entry).0 << 1, Relaxed);
    }

    /// Which of the blocks on `entry` the present one is, and whether its creator still holds it.
    pub(crate) fn epoch_of(&self, entry: BlockEntry) -> (u64, bool) {
        let word = self.words[Self::start_of(entry) + EPOCH].load(Relaxed);
        (word >> 1, word & 1 != 0)
    }

    /// The table whose keys name its holders.
    #[inline]
    pub(crate) fn liveness(&self) -> &LivenessTable {
        &self.liveness
    }

    /// The start and length that were assigned to `entry`.
    pub fn place(&self, entry: BlockEntry) -> (u32, u32) {
        let place = self.words[Self::start_of(entry) + PLACE].load(Relaxed);
        ((place >> 32) as u32, place as u32)
    }

    /// The entries that have living holders.
    pub(crate) fn held_entries(&self) -> impl Iterator<Item = BlockEntry> {
        let used = self.words[ENTRIES_USED].load(Relaxed).min(self.entries as u64);
        (0..used as u32).map(BlockEntry).filter(|&entry| self.is_held(entry))
    }

    /// Gives `holder` a reference to a block that the caller holds. `None` if no cell is free.
    #[inline]
    pub fn grant(&self, entry: BlockEntry, holder: Key) -> Option<BlockRef> {
        self.count(entry, holder, 0)
    }

    /// Like [`Self::grant`], for a reference that leaves a [trace](Self::take_traces) if its holder
    /// dies.
    pub fn grant_traced(&self, entry: BlockEntry, holder: Key) -> Option<BlockRef> {
        self.mark(entry, holder);
        self.count(entry, holder, TRACED)
    }

    #[inline]
    pub(crate) fn prefetch(&self, entry: BlockEntry) {
        self.words.get(Self::start_of(entry)).inspect(|it| prefetch(*it, true));
    }

    #[inline]
    fn count(&self, entry: BlockEntry, holder: Key, flag: u64) -> Option<BlockRef> {
        // A load and then a swap would each wait for the line to come from the last holder.
        self.prefetch(entry);
        let _window = self.words.write_window();
        let tag = tag(holder, entry) | flag;
        let raise = |cell: u64| match cell & COUNT {
            0 => Some(tag | 1),
            count if cell & !COUNT == tag => (count < COUNT).then_some(cell + 1),
            _ => (cell & TRACED == 0 && !self.is_alive(cell)).then_some(tag | 1),
        };
        let own_cells = LINE - FIRST_CELL;
        let nth = (0..own_cells + self.spill_cells()).find(|&nth| {
            // AcqRel: [released] passes the last holder's release on to the scan.
            self.words[self.cell_of(entry, nth)].fetch_update(AcqRel, Acquire, raise).is_ok()
        })?;
        let reach = (nth + 1).saturating_sub(own_cells) as u32;
        let bump = |word: u64| {
            Some(word.wrapping_add(1 << 32) >> 32 << 32 | u64::from(reach.max(word as u32)))
        };
        // Release: [granted]
        let _ = self.words[Self::start_of(entry) + VERSION].fetch_update(Release, Relaxed, bump);
        Some(BlockRef { holder, entry, cell: self.cell_of(entry, nth) as u32 })
    }

    /// Whether a reference that a peer described is really counted here.
    #[inline]
    pub fn counts(&self, reference: BlockRef) -> bool {
        self.has_place_for(reference)
            && Self::cell_counts(self.words[reference.cell as usize].load(Relaxed), reference)
    }

    /// Whether its entry and its cell are in this table.
    #[inline]
    pub(crate) fn has_place_for(&self, reference: BlockRef) -> bool {
        (reference.entry.0 as usize) < self.entries && (reference.cell as usize) < self.words.len()
    }

    #[inline]
    fn cell_counts(cell: u64, reference: BlockRef) -> bool {
        cell & !(TRACED | COUNT) == tag(reference.holder, reference.entry) && cell & COUNT > 0
    }

    /// Ends a reference.
    #[inline]
    pub fn release(&self, reference: BlockRef) {
        let _window = self.words.write_window();
        // The cell of a dead holder may be someone else's by now.
        let lower = |cell| Self::cell_counts(cell, reference).then(|| cell - 1);
        // SeqCst: [released], and [reclaim] for the load that follows in `Segment::release`.
        let _ = self.words[reference.cell as usize].fetch_update(SeqCst, Relaxed, lower);
    }

    /// Whether anyone may hold the block. Once false, it stays so until the creator grants again.
    #[inline]
    pub fn is_held(&self, entry: BlockEntry) -> bool {
        self.scan(entry, |mut cells| cells.any(|(_, cell)| self.is_alive(cell))).unwrap_or(true)
    }

    /// Whether there is exactly one reference to the block.
    pub fn has_one_reference(&self, entry: BlockEntry) -> bool {
        self.count_references(entry) == Some(1)
    }

    /// How many references there are to the block, not counting those that wait in links which are
    /// closed. `None` if one was granted meanwhile.
    pub(crate) fn count_references(&self, entry: BlockEntry) -> Option<u64> {
        let can_be_used = |&cell: &u64| {
            self.is_alive(cell) && holder_of(cell).is_some_and(|it| !self.liveness.is_closed(it))
        };
        let add_up = |cells: Cells<'_>| {
            cells.map(|(_, cell)| cell).filter(can_be_used).map(|cell| cell & COUNT).sum::<u64>()
        };
        self.scan(entry, add_up)
    }

    /// Like [`Self::has_one_reference`], for a holder that has just released its own. Of several
    /// that leave one reference behind at the same time, at least one sees it.
    pub fn leaves_one_reference(&self, entry: BlockEntry) -> bool {
        // SeqCst: [last reference] pairs with the same fence in the other holders.
        fence(SeqCst);
        self.has_one_reference(entry)
    }

    /// Names the holders that died with a traced reference to the block, and forgets them.
    #[inline]
    pub fn take_traces(&self, entry: BlockEntry, mut found: impl FnMut(Key)) {
        self.scan(entry, |cells| {
            for (word, cell) in cells.filter(|&(_, cell)| cell & TRACED != 0) {
                // A holder that released its reference and then died has changed the cell.
                let forget = || {
                    let _window = self.words.write_window();
                    word.compare_exchange(cell, 0, Relaxed, Relaxed).is_ok()
                };
                if !self.is_alive(cell) && forget() {
                    holder_of(cell).into_iter().for_each(&mut found);
                }
            }
        });
    }

    /// Looks at the cells that count for `entry`. `None` if a reference was granted meanwhile.
    #[inline]
    fn scan<R>(&self, entry: BlockEntry, look: impl FnOnce(Cells<'_>) -> R) -> Option<R> {
        let version = &self.words[Self::start_of(entry) + VERSION];
        // Acquire: [granted]
        let before = version.load(Acquire);
        let cells = LINE - FIRST_CELL + (before as u32 as usize).min(self.spill_cells());
        let seen = look(Cells { refcounts: self, entry, left: 0..cells });
        (version.load(Relaxed) == before).then_some(seen)
    }

    #[inline]
    fn is_alive(&self, cell: u64) -> bool {
        holder_of(cell).is_some_and(|holder| self.liveness.is_alive(holder))
    }
}

#[inline]
fn mark_of(process: Key) -> u64 {
    1 << (process.word() % 64)
}

#[inline]
fn holder_of(cell: u64) -> Option<Key> {
    Key::from_word(cell >> 32)
}

/// The cells that count for one entry, each with what it held when it was read.
struct Cells<'a> {
    refcounts: &'a RefcountTable,
    entry: BlockEntry,
    left: Range<usize>,
}

impl<'a> Iterator for Cells<'a> {
    type Item = (&'a AtomicU64, u64);

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        self.left.find_map(|nth| {
            let word = &self.refcounts.words[self.refcounts.cell_of(self.entry, nth)];
            // Acquire: [released]
            let cell = word.load(Acquire);
            (cell & COUNT > 0 && cell as u32 >> 12 == self.entry.0).then_some((word, cell))
        })
    }
}

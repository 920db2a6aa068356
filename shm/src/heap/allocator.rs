//! Hands out blocks from this process's segments. Its state is private, so no death can harm it.
//!
//! A byte is *in use*, *lent* (dropped here, perhaps held elsewhere), *warm* (free, with its pages)
//! or *cold* (free, zero, and without pages). A fresh page costs as much as thirty copies of it, so
//! warm bytes go first, and lent blocks are checked before cold bytes are touched.

use std::collections::VecDeque;
use std::sync::Arc;

use rustix::param::page_size;

use super::extents::{Extent, Extents};
use super::guards::{block_start, has_guards, padded};
use super::refcounts::BlockEntry;
use super::segment::{GRANULE, MAX_LEN, PAGE, Segment, SegmentId};
use crate::liveness::{Key, LivenessTable};
use crate::sys::is_guarded;
use crate::{Error, Result};

const FIRST_SEGMENT: usize = 4 << 20;
/// Touching this many cold bytes costs about as much as checking one lent block.
const BYTES_PER_CHECK: usize = 128;
/// Blocks below this size can be lent by the million, so they are listed apart from the others.
const SMALL: usize = 16 << 10;

/// The place of one block.
#[derive(Debug, Clone, Copy)]
pub struct Allocation {
    /// It has room for the guards, which count against no limit.
    extent: Extent,
    len: usize,
    pub entry: BlockEntry,
}

pub struct NewBlock {
    pub segment: Arc<Segment>,
    pub allocation: Allocation,
    pub start: usize,
    pub is_zeroed: bool,
    /// Whether no other block can be on its pages.
    pub has_own_pages: bool,
}

struct OwnSegment {
    segment: Arc<Segment>,
    free_entries: Vec<BlockEntry>,
    entries_used: u32,
}

impl OwnSegment {
    fn has_entry(&self) -> bool {
        !self.free_entries.is_empty()
            || (self.entries_used as usize) < Segment::entries_for(self.segment.len)
    }
}

pub struct Allocator {
    creator: Key,
    liveness: LivenessTable,
    /// The most bytes that may be in use, lent or warm. Unset until the first allocation.
    pub limit: Option<usize>,
    segments: Vec<OwnSegment>,
    warm: Extents,
    cold: Extents,
    /// The large blocks, then the [small](SMALL). Each list is oldest first, except while the reclaimer
    /// is partway through it.
    lent: [VecDeque<Allocation>; 2],
    lent_bytes: usize,
    /// Bytes in use or lent.
    taken_bytes: usize,
    cold_bytes_since_check: usize,
    /// The fewest warm bytes since `take_unneeded`: that many were never needed.
    least_warm: usize,
}

/// Every extent is cut to such a length, so that each block is aligned.
#[inline]
fn rounded_up(bytes: usize) -> usize {
    // Only whole pages can be protected.
    bytes.next_multiple_of(if is_guarded() { page_size() } else { GRANULE })
}

impl Allocator {
    pub fn new(creator: Key, liveness: LivenessTable) -> Self {
        Self {
            creator,
            liveness,
            limit: None,
            segments: Vec::new(),
            warm: Extents::default(),
            cold: Extents::default(),
            lent: Default::default(),
            lent_bytes: 0,
            taken_bytes: 0,
            cold_bytes_since_check: 0,
            least_warm: 0,
        }
    }

    pub fn taken_bytes(&self) -> usize {
        self.taken_bytes
    }

    pub fn warm_bytes(&self) -> usize {
        self.warm.bytes()
    }

    pub fn lent_bytes(&self) -> usize {
        self.lent_bytes
    }

    pub fn may_have_lent_to(&self, process: Key) -> bool {
        self.segments.iter().any(|own| own.segment.refcounts.may_have_holder(process))
    }

    pub fn limit(&mut self) -> usize {
        *self.limit.get_or_insert_with(|| crate::sys::memory_limit() / 4 * 3)
    }

    pub fn segment(&self, index: u32) -> Option<&Arc<Segment>> {
        self.segments.get(index as usize).map(|own| &own.segment)
    }

    pub fn allocate(&mut self, bytes: usize) -> Result<NewBlock> {
        let limit = self.limit().min(MAX_LEN) / GRANULE * GRANULE;
        if bytes > limit {
            return Err(Error::TooLarge(format!(
                "{bytes} bytes are more than the shared heap's limit of {limit}"
            )));
        }
        let len = rounded_up(bytes.max(1));
        // Blocks mostly come back in the order in which they were lent.
        for list in 0..self.lent.len() {
            while let Some(&allocation) = self.lent[list].front().filter(|it| !self.is_held(**it)) {
                self.lent[list].pop_front();
                self.take_back(allocation);
            }
        }
        if self.taken_bytes + len > limit {
            self.check_lent();
        }
        if self.taken_bytes + len > limit {
            return Err(Error::Exhausted(format!(
                "the shared heap has no room for {bytes} bytes: {} of its limit of {limit} are held",
                self.taken_bytes
            )));
        }
        let (extent, is_zeroed) = match self.take_warm(padded(len)) {
            Some(extent) => (extent, false),
            None => (self.take_cold(padded(len))?, true),
        };
        self.taken_bytes += len;
        self.cool_down_to(limit);
        self.least_warm = self.least_warm.min(self.warm.bytes());

        let own = &mut self.segments[extent.segment as usize];
        let entry = own.free_entries.pop().unwrap_or_else(|| {
            own.entries_used += 1;
            BlockEntry(own.entries_used - 1)
        });
        let start = block_start(extent.start, len);
        own.segment.refcounts.assign(entry, (start / GRANULE) as u32, (len / GRANULE) as u32);
        Ok(NewBlock {
            segment: own.segment.clone(),
            allocation: Allocation { extent, len, entry },
            start,
            is_zeroed,
            has_own_pages: is_guarded() || has_guards(len),
        })
    }

    /// This process has no more use for the block.
    pub fn free(&mut self, allocation: Allocation) {
        self.lent_bytes += allocation.len;
        self.segments[allocation.extent.segment as usize]
            .segment
            .refcounts
            .disown(allocation.entry);
        self.take_back_unless_held(allocation);
    }

    fn take_back_unless_held(&mut self, allocation: Allocation) {
        if self.is_held(allocation) {
            self.lent[usize::from(allocation.len < SMALL)].push_back(allocation)
        } else {
            self.take_back(allocation)
        }
    }

    /// Takes back every lent block that has no living holder.
    pub fn check_lent(&mut self) {
        self.cold_bytes_since_check = 0;
        self.check_some_lent(usize::MAX);
    }

    /// How many small blocks are lent.
    pub fn small_lent(&self) -> usize {
        self.lent[1].len()
    }

    /// Like [`Self::check_lent`], for the large blocks and the next `count` of the small, which take turns.
    pub fn check_some_lent(&mut self, count: usize) {
        for (list, count) in [usize::MAX, count].into_iter().enumerate() {
            for _ in 0..self.lent[list].len().min(count) {
                let Some(allocation) = self.lent[list].pop_front() else { break };
                self.take_back_unless_held(allocation);
            }
        }
        // The room of guards is warm too, once their block is free.
        self.cool_down_to(self.limit.unwrap_or(usize::MAX));
    }

    /// Removes the warm bytes that were not needed since the last call. The caller punches them,
    /// which is slow, and brings each to [`Self::add_punched`].
    pub fn take_unneeded(&mut self) -> Vec<(Arc<Segment>, Extent)> {
        let unneeded = self.take_warm_bytes(self.least_warm);
        self.least_warm = self.warm.bytes();
        unneeded
    }

    pub fn add_punched(&mut self, extent: Extent, punched: bool) {
        if !punched {
            self.warm.insert(extent);
            return;
        }
        // The pages at the edges can go too, if their other bytes are cold.
        let (merged, range) = (self.cold.insert(extent).range(), extent.range());
        let start = merged.start.max(range.start / PAGE * PAGE);
        let end = merged.end.min(range.end.next_multiple_of(PAGE));
        if (start..end) != range {
            self.segments[extent.segment as usize].segment.punch(start..end);
        }
    }

    fn is_held(&self, allocation: Allocation) -> bool {
        self.segments[allocation.extent.segment as usize]
            .segment
            .refcounts
            .is_held(allocation.entry)
    }

    fn take_back(&mut self, allocation: Allocation) {
        self.lent_bytes -= allocation.len;
        self.taken_bytes -= allocation.len;
        self.segments[allocation.extent.segment as usize].free_entries.push(allocation.entry);
        self.warm.insert(allocation.extent);
    }

    fn take_warm(&mut self, len: usize) -> Option<Extent> {
        Self::take_from(&mut self.warm, &self.segments, len).or_else(|| {
            self.cold_bytes_since_check += len;
            (self.cold_bytes_since_check / BYTES_PER_CHECK
                >= self.lent.iter().map(VecDeque::len).sum())
            .then(|| {
                self.check_lent();
                Self::take_from(&mut self.warm, &self.segments, len)
            })?
        })
    }

    fn take_cold(&mut self, len: usize) -> Result<Extent> {
        if let Some(extent) = Self::take_from(&mut self.cold, &self.segments, len) {
            return Ok(extent);
        }
        // Growing by half keeps the number of descriptors logarithmic in the heap's size.
        let total: usize = self.segments.iter().map(|own| own.segment.len).sum();
        let exact = len.next_multiple_of(PAGE);
        let roomy = (total / 2).next_multiple_of(PAGE).clamp(FIRST_SEGMENT, MAX_LEN).max(exact);
        let grown = self.grow(roomy).or_else(|_| self.grow(exact.max(4 * PAGE)));
        if grown.is_err() {
            // Warm and cold neighbours may be long enough together.
            self.check_lent();
            self.cool(self.warm.bytes());
        }
        Self::take_from(&mut self.cold, &self.segments, len)
            .ok_or_else(|| grown.expect_err("a new segment fits the block"))
    }

    fn take_from(free: &mut Extents, segments: &[OwnSegment], len: usize) -> Option<Extent> {
        free.take(len, |segment| segments[segment as usize].has_entry())
    }

    fn grow(&mut self, len: usize) -> Result<()> {
        let index = self.segments.len() as u32;
        let segment =
            Segment::create(SegmentId { creator: self.creator, index }, len, &self.liveness)?;
        let segment = Arc::new(segment);
        self.segments.push(OwnSegment { segment, free_entries: Vec::new(), entries_used: 0 });
        self.cold.insert(Extent { len, segment: index, start: 0 });
        Ok(())
    }

    /// Turns warm bytes cold until they and the taken ones fit in `limit`.
    fn cool_down_to(&mut self, limit: usize) {
        self.cool((self.taken_bytes + self.warm.bytes()).saturating_sub(limit));
    }

    /// Turns `bytes` warm bytes cold, at once.
    fn cool(&mut self, bytes: usize) {
        for (segment, extent) in self.take_warm_bytes(rounded_up(bytes)) {
            self.add_punched(extent, segment.punch(extent.range()));
        }
    }

    fn take_warm_bytes(&mut self, mut bytes: usize) -> Vec<(Arc<Segment>, Extent)> {
        let mut taken = Vec::new();
        while let Some(extent) = self.warm.take_up_to(bytes) {
            bytes -= extent.len;
            taken.push((self.segments[extent.segment as usize].segment.clone(), extent));
        }
        taken
    }
}

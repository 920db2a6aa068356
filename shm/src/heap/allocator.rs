//! Hands out blocks from this process's segments. Its state is private, so no death can harm it.
//!
//! A byte is *in use*, *lent* (dropped here, perhaps held elsewhere), *warm* (free, with its pages)
//! or *cold* (free, zero, and without pages). A fresh page costs as much as thirty copies of it, so
//! warm bytes go first, and lent blocks are checked before cold bytes are touched.

use std::collections::VecDeque;
use std::sync::Arc;

use super::extents::{Extent, Extents};
use super::ledger::Card;
use super::segment::{GRANULE, MAX_LEN, PAGE, Segment, SegmentId};
use crate::roster::{Key, Roster};
use crate::{Error, Result};

const FIRST_SEGMENT: usize = 4 << 20;
/// Touching this many cold bytes costs about as much as checking one lent block.
const BYTES_PER_CHECK: usize = 128;

/// The place of one block.
#[derive(Debug, Clone, Copy)]
pub struct Lot {
    pub extent: Extent,
    pub card: Card,
}

pub struct Allocation {
    pub segment: Arc<Segment>,
    pub lot: Lot,
    pub is_zeroed: bool,
}

struct OwnSegment {
    segment: Arc<Segment>,
    free_cards: Vec<Card>,
    cards_issued: u32,
}

impl OwnSegment {
    fn has_card(&self) -> bool {
        !self.free_cards.is_empty()
            || (self.cards_issued as usize) < Segment::cards_for(self.segment.len)
    }
}

pub struct Allocator {
    maker: Key,
    roster: Roster,
    /// The most bytes that may be in use, lent or warm. Unset until the first allocation.
    pub limit: Option<usize>,
    segments: Vec<OwnSegment>,
    warm: Extents,
    cold: Extents,
    lent: VecDeque<Lot>,
    lent_bytes: usize,
    /// Bytes in use or lent.
    taken_bytes: usize,
    cold_bytes_since_check: usize,
    /// The fewest warm bytes since `take_unneeded`: that many were never needed.
    least_warm: usize,
}

impl Allocator {
    pub fn new(maker: Key, roster: Roster) -> Self {
        Self {
            maker,
            roster,
            limit: None,
            segments: Vec::new(),
            warm: Extents::default(),
            cold: Extents::default(),
            lent: VecDeque::new(),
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

    pub fn limit(&mut self) -> usize {
        *self.limit.get_or_insert_with(|| crate::sys::memory_limit() / 4 * 3)
    }

    pub fn segment(&self, index: u32) -> Option<&Arc<Segment>> {
        self.segments.get(index as usize).map(|own| &own.segment)
    }

    pub fn allocate(&mut self, bytes: usize) -> Result<Allocation> {
        let limit = self.limit().min(MAX_LEN) / GRANULE * GRANULE;
        if bytes > limit {
            return Err(Error::TooLarge(format!(
                "{bytes} bytes are more than the shared heap's limit of {limit}"
            )));
        }
        let len = bytes.max(1).next_multiple_of(GRANULE);
        // Blocks mostly come back in the order in which they were lent.
        while let Some(&lot) = self.lent.front().filter(|&&lot| !self.is_held(lot)) {
            self.lent.pop_front();
            self.take_back(lot);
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
        let (extent, is_zeroed) = match self.take_warm(len) {
            Some(extent) => (extent, false),
            None => (self.take_cold(len)?, true),
        };
        self.taken_bytes += len;
        self.cool((self.taken_bytes + self.warm.bytes()).saturating_sub(limit));
        self.least_warm = self.least_warm.min(self.warm.bytes());

        let own = &mut self.segments[extent.segment as usize];
        let card = own.free_cards.pop().unwrap_or_else(|| {
            own.cards_issued += 1;
            Card(own.cards_issued - 1)
        });
        own.segment.ledger.issue(card, (extent.start / GRANULE) as u32, (len / GRANULE) as u32);
        Ok(Allocation { segment: own.segment.clone(), lot: Lot { extent, card }, is_zeroed })
    }

    /// This process has no more use for the block.
    pub fn free(&mut self, lot: Lot) {
        self.lent_bytes += lot.extent.len;
        self.segments[lot.extent.segment as usize].segment.ledger.disown(lot.card);
        if self.is_held(lot) { self.lent.push_back(lot) } else { self.take_back(lot) }
    }

    /// Takes back every lent block that has no living holder.
    pub fn check_lent(&mut self) {
        self.cold_bytes_since_check = 0;
        for _ in 0..self.lent.len() {
            let Some(lot) = self.lent.pop_front() else { break };
            if self.is_held(lot) { self.lent.push_back(lot) } else { self.take_back(lot) }
        }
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

    fn is_held(&self, lot: Lot) -> bool {
        self.segments[lot.extent.segment as usize].segment.ledger.is_held(lot.card)
    }

    fn take_back(&mut self, lot: Lot) {
        self.lent_bytes -= lot.extent.len;
        self.taken_bytes -= lot.extent.len;
        self.segments[lot.extent.segment as usize].free_cards.push(lot.card);
        self.warm.insert(lot.extent);
    }

    fn take_warm(&mut self, len: usize) -> Option<Extent> {
        Self::take_from(&mut self.warm, &self.segments, len).or_else(|| {
            self.cold_bytes_since_check += len;
            (self.cold_bytes_since_check / BYTES_PER_CHECK >= self.lent.len()).then(|| {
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
        free.take(len, |segment| segments[segment as usize].has_card())
    }

    fn grow(&mut self, len: usize) -> Result<()> {
        let index = self.segments.len() as u32;
        let segment = Segment::create(SegmentId { maker: self.maker, index }, len, &self.roster)?;
        let segment = Arc::new(segment);
        self.segments.push(OwnSegment { segment, free_cards: Vec::new(), cards_issued: 0 });
        self.cold.insert(Extent { len, segment: index, start: 0 });
        Ok(())
    }

    /// Turns `bytes` warm bytes cold, at once.
    fn cool(&mut self, bytes: usize) {
        for (segment, extent) in self.take_warm_bytes(bytes) {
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

//! A set of free byte ranges that merges neighbours and finds the best fit.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

/// A range of bytes in one of this process's segments. They sort by length first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Extent {
    pub len: usize,
    pub segment: u32,
    pub start: usize,
}

impl Extent {
    pub fn range(self) -> Range<usize> {
        self.start..self.start + self.len
    }
}

#[derive(Debug, Default)]
pub struct Extents {
    by_place: BTreeMap<(u32, usize), Extent>,
    by_len: BTreeSet<Extent>,
    bytes: usize,
}

impl Extents {
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Adds an extent, and returns what it became by merging.
    pub fn insert(&mut self, mut extent: Extent) -> Extent {
        let before = self.by_place.range((extent.segment, 0)..(extent.segment, extent.start));
        if let Some((_, &before)) = before.last().filter(|(_, it)| it.range().end == extent.start) {
            self.remove(before);
            extent = Extent { len: before.len + extent.len, ..before };
        }
        if let Some(&after) = self.by_place.get(&(extent.segment, extent.range().end)) {
            self.remove(after);
            extent.len += after.len;
        }
        self.add(extent);
        extent
    }

    /// Cuts `len` bytes from the smallest extent that has them, among the usable segments.
    pub fn take(&mut self, len: usize, usable: impl Fn(u32) -> bool) -> Option<Extent> {
        let mut fitting = self.by_len.range(Extent { len, segment: 0, start: 0 }..);
        let found = *fitting.find(|extent| usable(extent.segment))?;
        self.remove(found);
        if found.len > len {
            self.add(Extent { len: found.len - len, start: found.start + len, ..found });
        }
        Some(Extent { len, ..found })
    }

    /// Cuts up to `len` bytes from the end of the largest extent.
    pub fn take_up_to(&mut self, len: usize) -> Option<Extent> {
        let largest = *self.by_len.last().filter(|_| len > 0)?;
        self.remove(largest);
        let kept = largest.len.saturating_sub(len);
        if kept > 0 {
            self.add(Extent { len: kept, ..largest });
        }
        Some(Extent { len: largest.len - kept, start: largest.start + kept, ..largest })
    }

    fn add(&mut self, extent: Extent) {
        self.by_place.insert((extent.segment, extent.start), extent);
        self.by_len.insert(extent);
        self.bytes += extent.len;
    }

    fn remove(&mut self, extent: Extent) {
        self.by_place.remove(&(extent.segment, extent.start));
        self.by_len.remove(&extent);
        self.bytes -= extent.len;
    }
}

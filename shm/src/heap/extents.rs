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
    /// The one that was added last is in neither tree, since it is likely to be cut or merged next.
    latest: Option<Extent>,
    bytes: usize,
}

impl Extents {
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Adds an extent, and returns what it became by merging.
    pub fn insert(&mut self, mut extent: Extent) -> Extent {
        let Extent { segment, start, .. } = extent;
        let ends_here = |it: &Extent| it.segment == segment && it.range().end == start;
        let before = || self.by_place.range(..(segment, start)).next_back().map(|it| *it.1);
        if let Some(before) = self.latest.filter(ends_here).or_else(|| before().filter(ends_here)) {
            self.remove(before);
            extent = Extent { len: before.len + extent.len, ..before };
        }
        let end = (segment, extent.range().end);
        let after = self.latest.filter(|it| (it.segment, it.start) == end);
        if let Some(after) = after.or_else(|| self.by_place.get(&end).copied()) {
            self.remove(after);
            extent.len += after.len;
        }
        self.add(extent);
        extent
    }

    /// Cuts `len` bytes from the smallest extent that has them, among the usable segments.
    pub fn take(&mut self, len: usize, usable: impl Fn(u32) -> bool) -> Option<Extent> {
        let mut fitting = self.by_len.range(Extent { len, segment: 0, start: 0 }..);
        let latest = self.latest.iter().filter(|it| it.len >= len && usable(it.segment));
        let found = *latest.chain(fitting.find(|it| usable(it.segment))).min()?;
        self.remove(found);
        if found.len > len {
            self.add(Extent { len: found.len - len, start: found.start + len, ..found });
        }
        Some(Extent { len, ..found })
    }

    /// Cuts up to `len` bytes from the end of the largest extent.
    pub fn take_up_to(&mut self, len: usize) -> Option<Extent> {
        let largest = self.by_len.last().copied().max(self.latest).filter(|_| len > 0)?;
        self.remove(largest);
        let kept = largest.len.saturating_sub(len);
        if kept > 0 {
            self.add(Extent { len: kept, ..largest });
        }
        Some(Extent { len: largest.len - kept, start: largest.start + kept, ..largest })
    }

    fn add(&mut self, extent: Extent) {
        if let Some(earlier) = self.latest.replace(extent) {
            self.by_place.insert((earlier.segment, earlier.start), earlier);
            self.by_len.insert(earlier);
        }
        self.bytes += extent.len;
    }

    fn remove(&mut self, extent: Extent) {
        if self.latest.take_if(|it| *it == extent).is_none() {
            self.by_place.remove(&(extent.segment, extent.start));
            self.by_len.remove(&extent);
        }
        self.bytes -= extent.len;
    }
}

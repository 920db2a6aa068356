//! Keeps track of the copies that other hosts have of a block, without holding the block.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use super::refcounts::BlockEntry;
use super::{Bytes, Heap, Segment};

/// Some hosts. Those whose numbers differ by a multiple of 64 are not told apart.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct HostSet(u64);

impl HostSet {
    /// This set with one more.
    #[must_use]
    pub fn with(self, host: u32) -> Self {
        Self(self.0 | 1 << (host % 64))
    }

    /// Whether `host` is in it.
    pub fn contains(self, host: u32) -> bool {
        self.with(host) == self
    }
}

/// Names a block among all that a liveness table's processes have ever made.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct BlockName {
    segment: u64,
    entry: BlockEntry,
    epoch: u64,
}

/// Recognises immutable bytes when they come by again.
#[derive(Debug, Clone)]
pub struct Fingerprint {
    /// The block.
    pub block: BlockName,
    /// The bytes, from the start of its segment.
    pub range: Range<usize>,
    segment: Weak<Segment>,
}

impl Fingerprint {
    /// Whether some process may still have these bytes.
    pub fn is_current(&self, heap: &Heap) -> bool {
        self.segment.upgrade().is_some_and(|segment| {
            let (epoch, is_with_creator) = segment.refcounts.epoch_of(self.block.entry);
            epoch == self.block.epoch
                && (is_with_creator && heap.liveness.is_alive(segment.id.creator)
                    || segment.refcounts.is_held(self.block.entry))
        })
    }
}

impl Bytes {
    /// What to recognise them by.
    pub fn fingerprint(&self) -> Fingerprint {
        let (segment, entry) = (&self.0.block.segment, self.0.block.entry());
        let epoch = segment.refcounts.epoch_of(entry).0;
        Fingerprint {
            block: BlockName { segment: segment.id.word(), entry, epoch },
            range: self.0.offset..self.0.offset + self.0.len,
            segment: Arc::downgrade(segment),
        }
    }

    /// The hosts that this process has sent their block to.
    pub fn hosts(&self) -> HostSet {
        HostSet(self.0.block.hosts.load(Relaxed))
    }

    /// A small part does not count for the block.
    pub(crate) fn note_sent_to(&self, host: u32) {
        let block = &self.0.block;
        if 2 * self.len() > block.segment.place(block.entry()).len() {
            block.hosts.fetch_or(HostSet::default().with(host).0, Relaxed);
        }
    }
}

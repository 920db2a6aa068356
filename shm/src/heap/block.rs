//! This process's claim on one block. Dropping it gives the claim up.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64};

use super::allocator::Allocation;
use super::reclaimer::NEGLIGIBLE;
use super::refcounts::{BlockEntry, BlockRef};
use super::segment::Segment;
use super::state::{Heap, Reclaimer};
use crate::liveness::Lease;
use crate::sync::lock;
use crate::{Error, Result};

#[cold]
pub fn too_many_holders() -> Error {
    Error::Exhausted("a segment's blocks have too many holders".into())
}

pub struct Block {
    pub segment: Arc<Segment>,
    /// The other hosts that this process has sent it to.
    pub(super) hosts: AtomicU64,
    /// Whether this process, which is guarded, can write to it now. Its handles order the changes.
    pub is_writable: AtomicBool,
    claim: Claim,
}

enum Claim {
    Made(Arc<Heap>, Allocation),
    Received(Arc<Inbox>, BlockRef),
    /// Under the process's own key.
    Traced(Arc<Heap>, BlockRef),
}

/// What one link has delivered to this process is held under a key of its own. A sender that is
/// killed between counting a reference and sending it leaves a count that nobody will lower; it
/// lapses with this key, when the link and everything that came over it are gone.
pub struct Inbox {
    pub heap: Arc<Heap>,
    pub lease: Lease,
}

impl Block {
    #[inline]
    fn new(segment: Arc<Segment>, claim: Claim) -> Self {
        Self { segment, hosts: 0.into(), is_writable: false.into(), claim }
    }

    pub(super) fn made(heap: Arc<Heap>, segment: Arc<Segment>, allocation: Allocation) -> Self {
        Self::new(segment, Claim::Made(heap, allocation))
    }

    pub fn received(inbox: Arc<Inbox>, segment: Arc<Segment>, reference: BlockRef) -> Self {
        Self::new(segment, Claim::Received(inbox, reference))
    }

    /// A new reference of this process to the same block.
    pub(super) fn trace(&self, heap: &Arc<Heap>) -> Result<Self> {
        let reference = self
            .segment
            .refcounts
            .grant_traced(self.entry(), heap.key)
            .ok_or_else(too_many_holders)?;
        Ok(Self::new(self.segment.clone(), Claim::Traced(heap.clone(), reference)))
    }

    pub fn entry(&self) -> BlockEntry {
        match &self.claim {
            Claim::Made(_, allocation) => allocation.entry,
            Claim::Received(_, reference) | Claim::Traced(_, reference) => reference.entry,
        }
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        if self.segment.generation().is_inherited() {
            return;
        }
        let (heap, reference) = match &self.claim {
            Claim::Made(heap, allocation) => return heap.free(*allocation),
            Claim::Received(inbox, reference) => (&inbox.heap, *reference),
            Claim::Traced(heap, reference) => (heap, *reference),
        };
        let is_orphan = || !heap.liveness.is_alive(self.segment.id.creator);
        // Asked first: a creator that dies after the release may have reused the block's bytes.
        let was_orphan = is_orphan();
        self.segment.release(reference);
        if was_orphan && !self.segment.refcounts.is_held(reference.entry) {
            self.segment.punch(self.segment.place(reference.entry));
        }
        if was_orphan || is_orphan() {
            Reclaimer::wake(heap);
        }
    }
}

impl Heap {
    fn free(self: &Arc<Self>, allocation: Allocation) {
        let mut allocator = lock(&self.allocator);
        allocator.free(allocation);
        let spare = allocator.warm_bytes() + allocator.lent_bytes();
        drop(allocator);
        if spare > NEGLIGIBLE {
            Reclaimer::notify(self);
        }
    }
}

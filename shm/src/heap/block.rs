//! This process's claim on one block. Dropping it gives the claim up.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use super::allocator::Lot;
use super::janitor::Janitor;
use super::ledger::{Card, Hold};
use super::{Heap, Segment};
use crate::roster::Seat;
use crate::{Error, Result};

#[cold]
pub fn too_many_holders() -> Error {
    Error::Exhausted("a segment's blocks have too many holders".into())
}

pub struct Block {
    pub segment: Arc<Segment>,
    /// The other hosts that this process has sent it to.
    pub(super) hosts: AtomicU64,
    claim: Claim,
}

enum Claim {
    Made(Arc<Heap>, Lot),
    Received(Arc<Inbox>, Hold),
    /// Under the process's own key.
    Traced(Arc<Heap>, Hold),
}

/// What one link has delivered to this process is held under a key of its own. A sender that is
/// killed between counting a hold and sending it leaves a count that nobody will lower; it lapses
/// with this key, when the link and everything that came over it are gone.
pub struct Inbox {
    pub heap: Arc<Heap>,
    pub seat: Seat,
}

impl Block {
    pub(super) fn made(heap: Arc<Heap>, segment: Arc<Segment>, lot: Lot) -> Self {
        Self { segment, hosts: 0.into(), claim: Claim::Made(heap, lot) }
    }

    pub fn received(inbox: Arc<Inbox>, segment: Arc<Segment>, hold: Hold) -> Self {
        Self { segment, hosts: 0.into(), claim: Claim::Received(inbox, hold) }
    }

    /// A new hold of this process on the same block.
    pub(super) fn trace(&self, heap: &Arc<Heap>) -> Result<Self> {
        let hold =
            self.segment.ledger.grant_traced(self.card(), heap.key).ok_or_else(too_many_holders)?;
        Ok(Self {
            segment: self.segment.clone(),
            hosts: 0.into(),
            claim: Claim::Traced(heap.clone(), hold),
        })
    }

    pub fn card(&self) -> Card {
        match &self.claim {
            Claim::Made(_, lot) => lot.card,
            Claim::Received(_, hold) | Claim::Traced(_, hold) => hold.card,
        }
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        if self.segment.generation().is_inherited() {
            return;
        }
        let (heap, hold) = match &self.claim {
            Claim::Made(heap, lot) => return heap.free(*lot),
            Claim::Received(inbox, hold) => (&inbox.heap, *hold),
            Claim::Traced(heap, hold) => (heap, *hold),
        };
        let is_orphan = || !heap.roster.is_alive(self.segment.id.maker);
        // Asked first: a maker that dies after the release may have reused the block's bytes.
        let was_orphan = is_orphan();
        self.segment.release(hold);
        if was_orphan && !self.segment.ledger.is_held(hold.card) {
            self.segment.punch(self.segment.place(hold.card));
        }
        if was_orphan || is_orphan() {
            Janitor::summon(heap);
        }
    }
}

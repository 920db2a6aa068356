//! A block that several processes use at once, through atomics.

use std::sync::atomic::AtomicU64;

use super::{Bytes, Span};
use crate::Result;

/// It is mapped for writing, unless the process is guarded.
pub(super) struct Words {
    pub bytes: Bytes,
    start: *const AtomicU64,
}

// SAFETY: `start` points into a mapping that `bytes` keeps alive, and any thread may use it.
unsafe impl Send for Words {}
// SAFETY: it gives out only atomics.
unsafe impl Sync for Words {}

impl Words {
    pub fn new(bytes: Bytes) -> Result<Self> {
        let Span { block, offset, len, .. } = &bytes.0;
        let start = block.segment.aliased_address(*offset..offset + len)?.cast();
        Ok(Self { bytes, start })
    }

    /// Empty in a forked child.
    #[inline(always)]
    pub fn get(&self) -> &[AtomicU64] {
        if self.bytes.0.generation.is_inherited() || !self.start.is_aligned() {
            return &[];
        }
        // SAFETY: the range is mapped and aligned. Each process uses it only through this slice, and
        // a peer is trusted to name no other block as such a one.
        unsafe { std::slice::from_raw_parts(self.start, self.bytes.0.len / 8) }
    }
}

/// Where a span lies. A peer that has been sent a copy in its place can tell by this.
pub(super) fn origin_of(span: &Span) -> [u64; 2] {
    [span.block.segment.id.word(), span.offset as u64]
}

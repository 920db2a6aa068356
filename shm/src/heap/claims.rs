//! Lets several processes change one block, each claiming its next run of bytes when it is free.
//!
//! A second block has two counts of bytes: those that are claimed, and those that are finished. The
//! owner has its bytes back only when the two agree, so never while anyone can write to them.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::words::{Words, origin_of};
use super::{Bytes, BytesMut, Heap};
use crate::Result;
use crate::frame::Attachment;

/// The value of `claimed` once no more runs may be claimed.
const CLOSED: u64 = u64::MAX;

struct Counts<'a> {
    /// Where this block and the bytes were made, by which a copy of either is known.
    origins: &'a [AtomicU64; 4],
    claimed: &'a AtomicU64,
    finished: &'a AtomicU64,
}

fn counts_in(words: &Words) -> Option<Counts<'_>> {
    let (origins, [claimed, finished]) = words.get().split_first_chunk()? else { return None };
    Some(Counts { origins, claimed, finished })
}

/// The owner's end. Once it is dropped, no further run is claimed.
pub struct Claims {
    /// `None` only while it is being consumed.
    bytes: Option<BytesMut>,
    counts: Words,
}

impl Claims {
    /// Offers all of `bytes`.
    pub fn new(heap: &Arc<Heap>, bytes: BytesMut) -> Result<Self> {
        let mut block = heap.allocate(6 * 8)?;
        let words = [origin_of(block.span()), origin_of(bytes.span()), [0, 0]];
        block.copy_from_slice(bytemuck::cast_slice(&words));
        Ok(Self { bytes: Some(bytes), counts: Words::new(block.freeze())? })
    }

    /// What [`Claimant::open`] takes. The bytes change although they travel as shared ones, so they must
    /// not go to a bridge, which would keep a copy of them.
    pub fn attachments(&self) -> impl Iterator<Item = Attachment> {
        let bytes = self.bytes.iter().map(|it| Bytes(it.span().clone()));
        bytes.chain([self.counts.bytes.clone()]).map(Attachment::Shared)
    }

    /// Whether every byte is finished.
    pub fn is_finished(&self) -> bool {
        let len = self.bytes.as_ref().map(|it| it.span().len as u64);
        counts_in(&self.counts).map(|it| it.finished.load(Relaxed)) == len
    }

    /// The bytes, and how many of the first are finished. `None` if a run is claimed and is not.
    pub fn close(mut self) -> Option<(BytesMut, usize)> {
        let counts = counts_in(&self.counts)?;
        let claimed = counts.claimed.swap(CLOSED, Relaxed);
        // Acquire: [run finished]
        let is_settled = counts.finished.load(Acquire) == claimed;
        self.bytes.take().filter(|_| is_settled).zip(Some(claimed as usize))
    }
}

impl Drop for Claims {
    fn drop(&mut self) {
        counts_in(&self.counts).inspect(|it| it.claimed.store(CLOSED, Relaxed));
    }
}

/// The end that changes bytes.
pub struct Claimant {
    bytes: Bytes,
    start: *mut u8,
    counts: Words,
}

impl Claimant {
    /// `None` unless the attachments are the very memory that the owner has, and can be written to.
    pub fn open(attachments: [Attachment; 2]) -> Option<Self> {
        let [Attachment::Shared(bytes), Attachment::Shared(counts)] = attachments else {
            return None;
        };
        let (start, counts) = (bytes.address_for_writing().ok()?, Words::new(counts).ok()?);
        let origins = counts_in(&counts)?.origins.each_ref().map(|it| it.load(Relaxed));
        if origins != [origin_of(&counts.bytes.0), origin_of(&bytes.0)].as_flattened() {
            return None;
        }
        bytes.0.guard();
        Some(Self { bytes, start, counts })
    }

    /// Claims the next run and lets `change` have it. `run_len` gives its length, from the number of
    /// bytes that are left. False if there was none.
    pub fn change_next(
        &mut self,
        run_len: impl Fn(usize) -> usize,
        change: impl FnOnce(&mut [u8]),
    ) -> bool {
        let Some(Counts { claimed, finished, .. }) = counts_in(&self.counts) else { return false };
        let mut len = 0;
        let claim = |start: u64| {
            let left = self.bytes.0.len.checked_sub(start as usize).filter(|&left| left > 0)?;
            len = run_len(left).min(left);
            Some(start + len as u64)
        };
        let Ok(start) = claimed.fetch_update(Relaxed, Relaxed, claim) else { return false };
        // SAFETY: the run lies within the bytes, which are mapped for writing. The count only rises,
        // so nobody else has claimed it, and the owner leaves it alone until it is finished.
        change(unsafe { std::slice::from_raw_parts_mut(self.start.add(start as usize), len) });
        // A child that `change` has forked must not count it a second time.
        if self.bytes.check().is_ok() {
            // Release: [run finished]
            finished.fetch_add(len as u64, Release);
        }
        true
    }
}

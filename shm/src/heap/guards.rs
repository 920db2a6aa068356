//! Pages beside a large block that fault when they are touched.
//!
//! The allocator leaves room for them. A process protects them, in its own mapping, when it is to write
//! to the block, and leaves them so until it gets another block in their place. So a buffer that goes
//! round costs no system call.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use rustix::param::page_size;

use crate::Result;
use crate::sync::lock;
use crate::sys::Mapping;

/// Blocks of at least this many bytes have guards.
pub const GUARDED: usize = 64 << 10;
/// Each splits a mapping in three, and the kernel allows a process 65,530.
const MOST_GUARDS: usize = 8192;

/// How many this process has.
static COUNT: AtomicUsize = AtomicUsize::new(0);

fn guard_len() -> usize {
    page_size().max(16 << 10)
}

/// The largest blocks fill a segment, and leave no room for them.
pub fn has_guards(len: usize) -> bool {
    len >= GUARDED && len.div_ceil(1 << 20) < 1 << 20
}

/// The bytes that a block of `len` takes, with its guards and their alignment.
pub fn padded(len: usize) -> usize {
    if !has_guards(len) {
        len
    } else {
        len.next_multiple_of(page_size()) + 2 * guard_len() + page_size()
    }
}

/// Where that block starts, if those bytes start at `start`.
pub fn block_start(start: usize, len: usize) -> usize {
    if !has_guards(len) { start } else { start.next_multiple_of(page_size()) + guard_len() }
}

/// Those of one segment.
#[derive(Default)]
pub struct Guards {
    starts: Mutex<BTreeSet<usize>>,
    /// Relaxed: a block is released between its guard's being set and any other block's being there.
    has_any: AtomicBool,
}

impl Guards {
    /// Guards the block that starts at `start`, and the one that ends at `end`.
    pub fn set(&self, mapping: &Mapping, start: Option<usize>, end: Option<usize>) {
        let before = start.and_then(|it| it.checked_sub(guard_len()));
        let wanted = [before, end.map(|it| it.next_multiple_of(page_size()))];
        let mut starts = lock(&self.starts);
        for guard in wanted.into_iter().flatten() {
            let pages = guard..guard + guard_len();
            // At the limit, most guards will be those of blocks that have gone.
            let in_the_way =
                if COUNT.load(Relaxed) < MOST_GUARDS { pages.clone() } else { 0..mapping.len() };
            if starts.contains(&guard) || Self::remove(&mut starts, mapping, in_the_way).is_err() {
                continue;
            }
            // SAFETY: the allocator keeps these pages free for as long as the block is held, and
            // `clear` comes before any other block's use.
            if COUNT.load(Relaxed) < MOST_GUARDS && unsafe { mapping.forbid(pages) } {
                starts.insert(guard);
                COUNT.fetch_add(1, Relaxed);
                self.has_any.store(true, Relaxed);
            }
        }
    }

    /// Must come before bytes are used.
    #[inline]
    pub fn clear(&self, mapping: &Mapping, range: Range<usize>) -> Result<()> {
        match self.has_any.load(Relaxed) {
            true => Self::remove(&mut lock(&self.starts), mapping, range),
            false => Ok(()),
        }
    }

    fn remove(starts: &mut BTreeSet<usize>, mapping: &Mapping, range: Range<usize>) -> Result<()> {
        let first = (range.start + 1).saturating_sub(guard_len());
        while let Some(&guard) = starts.range(first..range.end).next() {
            mapping.allow_writes(guard..guard + guard_len())?;
            starts.remove(&guard);
            COUNT.fetch_sub(1, Relaxed);
        }
        Ok(())
    }
}

impl Drop for Guards {
    fn drop(&mut self) {
        COUNT.fetch_sub(self.starts.get_mut().map_or(0, |it| it.len()), Relaxed);
    }
}

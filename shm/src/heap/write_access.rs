//! In a [guarded](crate::sys::guard_memory) process, a block's pages are writable only while a mutable
//! handle on them is in use: not while that waits in a queue, or has been sent away.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use rustix::param::page_size;

use super::Block;
use crate::Result;

/// The parts of a handle that is split share one, since they may share pages.
pub struct WriteAccess {
    block: Arc<Block>,
    pages: Range<usize>,
}

impl WriteAccess {
    /// A closed one. `bytes` must have their pages to themselves.
    pub fn new(block: Arc<Block>, bytes: Range<usize>) -> Arc<Self> {
        Arc::new(Self { block, pages: bytes.start..bytes.end.next_multiple_of(page_size()) })
    }

    #[inline(never)]
    pub fn open(&self) -> Result<()> {
        if !self.block.is_writable.load(Relaxed) {
            self.block.segment.data()?.allow_writes(self.pages.clone())?;
            self.block.is_writable.store(true, Relaxed);
        }
        Ok(())
    }

    pub fn close(&self) {
        let deny = || self.block.segment.data().is_ok_and(|it| it.deny_writes(self.pages.clone()));
        if self.block.is_writable.load(Relaxed) && deny() {
            self.block.is_writable.store(false, Relaxed);
        }
    }
}

impl Drop for WriteAccess {
    fn drop(&mut self) {
        self.close();
    }
}

//! In a *guarded* process, shared memory is read-only except while this crate writes to it.
//!
//! A stray write to a ring, a record or a count is then a fault, which ends the process that made it
//! before any other has seen it. Protection belongs to a whole process, so a mapping is open to all its
//! threads during the moment in which one of them writes.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError};

use super::memory::Mapping;

/// Relaxed: it is set before there is anything to guard.
static IS_GUARDED: AtomicBool = AtomicBool::new(false);

/// Makes this process a guarded one. It must come before any shared memory is mapped.
pub fn guard_memory() {
    IS_GUARDED.store(true, Relaxed);
}

#[inline]
pub(crate) fn is_guarded() -> bool {
    IS_GUARDED.load(Relaxed)
}

/// A mapping that is writable only while it has a [`WriteWindow`].
pub(crate) struct Protected {
    mapping: Arc<Mapping>,
    windows: Mutex<usize>,
}

impl Protected {
    pub fn new(mapping: Arc<Mapping>) -> Arc<Self> {
        mapping.deny_writes(0..mapping.len());
        Arc::new(Self { mapping, windows: Mutex::new(0) })
    }

    #[cold]
    #[inline(never)]
    pub fn open(self: &Arc<Self>) -> WriteWindow {
        let mut windows = self.windows.lock().unwrap_or_else(PoisonError::into_inner);
        if *windows == 0 {
            // If the kernel refuses, the write faults, and the supervisor replaces this process.
            let _ = self.mapping.allow_writes(0..self.mapping.len());
        }
        *windows += 1;
        WriteWindow(self.clone())
    }
}

/// Keeps a mapping writable. No code of the user's may run meanwhile.
pub struct WriteWindow(Arc<Protected>);

impl Drop for WriteWindow {
    #[cold]
    #[inline(never)]
    fn drop(&mut self) {
        let Protected { mapping, windows } = &*self.0;
        let mut windows = windows.lock().unwrap_or_else(PoisonError::into_inner);
        *windows -= 1;
        if *windows == 0 {
            mapping.deny_writes(0..mapping.len());
        }
    }
}

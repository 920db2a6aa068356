//! In a *guarded* process, shared memory is read-only except while this crate writes to it.
//!
//! A stray write to a ring, a record or a count is then a fault, which ends the process that made it
//! before any other has seen it. Protection belongs to a whole process, so a mapping is open to all its
//! threads during the moment in which one of them writes.

use std::mem::ManuallyDrop;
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
    fn open(self: &Arc<Self>) -> Arc<Self> {
        let mut windows = self.windows.lock().unwrap_or_else(PoisonError::into_inner);
        if *windows == 0 {
            // If the kernel refuses, the write faults, and the supervisor replaces this process.
            let _ = self.mapping.allow_writes(0..self.mapping.len());
        }
        *windows += 1;
        self.clone()
    }

    #[cold]
    #[inline(never)]
    fn close(self: Arc<Self>) {
        let mut windows = self.windows.lock().unwrap_or_else(PoisonError::into_inner);
        *windows -= 1;
        if *windows == 0 {
            self.mapping.deny_writes(0..self.mapping.len());
        }
    }
}

/// Keeps a mapping writable, if it is protected. No code of the user's may run meanwhile.
#[must_use]
pub struct WriteWindow(ManuallyDrop<Option<Arc<Protected>>>);

impl WriteWindow {
    #[inline(always)]
    pub(crate) fn open(mapping: Option<&Arc<Protected>>) -> Self {
        Self(ManuallyDrop::new(mapping.map(Protected::open)))
    }
}

impl Drop for WriteWindow {
    #[inline(always)]
    fn drop(&mut self) {
        if let Some(mapping) = self.0.take() {
            mapping.close();
        }
    }
}

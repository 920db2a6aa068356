//! Atomics and futexes, or loom's models of them, so that loom checks the real protocols.

use std::arch::asm;
use std::ops::{Deref, Range};
use std::ptr::NonNull;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

#[cfg(loom)]
pub use loom::sync::atomic::fence;
#[cfg(not(loom))]
pub use std::sync::atomic::{AtomicU32, AtomicU64, fence};

#[cfg(loom)]
pub(crate) use crate::modelled::{AtomicU32, AtomicU64, futex};
use crate::sys::{Mapping, Protected, WriteWindow, is_guarded};

/// Locks a mutex. Poisoning is ignored, because none of ours is held while user code runs.
#[inline]
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// An atomic integer: every bit pattern is valid, and anyone may write it at any time.
/// [`Atomics`] relies on that, so the trait is not exported.
pub trait Word: Default + Send + Sync + 'static {}
impl Word for AtomicU32 {}
impl Word for AtomicU64 {}

/// A shared slice of atomics that keeps its memory mapped.
pub struct Atomics<A> {
    words: NonNull<[A]>,
    /// In a guarded process, how its mapping is made writable.
    protected: Option<Arc<Protected>>,
    owner: Arc<dyn Send + Sync>,
}

// SAFETY: it is a shared reference to atomics, kept valid by an owner that is `Send + Sync`.
unsafe impl<A: Word> Send for Atomics<A> {}
// SAFETY: as for `Send`.
unsafe impl<A: Word> Sync for Atomics<A> {}

impl<A: Word> Atomics<A> {
    /// The whole of a writable mapping.
    pub fn over(mapping: Mapping) -> Self {
        let start = NonNull::new(mapping.start().cast()).expect("no mapping starts at null");
        let words = NonNull::slice_from_raw_parts(start, mapping.len() / size_of::<A>());
        let mapping = Arc::new(mapping);
        Self {
            words,
            protected: is_guarded().then(|| Protected::new(mapping.clone())),
            owner: mapping,
        }
    }

    /// Zeros in private memory, for running a protocol between threads.
    pub fn private(len: usize) -> Self {
        let owner = Arc::new((0..len).map(|_| A::default()).collect::<Vec<_>>());
        Self { words: NonNull::from(owner.as_slice()), protected: None, owner }
    }

    /// A part of this slice.
    pub fn part(&self, range: Range<usize>) -> Self {
        let (protected, owner) = (self.protected.clone(), self.owner.clone());
        Self { words: NonNull::from(&self[range]), protected, owner }
    }

    /// Every write needs one of these, in case the process is [guarded](crate::sys::guard_memory).
    #[inline(always)]
    pub(crate) fn write_window(&self) -> WriteWindow {
        WriteWindow::open(self.protected.as_ref())
    }

    /// Whether it is writable only in a [window](Self::write_window).
    #[inline(always)]
    pub(crate) fn is_protected(&self) -> bool {
        self.protected.is_some()
    }
}

impl<A: Word> Clone for Atomics<A> {
    fn clone(&self) -> Self {
        self.part(0..self.len())
    }
}

impl<A: Word> Deref for Atomics<A> {
    type Target = [A];

    #[inline]
    fn deref(&self) -> &[A] {
        // SAFETY: `owner` keeps the aligned memory alive, and it is only ever used as atomics.
        unsafe { self.words.as_ref() }
    }
}

#[cfg(not(loom))]
pub(crate) use crate::sys::futex;

/// Asks for the first two cache lines of `value` early, in order to write to them.
#[inline(always)]
pub fn prefetch_all<T>(value: &T) {
    let address = std::ptr::from_ref(value).cast::<u8>();
    prefetch_at(address, true);
    prefetch_at(address.wrapping_add(size_of::<T>().clamp(1, 128) - 1), true);
}

/// Asks for the cache line of `word` early, in a state that allows writing if `for_writing`.
#[inline(always)]
pub fn prefetch<A>(word: &A, for_writing: bool) {
    prefetch_at(std::ptr::from_ref(word).cast(), for_writing);
}

#[inline(always)]
fn prefetch_at(address: *const u8, for_writing: bool) {
    // SAFETY: a prefetch is only a hint; it neither faults nor changes memory.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        match for_writing {
            true => {
                asm!("prefetchw [{}]", in(reg) address, options(nostack, readonly, preserves_flags))
            }
            false => {
                asm!("prefetcht0 [{}]", in(reg) address, options(nostack, readonly, preserves_flags))
            }
        }
        #[cfg(target_arch = "aarch64")]
        match for_writing {
            true => {
                asm!("prfm pstl1keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags))
            }
            false => {
                asm!("prfm pldl1keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags))
            }
        }
    }
}

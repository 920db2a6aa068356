//! A lock between the threads of one process, which is released by a plain store.
//!
//! The standard one releases with a read-modify-write, which costs a sixth of a channel's item.
//! Without it, the releaser can miss a thread that is just going to sleep. That thread therefore looks
//! again for a while after it has said so, which outlasts any store buffer, and its sleep is bounded.

use std::cell::UnsafeCell;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::compiler_fence;
use std::time::Duration;

use crate::sync::{AtomicU32, futex};

/// A holder may be polling a ring for as long as this takes.
const SPINS: u32 = if cfg!(loom) { 4 } else { 128 };
const LONGEST_SLEEP: Duration = Duration::from_millis(10);

/// A mutex with no poisoning.
pub struct QuickLock<T> {
    is_held: AtomicU32,
    /// Whether a thread may be asleep that nobody has woken.
    has_sleeper: AtomicU32,
    value: UnsafeCell<T>,
}

// SAFETY: only the one guard reaches the value, from whichever thread has it.
unsafe impl<T: Send> Sync for QuickLock<T> {}

impl<T> QuickLock<T> {
    /// One that is not held.
    pub fn new(value: T) -> Self {
        Self { is_held: <_>::default(), has_sleeper: <_>::default(), value: value.into() }
    }

    /// Waits for it.
    #[inline(always)]
    pub fn lock(&self) -> QuickGuard<'_, T> {
        if !self.try_take() {
            self.wait();
        }
        QuickGuard(self, PhantomData)
    }

    #[inline(always)]
    fn try_take(&self) -> bool {
        // Acquire: [unlocked]
        self.is_held.swap(1, Acquire) == 0
    }

    #[cold]
    fn wait(&self) {
        let spin = |times| {
            (0..times).any(|_| {
                std::hint::spin_loop();
                self.is_held.load(Relaxed) == 0 && self.try_take()
            })
        };
        if spin(SPINS) {
            return;
        }
        loop {
            // Also by a thread that has been woken, on behalf of those that still sleep.
            // SeqCst: [napping]
            self.has_sleeper.store(1, SeqCst);
            if spin(SPINS / 4) {
                return;
            }
            futex::nap(&self.has_sleeper, 1, LONGEST_SLEEP);
        }
    }

    #[cold]
    fn wake_one(&self) {
        self.has_sleeper.store(0, Relaxed);
        futex::end_nap(&self.has_sleeper);
    }
}

/// Holds a [`QuickLock`].
pub struct QuickGuard<'a, T>(&'a QuickLock<T>, PhantomData<&'a mut T>);

impl<T> Deref for QuickGuard<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: this is the only guard.
        unsafe { &*self.0.value.get() }
    }
}

impl<T> DerefMut for QuickGuard<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: this is the only guard, and it is borrowed mutably.
        unsafe { &mut *self.0.value.get() }
    }
}

impl<T> Drop for QuickGuard<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        // Release: [unlocked]
        self.0.is_held.store(0, Release);
        // SeqCst: [napping] binds only the compiler; the top of the file says why that will do.
        compiler_fence(SeqCst);
        if self.0.has_sleeper.load(Relaxed) != 0 {
            self.0.wake_one();
        }
    }
}

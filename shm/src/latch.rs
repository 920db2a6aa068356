//! A lock between the threads of one process, whose release is a plain store.
//!
//! A call takes its link's lock four times, and a mutex's atomic release would cost a tenth of the
//! whole call. Without one, the holder can miss a thread that has only just begun to sleep, so
//! sleepers also look again by themselves.

use std::cell::UnsafeCell;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use rustix::thread::futex::{self, Flags, Timespec};

const SPINS: u32 = 32;
/// The longest that a missed sleeper waits.
const SECOND_LOOK: Timespec = Timespec { tv_sec: 0, tv_nsec: 200_000 };

/// Mutual exclusion for short sections. It is not poisoned by a panic.
pub struct Latch<T> {
    is_held: AtomicU32,
    /// Set by each thread before it sleeps, and by one that got the latch after sleeping.
    has_sleepers: AtomicU32,
    value: UnsafeCell<T>,
}

// SAFETY: the value is reached only through a guard, of which there is one at a time.
unsafe impl<T: Send> Sync for Latch<T> {}

impl<T> Latch<T> {
    /// An open latch around `value`.
    pub fn new(value: T) -> Self {
        Self { is_held: AtomicU32::new(0), has_sleepers: AtomicU32::new(0), value: value.into() }
    }

    /// Waits until no other thread has the value.
    #[inline(always)]
    pub fn lock(&self) -> LatchGuard<'_, T> {
        if !self.try_take() {
            self.contend();
        }
        LatchGuard { latch: self, value: PhantomData }
    }

    #[inline(always)]
    fn try_take(&self) -> bool {
        // Acquire: [latch]
        self.is_held.swap(1, Acquire) == 0
    }

    #[cold]
    fn contend(&self) {
        let mut has_slept = false;
        while !(0..SPINS).any(|_| {
            std::hint::spin_loop();
            self.is_held.load(Relaxed) == 0 && self.try_take()
        }) {
            self.has_sleepers.store(1, Relaxed);
            let _ = futex::wait(&self.is_held, Flags::PRIVATE, 1, Some(&SECOND_LOOK));
            has_slept = true;
        }
        if has_slept {
            // Others may be sleeping still.
            self.has_sleepers.store(1, Relaxed);
        }
    }

    #[cold]
    fn wake_one(&self) {
        self.has_sleepers.store(0, Relaxed);
        let _ = futex::wake(&self.is_held, Flags::PRIVATE, 1);
    }
}

/// The value of a [`Latch`], until this is dropped.
pub struct LatchGuard<'a, T> {
    latch: &'a Latch<T>,
    /// Makes the guard `Sync` only if the value is.
    value: PhantomData<&'a mut T>,
}

impl<T> Deref for LatchGuard<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: this is the only guard.
        unsafe { &*self.latch.value.get() }
    }
}

impl<T> DerefMut for LatchGuard<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: this is the only guard.
        unsafe { &mut *self.latch.value.get() }
    }
}

impl<T> Drop for LatchGuard<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        // Release: [latch]
        self.latch.is_held.store(0, Release);
        if self.latch.has_sleepers.load(Relaxed) != 0 {
            self.latch.wake_one();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn threads_take_turns_even_when_the_holder_gives_up_its_cpu() {
        let latch = Latch::new(0);
        let count = || {
            for round in 0..20_000 {
                let mut total = latch.lock();
                let before = *total;
                if round % 1000 == 0 {
                    std::thread::yield_now();
                }
                *total = before + 1;
            }
        };
        std::thread::scope(|scope| (0..8).for_each(|_| drop(scope.spawn(count))));
        assert_eq!(*latch.lock(), 160_000);
    }
}

//! A mutex for the threads of one process that knows nothing of poisoning.
//!
//! The standard one asks at both ends whether the thread is panicking, which a small call would pay for
//! four times.

use std::cell::UnsafeCell;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::sync::{AtomicU32, futex};

const FREE: u32 = 0;
const HELD: u32 = 1;
/// It is held, and a thread may be asleep for it.
const CONTENDED: u32 = 2;
/// How often a thread looks before it sleeps. Most holders are gone by then.
const POLLS: u32 = if cfg!(loom) { 0 } else { 100 };

/// Lets one thread at a time have a `T`.
pub struct Lock<T> {
    state: AtomicU32,
    value: UnsafeCell<T>,
}

// SAFETY: only the holder of the one guard reaches the value.
unsafe impl<T: Send> Sync for Lock<T> {}

// As a standard mutex is, whose poisoning this library ignores.
impl<T> std::panic::RefUnwindSafe for Lock<T> {}
impl<T> std::panic::UnwindSafe for Lock<T> {}

impl<T> Lock<T> {
    /// A free one.
    pub fn new(value: T) -> Self {
        Self { state: AtomicU32::default(), value: value.into() }
    }

    /// Waits until no other thread has the value.
    #[inline(always)]
    pub fn lock(&self) -> LockGuard<'_, T> {
        if !try_take(&self.state) {
            wait_and_take(&self.state);
        }
        LockGuard(self, PhantomData)
    }
}

#[inline(always)]
fn try_take(state: &AtomicU32) -> bool {
    // Acquire: [unlocked]
    state.compare_exchange(FREE, HELD, Acquire, Relaxed).is_ok()
}

#[cold]
fn wait_and_take(state: &AtomicU32) {
    (0..POLLS).take_while(|_| state.load(Relaxed) == HELD).for_each(|_| std::hint::spin_loop());
    if try_take(state) {
        return;
    }
    // Acquire: [unlocked]. A thread that has slept cannot know that it was the only one.
    while state.swap(CONTENDED, Acquire) != FREE {
        futex::wait(state, CONTENDED, None);
    }
}

/// The value of a [`Lock`], until this is dropped.
#[must_use]
pub struct LockGuard<'a, T>(&'a Lock<T>, PhantomData<&'a mut T>);

impl<T> Deref for LockGuard<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: there is no other guard.
        unsafe { &*self.0.value.get() }
    }
}

impl<T> DerefMut for LockGuard<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: there is no other guard, and this one is borrowed exclusively.
        unsafe { &mut *self.0.value.get() }
    }
}

impl<T> Drop for LockGuard<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        #[cold]
        #[inline(never)]
        fn wake(state: &AtomicU32) {
            futex::wake(state);
        }
        // Release: [unlocked]
        if self.0.state.swap(FREE, Release) == CONTENDED {
            wake(&self.0.state);
        }
    }
}

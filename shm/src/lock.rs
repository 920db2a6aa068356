//! A mutex for the threads of one process, which costs one atomic instruction where the standard one costs
//! two, and knows nothing of poisoning.
//!
//! On x86-64 it is released with a plain store. The holder may therefore look for sleepers before that store
//! can be seen, and miss one that has just found the lock held. So a thread polls again after it has announced
//! itself, for far longer than a store stays hidden, and even then sleeps only briefly.

use std::cell::UnsafeCell;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::compiler_fence;
use std::time::Duration;

use crate::sync::{AtomicU32, fence, futex};

/// How often a thread looks before it announces itself, and again before it sleeps.
const POLLS: u32 = if cfg!(loom) { 1 } else { 64 };
const LONGEST_SLEEP: Duration = Duration::from_millis(2);

/// Lets one thread at a time have a `T`.
pub struct Lock<T> {
    state: State,
    value: UnsafeCell<T>,
}

/// Each is zero or one.
#[derive(Default)]
struct State {
    is_held: AtomicU32,
    has_sleepers: AtomicU32,
}

// SAFETY: only the holder of the one guard reaches the value.
unsafe impl<T: Send> Sync for Lock<T> {}

// As a standard mutex is, whose poisoning this library ignores.
impl<T> std::panic::RefUnwindSafe for Lock<T> {}
impl<T> std::panic::UnwindSafe for Lock<T> {}

impl<T> Lock<T> {
    /// A free one.
    pub fn new(value: T) -> Self {
        Self { state: State::default(), value: value.into() }
    }

    /// Waits until no other thread has the value.
    #[inline(always)]
    pub fn lock(&self) -> LockGuard<'_, T> {
        if !self.state.try_take() {
            self.state.wait_and_take();
        }
        LockGuard(self, PhantomData)
    }
}

impl State {
    #[inline(always)]
    fn try_take(&self) -> bool {
        // Acquire: [unlocked]
        self.is_held.compare_exchange(0, 1, Acquire, Relaxed).is_ok()
    }

    fn poll_and_take(&self) -> bool {
        (0..POLLS).any(|_| {
            std::hint::spin_loop();
            self.is_held.load(Relaxed) == 0 && self.try_take()
        })
    }

    #[cold]
    fn wait_and_take(&self) {
        if self.poll_and_take() {
            return;
        }
        loop {
            // It stays set, since a thread that has slept cannot know that it was the only one.
            self.has_sleepers.swap(1, Relaxed);
            // SeqCst: [lock sleepers]
            fence(SeqCst);
            if self.poll_and_take() {
                return;
            }
            futex::wait(&self.has_sleepers, 1, Some(LONGEST_SLEEP));
        }
    }

    #[inline(always)]
    fn release(&self) {
        // Only on x86-64 would SeqCst take another instruction.
        let (store, load) =
            if cfg!(target_arch = "x86_64") { (Release, Relaxed) } else { (SeqCst, SeqCst) };
        // Release: [unlocked]
        self.is_held.store(0, store);
        // SeqCst: [lock sleepers]. A model has no time, and so needs the real fence.
        if cfg!(loom) {
            fence(SeqCst)
        } else {
            compiler_fence(SeqCst)
        }
        if self.has_sleepers.load(load) != 0 {
            self.wake();
        }
    }

    #[cold]
    #[inline(never)]
    fn wake(&self) {
        if self.has_sleepers.swap(0, Relaxed) != 0 {
            futex::wake(&self.has_sleepers);
        }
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
        self.0.state.release();
    }
}

//! Keeps a child that was made by `fork`, with no `exec`, away from what its parent owns.
//!
//! Such a child has copies of the parent's allocator, ring positions and locks, but shares the memory
//! that they describe, and has none of the parent's other threads. So everything remembers the
//! [`Generation`] that made it, refuses to work in another, and is leaked there instead of dropped.

use std::cell::Cell;
use std::io;
use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{AcqRel, Acquire};
use std::sync::{Mutex, MutexGuard};

use crate::{Error, Result};

const INHERITED: &str =
    "it was inherited through `fork`, and works only in the process that made or received it";

/// Not an atomic, so that the compiler can move a check out of a loop over a buffer.
static mut FORKS: u32 = 0;
static CLOSED_ON_FORK: Mutex<Vec<RawFd>> = Mutex::new(Vec::new());

thread_local! {
    /// Held across a fork, so that the child never sees the list half changed.
    static FORKING: Cell<Option<MutexGuard<'static, Vec<RawFd>>>> = const { Cell::new(None) };
}

#[used]
// SAFETY: the loader calls it before `main`, and it needs nothing that is set up later.
#[unsafe(link_section = ".init_array")]
static INSTALL: extern "C" fn() = {
    extern "C" fn install() {
        // SAFETY: the handlers last as long as the program, and the child's does not allocate.
        unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) };
    }
    install
};

extern "C" fn before_fork() {
    let _ = FORKING.try_with(|it| it.set(Some(crate::lock(&CLOSED_ON_FORK))));
}

extern "C" fn in_parent() {
    let _ = FORKING.try_with(Cell::take);
}

extern "C" fn in_child() {
    // SAFETY: this is the child's only thread, so nothing reads it meanwhile.
    unsafe { FORKS += 1 };
    if let Ok(Some(mut descriptors)) = FORKING.try_with(Cell::take) {
        // Their owners are never dropped in this process.
        descriptors.drain(..).for_each(|fd| _ = nix::unistd::close(fd));
    }
}

/// How many forks lie between the start of the program and some process.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Generation(u32);

impl Generation {
    /// This process's.
    #[inline(always)]
    pub fn current() -> Self {
        // SAFETY: it is written only while the process has one thread.
        Self(unsafe { FORKS })
    }

    /// Whether this process has been forked from that one.
    #[inline(always)]
    pub fn is_inherited(self) -> bool {
        self != Self::current()
    }

    /// Fails if it [is inherited](Self::is_inherited).
    #[inline(always)]
    pub fn check(self) -> Result<()> {
        if self.is_inherited() { Err(Error::malformed(INHERITED)) } else { Ok(()) }
    }

    /// Like [`Self::check`], where there is no way to return an error.
    #[inline(always)]
    pub fn assert_current(self) {
        #[cold]
        fn refuse() -> ! {
            panic!("cannot use this part of ringleader: {INHERITED}")
        }
        if self.is_inherited() {
            refuse();
        }
    }
}

/// Ends a forked child without the exit handlers and buffers that it has from its parent.
pub fn exit_forked_child(code: i32) -> ! {
    // SAFETY: it takes any code, and touches no memory.
    unsafe { libc::_exit(code) }
}

/// A value that a forked child leaks instead of dropping. Dereferencing it there panics.
#[derive(Debug)]
pub struct ForkGuard<T>(ManuallyDrop<T>, Generation);

impl<T> ForkGuard<T> {
    /// One that belongs to this process.
    pub fn new(value: T) -> Self {
        Self(ManuallyDrop::new(value), Generation::current())
    }

    /// The value, unless this is a forked child.
    #[inline]
    pub fn get(&self) -> Result<&T> {
        self.1.check().map(|()| &*self.0)
    }
}

impl<T> Deref for ForkGuard<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        self.1.assert_current();
        &self.0
    }
}

impl<T> Drop for ForkGuard<T> {
    fn drop(&mut self) {
        if !self.1.is_inherited() {
            // SAFETY: it is not used again.
            unsafe { ManuallyDrop::drop(&mut self.0) }
        }
    }
}

/// A static that is made on first use, and made again in a forked child.
pub struct PerProcess<T>(AtomicPtr<(Generation, T)>);

impl<T: Default + Sync + Send> PerProcess<T> {
    /// One that has not been used.
    #[expect(clippy::new_without_default, reason = "it is only for statics")]
    pub const fn new() -> Self {
        Self(AtomicPtr::new(std::ptr::null_mut()))
    }

    /// This process's value.
    #[inline]
    pub fn get(&self) -> &T {
        loop {
            // Acquire: [made]
            let found = self.0.load(Acquire);
            // SAFETY: it is null, or points to a value that is leaked and only ever shared.
            if let Some((_, value)) = unsafe { found.as_ref() }.filter(|it| !it.0.is_inherited()) {
                return value;
            }
            let new = Box::into_raw(Box::new((Generation::current(), T::default())));
            // AcqRel: [made]. A thread that loses this race leaks an empty value.
            let _ = self.0.compare_exchange(found, new, AcqRel, Acquire);
        }
    }
}

/// A descriptor that no forked child keeps open.
#[derive(Debug)]
pub struct CloseOnFork(ForkGuard<OwnedFd>);

impl CloseOnFork {
    /// No fork happens while `open` runs.
    pub fn open<const N: usize>(
        open: impl FnOnce() -> io::Result<[OwnedFd; N]>,
    ) -> io::Result<[Self; N]> {
        let mut list = crate::lock(&CLOSED_ON_FORK);
        let descriptors = open()?;
        list.extend(descriptors.iter().map(AsRawFd::as_raw_fd));
        Ok(descriptors.map(|fd| Self(ForkGuard::new(fd))))
    }
}

impl AsFd for CloseOnFork {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Drop for CloseOnFork {
    fn drop(&mut self) {
        if let Ok(fd) = self.0.get() {
            crate::lock(&CLOSED_ON_FORK).retain(|&it| it != fd.as_raw_fd());
        }
    }
}

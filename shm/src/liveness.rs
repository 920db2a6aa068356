//! A shared table of who is alive, so that what the dead held can be taken back.
//!
//! The first leader makes it and passes it to every process below. A [`Key`] names a process, or
//! one link's worth of what a process has received. Each key has a parent and is alive while it and
//! all its ancestors have their leases. So one store by a supervisor releases all that a dead
//! worker held, and all that the workers which it started held.

use std::num::NonZeroU32;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use crate::sync::{AtomicU32, AtomicU64, Atomics};
use crate::sys::Generation;
use crate::{Error, Result};

/// The slots in the table of a tree of processes. A lease takes one; a process has one lease, and a
/// link two.
pub(crate) const MAX_LEASES: usize = 1 << 17;
/// In a slot: nothing more will be delivered under its key.
const CLOSED: u64 = 1 << 63;
/// Chains of parents are shorter than this, unless the table is corrupt.
const MAX_DEPTH: usize = 64;

/// The name of a holder of blocks. It is not used again until 2³¹ more have been.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Key(pub NonZeroU32);

impl Key {
    /// Stands for a process of another host, or with `None` for all of them. It is never alive.
    pub fn remote(host: u32, process: Option<Self>) -> Self {
        let both = u64::from(host) << 32 | process.map_or(0, Self::word);
        let hash = (both.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 33) as u32;
        Self(NonZeroU32::MIN.saturating_add((1 << 31) - 1) | hash)
    }

    /// The key in the low half of `word`.
    #[inline]
    pub(crate) fn from_word(word: u64) -> Option<Self> {
        NonZeroU32::new(word as u32).map(Self)
    }

    #[inline]
    pub(crate) fn word(self) -> u64 {
        self.0.get().into()
    }
}

/// A counter of keys, then the slots. A slot holds a key, and its parent in the high half.
#[derive(Clone)]
pub struct LivenessTable(Atomics<AtomicU64>, Atomics<AtomicU32>, Generation);

impl LivenessTable {
    /// Lays a table over `words`, a power of two of slots and one more, and a futex for each slot.
    pub fn new(words: Atomics<AtomicU64>, futexes: Atomics<AtomicU32>) -> Self {
        assert!((words.len() - 1).is_power_of_two() && futexes.len() == words.len() - 1);
        Self(words, futexes, Generation::current())
    }

    /// One in private memory, for running a protocol between threads.
    pub fn private(slots: usize) -> Self {
        Self::new(Atomics::private(slots + 1), Atomics::private(slots))
    }

    /// That of the process which has mapped it.
    #[inline(always)]
    pub(crate) fn generation(&self) -> Generation {
        self.2
    }

    /// The word on which the process `key` waits for others to release its blocks.
    #[inline]
    pub(crate) fn futex_of(&self, key: Key) -> &AtomicU32 {
        &self.1[key.word() as usize & (self.1.len() - 1)]
    }

    /// Changes that word, and returns what it held.
    pub(crate) fn swap_futex(&self, key: Key, value: u32) -> u32 {
        let _window = self.1.write_window();
        self.futex_of(key).swap(value, Relaxed)
    }

    #[inline]
    fn slot(&self, key: Key) -> &AtomicU64 {
        &self.0[1 + (key.word() as usize & (self.0.len() - 2))]
    }

    /// Whether both are this process's view of one table.
    #[inline]
    pub(crate) fn is(&self, other: &Self) -> bool {
        std::ptr::eq(self.0.as_ptr(), other.0.as_ptr())
    }

    /// Gives a new key a lease.
    pub fn admit(&self, parent: Option<Key>) -> Result<Lease> {
        let _window = self.0.write_window();
        for _ in 0..self.0.len() {
            let number = self.0[0].fetch_add(1, Relaxed) % (1 << 31);
            let Some(key) = Key::from_word(number) else { continue };
            let entry = parent.map_or(0, Key::word) << 32 | key.word();
            // Acquire: [vacated]
            let found = self.slot(key).load(Acquire);
            let taken = Key::from_word(found).is_some_and(|occupant| self.is_alive(occupant));
            // AcqRel: [vacated] passes the last occupant's release on to later readers.
            if !taken && self.slot(key).compare_exchange(found, entry, AcqRel, Relaxed).is_ok() {
                return Ok(Lease { liveness: self.clone(), key });
            }
        }
        Err(Error::Exhausted(format!(
            "all {} seats for holders of shared memory are taken; a process takes one and a link \
             two, and a dead worker takes one while its results are kept",
            self.0.len() - 1
        )))
    }

    /// Takes over a lease that another process has [handed over](Lease::hand_over).
    pub fn adopt(&self, key: Key) -> Lease {
        Lease { liveness: self.clone(), key }
    }

    /// Whether the lease of a living `key` has been [closed](Lease::close).
    pub fn is_closed(&self, key: Key) -> bool {
        // Acquire: [closed]
        self.slot(key).load(Acquire) & CLOSED != 0
    }

    /// Whether `key` may still be using what it holds.
    #[inline]
    pub fn is_alive(&self, mut key: Key) -> bool {
        for _ in 0..MAX_DEPTH {
            // Acquire: [vacated]
            let entry = self.slot(key).load(Acquire);
            if Key::from_word(entry) != Some(key) {
                return false;
            }
            let Some(parent) = Key::from_word((entry & !CLOSED) >> 32) else { break };
            key = parent;
        }
        true
    }
}

/// Keeps a key alive. A supervisor drops its worker's lease only after the process has ended.
pub struct Lease {
    liveness: LivenessTable,
    key: Key,
}

impl Lease {
    /// The key that it keeps alive.
    pub fn key(&self) -> Key {
        self.key
    }

    /// Leaves the lease in force, for another process to [adopt](LivenessTable::adopt).
    pub fn hand_over(mut self) {
        // No slot has this key, so the drop changes nothing.
        self.key = Key(NonZeroU32::MAX);
    }

    /// Makes it live as long as `parent`, instead of the parent that it has.
    pub fn move_under(&self, parent: Key) {
        self.replace(|entry| entry & CLOSED | parent.word() << 32 | self.key.word());
    }

    /// Says that the link which delivers under this key is gone.
    pub fn close(&self) {
        self.replace(|entry| entry | CLOSED);
    }

    /// The slot of a key whose parent has died may be someone else's by now.
    fn replace(&self, change: impl Fn(u64) -> u64) {
        let _window = self.liveness.0.write_window();
        let if_ours = |entry| (Key::from_word(entry) == Some(self.key)).then(|| change(entry));
        // Release: [vacated] [closed]
        let _ = self.liveness.slot(self.key).fetch_update(Release, Relaxed, if_ours);
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if !self.liveness.generation().is_inherited() {
            self.replace(|_| 0);
        }
    }
}

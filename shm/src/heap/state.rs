//! What a process's heap consists of, and how it is set up.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, OnceLock};

use super::allocator::Allocator;
use super::imports::Imports;
use crate::liveness::{Key, Lease, LivenessTable, MAX_LEASES};
use crate::sync::Atomics;
use crate::sys::MemoryFile;
use crate::{Error, Result};

/// The liveness table's file has a futex for each slot, and then the slots.
const FUTEX_BYTES: usize = MAX_LEASES * 4;
const LIVENESS_BYTES: usize = FUTEX_BYTES + (MAX_LEASES + 1) * 8;

fn map_liveness_table(file: &MemoryFile) -> Result<LivenessTable> {
    let leases = file.map(FUTEX_BYTES, LIVENESS_BYTES - FUTEX_BYTES, true)?;
    Ok(LivenessTable::new(Atomics::over(leases), Atomics::over(file.map(0, FUTEX_BYTES, true)?)))
}

/// One process's part of the shared heap.
pub struct Heap {
    pub(super) key: Key,
    pub(super) liveness: LivenessTable,
    liveness_file: MemoryFile,
    /// The first process of a tree keeps its own lease; a supervisor keeps a worker's.
    _lease: Option<Lease>,
    pub(super) allocator: Mutex<Allocator>,
    pub(super) imports: Imports,
    pub(super) reclaimer: Reclaimer,
    pub(super) has_lacked_descriptor: AtomicBool,
    pub(super) last_handle_hook: OnceLock<fn(&[u8])>,
}

/// The state of the thread that gives unneeded memory back.
#[derive(Default)]
pub(super) struct Reclaimer {
    pub is_running: Mutex<bool>,
    /// It will make a round within `IDLE`, so there is no need to wake it for spare bytes.
    pub is_near: AtomicBool,
}

impl Heap {
    /// The heap of the first process of a tree.
    pub fn found() -> Result<Arc<Self>> {
        let file = MemoryFile::create("ringleader-roster", LIVENESS_BYTES)?;
        let liveness = map_liveness_table(&file)?;
        let lease = liveness.admit(None)?;
        Ok(Self::new(lease.key(), liveness, file, Some(lease)))
    }

    /// The heap of a process that was [admitted](Self::admit) under `key`.
    pub fn join(liveness: OwnedFd, key: Key) -> Result<Arc<Self>> {
        let file = MemoryFile::adopt(liveness, LIVENESS_BYTES).map_err(|_| {
            Error::malformed(
                "its shared memory has another layout; its bridge must be of the same release",
            )
        })?;
        Ok(Self::new(key, map_liveness_table(&file)?, file, None))
    }

    fn new(
        key: Key,
        liveness: LivenessTable,
        liveness_file: MemoryFile,
        lease: Option<Lease>,
    ) -> Arc<Self> {
        Arc::new(Self {
            key,
            allocator: Mutex::new(Allocator::new(key, liveness.clone())),
            imports: Imports::new(liveness.clone()),
            liveness,
            liveness_file,
            _lease: lease,
            reclaimer: Reclaimer::default(),
            has_lacked_descriptor: AtomicBool::new(false),
            last_handle_hook: OnceLock::new(),
        })
    }

    /// Whether it belongs to a process that this one was forked from.
    pub fn is_inherited(&self) -> bool {
        self.liveness.generation().is_inherited()
    }

    /// This process's key.
    pub fn key(&self) -> Key {
        self.key
    }

    /// The descriptor that another process needs to [join](Self::join).
    pub fn liveness_file(&self) -> BorrowedFd<'_> {
        self.liveness_file.as_fd()
    }

    /// A new key that lives no longer than this process.
    pub fn admit(&self) -> Result<Lease> {
        self.liveness.admit(Some(self.key))
    }

    /// The table of who is alive.
    pub fn liveness(&self) -> &LivenessTable {
        &self.liveness
    }
}

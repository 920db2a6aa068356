//! Nameless shared memory: sealed memfds and their mappings.

use std::fs::File;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use memmap2::{Advice, MmapOptions, MmapRaw};
use rustix::fs::{self, FallocateFlags, MemfdFlags, SealFlags};
use rustix::mm::{MprotectFlags, mprotect};

use super::limits::file_size_limit;
use crate::{Error, Result};

/// An empty file in memory. `name` shows only in `/proc`.
pub fn nameless_file(name: &str) -> std::io::Result<File> {
    Ok(fs::memfd_create(name, MemfdFlags::CLOEXEC)?.into())
}

/// Whether it is a memfd, and not an eventfd, say.
pub(crate) fn is_memory_file(file: impl AsFd) -> bool {
    fs::fcntl_get_seals(file).is_ok()
}

/// A memfd whose size can no longer change, so that no mapping of it can fault.
#[derive(Debug)]
pub struct MemoryFile {
    file: File,
    len: usize,
}

impl MemoryFile {
    /// Creates a sparse file of `len` zero bytes. `name` shows only in `/proc`.
    pub fn create(name: &str, len: usize) -> Result<Self> {
        // The kernel answers a truncation past this limit with a fatal signal.
        let limit = file_size_limit();
        if len as u64 > limit {
            return Err(Error::Exhausted(format!(
                "{len} bytes of shared memory pass the file size limit of {limit} (`ulimit -f`)"
            )));
        }
        let create = || {
            let fd = fs::memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
            fs::ftruncate(&fd, len as u64)?;
            // A write seal would forbid punching holes.
            fs::fcntl_add_seals(&fd, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
            Ok::<_, rustix::io::Errno>(fd)
        };
        let fd = create().map_err(|cause| Error::denied("create shared memory", cause))?;
        Ok(Self { file: fd.into(), len })
    }

    /// Takes a file from a peer, checking that it is sealed at `len` bytes.
    pub fn adopt(fd: OwnedFd, len: usize) -> Result<Self> {
        let sealed = fs::fcntl_get_seals(&fd).is_ok_and(|seals| seals.contains(SealFlags::SHRINK));
        if sealed && fs::fstat(&fd).is_ok_and(|stat| stat.st_size as u64 == len as u64) {
            Ok(Self { file: fd.into(), len })
        } else {
            Err(Error::malformed(format!("a descriptor is not a sealed memfd of {len} bytes")))
        }
    }

    /// Maps the whole file for reading and writing.
    pub fn map_all(&self) -> Result<Mapping> {
        self.map(0, self.len, true)
    }

    /// Maps `len` bytes from the page boundary `offset`.
    pub(crate) fn map(&self, offset: usize, len: usize, writable: bool) -> Result<Mapping> {
        assert!(offset + len <= self.len);
        let mut options = MmapOptions::new();
        options.offset(offset as u64).len(len);
        let mapped = match writable {
            true => options.map_raw(&self.file),
            false => options.map_raw_read_only(&self.file),
        };
        let raw = mapped
            .map_err(|cause| Error::denied(format!("map {len} bytes of shared memory"), cause))?;
        // A core dump would fault in every hole, and a crash would take seconds.
        let _ = raw.advise(Advice::DontDump);
        Ok(Mapping(raw))
    }

    /// Zeroes a range and gives its whole pages back to the system. False if the kernel refused.
    pub(crate) fn punch(&self, offset: usize, len: usize) -> bool {
        let mode = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        len == 0 || fs::fallocate(&self.file, mode, offset as u64, len as u64).is_ok()
    }
}

impl AsFd for MemoryFile {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

/// A mapping of a [`MemoryFile`]. It stays valid after the file is closed.
#[derive(Debug)]
pub struct Mapping(MmapRaw);

impl Mapping {
    pub(crate) fn start(&self) -> *mut u8 {
        self.0.as_mut_ptr()
    }

    pub(crate) fn len(&self) -> usize {
        self.0.len()
    }

    /// `pages` must lie in the mapping.
    pub(crate) fn allow_writes(&self, pages: Range<usize>) -> Result<()> {
        assert!(pages.end <= self.len());
        let (start, access) =
            (self.start().wrapping_add(pages.start), MprotectFlags::READ | MprotectFlags::WRITE);
        // SAFETY: the range is in this mapping, and widening its access invalidates no reference.
        unsafe { mprotect(start.cast(), pages.len(), access) }
            .map_err(|cause| Error::denied("make shared memory writable", cause))
    }

    /// Makes a write to `pages` a fault. False if the kernel refused.
    pub(crate) fn deny_writes(&self, pages: Range<usize>) -> bool {
        assert!(pages.end <= self.len());
        let start = self.start().wrapping_add(pages.start);
        // SAFETY: the range is in this mapping. A write that still comes ends the process.
        unsafe { mprotect(start.cast(), pages.len(), MprotectFlags::READ) }.is_ok()
    }

    /// Makes any access to `pages` a fault. False if they are not whole pages of the mapping.
    ///
    /// # Safety
    ///
    /// Nothing may use them until writes are [allowed](Self::allow_writes) again.
    pub(crate) unsafe fn forbid(&self, pages: Range<usize>) -> bool {
        let start = self.start().wrapping_add(pages.start);
        // SAFETY: the range is in this mapping, and the caller says that it is unused.
        pages.end <= self.len()
            && unsafe { mprotect(start.cast(), pages.len(), MprotectFlags::empty()) }.is_ok()
    }
}

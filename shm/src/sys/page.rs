//! A named segment that one process writes, and other processes of its user read.
//!
//! Its writer holds a shared lock on it, so one that can be locked exclusively is stale. Readers
//! copy it with `read`, which can neither change it nor fault.

use std::fs::{self, File};
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::Path;

use rustix::fs::{FallocateFlags, SeekFrom, fallocate, seek};
use rustix::process::geteuid;
use shared_memory::{Shmem, ShmemConf};

const FOLDER: &str = "/dev/shm";
/// Only the part that has been written takes memory.
const LEN: usize = 4 << 20;

fn prefix() -> String {
    format!("ringleader-{}-", geteuid().as_raw())
}

fn open(path: &Path, for_writing: bool) -> io::Result<File> {
    File::options()
        .read(true)
        .write(for_writing)
        .custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK)
        .open(path)
}

/// The writer's end. Dropping it removes the segment.
pub struct Page {
    segment: Shmem,
    file: File,
}

/// A reader's.
pub struct PageReader(File);

impl Page {
    /// Also removes the stale ones.
    pub fn create() -> io::Result<Self> {
        // The kernel answers a truncation past this limit with a fatal signal.
        if super::limits::file_size_limit() < LEN as u64 {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        Self::all()?;
        let mut outcome = Self::try_create();
        // Until it is locked, another process can take it for stale.
        for _ in 0..8 {
            outcome = outcome.or_else(|_| Self::try_create());
        }
        outcome
    }

    fn try_create() -> io::Result<Self> {
        let name = format!("{}{:016x}", prefix(), RandomState::new().hash_one(()));
        let segment = ShmemConf::new().size(LEN).os_id(format!("/{name}")).create();
        let segment = segment.map_err(|cause| io::Error::other(cause.to_string()))?;
        let file = open(&Path::new(FOLDER).join(name), true)?;
        file.try_lock_shared()?;
        match file.metadata()?.nlink() {
            0 => Err(io::ErrorKind::NotFound.into()),
            _ => Ok(Self { segment, file }),
        }
    }

    /// Replaces the start of its contents.
    pub fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        if bytes.len() > LEN {
            let why = format!("{} bytes are more than {} MiB", bytes.len(), LEN >> 20);
            return Err(io::Error::new(io::ErrorKind::InvalidInput, why));
        }
        // In a full file system, touching a page that has no memory would be SIGBUS.
        fallocate(&self.file, FallocateFlags::empty(), 0, bytes.len() as u64)?;
        // SAFETY: the mapping has `LEN` bytes, these have memory, and nobody else writes them.
        unsafe { self.segment.as_ptr().copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
        Ok(())
    }

    /// Those of this user whose writers are alive. It removes the others.
    pub fn all() -> io::Result<Vec<PageReader>> {
        let entries = match fs::read_dir(FOLDER) {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
            entries => entries?.flatten(),
        };
        let ours = entries.filter(|it| it.file_name().to_string_lossy().starts_with(&prefix()));
        let living = ours.filter_map(|entry| {
            let is_own = |it: fs::Metadata| it.is_file() && it.uid() == geteuid().as_raw();
            let file =
                open(&entry.path(), false).ok().filter(|it| it.metadata().is_ok_and(is_own))?;
            if file.try_lock().is_err() {
                return Some(PageReader(file));
            }
            let _ = fs::remove_file(entry.path());
            None
        });
        Ok(living.collect())
    }
}

impl PageReader {
    /// All that has ever been written. It may be torn.
    pub fn read(&self) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; LEN.min(seek(&self.0, SeekFrom::Hole(0))? as usize)];
        self.0.read_exact_at(&mut bytes, 0).map(|()| bytes)
    }
}

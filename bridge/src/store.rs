//! The programs and artifacts that clients have sent, each in a file named by its BLAKE3 hash.
//!
//! A file in use has a shared lock, and is never removed. One that is arriving has a temporary name
//! and already its full length. The folder's own lock is held while room is made, so several
//! bridges can share a store.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use crate::key::random;
use crate::{Error, Result};

pub(crate) const FILES: &str = "blake3";
pub(crate) const ARRIVING: &str = "arriving-";

pub(crate) type Digest = [u8; 32];

/// It leaves the file's position alone.
pub(crate) fn digest_of(file: &File) -> io::Result<(Digest, u64)> {
    let (mut hasher, mut chunk) = (blake3::Hasher::new(), vec![0; 256 << 10]);
    while let len @ 1.. = file.read_at(&mut chunk, hasher.count())? {
        hasher.update(&chunk[..len]);
    }
    Ok((hasher.finalize().into(), hasher.count()))
}

/// A folder with a limit on its size.
#[derive(Debug)]
pub struct Store {
    folder: PathBuf,
    limit: u64,
}

/// A file that stays in the store until this is dropped.
pub(crate) struct Pinned {
    pub path: PathBuf,
    _lock: File,
}

impl Store {
    /// Makes the folder if need be. The default limit is 10 GiB.
    pub fn open(root: &Path, limit: Option<u64>) -> Result<Self> {
        let failed = |cause| Error::invalid(format!("cannot use the store {root:?}: {cause}"));
        let folder = std::path::absolute(root).map_err(failed)?.join(FILES);
        DirBuilder::new().recursive(true).mode(0o700).create(&folder).map_err(failed)?;
        let user = rustix::process::geteuid().as_raw();
        for path in [root, &folder] {
            let status = fs::metadata(path).map_err(failed)?;
            let is_sticky = status.mode() & 0o1000 != 0 && path == root;
            if ![user, 0].contains(&status.uid()) || status.mode() & 0o022 != 0 && !is_sticky {
                return Err(Error::invalid(format!(
                    "other users could replace the programs in the store {path:?}; \
                     it must be yours, with `chmod go-w`"
                )));
            }
        }
        Ok(Self { folder, limit: limit.unwrap_or(10 << 30) })
    }

    fn path_of(&self, digest: Digest) -> PathBuf {
        self.folder.join(blake3::Hash::from(digest).to_string())
    }

    fn lock(&self) -> io::Result<File> {
        DirBuilder::new().recursive(true).mode(0o700).create(&self.folder)?;
        File::open(&self.folder).and_then(|folder| folder.lock().map(|()| folder))
    }

    fn pin(&self, digest: Digest) -> io::Result<Pinned> {
        let path = self.path_of(digest);
        let file = File::open(&path)?;
        file.lock_shared()?;
        let _ = file.set_modified(SystemTime::now());
        Ok(Pinned { path, _lock: file })
    }

    /// The file, if it is here and whole.
    pub(crate) fn find(&self, digest: Digest) -> Option<Pinned> {
        let pinned = self.lock().and_then(|_lock| self.pin(digest)).ok()?;
        let is_runnable = pinned._lock.metadata().ok()?.mode() & 0o100 != 0;
        (is_runnable && digest_of(&pinned._lock).ok()?.0 == digest).then_some(pinned)
    }

    /// Takes in a file that a launcher's shell has put here.
    pub(crate) fn adopt(&self, digest: Digest) -> Result<Pinned> {
        let _lock = self.lock()?;
        let pinned = self.pin(digest)?;
        self.make_room(digest, pinned._lock.metadata()?.len()).map(|()| pinned)
    }

    /// Removes the files that have been unused for longest, until there is room for this one.
    fn make_room(&self, digest: Digest, len: u64) -> Result<()> {
        // A copy that is here is damaged, or has just been stored by another client.
        let mut files = Vec::new();
        for entry in fs::read_dir(&self.folder)? {
            let Ok((status, path)) = entry.and_then(|it| Ok((it.metadata()?, it.path()))) else {
                continue;
            };
            let is_partial =
                path.file_name().is_some_and(|it| it.to_string_lossy().starts_with(ARRIVING));
            if path != self.path_of(digest) {
                let lock = File::open(&path).ok().filter(|file| file.try_lock().is_ok());
                files.push((!is_partial, status.modified()?, status.len(), path, lock.is_some()));
            }
        }
        files.sort_unstable();
        let in_use: u64 = files.iter().filter(|it| !it.4).map(|it| it.2).sum();
        if in_use.saturating_add(len) > self.limit {
            return Err(Error::refused(format!(
                "its store has no room for {len} bytes: the limit is {}, and {in_use} are in use",
                self.limit
            )));
        }
        let mut total = len + files.iter().map(|it| it.2).sum::<u64>();
        for (is_whole, _, size, path, _) in files.into_iter().filter(|it| it.4) {
            if total > self.limit || !is_whole {
                fs::remove_file(path)?;
                total -= size;
            }
        }
        Ok(())
    }

    pub(crate) fn receive(&self, digest: Digest, len: u64) -> Result<Upload<'_>> {
        let _lock = self.lock()?;
        self.make_room(digest, len)?;
        let path = self.folder.join(format!("{ARRIVING}{:x}", u64::from_le_bytes(random()?)));
        let file = File::options().write(true).create_new(true).mode(0o500).open(&path)?;
        let upload = Upload { store: self, path, file, digest, hasher: blake3::Hasher::new() };
        upload.file.lock_shared()?;
        upload.file.set_len(len)?;
        Ok(upload)
    }
}

/// A file on its way in. Dropping it leaves nothing behind.
pub(crate) struct Upload<'a> {
    store: &'a Store,
    path: PathBuf,
    file: File,
    digest: Digest,
    hasher: blake3::Hasher,
}

impl Upload<'_> {
    pub fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.hasher.update(bytes);
        self.file.write_all(bytes)
    }

    /// It is not synced: a copy that a power failure damages is found by its hash.
    pub fn finish(self) -> Result<Pinned> {
        if self.hasher.finalize() != self.digest {
            return Err(Error::refused(
                "the bytes that came do not have the hash that was offered",
            ));
        }
        let _lock = self.store.lock()?;
        let target = self.store.path_of(self.digest);
        // To replace a whole copy would leave its users' locks on a file that has no name.
        let is_whole = |old: File| {
            Ok(old.metadata()?.mode() & 0o100 != 0 && digest_of(&old)?.0 == self.digest)
        };
        if !File::open(&target).and_then(is_whole).unwrap_or(false) {
            fs::rename(&self.path, target)?;
        }
        Ok(self.store.pin(self.digest)?)
    }
}

impl Drop for Upload<'_> {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

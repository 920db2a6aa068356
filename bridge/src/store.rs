//! The programs and artifacts that clients have sent, each in a file named by its BLAKE3 hash.
//!
//! Several bridges can share a store, also from several hosts over NFS:
//!
//! - A file in use has a shared lock, and a file is removed only under an exclusive one. NFS grants
//!   the first only on a file that is open for reading, and the second only on one open for writing.
//! - A file that is arriving has a temporary name and already its full length. It gets its name by
//!   a link, which never replaces a copy that another host is running.
//! - The folder's own lock makes bridges take turns at making room. It may not reach other hosts,
//!   which can then pass the limit together; nothing else relies on it.

use std::fs::{self, DirBuilder, File, Metadata, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use rustix::fs::{StatVfsMountFlags, fstatvfs};

use crate::key::random;
use crate::{Error, Result};

pub(crate) const FILES: &str = "blake3";
pub(crate) const ARRIVING: &str = "arriving-";
/// How NFS renames a file that is removed while it is open, until it is closed.
const REMOVED: &str = ".nfs";
/// Files in the store can be read and run, and not written.
const MODE: u32 = 0o500;

pub(crate) type Digest = [u8; 32];

/// It leaves the file's position alone.
pub(crate) fn digest_of(file: &File) -> io::Result<(Digest, u64)> {
    let (mut hasher, mut chunk) = (blake3::Hasher::new(), vec![0; 256 << 10]);
    while let len @ 1.. = file.read_at(&mut chunk, hasher.count())? {
        hasher.update(&chunk[..len]);
    }
    Ok((hasher.finalize().into(), hasher.count()))
}

fn is_whole(file: &File, digest: Digest) -> bool {
    file.metadata().is_ok_and(|it| it.mode() & 0o100 != 0)
        && digest_of(file).is_ok_and(|it| it.0 == digest)
}

/// Marks `file` as in use. It fails if the file has lost the name `path` since it was opened.
fn lock_in_use(file: &File, path: &Path) -> io::Result<()> {
    file.lock_shared()?;
    // Opening it makes NFS ask its server, where `stat` may answer from a cache.
    match File::open(path)?.metadata()?.ino() == file.metadata()?.ino() {
        true => Ok(()),
        false => Err(io::ErrorKind::NotFound.into()),
    }
}

/// Takes the exclusive lock of a file that nobody uses. One that is running here cannot even be
/// opened for writing.
fn lock_unused(path: &Path) -> Option<File> {
    let _ = fs::set_permissions(path, Permissions::from_mode(MODE | 0o200));
    let file = File::options().write(true).open(path);
    let _ = fs::set_permissions(path, Permissions::from_mode(MODE));
    file.ok().filter(|file| file.try_lock().is_ok())
}

/// Does nothing to a file that is in use.
fn remove_unused(path: &Path) -> io::Result<()> {
    let Some(_lock) = lock_unused(path) else { return Ok(()) };
    match fs::remove_file(path) {
        Err(cause) if cause.kind() != io::ErrorKind::NotFound => Err(cause),
        _ => Ok(()),
    }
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
        // A folder cannot be opened for writing, so a network file system may refuse.
        File::open(&self.folder).inspect(|folder| drop(folder.lock()))
    }

    /// Fails if programs that are stored here could not be run.
    pub(crate) fn check_allows_programs(&self) -> Result<()> {
        if fstatvfs(self.lock()?).is_ok_and(|it| it.f_flag.contains(StatVfsMountFlags::NOEXEC)) {
            return Err(Error::refused(format!(
                "its store {:?} is on a file system that is mounted noexec; give it another `--store`",
                self.folder
            )));
        }
        Ok(())
    }

    fn pin(&self, digest: Digest) -> io::Result<Pinned> {
        let path = self.path_of(digest);
        let file = File::open(&path)?;
        lock_in_use(&file, &path)?;
        let _ = file.set_modified(SystemTime::now());
        Ok(Pinned { path, _lock: file })
    }

    /// The file, if it is here and whole.
    pub(crate) fn find(&self, digest: Digest) -> Option<Pinned> {
        let pinned = self.lock().and_then(|_lock| self.pin(digest)).ok()?;
        is_whole(&pinned._lock, digest).then_some(pinned)
    }

    /// Takes in a file that a launcher's shell has put here.
    pub(crate) fn adopt(&self, digest: Digest) -> Result<Pinned> {
        let _lock = self.lock()?;
        let pinned = self.pin(digest)?;
        self.make_room(digest, pinned._lock.metadata()?.len()).map(|()| pinned)
    }

    /// The files beside the one for `digest`, from the one that has been unused for longest.
    fn others(&self, digest: Digest) -> io::Result<Vec<(PathBuf, Metadata)>> {
        let mut files = Vec::new();
        for entry in fs::read_dir(&self.folder)?.flatten() {
            let (path, name) = (entry.path(), entry.file_name());
            let starts_with = |start: &str| name.as_encoded_bytes().starts_with(start.as_bytes());
            if starts_with(ARRIVING) {
                // Unless it is locked, its bridge has died.
                remove_unused(&path)?;
            }
            // A copy that is here is damaged, or has just been stored by another client.
            if path != self.path_of(digest) && !starts_with(REMOVED) {
                files.extend(entry.metadata().ok().filter(Metadata::is_file).map(|it| (path, it)));
            }
        }
        files.sort_by_key(|it| it.1.modified().ok());
        Ok(files)
    }

    /// Removes the files that have been unused for longest, until there is room for this one. If
    /// there cannot be, it removes none.
    fn make_room(&self, digest: Digest, len: u64) -> Result<()> {
        let (files, mut unused) = (self.others(digest)?, Vec::new());
        let mut kept: u64 = files.iter().map(|it| it.1.len()).sum();
        let fits = |kept: u64| kept.saturating_add(len) <= self.limit;
        for (path, status) in &files {
            // No more are tried than must go, because a file cannot be run while it is tried.
            if !fits(kept) && lock_unused(path).is_some() {
                kept -= status.len();
                unused.push(path);
            }
        }
        if !fits(kept) {
            return Err(Error::refused(format!(
                "its store has no room for {len} bytes: the limit is {}, and {kept} are in use",
                self.limit
            )));
        }
        Ok(unused.into_iter().try_for_each(|path| remove_unused(path))?)
    }

    pub(crate) fn receive(&self, digest: Digest, len: u64) -> Result<Upload<'_>> {
        let _lock = self.lock()?;
        self.make_room(digest, len)?;
        loop {
            let path = self.folder.join(format!("{ARRIVING}{:x}", u64::from_le_bytes(random()?)));
            let file =
                File::options().read(true).write(true).create_new(true).mode(MODE).open(&path)?;
            let upload = Upload { store: self, path, file, digest, hasher: blake3::Hasher::new() };
            match lock_in_use(&upload.file, &upload.path) {
                // Another host has taken it for a dead bridge's, before it was locked.
                Err(cause) if cause.kind() == io::ErrorKind::NotFound => continue,
                locked => locked.and_then(|()| upload.file.set_len(len))?,
            }
            return Ok(upload);
        }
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
        // Closing a descriptor makes NFS send what has been written, before other hosts can find it.
        drop(self.file.try_clone()?);
        let _lock = self.store.lock()?;
        let target = self.store.path_of(self.digest);
        // The rename is for a damaged copy, or a file system without links.
        if fs::hard_link(&self.path, &target).is_err()
            && !File::open(&target).is_ok_and(|old| is_whole(&old, self.digest))
        {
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

//! The folder that failed jobs are saved in.

use std::fs::{self, DirBuilder, File};
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::SystemTime;

use ringleader_shm::sys::file_size_limit;

use crate::base::{Error, Result};
use crate::protocol::saved_job::Contents;

const DEFAULT_LIMIT: u64 = 1 << 30;
const MOST_FILES: usize = 1000;
const SUFFIX: &str = ".job";
const UNFINISHED: &str = ".job.part";

#[derive(Clone)]
pub(crate) struct Folder {
    path: PathBuf,
    limit: u64,
}

impl Folder {
    /// Makes it if it is not there.
    pub fn new(path: &Path, limit: Option<u64>) -> Result<Self> {
        let open = || {
            let path = std::path::absolute(path)?;
            let this = Self { path, limit: limit.unwrap_or(DEFAULT_LIMIT) };
            this.make().map(|()| this)
        };
        open().map_err(|cause| Error::invalid(format!("cannot save jobs in {path:?}: {cause}")))
    }

    fn make(&self) -> io::Result<()> {
        DirBuilder::new().recursive(true).mode(0o700).create(&self.path)
    }

    /// Writes a new file, which appears whole or not at all.
    pub fn add(&self, task: &str, contents: &Contents<'_>) -> Result<PathBuf, String> {
        let failed = |cause| format!("{:?}: {cause}", self.path);
        let len = contents.0.iter().map(|it| it.len() as u64).sum();
        self.make().and_then(|()| self.check_room(len)).map_err(failed)?;
        let stem = new_stem(task);
        let [unfinished, file] = [UNFINISHED, SUFFIX].map(|it| self.path.join(stem.clone() + it));
        let created = File::options().write(true).create_new(true).mode(0o600).open(&unfinished);
        let written = write(created.map_err(failed)?, contents);
        match written.and_then(|()| fs::rename(&unfinished, &file)) {
            Ok(()) => Ok(file),
            Err(cause) => {
                let _ = fs::remove_file(&unfinished);
                Err(failed(cause))
            }
        }
    }

    fn check_room(&self, len: u64) -> io::Result<()> {
        let is_ours = |it: &fs::DirEntry| {
            [SUFFIX, UNFINISHED].iter().any(|end| it.file_name().to_string_lossy().ends_with(end))
        };
        let files = fs::read_dir(&self.path)?.flatten().filter(is_ours);
        let sizes: Vec<_> = files.filter_map(|it| Some(it.metadata().ok()?.len())).collect();
        let why = if sizes.len() >= MOST_FILES {
            format!("it has {MOST_FILES} jobs, which is the limit")
        } else if sizes.into_iter().fold(len, u64::saturating_add) > self.limit {
            format!("{len} more bytes would pass its limit of {}", self.limit)
        } else if len > file_size_limit() {
            // The kernel would answer with a fatal signal.
            format!("{len} bytes pass the file size limit (`ulimit -f`)")
        } else {
            return Ok(());
        };
        Err(io::Error::other(why))
    }
}

/// The time comes first, so that a listing is in order.
fn new_stem(task: &str) -> String {
    static COUNT: AtomicU64 = AtomicU64::new(0);
    let seconds = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
    let name: String =
        task.chars().filter(|&it| it.is_ascii_alphanumeric() || it == '_').take(64).collect();
    format!("{seconds}-{}-{}-{name}", std::process::id(), COUNT.fetch_add(1, Relaxed))
}

fn write(file: File, contents: &Contents<'_>) -> io::Result<()> {
    let mut file = BufWriter::new(file);
    contents.0.iter().try_for_each(|piece| file.write_all(piece))?;
    file.into_inner()?.sync_all()
}

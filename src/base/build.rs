//! Tells one build of a program from another.

use std::fs::File;
use std::hash::{DefaultHasher, Hasher};
use std::io::{self, Read};
use std::sync::OnceLock;

/// What two processes have in common only if they run the same build.
pub(crate) fn identity() -> String {
    build_id().unwrap_or_else(file_hash)
}

pub(crate) fn build_id() -> Option<String> {
    Some(ringleader_shm::sys::gnu_build_id()?.iter().map(|byte| format!("{byte:02x}")).collect())
}

pub(crate) fn file_hash() -> String {
    static HASH: OnceLock<String> = OnceLock::new();
    let hash = || {
        let (mut file, mut hasher) = (File::open("/proc/self/exe")?, DefaultHasher::new());
        let mut chunk = vec![0; 1 << 16];
        while let len @ 1.. = file.read(&mut chunk)? {
            hasher.write(&chunk[..len]);
        }
        io::Result::Ok(format!("file {:016x}", hasher.finish()))
    };
    let unreadable = |cause| format!("unknown to process {}: {cause}", std::process::id());
    HASH.get_or_init(|| hash().unwrap_or_else(unreadable)).clone()
}

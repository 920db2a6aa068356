//! The secret that two sides share, and its file.

use std::fmt;
use std::fs::{File, Metadata};
use std::io::{Read, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;

use rustix::fs::{StatVfsMountFlags, fstatvfs};
use serde::{Deserialize, Serialize};

use crate::{Error, Result};

/// No key file is longer than this, in any encoding.
const MAX_FILE: u64 = 4096;

/// 256 random bits. Nothing prints them.
#[derive(Clone, Serialize, Deserialize)]
pub struct Key([u8; 32]);

pub(crate) fn random<const N: usize>() -> Result<[u8; N]> {
    ringleader_shm::sys::random_bytes()
        .map_err(|it| Error::from(it).during("cannot get random bytes"))
}

/// Not so for a Kubernetes Secret, which is root's and is mounted read-only.
fn can_change_mode(file: &File, status: &Metadata) -> bool {
    let user = rustix::process::geteuid();
    (user.is_root() || user.as_raw() == status.uid())
        && !fstatvfs(file).is_ok_and(|it| it.f_flag.contains(StatVfsMountFlags::RDONLY))
}

impl Key {
    /// A new one.
    pub fn generate() -> Result<Self> {
        random().map(Self)
    }

    /// Reads a file of 64 hexadecimal digits that only its owner has access to.
    pub fn read(path: &Path) -> Result<Self> {
        let invalid =
            |why: &dyn fmt::Display| Error::invalid(format!("the key file {path:?} {why}"));
        let unreadable = |cause| invalid(&format_args!("cannot be read: {cause}"));
        let file = File::open(path).map_err(unreadable)?;
        let (status, mut bytes) = (file.metadata().map_err(unreadable)?, Vec::new());
        if !status.is_dir() && status.mode() & 0o077 != 0 {
            let mode = status.mode() & 0o777;
            let chmod = if can_change_mode(&file, &status) {
                "use `chmod 600`, or"
            } else {
                "its mode is not yours to change, so"
            };
            return Err(invalid(&format_args!(
                "is open to other users (mode {mode:03o}); {chmod} pipe it in and name /dev/stdin \
                 as the key file. A program can also parse a `Key` from text"
            )));
        }
        file.take(MAX_FILE).read_to_end(&mut bytes).map_err(unreadable)?;
        Self::parse(&bytes).ok_or_else(|| {
            invalid(
                &"must hold 64 hexadecimal digits and nothing else; `ringleader keygen` writes one",
            )
        })
    }

    /// Reads the contents of a key file, in UTF-8 or in what its byte order mark says.
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let (text, ..) = encoding_rs::UTF_8.decode(bytes);
        hex::FromHex::from_hex(text.trim_ascii()).ok().map(Self)
    }

    /// The contents of its file.
    pub fn to_line(&self) -> String {
        format!("{}\n", hex::encode(self.0))
    }

    /// Writes a file that does not exist yet, with mode 0600.
    pub fn write_new(&self, path: &Path) -> Result<()> {
        let failed = |cause| Error::invalid(format!("cannot write the key file {path:?}: {cause}"));
        let mut file =
            File::options().write(true).create_new(true).mode(0o600).open(path).map_err(failed)?;
        let written = file.write_all(self.to_line().as_bytes()).and_then(|()| file.sync_all());
        written.inspect_err(|_| drop(std::fs::remove_file(path))).map_err(failed)
    }

    /// The key with which `host` joins the session that has this one.
    pub(crate) fn for_host(&self, host: u32) -> Self {
        Self(blake3::keyed_hash(&self.0, &host.to_le_bytes()).into())
    }

    pub(crate) fn bits(&self) -> &[u8; 32] {
        &self.0
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Key(..)")
    }
}

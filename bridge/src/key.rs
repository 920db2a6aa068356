//! The secret that two sides share, and its file.

use std::fmt;
use std::fs::File;
use std::io::{Read, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::{Error, Result};

/// No key file is longer than this, in any encoding.
const MAX_FILE: u64 = 4096;

/// 256 random bits. Nothing prints them.
#[derive(Clone, Serialize, Deserialize)]
pub struct Key([u8; 32]);

pub(crate) fn random<const N: usize>() -> Result<[u8; N]> {
    let mut bytes = [0; N];
    // Up to 256 bytes are never cut short.
    let fill = || rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::empty());
    rustix::io::retry_on_intr(fill)
        .map_err(|it| Error::from(it).during("cannot get random bytes"))?;
    Ok(bytes)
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
            return Err(invalid(&format_args!(
                "is open to other users (mode {mode:03o}); use `chmod 600`"
            )));
        }
        file.take(MAX_FILE).read_to_end(&mut bytes).map_err(unreadable)?;
        Self::parse(&bytes).ok_or_else(|| {
            invalid(
                &"must hold 64 hexadecimal digits and nothing else; `ringleader keygen` writes one",
            )
        })
    }

    /// Reads the contents of a key file, which an editor may have saved with a BOM or as UTF-16.
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let narrow = |wide: &[u8], unit: fn([u8; 2]) -> u16| {
            wide.as_chunks().0.iter().map(|&it| u8::try_from(unit(it)).unwrap_or(0)).collect()
        };
        let text: Vec<u8> = match bytes {
            [0xff, 0xfe, wide @ ..] => narrow(wide, u16::from_le_bytes),
            [0xfe, 0xff, wide @ ..] => narrow(wide, u16::from_be_bytes),
            [0xef, 0xbb, 0xbf, text @ ..] | text => text.into(),
        };
        blake3::Hash::from_hex(text.trim_ascii()).ok().map(|bits| Self(bits.into()))
    }

    /// The contents of its file.
    pub fn to_line(&self) -> String {
        format!("{}\n", blake3::Hash::from(self.0))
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

//! The secret that a bridge and its clients share.

use std::path::Path;
use std::str::FromStr;

use crate::base::{Error, Result};

/// What a client must have to use a [`Bridge`](crate::Bridge). It is never printed or sent.
///
/// It can be parsed from the text of a key file, for a secret that is kept in some other way:
///
/// ```no_run
/// let key: ringleader::Key = std::fs::read_to_string("/run/secrets/cluster.key")?.parse()?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug, Clone)]
pub struct Key(pub(super) ringleader_bridge::Key);

impl Key {
    /// A new random key.
    pub fn generate() -> Result<Self> {
        Ok(Self(ringleader_bridge::Key::generate()?))
    }

    /// Reads a file that `ringleader keygen` or [`write_new`](Self::write_new) has written. One that
    /// other users have access to is `Invalid`.
    pub fn read(path: impl AsRef<Path>) -> Result<Self> {
        Ok(Self(ringleader_bridge::Key::read(path.as_ref())?))
    }

    /// Writes it to a file that only this user can read. It never replaces a file.
    pub fn write_new(&self, path: impl AsRef<Path>) -> Result<()> {
        Ok(self.0.write_new(path.as_ref())?)
    }
}

impl FromStr for Key {
    type Err = Error;

    /// Reads 64 hexadecimal digits, with any white space around them. An error never quotes `text`.
    fn from_str(text: &str) -> Result<Self> {
        let key = ringleader_bridge::Key::parse(text.as_bytes());
        key.map(Self)
            .ok_or_else(|| Error::invalid("a key is 64 hexadecimal digits and nothing else"))
    }
}

//! The secret that a bridge and its clients share.

use std::path::Path;

use crate::Result;

/// What a client must have to use a [`Bridge`](crate::Bridge). It is never printed or sent.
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

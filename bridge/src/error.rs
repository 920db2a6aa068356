//! Why a bridge could not be used.

use std::fmt;

use serde::{Deserialize, Serialize};

/// A result whose error is a bridge's.
pub type Result<T> = std::result::Result<T, Error>;

/// Whose doing it was.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Kind {
    /// The other side said no, or speaks another protocol.
    Refused,
    /// The connection, or a resource, failed.
    Broken,
    /// A setting or a file is wrong.
    Invalid,
}

/// A failure, with a sentence that names its cause.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Error {
    /// Whose doing it was.
    pub kind: Kind,
    text: String,
}

impl Error {
    /// This side says no.
    pub fn refused(text: impl Into<String>) -> Self {
        Self { kind: Kind::Refused, text: text.into() }
    }

    pub(crate) fn broken(text: impl Into<String>) -> Self {
        Self { kind: Kind::Broken, text: text.into() }
    }

    pub(crate) fn invalid(text: impl Into<String>) -> Self {
        Self { kind: Kind::Invalid, text: text.into() }
    }

    pub(crate) fn malformed() -> Self {
        Self::broken("it broke the protocol between bridges")
    }

    /// Says what was being done when this happened.
    pub(crate) fn during(self, action: impl fmt::Display) -> Self {
        Self { text: format!("{action}: {}", self.text), ..self }
    }
}

impl From<std::io::Error> for Error {
    fn from(cause: std::io::Error) -> Self {
        Self::broken(cause.to_string())
    }
}

impl From<rustix::io::Errno> for Error {
    fn from(cause: rustix::io::Errno) -> Self {
        std::io::Error::from(cause).into()
    }
}

impl From<ringleader_shm::Error> for Error {
    fn from(cause: ringleader_shm::Error) -> Self {
        Self::broken(cause.to_string())
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

impl std::error::Error for Error {}

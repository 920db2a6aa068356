//! What can go wrong in the transport.

use std::fmt;

/// A result whose error is the transport's.
pub type Result<T> = std::result::Result<T, Error>;

/// A failure of the transport, with a sentence that names its cause.
#[derive(Debug, Clone)]
pub enum Error {
    /// Memory or address space ran out, or a limit was reached.
    Exhausted(String),
    /// This very process has no free descriptor.
    NoDescriptors(String),
    /// One thing is larger than its stated limit.
    TooLarge(String),
    /// A peer wrote something that breaks the protocol.
    Malformed(String),
}

/// The system's words for a failure to get a resource, and where to look.
pub fn explain(cause: &std::io::Error) -> String {
    let hint = match cause.raw_os_error() {
        Some(libc::ENOMEM) => "; see `ulimit -v` and vm.max_map_count",
        Some(libc::EMFILE | libc::ETOOMANYREFS) => "; see `ulimit -n`",
        Some(libc::ENOSYS | libc::EPERM) => {
            "; the kernel lacks or forbids the system call (ringleader needs Linux 5.4)"
        }
        _ => "",
    };
    format!("{cause}{hint}")
}

impl Error {
    /// Describes a system call that failed while it was getting a resource.
    pub(crate) fn denied(action: impl fmt::Display, cause: impl Into<std::io::Error>) -> Self {
        let cause = cause.into();
        let text = format!("cannot {action}: {}", explain(&cause));
        match cause.raw_os_error() {
            Some(libc::EMFILE) => Self::NoDescriptors(text),
            _ => Self::Exhausted(text),
        }
    }

    /// A byte for its variant, then the start of its text.
    pub fn to_bytes(&self) -> Vec<u8> {
        let variant = match self {
            Self::Exhausted(_) | Self::NoDescriptors(_) => 0,
            Self::TooLarge(_) => 1,
            Self::Malformed(_) => 2,
        };
        [variant].into_iter().chain(self.to_string().into_bytes()).take(1024).collect()
    }

    /// The other way round.
    pub fn from_bytes(bytes: &[u8]) -> Self {
        let text = String::from_utf8_lossy(bytes.get(1..).unwrap_or_default()).into_owned();
        match bytes.first() {
            Some(0) => Self::Exhausted(text),
            Some(1) => Self::TooLarge(text),
            _ => Self::Malformed(text),
        }
    }

    #[cold]
    pub(crate) fn malformed(what: impl Into<String>) -> Self {
        Self::Malformed(what.into())
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Self::Exhausted(text)
        | Self::NoDescriptors(text)
        | Self::TooLarge(text)
        | Self::Malformed(text)) = self;
        f.write_str(text)
    }
}

impl std::error::Error for Error {}

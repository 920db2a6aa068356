//! The number of a member of a cluster.

use std::fmt;

/// Names a process within its cluster. Ids are never reused. The leader is 1.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[cfg_attr(feature = "status", derive(serde::Serialize, serde::Deserialize))]
pub struct WorkerId(pub(crate) u64);

impl WorkerId {
    /// The process that started the cluster.
    pub const LEADER: Self = Self(1);

    /// The id as a number.
    pub fn get(self) -> u64 {
        self.0
    }
}

impl From<u64> for WorkerId {
    fn from(number: u64) -> Self {
        Self(number)
    }
}

impl fmt::Display for WorkerId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

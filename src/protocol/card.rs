//! How one member of a cluster is named to another.

use std::num::NonZeroU32;

use ringleader_shm::roster::Key;

use crate::{Error, Result, WorkerId};

/// Random, so that a handle cannot be taken for one of another cluster.
pub(crate) type ClusterId = [u64; 2];

/// A place in a cluster that a worker holds, and then each of its replacements. It is named after
/// its first holder.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Post(pub WorkerId);

/// All that is needed to reach a member.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Card {
    pub id: WorkerId,
    pub post: Post,
    /// How many members were announced before it. Whoever has heard of more, and does not know
    /// this one, knows that it has ended.
    pub serial: u64,
    /// The leader's is zero. A host that is connected again has a new one.
    pub host: u32,
    pub pid: u32,
    pub key: Key,
}

impl Card {
    pub fn of_leader(pid: u32, key: Key) -> Self {
        Self { id: WorkerId::LEADER, post: Post(WorkerId::LEADER), serial: 0, host: 0, pid, key }
    }

    pub fn to_words(self) -> [u64; 5] {
        let process = u64::from(self.pid) << 32 | u64::from(self.key.0.get());
        [self.id.get(), self.post.0.get(), self.serial, self.host.into(), process]
    }

    pub fn from_words(words: &[u64]) -> Result<Self> {
        let malformed = || Error::invalid("a worker's card is malformed");
        let &[id, post, serial, host, process] = words else { return Err(malformed()) };
        let key = Key(NonZeroU32::new(process as u32).ok_or_else(malformed)?);
        let (id, post) = (WorkerId(id), Post(WorkerId(post)));
        Ok(Self { id, post, serial, host: host as u32, pid: (process >> 32) as u32, key })
    }
}

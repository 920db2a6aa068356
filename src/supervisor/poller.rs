//! An epoll set whose descriptors each stand for a value.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::BorrowedFd;
use std::sync::Mutex;

use ringleader_shm::lock;
use ringleader_shm::sys::{Epoll, EventFlags, Flag};

const NUDGE: u64 = u64::MAX;

pub(super) struct Poller<T> {
    epoll: Epoll,
    nudge: Flag,
    items: Mutex<BTreeMap<u64, T>>,
}

impl<T: Clone> Poller<T> {
    pub fn new() -> io::Result<Self> {
        let (epoll, nudge) = (Epoll::new()?, Flag::new()?);
        epoll.add(&nudge, NUDGE, EventFlags::IN)?;
        Ok(Self { epoll, nudge, items: Mutex::default() })
    }

    pub fn add(&self, token: u64, fd: BorrowedFd<'_>, item: T) -> io::Result<()> {
        let mut items = lock(&self.items);
        self.epoll.add(fd, token, EventFlags::IN)?;
        items.insert(token, item);
        Ok(())
    }

    /// Also reports, once each, that these have hung up. They are watched for as long as they are open.
    pub fn add_hangups<'a>(
        &self,
        token: u64,
        fds: impl IntoIterator<Item = BorrowedFd<'a>>,
        item: T,
    ) {
        lock(&self.items).insert(token, item);
        fds.into_iter().for_each(|fd| drop(self.epoll.add(fd, token, EventFlags::ONESHOT)));
    }

    pub fn forget(&self, token: u64) {
        lock(&self.items).remove(&token);
    }

    pub fn remove(&self, token: u64, fd: BorrowedFd<'_>) {
        self.epoll.remove(fd);
        self.forget(token);
    }

    pub fn all(&self) -> Vec<T> {
        lock(&self.items).values().cloned().collect()
    }

    /// Makes [`Self::wait`] return.
    pub fn nudge(&self) {
        self.nudge.raise();
    }

    /// Blocks, and returns the readable items and whether it was nudged.
    pub fn wait(&self) -> (Vec<T>, bool) {
        let mut tokens = Vec::new();
        self.epoll.wait(None, |token| tokens.push(token));
        let is_nudged = tokens.contains(&NUDGE);
        if is_nudged {
            self.nudge.lower();
        }
        let items = lock(&self.items);
        (tokens.iter().filter_map(|token| items.get(token).cloned()).collect(), is_nudged)
    }
}

//! An epoll set whose descriptors each stand for a value.

use std::collections::BTreeMap;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Mutex;

use ringleader_shm::lock;
use ringleader_shm::sys::Flag;
use rustix::event::epoll;

const NUDGE: u64 = u64::MAX;

pub(super) struct Poller<T> {
    epoll: OwnedFd,
    nudge: Flag,
    items: Mutex<BTreeMap<u64, T>>,
}

impl<T: Clone> Poller<T> {
    pub fn new() -> io::Result<Self> {
        let (epoll, nudge) = (epoll::create(epoll::CreateFlags::CLOEXEC)?, Flag::new()?);
        epoll::add(&epoll, &nudge, epoll::EventData::new_u64(NUDGE), epoll::EventFlags::IN)?;
        Ok(Self { epoll, nudge, items: Mutex::default() })
    }

    pub fn add(&self, token: u64, fd: BorrowedFd<'_>, item: T) -> io::Result<()> {
        let mut items = lock(&self.items);
        epoll::add(&self.epoll, fd, epoll::EventData::new_u64(token), epoll::EventFlags::IN)?;
        items.insert(token, item);
        Ok(())
    }

    pub fn remove(&self, token: u64, fd: BorrowedFd<'_>) {
        let _ = epoll::delete(&self.epoll, fd);
        lock(&self.items).remove(&token);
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
        let mut space = [MaybeUninit::uninit(); 64];
        let Ok((events, _)) = epoll::wait(&self.epoll, &mut space, None) else {
            return (Vec::new(), false);
        };
        let tokens = events.iter().map(|event| event.data.u64());
        let is_nudged = tokens.clone().any(|token| token == NUDGE);
        if is_nudged {
            self.nudge.lower();
        }
        let items = lock(&self.items);
        (tokens.filter_map(|token| items.get(&token).cloned()).collect(), is_nudged)
    }
}

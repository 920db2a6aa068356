//! Waits on many descriptors at once.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

pub use rustix::event::epoll::EventFlags;
use rustix::event::epoll::{self, EventData};

/// A set of descriptors, each with a token that stands for it.
#[derive(Debug)]
pub struct Epoll(OwnedFd);

impl Epoll {
    /// An empty one.
    pub fn new() -> io::Result<Self> {
        Ok(Self(epoll::create(epoll::CreateFlags::CLOEXEC)?))
    }

    /// Begins to watch `fd`.
    pub fn add(&self, fd: impl AsFd, token: u64, events: EventFlags) -> io::Result<()> {
        Ok(epoll::add(&self.0, fd, EventData::new_u64(token), events)?)
    }

    /// Changes what `fd` is watched for, if it is in the set.
    pub fn modify(&self, fd: impl AsFd, token: u64, events: EventFlags) {
        let _ = epoll::modify(&self.0, fd, EventData::new_u64(token), events);
    }

    /// Closing is not enough while another process has the same file.
    pub fn remove(&self, fd: impl AsFd) {
        let _ = epoll::delete(&self.0, fd);
    }

    /// Waits, and gives `on_ready` the tokens of up to 64 descriptors. It may return early with none.
    pub fn wait(&self, timeout: Option<Duration>, on_ready: impl FnMut(u64)) {
        let mut space = [MaybeUninit::uninit(); 64];
        // A longer one would need a newer kernel.
        let timeout = timeout.and_then(|it| it.min(Duration::from_secs(3600)).try_into().ok());
        if let Ok((events, _)) = epoll::wait(&self.0, &mut space, timeout.as_ref()) {
            events.iter().map(|event| event.data.u64()).for_each(on_ready);
        }
    }
}

//! The epoll set of a relay, and the way in for other threads.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use ringleader_shm::sys::{Epoll, EventFlags, Flag};

/// What a descriptor is to the relay. Each comes with a number of up to 56 bits.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Source {
    Connection,
    /// A tunnel's process has written, or has read.
    Notify,
    /// A tunnel's socket. The role is told too.
    Hangup,
    /// Connections from other threads.
    Connections,
    // The rest are the role's.
    Requests,
    Attachments,
    Attachment,
    Handshake,
    Exit,
    Sentinel,
    Stdout,
    Stderr,
}

impl Source {
    const ALL: [Self; 12] = [
        Self::Connection,
        Self::Notify,
        Self::Hangup,
        Self::Connections,
        Self::Requests,
        Self::Attachments,
        Self::Attachment,
        Self::Handshake,
        Self::Exit,
        Self::Sentinel,
        Self::Stdout,
        Self::Stderr,
    ];
    pub const OUTPUT: [Self; 2] = [Self::Stdout, Self::Stderr];
}

pub struct Poller(Epoll);

fn token(source: Source, number: u64) -> u64 {
    (source as u64) << 56 | number
}

impl Poller {
    pub fn new() -> io::Result<Self> {
        Epoll::new().map(Self)
    }

    pub fn add(
        &self,
        fd: impl AsFd,
        source: Source,
        number: u64,
        events: EventFlags,
    ) -> io::Result<()> {
        self.0.add(fd, token(source, number), events)
    }

    pub fn watch(&self, fd: impl AsFd, source: Source, number: impl Into<u64>) -> io::Result<()> {
        self.add(fd, source, number.into(), EventFlags::IN)
    }

    pub fn change(&self, fd: impl AsFd, source: Source, number: u64, events: EventFlags) {
        self.0.modify(fd, token(source, number), events);
    }

    /// Closing is not enough while another process has the same file.
    pub fn remove(&self, fd: impl AsFd) {
        self.0.remove(fd);
    }

    pub fn wait(&self, timeout: Option<Duration>, ready: &mut Vec<(Source, u64)>) {
        self.0
            .wait(timeout, |word| ready.push((Source::ALL[(word >> 56) as usize], word << 8 >> 8)));
    }
}

/// A queue from other threads. It is readable while it may hold something.
pub struct EventQueue<T>(QueueSender<T>, mpsc::Receiver<T>);

pub struct QueueSender<T>(mpsc::Sender<T>, Arc<Flag>);

impl<T> EventQueue<T> {
    pub fn new() -> io::Result<Self> {
        let (sender, receiver) = mpsc::channel();
        Ok(Self(QueueSender(sender, Arc::new(Flag::new()?)), receiver))
    }

    pub fn sender(&self) -> QueueSender<T> {
        QueueSender(self.0.0.clone(), self.0.1.clone())
    }

    pub fn take(&self) -> Vec<T> {
        self.0.1.lower();
        self.1.try_iter().collect()
    }
}

impl<T> AsFd for EventQueue<T> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.1.as_fd()
    }
}

impl<T> QueueSender<T> {
    pub fn post(&self, item: T) {
        let _ = self.0.send(item);
        self.1.raise();
    }
}

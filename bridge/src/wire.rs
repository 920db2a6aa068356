//! One connection after its handshake: a stream of messages, in Noise records unless it is plain.

use std::io::{self, IoSlice};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::{self, RecvFlags, SendAncillaryBuffer, SendFlags};
use snow::TransportState;

use crate::message::{self, Opening, tag};
use crate::{Error, Result};

const SEAL: usize = 16;
/// The most that one Noise record holds.
pub const RECORD: usize = u16::MAX as usize - SEAL;
/// The most that is read at a time, so that other connections get their turns.
const READ: usize = 256 << 10;
/// An empty buffer that has grown past this is given back.
const MAX_SPARE: usize = 4 << 20;

/// A queue of bytes whose free space need not be zeroed again and again.
#[derive(Default)]
pub struct Buffer {
    bytes: Vec<u8>,
    start: usize,
    end: usize,
}

impl Buffer {
    pub fn contents(&self) -> &[u8] {
        &self.bytes[self.start..self.end]
    }

    pub fn consume(&mut self, len: usize) {
        self.start += len;
        if self.start == self.end {
            (self.start, self.end) = (0, 0);
            if self.bytes.len() > MAX_SPARE {
                self.bytes = Vec::new();
            }
        }
    }

    fn spare(&mut self, len: usize) -> &mut [u8] {
        if self.end + len > self.bytes.len() && self.start >= self.end - self.start {
            self.bytes.copy_within(self.start..self.end, 0);
            (self.start, self.end) = (0, self.end - self.start);
        }
        if self.end + len > self.bytes.len() {
            self.bytes.resize(self.end + len, 0);
        }
        &mut self.bytes[self.end..self.end + len]
    }

    fn push(&mut self, bytes: &[u8]) {
        self.spare(bytes.len()).copy_from_slice(bytes);
        self.end += bytes.len();
    }
}

/// Writes what the socket takes now.
pub fn write(socket: BorrowedFd<'_>, parts: &[IoSlice<'_>]) -> Result<usize> {
    let flags = SendFlags::NOSIGNAL | SendFlags::DONTWAIT;
    match retry_on_intr(|| net::sendmsg(socket, parts, &mut SendAncillaryBuffer::default(), flags))
    {
        Err(Errno::AGAIN) => Ok(0),
        written => written.map_err(broke),
    }
}

/// Reads what the socket has now. Its end is an error.
pub fn read(socket: BorrowedFd<'_>, into: &mut [u8]) -> Result<usize> {
    match retry_on_intr(|| net::recv(socket, &mut *into, RecvFlags::DONTWAIT)) {
        Err(Errno::AGAIN) => Ok(0),
        Ok((0, _)) => Err(Error::broken("the connection was closed")),
        read => read.map(|it| it.0).map_err(broke),
    }
}

fn broke(cause: Errno) -> Error {
    Error::broken(format!("the connection broke: {}", io::Error::from(cause)))
}

pub fn wait(socket: BorrowedFd<'_>, event: PollFlags, deadline: Instant) -> Result<()> {
    let left = deadline.saturating_duration_since(Instant::now());
    match poll(&mut [PollFd::new(&socket, event)], left.try_into().ok().as_ref()) {
        _ if left.is_zero() => Err(Error::broken("it did not answer in time")),
        Ok(_) | Err(Errno::INTR) => Ok(()),
        Err(cause) => Err(cause.into()),
    }
}

/// A stream socket. Only the methods that take a timeout block.
pub struct Wire {
    socket: OwnedFd,
    cipher: Option<Box<TransportState>>,
    unsent: Buffer,
    sealed: Buffer,
    /// Messages that have come, of which the last may be partial.
    pub inbox: Buffer,
}

impl AsFd for Wire {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl Wire {
    pub fn new(socket: OwnedFd, cipher: Option<TransportState>) -> Self {
        let [unsent, sealed, inbox] = Default::default();
        Self { socket, cipher: cipher.map(Box::new), unsent, sealed, inbox }
    }

    pub fn is_plain(&self) -> bool {
        self.cipher.is_none()
    }

    /// Whether some bytes wait for the socket.
    pub fn is_congested(&self) -> bool {
        !self.unsent.contents().is_empty()
    }

    /// Sends whole messages, in one system call.
    pub fn send<const N: usize>(&mut self, parts: [&[u8]; N]) -> Result<()> {
        let was_congested = self.is_congested();
        let Some(cipher) = &mut self.cipher else {
            let mut written = match was_congested {
                true => 0,
                false => write(self.socket.as_fd(), &parts.map(IoSlice::new))?,
            };
            for part in parts {
                self.unsent.push(&part[written.min(part.len())..]);
                written = written.saturating_sub(part.len());
            }
            return Ok(());
        };
        for text in parts.iter().flat_map(|part| part.chunks(RECORD)) {
            let (prefix, record) = self.unsent.spare(2 + text.len() + SEAL).split_at_mut(2);
            let len =
                cipher.write_message(text, record).map_err(|it| Error::broken(it.to_string()))?;
            prefix.copy_from_slice(&(len as u16).to_le_bytes());
            self.unsent.end += 2 + len;
        }
        if was_congested { Ok(()) } else { self.flush() }
    }

    pub fn flush(&mut self) -> Result<()> {
        if self.is_congested() {
            let written = write(self.socket.as_fd(), &[IoSlice::new(self.unsent.contents())])?;
            self.unsent.consume(written);
        }
        Ok(())
    }

    /// Adds to the inbox, and returns whether any bytes came.
    pub fn fill(&mut self) -> Result<bool> {
        let raw = if self.cipher.is_some() { &mut self.sealed } else { &mut self.inbox };
        let len = read(self.socket.as_fd(), raw.spare(READ))?;
        raw.end += len;
        while let Some(cipher) = &mut self.cipher
            && let Some((&prefix, rest)) = self.sealed.contents().split_first_chunk()
            && let Some(record) = rest.get(..u16::from_le_bytes(prefix).into())
        {
            let opened = cipher.read_message(record, self.inbox.spare(record.len()));
            self.inbox.end +=
                opened.map_err(|_| Error::broken("the traffic was altered on its way"))?;
            self.sealed.consume(2 + record.len());
        }
        Ok(len > 0)
    }

    /// Like [`Self::send`], but waits until the socket has taken it all.
    pub fn send_all<const N: usize>(&mut self, parts: [&[u8]; N], timeout: Duration) -> Result<()> {
        self.send(parts)?;
        let deadline = Instant::now() + timeout;
        while self.is_congested() {
            wait(self.as_fd(), PollFlags::OUT, deadline)?;
            self.flush()?;
        }
        Ok(())
    }

    /// Waits until the inbox holds something.
    pub fn await_word(&mut self, timeout: Duration) -> Result<()> {
        let deadline = Instant::now() + timeout;
        while self.inbox.contents().is_empty() {
            wait(self.as_fd(), PollFlags::IN, deadline)?;
            self.fill()?;
        }
        Ok(())
    }

    /// Waits for a message with `tag`, and lets `read` have the rest of it.
    pub fn expect<T>(
        &mut self,
        tag: u8,
        timeout: Duration,
        read: impl FnOnce(&[u8]) -> Result<T>,
    ) -> Result<T> {
        let deadline = Instant::now() + timeout;
        loop {
            if let Some(message) = message::first_in(self.inbox.contents())? {
                let value =
                    message.strip_prefix(&[tag]).ok_or_else(Error::malformed).and_then(read);
                self.inbox.consume(4 + message.len());
                return value;
            }
            wait(self.as_fd(), PollFlags::IN, deadline)?;
            self.fill()?;
        }
    }

    pub fn say(&mut self, opening: &Opening, timeout: Duration) -> Result<()> {
        let mut bytes = Vec::new();
        message::write(&mut bytes, tag::OPENING, |out| message::encode(opening, out));
        self.send_all([&bytes], timeout)
    }

    pub fn hear(&mut self, timeout: Duration) -> Result<Opening> {
        self.expect(tag::OPENING, timeout, |bytes| message::decode(bytes))
    }
}

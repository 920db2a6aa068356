//! A worker's stdout and stderr, read into lines.

use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Mutex;

use ringleader_shm::lock;
use rustix::io::Errno;

use crate::base::log::printable;

/// A longer line is passed on in pieces.
const MAX_LINE: usize = 64 << 10;
/// How much of stderr is kept for the error about a death.
const TAIL: usize = 8 << 10;
/// As much as a pipe can be made to hold without privilege.
const MAX_PIPE: usize = 1 << 20;

/// One of a worker's two output streams.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum OutputStream {
    /// Descriptor 1.
    Stdout,
    /// Descriptor 2.
    Stderr,
}

impl OutputStream {
    pub(crate) const BOTH: [Self; 2] = [Self::Stdout, Self::Stderr];
}

/// Nothing here blocks, and no lock is held while lines are passed on.
pub(crate) struct Pipes {
    fds: [OwnedFd; 2],
    streams: [Mutex<Stream>; 2],
}

#[derive(Default)]
struct Stream {
    /// Read, and not yet taken as lines.
    unread: Vec<u8>,
    tail: VecDeque<u8>,
    /// Whether part of the current line has been passed on as progress.
    is_drawing: bool,
    is_over: bool,
}

impl Pipes {
    pub fn new(fds: [OwnedFd; 2]) -> Self {
        Self { fds, streams: Default::default() }
    }

    pub fn fd(&self, stream: OutputStream) -> BorrowedFd<'_> {
        self.fds[stream as usize].as_fd()
    }

    pub fn is_over(&self, stream: OutputStream) -> bool {
        lock(&self.streams[stream as usize]).is_over
    }

    /// Reads what is in the pipe now, and returns how many bytes wait to be taken.
    pub fn read(&self, which: OutputStream) -> usize {
        let mut stream = lock(&self.streams[which as usize]);
        let mut chunk = [0; 16 << 10];
        let enough = stream.unread.len() + MAX_PIPE;
        while !stream.is_over && stream.unread.len() < enough {
            match rustix::io::read(self.fd(which), &mut chunk) {
                Ok(len @ 1..) => {
                    stream.unread.extend_from_slice(&chunk[..len]);
                    stream.tail.extend(&chunk[..len]);
                    let excess = stream.tail.len().saturating_sub(TAIL);
                    stream.tail.drain(..excess);
                }
                Err(Errno::INTR) => {}
                Err(Errno::AGAIN) => break,
                Ok(0) | Err(_) => stream.is_over = true,
            }
        }
        stream.unread.len()
    }

    /// Forgets what has been written so far.
    pub fn discard(&self, stream: OutputStream) {
        self.read(stream);
        lock(&self.streams[stream as usize]).unread.clear();
    }

    /// Reads what the dead process left, and returns the tail of its stderr.
    pub fn finish(&self) -> String {
        for stream in OutputStream::BOTH {
            self.read(stream);
            lock(&self.streams[stream as usize]).is_over = true;
        }
        printable(lock(&self.streams[OutputStream::Stderr as usize]).tail.make_contiguous())
    }

    /// Passes each whole line to `emit`, without its newline. Returns false when no more will come.
    ///
    /// An unfinished line with a carriage return is progress that is being drawn. It is passed on as
    /// it comes, with `true` as the second argument. With `ends_line` no unfinished line is held back.
    pub fn take_lines(
        &self,
        which: OutputStream,
        ends_line: bool,
        mut emit: impl FnMut(&[u8], bool),
    ) -> bool {
        let mut stream = lock(&self.streams[which as usize]);
        let (goes_on, mut text) = (!stream.is_over, std::mem::take(&mut stream.unread));
        let mut ended = text.iter().rposition(|&byte| byte == b'\n').map_or(0, |at| at + 1);
        stream.is_drawing = (stream.is_drawing && ended == 0) || text[ended..].contains(&b'\r');
        if (ends_line || !goes_on) && (stream.is_drawing || ended < text.len()) {
            text.push(b'\n');
            (ended, stream.is_drawing) = (text.len(), false);
        }
        if !stream.is_drawing {
            // Of an unfinished line, at least a byte stays, so that its newline never comes alone.
            ended += (text.len() - ended).saturating_sub(1) / MAX_LINE * MAX_LINE;
            stream.unread = text.split_off(ended);
        }
        drop(stream);
        let (lines, progress) = text.split_at(ended);
        for line in lines.split_inclusive(|&byte| byte == b'\n') {
            match line.strip_suffix(b"\n").unwrap_or(line) {
                [] => emit(&[], false),
                line => line.chunks(MAX_LINE).for_each(|piece| emit(piece, false)),
            }
        }
        progress.chunks(MAX_LINE).for_each(|piece| emit(piece, true));
        goes_on
    }
}

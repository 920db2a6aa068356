//! Reports what has no caller to return to.

use std::fmt::Display;
use std::os::fd::BorrowedFd;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;

/// Warns through `tracing`, or on stderr in a program that has no subscriber.
pub(crate) fn warn(message: impl Display) {
    if tracing::dispatcher::has_been_set() {
        tracing::warn!(target: "ringleader", "{message}");
    } else {
        write_all(rustix::stdio::stderr(), format!("ringleader: {message}\n").as_bytes());
    }
}

/// Writes around the standard library's locks, which a thread that waits for us may be holding.
/// What cannot be written is dropped.
pub(crate) fn write_all(fd: BorrowedFd<'_>, mut bytes: &[u8]) {
    while !bytes.is_empty() {
        match rustix::io::write(fd, bytes) {
            Ok(written @ 1..) => bytes = &bytes[written..],
            Err(Errno::INTR) => {}
            Err(Errno::AGAIN) => drop(poll(&mut [PollFd::new(&fd, PollFlags::OUT)], None)),
            Ok(0) | Err(_) => return,
        }
    }
}

/// Makes a peer's bytes safe to show: invalid UTF-8 is replaced and control characters are escaped.
pub(crate) fn printable(bytes: &[u8]) -> String {
    let mut text = String::with_capacity(bytes.len());
    for character in String::from_utf8_lossy(bytes).chars() {
        if character.is_control() && !matches!(character, '\n' | '\t') {
            text.extend(character.escape_default());
        } else {
            text.push(character);
        }
    }
    text
}

/// Ends a worker that cannot go on. The leader reports the end of stderr as the cause.
pub(crate) fn give_up(error: impl Display) -> ! {
    write_all(rustix::stdio::stderr(), format!("ringleader: {error}\n").as_bytes());
    std::process::exit(1)
}

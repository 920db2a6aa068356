//! A process that has done a slow start once, such as an interpreter's imports, and forks workers.
//!
//! It starts no thread. It reaps a worker only when the leader asks, so that until then the process
//! id is that worker's own.

use std::io;

use ringleader_shm::sys::{Message, Socket};
use rustix::io::retry_on_intr;
use rustix::process::{Pid, WaitOptions, setpgid, waitpid};

use crate::protocol::forking::{FORK, REAP, number_in};

/// Returns 0 in the child, and its id in the parent.
pub type Fork<'a> = &'a mut dyn FnMut() -> io::Result<i32>;

/// Returns in each new worker, with its socket; and in the server with `None`, when the leader has gone.
pub(crate) fn serve(socket: Socket, first: Message, fork: Fork<'_>) -> io::Result<Option<Socket>> {
    let mut request = first;
    loop {
        let Message { bytes, descriptors } = request;
        let descriptors = <[_; 3]>::try_from(descriptors);
        let answer = if let (FORK, Ok([own, stdout, stderr])) = (&*bytes, descriptors) {
            match fork().map(Pid::from_raw) {
                Ok(None) => {
                    setpgid(None, None)?;
                    rustix::stdio::dup2_stdout(stdout)?;
                    rustix::stdio::dup2_stderr(stderr)?;
                    return Ok(Some(own.into()));
                }
                Ok(Some(child)) => {
                    // Both do this, so that the group exists before either goes on.
                    let _ = setpgid(Some(child), Some(child));
                    child.as_raw_pid()
                }
                Err(cause) => -cause.raw_os_error().ok_or(cause)?,
            }
        } else if let Some(child) = bytes.strip_prefix(REAP).and_then(number_in) {
            let wait = |child| retry_on_intr(|| waitpid(Some(child), WaitOptions::empty())).ok()?;
            Pid::from_raw(child.max(0)).and_then(wait).map_or(-1, |it| it.1.as_raw())
        } else {
            return Ok(None);
        };
        socket.send(&answer.to_le_bytes(), &[])?;
        request = socket.next()?;
    }
}

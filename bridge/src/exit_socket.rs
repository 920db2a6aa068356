//! A socket that stands for a worker which is not this process's child.
//!
//! Shutting it for writing asks for the worker's end. One packet then says how it ended.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;
use std::sync::OnceLock;

use ringleader_shm::sys::{Socket, is_same_user};
use rustix::net::{self, AddressFamily, Shutdown, SocketAddrUnix, SocketFlags, SocketType};
use serde::{Deserialize, Serialize};

use crate::{Error, Result};

/// The first packet of a process that is to be a shared worker. Each later one brings the far end
/// of a client's exit socket, whose own first packet brings the socket for the greeting.
pub const SHARED_WORKER: &[u8] = b"ringleader standing worker";

/// How a worker ended.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum End {
    /// Its process has, with this status from `waitpid` if that is known.
    Exited(Option<i32>),
    /// It could not be started.
    Failed(Error),
    /// It is out of reach, for this reason.
    Lost(String),
    /// It is shared, and goes on for its other clients.
    Left,
}

impl End {
    /// Sends it, from the far end of an exit socket.
    pub fn tell(&self, far_end: &Socket) {
        let _ = far_end.send(&postcard::to_stdvec(self).unwrap_or_default(), &[]);
    }
}

/// The near end. It becomes readable when the worker has ended.
#[derive(Debug)]
pub struct ExitSocket {
    socket: Socket,
    /// What it means if the far end is closed without a word.
    silence: End,
    end: OnceLock<End>,
}

pub(crate) fn packet_socket() -> io::Result<OwnedFd> {
    Ok(net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?)
}

impl ExitSocket {
    pub(crate) fn new(socket: Socket, silence: End) -> Self {
        Self { socket, silence, end: OnceLock::new() }
    }

    /// Passes `handshake` on to a shared worker, which has or will have the far end of `socket`.
    pub(crate) fn to_shared_worker(socket: Socket, handshake: &Socket) -> Self {
        // If the far end is closed already, that is how the worker has ended.
        let _ = socket.send(b"greeting", &[handshake.as_fd()]);
        Self::new(socket, End::Exited(None))
    }

    /// Becomes a client of the shared worker behind a bridge's Unix socket.
    pub fn connect(path: &Path, handshake: &Socket) -> Result<Self> {
        let socket = packet_socket()?;
        rustix::io::ioctl_fionbio(&socket, true)?;
        let connected = SocketAddrUnix::new(path).and_then(|it| net::connect(&socket, &it));
        connected.map_err(|cause| Error::from(cause).during("cannot connect"))?;
        if !is_same_user(&socket) {
            return Err(Error::refused("the socket is another user's"));
        }
        Ok(Self::to_shared_worker(socket.into(), handshake))
    }

    /// Asks for the worker's end.
    pub fn kill(&self) {
        let _ = net::shutdown(&self.socket, Shutdown::Write);
    }

    /// Waits for it.
    pub fn end(&self) -> &End {
        self.end.get_or_init(|| {
            let said = self.socket.next().ok().and_then(|it| postcard::from_bytes(&it.bytes).ok());
            said.unwrap_or_else(|| self.silence.clone())
        })
    }
}

impl AsFd for ExitSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

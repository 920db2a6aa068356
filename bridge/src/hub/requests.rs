//! What a leader asks of its hub. Each request comes with a socket of its own for the answer.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};

use ringleader_shm::sys::{Message, Socket};
use rustix::event::PollFlags;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::message::{self, HostId};
use crate::{Error, HostInfo, Key, Result, SpawnSpec, wire};

/// How long a full socket is waited for.
const SEND_TIMEOUT: Duration = Duration::from_secs(60);

/// How to reach a bridge.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Access {
    /// As `host:port`.
    pub address: String,
    /// What both sides must have.
    pub key: Key,
    /// Whether the traffic after the handshake is left unencrypted.
    pub is_plain: bool,
}

/// Asks for a host to join the cluster.
#[derive(Debug, Serialize, Deserialize)]
pub struct Attach {
    /// A number that no host of the cluster has had.
    pub host: HostId,
    /// Its bridge.
    pub access: Access,
    /// How long it may be silent.
    pub heartbeat_timeout: Duration,
    /// Whether its bridge may poll for a moment before it sleeps.
    pub may_spin: bool,
    /// The file that it is offered, if not the hub's own executable.
    pub program: Option<OsString>,
    /// The other files that it is offered.
    pub artifacts: Vec<OsString>,
    /// How its workers are started.
    pub spawn_spec: SpawnSpec,
}

/// A host has joined.
#[derive(Debug, Serialize, Deserialize)]
pub struct Attached {
    /// What its bridge said.
    pub host_info: HostInfo,
    /// Where it has the artifacts.
    pub artifacts: Vec<OsString>,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Request {
    /// The host stays for as long as the answer's socket is open. A stream to it may follow, to be
    /// used instead of its address.
    Attach(Box<Attach>),
    /// The answer's socket is the worker's exit socket. Those for its greeting, stdout and stderr
    /// follow.
    Spawn { host: HostId, id: u32 },
    /// The answer's socket is closed when all output so far is in the pipes.
    Flush,
}

pub(super) fn file_of(bytes: &[u8]) -> io::Result<File> {
    let mut file = ringleader_shm::sys::nameless_file("ringleader-request")?;
    file.write_all(bytes).map(|()| file)
}

/// The value goes in a file, because it may not fit in a packet.
pub(super) fn send(socket: &Socket, value: &impl Serialize, fds: &[BorrowedFd<'_>]) -> Result<()> {
    let mut bytes = Vec::new();
    message::encode(value, &mut bytes);
    let (file, deadline) = (file_of(&bytes)?, Instant::now() + SEND_TIMEOUT);
    loop {
        match socket.send(b"value", &[fds, &[file.as_fd()]].concat()) {
            Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => {
                wire::wait(socket.as_fd(), PollFlags::OUT, deadline)?;
            }
            sent => return Ok(sent?),
        }
    }
}

pub(super) fn read<T: DeserializeOwned>(mut packet: Message) -> Result<(T, Vec<OwnedFd>)> {
    let file = File::from(packet.descriptors.pop().ok_or_else(Error::malformed)?);
    let mut bytes = vec![0; file.metadata()?.len() as usize];
    file.read_exact_at(&mut bytes, 0)?;
    Ok((message::decode(&bytes)?, packet.descriptors))
}

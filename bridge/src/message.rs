//! What bridges send each other after the handshake. `docs/protocol.md` gives the layout.

use std::ffi::OsString;
use std::net::SocketAddr;
use std::time::Duration;

use ringleader_shm::link::RelayedJob;
use serde::{Deserialize, Serialize};

use crate::exit_socket::End;
use crate::host_info::{HostInfo, Runtime};
use crate::store::Digest;
use crate::{Error, Key, Result};

/// A host's number within one cluster. It is new each time that the host is connected.
pub type HostId = u32;
/// The leader's.
pub const HUB: HostId = 0;

/// A link between processes of two hosts. That between a worker and the leader has the worker's id.
pub type TunnelId = u64;

/// Names a session to the bridge that runs it. All zeros asks for a new one.
pub type SessionId = [u8; 16];

/// The longest message.
pub const MAX_LEN: usize = 128 << 20;

/// The first byte of a message.
pub mod tag {
    pub const OPENING: u8 = 1;
    pub const CONTROL: u8 = 2;
    pub const FRAME: u8 = 3;
    /// Part of a block, or of a file for the store.
    pub const CHUNK: u8 = 4;
    /// A host's number and another message: to the hub, where it is going, and from the hub,
    /// where it has come from.
    pub const VIA: u8 = 5;
}

/// Appends a message: its length, its tag, and what `fill` appends.
#[inline]
pub fn write(out: &mut Vec<u8>, tag: u8, fill: impl FnOnce(&mut Vec<u8>)) {
    let start = out.len();
    out.extend_from_slice(&[0, 0, 0, 0, tag]);
    fill(out);
    let len = (out.len() - start - 4) as u32;
    out[start..start + 4].copy_from_slice(&len.to_le_bytes());
}

/// What goes before a chunk whose contents have `len` bytes.
pub fn chunk_prefix(len: usize) -> [u8; 5] {
    let [a, b, c, d] = (len as u32 + 1).to_le_bytes();
    [a, b, c, d, tag::CHUNK]
}

/// The first message in `bytes`, from its tag on, if all of it is there.
#[inline]
pub fn first_in(bytes: &[u8]) -> Result<Option<&[u8]>> {
    let Some((&len, rest)) = bytes.split_first_chunk() else { return Ok(None) };
    match u32::from_le_bytes(len) as usize {
        len @ 1..=MAX_LEN => Ok(rest.get(..len)),
        _ => Err(Error::malformed()),
    }
}

pub fn encode(value: &impl Serialize, out: &mut Vec<u8>) {
    postcard::to_io(value, out).expect("every sequence has a known length");
}

pub fn decode<'a, T: Deserialize<'a>>(bytes: &'a [u8]) -> Result<T> {
    postcard::from_bytes(bytes).map_err(|_| Error::malformed())
}

/// The value of the last line `name=value` of a greeting.
pub fn field_of<T: std::str::FromStr>(handshake: &[u8], name: &str) -> Option<T> {
    let mut lines = std::str::from_utf8(handshake).ok()?.lines();
    lines.rfind(|line| line.split_once('=').is_some_and(|it| it.0 == name))?[name.len() + 1..]
        .parse()
        .ok()
}

/// Questions and answers, in turn, before a session begins.
#[derive(Debug, Serialize, Deserialize)]
pub enum Opening {
    Describe,
    Description(HostInfo),
    /// A program if it has a runtime, and otherwise an artifact.
    Offer {
        digest: Digest,
        len: u64,
        runtime: Option<Runtime>,
    },
    /// Chunks follow, and then another answer.
    Send,
    /// The host has it at this path.
    Ready(OsString),
    Begin(Order),
    Welcome(SessionId),
    Refused(String),
}

/// How a cluster's workers are started, beside their program.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct SpawnSpec {
    /// All of them, starting with the program's name.
    pub arguments: Vec<OsString>,
    /// What is set, or removed, in the bridge's own environment.
    pub environment: Vec<(OsString, Option<OsString>)>,
    /// The working folder, if not the bridge's.
    pub folder: Option<OsString>,
    /// Whether the bridge's shared worker is wanted instead.
    pub is_shared: bool,
}

/// What a hub asks of a host.
#[derive(Debug, Serialize, Deserialize)]
pub struct Order {
    pub host: HostId,
    /// The keys of the session's further connections are made from it.
    pub secret: Key,
    pub heartbeat_timeout: Duration,
    pub may_spin: bool,
    pub spawn_spec: SpawnSpec,
}

/// Everything in a session but frames and their blocks.
#[derive(Debug, Serialize, Deserialize)]
pub enum Control {
    /// A sign of life, with the sender's timeout. A connection has the longer of the two.
    Beat(Duration),
    Tunnel(TunnelId, TunnelEvent),
    Block(BlockEvent),
    /// With its label.
    Token(Vec<u8>, TokenEvent),
    Host(HostId, HostEvent),
    /// With its id.
    Worker(u32, WorkerEvent),
    /// Asks for all that the workers have printed, and is sent back after that.
    Flush(u64),
}

#[derive(Debug, Serialize, Deserialize)]
pub enum TunnelEvent {
    /// `from` has offered it to `to`, which has `key`.
    Open {
        from: u32,
        to: u32,
        key: u32,
        body: Vec<u8>,
    },
    /// So many frames of each lane have been read.
    Credit([usize; 2]),
    /// The sender's control lane is full.
    Drain,
    StatusRequest {
        call: u64,
    },
    StatusReply {
        is_kill_ordered: bool,
        jobs: Vec<RelayedJob>,
    },
    End {
        fate: u16,
        jobs: Vec<RelayedJob>,
    },
}

#[derive(Debug, Serialize, Deserialize)]
pub enum BlockEvent {
    /// No frame will name this block again.
    Forget(u64),
    /// The receiver had no room for this block.
    Unkept(u64),
    /// So many bytes of chunks that wanted a receipt have come.
    Receipt(usize),
}

#[derive(Debug, Serialize, Deserialize)]
pub enum TokenEvent {
    /// To the hub: it has come from this host.
    Arrived(HostId),
    /// To the hub: nothing on the sender's host holds it any more.
    Released,
    /// From the hub: this host is counted as a holder.
    Counted(HostId),
    /// From the hub to its home: another host holds it.
    Wanted,
    /// From the hub to its home: no other host holds it.
    Unwanted,
    /// To the hub and then to its home: the process with this remote key has died holding it.
    Died(u32),
}

#[derive(Debug, Serialize, Deserialize)]
pub enum HostEvent {
    /// To the hub: how is it reached?
    Where,
    /// Like this, or else through the hub.
    There(Option<Contact>),
    /// To the hub: a connection to it has broken, for this reason.
    Unreachable(String),
    /// From the hub: it is no part of the cluster any more.
    Lost,
    /// To the hub: nothing more from it will be heeded.
    Forgotten,
    /// From the hub: all have forgotten it, so every token that it has passed on is counted.
    Settled,
}

/// The way into another host's session.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Contact {
    pub address: SocketAddr,
    pub session: SessionId,
    pub key: Key,
    pub is_plain: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum WorkerEvent {
    /// With the leader's greeting.
    Start(Vec<u8>),
    Kill,
    /// So many bytes of a stream have been passed on.
    Printed(usize, usize),
    /// Its answer, and the file that came with that. An empty answer is a closed socket.
    Answered(Vec<u8>, Option<Vec<u8>>),
    Output(usize, #[serde(with = "serde_bytes")] Vec<u8>),
    Ended(End),
}

//! The calling side of the talk before a session: it asks what a host is, and sends what it lacks.

use std::ffi::OsString;

use std::net::{SocketAddr, ToSocketAddrs};
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::path::Path;

use std::time::{Duration, Instant};

use ringleader_shm::sys::own_executable;

use super::requests::{Access, Attach, Attached};

use crate::artifact_cache::{ArtifactCache, CachedArtifact};
use crate::handshake::{self, Purpose};
use crate::message::{self, HUB, Opening, Order, SessionId};
use crate::wire::{RECORD, Wire};
use crate::{Error, HostInfo, Key, Result};

/// How long a bridge has for each step of the handshake, and for its description.
const CALL_TIMEOUT: Duration = Duration::from_secs(10);
/// How long it has for an offer. It may be hashing a large file.
const OFFER_TIMEOUT: Duration = Duration::from_secs(600);

fn call(Access { address, key, is_plain }: &Access) -> Result<(Wire, SocketAddr)> {
    let candidates = address.to_socket_addrs().map_err(|cause| match cause.kind() {
        std::io::ErrorKind::InvalidInput => Error::invalid("its address must be `host:port`"),
        _ => Error::from(cause).during("cannot find it"),
    })?;
    let mut dialled = Err(Error::broken("its name has no address"));
    for address in candidates {
        dialled =
            dialled.or_else(|_| handshake::dial(address, CALL_TIMEOUT).map(|it| (it, address)));
    }
    let (socket, address) = dialled?;
    Ok((handshake::call(socket, (key, *is_plain), Purpose::default(), CALL_TIMEOUT)?, address))
}

fn hear(wire: &mut Wire, timeout: Duration) -> Result<Opening> {
    match wire.hear(timeout)? {
        Opening::Refused(why) => Err(Error::refused(format!("refused: {why}"))),
        answer => Ok(answer),
    }
}

fn describe(wire: &mut Wire) -> Result<HostInfo> {
    wire.say(&Opening::Describe, CALL_TIMEOUT)?;
    match hear(wire, CALL_TIMEOUT)? {
        Opening::Description(host_info) => Ok(host_info),
        _ => Err(Error::malformed()),
    }
}

/// What a bridge says about itself, and the shortest of three round trips.
pub fn ping(access: &Access) -> Result<(HostInfo, Duration)> {
    let mut wire = call(access)?.0;
    let mut timed = || {
        let began = Instant::now();
        describe(&mut wire).map(|host_info| (host_info, began.elapsed()))
    };
    let [first, second, (host_info, third)] = [timed()?, timed()?, timed()?];
    Ok((host_info, third.min(first.1).min(second.1)))
}

fn offer(
    wire: &mut Wire,
    artifact_cache: &ArtifactCache,
    path: &Path,
    is_program: bool,
) -> Result<OsString> {
    let CachedArtifact { file, digest, len, runtime } = &*artifact_cache.get(path)?;
    let runtime = is_program.then(|| runtime.clone()).transpose()?;
    wire.say(&Opening::Offer { digest: *digest, len: *len, runtime }, CALL_TIMEOUT)?;
    let mut answer = hear(wire, OFFER_TIMEOUT)?;
    if matches!(answer, Opening::Send) {
        let mut space = vec![0; 4 * RECORD];
        for offset in (0..*len).step_by(space.len()) {
            let chunk = &mut space[..(len - offset).min(4 * RECORD as u64) as usize];
            file.read_exact_at(chunk, offset)?;
            wire.send_all([&message::chunk_prefix(chunk.len()), chunk], OFFER_TIMEOUT)?;
        }
        answer = hear(wire, OFFER_TIMEOUT)?;
    }
    match answer {
        Opening::Ready(path) => Ok(path),
        _ => Err(Error::malformed()),
    }
}

/// The way into a host's session.
pub(super) struct Entrance {
    /// `None` if it is reached by a stream that the leader has supplied.
    pub address: Option<SocketAddr>,
    pub session: SessionId,
    pub secret: Key,
    pub is_plain: bool,
}

/// A session that has begun.
pub(super) struct Begun {
    pub wire: Wire,
    pub bulk: Option<Wire>,
    pub entrance: Entrance,
    pub heartbeat_timeout: Duration,
    pub attached: Attached,
}

pub(super) fn begin(
    attach: Attach,
    stream: Option<OwnedFd>,
    artifact_cache: &ArtifactCache,
) -> Result<Begun> {
    let Attach { host, access, heartbeat_timeout, may_spin, program, artifacts, spawn_spec } =
        attach;
    let (mut wire, address) = match stream {
        Some(stream) => (
            handshake::call(
                stream,
                (&access.key, access.is_plain),
                Purpose::default(),
                CALL_TIMEOUT,
            )?,
            None,
        ),
        None => call(&access).map(|(wire, address)| (wire, Some(address)))?,
    };
    let host_info = describe(&mut wire)?;
    if host_info.accepts_programs && !spawn_spec.is_shared {
        let offered = offer(
            &mut wire,
            artifact_cache,
            &program.map_or_else(own_executable, |it| Ok(it.into()))?,
            true,
        );
        offered.map_err(|error| error.during("cannot give it the program"))?;
    }
    let artifacts = artifacts.iter().map(|path| {
        let offered = offer(&mut wire, artifact_cache, path.as_ref(), false);
        offered.map_err(|error| error.during(format_args!("cannot give it {:?}", Path::new(path))))
    });
    let (artifacts, secret) = (artifacts.collect::<Result<_>>()?, Key::generate()?);
    let order = Order { host, secret: secret.clone(), heartbeat_timeout, may_spin, spawn_spec };
    wire.say(&Opening::Begin(order), CALL_TIMEOUT)?;
    let Opening::Welcome(session) = hear(&mut wire, CALL_TIMEOUT)? else {
        return Err(Error::malformed());
    };
    // The host's heartbeats have begun. Without this connection, blocks share the first.
    let (is_plain, timeout) = (wire.is_plain(), CALL_TIMEOUT.min(heartbeat_timeout / 4));
    let bulk = address.and_then(|it| handshake::dial(it, timeout).ok()).and_then(|socket| {
        let purpose = Purpose { session, from: HUB, is_bulk: true };
        handshake::call(socket, (&secret.for_host(HUB), is_plain), purpose, timeout).ok()
    });
    let entrance = Entrance { address, session, secret, is_plain };
    Ok(Begun {
        wire,
        bulk,
        entrance,
        heartbeat_timeout,
        attached: Attached { host_info, artifacts },
    })
}

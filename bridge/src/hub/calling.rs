//! The calling side of the talk before a session: it asks what a host is, and sends what it lacks.

use std::collections::HashMap;
use std::ffi::OsString;
use std::fs::File;
use std::net::{SocketAddr, ToSocketAddrs};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use ringleader_shm::lock;

use super::requests::{Access, Attach, Attached};
use crate::facts::Runtime;
use crate::handshake::{self, Purpose};
use crate::message::{self, HUB, Opening, Order, SessionId};
use crate::store::{Digest, digest_of};
use crate::wire::{RECORD, Wire};
use crate::{Error, Facts, Key, Result};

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

fn describe(wire: &mut Wire) -> Result<Facts> {
    wire.say(&Opening::Describe, CALL_TIMEOUT)?;
    match hear(wire, CALL_TIMEOUT)? {
        Opening::Description(facts) => Ok(facts),
        _ => Err(Error::malformed()),
    }
}

/// What a bridge says about itself, and the shortest of three round trips.
pub fn ping(access: &Access) -> Result<(Facts, Duration)> {
    let mut wire = call(access)?.0;
    let mut timed = || {
        let began = Instant::now();
        describe(&mut wire).map(|facts| (facts, began.elapsed()))
    };
    let [first, second, (facts, third)] = [timed()?, timed()?, timed()?];
    Ok((facts, third.min(first.1).min(second.1)))
}

struct Ware {
    file: File,
    digest: Digest,
    len: u64,
}

/// The files that hosts are offered. Each is opened and hashed once, so every host gets the same.
#[derive(Default)]
pub(super) struct Wares(Mutex<HashMap<OsString, Arc<Ware>>>);

impl Wares {
    fn get(&self, path: &OsString) -> Result<Arc<Ware>> {
        let mut wares = lock(&self.0);
        if let Some(ware) = wares.get(path) {
            return Ok(ware.clone());
        }
        let open = || {
            File::open(path)
                .and_then(|file| digest_of(&file).map(|(digest, len)| Ware { file, digest, len }))
        };
        let ware = open().map_err(|cause| Error::invalid(format!("cannot read it: {cause}")))?;
        Ok(wares.entry(path.clone()).or_insert(Arc::new(ware)).clone())
    }

    fn offer(&self, wire: &mut Wire, path: &OsString, is_program: bool) -> Result<OsString> {
        let Ware { file, digest, len } = &*self.get(path)?;
        // Reading it moves the file's position.
        let runtime = is_program
            .then(|| {
                let _turn = lock(&self.0);
                Runtime::of(file)
            })
            .transpose()?;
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
}

/// The way into a host's session.
pub(super) struct Entrance {
    pub address: SocketAddr,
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

pub(super) fn begin(attach: Attach, wares: &Wares) -> Result<Begun> {
    let Attach { host, access, heartbeat_timeout, may_spin, program, artifacts, recipe } = attach;
    let (mut wire, address) = call(&access)?;
    let facts = describe(&mut wire)?;
    if facts.accepts_programs && !recipe.is_shared {
        let own = || ringleader_shm::sys::own_executable().map(Into::into);
        let offered = wares.offer(&mut wire, &program.map_or_else(own, Ok)?, true);
        offered.map_err(|error| error.during("cannot give it the program"))?;
    }
    let artifacts = artifacts.iter().map(|path| {
        let offered = wares.offer(&mut wire, path, false);
        offered.map_err(|error| error.during(format_args!("cannot give it {:?}", Path::new(path))))
    });
    let (artifacts, secret) = (artifacts.collect::<Result<_>>()?, Key::generate()?);
    let order = Order { host, secret: secret.clone(), heartbeat_timeout, may_spin, recipe };
    wire.say(&Opening::Begin(order), CALL_TIMEOUT)?;
    let Opening::Welcome(session) = hear(&mut wire, CALL_TIMEOUT)? else {
        return Err(Error::malformed());
    };
    // The host's heartbeats have begun. Without this connection, blocks share the first.
    let (is_plain, timeout) = (wire.is_plain(), CALL_TIMEOUT.min(heartbeat_timeout / 4));
    let bulk = handshake::dial(address, timeout).and_then(|socket| {
        let purpose = Purpose { session, from: HUB, is_bulk: true };
        handshake::call(socket, (&secret.for_host(HUB), is_plain), purpose, timeout)
    });
    let entrance = Entrance { address, session, secret, is_plain };
    Ok(Begun {
        wire,
        bulk: bulk.ok(),
        entrance,
        heartbeat_timeout,
        attached: Attached { facts, artifacts },
    })
}

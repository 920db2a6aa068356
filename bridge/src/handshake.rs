//! Both sides prove that they have the key, in three packets of fixed sizes.
//!
//! The listener's banner holds a random challenge. It and the caller's hello are Noise's prologue,
//! so a recorded handshake is refused at its first message, before any key is agreed.

use std::io::IoSlice;
use std::net::{SocketAddr, TcpStream};
use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

use ringleader_shm::crash::Point;
use rustix::event::PollFlags;
use snow::HandshakeState;

use crate::key::random;
use crate::message::{HostId, SessionId};
use crate::wire::{self, Wire};
use crate::{Error, Key, Result, VERSION};

/// How long a caller has to prove itself.
pub const TIMEOUT: Duration = Duration::from_secs(5);

const MAGIC: &[u8; 10] = b"ringleader";
const PATTERN: &str = "Noise_NNpsk0_25519_AESGCM_SHA256";
/// The magic, the version, and whether the traffic is plain.
const PREAMBLE: usize = MAGIC.len() + 4 + 1;
const BANNER: usize = PREAMBLE + 16;
const HELLO: usize = PREAMBLE + 16 + 4 + 1;
const PROOF: usize = 48;

/// What a connection is for. The default is a new client's.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Purpose {
    pub session: SessionId,
    pub from: HostId,
    /// It carries only chunks.
    pub is_bulk: bool,
}

pub fn preamble(is_plain: bool) -> Vec<u8> {
    [&MAGIC[..], &VERSION.to_le_bytes(), &[is_plain.into()]].concat()
}

pub fn mismatch(version: impl std::fmt::Display) -> Error {
    Error::refused(format!(
        "protocol mismatch: it speaks version {version}, and this program speaks {VERSION}"
    ))
}

fn check(theirs: &[u8; PREAMBLE], is_plain: bool) -> Result<()> {
    let &[ref magic @ .., a, b, c, d, mode] = theirs;
    let version = u32::from_le_bytes([a, b, c, d]);
    let why = if magic != MAGIC {
        format!("it is not a ringleader bridge: it began with \"{}\"", theirs.escape_ascii())
    } else if version != VERSION {
        return Err(mismatch(version));
    } else if mode != u8::from(is_plain) {
        let [theirs, ours] =
            [!is_plain, is_plain].map(|it| if it { "plain TCP" } else { "encryption" });
        format!("it is set to {theirs} and this side to {ours}; plain TCP must be chosen on both")
    } else {
        return Ok(());
    };
    Err(Error::refused(why))
}

/// A socket, and the time by which it must be done.
struct Exchange(OwnedFd, Instant);

impl Exchange {
    fn new(socket: OwnedFd, deadline: Instant) -> Self {
        let _ = rustix::net::sockopt::set_tcp_nodelay(&socket, true);
        Self(socket, deadline)
    }

    fn read<const N: usize>(&self) -> Result<[u8; N]> {
        let (mut bytes, mut filled) = ([0; N], 0);
        while filled < N {
            wire::wait(self.0.as_fd(), PollFlags::IN, self.1)?;
            filled += wire::read(self.0.as_fd(), &mut bytes[filled..])?;
        }
        Ok(bytes)
    }

    fn write(&self, mut bytes: &[u8]) -> Result<()> {
        while !bytes.is_empty() {
            wire::wait(self.0.as_fd(), PollFlags::OUT, self.1)?;
            bytes = &bytes[wire::write(self.0.as_fd(), &[IoSlice::new(bytes)])?..];
        }
        Ok(())
    }

    fn finish(self, noise: HandshakeState, is_plain: bool) -> Result<Wire> {
        let cipher = noise.into_transport_mode().map_err(failed)?;
        Ok(Wire::new(self.0, (!is_plain).then_some(cipher)))
    }
}

fn failed(cause: snow::Error) -> Error {
    Error::broken(format!("the handshake failed: {cause}"))
}

fn noise<'a>(
    key: &'a Key,
    prologue: &'a [u8],
) -> std::result::Result<snow::Builder<'a>, snow::Error> {
    snow::Builder::new(PATTERN.parse()?).psk(0, key.bits())?.prologue(prologue)
}

fn prove(noise: &mut HandshakeState) -> Result<[u8; PROOF]> {
    let mut proof = [0; PROOF];
    noise.write_message(&[], &mut proof).map(|_| proof).map_err(failed)
}

pub fn dial(address: SocketAddr, timeout: Duration) -> Result<OwnedFd> {
    let stream = TcpStream::connect_timeout(&address, timeout);
    stream.map(Into::into).map_err(|cause| Error::from(cause).during("cannot connect"))
}

/// The caller's side.
pub fn call(
    socket: OwnedFd,
    (key, is_plain): (&Key, bool),
    purpose: Purpose,
    timeout: Duration,
) -> Result<Wire> {
    let exchange = Exchange::new(socket, Instant::now() + timeout);
    let theirs = exchange.read()?;
    check(&theirs, is_plain)?;
    let challenge = exchange.read::<{ BANNER - PREAMBLE }>()?;
    let Purpose { session, from, is_bulk } = purpose;
    let hello =
        [&preamble(is_plain)[..], &session, &from.to_le_bytes(), &[is_bulk.into()]].concat();
    let prologue = [&theirs[..], &challenge, &hello].concat();
    let mut noise = noise(key, &prologue).and_then(|it| it.build_initiator()).map_err(failed)?;
    exchange.write(&[&hello[..], &prove(&mut noise)?].concat())?;
    Point::HelloSent.pass();
    match exchange.read::<PROOF>()? {
        proof if proof == [0; PROOF] => Err(Error::refused("it refused the key")),
        proof if noise.read_message(&proof, &mut []).is_ok() => exchange.finish(noise, is_plain),
        _ => Err(Error::refused("it does not have the key")),
    }
}

/// The listener's side. `key_for` gives the key that a purpose needs.
pub fn answer(
    socket: OwnedFd,
    is_plain: bool,
    key_for: impl FnOnce(Purpose) -> Option<Key>,
) -> Result<(Wire, Purpose)> {
    let exchange = Exchange::new(socket, Instant::now() + TIMEOUT);
    let banner = [&preamble(is_plain)[..], &random::<{ BANNER - PREAMBLE }>()?].concat();
    exchange.write(&banner)?;
    Point::BannerSent.pass();
    let theirs = exchange.read()?;
    check(&theirs, is_plain)?;
    let rest @ [session @ .., a, b, c, d, is_bulk] = exchange.read::<{ HELLO - PREAMBLE }>()?;
    let purpose =
        Purpose { session, from: u32::from_le_bytes([a, b, c, d]), is_bulk: is_bulk != 0 };
    let (proof, prologue) = (exchange.read::<PROOF>()?, [&banner[..], &theirs, &rest].concat());
    let proven = key_for(purpose).and_then(|key| {
        let mut noise = noise(&key, &prologue).ok()?.build_responder().ok()?;
        noise.read_message(&proof, &mut []).ok().map(|_| noise)
    });
    let Some(mut noise) = proven else {
        exchange.write(&[0; PROOF])?;
        return Err(Error::refused("it does not have the key"));
    };
    Point::ProofChecked.pass();
    exchange.write(&prove(&mut noise)?)?;
    Ok((exchange.finish(noise, is_plain)?, purpose))
}

#[cfg(test)]
mod tests;

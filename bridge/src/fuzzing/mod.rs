//! Gives the bytes of `fuzz/`'s target to each reader of a connection, over socket pairs.

mod examples;
pub(crate) mod rig;

use std::io::Write;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;

pub use examples::{answers, questions, traffic};
pub use rig::Step;

use crate::Key;
use crate::handshake::{self, Purpose, TIMEOUT};
pub use crate::hub::fuzzing::{calling, hub};
pub use crate::server::fuzzing::{negotiation, session};

pub(crate) fn key() -> Key {
    Key::parse(&[b'7'; 64]).unwrap()
}

/// A socket that has `bytes` and then its end to read, and its peer.
pub(crate) fn holding(bytes: &[u8]) -> (UnixStream, UnixStream) {
    let (ours, mut theirs) = UnixStream::pair().unwrap();
    theirs.write_all(bytes).unwrap();
    theirs.shutdown(Shutdown::Write).unwrap();
    (ours, theirs)
}

/// Whether a listener lets in a caller that sends `bytes`.
pub fn admits(bytes: &[u8], is_plain: bool) -> bool {
    let (socket, _peer) = holding(bytes);
    let key_for = |purpose: Purpose| (purpose.from < 4).then(|| key().for_host(purpose.from));
    handshake::answer(socket.into(), is_plain, key_for).is_ok()
}

/// Whether a caller trusts a listener that sends `bytes`.
pub fn trusts(bytes: &[u8], is_plain: bool) -> bool {
    let (socket, _peer) = holding(bytes);
    handshake::call(socket.into(), (&key(), is_plain), Purpose::default(), TIMEOUT).is_ok()
}

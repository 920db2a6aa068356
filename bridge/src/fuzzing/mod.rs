//! Gives the bytes of `fuzz/`'s target to each reader of a connection, over socket pairs.

mod examples;
pub(crate) mod rig;

use std::io::Write;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;

pub use examples::{answers, questions, stranger, traffic};
pub use rig::Step;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::handshake::{self, Purpose, TIMEOUT};
pub use crate::hub::fuzzing::{calling, hub};
use crate::message::{self, Control, Opening};
pub use crate::server::fuzzing::{negotiation, session};
use crate::{Key, Result};

pub(crate) fn key() -> Key {
    Key::parse(&[b'7'; 64]).unwrap()
}

/// Decodes a message after its tag, and if that works, what it is encoded as.
pub fn decode(bytes: &[u8]) {
    fn both_ways<T: Serialize + DeserializeOwned>(bytes: &[u8]) {
        let mut again = Vec::new();
        if let Ok(value) = message::decode::<T>(bytes) {
            message::encode(&value, &mut again);
            message::decode::<T>(&again).unwrap();
        }
    }
    both_ways::<Opening>(bytes);
    both_ways::<Control>(bytes);
}

/// A socket that has `bytes` and then its end to read, and its peer.
pub(crate) fn holding(bytes: &[u8]) -> (UnixStream, UnixStream) {
    let (ours, mut theirs) = UnixStream::pair().unwrap();
    theirs.write_all(bytes).unwrap();
    theirs.shutdown(Shutdown::Write).unwrap();
    (ours, theirs)
}

/// How a listener answers a caller that sends `bytes`.
pub fn admit(bytes: &[u8], is_plain: bool) -> Result<()> {
    let (socket, _peer) = holding(bytes);
    let key_for = |purpose: Purpose| (purpose.from < 4).then(|| key().for_host(purpose.from));
    handshake::answer(socket.into(), is_plain, key_for).map(drop)
}

/// What a caller makes of a listener that sends `bytes`.
pub fn trust(bytes: &[u8], is_plain: bool) -> Result<()> {
    let (socket, _peer) = holding(bytes);
    handshake::call(socket.into(), (&key(), is_plain), Purpose::default(), TIMEOUT).map(drop)
}

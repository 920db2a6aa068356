//! A server's part of [`crate::fuzzing`].

use std::path::{Path, PathBuf};

use super::negotiation::Negotiation;
use super::session::Session;
use super::workers::Workers;
use super::{Server, Settings};
use crate::fuzzing::rig::Rig;
use crate::fuzzing::{Step, holding};
use crate::message::HUB;
use crate::relay::Joining;
use crate::wire::Wire;
use crate::{SpawnSpec, Store};

/// Whether a client that has the key, and sends `bytes`, would be given a session.
pub fn negotiation(bytes: &[u8], folder: &Path, has_program: bool) -> bool {
    let store = Store::open(folder, Some(4096)).ok();
    let settings = Settings { store, program: has_program.then(PathBuf::new), ..<_>::default() };
    // Nobody reads the answers, so all of them must fit in the socket.
    let (socket, _peer) = holding(&bytes[..bytes.len().min(512)]);
    let server_state = Server::bind(settings).unwrap().server_state;
    let is_given =
        Negotiation::new(&server_state, Wire::new(socket.into(), None), &"it").talk().is_ok();
    std::fs::remove_dir_all(folder.join(crate::store::FILES)).unwrap();
    is_given
}

/// The session of host 1, with two connections to the hub and one to host 2.
pub fn session(steps: impl Iterator<Item = Step>, is_plain: bool) {
    let (server_state, mut rig) =
        (Server::bind(Settings::default()).unwrap().server_state, Rig::new(1));
    let workers = Workers::new(&server_state, PathBuf::new(), SpawnSpec::default());
    let mut session = Session { workers, end: None };
    for (host, is_bulk, is_plain) in [(HUB, false, is_plain), (2, false, true), (HUB, true, true)] {
        let wire = Some(rig.connect(is_plain));
        rig.relay.join(&mut session, Joining { host, wire, is_bulk }, None);
    }
    rig.add_tunnel(1, HUB);
    rig.add_tunnel(2, 2);
    rig.play(&mut session, steps);
}

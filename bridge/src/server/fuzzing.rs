//! A server's part of [`crate::fuzzing`].

use std::path::{Path, PathBuf};

use super::crew::Crew;
use super::reception::Reception;
use super::session::Session;
use super::{Server, Settings};
use crate::fuzzing::rig::Rig;
use crate::fuzzing::{Step, holding};
use crate::message::HUB;
use crate::relay::Joining;
use crate::wire::Wire;
use crate::{Recipe, Store};

/// Whether a client that has the key, and sends `bytes`, would be given a session.
pub fn reception(bytes: &[u8], folder: &Path, has_program: bool) -> bool {
    let store = Store::open(folder, Some(4096)).ok();
    let settings = Settings { store, program: has_program.then(PathBuf::new), ..<_>::default() };
    // Nobody reads the answers, so all of them must fit in the socket.
    let (socket, _peer) = holding(&bytes[..bytes.len().min(512)]);
    let house = Server::bind(settings).unwrap().house;
    let is_given = Reception::new(&house, Wire::new(socket.into(), None), &"it").talk().is_ok();
    std::fs::remove_dir_all(folder.join(crate::store::FILES)).unwrap();
    is_given
}

/// The session of host 1, with two connections to the hub and one to host 2.
pub fn session(steps: impl Iterator<Item = Step>, is_plain: bool) {
    let (house, mut rig) = (Server::bind(Settings::default()).unwrap().house, Rig::new(1));
    let crew = Crew::new(&house, PathBuf::new(), Recipe::default());
    let mut session = Session { crew, end: None };
    for (host, is_bulk, is_plain) in [(HUB, false, is_plain), (2, false, true), (HUB, true, true)] {
        let wire = Some(rig.connect(is_plain));
        rig.relay.join(&mut session, Joining { host, wire, is_bulk }, None);
    }
    rig.add_line(1, HUB);
    rig.add_line(2, 2);
    rig.play(&mut session, steps);
}

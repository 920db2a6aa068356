//! A hub's part of [`crate::fuzzing`].

use std::net::{Ipv4Addr, Shutdown};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::Path;

use ringleader_shm::sys::{Socket, output_pipe};

use super::calling::{self, Entrance};
use super::proxy::Proxy;
use super::{Access, Attach, Flush, Host, HubState};
use crate::fuzzing::rig::{HEARTBEAT, Rig};
use crate::fuzzing::{Step, key};
use crate::handshake::{self, TIMEOUT};
use crate::message::HUB;
use crate::relay::Joining;
use crate::{ArtifactCache, SpawnSpec};

/// Whether a hub begins a session with a host that has the key, and answers with `bytes`.
pub fn calling(bytes: &[u8], folder: &Path) -> bool {
    let program = folder.join("program");
    std::fs::write(&program, "#!").unwrap();
    let attach = Attach {
        host: 1,
        access: Access { address: String::new(), key: key(), is_plain: false },
        heartbeat_timeout: HEARTBEAT,
        may_spin: false,
        program: Some(program.into()),
        artifacts: Vec::new(),
        spawn_spec: SpawnSpec::default(),
    };
    let (ours, theirs) = UnixStream::pair().unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let socket = theirs.try_clone().unwrap().into();
            let mut wire = handshake::answer(socket, false, |_| Some(key())).unwrap().0;
            let _ = wire.send_all([bytes], TIMEOUT);
            let _ = theirs.shutdown(Shutdown::Write);
        });
        calling::begin(attach, Some(ours.into()), &ArtifactCache::default()).is_ok()
    })
}

/// A hub with hosts 1 and 2, a tunnel to each, worker 3 starting on host 1, and a flush under way.
pub fn hub(steps: impl Iterator<Item = Step>, is_plain: bool) {
    let (mut rig, socket) = (Rig::new(HUB), || Socket::pair().unwrap().0);
    let mut hub = HubState::new(socket()).unwrap();
    for (host, is_plain) in [(1, is_plain), (2, true)] {
        // A hub passes addresses on, and dials none.
        let address = Some((Ipv4Addr::LOCALHOST, 1).into());
        let entrance = Entrance { address, session: [1; 16], secret: key(), is_plain };
        hub.hosts.insert(host, Host { entrance, attachment: socket() });
        let wire = Some(rig.connect(is_plain));
        rig.relay.join(&mut hub, Joining { host, wire, is_bulk: false }, None);
        rig.add_tunnel(host.into(), host);
    }
    let [(leader, workers_end), (_leaders_exit_socket, exit_socket)] =
        [(); 2].map(|()| Socket::pair().unwrap());
    let [(_stdout, stdout), (_stderr, stderr)] = [(); 2].map(|()| output_pipe().unwrap());
    let endpoint = &rig.relay.endpoint;
    let (half, rings) = endpoint.offer().unwrap();
    let handshake = format!("key={}\ninbox={}\n", endpoint.heap().key().0, half.inbox().0);
    let files = [rings.as_fd(), endpoint.bell_file(), endpoint.heap().liveness_file()];
    leader.send(handshake.as_bytes(), &files).unwrap();
    let proxy =
        Proxy::start(&mut rig.relay, (1, 3), exit_socket, vec![workers_end.into(), stdout, stderr]);
    hub.proxies.insert(3, proxy.unwrap());
    hub.flushes.insert(1, Flush { _answer: socket(), awaited: [1, 2].into(), marks: Vec::new() });
    rig.play(&mut hub, steps);
}

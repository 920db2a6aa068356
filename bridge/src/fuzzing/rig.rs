//! A relay between fuzzed connections, and processes that send back whatever they are sent.

use std::io::IoSlice;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use ringleader_shm::doorbell::Urgency;
use ringleader_shm::frame::Payload;
use ringleader_shm::heap::Heap;
use ringleader_shm::link::{Introduction, Lane, Link, Port, RelayEnd, kind};
use ringleader_shm::sys::{Flag, Socket};

use super::key;
use crate::handshake::{self, Purpose, TIMEOUT};
use crate::message::{self, Control, HostEvent, HostId, WorkerEvent, tag};
use crate::relay::{Relay, Role};
use crate::wire::{self, Wire};

/// Longer than any run, so that runs do not depend on the time.
pub const HEARTBEAT: Duration = Duration::from_secs(3600);

/// Bytes for one of the connections.
pub struct Step {
    pub connection: usize,
    pub bytes: Vec<u8>,
    /// They go around the cipher, if there is one.
    pub is_forged: bool,
    /// The processes read nothing after it, so that frames pile up.
    pub stalls: bool,
}

pub struct Rig {
    pub relay: Relay,
    /// The far end of each connection, and all that it has sent.
    peers: Vec<(Wire, Vec<u8>)>,
    processes: Vec<(Link, Port)>,
    /// Offers, whose tunnels would end with their descriptors.
    kept: Vec<Payload>,
}

impl Rig {
    pub fn new(here: HostId) -> Self {
        let heap = Heap::found().unwrap();
        // Too little to wake the reclaimer, whose threads would pile up.
        heap.set_limit(128 << 10);
        let relay = Relay::new(here, heap, HEARTBEAT).unwrap();
        Self { relay, peers: Vec::new(), processes: Vec::new(), kept: Vec::new() }
    }

    /// Returns the relay's end of a new connection.
    pub fn connect(&mut self, is_plain: bool) -> Wire {
        let (ours, theirs) = UnixStream::pair().unwrap();
        let (ours, theirs) = match is_plain {
            true => (Wire::new(ours.into(), None), Wire::new(theirs.into(), None)),
            false => std::thread::scope(|scope| {
                let answer = scope.spawn(|| handshake::answer(ours.into(), false, |_| Some(key())));
                let theirs =
                    handshake::call(theirs.into(), (&key(), false), Purpose::default(), TIMEOUT);
                (answer.join().unwrap().unwrap().0, theirs.unwrap())
            }),
        };
        self.peers.push((theirs, Vec::new()));
        ours
    }

    pub fn add_tunnel(&mut self, id: u64, host: HostId) {
        let (endpoint, notify_flag) = (&self.relay.endpoint, Flag::new().unwrap());
        let (ours, rings) = endpoint.offer().unwrap();
        let theirs = endpoint.accept(rings.as_fd().try_clone_to_owned().unwrap()).unwrap();
        let [of_ours, of_theirs] = [(&ours, notify_flag.as_fd()), (&theirs, endpoint.bell_file())]
            .map(|(half, bells)| Introduction {
                process: endpoint.heap().key(),
                inbox: half.inbox(),
                bells: bells.try_clone_to_owned().unwrap(),
            });
        let sockets = Socket::pair().unwrap();
        self.processes.push(theirs.join(sockets.0, of_ours).unwrap());
        let end = RelayEnd::new(ours.join(sockets.1, of_theirs).unwrap());
        self.relay.add_tunnel(id, host, end, notify_flag).unwrap();
    }

    pub fn play(mut self, role: &mut impl Role, steps: impl Iterator<Item = Step>) {
        for Step { connection, bytes, is_forged, stalls } in steps {
            let count = self.peers.len();
            let (wire, sent) = &mut self.peers[connection % count];
            if is_forged && !wire.is_plain() {
                let _ = wire::write(wire.as_fd(), &[IoSlice::new(&bytes)]);
            } else {
                sent.extend_from_slice(&bytes);
                if reaches_out(sent) {
                    return;
                }
                let _ = wire.send([&bytes]);
            }
            self.relay.turn(role, false);
            if !stalls && self.echo() {
                self.relay.turn(role, false);
            }
            if !role.go_on(&mut self.relay) {
                return;
            }
        }
        // The processes end first, and then the connections.
        self.processes.clear();
        self.relay.turn(role, false);
        self.peers.clear();
        self.relay.turn(role, false);
        role.go_on(&mut self.relay);
    }

    /// Returns whether there was a frame.
    fn echo(&mut self) -> bool {
        let (mut payload, mut has_read) = (Payload::default(), false);
        for (link, port) in &mut self.processes {
            for lane in Lane::BOTH {
                // Whatever a bridge is sent, it must not garble a ring.
                while let Some(header) = link.receive(lane, &mut payload).unwrap() {
                    has_read = true;
                    if header.kind == kind::LINK_OFFER {
                        self.kept.push(std::mem::take(&mut payload));
                    } else {
                        let _ = link.send(lane, &header, &payload, Urgency::Urgent);
                    }
                }
                link.report(lane);
            }
            link.flush();
            port.ring(link.take_wakes());
        }
        has_read
    }
}

/// Whether a stream would have a session dial an address or start a process. A hub may ask for
/// both, but a fuzzer must not.
fn reaches_out(mut stream: &[u8]) -> bool {
    while let Ok(Some(message)) = message::first_in(stream) {
        if let [tag::CONTROL, control @ ..] = message
            && let Ok(
                Control::Host(_, HostEvent::There(Some(_)))
                | Control::Worker(_, WorkerEvent::Start(_)),
            ) = message::decode(control)
        {
            return true;
        }
        stream = &stream[4 + message.len()..];
    }
    false
}

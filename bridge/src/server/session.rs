//! One cluster's stay on this host. It ends with the connection to the hub.

use std::path::PathBuf;

use ringleader_shm::crash::Point;
use ringleader_shm::heap::Heap;
use ringleader_shm::lock;

use super::state::ServerState;
use super::workers::Workers;
use crate::key::random;
use crate::message::{Control, HUB, HostEvent, HostId, Opening, Order};
use crate::relay::{Joining, Relay, Role, Source};
use crate::wire::Wire;
use crate::{Error, Result, handshake};

const MAX_CLIENTS: usize = 1024;

/// Returns why it has ended. Its workers have by then.
pub(super) fn run(
    server_state: &ServerState,
    mut wire: Wire,
    order: Order,
    program: PathBuf,
) -> Error {
    let Order { host, secret, heartbeat_timeout, may_spin, spawn_spec } = order;
    let prepare = || {
        let (id, relay) = (random()?, Relay::new(host, Heap::found()?, heartbeat_timeout)?);
        // Its connections take about as many descriptors as a tunnel.
        relay.allow_for_tunnel(1);
        let mut sessions = lock(&server_state.sessions);
        if sessions.len() >= MAX_CLIENTS {
            return Err(Error::refused(format!("it has {MAX_CLIENTS} clients already")));
        }
        sessions.insert(id, (secret, relay.connections.sender()));
        Ok((id, relay))
    };
    let (id, mut relay) = match prepare() {
        Ok(prepared) => prepared,
        Err(why) => {
            let _ = wire.say(&Opening::Refused(why.to_string()), handshake::TIMEOUT);
            return why;
        }
    };
    relay.jobs_served = server_state.jobs_served.clone();
    let end = wire.say(&Opening::Welcome(id), handshake::TIMEOUT).err();
    Point::SessionBegun.pass();
    let mut session = Session { workers: Workers::new(server_state, program, spawn_spec), end };
    relay.join(&mut session, Joining { host: HUB, wire: Some(wire), is_bulk: false }, None);
    if session.end.is_none() {
        relay.run(&mut session, may_spin);
    }
    let end = session.end.take();
    drop(session);
    lock(&server_state.sessions).remove(&id);
    end.unwrap_or_else(Error::malformed)
}

pub(super) struct Session<'a> {
    pub workers: Workers<'a>,
    pub end: Option<Error>,
}

impl Role for Session<'_> {
    fn ready(&mut self, relay: &mut Relay, source: Source, number: u64) {
        // A larger number is that of a tunnel between two workers.
        if let Ok(id) = number.try_into() {
            self.workers.ready(relay, source, id);
        }
    }

    fn hear(&mut self, relay: &mut Relay, from: HostId, control: Control) -> Result<()> {
        match control {
            Control::Worker(id, event) if from == HUB => self.workers.hear(relay, id, event),
            Control::Flush(round) if from == HUB => {
                self.workers.read_all_output(relay);
                relay.network.tell(HUB, Control::Flush(round));
                Ok(())
            }
            _ => Err(Error::malformed()),
        }
    }

    fn lose(&mut self, relay: &mut Relay, host: HostId, why: Error) {
        match host {
            HUB => self.end = Some(why),
            _ => relay
                .network
                .tell(HUB, Control::Host(host, HostEvent::Unreachable(why.to_string()))),
        }
    }

    fn go_on(&mut self, _: &mut Relay) -> bool {
        self.end.is_none()
    }
}

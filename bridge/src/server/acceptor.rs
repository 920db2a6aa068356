//! Accepts the callers that have the key, and spends little on the others.

use std::collections::BTreeMap;
use std::net::{Shutdown, SocketAddr, TcpStream};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use ringleader_shm::lock;

use super::negotiation;
use super::state::ServerState;
use crate::handshake::{self, Purpose};
use crate::relay::Joining;
use crate::{Key, log};

/// The most callers that have not proved themselves. The oldest makes way for a new one, so those
/// who say nothing cannot keep others out.
const MAX_STRANGERS: usize = 64;
/// How long a session's further connection has for its first heartbeat.
const FIRST_BEAT: Duration = Duration::from_secs(60);
/// Strangers cannot fill the log faster than this.
const LOG_PAUSE: Duration = Duration::from_secs(1);

pub(super) struct Acceptor {
    server_state: Arc<ServerState>,
    key: Key,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    strangers: BTreeMap<u64, TcpStream>,
    serial: u64,
    logged: Option<Instant>,
}

impl State {
    fn may_log(&mut self) -> bool {
        let is_due = self.logged.is_none_or(|it| it.elapsed() >= LOG_PAUSE);
        self.logged = if is_due { Some(Instant::now()) } else { self.logged };
        is_due
    }
}

impl Acceptor {
    pub fn new(server_state: Arc<ServerState>, key: Key) -> Arc<Self> {
        Arc::new(Self { server_state, key, state: Mutex::default() })
    }

    pub fn admit(self: &Arc<Self>, stream: TcpStream, from: SocketAddr) {
        let Ok(copy) = stream.try_clone() else { return };
        let mut state = lock(&self.state);
        if state.strangers.len() >= MAX_STRANGERS {
            state.strangers.pop_first().map(|(_, oldest)| oldest.shutdown(Shutdown::Both));
        }
        state.serial += 1;
        let (acceptor, number) = (self.clone(), state.serial);
        let authenticate = move || acceptor.authenticate(stream, from, number);
        match ringleader_shm::sys::spawn_thread("rl-session", authenticate) {
            Ok(_) => drop(state.strangers.insert(number, copy)),
            Err(cause) if state.may_log() => {
                drop(state);
                log::note(format_args!("turned {from} away: cannot start a thread: {cause}"))
            }
            Err(_) => {}
        }
    }

    fn authenticate(&self, stream: TcpStream, from: SocketAddr, number: u64) {
        let sessions = || lock(&self.server_state.sessions);
        let key_for = |purpose: Purpose| match purpose == Purpose::default() {
            true => Some(self.key.clone()),
            false => Some(sessions().get(&purpose.session)?.0.for_host(purpose.from)),
        };
        let outcome = handshake::answer(stream.into(), self.server_state.is_plain, key_for);
        let mut state = lock(&self.state);
        state.strangers.remove(&number);
        let may_log = outcome.is_err() && state.may_log();
        drop(state);
        match outcome {
            Ok((wire, purpose)) if purpose == Purpose::default() => {
                negotiation::receive(&self.server_state, wire, &from)
            }
            Ok((mut wire, Purpose { session, from: host, is_bulk })) => {
                // The caller may have given up on it, and its end would be taken for the host's.
                if wire.await_word(FIRST_BEAT).is_ok()
                    && let Some((_, sender)) = sessions().get(&session)
                {
                    sender.post(Joining { host, wire: Some(wire), is_bulk });
                }
            }
            Err(why) if may_log => log::note(format_args!("turned {from} away: {why}")),
            Err(_) => {}
        }
    }
}

//! Talks to a client that has the key, until its session begins.

use std::ffi::OsString;
use std::fmt::Display;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::time::Duration;

use super::session;
use super::state::{Event, ServerState};
use crate::host_info::Runtime;
use crate::message::{HUB, Opening, Order, tag};
use crate::store::{Digest, Pinned};
use crate::wire::Wire;
use crate::{Error, Kind, Result, log};

/// How long a client may be silent. It may be hashing a large file.
const CLIENT_TIMEOUT: Duration = Duration::from_secs(600);
/// Variables that make the C library load other code, by the start of their names.
const LOADER_VARIABLES: [&str; 4] = ["LD_", "GCONV_PATH", "GLIBC_TUNABLES", "LOCPATH"];

pub(super) fn receive(server_state: &ServerState, wire: Wire, client: &dyn Display) {
    let tell = |event| server_state.launcher.as_ref().map(|it| it.send(event));
    tell(Event::Connected);
    serve(server_state, wire, client);
    tell(Event::Gone);
}

fn serve(server_state: &ServerState, wire: Wire, client: &dyn Display) {
    let mut negotiation = Negotiation::new(server_state, wire, client);
    let Ok(order) = negotiation.talk() else { return };
    let Negotiation { wire, program, pins, .. } = negotiation;
    log::note(format_args!("{client} has connected"));
    let end = session::run(server_state, wire, order, program.unwrap_or_default());
    drop(pins);
    log::note(format_args!("{client} has gone: {end}"));
}

pub(super) struct Negotiation<'a> {
    server_state: &'a ServerState,
    client: &'a dyn Display,
    wire: Wire,
    program: Option<PathBuf>,
    pins: Vec<Pinned>,
}

impl<'a> Negotiation<'a> {
    pub fn new(server_state: &'a ServerState, wire: Wire, client: &'a dyn Display) -> Self {
        Self { server_state, client, wire, program: server_state.program.clone(), pins: Vec::new() }
    }

    pub fn talk(&mut self) -> Result<Order> {
        loop {
            let answer = match self.wire.hear(CLIENT_TIMEOUT)? {
                Opening::Describe => Ok(Opening::Description(self.server_state.host_info())),
                Opening::Offer { digest, len, runtime } => {
                    self.consider(digest, len, runtime).map(Opening::Ready)
                }
                Opening::Begin(order) => match self.check(&order) {
                    Ok(()) => return Ok(order),
                    Err(why) => Err(why),
                },
                _ => return Err(Error::malformed()),
            };
            let answer = answer.unwrap_or_else(|why| {
                log::note(format_args!("refused {}: {why}", self.client));
                Opening::Refused(why.to_string())
            });
            self.wire.say(&answer, CLIENT_TIMEOUT)?;
        }
    }

    fn consider(&mut self, digest: Digest, len: u64, runtime: Option<Runtime>) -> Result<OsString> {
        if runtime.is_some() && self.server_state.program.is_some() {
            return Err(Error::refused("it runs a program of its own, and takes no other"));
        }
        let store = self.server_state.store.as_ref();
        let store = store.ok_or_else(|| Error::refused("it has no store; give it `--store`"))?;
        if let Some(runtime) = &runtime {
            runtime.check()?;
            store.check_allows_programs()?;
        }
        let in_store = |error: Error| match error.kind {
            Kind::Refused => error,
            _ => error.during("cannot store it"),
        };
        let pinned = match store.find(digest) {
            Some(pinned) => pinned,
            None => {
                let mut upload = store.receive(digest, len).map_err(in_store)?;
                self.wire.say(&Opening::Send, CLIENT_TIMEOUT)?;
                let (mut left, mut written) = (len, Ok(()));
                while left > 0 {
                    self.wire.expect(tag::CHUNK, CLIENT_TIMEOUT, |bytes| {
                        left = left.checked_sub(bytes.len() as u64).ok_or_else(Error::malformed)?;
                        // After a failure the rest is still read, so that the client hears the cause.
                        if written.is_ok() {
                            written = upload.write(bytes);
                        }
                        Ok(())
                    })?;
                }
                let pinned = written
                    .map_err(Error::from)
                    .and_then(|()| upload.finish())
                    .map_err(in_store)?;
                log::note(format_args!(
                    "stored {len} bytes from {} as {:?}",
                    self.client, pinned.path
                ));
                pinned
            }
        };
        let path = pinned.path.clone();
        self.program = runtime.map(|_| path.clone()).or(self.program.take());
        self.pins.push(pinned);
        Ok(path.into())
    }

    fn check(&self, Order { host, spawn_spec, heartbeat_timeout, .. }: &Order) -> Result<()> {
        let loads_code = |name: &&OsString| {
            LOADER_VARIABLES.iter().any(|it| name.as_bytes().starts_with(it.as_bytes()))
        };
        let mut changed = spawn_spec.environment.iter().map(|it| &it.0).filter(|_| {
            self.server_state.program.is_some() && self.server_state.launcher.is_none()
        });
        let why = if *host == HUB || *host >= 1 << 23 || heartbeat_timeout.is_zero() {
            return Err(Error::malformed());
        } else if spawn_spec.is_shared && self.server_state.shared_worker.is_none() {
            "it has no shared worker; give it `--shared`".into()
        } else if self.program.is_none() {
            "it has no program; give it `--program`, or `--accept-programs` and `--store`".into()
        } else if let Some(name) = changed.find(loads_code) {
            format!("it runs a program of its own, and {name:?} could make that load other code")
        } else {
            return Ok(());
        };
        Err(Error::refused(why))
    }
}

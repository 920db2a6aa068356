//! A cluster's connections to other hosts. They all run through the leader's own bridge, which is
//! started for the first of them.

use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::ExitStatus;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use ringleader_bridge::Recipe;
use ringleader_bridge::hub::{Access, Attach, Attachment, Hub};
use ringleader_bridge::lifeline::{self, Lifeline};
use ringleader_shm::heap::Heap;
use ringleader_shm::lock;
use ringleader_shm::sys::output_pipe;

use super::Host;
use super::host::Way;
use crate::artifact::Artifacts;
use crate::launch::{Command, End, LOCAL, Life, Patience, Site, Started, Venue};
use crate::node::shut_down;
use crate::protocol::identity::Agreement;
use crate::{Error, ErrorKind, Result};

const SHORTEST_HEARTBEAT: Duration = Duration::from_millis(10);
/// A longer timeout is as good as none.
const LONGEST_HEARTBEAT: Duration = Duration::from_secs(1 << 30);

/// What every host needs in order to start the cluster's workers.
pub(crate) struct Provisions {
    pub command: Arc<Command>,
    pub recipe: Recipe,
    pub agreement: Agreement,
    pub artifacts: Artifacts,
    pub may_spin: bool,
}

pub(crate) struct Network {
    provisions: Provisions,
    heap: Arc<Heap>,
    /// `Err` once the cluster is shut down.
    hub: Mutex<Result<Option<Arc<Hub>>>>,
    hosts_numbered: AtomicU32,
}

impl Network {
    pub fn new(provisions: Provisions, heap: Arc<Heap>) -> Arc<Self> {
        Arc::new(Self { provisions, heap, hub: Mutex::new(Ok(None)), hosts_numbered: 0.into() })
    }

    pub fn site(self: &Arc<Self>, host: Host) -> Result<Arc<dyn Site>> {
        let why = if host.name == LOCAL {
            "that name is the leader's own host's; give it another with `name`"
        } else if host.is_shared && host.workers.is_some_and(|count| count != 1) {
            "a shared worker is one worker"
        } else if host.heartbeat_timeout < SHORTEST_HEARTBEAT {
            "`heartbeat_timeout` must be at least 10 ms"
        } else {
            return Ok(match &host.way {
                Way::Socket(path) => Arc::new(Arc::new(self.socket_venue(host.name, path.clone()))),
                Way::Bridge(access) => {
                    let (network, access) = (self.clone(), access.clone());
                    Arc::new(BridgeSite { network, access, host, state: Mutex::default() })
                }
            });
        };
        Err(Error::invalid(why).on_host(&host.name))
    }

    fn socket_venue(&self, name: String, path: PathBuf) -> Venue {
        Venue {
            name,
            host: 0,
            cpus: 1,
            agreement: self.provisions.agreement,
            artifacts: self.provisions.artifacts.clone(),
            is_shared: true,
            is_test: false,
            spawn: Box::new(move |_, socket| {
                let silent = [output_pipe()?.0, output_pipe()?.0];
                Ok((Box::new(FarLife(Lifeline::connect(&path, socket)?)), silent))
            }),
        }
    }

    fn hub(&self) -> Result<Arc<Hub>> {
        let mut hub = lock(&self.hub);
        let hub = hub.as_mut().map_err(|closed| closed.clone())?;
        if let Some(hub) = hub.as_ref().filter(|hub| hub.is_alive()) {
            return Ok(hub.clone());
        }
        let command = Command::new(None, Vec::new(), Vec::new(), None)?;
        let new = Hub::start(&self.heap, self.provisions.may_spin, |socket| command.spawn(socket));
        Ok(hub
            .insert(Arc::new(new.map_err(|it| it.during("cannot start the leader's own bridge"))?))
            .clone())
    }

    pub fn flush_output(&self) {
        let hub = lock(&self.hub).clone();
        hub.into_iter().flatten().for_each(|hub| hub.flush());
    }

    pub fn shut_down(&self) {
        let hub = std::mem::replace(&mut *lock(&self.hub), Err(shut_down()));
        hub.into_iter().flatten().for_each(|hub| hub.stop());
    }
}

struct BridgeSite {
    network: Arc<Network>,
    host: Host,
    access: Access,
    /// How the latest attempt to connect went, and when it ended.
    state: Mutex<Option<(Result<Connection>, Instant)>>,
}

struct Connection {
    venue: Arc<Venue>,
    attachment: Attachment,
}

impl BridgeSite {
    fn connect(&self, Patience { deadline, abort }: Patience<'_>) -> Result<Connection> {
        let Self { network, host: Host { name, is_shared, heartbeat_timeout, .. }, .. } = self;
        let Provisions { command, recipe, agreement, artifacts, may_spin } = &network.provisions;
        let (hub, host) = (network.hub()?, network.hosts_numbered.fetch_add(1, Relaxed) + 1);
        let attach = Attach {
            host,
            access: self.access.clone(),
            heartbeat_timeout: LONGEST_HEARTBEAT.min(*heartbeat_timeout),
            may_spin: *may_spin,
            program: command.file().map(Into::into),
            artifacts: artifacts.paths().map(|it| it.1.into()).collect(),
            recipe: Recipe { is_shared: *is_shared, ..recipe.clone() },
        };
        let (attachment, attached) = hub.attach(attach, deadline, abort)?;
        let names = artifacts.paths().map(|it| it.0.clone());
        let venue = Venue {
            name: name.clone(),
            host,
            cpus: if *is_shared { 1 } else { attached.facts.cores },
            agreement: *agreement,
            artifacts: names.zip(attached.artifacts.into_iter().map(Into::into)).collect(),
            is_shared: *is_shared,
            is_test: command.is_test,
            spawn: Box::new(move |id, socket| -> Result<Started> {
                let (lifeline, output) = hub.spawn(host, id.get() as u32, socket)?;
                Ok((Box::new(FarLife(lifeline)), output))
            }),
        };
        Ok(Connection { venue: Arc::new(venue), attachment })
    }
}

impl Site for BridgeSite {
    fn name(&self) -> &str {
        &self.host.name
    }

    fn is_shared(&self) -> bool {
        self.host.is_shared
    }

    fn reach(&self, patience: Patience<'_>) -> Result<Arc<Venue>> {
        let (began, mut state) = (Instant::now(), lock(&self.state));
        // The replacements of a lost host's workers share one attempt.
        state.take_if(|(outcome, ended)| {
            outcome.as_ref().map_or(*ended < began, |it| !it.attachment.is_alive())
        });
        let (outcome, _) = state.get_or_insert_with(|| (self.connect(patience), Instant::now()));
        outcome
            .as_ref()
            .map(|it| it.venue.clone())
            .map_err(|error| error.clone().on_host(self.name()))
    }
}

/// A worker that is not this process's child.
struct FarLife(Lifeline);

impl AsFd for FarLife {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Life for FarLife {
    fn pid(&self) -> Option<u32> {
        None
    }

    fn kill(&self) {
        self.0.kill();
    }

    fn reap(&self) -> End {
        match self.0.end() {
            lifeline::End::Exited(status) => End::Exited(status.map(ExitStatus::from_raw)),
            lifeline::End::Failed(why) => End::Gone(why.clone().into()),
            lifeline::End::Lost(why) => {
                let why = crate::log::printable(why.as_bytes());
                End::Gone(Error::new(ErrorKind::Launch, format!("the link to it is lost: {why}")))
            }
            lifeline::End::Left => End::Left,
        }
    }
}

//! Another host as a place for posts: it is connected when a worker is to start there.

use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::ExitStatus;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use ringleader_bridge::Recipe;
use ringleader_bridge::hub::{Attach, Attachment};
use ringleader_bridge::lifeline::{self, Lifeline};
use ringleader_shm::lock;
use ringleader_shm::sys::output_pipe;

use super::host::Way;
use super::launched::{Errand, Launched};
use super::{Host, Network, Provisions};
use crate::launch::{End, Hook, LOCAL, Life, Patience, Site, Venue};
use crate::{Error, ErrorKind, Result};

const SHORTEST_HEARTBEAT: Duration = Duration::from_millis(10);
/// A longer timeout is as good as none.
const LONGEST_HEARTBEAT: Duration = Duration::from_secs(1 << 30);

impl Network {
    pub fn site(self: &Arc<Self>, host: Host) -> Result<Arc<dyn Site>> {
        let why = if host.name == LOCAL {
            "that name is the leader's own host's; give it another with `name`"
        } else if host.is_shared && host.workers.with(1) != 1 {
            "a shared worker is one worker"
        } else if host.is_shared && matches!(host.way, Way::Launched(_)) {
            "only a standing bridge has a shared worker"
        } else if host.heartbeat_timeout < SHORTEST_HEARTBEAT {
            "`heartbeat_timeout` must be at least 10 ms"
        } else {
            return Ok(Arc::new(FarSite { network: self.clone(), host, state: Mutex::default() }));
        };
        Err(Error::invalid(why).on_host(&host.name))
    }
}

struct FarSite {
    network: Arc<Network>,
    host: Host,
    /// How the latest attempt to connect went, and when it ended.
    state: Mutex<Option<(Result<Connection>, Instant)>>,
}

struct Connection {
    venue: Arc<Venue>,
    attachment: Option<Attachment>,
    _launched: Option<Launched>,
}

impl FarSite {
    fn socket_venue(&self, path: PathBuf) -> Venue {
        Venue {
            name: self.host.name.clone(),
            host: 0,
            cpus: 1,
            agreement: self.network.provisions.agreement,
            artifacts: self.network.provisions.artifacts.clone(),
            is_shared: true,
            is_test: false,
            spawn: Box::new(move |_, socket| {
                let silent = [output_pipe()?.0, output_pipe()?.0];
                Ok((Box::new(FarLife(Lifeline::connect(&path, socket)?)), silent))
            }),
        }
    }

    fn connect(&self, patience: Patience<'_>) -> Result<Connection> {
        let Self {
            network,
            host: Host { name, is_shared, is_plain, heartbeat_timeout, way, .. },
            ..
        } = self;
        let Provisions { command, recipe, agreement, artifacts, may_spin, .. } =
            &network.provisions;
        let (hub, launched, (access, stream)) = match way {
            Way::Socket(path) => {
                let venue = Arc::new(self.socket_venue(path.clone()));
                return Ok(Connection { venue, attachment: None, _launched: None });
            }
            Way::Bridge(address, key) => {
                (network.hub()?, None, (self.host.access(address, key), None))
            }
            Way::Launched(errand) => {
                let hub = network.hub()?;
                let (launched, approach) = errand.run(network, *is_plain, patience)?;
                (hub, Some(launched), approach)
            }
        };
        let host = network.new_host_number();
        let attach = Attach {
            host,
            access,
            heartbeat_timeout: LONGEST_HEARTBEAT.min(*heartbeat_timeout),
            may_spin: *may_spin,
            program: command.file().map(Into::into),
            artifacts: artifacts.paths().map(|it| it.1.into()).collect(),
            recipe: Recipe { is_shared: *is_shared, ..recipe.clone() },
        };
        let attached =
            hub.attach(attach, stream.as_ref().map(AsFd::as_fd), patience.deadline, patience.abort);
        let ((attachment, attached), _launched) = match (attached, launched) {
            (Err(error), Some(launched)) => return Err(launched.fail(error.into())),
            (attached, launched) => (attached?, launched),
        };
        let names = artifacts.paths().map(|it| it.0.clone());
        let venue = Venue {
            name: name.clone(),
            host,
            cpus: if *is_shared { 1 } else { attached.facts.cores },
            agreement: *agreement,
            artifacts: names.zip(attached.artifacts.into_iter().map(Into::into)).collect(),
            is_shared: *is_shared,
            is_test: command.is_test,
            spawn: Box::new(move |id, socket| {
                let (lifeline, output) = hub.spawn(host, id.get() as u32, socket)?;
                Ok((Box::new(FarLife(lifeline)), output))
            }),
        };
        Ok(Connection { venue: Arc::new(venue), attachment: Some(attachment), _launched })
    }
}

impl Site for FarSite {
    fn name(&self) -> &str {
        &self.host.name
    }

    fn is_shared(&self) -> bool {
        self.host.is_shared
    }

    fn reach(&self, patience: Patience<'_>) -> Result<Arc<Venue>> {
        let (began, mut state) = (Instant::now(), lock(&self.state));
        let is_lost = |it: &Connection| it.attachment.as_ref().is_some_and(|it| !it.is_alive());
        // The replacements of a lost host's workers share one attempt.
        state.take_if(|(outcome, ended)| outcome.as_ref().map_or(*ended < began, is_lost));
        let (outcome, _) = state.get_or_insert_with(|| (self.connect(patience), Instant::now()));
        outcome
            .as_ref()
            .map(|it| it.venue.clone())
            .map_err(|error| error.clone().on_host(self.name()))
    }

    fn hook(&self, hook: Hook) {
        let Way::Launched(Errand { launcher, host }) = &self.host.way else { return };
        match hook {
            Hook::Registered(worker) => launcher.registered(host, &worker),
            Hook::Interrupted(worker) => launcher.interrupted(host, worker),
            Hook::Removed(worker) => launcher.removed(host, worker),
        }
    }

    fn close(&self) {
        lock(&self.state).take();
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

//! Another host as a place for slots: it is connected when a worker is to start there.

use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::ExitStatus;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use ringleader_bridge::SpawnSpec;
use ringleader_bridge::exit_socket::{self, ExitSocket};
use ringleader_bridge::hub::{Attach, Attachment};
use ringleader_shm::lock;
use ringleader_shm::sys::output_pipe;

use super::host::Way;
use super::launched::{LaunchRequest, Launched};
use super::{Deployment, Host, Network};
use crate::base::{Error, ErrorKind, Result};
use crate::supervisor::{ConnectedHost, End, Hook, LOCAL, LaunchLimit, ProcessHandle, WorkerHost};

const SHORTEST_HEARTBEAT: Duration = Duration::from_millis(10);
/// A longer timeout is as good as none.
const LONGEST_HEARTBEAT: Duration = Duration::from_secs(1 << 30);

impl Network {
    pub fn site(self: &Arc<Self>, host: Host) -> Result<Arc<dyn WorkerHost>> {
        let why = if host.name == LOCAL {
            "that name is the leader's own host's; give it another with `name`"
        } else if host.is_shared && host.workers.with(1) != 1 {
            "a shared worker is one worker"
        } else if host.is_shared && matches!(host.way, Way::Launched(_)) {
            "only a standing bridge has a shared worker"
        } else if host.heartbeat_timeout < SHORTEST_HEARTBEAT {
            "`heartbeat_timeout` must be at least 10 ms"
        } else {
            return Ok(Arc::new(RemoteHost {
                network: self.clone(),
                host,
                state: Mutex::default(),
            }));
        };
        Err(Error::invalid(why).on_host(&host.name))
    }
}

struct RemoteHost {
    network: Arc<Network>,
    host: Host,
    /// How the latest attempt to connect went, and when it ended.
    state: Mutex<Option<(Result<Connection>, Instant)>>,
}

struct Connection {
    venue: Arc<ConnectedHost>,
    attachment: Option<Attachment>,
    _launched: Option<Launched>,
}

impl RemoteHost {
    fn socket_host(&self, path: PathBuf) -> ConnectedHost {
        ConnectedHost {
            name: self.host.name.clone(),
            host: 0,
            cpus: 1,
            compatibility: self.network.deployment.compatibility,
            artifacts: self.network.deployment.artifacts.clone(),
            is_shared: true,
            is_test: false,
            spawn: Box::new(move |_, socket| {
                let silent = [output_pipe()?.0, output_pipe()?.0];
                Ok((Box::new(RemoteProcess(ExitSocket::connect(&path, socket)?)), silent))
            }),
        }
    }

    fn connect(&self, launch_limit: LaunchLimit<'_>) -> Result<Connection> {
        let Self {
            network,
            host: Host { name, is_shared, is_plain, heartbeat_timeout, way, .. },
            ..
        } = self;
        let Deployment { command, spawn_spec, compatibility, artifacts, may_spin, .. } =
            &network.deployment;
        let (hub, launched, (access, stream)) = match way {
            Way::Socket(path) => {
                let venue = Arc::new(self.socket_host(path.clone()));
                return Ok(Connection { venue, attachment: None, _launched: None });
            }
            Way::Bridge(address, key) => {
                (network.hub()?, None, (self.host.access(address, key), None))
            }
            Way::Launched(request) => {
                let hub = network.hub()?;
                let (launched, approach) = request.run(network, *is_plain, launch_limit)?;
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
            spawn_spec: SpawnSpec { is_shared: *is_shared, ..spawn_spec.clone() },
        };
        let attached = hub.attach(
            attach,
            stream.as_ref().map(AsFd::as_fd),
            launch_limit.deadline,
            launch_limit.abort,
        );
        let ((attachment, attached), _launched) = match (attached, launched) {
            (Err(error), Some(launched)) => return Err(launched.fail(error.into())),
            (attached, launched) => (attached?, launched),
        };
        let names = artifacts.paths().map(|it| it.0.clone());
        let venue = ConnectedHost {
            name: name.clone(),
            host,
            cpus: if *is_shared { 1 } else { attached.host_info.cores },
            compatibility: *compatibility,
            artifacts: names.zip(attached.artifacts.into_iter().map(Into::into)).collect(),
            is_shared: *is_shared,
            is_test: command.is_test,
            spawn: Box::new(move |id, socket| {
                let (exit_socket, output) = hub.spawn(host, id.get() as u32, socket)?;
                Ok((Box::new(RemoteProcess(exit_socket)), output))
            }),
        };
        Ok(Connection { venue: Arc::new(venue), attachment: Some(attachment), _launched })
    }
}

impl WorkerHost for RemoteHost {
    fn name(&self) -> &str {
        &self.host.name
    }

    fn is_shared(&self) -> bool {
        self.host.is_shared
    }

    fn reach(&self, launch_limit: LaunchLimit<'_>) -> Result<Arc<ConnectedHost>> {
        let (began, mut state) = (Instant::now(), lock(&self.state));
        let is_lost = |it: &Connection| it.attachment.as_ref().is_some_and(|it| !it.is_alive());
        // The replacements of a lost host's workers share one attempt.
        state.take_if(|(outcome, ended)| outcome.as_ref().map_or(*ended < began, is_lost));
        let (outcome, _) =
            state.get_or_insert_with(|| (self.connect(launch_limit), Instant::now()));
        outcome
            .as_ref()
            .map(|it| it.venue.clone())
            .map_err(|error| error.clone().on_host(self.name()))
    }

    fn hook(&self, hook: Hook) {
        let Way::Launched(LaunchRequest { launcher, host }) = &self.host.way else { return };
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
struct RemoteProcess(ExitSocket);

impl AsFd for RemoteProcess {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl ProcessHandle for RemoteProcess {
    fn pid(&self) -> Option<u32> {
        None
    }

    fn kill(&self) {
        self.0.kill();
    }

    fn reap(&self) -> End {
        match self.0.end() {
            exit_socket::End::Exited(status) => End::Exited(status.map(ExitStatus::from_raw)),
            exit_socket::End::Failed(why) => End::Gone(why.clone().into()),
            exit_socket::End::Lost(why) => {
                let why = crate::base::log::printable(why.as_bytes());
                End::Gone(Error::new(ErrorKind::Launch, format!("the link to it is lost: {why}")))
            }
            exit_socket::End::Left => End::Left,
        }
    }
}

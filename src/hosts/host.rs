//! A host that a cluster can get workers from.

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use ringleader_bridge::hub::Access;

use super::Key;
use super::launched::LaunchRequest;
use super::launching::Launcher;
use crate::base::log::printable;
use crate::base::{Error, Result};

const HEARTBEAT_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Debug, Clone)]
pub(super) enum Way {
    Bridge(String, Key),
    Launched(LaunchRequest),
    Socket(PathBuf),
}

/// How many workers a host gets.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Count {
    pub fixed: usize,
    pub per_cpu: usize,
}

impl Count {
    pub fn with(self, cpus: usize) -> usize {
        self.per_cpu.saturating_mul(cpus).saturating_add(self.fixed)
    }
}

/// A standing [`Bridge`](crate::Bridge) or a host to [launch](crate::launcher) on, and what a cluster
/// wants of it. Give it to
/// [`ClusterBuilder::connect`](crate::ClusterBuilder::connect) or
/// [`Cluster::connect`](crate::Cluster::connect).
///
/// ```no_run
/// use ringleader::{Cluster, Host, Key};
///
/// let key = Key::read("cluster.key")?;
/// let cluster = Cluster::builder().connect(Host::bridge("node1:7464", &key).workers(8)).start()?;
/// # Ok::<(), ringleader::Error>(())
/// ```
#[derive(Debug, Clone)]
#[must_use = "nothing is connected until a cluster is given it"]
pub struct Host {
    pub(super) way: Way,
    pub(super) name: String,
    pub(crate) workers: Count,
    pub(super) is_plain: bool,
    pub(super) heartbeat_timeout: Duration,
    pub(super) is_shared: bool,
}

impl Host {
    fn new(way: Way, name: String, is_shared: bool) -> Self {
        let workers = Count { fixed: 0, per_cpu: 1 };
        Self {
            way,
            name,
            workers,
            is_plain: false,
            heartbeat_timeout: HEARTBEAT_TIMEOUT,
            is_shared,
        }
    }

    /// The bridge at `address`, which is `host:port`, or just `host` for port 7464.
    pub fn bridge(address: impl fmt::Display, key: &Key) -> Self {
        let name = address.to_string();
        Self::new(Way::Bridge(super::complete(&name), key.clone()), name, false)
    }

    /// A host on which `launcher` starts a bridge for this cluster alone, with a key of its own.
    pub fn launched(host: impl fmt::Display, launcher: impl Launcher) -> Self {
        let request = LaunchRequest { launcher: Arc::new(launcher), host: host.to_string() };
        Self::new(Way::Launched(request), host.to_string(), false)
    }

    /// The [shared](Self::shared) worker behind the Unix socket of a bridge on this machine. It
    /// needs no key, must be this user's, and is called through shared memory.
    pub fn socket(path: impl Into<PathBuf>) -> Self {
        let path = path.into();
        let name = path.display().to_string();
        Self::new(Way::Socket(std::path::absolute(&path).unwrap_or(path)), name, true)
    }

    /// What the cluster and its errors call it. The default is its address.
    pub fn name(mut self, name: impl Into<String>) -> Self {
        self.name = name.into();
        self
    }

    /// How many workers it starts. The default is one for each CPU that its bridge may use.
    pub fn workers(mut self, count: usize) -> Self {
        self.workers = Count { fixed: count, per_cpu: 0 };
        self
    }

    /// Uses the bridge's one shared worker instead of fresh ones. That keeps its state from one
    /// cluster to the next, and runs the jobs of all that are connected, one at a time.
    pub fn shared(mut self) -> Self {
        self.is_shared = true;
        self
    }

    /// Leaves the traffic unencrypted, and open to change on its way. A standing bridge must be
    /// set so too.
    pub fn plain(mut self) -> Self {
        self.is_plain = true;
        self
    }

    /// How long either side may be silent before the other gives it up, from 10 ms. The default is
    /// 10 s. The bridges send heartbeats by themselves, so a long task is no silence.
    pub fn heartbeat_timeout(mut self, timeout: Duration) -> Self {
        self.heartbeat_timeout = timeout;
        self
    }

    pub(super) fn access(&self, address: &str, key: &Key) -> Access {
        Access { address: address.into(), key: key.0.clone(), is_plain: self.is_plain }
    }

    /// Asks its bridge what it is. It starts nothing, and needs no cluster.
    pub fn ping(&self) -> Result<HostInfo> {
        let Way::Bridge(address, key) = &self.way else {
            return Err(Error::invalid("only a standing bridge's address can be pinged")
                .on_host(&self.name));
        };
        let pinged = ringleader_bridge::hub::ping(&self.access(address, key));
        let (host_info, round_trip) =
            pinged.map_err(|error| Error::from(error).on_host(&self.name))?;
        let ringleader_bridge::HostInfo {
            name,
            version,
            target,
            cores,
            memory,
            load,
            uptime,
            jobs_served,
            clients,
            accepts_programs,
        } = host_info;
        let [name, version, target] =
            [name, version, target].map(|it| printable(it.as_bytes()).replace('\n', " "));
        Ok(HostInfo {
            name,
            version,
            target,
            cores,
            memory,
            load,
            uptime,
            jobs_served,
            clients,
            accepts_programs,
            round_trip,
        })
    }
}

/// What a bridge says about itself and its host.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct HostInfo {
    /// The host's own name.
    pub name: String,
    /// The bridge's version of ringleader.
    pub version: String,
    /// The architecture and the C library.
    pub target: String,
    /// The CPUs that the bridge may use.
    pub cores: usize,
    /// The bytes of memory that it may use.
    pub memory: u64,
    /// The host's load average over a minute.
    pub load: f64,
    /// How long the bridge has been standing.
    pub uptime: Duration,
    /// How many jobs it has passed to its workers from other hosts.
    pub jobs_served: u64,
    /// How many clusters are connected to it.
    pub clients: usize,
    /// Whether it runs the programs that clients send.
    pub accepts_programs: bool,
    /// The shortest of three round trips to it.
    pub round_trip: Duration,
}

//! Adds other hosts to a cluster.

use std::sync::Arc;

use ringleader_shm::lock;

use super::{Cluster, ClusterBuilder};
use crate::base::{Error, Result};
use crate::client::Worker;
use crate::hosts::{Count, Host};
use crate::supervisor::{LOCAL, WorkerHost, in_parallel, reach_all};

/// A host, and how many workers it is to start.
type Wanted = (Arc<dyn WorkerHost>, Count);

impl ClusterBuilder {
    /// Adds a host, whose workers start with the cluster and join its pool.
    ///
    /// A cluster that is given none takes those of the [machine file](crate::launcher::MachineFile)
    /// that `RINGLEADER_MACHINE_FILE` names, through [ssh](crate::launcher::Ssh).
    /// `RINGLEADER_MACHINE_FORMAT` may name its [format](crate::launcher::MachineFormat).
    pub fn connect(self, host: Host) -> Self {
        self.connect_all([host])
    }

    /// Adds several, which start in parallel. Even none keeps `RINGLEADER_MACHINE_FILE` out.
    pub fn connect_all(mut self, hosts: impl IntoIterator<Item = Host>) -> Self {
        self.hosts.get_or_insert_default().extend(hosts);
        self
    }

    /// Goes on without the hosts that fail to start, with a warning for each, instead of failing as
    /// a whole. [`Cluster::failed_hosts`] lists them. It still fails if nothing at all starts.
    pub fn skip_failed_hosts(mut self) -> Self {
        self.skips_failed_hosts = true;
        self
    }
}

impl Cluster {
    /// Connects to a host and starts its workers, which join the pool: all of them, or none.
    ///
    /// If the host is lost later, its workers' calls fail with an
    /// [unknown outcome](crate::Error::is_outcome_unknown). The cluster connects again, with ever
    /// longer pauses, and replaces them.
    pub fn connect(&self, host: Host) -> Result<Vec<Worker>> {
        self.connect_all([host])
    }

    /// The same for several, in parallel. If one fails, none is connected, unless the cluster
    /// [skips](ClusterBuilder::skip_failed_hosts) such hosts.
    pub fn connect_all(&self, hosts: impl IntoIterator<Item = Host>) -> Result<Vec<Worker>> {
        self.supervisor.get()?;
        self.start_hosts(0, hosts.into_iter().collect())
    }

    /// The name and the error of each host that was [skipped](ClusterBuilder::skip_failed_hosts).
    pub fn failed_hosts(&self) -> Vec<(String, Error)> {
        self.failed_hosts.as_ref().map_or(Vec::new(), |it| lock(it).clone())
    }

    /// Also starts `local` workers on this host, which get the first ids.
    pub(super) fn start_hosts(&self, local: usize, hosts: Vec<Host>) -> Result<Vec<Worker>> {
        let here = (self.supervisor.site(Some(LOCAL))?, Count { fixed: local, per_cpu: 0 });
        let wanted = |host: Host| Ok((self.network.site(host.clone())?, host.workers));
        let wanted = [Ok(here)]
            .into_iter()
            .chain(hosts.into_iter().map(wanted))
            .collect::<Result<Vec<Wanted>>>()?;
        self.supervisor
            .check_room(wanted.iter().fold(0, |sum, it| it.1.with(1).saturating_add(sum)))?;
        let Some(failed_hosts) = &self.failed_hosts else { return self.start_together(&wanted) };
        let (here, hosts) = wanted.split_at(1);
        let (mut workers, mut failures) = (self.start_together(here)?, Vec::new());
        let outcomes = in_parallel(hosts, |host| self.start_together(std::slice::from_ref(host)));
        for ((site, _), outcome) in hosts.iter().zip(outcomes) {
            outcome
                .map(|it| workers.extend(it))
                .unwrap_or_else(|error| failures.push((site.name().to_owned(), error)));
        }
        if let Some((_, error)) =
            failures.first().filter(|_| local == 0 && failures.len() == hosts.len())
        {
            return Err(error.clone());
        }
        failures.iter().for_each(|(_, error)| {
            self.supervisor.node.warn(error.clone().during("going on without it"))
        });
        lock(failed_hosts).extend(failures);
        Ok(workers)
    }

    fn start_together(&self, wanted: &[Wanted]) -> Result<Vec<Worker>> {
        let (supervisor, sites): (_, Vec<_>) =
            (&self.supervisor, wanted.iter().map(|it| it.0.clone()).collect());
        let start = || {
            let venues = wanted.iter().zip(reach_all(&sites, supervisor.launch_limit()));
            let counts =
                venues.map(|(it, venue)| Ok(it.1.with(venue?.cpus))).collect::<Result<Vec<_>>>()?;
            supervisor.check_room(counts.iter().fold(0, |sum, it| it.saturating_add(sum)))?;
            let slots = sites
                .iter()
                .zip(counts)
                .flat_map(|(site, count)| (0..count).map(|_| (site.clone(), None)));
            supervisor.add_slots(slots.collect())
        };
        let workers = start().inspect_err(|_| supervisor.close_all(&sites))?;
        sites
            .into_iter()
            .filter(|it| it.name() != LOCAL)
            .for_each(|site| supervisor.add_site(site));
        Ok(workers)
    }
}

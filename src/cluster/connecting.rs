//! Adds other hosts to a cluster.

use super::{Cluster, ClusterBuilder};
use crate::launch::LOCAL;
use crate::supervision::reach_all;
use crate::{Host, Result, Worker};

impl ClusterBuilder {
    /// Adds a host, whose workers start with the cluster and join its pool.
    pub fn connect(mut self, host: Host) -> Self {
        self.hosts.push(host);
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
        self.connect_all(0, vec![host])
    }

    /// Also starts `local` workers on this host, which get the first ids.
    pub(super) fn connect_all(&self, local: usize, hosts: Vec<Host>) -> Result<Vec<Worker>> {
        let supervisor = &self.supervisor;
        supervisor.check_room(local)?;
        let wanted: Vec<_> = hosts.iter().map(|host| host.workers).collect();
        let sites =
            hosts.into_iter().map(|host| self.network.site(host)).collect::<Result<Vec<_>>>()?;
        let mut counts = vec![(supervisor.site(Some(LOCAL))?, local)];
        for ((site, wanted), venue) in
            sites.iter().zip(wanted).zip(reach_all(&sites, supervisor.patience()))
        {
            counts.push((site.clone(), wanted.unwrap_or(venue?.cpus)));
        }
        supervisor.check_room(counts.iter().fold(0, |sum, it| it.1.saturating_add(sum)))?;
        let posts =
            counts.iter().flat_map(|(site, count)| (0..*count).map(|_| (site.clone(), None)));
        let workers = supervisor.add_posts(posts.collect())?;
        sites.into_iter().for_each(|site| supervisor.add_site(site));
        Ok(workers)
    }
}

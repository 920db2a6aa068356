//! The hosts of a cluster, and which of them a new worker goes to.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Instant;

use super::host::{ConnectedHost, Hook, LOCAL, LaunchLimit, WorkerHost};
use super::state::Supervisor;
use crate::base::{Error, Result, WorkerId};

impl Supervisor {
    /// For a launch that begins now.
    pub fn launch_limit(&self) -> LaunchLimit<'_> {
        LaunchLimit {
            deadline: Instant::now().checked_add(self.plan.startup_timeout),
            abort: self.abort.as_fd(),
        }
    }

    /// Makes a host that has been reached one of the cluster's.
    #[cfg(feature = "bridge")]
    pub fn add_site(&self, site: Arc<dyn WorkerHost>) {
        self.state().sites.push(site);
    }

    pub(super) fn hook(&self, site: &Arc<dyn WorkerHost>, hook: Hook) {
        if site.name() != LOCAL {
            let site = site.clone();
            self.output.run_soon(move || site.hook(hook));
        }
    }

    pub fn close_all(&self, sites: &[Arc<dyn WorkerHost>]) {
        in_parallel(sites, |site| {
            site.close();
            Ok(())
        });
    }

    pub fn site_names(&self) -> Vec<String> {
        self.state().sites.iter().map(|site| site.name().into()).collect()
    }

    pub fn site_name_of(&self, worker: WorkerId) -> Result<String> {
        let state = self.state();
        match worker {
            WorkerId::LEADER => Ok(LOCAL.into()),
            _ => state.find(worker).map(|_| state.children[&worker].site.name().into()),
        }
    }

    /// This host, for the workers of a Python stage.
    #[cfg(feature = "serde")]
    pub fn python_site(&self) -> Arc<dyn WorkerHost> {
        use crate::protocol::compatibility::Compatibility;
        let command = Arc::new(self.plan.command.for_python());
        let artifacts = self.plan.artifacts.clone();
        let local = ConnectedHost::local(command.clone(), Compatibility::Tasks, artifacts);
        let timeout = self.plan.startup_timeout;
        Arc::new(super::fork_server::ForkingHost::new(local, command, timeout, true))
    }

    /// Ends the fork server, if there is one.
    pub fn close_local_site(&self) {
        self.plan.local.close();
    }

    /// The host of this name, or else the next in turn.
    pub fn site(&self, name: Option<&str>) -> Result<Arc<dyn WorkerHost>> {
        let mut state = self.state();
        let sites: Vec<_> = state.sites.iter().filter(|site| !site.is_shared()).cloned().collect();
        let Some(name) = name else {
            state.dealt += 1;
            let turn =
                (state.dealt - 1).checked_rem(sites.len()).filter(|_| !self.plan.prefers_local);
            return Ok(turn.map_or(&self.plan.local, |at| &sites[at]).clone());
        };
        let found = sites.iter().chain([&self.plan.local]).find(|site| site.name() == name);
        found.cloned().ok_or_else(|| {
            let why = match state.sites.iter().any(|site| site.name() == name) {
                true => "it has a shared worker, and starts no other",
                false => "the cluster has no host of that name",
            };
            Error::invalid(why).on_host(name)
        })
    }
}

/// Connects to all that are not connected, in parallel. A site may be named many times.
pub(crate) fn reach_all(
    sites: &[Arc<dyn WorkerHost>],
    launch_limit: LaunchLimit<'_>,
) -> Vec<Result<Arc<ConnectedHost>>> {
    let mut distinct: Vec<&Arc<dyn WorkerHost>> = Vec::new();
    let place_of = |site| {
        distinct.iter().position(|it| Arc::ptr_eq(it, site)).unwrap_or_else(|| {
            distinct.push(site);
            distinct.len() - 1
        })
    };
    let places: Vec<_> = sites.iter().map(place_of).collect();
    let venues = in_parallel(&distinct, |site| site.reach(launch_limit));
    places.into_iter().map(|at| venues[at].clone()).collect()
}

/// Each but the last has a thread of its own, or else waits for its turn on this one.
pub(crate) fn in_parallel<T: Sync, R: Send>(
    items: &[T],
    work: impl Fn(&T) -> Result<R> + Sync,
) -> Vec<Result<R>> {
    let Some((last, others)) = items.split_last() else { return Vec::new() };
    std::thread::scope(|scope| {
        let threads = others
            .iter()
            .map(|item| std::thread::Builder::new().spawn_scoped(scope, || work(item)));
        let (threads, last) = (threads.collect::<Vec<_>>(), work(last));
        let joined = threads.into_iter().zip(others).map(|(thread, item)| match thread {
            Ok(thread) => thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)),
            Err(_) => work(item),
        });
        joined.chain([last]).collect()
    })
}

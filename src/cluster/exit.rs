//! Passes on the workers' last output when the leader exits without shutting its clusters down, as
//! it does in `process::exit`.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use ringleader_shm::lock;

use super::Cluster;
use crate::supervisor::Supervisor;

/// How long a blocked stdout, a stuck callback or a silent host can delay the exit.
const TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Clone)]
struct Entry {
    supervisor: Weak<Supervisor>,
    #[cfg(feature = "bridge")]
    network: Weak<crate::hosts::Network>,
}

static CLUSTERS: Mutex<Vec<Entry>> = Mutex::new(Vec::new());
/// The process that [`CLUSTERS`] belongs to, or 0. A forked child inherits both, and the handler.
static OWNER: AtomicU32 = AtomicU32::new(0);

pub(super) fn flush_output_at_exit(cluster: &Cluster) {
    let mut clusters = lock(&CLUSTERS);
    match OWNER.swap(std::process::id(), Relaxed) {
        0 => ringleader_shm::sys::at_exit(flush_all),
        owner if owner != std::process::id() => clusters.clear(),
        _ => clusters.retain(|it| it.supervisor.strong_count() > 0),
    }
    clusters.push(Entry {
        supervisor: Arc::downgrade(&cluster.supervisor),
        #[cfg(feature = "bridge")]
        network: Arc::downgrade(&cluster.network),
    });
}

extern "C" fn flush_all() {
    if OWNER.load(Relaxed) != std::process::id() {
        return;
    }
    let (clusters, deadline) = (lock(&CLUSTERS).clone(), Instant::now() + TIMEOUT);
    // Other hosts get only part of the time, so that a silent one cannot cost the rest their output.
    #[cfg(feature = "bridge")]
    for network in clusters.iter().filter_map(|it| it.network.upgrade()) {
        network.flush_output(Some(deadline - TIMEOUT / 3));
    }
    for supervisor in clusters.iter().filter_map(|it| it.supervisor.upgrade()) {
        supervisor.flush_output_at_exit(deadline.saturating_duration_since(Instant::now()));
    }
}

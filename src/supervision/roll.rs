//! What the supervisor knows of each worker, for the cluster's status.

use std::sync::Arc;

use super::Supervisor;
use crate::figures::{PipelineStatus, WorkerState, WorkerStatus};
use crate::node::{Peer, Standing};

/// A worker, or a post that waits for one.
pub(crate) struct Place {
    /// It has no figures yet.
    pub status: WorkerStatus,
    pub peer: Option<Arc<Peer>>,
    pub is_stage: bool,
}

impl Supervisor {
    /// By id.
    pub fn roll(&self) -> Vec<Place> {
        let state = self.state();
        let standings: std::collections::BTreeMap<_, _> = state.keeper.standings().collect();
        let holders = |post| state.holders.get(&post).copied();
        let living = state.children.values().map(|child| {
            let (card, site) = (child.peer.card, child.site.name());
            let count = holders(card.post).map_or(0, |it| it.0);
            let (worker_state, restarts) = match standings.get(&card.post) {
                _ if !child.has_joined() => (WorkerState::Starting, count),
                Some(&Standing::Held(id)) if id == card.id => {
                    (WorkerState::Idle, count.saturating_sub(1))
                }
                _ => (WorkerState::Leaving, count.saturating_sub(1)),
            };
            let status = WorkerStatus::new(card.id, Some(card.pid), site, worker_state, restarts);
            Place {
                status,
                peer: Some(child.peer.clone()),
                is_stage: state.roles.contains_key(&card.post),
            }
        });
        let taken: std::collections::BTreeSet<_> =
            state.children.values().map(|it| it.peer.card.post).collect();
        let vacant = standings.keys().filter(|post| !taken.contains(post)).filter_map(|&post| {
            let ((count, last), site) = (holders(post)?, state.site_of.get(&post)?.name());
            let status = WorkerStatus::new(last, None, site, WorkerState::Dead, count - 1);
            Some(Place { status, peer: None, is_stage: false })
        });
        let mut places: Vec<_> = living.chain(vacant).collect();
        places.sort_by_key(|place| place.status.id);
        places
    }

    pub fn pipelines(&self) -> Vec<PipelineStatus> {
        let lodgers = self.state().lodgers.clone();
        lodgers.iter().filter_map(|it| it.upgrade()?.status()).collect()
    }
}

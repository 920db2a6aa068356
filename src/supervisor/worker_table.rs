//! What the supervisor knows of each worker, for the cluster's status.

use std::sync::Arc;

use super::state::Supervisor;
use crate::base::figures::{WorkerState, WorkerStatus};
use crate::connection::Connection;
use crate::protocol::membership::SlotState;

/// A worker, or a slot that waits for one.
pub(crate) struct WorkerRow {
    /// It has no figures yet.
    pub status: WorkerStatus,
    pub connection: Option<Arc<Connection>>,
    pub is_stage: bool,
}

impl Supervisor {
    /// By id.
    pub fn worker_table(&self) -> Vec<WorkerRow> {
        let state = self.state();
        let slot_states: std::collections::BTreeMap<_, _> = state.policy.slot_states().collect();
        let holders = |slot| state.holders.get(&slot).copied();
        let living = state.children.values().map(|child| {
            let (info, site) = (child.connection.info, child.site.name());
            let slot = self.node.slot_of(&child.connection);
            let count = holders(slot).map_or(0, |it| it.0);
            let (worker_state, restarts) = match slot_states.get(&slot) {
                _ if !child.is_prepared() => (WorkerState::Starting, count),
                Some(&SlotState::Filled(id)) if id == info.id => match child.has_joined() {
                    true => (WorkerState::Idle, count.saturating_sub(1)),
                    false => (WorkerState::Standby, 0),
                },
                _ => (WorkerState::Leaving, count.saturating_sub(1)),
            };
            let status = WorkerStatus::new(info.id, Some(info.pid), site, worker_state, restarts);
            WorkerRow {
                status,
                connection: Some(child.connection.clone()),
                is_stage: state.roles.get(&slot).is_some_and(|it| it.is_stage),
            }
        });
        let taken: std::collections::BTreeSet<_> =
            state.children.values().map(|it| self.node.slot_of(&it.connection)).collect();
        let vacant = slot_states.keys().filter(|slot| !taken.contains(slot)).filter_map(|&slot| {
            let ((count, last), site) = (holders(slot)?, state.site_of.get(&slot)?.name());
            let status = WorkerStatus::new(last, None, site, WorkerState::Dead, count - 1);
            Some(WorkerRow { status, connection: None, is_stage: false })
        });
        let mut rows: Vec<_> = living.chain(vacant).collect();
        rows.sort_by_key(|row| row.status.id);
        rows
    }
}

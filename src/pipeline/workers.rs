//! The workers of a pipeline: their assignments, their timeouts and their deaths.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use ringleader_shm::sys::monotonic_nanos;

use super::journal::Journal;
use super::layout::Layout;
use super::stage::run_stage;
use crate::base::{Error, ErrorKind, Result, WorkerId, shut_down};
use crate::connection::{Connection, Refusal};
use crate::protocol::call::{Route, Stop};
use crate::protocol::completions::{CallId, Completions};
use crate::protocol::membership::SlotState;
use crate::protocol::{ObjectId, flag};
use crate::runtime::Node;

/// How often a stage with a short timeout is looked at.
const SHORTEST_CHECK: Duration = Duration::from_millis(1);

pub(super) struct StageWorker {
    pub peer: Arc<Connection>,
    pub stage: usize,
    pub step: usize,
    /// The item that has been told to stop, and when its grace ends.
    stopping: Option<(CallId, Option<Instant>)>,
}

#[derive(Default)]
pub(super) struct StageWorkers {
    pub by_id: BTreeMap<WorkerId, StageWorker>,
    /// Those that have left their stages to be recycled. They may live on, and take no envelope.
    pub retired: BTreeSet<WorkerId>,
}

impl StageWorkers {
    /// Gives each new holder of a slot its assignment, whose end goes to `ends`. It fails if a
    /// slot will stay empty.
    pub fn assign(
        &mut self,
        node: &Arc<Node>,
        (pipeline, layout, journal): (ObjectId, &Layout, &Journal),
        ends: &Arc<Completions>,
    ) -> Result<()> {
        self.retired.retain(|&id| node.member(id).is_some());
        for (stage, plan) in layout.stages.iter().enumerate() {
            let in_stage = |error: Error| error.in_task(plan.task.name());
            for &slot in &plan.slots {
                let holder = match node.members(|it| it.state_of(slot)) {
                    None if node.members(|it| it.is_closing) => return Err(shut_down()),
                    None => {
                        return Err(in_stage(Error::new(
                            ErrorKind::Closed,
                            "a worker of the stage is gone, and is not replaced",
                        )));
                    }
                    Some(SlotState::Failed(error)) => return Err(in_stage(error)),
                    Some(SlotState::Filled(holder)) if self.retired.contains(&holder) => None,
                    Some(SlotState::Filled(holder)) => {
                        node.member(holder).filter(|it| it.is_alive())
                    }
                    Some(SlotState::Vacant) => None,
                };
                // Where a replacement begins is known only when its predecessor has been handled.
                let Some(peer) = holder
                    .filter(|_| self.by_id.values().all(|worker| worker.peer.info.slot != slot))
                else {
                    continue;
                };
                let assignment = layout.assignment(pipeline, stage, &journal.progress[stage].next);
                let mut job = run_stage::job(assignment).encode()?.without_origin();
                let route = Route { flags: flag::STAGE | flag::UNWANTED, ..Route::default() };
                match node.submit(&peer, &mut job, &route, Some((ends, 0))) {
                    Ok(_) => drop(self.by_id.insert(
                        peer.id,
                        StageWorker { peer, stage, step: plan.step, stopping: None },
                    )),
                    Err(Refusal::Gone(_)) => {}
                    Err(Refusal::Failed(error)) => return Err(error),
                }
            }
        }
        Ok(())
    }

    /// Lets a worker go that has stopped between items. All its records must have been entered.
    pub fn retire(&mut self, worker: WorkerId) {
        self.by_id.remove(&worker);
        self.retired.insert(worker);
    }

    /// Fails the item that a dead worker was working on. All its records must have been entered.
    pub fn handle_exit(&mut self, worker: WorkerId, layout: &Layout, journal: &mut Journal) {
        let Some(StageWorker { peer, stage, stopping, .. }) = self.by_id.remove(&worker) else {
            return;
        };
        let (plan, death) = (&layout.stages[stage], peer.lock().end().unwrap_or_else(shut_down));
        journal.progress[stage].deaths += 1;
        if death.is_outcome_unknown() {
            return journal.fail_all_due(layout, (stage, worker), &death.in_task(plan.task.name()));
        }
        for record_id in
            peer.running_jobs().iter().map(|it| CallId(it.call)).filter(|it| it.is_item())
        {
            let timeout = plan.timeout.filter(|_| stopping.is_some_and(|it| it.0 == record_id));
            let error =
                timeout.map_or(death.clone(), |it| Stop::Timeout(it).error_after_kill(&death));
            journal.fail(
                layout,
                worker,
                record_id,
                &error.in_task(plan.task.name()).on_worker(worker),
            );
        }
    }

    /// Stops the items that are out of time, and returns when to look again.
    pub fn check_times(&mut self, node: &Node, layout: &Layout) -> Option<Instant> {
        let now = Instant::now();
        let check = |worker: &mut StageWorker| {
            let (task, timeout) =
                (layout.stages[worker.stage].task, layout.stages[worker.stage].timeout?);
            // What is known of a remote worker is as old as the look before this one.
            let interval = if worker.peer.is_remote() { timeout / 4 } else { timeout };
            let next_item = now.checked_add(interval.max(SHORTEST_CHECK));
            if worker.peer.is_remote() {
                node.change_calls(&worker.peer, |calls| {
                    _ = (!calls.awaits_status()).then(|| calls.refresh_status(now))
                });
            }
            let notes = worker.peer.running_jobs();
            let Some(record_id) = notes
                .iter()
                .find(|record_id| CallId(record_id.call).is_item() && !record_id.is_paused)
            else {
                return next_item;
            };
            let call = CallId(record_id.call);
            let left = timeout.saturating_sub(Duration::from_nanos(
                monotonic_nanos().saturating_sub(record_id.started),
            ));
            if !left.is_zero() {
                return now.checked_add(left);
            }
            if worker.stopping.is_none_or(|it| it.0 != call) {
                worker.stopping = Some((call, now.checked_add(node.config.cancel_grace)));
                worker.peer.lock().cancel_item(call);
            }
            let grace_end = worker.stopping?.1;
            if grace_end.is_some_and(|end| end <= now) {
                node.change_calls(&worker.peer, |calls| {
                    calls.kill_if_running(call, Stop::Timeout(timeout), task.name(), now)
                });
            }
            grace_end.filter(|&end| end > now).into_iter().chain(next_item).min()
        };
        self.by_id.values_mut().filter_map(check).min()
    }

    /// Tells the tasks that are running to stop.
    pub fn cancel_items(&self) {
        self.by_id.values().for_each(|worker| worker.peer.lock().cancel_item(CallId::ANY_ITEM));
    }
}

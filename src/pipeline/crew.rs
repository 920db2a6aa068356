//! The workers of a pipeline: their assignments, their timeouts and their deaths.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use ringleader_shm::sys::monotonic_nanos;

use super::journal::Journal;
use super::layout::Layout;
use crate::node::{CallId, Node, Outcome, Peer, Receiver, Refusal, Standing, Stop, shut_down};
use crate::protocol::{ObjectId, flag};
use crate::stage::run_stage;
use crate::{Error, ErrorKind, Result, WorkerId};

/// How often a stage with a short timeout is looked at.
const SHORTEST_CHECK: Duration = Duration::from_millis(1);

pub(super) struct Hand {
    pub peer: Arc<Peer>,
    pub stage: usize,
    pub step: usize,
    /// The item that has been told to stop, and when its grace ends.
    stopping: Option<(CallId, Option<Instant>)>,
}

#[derive(Default)]
pub(super) struct Crew {
    pub hands: BTreeMap<WorkerId, Hand>,
    /// Those that have left their stages to be recycled. They may live on, and take no parcel.
    pub retired: BTreeSet<WorkerId>,
}

impl Crew {
    /// Gives each new holder of a post its assignment, whose end goes to `on_end`. It fails if a
    /// post will stay empty.
    pub fn recruit(
        &mut self,
        node: &Arc<Node>,
        (pipeline, layout, journal): (ObjectId, &Layout, &Journal),
        on_end: impl Fn(Outcome) + Clone + Send + 'static,
    ) -> Result<()> {
        self.retired.retain(|&id| node.member(id).is_some());
        for (stage, plan) in layout.stages.iter().enumerate() {
            let in_stage = |error: Error| error.in_task(plan.task.name());
            for &post in &plan.posts {
                let holder = match node.standing(post) {
                    None if node.is_closing() => return Err(shut_down()),
                    None => {
                        return Err(in_stage(Error::new(
                            ErrorKind::Closed,
                            "a worker of the stage is gone, and is not replaced",
                        )));
                    }
                    Some(Standing::Hopeless(error)) => return Err(in_stage(error)),
                    Some(Standing::Held(holder)) if self.retired.contains(&holder) => None,
                    Some(Standing::Held(holder)) => node.member(holder).filter(|it| it.is_alive()),
                    Some(Standing::Vacant) => None,
                };
                // Where a replacement begins is known only when its predecessor has been mourned.
                let Some(peer) =
                    holder.filter(|_| self.hands.values().all(|hand| hand.peer.card.post != post))
                else {
                    continue;
                };
                let assignment = layout.assignment(pipeline, stage, &journal.progress[stage].next);
                let request = run_stage::job(assignment).into_request()?.without_origin();
                match peer.submit(
                    &request,
                    flag::STANDING,
                    0,
                    Receiver::Callback(Box::new(on_end.clone())),
                ) {
                    Ok(_) => drop(
                        self.hands
                            .insert(peer.id, Hand { peer, stage, step: plan.step, stopping: None }),
                    ),
                    Err(Refusal::Gone(_)) => {}
                    Err(Refusal::Failed(error)) => return Err(error),
                }
            }
        }
        Ok(())
    }

    /// Lets a worker go that has stopped between items. All its records must have been entered.
    pub fn retire(&mut self, worker: WorkerId) {
        self.hands.remove(&worker);
        self.retired.insert(worker);
    }

    /// Fails the item that a dead worker was working on. All its records must have been entered.
    pub fn mourn(&mut self, worker: WorkerId, layout: &Layout, journal: &mut Journal) {
        let Some(Hand { peer, stage, stopping, .. }) = self.hands.remove(&worker) else { return };
        let (plan, death) = (&layout.stages[stage], peer.end().unwrap_or_else(shut_down));
        journal.progress[stage].deaths += 1;
        if death.is_outcome_unknown() {
            return journal.fail_all_due(layout, (stage, worker), &death.in_task(plan.task.name()));
        }
        for note in peer.notes().iter().map(|it| CallId(it.call)).filter(|it| it.is_item()) {
            let timeout = plan.timeout.filter(|_| stopping.is_some_and(|it| it.0 == note));
            let error =
                timeout.map_or(death.clone(), |it| Stop::Timeout(it).error_after_kill(&death));
            journal.fail(layout, worker, note, &error.in_task(plan.task.name()).on_worker(worker));
        }
    }

    /// Stops the items that are out of time, and returns when to look again.
    pub fn check_times(&mut self, layout: &Layout) -> Option<Instant> {
        let now = Instant::now();
        let check = |hand: &mut Hand| {
            let (task, timeout) =
                (layout.stages[hand.stage].task, layout.stages[hand.stage].timeout?);
            // What is known of a distant worker is as old as the look before this one.
            let interval = if hand.peer.is_distant() { timeout / 4 } else { timeout };
            let next_item = now.checked_add(interval.max(SHORTEST_CHECK));
            hand.peer.refresh_notes();
            let notes = hand.peer.notes();
            let Some(note) =
                notes.iter().find(|note| CallId(note.call).is_item() && note.started > 0)
            else {
                return next_item;
            };
            let call = CallId(note.call);
            let left = timeout.saturating_sub(Duration::from_nanos(
                monotonic_nanos().saturating_sub(note.started),
            ));
            if !left.is_zero() {
                return now.checked_add(left);
            }
            if hand.stopping.is_none_or(|it| it.0 != call) {
                hand.stopping = Some((call, now.checked_add(hand.peer.node.rules.cancel_grace)));
                hand.peer.cancel_noted(call);
            }
            let grace_end = hand.stopping?.1;
            if grace_end.is_some_and(|end| end <= now) {
                hand.peer.kill_if_running(call, Stop::Timeout(timeout), task.name());
            }
            grace_end.filter(|&end| end > now).into_iter().chain(next_item).min()
        };
        self.hands.values_mut().filter_map(check).min()
    }

    /// Tells the tasks that are running to stop.
    pub fn cancel_items(&self) {
        self.hands.values().for_each(|hand| hand.peer.cancel_any_item());
    }
}

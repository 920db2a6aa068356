//! What a worker's end does to the journal.

use std::collections::BTreeMap;

use super::journal::Journal;
use super::lanes::Lane;
use super::layout::Kind;
use super::recovery::{OpenCall, Recovery};
use super::saving::FailedItem;
use super::stage::assignment::Mode;
use super::stage::envelope::Content;
use super::stage::frames::{Activity, EnvelopeId, NOT_RESTORED, NOT_SAVED, mark};
use super::stage::position::Part;
use super::stage_plan::StagePlan;
use crate::base::{Error, Result, WorkerId};
use crate::protocol::saved_job::Obstacle;
use crate::runtime::Unsaved;

/// A worker that makes no progress is given up after so many kills from outside. A crash counts for
/// all of them in a replay or a checkpoint, and for half in a source.
const MOST_SETBACKS: u32 = 10;

/// How a worker has ended.
pub(super) struct Death {
    pub error: Error,
    /// What it was doing, each with the error that this comes to.
    pub activities: Vec<(Activity, Error)>,
    /// Nothing shows that its own work was the cause.
    pub is_from_outside: bool,
}

impl Journal {
    /// A worker has gone, and all its entries have been entered. What it has not finished will be sent
    /// to its replacement, and what it has sent may not have arrived.
    pub fn vacate(&mut self, instance: usize) {
        for at in self.layout.instances[instance].outgoing.clone() {
            let lane = &mut self.lanes[at];
            if lane.direct_to.take().is_some() {
                lane.resend_from(lane.first);
                self.list_for_delivery(at);
            }
        }
        self.set_holder(instance, None);
        if self.layout.stage_of(instance).is_some_and(StagePlan::loses_state) {
            self.epoch = self.epoch.saturating_add(1);
            self.recoveries[instance].epoch = self.epoch;
        }
    }

    pub fn set_holder(&mut self, instance: usize, holder: Option<WorkerId>) {
        for at in self.layout.instances[instance].incoming.clone() {
            let (plan, lane) = (&self.layout.lanes[at], &mut self.lanes[at]);
            lane.holder = holder;
            lane.resend_from(lane.first);
            if let Some(port) = &mut self.ports[plan.sender] {
                port.router.lanes[usize::from(plan.at_sender)].is_open = holder.is_some();
                self.activate(plan.sender);
            }
            self.list_for_delivery(at);
        }
    }

    /// Fails what a dead worker was working on. Its replacement sends the error on, in that item's
    /// place. With `save`, the caller [reports](Self::report_failure) that error later. It fails if the
    /// graph cannot go on.
    pub fn handle_death(
        &mut self,
        instance: usize,
        death: Death,
        mut save: Option<impl FnMut(FailedItem, Result<Unsaved, Obstacle>)>,
    ) -> Result<()> {
        let Some(stage) = self.layout.stage_of(instance) else { return Ok(()) };
        let (is_checkpointed, task) = (stage.checkpoint_every.is_some(), stage.task.name());
        let Death { error, activities, is_from_outside } = death;
        self.figures[self.layout.instances[instance].vertex].deaths += 1;
        if stage.loses_state() {
            let loss = format!("the stage {:?} begins again without its state", stage.name);
            self.errors.push(error.clone().during(&loss));
        }
        if stage.mode == Mode::Source {
            self.recoveries[instance].death = Some(error.clone()).filter(|_| !stage.is_resumable);
            let setback = if is_from_outside { 1 } else { MOST_SETBACKS / 2 };
            self.recoveries[instance].take_unfinished();
            return self.count_setback(
                instance,
                setback,
                error.during("the source dies again and again"),
            );
        }
        let call = self.recoveries[instance].take_unfinished();
        if let Some((id, part)) = call.latest_part
            && let Some(envelope) = self.unfinished(instance, id)
        {
            envelope.notes.get_or_insert_default().unsent =
                Some(Part { index: part.index.saturating_add(1), ..part });
        }
        if error.is_outcome_unknown() {
            // Its host is lost, with any number of entries.
            if !is_checkpointed {
                self.fail_all_delivered(instance, &error);
            }
            self.interrupt_job(instance, None, error.clone(), true);
            return Ok(());
        }
        for (activity, error) in activities {
            match activity {
                Activity::Item(id) => {
                    let interrupted = &mut self.recoveries[instance].interrupted;
                    if is_checkpointed && is_from_outside && !interrupted.contains(&id) {
                        interrupted.push(id);
                        continue;
                    }
                    let item = FailedItem {
                        instance,
                        first: id,
                        survivor: None,
                        error: error.in_task(task),
                    };
                    let unsaved = save.is_some().then(|| self.unsaved(&item, &call));
                    match (self.fail_call(instance, id, &call), save.as_mut().zip(unsaved)) {
                        (false, _) => {}
                        (true, None) => self.report_failure(instance, id, item.error),
                        (true, Some((save, unsaved))) => save(item, unsaved),
                    }
                }
                Activity::Job(number) => {
                    self.interrupt_job(instance, Some(number), error, is_from_outside)
                }
                Activity::Replay(_) | Activity::Restore | Activity::Save => {
                    let step = if activity == Activity::Save { NOT_SAVED } else { NOT_RESTORED };
                    let setback = if is_from_outside { 1 } else { MOST_SETBACKS };
                    self.count_setback(instance, setback, error.during(step).in_task(task))?;
                }
            }
        }
        Ok(())
    }

    fn count_setback(&mut self, instance: usize, weight: u32, error: Error) -> Result<()> {
        self.recoveries[instance].setbacks += weight;
        if self.recoveries[instance].setbacks < MOST_SETBACKS { Ok(()) } else { Err(error) }
    }

    /// A job that a kill from outside has cut short gets one more try, unless that would finish a
    /// stage which has lost its state.
    fn interrupt_job(
        &mut self,
        instance: usize,
        number: Option<u32>,
        error: Error,
        is_from_outside: bool,
    ) {
        let loses_state = self.layout.stage_of(instance).is_some_and(StagePlan::loses_state);
        let first = self.recoveries[instance].orders.front_mut();
        let Some(order) = first.filter(|it| number.is_none_or(|number| it.number == number)) else {
            return;
        };
        let may_repeat = is_from_outside && !(order.is_finish && loses_state);
        if !may_repeat || std::mem::replace(&mut order.was_interrupted, true) {
            self.finish_job(instance, mark::UNREPEATABLE, Err(error));
        }
    }

    /// Empties the envelopes of a call. False if they are finished: a record may outlast the last
    /// entry of its call.
    fn fail_call(&mut self, instance: usize, first: EnvelopeId, call: &OpenCall) -> bool {
        for id in call.members(first) {
            let Some(envelope) = self.unfinished(instance, id) else { return false };
            envelope.content = Content::Nothing;
            envelope.payload.clear();
        }
        self.figures[self.layout.instances[instance].vertex].failed += 1;
        true
    }

    /// One error takes their place. The instance must have had no worker since.
    pub fn report_failure(&mut self, instance: usize, first: EnvelopeId, error: Error) {
        if self.layout.vertex_of(instance).receivers.is_empty() {
            self.errors.push(error);
        } else if let Some(envelope) = self.unfinished(instance, first) {
            envelope.set_error(&error);
        }
    }

    fn fail_all_delivered(&mut self, instance: usize, error: &Error) {
        let lanes = &self.layout.instances[instance].incoming;
        let mut ids = Vec::new();
        for &at in lanes {
            ids.extend(
                self.lanes[at]
                    .all_delivered()
                    .filter(|it| it.content == Content::Value)
                    .map(|it| it.id),
            );
        }
        for id in ids {
            if self.fail_call(instance, id, &OpenCall::default()) {
                self.report_failure(instance, id, error.clone());
            }
        }
    }

    /// Fails every item that is not finished, at each output that is not among the `ended`.
    pub fn abort(&mut self, error: &Error, has_ended: impl Fn(usize) -> bool) {
        let envelopes = self.lanes.iter_mut().flat_map(Lane::clear);
        let failed = envelopes.filter(|it| it.content == Content::Error);
        let own_errors: BTreeMap<_, _> = failed.map(|it| (it.position.item, it.error())).collect();
        self.unfinished = 0;
        self.recoveries.fill_with(Recovery::default);
        for (instance, port) in self.ports.iter_mut().enumerate() {
            let Some(port) = port else { continue };
            let waiting = std::mem::take(&mut port.waiting);
            if let (0, Some(window)) = (instance, &mut self.window) {
                waiting.into_iter().for_each(|it| window.open(it.stamp));
            }
            let vertex = self.layout.instances[instance].vertex;
            if matches!(self.layout.vertices[vertex].kind, Kind::Output { .. })
                && !has_ended(vertex)
            {
                port.collect_results(self.window.as_mut());
                port.abort(error, self.window.as_mut(), |item| own_errors.get(&item).cloned());
            }
        }
    }
}

//! The leader's copy of every envelope that a stage has not finished. It has no processes and no clock.

use std::collections::BTreeMap;
use std::time::Duration;

use super::layout::Layout;
use super::sink::Sink;
use super::stage::{Content, Envelope, Mode, Position};
use crate::base::latency::Timings;
use crate::base::{Error, WorkerId};
use crate::protocol::completions::CallId;
use crate::protocol::failure;

/// A step, and a position in what goes into it.
pub(super) type Place = (usize, Position);

pub(super) struct Entry {
    pub envelope: Envelope,
    /// How many results its stage has of it, and how many envelopes it has sent on for those.
    results: u64,
    forwarded: usize,
}

#[derive(Default)]
pub(super) struct Progress {
    /// The position after the one that it finished last.
    pub next: Position,
    pub timings: Timings,
    pub deaths: u64,
}

pub(super) struct Journal {
    pub entries: BTreeMap<Place, Entry>,
    /// For each stage.
    pub progress: Vec<Progress>,
    pub sink: Sink,
}

impl Journal {
    pub fn new(layout: &Layout) -> Self {
        let progress = layout.stages.iter().map(|_| Progress::default()).collect();
        Self { entries: BTreeMap::new(), progress, sink: Sink::new(layout.is_ordered) }
    }

    /// Enters an envelope for `step`, which may be one past the last.
    pub fn enter(&mut self, layout: &Layout, step: usize, envelope: Envelope) {
        if step == layout.modes.len() {
            return self.sink.push(envelope);
        }
        self.entries.insert(
            (step, envelope.position.clone()),
            Entry { envelope, results: 1, forwarded: 0 },
        );
    }

    /// The first of the envelopes that `step` has for `input`.
    fn first_for(&mut self, step: usize, input: &Position) -> Option<(&Place, &mut Entry)> {
        let mut rest = self.entries.range_mut((step, input.clone())..);
        rest.next().filter(|(place, _)| place.0 == step && place.1.is_within(input))
    }

    fn finish(&mut self, layout: &Layout, step: usize, input: Position, time: Option<Duration>) {
        let (mode, progress) =
            (layout.modes[step], &mut self.progress[layout.stage_at(step, &input)]);
        time.into_iter().for_each(|time| progress.timings.record(time));
        progress.next =
            if mode == Mode::Branch { input.parent() } else { input.clone() }.successor();
        if !mode.joins() {
            return drop(self.entries.remove(&(step, input)));
        }
        while let Some(place) = self.first_for(step, &input).map(|(place, _)| place.clone()) {
            self.entries.remove(&place);
        }
    }

    /// A worker of `step` has made `envelope`, and its task took `time` if it was called.
    pub fn record(
        &mut self,
        layout: &Layout,
        step: usize,
        envelope: Envelope,
        time: Option<Duration>,
    ) {
        let (input, results) = layout.shape_into(step + 1).input(envelope.position.clone());
        if envelope.is_last {
            self.finish(layout, step, input, time);
        } else if let Some((_, entry)) = self.first_for(step, &input) {
            (entry.results, entry.forwarded) = (results, entry.forwarded + 1);
        }
        self.enter(layout, step + 1, envelope);
    }

    /// `worker` is out of reach, so it may have begun whatever it had all of and was due to work on.
    pub fn fail_all_due(
        &mut self,
        layout: &Layout,
        (stage, worker): (usize, WorkerId),
        error: &Error,
    ) {
        let step = layout.stages[stage].step;
        let (mode, mut units) = (layout.modes[step], BTreeMap::new());
        let envelopes = self.entries.values().map(|entry| &entry.envelope);
        for envelope in envelopes.filter(|envelope| envelope.target == worker) {
            let parts = if mode.joins() { envelope.position.siblings() } else { 1 };
            units
                .entry(mode.turn_of(&envelope.position))
                .or_insert((envelope.record_id(), parts))
                .1 -= 1;
        }
        for (turn, (record_id, missing)) in units {
            if missing == 0
                && (!layout.works_in_order(stage) || turn.begins(&self.progress[stage].next))
            {
                self.fail(layout, worker, record_id, error);
            }
        }
    }

    /// `worker` has died while it worked on `record_id`. One error takes the place of what it has not
    /// sent on, in envelopes that have no target yet.
    pub fn fail(&mut self, layout: &Layout, worker: WorkerId, record_id: CallId, error: &Error) {
        let is_it = |entry: &Entry| {
            entry.envelope.target == worker && entry.envelope.record_id() == record_id
        };
        let Some((&(step, ref position), entry)) = self.entries.iter().find(|it| is_it(it.1))
        else {
            return;
        };
        let input = layout.modes[step].input_of(position);
        let missing =
            layout.shape_into(step + 1).outputs(input.clone(), entry.results).skip(entry.forwarded);
        self.finish(layout, step, input, None);
        let mut content = (Content::Error, failure::encode(error));
        for position in missing {
            self.enter(layout, step + 1, Envelope::new(position, std::mem::take(&mut content)));
        }
    }
}

//! The leader's copy of every parcel that a stage has not finished. It has no processes and no clock.

use std::collections::BTreeMap;
use std::time::Duration;

use super::layout::Layout;
use super::sink::Sink;
use crate::latency::Timings;
use crate::node::CallId;
use crate::protocol::failure;
use crate::stage::{Content, Mode, Parcel, Position};
use crate::{Error, WorkerId};

/// A step, and a position in what goes into it.
pub(super) type Place = (usize, Position);

pub(super) struct Entry {
    pub parcel: Parcel,
    /// How many results its stage has of it, and how many parcels it has sent on for those.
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

    /// Enters a parcel for `step`, which may be one past the last.
    pub fn enter(&mut self, layout: &Layout, step: usize, parcel: Parcel) {
        if step == layout.modes.len() {
            return self.sink.push(parcel);
        }
        self.entries
            .insert((step, parcel.position.clone()), Entry { parcel, results: 1, forwarded: 0 });
    }

    /// The first of the parcels that `step` has for `input`.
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

    /// A worker of `step` has made `parcel`, and its task took `time` if it was called.
    pub fn record(&mut self, layout: &Layout, step: usize, parcel: Parcel, time: Option<Duration>) {
        let (input, results) = layout.shape_into(step + 1).input(parcel.position.clone());
        if parcel.is_last {
            self.finish(layout, step, input, time);
        } else if let Some((_, entry)) = self.first_for(step, &input) {
            (entry.results, entry.forwarded) = (results, entry.forwarded + 1);
        }
        self.enter(layout, step + 1, parcel);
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
        let parcels = self.entries.values().map(|entry| &entry.parcel);
        for parcel in parcels.filter(|parcel| parcel.target == worker) {
            let parts = if mode.joins() { parcel.position.siblings() } else { 1 };
            units.entry(mode.turn_of(&parcel.position)).or_insert((parcel.note(), parts)).1 -= 1;
        }
        for (turn, (note, missing)) in units {
            if missing == 0
                && (!layout.works_in_order(stage) || turn.begins(&self.progress[stage].next))
            {
                self.fail(layout, worker, note, error);
            }
        }
    }

    /// `worker` has died while it worked on `note`. One error takes the place of what it has not
    /// sent on, in parcels that have no target yet.
    pub fn fail(&mut self, layout: &Layout, worker: WorkerId, note: CallId, error: &Error) {
        let is_it = |entry: &Entry| entry.parcel.target == worker && entry.parcel.note() == note;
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
            self.enter(layout, step + 1, Parcel::new(position, std::mem::take(&mut content)));
        }
    }
}

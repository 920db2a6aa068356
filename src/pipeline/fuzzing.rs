//! The leader's journal of a graph, with a fuzzer in the place of the workers.

use std::sync::Arc;

use ringleader_shm::frame::{Frame, Payload};

use super::deaths::Death;
use super::journal::Journal;
use super::layout::{Kind, Layout};
use super::ports::Arrival;
use super::recovery::Order;
use super::stage::assignment::{Assignment, Batching, Mode};
use super::stage::frames::{Activity, Sample, command};
use super::stage_plan::{Purpose, StagePlan};
use crate::base::{Error, Result, WorkerId};
use crate::codec;
use crate::protocol::completions::CallId;
use crate::protocol::{WorkerSlot, kind};
use crate::task::{EncodedJob, Job, Task};

/// Does with a journal what the coordinator does, and sends nothing. A worker or an output is named by
/// any number, which is taken modulo how many there are.
pub struct Leader {
    journal: Journal,
    job: Arc<EncodedJob>,
    has_failed: bool,
}

impl Leader {
    /// How many shapes there are to choose from.
    pub const GRAPHS: u8 = 4;

    /// Each stage runs the task of `job`, which is also the one that is applied.
    pub fn new<T>(graph: u8, job: Job<'_, T>) -> Result<Self> {
        let job = Arc::new(job.encode()?);
        let journal = Journal::new(layout(graph % Self::GRAPHS, job.task));
        let mut leader = Self { journal, job, has_failed: false };
        for instance in leader.instances(|kind| matches!(kind, Kind::Stage(_))) {
            leader.journal.set_holder(instance, Some(WorkerId(1)));
        }
        Ok(leader)
    }

    /// From then on the outputs get only what was left, and errors.
    pub fn has_failed(&self) -> bool {
        self.has_failed
    }

    fn instances(&self, is_wanted: fn(&Kind<StagePlan>) -> bool) -> Vec<usize> {
        let vertices = self.journal.layout.vertices.iter().filter(|it| is_wanted(&it.kind));
        vertices.flat_map(|it| it.instances.clone()).collect()
    }

    fn nth(&self, nth: usize, is_wanted: fn(&Kind<StagePlan>) -> bool) -> usize {
        let all = self.instances(is_wanted);
        all[nth % all.len()]
    }

    fn worker(&self, nth: usize) -> usize {
        self.nth(nth, |kind| matches!(kind, Kind::Stage(_)))
    }

    fn output(&self, nth: usize) -> usize {
        self.nth(nth, |kind| matches!(kind, Kind::Output { .. }))
    }

    /// Makes a change, unless the graph has failed, and does all that the journal then asks for.
    fn change(&mut self, change: impl FnOnce(&mut Journal) -> Result<()>) {
        let journal = &mut self.journal;
        if self.has_failed {
            return;
        } else if let Err(error) = change(journal) {
            self.has_failed = true;
            return journal.abort(&error, |_| false);
        }
        journal.run_ports();
        journal.to_credit.clear();
        while let Some(at) = journal.to_deliver.pop() {
            let lane = &mut journal.lanes[at];
            lane.is_listed = false;
            while lane.next_undelivered().is_some() {}
        }
    }

    /// The user sends an item, whether or not there is room.
    pub fn send(&mut self, key: u64) {
        self.change(|journal| {
            if journal.launch_plainly(0, &mut Payload::default()).is_none() {
                journal.accept(0, &mut Payload::default(), &[key]);
            }
            Ok(())
        });
    }

    /// The user takes a result. Returns its item's number.
    pub fn receive(&mut self, output: usize) -> Option<u64> {
        let (output, mut arrival) = (self.output(output), Arrival::default());
        let has_one = self.journal.pop(output, &mut arrival);
        let _ = arrival.value();
        self.change(|_| Ok(()));
        has_one.then_some(arrival.item)
    }

    /// The user drains an output, or drops it.
    pub fn lift_bound(&mut self, output: usize, is_abandoned: bool) {
        let output = self.output(output);
        self.change(|journal| {
            journal.port(output).lift_bound(is_abandoned);
            journal.activate(output);
            Ok(())
        });
    }

    /// The user has a worker run a job between two items.
    pub fn apply(&mut self, worker: usize, is_finish: bool) {
        let order = Order { number: 1, job: self.job.clone(), is_finish, was_interrupted: false };
        let worker = self.worker(worker);
        self.journal.recoveries[worker].orders.push_back(order);
    }

    /// A worker has sent these.
    pub fn read(&mut self, worker: usize, mut frames: &mut [Frame]) {
        let worker = self.worker(worker);
        self.change(|journal| {
            while let plain = journal.enter_plain(worker, frames)
                && let [Frame { header, payload }, later @ ..] =
                    &mut std::mem::take(&mut frames)[plain..]
            {
                match (header.kind, header.flags) {
                    (kind::JOURNAL, _) => journal.enter(worker, header, payload)?,
                    (_, command::SAMPLE) => {
                        journal.add_sample(worker, Sample::of(header), <_>::default())
                    }
                    (_, command::APPLIED) => {
                        journal.finish_job(worker, header.depth, Ok(payload.share()))
                    }
                    _ => journal.enter_command(worker, header, payload)?,
                }
                frames = later;
            }
            Ok(())
        });
    }

    /// A worker dies with `record` as what it was doing, and another takes its place.
    pub fn replace(&mut self, worker: usize, record: u64, [is_from_outside, is_lost]: [bool; 2]) {
        let worker = self.worker(worker);
        let error = Error::invalid("it has died").with_unknown_outcome(is_lost);
        let activity = Activity::of(CallId(CallId::ANY_ITEM.0 | record));
        let activities = activity.map(|it| (it, error.clone())).into_iter().collect();
        self.change(|journal| {
            let death = Death { error, activities, is_from_outside };
            journal.handle_death(worker, death, None::<fn(_, _)>)?;
            journal.vacate(worker);
            journal.recoveries[worker].replay(|_, _| Ok(()))?;
            journal.set_holder(worker, Some(WorkerId(1)));
            Ok(())
        });
    }

    /// The graph fails for a reason outside the journal.
    pub fn fail(&mut self) {
        self.change(|_| Err(Error::invalid("it has failed")));
    }

    /// What a new worker would be told.
    pub fn assignment(&self, worker: usize) -> Result<Payload> {
        let (journal, worker) = (&self.journal, self.worker(worker));
        codec::to_payload(Assignment {
            task: self.job.task.id(),
            build: Some("a build's identity".into()),
            incoming: journal.incoming(worker),
            outgoing: journal.outgoing(worker),
            timeout: Some(<_>::default()),
            checkpoint_every: Some(1),
            recycle_after: Some(1),
            recycle_above: Some(1),
            saves_failures: true,
            skipped: 0,
        })
    }
}

/// Between them these have each kind of vertex and of lane. The first vertex is an input.
fn layout(graph: u8, task: &'static Task) -> Layout {
    let plan = |mode, workers| StagePlan {
        task,
        name: String::new(),
        mode,
        batching: None,
        purpose: Purpose::Results,
        timeout: None,
        checkpoint_every: None,
        finish_jobs: Vec::new(),
        source_job: None,
        is_resumable: false,
        recycling_limits: (None, None),
        key: None,
        workers,
        bound: 2,
        cpus: Vec::new(),
        standbys: None,
        hosts: Vec::new(),
        site: None,
        init_jobs: [].into(),
    };
    let stage = |plan, senders: &[usize]| (Kind::Stage(Box::new(plan)), senders.to_vec());
    let input = |keep| (Kind::Input { keep }, Vec::new());
    let output = |keep, sender| (Kind::Output { keep }, vec![sender]);
    let checkpointed = StagePlan { checkpoint_every: Some(2), ..plan(Mode::Map, 1) };
    let batching = Some(Batching { count: 2, age: <_>::default() });
    let vertices = match graph {
        0 => vec![
            input(None),
            stage(checkpointed, &[0]),
            stage(plan(Mode::Map, 1), &[1]),
            output(None, 2),
        ],
        1 => vec![input(Some(1)), stage(plan(Mode::FanOut, 2), &[0]), output(None, 1)],
        2 => vec![
            input(None),
            stage(plan(Mode::FanOut, 1), &[0]),
            stage(StagePlan { purpose: Purpose::Tee, ..checkpointed }, &[1]),
            stage(plan(Mode::JoinParts, 2), &[1]),
            output(None, 3),
        ],
        _ => vec![
            input(None),
            stage(plan(Mode::Source, 1), &[]),
            (Kind::Queue { keep: 1 }, vec![1]),
            stage(StagePlan { key: Some(1), ..plan(Mode::Filter, 2) }, &[0, 2]),
            stage(StagePlan { batching, purpose: Purpose::Sink, ..checkpointed }, &[3]),
            output(Some(1), 3),
            output(None, 3),
        ],
    };
    let mut layout = Layout::new(vertices, (graph < 3, true));
    layout.connect((1..8).map(|id| (WorkerSlot(WorkerId(id)), id == 3)).collect());
    layout
}

#[cfg(test)]
mod tests {
    use ringleader_shm::frame::{Attachment, Header};

    use super::super::stage::envelope::Content;
    use super::super::stage::frames::{EnvelopeId, mark};
    use super::*;

    #[crate::task]
    fn nothing() {}

    /// A value that a worker has made of the envelope of this number.
    fn entry(number: u64, item: u64, depth: u8) -> Frame {
        let flags = Content::Value as u16;
        let header = Header { kind: kind::JOURNAL, flags, depth, call: item, task: number };
        Frame { header, ..Frame::default() }
    }

    #[test]
    fn a_second_result_for_an_item_leaves_the_later_items_open() {
        let mut leader = Leader::new(0, nothing::job()).unwrap();
        (0..2).for_each(|_| leader.send(0));
        leader.read(1, &mut [entry(0, 0, mark::COMMIT), entry(0, 0, mark::COMMIT)]);
        assert_eq!(leader.journal.window.unwrap().first_open(), Some(1));
    }

    #[test]
    fn a_death_after_the_highest_part_does_not_start_the_parts_again() {
        let mut leader = Leader::new(1, nothing::job()).unwrap();
        leader.send(0);
        let mut part = entry(0, 0, mark::COMMIT | mark::TAGGED);
        part.payload.attach([[u64::MAX, 2, 0], [1 << 32, 0, 0]].map(Attachment::Tag).into());
        leader.read(1, &mut [part]);
        leader.replace(1, 0, [false; 2]);
        let worker = leader.worker(1);
        let envelope = leader.journal.unfinished(worker, EnvelopeId::default()).unwrap();
        assert_eq!(envelope.notes().unsent.unwrap().index, u64::MAX);
    }
}

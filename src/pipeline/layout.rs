//! The fixed shape of a graph.
//!
//! A *vertex* is a stage, a source, an input, an output, or the queue of an edge that drops. It has
//! one *instance* for each of its workers. Those of the last three kinds have one, in the leader.
//! An edge has a lane from each instance at one end to each at the other.

use std::ops::Range;
use std::time::Duration;

use super::settings::Settings;
use super::stage::assignment::{
    Address, Branch, Choice, Delivery, IncomingLane, Mode, OutgoingLane, UNLIMITED,
};
use super::stage::envelope::MAX_SEQUENCES;
use super::stage::frames::NO_LANE;
use super::stage_plan::{Purpose, StageDraft, StagePlan};
use crate::base::{Error, Result, WorkerId};
use crate::protocol::WorkerSlot;
use crate::supervisor::{Role, Supervisor};

/// The least that an output of a graph holds.
const OUTPUT_BOUND: usize = 64;

/// A vertex, as users have described it.
pub(super) struct Draft {
    pub kind: Kind<StageDraft>,
    /// The vertices that send to it, which come before it.
    pub senders: Vec<usize>,
}

pub(super) enum Kind<S> {
    /// With `keep`, so many of the newest items wait, and older ones are dropped.
    Input {
        keep: Option<usize>,
    },
    Output {
        keep: Option<usize>,
    },
    Queue {
        keep: usize,
    },
    Stage(Box<S>),
}

impl<S> Kind<S> {
    /// How many items wait in it, if it drops the oldest.
    #[inline]
    pub fn keep(&self) -> Option<usize> {
        match *self {
            Self::Input { keep } | Self::Output { keep } => keep,
            Self::Queue { keep } => Some(keep),
            Self::Stage(_) => None,
        }
    }
}

impl Draft {
    pub fn stage(settings: Settings, mode: Mode, purpose: Purpose, senders: Vec<usize>) -> Self {
        let stage = StageDraft { settings, mode, batching: None, purpose };
        Self { kind: Kind::Stage(Box::new(stage)), senders }
    }
}

pub(super) struct Vertex {
    pub kind: Kind<StagePlan>,
    pub senders: Vec<usize>,
    pub receivers: Vec<usize>,
    pub instances: Range<usize>,
    /// One for each receiver.
    pub branches: Vec<Branch>,
    /// How many sequences of positions come in.
    pub sequences: usize,
    /// Each instance numbers its results anew, in a sequence of its own. So a filter leaves no trace,
    /// and merged streams become one.
    pub renumbers: bool,
    /// Each sequence leaves it through one instance, and in order.
    is_in_order: bool,
}

pub(super) struct Instance {
    pub vertex: usize,
    /// That of the leader, unless it is a worker's.
    pub slot: WorkerSlot,
    is_remote: bool,
    /// Places in [`Layout::lanes`].
    pub incoming: Vec<usize>,
    pub outgoing: Vec<usize>,
}

pub(super) struct LanePlan {
    pub sender: usize,
    pub receiver: usize,
    /// Its places among the sender's outgoing lanes, and among the receiver's incoming ones.
    pub at_sender: u16,
    pub at_receiver: u16,
    /// As they are at the start.
    pub outgoing: OutgoingLane,
    pub incoming: IncomingLane,
}

pub(super) struct Layout {
    pub vertices: Vec<Vertex>,
    pub instances: Vec<Instance>,
    pub lanes: Vec<LanePlan>,
    /// Its items keep their numbers from its input to its output.
    pub is_pipeline: bool,
    is_ordered: bool,
    pub shortest_timeout: Option<Duration>,
}

impl Vertex {
    #[inline]
    pub fn stage(&self) -> Option<&StagePlan> {
        if let Kind::Stage(stage) = &self.kind { Some(stage) } else { None }
    }

    #[inline]
    pub fn mode(&self) -> Mode {
        self.stage().map_or(Mode::Map, |it| it.mode)
    }

    #[inline]
    pub fn keep(&self) -> Option<usize> {
        self.kind.keep()
    }

    fn workers(&self) -> usize {
        self.stage().map_or(1, |it| it.workers)
    }

    fn sequences_out(&self) -> usize {
        if self.renumbers { self.workers() } else { self.sequences }
    }

    /// Whether it must sort what comes from `sender`.
    fn sorts(&self, sender: &Self, is_ordered: bool) -> bool {
        let is_routed = self.stage().is_some_and(|it| it.key.is_some());
        (is_routed || is_ordered && self.workers() == 1)
            && (!sender.is_in_order || self.mode().joins())
    }
}

/// Refuses results that go nowhere, and names that do not tell stages apart.
fn check_ends(drafts: &[Draft]) -> Result<()> {
    let mut is_read = vec![false; drafts.len()];
    drafts.iter().flat_map(|it| &it.senders).for_each(|&sender| is_read[sender] = true);
    let (mut inputs, mut names) = (0, std::collections::BTreeSet::new());
    for (draft, is_read) in drafts.iter().zip(is_read) {
        let advice = "go nowhere: end its flow with `output` or `sink`";
        match &draft.kind {
            Kind::Input { .. } => {
                inputs += 1;
                if !is_read {
                    return Err(Error::invalid(format!("the items of input {inputs} {advice}")));
                }
            }
            Kind::Stage(stage) => {
                let (name, task) = (stage.settings.name(), stage.settings.task.name());
                let refuse = |why| Err(Error::invalid(why).in_task(task));
                if stage.purpose == Purpose::Results && !is_read {
                    return refuse(format!("the results of the stage {name:?} {advice}"));
                } else if name.trim().is_empty() {
                    return refuse("a stage's name cannot be blank".into());
                } else if stage.settings.name.is_some() && !names.insert(name) {
                    return refuse(format!("two stages are named {name:?}"));
                }
            }
            Kind::Output { .. } | Kind::Queue { .. } => {}
        }
    }
    Ok(())
}

impl Layout {
    /// Checks the graph, and starts its workers.
    pub fn start(
        drafts: Vec<Draft>,
        (is_pipeline, is_ordered): (bool, bool),
        supervisor: &Supervisor,
    ) -> Result<Self> {
        check_ends(&drafts)?;
        let plan = |Draft { kind, senders }| {
            let kind = match kind {
                Kind::Input { keep } => Kind::Input { keep },
                Kind::Output { keep } => Kind::Output { keep },
                Kind::Queue { keep } => Kind::Queue { keep },
                Kind::Stage(stage) => Kind::Stage(Box::new(StagePlan::new(*stage, supervisor)?)),
            };
            Ok((kind, senders))
        };
        let vertices = drafts.into_iter().map(plan).collect::<Result<_>>()?;
        let mut layout = Self::new(vertices, (is_pipeline, is_ordered));
        supervisor
            .check_room(layout.stages().fold(0, |sum, it| it.1.workers.saturating_add(sum)))?;
        layout.check_widths()?;
        let workers = layout.start_workers(supervisor)?;
        layout.connect(workers);
        Ok(layout)
    }

    /// Each vertex comes with its senders. It has no instances until it is [connected](Self::connect).
    pub fn new(
        planned: Vec<(Kind<StagePlan>, Vec<usize>)>,
        (is_pipeline, is_ordered): (bool, bool),
    ) -> Self {
        let (vertices, instances, lanes) = Default::default();
        let mut layout =
            Self { vertices, instances, lanes, is_pipeline, is_ordered, shortest_timeout: None };
        planned.into_iter().for_each(|(kind, senders)| layout.add_vertex(kind, senders));
        layout.shortest_timeout = layout.stages().filter_map(|it| it.1.timeout).min();
        layout
    }

    fn add_vertex(&mut self, kind: Kind<StagePlan>, senders: Vec<usize>) {
        let at = self.vertices.len();
        senders.iter().for_each(|&sender| self.vertices[sender].receivers.push(at));
        let (receivers, branches) = Default::default();
        let mut vertex = Vertex {
            kind,
            senders,
            receivers,
            instances: 0..0,
            branches,
            sequences: 0,
            renumbers: true,
            is_in_order: true,
        };
        let senders = || vertex.senders.iter().map(|&it| &self.vertices[it]);
        let counted = if vertex.mode() == Mode::JoinBranches { 1 } else { usize::MAX };
        vertex.sequences =
            senders().take(counted).map(Vertex::sequences_out).fold(0, usize::saturating_add);
        if let Some(stage) = vertex.stage() {
            let renumbers = !self.is_pipeline && (stage.workers == 1 || stage.batching.is_some());
            let has_order = |it: &Vertex| {
                vertex.sorts(it, self.is_ordered) || it.is_in_order && !stage.mode.joins()
            };
            let is_in_order = renumbers || stage.workers == 1 && senders().all(has_order);
            (vertex.renumbers, vertex.is_in_order) = (renumbers, is_in_order);
        }
        self.vertices.push(vertex);
    }

    fn check_widths(&self) -> Result<()> {
        for vertex in &self.vertices {
            let lanes = |ends: &[usize]| ends.iter().map(|&it| self.vertices[it].workers()).sum();
            let widest: usize = usize::max(lanes(&vertex.senders), lanes(&vertex.receivers));
            if vertex.sequences > MAX_SEQUENCES || widest >= NO_LANE.into() {
                let why = format!(
                    "at most {MAX_SEQUENCES} streams meet in one place, and a worker exchanges items \
                     with fewer than {NO_LANE} others"
                );
                let error = Error::invalid(why);
                return Err(vertex
                    .stage()
                    .into_iter()
                    .fold(error, |it, stage| it.in_task(stage.task.name())));
            }
        }
        Ok(())
    }

    /// Returns the slot of each, and whether it is on another host.
    fn start_workers(&self, supervisor: &Supervisor) -> Result<Vec<(WorkerSlot, bool)>> {
        let slots = self.stages().flat_map(|(_, stage)| {
            (0..stage.workers).map(|nth| {
                let host = nth.checked_rem(stage.hosts.len()).map(|at| stage.hosts[at].as_str());
                let cpu = nth.checked_rem(stage.cpus.len()).map(|at| stage.cpus[at]);
                let site = stage.site.clone().map_or_else(|| supervisor.site(host), Ok);
                let site = site.map_err(|it| it.in_task(stage.task.name()))?;
                let (init_jobs, standbys) = (stage.init_jobs.clone(), stage.standbys.clone());
                Ok((site, Some(Role { is_stage: true, cpu, init_jobs, standbys })))
            })
        });
        let workers = supervisor.add_slots(slots.collect::<Result<_>>()?)?;
        let connections = workers.iter().map(|it| &it.0.connection);
        Ok(connections.map(|it| (it.info.slot, it.is_remote())).collect())
    }

    /// Adds the instances and their lanes. `workers` are as [`Self::start_workers`] returns them.
    pub fn connect(&mut self, workers: Vec<(WorkerSlot, bool)>) {
        let mut workers = workers.into_iter();
        for (at, vertex) in self.vertices.iter_mut().enumerate() {
            vertex.instances = self.instances.len()..self.instances.len() + vertex.workers();
            for _ in vertex.instances.clone() {
                let worker = vertex.stage().and_then(|_| workers.next());
                let (slot, is_remote) = worker.unwrap_or((WorkerSlot(WorkerId::LEADER), false));
                let (incoming, outgoing) = Default::default();
                self.instances.push(Instance { vertex: at, slot, is_remote, incoming, outgoing });
            }
        }
        (0..self.vertices.len()).for_each(|vertex| self.add_edges_into(vertex));
    }

    fn add_edges_into(&mut self, at: usize) {
        let mut first_sequence = 0;
        for from in self.vertices[at].senders.clone() {
            let (sender, receiver) = (&self.vertices[from], &self.vertices[at]);
            let is_sorted = receiver.sorts(sender, self.is_ordered);
            let branch = self.branch_into(receiver, is_sorted);
            let (limit, sequences) = (self.limit_of(sender, receiver), sender.sequences_out());
            let is_balanced = branch.choice == Choice::LeastBusy && branch.lanes > 1;
            // Earlier credit keeps a sender going. It is worth its frame where that covers 64 items.
            let batches = if is_balanced || limit >= 256 { 4 } else { 2 };
            let credit_batch = if limit == UNLIMITED { 0 } else { (limit / batches).max(1) };
            let template = IncomingLane {
                sender: Address { slot: WorkerId::LEADER.get(), lane: 0 },
                first_sequence,
                is_sorted,
                credit_batch,
                is_balanced,
                is_attended: sender.keep().is_some(),
                next: 0,
            };
            if receiver.mode() != Mode::JoinBranches {
                first_sequence += sequences as u16;
            }
            let receivers = receiver.instances.clone();
            for sender in sender.instances.clone() {
                receivers
                    .clone()
                    .for_each(|receiver| self.add_lane(sender, receiver, template, limit));
            }
            self.vertices[from].branches.push(branch);
        }
    }

    fn branch_into(&self, receiver: &Vertex, is_sorted: bool) -> Branch {
        let key_of = |it: &Vertex| it.stage().filter(|it| it.workers > 1)?.key;
        let choice = match receiver.mode() {
            _ if key_of(receiver).is_some() => Choice::ByKey,
            mode if mode.joins() => Choice::ToJoin(mode),
            _ => Choice::LeastBusy,
        };
        // Only the sender has an item's type, so it takes the key for the stage behind a queue too.
        let key = match receiver.kind {
            Kind::Queue { .. } => {
                receiver.receivers.first().and_then(|&it| key_of(&self.vertices[it]))
            }
            _ => key_of(receiver),
        };
        let lanes = receiver.workers();
        Branch { lanes, choice, key, tells_others: is_sorted && lanes > 1 }
    }

    /// How many envelopes may be out in each lane of an edge.
    fn limit_of(&self, sender: &Vertex, receiver: &Vertex) -> u32 {
        let senders: usize = receiver.senders.iter().map(|&it| self.vertices[it].workers()).sum();
        let limit = match (&receiver.kind, &sender.kind) {
            // One batch can be filled while the one before it runs.
            (Kind::Stage(it), _) => {
                (it.bound / senders).max(it.batching.map_or(1, |it| 2 * it.count))
            }
            // A pipeline's window is its limit.
            _ if self.is_pipeline || receiver.keep().is_some() => return UNLIMITED,
            (_, Kind::Queue { .. }) => 1,
            _ => (sender.stage().map_or(0, |it| it.bound).max(OUTPUT_BOUND) / senders).max(1),
        };
        limit as u32
    }

    fn add_lane(&mut self, from: usize, to: usize, mut incoming: IncomingLane, limit: u32) {
        let (sender, receiver) = (&self.instances[from], &self.instances[to]);
        let (at_sender, at_receiver) =
            (sender.outgoing.len() as u16, receiver.incoming.len() as u16);
        let mut address = Address { slot: WorkerId::LEADER.get(), lane: at_receiver };
        incoming.sender = address;
        // The journal of a lost host may lack its last entries. So what crosses hosts passes through
        // the leader, and nobody gets an envelope that the journal does not have.
        let delivery = match (self.stage_of(from), &self.vertices[receiver.vertex].kind) {
            (Some(_), Kind::Stage(_)) if !sender.is_remote && !receiver.is_remote => {
                incoming.sender = Address { slot: sender.slot.0.get(), lane: at_sender };
                address.slot = receiver.slot.0.get();
                Delivery::Direct
            }
            (_, Kind::Output { keep: None }) => Delivery::Awaited,
            (sender, _) => {
                incoming.is_attended |= sender.is_some();
                Delivery::Attended
            }
        };
        let outgoing = OutgoingLane { receiver: address, delivery, limit, sent: 0, credited: 0 };
        self.instances[from].outgoing.push(self.lanes.len());
        self.instances[to].incoming.push(self.lanes.len());
        self.lanes.push(LanePlan {
            sender: from,
            receiver: to,
            at_sender,
            at_receiver,
            outgoing,
            incoming,
        });
    }

    /// The stages and sources, with their places among the vertices.
    pub fn stages(&self) -> impl Iterator<Item = (usize, &StagePlan)> {
        self.vertices.iter().enumerate().filter_map(|(at, it)| Some((at, it.stage()?)))
    }

    #[inline]
    pub fn vertex_of(&self, instance: usize) -> &Vertex {
        &self.vertices[self.instances[instance].vertex]
    }

    /// `None` for an instance in the leader.
    #[inline]
    pub fn stage_of(&self, instance: usize) -> Option<&StagePlan> {
        self.vertex_of(instance).stage()
    }

    /// The most items that are in a pipeline, or wait to be received.
    pub fn window(&self) -> usize {
        let in_line = self.stages().filter(|it| it.1.purpose == Purpose::Results);
        in_line.map(|(_, stage)| stage.workers * stage.bound).sum()
    }

    /// The vertex of the one stage that has this name.
    pub fn find_stage(&self, name: &str) -> Result<usize> {
        let named: Vec<_> = self.stages().filter(|it| it.1.name == name).map(|it| it.0).collect();
        let all: Vec<_> = self.stages().map(|it| &it.1.name).collect();
        match named[..] {
            [vertex] => Ok(vertex),
            [] => {
                Err(Error::invalid(format!("no stage is named {name:?}; the stages are {all:?}")))
            }
            _ => Err(Error::invalid(format!(
                "{} stages are named {name:?}; tell them apart with `Stage::name`",
                named.len()
            ))),
        }
    }
}

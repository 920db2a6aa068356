//! Finds cycles of processes whose tasks wait for each other, by chasing edges as in the algorithm
//! of Chandy, Misra and Haas.
//!
//! A waiting task that refuses a job sends a *probe* to every worker that a task of its process
//! waits for. Each passes it on in the same way, once. If the probe comes back, the task must let in
//! the jobs of whoever has brought it.
//!
//! A probe that follows a reference whose job has started goes on only from that job's thread.

use std::collections::BTreeMap;

use slab::Slab;
use smallvec::SmallVec;

use super::admission::Cycle;
use super::label::ObjectId;
use crate::base::WorkerId;

/// A worker that a task waits for, and the reference if it waits for one and not for a call.
pub(crate) type Edge = (WorkerId, Option<ObjectId>);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Probe {
    pub origin: WorkerId,
    /// It rises with each probe of that origin.
    pub serial: u64,
    /// That of the edge which it is following.
    pub reference: Option<ObjectId>,
}

struct Wait {
    edges: SmallVec<[Edge; 2]>,
    /// Older probes were sent before the wait was as it is now.
    first_serial: u64,
    cycles: Vec<Cycle>,
    /// The references that the jobs on its thread's stack will set.
    promises: Vec<ObjectId>,
    /// The latest probe of each origin that it has passed on.
    seen: BTreeMap<WorkerId, u64>,
}

/// The waits of one process's tasks.
pub(crate) struct Waits {
    own_id: WorkerId,
    waits: Slab<Wait>,
    next_serial: u64,
}

impl Waits {
    pub fn new(own_id: WorkerId) -> Self {
        Self { own_id, waits: Slab::new(), next_serial: 1 }
    }

    pub fn begin(&mut self, edges: SmallVec<[Edge; 2]>, promises: Vec<ObjectId>) -> usize {
        let (first_serial, seen) = (self.next_serial, BTreeMap::new());
        self.waits.insert(Wait { edges, first_serial, cycles: Vec::new(), promises, seen })
    }

    pub fn set_edges(&mut self, wait: usize, edges: SmallVec<[Edge; 2]>) {
        self.waits[wait].edges = edges;
    }

    pub fn end(&mut self, wait: usize) {
        self.waits.remove(wait);
    }

    pub fn cycles_of(&self, wait: usize) -> &[Cycle] {
        &self.waits[wait].cycles
    }

    /// A job has run above the wait, which may have ended its cycles.
    pub fn forget_cycles(&mut self, wait: usize) {
        self.waits[wait].first_serial = self.next_serial;
        self.waits[wait].cycles.clear();
    }

    /// A new probe, for each worker that it must be sent to.
    pub fn start_probe(&mut self) -> Vec<(WorkerId, Probe)> {
        let probe = Probe { origin: self.own_id, serial: self.next_serial, reference: None };
        self.next_serial += 1;
        self.follow_edges(probe, None)
    }

    /// Returns what must be sent on. `None` if it has come back, so that the waits must look again.
    /// `has_started` if it follows a reference whose job is running here, or has ended.
    pub fn on_probe(
        &mut self,
        from: WorkerId,
        probe: Probe,
        has_started: bool,
    ) -> Option<Vec<(WorkerId, Probe)>> {
        if probe.origin != self.own_id || has_started {
            return Some(self.follow_edges(probe, probe.reference.filter(|_| has_started)));
        }
        let cycle = Cycle { from, reference: probe.reference };
        for (_, wait) in &mut self.waits {
            if wait.first_serial <= probe.serial && !wait.cycles.contains(&cycle) {
                wait.cycles.push(cycle);
            }
        }
        None
    }

    /// Passes it on from every wait, or from those that hold up the reference `only`.
    fn follow_edges(&mut self, probe: Probe, only: Option<ObjectId>) -> Vec<(WorkerId, Probe)> {
        let mut edges = Vec::<Edge>::new();
        for (_, wait) in
            self.waits.iter_mut().filter(|(_, it)| only.is_none_or(|id| it.promises.contains(&id)))
        {
            let seen = wait.seen.entry(probe.origin).or_default();
            if std::mem::replace(seen, probe.serial.max(*seen)) < probe.serial {
                edges.extend(wait.edges.iter().filter(|edge| edge.0 != self.own_id));
            }
        }
        edges.sort_unstable();
        edges.dedup();
        edges.into_iter().map(|(to, reference)| (to, Probe { reference, ..probe })).collect()
    }
}

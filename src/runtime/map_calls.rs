//! The jobs of one map: sends them in runs, and waits for any of them.

use std::sync::Arc;
use std::task::Waker;
use std::time::Instant;

use super::node::Node;
use super::pool_wait::MembershipWait;
use super::scheduler::PoolMembers;
use super::wait::Condition;
use crate::base::Result;
use crate::connection::{Connection, Refusal};
use crate::protocol::call::Route;
use crate::protocol::completions::{Completions, Ready};
use crate::protocol::{Selection, flag};
use crate::task::EncodedJob;

/// The most jobs that go to one worker without a look at the others.
const LONGEST_RUN: usize = 64;

/// As a condition, it is met when a job has come back, or the pool has changed or has room again.
pub(crate) struct MapCalls {
    node: Arc<Node>,
    route: Route,
    completions: Arc<Completions>,
    /// The version of those that has been looked at.
    seen: u64,
    /// What has come back, for the map to take.
    pub arrivals: Ready,
    members: Arc<PoolMembers>,
    membership: MembershipWait,
    /// The members, and former ones that still have calls.
    connections: Vec<Arc<Connection>>,
    /// How many more jobs the members should be sent.
    capacity: usize,
    /// The worker that the latest job went to, and how many more follow it.
    run: Option<(Arc<Connection>, usize)>,
}

impl MapCalls {
    pub fn new(node: &Arc<Node>, route: Route, members: Arc<PoolMembers>) -> Self {
        Self {
            node: node.clone(),
            route,
            completions: Arc::default(),
            seen: 0,
            arrivals: Ready::new(),
            membership: MembershipWait::new(node, members.version),
            connections: members.workers.to_vec(),
            members,
            capacity: 0,
            run: None,
        }
    }

    /// At least one.
    #[inline]
    pub fn workers(&self) -> usize {
        self.members.workers.len().max(1)
    }

    #[inline]
    pub fn capacity(&self) -> usize {
        self.capacity
    }

    /// Says how many bytes of results the map can take beside those that it has collected.
    #[inline]
    pub fn set_room(&self, bytes: usize) {
        self.completions.set_room(bytes);
    }

    #[inline]
    pub fn is_full(&self) -> bool {
        self.completions.is_full()
    }

    /// Its completion will have `token`. A job that is submitted although the map is full is one that
    /// it cannot go on without, and is on no budget.
    #[inline]
    pub fn submit(&mut self, job: &mut EncodedJob, token: usize, is_batch: bool) -> Result<()> {
        let budgeted = if self.is_full() { 0 } else { flag::BUDGETED };
        let batch = if is_batch { flag::BATCH } else { 0 };
        self.route.flags = self.route.flags & !(flag::BUDGETED | flag::BATCH) | budgeted | batch;
        let (node, route, target) = (&self.node, &self.route, Some((&self.completions, token)));
        self.capacity = self.capacity.saturating_sub(1);
        if self.run.as_ref().is_none_or(|run| run.1 == 0) || !job.payload.is_plain() {
            let worker = node.choose_worker(&self.members, job, route);
            // A worker whose jobs are slow has a capacity of two, and so gets one at a time.
            self.run =
                worker.map(|it| (it.clone(), (it.capacity(route.depth) / 4).clamp(1, LONGEST_RUN)));
        }
        if let Some((worker, left)) = &mut self.run {
            *left -= 1;
            match node.submit(worker, job, route, target) {
                Err(Refusal::Gone(_)) => self.run = None,
                sent => return Ok(sent.map(drop)?),
            }
        }
        node.submit_to_pool(&self.members, job, route, target)
    }

    /// Adds to the arrivals without waiting.
    pub fn collect(&mut self) {
        self.look(None);
    }

    fn look(&mut self, waker: Option<&Waker>) -> Option<()> {
        let node = &*self.node;
        let has_changed = self.membership.poll(node, waker).is_some();
        if has_changed {
            self.members = node.pool_members(self.route.pool.as_ref().unwrap_or(&Selection::All));
            (self.membership.seen, self.run) = (self.members.version, None);
            let is_member = |it: &Arc<Connection>| {
                self.members.workers.iter().any(|member| Arc::ptr_eq(member, it))
            };
            self.connections.retain(|it| it.load() > 0 && !is_member(it));
            self.connections.extend(self.members.workers.iter().cloned());
        }
        self.connections.iter().for_each(|it| node.drive_if_ready(it));
        self.seen = self.completions.version();
        let take = |ready: &mut Ready| {
            self.completions.clear_new_bytes();
            (!ready.is_empty()).then(|| std::mem::swap(ready, &mut self.arrivals))
        };
        let is_met = self.completions.poll(waker, take).is_some() || has_changed;
        let was_full = self.capacity == 0;
        if is_met || was_full {
            self.capacity =
                self.members.usable(node.id).map(|it| it.capacity(self.route.depth)).sum();
        }
        // A job that has been suspended makes room without ending.
        (is_met || was_full && self.capacity > 0).then_some(())
    }

    /// Discards the outcomes of its jobs, and cancels those that have not started.
    pub fn abandon(&mut self) {
        let (node, completions) = (&self.node, &self.completions);
        completions.cancel();
        completions.abandon();
        node.with_effects(|effects| {
            let mut state = node.scheduler();
            state.queue.cancel_resting(completions);
            node.place_jobs(&mut state, effects);
        });
        for connection in node.connections().iter().filter(|it| it.load() > 0) {
            node.change_calls(connection, |calls| {
                calls.take_back_all_of(completions, Instant::now())
            });
        }
    }
}

impl Condition for MapCalls {
    type Output = ();

    fn connections(&self) -> &[Arc<Connection>] {
        &self.connections
    }

    fn poll(&mut self, _: &Node, waker: Option<&Waker>) -> Option<()> {
        self.look(waker)
    }

    fn has_changed(&self, node: &Node) -> bool {
        self.connections.iter().any(|it| it.has_frames())
            || self.completions.version() != self.seen
            || self.membership.has_changed(node)
    }

    /// Half of the shortest queue, so that no worker runs dry.
    fn wake_threshold(&self) -> u32 {
        let shortest = self.members.usable(self.node.id).map(|it| it.load()).min().unwrap_or(0);
        // A batch stands for many jobs, so a few of them are enough to keep a worker busy meanwhile.
        let least = if self.route.flags & flag::BATCH == 0 { 16 } else { 4 };
        if shortest >= least * self.node.config.threads { shortest as u32 / 2 } else { 0 }
    }

    fn is_next(&self) -> bool {
        self.wake_threshold() == 0
    }
}

//! Gives a pool's job to a worker, and waits for a pool to have room or a new worker.

use std::sync::Arc;
use std::task::Waker;

use super::node::Node;
use super::scheduler::PoolMembers;
use super::wait::Condition;
use crate::base::Result;
use crate::base::waiters::Place;
use crate::connection::{Connection, Refusal};
use crate::protocol::MAX_WINDOW;
use crate::protocol::call::{Call, Route};
use crate::protocol::completions::Completions;
use crate::protocol::job_queue::LineId;
use crate::task::EncodedJob;

/// Met when a pool's line is under its limit.
pub(crate) struct PoolWait<'a> {
    node: &'a Node,
    line: LineId,
    members: Arc<PoolMembers>,
    /// The sum of the workers' loads when it last looked.
    seen: usize,
    place: Place,
}

impl<'a> PoolWait<'a> {
    pub fn for_room(node: &'a Node, line: LineId, members: Arc<PoolMembers>) -> Self {
        Self { node, line, members, seen: 0, place: Place::default() }
    }

    fn load(&self) -> usize {
        self.members.workers.iter().map(|it| it.load()).sum()
    }
}

impl Condition for PoolWait<'_> {
    type Output = ();

    fn connections(&self) -> &[Arc<Connection>] {
        &self.members.workers
    }

    fn poll(&mut self, node: &Node, waker: Option<&Waker>) -> Option<()> {
        if self.members.version != node.membership_version() {
            self.members = node.pool_members(&self.line.0);
        }
        self.connections().iter().for_each(|it| node.drive_if_ready(it));
        self.seen = self.load();
        let mut state = node.scheduler();
        // First, so that a call which ends from now on wakes it.
        if waker.is_some() {
            node.line(&mut state, &self.line).room_waiters.register(&mut self.place, waker);
        }
        (node.room_in(&self.members, self.line.1, state.queue.len_of(&self.line)) > 0).then_some(())
    }

    fn has_changed(&self, _: &Node) -> bool {
        self.connections().iter().any(|it| it.has_frames()) || self.load() != self.seen
    }
}

/// A waiter passes its turn on, because it may have given up, or its job may be refused.
impl Drop for PoolWait<'_> {
    fn drop(&mut self) {
        if self.place.is_taken() && !self.node.is_inherited() {
            self.node.with_effects(|effects| {
                let mut state = self.node.scheduler();
                state
                    .lines
                    .get_mut(&self.line)
                    .into_iter()
                    .for_each(|it| it.room_waiters.leave(&mut self.place));
                self.node.place_jobs(&mut state, effects);
            });
        }
    }
}

impl Node {
    /// A quick look at whether any pool has room. While nothing is queued, the windows are all that
    /// pools hold.
    #[inline]
    pub fn pools_have_room(&self) -> bool {
        !self.has_queued_jobs() && self.config.queue_limit > MAX_WINDOW
    }

    /// The worker that a pool's job can be sent to now, without a lock that the pool's threads share.
    #[inline(always)]
    pub fn choose_worker<'a>(
        &self,
        members: &'a PoolMembers,
        job: &EncodedJob,
        route: &Route,
    ) -> Option<&'a Arc<Connection>> {
        if self.has_queued_jobs() {
            return None;
        }
        self.least_busy(members, job, route, |worker| worker.capacity(route.depth) > 0)
    }

    #[inline(always)]
    pub fn least_busy<'a>(
        &self,
        members: &'a PoolMembers,
        job: &EncodedJob,
        route: &Route,
        has_capacity: impl Fn(&Connection) -> bool,
    ) -> Option<&'a Arc<Connection>> {
        let has_capacity = |worker: &Arc<Connection>| {
            // The choice needs the loads up to date.
            if worker.load() > 0 {
                self.drive_if_ready(worker);
            }
            has_capacity(worker)
        };
        let pool = (&members.workers[..], members.expects_more);
        self.placer().choose(pool, (job, route), None, has_capacity).map(|at| &members.workers[at])
    }

    /// Gives a pool's job to `send`, with a worker, until one takes it. `None` if the job must be queued.
    #[inline(always)]
    pub fn place<R>(
        &self,
        members: &PoolMembers,
        (job, route): (&mut EncodedJob, &Route),
        mut send: impl FnMut(&Arc<Connection>, &mut EncodedJob) -> Result<R, Refusal>,
    ) -> Option<Result<R>> {
        loop {
            match send(self.choose_worker(members, job, route)?, job) {
                // It no longer accepts jobs, so it is not chosen again.
                Err(Refusal::Gone(_)) => {}
                sent => return Some(sent.map_err(Into::into)),
            }
        }
    }

    /// Sends or queues a pool's job, for a map or for nobody.
    pub fn submit_to_pool(
        &self,
        members: &PoolMembers,
        job: &mut EncodedJob,
        route: &Route,
        target: Option<(&Arc<Completions>, usize)>,
    ) -> Result<()> {
        let sent = self
            .place(members, (job, route), |to, job| self.submit(to, job, route, target).map(drop));
        sent.unwrap_or_else(|| {
            self.enqueue(Call::new(job, route, target.map(|(it, token)| (it.clone(), token))));
            Ok(())
        })
    }

    pub fn membership_after(&self, version: u64) -> impl Condition<Output = ()> + Send + use<> {
        MembershipWait::new(self, version)
    }
}

/// Met when the version of the membership is no longer the one that has been seen.
pub(super) struct MembershipWait {
    node: Arc<Node>,
    pub seen: u64,
    place: Place,
}

impl MembershipWait {
    pub fn new(node: &Node, seen: u64) -> Self {
        Self { node: node.to_arc(), seen, place: Place::default() }
    }
}

impl Condition for MembershipWait {
    type Output = ();

    fn connections(&self) -> &[Arc<Connection>] {
        &[]
    }

    fn poll(&mut self, node: &Node, waker: Option<&Waker>) -> Option<()> {
        waker.inspect(|waker| node.await_membership(&mut self.place, waker));
        self.has_changed(node).then_some(())
    }

    #[inline]
    fn has_changed(&self, node: &Node) -> bool {
        node.membership_version() != self.seen
    }
}

impl Drop for MembershipWait {
    fn drop(&mut self) {
        self.node.stop_awaiting_membership(&mut self.place);
    }
}

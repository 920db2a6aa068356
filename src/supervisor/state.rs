//! A cluster's membership, and what happens when it changes.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, Weak, mpsc};
use std::thread::JoinHandle;
use std::time::Duration;

use ringleader_shm::lock;
use ringleader_shm::sys::Flag;

use super::child::Child;
use super::command::Command;
use super::folder::Folder;
use super::host::WorkerHost;
use super::output::Relay;
use super::poller::Poller;
use super::restart_policy::RestartPolicy;
use crate::base::artifact::Artifacts;
use crate::base::event_queue::EventQueue;
use crate::base::{Error, ErrorKind, Result, WorkerId, shut_down};
use crate::client::{Pool, Worker};
use crate::protocol::membership::MembershipEvent;
use crate::protocol::{Selection, WorkerSlot};
use crate::runtime::{self, Node};
use crate::task::EncodedJob;
use crate::worker::WorkerSettings;

/// The most workers that a cluster has at once.
pub(crate) const MAX_WORKERS: usize = 4096;

/// A change in a cluster's workers.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub enum Membership {
    /// A worker is ready for jobs.
    Joined(Worker),
    /// A worker exited because it was removed or recycled, or the cluster shut down.
    Left(WorkerId),
    /// A worker ended in any other way. That includes one that was to leave, and crashed or was
    /// killed after the [grace](crate::ClusterBuilder::shutdown_grace).
    Died(WorkerId, Error),
}

/// How a cluster's workers are started and ended.
pub(crate) struct Plan {
    pub command: Arc<Command>,
    pub artifacts: Artifacts,
    pub local: Arc<dyn WorkerHost>,
    /// Whether workers that are given no host go to this one, also when there are others.
    pub prefers_local: bool,
    pub settings: WorkerSettings,
    pub cpus: Vec<usize>,
    pub init_jobs: Vec<EncodedJob>,
    pub startup_timeout: Duration,
    pub replaces_the_dead: bool,
    pub standbys: Option<Arc<Standbys>>,
    pub failed_jobs: Option<Folder>,
}

/// How many standbys each host keeps for the workers that share this very value.
pub(crate) struct Standbys(pub(super) usize);

impl Standbys {
    const MOST: usize = 64;

    pub fn new(count: usize) -> Result<Option<Arc<Self>>> {
        match count {
            ..=Self::MOST => Ok((count > 0).then(|| Arc::new(Self(count)))),
            _ => Err(Error::invalid(format!(
                "`standby` must be at most {}, not {count}",
                Self::MOST
            ))),
        }
    }
}

/// What sets the worker of a stage, or of an actor that is alone, apart. It has one thread, and joins
/// no pool.
pub(crate) struct Role {
    /// Otherwise the slot ends with its first holder.
    pub is_stage: bool,
    pub cpu: Option<usize>,
    pub init_jobs: Arc<[EncodedJob]>,
    pub standbys: Option<Arc<Standbys>>,
}

/// What the monitor thread waits for.
#[derive(Clone)]
pub(super) enum Watched {
    Commands,
    Exit(Arc<Child>),
    /// Its link or its sentinel has hung up, so it is probably dying.
    Hangup(Arc<Child>),
}

impl Watched {
    pub fn hangup_token(id: WorkerId) -> u64 {
        1 << 62 | id.get()
    }
}

pub(crate) struct Supervisor {
    pub node: Arc<Node>,
    pub(super) plan: Plan,
    pub(super) me: Weak<Self>,
    pub(super) exits: Poller<Watched>,
    pub(super) commands: Arc<EventQueue<runtime::Command>>,
    pub(super) monitor: Mutex<Option<JoinHandle<()>>>,
    pub(super) output: Arc<Relay>,
    /// Raised by a shutdown, to end the launches that are under way.
    pub(super) abort: Flag,
    pub(super) state: Mutex<State>,
    /// Notified when a child's exit has been handled, or a launch has ended.
    pub(super) changed: Condvar,
    /// Filled for the whole of a shutdown, and true after it.
    pub(super) is_shut_down: Mutex<bool>,
}

pub(super) struct State {
    pub policy: RestartPolicy,
    /// Every process that has made its handshake, and whose exit has not been handled.
    pub children: BTreeMap<WorkerId, Arc<Child>>,
    /// Those whose exits were handled while the kernel was still freeing their memory.
    pub unreaped: BTreeSet<WorkerId>,
    pub next_id: u64,
    pub launches: usize,
    /// The workers of those launches that are not among the children yet.
    pub starting: usize,
    pub is_closing: bool,
    /// Whether the executor of a cluster that was started with no workers is running.
    pub has_local_executor: bool,
    pub roles: BTreeMap<WorkerSlot, Arc<Role>>,
    /// Their holders are prepared for the same role as others, and wait to take over one's slot.
    pub standby_slots: BTreeSet<WorkerSlot>,
    /// The other hosts.
    pub sites: Vec<Arc<dyn WorkerHost>>,
    /// How many workers have been dealt out among those.
    pub dealt: usize,
    pub site_of: BTreeMap<WorkerSlot, Arc<dyn WorkerHost>>,
    /// How many holders each slot has had, and the latest.
    pub holders: BTreeMap<WorkerSlot, (u64, WorkerId)>,
    /// Jobs that every new worker runs, by a serial number.
    pub replays: BTreeMap<u64, Arc<EncodedJob>>,
    pub next_replay: u64,
    pub subscribers: Vec<mpsc::Sender<Membership>>,
}

impl State {
    pub fn announce(&mut self, change: &Membership) {
        self.subscribers.retain(|subscriber| subscriber.send(change.clone()).is_ok());
    }

    /// Drops what is known of a slot that the policy no longer has.
    pub fn forget(&mut self, slot: WorkerSlot) {
        self.roles.remove(&slot);
        self.site_of.remove(&slot);
        self.holders.remove(&slot);
        self.standby_slots.remove(&slot);
    }

    /// The slot of a worker that a user has named.
    pub fn find(&self, id: WorkerId) -> Result<WorkerSlot> {
        let is_alive = self.children.get(&id).is_some_and(|child| child.connection.is_alive());
        let (kind, why) = match self.policy.slot_of(id) {
            _ if self.is_closing => return Err(shut_down()),
            Some(slot) if self.standby_slots.contains(&slot) => {
                (ErrorKind::Closed, "it is a standby")
            }
            Some(slot) if is_alive => return Ok(slot),
            _ if id == WorkerId::LEADER => (ErrorKind::Invalid, "that is the leader"),
            _ if !(2..self.next_id).contains(&id.get()) => {
                (ErrorKind::Invalid, "this cluster never had such a worker")
            }
            _ if is_alive => (ErrorKind::Closed, "it is starting or leaving"),
            _ => (ErrorKind::WorkerDied, "its process has ended"),
        };
        Err(Error::new(kind, why).on_worker(id))
    }
}

impl Supervisor {
    pub(super) fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    /// Tells every member, this one too, `events` and how the slots have changed.
    pub(super) fn publish(&self, state: &State, mut events: Vec<MembershipEvent>) {
        let mut known = self.node.members(|it| it.slots.clone());
        for (slot, slot_state) in state.policy.slot_states() {
            if known.remove(&slot).is_none_or(|known| known.0 != slot_state) {
                let is_apart =
                    state.roles.contains_key(&slot) || state.standby_slots.contains(&slot);
                events.push(MembershipEvent::Slot(slot, Some((slot_state, !is_apart))));
            }
        }
        events.extend(known.into_keys().map(|slot| MembershipEvent::Slot(slot, None)));
        self.node.publish(events);
    }

    /// The living worker processes that are not a pipeline's, by id.
    pub fn workers(&self) -> Vec<Worker> {
        let workers = self.node.select(&Selection::All).0.into_iter();
        workers
            .filter(|it| it.is_alive() && !it.is_self())
            .map(|it| Worker(self.node.peer(it)))
            .collect()
    }

    pub fn every_worker(&self) -> Vec<Worker> {
        let state = self.state();
        state.children.values().filter(|it| it.has_joined()).map(|it| self.handle_on(it)).collect()
    }

    pub fn worker(&self, id: WorkerId) -> Result<Worker> {
        let state = self.state();
        state.find(id).map(|_| self.handle_on(&state.children[&id]))
    }

    pub(super) fn handle_on(&self, child: &Child) -> Worker {
        Worker(self.node.peer(child.connection.clone()))
    }

    /// Tells of a worker that has filled a slot. The slot's change must have been published.
    pub(super) fn welcome(&self, state: &mut State, child: &Child, slot: WorkerSlot) {
        let before = state.holders.get(&slot).map_or(0, |it| it.0);
        state.holders.insert(slot, (before + 1, child.connection.id));
        child.has_joined.store(true, Relaxed);
        state.announce(&Membership::Joined(self.handle_on(child)));
    }

    /// The CPU that the holder of `slot` is pinned to.
    pub(super) fn cpu_of(&self, slot: WorkerSlot, role: Option<&Role>) -> Option<usize> {
        let (cpus, nth) = (&self.plan.cpus, (slot.0.get() - WorkerId::LEADER.get() - 1) as usize);
        role.map_or(nth.checked_rem(cpus.len()).map(|at| cpus[at]), |role| role.cpu)
    }

    /// A pool of some workers and their replacements.
    pub fn pool_of(&self, workers: &[WorkerId]) -> Result<Pool> {
        let state = self.state();
        let slot_of = |&id: &WorkerId| match id {
            WorkerId::LEADER if !state.is_closing => Ok(WorkerSlot(id)),
            _ => state.find(id),
        };
        let slots = workers.iter().map(slot_of).collect::<Result<_>>()?;
        Ok(Pool::new(&self.node, Selection::Slots(Arc::new(slots))))
    }

    pub fn subscribe(&self) -> mpsc::Receiver<Membership> {
        let ((sender, receiver), mut state) = (mpsc::channel(), self.state());
        if !state.is_closing {
            state.subscribers.push(sender);
        }
        receiver
    }

    pub fn flush_output(&self) {
        self.output.flush(Duration::MAX);
    }

    pub fn flush_output_at_exit(&self, timeout: Duration) {
        self.output.flush_unfinished(timeout);
    }
}

//! A cluster's membership, and what happens when it changes.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, Weak, mpsc};
use std::time::{Duration, Instant};

use ringleader_shm::lock;
use ringleader_shm::sys::Flag;

use super::child::{Child, Monitor};
use super::keeper::Keeper;
use super::output::{Destination, Relay};

use crate::artifact::Artifacts;
use crate::launch::{Command, Hook, Site, WorkerSettings};
use crate::node::{Identity, News, Node, Selection, cannot, shut_down};

use crate::protocol::{Card, Post};
use crate::wiring::HOOKS;

use crate::figures::PipelineStatus;
use crate::task::Request;
use crate::{Error, ErrorKind, Pool, Result, Worker, WorkerId};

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
    pub local: Arc<dyn Site>,
    /// Whether workers that are given no host go to this one, also when there are others.
    pub prefers_local: bool,
    pub settings: WorkerSettings,
    pub cpus: Vec<usize>,
    pub init_jobs: Vec<Request>,
    pub startup_timeout: Duration,
    pub replaces_the_dead: bool,
}

/// What sets the holders of a pipeline's post apart. They have one thread, and join no pool.
pub(crate) struct Role {
    pub cpu: Option<usize>,
    pub init_jobs: Arc<[Request]>,
}

/// Something that keeps workers busy by itself.
pub(crate) trait Lodger: Send + Sync {
    /// The cluster is shutting down. Returns whether it has finished what it had accepted.
    fn wind_down(&self) -> bool;

    /// `None` once it has ended.
    fn status(&self) -> Option<PipelineStatus>;
}

pub(crate) struct Supervisor {
    pub node: Arc<Node>,
    pub(super) plan: Plan,
    pub(super) me: Weak<Self>,
    pub(super) monitor: Monitor,
    pub(super) output: Arc<Relay>,
    /// Raised by a shutdown, to end the launches that are under way.
    pub(super) abort: Flag,
    state: Mutex<State>,
    /// Notified when a child has been buried, or a launch has ended.
    pub(super) changed: Condvar,
    /// Held for the whole of a shutdown, and true after it.
    pub(super) is_shut_down: Mutex<bool>,
}

type Subscriber = Box<dyn Fn(&Membership) -> bool + Send>;

pub(super) struct State {
    pub keeper: Keeper,
    /// Every process that has greeted and has not been buried.
    pub children: BTreeMap<WorkerId, Arc<Child>>,
    pub next_id: u64,
    pub launches: usize,
    /// The workers of those launches that are not among the children yet.
    pub starting: usize,
    pub is_closing: bool,
    /// Whether the executor of a cluster that was started with no workers is running.
    pub has_local_executor: bool,
    pub roles: BTreeMap<Post, Arc<Role>>,
    /// The other hosts.
    pub sites: Vec<Arc<dyn Site>>,
    /// How many workers have been dealt out among those.
    pub dealt: usize,
    pub site_of: BTreeMap<Post, Arc<dyn Site>>,
    /// How many holders each post has had, and the latest.
    pub holders: BTreeMap<Post, (u64, WorkerId)>,
    pub lodgers: Vec<Weak<dyn Lodger>>,
    /// Jobs that every new worker runs, by a serial number.
    pub replays: BTreeMap<u64, Arc<Request>>,
    pub next_replay: u64,
    /// Each stays for as long as it returns true.
    pub subscribers: Vec<Subscriber>,
}

impl State {
    pub fn announce(&mut self, change: &Membership) {
        self.subscribers.retain(|subscriber| subscriber(change));
    }

    /// The post of a worker that a user has named.
    pub fn find(&self, id: WorkerId) -> Result<Post> {
        let is_alive = self.children.get(&id).is_some_and(|child| child.peer.is_alive());
        let (kind, why) = match self.keeper.post_of(id) {
            _ if self.is_closing => return Err(shut_down()),
            Some(post) if is_alive => return Ok(post),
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
    /// Starts the threads, but no worker. It must be [shut down](Self::shut_down).
    pub fn start(plan: Plan, output: Destination) -> Result<Arc<Self>> {
        let heap = crate::heap::get()?;
        let identity = Identity {
            cluster: [0, 1].map(|half| RandomState::new().hash_one(half)),
            card: Card::of_leader(std::process::id(), heap.key()),
            artifacts: plan.artifacts.clone(),
            topology: plan.settings.topology.clone(),
        };
        let node = Node::new(heap, identity, plan.settings.rules, HOOKS)?;
        plan.settings.watch(&node);
        let failed = |cause| cannot("set up the cluster", cause);
        let (monitor, abort) = (Monitor::new().map_err(failed)?, Flag::new().map_err(failed)?);
        let output = Relay::start(output).map_err(failed)?;
        let relay = Arc::downgrade(&output);
        let warn =
            move |error: Error| relay.upgrade().into_iter().for_each(|it| it.warn(error.clone()));
        node.warnings.get_or_init(|| Box::new(warn));
        let state = State {
            keeper: Keeper::new(plan.replaces_the_dead),
            children: BTreeMap::new(),
            next_id: WorkerId::LEADER.get() + 1,
            launches: 0,
            starting: 0,
            is_closing: false,
            has_local_executor: false,
            roles: BTreeMap::new(),
            sites: Vec::new(),
            dealt: 0,
            site_of: BTreeMap::new(),
            holders: BTreeMap::new(),
            lodgers: Vec::new(),
            replays: BTreeMap::new(),
            next_replay: 0,

            subscribers: Vec::new(),
        };
        let supervisor = Arc::new_cyclic(|me| Self {
            node,
            plan,
            me: me.clone(),
            monitor,
            output,
            abort,
            state: Mutex::new(state),
            changed: Condvar::new(),
            is_shut_down: Mutex::new(false),
        });
        let watcher = supervisor.clone();
        let started = supervisor.monitor.start(move |child| watcher.ended(child)).map_err(failed);
        if let Err(error) = started.and_then(|()| supervisor.node.start_service()) {
            return supervisor.shut_down().and(Err(error));
        }
        Ok(supervisor)
    }

    pub(super) fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    /// Tells every member, this one too, `news` and how the posts have changed.
    pub(super) fn publish(&self, state: &State, mut news: Vec<News>) {
        let mut known = self.node.posts().0;
        for (post, standing) in state.keeper.standings() {
            if known.remove(&post).is_none_or(|known| known.0 != standing) {
                news.push(News::Post(post, Some((standing, !state.roles.contains_key(&post)))));
            }
        }
        news.extend(known.into_keys().map(|post| News::Post(post, None)));
        self.node.publish(news);
    }

    /// The living worker processes that are not a pipeline's, by id.
    pub fn workers(&self) -> Vec<Worker> {
        let peers = self.node.staff(&Selection::Shared).0.into_iter();
        peers.filter(|peer| peer.is_alive() && !peer.is_self()).map(Worker).collect()
    }

    pub fn worker(&self, id: WorkerId) -> Result<Worker> {
        let state = self.state();
        state.find(id).map(|_| Worker(state.children[&id].peer.clone()))
    }

    /// A pool of some workers and their replacements.
    pub fn pool_of(&self, workers: &[WorkerId]) -> Result<Pool> {
        let state = self.state();
        let post_of = |&id: &WorkerId| match id {
            WorkerId::LEADER if !state.is_closing => Ok(Post(id)),
            _ => state.find(id),
        };
        let posts = workers.iter().map(post_of).collect::<Result<_>>()?;
        Ok(Pool::of_posts(&self.node, Selection::Only(posts)))
    }

    pub fn add_lodger(&self, lodger: Weak<dyn Lodger>) {
        let mut state = self.state();
        state.lodgers.retain(|it| it.strong_count() > 0);
        state.lodgers.push(lodger);
    }

    pub fn subscribe(&self) -> mpsc::Receiver<Membership> {
        let (sender, receiver) = mpsc::channel();
        self.on_membership(move |change| sender.send(change.clone()).is_ok());
        receiver
    }

    /// It is called under the supervisor's lock.
    pub fn on_membership(&self, subscriber: impl Fn(&Membership) -> bool + Send + 'static) {
        let mut state = self.state();
        if !state.is_closing {
            state.subscribers.push(Box::new(subscriber));
        }
    }

    /// Runs the user's code on the thread that may block. Past a limit it is dropped.
    pub fn chores(&self) -> impl Fn(Box<dyn FnOnce() + Send>) + Send + Sync + use<> {
        let relay = Arc::downgrade(&self.output);
        move |chore| {
            relay.upgrade().into_iter().zip([chore]).for_each(|(relay, it)| relay.run_if_room(it))
        }
    }

    pub fn flush_output(&self) {
        self.output.flush(Duration::MAX);
    }

    pub fn flush_output_at_exit(&self, timeout: Duration) {
        self.output.flush_unfinished(timeout);
    }

    pub(super) fn retired(&self, worker: WorkerId) {
        let mut state = self.state();
        let order = state.keeper.retired(worker);
        self.publish(&state, Vec::new());
        self.fill(order, &mut state);
    }

    pub(super) fn ended(&self, child: &Child) {
        let (id, (last_days, is_orderly)) = (child.peer.id, child.bury());
        let mut state = self.state();
        let was_leaving = state.keeper.post_of(id).is_none();
        let has_left = was_leaving && is_orderly;
        // A job's error would tell the cause, and whoever gives no grace expects the kill.
        let is_news = !last_days.left_jobs_waiting && !self.plan.settings.shutdown_grace.is_zero();
        if was_leaving && !is_orderly && child.has_joined() && is_news {
            self.node.warn(last_days.error.clone());
        }
        let order = state.keeper.died(id, &last_days, Instant::now());
        state.children.remove(&id);
        if !state.keeper.has(child.peer.card.post) {
            state.site_of.remove(&child.peer.card.post);
            state.holders.remove(&child.peer.card.post);
        }
        let left =
            Error::new(ErrorKind::Closed, "the worker has left").with_exit_of(&last_days.error);
        let why = if has_left { left.on_worker(id) } else { last_days.error.clone() };
        self.publish(&state, vec![News::Ended(id, why)]);
        if child.has_joined() {
            self.hook(&child.site, Hook::Removed(id));
            state.announce(&match has_left {
                true => Membership::Left(id),
                false => Membership::Died(id, last_days.error),
            });
        }
        self.fill(order, &mut state);
        drop(state);
        self.changed.notify_all();
        self.output.ask_for_round();
    }
}

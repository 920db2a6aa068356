//! One process's state as a member of one cluster, and what it knows of the others.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::mpsc::SyncSender;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, Weak};
use std::task::Waker;
use std::thread::JoinHandle;
use std::time::Instant;

use ringleader_shm::frame::{Frame, Payload};
use ringleader_shm::heap::Heap;
use ringleader_shm::link::{Endpoint, STACK_SLOTS};
use ringleader_shm::sys::{Generation, PerProcess};
use ringleader_shm::{Changes, lock};

use super::directory::Directory;
use super::failed_job::FailedJob;
use super::object_table::ObjectTable;
use super::parkers::Parkers;
use super::scheduler::{PoolMembers, Scheduler};
use super::timers::{Timer, Timers};
use crate::base::artifact::Artifacts;
use crate::base::event_queue::EventQueue;
use crate::base::topology::Topology;
use crate::base::waiters::{Place, Waiters};
use crate::base::{Error, ErrorKind, Result, WorkerId, log, shut_down};
use crate::connection::{Config, Connection, Connections, Local};
use crate::executor::metrics::Meter;
use crate::protocol::ancestry::MAX_DEPTH;
use crate::protocol::call::Route;
use crate::protocol::membership::{Availability, Members};
use crate::protocol::probes::Waits;
use crate::protocol::{ClusterId, Label, MemberInfo, Selection, TraceEvent, WorkerSlot, flag};
use crate::task::current::{CancelFlags, CurrentJob};

/// While the log blocks, warnings and workers' events past this many are dropped.
const MAX_REPORTS: usize = 1 << 16;

/// Who a node is.
pub(crate) struct Identity {
    pub cluster: ClusterId,
    pub info: MemberInfo,
    pub topology: Topology,
    pub artifacts: Artifacts,
}

pub(crate) enum Role {
    /// It has a supervisor, whose threads read these queues.
    Leader {
        commands: Arc<EventQueue<Command>>,
        reports: Arc<EventQueue<Report>>,
    },
    Worker,
    /// It is a member of other clusters too, and outlives this one.
    #[cfg(feature = "bridge")]
    SharedWorker,
}

/// What the leader's node needs its supervisor to do.
pub(crate) enum Command {
    Kill(WorkerId),
    /// The worker has asked to be replaced.
    Replace(WorkerId),
    /// The leader has cancelled what the worker is running, which its launcher may want to know.
    Interrupted(WorkerId),
    /// The worker's exit would go unnoticed, so it must be killed and reaped now.
    Unwatched(WorkerId),
    /// The leader has been sent a job, and has no executor.
    StartExecutor,
    /// An actor needs a process of its own, on the host of that member if there is one. The function
    /// gets it, on a thread that may block.
    StartAlone(Option<WorkerId>, Box<dyn FnOnce(Result<Arc<Peer>>) + Send>),
}

/// What the leader logs on a thread that may block.
pub(crate) enum Report {
    Warning(Error),
    /// An encoded event of this worker's, and the span of the call that has led to it.
    Log(WorkerId, Payload, Option<tracing::Span>),
}

/// What goes into a timeline, each with the time at which it has reached the leader.
pub(crate) enum TraceEntry {
    Event(MemberInfo, TraceEvent, u64),
    Death(WorkerId, String, u64),
    End,
}

/// What the control plane has still to handle.
pub(super) enum Control {
    Frame(Arc<Connection>, Frame),
    /// The links to this member are to be closed, for this reason.
    Disconnect(WorkerId, Error),
}

/// This process's nodes, for the handles that arrive to find theirs.
static NODES: PerProcess<Mutex<Vec<Weak<Node>>>> = PerProcess::new();

pub(crate) struct Node {
    pub id: WorkerId,
    pub identity: Identity,
    pub config: Config,
    /// A forked child must leave it alone.
    pub generation: Generation,
    pub endpoint: Endpoint,
    pub local: Arc<Local>,
    /// The leader's, if it writes a timeline.
    pub trace: OnceLock<Arc<EventQueue<TraceEntry>>>,
    /// The leader's, if it saves failed jobs.
    pub saver: OnceLock<SyncSender<FailedJob>>,
    /// How many failed jobs' callers wait for that.
    pub unsaved_jobs: AtomicU64,
    pub(super) role: Role,
    pub(super) me: Weak<Self>,
    is_closed: AtomicBool,
    pub(super) has_executor: AtomicBool,
    pub(super) directory: Mutex<Directory>,
    /// Counts the changes of the worker slots, and of the links to their workers.
    membership_changes: Changes,
    membership_waiters: Mutex<Waiters>,
    /// Held while a link is made.
    pub(super) linking: Mutex<()>,
    pub(super) control_queue: Mutex<VecDeque<Control>>,
    /// Held while anything from that queue is handled, or membership events are applied.
    pub(super) control_plane: Mutex<()>,
    pub(super) objects: Mutex<ObjectTable>,
    /// The tokens whose last handle in this process has gone, and whose owners have not been told.
    pub(super) releases: Mutex<Vec<Label>>,
    pub(super) next_number: AtomicU64,
    pub(super) scheduler: Scheduler,
    pub(super) waits: Mutex<Waits>,
    pub(super) parkers: Parkers,
    pub(super) timers: Arc<Timers>,
    pub(super) service_thread: Mutex<Option<JoinHandle<()>>>,
    pub(super) is_measuring: AtomicBool,
    pub(super) has_timeline: AtomicBool,
    pub(super) meter: Mutex<Meter>,
}

/// A member of a cluster, as a handle in this process holds it.
pub(crate) struct Peer {
    pub node: Arc<Node>,
    pub connection: Arc<Connection>,
}

impl Peer {
    /// Why it is no longer alive.
    pub fn end(&self) -> Option<Error> {
        self.node.check_process().err().or_else(|| self.connection.lock().end())
    }
}

impl Node {
    /// It must be [dissolved](Self::dissolve), unless it lasts as long as the process.
    pub fn new(
        heap: Arc<Heap>,
        identity: Identity,
        config: Config,
        role: Role,
    ) -> Result<Arc<Self>> {
        use std::hash::{BuildHasher, RandomState};
        let endpoint = Endpoint::new(heap)?;
        let local = Local::new(&identity.info, config, &endpoint);
        let node = Arc::new_cyclic(|me| Self {
            id: identity.info.id,
            config,
            generation: local.generation,
            trace: OnceLock::new(),
            saver: OnceLock::new(),
            unsaved_jobs: AtomicU64::new(0),
            me: me.clone(),
            is_closed: false.into(),
            has_executor: (!matches!(role, Role::Leader { .. })).into(),
            directory: Mutex::new(Directory::new(identity.info)),
            membership_changes: Changes::default(),
            membership_waiters: Mutex::default(),
            linking: Mutex::default(),
            control_queue: Mutex::default(),
            control_plane: Mutex::default(),
            objects: Mutex::default(),
            releases: Mutex::default(),
            next_number: RandomState::new().hash_one(()).into(),
            scheduler: Scheduler::default(),
            waits: Mutex::new(Waits::new(identity.info.id)),
            parkers: Parkers::new(endpoint.bells()),
            timers: Timers::new(&local),
            service_thread: Mutex::default(),
            is_measuring: false.into(),
            has_timeline: false.into(),
            meter: Mutex::default(),
            identity,
            endpoint,
            local,
            role,
        });
        let mut nodes = lock(NODES.get());
        nodes.retain(|node| node.strong_count() > 0);
        nodes.push(Arc::downgrade(&node));
        Ok(node)
    }

    /// This process's node in a cluster.
    pub fn of(cluster: ClusterId) -> Result<Arc<Self>> {
        let nodes: smallvec::SmallVec<[_; 4]> =
            lock(NODES.get()).iter().filter_map(Weak::upgrade).collect();
        let node = nodes.into_iter().rfind(|node| node.identity.cluster == cluster);
        node.ok_or_else(|| Error::invalid("a handle can be used only in its own cluster"))
    }

    pub fn peer(&self, connection: Arc<Connection>) -> Arc<Peer> {
        Arc::new(Peer { node: self.to_arc(), connection })
    }

    pub fn to_arc(&self) -> Arc<Self> {
        self.me.upgrade().expect("a node lives in an `Arc`")
    }

    pub fn peer_for(&self, info: MemberInfo) -> Arc<Peer> {
        self.peer(self.connection_to(info))
    }

    /// How others can reach this process. A worker has its serial number from the leader's events.
    pub fn own_info(&self) -> MemberInfo {
        self.members(|it| it.get(self.id)).unwrap_or(self.identity.info)
    }

    /// Logs without blocking, so that a full stderr cannot hold up deaths and timeouts.
    pub fn warn(&self, error: Error) {
        match self.role {
            Role::Leader { .. } => self.report(Report::Warning(error)),
            _ => log::warn(error),
        }
    }

    pub(super) fn report(&self, report: Report) {
        if let Role::Leader { reports, .. } = &self.role {
            reports.push_if_room(report, MAX_REPORTS);
        }
    }

    pub fn command(&self, command: Command) {
        if let Role::Leader { commands, .. } = &self.role {
            commands.push(command);
        }
    }

    /// Runs `action` on the service thread at `time`, unless that has ended. It must not block.
    /// Any lock may be held for this.
    pub fn schedule(&self, time: Instant, action: impl FnOnce(&Self) + Send + 'static) -> Timer {
        let me = self.me.clone();
        self.timers.add(
            time,
            Box::new(move || {
                me.upgrade().into_iter().zip([action]).for_each(|(node, it)| it(&node))
            }),
        )
    }

    /// Says that the caller's threads will run this node's jobs. False if others do.
    pub fn claim_executor(&self) -> bool {
        !self.has_executor.swap(true, Relaxed)
    }

    /// Refuses users' new jobs from now on. Those already accepted go on.
    pub fn close(&self) {
        self.is_closed.store(true, Relaxed);
    }

    #[inline]
    pub fn check_process(&self) -> Result<()> {
        self.generation.check().map_err(|error| Error::from(error).during("cannot use the cluster"))
    }

    #[inline(always)]
    pub fn is_inherited(&self) -> bool {
        self.generation.is_inherited()
    }

    #[inline]
    pub fn check_open(&self) -> Result<()> {
        self.check_process()?;
        if self.is_closed.load(Relaxed) { Err(shut_down()) } else { Ok(()) }
    }

    /// The job that this thread is running for this node.
    #[inline]
    pub fn current_job(&self) -> Option<CurrentJob> {
        CurrentJob::get().filter(|job| job.node == self.address())
    }

    /// It tells the things that a thread keeps for this node from those for another.
    #[inline(always)]
    pub fn address(&self) -> usize {
        std::ptr::from_ref(self).addr()
    }

    /// The depth of a call that this thread makes now.
    #[inline]
    pub fn depth(&self) -> u8 {
        self.current_job().map_or(0, |job| job.floor)
    }

    /// The route of a job that this thread submits now.
    #[inline(always)]
    pub fn route_from_here(&self, flags: u16, pool: Option<Selection>) -> Route {
        let (inherited, depth, parent, parent_caller) =
            self.current_job().map_or((0, 0, 0, 0), |job| {
                let inherited = if job.task.is_method { flag::FOR_ACTOR } else { job.flags };
                (inherited & flag::FOR_ACTOR, job.floor, job.call, caller_id())
            });
        let saved = if self.saver.get().is_some() { flag::SAVED } else { 0 };
        Route { flags: flags | inherited | saved, depth, parent, parent_caller, pool, stalls: 0 }
    }

    /// A thread needs a slot for each depth, one for depth zero and one to spare. The worker of a stage
    /// needs more, but has only one thread.
    pub(super) fn max_depth(&self) -> usize {
        MAX_DEPTH.min(STACK_SLOTS / self.config.threads - 2)
    }

    pub(super) fn directory(&self) -> MutexGuard<'_, Directory> {
        lock(&self.directory)
    }

    /// Reads what is known of the members. `look` must take no lock.
    pub fn members<R>(&self, look: impl FnOnce(&Members) -> R) -> R {
        look(&self.directory().members)
    }

    pub fn slot_of(&self, member: &Connection) -> WorkerSlot {
        self.members(|it| it.slot_of(&member.info))
    }

    /// The connections that have a link.
    pub fn connections(&self) -> Connections {
        self.directory().linked.clone()
    }

    /// The connection to a living member that this process has heard of.
    pub fn member(&self, id: WorkerId) -> Option<Arc<Connection>> {
        let Directory { members, routes, .. } = &mut *self.directory();
        let info = members.get(id)?;
        let new = || Connection::new(&self.local, info, self.check_route(&info).err());
        Some(routes.entry(id).or_insert_with(new).clone())
    }

    /// Like [`Self::member`], with the reason if there is none.
    pub fn find_member(&self, id: WorkerId) -> Result<Arc<Connection>> {
        self.member(id).ok_or_else(|| self.members(|it| it.why_missing(id)))
    }

    /// The connection to the member that a handle names, even if that has ended.
    pub fn connection_to(&self, info: MemberInfo) -> Arc<Connection> {
        self.directory().members.hear_of(info);
        self.member(info.id).unwrap_or_else(|| {
            let why = self.members(|it| it.cause_of_end(|ended| ended.id == info.id));
            Connection::ended(&self.local, info, why)
        })
    }

    pub fn own_connection(&self) -> Arc<Connection> {
        self.member(self.id).unwrap_or_else(|| self.connection_to(self.identity.info))
    }

    pub fn check_route(&self, to: &MemberInfo) -> Result<()> {
        let Some(name) = self.identity.topology.separates(self.identity.info.slot.0, to.slot.0)
        else {
            return Ok(());
        };
        let why = format!("the topology `{name}` gives worker {} no link to it", self.id);
        Err(Error::new(ErrorKind::Refused, why).on_worker(to.id))
    }

    /// A pool's workers, by id, and whether it can expect others.
    pub fn select(&self, selection: &Selection) -> (Vec<Arc<Connection>>, Availability) {
        if let Err(error) = self.check_process() {
            return (Vec::new(), Availability::Failed(error));
        }
        let (ids, availability) = self.members(|it| it.select(selection));
        (ids.into_iter().filter_map(|id| self.member(id)).collect(), availability)
    }

    /// Those of a pool's workers that this process can reach.
    pub fn pool_members(&self, selection: &Selection) -> Arc<PoolMembers> {
        let version = self.membership_version();
        let (mut workers, mut availability) = self.select(selection);
        let out_of_reach = workers.iter().find_map(|it| self.check_route(&it.info).err());
        workers.retain(|it| self.check_route(&it.info).is_ok());
        if let Some(error) = out_of_reach.filter(|_| workers.is_empty()) {
            availability = Availability::Failed(error);
        }
        // So that not every worker prefers the same other one.
        let own_place = workers.partition_point(|it| it.id < self.id);
        workers.rotate_left(own_place);
        let expects_more = !self.is_inherited() && self.members(|it| it.has_vacancy(selection));
        Arc::new(PoolMembers { version, workers: workers.into(), expects_more, availability })
    }

    /// Changes with the worker slots, and with the links to their workers.
    #[inline]
    pub fn membership_version(&self) -> u64 {
        self.membership_changes.count()
    }

    /// Has `waker` woken by the next change of that version, perhaps under the supervisor's lock.
    pub fn await_membership(&self, place: &mut Place, waker: &Waker) {
        lock(&self.membership_waiters).register(place, Some(waker));
    }

    pub fn stop_awaiting_membership(&self, place: &mut Place) {
        if place.is_taken() && !self.is_inherited() {
            lock(&self.membership_waiters).leave(place);
        }
    }

    pub(super) fn count_membership_change(&self) {
        self.membership_changes.add();
        let wakers = lock(&self.membership_waiters).drain();
        wakers.for_each(Waker::wake);
        self.local.wake_service_thread();
    }

    pub(super) fn queue_control(&self, control: Control) {
        let mut queue = lock(&self.control_queue);
        queue.push_back(control);
        if queue.len() == 1 {
            drop(queue);
            self.local.wake_service_thread();
        }
    }
}

thread_local! {
    /// The peer whose job this thread runs, or ran last.
    static CALLER: RefCell<Option<Arc<Peer>>> = const { RefCell::new(None) };
}

/// Says whose jobs this thread runs now, and returns whose it ran.
pub(crate) fn serve_caller(caller: Option<Arc<Peer>>) -> Option<Arc<Peer>> {
    CancelFlags::use_on_this_thread(caller.as_ref().map(|it| it.node.local.cancel_flags.clone()));
    CALLER.replace(caller)
}

pub(crate) fn calling_peer() -> Option<Arc<Peer>> {
    CALLER.try_with(|caller| caller.borrow().clone()).ok()?
}

#[inline(never)]
fn caller_id() -> u32 {
    let id = |caller: &RefCell<Option<Arc<Peer>>>| Some(caller.borrow().as_ref()?.connection.id.0);
    CALLER.try_with(id).ok().flatten().unwrap_or(0) as u32
}

//! A connection's state, its lock, and the copies of that state which can be read without the lock.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};
use std::task::Waker;
use std::time::Instant;

use ringleader_shm::doorbell::{PendingWakes, Sleepers, Urgency};
use ringleader_shm::frame::{Frame, Header, Payload, SmallBody};
use ringleader_shm::link::{Cursor, CursorPosition, Lane, Link, Port, RunningJob};
use ringleader_shm::{Lock, LockGuard, Watchers};

use super::local::Local;
use crate::base::waiters::Waiters;
use crate::base::{Error, Result, WorkerId, shut_down};
use crate::protocol::call::CallEvent;
use crate::protocol::calls::{Calls, Status};
use crate::protocol::channel::Item;
use crate::protocol::message::{Client, Response};
use crate::protocol::placement::Candidate;
use crate::protocol::{MemberInfo, ObjectId, kind};

pub(crate) type Connections = Arc<[Arc<Connection>]>;

/// Another process as this one sees it: a link, the calls made to it, and the jobs from it.
pub(crate) struct Connection {
    pub id: WorkerId,
    pub info: MemberInfo,
    pub local: Arc<Local>,
    /// Held by the one thread that is reading the control lane and acting on its frames.
    pub reader: Mutex<Reader>,
    /// How many actors this process has created there, and still has handles on.
    pub actors: AtomicUsize,
    /// Unset until there is a link.
    pub(super) port: OnceLock<Port>,
    state: Lock<State>,
    /// Changes whenever a waiter's condition may have, so that waiters can spin without the lock.
    version: AtomicU64,
    pub(super) load: AtomicUsize,
    /// How many more pool jobs of depth zero it should be sent.
    capacity: AtomicUsize,
    /// Above the depth of every job in its private queue, and zero if there is none.
    pub(super) queue_ceiling: AtomicU32,
    /// Replies to it wait for room in the ring, so none of its jobs may start.
    pub(super) is_blocked: AtomicBool,
    pub(super) has_stream_frames: AtomicBool,
    is_unresponsive: AtomicBool,
    accepts: AtomicBool,
    pub(super) is_alive: AtomicBool,
}

/// What has been taken from a connection for the driver to act on.
#[derive(Default)]
pub(crate) struct Reader {
    pub call_events: Vec<CallEvent>,
    pub events: Vec<Event>,
    /// That of the frame which [`Locked::receive`] has returned.
    pub payload: Payload,
    /// If that frame is an item of a channel: it, and those that came right behind it.
    pub items: VecDeque<Item>,
    /// Those were all that the ring held. To look again would be to chase the sender line by line.
    pub is_drained: bool,
}

/// What the driver must do, beside the events of calls.
pub(crate) enum Event {
    /// The peer has asked to be replaced.
    Retiring,
    /// The response to a retracted take, which goes back to that channel.
    PutBack(ObjectId, Result<Response>),
}

pub(super) enum RequestState {
    Waiting(Option<Waker>),
    Answered(Result<Response>),
    Retracted(ObjectId),
}

/// Copies of a channel's next items, which this process may take.
#[derive(Default)]
pub(super) struct Prefetched {
    /// That of the first.
    pub position: Option<CursorPosition>,
    pub items: VecDeque<(usize, SmallBody)>,
}

/// What has come for one subscription.
#[derive(Default)]
pub(super) struct Inbox {
    pub topic: ObjectId,
    /// Each with the marks of its message.
    pub items: VecDeque<(Payload, u64)>,
    /// How many are kept, if older ones are dropped.
    pub keep: Option<usize>,
    /// How many have been taken or, if older ones are dropped, have come; and how many the owner knows of.
    pub consumed: u64,
    pub reported: u64,
    pub credit_batch: u64,
    /// The owner may be holding newer items, and how often it has sent such ones.
    pub is_behind: bool,
    pub catch_ups: u64,
    pub dropped_here: u64,
    pub dropped_there: u64,
    pub is_ended: bool,
}

/// The peer's frames for a pipeline.
#[derive(Default)]
pub(super) struct Stream {
    pub frames: Vec<Frame>,
    /// It is woken when one needs attention.
    pub attendant: Option<Waker>,
    pub is_closed: bool,
}

/// The peer's jobs.
#[derive(Default)]
pub(super) struct Jobs {
    /// Frames taken out of the jobs lane early, to revoke one of them or to reach a deeper one.
    pub queued: VecDeque<Frame>,
    /// Those that have a record, and will start unless a revocation is found in the control lane.
    pub starting: Vec<u64>,
    /// Revocations that may have overtaken their jobs in a bridge.
    pub revoked_early: BTreeSet<u64>,
    /// The slots of the jobs whose replies wait for room in the ring.
    pub undelivered: Vec<usize>,
    /// The bytes of budgeted results that the peer is not known to have read.
    pub unread_bytes: u64,
    /// For each that streams: the weight of its unread items, and who waits for that to fall.
    pub streams: BTreeMap<u64, (u64, Option<Waker>)>,
}

pub(crate) struct State {
    pub calls: Calls,
    /// `None` before it is first used, and once the peer is dead or has broken the protocol.
    pub(super) link: Option<Link>,
    pub(super) jobs: Jobs,
    pub(super) stream: Stream,
    /// This process's requests, by their numbers.
    pub(super) requests: BTreeMap<u64, RequestState>,
    pub(super) retracted_requests: usize,
    /// For each sender of this process: its channel, and its credit there.
    pub(super) credits: BTreeMap<ObjectId, (ObjectId, u64)>,
    pub(super) prefetched: BTreeMap<ObjectId, Prefetched>,
    pub(super) subscriptions: BTreeMap<ObjectId, Inbox>,
    /// The bytes of budgeted results that have been read, and that the peer has not been told of.
    pub(super) budget_due: u64,
    /// Why new calls are refused.
    pub(super) refusal: Option<Error>,
    /// Why it is no longer alive.
    pub(super) end: Option<Error>,
    /// Why this process has had it killed.
    pub(super) kill_reason: Option<Error>,
    /// Whether the next job must wake the peer's service thread, to start its executor.
    pub(super) is_first_call: bool,
    /// Records of a peer on this host, which count once the replies before them have been read.
    pub(super) statuses: VecDeque<Status>,
    pub statuses_received: u64,
    /// How the bridge has said that the link ended.
    pub(super) fate: Option<u16>,
    pub(super) transfers_seen: u64,
    pub(super) events: Vec<Event>,
    /// The reader has taken something that it has not finished acting on.
    pub(super) is_dispatching: bool,
    /// The service thread will look at the connection by this time.
    pub(super) next_service: Option<Instant>,
    /// Who waits for room in the queue of calls.
    pub room_waiters: Waiters,
    /// Who waits for anything else about the link.
    pub link_waiters: Waiters,
    watchers: Watchers,
    /// Whether one of the watchers stands for the replies that nobody waits for.
    is_watching: bool,
}

impl Connection {
    /// One with no link yet. With a `refusal` it takes no calls.
    pub fn new(local: &Arc<Local>, info: MemberInfo, refusal: Option<Error>) -> Arc<Self> {
        let (config, accepts) = (local.config, refusal.is_none());
        let calls = Calls::new(info.id, config.threads, config.cancel_grace);
        let capacity = calls.capacity(0, config.queue_limit);
        let state = State {
            calls,
            link: None,
            jobs: Jobs::default(),
            stream: Stream::default(),
            requests: BTreeMap::new(),
            retracted_requests: 0,
            credits: BTreeMap::new(),
            prefetched: BTreeMap::new(),
            subscriptions: BTreeMap::new(),
            budget_due: 0,
            refusal,
            end: None,
            kill_reason: None,
            is_first_call: info.id == WorkerId::LEADER,
            statuses: VecDeque::new(),
            statuses_received: 0,
            fate: None,
            transfers_seen: 0,
            events: Vec::new(),
            is_dispatching: false,
            next_service: None,
            room_waiters: Waiters::default(),
            link_waiters: Waiters::default(),
            watchers: Watchers::default(),
            is_watching: false,
        };
        Arc::new(Self {
            id: info.id,
            info,
            local: local.clone(),
            // This list changes places with that of the calls, and needs the same room.
            reader: Mutex::new(Reader { call_events: Vec::with_capacity(1), ..Reader::default() }),
            actors: 0.into(),
            port: OnceLock::new(),
            state: Lock::new(state),
            version: 0.into(),
            load: 0.into(),
            capacity: capacity.into(),
            queue_ceiling: 0.into(),
            is_blocked: false.into(),
            has_stream_frames: false.into(),
            is_unresponsive: false.into(),
            accepts: accepts.into(),
            is_alive: true.into(),
        })
    }

    /// One to a member that has ended.
    pub fn ended(local: &Arc<Local>, info: MemberInfo, why: Error) -> Arc<Self> {
        let why = why.on_worker(info.id).with_unknown_outcome(false);
        let connection = Self::new(local, info, Some(why.clone()));
        connection.is_alive.store(false, Relaxed);
        connection.state.lock().end = Some(why);
        connection
    }

    /// No other connection's lock may be held, and nothing is called under it that takes one.
    #[inline(always)]
    pub fn lock(&self) -> Locked<'_> {
        self.local.generation.assert_current();
        let wakes = RingOnDrop(self, PendingWakes::default());
        Locked { connection: self, state: self.state.lock(), wakes }
    }

    /// Whether the peer is this very process.
    #[inline]
    pub fn is_self(&self) -> bool {
        self.id == self.local.id
    }

    /// Whether the peer is on another host. The other end of the link is then this host's bridge.
    #[inline]
    pub fn is_remote(&self) -> bool {
        self.info.host != self.local.host
    }

    pub fn is_alive(&self) -> bool {
        self.is_alive.load(Relaxed) && !self.local.generation.is_inherited()
    }

    /// `None` until there is a link.
    #[inline(always)]
    pub fn port(&self) -> Option<&Port> {
        self.port.get()
    }

    /// Whether the peer has its end of the link.
    pub fn is_linked(&self) -> bool {
        self.port().is_some_and(Port::is_accepted)
    }

    /// How many of this process's calls it has not answered.
    #[inline]
    pub fn load(&self) -> usize {
        self.load.load(Relaxed)
    }

    /// How many more pool jobs of this depth it should be sent.
    #[inline]
    pub fn capacity(&self, depth: u8) -> usize {
        match depth {
            0 => self.capacity.load(Relaxed),
            _ => self.lock().calls.capacity(depth, self.local.config.queue_limit),
        }
    }

    #[inline]
    pub fn version(&self) -> u64 {
        self.version.load(Relaxed)
    }

    #[inline]
    pub fn is_ready(&self, lane: Lane) -> bool {
        self.port().is_some_and(|port| port.is_ready(lane))
    }

    /// Whether a frame seems to be waiting in the control lane.
    #[inline]
    pub fn has_frames(&self) -> bool {
        self.is_ready(Lane::Control)
    }

    /// Whether the peer last waited on the CPU that this thread runs on.
    #[inline]
    pub fn shares_cpu(&self) -> bool {
        self.port().is_some_and(Port::shares_cpu)
    }

    /// What the peer is running for this process, or was when it died or its bridge last said.
    pub fn running_jobs(&self) -> Vec<RunningJob> {
        self.port().into_iter().flat_map(Port::peer_jobs).collect()
    }

    fn control_sleepers(&self) -> Option<&Sleepers> {
        Some(self.port()?.sleepers(Lane::Control))
    }
}

impl Candidate for Arc<Connection> {
    #[inline]
    fn id(&self) -> WorkerId {
        self.id
    }

    fn host(&self) -> u32 {
        self.info.host
    }

    #[inline]
    fn load(&self) -> usize {
        Connection::load(self)
    }

    #[inline]
    fn accepts(&self) -> bool {
        self.accepts.load(Relaxed)
    }

    #[inline]
    fn is_unresponsive(&self) -> bool {
        self.is_unresponsive.load(Relaxed)
    }
}

impl Client for Arc<Connection> {
    fn id(&self) -> WorkerId {
        self.id
    }

    fn is_owner(&self) -> bool {
        self.is_self()
    }

    fn is_alive(&self) -> bool {
        Connection::is_alive(self)
    }

    fn can_receive(&self) -> bool {
        self.is_alive() && (self.is_remote() || self.local.liveness.is_alive(self.info.key))
    }

    fn has_unread_frames(&self) -> bool {
        !self.is_self() && self.has_frames()
    }

    fn is_being_read(&self) -> bool {
        !self.is_self() && self.reader.try_lock().is_err()
    }

    fn open_cursor(&self) -> Option<Cursor> {
        self.port().filter(|_| !self.is_remote() && !self.is_self())?.open_cursor()
    }
}

/// A connection's lock. The peer is woken for what was sent under it once it is released.
pub(crate) struct Locked<'a> {
    pub connection: &'a Connection,
    state: LockGuard<'a, State>,
    /// Declared after the guard, and so dropped after it.
    wakes: RingOnDrop<'a>,
}

struct RingOnDrop<'a>(&'a Connection, PendingWakes);

impl Drop for RingOnDrop<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        #[cold]
        #[inline(never)]
        fn ring(connection: &Connection, wakes: PendingWakes) {
            connection.port().into_iter().for_each(|port| port.ring(wakes));
        }
        if !self.1.is_empty() {
            ring(self.0, self.1);
        }
    }
}

impl std::ops::Deref for Locked<'_> {
    type Target = State;

    #[inline(always)]
    fn deref(&self) -> &State {
        &self.state
    }
}

impl std::ops::DerefMut for Locked<'_> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut State {
        &mut self.state
    }
}

impl Drop for Locked<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.wakes.1 = self.link.as_mut().map_or(PendingWakes::default(), Link::take_wakes);
    }
}

impl Locked<'_> {
    /// That of its link. It hangs up when the peer has gone.
    pub fn socket(&self) -> Option<BorrowedFd<'_>> {
        self.link.as_ref().map(Link::as_fd)
    }

    pub fn attach(&mut self, (mut link, port): (Link, Port)) {
        if self.connection.is_remote() {
            link.lead_to(self.connection.info.host, &port);
        }
        self.connection.port.get_or_init(|| port);
        self.link = Some(link);
        self.renew_watch();
    }

    /// Sends a frame in the control lane. One for a peer that has ended is dropped.
    #[inline(always)]
    pub fn send(&mut self, header: &Header, payload: &Payload, urgency: Urgency) -> Result<()> {
        let Some(link) = &mut self.link else { return Ok(()) };
        Ok(link.send(Lane::Control, header, payload, urgency)?)
    }

    /// Sends a frame that has no payload, which cannot fail.
    pub fn signal(&mut self, lane: Lane, header: Header, urgency: Urgency) {
        if let Some(link) = &mut self.link {
            let _ = link.send(lane, &header, &Payload::default(), urgency);
        }
    }

    /// Makes sure that the peer reads what it has been sent, though it may not be waiting for it.
    pub fn notify(&mut self) {
        let header = Header { kind: kind::NOTIFY, ..Header::default() };
        self.signal(Lane::Control, header, Urgency::Urgent);
    }

    /// Whether frames wait for room in the control ring. They would be lost with this process.
    #[inline]
    pub fn has_backlog(&self) -> bool {
        self.link.as_ref().is_some_and(|link| link.has_backlog(Lane::Control))
    }

    pub fn has_link(&self) -> bool {
        self.link.is_some()
    }

    /// Why it is no longer alive.
    pub fn end(&self) -> Option<Error> {
        self.end.clone()
    }

    /// Why it takes no more calls.
    pub fn refusal(&self) -> Error {
        self.refusal.clone().unwrap_or_else(shut_down)
    }

    pub(super) fn refuse(&mut self, why: Error) {
        self.refusal = Some(why.on_worker(self.connection.id));
        self.connection.accepts.store(false, Relaxed);
        self.wake_waiters();
    }

    /// Refuses new calls with `why`, and asks the worker to exit after those that it has.
    pub fn ask_to_exit(&mut self, why: Error) {
        if self.refusal.is_none() {
            self.refuse(why);
            self.signal(
                Lane::Jobs,
                Header { kind: kind::STOP, ..Header::default() },
                Urgency::Prompt,
            );
        }
    }

    /// Says that the peer is about to be killed. The calls that it leaves will fail with `why`.
    pub fn expect_kill(&mut self, why: &Error) {
        if self.refusal.is_none() {
            self.refuse(why.clone());
        }
        self.kill_reason.get_or_insert_with(|| why.clone());
    }

    /// Whether a call is open, or is on its way from here to another place.
    pub fn has_open_calls(&self) -> bool {
        self.calls.len() > 0 || self.is_dispatching || !self.calls.events.is_empty()
    }

    /// Tells spinning waiters to look again.
    #[inline]
    pub(super) fn count_change(&self) {
        self.connection.version.store(self.connection.version() + 1, Relaxed);
    }

    pub(super) fn wake_waiters(&mut self) {
        self.count_change();
        let wakers = self.room_waiters.drain().chain(self.link_waiters.drain());
        self.calls.events.extend(wakers.map(CallEvent::Wake));
    }

    #[inline(always)]
    pub(super) fn publish_load(&mut self) {
        self.connection.load.store(self.calls.len(), Relaxed);
    }

    /// Brings the other copies up to date that pools choose a worker by.
    #[inline(always)]
    pub(super) fn publish_capacity(&mut self) {
        let (connection, calls) = (self.connection, &self.calls);
        connection.capacity.store(calls.capacity(0, connection.local.config.queue_limit), Relaxed);
        connection.is_unresponsive.store(calls.is_unresponsive(), Relaxed);
    }

    /// Follows any change of the calls or the requests.
    pub fn publish(&mut self) {
        self.publish_load();
        self.publish_capacity();
        self.count_change();
        if !self.room_waiters.is_empty() {
            // Waiters at different depths cannot take turns.
            let room = match self.calls.has_nested() {
                true => usize::MAX,
                false => self.connection.local.config.queue_limit.saturating_sub(self.calls.len()),
            };
            let State { room_waiters, calls, .. } = &mut **self;
            calls.events.extend(room_waiters.pop(room).map(CallEvent::Wake));
        }
        let must_watch = self.calls.has_unattended() || self.retracted_requests > 0;
        let sleepers = self.connection.control_sleepers();
        match (std::mem::replace(&mut self.is_watching, must_watch), must_watch) {
            (false, true) => self.add_watcher(),
            (true, false) => self.watchers.remove(sleepers),
            _ => {}
        }
        self.schedule_service();
    }

    /// Whether [`Self::publish`] has more to do than to bring copies up to date.
    #[inline(always)]
    pub(super) fn has_observers(&self) -> bool {
        self.is_watching || !self.room_waiters.is_empty()
    }

    /// Has the service thread come when the calls' next timer is due.
    pub(super) fn schedule_service(&mut self) {
        if let Some(time) = self.calls.next_time()
            && self.next_service.is_none_or(|next| time < next)
        {
            self.next_service = Some(time);
            self.connection.local.wake_service_thread();
        }
    }

    fn add_watcher(&mut self) {
        let connection = self.connection;
        self.watchers.add(connection.control_sleepers());
        if connection.has_frames() {
            connection.local.wake_service_thread();
        }
    }

    pub(super) fn renew_watch(&self) {
        self.watchers.renew(self.connection.control_sleepers());
    }
}

/// Keeps the service thread reading a peer's frames as they come.
pub(crate) struct Watch(Arc<Connection>);

impl Watch {
    /// Makes `watches` cover exactly `connections`. Returns whether that has changed them.
    pub fn cover(watches: &mut Vec<Self>, connections: &[Arc<Connection>]) -> bool {
        let watched = watches.iter().map(|watch| Arc::as_ptr(&watch.0));
        if watched.eq(connections.iter().map(Arc::as_ptr)) {
            return false;
        }
        connections.iter().for_each(|connection| connection.lock().add_watcher());
        *watches = connections.iter().cloned().map(Self).collect();
        true
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        if !self.0.local.generation.is_inherited() {
            self.0.lock().watchers.remove(self.0.control_sleepers());
        }
    }
}

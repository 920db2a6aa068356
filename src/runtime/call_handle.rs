//! The right to one job's outcome, wherever that job is now.

use std::cell::RefCell;
use std::slice;
use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};

use ringleader_shm::OptionalBox;
use ringleader_shm::frame::Payload;

use super::node::{Node, Peer};
use super::wait::Condition;
use crate::base::{Result, WorkerId};
use crate::connection::{Connection, Connections, Locked, Refusal};
use crate::protocol::Selection;
use crate::protocol::admission::Awaited;
use crate::protocol::call::{Call, Route, Stop};
use crate::protocol::calls::Calls;
use crate::protocol::completions::{CallId, Completion, Completions, Location};
use crate::task::EncodedJob;

/// How many unused completion queues a thread keeps.
const SPARE: usize = 64;
/// How long a caller waits to hear what a worker on another host is running.
const STATUS_TIMEOUT: Duration = Duration::from_secs(1);

type Twins = (Arc<Completions>, Arc<Completions>);

thread_local! {
    /// Each is there twice, for a handle and for its call. So a call needs no allocation, and one whose
    /// caller reads the reply itself changes no count of references.
    static SPARE_QUEUES: RefCell<Vec<Twins>> = const { RefCell::new(Vec::new()) };
}

#[inline(always)]
fn new_completions() -> Twins {
    let spare = SPARE_QUEUES.try_with(|spare| spare.borrow_mut().pop()).ok().flatten();
    spare.unwrap_or_else(|| {
        let new = Arc::<Completions>::default();
        (new.clone(), new)
    })
}

/// A job's error; or the worker that its value, which has been put in a payload, came from.
pub(crate) type Ended = Result<WorkerId>;

/// Dropping it discards the outcome, and leaves the job to run.
pub(crate) struct CallHandle {
    /// The worker that it was given to, or for a pool's job any member. One count of references so
    /// keeps both the node and the connection.
    home: Arc<Peer>,
    tracker: Tracker,
}

/// Follows a job from place to place.
struct Tracker {
    /// Its call where it was last known to be. `None` while it is in the pools' queue.
    call: Option<CallId>,
    /// That place, unless it is the handle's home.
    away: Option<Arc<Connection>>,
    /// `None` once the outcome has been taken.
    completions: Option<Arc<Completions>>,
    /// The version of those that has been looked at.
    seen: u64,
    /// Whether it can come back from a worker, and go to another.
    has_pool: bool,
    /// Whether the completion queue has been given a waker.
    has_waker: bool,
    /// For a task's job, the workers that it may go to from the queue.
    candidates: OptionalBox<Connections>,
}

impl Tracker {
    #[inline(always)]
    fn sent<'a>(&'a self, home: &'a Peer) -> Option<(&'a Arc<Connection>, CallId)> {
        Some((self.away.as_ref().unwrap_or(&home.connection), self.call?))
    }

    #[inline(always)]
    fn take_value(&mut self, home: &Peer, may_watch: bool, value: &mut Payload) -> Option<Ended> {
        if self.has_news() {
            return self.read_news(home, None, value);
        }
        let (connection, id) = self.sent(home)?;
        let (worker, twin) = (connection.id, connection.lock().take_value(id, may_watch, value)?);
        self.finish(Some(twin));
        home.node.after_value();
        Some(Ok(worker))
    }

    /// Whether the job has ended or moved since that was last read.
    #[inline(always)]
    fn has_news(&self) -> bool {
        self.completions.as_ref().is_some_and(|it| it.version() != self.seen)
    }

    /// Takes the outcome, or else learns where the job is now and has `waker` woken by the next news.
    fn read_news(
        &mut self,
        home: &Peer,
        waker: Option<&Waker>,
        value: &mut Payload,
    ) -> Option<Ended> {
        self.has_waker |= waker.is_some();
        loop {
            let completions = self.completions.as_ref()?;
            let version = completions.version();
            let ended = match completions.poll(waker, |it| it.pop()) {
                Some(Completion::Value { worker, value: payload, .. }) => {
                    *value = payload;
                    Some(Ok(worker))
                }
                Some(Completion::Failed { error, .. }) => Some(Err(error)),
                _ if completions.version() == self.seen => return None,
                _ => None,
            };
            if ended.is_some() {
                self.finish(None);
                return ended;
            }
            (self.away, self.call) = self.locate(home, completions.location()).unzip();
            self.seen = version;
        }
    }

    #[inline(always)]
    fn finish(&mut self, twin: Option<Arc<Completions>>) {
        if let Some(completions) = self.completions.take().filter(|it| it.reset(self.has_waker)) {
            let _ = SPARE_QUEUES.try_with(|spare| {
                let mut spare = spare.borrow_mut();
                if spare.len() < SPARE {
                    spare.push((twin.unwrap_or_else(|| completions.clone()), completions));
                }
            });
        }
    }

    fn locate(&self, home: &Peer, location: Option<Location>) -> Option<(Arc<Connection>, CallId)> {
        match location {
            None => self.sent(home).map(|(connection, id)| (connection.clone(), id)),
            Some(Location::Queued(_)) => None,
            Some(Location::Sent(worker, id)) => Some((home.node.member(worker)?, id)),
        }
    }
}

impl CallHandle {
    #[inline(always)]
    fn new(
        home: &Arc<Peer>,
        sent: Option<(&Arc<Connection>, CallId)>,
        completions: Arc<Completions>,
        route: &Route,
    ) -> Self {
        #[inline(never)]
        fn workers_of(node: &Node, pool: &Selection) -> Box<Connections> {
            Box::new(node.pool_members(pool).workers.clone())
        }
        let candidates = route.pool.as_ref().filter(|_| route.depth > 0);
        let candidates = candidates.map(|pool| workers_of(&home.node, pool)).into();
        let has_pool = route.pool.is_some();
        Self {
            home: home.clone(),
            tracker: Tracker {
                call: sent.map(|it| it.1),
                away: sent.map(|it| it.0).filter(|it| !Arc::ptr_eq(it, &home.connection)).cloned(),
                completions: Some(completions),
                seen: 0,
                has_pool,
                has_waker: false,
                candidates,
            },
        }
    }

    #[inline(always)]
    pub fn submit(
        home: &Arc<Peer>,
        to: &Arc<Connection>,
        job: &mut EncodedJob,
        route: &Route,
    ) -> Result<Self, Refusal> {
        home.node.check_job(to, job, route)?;
        // A block, because `drop` would copy the guard, and that stalls the CPU.
        let (id, completions, traced) = {
            let mut locked = to.lock();
            let id = Node::send_job(&mut locked, job, route)?;
            let (completions, twin) = new_completions();
            (id, completions, home.node.open_call(&mut locked, id, (job, route), Some((twin, 0))))
        };
        home.node.record_call(traced);
        Ok(Self::new(home, Some((to, id)), completions, route))
    }

    /// For a pool's job that no worker can be sent now.
    pub fn enqueue(home: &Arc<Peer>, job: &mut EncodedJob, route: &Route) -> Self {
        let (completions, twin) = new_completions();
        home.node.enqueue(Call::new(job, route, Some((twin, 0))));
        Self::new(home, None, completions, route)
    }

    /// Submits a job and waits for it. A handle is made only if the value does not come at once.
    #[inline(always)]
    pub fn call(
        home: &Arc<Peer>,
        to: &Arc<Connection>,
        (job, route): (&mut EncodedJob, &Route),
        value: &mut Payload,
    ) -> Result<Ended, Refusal> {
        home.node.check_job(to, job, route)?;
        let mut locked = to.lock();
        let id = Node::send_job(&mut locked, job, route)?;
        if job.options.rare.is_none() && locked.watch_for_value(id, value) {
            return Ok(Ok(to.id));
        }
        Ok(Self::open_and_wait(home, (to, locked, id), (job, route), value))
    }

    #[inline(never)]
    fn open_and_wait(
        home: &Arc<Peer>,
        (to, mut locked, id): (&Arc<Connection>, Locked<'_>, CallId),
        (job, route): (&mut EncodedJob, &Route),
        value: &mut Payload,
    ) -> Ended {
        let (completions, twin) = new_completions();
        let traced = home.node.open_call(&mut locked, id, (job, route), Some((twin, 0)));
        drop(locked);
        home.node.record_call(traced);
        job.payload.clear();
        Self::new(home, Some((to, id)), completions, route).wait_to_end(value)
    }

    #[inline(always)]
    pub fn node(&self) -> &Node {
        &self.home.node
    }

    pub fn wait_to_end(&mut self, value: &mut Payload) -> Ended {
        self.wait(None, value).expect("only a deadline ends a wait unmet")
    }

    /// Whether its outcome is still to be taken.
    pub fn is_open(&self) -> bool {
        self.tracker.completions.is_some()
    }

    /// `None` at the deadline. If the waiting task is cancelled, the job is told to stop too.
    pub fn wait(&mut self, deadline: Option<Instant>, value: &mut Payload) -> Option<Ended> {
        let (node, mut reply) = Reply::new(self, value);
        node.wait(&mut reply, deadline).unwrap_or_else(|cancelled| {
            self.give_up(true);
            Some(Err(cancelled))
        })
    }

    /// Takes the outcome if it has been read already, or is the next frame. With `may_watch`, it is
    /// given a moment to come.
    #[inline(always)]
    pub fn take_value(&mut self, may_watch: bool, value: &mut Payload) -> Option<Ended> {
        self.tracker.take_value(&self.home, may_watch, value)
    }

    /// Whether a wait would end at once.
    pub fn is_ready(&self) -> bool {
        let Some(completions) = &self.tracker.completions else { return true };
        match self.tracker.locate(&self.home, completions.location()) {
            Some((connection, _)) => self.home.node.drive(&connection),
            None => {
                self.home.node.connections().iter().for_each(|it| self.home.node.drive_if_ready(it))
            }
        }
        completions.poll(None, |ready| ready.first().map(drop)).is_some()
    }

    /// Cancels the job if it `must_not_start` and is in the pools' queue. If it is on a worker, lets
    /// `change` act on its call. A job that is on its way between them sees its completions' flags.
    fn change_call(&self, must_not_start: bool, change: impl FnOnce(&mut Calls, CallId)) {
        let (node, Some(completions)) = (&self.home.node, &self.tracker.completions) else {
            return;
        };
        let location = self.tracker.has_pool.then(|| {
            node.with_effects(|effects| {
                let (mut state, location) = (node.scheduler(), completions.location());
                if let (Some(Location::Queued(key)), true) = (location, must_not_start) {
                    state.queue.cancel(key);
                    node.settle_queue(&mut state, effects);
                }
                location
            })
        });
        let Some((connection, id)) = self.tracker.locate(&self.home, location.flatten()) else {
            return;
        };
        // A job that has ended keeps its result.
        node.drive_if_ready(&connection);
        let mut locked = connection.lock();
        if locked.calls.is_for(id, completions) {
            change(&mut locked.calls, id);
            drop(locked);
            node.drive(&connection);
        }
    }

    pub fn cancel(&self) {
        self.tracker.completions.iter().for_each(|it| it.cancel());
        self.change_call(true, |calls, id| _ = calls.stop(id, Stop::Cancel, Instant::now()));
    }

    /// Cancels the job unless it has started.
    pub fn withdraw(&self) {
        self.tracker.completions.iter().for_each(|it| it.cancel());
        self.change_call(true, |calls, id| calls.withdraw(id, Instant::now()));
        self.sent_with_fresh_records();
    }

    /// Whether it has started for certain, and so can no longer be withdrawn.
    pub fn is_running(&self) -> bool {
        self.sent_with_fresh_records().is_some_and(|(connection, id)| {
            connection.running_jobs().iter().any(|job| job.call == id.0 && job.is_confirmed)
        })
    }

    /// Where the job is, if it is on a worker.
    fn sent_with_fresh_records(&self) -> Option<(Arc<Connection>, CallId)> {
        let location = self.tracker.completions.as_ref()?.location();
        let (connection, id) = self.tracker.locate(&self.home, location)?;
        if connection.is_remote() {
            let deadline = Instant::now() + STATUS_TIMEOUT;
            self.home.node.wait_until_delivered(&connection, Some(deadline));
        }
        Some((connection, id))
    }

    /// Tells a streaming job that items of this weight have been read.
    pub(super) fn report_read(&self, weight: u64) {
        let location = self.tracker.completions.as_ref().map(|it| it.location());
        if let Some((connection, id)) = location.and_then(|it| self.tracker.locate(&self.home, it))
        {
            connection.lock().report_read(id, weight);
        }
    }

    #[cold]
    pub(super) fn give_up(&mut self, stops_job: bool) {
        let Some(completions) =
            self.tracker.completions.as_ref().filter(|_| !self.home.node.is_inherited())
        else {
            return;
        };
        if stops_job {
            completions.cancel();
        }
        completions.abandon();
        self.change_call(stops_job, |calls, id| match stops_job {
            true => calls.orphan(id, Instant::now()),
            false => calls.leave_unattended(id),
        });
        self.tracker.completions = None;
    }
}

impl Drop for CallHandle {
    #[inline(always)]
    fn drop(&mut self) {
        if self.tracker.completions.is_some() {
            self.give_up(false);
        }
    }
}

/// The outcome of one job. Its value is put in a payload that the waiter supplies.
pub(crate) struct Reply<'a> {
    home: &'a Peer,
    tracker: &'a mut Tracker,
    value: &'a mut Payload,
    awaited: Awaited,
}

impl<'a> Reply<'a> {
    #[inline]
    pub fn new(call: &'a mut CallHandle, value: &'a mut Payload) -> (&'a Node, Self) {
        (
            &call.home.node,
            Self { home: &call.home, tracker: &mut call.tracker, value, awaited: Awaited::Calls },
        )
    }

    /// For a job whose result is a reference.
    pub fn awaiting(self, awaited: Awaited) -> Self {
        Self { awaited, ..self }
    }
}

impl Condition for Reply<'_> {
    type Output = Ended;

    /// A queued job has no worker to watch: the service thread moves the queue.
    #[inline]
    fn connections(&self) -> &[Arc<Connection>] {
        match (self.tracker.sent(self.home), self.tracker.candidates.as_deref()) {
            (Some((connection, _)), _) => slice::from_ref(connection),
            (None, candidates) => candidates.map_or(&[], |it| it),
        }
    }

    #[inline]
    fn poll(&mut self, node: &Node, waker: Option<&Waker>) -> Option<Ended> {
        if !self.tracker.has_news() && self.connections().iter().any(|it| it.has_frames()) {
            if let Some(ended) = self.tracker.take_value(self.home, false, self.value) {
                return Some(ended);
            }
            self.connections().iter().for_each(|it| node.drive_if_ready(it));
        }
        let must_look = self.tracker.has_news() || waker.is_some();
        must_look.then(|| self.tracker.read_news(self.home, waker, self.value))?
    }

    #[inline]
    fn has_changed(&self, _: &Node) -> bool {
        self.connections().iter().any(|it| it.has_frames()) || self.tracker.has_news()
    }

    fn is_next(&self) -> bool {
        self.tracker.sent(self.home).is_some_and(|(it, _)| it.load() <= it.local.config.threads)
    }

    fn awaited(&self) -> Awaited {
        self.awaited.clone()
    }
}

impl Peer {
    /// Cancels what the peer is running for this process, and returns how many jobs that is.
    pub fn interrupt(&self) -> usize {
        let Self { node, connection } = self;
        if node.is_inherited() {
            return 0;
        }
        node.command(super::node::Command::Interrupted(connection.id));
        if connection.is_remote() && connection.load() > 0 {
            node.wait_until_delivered(connection, Some(Instant::now() + STATUS_TIMEOUT));
        }
        let running = connection.running_jobs();
        node.drive(connection);
        let mut locked = connection.lock();
        let stop = |call| locked.calls.stop(CallId(call), Stop::Cancel, Instant::now());
        let count =
            running.iter().map(|it| it.call).map(stop).filter(|&is_stopped| is_stopped).count();
        drop(locked);
        node.drive(connection);
        count
    }
}

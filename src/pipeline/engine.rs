//! A running pipeline, behind one lock. Whichever thread uses it moves it on; the service thread
//! does so for deaths, timeouts and items that are held up.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::task::{Wake, Waker};
use std::time::{Duration, Instant};

use ringleader_shm::doorbell::Urgency;
use ringleader_shm::frame::Payload;
use ringleader_shm::lock;

use super::coordinator::Coordinator;
use super::layout::Layout;
use crate::base::figures::PipelineStatus;
use crate::base::waiters::Place;
use crate::base::{Error, ErrorKind, Result};
use crate::protocol::completions::{Completion, Completions, Outcome};
use crate::protocol::inbox::Inbox;
use crate::protocol::message::Message;
use crate::protocol::{ObjectId, opcode};
use crate::runtime::{InboxWait, Node, Timer};
use crate::supervisor::Supervisor;

/// How often an accepted item that has not entered the first stage is tried, in case no thread is
/// waiting on the pipeline.
const LAUNCH_CHECK: Duration = Duration::from_millis(4);

pub(super) struct Engine {
    me: Weak<Self>,
    supervisor: Arc<Supervisor>,
    id: ObjectId,
    inbox: Arc<Inbox>,
    /// How many items may wait, if the oldest are dropped.
    live_queue: Option<usize>,
    must_reassign: AtomicBool,
    /// In a forked child the results are one error, and then end.
    has_refused_fork: AtomicBool,
    /// Where the ends of the workers' assignments arrive.
    assignments: Arc<Completions>,
    state: Mutex<State>,
}

struct State {
    coordinator: Coordinator,
    /// Why it takes no more items.
    refusal: Option<Error>,
    time_check: Option<Timer>,
    launch_check: Option<Timer>,
    /// Its place among those who wait for the membership to change.
    place: Place,
}

/// An answer; or what to wait for before asking again.
pub(super) type Attempt<T> = std::result::Result<T, InboxWait>;

impl Engine {
    pub fn start(
        supervisor: Arc<Supervisor>,
        mut layout: Layout,
        live_queue: Option<usize>,
    ) -> Result<Arc<Self>> {
        layout.start_workers(&supervisor)?;
        let node = supervisor.node.clone();
        let id = ObjectId(node.new_number());
        let state = State {
            coordinator: Coordinator::new(&node, id, layout),
            refusal: None,
            time_check: None,
            launch_check: None,
            place: Place::default(),
        };
        let inbox = node.open_inbox(id)?;
        let engine = Arc::new_cyclic(|me| Self {
            me: me.clone(),
            supervisor,
            id,
            inbox,
            live_queue,
            must_reassign: true.into(),
            has_refused_fork: false.into(),
            assignments: Arc::default(),
            state: Mutex::new(state),
        });
        let refusal = engine.settle().refusal.clone();
        refusal.map_or(Ok(engine), Err)
    }

    pub fn node(&self) -> &Node {
        &self.supervisor.node
    }

    /// Brings the state up to date.
    fn settle(&self) -> MutexGuard<'_, State> {
        let mut state = lock(&self.state);
        self.settle_in(&mut state);
        state
    }

    fn settle_in(&self, state: &mut State) {
        if state.coordinator.ended.is_none() {
            let moved = self.move_on(state);
            self.conclude(state, moved);
        }
    }

    /// Returns whether anything has changed that a waiter could care about.
    fn move_on(&self, State { coordinator, time_check, place, .. }: &mut State) -> Result<bool> {
        let must_reassign =
            self.must_reassign.load(Relaxed) && self.must_reassign.swap(false, Relaxed);
        // First, so that no change from here on is missed.
        let given_up = must_reassign.then(|| self.watch_workers(place)).flatten();
        let by_id = coordinator.workers.by_id.len();
        let has_news = coordinator.catch_up(&self.inbox)?;
        if must_reassign || coordinator.workers.by_id.len() < by_id {
            // A replacement may have a shorter timeout than any that was being watched.
            *time_check = None;
            coordinator.reassign(&self.assignments)?;
        }
        given_up.map_or_else(|| coordinator.launch(), Err)?;
        Ok(has_news || must_reassign)
    }

    /// Has the next change of the workers wake it. Returns why one that is alive has left its stage.
    fn watch_workers(&self, place: &mut Place) -> Option<Error> {
        let (waker, mut given_up) = (Waker::from(Arc::new(WorkersChanged(self.me.clone()))), None);
        self.node().await_membership(place, &waker);
        self.assignments.poll(Some(&waker), |ended| {
            given_up = ended.drain(..).find_map(|it| match it {
                Completion::Failed { error, .. } if !error.ended_worker() => Some(error),
                _ => None,
            });
            None::<()>
        });
        given_up
    }

    /// Follows every change.
    fn conclude(&self, state: &mut State, has_changed: Result<bool>) {
        if let Err(error) = &has_changed {
            state.coordinator.abort(error);
            state.refusal = Some(error.clone());
        }
        let is_over = state.refusal.is_some()
            && state.coordinator.is_empty()
            && state.coordinator.ended.is_none();
        if is_over {
            self.node().stop_awaiting_membership(&mut state.place);
            (state.time_check, state.launch_check) = (None, None);
            self.dismiss_workers(&mut state.coordinator);
        } else if !state.coordinator.is_empty() {
            self.set_timers(state);
        }
        if is_over || has_changed.unwrap_or(true) {
            self.inbox.notify();
        }
    }

    fn set_timers(&self, state: &mut State) {
        if state.time_check.is_none() {
            let time =
                state.coordinator.workers.check_times(self.node(), &state.coordinator.layout);
            state.time_check = time.map(|time| self.settle_at(time, |it| it.time_check = None));
        }
        if state.launch_check.is_none() && state.coordinator.is_held_up() {
            state.launch_check =
                Some(self.settle_at(Instant::now() + LAUNCH_CHECK, |it| it.launch_check = None));
        }
    }

    fn settle_at(&self, time: Instant, first: fn(&mut State)) -> Timer {
        let me = self.me.clone();
        self.node().schedule(time, move |_| {
            if let Some(engine) = me.upgrade() {
                let mut state = lock(&engine.state);
                first(&mut state);
                engine.settle_in(&mut state);
            }
        })
    }

    fn dismiss_workers(&self, coordinator: &mut Coordinator) {
        coordinator.ended = Some(Instant::now());
        coordinator.workers.cancel_items();
        for worker in coordinator.workers.by_id.values() {
            let finish = Message { object: self.id, opcode: opcode::FINISH, number: 0 };
            let _ =
                self.node().tell(&worker.peer, finish, &mut Payload::default(), Urgency::Urgent);
        }
        self.node().remove_object(self.id);
        self.inbox.close();
        self.supervisor.abolish(
            &coordinator.layout.stages.iter().flat_map(|it| it.slots.clone()).collect::<Vec<_>>(),
        );
    }

    fn news(&self, state: &State, wants_room: bool) -> InboxWait {
        let (node, peers) = (self.node(), state.coordinator.peers_to_watch(wants_room));
        InboxWait::new(node, &self.inbox, peers, node.membership_version())
    }

    /// Whether an item may be sent now.
    pub fn room(&self) -> Attempt<Result<()>> {
        if let Err(error) = self.node().check_process() {
            return Ok(Err(error));
        }
        let mut state = lock(&self.state);
        if !state.coordinator.has_room() {
            self.settle_in(&mut state);
        }
        match &state.refusal {
            Some(error) => Ok(Err(error.clone())),
            None if self.live_queue.is_some() || state.coordinator.has_room() => Ok(Ok(())),
            None => Err(self.news(&state, true)),
        }
    }

    pub fn is_live(&self) -> bool {
        self.live_queue.is_some()
    }

    /// Whether it had room when it was last moved on, and was open.
    pub fn has_room(&self) -> bool {
        let state = lock(&self.state);
        state.refusal.is_none() && state.coordinator.has_room()
    }

    /// Takes an item, whether or not there is room.
    pub fn accept(&self, item: Payload) -> Result<()> {
        let mut state = lock(&self.state);
        state.refusal.clone().map_or(Ok(()), Err)?;
        let accepted = state.coordinator.accept(item, self.live_queue.unwrap_or(usize::MAX));
        if accepted.is_ok() && state.coordinator.is_held_up() {
            self.settle_in(&mut state);
        }
        // Whoever waits for a result must now also watch for room in the first step.
        let is_held_up = state.coordinator.is_held_up();
        self.conclude(&mut state, accepted.map(|()| is_held_up));
        Ok(())
    }

    /// The next result with the number of its item, or `None` at the end.
    pub fn result(&self, wants_room: bool) -> Attempt<Option<(u64, Outcome)>> {
        if let Err(error) = self.node().check_process() {
            let is_first = !self.has_refused_fork.swap(true, Relaxed);
            return Ok(is_first.then_some((0, Err(error))));
        }
        let mut state = lock(&self.state);
        let mut result = state.coordinator.journal.sink.pop();
        if result.is_none() && (self.inbox.has_messages() || state.coordinator.has_frames()) {
            self.settle_in(&mut state);
            result = state.coordinator.journal.sink.pop();
        }
        if result.is_some() && state.coordinator.ended.is_none() {
            let launched = state.coordinator.launch();
            self.conclude(&mut state, launched.map(|()| true));
        }
        let is_met = result.is_some() || state.coordinator.ended.is_some();
        if is_met { Ok(result) } else { Err(self.news(&state, wants_room)) }
    }

    pub fn close(&self) {
        if self.node().is_inherited() {
            return;
        }
        let mut state = lock(&self.state);
        state.refusal.get_or_insert_with(closed);
        self.conclude(&mut state, Ok(true));
    }

    /// Ends it now, whatever it holds.
    pub fn abandon(&self) {
        if !self.node().is_inherited() {
            self.conclude(&mut lock(&self.state), Err(closed()));
        }
    }

    pub fn status(&self) -> PipelineStatus {
        self.node().generation.assert_current();
        self.settle().coordinator.status()
    }
}

fn closed() -> Error {
    Error::new(ErrorKind::Closed, "the pipeline is closed")
}

struct WorkersChanged(Weak<Engine>);

/// It may be woken under the supervisor's lock, so it leaves the work to the service thread.
impl Wake for WorkersChanged {
    fn wake(self: Arc<Self>) {
        if let Some(engine) = self.0.upgrade() {
            engine.must_reassign.store(true, Relaxed);
            engine.settle_at(Instant::now(), |_| {}).detach();
        }
    }
}

/// The pipelines of one cluster.
#[derive(Default)]
pub(crate) struct Pipelines(Mutex<Vec<Weak<Engine>>>);

impl Pipelines {
    pub(super) fn add(&self, engine: &Arc<Engine>) {
        let mut engines = lock(&self.0);
        engines.retain(|it| it.strong_count() > 0);
        engines.push(Arc::downgrade(engine));
    }

    fn all(&self) -> Vec<Arc<Engine>> {
        lock(&self.0).iter().filter_map(Weak::upgrade).collect()
    }

    /// Those that have not ended.
    pub fn statuses(&self) -> Vec<PipelineStatus> {
        let status = |engine: &Arc<Engine>| {
            Some(engine.settle())
                .filter(|it| it.coordinator.ended.is_none())
                .map(|it| it.coordinator.status())
        };
        self.all().iter().filter_map(status).collect()
    }

    /// The cluster is shutting down. Returns whether they have finished what they had accepted.
    pub fn wind_down(&self) -> bool {
        let is_busy = |engine: &&Arc<Engine>| {
            // Nobody may be taking results.
            lock(&engine.state).coordinator.window = usize::MAX;
            engine.close();
            engine.settle().coordinator.ended.is_none()
        };
        self.all().iter().filter(is_busy).count() == 0
    }
}

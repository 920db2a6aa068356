//! A running pipeline, behind one lock. Whichever thread uses it moves it on; the service thread
//! does so for deaths, timeouts and items that are held up.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, Weak};
use std::time::{Duration, Instant};

use ringleader_shm::doorbell::Urgency;
use ringleader_shm::frame::Payload;
use ringleader_shm::lock;

use super::flow::Flow;
use super::layout::Layout;
use crate::figures::PipelineStatus;
use crate::node::{Condition, Follower, Message, Node, Outcome, Reminder};
use crate::protocol::{ObjectId, verb};
use crate::stage::Mailbox;
use crate::supervision::{Lodger, Supervisor};
use crate::{Error, ErrorKind, Result};

/// How often an accepted item that has not entered the first stage is tried, in case no thread is
/// waiting on the pipeline.
const LAUNCH_CHECK: Duration = Duration::from_millis(4);

pub(super) struct Engine {
    me: Weak<Self>,
    supervisor: Arc<Supervisor>,
    id: ObjectId,
    mailbox: Arc<Mailbox>,
    /// How many items may wait, if the oldest are dropped.
    live_queue: Option<usize>,
    must_restaff: AtomicBool,
    /// In a forked child the results are one error, and then end.
    has_refused_fork: AtomicBool,
    /// Why a worker that is still alive has given up its stage.
    resignation: OnceLock<Error>,
    state: Mutex<State>,
}

struct State {
    flow: Flow,
    /// Why it takes no more items.
    refusal: Option<Error>,
    time_check: Reminder,
    launch_check: Reminder,
}

/// An answer; or what to wait for before asking again.
pub(super) type Attempt<T, C> = std::result::Result<T, C>;

impl Engine {
    pub fn start(
        supervisor: Arc<Supervisor>,
        mut layout: Layout,
        live_queue: Option<usize>,
    ) -> Result<Arc<Self>> {
        layout.hire(&supervisor)?;
        let node = supervisor.node.clone();
        let id = ObjectId(node.new_number());
        let state = State {
            flow: Flow::new(&node, id, layout),
            refusal: None,
            time_check: Reminder::default(),
            launch_check: Reminder::default(),
        };
        let engine = Arc::new_cyclic(|me| Self {
            me: me.clone(),
            supervisor,
            id,
            mailbox: Arc::default(),
            live_queue,
            must_restaff: true.into(),
            has_refused_fork: false.into(),
            resignation: OnceLock::new(),
            state: Mutex::new(state),
        });
        node.add_object(id, engine.mailbox.clone());
        node.add_follower(engine.me.clone());
        engine.supervisor.add_lodger(engine.me.clone());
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
        if state.flow.ended.is_none() {
            let moved = self.move_on(state);
            self.conclude(state, moved);
        }
    }

    /// Returns whether anything has changed that a waiter could care about.
    fn move_on(&self, State { flow, time_check, .. }: &mut State) -> Result<bool> {
        let must_restaff =
            self.must_restaff.load(Relaxed) && self.must_restaff.swap(false, Relaxed);
        let hands = flow.crew.hands.len();
        let has_news = flow.catch_up(&self.mailbox)?;
        if must_restaff || flow.crew.hands.len() < hands {
            // A replacement may have a shorter timeout than any that was being watched.
            *time_check = Reminder::default();
            let me = self.me.clone();
            flow.restaff(move |outcome| {
                me.upgrade().into_iter().for_each(|it| it.assignment_ended(&outcome))
            })?;
        }
        self.resignation.get().cloned().map_or_else(|| flow.launch(), Err)?;
        Ok(has_news || must_restaff)
    }

    /// Follows every change.
    fn conclude(&self, state: &mut State, has_changed: Result<bool>) {
        if let Err(error) = &has_changed {
            state.flow.abort(error);
            state.refusal = Some(error.clone());
        }
        let is_over =
            state.refusal.is_some() && state.flow.is_empty() && state.flow.ended.is_none();
        if is_over {
            self.dismiss_crew(&mut state.flow);
        } else if !state.flow.is_empty() {
            self.set_timers(state);
        }
        if is_over || has_changed.unwrap_or(true) {
            self.mailbox.stir();
        }
    }

    fn set_timers(&self, state: &mut State) {
        if !state.time_check.is_set() {
            let time = state.flow.crew.check_times(&state.flow.layout);
            time.into_iter().for_each(|time| self.settle_at(time, |it| &mut it.time_check, state));
        }
        if !state.launch_check.is_set() && state.flow.is_held_up() {
            self.settle_at(Instant::now() + LAUNCH_CHECK, |it| &mut it.launch_check, state);
        }
    }

    fn settle_at(
        &self,
        time: Instant,
        reminder: fn(&mut State) -> &mut Reminder,
        state: &mut State,
    ) {
        reminder(state).needs(time);
        let me = self.me.clone();
        self.node().schedule(time, move || {
            if let Some(engine) =
                me.upgrade().filter(|it| reminder(&mut lock(&it.state)).fired(time))
            {
                drop(engine.settle());
            }
        });
    }

    fn dismiss_crew(&self, flow: &mut Flow) {
        flow.ended = Some(Instant::now());
        flow.crew.cancel_items();
        for hand in flow.crew.hands.values() {
            let finish = Message { object: self.id, verb: verb::FINISH, number: 0 };
            let _ = hand.peer.tell(finish, &mut Payload::default(), Urgency::Urgent);
        }
        self.node().remove_object(self.id);
        self.mailbox.close();
        self.supervisor.abolish(
            &flow.layout.stages.iter().flat_map(|it| it.posts.clone()).collect::<Vec<_>>(),
        );
    }

    fn assignment_ended(&self, outcome: &Outcome) {
        if let Err(error) = outcome
            && !error.ended_worker()
        {
            self.resignation.get_or_init(|| error.clone());
        }
        self.posts_changed();
    }

    fn news(&self, state: &State, wants_room: bool) -> impl Condition<Output = ()> + Send + use<> {
        self.mailbox.news(state.flow.peers_to_watch(wants_room), self.mailbox.changes())
    }

    /// Whether an item may be sent now.
    pub fn room(&self) -> Attempt<Result<()>, impl Condition<Output = ()> + Send + use<>> {
        if let Err(error) = self.node().check_process() {
            return Ok(Err(error));
        }
        let mut state = lock(&self.state);
        if !state.flow.has_room() {
            self.settle_in(&mut state);
        }
        match &state.refusal {
            Some(error) => Ok(Err(error.clone())),
            None if self.live_queue.is_some() || state.flow.has_room() => Ok(Ok(())),
            None => Err(self.news(&state, true)),
        }
    }

    pub fn is_live(&self) -> bool {
        self.live_queue.is_some()
    }

    /// Whether it had room when it was last moved on, and was open.
    pub fn has_room(&self) -> bool {
        let state = lock(&self.state);
        state.refusal.is_none() && state.flow.has_room()
    }

    /// Takes an item, whether or not there is room.
    pub fn accept(&self, item: Payload) -> Result<()> {
        let mut state = lock(&self.state);
        state.refusal.clone().map_or(Ok(()), Err)?;
        let accepted = state.flow.accept(item, self.live_queue.unwrap_or(usize::MAX));
        if accepted.is_ok() && state.flow.is_held_up() {
            self.settle_in(&mut state);
        }
        // Whoever waits for a result must now also watch for room in the first step.
        let is_held_up = state.flow.is_held_up();
        self.conclude(&mut state, accepted.map(|()| is_held_up));
        Ok(())
    }

    /// The next result with the number of its item, or `None` at the end.
    pub fn result(
        &self,
        wants_room: bool,
    ) -> Attempt<Option<(u64, Outcome)>, impl Condition<Output = ()> + Send + use<>> {
        if let Err(error) = self.node().check_process() {
            let is_first = !self.has_refused_fork.swap(true, Relaxed);
            return Ok(is_first.then_some((0, Err(error))));
        }
        let mut state = lock(&self.state);
        let mut result = state.flow.journal.sink.pop();
        if result.is_none() && (self.mailbox.has_letters() || state.flow.has_mail()) {
            self.settle_in(&mut state);
            result = state.flow.journal.sink.pop();
        }
        if result.is_some() && state.flow.ended.is_none() {
            let launched = state.flow.launch();
            self.conclude(&mut state, launched.map(|()| true));
        }
        let is_met = result.is_some() || state.flow.ended.is_some();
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
        self.settle().flow.status()
    }
}

fn closed() -> Error {
    Error::new(ErrorKind::Closed, "the pipeline is closed")
}

impl Follower for Engine {
    fn posts_changed(&self) {
        self.must_restaff.store(true, Relaxed);
        let me = self.me.clone();
        self.node().soon(move || me.upgrade().into_iter().for_each(|engine| drop(engine.settle())));
    }
}

impl Lodger for Engine {
    fn status(&self) -> Option<PipelineStatus> {
        Some(self.settle()).filter(|it| it.flow.ended.is_none()).map(|it| it.flow.status())
    }

    fn wind_down(&self) -> bool {
        // Nobody may be taking results.
        lock(&self.state).flow.window = usize::MAX;
        self.close();
        self.settle().flow.ended.is_some()
    }
}

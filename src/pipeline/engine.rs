//! A running graph, behind one lock. Whichever thread uses it moves it on; the service thread does so
//! for deaths, timeouts, and frames that ask for attention.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, Weak};
use std::task::{Wake, Waker};
use std::time::{Duration, Instant};

use ringleader_shm::frame::Payload;
use ringleader_shm::{Lock, LockGuard};

use super::closing::Phase;
use super::coordinator::Coordinator;
use super::layout::{Kind, Layout};
use super::ports::Arrival;
use super::stage::assignment::Mode;
use super::stage::frames::LOOK_EVERY;
use super::status;
use crate::base::figures::PipelineStatus;
use crate::base::waiters::Place;
use crate::base::{Error, ErrorKind, Result, WorkerId};
use crate::connection::Connections;
use crate::protocol::completions::{Completion, Outcome};
use crate::runtime::{Node, Signal, StreamWait, Timer};
use crate::supervisor::Supervisor;
use crate::task::EncodedJob;
use crate::task::keys::KeyFunction;

/// How often an accepted item that has not entered its first stage is tried, in case no thread is
/// waiting on the graph.
const LAUNCH_CHECK: Duration = Duration::from_millis(4);
/// A thread that has read so many frames since its last wait sleeps until several more have come.
const STREAK: usize = 128;

pub(super) struct Engine {
    me: Weak<Self>,
    supervisor: Arc<Supervisor>,
    must_reassign: AtomicBool,
    /// The service thread is about to move it on.
    is_scheduled: AtomicBool,
    /// In a forked child the results are one error, and then end.
    has_refused_fork: AtomicBool,
    signal: Arc<Signal>,
    state: Lock<State>,
}

struct State {
    coordinator: Coordinator,
    /// Why it has ended before its items have.
    failure: Option<Error>,
    time_check: Option<Timer>,
    /// Nothing that has a time limit has begun since there was last none to watch.
    are_times_checked: bool,
    launch_check: Option<Timer>,
    next_look: Option<Timer>,
    /// Its place among those who wait for the membership to change.
    place: Place,
}

/// An answer; or what to wait for before asking again.
pub(super) type Attempt<T> = std::result::Result<T, Box<StreamWait>>;

fn closed() -> Error {
    Error::new(ErrorKind::Closed, "the pipeline is closed")
}

impl Engine {
    pub fn start(supervisor: Arc<Supervisor>, layout: Layout) -> Result<Arc<Self>> {
        let engine = Arc::new_cyclic(|me: &Weak<Self>| {
            let attendant =
                Waker::from(Arc::new(Attendant { engine: me.clone(), is_for_workers: false }));
            let state = State {
                coordinator: Coordinator::new(&supervisor.node, layout, attendant),
                failure: None,
                time_check: None,
                are_times_checked: false,
                launch_check: None,
                next_look: None,
                place: Place::default(),
            };
            Self {
                me: me.clone(),
                supervisor,
                must_reassign: true.into(),
                is_scheduled: false.into(),
                has_refused_fork: false.into(),
                signal: Arc::default(),
                state: Lock::new(state),
            }
        });
        engine.settle().failure.clone().map_or(Ok(()), Err)?;
        Ok(engine)
    }

    pub fn node(&self) -> &Node {
        &self.supervisor.node
    }

    /// Reads its layout.
    pub fn look<R>(&self, look: impl FnOnce(&Layout) -> R) -> Result<R> {
        self.node().check_process().map(|()| look(&self.state.lock().coordinator.journal.layout))
    }

    /// The closures whose keys an input must give with each item.
    pub fn key_functions(&self, input: usize) -> Result<Vec<KeyFunction>> {
        self.state.lock().coordinator.journal.port(input).router.key_functions()
    }

    /// Brings the state up to date.
    fn settle(&self) -> LockGuard<'_, State> {
        let mut state = self.state.lock();
        self.settle_in(&mut state);
        state
    }

    #[inline(never)]
    fn settle_in(&self, state: &mut State) {
        if state.coordinator.times.ended.is_none() {
            let moved = self.move_on(state);
            self.conclude(state, moved);
        }
    }

    /// Returns whether anything has changed that a waiter could care about.
    fn move_on(&self, state: &mut State) -> Result<bool> {
        let must_reassign =
            self.must_reassign.load(Relaxed) && self.must_reassign.swap(false, Relaxed);
        // First, so that no change from here on is missed.
        let given_up = must_reassign.then(|| self.watch_workers(state)).flatten();
        let (has_news, has_left) = state.coordinator.catch_up()?;
        // What has come out by now stays good, whatever goes wrong next.
        state.coordinator.flush(false)?;
        given_up.map_or(Ok(()), Err)?;
        if must_reassign || has_left {
            state.time_check = None;
            state.coordinator.reassign()?;
            state.coordinator.flush(false)?;
        }
        if has_news || must_reassign {
            state.are_times_checked = false;
            state.coordinator.answer();
        }
        if state.coordinator.has_stale_lanes {
            state.coordinator.look_for_stale_lanes();
        }
        Ok(has_news || must_reassign)
    }

    /// Has the next change of the workers wake it. Returns why one that is alive has left its stage.
    fn watch_workers(&self, state: &mut State) -> Option<Error> {
        let waker =
            Waker::from(Arc::new(Attendant { engine: self.me.clone(), is_for_workers: true }));
        let mut given_up = None;
        self.node().await_membership(&mut state.place, &waker);
        state.coordinator.workers.ends.poll(Some(&waker), |ended| {
            given_up = ended.drain(..).find_map(|it| match it {
                Completion::Failed { error, .. } if !error.ended_worker() => {
                    Some(error.origin().clone())
                }
                _ => None,
            });
            None::<()>
        });
        given_up
    }

    /// Follows every change of a graph that has not ended.
    #[inline(never)]
    fn conclude(&self, state: &mut State, has_changed: Result<bool>) {
        let has_changed = match has_changed {
            Ok(has_changed) if !state.coordinator.is_closing => has_changed,
            other => self.conclude_closing(state, other),
        };
        if state.coordinator.times.ended.is_none() {
            self.set_timers(state);
        }
        if has_changed {
            self.signal.notify();
        }
    }

    #[inline(never)]
    fn conclude_closing(&self, state: &mut State, has_changed: Result<bool>) -> bool {
        let coordinator = &mut state.coordinator;
        match has_changed.and_then(|it| Ok((it, coordinator.pass_on_the_end()?))) {
            Ok((has_changed, false)) => return has_changed,
            Ok(_) if coordinator.phases.iter().any(|&it| it != Phase::Done) => {
                state.are_times_checked = false;
                state.time_check = None;
                return true;
            }
            Ok(_) => {}
            Err(error) => {
                coordinator
                    .journal
                    .abort(&error, |vertex| coordinator.phases[vertex] == Phase::Done);
                coordinator.phases.fill(Phase::Done);
                state.failure = Some(error);
            }
        }
        self.node().stop_awaiting_membership(&mut state.place);
        (state.time_check, state.launch_check, state.next_look) = (None, None, None);
        coordinator.times.ended = Some(Instant::now());
        coordinator.answer();
        coordinator.journal.recoveries.fill_with(Default::default);
        coordinator.workers.dismiss(self.node());
        let slots = coordinator.journal.layout.instances.iter().map(|it| it.slot);
        self.supervisor.abolish(&slots.filter(|it| it.0 != WorkerId::LEADER).collect::<Vec<_>>());
        true
    }

    #[inline(always)]
    fn set_timers(&self, state: &mut State) {
        let coordinator = &mut state.coordinator;
        if state.time_check.is_none() && !state.are_times_checked {
            let time = coordinator.check_times();
            state.time_check = time.map(|time| self.settle_at(time, |it| it.time_check = None));
            // Each new item may need a check, unless there is none for any.
            state.are_times_checked =
                time.is_none() && coordinator.journal.layout.shortest_timeout.is_none();
        }
        if state.launch_check.is_none() && coordinator.journal.is_held_up() {
            state.launch_check =
                Some(self.settle_at(Instant::now() + LAUNCH_CHECK, |it| it.launch_check = None));
        }
        // A worker that does not know yet that its receiver is replaced wakes nobody either.
        if state.next_look.is_none()
            && (std::mem::take(&mut coordinator.has_recent_news) || coordinator.has_stale_lanes)
        {
            state.next_look =
                Some(self.settle_at(Instant::now() + LOOK_EVERY, |it| it.next_look = None));
        }
    }

    #[cold]
    fn settle_at(&self, time: Instant, first: fn(&mut State)) -> Timer {
        let me = self.me.clone();
        self.node().schedule(time, move |_| {
            if let Some(engine) = me.upgrade() {
                let mut state = engine.state.lock();
                // Acquire: [attention]
                engine.is_scheduled.swap(false, Acquire);
                first(&mut state);
                engine.settle_in(&mut state);
            }
        })
    }

    /// What a thread must wait for that reads the rings of `connections`.
    #[inline(never)]
    fn news(&self, state: &mut State, connections: Connections) -> Box<StreamWait> {
        let coordinator = &mut state.coordinator;
        // Its own items must not wait for more that it will not send.
        coordinator.end_batches();
        let (mut wait, streak) = (
            StreamWait::or_signal(connections, &self.signal),
            std::mem::take(&mut coordinator.streak),
        );
        wait.wake_threshold = if streak >= STREAK { (streak / 8).min(512) as u32 } else { 0 };
        Box::new(wait)
    }

    #[inline(always)]
    fn refusal(state: &mut State, input: usize) -> Result<()> {
        match &state.failure {
            Some(failure) => Err(failure.clone()),
            None if state.coordinator.journal.port(input).is_closed => Err(closed()),
            None => Ok(()),
        }
    }

    /// Whether an input may be sent an item now.
    #[inline]
    pub fn room(&self, input: usize) -> Attempt<Result<()>> {
        if let Err(error) = self.node().check_process() {
            return Ok(Err(error));
        }
        let state = &mut *self.state.lock();
        if !state.coordinator.journal.has_room(input) {
            self.settle_in(state);
        }
        let journal = &mut state.coordinator.journal;
        let has_room = journal.has_room(input) || journal.layout.vertex_of(input).keep().is_some();
        match Self::refusal(state, input) {
            Ok(()) if !has_room => Err(self.news(state, state.coordinator.watched[input].clone())),
            refusal => Ok(refusal),
        }
    }

    /// Takes an item, whether or not there is room. Returns whether there is room for another.
    #[inline]
    pub fn accept(&self, input: usize, item: &mut Payload, keys: &[u64]) -> Result<bool> {
        let state = &mut *self.state.lock();
        Self::refusal(state, input)?;
        let coordinator = &mut state.coordinator;
        coordinator.times.began.get_or_insert_with(Instant::now);
        // Otherwise a timeout may need a timer.
        if (state.are_times_checked || state.time_check.is_some())
            && coordinator.send_plainly(input, item)
        {
            return Ok(coordinator.journal.has_room(input));
        }
        self.accept_any(state, input, item, keys)
    }

    #[inline(never)]
    fn accept_any(
        &self,
        state: &mut State,
        input: usize,
        item: &mut Payload,
        keys: &[u64],
    ) -> Result<bool> {
        let coordinator = &mut state.coordinator;
        coordinator.journal.accept(input, item, keys);
        // It may go straight to an output. Whoever waits there must also watch for room from now on.
        let has_changed = !coordinator.journal.active_ports.is_empty();
        let flushed = coordinator.flush(true).map(|()| has_changed);
        if flushed.is_ok() && !coordinator.journal.port(input).waiting.is_empty() {
            self.settle_in(state);
        }
        if state.coordinator.times.ended.is_none() {
            self.conclude(state, flushed);
        }
        Ok(state.failure.is_none() && state.coordinator.journal.has_room(input))
    }

    /// Moves the next result of an output to `into`. False at its end. With `wants_room`, a wait also
    /// ends when a pipeline has room.
    #[inline]
    pub fn result(&self, output: usize, wants_room: bool, into: &mut Arrival) -> Attempt<bool> {
        if let Err(error) = self.node().check_process() {
            *into = Arrival::of_error(0, 0, &error);
            return Ok(!self.has_refused_fork.swap(true, Relaxed));
        }
        let state = &mut *self.state.lock();
        let mut has_settled = false;
        loop {
            if self.pop(state, output, wants_room, into) {
                return Ok(true);
            }
            let coordinator = &mut state.coordinator;
            if coordinator.has_ended(output) {
                return Ok(false);
            }
            let watches_input = coordinator.journal.window.is_some()
                && (wants_room || coordinator.journal.is_held_up());
            let watched = &coordinator.watched[if watches_input { 0 } else { output }];
            if has_settled || !watched.iter().any(|it| it.has_frames() || it.has_stream_frames()) {
                let watched = watched.clone();
                return Err(self.news(state, watched));
            }
            self.settle_in(state);
            has_settled = true;
        }
    }

    /// Like [`Self::result`] for a pipeline, if one has come by the time that it was last moved on.
    #[inline(always)]
    pub fn known_result(&self, output: usize, into: &mut Arrival) -> bool {
        !self.node().is_inherited() && self.pop(&mut self.state.lock(), output, true, into)
    }

    #[inline(always)]
    fn pop(&self, state: &mut State, output: usize, wants_room: bool, into: &mut Arrival) -> bool {
        let coordinator = &mut state.coordinator;
        if !coordinator.journal.pop(output, into) {
            return false;
        } else if coordinator.journal.has_work() && coordinator.times.ended.is_none() {
            let flushed = coordinator.flush(true).map(|()| false);
            self.conclude(state, flushed);
        }
        self.signal.notify();
        into.leaves_room = wants_room && state.coordinator.journal.has_room(0);
        true
    }

    /// Like [`Self::room`] for a pipeline, as it was when that was last moved on.
    #[inline]
    pub fn known_room(&self) -> Option<Result<()>> {
        if let Err(error) = self.node().check_process() {
            return Some(Err(error));
        }
        let state = &mut *self.state.lock();
        let journal = &mut state.coordinator.journal;
        let has_room = journal.has_room(0) || journal.layout.vertices[0].keep().is_some();
        Some(Self::refusal(state, 0)).filter(|it| has_room || it.is_err())
    }

    /// Whether all results of a pipeline's items have been taken.
    pub fn is_empty(&self) -> bool {
        let journal = &mut self.state.lock().coordinator.journal;
        journal.port(0).waiting.is_empty() && journal.window.iter().all(|it| it.in_flight == 0)
    }

    /// Changes a graph that has not ended, and does what follows.
    fn change(&self, change: impl FnOnce(&mut Coordinator)) {
        if self.node().is_inherited() {
            return;
        }
        let state = &mut *self.state.lock();
        change(&mut state.coordinator);
        if state.coordinator.times.ended.is_none() {
            (state.time_check, state.are_times_checked) = (None, false);
            self.settle_in(state);
            self.signal.notify();
        }
    }

    /// Closes an input, or throws away the results of an output from now on.
    pub fn abandon_end(&self, instance: usize) {
        self.change(|Coordinator { journal, is_closing, .. }| {
            match journal.layout.vertex_of(instance).kind {
                Kind::Input { .. } => {
                    (journal.port(instance).is_closed, *is_closing) = (true, true)
                }
                _ => journal.port(instance).lift_bound(true),
            }
            journal.activate(instance);
        });
    }

    pub fn stop_sources(&self) {
        self.change(Coordinator::stop_sources);
    }

    /// Closes the inputs, and lets all results come, since nobody may be taking them.
    pub fn drain(&self) {
        self.change(|Coordinator { journal, is_closing, .. }| {
            *is_closing = true;
            journal.window.iter_mut().for_each(|it| it.limit = usize::MAX);
            for instance in 0..journal.ports.len() {
                match journal.layout.vertex_of(instance).kind {
                    Kind::Input { .. } => journal.port(instance).is_closed = true,
                    Kind::Output { .. } => journal.port(instance).lift_bound(false),
                    _ => continue,
                }
                journal.activate(instance);
            }
        });
    }

    /// Once it has ended: why it has failed, or else the errors of its `finish` jobs.
    pub fn end(&self) -> Attempt<Vec<Error>> {
        if let Err(error) = self.node().check_process() {
            return Ok(vec![error]);
        }
        let state = &mut *self.settle();
        if state.coordinator.times.ended.is_none() {
            let all = state.coordinator.workers.iter().map(|it| it.1.peer.clone()).collect();
            return Err(self.news(state, all));
        }
        state.coordinator.are_finish_errors_seen = true;
        Ok(state.failure.iter().chain(&state.coordinator.journal.finish_errors).cloned().collect())
    }

    /// Ends it now, whatever it holds.
    pub fn abandon(&self) {
        if self.node().is_inherited() {
            return;
        }
        let state = &mut *self.state.lock();
        if state.coordinator.times.ended.is_none() {
            self.conclude(state, Err(closed()));
        }
        let Coordinator { journal, are_finish_errors_seen, .. } = &mut state.coordinator;
        let unseen = journal.finish_errors.drain(..).filter(|_| !*are_finish_errors_seen);
        unseen.for_each(|error| self.node().warn(error.during("a stage could not finish")));
    }

    /// Has each worker of a stage run a job. Returns the number by which its results are asked for.
    pub fn apply(&self, vertex: usize, job: EncodedJob) -> Result<u32> {
        self.node().check_process()?;
        let state = &mut *self.state.lock();
        let (coordinator, name) = (&mut state.coordinator, job.task.name());
        let layout = &coordinator.journal.layout;
        if layout.vertices[vertex].mode() == Mode::Source {
            return Err(
                Error::invalid("a source has no time between two items for a job").in_task(name)
            );
        } else if coordinator.phases[vertex] >= Phase::Finishing {
            let ended =
                || Error::new(ErrorKind::Closed, "the stage has had its last item").in_task(name);
            return Err(state.failure.clone().unwrap_or_else(ended));
        }
        let results = layout.vertices[vertex].instances.clone().map(|_| None).collect();
        let ordered = coordinator.order(vertex, &Arc::new(job), false);
        ordered
            .iter()
            .zip([results])
            .for_each(|(&number, it)| drop(coordinator.journal.job_results.insert(number, it)));
        (state.time_check, state.are_times_checked) = (None, false);
        self.conclude(state, ordered.clone().map(|_| false));
        ordered
    }

    /// The results of an applied job, once all are here.
    pub fn applied(&self, vertex: usize, number: u32) -> Attempt<Result<Vec<Outcome>>> {
        let state = &mut *self.settle();
        let coordinator = &mut state.coordinator;
        let results = &mut coordinator.journal.job_results;
        if results.get(&number).is_some_and(|it| it.iter().all(Option::is_some)) {
            return Ok(Ok(results.remove(&number).into_iter().flatten().flatten().collect()));
        } else if coordinator.times.ended.is_some() {
            return Ok(Err(state.failure.clone().unwrap_or_else(closed)));
        }
        let workers = &coordinator.workers.assigned
            [coordinator.journal.layout.vertices[vertex].instances.clone()];
        let connections = workers.iter().flatten().map(|it| it.peer.clone()).collect();
        Err(self.news(state, connections))
    }

    /// Nobody waits for those results any more.
    pub fn forget_applied(&self, number: u32) {
        let _results = self.state.lock().coordinator.journal.job_results.remove(&number);
    }

    pub fn take_errors(&self) -> Vec<Error> {
        match self.node().check_process() {
            Ok(()) => std::mem::take(&mut self.settle().coordinator.errors),
            Err(error) => vec![error],
        }
    }

    pub fn status(&self) -> PipelineStatus {
        self.node().generation.assert_current();
        self.describe(&self.settle().coordinator)
    }

    /// `note_depth` is told how many items wait or run at each worker.
    pub fn status_unless_ended(
        &self,
        mut note_depth: impl FnMut(WorkerId, usize),
    ) -> Option<PipelineStatus> {
        let state = Some(self.settle()).filter(|it| it.coordinator.times.ended.is_none())?;
        let Coordinator { journal, workers, .. } = &state.coordinator;
        workers.iter().for_each(|(at, it)| note_depth(it.peer.id, status::depth_at(journal, at)));
        Some(self.describe(&state.coordinator))
    }

    pub fn has_ended(&self) -> bool {
        self.state.lock().coordinator.times.ended.is_some()
    }

    fn describe(
        &self,
        Coordinator { journal, workers, times, .. }: &Coordinator,
    ) -> PipelineStatus {
        if times.ended.is_none() {
            workers.iter().for_each(|it| it.1.refresh_records(self.node(), Instant::now()));
        }
        status::describe(journal, workers, *times)
    }

    /// Repeats `attempt` until it has an answer, or `deadline` has passed.
    #[inline(always)]
    pub fn repeat<T>(
        &self,
        deadline: Option<Instant>,
        mut attempt: impl FnMut() -> Attempt<T>,
    ) -> Result<Option<T>> {
        loop {
            match attempt() {
                Ok(answer) => return Ok(Some(answer)),
                Err(_) if deadline.is_some_and(|deadline| Instant::now() >= deadline) => {
                    return Ok(None);
                }
                Err(mut news) => _ = self.node().wait(&mut *news, deadline)?,
            }
        }
    }

    /// The same with no deadline. It fails if the job that waits is cancelled.
    #[inline(always)]
    pub fn wait_for<T>(&self, attempt: impl FnMut() -> Attempt<T>) -> Result<T> {
        self.repeat(None, attempt).map(|it| it.expect("only a deadline ends a wait unmet"))
    }

    pub async fn wait_async<T>(&self, mut attempt: impl FnMut() -> Attempt<T>) -> T {
        loop {
            let news = match attempt() {
                Ok(answer) => return answer,
                Err(news) => news,
            };
            self.node().wait_async(*news).await;
        }
    }
}

/// It may be woken under the supervisor's lock or the engine's, so it leaves the work to the service
/// thread.
struct Attendant {
    engine: Weak<Engine>,
    /// It is woken when the workers change, and not for a frame.
    is_for_workers: bool,
}

impl Wake for Attendant {
    fn wake(self: Arc<Self>) {
        let Some(engine) = self.engine.upgrade() else { return };
        if self.is_for_workers {
            engine.must_reassign.store(true, Relaxed);
        }
        // Release: [attention]. A look that is scheduled already must find the frame.
        if !engine.is_scheduled.swap(true, Release) || self.is_for_workers {
            engine.settle_at(Instant::now(), |_| {}).detach();
        }
    }
}

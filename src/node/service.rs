//! The thread that reads the rings when nobody else does, and runs timers.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::Instant;

use ringleader_shm::doorbell::Bell;
use ringleader_shm::lock;
use ringleader_shm::wait::Vigil;

use super::messages::questions_handled;
use super::{Node, Peer, cannot};
use crate::Result;

type Action = Box<dyn FnOnce() + Send>;

#[derive(Default)]
pub(super) struct Service(Mutex<State>);

#[derive(Default)]
struct State {
    /// By their time, then a serial number.
    timers: BTreeMap<(Instant, u64), Action>,
    serial: u64,
    is_stopped: bool,
    thread: Option<JoinHandle<()>>,
}

impl Node {
    pub fn start_service(self: &Arc<Self>) -> Result<()> {
        let node = self.clone();
        let thread = ringleader_shm::sys::spawn_thread("rl-service", move || node.serve());
        lock(&self.service.0).thread = Some(thread.map_err(|it| cannot("start a thread", it))?);
        Ok(())
    }

    /// Ends the thread once it has run the timers that are due, and drops the others.
    pub fn stop_service(&self) {
        let mut state = lock(&self.service.0);
        state.is_stopped = true;
        let later = state.timers.split_off(&(Instant::now(), u64::MAX));
        let thread = state.thread.take();
        drop((state, later));
        self.endpoint.bells().ring(Bell::SERVICE);
        if let Some(thread) = thread.filter(|it| it.thread().id() != std::thread::current().id()) {
            let _ = thread.join();
        }
    }

    /// Runs `action` on the service thread at `time`, unless that has ended. It must not block.
    pub fn schedule(&self, time: Instant, action: impl FnOnce() + Send + 'static) {
        self.try_schedule(time, Box::new(action));
    }

    /// Runs `action` on the service thread, unless that has ended. Any lock may be held.
    pub fn soon(&self, action: impl FnOnce() + Send + 'static) {
        self.schedule(Instant::now(), action);
    }

    /// Runs `action` soon, away from the caller's locks; or at once if the cluster has ended.
    pub fn defer(&self, action: impl FnOnce() + Send + 'static) {
        self.try_schedule(Instant::now(), Box::new(action)).into_iter().for_each(|it| it());
    }

    /// Gives the action back if the thread has ended.
    fn try_schedule(&self, time: Instant, action: Action) -> Option<Action> {
        let mut state = lock(&self.service.0);
        if state.is_stopped {
            return Some(action);
        }
        let is_first = state.timers.first_key_value().is_none_or(|(first, _)| time < first.0);
        state.serial += 1;
        let key = (time, state.serial);
        state.timers.insert(key, action);
        drop(state);
        if is_first && SERVED_NODE.get() != std::ptr::from_ref(self).addr() {
            self.endpoint.bells().ring(Bell::SERVICE);
        }
        None
    }

    fn serve(&self) {
        SERVED_NODE.set(std::ptr::from_ref(self).addr());
        let bells = self.endpoint.bells();
        loop {
            let ticket = bells.ticket(Bell::SERVICE);
            let (peers, questions_before) = (self.peers(), questions_handled());
            peers.iter().for_each(|peer| peer.serve());
            let now = Instant::now();
            while let Some(action) = self.take_timer(now) {
                action();
            }
            let state = lock(&self.service.0);
            if state.is_stopped && state.timers.is_empty() {
                return;
            }
            let next = state.timers.first_key_value().map(|(first, _)| first.0);
            drop(state);
            if questions_handled() != questions_before && self.expect_more(&peers) {
                continue;
            }
            drop(peers);
            let timeout = next.map(|time| time.saturating_duration_since(Instant::now()));
            bells.sleep(Bell::SERVICE, ticket, timeout);
        }
    }

    /// One question is often followed by another, whose asker then need not wake this thread.
    fn expect_more(&self, peers: &[Arc<Peer>]) -> bool {
        let mut vigil = Vigil::bounded(self.rules.wait_policy);
        while !vigil.watch(false, || peers.iter().any(|peer| peer.has_mail())) {
            if !vigil.stay_awake(false) {
                return false;
            }
        }
        true
    }

    fn take_timer(&self, now: Instant) -> Option<Action> {
        let mut state = lock(&self.service.0);
        state.timers.first_entry().filter(|first| first.key().0 <= now).map(|first| first.remove())
    }
}

thread_local! {
    /// The address of the node that this thread serves. It need not ring its own bell.
    static SERVED_NODE: std::cell::Cell<usize> = const { std::cell::Cell::new(0) };
}

/// One timer that is wanted again and again, at ever-changing times.
#[derive(Default)]
pub(crate) struct Reminder(Option<Instant>);

impl Reminder {
    /// Whether a new timer must be scheduled for `time`, because none is due by then.
    #[inline]
    pub fn needs(&mut self, time: Instant) -> bool {
        let is_earlier = self.0.is_none_or(|set| time < set);
        if is_earlier {
            self.0 = Some(time);
        }
        is_earlier
    }

    pub fn is_set(&self) -> bool {
        self.0.is_some()
    }

    /// Whether the timer for `time`, which has fired, is the one in force.
    pub fn fired(&mut self, time: Instant) -> bool {
        self.0.take_if(|set| *set == time).is_some()
    }
}

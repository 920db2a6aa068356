//! Actions that the service thread runs at set times.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, Weak};
use std::time::Instant;

use ringleader_shm::lock;

use crate::connection::Local;

type Action = Box<dyn FnOnce() + Send>;
/// A time, and a serial number.
type Key = (Instant, u64);

pub(super) struct Timers {
    local: Arc<Local>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    actions: BTreeMap<Key, Action>,
    serial: u64,
    is_stopped: bool,
}

/// Dropping it cancels the action, unless that has begun.
#[must_use]
pub(crate) struct Timer(Weak<Timers>, Key);

impl Timer {
    /// Lets the action run though nobody keeps the timer.
    pub fn detach(mut self) {
        self.0 = Weak::new();
    }

    pub fn time(&self) -> Instant {
        self.1.0
    }
}

impl Drop for Timer {
    fn drop(&mut self) {
        if let Some(timers) = self.0.upgrade().filter(|it| !it.local.generation.is_inherited()) {
            let _action = lock(&timers.state).actions.remove(&self.1);
        }
    }
}

impl Timers {
    pub fn new(local: &Arc<Local>) -> Arc<Self> {
        Arc::new(Self { local: local.clone(), state: Mutex::default() })
    }

    pub fn add(self: &Arc<Self>, time: Instant, action: Action) -> Timer {
        let mut state = lock(&self.state);
        state.serial += 1;
        let key = (time, state.serial);
        let is_first = state.actions.first_key_value().is_none_or(|(first, _)| key < *first);
        if !state.is_stopped {
            state.actions.insert(key, action);
        }
        drop(state);
        if is_first {
            self.local.wake_service_thread();
        }
        Timer(Arc::downgrade(self), key)
    }

    pub fn run_due(&self, now: Instant) {
        let take = || {
            let mut state = lock(&self.state);
            state.actions.first_entry().filter(|first| first.key().0 <= now).map(|it| it.remove())
        };
        std::iter::from_fn(take).for_each(|action| action());
    }

    pub fn next_time(&self) -> Option<Instant> {
        lock(&self.state).actions.first_key_value().map(|(first, _)| first.0)
    }

    /// Drops the actions that are not due yet, and all that are added later.
    pub fn stop(&self) {
        let mut state = lock(&self.state);
        state.is_stopped = true;
        let later = state.actions.split_off(&(Instant::now(), u64::MAX));
        drop((state, later));
    }

    pub fn is_finished(&self) -> bool {
        let state = lock(&self.state);
        state.is_stopped && state.actions.is_empty()
    }
}

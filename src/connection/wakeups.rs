//! Tells a process's first executor thread which of its futures and actors need it.

use std::collections::VecDeque;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{AcqRel, Relaxed};
use std::sync::{Arc, Mutex};
use std::task::Wake;

use ringleader_shm::link::{JOB_SLOTS, STACK_SLOTS};
use ringleader_shm::lock;
use slab::Slab;

use crate::task::actors::LifeKey;

/// The most jobs that one process runs as futures.
pub(crate) const MAX_FUTURES: usize = JOB_SLOTS - STACK_SLOTS;

#[derive(Clone, Copy)]
pub(crate) enum Wakeup {
    /// The future of the job in this slot must be polled.
    Job(usize),
    /// No handle on this actor is left.
    Released(LifeKey),
}

pub(crate) struct Wakeups {
    state: Mutex<State>,
    has_any: AtomicBool,
    /// Has the executor look. Any lock may be held for it.
    notify: Box<dyn Fn() + Send + Sync>,
}

#[derive(Default)]
struct State {
    queue: VecDeque<Wakeup>,
    /// By slot, counted from the first that is on no stack.
    jobs: Slab<Arc<JobWaker>>,
}

pub(crate) struct JobWaker {
    pub slot: usize,
    /// Its swaps are each other's partners, so a poll sees what came before each wake that it follows.
    is_queued: AtomicBool,
    wakeups: Arc<Wakeups>,
}

impl JobWaker {
    /// Comes before each poll.
    pub fn reset(&self) {
        self.is_queued.swap(false, AcqRel);
    }
}

impl Wake for JobWaker {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        if !self.is_queued.swap(true, AcqRel) {
            self.wakeups.push(Wakeup::Job(self.slot));
        }
    }
}

impl Wakeups {
    pub(super) fn new(notify: impl Fn() + Send + Sync + 'static) -> Arc<Self> {
        Arc::new(Self { state: Mutex::default(), has_any: false.into(), notify: Box::new(notify) })
    }

    /// A slot for a new future. `None` if all are taken.
    pub fn add_job(self: &Arc<Self>) -> Option<Arc<JobWaker>> {
        let jobs = &mut lock(&self.state).jobs;
        let vacant = (jobs.len() < MAX_FUTURES).then(|| jobs.vacant_entry())?;
        let slot = STACK_SLOTS + vacant.key();
        let waker = JobWaker { slot, is_queued: false.into(), wakeups: self.clone() };
        Some(vacant.insert(Arc::new(waker)).clone())
    }

    pub fn remove_job(&self, slot: usize) {
        lock(&self.state).jobs.try_remove(slot - STACK_SLOTS);
    }

    pub fn has_jobs(&self) -> bool {
        !lock(&self.state).jobs.is_empty()
    }

    /// Does nothing for a job that is no future.
    pub(super) fn wake_job(&self, slot: usize) {
        let find = |at| lock(&self.state).jobs.get(at).cloned();
        slot.checked_sub(STACK_SLOTS).and_then(find).into_iter().for_each(Wake::wake);
    }

    pub fn push(&self, wakeup: Wakeup) {
        let mut state = lock(&self.state);
        state.queue.push_back(wakeup);
        self.has_any.store(true, Relaxed);
        drop(state);
        (self.notify)();
    }

    #[inline]
    pub fn has_any(&self) -> bool {
        self.has_any.load(Relaxed)
    }

    /// Those that are queued now, one by one. A future that waits in a poll can so take the rest.
    pub fn take_round(&self) -> impl Iterator<Item = Wakeup> {
        let count = lock(&self.state).queue.len();
        (0..count).map_while(|_| {
            let mut state = lock(&self.state);
            let next = state.queue.pop_front();
            self.has_any.store(!state.queue.is_empty(), Relaxed);
            next
        })
    }
}

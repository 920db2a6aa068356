//! Where the outcomes of jobs wait for whoever has submitted them.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::task::Waker;

use ringleader_shm::frame::Payload;
use ringleader_shm::lock;
use smallvec::SmallVec;

use crate::base::{Error, Result, WorkerId};
use crate::task::EncodedJob;

/// A job's encoded result, or its error.
pub(crate) type Outcome = Result<Payload>;

/// Names a call on one connection. It has a serial number in the high half, so that a late frame
/// cannot name a newer call, and a place in the table of calls in the low half.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct CallId(pub u64);

impl CallId {
    /// In a revocation: whichever item of a pipeline is running.
    pub const ANY_ITEM: Self = Self(1 << 62);

    /// Whether it stands for an item of a pipeline in a record, and is no call.
    pub fn is_item(self) -> bool {
        self.0 >> 62 == 1
    }
}

/// Names a job in the pools' queue. Keys sort in the order in which jobs leave it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct JobKey(pub u64);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Location {
    Queued(JobKey),
    Sent(WorkerId, CallId),
}

/// `token` is a number of the submitter's choice.
pub(crate) enum Completion {
    Value {
        token: usize,
        worker: WorkerId,
        value: Payload,
    },
    Failed {
        token: usize,
        error: Error,
    },
    /// A [budgeted](super::flag::BUDGETED) job has come back, to be submitted again.
    Deferred {
        token: usize,
        job: Box<EncodedJob>,
    },
}

pub(crate) type Ready = SmallVec<[Completion; 1]>;

/// The completion queue of one `Pending`, or of all the jobs of a map.
#[derive(Default)]
pub(crate) struct Completions {
    state: Mutex<State>,
    /// Counts the changes of the state, so that a waiter can spin without the lock.
    version: AtomicU64,
    /// The shared memory of the values that have come since it was last cleared. It changes under
    /// the lock.
    new_bytes: AtomicUsize,
    /// How many such bytes a map has room for.
    room: AtomicUsize,
    /// Each of these two is set before the lock of the pools' queue or of a connection is taken to act
    /// on it, so a job that is on its way between them is not missed.
    is_cancelled: AtomicBool,
    is_abandoned: AtomicBool,
}

#[derive(Default)]
struct State {
    ready: Ready,
    waker: Option<Waker>,
    /// Where the latest job that has moved is now.
    location: Option<Location>,
}

impl Completions {
    /// The caller must wake what it returns, once it holds no lock.
    #[inline(always)]
    fn change(&self, change: impl FnOnce(&mut State)) -> Option<Waker> {
        let mut state = lock(&self.state);
        change(&mut state);
        self.version.store(self.version() + 1, Relaxed);
        state.waker.take()
    }

    #[must_use]
    pub fn push(&self, completion: Completion) -> Option<Waker> {
        self.change(|state| state.ready.extend((!self.is_abandoned()).then_some(completion)))
    }

    /// Like [`Self::push`]. It empties `value`, which it moves only once.
    #[inline(always)]
    #[must_use]
    pub fn push_value(&self, token: usize, worker: WorkerId, value: &mut Payload) -> Option<Waker> {
        self.change(
            #[inline(always)]
            |state| {
                if !value.is_plain() {
                    self.new_bytes
                        .store(self.new_bytes().saturating_add(value.shared_len()), Relaxed);
                }
                if self.is_abandoned() {
                    return value.clear();
                }
                state.ready.push(Completion::Value { token, worker, value: Payload::default() });
                if let Some(Completion::Value { value: place, .. }) = state.ready.last_mut() {
                    place.take_from(value);
                }
            },
        )
    }

    #[inline]
    fn new_bytes(&self) -> usize {
        self.new_bytes.load(Relaxed)
    }

    #[inline]
    pub fn set_room(&self, bytes: usize) {
        self.room.store(bytes, Relaxed);
    }

    /// Whether a map holds as many results as it may. None of its budgeted jobs is sent then, because
    /// each gives a worker back the budget for all results that any thread has read from it.
    #[inline]
    pub fn is_full(&self) -> bool {
        self.new_bytes() >= self.room.load(Relaxed)
    }

    /// For the closure of [`Self::poll`], when that takes all that is ready.
    pub fn clear_new_bytes(&self) {
        self.new_bytes.store(0, Relaxed);
    }

    #[must_use]
    pub fn set_location(&self, location: Location) -> Option<Waker> {
        self.change(|state| state.location = Some(location))
    }

    #[inline]
    pub fn version(&self) -> u64 {
        self.version.load(Relaxed)
    }

    pub fn location(&self) -> Option<Location> {
        lock(&self.state).location
    }

    /// Lets `take` remove what is ready. If it finds nothing, `waker` is woken by the next change.
    #[inline]
    pub fn poll<R>(
        &self,
        waker: Option<&Waker>,
        take: impl FnOnce(&mut Ready) -> Option<R>,
    ) -> Option<R> {
        let mut state = lock(&self.state);
        let found = take(&mut state.ready);
        let waker = waker.filter(|_| found.is_none());
        let _old = waker.map(|waker| state.waker.replace(waker.clone()));
        drop(state);
        found
    }

    /// Says that its jobs are not to start, or to be retried.
    pub fn cancel(&self) {
        self.is_cancelled.store(true, Relaxed);
    }

    #[inline]
    pub fn is_cancelled(&self) -> bool {
        self.is_cancelled.load(Relaxed)
    }

    /// Drops what is ready, and all that comes later.
    pub fn abandon(&self) {
        self.is_abandoned.store(true, Relaxed);
        let mut state = lock(&self.state);
        let _contents = (std::mem::take(&mut state.ready), state.waker.take());
        drop(state);
    }

    #[inline]
    pub fn is_abandoned(&self) -> bool {
        self.is_abandoned.load(Relaxed)
    }

    /// Readies one whose job has ended for the next. False if it is cancelled or abandoned.
    #[inline]
    pub fn reset(&self, had_waker: bool) -> bool {
        if had_waker || self.version() != 0 {
            let mut state = lock(&self.state);
            state.location = None;
            self.version.store(0, Relaxed);
            let _waker = state.waker.take();
            drop(state);
        }
        !(self.is_cancelled() || self.is_abandoned())
    }
}

//! What callers wait for in a pool.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Waker;

use super::dispatcher::{Dispatcher, State};
use super::{Delivery, JobKey, MailboxId};
use crate::node::{Condition, Peer, Place};
use crate::{Result, WorkerId};

/// Tells whether anything has happened in a pool, or come from some of its peers.
struct Lookout<'a> {
    pool: &'a Dispatcher,
    peers: Option<Arc<[Arc<Peer>]>>,
    watched: Range<usize>,
    seen: u64,
}

impl<'a> Lookout<'a> {
    fn new(pool: &'a Dispatcher) -> Self {
        Self { pool, peers: None, watched: 0..0, seen: 0 }
    }

    #[inline]
    fn peers(&self) -> &[Arc<Peer>] {
        self.peers.as_ref().map_or(&[], |peers| &peers[self.watched.clone()])
    }

    /// Reads the watched peers' frames, then runs `check`. If that fails, `choose` says which peers
    /// to watch from now on, and it starts again while any of them has mail.
    fn poll<R>(
        &mut self,
        mut check: impl FnMut(&mut State) -> Option<R>,
        choose: impl Fn(&State) -> Range<usize>,
    ) -> Option<R> {
        loop {
            self.peers().iter().for_each(|peer| peer.pump_if_ready());
            let mut is_new = false;
            let found = self.pool.inspect(|state| {
                check(state).or_else(|| {
                    let (peers, watched) = (&state.board.peers, choose(state));
                    is_new = !self.peers.as_ref().is_some_and(|it| Arc::ptr_eq(it, peers))
                        || watched != self.watched;
                    if is_new {
                        (self.peers, self.watched) = (Some(peers.clone()), watched);
                    }
                    self.seen = self.pool.progress.load(Relaxed);
                    None
                })
            });
            if found.is_some() || !(is_new && self.has_mail()) {
                return found;
            }
        }
    }

    #[inline]
    fn has_mail(&self) -> bool {
        self.peers().iter().any(|peer| peer.has_mail())
    }

    #[inline]
    fn is_stirred(&self) -> bool {
        self.has_mail() || self.seen != self.pool.progress.load(Relaxed)
    }
}

fn all_peers(state: &State) -> Range<usize> {
    0..state.board.peers.len()
}

/// The delivery of one job that has a mailbox to itself. Meeting it removes the mailbox.
pub(crate) struct Tracked<'a>(Lookout<'a>, JobKey, MailboxId);

impl<'a> Tracked<'a> {
    pub fn new(pool: &'a Dispatcher, key: JobKey, mailbox: MailboxId) -> Self {
        Self(Lookout::new(pool), key, mailbox)
    }

    /// Whether it would be met, without meeting it.
    pub fn is_ready(&self) -> bool {
        self.0.pool.pump();
        self.0.pool.inspect(|state| !state.board.mailboxes[self.2.0].deliveries.is_empty())
    }
}

impl Condition for Tracked<'_> {
    type Output = Delivery;

    fn peers(&self) -> &[Arc<Peer>] {
        self.0.peers()
    }

    fn poll(&mut self, waker: Option<&Waker>) -> Option<Delivery> {
        let Self(lookout, key, MailboxId(at)) = self;
        let mut _old_waker = None;
        let check = |state: &mut State| {
            let mailbox = &mut state.board.mailboxes[*at];
            if !mailbox.deliveries.is_empty() {
                return state.board.mailboxes.remove(*at).deliveries.pop();
            }
            // Dropped outside the lock, since that runs the runtime's code.
            _old_waker =
                _old_waker.take().or(waker.and_then(|it| mailbox.waker.replace(it.clone())));
            None
        };
        // A queued job has no peer to watch: the service thread moves the queue.
        lookout.poll(check, |state| {
            let place = state.scheduler.place_of(*key).and_then(|it| state.board.position(it));
            place.map_or(0..0, |at| at..at + 1)
        })
    }

    fn is_stirred(&self) -> bool {
        self.0.is_stirred()
    }

    fn is_next(&self) -> bool {
        self.peers().iter().any(|peer| peer.load() <= peer.node.rules.threads)
    }
}

/// Any deliveries to a mailbox that many jobs share. They are moved to an empty vector.
pub(crate) struct Mail<'a> {
    lookout: Lookout<'a>,
    mailbox: MailboxId,
    into: &'a mut Vec<Delivery>,
    expected: usize,
}

/// How a pool stood when mail was taken.
pub(crate) struct Appetite {
    /// How many more jobs would be sent at once.
    pub room: usize,
    pub workers: usize,
}

impl<'a> Mail<'a> {
    pub fn new(pool: &'a Dispatcher, mailbox: MailboxId, into: &'a mut Vec<Delivery>) -> Self {
        Self { lookout: Lookout::new(pool), mailbox, into, expected: 0 }
    }

    /// Takes what there is, even if that is nothing.
    pub fn collect(self) -> Appetite {
        self.lookout.pool.pump();
        self.lookout.pool.inspect(|state| take_mail(state, self.mailbox, self.into))
    }
}

fn take_mail(state: &mut State, mailbox: MailboxId, into: &mut Vec<Delivery>) -> Appetite {
    std::mem::swap(into, &mut state.board.mailboxes[mailbox.0].deliveries);
    Appetite { room: state.scheduler.room(), workers: state.board.peers.len() }
}

impl Condition for Mail<'_> {
    type Output = Appetite;

    fn peers(&self) -> &[Arc<Peer>] {
        self.lookout.peers()
    }

    fn poll(&mut self, waker: Option<&Waker>) -> Option<Appetite> {
        let check = |state: &mut State| {
            let mailbox = &mut state.board.mailboxes[self.mailbox.0];
            if !mailbox.deliveries.is_empty() {
                return Some(take_mail(state, self.mailbox, self.into));
            }
            self.expected = mailbox.expected;
            state.board.listeners.register(&mut mailbox.place, waker);
            None
        };
        self.lookout.poll(check, all_peers)
    }

    fn is_stirred(&self) -> bool {
        self.lookout.is_stirred()
    }

    /// Half of each worker's share, if that is enough to be worth a sleep.
    fn patience(&self) -> u32 {
        let half = self.expected / (2 * self.peers().len().max(1));
        if half >= 8 { half as u32 } else { 0 }
    }
}

/// The pool's least busy worker, or the reason why it will have none.
pub(crate) struct Staffed<'a>(PoolRoom<'a>, &'a [WorkerId]);

impl<'a> Staffed<'a> {
    pub fn new(pool: &'a Dispatcher, except: &'a [WorkerId]) -> Self {
        Self(PoolRoom::new(pool), except)
    }
}

impl Condition for Staffed<'_> {
    type Output = Result<Arc<Peer>>;

    fn peers(&self) -> &[Arc<Peer>] {
        &[]
    }

    fn poll(&mut self, waker: Option<&Waker>) -> Option<Self::Output> {
        let PoolRoom(lookout, place) = &mut self.0;
        lookout.pool.pump();
        let check = |State { scheduler, board, .. }: &mut State| {
            let workers = scheduler
                .workers()
                .filter(|id| !self.1.contains(id))
                .map(|id| board.peer(id))
                .filter(|peer| peer.is_alive());
            let found = workers.min_by_key(|peer| peer.load()).cloned().map(Ok);

            found.or_else(|| scheduler.outlook.check().err().map(Err)).or_else(|| {
                board.listeners.register(place, waker);
                None
            })
        };
        lookout.poll(check, |_| 0..0)
    }

    fn is_stirred(&self) -> bool {
        self.0.is_stirred()
    }
}

impl Drop for Staffed<'_> {
    fn drop(&mut self) {
        let PoolRoom(lookout, place) = &mut self.0;
        lookout.pool.inspect(|state| state.board.listeners.leave(place));
    }
}

/// Room in the pool's queue.
pub(crate) struct PoolRoom<'a>(Lookout<'a>, Place);

impl<'a> PoolRoom<'a> {
    pub fn new(pool: &'a Dispatcher) -> Self {
        Self(Lookout::new(pool), Place::default())
    }
}

impl Condition for PoolRoom<'_> {
    type Output = ();

    fn peers(&self) -> &[Arc<Peer>] {
        self.0.peers()
    }

    fn poll(&mut self, waker: Option<&Waker>) -> Option<()> {
        let pool = self.0.pool;
        let check = |state: &mut State| {
            if state.scheduler.live_jobs() < pool.queue_limit(&state.board) {
                return Some(());
            }
            state.board.room_waiters.register(&mut self.1, waker);
            None
        };
        self.0.poll(check, all_peers)
    }

    fn is_stirred(&self) -> bool {
        self.0.is_stirred()
    }
}

/// A waiter passes its turn on, because it may have given up, or its job may be refused.
impl Drop for PoolRoom<'_> {
    fn drop(&mut self) {
        if self.1.is_taken() && !self.0.pool.node.is_inherited() {
            self.0.pool.update(|_, board| board.room_waiters.leave(&mut self.1));
        }
    }
}

//! What callers wait for on one peer.

use std::slice;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Waker;

use ringleader_shm::frame::Payload;
use ringleader_shm::link::{Lane, Port};

use super::calls::{CallId, Receiver};
use super::session::Session;
use super::{Condition, Peer, Place};
use crate::Result;
use crate::protocol::kind;

/// Tells whether anything has come from a peer since it was last looked at.
struct Lookout<'a> {
    pub peer: &'a Arc<Peer>,
    seen: u64,
}

impl<'a> Lookout<'a> {
    #[inline]
    pub fn new(peer: &'a Arc<Peer>) -> Self {
        Self { peer, seen: 0 }
    }

    /// Notes that everything up to this point of the session has been looked at.
    #[inline]
    pub fn catch_up(&mut self, session: &Session<'_>) {
        self.seen = session.peer.progress.load(Relaxed);
    }

    #[inline]
    pub fn pump(&mut self) -> Session<'a> {
        let mut session = self.peer.lock();
        session.pump();
        self.catch_up(&session);
        session
    }

    #[inline]
    pub fn is_stirred(&self) -> bool {
        self.peer.has_mail() || self.seen != self.peer.progress.load(Relaxed)
    }
}

/// The outcome of one call. Its result is put in a payload that the waiter supplies.
pub(crate) struct Reply<'a>(Lookout<'a>, CallId, &'a mut Payload);

impl<'a> Reply<'a> {
    #[inline]
    pub fn new(peer: &'a Arc<Peer>, call: CallId, into: &'a mut Payload) -> Self {
        Self(Lookout::new(peer), call, into)
    }
}

impl Condition for Reply<'_> {
    type Output = Result<()>;

    #[inline]
    fn peers(&self) -> &[Arc<Peer>] {
        slice::from_ref(self.0.peer)
    }

    /// It reads no further than its own reply: the next line is likely to be in the peer's cache.
    #[inline(always)]
    fn poll(&mut self, waker: Option<&Waker>) -> Option<Result<()>> {
        let Self(lookout, call, payload) = self;
        let mut session = lookout.peer.lock();
        while session.state.calls.is_open(*call) {
            let Some(header) = session.receive(Lane::Express, payload) else { break };
            let is_ours = header.call == call.0 && header.kind == kind::VALUE;
            if is_ours && session.state.calls.taker(*call).is_some() {
                session.end_plain(*call);
                return Some(Ok(()));
            }
            session.dispatch(header, payload);
        }
        session.flush();
        lookout.catch_up(&session);
        if let Some(outcome) = session.state.calls.take(*call) {
            return Some(outcome.map(|it| **payload = it));
        }
        if let Some(waker) = waker
            && let Some(open) = session.state.calls.get_open(*call)
        {
            let _old = std::mem::replace(&mut open.receiver, Receiver::Caller(Some(waker.clone())));
            drop(session);
        }
        None
    }

    #[inline]
    fn is_stirred(&self) -> bool {
        self.0.is_stirred()
    }

    fn is_next(&self) -> bool {
        self.0.peer.load() <= self.0.peer.node.rules.threads
    }
}

/// Room for more, or the knowledge that there never will be.
pub(crate) struct Room<'a>(Lookout<'a>, Space, Place);

#[derive(Clone, Copy)]
enum Space {
    /// Each depth has a queue to itself, because the shallower calls may wait for the deeper.
    Queue {
        depth: u16,
    },
    Ring,
    FarEnd,
    Inspection(u64),
}

impl<'a> Room<'a> {
    /// Room in the queue of calls.
    pub fn in_queue(peer: &'a Arc<Peer>) -> Self {
        Self(Lookout::new(peer), Space::Queue { depth: peer.node.depth() }, Place::default())
    }

    /// Room in the express ring for all that has been sent.
    pub fn in_ring(peer: &'a Arc<Peer>) -> Self {
        Self(Lookout::new(peer), Space::Ring, Place::default())
    }

    /// So many inspections' having been answered.
    pub(super) fn after_inspection(peer: &'a Arc<Peer>, count: u64) -> Self {
        Self(Lookout::new(peer), Space::Inspection(count), Place::default())
    }

    /// The peer's having its end of the link.
    pub(super) fn at_far_end(peer: &'a Arc<Peer>) -> Self {
        Self(Lookout::new(peer), Space::FarEnd, Place::default())
    }
}

impl Condition for Room<'_> {
    type Output = ();

    fn peers(&self) -> &[Arc<Peer>] {
        slice::from_ref(self.0.peer)
    }

    fn poll(&mut self, waker: Option<&Waker>) -> Option<()> {
        let mut session = self.0.pump();
        let is_met = match self.1 {
            Space::Queue { depth } => {
                session.state.calls.open_at(depth) < session.peer.node.rules.queue_limit
                    || session.state.refusal.is_some()
            }
            Space::Ring => !session.has_backlog(),
            Space::Inspection(count) => {
                session.state.link.is_none() || session.state.distance.answered >= count
            }
            Space::FarEnd => {
                session.state.link.is_none()
                    || session.peer.port.get().is_some_and(Port::is_taken_up)
            }
        };
        if is_met {
            return Some(());
        }
        session.state.room_waiters.register(&mut self.2, waker);
        None
    }

    fn is_stirred(&self) -> bool {
        self.0.is_stirred()
    }
}

/// A waiter passes its turn on, because it may have given up, or its job may be refused.
impl Drop for Room<'_> {
    fn drop(&mut self) {
        if self.2.is_taken() && !self.0.peer.node.is_inherited() {
            let mut session = self.0.peer.lock();
            session.state.room_waiters.leave(&mut self.2);
            session.update_load();
        }
    }
}

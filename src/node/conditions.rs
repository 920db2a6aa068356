//! What callers wait for on one peer.

use std::slice;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Waker;

use ringleader_shm::link::Lane;

use super::calls::{CallId, Outcome, Receiver};
use super::peer::Session;
use super::{Condition, Peer};

/// Tells whether anything has come from a peer since it was last looked at.
pub(super) struct Lookout<'a> {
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

/// The outcome of one call.
pub(crate) struct Reply<'a>(Lookout<'a>, CallId);

impl<'a> Reply<'a> {
    #[inline]
    pub fn new(peer: &'a Arc<Peer>, call: CallId) -> Self {
        Self(Lookout::new(peer), call)
    }
}

impl Condition for Reply<'_> {
    type Output = Outcome;

    #[inline]
    fn peers(&self) -> &[Arc<Peer>] {
        slice::from_ref(self.0.peer)
    }

    #[inline]
    fn poll(&mut self, waker: Option<&Waker>) -> Option<Outcome> {
        let mut session = self.0.pump();
        let Some(call) = session.state.calls.get_open(self.1) else {
            return session.state.calls.take(self.1);
        };
        if let Some(waker) = waker {
            let _old = std::mem::replace(&mut call.receiver, Receiver::Caller(Some(waker.clone())));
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
pub(crate) struct Room<'a>(Lookout<'a>, fn(&Session<'_>) -> bool);

impl<'a> Room<'a> {
    /// Room in the queue of calls.
    pub fn in_queue(peer: &'a Arc<Peer>) -> Self {
        Self(Lookout::new(peer), |session| {
            session.peer.load() < session.peer.node.rules.queue_limit
                || session.state.refusal.is_some()
        })
    }

    /// Room in the express ring for all that has been sent.
    pub(super) fn in_ring(peer: &'a Arc<Peer>) -> Self {
        Self(Lookout::new(peer), |session| {
            session.state.link.as_ref().is_none_or(|link| !link.has_backlog(Lane::Express))
        })
    }
}

impl Condition for Room<'_> {
    type Output = ();

    fn peers(&self) -> &[Arc<Peer>] {
        slice::from_ref(self.0.peer)
    }

    fn poll(&mut self, waker: Option<&Waker>) -> Option<()> {
        let mut session = self.0.pump();
        if self.1(&session) {
            return Some(());
        }
        session.state.room_waiters.register(waker);
        None
    }

    fn is_stirred(&self) -> bool {
        self.0.is_stirred()
    }
}

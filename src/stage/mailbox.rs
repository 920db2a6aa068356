//! Where the messages of a pipeline wait for the thread that handles them.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::task::Waker;

use ringleader_shm::frame::Payload;
use ringleader_shm::lock;

use crate::WorkerId;
use crate::node::{
    Condition, Effects, Follower, Message, Node, Object, Peer, Peers, Place, Waiters,
};

pub(crate) struct Letter {
    pub from: WorkerId,
    pub message: Message,
    pub payload: Payload,
}

#[derive(Default)]
pub(crate) struct Mailbox {
    state: Mutex<(Vec<Letter>, Waiters)>,
    has_letters: AtomicBool,
    /// It is set before `state` is locked to empty it, and read under that lock.
    is_closed: AtomicBool,
    /// Counts the changes that are not letters.
    changes: AtomicU64,
}

/// A parcel can reach a worker before its assignment does.
pub(crate) fn create(node: &Node) -> Option<Arc<dyn Object>> {
    (node.id != WorkerId::LEADER).then(|| Arc::new(Mailbox::default()) as _)
}

impl Mailbox {
    /// Moves the `chosen` letters to `into`.
    pub fn take(&self, into: &mut Vec<Letter>, chosen: impl Fn(&Letter) -> bool) {
        if self.has_letters.load(Relaxed) {
            let (letters, _) = &mut *lock(&self.state);
            into.extend(letters.extract_if(.., |letter| chosen(letter)));
            self.has_letters.store(!letters.is_empty(), Relaxed);
        }
    }

    /// Drops the letters that are left, and all that come later.
    pub fn close(&self) {
        self.is_closed.store(true, Relaxed);
        let _letters = std::mem::take(&mut lock(&self.state).0);
        self.has_letters.store(false, Relaxed);
    }

    pub fn has_letters(&self) -> bool {
        self.has_letters.load(Relaxed)
    }

    pub fn changes(&self) -> u64 {
        self.changes.load(Relaxed)
    }

    /// Makes those who wait look again.
    pub fn stir(&self) {
        let mut state = lock(&self.state);
        self.changes.store(self.changes() + 1, Relaxed);
        if state.1.is_empty() {
            return;
        }
        let wakers = state.1.drain();
        drop(state);
        wakers.for_each(Waker::wake);
    }

    /// Met when there is a letter, or the count of changes is no longer `seen`. It reads the rings
    /// of `peers`.
    pub fn news(
        self: &Arc<Self>,
        peers: Peers,
        seen: u64,
    ) -> impl Condition<Output = ()> + Send + use<> {
        News { mailbox: self.clone(), peers, seen, place: Place::default() }
    }
}

impl Object for Mailbox {
    fn handle(&self, from: &Peer, message: Message, payload: &mut Payload, effects: &mut Effects) {
        let (letters, waiters) = &mut *lock(&self.state);
        if self.is_closed.load(Relaxed) {
            return;
        }
        letters.push(Letter { from: from.id, message, payload: std::mem::take(payload) });
        self.has_letters.store(true, Relaxed);
        if !waiters.is_empty() {
            effects.wake(waiters.drain());
        }
    }
}

impl Follower for Mailbox {
    fn posts_changed(&self) {
        self.stir();
    }
}

struct News {
    mailbox: Arc<Mailbox>,
    peers: Peers,
    seen: u64,
    place: Place,
}

impl News {
    fn has_come(&self) -> bool {
        self.mailbox.has_letters.load(Relaxed) || self.mailbox.changes() != self.seen
    }
}

impl Condition for News {
    type Output = ();

    fn peers(&self) -> &[Arc<Peer>] {
        &self.peers
    }

    fn poll(&mut self, waker: Option<&Waker>) -> Option<()> {
        self.peers.iter().for_each(|peer| peer.pump_if_ready());
        if waker.is_some() {
            lock(&self.mailbox.state).1.register(&mut self.place, waker);
        }
        self.has_come().then_some(())
    }

    fn is_stirred(&self) -> bool {
        self.has_come() || self.peers.iter().any(|peer| peer.has_mail())
    }
}

impl Drop for News {
    fn drop(&mut self) {
        if self.place.is_taken() {
            lock(&self.mailbox.state).1.leave(&mut self.place);
        }
    }
}

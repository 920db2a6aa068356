//! Another process, as this one sees it: a link, the calls made to it and the jobs from it.

use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock, Weak};

use ringleader_shm::doorbell::{Bell, Sleepers};
use ringleader_shm::frame::Payload;
use ringleader_shm::link::{Lane, Link, Note, Port};
use ringleader_shm::{QuickLock, Watchers};

use super::calls::{CallId, Calls, Ending};
use super::distance::Distance;
use super::inbound::Inbound;
use super::messages::Letter;
use super::questions::Slot;
use super::{Node, Object, Reminder, Waiters};
use crate::protocol::{Card, ObjectId};
use crate::{Error, ErrorKind, WorkerId};

pub(crate) type Peers = Arc<[Arc<Peer>]>;

pub(crate) enum Happening {
    /// The peer has asked to be replaced.
    Retirement,
    /// This process has cancelled what the peer is running.
    Interruption,
}

/// What is done about a peer's process. It is called with no lock held.
pub(crate) trait Overseer: Send + Sync {
    fn can_kill(&self) -> bool;
    /// Ends the process, after which [`Peer::close`] is called.
    fn kill(&self, why: &Error);
    fn note(&self, _: Happening) {}
}

pub(crate) struct Peer {
    pub id: WorkerId,
    pub card: Card,
    pub node: Arc<Node>,
    pub(super) me: Weak<Self>,
    /// Unset until there is a link.
    pub(super) port: OnceLock<Port>,
    pub(super) overseer: Box<dyn Overseer>,
    pub(super) state: QuickLock<State>,
    /// Changes whenever a waiter's condition may have, so that waiters can spin without the lock.
    pub(super) progress: AtomicU64,
    /// A copy of the number of open calls.
    pub(super) load: AtomicUsize,
    /// Above the depth of every job in its private queue, and zero if there is none.
    pub(super) queue_ceiling: AtomicU32,
    /// Messages that were written under an object's lock, in that order.
    pub(super) outbox: Mutex<VecDeque<Letter>>,
    is_alive: AtomicBool,
}

pub(super) struct State {
    /// `None` before it is first used, and once the peer is dead or has broken the protocol.
    pub link: Option<Link>,
    pub calls: Calls,
    pub inbound: Inbound,
    pub distance: Distance,
    /// Why new calls are refused.
    pub refusal: Option<Error>,
    /// Why it is no longer alive.
    pub end: Option<Error>,
    /// Why we killed it.
    pub kill_reason: Option<Error>,
    pub has_answered: bool,
    /// Whether the next job must wake the peer's service thread, to start its executor.
    pub is_first_call: bool,
    /// The unanswered ones, by their numbers.
    pub questions: BTreeMap<u64, Arc<Slot>>,
    /// The object that the latest message was for. The next is likely to be for it too.
    pub addressee: Option<(ObjectId, Weak<dyn Object>)>,
    /// For reading the express lane into. It keeps its memory between frames.
    pub scratch: Option<Box<Payload>>,
    pub time_check: Reminder,
    /// Who waits for room in the queue or in a ring.
    pub room_waiters: Waiters,
    pub watchers: Watchers,
}

/// What a dead peer had been doing.
#[derive(Debug, Clone)]
pub(crate) struct LastDays {
    pub error: Error,
    pub started_a_job: bool,
    pub left_jobs_waiting: bool,
}

impl Peer {
    /// A peer with no link yet.
    pub(super) fn new(node: &Arc<Node>, card: Card, overseer: Box<dyn Overseer>) -> Arc<Self> {
        let state = State {
            link: None,
            calls: Calls::default(),
            inbound: Inbound::default(),
            distance: Distance::default(),
            refusal: node.check_route(&card).err(),
            end: None,
            kill_reason: None,
            has_answered: false,
            is_first_call: card.id == WorkerId::LEADER,
            questions: BTreeMap::new(),
            addressee: None,
            scratch: Some(Box::default()),
            time_check: Reminder::default(),
            room_waiters: Waiters::default(),
            watchers: Watchers::default(),
        };
        Arc::new_cyclic(|me| Self {
            id: card.id,
            card,
            node: node.clone(),
            me: me.clone(),
            port: OnceLock::new(),
            overseer,
            state: QuickLock::new(state),
            progress: AtomicU64::new(0),
            load: AtomicUsize::new(0),
            queue_ceiling: AtomicU32::new(0),
            outbox: Mutex::default(),
            is_alive: AtomicBool::new(true),
        })
    }

    /// A peer that has ended.
    pub(super) fn ended(
        node: &Arc<Node>,
        card: Card,
        overseer: Box<dyn Overseer>,
        why: Error,
    ) -> Arc<Self> {
        let peer = Self::new(node, card, overseer);
        peer.is_alive.store(false, Relaxed);
        let (mut session, why) =
            (peer.lock(), Some(why.on_worker(card.id).with_unknown_outcome(false)));
        (session.state.refusal, session.state.end) = (why.clone(), why);
        drop(session);
        peer
    }

    pub fn handle(&self) -> Arc<Self> {
        self.me.upgrade().expect("a peer lives in an `Arc`")
    }

    /// Whether it is this very process.
    #[inline]
    pub fn is_self(&self) -> bool {
        self.id == self.node.id
    }

    /// What it is running for this process, or was when it died or was last inspected.
    pub fn notes(&self) -> Vec<Note> {
        self.port.get().into_iter().flat_map(Port::peer_notes).collect()
    }

    /// Whether it is having this process killed.
    #[cfg(feature = "bridge")]
    pub fn has_condemned(&self) -> bool {
        self.port.get().is_some_and(Port::is_condemned)
    }

    /// Whether it last waited on the CPU that this thread runs on.
    #[inline]
    pub fn shares_cpu(&self) -> bool {
        self.port.get().is_some_and(Port::shares_cpu)
    }

    #[inline]
    pub(super) fn is_ready(&self, lane: Lane) -> bool {
        self.port.get().is_some_and(|port| port.is_ready(lane))
    }

    pub(super) fn express_sleepers(&self) -> Option<&Sleepers> {
        Some(self.port.get()?.sleepers(Lane::Express))
    }

    pub fn is_alive(&self) -> bool {
        self.is_alive.load(Relaxed) && !self.node.is_inherited()
    }

    /// How many of this process's calls it has not answered.
    #[inline]
    pub fn load(&self) -> usize {
        self.load.load(Relaxed)
    }

    /// Whether a frame seems to be waiting in the express lane.
    #[inline]
    pub fn has_mail(&self) -> bool {
        self.is_ready(Lane::Express)
    }

    /// Reads the express lane. Frames that another thread has taken are handled when it returns.
    pub fn pump(&self) {
        self.lock().pump();
    }

    /// Reads the express lane, unless it is empty or another thread has emptied it.
    #[inline]
    pub fn pump_if_ready(&self) {
        if self.has_mail() {
            self.lock().pump();
        }
    }

    /// The service thread's turn.
    pub(super) fn serve(&self) {
        let mut session = self.lock();
        session.mark_if_watched();
        session.state.link.iter_mut().for_each(Link::exchange_files);
        session.pump();
        drop(session);
        if self.is_ready(Lane::Jobs) {
            self.node.need_executor();
        }
    }

    /// Records the end of the process and fails every call that it has not answered.
    pub fn close(&self, death: Error) -> LastDays {
        let mut session = self.lock();
        session.pump();
        session.drop_inbound();
        let is_unknown = death.is_outcome_unknown() || session.is_cut_short();
        let state = &mut *session.state;
        let error = state.kill_reason.take().map_or(death.clone(), |it| it.with_exit_of(&death));
        let error = error.on_worker(self.id).with_unknown_outcome(is_unknown);
        if state.refusal.as_ref().is_none_or(|refusal| refusal.kind() != ErrorKind::Closed) {
            state.refusal = Some(error.clone().with_unknown_outcome(false));
        }
        state.end = Some(error.clone());
        // If it is gone already, replies were lost with it, and any job may have run.
        let link = state.link.take();
        self.is_alive.store(false, Relaxed);

        let running: Vec<_> = self.notes().iter().map(|note| CallId(note.call)).collect();
        let unanswered = state.calls.open_ids();
        let started_a_job = state.has_answered || !running.is_empty();
        for &call in &unanswered {
            session.finish(
                call,
                match running.contains(&call) || link.is_none() || is_unknown {
                    true => Ending::Finished(Err(error.clone())),
                    false => Ending::Returned(error.clone()),
                },
            );
        }
        session.fail_questions(&error);
        session.wake_room_waiters();
        drop((session, link));
        self.node.remove_peer(self);
        LastDays { error, started_a_job, left_jobs_waiting: !unanswered.is_empty() }
    }

    /// Why it is no longer alive.
    pub fn end(&self) -> Option<Error> {
        self.node.check_process().err().or_else(|| self.lock().state.end.clone())
    }
}

/// Keeps the service thread reading a peer's frames as they come.
pub(crate) struct Watch(Arc<Peer>);

impl Watch {
    /// It calls no other code, so it may be made under a pool's lock.
    pub fn new(peer: &Arc<Peer>) -> Self {
        peer.lock().add_watcher();
        if peer.has_mail() {
            peer.node.endpoint.bells().ring(Bell::SERVICE);
        }
        Self(peer.clone())
    }

    pub fn covers(watches: &[Self], peers: &[Arc<Peer>]) -> bool {
        watches.iter().map(|watch| Arc::as_ptr(&watch.0)).eq(peers.iter().map(Arc::as_ptr))
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        if !self.0.node.is_inherited() {
            self.0.lock().remove_watcher();
        }
    }
}

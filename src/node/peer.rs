//! Another process, as this one sees it: a link, the calls made to it and the jobs from it.

use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};

use ringleader_shm::doorbell::Bell;
use ringleader_shm::link::{Lane, Link, Port};

use super::calls::{CallId, Calls, Ending};
use super::inbound::Inbound;
use super::{Node, Reminder, Waiters};
use crate::{Error, ErrorKind, WorkerId};

/// What is done about a peer's process. It is called with no lock held.
pub(crate) trait Overseer: Send + Sync {
    fn can_kill(&self) -> bool;
    /// Ends the process, after which [`Peer::close`] is called.
    fn kill(&self, why: &Error);
    /// The peer has asked to be replaced.
    fn retire(&self) {}
}

pub(crate) struct Peer {
    pub id: WorkerId,
    pub pid: u32,
    pub node: Arc<Node>,
    pub(super) me: Weak<Self>,
    pub(super) port: Port,
    pub(super) overseer: Box<dyn Overseer>,
    pub(super) state: Mutex<State>,
    /// Changes whenever a waiter's condition may have, so that waiters can spin without the lock.
    pub(super) progress: AtomicU64,
    /// A copy of the number of open calls.
    pub(super) load: AtomicUsize,
    is_alive: AtomicBool,
    /// For each executor thread, the latest call that was told to stop.
    pub(super) cancelled: Box<[AtomicU64]>,
}

pub(super) struct State {
    /// `None` once the peer is dead or has broken the protocol.
    pub link: Option<Link>,
    pub calls: Calls,
    pub inbound: Inbound,
    /// Why new calls are refused.
    pub refusal: Option<Error>,
    /// Why we killed it.
    pub kill_reason: Option<Error>,
    pub has_answered: bool,
    pub time_check: Reminder,
    /// Who waits for room in the queue or in a ring.
    pub room_waiters: Waiters,
    /// How many want the service thread to read every frame.
    pub watchers: usize,
}

/// What a dead peer had been doing.
#[derive(Debug, Clone)]
pub(crate) struct LastDays {
    pub error: Error,
    pub started_a_job: bool,
    pub left_jobs_waiting: bool,
}

impl Peer {
    pub fn new(
        node: &Arc<Node>,
        (id, pid): (WorkerId, u32),
        (link, port): (Link, Port),
        overseer: Box<dyn Overseer>,
    ) -> Arc<Self> {
        let state = State {
            link: Some(link),
            calls: Calls::default(),
            inbound: Inbound::default(),
            refusal: None,
            kill_reason: None,
            has_answered: false,
            time_check: Reminder::default(),
            room_waiters: Waiters::default(),
            watchers: 0,
        };
        let peer = Arc::new_cyclic(|me| Self {
            id,
            pid,
            node: node.clone(),
            me: me.clone(),
            port,
            overseer,
            state: Mutex::new(state),
            progress: AtomicU64::new(0),
            load: AtomicUsize::new(0),
            is_alive: AtomicBool::new(true),
            cancelled: (0..node.rules.threads).map(|_| AtomicU64::new(0)).collect(),
        });
        node.add_peer(&peer);
        peer
    }

    pub fn is_alive(&self) -> bool {
        self.is_alive.load(Relaxed)
    }

    /// How many of this process's calls it has not answered.
    #[inline]
    pub fn load(&self) -> usize {
        self.load.load(Relaxed)
    }

    /// Whether a frame seems to be waiting in the express lane.
    #[inline]
    pub fn has_mail(&self) -> bool {
        self.port.is_ready(Lane::Express)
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
        if session.state.watchers > 0 {
            self.port.sleepers(Lane::Express).mark(Bell::SERVICE, 0);
        }
        session.pump();
    }

    /// Records the end of the process and fails every call that it has not answered.
    pub fn close(&self, death: Error) -> LastDays {
        let mut session = self.lock();
        session.pump();
        let state = &mut *session.state;
        let error = state.kill_reason.take().map_or(death.clone(), |it| it.with_exit_of(&death));
        let error = error.on_worker(self.id);
        if state.refusal.as_ref().is_none_or(|refusal| refusal.kind() != ErrorKind::Closed) {
            state.refusal = Some(error.clone());
        }
        // If it is gone already, replies were lost with it, and any job may have run.
        let link = state.link.take();
        state.inbound = Inbound::default();
        self.is_alive.store(false, Relaxed);

        let running: Vec<_> = self.port.peer_notes().map(|note| CallId(note.call)).collect();
        let unanswered = state.calls.open_ids();
        let started_a_job = state.has_answered || !running.is_empty();
        for &call in &unanswered {
            session.finish(
                call,
                match running.contains(&call) || link.is_none() {
                    true => Ending::Finished(Err(error.clone())),
                    false => Ending::Returned(error.clone()),
                },
            );
        }
        session.wake_room_waiters();
        drop((session, link));
        self.node.remove_peer(self.id);
        LastDays { error, started_a_job, left_jobs_waiting: !unanswered.is_empty() }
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
        self.0.lock().remove_watcher();
    }
}

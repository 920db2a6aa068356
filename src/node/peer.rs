//! Another process, as this one sees it: a link, the calls made to it and the jobs from it.

use std::mem::ManuallyDrop;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::task::Waker;

use ringleader_shm::doorbell::{Bell, Due, Urgency};
use ringleader_shm::frame::{Header, Payload};
use ringleader_shm::link::{Lane, Link, Port};
use ringleader_shm::lock;

use super::calls::{CallId, Calls, Completion, Ending, Receiver, SinkId};
use super::inbound::Inbound;
use super::{Node, Reminder, Waiters};
use crate::protocol::{failure, kind};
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
    state: Mutex<State>,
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
    watchers: usize,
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

    #[inline]
    pub(super) fn lock(&self) -> Session<'_> {
        let later = Later {
            peer: self,
            due: Due::default(),
            waker: ManuallyDrop::new(None),
            rare: ManuallyDrop::new(None),
        };
        Session { peer: self, state: lock(&self.state), later }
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

/// A peer's lock. What must not happen under it happens when it is released.
pub(super) struct Session<'a> {
    pub peer: &'a Peer,
    pub state: MutexGuard<'a, State>,
    // Declared after the guard, so that it is dropped after it.
    pub later: Later<'a>,
}

impl Session<'_> {
    /// Sends what is waiting for room, and handles every frame in the express lane.
    #[inline]
    pub fn pump(&mut self) {
        self.flush();
        if self.is_ready(Lane::Express) {
            self.drain();
        }
    }

    #[inline]
    pub fn flush(&mut self) {
        if self.state.link.as_mut().is_some_and(Link::flush) {
            self.wake_room_waiters();
        }
    }

    #[inline]
    pub fn is_ready(&self, lane: Lane) -> bool {
        self.state.link.as_ref().is_some_and(|link| link.is_ready(lane))
    }

    fn drain(&mut self) {
        let mut payload = Payload::default();
        while let Some(header) = self.receive(Lane::Express, &mut payload) {
            self.dispatch(&header, &mut payload);
        }
    }

    #[inline(always)]
    pub fn receive(&mut self, lane: Lane, payload: &mut Payload) -> Option<Header> {
        let State { link, calls, .. } = &mut *self.state;
        let link = link.as_mut()?;
        if lane == Lane::Express && calls.is_streaming() {
            link.read_ahead(lane);
        }
        match link.receive(lane, payload) {
            Ok(header) => header,
            Err(error) => {
                self.break_off(&error);
                None
            }
        }
    }

    /// Handles a frame of the express lane.
    #[inline]
    pub fn dispatch(&mut self, header: &Header, payload: &mut Payload) {
        self.state.has_answered |= matches!(header.kind, kind::VALUE | kind::FAILURE);
        let is_sink = |receiver: &Receiver| matches!(receiver, Receiver::Sink(..));
        if header.kind == kind::VALUE
            && let Some(Receiver::Sink(sink, token)) =
                self.state.calls.remove_if_plain(CallId(header.call), is_sink)
        {
            self.update_load();
            let batch = self.later.batch_for(sink);
            return batch
                .push(Completion { token, ending: Ending::Finished(Ok(std::mem::take(payload))) });
        }
        let ending = match header.kind {
            kind::VALUE => Ending::Finished(Ok(std::mem::take(payload))),
            kind::FAILURE => Ending::Finished(Err(failure::decode(payload))),
            kind::RETURNED => Ending::Returned(Error::new(ErrorKind::Cancelled, "taken back")),
            _ => return self.dispatch_control(header, payload),
        };
        self.finish(CallId(header.call), ending);
    }

    #[cold]
    fn dispatch_control(&mut self, header: &Header, payload: &mut Payload) {
        let call = CallId(header.call);
        match header.kind {
            kind::REVOKE => self.revoke_inbound(header),
            kind::STARTED => self.report(call, None),
            kind::EVENT => self.report(call, Some((header.task, std::mem::take(payload)))),
            kind::RETIRING => {
                self.refuse_and_stop(Error::new(ErrorKind::Closed, "the worker was recycled"));
                self.later.then(|peer| peer.overseer.retire());
            }
            other => self.break_off(&format_args!("a frame has the unknown kind {other}")),
        }
    }

    /// Gives up on a peer whose frames can no longer be trusted.
    #[cold]
    fn break_off(&mut self, why: &dyn std::fmt::Display) {
        self.state.link = None;
        self.kill(Error::new(
            ErrorKind::WorkerDied,
            format!("killed for breaking the protocol: {why}"),
        ));
    }

    pub fn kill(&mut self, why: Error) {
        self.state.refusal.get_or_insert_with(|| why.clone().on_worker(self.peer.id));
        self.state.kill_reason.get_or_insert_with(|| why.clone());
        self.later.then(move |peer| peer.overseer.kill(&why));
    }

    /// Sends a frame that has no payload, which cannot fail.
    pub fn signal(&mut self, lane: Lane, header: Header, urgency: Urgency) {
        if let Some(link) = &mut self.state.link {
            let _ = link.send(lane, &header, &Payload::default(), urgency);
        }
    }

    /// Tells spinning waiters to look again.
    #[inline]
    pub fn stir(&mut self) {
        self.peer.progress.store(self.peer.progress.load(Relaxed) + 1, Relaxed);
    }

    pub fn wake_room_waiters(&mut self) {
        self.stir();
        self.later.wake(self.state.room_waiters.drain());
    }

    /// The caller must pump afterwards.
    pub fn add_watcher(&mut self) {
        self.state.watchers += 1;
        if self.state.watchers == 1 {
            self.peer.port.sleepers(Lane::Express).mark(Bell::SERVICE, 0);
        }
    }

    pub fn remove_watcher(&mut self) {
        self.state.watchers -= 1;
        // Whenever the service bell is rung the service thread pumps, so no ring is absorbed here.
        if self.state.watchers == 0 {
            self.peer.port.sleepers(Lane::Express).unmark(Bell::SERVICE);
        }
    }
}

impl Drop for Session<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        if let Some(link) = &mut self.state.link {
            self.later.due = link.take_due();
        }
    }
}

/// System calls, and calls into other code, that wait for the end of a [`Session`].
pub(super) struct Later<'a> {
    peer: &'a Peer,
    due: Due,
    /// One is common, and must not cost an allocation.
    waker: ManuallyDrop<Option<Waker>>,
    /// `run` empties both, so they need no drop code of their own on the dispatch path.
    rare: ManuallyDrop<Option<Box<Rare>>>,
}

type Chore = Box<dyn FnOnce(&Peer)>;

#[derive(Default)]
struct Rare {
    wakers: Vec<Waker>,
    chores: Vec<Chore>,
    batches: Vec<(SinkId, Vec<Completion>)>,
}

impl Later<'_> {
    #[inline]
    pub fn wake(&mut self, wakers: impl IntoIterator<Item = Waker>) {
        for waker in wakers {
            match *self.waker {
                None => *self.waker = Some(waker),
                Some(_) => self.rare.get_or_insert_default().wakers.push(waker),
            }
        }
    }

    pub fn then(&mut self, chore: impl FnOnce(&Peer) + 'static) {
        self.rare.get_or_insert_default().chores.push(Box::new(chore));
    }

    /// The completions that `sink` will be given.
    #[inline]
    pub fn batch_for(&mut self, sink: SinkId) -> &mut Vec<Completion> {
        let batches = &mut self.rare.get_or_insert_default().batches;
        let at = batches.iter().rposition(|batch| batch.0 == sink).unwrap_or_else(|| {
            let expected = if batches.is_empty() { self.peer.load() + 1 } else { 1 };
            batches.push((sink, Vec::with_capacity(expected.min(512))));
            batches.len() - 1
        });
        &mut batches[at].1
    }

    #[inline(never)]
    fn run(&mut self) {
        self.peer.port.ring(self.due);
        self.waker.take().into_iter().for_each(Waker::wake);
        if let Some(rare) = self.rare.take() {
            rare.wakers.into_iter().for_each(Waker::wake);
            rare.chores.into_iter().for_each(|chore| chore(self.peer));
            for (SinkId(at), batch) in rare.batches {
                // A pool stays busy until it has been told of these jobs.
                let sink = lock(&self.peer.node.busy_pools)[at].clone();
                sink.complete(self.peer, batch);
            }
        }
    }
}

impl Drop for Later<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        if !self.due.is_empty() || self.waker.is_some() || self.rare.is_some() {
            self.run();
        }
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

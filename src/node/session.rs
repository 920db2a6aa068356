//! Work under a peer's lock: reading its frames, and putting off what must happen outside.

use std::mem::ManuallyDrop;

use std::sync::atomic::Ordering::Relaxed;
use std::task::Waker;

use ringleader_shm::doorbell::{Due, Urgency};
use ringleader_shm::frame::{Header, Payload};
use ringleader_shm::link::{Lane, Link};
use ringleader_shm::{QuickGuard, lock};

use super::calls::{CallId, Completion, Ending, SinkId, Taker};
use super::peer::{Happening, Peer, State};
use crate::protocol::{failure, flag, kind};
use crate::{Error, ErrorKind, Result};

impl Peer {
    #[inline(always)]
    pub(super) fn lock(&self) -> Session<'_> {
        self.node.generation.assert_current();
        let later = Later {
            peer: self,
            due: Due::default(),
            waker: ManuallyDrop::new(None),
            rare: ManuallyDrop::new(None),
        };
        Session { peer: self, state: self.state.lock(), later }
    }
}

fn recycled() -> Error {
    Error::new(ErrorKind::Closed, "the worker was recycled")
}

/// A peer's lock. What must not happen under it happens when it is released.
pub(super) struct Session<'a> {
    pub peer: &'a Peer,
    pub state: QuickGuard<'a, State>,
    // Declared after the guard, so that it is dropped after it.
    pub later: Later<'a>,
}

impl Session<'_> {
    /// Sends what is waiting for room, and handles every frame in the express lane.
    #[inline(always)]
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

    #[inline]
    pub fn has_backlog(&self) -> bool {
        self.state.link.as_ref().is_some_and(|link| link.has_backlog(Lane::Express))
    }

    fn drain(&mut self) {
        let mut payload = self.state.scratch.take().unwrap_or_default();
        while let Some(header) = self.receive(Lane::Express, &mut payload) {
            match header.kind {
                kind::MESSAGE if self.deliver_run(header, &mut payload) => break,
                kind::MESSAGE => {}
                _ => self.dispatch(header, &mut payload),
            }
        }
        payload.rewind();
        self.state.scratch = Some(payload);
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
    #[inline(always)]
    pub fn dispatch(&mut self, header: Header, payload: &mut Payload) {
        self.state.has_answered |= matches!(header.kind, kind::VALUE | kind::FAILURE);
        let call = CallId(header.call);
        match self.state.calls.taker(call).filter(|_| header.kind == kind::VALUE) {
            None => return self.dispatch_other(header, payload),
            Some(Taker::Caller) => self.state.calls.end_plain(call, Some(payload)),
            Some(Taker::Sink(sink, token)) => {
                self.state.calls.end_plain(call, None);
                let ending = Ending::Finished(Ok(std::mem::take(payload)));
                self.later.batch_for(sink).push(Completion { token, ending });
            }
        }
        self.update_load();
    }

    #[inline(never)]
    fn dispatch_other(&mut self, header: Header, payload: &mut Payload) {
        let ending = match header.kind {
            kind::VALUE => Ending::Finished(Ok(std::mem::take(payload))),
            kind::FAILURE => Ending::Finished(Err(failure::decode(payload))),
            kind::RETURNED if header.flags & flag::NO_DESCRIPTORS != 0 => {
                let why =
                    "the worker has no free descriptor (see `ulimit -n`), and is being replaced";
                let error = Error::new(ErrorKind::Closed, why).on_worker(self.peer.id);
                Ending::Returned(self.state.refusal.insert(error).clone())
            }
            kind::RETURNED if header.flags & flag::RETIRED != 0 => Ending::Returned(
                self.state
                    .refusal
                    .get_or_insert_with(|| recycled().on_worker(self.peer.id))
                    .clone(),
            ),
            kind::RETURNED => Ending::Returned(Error::new(ErrorKind::Cancelled, "taken back")),
            kind::MESSAGE | kind::QUESTION | kind::ANSWER => {
                return self.deliver(header, payload);
            }
            _ => return self.dispatch_control(&header, payload),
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
                self.refuse_and_stop(recycled());
                self.later.then(|peer| peer.overseer.note(Happening::Retirement));
            }
            kind::NUDGE => {}
            kind::DRAIN => self.state.link.iter_mut().for_each(|link| link.report(Lane::Express)),
            kind::LOG => self.receive_log(*header, std::mem::take(payload)),
            kind::MOMENT => self.receive_moment(payload),
            kind::NOTICE | kind::PROPOSAL | kind::RELEASE => {
                self.receive_notice(*header, std::mem::take(payload))
            }
            kind::FINDINGS => self.receive_findings(header),
            kind::ENDED => self.receive_end(header),
            kind::LINKED => self.complete_link(payload),
            other => self.break_off(&format_args!("a frame has the unknown kind {other}")),
        }
    }

    /// Gives up on a peer whose frames can no longer be trusted.
    #[cold]
    pub fn break_off(&mut self, why: &dyn std::fmt::Display) {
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

    /// Sends a frame in the express lane. One for a peer that has ended is dropped.
    #[inline(always)]
    pub fn send(&mut self, header: &Header, payload: &Payload, urgency: Urgency) -> Result<()> {
        let Some(link) = &mut self.state.link else { return Ok(()) };
        Ok(link.send(Lane::Express, header, payload, urgency)?)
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
        self.state.watchers.add(self.peer.express_sleepers());
    }

    pub fn mark_if_watched(&self) {
        self.state.watchers.renew(self.peer.express_sleepers());
    }

    pub fn remove_watcher(&mut self) {
        self.state.watchers.remove(self.peer.express_sleepers());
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
    #[inline(always)]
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
        self.peer.port.get().into_iter().for_each(|port| port.ring(self.due));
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

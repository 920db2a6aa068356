//! The scheduler's real surroundings: peers that jobs go to, and mailboxes that outcomes go to.

use std::sync::Arc;
use std::task::Waker;
use std::time::Instant;

use slab::Slab;

use super::world::{JobKey, World};
use crate::node::{CallId, Node, Outcome, Peer, Place, Receiver, Refusal, SinkId, Waiters};
use crate::protocol::flag;
use crate::task::{Options, Request};
use crate::{Error, WorkerId};

#[derive(Debug, Clone, Copy)]
pub(crate) struct MailboxId(pub(super) usize);

/// Where a job's outcome goes.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Address {
    /// Nowhere; a failure is logged.
    Log,
    /// Into a mailbox, marked with a number of the owner's choice.
    Mailbox(MailboxId, usize),
}

pub(crate) struct Delivery {
    pub number: usize,
    pub worker: Option<WorkerId>,
    pub outcome: Outcome,
}

#[derive(Default)]
pub(super) struct Mailbox {
    pub deliveries: Vec<Delivery>,
    /// Jobs that will still deliver here.
    pub expected: usize,
    /// Its owner is gone, and it is removed when nothing more is expected.
    pub is_abandoned: bool,
    /// The waiter for a single job, who must also hear of each move of that job.
    pub waker: Option<Waker>,
    /// Where the waiter for many jobs stands among the listeners.
    pub place: Place,
}

pub(super) struct Ticket {
    pub request: Request,
    pub address: Address,
}

/// What has been decided under the pool's lock, and must be done outside it.
#[derive(Default)]
pub(super) struct Errands {
    pub wakers: Vec<Waker>,
    revocations: Vec<(Arc<Peer>, Vec<CallId>)>,
    cancellations: Vec<(Arc<Peer>, CallId)>,
    warnings: Vec<Error>,
    /// Dropping options can wake the reader of a job's events.
    spent: Vec<Options>,
}

impl Errands {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.wakers.is_empty()
            && self.revocations.is_empty()
            && self.cancellations.is_empty()
            && self.warnings.is_empty()
            && self.spent.is_empty()
    }

    pub fn run(self, node: &Node) {
        drop(self.spent);
        self.wakers.into_iter().for_each(Waker::wake);
        self.revocations.into_iter().for_each(|(peer, calls)| peer.revoke(calls));
        self.cancellations.into_iter().for_each(|(peer, call)| peer.cancel(call));
        self.warnings.into_iter().for_each(|error| node.warn(error));
    }
}

#[derive(Default)]
pub(super) struct Switchboard {
    /// The pool's place among the node's busy ones, while it has jobs.
    pub sink: Option<SinkId>,
    /// That of all its jobs.
    pub depth: u16,
    /// Every worker that the scheduler knows, by id.
    pub peers: Arc<[Arc<Peer>]>,
    pub mailboxes: Slab<Mailbox>,
    pub abandoned_mailboxes: usize,
    /// Waiters for any delivery or change of peers.
    pub listeners: Waiters,
    pub room_waiters: Waiters,
    pub errands: Errands,
    /// Something has happened that a spinning waiter should look at.
    pub is_stirred: bool,
}

impl Switchboard {
    #[inline]
    pub fn position(&self, worker: WorkerId) -> Option<usize> {
        // Until a worker is replaced, their ids have no gaps.
        let guess = worker.get().wrapping_sub(self.peers.first()?.id.get()) as usize;
        match self.peers.get(guess) {
            Some(peer) if peer.id == worker => Some(guess),
            _ => self.peers.binary_search_by_key(&worker, |peer| peer.id).ok(),
        }
    }

    #[inline]
    pub fn peer(&self, worker: WorkerId) -> &Arc<Peer> {
        &self.peers[self.position(worker).expect("the scheduler names only known workers")]
    }

    pub fn set_peers(&mut self, mut peers: Vec<Arc<Peer>>) {
        peers.sort_by_key(|peer| peer.id);
        peers.dedup_by_key(|peer| peer.id);
        self.peers = peers.into();
        self.is_stirred = true;
        self.errands.wakers.extend(self.listeners.drain().chain(self.room_waiters.drain()));
    }
}

impl World<Ticket> for Switchboard {
    fn now(&self) -> Instant {
        Instant::now()
    }

    #[inline]
    fn load(&self, worker: WorkerId) -> usize {
        self.peer(worker).load()
    }

    fn host(&self, worker: WorkerId) -> u32 {
        self.peer(worker).card.host
    }

    #[inline]
    fn send(&mut self, worker: WorkerId, key: JobKey, job: &Ticket) -> Result<CallId, Refusal> {
        let flags = if let Address::Log = job.address {
            flag::MOVABLE | flag::UNWANTED
        } else {
            flag::MOVABLE
        };
        let sink = self.sink.expect("a pool that has a job is busy");
        let call = self.peer(worker).submit(
            &job.request,
            flags,
            self.depth,
            Receiver::Sink(sink, key.0),
        )?;
        if let Address::Mailbox(mailbox, _) = job.address
            && let Some(waker) = self.mailboxes[mailbox.0].waker.take()
        {
            self.errands.wakers.push(waker);
        }
        self.is_stirred = true;
        Ok(call)
    }

    fn revoke(&mut self, worker: WorkerId, call: CallId) {
        let peer = self.peer(worker).clone();
        match self.errands.revocations.iter_mut().find(|(it, _)| it.id == worker) {
            Some((_, calls)) => calls.push(call),
            None => self.errands.revocations.push((peer, vec![call])),
        }
    }

    fn cancel(&mut self, worker: WorkerId, call: CallId) {
        self.errands.cancellations.push((self.peer(worker).clone(), call));
    }

    #[inline(always)]
    fn end(&mut self, mut job: Ticket, worker: Option<WorkerId>, outcome: Outcome) {
        let outcome = outcome.map_err(|error| error.in_task(job.request.task.name()));
        if let Some(options) = job.request.options.take() {
            self.errands.spent.push(*options);
        }
        self.is_stirred = true;
        let Address::Mailbox(MailboxId(at), number) = job.address else {
            return self.errands.warnings.extend(outcome.err());
        };
        let mailbox = &mut self.mailboxes[at];
        mailbox.expected -= 1;
        if !mailbox.is_abandoned {
            mailbox.deliveries.push(Delivery { number, worker, outcome });
            if let Some(waker) = mailbox.waker.take() {
                self.errands.wakers.push(waker);
            }
            if !self.listeners.is_empty() {
                self.errands.wakers.extend(self.listeners.drain());
            }
        } else if mailbox.expected == 0 {
            self.mailboxes.remove(at);
            self.abandoned_mailboxes -= 1;
        }
    }

    fn forget(&mut self, worker: WorkerId) {
        self.set_peers(self.peers.iter().filter(|peer| peer.id != worker).cloned().collect());
    }
}

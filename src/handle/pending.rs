//! A job that has been submitted.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use ringleader_shm::frame::Payload;
use rkyv::Archive;

use super::View;
use crate::codec::Checked;
use crate::node::{AsyncWait, CallId, Node, Outcome, Peer, Reply};
use crate::scheduler::{Delivery, Dispatcher, JobKey, MailboxId, Tracked};
use crate::task::{Decode, Task};
use crate::{Error, Result, WorkerId};

/// The right to a job's outcome.
pub(crate) enum Claim {
    Direct(Arc<Peer>, CallId),
    Pooled(Arc<Dispatcher>, JobKey, MailboxId),
    /// The job was not accepted.
    Refused(Error),
    /// The outcome has been taken, or was never wanted.
    Spent,
}

/// A job's outcome, with what an error about it must name.
pub(crate) struct Finished {
    pub task: &'static Task,
    pub worker: Option<WorkerId>,
    pub outcome: Outcome,
}

impl Finished {
    #[inline]
    pub fn decode<T>(self, decode: Decode<T>) -> Result<T> {
        decode(&mut self.outcome?).map_err(|error| undecodable(error, self.task, self.worker))
    }
}

#[cold]
pub(super) fn undecodable(error: Error, task: &Task, worker: Option<WorkerId>) -> Error {
    let error = error.during("cannot decode its result").in_task(task.name());
    worker.into_iter().fold(error, Error::on_worker)
}

/// The future result of a job: wait for it, or `.await` it on any runtime.
///
/// Dropping it discards the result. The job still runs, unless it was [cancelled](Self::cancel).
pub struct Pending<T> {
    task: &'static Task,
    decode: Decode<T>,
    claim: Claim,
    polling: AsyncWait,
}

impl<T> Pending<T> {
    #[inline]
    pub(crate) fn new(task: &'static Task, decode: Decode<T>, claim: Claim) -> Self {
        Self { task, decode, claim, polling: AsyncWait::default() }
    }

    /// Blocks until the job has ended.
    #[inline]
    pub fn wait(mut self) -> Result<T> {
        self.wait_until(None).expect("only a deadline ends a wait unmet")
    }

    /// Blocks for at most `timeout`. `None` means that the job has not ended; it goes on.
    /// A result is given once: asking again is an `Invalid` error.
    pub fn wait_timeout(&mut self, timeout: Duration) -> Option<Result<T>> {
        self.wait_until(Instant::now().checked_add(timeout))
    }

    /// Whether [`wait`](Self::wait) would return at once.
    pub fn is_ready(&self) -> bool {
        match &self.claim {
            claim if claim.is_inherited() => true,
            Claim::Direct(peer, call) => peer.is_answered(*call),
            Claim::Pooled(pool, key, mailbox) => Tracked::new(pool, *key, *mailbox).is_ready(),
            Claim::Refused(_) | Claim::Spent => true,
        }
    }

    /// Stops the job, which then fails with `Cancelled`. It does not block.
    ///
    /// A queued job is dropped. A running one [can see it](crate::Context::is_cancelled), and its
    /// worker is killed unless it returns within the
    /// [grace](crate::ClusterBuilder::cancel_grace). A job that has ended keeps its result.
    pub fn cancel(&self) {
        match &self.claim {
            claim if claim.is_inherited() => {}
            Claim::Direct(peer, call) => peer.cancel(*call),
            Claim::Pooled(pool, key, _) => pool.cancel(*key),
            Claim::Refused(_) | Claim::Spent => {}
        }
    }

    /// Blocks until the job has ended, and gives its result in place.
    pub fn into_view(mut self) -> Result<View<T>>
    where
        T: Archive<Archived: Checked>,
    {
        let mut payload = Payload::default();
        let ended = self.claim.fetch(self.task, None, &mut payload);
        let ended = ended.expect("only a deadline ends a wait unmet");
        self.claim = Claim::Spent;
        let worker = ended?;
        View::new(payload).map_err(|error| undecodable(error, self.task, worker))
    }

    #[inline(always)]
    pub(super) fn is_spent(&self) -> bool {
        matches!(self.claim, Claim::Spent)
    }

    #[inline(always)]
    fn wait_until(&mut self, deadline: Option<Instant>) -> Option<Result<T>> {
        let mut payload = Payload::default();
        let ended = match &self.claim {
            Claim::Direct(peer, call)
                if !peer.node.is_inherited() && peer.take_next_reply(*call, true, &mut payload) =>
            {
                Ok(Some(peer.id))
            }
            claim => claim.fetch(self.task, deadline, &mut payload)?,
        };
        Some(self.spend(ended, &mut payload))
    }

    #[inline(always)]
    fn spend(&mut self, ended: Ended, payload: &mut Payload) -> Result<T> {
        self.claim = Claim::Spent;
        let worker = ended?;
        (self.decode)(payload).map_err(|error| undecodable(error, self.task, worker))
    }
}

impl Claim {
    fn node(&self) -> Option<&Node> {
        match self {
            Self::Direct(peer, _) => Some(&peer.node),
            Self::Pooled(pool, ..) => Some(&pool.node),
            Self::Refused(_) | Self::Spent => None,
        }
    }

    fn is_inherited(&self) -> bool {
        self.node().is_some_and(Node::is_inherited)
    }

    fn fetch(&self, task: &Task, deadline: Option<Instant>, into: &mut Payload) -> Option<Ended> {
        match self {
            _ if self.is_inherited() => Some(self.refusal(task)),
            Self::Direct(peer, call) => {
                peer.node.wait(Reply::new(peer, *call, into), deadline).map(|it| from(peer, it))
            }
            Self::Pooled(pool, key, mailbox) => pool
                .node
                .wait(Tracked::new(pool, *key, *mailbox), deadline)
                .map(|it| unpack(it, into)),
            Self::Refused(_) | Self::Spent => Some(self.refusal(task)),
        }
    }

    fn poll(
        &self,
        task: &Task,
        polling: &mut AsyncWait,
        context: &Context<'_>,
        into: &mut Payload,
    ) -> Poll<Ended> {
        match self {
            _ if self.is_inherited() => Poll::Ready(self.refusal(task)),
            Self::Direct(peer, call) => {
                let reply = &mut Reply::new(peer, *call, into);
                polling.poll_now(&peer.node, reply, context).map(|it| from(peer, it))
            }
            Self::Pooled(pool, key, mailbox) => {
                let tracked = &mut Tracked::new(pool, *key, *mailbox);
                polling.poll_now(&pool.node, tracked, context).map(|it| unpack(it, into))
            }
            Self::Refused(_) | Self::Spent => Poll::Ready(self.refusal(task)),
        }
    }

    #[cold]
    fn refusal(&self, task: &Task) -> Ended {
        self.node().map_or(Ok(()), Node::check_process)?;
        Err(match self {
            Self::Refused(error) => error.clone(),
            _ => Error::invalid("its result has already been taken").in_task(task.name()),
        })
    }

    /// Says that the outcome will never be taken.
    fn give_up(&self) {
        match self {
            _ if self.is_inherited() => {}
            Self::Direct(peer, call) => peer.abandon(*call),
            Self::Pooled(pool, _, mailbox) => pool.close_mailbox(*mailbox, std::iter::empty()),
            Self::Refused(_) | Self::Spent => {}
        }
    }
}

/// A job's error; or the worker that its result, which has been put in a payload, came from.
type Ended = Result<Option<WorkerId>>;

#[inline]
fn from(peer: &Peer, outcome: Result<()>) -> Ended {
    outcome.map(|()| Some(peer.id))
}

fn unpack(delivery: Delivery, into: &mut Payload) -> Ended {
    *into = delivery.outcome?;
    Ok(delivery.worker)
}

impl<T> Future for Pending<T> {
    type Output = Result<T>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<T>> {
        let (this, mut payload) = (self.get_mut(), Payload::default());
        if !matches!(this.claim, Claim::Refused(_) | Claim::Spent)
            && this.polling.steps_aside(context)
        {
            return Poll::Pending;
        }
        let ended = match &this.claim {
            Claim::Direct(peer, call)
                if !peer.node.is_inherited()
                    && peer.take_next_reply(*call, this.polling.is_new(), &mut payload) =>
            {
                this.polling.finish();
                Poll::Ready(Ok(Some(peer.id)))
            }
            claim => claim.poll(this.task, &mut this.polling, context, &mut payload),
        };
        ended.map(|ended| this.spend(ended, &mut payload))
    }
}

impl<T> Drop for Pending<T> {
    #[inline(always)]
    fn drop(&mut self) {
        if !self.is_spent() {
            self.claim.give_up();
        }
    }
}

impl<T> fmt::Debug for Pending<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pending").field("task", &self.task.name()).finish_non_exhaustive()
    }
}

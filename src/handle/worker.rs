//! A handle on one worker process.

use std::borrow::Cow;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use super::archived::{Handle, Words, archive_handle, malformed};
use super::pending::undecodable;
use super::verbs::{Target, define_verbs, submit_to_pool};
use super::{Claim, Pending};
use crate::node::{CallId, Condition, Headway, Node, Peer, Receiver, Reply, Room};
use crate::protocol::{Card, flag};
use crate::scheduler::Dispatcher;
use crate::task::{Decode, Request};
use crate::{Result, WorkerId};

/// One worker process. It runs this process's jobs in the order in which they were submitted.
///
/// Clones are cheap, and any number of threads may use them at once. Once the process has ended,
/// every job fails at once; a replacement is another `Worker`.
///
/// It can be an argument or a result, and works in any process of its cluster. The leader is a
/// `Worker` too: its jobs run on threads that start with the first one, and that cannot be killed.
#[derive(Clone)]
pub struct Worker(pub(crate) Arc<Peer>);

impl Worker {
    /// Its number in the cluster.
    pub fn id(&self) -> WorkerId {
        self.0.id
    }

    /// Its process id, on its own host.
    pub fn pid(&self) -> u32 {
        self.0.card.pid
    }

    /// Whether it shares this process's host, and so its memory.
    pub fn is_local(&self) -> bool {
        !self.0.is_distant()
    }

    /// Whether its process exists. One that is stopped in a debugger is alive.
    pub fn is_alive(&self) -> bool {
        self.0.node.catch_up();
        self.0.is_alive()
    }

    /// [Cancels](crate::Pending::cancel) what it is running for this process, and returns how many
    /// jobs that is. Queued jobs go on, and an idle worker is left alone.
    pub fn interrupt(&self) -> usize {
        self.0.interrupt()
    }

    define_verbs!();

    #[inline]
    fn target(&self) -> Cow<'_, Self> {
        Cow::Borrowed(self)
    }

    /// Sends a request that other workers may get too.
    pub(crate) fn send(&self, request: &Request, flags: u8) -> Result<Claim> {
        let call = self.0.submit(request, flags, self.0.node.depth(), Receiver::Caller(None))?;
        Ok(Claim::Direct(self.0.clone(), call))
    }
}

impl Target for Worker {
    #[inline]
    fn node(&self) -> &Node {
        &self.0.node
    }

    fn room(&self) -> impl Condition<Output = ()> + Send {
        Room::in_queue(&self.0)
    }

    #[inline]
    fn seems_to_have_room(&self) -> bool {
        self.0.load() < self.0.node.rules.queue_limit
    }

    fn submit(&self, request: &mut Request, is_awaited: bool) -> Result<Claim> {
        // Retrying is the scheduler's work. A dead worker refuses the job below, with the cause.
        if request.has_retries() && self.0.is_alive() {
            Ok(submit_to_pool(
                &Dispatcher::of_one(&self.0, self.0.node.depth()),
                request.take(),
                is_awaited,
            ))
        } else if is_awaited {
            self.send(request, 0)
        } else {
            self.0.submit(request, flag::UNWANTED, self.0.node.depth(), Receiver::Log)?;
            Ok(Claim::Spent)
        }
    }

    #[inline(always)]
    fn submit_awaited(&self, request: &mut Request) -> Claim {
        match self.0.try_submit(request) {
            Some(call) => Claim::Direct(self.0.clone(), call),
            None => self.submit(request, true).unwrap_or_else(Claim::Refused),
        }
    }

    /// The same as submitting and waiting, without a `Pending` to fill in and count references for.
    #[inline(always)]
    fn run<T>(&self, request: &mut Request, decode: Decode<T>) -> Result<T> {
        if request.options.is_some() {
            return Pending::new(request.task, decode, self.submit(request, true)?).wait();
        }
        exchange(&self.0, request)?;
        decode(&mut request.payload).map_err(|it| undecodable(it, request.task, Some(self.id())))
    }
}

/// Replaces a request's arguments with its result.
#[inline]
fn exchange(peer: &Arc<Peer>, request: &mut Request) -> Result<()> {
    match peer.call_alone(request) {
        Headway::Answered => Ok(()),
        Headway::Sent(call) => exchange_slowly(peer, request, Some(call)),
        Headway::NotSent => exchange_slowly(peer, request, None),
    }
}

#[inline(never)]
fn exchange_slowly(peer: &Arc<Peer>, request: &mut Request, sent: Option<CallId>) -> Result<()> {
    let call = match sent {
        Some(call) => call,
        None => peer.submit(request, 0, peer.node.depth(), Receiver::Caller(None))?,
    };
    request.payload.clear();
    peer.node.wait_for(Reply::new(peer, call, &mut request.payload))
}

impl Handle for Worker {
    fn to_words(&self) -> Result<Vec<u64>> {
        Ok([&self.0.node.identity.cluster[..], &self.0.card.to_words()].concat())
    }

    fn from_words(words: Words) -> Result<Self> {
        let (&cluster, card) = words.numbers.split_first_chunk().ok_or_else(malformed)?;
        Ok(Self(Node::of(cluster)?.peer_for(Card::from_words(card)?)))
    }
}

archive_handle!(Worker);

impl PartialEq for Worker {
    fn eq(&self, other: &Self) -> bool {
        self.id() == other.id() && Arc::ptr_eq(&self.0.node, &other.0.node)
    }
}

impl Eq for Worker {}

impl Hash for Worker {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.id().hash(state);
    }
}

impl From<&Worker> for WorkerId {
    fn from(worker: &Worker) -> Self {
        worker.id()
    }
}

impl From<Worker> for WorkerId {
    fn from(worker: Worker) -> Self {
        worker.id()
    }
}

impl fmt::Debug for Worker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Worker").field("id", &self.id().get()).field("pid", &self.pid()).finish()
    }
}

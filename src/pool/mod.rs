//! A group of workers that is used as one.

mod broadcast;
mod feed;
mod map;
mod members;
mod reduce;
mod stream;

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fmt;
use std::sync::{Arc, Mutex, OnceLock};

pub(crate) use broadcast::Broadcast;
pub use feed::IntoJob;
pub use map::{Map, MapUnordered};
pub use stream::{MapStream, MapUnorderedStream};

use ringleader_shm::lock;

use crate::handle::Claim;
use crate::handle::archived::{Handle, Words, archive_handle, malformed};
use crate::handle::verbs::{Target, define_verbs, submit_to_pool};
use crate::node::{Condition, Node, Peer, Selection};
use crate::protocol::{Card, Post};
use crate::scheduler::{Dispatcher, PoolRoom};
use crate::task::Request;
use crate::{Result, Worker, WorkerId};

/// Some workers, of which each job gets the least busy.
///
/// A job that crashes, hangs or is cancelled costs only itself: the jobs queued behind it move to
/// other workers, and use up no retries. Small jobs are sent ahead in batches, and are taken back
/// within milliseconds if they wait behind a slow one while another worker is idle.
///
/// Clones are cheap, and any number of threads may use them at once. It can be an argument or a
/// result. Each process then places its own jobs, and knows nothing of the others'.
#[derive(Clone)]
pub struct Pool(Arc<Crew>);

struct Crew {
    node: Arc<Node>,
    makeup: Makeup,
    /// A dispatcher for each depth of calls, made on first use.
    outermost: OnceLock<Arc<Dispatcher>>,
    nested: Mutex<BTreeMap<u16, Arc<Dispatcher>>>,
}

enum Makeup {
    Posts(Selection),
    One(Arc<Peer>),
}

impl Pool {
    fn new(node: Arc<Node>, makeup: Makeup) -> Self {
        Self(Arc::new(Crew { node, makeup, outermost: OnceLock::new(), nested: Mutex::default() }))
    }

    pub(crate) fn of_posts(node: &Arc<Node>, selection: Selection) -> Self {
        Self::new(node.clone(), Makeup::Posts(selection))
    }

    /// The dispatcher for the jobs that this thread submits now.
    #[inline]
    pub(crate) fn target(&self) -> Cow<'_, Arc<Dispatcher>> {
        match self.0.node.depth() {
            // The parent's may have been locked by one of its other threads.
            _ if self.0.node.is_inherited() => {
                Cow::Owned(Dispatcher::of_posts(&self.0.node, Selection::Shared, 0))
            }
            0 => Cow::Borrowed(self.0.outermost.get_or_init(|| self.new_dispatcher(0))),
            depth => Cow::Owned(
                lock(&self.0.nested)
                    .entry(depth)
                    .or_insert_with(|| self.new_dispatcher(depth))
                    .clone(),
            ),
        }
    }

    fn new_dispatcher(&self, depth: u16) -> Arc<Dispatcher> {
        self.0.node.catch_up();
        match &self.0.makeup {
            Makeup::Posts(selection) => {
                Dispatcher::of_posts(&self.0.node, selection.clone(), depth)
            }
            Makeup::One(peer) => Dispatcher::of_one(peer, depth),
        }
    }

    /// Its living workers, by id.
    pub fn workers(&self) -> Vec<Worker> {
        self.0.node.catch_up();
        let peers = match &self.0.makeup {
            Makeup::Posts(selection) => self.0.node.staff(selection).0,
            Makeup::One(peer) => vec![peer.clone()],
        };
        peers.into_iter().filter(|peer| peer.is_alive()).map(Worker).collect()
    }

    /// [Interrupts](Worker::interrupt) each of its workers, and returns how many jobs that is.
    pub fn interrupt(&self) -> usize {
        self.workers().iter().map(Worker::interrupt).sum()
    }

    define_verbs!();
}

impl Target for Arc<Dispatcher> {
    fn node(&self) -> &Node {
        &self.node
    }
    fn room(&self) -> impl Condition<Output = ()> + Send {
        PoolRoom::new(self)
    }

    fn seems_to_have_room(&self) -> bool {
        // The choice of a worker needs their loads up to date.
        self.pump();
        self.room().poll(None).is_some()
    }

    fn submit(&self, request: &mut Request, is_awaited: bool) -> Result<Claim> {
        if !is_awaited {
            self.check_hope().map_err(|error| error.in_task(request.task.name()))?;
        }
        Ok(submit_to_pool(self, request.take(), is_awaited))
    }
}

/// A pool of this one worker. When it is gone, the pool is `Closed`.
impl From<Worker> for Pool {
    fn from(worker: Worker) -> Self {
        Self::new(worker.0.node.clone(), Makeup::One(worker.0))
    }
}

const SHARED: u64 = 0;
const ONLY: u64 = 1;
const ONE: u64 = 2;

impl Handle for Pool {
    fn to_words(&self) -> Result<Vec<u64>> {
        let (form, rest) = match &self.0.makeup {
            Makeup::Posts(Selection::Shared) => (SHARED, Vec::new()),
            Makeup::Posts(Selection::Only(posts)) => {
                (ONLY, posts.iter().map(|it| it.0.get()).collect())
            }
            Makeup::One(peer) => (ONE, peer.card.to_words().into()),
        };
        Ok([&self.0.node.identity.cluster[..], &[form], &rest].concat())
    }

    fn from_words(words: Words) -> Result<Self> {
        let (&[high, low, form], rest) = words.numbers.split_first_chunk().ok_or_else(malformed)?;
        let node = Node::of([high, low])?;
        let makeup = match form {
            SHARED => Makeup::Posts(Selection::Shared),
            ONLY => {
                Makeup::Posts(Selection::Only(rest.iter().map(|&it| Post(WorkerId(it))).collect()))
            }
            ONE => Makeup::One(node.peer_for(Card::from_words(rest)?)),
            _ => return Err(malformed()),
        };
        Ok(Self::new(node, makeup))
    }
}

archive_handle!(Pool);

impl fmt::Debug for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Pool").field(&self.workers()).finish()
    }
}

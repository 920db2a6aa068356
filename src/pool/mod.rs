//! A group of workers that is used as one.

mod broadcast;
mod feed;
mod map;
mod reduce;
mod stream;

use std::fmt;
use std::sync::Arc;

pub(crate) use broadcast::Broadcast;
pub use feed::IntoJob;
pub use map::{Map, MapUnordered};
pub use stream::{MapStream, MapUnorderedStream};

use crate::handle::Claim;
use crate::handle::verbs::{Target, define_verbs, submit_to_pool};
use crate::node::{Condition, Node};
use crate::scheduler::{Dispatcher, PoolRoom};
use crate::task::Request;
use crate::{Result, Worker};

/// Some workers, of which each job gets the least busy.
///
/// A job that crashes, hangs or is cancelled costs only itself: the jobs queued behind it move to
/// other workers, and use up no retries. Small jobs are sent ahead in batches, and are taken back
/// within milliseconds if they wait behind a slow one while another worker is idle.
///
/// Clones are cheap, and any number of threads may use them at once.
#[derive(Clone)]
pub struct Pool(pub(crate) Arc<Dispatcher>);

impl Pool {
    /// Its living workers.
    pub fn workers(&self) -> Vec<Worker> {
        self.0.workers().into_iter().map(Worker).collect()
    }

    /// [Interrupts](Worker::interrupt) each of its workers, and returns how many jobs that is.
    pub fn interrupt(&self) -> usize {
        self.workers().iter().map(Worker::interrupt).sum()
    }

    define_verbs!();
}

impl Target for Pool {
    fn node(&self) -> &Node {
        &self.0.node
    }

    fn room(&self) -> impl Condition<Output = ()> + Send {
        PoolRoom::new(&self.0)
    }

    fn seems_to_have_room(&self) -> bool {
        // The choice of a worker needs their loads up to date.
        self.0.pump();
        self.room().poll(None).is_some()
    }

    fn submit(&self, request: &mut Request, is_awaited: bool) -> Result<Claim> {
        if !is_awaited {
            self.0.check_hope().map_err(|error| error.in_task(request.task.name()))?;
        }
        Ok(submit_to_pool(&self.0, request.take(), is_awaited))
    }
}

/// A pool of this one worker. When it is gone, the pool is `Closed`.
impl From<Worker> for Pool {
    fn from(worker: Worker) -> Self {
        Self(Dispatcher::of_one(&worker.0))
    }
}

impl fmt::Debug for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Pool").field(&self.workers()).finish()
    }
}

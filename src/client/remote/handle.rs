//! The handle on a reference.

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;
use std::time::Duration;

use ringleader_shm::frame::Payload;
use rkyv::Archive;

use super::state::Shared;
use crate::base::{Error, Result};
use crate::client::address::{Address, Readiness, TimeLimit};
use crate::client::archived::{Handle, Words, archive_handle};
use crate::client::view::View;
use crate::client::worker::Worker;
use crate::codec::parameters::Travels;
use crate::codec::{self, Checked};
use crate::protocol::{Role, opcode};
use crate::runtime::{CallHandle, Node, Request};

/// A reference to a value that one process of the cluster, its *owner*, has or will have.
///
/// [`Worker::keep`] makes one for the result of a job, and [`Worker::empty_remote`] one that anyone
/// may set. It can be cloned, and passed to jobs on any worker, which read the value from the owner
/// without the leader. The owner frees the value when the last handle is dropped, or its holder
/// dies. If the owner dies, whoever has not yet fetched the value gets `WorkerDied`.
///
/// ```
/// use ringleader::{Remote, task};
///
/// #[task]
/// fn squares(count: u64) -> Vec<u64> {
///     (0..count).map(|n| n * n).collect()
/// }
///
/// #[task]
/// fn sum(numbers: Remote<Vec<u64>>) -> ringleader::Result<u64> {
///     Ok(numbers.view()?.iter().map(|n| n.to_native()).sum())
/// }
/// # fn main() -> ringleader::Result<()> {
/// # ringleader::init();
/// # let cluster = ringleader::Cluster::builder().workers(2).start()?;
/// # let pool = cluster.pool();
///
/// let numbers = pool.keep(squares::job(1000))?;
/// assert_eq!(pool.call(sum::job(numbers))?, 332_833_500);
/// # Ok(()) }
/// ```
pub struct Remote<T>(Arc<Shared>, PhantomData<fn() -> T>);

impl<T> Remote<T> {
    pub(super) fn new(address: Address, call: Option<CallHandle>) -> Self {
        Self(Arc::new(Shared::new(address, call)), PhantomData)
    }

    /// The process that has the value.
    pub fn owner(&self) -> Worker {
        Worker(self.0.address.owner.clone())
    }

    /// Blocks until there is a value or an error. The value stays where it is.
    pub fn wait(&self) -> Result<()> {
        self.0.find_now(opcode::AWAIT).map(drop)
    }

    /// Like [`wait`](Self::wait), for at most `timeout`. `None` means that it is not ready.
    pub fn wait_timeout(&self, timeout: Duration) -> Option<Result<()>> {
        let TimeLimit { deadline, last } = TimeLimit::after(timeout);
        // A short timeout may pass before the owner has even been reached.
        let look = || self.0.find(opcode::AWAIT | opcode::AT_ONCE, last);
        self.0.find(opcode::AWAIT, deadline).or_else(look).map(|found| found.map(drop))
    }

    /// [`wait`](Self::wait) for async code.
    pub async fn wait_async(&self) -> Result<()> {
        self.0.find_async(opcode::AWAIT).await.map(drop)
    }

    /// Whether [`wait`](Self::wait) would return at once. Until it is so, this asks the owner.
    pub fn is_ready(&self) -> bool {
        self.0.find(opcode::AWAIT | opcode::AT_ONCE, TimeLimit::at_once().last).is_some()
    }

    /// Waits for the value, and gives it in place: a large one is read where the owner wrote it.
    /// After that this handle and its clones have the value without the owner.
    pub fn view(&self) -> Result<View<T>>
    where
        T: Archive<Archived: Checked>,
    {
        View::new(self.0.find_now(opcode::READ)?).map_err(|error| self.undecodable(error))
    }

    /// [`view`](Self::view) for async code.
    pub async fn view_async(&self) -> Result<View<T>>
    where
        T: Archive<Archived: Checked>,
    {
        View::new(self.0.find_async(opcode::READ).await?).map_err(|error| self.undecodable(error))
    }

    fn undecodable(&self, error: Error) -> Error {
        error
            .during("cannot decode the value of a reference")
            .on_worker(self.0.address.owner.connection.id)
    }
}

impl<T> Readiness for Remote<T> {
    fn node(&self) -> &Arc<Node> {
        self.0.address.node()
    }

    fn ask_if_ready(&self, flags: u16) -> Option<Request> {
        let is_unknown = self.0.recall(opcode::AWAIT).is_none();
        is_unknown.then(|| self.0.request(opcode::AWAIT | flags, Payload::default()).ok())?
    }
}

impl<T: Travels> Remote<T> {
    /// Like [`view`](Self::view), but gives a copy of its own.
    pub fn fetch(&self) -> Result<T> {
        codec::decode_owned(&mut self.0.find_now(opcode::READ)?).map_err(|it| self.undecodable(it))
    }

    /// [`fetch`](Self::fetch) for async code.
    pub async fn fetch_async(&self) -> Result<T> {
        codec::decode_owned(&mut self.0.find_async(opcode::READ).await?)
            .map_err(|it| self.undecodable(it))
    }

    /// Gives an [empty](Worker::empty_remote) reference its value. A second one is `Invalid`, and
    /// so is one for the result of a job.
    pub fn set(&self, value: T) -> Result<()> {
        if self.0.address.label.role != Role::Slot {
            return Err(Error::invalid("a reference to the result of a job cannot be set"));
        }
        let payload =
            codec::to_payload(value).map_err(|it| it.during("cannot encode the value"))?;
        if payload.is_exclusive() {
            return Err(Error::invalid("a reference cannot hold a `BufferMut`: freeze it"));
        }
        self.0.address.node().wait_for(self.0.request(opcode::SET, payload)?)?.map(drop)
    }
}

impl<T> Clone for Remote<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone(), PhantomData)
    }
}

impl<T> Handle for Remote<T> {
    fn to_words(&self) -> Result<Vec<u64>> {
        Words::for_token(&self.0.address.token)
    }

    fn from_words(words: Words) -> Result<Self> {
        Address::open(words.token()?, &[Role::Result, Role::Slot]).map(|it| Self::new(it, None))
    }
}

archive_handle!(Remote<T>);

impl<T> fmt::Debug for Remote<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Remote")
            .field("owner", &self.0.address.owner.connection.id.get())
            .finish_non_exhaustive()
    }
}

//! Values that stay with one process, and handles on them that can go anywhere.

mod address;
mod cell;
mod making;

use std::fmt;
use std::marker::PhantomData;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

pub(crate) use address::{Address, Readiness, answer_deadline};
pub(crate) use cell::create;
use ringleader_shm::frame::{Attachment, Payload};
use ringleader_shm::lock;
use rkyv::Archive;

use crate::codec::{self, Checked};
use crate::handle::archived::{Handle, Words, archive_handle};
use crate::node::{Answer, Node, Question};
use crate::protocol::{Role, code, verb};
use crate::{Error, Result, Travels, View, Worker};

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

struct Shared {
    address: Address,
    known: Mutex<Known>,
}

/// What this process has learnt. It never changes back.
#[derive(Default)]
enum Known {
    #[default]
    Nothing,
    Ready,
    Value(Payload),
    Failed(Error),
}

/// What a question has come to: the value if it was asked for, or else an empty payload.
type Found = Result<Payload>;

impl Shared {
    fn recall(&self, verb: u8) -> Option<Found> {
        if let Err(error) = self.address.node().check_process() {
            return Some(Err(error));
        }
        match &*lock(&self.known) {
            Known::Failed(error) => Some(Err(error.clone())),
            Known::Value(value) if verb == verb::READ => Some(Ok(value.share())),
            Known::Ready | Known::Value(_) if verb != verb::READ => Some(Ok(Payload::default())),
            _ => None,
        }
    }

    fn ask(&self, verb: u8, mut payload: Payload) -> Result<Question> {
        payload.push(Attachment::Token(self.address.token.clone()));
        self.address.ask(verb, &mut payload)
    }

    /// `None` if the owner has no outcome yet.
    fn learn(&self, verb: u8, answer: Result<Answer>) -> Option<Found> {
        let answer = match answer.and_then(|it| Ok(it.payload.check().map(|()| it)?)) {
            Ok(answer) if answer.code != code::DONE => return None,
            Ok(answer) => answer,
            // The job's caller knows more than that its worker is dead.
            Err(error) => return self.recall(verb).or(Some(Err(error))),
        };
        let mut known = lock(&self.known);
        match *known {
            _ if verb == verb::READ => *known = Known::Value(answer.payload.share()),
            Known::Nothing => *known = Known::Ready,
            _ => {}
        }
        Some(Ok(answer.payload))
    }

    fn find(&self, verb: u8, deadline: Option<Instant>) -> Option<Found> {
        self.recall(verb).or_else(|| {
            let answer = match self.ask(verb, Payload::default()) {
                Ok(question) => self.address.node().wait(question, deadline)?,
                Err(error) => Err(error),
            };
            self.learn(verb, answer)
        })
    }

    fn find_now(&self, verb: u8) -> Found {
        self.find(verb, None).unwrap_or_else(|| Err(unanswered()))
    }

    async fn find_async(&self, verb: u8) -> Found {
        if let Some(found) = self.recall(verb) {
            return found;
        }
        let answer = match self.ask(verb, Payload::default()) {
            Ok(question) => self.address.node().wait_async(question).await,
            Err(error) => Err(error),
        };
        self.learn(verb, answer).unwrap_or_else(|| Err(unanswered()))
    }
}

fn unanswered() -> Error {
    Error::invalid("the owner no longer has the reference")
}

impl<T> Remote<T> {
    fn new(address: Address) -> Self {
        Self(Arc::new(Shared { address, known: Mutex::default() }), PhantomData)
    }

    /// The process that has the value.
    pub fn owner(&self) -> Worker {
        Worker(self.0.address.owner.clone())
    }

    /// Blocks until there is a value or an error. The value stays where it is.
    pub fn wait(&self) -> Result<()> {
        self.0.find_now(verb::AWAIT).map(drop)
    }

    /// Like [`wait`](Self::wait), for at most `timeout`. `None` means that it is not ready.
    pub fn wait_timeout(&self, timeout: Duration) -> Option<Result<()>> {
        let found = self.0.find(verb::AWAIT, Instant::now().checked_add(timeout));
        // A short timeout may pass before the owner has even been reached.
        found.or_else(|| self.probe()).map(|found| found.map(drop))
    }

    /// [`wait`](Self::wait) for async code.
    pub async fn wait_async(&self) -> Result<()> {
        self.0.find_async(verb::AWAIT).await.map(drop)
    }

    /// Whether [`wait`](Self::wait) would return at once. Until it is so, this asks the owner.
    pub fn is_ready(&self) -> bool {
        self.probe().is_some()
    }

    fn probe(&self) -> Option<Found> {
        self.0.find(verb::AWAIT | verb::AT_ONCE, answer_deadline())
    }

    /// Waits for the value, and gives it in place: a large one is read where the owner wrote it.
    /// After that this handle and its clones have the value without the owner.
    pub fn view(&self) -> Result<View<T>>
    where
        T: Archive<Archived: Checked>,
    {
        View::new(self.0.find_now(verb::READ)?).map_err(|error| self.undecodable(error))
    }

    /// [`view`](Self::view) for async code.
    pub async fn view_async(&self) -> Result<View<T>>
    where
        T: Archive<Archived: Checked>,
    {
        View::new(self.0.find_async(verb::READ).await?).map_err(|error| self.undecodable(error))
    }

    fn undecodable(&self, error: Error) -> Error {
        error.during("cannot decode the value of a reference").on_worker(self.0.address.owner.id)
    }
}

impl<T> Readiness for Remote<T> {
    fn node(&self) -> &Arc<Node> {
        self.0.address.node()
    }

    fn ask_if_ready(&self, flags: u8) -> Option<Question> {
        let is_unknown = self.0.recall(verb::AWAIT).is_none();
        is_unknown.then(|| self.0.ask(verb::AWAIT | flags, Payload::default()).ok())?
    }
}

impl<T: Travels> Remote<T> {
    /// Like [`view`](Self::view), but gives a copy of its own.
    pub fn fetch(&self) -> Result<T> {
        codec::decode_owned(&mut self.0.find_now(verb::READ)?).map_err(|it| self.undecodable(it))
    }

    /// [`fetch`](Self::fetch) for async code.
    pub async fn fetch_async(&self) -> Result<T> {
        codec::decode_owned(&mut self.0.find_async(verb::READ).await?)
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
        self.0.address.node().wait_for(self.0.ask(verb::SET, payload)?).map(drop)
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
        Address::open(words.token()?, &[Role::Result, Role::Slot]).map(Self::new)
    }
}

archive_handle!(Remote<T>);

impl<T> fmt::Debug for Remote<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Remote")
            .field("owner", &self.0.address.owner.id.get())
            .finish_non_exhaustive()
    }
}

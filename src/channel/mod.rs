//! Bounded queues between any processes.
//!
//! One process owns the queue, and the others send it questions: an item is *offered* and a
//! receiver *takes*. While only the owner receives, senders also get credit for a share of the free
//! room, and send that many items without waiting.

mod credit;
mod error;
mod item;
mod owner;
mod queue;
mod receiver;
mod sender;

use std::sync::Arc;
use std::time::Instant;

pub use error::SendError;
pub(crate) use error::write_item;
pub(crate) use owner::create;
pub use receiver::{Items, Receiver};
use ringleader_shm::frame::{Attachment, Payload};
pub use sender::Sender;

use self::owner::Channel;
use crate::node::{Answer, Question};
use crate::protocol::{ObjectId, Role, verb};
use crate::remote::{Address, answer_deadline};
use crate::{Error, ErrorKind, Result, Travels, Worker};

const MAX_CAPACITY: usize = 1 << 24;

impl Worker {
    /// A channel that this worker owns, with room for `capacity` items, at most 2²⁴. With none it
    /// is a rendezvous: a send ends when a receiver has the item.
    ///
    /// Both ends can be cloned and passed to any process of the cluster. It is fastest when only
    /// its owner receives. An owner serves its channels even while it runs a task, and they are
    /// lost if it dies.
    ///
    /// ```
    /// use ringleader::{Sender, task};
    ///
    /// #[task]
    /// fn count(up_to: u32, numbers: Sender<u32>) -> ringleader::Result<()> {
    ///     (1..=up_to).try_for_each(|n| Ok(numbers.send(n)?))
    /// }
    /// # fn main() -> ringleader::Result<()> {
    /// # ringleader::init();
    /// # let cluster = ringleader::Cluster::builder().workers(1).start()?;
    ///
    /// let (sender, numbers) = cluster.leader().channel(16)?;
    /// cluster.pool().cast(count::job(100, sender))?;
    /// assert_eq!(numbers.iter().sum::<ringleader::Result<u32>>()?, 5050);
    /// # Ok(()) }
    /// ```
    pub fn channel<T: Travels>(&self, capacity: usize) -> Result<(Sender<T>, Receiver<T>)> {
        if capacity > MAX_CAPACITY {
            let why = format!("a channel holds at most {MAX_CAPACITY} items, not {capacity}");
            return Err(Error::new(ErrorKind::TooLarge, why));
        }
        let (node, mut payload) = (&self.0.node, Payload::default());
        let object = ObjectId(node.new_number());
        let mint = |role| Address::mint(&self.0, object, role, capacity);
        let ends = [mint(Role::Sender)?, mint(Role::Receiver)?];
        payload.attach(ends.each_ref().map(|end| Attachment::Token(end.token.clone())).into());
        node.wait_for(ends[0].ask(verb::OPEN, &mut payload)?)?;
        let [sending, receiving] = ends.map(End::new);
        Ok((Sender::new(sending), Receiver::new(receiving)))
    }
}

/// What both ends can do.
struct End {
    address: Address,
    /// The queue itself, in its owner.
    local: Option<Arc<Channel>>,
}

impl End {
    fn new(address: Address) -> Self {
        let local = address.node().object(address.label.object);
        Self { address, local }
    }

    /// The queue, if this process is its owner, and not a fork of that.
    #[inline(always)]
    fn owned(&self) -> Option<&Channel> {
        self.local.as_deref().filter(|_| !self.address.node().is_inherited())
    }

    fn ask(&self, verb: u8, payload: &mut Payload) -> Result<Question> {
        let Some(channel) = self.owned() else { return self.address.ask(verb, payload) };
        channel.read_rings();
        let mut question = self.address.ask(verb, payload)?;
        // A client that comes after this has the question answered with `AGAIN`.
        question.sources = Some(channel.clients());
        Ok(question)
    }

    /// Withdraws the question at `deadline`. `None` if the owner does not answer that either.
    fn wait_or_withdraw(
        &self,
        question: &mut Question,
        deadline: Option<Instant>,
    ) -> Option<Result<Answer>> {
        let node = self.address.node();
        node.wait(&mut *question, deadline).or_else(|| {
            question.withdraw();
            node.wait(question, answer_deadline())
        })
    }

    fn ask_and_wait(&self, verb: u8) -> Result<u64> {
        let question = self.ask(verb, &mut Payload::default())?;
        self.address.node().wait_for(question).map(|answer| answer.value)
    }
}

/// Defines what senders and receivers share, on a type that has an `end`.
macro_rules! define_end {
    ($name:ident, $role:expr) => {
        impl<T> $name<T> {
            /// Closes the channel for all its senders. Receivers still get what it holds.
            pub fn close(&self) -> $crate::Result<()> {
                self.end().ask_and_wait($crate::protocol::verb::CLOSE).map(drop)
            }

            /// How many items it holds.
            pub fn len(&self) -> $crate::Result<usize> {
                self.end().ask_and_wait($crate::protocol::verb::LENGTH).map(|len| len as usize)
            }

            /// Whether it holds none.
            pub fn is_empty(&self) -> $crate::Result<bool> {
                self.len().map(|len| len == 0)
            }

            /// How many items it can hold.
            pub fn capacity(&self) -> usize {
                self.end().address.label.capacity
            }

            /// The process that holds them.
            pub fn owner(&self) -> $crate::Worker {
                $crate::Worker(self.end().address.owner.clone())
            }
        }

        impl<T> Clone for $name<T> {
            fn clone(&self) -> Self {
                Self(self.0.clone(), std::marker::PhantomData)
            }
        }

        impl<T> $crate::handle::archived::Handle for $name<T> {
            fn to_words(&self) -> $crate::Result<Vec<u64>> {
                $crate::handle::archived::Words::for_token(&self.end().address.token)
            }

            fn from_words(words: $crate::handle::archived::Words) -> $crate::Result<Self> {
                $crate::remote::Address::open(words.token()?, &[$role]).map(End::new).map(Self::new)
            }
        }

        $crate::handle::archived::archive_handle!($name<T>);

        impl<T> std::fmt::Debug for $name<T> {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                let mut fields = f.debug_struct(stringify!($name));
                fields
                    .field("owner", &self.owner().id().get())
                    .field("capacity", &self.capacity())
                    .finish()
            }
        }
    };
}
use define_end;

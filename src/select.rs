//! Waiting for the first of several things.

use std::cell::Cell;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};

use crate::node::{Answer, Condition, Node, Peer, Question};
use crate::protocol::{ObjectId, code, verb};
use crate::remote::{Readiness, answer_deadline};
use crate::{Error, Receiver, Remote, Result};

/// What a [`Select`] can wait for: a [`Receiver`] or a [`Remote`].
pub trait Selectable {
    #[doc(hidden)]
    fn as_source(&self) -> Source<'_>;
}

pub struct Source<'a>(&'a dyn Readiness);

impl<T> Selectable for Remote<T> {
    fn as_source(&self) -> Source<'_> {
        Source(self)
    }
}

impl<T> Selectable for Receiver<T> {
    fn as_source(&self) -> Source<'_> {
        Source(self)
    }
}

thread_local! {
    /// Chooses who is asked first. It is not a select's own, because those are often made anew.
    static TURN: Cell<u64> = const { Cell::new(0) };
}

/// Waits until one of several channels or references, of any types and owners, is ready.
///
/// A channel is ready when it has an item or has ended. The item is not taken, so with several
/// consumers it may be gone again: follow with [`try_recv`](Receiver::try_recv). None that is
/// ready is passed over for long.
///
/// ```
/// # fn main() -> ringleader::Result<()> {
/// # ringleader::init();
/// # let cluster = ringleader::Cluster::builder().workers(1).start()?;
/// let (_commands_in, commands) = cluster.leader().channel::<String>(8)?;
/// let (samples_in, samples) = cluster.leader().channel::<f32>(8)?;
/// samples_in.send(0.5)?;
///
/// let both = ringleader::Select::new().with(&commands).with(&samples);
/// assert_eq!(both.wait()?, 1);
/// assert_eq!(samples.try_recv()?, Some(0.5));
/// # Ok(()) }
/// ```
#[derive(Default)]
#[must_use]
pub struct Select<'a>(Vec<&'a dyn Readiness>);

impl<'a> Select<'a> {
    /// One that has nothing to wait for yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds something to wait for. The first has the index 0.
    pub fn with(mut self, source: &'a (impl Selectable + ?Sized)) -> Self {
        self.0.push(source.as_source().0);
        self
    }

    /// Blocks until one is ready, and returns its index. It is `Invalid` if there are none, or if
    /// they are of different clusters.
    pub fn wait(&self) -> Result<usize> {
        self.wait_until(None).map(|index| index.expect("only a deadline ends a wait unmet"))
    }

    /// Like [`wait`](Self::wait), for at most `timeout`. `None` means that none is ready.
    pub fn wait_timeout(&self, timeout: Duration) -> Option<Result<usize>> {
        self.wait_until(Instant::now().checked_add(timeout)).transpose()
    }

    /// [`wait`](Self::wait) for async code.
    pub async fn wait_async(&self) -> Result<usize> {
        let (node, favourite) = (self.node()?, self.favourite());
        let mut found = node.wait_async(self.ask(favourite..favourite + 1, verb::AT_ONCE)).await;
        loop {
            match found {
                Some(at) => return Ok(at),
                None => found = node.wait_async(self.ask(0..self.0.len(), 0)).await,
            }
        }
    }

    fn wait_until(&self, deadline: Option<Instant>) -> Result<Option<usize>> {
        let node = self.node()?;
        let probe =
            |at: usize| node.wait(self.ask(at..at + 1, verb::AT_ONCE), answer_deadline())?;
        let mut found = probe(self.favourite());
        while found.is_none() {
            // A short timeout may pass before the owners have even been reached.
            let Some(answered) = node.wait(self.ask(0..self.0.len(), 0), deadline) else {
                return Ok((0..self.0.len()).find_map(probe));
            };
            found = answered;
        }
        Ok(found)
    }

    fn node(&self) -> Result<&'a Arc<Node>> {
        let mut nodes = self.0.iter().map(|source| source.node());
        let first =
            nodes.next().ok_or_else(|| Error::invalid("there is nothing to select from"))?;
        first.check_process()?;
        match nodes.all(|node| Arc::ptr_eq(node, first)) {
            true => Ok(first),
            false => Err(Error::invalid("a select cannot wait in two clusters")),
        }
    }

    /// It is asked alone, or else the owner that answers soonest would always win.
    fn favourite(&self) -> usize {
        TURN.set(TURN.get().wrapping_add(0x9e37_79b9_7f4a_7c15));
        (((TURN.get() >> 32) * self.0.len() as u64) >> 32) as usize
    }

    fn ask(&self, places: Range<usize>, flags: u8) -> First {
        let mut first = First { questions: Vec::new(), ready: None, peers: Vec::new() };
        for at in places {
            let Some(question) = self.0[at].ask_if_ready(flags) else {
                first.ready = Some(at);
                break;
            };
            first.peers.extend_from_slice(question.peers());
            first.questions.push((at, question));
        }
        first.peers.sort_by_key(Arc::as_ptr);
        first.peers.dedup_by(|a, b| Arc::ptr_eq(a, b));
        first
    }
}

/// Gives the index of one that is ready, or `None` if one has answered that it is not.
struct First {
    questions: Vec<(usize, Question)>,
    ready: Option<usize>,
    peers: Vec<Arc<Peer>>,
}

impl Condition for First {
    type Output = Option<usize>;

    fn peers(&self) -> &[Arc<Peer>] {
        &self.peers
    }

    fn poll(&mut self, waker: Option<&Waker>) -> Option<Option<usize>> {
        let answered = self.questions.iter_mut().find_map(|(at, question)| {
            let is_not = |answer: Answer| matches!(answer.code, code::AGAIN | code::NOT_NOW);
            Some((!question.poll(waker)?.is_ok_and(is_not)).then_some(*at))
        });
        answered.or(self.ready.map(Some))
    }

    fn is_stirred(&self) -> bool {
        self.questions.iter().any(|(_, question)| question.is_stirred())
    }

    fn awaited_job(&self) -> Option<ObjectId> {
        self.questions.iter().find_map(|(_, question)| question.awaited_job())
    }

    fn is_brief(&self) -> bool {
        self.questions.iter().all(|(_, question)| question.is_brief())
    }

    fn set_aside(&mut self) {
        self.questions.iter_mut().for_each(|(_, question)| question.set_aside());
    }
}

impl fmt::Debug for Select<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Select").field("sources", &self.0.len()).finish()
    }
}

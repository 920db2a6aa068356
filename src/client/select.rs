//! Waiting for the first of several things.

use std::cell::Cell;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use super::address::{Readiness, TimeLimit};
use super::channel::Receiver;
use super::remote::Remote;
use crate::base::{Error, Result};
use crate::connection::Connection;
use crate::protocol::admission::Awaited;
use crate::protocol::message::Response;
use crate::protocol::{code, opcode};
use crate::runtime::{Condition, Node, Request};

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
        self.wait_until(TimeLimit::NONE)
            .map(|index| index.expect("only a deadline ends a wait unmet"))
    }

    /// Like [`wait`](Self::wait), for at most `timeout`. `None` means that none is ready.
    pub fn wait_timeout(&self, timeout: Duration) -> Option<Result<usize>> {
        self.wait_until(TimeLimit::after(timeout)).transpose()
    }

    /// [`wait`](Self::wait) for async code.
    pub async fn wait_async(&self) -> Result<usize> {
        let (node, favourite) = (self.node()?, self.favourite());
        let mut found = node.wait_async(self.ask(favourite..favourite + 1, opcode::AT_ONCE)).await;
        loop {
            match found {
                Some(at) => return Ok(at),
                None => found = node.wait_async(self.ask(0..self.0.len(), 0)).await,
            }
        }
    }

    fn wait_until(&self, TimeLimit { deadline, last }: TimeLimit) -> Result<Option<usize>> {
        let node = self.node()?;
        // If its owner is stopped, time is left for the others.
        let halfway = deadline.zip(last).map(|(deadline, last)| deadline + (last - deadline) / 2);
        let (at, until) =
            (self.favourite(), TimeLimit::at_once().last.into_iter().chain(halfway).min());
        let mut found = node.wait(&mut self.ask(at..at + 1, opcode::AT_ONCE), until)?.flatten();
        while found.is_none() {
            // A short timeout may pass before the owners have even been reached.
            let Some(answered) = node.wait(&mut self.ask(0..self.0.len(), 0), deadline)? else {
                let mut all = self.ask(0..self.0.len(), opcode::AT_ONCE);
                while found.is_none() && !all.requests.is_empty() {
                    let Some(answered) = node.wait(&mut all, last)? else { break };
                    found = answered;
                }
                return Ok(found.or(all.ready));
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

    fn ask(&self, places: Range<usize>, flags: u16) -> First {
        let mut first = First { requests: Vec::new(), ready: None, connections: Vec::new() };
        for at in places {
            let Some(request) = self.0[at].ask_if_ready(flags) else {
                first.ready = Some(at);
                break;
            };
            first.connections.extend_from_slice(request.connections());
            first.requests.push((at, request));
        }
        first.connections.sort_by_key(Arc::as_ptr);
        first.connections.dedup_by(|a, b| Arc::ptr_eq(a, b));
        first
    }
}

/// Gives the index of one that is ready, or `None` if one has answered that it is not.
struct First {
    requests: Vec<(usize, Request)>,
    ready: Option<usize>,
    connections: Vec<Arc<Connection>>,
}

impl Condition for First {
    type Output = Option<usize>;

    fn connections(&self) -> &[Arc<Connection>] {
        &self.connections
    }

    fn poll(&mut self, node: &Node, waker: Option<&Waker>) -> Option<Option<usize>> {
        let mut requests = self.requests.iter_mut().enumerate();
        let answered = requests.find_map(|(place, it)| Some((place, it.1.poll(node, waker)?)));
        let answered = answered.map(|(place, response)| {
            let is_not = |response: Response| matches!(response.code, code::AGAIN | code::NOT_NOW);
            Some(self.requests.remove(place).0).filter(|_| !response.is_ok_and(is_not))
        });
        answered.or(self.ready.map(Some))
    }

    fn has_changed(&self, node: &Node) -> bool {
        self.requests.iter().any(|(_, request)| request.has_changed(node))
    }

    fn awaited(&self) -> Awaited {
        let all = || self.requests.iter().map(|(_, request)| &request.awaited);
        if all().all(|it| matches!(it, Awaited::Answer)) {
            return Awaited::Answer;
        }
        let results = all().flat_map(Awaited::results).copied().collect();
        Awaited::References { results, is_open: all().any(Awaited::is_open) }
    }

    fn set_aside(&mut self) {
        self.requests.iter_mut().for_each(|(_, request)| request.set_aside());
    }
}

impl fmt::Debug for Select<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Select").field("sources", &self.0.len()).finish()
    }
}

//! Where the leader sends items into a graph, and receives its results.

use std::any::Any;
use std::fmt;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::AcqRel, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use ringleader_shm::frame::Payload;

use super::engine::Engine;
use super::ports::{Arrival, Keys};
use super::settings::Encode;
use crate::base::{Error, ErrorKind, Result};
use crate::client::channel::{SendError, write_item};
use crate::task::Decode;
use crate::task::keys::KeyFunction;

/// An input or an output of a graph that has started.
pub(super) struct Bound {
    pub engine: Arc<Engine>,
    pub instance: usize,
    key_functions: Vec<KeyFunction>,
}

impl Bound {
    pub fn new(engine: &Arc<Engine>, vertex: usize) -> Result<Self> {
        let instance = engine.look(|it| it.vertices[vertex].instances.start)?;
        Ok(Self {
            engine: engine.clone(),
            instance,
            key_functions: engine.key_functions(instance)?,
        })
    }
}

/// What a graph shares with one of its ends until it has started.
#[derive(Default)]
pub(super) struct Binding {
    bound: OnceLock<Bound>,
    /// Its two swaps are each other's partners, so that one of their threads tells the graph.
    is_abandoned: AtomicBool,
}

impl Binding {
    pub fn bind(&self, bound: Bound) {
        let bound = self.bound.get_or_init(|| bound);
        if self.is_abandoned.swap(false, AcqRel) {
            bound.engine.abandon_end(bound.instance);
        }
    }

    /// The input is closed, or the output has been dropped.
    fn abandon(&self) {
        self.is_abandoned.swap(true, AcqRel);
        self.bound.get().inspect(|it| it.engine.abandon_end(it.instance));
    }

    #[inline]
    fn get(&self) -> Result<&Bound> {
        self.bound.get().ok_or_else(|| Error::invalid("the graph has not been started"))
    }
}

/// Sends items into a [graph](crate::graph), from any threads. Dropping it closes it.
pub struct Input<T> {
    binding: Arc<Binding>,
    encode: Encode<T>,
    /// Gives an item to the closures of `route_by`.
    as_any: fn(&T) -> &dyn Any,
}

impl<T> Input<T> {
    pub(super) fn new(binding: Arc<Binding>, encode: Encode<T>) -> Self
    where
        T: 'static,
    {
        Self { binding, encode, as_any: |it| it }
    }

    /// Sends an item in. It waits while the stages behind it are full.
    #[inline]
    pub fn send(&self, item: T) -> Result<(), SendError<T>> {
        self.send_if(self.wait_for_room(None), item, ErrorKind::Full).map(drop)
    }

    /// Like [`send`](Self::send), but fails with `Full` instead of waiting.
    pub fn try_send(&self, item: T) -> Result<(), SendError<T>> {
        let room = self.binding.get().and_then(|it| it.engine.room(it.instance).ok().transpose());
        self.send_if(room, item, ErrorKind::Full).map(drop)
    }

    /// Like [`send`](Self::send), but fails with `TimedOut` after `timeout`.
    pub fn send_timeout(&self, item: T, timeout: Duration) -> Result<(), SendError<T>> {
        let room = self.wait_for_room(Instant::now().checked_add(timeout));
        self.send_if(room, item, ErrorKind::TimedOut).map(drop)
    }

    /// [`send`](Self::send) for async code.
    pub async fn send_async(&self, item: T) -> Result<(), SendError<T>> {
        let room = match self.binding.get() {
            Ok(Bound { engine, instance, .. }) => {
                engine.wait_async(|| engine.room(*instance)).await
            }
            Err(error) => Err(error),
        };
        self.send_if(room.map(Some), item, ErrorKind::Full).map(drop)
    }

    /// Takes no more items. Those that it has taken go on.
    pub fn close(&self) {
        self.binding.abandon();
    }

    #[inline(always)]
    fn wait_for_room(&self, deadline: Option<Instant>) -> Result<Option<()>> {
        let Bound { engine, instance, .. } = self.binding.get()?;
        engine.repeat(deadline, || engine.room(*instance))?.transpose()
    }

    /// Returns whether there is room for another.
    #[inline(always)]
    pub(super) fn send_if(
        &self,
        room: Result<Option<()>>,
        item: T,
        if_none: ErrorKind,
    ) -> Result<bool, SendError<T>> {
        let full = || Error::new(if_none, "the pipeline is full");
        let bound = match room.and_then(|it| it.ok_or_else(full)).and_then(|()| self.binding.get())
        {
            Ok(bound) => bound,
            Err(error) => return Err(SendError::new(error, Some(item))),
        };
        let (mut payload, mut keys) = (Payload::default(), Keys::new());
        bound.key_functions.iter().for_each(|key| keys.push(key((self.as_any)(&item))));
        let kept = write_item(item, &mut payload, self.encode)?;
        bound
            .engine
            .accept(bound.instance, &mut payload, &keys)
            .map_err(|error| SendError::new(error, kept))
    }
}

impl<T> Drop for Input<T> {
    fn drop(&mut self) {
        self.close();
    }
}

/// Receives the results of a [graph](crate::graph), from any threads. Once it is dropped, they are
/// thrown away.
#[must_use = "the results are thrown away once this is dropped"]
pub struct Output<T> {
    binding: Arc<Binding>,
    decode: Decode<T>,
    epoch: AtomicU32,
    /// Whether it has said that its graph has not been started.
    has_refused: AtomicBool,
}

impl<T> Output<T> {
    pub(super) fn new(binding: Arc<Binding>, decode: Decode<T>) -> Self {
        Self { binding, decode, epoch: 0.into(), has_refused: false.into() }
    }

    /// Waits for the next result. `None` means that no more will come, or that the job which waits
    /// for it has been cancelled.
    #[inline]
    pub fn recv(&self) -> Option<Result<T>> {
        self.recv_numbered().map(|(_, result)| result)
    }

    #[inline(always)]
    pub(super) fn recv_numbered(&self) -> Option<(u64, Result<T>)> {
        let Bound { engine, instance, .. } = match self.binding.get() {
            Ok(bound) => bound,
            Err(error) => return self.refuse(error).map(|it| (0, it)),
        };
        // To give a cancelled job errors for ever would keep it from ending.
        let mut arrival = Arrival::default();
        let has_come = engine.wait_for(|| engine.result(*instance, false, &mut arrival)).ok()?;
        has_come.then(|| (arrival.item, self.open(&mut arrival)))
    }

    /// Like [`recv`](Self::recv), but gives `Ok(None)` after `timeout`, and `Closed` at the end.
    /// A zero timeout only looks.
    pub fn recv_timeout(&self, timeout: Duration) -> Result<Option<T>> {
        let Bound { engine, instance, .. } = self.binding.get()?;
        let (deadline, mut arrival) = (Instant::now().checked_add(timeout), Arrival::default());
        match engine.repeat(deadline, || engine.result(*instance, false, &mut arrival))? {
            Some(true) => self.open(&mut arrival).map(Some),
            Some(false) => Err(Error::new(ErrorKind::Closed, "the pipeline has ended")),
            None => Ok(None),
        }
    }

    /// [`recv`](Self::recv) for async code. Dropping the future loses no result.
    pub async fn recv_async(&self) -> Option<Result<T>> {
        let Bound { engine, instance, .. } = match self.binding.get() {
            Ok(bound) => bound,
            Err(error) => return self.refuse(error),
        };
        let mut arrival = Arrival::default();
        let has_come = engine.wait_async(|| engine.result(*instance, false, &mut arrival)).await;
        has_come.then(|| self.open(&mut arrival))
    }

    /// The results, until no more will come.
    pub fn iter(&self) -> impl Iterator<Item = Result<T>> {
        std::iter::from_fn(|| self.recv())
    }

    /// [`Context::state_epoch`](crate::Context::state_epoch) for the results that have been received:
    /// it has risen by the first one that a stage's loss of its state can have changed.
    pub fn state_epoch(&self) -> u64 {
        self.epoch.load(Relaxed).into()
    }

    /// For a pipeline's, which has always started.
    pub(super) fn instance(&self) -> usize {
        self.binding.bound.get().map_or(0, |it| it.instance)
    }

    /// Gives the error once, so that a loop over the results ends.
    fn refuse(&self, error: Error) -> Option<Result<T>> {
        (!self.has_refused.swap(true, Relaxed)).then_some(Err(error))
    }

    #[inline(always)]
    pub(super) fn open(&self, arrival: &mut Arrival) -> Result<T> {
        if arrival.epoch > self.epoch.load(Relaxed) {
            self.epoch.fetch_max(arrival.epoch, Relaxed);
        }
        (self.decode)(arrival.value()?)
            .map_err(|error| error.during("cannot decode a result of the pipeline"))
    }
}

impl<T> Drop for Output<T> {
    fn drop(&mut self) {
        self.binding.abandon();
    }
}

impl<T> fmt::Debug for Input<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Input").finish_non_exhaustive()
    }
}

impl<T> fmt::Debug for Output<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Output").finish_non_exhaustive()
    }
}

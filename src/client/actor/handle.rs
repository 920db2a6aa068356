//! What every handle on an actor holds.

use std::fmt;
use std::sync::Arc;

use arc_swap::{ArcSwap, Guard};

use super::life::{Life, passed_on};
use super::restarter::RestarterActor;
use crate::base::{Error, Result};
use crate::client::archived::{Handle, Words, archive_handle, malformed};
use crate::client::remote::Remote;
use crate::client::waiting::{Waiting, blocking};
use crate::client::worker::Worker;
use crate::runtime::is_beneath;
use crate::task::Options;
use crate::task::actors::{ActorKey, holder_of};
use crate::task::current::CurrentJob;

/// What the handles that [`actor`](macro@crate::actor) writes have in common. Only that macro may
/// implement it.
///
/// If the actor's worker has died and it may [restart](crate::NewActor::restart), these methods wait
/// for that first.
pub trait Actor: Clone + Send + Sync + 'static {
    /// The process that it lives in, or has died with.
    fn worker(&self) -> Worker {
        self.__handle().latest().worker.clone()
    }

    /// How often its constructor has run again, each time with the loss of its state.
    fn restarts(&self) -> u32 {
        self.__handle().latest().restarts
    }

    #[doc(hidden)]
    fn __handle(&self) -> &ActorHandle;

    #[doc(hidden)]
    fn __new(handle: ActorHandle) -> Self;
}

/// The field of every [`Actor`].
#[derive(Clone)]
pub struct ActorHandle(Arc<Shared>);

struct Shared {
    key: ActorKey,
    /// The latest that this process knows of.
    life: ArcSwap<Life>,
    restarter: Option<RestarterActor>,
}

impl ActorHandle {
    pub(super) fn new(key: ActorKey, life: Life, restarter: Option<RestarterActor>) -> Self {
        Self(Arc::new(Shared { key, life: ArcSwap::from_pointee(life), restarter }))
    }

    /// The first argument of its methods.
    #[inline(always)]
    pub fn key(&self) -> u64 {
        self.0.key
    }

    /// Its life, unless that has ended and another may follow.
    #[inline(always)]
    pub(super) fn known_life(&self) -> Option<Guard<Arc<Life>>> {
        let life = self.0.life.load();
        (self.0.restarter.is_none() || life.worker.0.connection.is_alive()).then_some(life)
    }

    pub(crate) fn known_worker(&self) -> Option<Worker> {
        self.known_life().map(|it| it.worker.clone())
    }

    /// Fails if this thread's job would wait for an actor that cannot be free before that wait has ended.
    #[inline]
    pub(crate) fn check_not_held(&self, waiting: Waiting) -> Result<()> {
        let is_stuck = |job: CurrentJob| {
            holder_of(self.0.key)
                .is_some_and(|it| it == job.key() || waiting == Waiting::Blocking && is_beneath(it))
        };
        match CurrentJob::get().is_some_and(is_stuck) {
            false => Ok(()),
            true => Err(Error::invalid(
                "deadlock: an actor runs one method at a time, and the one that it is running would wait for this",
            )),
        }
    }

    /// The worker that its methods go to. The wait for a restart has the time limits of `options`.
    pub(crate) async fn worker(&self, options: &Options, waiting: Waiting) -> Result<Worker> {
        if let (None, Some(restarter)) = (self.known_life(), &self.0.restarter) {
            let latest =
                options.timeout.into_iter().fold(restarter.latest(), |it, time| it.timeout(time));
            let latest = options.deadline().into_iter().fold(latest, |it, end| it.deadline(end));
            let latest = match waiting {
                Waiting::Blocking => latest.call(),
                Waiting::Async => latest.await,
            };
            let (reference, restarts) = latest.map_err(passed_on)?;
            let new = Arc::new(Life::new(reference, restarts));
            self.0
                .life
                .rcu(|known| Arc::clone(if known.restarts < restarts { &new } else { known }));
        }
        Ok(self.0.life.load().worker.clone())
    }

    fn latest(&self) -> Arc<Life> {
        self.0.life.load().worker.0.node.catch_up();
        let _ = blocking(self.worker(&Options::default(), Waiting::Blocking));
        self.0.life.load_full()
    }
}

impl Handle for ActorHandle {
    fn to_words(&self) -> Result<Vec<u64>> {
        let life = self.0.life.load();
        let restarter = self.0.restarter.as_ref().map(|it| it.__handle().to_words()).transpose()?;
        let own = vec![self.0.key, life.restarts.into()];
        Ok([own, life.reference.to_words()?, restarter.unwrap_or_default()].concat())
    }

    fn from_words(words: Words) -> Result<Self> {
        let (&[key, restarts, _], rest) =
            words.numbers.split_first_chunk().ok_or_else(malformed)?;
        let restarter = match rest.len() {
            0 => None,
            3 => Some(RestarterActor::__new(Self::from_words(words.after(3))?)),
            _ => return Err(malformed()),
        };
        Ok(Self::new(
            key,
            Life::new(Remote::from_words(words.after(2))?, restarts as u32),
            restarter,
        ))
    }
}

archive_handle!(ActorHandle);

impl fmt::Debug for ActorHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.life.load().worker.fmt(f)
    }
}

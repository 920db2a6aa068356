//! Creates an actor.

use std::fmt;
use std::hash::{BuildHasher, RandomState};
use std::marker::PhantomData;
use std::sync::Arc;
use std::time::Duration;

use super::handle::{Actor, ActorHandle};
use super::life::{Life, Placement};
use super::restarter::{Arguments, Blueprint, RestarterActor};
use crate::base::{Result, WorkerId};
use crate::client::pool::Pool;
use crate::client::verbs::Target;
use crate::client::waiting::{Waiting, blocking};
use crate::client::worker::Worker;
use crate::protocol::Selection;
use crate::runtime::Node;
use crate::task::Job;
use crate::task::actors::ActorKey;

/// An actor's constructor with its arguments, ready for [`Pool::create`] or [`Worker::create`]. The
/// constructors of an [`actor`](macro@crate::actor)'s handle make one.
#[must_use = "no actor exists until this is given to `create`"]
pub struct NewActor<'a, A> {
    key: ActorKey,
    constructor: Job<'a, ()>,
    is_alone: bool,
    restarts: u32,
    handle: PhantomData<fn() -> A>,
}

/// For the code that `#[actor]` writes. `constructor` gets the new actor's key.
pub fn new_actor<'a, A>(constructor: impl FnOnce(u64) -> Job<'a, ()>) -> NewActor<'a, A> {
    let key = RandomState::new().hash_one(());
    NewActor {
        key,
        constructor: constructor(key),
        is_alone: false,
        restarts: 0,
        handle: PhantomData,
    }
}

impl<A: Actor> NewActor<'_, A> {
    /// Gives it a process of its own, which is in no pool and ends with it. No other job's crash or
    /// timeout can then harm it, nor its own any other.
    pub fn alone(self) -> Self {
        Self { is_alone: true, ..self }
    }

    /// Runs the constructor again after its worker has died, up to this many times. That is done for
    /// the next call; those that the worker had still fail. [`Actor::restarts`] counts the new lives.
    /// The arguments are kept, so they cannot hold a `BufferMut`.
    pub fn restart(self, times: u32) -> Self {
        Self { restarts: times, ..self }
    }

    /// [Limits](Job::timeout) each run of the constructor.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { constructor: self.constructor.timeout(timeout), ..self }
    }

    async fn create(self, node: &Arc<Node>, at: Placement, waiting: Waiting) -> Result<A> {
        let Self { key, constructor, is_alone, restarts, .. } = self;
        let task = constructor.task();
        node.check_open().map_err(|error| error.in_task(task.name()))?;
        let leader = Worker(node.peer(node.find_member(WorkerId::LEADER)?));
        let mut constructor = constructor.encode()?;
        let again = match restarts {
            0 => None,
            _ => {
                constructor.check_repeatable("its actor cannot be restarted")?;
                Some((Arguments(constructor.payload.share()), constructor.options.timeout))
            }
        };
        let at = match at {
            Placement::On(worker) if is_alone => Placement::Alone(Some(worker.id().get())),
            _ if is_alone => Placement::Alone(None),
            at => at,
        };
        let next_at = match &at {
            // Its next life is on that worker's replacement.
            Placement::On(worker) if restarts > 0 => {
                let slots = Arc::new(vec![node.slot_of(&worker.0.connection)]);
                Placement::In(Pool::new(node, Selection::Slots(slots)))
            }
            at => at.clone(),
        };
        let life = Life::begin((key, &mut constructor), (&at, &leader), waiting).await?;
        let Some((arguments, timeout)) = again else {
            return Ok(A::__new(ActorHandle::new(key, life, None)));
        };
        let blueprint = Blueprint {
            key,
            task: task.id(),
            arguments,
            timeout,
            placement: next_at,
            restarts_left: restarts,
        };
        let NewActor { key: its_key, constructor, .. } =
            RestarterActor::new(blueprint, life.reference.clone());
        let (mut constructor, at) = (constructor.encode()?, Placement::On(leader.clone()));
        let its_life = Life::begin((its_key, &mut constructor), (&at, &leader), waiting).await?;
        let restarter = RestarterActor::__new(ActorHandle::new(its_key, its_life, None));
        Ok(A::__new(ActorHandle::new(key, life, Some(restarter))))
    }
}

impl Worker {
    /// Creates an [actor](macro@crate::actor) on this worker, and returns its handle once the
    /// constructor has run. One that is [alone](NewActor::alone) only shares this worker's host.
    pub fn create<A: Actor>(&self, actor: NewActor<'_, A>) -> Result<A> {
        blocking(actor.create(self.node(), Placement::On(self.clone()), Waiting::Blocking))
    }

    /// [`create`](Self::create) for async code. Dropping the future kills no worker.
    pub async fn create_async<A: Actor>(&self, actor: NewActor<'_, A>) -> Result<A> {
        actor.create(self.node(), Placement::On(self.clone()), Waiting::Async).await
    }
}

impl Pool {
    /// Creates an [actor](macro@crate::actor) on the worker that has the fewest of this process's,
    /// and returns its handle once the constructor has run.
    pub fn create<A: Actor>(&self, actor: NewActor<'_, A>) -> Result<A> {
        blocking(actor.create(self.node(), Placement::In(self.clone()), Waiting::Blocking))
    }

    /// [`create`](Self::create) for async code. Dropping the future kills no worker.
    pub async fn create_async<A: Actor>(&self, actor: NewActor<'_, A>) -> Result<A> {
        actor.create(self.node(), Placement::In(self.clone()), Waiting::Async).await
    }
}

impl<A> fmt::Debug for NewActor<'_, A> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("NewActor").field(&self.constructor).finish()
    }
}

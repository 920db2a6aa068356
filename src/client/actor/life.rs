//! One life of an actor: finds it a worker, and runs its constructor there.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::task::{Poll, Waker};

use ringleader_shm::lock;
use rkyv::with::Identity;

use crate::base::{Error, ErrorKind, Result, WorkerId};
use crate::client::context::Context;
use crate::client::pending::Pending;
use crate::client::pool::Pool;
use crate::client::remote::Remote;
use crate::client::verbs::{Target, start};
use crate::client::waiting::{Waiting, blocking};
use crate::client::worker::Worker;
use crate::codec::parameters::{Owned, Travels};
use crate::codec::{self, decode_owned};
use crate::connection::Connection;
use crate::protocol::call::Route;
use crate::protocol::placement::Candidate;
use crate::runtime::{CallHandle, Command, Peer};
use crate::task::actors::{ActorKey, OnEnd};
use crate::task::glue::pinned_task;
use crate::task::{EncodedJob, Job, Task};

/// Where an actor may live.
#[crate::data]
#[derive(Clone)]
pub(super) enum Placement {
    On(Worker),
    In(Pool),
    /// In a process of its own, on that worker's host if there is one.
    Alone(Option<u64>),
}

pub(super) struct Life {
    pub worker: Worker,
    /// The actor lives for as long as any process has this.
    pub reference: Remote<()>,
    /// How many lives it has had before.
    pub restarts: u32,
    _counted: Option<Counted>,
}

/// One of the [actors](Connection::actors) that this process has put on a worker.
struct Counted(Arc<Connection>);

impl Counted {
    fn on(worker: &Worker) -> Self {
        worker.0.connection.actors.fetch_add(1, Relaxed);
        Self(worker.0.connection.clone())
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        self.0.actors.fetch_sub(1, Relaxed);
    }
}

fn job<A: Travels + Send>(task: &'static Task, argument: A) -> Job<'static, ()> {
    Job::new(task, |_| Ok(()), move |to| codec::encode::<Owned<A, Identity>>(&argument, to))
}

static IDS: [AtomicU64; 2] = [const { AtomicU64::new(0) }; 2];

/// Its result is the reference of a new actor. One that is alone takes its process with it.
static ADD: Task = pinned_task(
    &IDS[0],
    || "ringleader::add_actor",
    |arguments, _| {
        let (key, is_alone) = decode_owned::<(ActorKey, bool), Identity>(arguments)?;
        let node = Context::current().node()?.clone();
        let retire = node.clone();
        let retire = is_alone.then(|| Box::new(move || retire.announce_retirement()) as Box<_>);
        node.add_actor(key, OnEnd(retire)).map(|()| None)
    },
);
crate::__link!(TASKS, &ADD);

/// It does nothing, but has a reference until the jobs before it have started.
static HOLD: Task = pinned_task(&IDS[1], || "ringleader::hold_actor", |_, _| Ok(None)).method();
crate::__link!(TASKS, &HOLD);

/// The release of the reference would overtake the methods that are still queued.
impl Drop for Life {
    fn drop(&mut self) {
        let (home, connection) = (&self.worker.0, &self.worker.0.connection);
        if connection.is_alive()
            && connection.load() > 0
            && connection.lock().calls.has_method()
            && let Ok(mut job) = job(&HOLD, self.reference.clone()).encode()
        {
            let _ = CallHandle::submit(home, connection, &mut job, &Route::default());
        }
    }
}

async fn add_on(
    worker: &Worker,
    arguments: (ActorKey, bool),
    waiting: Waiting,
) -> Result<Remote<()>> {
    waiting.for_room(worker).await?;
    let reference = worker.keep(job(&ADD, arguments))?;
    match waiting {
        Waiting::Blocking => reference.wait()?,
        Waiting::Async => reference.wait_async().await?,
    }
    Ok(reference)
}

/// Runs in the leader. The process never exists without the reference that ends it.
#[crate::task(name = "ringleader::start_alone")]
async fn start_alone(key: u64, near: Option<u64>, context: &Context) -> Result<Remote<()>> {
    let shared = Arc::new(Mutex::new((None, None::<Waker>)));
    let outcome = shared.clone();
    let then = move |worker: Result<Arc<Peer>>| {
        let added =
            worker.and_then(|it| blocking(add_on(&Worker(it), (key, true), Waiting::Blocking)));
        let (_, waker) = std::mem::replace(&mut *lock(&outcome), (Some(added), None));
        waker.into_iter().for_each(Waker::wake);
    };
    context.node()?.command(Command::StartAlone(near.map(WorkerId), Box::new(then)));
    let added = std::future::poll_fn(|context| {
        let (added, waker) = &mut *lock(&shared);
        *waker = Some(context.waker().clone());
        added.take().map_or(Poll::Pending, Poll::Ready)
    });
    added.await
}

/// The one that has the fewest of this process's actors, and then of its jobs.
async fn choose(pool: &Pool, waiting: Waiting) -> Result<Worker> {
    let node = pool.node();
    loop {
        let members = Arc::clone(&pool.members());
        members.check()?;
        let rank = |it: &&Arc<Connection>| {
            (it.is_unresponsive(), it.is_self(), it.actors.load(Relaxed), it.load())
        };
        match members.workers.iter().filter(|it| it.accepts()).min_by_key(rank) {
            Some(best) => return Ok(Worker(node.peer(best.clone()))),
            None => waiting.until(node, node.membership_after(members.version)).await?,
        }
    }
}

impl Life {
    pub fn new(reference: Remote<()>, restarts: u32) -> Self {
        Self { worker: reference.owner(), reference, restarts, _counted: None }
    }

    /// Returns when `constructor` has run. `leader` is that of the placement's cluster.
    pub async fn begin(
        (key, constructor): (ActorKey, &mut EncodedJob),
        (placement, leader): (&Placement, &Worker),
        waiting: Waiting,
    ) -> Result<Self> {
        let task = constructor.task;
        let life = Self::place(key, placement, leader, waiting).await;
        let life = life.map_err(|error| error.in_task(task.name()))?;
        let call = life.worker.submit(constructor);
        waiting.for_result(Pending::new(task, |_| Ok(()), call)).await.map(|()| life)
    }

    async fn place(
        key: ActorKey,
        at: &Placement,
        leader: &Worker,
        waiting: Waiting,
    ) -> Result<Self> {
        loop {
            let worker = match at {
                Placement::On(worker) => worker.clone(),
                Placement::In(pool) => choose(pool, waiting).await?,
                &Placement::Alone(near) => {
                    let started =
                        waiting.for_result(start(leader, &mut start_alone::job(key, near)));
                    return Ok(Self::new(started.await.map_err(passed_on)?, 0));
                }
            };
            let _counted = Some(Counted::on(&worker));
            let is_gone = |error: &Error| {
                matches!(error.kind(), ErrorKind::Closed | ErrorKind::WorkerDied)
                    && !worker.0.connection.accepts()
            };
            match add_on(&worker, (key, false), waiting).await {
                Err(error) if matches!(at, Placement::In(_)) && is_gone(&error) => {
                    leader.node().check_open()?;
                }
                added => return Ok(Self { reference: added?, worker, restarts: 0, _counted }),
            }
        }
    }
}

/// The error of one of the library's own tasks, as that task has met it.
pub(super) fn passed_on(error: Error) -> Error {
    error.origin().clone()
}

//! The actors that live on this thread, and the order in which their methods get them.

use std::any::Any;
use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};

use ringleader_shm::frame::Payload;

use super::current::CurrentJob;
use super::registry::JobFuture;
use crate::base::{Error, ErrorKind, Result};
use crate::codec::parameters::Parameter;

/// Names an actor in all its lives. It is random, and is the first argument of every method.
pub(crate) type ActorKey = u64;

/// An actor's key, and the id of the reference that keeps one of its lives.
pub(crate) type LifeKey = [u64; 2];

/// Runs once an actor's value has been dropped.
pub(crate) struct OnEnd(pub Option<Box<dyn FnOnce()>>);

impl Drop for OnEnd {
    fn drop(&mut self) {
        self.0.take().into_iter().for_each(|action| action());
    }
}

/// An actor, and the methods that wait for it.
pub(crate) struct Mailbox {
    /// `None` until the constructor has run, and while a method has it.
    value: Cell<Option<Box<dyn Any>>>,
    /// The [key](CurrentJob::key) of the job that has it.
    holder: Cell<Option<u64>>,
    /// By their places in the line.
    waiting: RefCell<BTreeMap<u64, Option<Waker>>>,
    next_place: Cell<u64>,
    /// The address of the node that it was created through.
    node: usize,
    /// The id of its reference. An earlier life with the same key had another.
    life: u64,
    _on_end: OnEnd,
}

thread_local! {
    static ACTORS: RefCell<BTreeMap<ActorKey, Rc<Mailbox>>> = const { RefCell::new(BTreeMap::new()) };
}

/// Makes room for an actor, whose constructor is the first of its methods.
pub(crate) fn add([key, life]: LifeKey, node: usize, on_end: OnEnd) {
    let mailbox = Mailbox {
        value: Cell::new(None),
        holder: Cell::new(None),
        waiting: RefCell::default(),
        next_place: Cell::new(0),
        node,
        life,
        _on_end: on_end,
    };
    let _old = ACTORS.with_borrow_mut(|actors| actors.insert(key, Rc::new(mailbox)));
}

/// The value is dropped with the result, or after the methods that have been accepted.
pub(crate) fn remove([key, life]: LifeKey) -> Option<Rc<Mailbox>> {
    ACTORS.with_borrow_mut(|actors| {
        actors.get(&key).filter(|it| it.life == life)?;
        actors.remove(&key)
    })
}

/// Those of one node.
pub(crate) fn keys_of(node: usize) -> Vec<LifeKey> {
    let own = |(&key, it): (&ActorKey, &Rc<Mailbox>)| (it.node == node).then_some([key, it.life]);
    ACTORS.with_borrow(|all| all.iter().filter_map(own).collect())
}

pub(crate) fn is_empty() -> bool {
    ACTORS.with_borrow(BTreeMap::is_empty)
}

/// The [key](CurrentJob::key) of the job that has the actor, if that lives on this thread.
pub(crate) fn holder_of(key: ActorKey) -> Option<u64> {
    ACTORS.try_with(|actors| actors.borrow().get(&key)?.holder.get()).ok()?
}

/// The actor of a method whose parameters are `P`. The key is read before the rest is validated.
#[inline(always)]
fn find<P: Parameter>(arguments: &Payload) -> Result<Rc<Mailbox>> {
    arguments.check()?;
    let body = arguments.body();
    let root = body.len().checked_sub(size_of::<P::Archived>()).map(|at| &body[at..]);
    let key = root.and_then(<[u8]>::first_chunk).copied().map(ActorKey::from_le_bytes);
    let found = key.and_then(|key| ACTORS.with_borrow(|actors| actors.get(&key).cloned()));
    found.ok_or_else(|| Error::new(ErrorKind::Closed, "the actor has ended"))
}

impl Mailbox {
    fn wake_next(&self) {
        let waker = self.waiting.borrow_mut().first_entry().and_then(|mut it| it.get_mut().take());
        waker.into_iter().for_each(Waker::wake);
    }
}

/// One method's hold on an actor. It ends even by a panic.
pub struct ActorLoan {
    value: Option<Box<dyn Any>>,
    mailbox: Rc<Mailbox>,
}

impl ActorLoan {
    #[inline(always)]
    fn new(mailbox: Rc<Mailbox>) -> Self {
        mailbox.holder.set(Some(CurrentJob::get().map_or(0, |job| job.key())));
        Self { value: mailbox.value.take(), mailbox }
    }

    /// The actor.
    #[inline(always)]
    pub fn get<A: 'static>(&mut self) -> Result<&mut A> {
        let value = self.value.as_mut().and_then(|it| it.downcast_mut());
        value.ok_or_else(|| Error::invalid("the actor is of another type, or was never made"))
    }

    /// Keeps what a constructor has returned.
    pub fn set<A: 'static>(&mut self, value: A) {
        self.value = Some(Box::new(value));
    }
}

impl Drop for ActorLoan {
    #[inline(always)]
    fn drop(&mut self) {
        let mailbox = &self.mailbox;
        mailbox.value.set(self.value.take());
        mailbox.holder.set(None);
        if !mailbox.waiting.borrow().is_empty() {
            mailbox.wake_next();
        }
    }
}

/// A method's place in the line for an actor.
struct Turn(Rc<Mailbox>, u64);

impl Turn {
    fn new(mailbox: Rc<Mailbox>) -> Self {
        let place = mailbox.next_place.replace(mailbox.next_place.get() + 1);
        mailbox.waiting.borrow_mut().insert(place, None);
        Self(mailbox, place)
    }
}

impl Future for Turn {
    type Output = ActorLoan;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<ActorLoan> {
        let Self(mailbox, place) = &*self;
        let mut waiting = mailbox.waiting.borrow_mut();
        if mailbox.holder.get().is_none() && waiting.keys().next() == Some(place) {
            return Poll::Ready(ActorLoan::new(mailbox.clone()));
        }
        waiting.insert(*place, Some(context.waker().clone()));
        Poll::Pending
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        self.0.waiting.borrow_mut().remove(&self.1);
        if self.0.holder.get().is_none() {
            self.0.wake_next();
        }
    }
}

/// Runs a method that is not async: at once if its actor is free, and otherwise in its turn.
#[inline(always)]
pub fn start_method<P: Parameter>(
    arguments: &mut Payload,
    reply: &mut Payload,
    run: impl FnOnce(&mut ActorLoan, &mut Payload, &mut Payload) -> Result<()> + 'static,
) -> Result<Option<JobFuture>> {
    let mailbox = find::<P>(arguments)?;
    if mailbox.holder.get().is_none() && mailbox.waiting.borrow().is_empty() {
        return run(&mut ActorLoan::new(mailbox), arguments, reply).map(|()| None);
    }
    start_async_method::<P, _>(arguments, async |mut actor, mut arguments| {
        let mut reply = Payload::default();
        run(&mut actor, &mut arguments, &mut reply).map(|()| reply)
    })
}

/// Puts a method in the line for its actor.
#[inline(never)]
pub fn start_async_method<P: Parameter, F: Future<Output = Result<Payload>>>(
    arguments: &mut Payload,
    run: impl FnOnce(ActorLoan, Payload) -> F + 'static,
) -> Result<Option<JobFuture>> {
    let (turn, arguments) = (Turn::new(find::<P>(arguments)?), std::mem::take(arguments));
    Ok(Some(Box::pin(async move {
        let actor = turn.await;
        run(actor, arguments).await
    })))
}

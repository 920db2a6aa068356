//! The values that an executor thread keeps between jobs, one of each type.

use std::any::{Any, TypeId};
use std::cell::RefCell;
use std::rc::Rc;

use ringleader_shm::frame::Payload;
use rkyv::with::Identity;

use crate::base::{Error, Result, hash};
use crate::codec;
use crate::codec::parameters::{Owned, Travels};

struct Entry {
    type_id: TypeId,
    /// It is `None` while a task has it mutably.
    value: Option<Rc<dyn Any>>,
    checkpointing: Option<Checkpointing>,
}

/// How a value goes into a checkpoint, and comes back.
#[derive(Clone, Copy)]
struct Checkpointing {
    /// The hash of its type's name.
    key: u64,
    save: fn() -> Result<Payload>,
    restore: fn(&mut Payload) -> Result<()>,
}

thread_local! {
    static VALUES: RefCell<Vec<Entry>> = const { RefCell::new(Vec::new()) };
}

fn with_entry<T: 'static, R>(access: impl FnOnce(Option<&mut Option<Rc<dyn Any>>>) -> R) -> R {
    VALUES.with_borrow_mut(|values| {
        access(values.iter_mut().find(|it| it.type_id == TypeId::of::<T>()).map(|it| &mut it.value))
    })
}

fn insert<T: 'static>(value: T, checkpointing: Option<Checkpointing>) {
    let type_id = TypeId::of::<T>();
    let _old = VALUES.with_borrow_mut(|values| {
        let old = values.iter().position(|it| it.type_id == type_id).map(|at| values.remove(at));
        let checkpointing = checkpointing.or(old.as_ref().and_then(|it| it.checkpointing));
        values.push(Entry { type_id, value: Some(Rc::new(value)), checkpointing });
        old
    });
}

/// Keeps what a `#[task(state)]` function returned, in place of any older value of its type.
pub fn keep<T: 'static>(value: T) {
    insert(value, None);
}

/// The same for a `#[task(state, checkpoint)]` function.
pub fn keep_checkpointed<T: Travels>(value: T) {
    let save = || {
        let (value, mut payload) = (share::<T>()?, Payload::default());
        let attachments = codec::encode::<Owned<T, Identity>>(&value, &mut payload)?;
        if attachments.has_moves() {
            return Err(Error::invalid("it holds a `BufferMut`; use a `Vec` or a `Buffer`"));
        }
        attachments.commit(&mut payload).map(|()| payload)
    };
    let restore = |payload: &mut Payload| codec::decode_owned::<T, Identity>(payload).map(keep);
    let key = hash::of(std::any::type_name::<T>().as_bytes());
    insert(value, Some(Checkpointing { key, save, restore }));
}

fn checkpointed() -> Vec<Checkpointing> {
    VALUES.with_borrow(|values| values.iter().filter_map(|it| it.checkpointing).collect())
}

/// Encodes each value that belongs in a checkpoint, with the key by which it is [restored](restore).
pub(crate) fn save() -> Result<Vec<(u64, Payload)>> {
    checkpointed().into_iter().map(|it| Ok((it.key, (it.save)()?))).collect()
}

pub(crate) fn restore(key: u64, payload: &mut Payload) -> Result<()> {
    let found = checkpointed().into_iter().find(|it| it.key == key);
    (found.ok_or_else(|| Error::invalid("the new worker has no such state"))?.restore)(payload)
}

pub(crate) fn is_empty() -> bool {
    VALUES.with_borrow(Vec::is_empty)
}

/// Drops all values.
pub(crate) fn clear() {
    drop(VALUES.take());
}

fn borrow<T: 'static>(
    take: impl FnOnce(&mut Option<Rc<dyn Any>>) -> Option<Rc<dyn Any>>,
) -> Result<Rc<T>> {
    let name = std::any::type_name::<T>();
    match with_entry::<T, _>(|entry| entry.map(|it| take(it)?.downcast().ok())) {
        Some(Some(value)) => Ok(value),
        Some(None) => Err(Error::invalid(format!(
            "the state of type `{name}` is in use by a task that waits for a nested call; \
             they can share it only if both take it as `&`"
        ))),
        None => Err(Error::invalid(format!(
            "this worker has no state of type `{name}`; give `ClusterBuilder::init` the job of a \
             `#[task(state)]` function that returns it"
        ))),
    }
}

/// Borrows the thread's `T`, which nested tasks can do too.
pub fn share<T: 'static>() -> Result<Rc<T>> {
    borrow(|value| value.clone())
}

/// A value that one task has to itself. It goes back when the task ends, even by a panic.
pub struct Loan<T: 'static>(Rc<T>);

impl<T> Loan<T> {
    /// Borrows the thread's `T`.
    pub fn new() -> Result<Self> {
        borrow(|value| value.take_if(|it| Rc::strong_count(it) == 1)).map(Self)
    }

    /// The value.
    pub fn get(&mut self) -> &mut T {
        Rc::get_mut(&mut self.0).expect("a loan is the only handle on its value")
    }
}

impl<T> Drop for Loan<T> {
    fn drop(&mut self) {
        with_entry::<T, _>(|entry| {
            entry.filter(|it| it.is_none()).map(|it| *it = Some(self.0.clone()))
        });
    }
}

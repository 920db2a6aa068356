//! The values that an executor thread keeps between jobs, one of each type.

use std::any::{Any, TypeId};
use std::cell::RefCell;
use std::rc::Rc;

use crate::base::{Error, Result};

/// It is `None` while a task has it mutably.
type Entry = (TypeId, Option<Rc<dyn Any>>);

thread_local! {
    static VALUES: RefCell<Vec<Entry>> = const { RefCell::new(Vec::new()) };
}

fn with_entry<T: 'static, R>(access: impl FnOnce(Option<&mut Option<Rc<dyn Any>>>) -> R) -> R {
    VALUES.with_borrow_mut(|values| {
        access(
            values.iter_mut().find(|entry| entry.0 == TypeId::of::<T>()).map(|entry| &mut entry.1),
        )
    })
}

/// Keeps what a `#[task(state)]` function returned, in place of any older value of its type.
pub fn keep<T: 'static>(value: T) {
    let _old = VALUES.with_borrow_mut(|values| {
        let at = values.iter().position(|entry| entry.0 == TypeId::of::<T>());
        values.push((TypeId::of::<T>(), Some(Rc::new(value))));
        at.map(|at| values.remove(at))
    });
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

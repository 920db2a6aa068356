//! The values that an executor thread keeps between jobs, one of each type.

use std::any::Any;
use std::cell::RefCell;

use crate::{Error, Result};

thread_local! {
    static VALUES: RefCell<Vec<Box<dyn Any>>> = const { RefCell::new(Vec::new()) };
}

fn take<T: 'static>() -> Option<Box<T>> {
    VALUES.with_borrow_mut(|values| {
        let at = values.iter().position(|value| value.is::<T>())?;
        values.remove(at).downcast().ok()
    })
}

/// Keeps what a `#[task(state)]` function returned, in place of any older value of its type.
pub fn keep<T: 'static>(value: T) {
    drop(take::<T>());
    VALUES.with_borrow_mut(|values| values.push(Box::new(value)));
}

/// Drops all values.
pub(crate) fn clear() {
    drop(VALUES.take());
}

/// A value that a task is using. It goes back when the task ends, even by a panic.
pub struct Loan<T: 'static>(Option<Box<T>>);

impl<T> Loan<T> {
    /// Borrows the thread's `T`.
    pub fn new() -> Result<Self> {
        take().map(|value| Self(Some(value))).ok_or_else(|| {
            Error::invalid(format!(
                "this worker has no state of type `{}`; give `ClusterBuilder::init` the job of a \
                 `#[task(state)]` function that returns it",
                std::any::type_name::<T>()
            ))
        })
    }

    /// The value.
    pub fn get(&mut self) -> &mut T {
        self.0.as_mut().expect("a loan is emptied only by its drop")
    }
}

impl<T> Drop for Loan<T> {
    fn drop(&mut self) {
        VALUES.with_borrow_mut(|values| values.extend(self.0.take().map(|it| it as Box<dyn Any>)));
    }
}

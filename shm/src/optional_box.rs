//! A box that is nearly always absent.

use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};

/// An `Option<Box<T>>` whose drop is one inlined test. The compiler's own drop code is a call that
/// saves registers before it looks, and a small call would pay for several.
#[derive(Debug, Clone)]
pub struct OptionalBox<T>(ManuallyDrop<Option<Box<T>>>);

impl<T> OptionalBox<T> {
    #[cold]
    #[inline(never)]
    fn discard(_: Box<T>) {}

    /// Drops the box, if there is one.
    #[inline(always)]
    pub fn clear(&mut self) {
        // Unlike `take`, this stores nothing if there is none.
        if let Some(contents) = self.0.take_if(|_| true) {
            Self::discard(contents);
        }
    }
}

impl<T> Default for OptionalBox<T> {
    #[inline(always)]
    fn default() -> Self {
        None.into()
    }
}

impl<T> From<Option<Box<T>>> for OptionalBox<T> {
    #[inline(always)]
    fn from(contents: Option<Box<T>>) -> Self {
        Self(ManuallyDrop::new(contents))
    }
}

impl<T> Deref for OptionalBox<T> {
    type Target = Option<Box<T>>;

    #[inline(always)]
    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl<T> DerefMut for OptionalBox<T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.0
    }
}

impl<T> Drop for OptionalBox<T> {
    #[inline(always)]
    fn drop(&mut self) {
        self.clear();
    }
}

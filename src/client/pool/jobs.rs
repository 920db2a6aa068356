//! What a map takes.

use crate::base::Result;
use crate::task::Job;

/// What [`Pool::map`](crate::Pool::map) takes: any `IntoIterator`, of [jobs](IntoJob). It is there for
/// the error that a closure gets.
#[diagnostic::on_unimplemented(
    message = "`map` takes an iterator of jobs, and `{Self}` is none",
    label = "not an iterator of jobs",
    note = "make a job of a closure and its argument: `pool.map(items.map(|item| ringleader::job(item, |item| ..)))`",
    note = "for a range of integers there is `pool.map_range(range, shared, |shared, index| ..)`"
)]
pub trait Jobs: Sized {
    /// Its `IntoIterator::Item`.
    type Item;
    /// Its `IntoIterator::IntoIter`.
    type Iter: Iterator<Item = Self::Item>;

    #[doc(hidden)]
    fn __iter(self) -> Self::Iter;
}

// With `I::IntoIter` in place of `Iter`, the compiler would only say that a closure is no iterator.
#[diagnostic::do_not_recommend]
impl<J, Iter: Iterator<Item = J>, I: IntoIterator<Item = J, IntoIter = Iter>> Jobs for I {
    type Item = J;
    type Iter = Iter;

    fn __iter(self) -> Iter {
        self.into_iter()
    }
}

/// A [`Job`], or a `Result` of one.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a job",
    note = "make one with `name::job(..)` for a `#[task]`, or with `ringleader::job(argument, closure)`"
)]
pub trait IntoJob<'a>: sealed::Sealed {
    /// The job's result.
    type Output;

    #[doc(hidden)]
    fn as_job(&mut self) -> Result<&mut Job<'a, Self::Output>>;
}

mod sealed {
    pub trait Sealed {}
    impl<T> Sealed for super::Job<'_, T> {}
    impl<T> Sealed for super::Result<super::Job<'_, T>> {}
}

impl<'a, T> IntoJob<'a> for Job<'a, T> {
    type Output = T;

    #[inline]
    fn as_job(&mut self) -> Result<&mut Self> {
        Ok(self)
    }
}

impl<'a, T> IntoJob<'a> for Result<Job<'a, T>> {
    type Output = T;

    #[inline]
    fn as_job(&mut self) -> Result<&mut Job<'a, T>> {
        self.as_mut().map_err(|error| error.clone())
    }
}

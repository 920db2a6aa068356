//! Runs a stream of jobs.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures_core::Stream;

use super::handle::Pool;
use super::jobs::IntoJob;
use super::window::MapWindow;
use crate::base::Result;

impl Pool {
    /// [`map`](Self::map) for async code, on any runtime. Results are yielded while `jobs` is
    /// pending. For jobs from an iterator, use [`Map::into_stream`](crate::Map::into_stream).
    pub fn map_stream<'a, S, T>(&self, jobs: S) -> MapStream<S, T>
    where
        S: Stream<Item: IntoJob<'a, Output = T>>,
    {
        MapStream::new(jobs, MapWindow::new(self, true))
    }

    /// [`map_unordered`](Self::map_unordered) for async code.
    pub fn map_unordered_stream<'a, S, T>(&self, jobs: S) -> MapUnorderedStream<S, T>
    where
        S: Stream<Item: IntoJob<'a, Output = T>>,
    {
        MapUnorderedStream::new(jobs, MapWindow::new(self, false))
    }
}

/// An iterator as a stream that is always ready.
pub(super) struct FromIter<I>(pub(super) I);

impl<I> Unpin for FromIter<I> {}

impl<I: Iterator> Stream for FromIter<I> {
    type Item = I::Item;

    fn poll_next(mut self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<Option<I::Item>> {
        Poll::Ready(self.0.next())
    }
}

struct Runner<S, T> {
    /// `None` once it has ended.
    jobs: Option<Pin<Box<S>>>,
    window: MapWindow<T>,
}

impl<'a, S: Stream<Item: IntoJob<'a, Output = T>>, T> Runner<S, T> {
    fn poll_next(&mut self, context: &mut Context<'_>) -> Poll<Option<(usize, Result<T>)>> {
        self.window.look_if_due();
        loop {
            while let Some(jobs) = self.jobs.as_mut().filter(|_| self.window.wants_job()) {
                match jobs.as_mut().poll_next(context) {
                    Poll::Ready(Some(mut job)) => self.window.push(job.as_job()),
                    Poll::Ready(None) => self.jobs = None,
                    Poll::Pending => break,
                }
            }
            match self.window.pop() {
                None if self.window.len() > 0 => ready!(self.window.poll_wait(context)),
                None if self.jobs.is_some() => return Poll::Pending,
                result => return Poll::Ready(result),
            }
        }
    }
}

macro_rules! define_stream {
    ($(#[$doc:meta])* $name:ident, $item:ty, $shape:expr) => {
        $(#[$doc])*
        #[must_use = "no job is run until results are asked for"]
        pub struct $name<S, T>(Runner<S, T>);

        impl<S, T> $name<S, T> {
            pub(super) fn new(jobs: S, window: MapWindow<T>) -> Self {
                Self(Runner { jobs: Some(Box::pin(jobs)), window })
            }

            /// As [`Map::in_flight`](crate::Map::in_flight).
            pub fn in_flight(mut self, jobs: usize) -> Self {
                self.0.window.limit = Some(jobs.max(1));
                self
            }
        }

        impl<'a, S: Stream<Item: IntoJob<'a, Output = T>>, T> Stream for $name<S, T> {
            type Item = $item;

            fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<$item>> {
                self.0.poll_next(context).map(|next| next.map($shape))
            }
        }

        impl<S, T> fmt::Debug for $name<S, T> {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.debug_struct(stringify!($name)).field("in_flight", &self.0.window.len()).finish()
            }
        }
    };
}

define_stream! {
    /// The results of [`Pool::map_stream`].
    MapStream, Result<T>, |(_, result)| result
}

define_stream! {
    /// The results of [`Pool::map_unordered_stream`].
    MapUnorderedStream, (usize, Result<T>), |indexed| indexed
}

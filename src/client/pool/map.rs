//! Runs an iterator of jobs.

use std::fmt;
use std::iter::{Fuse, FusedIterator};

use futures_core::Stream;

use super::handle::Pool;
use super::jobs::{IntoJob, Jobs};
use super::stream::{FromIter, MapStream, MapUnorderedStream};
use super::window::MapWindow;
use crate::base::Result;

impl Pool {
    /// Runs jobs in parallel and yields their results in order. `jobs` is any `IntoIterator`.
    ///
    /// It is lazy: jobs are read only as workers have room for them, so an endless iterator takes
    /// bounded memory. A job that fails, or an `Err` among the jobs, is yielded in its place and
    /// the rest go on. Dropping the iterator cancels the jobs that have not started.
    ///
    /// A source that can block needs [`Map::in_flight`]. Without it, results wait for the source, and
    /// quick jobs are held until more have been read. So a source that waits for earlier jobs could hang.
    ///
    /// ```
    /// # #[ringleader::task] fn square(n: u64) -> u64 { n * n }
    /// # fn main() -> ringleader::Result<()> {
    /// # ringleader::init();
    /// # let cluster = ringleader::Cluster::builder().workers(2).start()?;
    /// let squares = cluster.pool().map((1..=4).map(square::job));
    /// assert_eq!(squares.collect::<Result<Vec<_>, _>>()?, [1, 4, 9, 16]);
    /// # Ok(()) }
    /// ```
    pub fn map<'a, I, T>(&self, jobs: I) -> Map<I::Iter, T>
    where
        I: Jobs<Item: IntoJob<'a, Output = T>>,
    {
        Map(Runner::new(self, jobs.__iter(), true))
    }

    /// Like [`map`](Self::map), but yields each result as it comes, with its job's index.
    pub fn map_unordered<'a, I, T>(&self, jobs: I) -> MapUnordered<I::Iter, T>
    where
        I: Jobs<Item: IntoJob<'a, Output = T>>,
    {
        MapUnordered(Runner::new(self, jobs.__iter(), false))
    }
}

struct Runner<I, T> {
    jobs: Fuse<I>,
    window: MapWindow<T>,
    #[cfg(feature = "indicatif")]
    bar: Option<indicatif::ProgressBar>,
}

impl<'a, I: Iterator<Item: IntoJob<'a, Output = T>>, T> Runner<I, T> {
    fn new(pool: &Pool, jobs: I, is_ordered: bool) -> Self {
        Self {
            jobs: jobs.fuse(),
            window: MapWindow::new(pool, is_ordered),
            #[cfg(feature = "indicatif")]
            bar: None,
        }
    }

    #[inline(always)]
    fn next(&mut self) -> Option<(usize, Result<T>)> {
        let result = self.window.pop_logged().or_else(|| self.feed_and_wait());
        #[cfg(feature = "indicatif")]
        if let Some(bar) = &self.bar {
            if result.is_some() { bar.inc(1) } else { bar.finish_using_style() }
        }
        result
    }

    fn feed_and_wait(&mut self) -> Option<(usize, Result<T>)> {
        self.window.look_if_due();
        loop {
            while self.window.wants_job()
                && let Some(job) = &mut self.jobs.next()
            {
                // A source that does not know its length may be live, and wait for a job that is held.
                let left = || match self.jobs.size_hint() {
                    (least, Some(most)) if least == most => least,
                    _ => 0,
                };
                self.window.push_or_hold(job.as_job(), left);
            }
            self.window.flush();
            match self.window.pop() {
                None if self.window.len() > 0 => self.window.wait(),
                result => return result,
            }
        }
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        let ((least, most), ahead) = (self.jobs.size_hint(), self.window.len());
        (least.saturating_add(ahead), most.and_then(|most| most.checked_add(ahead)))
    }
}

macro_rules! define_map {
    ($(#[$doc:meta])* $name:ident, $stream:ident, $item:ty, $shape:expr) => {
        $(#[$doc])*
        #[must_use = "no job is run until results are asked for"]
        pub struct $name<I, T>(Runner<I, T>);

        impl<'a, I: Iterator<Item: IntoJob<'a, Output = T>>, T> $name<I, T> {
            /// Reads at most `jobs` jobs (and at least one) ahead of the results that have been
            /// yielded. Set it for a live source, which may block while results are ready.
            ///
            /// The default is 4,096 for each worker, and fewer once 64 MiB of results are waiting.
            pub fn in_flight(mut self, jobs: usize) -> Self {
                self.0.window.limit = Some(jobs.max(1));
                self
            }

            /// Advances `bar` with each result, and finishes it after the last. If the number of
            /// jobs is known, that becomes its length.
            #[cfg(feature = "indicatif")]
            pub fn progress(mut self, bar: indicatif::ProgressBar) -> Self {
                if let (least, Some(most)) = self.size_hint() && least == most {
                    bar.set_length(most as u64);
                }
                self.0.bar = Some(bar);
                self
            }

            /// The same results for async code. It does not advance a progress bar.
            pub fn into_stream(mut self) -> impl Stream<Item = $item> + Unpin + use<'a, I, T> {
                self.0.window.split_all();
                $stream::new(FromIter(self.0.jobs), self.0.window)
            }
        }

        impl<'a, I: Iterator<Item: IntoJob<'a, Output = T>>, T> Iterator for $name<I, T> {
            type Item = $item;

            #[inline]
            fn next(&mut self) -> Option<$item> {
                self.0.next().map($shape)
            }

            fn size_hint(&self) -> (usize, Option<usize>) {
                self.0.size_hint()
            }
        }

        impl<'a, I: Iterator<Item: IntoJob<'a, Output = T>>, T> FusedIterator for $name<I, T> {}

        impl<'a, I, T> ExactSizeIterator for $name<I, T> where
            I: ExactSizeIterator<Item: IntoJob<'a, Output = T>>
        {
        }

        impl<I, T> fmt::Debug for $name<I, T> {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.debug_struct(stringify!($name)).field("in_flight", &self.0.window.len()).finish()
            }
        }
    };
}

define_map! {
    /// The results of [`Pool::map`].
    Map, MapStream, Result<T>, |(_, result)| result
}

define_map! {
    /// The results of [`Pool::map_unordered`].
    MapUnordered, MapUnorderedStream, (usize, Result<T>), |indexed| indexed
}

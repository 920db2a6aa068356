//! Folds a range on the workers.

use std::ops::Range;

use super::handle::Pool;
use crate::base::{Error, Result};
use crate::task::Job;

/// More parts than threads, so that uneven parts still keep them all busy.
const PARTS_PER_THREAD: usize = 8;

impl Pool {
    /// Splits a range of integers into parts, folds each part with a `map` job, and combines
    /// neighbouring results with `reduce` jobs until one is left. All of it runs on the workers.
    ///
    /// `reduce` must be associative, but need not be commutative. An empty range is one empty part.
    /// The first failure cancels the jobs that have not started, and is returned.
    ///
    /// ```
    /// use std::ops::Range;
    /// # use ringleader::task;
    ///
    /// #[task]
    /// fn sum_of_squares(part: Range<u64>) -> u64 {
    ///     part.map(|n| n * n).sum()
    /// }
    ///
    /// #[task]
    /// fn add(a: u64, b: u64) -> u64 {
    ///     a + b
    /// }
    /// # fn main() -> ringleader::Result<()> {
    /// # ringleader::init();
    /// # let cluster = ringleader::Cluster::builder().workers(2).start()?;
    /// # let pool = cluster.pool();
    ///
    /// assert_eq!(pool.map_reduce(0..1000, sum_of_squares::job, add::job)?, 332_833_500);
    /// # Ok(()) }
    /// ```
    pub fn map_reduce<'a, N, T>(
        &self,
        range: Range<N>,
        map: impl FnMut(Range<N>) -> Job<'a, T>,
        mut reduce: impl FnMut(T, T) -> Job<'a, T>,
    ) -> Result<T>
    where
        N: TryInto<i128> + TryFrom<i128>,
    {
        let parts = split(range, self.threads() * PARTS_PER_THREAD)
            .ok_or_else(|| Error::invalid("the range does not fit in an `i128`"))?;
        let mut values = self.map(parts.into_iter().map(map)).collect::<Result<Vec<_>>>()?;
        while values.len() > 1 {
            let unpaired = if values.len() % 2 == 1 { values.pop() } else { None };
            let mut rest = values.into_iter();
            let pairs = std::iter::from_fn(|| Some(reduce(rest.next()?, rest.next()?)));
            values = self.map(pairs).chain(unpaired.map(Ok)).collect::<Result<_>>()?;
        }
        Ok(values.pop().expect("a range has at least one part"))
    }
}

/// At least one part and at most `most`, whose lengths differ by at most one.
fn split<N: TryInto<i128> + TryFrom<i128>>(range: Range<N>, most: usize) -> Option<Vec<Range<N>>> {
    let (start, end): (i128, i128) = (range.start.try_into().ok()?, range.end.try_into().ok()?);
    let len = end.checked_sub(start)?.max(0);
    let parts = len.clamp(1, most as i128);
    let bound = |part: i128| N::try_from(start + len / parts * part + part.min(len % parts)).ok();
    (0..parts).map(|part| Some(bound(part)?..bound(part + 1)?)).collect()
}

//! Code that names `map`'s bounds as the first release had them.

use ringleader::{IntoJob, Map, MapUnordered, Pool};

pub fn ordered<'a, I, T>(pool: &Pool, jobs: I) -> Map<I::IntoIter, T>
where
    I: IntoIterator<Item: IntoJob<'a, Output = T>>,
{
    pool.map::<I, T>(jobs)
}

pub fn unordered<'a, I, T>(pool: &Pool, jobs: I) -> MapUnordered<I::IntoIter, T>
where
    I: IntoIterator<Item: IntoJob<'a, Output = T>>,
{
    pool.map_unordered(jobs)
}

fn main() {}

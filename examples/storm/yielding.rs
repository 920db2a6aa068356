//! The loads of jobs that share a thread: async tasks, and tasks that stream their items.

use std::time::Duration;

use fastrand::Rng;
use futures::{Stream, StreamExt};
use ringleader::{Buffer, Cluster, Context, Result, task};

use crate::loads::any_len;
use crate::tally::TALLY;
use crate::tasks::*;

#[task]
pub async fn mix_later(number: u64, micros: u64, hops: u8, context: &Context) -> Result<u64> {
    tokio::time::sleep(Duration::from_micros(micros)).await;
    match hops.checked_sub(1) {
        None => Ok(mix_once(number)),
        Some(hops) => {
            context.pool()?.call_async(mix_later::job(number, 0, hops).finish_on_drop()).await
        }
    }
}

pub fn async_tasks(cluster: &Cluster, random: &mut Rng) -> Option<()> {
    let submit = |_| {
        let number = numbers(1);
        let job = mix_later::job(number, random.u64(..5000), random.u8(..2));
        (number, cluster.pool().spawn(job.finish_on_drop()))
    };
    let jobs: Vec<_> = (0..40).map(submit).collect();
    for (number, pending) in jobs.into_iter().filter(|_| random.u8(..8) > 0) {
        TALLY.expect("an async task", pending.wait(), mix(number));
    }
    Some(())
}

#[task]
fn buffers(first: u64, count: u64, len: usize) -> impl Iterator<Item = Result<Buffer<u64>>> {
    (first..first + count).map(move |number| make_buffer(number, len))
}

#[task]
fn buffers_later(first: u64, count: u64, len: usize) -> impl Stream<Item = Result<Buffer<u64>>> {
    futures::stream::iter(buffers(first, count, len)).then(async |item| {
        tokio::task::yield_now().await;
        item
    })
}

/// Some readers leave early, with buffers on their way.
pub fn streams(cluster: &Cluster, random: &mut Rng) -> Option<()> {
    let (first, count, len) = (numbers(1), random.u64(..600), any_len(random) / 8);
    let job = if random.bool() { buffers::job } else { buffers_later::job };
    let items = cluster.pool().stream(job(first, count, len).retries(random.u32(..2)));
    let (wanted, mut read) = (random.u64(..2 * count + 1), 0);
    for item in items.take(wanted as usize) {
        let item = TALLY.survive("a stream", item)?;
        TALLY.expect("a stream's item", Ok(is_whole(first + read, len, item)), true);
        read += 1;
    }
    TALLY.expect("the count of a stream's items", Ok(read), count.min(wanted));
    Some(())
}

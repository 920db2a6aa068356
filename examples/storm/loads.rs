//! The kinds of work. Each has a thread, which runs one round of it after another.

use std::collections::VecDeque;

use fastrand::Rng;
use ringleader::{BufferMut, Cluster, ErrorKind, Pool, Worker};

use crate::streams;
use crate::tally::TALLY;
use crate::tasks::*;

pub type Load = fn(&Cluster, &mut Rng) -> Option<()>;

pub const ALL: [(&str, Load); 19] = [
    ("calls", calls),
    ("async calls", async_calls),
    ("maps", maps),
    ("ranges", ranges),
    ("actors", crate::actors::round),
    ("async tasks", crate::yielding::async_tasks),
    ("streams", crate::yielding::streams),
    ("buffers", buffers),
    ("references", references),
    ("channels", channels),
    ("pipelines", pipelines),
    ("graphs", streams::graphs),
    ("checkpoints", streams::checkpoints),
    ("topics", streams::topics),
    ("stage timeouts", streams::stage_timeouts),
    ("stopped jobs", crate::stopping::round),
    ("gathers", gathers),
    ("forks", forks),
    ("clusters apart", crate::apart::round),
];

fn any_worker(cluster: &Cluster, random: &mut Rng) -> Option<Worker> {
    random.choice(cluster.workers())
}

/// In words: inside a frame, in one block, or in chunks across hosts.
pub fn any_len(random: &mut Rng) -> usize {
    let bits = random.u32(1..14);
    random.usize(1..1 << bits)
}

fn calls(cluster: &Cluster, random: &mut Rng) -> Option<()> {
    let (n, pool) = (numbers(3), cluster.pool());
    TALLY.expect("a pool's call", pool.call(mix_once::job(n)), mix(n));
    TALLY.expect("a call with retries", pool.call(mix::job(n).retries(3)), mix(n));
    let (first, second) = (any_worker(cluster, random)?, any_worker(cluster, random)?);
    TALLY.expect("a worker's call", first.call(mix_once::job(n + 1)), mix(n + 1));
    TALLY.expect("a nested call", first.call(pass_on::job(n + 2, second)), mix(n + 2));
    Some(())
}

fn async_calls(cluster: &Cluster, random: &mut Rng) -> Option<()> {
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(2).build().unwrap();
    let tasks = (0..random.u8(1..16)).map(|_| {
        let pool = cluster.pool();
        runtime.spawn(async move {
            for n in (0..8).map(|_| numbers(1)) {
                TALLY.expect("an async call", pool.call_async(mix_once::job(n)).await, mix(n));
            }
        })
    });
    runtime.block_on(futures::future::try_join_all(tasks)).unwrap();
    Some(())
}

/// Half the time a pool whose workers are all on this host. Only such a one is sent batches and parts of a
/// range, and claims chunks.
fn any_pool(cluster: &Cluster, random: &mut Rng) -> Option<Pool> {
    let workers: Vec<_> = cluster.workers().into_iter().filter(Worker::is_local).collect();
    let is_local = random.bool() && !workers.is_empty();
    if is_local { cluster.pool_of(workers).ok() } else { Some(cluster.pool()) }
}

fn maps(cluster: &Cluster, random: &mut Rng) -> Option<()> {
    // A map learns only after a while that its jobs are quick enough for batches.
    let most = if random.u8(..4) == 0 { 10_000 } else { 300 };
    let (count, pool) = (random.u64(1..most), any_pool(cluster, random)?);
    let first = numbers(count);
    let jobs = (first..first + count).map(mix_once::job);
    let results: Vec<_> = match random.bool() {
        true => pool.map(jobs).enumerate().collect(),
        false => pool.map_unordered(jobs).collect(),
    };
    let mut places: Vec<_> = results.iter().map(|it| it.0 as u64).collect();
    places.sort();
    if !places.iter().copied().eq(0..count) {
        TALLY.violation(format_args!("a map of {count} jobs has resolved {places:?}"));
    }
    for (at, result) in results {
        TALLY.expect("a map", result, mix(first + at as u64));
    }
    Some(())
}

fn ranges(cluster: &Cluster, random: &mut Rng) -> Option<()> {
    let pool = any_pool(cluster, random)?;
    let (count, mut resolved) = (random.u64(1..500), 0);
    let first = numbers(count);
    let offset = ringleader::Shared::new(&first).unwrap();
    for result in pool.map_range(0..count, offset, |first, at| mix_once(**first + at)) {
        TALLY.expect("an item of a range", result, mix(first + resolved));
        resolved += 1;
    }
    TALLY.expect("the count of a range's items", Ok(resolved), count);

    let (len, chunk_len) = (any_len(random), random.usize(1..100));
    let add = |n: &u64, chunk: &mut [u64]| chunk.iter_mut().for_each(|it| *it += n);
    let words = pool.for_each_chunk(BufferMut::zeroed(len).unwrap(), chunk_len, first, add);
    TALLY.expect("chunks", words.map(|it| *it == *vec![first; len]), true);
    Some(())
}

/// Each is kept for a while, so that its maker reuses its memory or dies meanwhile.
fn buffers(cluster: &Cluster, random: &mut Rng) -> Option<()> {
    let (mut kept, pool) = (VecDeque::new(), cluster.pool());
    for round in 0..40 {
        let (n, len) = (numbers(1), any_len(random));
        let made =
            if random.bool() { make_buffer(n, len) } else { pool.call(make_buffer::job(n, len)) };
        kept.extend(TALLY.survive("making a buffer", made).map(|it| (n, len, it)));
        if let Some((n, len, words)) = (round >= 10).then(|| kept.pop_front()).flatten() {
            TALLY.expect("a kept buffer", Ok(is_whole(n, len, words.clone())), true);
            // The job has the only hold.
            TALLY.expect("a forwarded buffer", pool.call(is_whole::job(n, len, words)), true);
        }
    }
    Some(())
}

/// Its makers come and go, so one job brings its worker many segments at once.
fn gathers(cluster: &Cluster, random: &mut Rng) -> Option<()> {
    let make = |_| {
        let (n, len) = (numbers(1), any_len(random) / 8);
        let made = any_worker(cluster, random)?.call(make_buffer::job(n, len));
        TALLY.survive("making a part", made).map(|words| (n, len, words))
    };
    let parts: Vec<_> = (0..400).filter_map(make).collect();
    let check =
        ringleader::job(parts, |parts| parts.into_iter().all(|it| is_whole(it.0, it.1, it.2)));
    TALLY.expect("a wide gather", cluster.pool().call(check), true);
    Some(())
}

/// A child that went on serving would run the queued jobs a second time.
fn forks(cluster: &Cluster, random: &mut Rng) -> Option<()> {
    let (worker, first) = (any_worker(cluster, random)?, numbers(9));
    let forking = worker.spawn(fork_and_mix::job(first));
    let queued: Vec<_> = (first + 1..first + 9).map(|it| worker.spawn(mix_once::job(it))).collect();
    for (pending, n) in [forking].into_iter().chain(queued).zip(first..) {
        TALLY.expect("a job beside a fork", pending.wait(), mix(n));
    }
    // A fork takes as long as a hundred calls.
    std::thread::sleep(std::time::Duration::from_millis(20));
    Some(())
}

fn references(cluster: &Cluster, random: &mut Rng) -> Option<()> {
    let (n, len) = (numbers(1), any_len(random));
    let words = TALLY.survive("keeping", cluster.pool().keep(make_vector::job(n, len)))?;
    let check = is_kept_whole::job(n, len, words.clone());
    TALLY.expect("a passed reference", any_worker(cluster, random)?.call(check), true);
    let fetched = words.fetch().map(|it| it.into_iter().eq(pattern(n, len)));
    TALLY.expect("a fetched reference", fetched, true);
    Some(())
}

fn channels(cluster: &Cluster, random: &mut Rng) -> Option<()> {
    let (count, len) = (random.u64(1..50), any_len(random) / 8);
    let owner = if random.bool() { cluster.leader() } else { any_worker(cluster, random)? };
    let (sender, receiver) = TALLY.survive("a new channel", owner.channel(random.usize(..16)))?;
    let producer = any_worker(cluster, random)?.spawn(produce::job(count, len, sender));
    let mut received = 0;
    let end = loop {
        match receiver.recv() {
            Ok(item) => {
                TALLY.expect("an item", Ok(item.into_iter().eq(pattern(received, len))), true)
            }
            Err(error) => break error,
        }
        received += 1;
    };
    drop(receiver);
    let has_produced = TALLY.survive("a producer", producer.wait()).is_some();
    if end.kind() == ErrorKind::WorkerDied && end.is_outcome_unknown() {
        // It names any worker of the lost host, which may be a standby whose death is no news.
    } else if end.kind() != ErrorKind::Closed {
        TALLY.survive::<()>("a channel's end", Err(end));
    } else if has_produced {
        TALLY.expect("the count of a channel's items", Ok(received), count);
    }
    Some(())
}

fn pipelines(cluster: &Cluster, random: &mut Rng) -> Option<()> {
    const STAGES: u64 = 3;
    let mut pipeline = cluster.pipeline();
    for _ in 0..STAGES {
        let stage = step::stage().workers(random.usize(1..3)).on(random.choice(cluster.hosts()));
        pipeline = pipeline.then(stage);
    }
    let pipeline = TALLY.survive("a new pipeline", pipeline.start())?;
    let item = |(n, len)| [n].into_iter().chain(pattern(n, len));
    let items: Vec<_> = (0..300).map(|_| (numbers(STAGES), any_len(random))).collect();
    let buffer = |&it| BufferMut::from_slice(&item(it).collect::<Vec<_>>()).unwrap();
    let (mut resolved, mut has_ended) = (0, false);
    for (at, result) in pipeline.map(items.iter().map(buffer)).enumerate() {
        has_ended |= result.as_ref().is_err_and(|it| it.kind() == ErrorKind::Launch);
        let right = items.get(at).into_iter().flat_map(|&it| item(it));
        let right: Vec<_> = right.map(|it| it.wrapping_add(STAGES)).collect();
        // The length, and the first word that differs with its place.
        let outline = |words: BufferMut<u64>| {
            let pairs = words.iter().copied().zip(right.iter().copied());
            (words.len(), pairs.enumerate().find(|(_, (word, right))| word != right))
        };
        TALLY.expect("a pipeline's item", result.map(outline), (right.len(), None));
        resolved += 1;
    }
    if !has_ended {
        TALLY.expect("the count of a pipeline's items", Ok(resolved), items.len());
    }
    Some(())
}

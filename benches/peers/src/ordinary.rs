//! Actors, closures, shared values and loops over ranges.

use std::collections::HashMap;
use std::hint::black_box;

use rayon::prelude::*;
use ringleader::{BufferMut, Shared, actor, task};

use crate::measure::{self, Sample};
use crate::ours::start;
use crate::processes::{job_size, work};

const ITEMS: u32 = 1_000_000;
const SAMPLES: usize = (64 << 20) / size_of::<f32>();
const CHUNK: usize = 16 << 10;

struct Adder(u64);

#[actor]
impl Adder {
    fn new(first: u64) -> Self {
        Self(first)
    }

    fn add(&self, second: u64) -> u64 {
        self.0 + second
    }
}

#[task]
fn entries(map: Shared<HashMap<String, u64>>) -> usize {
    map.len()
}

pub fn method() -> Sample {
    let (_cluster, worker) = start(1);
    let adder = worker.create(AdderActor::new(1)).unwrap();
    measure::latency(|| assert_eq!(adder.add(2).call().unwrap(), 3))
}

pub fn closure() -> Sample {
    let (_cluster, worker) = start(1);
    let job = || ringleader::job((1_u64, 2_u64), |(a, b)| a + b);
    measure::latency(|| assert_eq!(worker.call(job()).unwrap(), 3))
}

pub fn shared_map() -> Sample {
    let (_cluster, worker) = start(1);
    let map: HashMap<_, _> = (0..10_000).map(|n| (format!("key {n}"), n)).collect();
    let map = Shared::new(&map).unwrap();
    measure::latency(|| assert_eq!(worker.call(entries::job(map.clone())).unwrap(), 10_000))
}

/// Each round waits for the one before, but the processor overlaps short items.
fn rounds_in_20_ns() -> u64 {
    static ROUNDS: std::sync::OnceLock<u64> = std::sync::OnceLock::new();
    let nanos = |rounds| {
        measure::latency(|| (0..1000).for_each(|_| _ = black_box(work(rounds)))).p50 / 1000.0
    };
    *ROUNDS.get_or_init(|| (job_size(1).0 / 50..).find(|&it| nanos(it) >= 20.0).unwrap())
}

pub fn map_range() -> Sample {
    let (rounds, (cluster, _)) = (rounds_in_20_ns(), start(2));
    measure::latency(|| {
        let results = cluster.pool().map_range(0..ITEMS, rounds, |&rounds, _| work(rounds));
        black_box(results.map(Result::unwrap).collect::<Vec<_>>());
    })
}

fn two_threads() -> rayon::ThreadPool {
    rayon::ThreadPoolBuilder::new().num_threads(2).build().unwrap()
}

pub fn rayon_range() -> Sample {
    let (rounds, pool) = (rounds_in_20_ns(), two_threads());
    let map = || (0..ITEMS).into_par_iter().map(|_| work(rounds)).collect::<Vec<_>>();
    measure::latency(|| drop(black_box(pool.install(map))))
}

fn amplify(gain: &f32, chunk: &mut [f32]) {
    chunk.iter_mut().for_each(|sample| *sample = (*sample * gain + 0.25).min(1.0));
}

pub fn for_each_chunk() -> Sample {
    let ((cluster, _), mut samples) = (start(2), BufferMut::zeroed(SAMPLES).ok());
    measure::latency(|| {
        let done = cluster.pool().for_each_chunk(samples.take().unwrap(), CHUNK, 0.5, amplify);
        samples = Some(done.unwrap());
    })
}

pub fn rayon_chunks() -> Sample {
    let (pool, mut samples) = (two_threads(), vec![0.0; SAMPLES]);
    let gain = black_box(0.5);
    measure::latency(|| {
        pool.install(|| samples.par_chunks_mut(CHUNK).for_each(|it| amplify(&gain, it)))
    })
}

//! References for starting, killing and mapping.

use std::hint::black_box;
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use rayon::prelude::*;

use crate::helper::{self, Helper};
use crate::measure::{self, Sample};

pub fn stay_busy() {
    helper::ready();
    loop {
        std::hint::spin_loop();
    }
}

/// Takes a sample while two other processes do nothing but run.
pub fn beside_busy_loops(sample: impl FnOnce() -> Sample) -> Sample {
    let _loops = [Helper::start(&["busy"]), Helper::start(&["busy"])];
    sample()
}

/// Takes a sample with this thread, and what it starts, on one CPU.
pub fn on_one_core(sample: impl FnOnce() -> Sample) -> Sample {
    let before = rustix::thread::sched_getaffinity(None).unwrap();
    ringleader::pin_current_thread(rustix::thread::sched_getcpu()).unwrap();
    let sample = sample();
    rustix::thread::sched_setaffinity(None, &before).unwrap();
    sample
}

pub fn procspawn_start() -> Sample {
    measure::durations(|| {
        let start = Instant::now();
        assert_eq!(procspawn::spawn((1, 2), |(a, b): (u64, u64)| a + b).join().unwrap(), 3);
        start.elapsed()
    })
}

/// Lets a process that has been told to get busy do so.
pub fn settle() {
    std::thread::sleep(Duration::from_millis(2));
}

pub fn waitpid() -> Sample {
    measure::durations(|| {
        let victim = Helper::start(&["busy"]);
        settle();
        let start = Instant::now();
        drop(victim);
        start.elapsed()
    })
}

/// A chain of dependent multiplications.
pub fn work(rounds: u64) -> u64 {
    (0..rounds).fold(black_box(rounds), |it, _| (it ^ it >> 7).wrapping_mul(0x9e37_79b9_7f4a_7c15))
}

/// The rounds of [`work`] in a job of `micros`, and the jobs that two cores finish in 50 ms.
pub fn job_size(micros: u64) -> (u64, u64) {
    static ROUNDS_PER_MICRO: OnceLock<u64> = OnceLock::new();
    let per_micro = ROUNDS_PER_MICRO.get_or_init(|| {
        let sample = measure::latency(|| _ = black_box(work(100_000)));
        (100_000.0 * 1000.0 / sample.p50) as u64
    });
    (per_micro * micros, 100_000 / micros)
}

pub fn rayon_map(micros: u64) -> Sample {
    let (rounds, jobs) = job_size(micros);
    let pool = rayon::ThreadPoolBuilder::new().num_threads(2).build().unwrap();
    measure::throughput(jobs, || {
        black_box(
            pool.install(|| (0..jobs).into_par_iter().map(|_| work(rounds)).collect::<Vec<_>>()),
        );
    })
}

pub fn procspawn_map(micros: u64) -> Sample {
    const JOBS: u64 = 200;
    let (rounds, pool) = (job_size(micros).0, procspawn::Pool::new(2).unwrap());
    let sample = measure::throughput(JOBS, || {
        let handles: Vec<_> = (0..JOBS).map(|_| pool.spawn(rounds, work)).collect();
        handles.into_iter().for_each(|handle| _ = handle.join().unwrap());
    });
    pool.shutdown();
    sample
}

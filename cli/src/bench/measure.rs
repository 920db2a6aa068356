//! The measurements. Each runs for a fixed time, so a slow machine takes no longer.

use std::collections::VecDeque;
use std::fs::File;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use hdrhistogram::Histogram;
use ringleader::{Buffer, Cluster, ClusterBuilder, Result, WaitPolicy, Worker, task};
use ringleader_shm::Atomics;
use ringleader_shm::sys::MemoryFile;

const SAMPLE: Duration = Duration::from_millis(600);
const SHORT_SAMPLE: Duration = Duration::from_millis(250);
const SIZES: [usize; 6] = [64, 1 << 10, 16 << 10, 256 << 10, 4 << 20, 32 << 20];
/// The floor's memory, and the words that its two lines begin at.
const FLOOR_BYTES: usize = 4096;
const REQUEST: usize = 0;
const REPLY: usize = 32;

pub struct Percentiles {
    pub p50: Duration,
    pub p90: Duration,
    pub p99: Duration,
    pub p999: Duration,
}

/// In bytes a second.
pub struct Bandwidth {
    pub bytes: usize,
    pub slice: f64,
    pub buffer: f64,
}

pub struct Figures {
    pub cpus: usize,
    pub floor: Percentiles,
    pub adaptive: Percentiles,
    /// `None` with one CPU.
    pub pinned: Option<Percentiles>,
    pub sleeping: Percentiles,
    pub after_pause: Percentiles,
    /// In calls a second.
    pub in_flight: f64,
    pub map: f64,
    pub bandwidths: Vec<Bandwidth>,
}

#[task]
fn add(a: u64, b: u64) -> u64 {
    a + b
}

#[task]
fn read_slice(bytes: &[u8]) -> u64 {
    bytes.iter().step_by(64).map(|&byte| u64::from(byte)).sum()
}

#[task]
fn read_buffer(buffer: Buffer<u8>) -> u64 {
    read_slice(&buffer)
}

/// Waits until `word` differs from `old`. It gives way now and then, for a machine with one CPU.
fn change_of(word: &AtomicU64, old: u64, has_failed: impl Fn() -> bool) -> Option<u64> {
    loop {
        for _ in 0..256 {
            match word.load(Relaxed) {
                same if same == old => std::hint::spin_loop(),
                new => return Some(new),
            }
        }
        (!has_failed()).then(std::thread::yield_now)?;
    }
}

#[task]
fn echo_line(path: &str) -> std::result::Result<(), Box<dyn std::error::Error + Send + Sync>> {
    let file =
        MemoryFile::adopt(File::options().read(true).write(true).open(path)?.into(), FLOOR_BYTES)?;
    let (words, mut count) = (Atomics::<AtomicU64>::over(file.map_all()?), 0);
    while let Some(new) = change_of(&words[REQUEST], count, || false).filter(|&it| it != u64::MAX) {
        count = new;
        words[REPLY].store(count, Relaxed);
    }
    Ok(())
}

fn builder(workers: usize) -> ClusterBuilder {
    Cluster::builder().workers(workers).connect_all([])
}

fn with_worker<T>(
    builder: ClusterBuilder,
    measure: impl FnOnce(&Worker) -> Result<T>,
) -> Result<T> {
    let cluster = builder.start()?;
    measure(&cluster.worker(2)?)
}

/// The first tenth of the time warms up.
fn latency(pause: Duration, mut operation: impl FnMut() -> Result<()>) -> Result<Percentiles> {
    let mut times = Histogram::<u64>::new_with_max(1 << 40, 3).expect("the bounds are valid");
    let began = Instant::now();
    let mut last = began;
    while last - began < SAMPLE || times.is_empty() {
        if !pause.is_zero() {
            std::thread::sleep(pause);
            last = Instant::now();
        }
        operation()?;
        let before = std::mem::replace(&mut last, Instant::now());
        if last - began > SAMPLE / 10 {
            times.saturating_record((last - before).as_nanos() as u64);
        }
    }
    let [p50, p90, p99, p999] =
        [0.5, 0.9, 0.99, 0.999].map(|it| Duration::from_nanos(times.value_at_quantile(it)));
    Ok(Percentiles { p50, p90, p99, p999 })
}

/// Operations a second, after one that warms up.
fn rate(length: Duration, mut operation: impl FnMut() -> Result<()>) -> Result<f64> {
    operation()?;
    let (began, mut count) = (Instant::now(), 0.0);
    while count == 0.0 || began.elapsed() < length {
        operation()?;
        count += 1.0;
    }
    Ok(count / began.elapsed().as_secs_f64())
}

fn calls(pause: Duration) -> impl Fn(&Worker) -> Result<Percentiles> {
    move |worker| latency(pause, || worker.call(add::job(1, 2)).map(drop))
}

fn floor(worker: &Worker) -> Result<Percentiles> {
    let file = MemoryFile::create("floor", FLOOR_BYTES)?;
    let (words, mut count) = (Atomics::<AtomicU64>::over(file.map_all()?), 0);
    let echo = worker.spawn(echo_line::job(format!(
        "/proc/{}/fd/{}",
        std::process::id(),
        file.as_fd().as_raw_fd()
    )));
    let times = latency(Duration::ZERO, || {
        words[REQUEST].store(count + 1, Relaxed);
        count = change_of(&words[REPLY], count, || echo.is_ready()).unwrap_or(count);
        Ok(())
    });
    words[REQUEST].store(u64::MAX, Relaxed);
    echo.wait().and(times)
}

/// On a thread of its own, which stays pinned.
fn pinned(cpus: usize) -> Result<Option<Percentiles>> {
    let mut usable = ringleader_shm::sys::allowed_cpus()?.into_iter();
    let Some((ours, theirs)) = usable.next().zip(usable.next()).filter(|_| cpus > 1) else {
        return Ok(None);
    };
    let measure = move |worker: &Worker| {
        ringleader::pin_current_thread(ours).and_then(|()| calls(Duration::ZERO)(worker))
    };
    let run = move || {
        with_worker(builder(1).wait_policy(WaitPolicy::Spin).pin_workers([theirs]), measure)
    };
    std::thread::Builder::new()
        .spawn(run)?
        .join()
        .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        .map(Some)
}

fn in_flight(worker: &Worker) -> Result<f64> {
    let mut pending: VecDeque<_> = (1..256).map(|_| worker.spawn(add::job(1, 2))).collect();
    let mut step = |_| {
        pending.push_back(worker.spawn(add::job(1, 2)));
        pending.pop_front().map_or(Ok(0), |it| it.wait()).map(drop)
    };
    Ok(1000.0 * rate(SAMPLE, || (0..1000).try_for_each(&mut step))?)
}

fn map(cpus: usize) -> Result<f64> {
    let cluster = builder(cpus).start()?;
    let mut results = cluster.pool().map((0..).map(|n| add::job(n, 1)));
    Ok(1000.0 * rate(SAMPLE, || results.by_ref().take(1000).try_for_each(|it| it.map(drop)))?)
}

fn bandwidth(worker: &Worker, bytes: usize) -> Result<Bandwidth> {
    let private = vec![1_u8; bytes];
    let shared = Buffer::from_slice(&private)?;
    let slice = rate(SHORT_SAMPLE, || worker.call(read_slice::job(&private)).map(drop))?;
    let buffer = rate(SHORT_SAMPLE, || worker.call(read_buffer::job(shared.clone())).map(drop))?;
    Ok(Bandwidth { bytes, slice: slice * bytes as f64, buffer: buffer * bytes as f64 })
}

pub fn all() -> Result<Figures> {
    let cpus = std::thread::available_parallelism().map_or(1, usize::from);
    Ok(Figures {
        cpus,
        floor: with_worker(builder(1), floor)?,
        adaptive: with_worker(builder(1), calls(Duration::ZERO))?,
        pinned: pinned(cpus)?,
        sleeping: with_worker(builder(1).wait_policy(WaitPolicy::Sleep), calls(Duration::ZERO))?,
        after_pause: with_worker(builder(1), calls(Duration::from_millis(1)))?,
        in_flight: with_worker(builder(1), in_flight)?,
        map: map(cpus)?,
        bandwidths: with_worker(builder(1), |worker| {
            SIZES.into_iter().map(|it| bandwidth(worker, it)).collect()
        })?,
    })
}

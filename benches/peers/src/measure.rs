//! Takes one sample of one contender.

use std::num::NonZeroU64;
use std::time::{Duration, Instant};

use hdrhistogram::Histogram;
use rustix::thread::set_current_timer_slack;

const WARM_UP: Duration = Duration::from_millis(40);
const SHORTEST_SLEEP: Duration = Duration::from_micros(500);
const SAMPLE: Duration = Duration::from_millis(200);

/// Times are in nanoseconds. What a kind of sample does not measure is `NAN`.
#[derive(Clone, Copy)]
pub struct Sample {
    pub p50: f64,
    pub p99: f64,
    /// Operations a second.
    pub rate: f64,
    /// The share of one core that all processes used together.
    pub cpu: f64,
}

pub const NOTHING: Sample = Sample { p50: f64::NAN, p99: f64::NAN, rate: f64::NAN, cpu: f64::NAN };

struct Times(Histogram<u64>);

impl Times {
    fn new() -> Self {
        Self(Histogram::new_with_max(1 << 40, 3).unwrap())
    }

    #[inline]
    fn record(&mut self, time: Duration) {
        self.0.saturating_record(time.as_nanos() as u64);
    }

    fn sample(&self) -> Sample {
        let at = |quantile| self.0.value_at_quantile(quantile) as f64;
        Sample { p50: at(0.5), p99: at(0.99), ..NOTHING }
    }
}

/// Times operations back to back. Each time includes one reading of the clock.
pub fn latency(mut operation: impl FnMut()) -> Sample {
    let mut run = |length: Duration, least: u64| {
        let mut times = Times::new();
        let start = Instant::now();
        let mut last = start;
        while last - start < length || times.0.len() < least {
            operation();
            let now = Instant::now();
            times.record(now - last);
            last = now;
        }
        Sample { rate: times.0.len() as f64 / (last - start).as_secs_f64(), ..times.sample() }
    };
    run(WARM_UP, 3);
    run(SAMPLE, 10)
}

/// For an operation that times itself, because it needs setting up.
pub fn durations(operation: impl FnMut() -> Duration) -> Sample {
    some_durations(30, operation)
}

pub fn some_durations(count: usize, mut operation: impl FnMut() -> Duration) -> Sample {
    let mut times = Times::new();
    operation();
    (0..count).for_each(|_| times.record(operation()));
    times.sample()
}

/// For work that is done in batches of `count` operations.
pub fn throughput(count: u64, batch: impl FnMut()) -> Sample {
    Sample { rate: latency(batch).rate * count as f64, ..NOTHING }
}

/// Operations that are due `rate` times a second, each timed from when it was due, with the CPU that
/// this process and `other` use. It sleeps until then if the gap allows, and otherwise spins.
pub fn arrivals(rate: u32, other: u32, mut operation: impl FnMut()) -> Sample {
    let gap = Duration::from_secs(1) / rate;
    let used = || cpu_time(std::process::id()) + cpu_time(other);
    set_current_timer_slack(NonZeroU64::new(1)).unwrap();
    let mut run = |length: Duration| {
        let (mut times, used_before, start) = (Times::new(), used(), Instant::now());
        let (mut due, mut now) = (start, start);
        while now - start < length {
            due += gap;
            if gap >= SHORTEST_SLEEP {
                std::thread::sleep(due.saturating_duration_since(now));
            }
            while now < due {
                now = Instant::now();
            }
            operation();
            now = Instant::now();
            times.record(now - due);
        }
        let seconds = (now - start).as_secs_f64();
        let (rate, cpu) = (times.0.len() as f64 / seconds, (used() - used_before) / 1e9 / seconds);
        Sample { rate, cpu, ..times.sample() }
    };
    run(WARM_UP);
    let sample = run(SAMPLE.max(gap * 100));
    set_current_timer_slack(None).unwrap();
    sample
}

/// Nanoseconds that the living threads of a process have run.
pub fn cpu_time(pid: u32) -> f64 {
    scheduled(pid, 0)
}

/// How often they have been given a CPU, apart from this program's main thread.
pub fn turns(pid: u32) -> f64 {
    scheduled(pid, 2)
}

fn scheduled(pid: u32, field: usize) -> f64 {
    let threads = std::fs::read_dir(format!("/proc/{pid}/task")).unwrap().flatten();
    let threads =
        threads.filter(|it| field == 0 || it.file_name() != *std::process::id().to_string());
    let stats = threads.filter_map(|it| std::fs::read_to_string(it.path().join("schedstat")).ok());
    stats.map(|text| text.split_whitespace().nth(field).unwrap().parse::<f64>().unwrap()).sum()
}

/// Reads one byte of each cache line.
pub fn touch(bytes: &[u8]) -> u64 {
    bytes.iter().step_by(64).map(|&byte| u64::from(byte)).sum()
}

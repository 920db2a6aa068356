//! Takes one sample of one contender.

use std::time::{Duration, Instant};

use hdrhistogram::Histogram;

const WARM_UP: Duration = Duration::from_millis(40);
pub const SAMPLE: Duration = Duration::from_millis(200);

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

const NOTHING: Sample = Sample { p50: f64::NAN, p99: f64::NAN, rate: f64::NAN, cpu: f64::NAN };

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
pub fn durations(mut operation: impl FnMut() -> Duration) -> Sample {
    let mut times = Times::new();
    operation();
    (0..30).for_each(|_| times.record(operation()));
    times.sample()
}

/// For work that is done in batches of `count` operations.
pub fn throughput(count: u64, batch: impl FnMut()) -> Sample {
    Sample { rate: latency(batch).rate * count as f64, ..NOTHING }
}

/// One operation every 5 ms, with the CPU that this process and `other` use for it.
pub fn paced(other: u32, mut operation: impl FnMut()) -> Sample {
    let used = || cpu_time(std::process::id()) + cpu_time(other);
    let mut run = |count| {
        let mut times = Times::new();
        let (start, used_before) = (Instant::now(), used());
        for _ in 0..count {
            std::thread::sleep(Duration::from_millis(5));
            let began = Instant::now();
            operation();
            times.record(began.elapsed());
        }
        Sample { cpu: (used() - used_before) / start.elapsed().as_nanos() as f64, ..times.sample() }
    };
    run(10);
    run(100)
}

/// Nanoseconds that the living threads of a process have run.
fn cpu_time(pid: u32) -> f64 {
    let threads = std::fs::read_dir(format!("/proc/{pid}/task")).unwrap().flatten();
    let stats = threads.filter_map(|it| std::fs::read_to_string(it.path().join("schedstat")).ok());
    stats.map(|text| text.split(' ').next().unwrap().parse::<f64>().unwrap()).sum()
}

/// Reads one byte of each cache line.
pub fn touch(bytes: &[u8]) -> u64 {
    bytes.iter().step_by(64).map(|&byte| u64::from(byte)).sum()
}

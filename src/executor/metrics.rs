//! The figures that a process gives about its jobs when it is asked.

use std::collections::BTreeMap;
use std::fs::File;
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use rkyv::{Archive, Deserialize, Serialize};
use rustix::time::{ClockId, clock_gettime};

use super::retirement::resident;
use crate::base::latency::Timings;
use crate::task::Task;

/// Rates and percentiles are taken over at least this long, once there has been time for that.
const WINDOW: Duration = Duration::from_secs(1);

/// For a worker that is an interpreter: names the function that it runs, which says more than its task.
pub static RUNNING_NAME: OnceLock<fn() -> String> = OnceLock::new();

#[derive(Clone, Default, Archive, Serialize, Deserialize)]
pub(crate) struct Metrics {
    /// The task that has been running for longest, and for how long.
    pub running: Option<(String, Duration)>,
    pub running_jobs: usize,
    /// How many of its calls each member has not answered.
    pub unanswered: Vec<(u64, usize)>,
    pub calls: u64,
    pub rate: f64,
    /// The median, the 90th and 99th percentiles, and the longest.
    pub latency: [Duration; 4],
    pub cpu: f64,
    pub memory: u64,
    pub shared: u64,
    /// Its fullest channels and topics: the length, the capacity, and a topic's subscribers.
    pub channels: Vec<(usize, usize, Option<usize>)>,
}

struct Window {
    began: Instant,
    calls: u64,
    cpu: Duration,
    is_first: bool,
}

/// The jobs of this process since it began to measure.
#[derive(Default)]
pub(crate) struct Meter {
    /// By their numbers, which are in the order in which they began.
    running: BTreeMap<u64, (&'static Task, Instant)>,
    begun: u64,
    calls: u64,
    /// Those of the window.
    times: Timings,
    /// Unset until it is first read.
    window: Option<Window>,
    latest: Metrics,
}

fn cpu_time() -> Duration {
    clock_gettime(ClockId::ProcessCPUTime).try_into().unwrap_or_default()
}

impl Meter {
    /// Returns the job's number, for [`Self::end`].
    pub fn begin(&mut self, task: &'static Task) -> u64 {
        self.begun += 1;
        self.running.insert(self.begun, (task, Instant::now()));
        self.begun
    }

    pub fn end(&mut self, number: u64) {
        if let Some((_, began)) = self.running.remove(&number) {
            self.times.record(began.elapsed());
            self.calls += 1;
        }
    }

    /// All but `unanswered`, `shared` and `channels`, which it does not know.
    pub fn read(&mut self) -> Metrics {
        let (calls, cpu) = (self.calls, cpu_time());
        let new = |is_first| Window { began: Instant::now(), calls, cpu, is_first };
        let window = self.window.get_or_insert_with(|| new(true));
        let elapsed = window.began.elapsed();
        if window.is_first || elapsed >= WINDOW {
            // The first look of all would otherwise show its own cost.
            let seconds = elapsed.max(WINDOW / 10).as_secs_f64();
            self.latest.rate = (calls - window.calls) as f64 / seconds;
            self.latest.cpu = cpu.saturating_sub(window.cpu).as_secs_f64() / seconds;
            if self.times.count() > 0 {
                let times = self.times.latency();
                self.latest.latency = [times.p50, times.p90, times.p99, times.max];
            }
        }
        if elapsed >= WINDOW {
            (*window, self.times) = (new(false), Timings::default());
        }
        let name_of = |task: &Task| RUNNING_NAME.get().map_or(task.name().into(), |name| name());
        Metrics {
            running: self.running.values().next().map(|it| (name_of(it.0), it.1.elapsed())),
            running_jobs: self.running.len(),
            calls,
            memory: File::open("/proc/self/statm").ok().and_then(|it| resident(&it)).unwrap_or(0),
            ..self.latest.clone()
        }
    }
}

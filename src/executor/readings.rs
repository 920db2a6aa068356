//! The figures that a process gives when it is asked. Its service thread answers, whatever runs.

use std::fs::File;
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use ringleader_shm::frame::Payload;
use ringleader_shm::lock;
use rkyv::{Archive, Deserialize, Serialize};
use rustix::time::{ClockId, clock_gettime};

use super::resident;
use crate::codec;
use crate::node::{Effects, Message, Node, Object, Peer};
use crate::protocol::{code, verb};

/// Rates and percentiles are taken over at least this long, once there has been time for that.
const WINDOW: Duration = Duration::from_secs(1);

#[derive(Clone, Default, Archive, Serialize, Deserialize)]
pub(crate) struct Reading {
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
}

struct Window {
    began: Instant,
    calls: u64,
    cpu: Duration,
    is_first: bool,
    latest: Reading,
}

pub(crate) struct Reporter {
    node: Weak<Node>,
    window: Mutex<Window>,
}

fn cpu_time() -> Duration {
    clock_gettime(ClockId::ProcessCPUTime).try_into().unwrap_or_default()
}

impl Reporter {
    pub fn create(node: &Arc<Node>) -> Arc<dyn Object> {
        node.telemetry.start_measuring();
        let calls = lock(&node.telemetry.meter).calls;
        let window = Window {
            began: Instant::now(),
            calls,
            cpu: cpu_time(),
            is_first: true,
            latest: Reading::default(),
        };
        Arc::new(Self { node: Arc::downgrade(node), window: Mutex::new(window) })
    }

    fn read(&self, node: &Node) -> Reading {
        let (mut window, mut meter) = (lock(&self.window), lock(&node.telemetry.meter));
        let (elapsed, cpu) = (window.began.elapsed(), cpu_time());
        if window.is_first || elapsed >= WINDOW {
            // The first look of all would otherwise show its own cost.
            let seconds = elapsed.max(WINDOW / 10).as_secs_f64();
            window.latest.rate = (meter.calls - window.calls) as f64 / seconds;
            window.latest.cpu = cpu.saturating_sub(window.cpu).as_secs_f64() / seconds;
            if meter.times.count() > 0 {
                let times = meter.times.latency();
                window.latest.latency = [times.p50, times.p90, times.p99, times.max];
            }
        }
        if elapsed >= WINDOW {
            (window.began, window.calls, window.cpu, window.is_first) =
                (Instant::now(), meter.calls, cpu, false);
            meter.times = Default::default();
        }
        let running = meter.running.first().map(|it| (it.1.name().into(), it.2.elapsed()));
        let (running_jobs, calls) = (meter.running.len(), meter.calls);
        drop(meter);
        let peers = node.peers();
        Reading {
            running,
            running_jobs,
            calls,
            unanswered: peers
                .iter()
                .map(|it| (it.id.get(), it.load()))
                .filter(|it| it.1 > 0)
                .collect(),
            memory: File::open("/proc/self/statm").ok().and_then(|it| resident(&it)).unwrap_or(0),
            shared: node.endpoint.heap().usage().held as u64,
            ..window.latest
        }
    }
}

impl Object for Reporter {
    fn handle(&self, from: &Peer, message: Message, _: &mut Payload, effects: &mut Effects) {
        let Some(node) = self.node.upgrade().filter(|_| message.verb == verb::MEASURE) else {
            return;
        };
        match codec::to_payload(self.read(&node)) {
            Ok(payload) => effects.answer(from, message.number, code::DONE, 0, payload),
            Err(error) => effects.refuse(from, message.number, &error),
        }
    }
}

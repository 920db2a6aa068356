//! Turns a hang into a failure, with what every worker and thread is doing.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak, mpsc};
use std::time::{Duration, Instant};

use ringleader::Cluster;

use crate::processes;
use crate::tally::{RESULTS, TALLY};

/// Above the longest pause before a worker is replaced.
const PATIENCE: Duration = Duration::from_secs(45);

/// A whole round may take longer: a graph moves only while neighbouring workers are both alive.
struct Round {
    name: &'static str,
    results: Arc<AtomicU64>,
    /// Their count when it last changed, and that time.
    latest: (u64, Instant),
}

static ROUNDS: Mutex<Vec<Round>> = Mutex::new(Vec::new());

pub fn watch<T>(name: &'static str, work: impl FnOnce() -> T) -> T {
    let results = RESULTS.with(Arc::clone);
    let latest = (results.load(Relaxed), Instant::now());
    ROUNDS.lock().unwrap().push(Round { name, results: results.clone(), latest });
    let result = work();
    ROUNDS.lock().unwrap().retain(|it| !Arc::ptr_eq(&it.results, &results));
    result
}

/// The rounds that have had no result for so long.
fn stuck_for(time: Duration) -> Vec<&'static str> {
    let mut rounds = ROUNDS.lock().unwrap();
    for round in rounds.iter_mut().filter(|it| it.results.load(Relaxed) != it.latest.0) {
        round.latest = (round.results.load(Relaxed), Instant::now());
    }
    rounds.iter().filter(|it| it.latest.1.elapsed() > time).map(|it| it.name).collect()
}

pub fn start(cluster: Weak<Cluster>) {
    std::thread::spawn(move || {
        while stuck_for(PATIENCE).is_empty() {
            std::thread::sleep(Duration::from_secs(1));
        }
        TALLY.violation(format_args!("these have hung: {:?}", stuck_for(PATIENCE / 2)));
        for pid in [std::process::id()].into_iter().chain(processes::all()) {
            println!("{}", processes::describe(pid));
        }
        // Asking may hang too.
        let (answer, answered) = mpsc::channel();
        std::thread::spawn(move || cluster.upgrade().map(|it| answer.send(it.status()).is_ok()));
        if let Ok(status) = answered.recv_timeout(Duration::from_secs(3)) {
            status.workers.iter().for_each(|it| println!("{it:?}"));
            status.pipelines.iter().for_each(|it| println!("{it:?}"));
        }
        TALLY.conclude()
    });
}

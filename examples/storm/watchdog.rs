//! Turns a hang into a failure, with what every worker and thread is doing.

use std::collections::BTreeMap;
use std::sync::{Mutex, Weak, mpsc};
use std::time::{Duration, Instant};

use ringleader::Cluster;

use crate::processes;
use crate::tally::TALLY;

/// Above the longest pause before a worker is replaced.
const PATIENCE: Duration = Duration::from_secs(45);

static BEGUN: Mutex<BTreeMap<&str, Instant>> = Mutex::new(BTreeMap::new());

pub fn watch<T>(name: &'static str, work: impl FnOnce() -> T) -> T {
    BEGUN.lock().unwrap().insert(name, Instant::now());
    let result = work();
    BEGUN.lock().unwrap().remove(name);
    result
}

pub fn start(cluster: Weak<Cluster>) {
    std::thread::spawn(move || {
        while BEGUN.lock().unwrap().values().all(|it| it.elapsed() < PATIENCE) {
            std::thread::sleep(Duration::from_secs(1));
        }
        let begun = BEGUN.lock().unwrap().clone();
        for (name, since) in begun.iter().filter(|it| it.1.elapsed() > PATIENCE / 2) {
            TALLY.violation(format_args!("{name}: it has hung for {:.0?}", since.elapsed()));
        }
        for pid in [std::process::id()].into_iter().chain(processes::all()) {
            println!("{}", processes::describe(pid));
        }
        // Asking may hang too.
        let (answer, answered) = mpsc::channel();
        std::thread::spawn(move || cluster.upgrade().map(|it| answer.send(it.status()).is_ok()));
        for worker in
            answered.recv_timeout(Duration::from_secs(3)).iter().flat_map(|it| &it.workers)
        {
            println!("{worker:?}");
        }
        TALLY.conclude()
    });
}

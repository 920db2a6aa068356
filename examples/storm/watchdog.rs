//! Turns a hang into a failure, with what every worker and thread is doing.

use std::sync::{Mutex, Weak, mpsc};
use std::time::{Duration, Instant};

use ringleader::Cluster;

use crate::processes;
use crate::tally::TALLY;

/// Above the longest pause before a worker is replaced.
const PATIENCE: Duration = Duration::from_secs(45);

static BEGUN: Mutex<Vec<(&str, Instant)>> = Mutex::new(Vec::new());

pub fn watch<T>(name: &'static str, work: impl FnOnce() -> T) -> T {
    let round = (name, Instant::now());
    BEGUN.lock().unwrap().push(round);
    let result = work();
    BEGUN.lock().unwrap().retain(|it| *it != round);
    result
}

pub fn start(cluster: Weak<Cluster>) {
    std::thread::spawn(move || {
        while BEGUN.lock().unwrap().iter().all(|it| it.1.elapsed() < PATIENCE) {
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
        if let Ok(status) = answered.recv_timeout(Duration::from_secs(3)) {
            status.workers.iter().for_each(|it| println!("{it:?}"));
            status.pipelines.iter().for_each(|it| println!("{it:?}"));
        }
        TALLY.conclude()
    });
}

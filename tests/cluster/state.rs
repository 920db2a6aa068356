//! State, replays and workers with several threads.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Barrier;

use crate::common::*;

/// Not `Send`.
struct Counter(Rc<Cell<u64>>);

#[task(state)]
fn counter(start: &str) -> Result<Counter, std::num::ParseIntError> {
    Ok(Counter(Rc::new(Cell::new(start.parse()?))))
}

#[task(state)]
fn names() -> Vec<String> {
    Vec::new()
}

#[task]
fn count(#[state] counter: &Counter, step: u64) -> u64 {
    counter.0.replace(counter.0.get() + step)
}

#[task]
fn name(name: String, #[state] names: &mut Vec<String>) -> Vec<String> {
    assert!(!name.is_empty());
    names.push(name);
    names.clone()
}

#[test]
fn state_lasts_between_jobs_and_panics_and_starts_anew_in_a_replacement() {
    let cluster = builder(1).init(counter::job("10")).init(names::job()).start().unwrap();
    let pool = cluster.pool();
    assert_eq!([1, 2, 0].map(|step| pool.call(count::job(step)).unwrap()), [10, 11, 13]);
    pool.call(name::job("a".into())).unwrap();
    fails(pool.call(name::job(String::new())), ErrorKind::Panicked, &[]);
    assert_eq!(pool.call(name::job("b".into())).unwrap(), ["a", "b"]);
    fails(pool.call(crash::job()), ErrorKind::WorkerDied, &[]);
    assert_eq!(pool.call(count::job(0)).unwrap(), 10);
}

#[test]
fn missing_state_and_a_failing_or_endless_init_are_named() {
    #[task]
    fn endless() {
        hang();
    }
    fails(start(1).pool().call(count::job(1)), ErrorKind::Invalid, &["no state", "Counter"]);
    for workers in [0, 2] {
        let failing = staffed(workers).init(counter::job("ten")).start();
        fails(failing, ErrorKind::Launch, &["counter", "invalid digit"]);
    }
    let slow =
        builder(1).init(endless::job()).startup_timeout(std::time::Duration::from_secs(3)).start();
    fails(slow, ErrorKind::Launch, &["endless", "start-up timeout"]);
}

#[test]
fn state_is_dropped_when_its_worker_leaves() {
    struct Farewell(std::path::PathBuf);
    impl Drop for Farewell {
        fn drop(&mut self) {
            append(&self.0, 1);
        }
    }
    #[task(state)]
    fn farewell(log: std::path::PathBuf) -> Farewell {
        Farewell(log)
    }
    let log = Log::new();
    drop(
        builder(2)
            .threads_per_worker(2)
            .shutdown_grace(NEVER)
            .init(farewell::job(log.path().into()))
            .start()
            .unwrap(),
    );
    assert_eq!(log.lines(), [1; 4]);
}

#[test]
fn a_replayed_broadcast_reaches_later_workers_unless_it_failed() {
    let cluster = builder(2).init(names::job()).recycle_after(1).start().unwrap();
    for (text, successes) in [("a", 2), ("", 0), ("b", 2)] {
        assert_eq!(
            cluster.broadcast_and_replay(name::job(text.into())).iter().flatten().count(),
            successes
        );
    }
    let added = cluster.add_workers(1).unwrap().remove(0);
    assert_eq!(added.call(name::job("c".into())).unwrap(), ["a", "b", "c"]);
    let results = cluster.pool().map((0..8).map(|_| name::job("c".into())));
    assert!(results.map(Result::unwrap).all(|names| names == ["a", "b", "c"]));
}

#[test]
fn the_threads_of_a_worker_run_at_once_each_with_its_own_state() {
    #[task]
    fn meet(#[state] counter: &Counter) -> u64 {
        static ALL: Barrier = Barrier::new(4);
        ALL.wait();
        count(counter, 1)
    }
    let (cluster, worker) = with_worker(builder(1).threads_per_worker(4).init(counter::job("0")));
    for round in 0..200 {
        let pending = [(); 4].map(|()| worker.spawn(meet::job()));
        assert_eq!(pending.map(|it| it.wait().unwrap()), [round; 4]);
    }
    assert!(cluster.pool().map((0..4).map(|_| meet::job())).all(|it| it.unwrap() == 200));
}

#[test]
fn one_thread_of_a_worker_is_cancelled_and_a_crash_costs_all_that_run() {
    let (cluster, worker) = with_worker(builder(1).threads_per_worker(2));
    let pool = cluster.pool();
    let [first, second] = [(); 2].map(|()| started(|job| pool.spawn(job), until_cancelled::job()));
    second.cancel();
    fails(second.wait(), ErrorKind::Cancelled, &[]);
    assert!(!first.is_ready());
    fails(worker.call(crash::job()), ErrorKind::WorkerDied, &[]);
    fails(first.wait(), ErrorKind::WorkerDied, &[]);
}

#[test]
fn each_init_job_has_its_own_timeout() {
    #[task]
    fn wait_until_told(context: &Context) {
        until_cancelled(context);
    }
    let builder = builder(1).init(wait_until_told::job().timeout(BRIEF)).init(names::job());
    fails(builder.start(), ErrorKind::Launch, &["wait_until_told", "timed out"]);
}

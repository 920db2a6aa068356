//! Mapping and reducing.

use std::cell::Cell;
use std::ops::Range;

use crate::common::*;

#[test]
fn results_come_in_order_with_errors_in_their_places() {
    let cluster = start(2);
    let jobs = (0..20_000).map(|n| match n {
        100 => Err(Error::failed("no such input")),
        5000 => Ok(crash::job()),
        _ => Ok(add::job(n, 0)),
    });
    for (result, n) in cluster.pool().map(jobs).zip(0..) {
        match n {
            100 => drop(fails(result, ErrorKind::Failed, &["no such input"])),
            5000 => drop(fails(result, ErrorKind::WorkerDied, &["crash"])),
            _ => assert_eq!(result.unwrap(), n),
        }
    }
    assert_eq!(cluster.pool().map(Vec::<Job<u64>>::new()).count(), 0);
}

#[test]
fn an_endless_source_is_read_lazily_and_a_bounded_way_ahead() {
    let (cluster, read) = (start(2), Cell::new(0));
    let jobs = || (0..).inspect(|&n| read.set(n + 1)).map(|n| add::job(n, 0));
    let results = cluster.pool().map(jobs());
    assert_eq!(read.get(), 0);
    assert!(results.take(50_000).all(|n| read.get() - n.unwrap() <= 8192));
    assert!(
        cluster.pool().map(jobs()).in_flight(3).take(500).all(|n| read.get() - n.unwrap() <= 3)
    );
    assert!(cluster.pool().map(jobs()).in_flight(1).take(50).all(|n| read.get() - n.unwrap() == 1));
}

#[test]
fn large_results_stop_the_read_ahead_behind_a_slow_job() {
    #[task]
    fn large(gate: Option<std::path::PathBuf>) -> Buffer<u8> {
        gate.as_deref().map(pass);
        BufferMut::zeroed(16 * MIB).unwrap().freeze()
    }
    let cluster = builder(2).cancel_grace(BRIEF).start().unwrap();
    let (gate, read) = (Gate::new(), Cell::new(0));
    // A limit of time, so that the map has long stopped reading when the first job ends.
    let slow = large::job(Some(gate.path())).timeout(10 * BRIEF);
    let jobs = [slow].into_iter().chain(std::iter::repeat_with(|| large::job(None)));
    let mut results = cluster.pool().map(jobs.inspect(|_| read.set(read.get() + 1)));
    fails(results.next().unwrap(), ErrorKind::TimedOut, &[]);
    assert!(read.get() < 40, "{} jobs were read", read.get());
}

#[test]
fn dropping_a_map_cancels_what_has_not_started_and_kills_nobody() {
    let ((cluster, worker), gate, log) = (one_worker(), Gate::new(), Log::new());
    let jobs = (0..).map(|n| match n {
        0 => pid::job(),
        1 => gate.job(),
        _ => log_pid::job(log.path()),
    });
    #[task]
    fn log_pid(log: &std::path::Path) -> u32 {
        append(log, 0) as u32
    }
    let mut results = cluster.pool().map(jobs);
    results.next().unwrap().unwrap();
    let held = gate.arrival();
    drop(results);
    // Its answer comes after the revocations have been read, also on another host.
    worker.channel::<()>(0).unwrap();
    drop(held);
    assert_eq!(worker.call(log.job(1)).unwrap(), 1);
}

#[test]
fn a_progress_bar_follows_the_results() {
    let (cluster, bar) = (start(1), indicatif::ProgressBar::hidden());
    let mut results = cluster.pool().map((0..10).map(|n| add::job(n, 0))).progress(bar.clone());
    results.nth(3).unwrap().unwrap();
    assert_eq!((bar.position(), bar.length(), bar.is_finished()), (4, Some(10), false));
    assert_eq!(results.count(), 6);
    assert!(bar.is_finished());
}

#[test]
fn a_range_is_reduced_in_order_on_the_workers() {
    #[task]
    fn list(part: Range<i32>) -> Result<Vec<i32>, &'static str> {
        if part.contains(&1000) { Err("too far") } else { Ok(part.collect()) }
    }
    #[task]
    fn concatenate(left: Vec<i32>, right: Vec<i32>, context: &Context) -> Vec<i32> {
        assert!(context.worker_id().get() > 1);
        [left, right].concat()
    }
    let cluster = start(3);
    let reduce = |range| cluster.pool().map_reduce(range, list::job, concatenate::job);
    for range in [0..0, 7..8, -5..18, 0..1000] {
        assert_eq!(reduce(range.clone()).unwrap(), range.collect::<Vec<_>>());
    }
    fails(reduce(0..2000), ErrorKind::Failed, &["too far"]);
}

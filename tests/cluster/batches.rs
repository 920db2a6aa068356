//! A map sends quick jobs in batches, which must not show. Each test has many odd jobs among far more quick
//! ones, so that some of them lie inside a batch.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Write;
use std::path::Path;
use std::sync::OnceLock;

use futures::StreamExt;
use ringleader::Result;

use crate::common::*;

const JOBS: u32 = 100_000;

#[data]
#[derive(Clone, Copy, PartialEq)]
enum Act {
    Return,
    ReturnMuch,
    Fail,
    Panic,
    Crash,
    Hang,
}

/// Returns its number, once or many times, and records that it has run.
#[task]
fn act(runs: &Path, number: u32, act: Act) -> Result<Vec<u32>, &'static str> {
    static RUNS: OnceLock<File> = OnceLock::new();
    let mut runs = RUNS.get_or_init(|| File::options().append(true).open(runs).unwrap());
    runs.write_all(&number.to_le_bytes()).unwrap();
    match act {
        Act::Return => Ok(vec![number]),
        Act::ReturnMuch => Ok(vec![number; 50_000]),
        Act::Fail => Err("refused"),
        Act::Panic => panic!("gave up"),
        Act::Crash => std::process::abort(),
        Act::Hang => Ok(vec![hang() as u32]),
    }
}

/// The numbers of the jobs that have run, in order.
fn runs_in(log: &Log) -> Vec<u32> {
    let bytes = std::fs::read(log.path()).unwrap();
    let mut runs: Vec<_> = bytes.as_chunks().0.iter().copied().map(u32::from_le_bytes).collect();
    runs.sort_unstable();
    runs
}

fn one_in(period: u32, odd: &'static [Act]) -> impl Fn(u32) -> Act + Copy {
    move |n| {
        if n % period == period - 1 { odd[(n / period) as usize % odd.len()] } else { Act::Return }
    }
}

fn check(result: Result<Vec<u32>>, number: u32, act: Act) {
    match act {
        Act::Return => assert_eq!(result.unwrap(), [number]),
        Act::ReturnMuch => assert_eq!(result.unwrap(), [number; 50_000]),
        Act::Fail => drop(fails(result, ErrorKind::Failed, &["refused"])),
        Act::Panic => drop(fails(result, ErrorKind::Panicked, &["gave up"])),
        Act::Crash => drop(fails(result, ErrorKind::WorkerDied, &["act"])),
        Act::Hang => drop(fails(result, ErrorKind::TimedOut, &["act"])),
    }
}

#[test]
fn an_odd_job_has_its_own_outcome_and_each_job_runs_once() {
    for is_ordered in [true, false] {
        let (cluster, log) = (start(2), Log::new());
        let act_of = one_in(6001, &[Act::Crash, Act::Fail, Act::ReturnMuch, Act::Panic]);
        let jobs = (0..JOBS).map(|n| act::job(log.path(), n, act_of(n)));
        let results: BTreeMap<_, _> = match is_ordered {
            true => cluster.pool().map(jobs).enumerate().collect(),
            false => cluster.pool().map_unordered(jobs).collect(),
        };
        assert!(results.keys().copied().eq(0..JOBS as usize));
        results.into_values().zip(0..).for_each(|(result, n)| check(result, n, act_of(n)));
        assert!(runs_in(&log).into_iter().eq(0..JOBS));
    }
}

#[test]
fn a_timeout_costs_only_the_job_that_hangs() {
    let (cluster, log) = (builder(2).cancel_grace(BRIEF).start().unwrap(), Log::new());
    let act_of = one_in(30_001, &[Act::Hang]);
    let jobs = (0..JOBS).map(|n| act::job(log.path(), n, act_of(n)).timeout(50 * BRIEF));
    cluster.pool().map(jobs).zip(0..).for_each(|(result, n)| check(result, n, act_of(n)));
    assert!(runs_in(&log).into_iter().eq(0..JOBS));
}

#[test]
fn a_job_that_never_ends_holds_up_no_other() {
    let (cluster, log) = (builder(4).shutdown_grace(BRIEF).start().unwrap(), Log::new());
    let act_of = one_in(30_001, &[Act::Hang]);
    let jobs = (0..JOBS).map(|n| act::job(log.path(), n, act_of(n)));
    for (index, result) in cluster.pool().map_unordered(jobs).take(JOBS as usize - 3) {
        check(result, index as u32, Act::Return);
    }
}

#[test]
fn a_stopped_worker_holds_up_at_most_one_job() {
    let (cluster, [stopped, _]) = workers();
    let mut sums = cluster.pool().map_unordered((0..JOBS).map(|n| add::job(n.into(), 1)));
    let mut take = |count| {
        for (index, sum) in sums.by_ref().take(count) {
            assert_eq!(sum.unwrap(), index as u64 + 1);
        }
    };
    take(JOBS as usize / 2);
    pause(stopped.pid());
    take(JOBS as usize / 2 - 1);
    signal(stopped.pid(), Signal::SIGCONT);
    assert_eq!(sums.count(), 1);
}

#[test]
fn a_kill_from_outside_costs_at_most_one_job() {
    let (cluster, log, mut lost) = (start(2), Log::new(), 0);
    let jobs = (0..JOBS).map(|n| act::job(log.path(), n, Act::Return));
    for (result, n) in cluster.pool().map(jobs).zip(0..) {
        if n % 20_000 == 19_999 {
            cluster.workers().first().map(kill);
        }
        match result {
            Err(error) if error.kind() == ErrorKind::WorkerDied => lost += 1,
            result => check(result, n, Act::Return),
        }
    }
    assert!(lost <= 5, "{lost} jobs were lost");
    assert!(runs_in(&log).is_sorted_by(|a, b| a < b));
}

#[test]
fn the_neighbours_of_a_job_that_never_ends_do_not_wait_for_the_end_of_the_source() {
    #[task]
    fn hang_at(number: u64, fatal: u64) {
        if number == fatal {
            hang();
        }
    }
    let cluster = builder(3).shutdown_grace(BRIEF).start().unwrap();
    let jobs = (0..u64::MAX).map(|n| hang_at::job(n, 50_000));
    let mut indices =
        cluster.pool().map_unordered(jobs).map(|(index, result)| result.map(|()| index).unwrap());
    assert!(indices.any(|index| index == 50_001));
}

#[test]
fn no_job_begins_after_its_map_is_dropped() {
    let ((cluster, workers), log) = (all_workers::<2>(local(2)), Log::new());
    let mut results = cluster.pool().map((0..JOBS).map(|n| act::job(log.path(), n, Act::Return)));
    results.nth(JOBS as usize / 2).unwrap().unwrap();
    workers.iter().for_each(|it| pause(it.pid()));
    let before = runs_in(&log).len();
    drop(results);
    for worker in &workers {
        signal(worker.pid(), Signal::SIGCONT);
        worker.call(pid::job()).unwrap();
    }
    assert!(runs_in(&log).len() <= before + workers.len());
}

#[test]
fn a_lone_worker_runs_the_jobs_in_their_order() {
    let (cluster, log, act_of) = (start(1), Log::new(), one_in(6001, &[Act::Fail]));
    let jobs = (0..JOBS).map(|n| act::job(log.path(), n, act_of(n)));
    assert_eq!(cluster.pool().map(jobs).count(), JOBS as usize);
    let in_order: Vec<_> = (0..JOBS).flat_map(u32::to_le_bytes).collect();
    assert!(std::fs::read(log.path()).unwrap() == in_order);
}

#[test]
fn a_buffer_stays_read_only_in_the_workers() {
    #[task]
    fn scribble(buffer: Buffer<u8>) {
        // SAFETY: none; the worker is meant to die of it.
        unsafe { buffer.as_ptr().cast_mut().write_volatile(2) }
    }
    let ((cluster, [worker, _]), buffer) =
        (all_workers(local(2)), Buffer::from_slice(&[1]).unwrap());
    assert!(cluster.pool().map((0..JOBS).map(|n| add::job(n.into(), 1))).all(|it| it.is_ok()));
    assert!(cluster.pool().map_range(0..JOBS, (), |(), n| n).all(|it| it.is_ok()));
    fails(worker.call(scribble::job(buffer.clone())), ErrorKind::WorkerDied, &["SIGSEGV"]);
    assert_eq!(buffer[0], 1);
}

#[test]
fn recycling_counts_each_job() {
    let cluster = builder(2).recycle_after(20_000).start().unwrap();
    let pids: Vec<_> =
        cluster.pool().map((0..JOBS).map(|_| pid::job())).map(Result::unwrap).collect();
    let mut counts = BTreeMap::<u32, u32>::new();
    pids.into_iter().for_each(|pid| *counts.entry(pid).or_default() += 1);
    assert_eq!(counts.into_values().max(), Some(20_000));
}

#[test]
fn neighbours_may_differ_in_their_task_and_the_map_may_become_a_stream() {
    #[task]
    fn subtract(a: u64, b: u64) -> u64 {
        a - b
    }
    let cluster = start(2);
    let job = |n: u32| {
        if n.is_multiple_of(5001) { subtract::job(n.into(), 0) } else { add::job(n.into(), 1) }
    };
    let mut results = cluster.pool().map((0..JOBS).map(job));
    let mut values: Vec<_> = results.by_ref().take(JOBS as usize / 2).collect();
    assert_eq!(results.len(), JOBS as usize / 2);
    values.extend(futures::executor::block_on(results.into_stream().collect::<Vec<_>>()));
    let expected = (0..u64::from(JOBS)).map(|n| n + u64::from(n % 5001 != 0));
    assert!(values.into_iter().map(Result::unwrap).eq(expected));
}

//! `map_range` and `for_each_chunk`.

use std::collections::BTreeSet;
use std::time::Duration;

use futures::StreamExt;
use ringleader::{Result, Shared};

use crate::common::*;

fn path_of(log: &Log) -> String {
    log.path().display().to_string()
}

fn note(log: &str, line: u64) {
    let mut file = std::fs::File::options().append(true).open(log).unwrap();
    std::io::Write::write_all(&mut file, format!("{line}\n").as_bytes()).unwrap();
}

fn failures<T>(results: &[Result<T>]) -> Vec<(usize, ErrorKind)> {
    let kinds = results.iter().map(|it| it.as_ref().err().map(Error::kind));
    kinds.enumerate().filter_map(|(at, kind)| Some((at, kind?))).collect()
}

#[test]
fn a_range_is_mapped_in_order_whatever_its_type_and_its_results() {
    for workers in [0, 3] {
        let cluster = staffed(workers).start().unwrap();
        let pool = cluster.pool();
        let squares = Shared::new(&(0..5000_u64).map(|n| n * n).collect::<Vec<_>>()).unwrap();
        let found = pool.map_range(0..5000, squares, |squares, at: usize| squares[at].to_native());
        assert_eq!(found.len(), 5000);
        assert!(found.map(Result::unwrap).eq((0..5000).map(|n| n * n)));
        assert!(pool.map_range(i8::MIN..i8::MAX, (), |(), n| n).map(Result::unwrap).eq(-128..127));
        let (low, high) = (3, 5_u32);
        assert_eq!(pool.map_range(high..low, (), |(), n| n).count(), 0);
        // From nothing to more than a ring takes.
        let texts = pool.map_range(0..600, 'x', |c, n: usize| c.to_string().repeat(n % 50 * 60));
        assert!(texts.map(|it| it.unwrap().len()).eq((0..600).map(|n| n % 50 * 60)));
        let buffers = pool.try_map_range(0..40_u8, (), |(), n| BufferMut::from_slice(&[n]));
        assert!(buffers.map(|it| it.unwrap()[0]).eq(0..40));
        let stream = pool.map_range(0..999_u16, (), |(), n| n).into_stream().map(Result::unwrap);
        assert!(futures::executor::block_on(stream.collect::<Vec<_>>()).into_iter().eq(0..999));
    }
}

#[test]
fn a_million_items_take_few_jobs_and_all_workers() {
    let cluster = local(2).recycle_after(2000).start().unwrap();
    let before: BTreeSet<_> = cluster.workers().iter().map(Worker::pid).collect();
    let pid = |_: &(), _| {
        static PID: std::sync::LazyLock<u32> = std::sync::LazyLock::new(std::process::id);
        *PID
    };
    let pids = cluster.pool().map_range(0..1_000_000, (), pid).map(Result::unwrap);
    assert_eq!(pids.collect::<BTreeSet<_>>(), before);
}

#[test]
fn a_crash_a_panic_or_an_error_costs_only_its_item_and_none_runs_twice() {
    let (cluster, log) = (start(2), Log::new());
    let results = cluster.pool().try_map_range(0..3000, path_of(&log), |log, n: u64| {
        note(log, n);
        match n {
            0 | 1500 | 1501 | 2999 => Ok(crash()),
            700 => panic!("no"),
            900 => Err("no"),
            _ => Ok(n),
        }
    });
    let (results, died) = (results.collect::<Vec<_>>(), ErrorKind::WorkerDied);
    let others = [(700, ErrorKind::Panicked), (900, ErrorKind::Failed)];
    let expected = [(0, died), others[0], others[1], (1500, died), (1501, died), (2999, died)];
    assert_eq!(failures(&results), expected);
    assert!(results.iter().zip(0..).all(|(it, n)| it.as_ref().map_or(true, |&it| it == n)));
    let mut lines = log.lines();
    lines.sort_unstable();
    assert!(lines.into_iter().eq(0..3000));
}

#[test]
fn each_item_has_its_own_timeout_and_retries() {
    let (cluster, log) = (builder(2).cancel_grace(BRIEF).start().unwrap(), Log::new());
    let results = cluster.pool().map_range(0..2000, path_of(&log), |log, n: u64| match n {
        1200 => hang(),
        // These two crash the first time.
        500 | 501 if !std::fs::read_to_string(log).unwrap().contains(&n.to_string()) => {
            note(log, n);
            crash()
        }
        _ => n,
    });
    let results: Vec<_> = results.timeout(Duration::from_secs(1)).retries(1).collect();
    assert_eq!(failures(&results), [(1200, ErrorKind::TimedOut)]);
    assert_eq!((results.len(), log.lines().len()), (2000, 2));
}

#[test]
fn kills_from_outside_cost_an_item_each() {
    let cluster = local(2).start().unwrap();
    let (mut kills, mut lost) = (0, 0);
    for (result, n) in cluster.pool().map_range(0..2_000_000, (), |(), n: u64| n * 3).zip(0..) {
        lost += usize::from(result.map(|it| assert_eq!(it, n * 3)).is_err());
        if n % 200_000 == 100_000
            && let Some(worker) = cluster.workers().first()
        {
            kill(worker);
            kills += 1;
        }
    }
    assert!(lost <= kills && kills > 0, "{lost} items for {kills} kills");
}

#[test]
fn an_endless_range_takes_bounded_memory_and_stops_when_it_is_dropped() {
    capped(|| {
        let cluster = start(2);
        let pool = cluster.pool();
        let large = pool.map_range(0..u64::MAX, (), |(), _| "x".repeat(MIB));
        assert_eq!(large.take(300).map(|it| it.unwrap().len()).sum::<usize>(), 300 * MIB);
        assert_eq!(pool.map_range(0..u64::MAX, (), |(), n| n).nth(9999).unwrap().unwrap(), 9999);
        cluster.shutdown().unwrap();
        fails(pool.map_range(0..9, (), |(), n| n).last().unwrap(), ErrorKind::Closed, &[]);
    });
}

#[task]
fn sum_of_range(context: &Context) -> Result<u64> {
    context.pool()?.map_range(0..1000, (), |(), n| n).sum()
}

#[test]
fn a_task_maps_a_range_on_its_own_worker() {
    let (_cluster, worker) = one_worker();
    assert_eq!(worker.call(sum_of_range::job()).unwrap(), 499_500);
}

#[test]
fn chunks_are_changed_in_place() {
    let cluster = start(3);
    let pool = cluster.pool();
    for (len, chunk_len) in [(0, 4), (1, 4), (100_003, 64), (1000, usize::MAX)] {
        let buffer = BufferMut::<u64>::zeroed(len).unwrap();
        let address = buffer.as_ptr();
        let buffer = pool.for_each_chunk(buffer, chunk_len, 1_u64 << 32, |offset, chunk| {
            let len = chunk.len() as u64;
            chunk.iter_mut().for_each(|it| *it += offset + len);
        });
        let buffer = buffer.unwrap();
        assert_eq!(buffer.len(), len);
        let is_right = |chunk: &[u64]| chunk.iter().all(|&it| it == (1 << 32) + chunk.len() as u64);
        assert!(buffer.chunks(chunk_len).all(is_right));
        assert!(buffer.as_ptr() == address || !cluster.workers().iter().all(Worker::is_local));
    }
    let crashing = |_: &(), chunk: &mut [u8]| _ = (chunk[0] == 9).then(crash);
    let buffer = BufferMut::from_slice(&[1, 9, 1]).unwrap();
    fails(pool.for_each_chunk(buffer, 1, (), crashing), ErrorKind::WorkerDied, &[]);
}

#[test]
fn each_chunk_is_changed_once_although_a_worker_is_stopped() {
    let cluster = local(3).start().unwrap();
    let (pool, stopped) = (cluster.pool(), cluster.workers().remove(0));
    pause(stopped.pid());
    let mut buffer = BufferMut::<u32>::zeroed(300_007).unwrap();
    for round in 1..=20 {
        let count = |_: &(), chunk: &mut [u32]| chunk.iter_mut().for_each(|it| *it += 1);
        buffer = pool.for_each_chunk(buffer, 7, (), count).unwrap();
        assert!(buffer.iter().all(|&it| it == round));
    }
    signal(stopped.pid(), Signal::SIGCONT);
}

#[test]
fn workers_are_recycled_between_slow_chunks() {
    let cluster = builder(1).recycle_after(1).start().unwrap();
    let sign = |_: &(), chunk: &mut [u32]| {
        std::thread::sleep(BRIEF);
        chunk[0] += pid();
    };
    let pids = cluster.pool().for_each_chunk(BufferMut::zeroed(4).unwrap(), 1, (), sign).unwrap();
    assert!(!pids.contains(&0) && pids[0] != pids[3], "{:?}", &*pids);
}

#[test]
fn a_chunk_that_panics_fails_the_whole_and_costs_no_worker() {
    let cluster = start(2);
    let (pool, workers) = (cluster.pool(), cluster.workers());
    let mut buffer = BufferMut::<u8>::zeroed(100_000).unwrap();
    buffer[70_000] = 1;
    let check = |_: &(), chunk: &mut [u8]| assert!(chunk[0] == 0, "a bad chunk");
    fails(pool.for_each_chunk(buffer, 10, (), check), ErrorKind::Panicked, &["a bad chunk"]);
    assert!(pool.for_each_chunk(BufferMut::zeroed(100).unwrap(), 10, (), check).is_ok());
    assert_eq!(cluster.workers(), workers);
}

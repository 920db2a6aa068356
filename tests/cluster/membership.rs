//! Workers are replaced, recycled, capped and removed.

use std::collections::HashSet;
use std::path::Path;
use std::time::{Duration, Instant};

use ringleader::Membership;

use crate::common::*;

#[task]
fn leak(bytes: usize) -> u32 {
    std::hint::black_box(vec![1_u8; bytes].leak());
    pid()
}

fn describe(change: Membership) -> String {
    match change {
        Membership::Joined(worker) => format!("{} joined", worker.id()),
        Membership::Left(id) => format!("{id} left"),
        Membership::Died(id, error) => format!("{id} died of {:?}", signal_of(&error)),
        other => panic!("{other:?}"),
    }
}

#[test]
fn subscribers_hear_of_joins_deaths_and_departures() {
    let (cluster, worker) = one_worker();
    let mut changes = cluster.subscribe().into_iter().map(describe);
    kill(&worker);
    assert_eq!(changes.by_ref().take(2).collect::<Vec<_>>(), ["2 died of Some(9)", "3 joined"]);
    cluster.remove_workers(cluster.add_workers(1).unwrap()).unwrap();
    drop(cluster);
    assert_eq!(changes.collect::<Vec<_>>(), ["4 joined", "4 left", "3 left"]);
}

#[test]
fn without_replacement_a_pool_closes_until_a_worker_is_added() {
    let cluster = builder(1).replace_dead_workers(false).start().unwrap();
    let pool = cluster.pool();
    let (fatal, behind) = (pool.spawn(crash::job()), pool.spawn(pid::job()));
    fails(fatal.wait(), ErrorKind::WorkerDied, &[]);
    fails(behind.wait(), ErrorKind::Closed, &["pid", "no workers"]);
    let worker = cluster.add_workers(1).unwrap().remove(0);
    assert_eq!(pool.call(pid::job()).unwrap(), worker.pid());
}

#[test]
fn replacements_that_crash_back_off_then_fail_the_jobs_and_may_recover() {
    #[task]
    fn crash_if_cursed(curse: &Path) {
        if curse.exists() {
            append(curse, 0);
            eprintln!("cursed");
            std::process::abort();
        }
    }
    let folder = tempfile::tempdir().unwrap();
    let curse = folder.path().join("curse");
    let cluster = builder(1).init(crash_if_cursed::job(&curse)).start().unwrap();
    std::fs::write(&curse, "").unwrap();
    let (pool, began) = (cluster.pool(), Instant::now());
    let (_fatal, waiting) = (pool.spawn(crash::job()), pool.spawn(pid::job()));
    fails(waiting.wait(), ErrorKind::Launch, &["5 replacements", "SIGABRT", "cursed"]);
    assert!(began.elapsed() >= Duration::from_millis(25 + 50 + 100 + 200));
    std::fs::remove_file(&curse).unwrap();
    until(|| !cluster.workers().is_empty());
    assert_eq!(pool.call(add::job(1, 2)).unwrap(), 3);
}

#[test]
fn ten_jobs_on_one_worker_that_is_recycled_after_two_take_five_processes() {
    let cluster = builder(1).recycle_after(2).start().unwrap();
    let pids: Vec<_> =
        cluster.pool().map((0..10).map(|_| pid::job())).map(Result::unwrap).collect();
    assert!(pids.chunks(2).all(|pair| pair[0] == pair[1]), "{pids:?}");
    assert_eq!(pids.iter().collect::<HashSet<_>>().len(), 5);
}

#[test]
fn a_recycled_worker_finishes_its_direct_calls_and_then_is_closed() {
    let ((_cluster, worker), gate) = (with_worker(builder(1).recycle_after(1)), Gate::new());
    let pending = [worker.spawn(gate.job()), worker.spawn(pid::job()), worker.spawn(pid::job())];
    drop(gate.arrival());
    assert_eq!(pending.map(|it| it.wait().unwrap()), [worker.pid(); 3]);
    fails(worker.call(pid::job()), ErrorKind::Closed, &["recycled"]);
}

#[test]
fn a_worker_that_has_grown_is_recycled() {
    let cluster = builder(1).recycle_above(50 << 20).start().unwrap();
    let pids: Vec<_> =
        cluster.pool().map([30 * MIB; 4].map(leak::job)).map(Result::unwrap).collect();
    assert!(pids[0] == pids[1] && pids[1] != pids[2] && pids[2] == pids[3], "{pids:?}");
}

#[test]
fn a_memory_limit_stops_private_memory_and_not_shared() {
    let cluster = builder(1).memory_limit(64 << 20).start().unwrap();
    let pool = cluster.pool();
    assert_eq!(pool.call(new_buffer::job(100 * MIB, 0)).unwrap().len(), 100 * MIB);
    fails(pool.call(leak::job(100 * MIB)), ErrorKind::WorkerDied, &["memory allocation"]);
    pool.call(leak::job(10 * MIB)).unwrap();
}

#[test]
fn a_removed_worker_drains_first_and_is_not_replaced() {
    let (cluster, gate) = (builder(3).shutdown_grace(NEVER).start().unwrap(), Gate::new());
    let [idle, busy, kept] = cluster.workers().try_into().unwrap();
    let pending = [busy.spawn(gate.job()), busy.spawn(pid::job())];
    let removal = cluster.start_removing([&idle, &busy]).unwrap();
    assert_eq!(cluster.workers(), std::slice::from_ref(&kept));
    fails(busy.call(pid::job()), ErrorKind::Closed, &["removed"]);
    assert_eq!(cluster.pool().call(pid::job()).unwrap(), kept.pid());
    until(|| removal.wait_timeout(BRIEF).unwrap_err().to_string().ends_with("still running are 3"));
    drop(gate.arrival());
    removal.wait();
    assert_eq!(pending.map(|it| it.wait().unwrap()), [busy.pid(); 2]);
    cluster.remove_workers([kept]).unwrap();
    fails(cluster.pool().call(pid::job()), ErrorKind::Closed, &["no workers"]);
}

#[test]
fn a_removal_that_outlasts_the_grace_kills() {
    let (cluster, worker) = with_worker(builder(1).shutdown_grace(BRIEF));
    let stuck = worker.spawn(hang::job());
    cluster.remove_workers([worker.id()]).unwrap();
    assert_eq!(signal_of(&fails(stuck.wait(), ErrorKind::Closed, &["removed"])), Some(9));
}

#[test]
fn an_unknown_id_and_a_dead_worker_are_different_errors_and_remove_nobody() {
    let cluster = builder(2).replace_dead_workers(false).start().unwrap();
    kill(&cluster.workers()[1]);
    fails(cluster.remove_workers([2, 99]), ErrorKind::Invalid, &["worker 99", "never had"]);
    fails(cluster.remove_workers([2, 3]), ErrorKind::WorkerDied, &["worker 3"]);
    fails(cluster.remove_workers([1]), ErrorKind::Invalid, &["leader"]);
    assert_eq!(cluster.worker(2).unwrap().call(add::job(1, 2)).unwrap(), 3);
}

#[test]
fn a_shutdown_ends_a_launch_that_is_under_way() {
    #[task]
    fn hang_unless_first(log: &Path) {
        if append(log, pid().into()) > 1 {
            hang();
        }
    }
    let log = Log::new();
    let (cluster, worker) =
        with_worker(builder(1).shutdown_grace(NEVER).init(hang_unless_first::job(log.path())));
    kill(&worker);
    until(|| log.lines().len() == 2);
    cluster.shutdown().unwrap();
    let is_gone = || state_of(log.lines()[1] as u32).is_none();
    // On another host, its bridge reaps it in its own time.
    if worker.is_local() { assert!(is_gone()) } else { until(is_gone) }
}

//! One bad job costs one job.

use std::path::Path;
use std::time::{Duration, Instant};

use ringleader::{Pending, Pool};

use crate::common::*;

/// Logs its pid, and fails in the given way until it has run `attempts` times.
#[task]
fn flaky(log: &Path, attempts: usize, how: &str) -> Result<u32, String> {
    match how {
        _ if append(log, pid().into()) >= attempts => Ok(pid()),
        "crash" => std::process::abort(),
        "hang" => Ok(hang() as u32),
        _ => Err(how.into()),
    }
}

#[test]
fn a_pool_has_the_verbs_of_a_worker() {
    let ((cluster, worker), log, gate) =
        (with_worker(builder(1).queue_limit(2)), Log::new(), Gate::new());
    for pool in [cluster.pool(), Pool::from(worker.clone()), cluster.pool_of([&worker]).unwrap()] {
        assert_eq!(pool.workers(), std::slice::from_ref(&worker));
        let mut running = pool.spawn(gate.job());
        pool.cast(log.job(0)).unwrap();
        let job = pool.try_spawn(filled::job(3, 1)).unwrap_err().into_job();
        assert!(running.wait_timeout(BRIEF).is_none() && !running.is_ready());
        drop(gate.arrival());
        assert_eq!(pool.view(job).unwrap().as_slice(), [1; 3]);
        assert_eq!(running.wait().unwrap(), worker.pid());
    }
    assert_eq!(log.lines().len(), 3);
}

#[test]
fn a_hundred_jobs_behind_a_crash_each_run_once() {
    let (cluster, log) = (start(1), Log::new());
    let pool = cluster.pool();
    // Quick jobs make the pool send far ahead.
    assert_eq!(pool.map((0..2000).map(|n| add::job(n, 0))).filter(Result::is_ok).count(), 2000);
    let fatal = pool.spawn(crash::job());
    let behind: Vec<_> = (0..100).map(|n| pool.spawn(log.job(n))).collect();
    fails(fatal.wait(), ErrorKind::WorkerDied, &["crash", "SIGABRT"]);
    assert!(behind.into_iter().all(|pending| pending.wait().is_ok()));
    assert_eq!(log.lines(), (0..100).collect::<Vec<_>>());
}

#[test]
fn waiting_behind_crashes_uses_up_no_retries() {
    let (cluster, log) = (start(1), Log::new());
    let pool = cluster.pool();
    (0..3).for_each(|_| drop(pool.spawn(crash::job())));
    pool.call(flaky::job(log.path(), 2, "crash").retries(1)).unwrap();
}

#[test]
fn queued_jobs_run_while_nobody_waits_and_no_handle_is_left() {
    let (cluster, gate) = (start(1), Gate::new());
    let pool = cluster.pool_of(cluster.workers()).unwrap();
    drop(pool.spawn(crash::job()));
    (0..500).for_each(|n| pool.cast(add::job(n, 0)).unwrap());
    pool.cast(gate.job()).unwrap();
    drop(pool);
    gate.arrival();
}

#[test]
fn no_job_waits_behind_a_slow_one_while_a_worker_is_idle() {
    let (cluster, gate) = (start(2), Gate::new());
    let pool = cluster.pool();
    let jobs = (0..6000).map(|n| if n == 3000 { gate.job() } else { pid::job() });
    let mut results = pool.map_unordered(jobs);
    assert!(results.by_ref().take(5999).all(|(at, result)| at != 3000 && result.is_ok()));
    drop(gate.arrival());
    assert_eq!(results.next().unwrap().0, 3000);
}

#[test]
fn jobs_move_from_behind_a_direct_call_to_a_new_worker() {
    let ((cluster, worker), gate) = (one_worker(), Gate::new());
    worker.cast(gate.job()).unwrap();
    let _held = gate.arrival();
    let pending: Vec<_> = (0..5).map(|_| cluster.pool().spawn(pid::job())).collect();
    let new = cluster.add_workers(1).unwrap().remove(0);
    assert!(pending.into_iter().all(|pending| pending.wait().unwrap() == new.pid()));
}

#[test]
fn a_pool_of_chosen_workers_follows_their_replacements() {
    let cluster = start(2);
    let [chosen, other] = cluster.workers().try_into().unwrap();
    let (pool, fixed) = (cluster.pool_of([chosen.id()]).unwrap(), Pool::from(chosen.clone()));
    assert!(pool.map((0..200).map(|_| pid::job())).all(|pid| pid.unwrap() == chosen.pid()));
    kill(&chosen);
    assert!(![chosen.pid(), other.pid()].contains(&pool.call(pid::job()).unwrap()));
    fails(fixed.call(pid::job()), ErrorKind::Closed, &["no workers"]);
    fails(fixed.cast(pid::job()), ErrorKind::Closed, &["no workers"]);
}

#[test]
fn crashes_and_timeouts_are_retried_and_other_errors_are_not() {
    let cluster = builder(2).cancel_grace(Duration::ZERO).start().unwrap();
    let attempts = |how, change: &dyn Fn(Job<u32>) -> Job<u32>| {
        let log = Log::new();
        let result = cluster.pool().call(change(flaky::job(log.path(), 3, how)));
        (result.err().map(|error| error.kind()), log.lines().len())
    };
    assert_eq!(attempts("crash", &|job| job), (Some(ErrorKind::WorkerDied), 1));
    assert_eq!(attempts("crash", &|job| job.retries(1)), (Some(ErrorKind::WorkerDied), 2));
    assert_eq!(attempts("crash", &|job| job.retries(9)), (None, 3));
    assert_eq!(attempts("hang", &|job| job.retries(9).timeout(Duration::from_secs(1))), (None, 3));
    assert_eq!(attempts("busy", &|job| job.retries(9)), (Some(ErrorKind::Failed), 1));
    let if_busy: &dyn Fn(Job<u32>) -> Job<u32> =
        &|job| job.retries(9).retry_if(|it| it.to_string().ends_with("busy"));
    assert_eq!(attempts("busy", if_busy), (None, 3));
    assert_eq!(attempts("broken", if_busy), (Some(ErrorKind::Failed), 1));
}

#[test]
fn a_retry_pauses_and_goes_to_another_worker() {
    let (cluster, log) = (start(2), Log::new());
    let began = Instant::now();
    let job =
        flaky::job(log.path(), 4, "busy").retries(3).retry_if(|_| true).backoff(BRIEF, 2 * BRIEF);
    cluster.pool().call(job).unwrap();
    assert!(began.elapsed() >= 5 * BRIEF);
    assert!(log.lines().windows(2).all(|pids| pids[0] != pids[1]));
}

#[test]
fn a_retry_on_one_worker_stays_there_and_ends_with_it() {
    let ((_cluster, worker), log) = (with_worker(builder(2)), Log::new());
    let job = flaky::job(log.path(), 2, "busy").retries(1).retry_if(|_| true);
    assert_eq!(worker.call(job).unwrap(), worker.pid());
    let (fatal, behind) =
        (worker.spawn(crash::job().retries(5)), worker.spawn(pid::job().retries(5)));
    fails(fatal.wait(), ErrorKind::WorkerDied, &["SIGABRT"]);
    fails(behind.wait(), ErrorKind::WorkerDied, &["SIGABRT"]);
}

#[test]
fn a_broadcast_gives_one_result_for_each_worker_in_order() {
    #[task]
    fn pid_unless(fatal: u32) -> u32 {
        if pid() == fatal { std::process::abort() } else { pid() }
    }
    let cluster = start(3);
    let pids: Vec<_> = cluster.workers().iter().map(Worker::pid).collect();
    let results = cluster.pool().broadcast(pid_unless::job(pids[1]));
    assert_eq!(
        results.into_iter().map(Result::ok).collect::<Vec<_>>(),
        [Some(pids[0]), None, Some(pids[2])]
    );
}

#[test]
fn a_cluster_without_workers_runs_jobs_in_the_leader() {
    let (cluster, gate) = (local(0).cancel_grace(BRIEF).start().unwrap(), Gate::new());
    let pool = cluster.pool();
    assert!(cluster.workers().is_empty());
    assert_eq!(pool.call(pid::job()).unwrap(), std::process::id());
    assert!(pool.call(is_all::job(pool.call(new_buffer::job(MIB, 1)).unwrap(), 1)).unwrap());
    fails(pool.call(pass::job("/no/such/gate")), ErrorKind::Panicked, &["worker 1", "NotFound"]);
    let stuck: Pending<_> = pool.spawn(gate.job().timeout(BRIEF));
    let held = gate.arrival();
    fails(stuck.wait(), ErrorKind::TimedOut, &["cannot be enforced"]);
    drop(held);
    let worker = cluster.add_workers(1).unwrap().remove(0);
    assert_eq!(pool.call(pid::job()).unwrap(), worker.pid());
}

#[test]
fn a_shutdown_ends_a_job_that_is_pausing_before_a_retry() {
    let ((cluster, worker), log) = (with_worker(builder(1).shutdown_grace(BRIEF)), Log::new());
    let job =
        || flaky::job(log.path(), 9, "busy").retries(1).retry_if(|_| true).backoff(NEVER, NEVER);
    let pending = [worker.spawn(job()), cluster.pool().spawn(job())];
    worker.call(pid::job()).unwrap();
    drop(cluster);
    pending.into_iter().for_each(|it| drop(fails(it.wait(), ErrorKind::Closed, &["shut down"])));
}

#[test]
fn the_leader_can_be_a_member_of_a_pool() {
    let (cluster, worker) = one_worker();
    let alone = cluster.pool_of([cluster.leader()]).unwrap();
    assert_eq!(alone.call(pid::job()).unwrap(), std::process::id());

    let (both, gate) = (cluster.pool_of([&cluster.leader(), &worker]).unwrap(), Gate::new());
    let ids: Vec<_> = both.workers().iter().map(Worker::id).collect();
    assert_eq!(ids, [cluster.leader().id(), worker.id()]);
    let (busy, held) = (worker.spawn(gate.job()), gate.arrival());
    assert_eq!(both.call(pid::job()).unwrap(), std::process::id());
    drop((held, busy));
}

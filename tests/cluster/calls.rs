//! The verbs of a worker.

use std::sync::Barrier;
use std::time::Duration;

use ringleader::{Pending, Pool, View, WaitPolicy, WorkerId};

use crate::common::*;

#[test]
fn a_call_runs_in_another_process_and_the_function_stays_callable() {
    let (_cluster, worker) = one_worker();
    assert_eq!(worker.call(add::job(1, 2)).unwrap(), add(1, 2));
    assert_eq!(worker.call(pid::job()).unwrap(), worker.pid());
    assert_ne!(worker.pid(), std::process::id());
    assert_eq!((WorkerId::LEADER.get(), worker.id().get()), (1, 2));
}

#[test]
fn handles_have_the_promised_traits() {
    fn shared<T: Send + Sync + 'static>() {}
    fn future<T: Future + Send + Unpin + 'static>() {}
    fn sendable<T: Send>() {}
    shared::<(Cluster, Worker, Pool, Error, Buffer<f32>, BufferMut<f32>, View<String>, Context)>();
    future::<Pending<std::rc::Rc<u8>>>();
    sendable::<Job<'_, u64>>();
}

#[test]
fn jobs_of_different_tasks_share_a_vector() {
    #[task]
    fn length(text: &str) -> u64 {
        text.len() as u64
    }
    let (_cluster, worker) = one_worker();
    let text = String::from("borrowed");
    let jobs = vec![add::job(2, 3), length::job(&text), length::job(String::from("owned!"))];
    let results: Vec<_> = jobs.into_iter().map(|job| worker.call(job).unwrap()).collect();
    assert_eq!(results, [5, 8, 6]);
}

#[test]
fn jobs_run_in_order_whichever_verb_submits_them() {
    let ((_cluster, worker), log) = (one_worker(), Log::new());
    worker.cast(log.job(0)).unwrap();
    drop(worker.spawn(log.job(1)));
    let third = worker.try_spawn(log.job(2).timeout(NEVER)).unwrap();
    let fourth = worker.spawn(log.job(3).retries(1));
    assert_eq!(worker.call(log.job(4)).unwrap(), 5);
    assert!(third.is_ready() && fourth.is_ready());
    assert_eq!(log.lines(), [0, 1, 2, 3, 4]);
}

#[test]
fn a_wait_that_times_out_leaves_the_job_running() {
    let ((_cluster, worker), gate) = (one_worker(), Gate::new());
    let mut pending = worker.spawn(gate.job());
    let held = gate.arrival();
    assert!(pending.wait_timeout(Duration::ZERO).is_none());
    assert!(pending.wait_timeout(BRIEF).is_none());
    assert!(!pending.is_ready());
    drop(held);
    assert_eq!(pending.wait_timeout(Duration::MAX).unwrap().unwrap(), worker.pid());
    fails(pending.wait(), ErrorKind::Invalid, &["already been taken"]);
}

#[test]
fn a_full_queue_gives_the_job_back_and_spawn_waits_for_room() {
    let ((_cluster, worker), gate) = (with_worker(builder(1).queue_limit(3)), Gate::new());
    let _queued = (worker.spawn(gate.job()), worker.spawn(pid::job()), worker.spawn(pid::job()));
    let held = gate.arrival();
    let job = worker.try_spawn(add::job(4, 5)).unwrap_err().into_job();
    fails(worker.try_spawn(pid::job()).map_err(Error::from), ErrorKind::Full, &["pid"]);
    std::thread::scope(|scope| {
        let waiting = scope.spawn(|| worker.spawn(job));
        drop(held);
        assert_eq!(waiting.join().unwrap().wait().unwrap(), 9);
    });
}

fn call_together(threads: u64, calls: u64, policy: WaitPolicy) {
    let cluster = builder(2).wait_policy(policy).start().unwrap();
    let (workers, pool, barrier) =
        (cluster.workers(), cluster.pool(), Barrier::new(threads as usize));
    std::thread::scope(|scope| {
        for thread in 0..threads {
            let (workers, pool, barrier) = (&workers, &pool, &barrier);
            scope.spawn(move || {
                barrier.wait();
                for n in 0..calls {
                    let job = add::job(thread << 32, n);
                    let result = match workers.get(((thread + n) % 3) as usize) {
                        Some(worker) => worker.call(job),
                        None => pool.call(job),
                    };
                    assert_eq!(result.unwrap(), (thread << 32) + n);
                }
            });
        }
    });
}

#[test]
fn sixteen_threads_make_their_first_calls_together() {
    call_together(16, 1000, WaitPolicy::Adaptive);
}

#[test]
fn more_threads_can_sleep_than_there_are_bells() {
    call_together(100, 100, WaitPolicy::Sleep);
}

#[test]
fn spinning_threads_get_their_results() {
    call_together(2, 20, WaitPolicy::Spin);
}

#[test]
fn shutdown_finishes_queued_jobs_and_closes_the_handles() {
    let (cluster, worker) = with_worker(builder(2).shutdown_grace(NEVER));
    let pool = cluster.pool();
    let direct: Vec<_> = (0..500).map(|n| worker.spawn(add::job(n, 0))).collect();
    let pooled: Vec<_> = (500..1000).map(|n| pool.spawn(add::job(n, 0))).collect();
    cluster.shutdown().unwrap();
    assert!(direct.into_iter().chain(pooled).map(|it| it.wait().unwrap()).eq(0..1000));
    assert!(!worker.is_alive() && cluster.workers().is_empty());
    assert_eq!(state_of(worker.pid()), None);
    fails(worker.call(pid::job()), ErrorKind::Closed, &["shut down"]);
    fails(pool.cast(pid::job()), ErrorKind::Closed, &["shut down"]);
    fails(cluster.add_workers(1), ErrorKind::Closed, &["shut down"]);
    cluster.shutdown().unwrap();
}

#[test]
fn dropping_a_cluster_kills_what_outlasts_the_grace() {
    let (cluster, worker) = with_worker(builder(1).shutdown_grace(BRIEF));
    let pool = cluster.pool();
    let direct = [worker.spawn(hang::job()), worker.spawn(add::job(1, 1))];
    let pooled: Vec<_> = (0..10).map(|n| pool.spawn(add::job(n, 1))).collect();
    drop(cluster);
    for pending in direct.into_iter().chain(pooled) {
        fails(pending.wait(), ErrorKind::Closed, &["shut down"]);
    }
    assert_eq!(state_of(worker.pid()), None);
}

#[test]
fn a_cluster_outlives_the_thread_that_started_it() {
    let builder = builder(1);
    let (_cluster, worker) = std::thread::spawn(|| with_worker(builder)).join().unwrap();
    assert_eq!(worker.call(add::job(1, 2)).unwrap(), 3);
}

//! Peers that are stopped, slow or leaving, and those who depend on them.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use ringleader::{Result, Select};

use crate::common::*;

const TIMEOUT: Duration = Duration::from_secs(1);

#[task]
fn spawn_many(on: Worker, gate: &Path) -> Result<usize> {
    let first = on.spawn(pass::job(gate));
    let jobs = (0..1000).map(|_| on.spawn(filled::job(1500, 7).timeout(TIMEOUT)));
    let pending: Vec<_> = jobs.collect();
    Context::current().emit(())?;
    first.wait()?;
    pending.into_iter().map(|it| Ok(it.wait()?.len())).sum()
}

#[test]
fn a_stopped_caller_holds_up_no_other_and_its_jobs_are_not_charged_for_it() {
    let ((_cluster, [a, b]), gate) = (all_workers(builder(2).cancel_grace(BRIEF)), Gate::new());
    let (job, events) = spawn_many::job(b.clone(), gate.path()).with_events::<()>();
    let (spawning, held) = (a.spawn(job), gate.arrival());
    assert_eq!(events.take(2).count(), 2);
    pause(a.pid());
    drop(held);
    // Callers take turns, so `a`'s results fill its ring meanwhile.
    let stopped = Instant::now();
    while stopped.elapsed() < TIMEOUT * 3 / 2 {
        assert_eq!(b.call(add::job(1, 2)).unwrap(), 3);
    }
    signal(a.pid(), Signal::SIGCONT);
    assert_eq!(spawning.wait().unwrap(), 1_500_000);
}

#[test]
fn the_timeouts_of_jobs_hold_on_an_idle_worker_that_is_stopped() {
    let ((_cluster, worker), log) = (one_worker(), Log::new());
    pause(worker.pid());
    for pending in [1, 2, 3].map(|n| worker.spawn(log.job(n).timeout(BRIEF))) {
        fails(pending.wait(), ErrorKind::TimedOut, &["20ms"]);
    }
    fails(
        worker.call(log.job(4).deadline(Instant::now() + BRIEF)),
        ErrorKind::TimedOut,
        &["deadline"],
    );
    fails(worker.keep(log.job(5).timeout(BRIEF)).unwrap().fetch(), ErrorKind::TimedOut, &[]);
    signal(worker.pid(), Signal::SIGCONT);
    assert_eq!(worker.call(log.job(6)).unwrap(), 1);
}

#[test]
fn a_pool_moves_its_jobs_off_a_stopped_worker() {
    let ((cluster, [stopped, other]), log) = (workers(), Log::new());
    pause(stopped.pid());
    let pending: Vec<_> = (0..20).map(|n| cluster.pool().spawn(log.job(n))).collect();
    assert!(pending.into_iter().all(|it| it.wait().is_ok()));
    assert!(cluster.pool().map((0..50).map(|_| pid::job())).all(|pid| pid.unwrap() == other.pid()));
    signal(stopped.pid(), Signal::SIGCONT);
    stopped.call(add::job(1, 2)).unwrap();
    assert_eq!(log.lines().len(), 20);
}

#[test]
fn a_callers_own_time_limits_hold_with_a_stopped_owner() {
    let (_cluster, owner) = one_worker();
    let ((sender, receiver), empty) =
        (owner.channel::<u64>(0).unwrap(), owner.empty_remote::<u64>().unwrap());
    pause(owner.pid());
    let began = Instant::now();
    assert_eq!(receiver.recv_timeout(BRIEF).unwrap(), None);
    assert!(empty.wait_timeout(BRIEF).is_none());
    assert!(Select::new().with(&receiver).with(&empty).wait_timeout(BRIEF).is_none());
    assert_eq!(sender.send_timeout(1, BRIEF).unwrap_err().kind(), ErrorKind::TimedOut);
    // Each of the four may take 200 ms more than its timeout.
    assert!(began.elapsed() < Duration::from_millis(2500), "{:?}", began.elapsed());
    signal(owner.pid(), Signal::SIGCONT);
}

#[task]
fn wait_for_file(file: &Path, log: &Path) -> u32 {
    until(|| file.exists());
    append(log, 0);
    std::process::id()
}

#[test]
fn a_job_that_is_cancelled_with_no_grace_does_not_run_on() {
    let (cluster, log) = (builder(1).cancel_grace(Duration::ZERO).start().unwrap(), Log::new());
    let (folder, mut dice) = (tempfile::tempdir().unwrap(), Dice(1));
    let file = folder.path().join("go");
    for _ in 0..40 {
        cluster.pool().call(add::job(1, 2)).unwrap();
        let pending = cluster.pool().spawn(wait_for_file::job(&file, log.path()));
        (0..dice.below(3000)).for_each(|_| std::hint::spin_loop());
        pending.cancel();
        fails(pending.wait(), ErrorKind::Cancelled, &[]);
    }
    std::fs::write(file, "").unwrap();
    cluster.shutdown().unwrap();
    assert!(log.lines().is_empty());
}

#[test]
fn a_map_whose_results_turn_large_keeps_to_its_bound_with_a_slow_reader() {
    let (cluster, both) = all_workers::<2>(local(2).heap_limit(96 * MIB));
    let sizes = || std::iter::repeat_n(1, 20_000).chain(std::iter::repeat_n(MIB, 400));
    let mut most_held = 0;
    for (result, size) in
        cluster.pool().map(sizes().map(|size| new_buffer::job(size, 1))).zip(sizes())
    {
        assert_eq!(result.unwrap().len(), size);
        if size == MIB {
            // These are answered after all the jobs that the workers have been sent.
            most_held = most_held.max(both.iter().map(|it| it.call(held::job()).unwrap()).sum());
        }
    }
    assert!(most_held <= 72 * MIB, "{} MiB", most_held / MIB);
}

#[test]
fn an_item_wakes_one_of_many_async_receivers() {
    const RECEIVERS: usize = 1000;
    let (cluster, worker) = one_worker();
    for owner in [cluster.leader(), worker] {
        let ((sender, receiver), polls) =
            (owner.channel::<usize>(4).unwrap(), Arc::new(AtomicUsize::new(0)));
        let receive = |_| {
            let (mut item, polls) = (Box::pin(receiver.recv_async()), polls.clone());
            std::future::poll_fn(move |context| {
                polls.fetch_add(1, Relaxed);
                item.as_mut().poll(context)
            })
        };
        let mut all: FuturesUnordered<_> = (0..RECEIVERS).map(receive).collect();
        // Until all have stopped polling, and sleep.
        until(|| {
            futures::FutureExt::now_or_never(all.next()).is_none() && polls.swap(0, Relaxed) == 0
        });
        for n in 0..RECEIVERS {
            sender.send(n).unwrap();
            assert_eq!(futures::executor::block_on(all.next()).unwrap().unwrap(), n);
        }
        assert!(polls.load(Relaxed) < 20 * RECEIVERS, "{polls:?} polls");
    }
}

#[test]
fn the_unstarted_jobs_of_a_worker_that_is_removed_move_at_once() {
    let ((cluster, [leaving, _]), log) =
        (all_workers(builder(2).shutdown_grace(NEVER)), Log::new());
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("go");
    // After quick jobs that go singly, a worker is sent many ahead. All must have ended, since one
    // that is moved could land behind a slow one.
    let pool = cluster.pool();
    assert!(pool.map((0..20_000).map(|_| pid::job())).in_flight(4000).all(|it| it.is_ok()));
    let slow: Vec<_> =
        (0..100).map(|_| pool.spawn(wait_for_file::job(&file, log.path()))).collect();
    let removal = cluster.start_removing([&leaving]).unwrap();
    until(|| cluster.status().workers.iter().all(|it| it.id != leaving.id() || it.queued <= 1));
    std::fs::write(&file, "").unwrap();
    let pids = slow.into_iter().map(|it| it.wait().unwrap());
    assert!(pids.filter(|&pid| pid == leaving.pid()).count() <= 2);
    removal.wait();
    assert_eq!(log.lines().len(), 100);
}

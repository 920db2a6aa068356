//! Cancellation, timeouts and deadlines.

use std::path::Path;
use std::time::{Duration, Instant};

use crate::common::*;

#[test]
fn a_cancelled_job_never_runs_wherever_it_was_queued() {
    let ((cluster, worker), gate, log) =
        (with_worker(builder(1).cancel_grace(Duration::ZERO)), Gate::new(), Log::new());
    let running = worker.spawn(gate.job());
    let held = gate.arrival();
    let in_ring = worker.spawn(log.job(1));
    let mut queued: Vec<_> = (2..6).map(|n| cluster.pool().spawn(log.job(n))).collect();
    let fillers: Vec<_> = (0..100).map(|_| worker.spawn(echo_bytes::job([0; 2000]))).collect();
    let beyond_the_ring = worker.spawn(log.job(6));
    queued.extend([in_ring, beyond_the_ring]);
    for pending in queued.into_iter().rev() {
        pending.cancel();
        fails(pending.wait(), ErrorKind::Cancelled, &["append"]);
    }
    drop(held);
    assert_eq!(running.wait().unwrap(), worker.pid());
    assert!(fillers.into_iter().all(|pending| pending.wait().is_ok()));
    assert_eq!(worker.call(log.job(7)).unwrap(), 1);
}

#[test]
fn a_nested_job_that_is_cancelled_beyond_the_ring_never_runs() {
    #[task]
    fn fill_and_cancel(
        depth: u8,
        on: Worker,
        log: &std::path::Path,
        context: &Context,
    ) -> ringleader::Result<()> {
        if depth > 1 {
            return context.this_worker()?.call(fill_and_cancel::job(depth - 1, on, log));
        }
        (0..100).try_for_each(|_| on.cast(echo_bytes::job([0; 2000])))?;
        let beyond_the_ring = on.spawn(append::job(log, 1));
        beyond_the_ring.cancel();
        fails(beyond_the_ring.wait(), ErrorKind::Cancelled, &["append"]);
        append(log, 2);
        on.call(append::job(log, 3)).map(drop)
    }
    let ((_cluster, [a, b]), gate, log) = (workers(), Gate::new(), Log::new());
    let (_running, held) = (b.spawn(gate.job()), gate.arrival());
    let filling = a.spawn(fill_and_cancel::job(2, b, log.path()));
    until(|| log.lines() == [2]);
    drop(held);
    filling.wait().unwrap();
    assert_eq!(log.lines(), [2, 3]);
}

#[test]
fn a_job_cancelled_on_a_stopped_worker_resolves_and_never_runs() {
    let ((_cluster, worker), log) = (with_worker(builder(1).cancel_grace(BRIEF)), Log::new());
    pause(worker.pid());
    let pending = worker.spawn(log.job(1));
    pending.cancel();
    fails(pending.wait(), ErrorKind::Cancelled, &[]);
    signal(worker.pid(), Signal::SIGCONT);
    assert_eq!(worker.call(log.job(2)).unwrap(), 1);
}

#[test]
fn a_job_that_has_ended_keeps_its_result() {
    let (cluster, worker) = one_worker();
    for pending in [worker.spawn(add::job(1, 2)), cluster.pool().spawn(add::job(1, 2))] {
        until(|| pending.is_ready());
        pending.cancel();
        assert_eq!(pending.wait().unwrap(), 3);
    }
}

#[test]
fn a_task_that_returns_when_told_saves_its_worker() {
    let (cluster, worker) = one_worker();
    let pending = started(|job| cluster.pool().spawn(job), until_cancelled::job().retries(5));
    pending.cancel();
    fails(pending.wait(), ErrorKind::Cancelled, &["until_cancelled", "worker 2"]);
    let error =
        fails(worker.call(until_cancelled::job().timeout(BRIEF)), ErrorKind::TimedOut, &["20ms"]);
    assert_eq!(error.exit_status(), None);
    fails(
        worker.call(until_cancelled::job().deadline(Instant::now() + BRIEF)),
        ErrorKind::TimedOut,
        &["deadline"],
    );
    #[task]
    fn is_cancelled(context: &Context) -> bool {
        context.is_cancelled()
    }
    assert!(!worker.call(is_cancelled::job()).unwrap() && !is_cancelled(&Context::current()));
}

#[test]
fn a_task_that_ignores_it_is_killed_and_only_direct_calls_go_with_it() {
    let (cluster, worker) = with_worker(builder(1).cancel_grace(BRIEF));
    let stuck = started(|job| worker.spawn(job), hang::job());
    let (direct, pooled) = (worker.spawn(pid::job()), cluster.pool().spawn(pid::job()));
    stuck.cancel();
    assert_eq!(signal_of(&fails(stuck.wait(), ErrorKind::Cancelled, &["killed"])), Some(9));
    assert!(!worker.is_alive());
    fails(direct.wait(), ErrorKind::WorkerDied, &["killed because", "hang` was cancelled"]);
    let replacement = pooled.wait().unwrap();
    assert_eq!(
        cluster.workers().iter().map(|it| (it.id().get(), it.pid())).collect::<Vec<_>>(),
        [(3, replacement)]
    );
}

#[test]
fn a_timeout_ends_the_processes_that_the_task_started() {
    #[task]
    fn run_sleep(log: &Path) -> std::io::Result<()> {
        let mut child = std::process::Command::new("sleep").arg("1000").spawn()?;
        append(log, child.id().into());
        child.wait().map(drop)
    }
    let (cluster, log) = (builder(1).cancel_grace(BRIEF).start().unwrap(), Log::new());
    let job = run_sleep::job(log.path()).timeout(Duration::from_secs(2));
    fails(cluster.pool().call(job), ErrorKind::TimedOut, &["run_sleep", "after 2s", "killed"]);
    until(|| has_ended(log.lines()[0] as u32));
}

#[test]
fn a_timeout_is_enforced_while_nobody_waits() {
    let (_cluster, worker) = with_worker(builder(1).cancel_grace(BRIEF));
    let _far_off = worker.spawn(add::job(1, 2).timeout(NEVER));
    drop(worker.spawn(hang::job().timeout(BRIEF)));
    until(|| !worker.is_alive());
}

#[test]
fn a_deadline_counts_queueing_and_a_timeout_does_not() {
    let ((cluster, worker), gate, log) = (one_worker(), Gate::new(), Log::new());
    worker.cast(gate.job()).unwrap();
    let held = gate.arrival();
    let patient = worker.spawn(log.job(1).timeout(Duration::from_secs(1)));
    let deadline = Instant::now() + Duration::from_millis(1200);
    let mut late: Vec<_> =
        (0..5).map(|_| cluster.pool().spawn(log.job(2).deadline(deadline).retries(9))).collect();
    late.push(worker.spawn(log.job(3).deadline(deadline)));
    late.into_iter()
        .for_each(|it| drop(fails(it.wait(), ErrorKind::TimedOut, &["append", "deadline"])));
    drop(held);
    patient.wait().unwrap();
    fails(worker.call(log.job(4).deadline(Instant::now())), ErrorKind::TimedOut, &["deadline"]);
    assert_eq!(worker.call(log.job(5).timeout(Duration::MAX)).unwrap(), 2);
}

#[test]
fn a_deadline_ends_endless_retries_and_their_pauses() {
    #[task]
    fn refuse() -> Result<(), String> {
        Err("no".into())
    }
    let cluster = start(1);
    for pause in [Duration::ZERO, Duration::MAX] {
        let job = refuse::job().retries(u32::MAX).retry_if(|_| true).backoff(pause, pause);
        let error = cluster.pool().call(job.deadline(Instant::now() + 10 * BRIEF)).unwrap_err();
        assert!(matches!(error.kind(), ErrorKind::TimedOut | ErrorKind::Failed), "{error}");
    }
}

#[test]
fn an_interrupt_cancels_what_is_running_and_nothing_else() {
    let cluster = start(4);
    let workers = cluster.workers();
    let running = [0, 1, 2].map(|at| started(|job| workers[at].spawn(job), until_cancelled::job()));
    let queued = workers[0].spawn(add::job(1, 2));
    assert_eq!((workers[3].interrupt(), workers[0].interrupt()), (0, 1));
    assert_eq!(queued.wait().unwrap(), 3);
    assert!(!running[1].is_ready());
    assert_eq!(cluster.pool_of([&workers[1], &workers[3]]).unwrap().interrupt(), 1);
    assert_eq!(cluster.interrupt(), 1);
    running.into_iter().for_each(|it| drop(fails(it.wait(), ErrorKind::Cancelled, &[])));
    assert_eq!(cluster.workers(), workers);
}

//! Tasks that are `async`, and run side by side on one thread.

use std::cell::Cell;
use std::path::Path;
use std::rc::Rc;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use futures::FutureExt;
use ringleader::Result;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::watch;

use crate::common::*;

static ARRIVED: LazyLock<watch::Sender<usize>> = LazyLock::new(watch::Sender::default);
static DROPPED: AtomicUsize = AtomicUsize::new(0);

/// It ends when so many are running in its process.
#[task]
async fn meet(count: usize) -> u32 {
    let not_send = Rc::new(std::process::id());
    ARRIVED.send_if_modified(|it| {
        *it += 1;
        *it >= count
    });
    ARRIVED.subscribe().wait_for(|&it| it >= count).await.unwrap();
    *not_send
}

#[task]
pub async fn for_ever() {
    struct Counted;
    impl Drop for Counted {
        fn drop(&mut self) {
            // Destructors of connections do this.
            drop(tokio::spawn(async {}));
            DROPPED.fetch_add(1, Relaxed);
        }
    }
    let _counted = Counted;
    ARRIVED.send_modify(|it| *it += 1);
    std::future::pending().await
}

#[task]
fn counts() -> (usize, usize) {
    (*ARRIVED.borrow(), DROPPED.load(Relaxed))
}

#[test]
fn many_run_at_once_on_one_worker() {
    for threads in [1, 3] {
        let (cluster, worker) = with_worker(builder(1).threads_per_worker(threads));
        let waiting: Vec<_> = (0..300).map(|_| worker.spawn(meet::job(1000))).collect();
        assert_eq!(worker.call(add::job(1, 2)).unwrap(), 3);
        let spawned: Vec<_> = (0..300).map(|_| cluster.pool().spawn(meet::job(1000))).collect();
        let kept = worker.keep(meet::job(1000)).unwrap();
        assert!(cluster.pool().map((0..399).map(|_| meet::job(1000))).all(|it| it.is_ok()));
        assert!(waiting.into_iter().chain(spawned).all(|it| it.wait().unwrap() == worker.pid()));
        assert_eq!(kept.fetch().unwrap(), worker.pid());
    }
}

#[task]
async fn through_a_socket(text: &str, context: &Context) -> anyhow::Result<String> {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
    let (address, text) = (listener.local_addr()?, text.to_owned());
    let writer = tokio::spawn(async move {
        tokio::time::sleep(Duration::from_millis(1)).await;
        tokio::net::TcpStream::connect(address).await?.write_all(text.as_bytes()).await
    });
    let mut read = String::new();
    listener.accept().await?.0.read_to_string(&mut read).await?;
    writer.await??;
    context.emit(read.len())?;
    anyhow::ensure!(!read.is_empty(), "nothing came");
    assert_ne!(read, "panic");
    Ok(read)
}

#[test]
fn they_have_tokio_and_fail_as_other_tasks_do() {
    let (_cluster, worker) = one_worker();
    let (job, events) = through_a_socket::job("hello").with_events::<usize>();
    assert_eq!(worker.call(job).unwrap(), "hello");
    assert_eq!(events.map(Result::unwrap).count(), 2);
    fails(worker.call(through_a_socket::job("")), ErrorKind::Failed, &["nothing came"]);
    fails(worker.call(through_a_socket::job("panic")), ErrorKind::Panicked, &["async_tasks.rs"]);
}

#[test]
fn a_timeout_or_a_cancellation_drops_only_that_future() {
    let (cluster, worker) = with_worker(builder(1).cancel_grace(BRIEF));
    // More than the records that fit in one frame from a bridge.
    let others: Vec<_> = (0..200).map(|_| worker.spawn(meet::job(204))).collect();
    until(|| worker.call(counts::job()).unwrap() == (200, 0));
    let timed = for_ever::job().timeout(Duration::from_millis(300));
    fails(cluster.pool().call(timed), ErrorKind::TimedOut, &["timed out"]);
    let cancelled = worker.spawn(for_ever::job());
    let mut dropped = Box::pin(worker.call_async(for_ever::job()));
    assert!((&mut dropped).now_or_never().is_none());
    until(|| worker.call(counts::job()).unwrap() == (203, 1));
    cancelled.cancel();
    drop(dropped);
    fails(cancelled.wait(), ErrorKind::Cancelled, &[]);
    until(|| worker.call(counts::job()).unwrap() == (203, 3));
    worker.call(meet::job(0)).unwrap();
    assert!(others.into_iter().all(|it| it.wait().is_ok()));
}

#[task]
async fn block_the_thread() -> u64 {
    tokio::task::yield_now().await;
    hang()
}

#[test]
fn only_the_job_that_blocks_the_thread_gets_its_worker_killed() {
    let (_cluster, worker) = with_worker(builder(1).cancel_grace(BRIEF));
    let (gate, timeout) = (Gate::new(), Duration::from_millis(300));
    let (waiting, blocker) =
        (worker.spawn(for_ever::job().timeout(timeout)), worker.spawn(gate.job()));
    let arrival = gate.arrival();
    fails(waiting.wait(), ErrorKind::TimedOut, &[]);
    drop(arrival);
    assert_eq!(blocker.wait().unwrap(), worker.pid());
    let bystander = worker.spawn(for_ever::job());
    fails(worker.call(block_the_thread::job().timeout(timeout)), ErrorKind::TimedOut, &["killed"]);
    fails(bystander.wait(), ErrorKind::WorkerDied, &["block_the_thread"]);
}

#[task]
async fn once_then_wait(log: &Path) -> u32 {
    if append(log, 0) <= 50 {
        std::future::pending::<()>().await;
    }
    std::process::id()
}

#[test]
fn a_death_fails_those_that_have_started_and_a_stop_keeps_no_timeout_from_holding() {
    let ((cluster, worker), log) = (with_worker(builder(1).cancel_grace(BRIEF)), Log::new());
    let job = |n: u32| once_then_wait::job(log.path().to_owned()).retries(n % 2);
    let jobs: Vec<_> = (0..50).map(|n| cluster.pool().spawn(job(n))).collect();
    until(|| log.lines().len() == 50);
    let timed = started(|it| worker.spawn(it), for_ever::job().timeout(Duration::from_secs(1)));
    pause(worker.pid());
    fails(timed.wait(), ErrorKind::TimedOut, &[]);
    if worker.is_alive() {
        let _ = nix::sys::signal::kill(
            nix::unistd::Pid::from_raw(worker.pid() as i32),
            Signal::SIGKILL,
        );
    }
    assert!(jobs.into_iter().zip(0..).all(|(it, n)| it.wait().is_ok() == (n % 2 == 1)));
    assert_eq!(log.lines().len(), 75);
}

#[test]
fn past_the_limit_a_job_is_refused_at_once() {
    let (_cluster, worker) = with_worker(builder(1).queue_limit(5000).cancel_grace(BRIEF));
    let waiting: Vec<_> = (0..4096).map(|_| worker.spawn(meet::job(4097))).collect();
    fails(worker.call(meet::job(0)), ErrorKind::Full, &["at most 4096"]);
    kill(&worker);
    for pending in waiting {
        assert!(!fails(pending.wait(), ErrorKind::WorkerDied, &[]).is_outcome_unknown());
    }
}

#[task]
async fn doze() {
    tokio::time::sleep(Duration::from_millis(700)).await;
}

#[task]
fn map_dozing(other: Worker) -> Result<()> {
    ringleader::Pool::from(other).map((0..4200).map(|_| doze::job())).try_for_each(|it| it)
}

#[test]
fn a_task_that_maps_them_stays_under_the_limit() {
    let (_cluster, [caller, other]) = workers();
    let _waiting: Vec<_> = (0..500).map(|_| other.spawn(for_ever::job().timeout(NEVER))).collect();
    caller.call(map_dozing::job(other.clone())).unwrap();
    kill(&other);
}

#[task]
async fn slow_to_drop() {
    struct Slow;
    impl Drop for Slow {
        fn drop(&mut self) {
            std::thread::sleep(Duration::from_millis(100));
        }
    }
    let _slow = Slow;
    std::future::pending().await
}

#[test]
fn the_grace_of_one_that_waits_for_the_thread_begins_when_it_has_that() {
    let grace = Duration::from_secs(1);
    let ((_cluster, worker), gate) = (with_worker(builder(1).cancel_grace(grace)), Gate::new());
    let waiting = started(|it| worker.spawn(it), slow_to_drop::job());
    worker.call(meet::job(0)).unwrap();
    let busy = worker
        .spawn(ringleader::job(gate.path().to_str().unwrap().to_owned(), |it| pass(it.as_ref())));
    let arrival = gate.arrival();
    waiting.cancel();
    fails(waiting.wait(), ErrorKind::Cancelled, &[]);
    drop(arrival);
    busy.wait().unwrap();
    worker.call(doze::job()).unwrap();
}

#[task]
async fn fibonacci(n: u64, context: &Context) -> Result<u64> {
    if n < 2 {
        return Ok(n);
    }
    let pool = context.pool()?;
    let (a, b) = futures::join!(
        pool.call_async(fibonacci::job(n - 1)),
        pool.call_async(fibonacci::job(n - 2))
    );
    Ok(a? + b?)
}

#[task]
fn blocking_on_async(depth: u64, context: &Context) -> Result<u64> {
    context.this_worker()?.call(async_on_blocking::job(depth))
}

#[task]
async fn async_on_blocking(depth: u64, context: &Context) -> Result<u64> {
    tokio::time::sleep(Duration::from_millis(1)).await;
    if depth == 0 {
        Ok(0)
    } else {
        Ok(1 + context.this_worker()?.call(blocking_on_async::job(depth - 1))?)
    }
}

#[test]
fn nested_calls_between_async_and_blocking_tasks_finish() {
    for (workers, threads) in [(1, 1), (2, 1), (1, 2)] {
        let (cluster, worker) = with_worker(builder(workers).threads_per_worker(threads));
        assert_eq!(cluster.pool().call(fibonacci::job(10)).unwrap(), 55);
        assert_eq!(worker.call(blocking_on_async::job(5)).unwrap(), 5);
    }
}

#[task(state)]
async fn connect() -> Cell<u64> {
    tokio::time::sleep(Duration::from_millis(1)).await;
    Cell::new(100)
}

#[task]
async fn number(#[state] next: &Cell<u64>, hangs: bool) -> u64 {
    tokio::time::sleep(if hangs { NEVER } else { Duration::from_millis(1) }).await;
    next.replace(next.get() + 1)
}

#[test]
fn they_prepare_workers_and_are_stages() {
    let cluster = builder(1).threads_per_worker(2).init(connect::job()).start().unwrap();
    assert_eq!(cluster.pool().call(number::job(false)).unwrap(), 100);
    let stage = number::stage().timeout(Duration::from_millis(500));
    let pipeline = cluster.pipeline().then(stage).start().unwrap();
    let results = pipeline.map([false, true, false]).map(|it| it.map_err(|it| it.kind()));
    assert!(results.eq([Ok(100), Err(ErrorKind::TimedOut), Ok(101)]));
}

#[task]
async fn after_a_moment(log: &Path) -> usize {
    tokio::time::sleep(Duration::from_millis(50)).await;
    append(log, 0)
}

#[test]
fn recycling_and_shutdown_let_them_finish() {
    let (cluster, log) = (builder(1).recycle_after(3).start().unwrap(), Log::new());
    let pool = cluster.pool();
    assert!(pool.map((0..10).map(|_| after_a_moment::job(log.path()))).all(|it| it.is_ok()));
    pool.cast(after_a_moment::job(log.path())).unwrap();
    cluster.shutdown().unwrap();
    assert_eq!(log.lines().len(), 11);
}

#[test]
fn a_job_that_is_to_finish_survives_its_future() {
    let ((_cluster, worker), gate) =
        (with_worker(builder(1).cancel_grace(Duration::ZERO)), Gate::new());
    let mut future = Box::pin(worker.call_async(gate.job().finish_on_drop()));
    assert!((&mut future).now_or_never().is_none());
    let arrival = gate.arrival();
    drop(future);
    // It waits behind the first, for longer than a kill would take.
    assert!(worker.spawn(pid::job()).wait_timeout(10 * BRIEF).is_none());
    drop(arrival);
    assert_eq!(worker.call(pid::job()).unwrap(), worker.pid());
}

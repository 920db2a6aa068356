//! Calls from async code, on more than one runtime.

use futures::executor::block_on;
use futures::{FutureExt, StreamExt, channel::mpsc};
use ringleader::{Event, WaitPolicy};

use crate::common::*;

#[tokio::test(flavor = "multi_thread")]
async fn thousands_of_tasks_call_at_once_through_a_short_queue() {
    let (cluster, worker) = with_worker(builder(2).queue_limit(16));
    let pool = cluster.pool();
    let direct = (0..2000).map(|n| tokio::spawn(worker.call_async(add::job(n, 0))));
    let pooled = (2000..4000).map(|n| tokio::spawn(pool.call_async(add::job(n, 0))));
    for (task, n) in direct.chain(pooled).collect::<Vec<_>>().into_iter().zip(0..) {
        assert_eq!(task.await.unwrap().unwrap(), n);
    }
}

#[tokio::test]
async fn waiting_for_room_or_a_result_never_blocks_the_thread() {
    let ((_cluster, worker), gate) = (with_worker(builder(1).queue_limit(1)), Gate::new());
    let running = worker.spawn(gate.job());
    let held = gate.arrival();
    let open_later = async {
        tokio::time::sleep(BRIEF).await;
        drop(held);
    };
    let (first, second, ()) = tokio::join!(running, worker.call_async(add::job(1, 2)), open_later);
    assert_eq!((first.unwrap(), second.unwrap()), (worker.pid(), 3));
}

#[test]
fn a_future_is_woken_by_a_death() {
    let (cluster, worker) = one_worker();
    fails(block_on(worker.call_async(crash::job())), ErrorKind::WorkerDied, &["SIGABRT"]);
    fails(block_on(cluster.pool().spawn(crash::job())), ErrorKind::WorkerDied, &["SIGABRT"]);
}

#[test]
fn dropping_the_future_cancels_its_job() {
    let ((cluster, worker), log) = (one_worker(), Log::new());
    let (job, events) = until_cancelled::job().with_events::<()>();
    let mut running = Box::pin(cluster.pool().call_async(job));
    assert!((&mut running).now_or_never().is_none());
    assert!(matches!(block_on(events.into_stream().next()), Some(Ok(Event::Started { .. }))));
    assert!(worker.call_async(log.job(1)).now_or_never().is_none());
    drop(running);
    assert_eq!(worker.call(log.job(2)).unwrap(), 1);
}

#[test]
fn a_stream_yields_results_while_its_source_is_pending() {
    let cluster = start(2);
    let (jobs, source) = mpsc::unbounded();
    let mut results = cluster.pool().map_stream(source);
    for n in 0..10 {
        jobs.unbounded_send(add::job(n, 1)).unwrap();
        assert_eq!(block_on(results.next()).unwrap().unwrap(), n + 1);
    }
    assert!(results.next().now_or_never().is_none());
    drop(jobs);
    assert!(block_on(results.next()).is_none());
}

#[tokio::test]
async fn maps_have_stream_forms_that_survive_crashes() {
    let cluster = start(2);
    let jobs = || (0..5000).map(|n| if n == 77 { crash::job() } else { add::job(n, 0) });
    let expected: Vec<_> = (0..5000).map(|n| (n != 77).then_some(n)).collect();
    let ordered = cluster.pool().map(jobs()).into_stream().map(Result::ok).collect::<Vec<_>>();
    assert_eq!(tokio::spawn(ordered).await.unwrap(), expected);
    let unordered =
        cluster.pool().map_unordered_stream(futures::stream::iter(jobs())).in_flight(50);
    let right =
        unordered.filter(|(at, result)| std::future::ready(result.clone().ok() == expected[*at]));
    assert_eq!(right.count().await, 5000);
}

#[test]
fn a_waiter_for_room_that_gives_up_does_not_take_the_turn_of_the_next() {
    let (cluster, gates) = (
        builder(2).queue_limit(1).wait_policy(WaitPolicy::Sleep).start().unwrap(),
        [Gate::new(), Gate::new()],
    );
    let pool = cluster.pool();
    let _running = gates.each_ref().map(|gate| pool.spawn(gate.job()));
    let [_long, short] = gates.each_ref().map(Gate::arrival);
    assert!(pool.call_async(pid::job()).now_or_never().is_none());
    let (sum, ()) =
        block_on(futures::future::join(pool.call_async(add::job(1, 2)), async { drop(short) }));
    assert_eq!(sum.unwrap(), 3);
}

#[test]
fn a_wait_that_is_made_anew_for_each_poll_sees_its_result() {
    let ((_cluster, worker), gate) = (one_worker(), Gate::new());
    let kept = worker.keep(gate.job()).unwrap();
    let arrival = gate.arrival();
    assert!((0..1000).all(|_| kept.wait_async().now_or_never().is_none()));
    drop(arrival);
    until(|| kept.wait_async().now_or_never().is_some());
}

#[test]
fn futures_that_are_polled_once_and_then_left_hold_up_no_other() {
    use futures::FutureExt;

    let (_cluster, worker) = one_worker();
    for round in 0..20 {
        let mut left: Vec<_> = (0..600).map(|n| worker.spawn(add::job(n, 1))).collect();
        left.retain_mut(|pending| pending.now_or_never().is_none());
        let sum = futures::executor::block_on(worker.call_async(add::job(round, 2)));
        assert_eq!(sum.unwrap(), round + 2);
        assert!(left.into_iter().all(|pending| pending.wait().is_ok()));
    }
}

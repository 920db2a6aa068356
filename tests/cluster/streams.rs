//! Tasks that yield items to a reader.

use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use futures::{Stream, StreamExt};
use ringleader::Result;

use crate::common::*;

static MADE: AtomicU64 = AtomicU64::new(0);
static DROPPED: AtomicU64 = AtomicU64::new(0);

struct Counted;

impl Drop for Counted {
    fn drop(&mut self) {
        DROPPED.fetch_add(1, Relaxed);
    }
}

#[task]
fn endless(len: usize) -> impl Iterator<Item = Vec<u8>> {
    let counted = Counted;
    std::iter::repeat_with(move || {
        let _ = &counted;
        vec![MADE.fetch_add(1, Relaxed) as u8; len]
    })
}

#[task]
fn counts() -> (u64, u64) {
    (MADE.load(Relaxed), DROPPED.load(Relaxed))
}

#[task]
fn numbers(
    text: &str,
) -> anyhow::Result<impl Iterator<Item = Result<u64, std::num::ParseIntError>>> {
    anyhow::ensure!(!text.is_empty(), "no text");
    Ok(text.split(' ').map(|word| match word {
        "crash" => Ok(crash()),
        "hang" => Ok(hang()),
        "panic" => panic!("at that word"),
        _ => word.parse(),
    }))
}

#[task]
async fn ticks(count: u64, then_waits: bool) -> impl Stream<Item = u64> {
    let end = futures::stream::pending().take(then_waits.into());
    let tick = async |n| {
        tokio::time::sleep(Duration::from_millis(1)).await;
        Some(n)
    };
    futures::stream::iter(0..count).filter_map(tick).chain(end)
}

#[task]
fn count_up(count: u64) -> impl Iterator<Item = u64> {
    0..count
}

fn kinds(items: impl Iterator<Item = Result<u64>>) -> Vec<Result<u64, ErrorKind>> {
    items.map(|it| it.map_err(|it| it.kind())).collect()
}

#[test]
fn items_come_in_order_to_threads_and_to_async_code() {
    for (workers, threads) in [(0, 1), (1, 1), (2, 2)] {
        let cluster = staffed(workers).threads_per_worker(threads).start().unwrap();
        let pool = cluster.pool();
        assert!(pool.stream(count_up::job(20_000)).map(Result::unwrap).eq(0..20_000));
        assert!(pool.stream(ticks::job(5, false)).map(Result::unwrap).eq(0..5));
        assert_eq!(pool.stream(count_up::job(0)).count(), 0);
        let stream = pool.stream(count_up::job(1000)).into_stream().map(Result::unwrap);
        assert!(futures::executor::block_on(stream.collect::<Vec<_>>()).into_iter().eq(0..1000));
    }
}

#[test]
fn an_item_fails_alone_and_the_jobs_error_comes_last() {
    let cluster = builder(1).cancel_grace(BRIEF).start().unwrap();
    let read = |text| kinds(cluster.pool().stream(numbers::job(text)));
    assert_eq!(read("1 x 3"), [Ok(1), Err(ErrorKind::Failed), Ok(3)]);
    assert_eq!(read(""), [Err(ErrorKind::Failed)]);
    assert_eq!(read("1 panic 3"), [Ok(1), Err(ErrorKind::Panicked)]);
    assert_eq!(read("1 2 crash 4"), [Ok(1), Ok(2), Err(ErrorKind::WorkerDied)]);
    let hanging = numbers::job("1 hang").timeout(Duration::from_millis(500));
    assert_eq!(kinds(cluster.pool().stream(hanging)), [Ok(1), Err(ErrorKind::TimedOut)]);
    let mut stuck = cluster.pool().stream(numbers::job("1 hang"));
    assert_eq!(stuck.next().unwrap().unwrap(), 1);
    stuck.cancel();
    assert_eq!(kinds(stuck), [Err(ErrorKind::Cancelled)]);
    let error = cluster.pool().stream(numbers::job("x")).next().unwrap();
    fails(error, ErrorKind::Failed, &["streams::numbers", "on worker", "invalid digit"]);
}

#[test]
fn a_slow_reader_holds_up_only_its_stream_and_dropping_it_stops_that() {
    let (_cluster, worker) = with_worker(builder(1).cancel_grace(Duration::ZERO));
    let counts = || worker.call(counts::job()).unwrap();
    let mut small = worker.stream(endless::job(8));
    until(|| counts() == (256, 0));
    let large = worker.stream(endless::job(2 * MIB));
    until(|| counts() == (258, 0));
    assert_eq!(counts(), (258, 0));
    drop(large);
    until(|| counts() == (258, 1));
    for _ in 0..1000 {
        assert_eq!(small.next().unwrap().unwrap().len(), 8);
        assert!(counts().0 <= 2 + 1000 + 256);
    }
    drop(small);
    until(|| counts().1 == 2);
    assert!(worker.is_alive());
}

#[task]
fn crash_once_at(place: u64, log: PathBuf) -> impl Iterator<Item = u64> {
    (0..1000).map(move |n| if n == place && append(&log, n) == 1 { crash() } else { n })
}

#[test]
fn a_retry_goes_on_where_the_reader_was() {
    let (cluster, log) = (start(1), Log::new());
    let items = cluster.pool().stream(crash_once_at::job(700, log.path().into()).retries(1));
    assert!(items.map(Result::unwrap).eq(0..1000));
    assert_eq!(log.lines(), [700, 700]);
}

#[test]
fn a_stopped_worker_keeps_no_reader_past_the_timeout() {
    let (_cluster, worker) = with_worker(builder(1).cancel_grace(BRIEF).shutdown_grace(BRIEF));
    let mut items = worker.stream(ticks::job(1, true).timeout(Duration::from_secs(1)));
    assert_eq!(items.next().unwrap().unwrap(), 0);
    pause(worker.pid());
    assert_eq!(kinds(items), [Err(ErrorKind::TimedOut)]);
}

#[task]
fn sum_of_stream(from: Worker, count: u64) -> Result<u64> {
    from.stream(count_up::job(count)).sum()
}

#[task]
fn read_and_crash(from: Worker) -> u64 {
    let mut items = from.stream(endless::job(1));
    items.next();
    crash()
}

#[test]
fn tasks_read_streams_and_one_that_dies_stops_its_own() {
    let (_cluster, [first, second]) = workers();
    let crossing = [(&first, &second), (&second, &first), (&first, &first)];
    let sums = crossing.map(|(on, from)| on.spawn(sum_of_stream::job(from.clone(), 2000)));
    assert!(sums.into_iter().all(|it| it.wait().unwrap() == 1_999_000));
    fails(first.call(read_and_crash::job(second.clone())), ErrorKind::WorkerDied, &[]);
    until(|| second.call(counts::job()).unwrap().1 == 1);
}

#[test]
fn a_stream_is_a_source_that_stops_while_it_waits() {
    let cluster = start(1);
    let graph = cluster.graph();
    let output = graph.source(ticks::job(3, true)).output();
    let running = graph.start().unwrap();
    assert_eq!(kinds(output.iter().take(3)), [Ok(0), Ok(1), Ok(2)]);
    running.stop_sources();
    running.finish().unwrap();
    assert_eq!(kinds(output.iter()), []);
}

//! Graphs and topics, and the same work on threads.

#[allow(dead_code, reason = "the example also compares what its runs give")]
#[path = "../../../examples/market"]
mod market {
    pub mod model;
    pub mod processes;
    pub mod threads;
}

use std::path::Path;
use std::time::Duration;

use market::model::{self, Outcome, Schedule};
use ringleader::{Cluster, Pipeline, Result, Stage, Topic, task};

use crate::measure::{self, NOTHING, Sample};

const BOUND: usize = 1024;
const BATCH: u64 = 10_000;

#[task]
pub fn increment(n: u64) -> u64 {
    n + 1
}

#[task(state, checkpoint)]
fn counter() -> u64 {
    0
}

#[task]
fn count(#[state] counter: &mut u64, n: u64) -> u64 {
    *counter += 1;
    n + 1
}

pub fn incrementing() -> Stage<u64, u64> {
    increment::stage().bound(BOUND)
}

fn consume(results: &mut impl Iterator<Item = u64>, first: u64) -> Sample {
    let mut expected = first..;
    measure::throughput(BATCH, || {
        assert!(results.take(BATCH as usize).eq(expected.by_ref().take(BATCH as usize)))
    })
}

/// Each of its stages adds one.
pub fn rate_of(pipeline: &Pipeline<u64, u64>) -> Sample {
    let stages = pipeline.status().stages.len() as u64;
    consume(&mut pipeline.map(0..).map(Result::unwrap), stages)
}

pub fn three_stages(has_checkpoints: bool) -> Sample {
    let cluster = Cluster::builder().workers(0).start().unwrap();
    let counting = count::stage().bound(BOUND).init(counter::job()).checkpoint_every(10_000);
    let middle = if has_checkpoints { counting } else { incrementing() };
    rate_of(
        &cluster.pipeline().then(incrementing()).then(middle).then(incrementing()).start().unwrap(),
    )
}

pub fn three_threads() -> Sample {
    std::thread::scope(|scope| {
        let (sender, first) = crossbeam_channel::bounded(BOUND);
        scope.spawn(move || (0..).all(|n| sender.send(n).is_ok()));
        let last = (0..3).fold(first, |items, _| {
            let (sender, results) = crossbeam_channel::bounded(BOUND);
            scope.spawn(move || items.iter().all(|n| sender.send(increment(n)).is_ok()));
            results
        });
        consume(&mut last.iter(), 3)
    })
}

/// Half a second at 20,000 ticks a second, once the workers have started.
fn market_with(run: impl FnOnce(Schedule, &Path) -> Outcome) -> Sample {
    let start = model::now() + Duration::from_millis(100).as_nanos() as u64;
    let mut outcome = run(Schedule { start, ticks: 5000, gap: 100_000 }, Path::new("/dev/null"));
    let [p50, p99] = [50, 99].map(|it| outcome.latency(it).as_nanos() as f64);
    Sample { p50, p99, ..NOTHING }
}

pub fn market() -> Sample {
    let cluster = Cluster::builder().workers(0).start().unwrap();
    market_with(|schedule, record| {
        let (_graph, signals) = market::processes::start(&cluster, schedule, record).unwrap();
        let mut outcome = Outcome::default();
        signals.iter().for_each(|signal| outcome.add(signal.unwrap()));
        outcome
    })
}

pub fn market_on_threads() -> Sample {
    market_with(|schedule, record| market::threads::run(schedule, record).unwrap())
}

#[task]
fn add_and_publish(there: Topic<[u64; 2]>, back: Topic<[u64; 2]>) -> Result<()> {
    there.subscribe().iter().try_for_each(|item| Ok(back.publish(item.map(|[a, b]| [a + b, 0])?)?))
}

fn wait_for_subscribers<T>(topic: &Topic<T>, count: usize) {
    while topic.subscriber_count().unwrap() < count {
        std::thread::yield_now();
    }
}

pub fn topic_round_trip() -> Sample {
    let (cluster, worker) = crate::ours::start(1);
    let (there, back) = (cluster.leader().topic(16).unwrap(), worker.topic(16).unwrap());
    let replies = back.subscribe();
    worker.cast(add_and_publish::job(there.clone(), back)).unwrap();
    wait_for_subscribers(&there, 1);
    let sample = measure::latency(|| {
        there.publish([1, 2]).unwrap();
        assert_eq!(replies.recv().unwrap()[0], 3);
    });
    there.close().unwrap();
    sample
}

#[task]
fn view_all(topic: Topic<Vec<u8>>) {
    let items = topic.subscribe();
    while items.recv_view().is_ok_and(|item| item[0] == 1) {}
}

/// Each item is made in private memory, as a frame from a camera might be.
pub fn large_items(subscribers: usize) -> Sample {
    let (cluster, _) = crate::ours::start(subscribers);
    let topic = cluster.leader().topic(16).unwrap();
    cluster.workers().iter().for_each(|it| it.cast(view_all::job(topic.clone())).unwrap());
    wait_for_subscribers(&topic, subscribers);
    let sample = measure::throughput(1, || topic.publish(vec![1_u8; 1 << 20]).unwrap());
    topic.close().unwrap();
    sample
}

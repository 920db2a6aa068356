//! Rounds of graphs, checkpoints, topics and stages with timeouts. Each stage is on a host of its own
//! choice, so edges cross bridges.

use std::time::Duration;

use fastrand::Rng;
use ringleader::graph::{Output, RunningGraph, Source};
use ringleader::{Cluster, ErrorKind, Result, Stage, Topic, data, task};

use crate::loads::any_len;
use crate::tally::TALLY;
use crate::tasks::*;

const KEYS: u64 = 5;
const ITEMS: u64 = 300;

fn place<I, O>(stage: Stage<I, O>, cluster: &Cluster, random: &mut Rng) -> Stage<I, O> {
    let hosts: Vec<_> = (0..2).filter_map(|_| random.choice(cluster.hosts())).collect();
    stage.workers(random.usize(1..3)).bound(random.usize(1..40)).on(hosts)
}

/// Checks that each of `count` items has come to a value or an error, unless the graph has failed.
fn check_output<T>(
    work: &str,
    (graph, output): (&RunningGraph, &Output<T>),
    count: u64,
    mut is_right: impl FnMut(T) -> bool,
) where
    T: ringleader::Travels,
{
    let results = output.iter().map(|it| TALLY.expect(work, it.map(&mut is_right), true));
    let resolved = results.count() as u64;
    if TALLY.survive(work, graph.finish()).is_some() {
        TALLY.expect(work, Ok(resolved), count);
    }
}

#[task]
fn count_from(first: u64) -> impl Iterator<Item = u64> {
    first..first + ITEMS
}

#[task]
fn pair_once(number: u64) -> (u64, u64) {
    (number, mix_once(number))
}

#[task]
fn linger(numbers: Vec<u64>) {
    std::thread::sleep(Duration::from_micros(100 * numbers.len() as u64));
}

/// An input and a source merge, and branch into a routed stage and a slow sink that drops.
pub fn graphs(cluster: &Cluster, random: &mut Rng) -> Option<()> {
    let (graph, first) = (cluster.graph(), numbers(2 * ITEMS));
    let (input, sent) = graph.input::<u64>();
    let source = Source::new(count_from::job(first + ITEMS)).resumable();
    let both = sent.merge(graph.source(source.on(random.choice(cluster.hosts())?)));
    let side = both.clone().drop_oldest(20).batch(8, Duration::from_millis(1));
    side.sink(place(linger::stage(), cluster, random));
    let routed = place(pair_once::stage(), cluster, random).route_by(|it: &u64| it % KEYS);
    let output = both.then(routed).output();
    let graph = TALLY.survive("a new graph", graph.start())?;
    std::thread::scope(|scope| {
        scope.spawn(move || (first..first + ITEMS).try_for_each(|it| input.send(it)));
        let mut latest = [[None; KEYS as usize]; 2];
        check_output("a graph's items", (&graph, &output), 2 * ITEMS, |(number, mixed)| {
            let origin = usize::from(number >= first + ITEMS);
            let before = latest[origin][(number % KEYS) as usize].replace(number);
            before < Some(number) && mixed == mix(number)
        });
    });
    Some(())
}

#[data]
#[derive(Default)]
struct Digests {
    salt: u64,
    by_key: [u64; KEYS as usize],
}

#[task(state, checkpoint)]
fn no_digests() -> Digests {
    Digests::default()
}

#[task]
fn set_salt(#[state] digests: &mut Digests, salt: u64) {
    digests.salt = salt;
}

/// The result depends on every earlier item of its key, and on their order.
#[task]
fn digest(#[state] digests: &mut Digests, number: u64) -> (u64, u64) {
    let digest = &mut digests.by_key[(number % KEYS) as usize];
    *digest = mix(*digest ^ number ^ digests.salt);
    (number, *digest)
}

/// The state must be that of exactly the items that have come out as values.
pub fn checkpoints(cluster: &Cluster, random: &mut Rng) -> Option<()> {
    let (graph, salt) = (cluster.graph(), random.u64(..));
    let (input, sent) = graph.input::<u64>();
    let stage = place(digest::stage(), cluster, random).route_by(|it: &u64| it % KEYS);
    let stage = stage.init(no_digests::job()).checkpoint_every(random.u64(1..200));
    let output = sent.then(stage).output();
    let graph = TALLY.survive("a new graph with checkpoints", graph.start())?;
    let applied = graph.stage("digest").and_then(|it| it.apply(set_salt::job(salt)));
    TALLY.survive("a job for a stage", applied)?;
    let send = move |number| {
        // Kills must find it at work.
        std::thread::sleep(Duration::from_micros(200));
        input.send(number)
    };
    std::thread::scope(|scope| {
        scope.spawn(move || (0..ITEMS).try_for_each(send));
        let mut model = Digests { salt, ..Digests::default() };
        check_output("a checkpointed stage's items", (&graph, &output), ITEMS, |it| {
            digest(&mut model, it.0) == it
        });
    });
    Some(())
}

/// Each item is its number and a pattern of that. Returns whether they were whole and in order, and
/// the number after the last.
#[task]
fn listen(topic: Topic<Vec<u64>>, keeps_newest: bool) -> Result<(bool, Option<u64>)> {
    let subscription = topic.subscribe();
    let subscription = if keeps_newest { subscription.drop_oldest(2) } else { subscription };
    let (mut is_right, mut next) = (true, None);
    for item in subscription.iter() {
        let item = item?;
        let (number, words) = (item[0], &item[1..]);
        is_right &= words.iter().copied().eq(pattern(number, words.len()));
        is_right &= next.is_none_or(|next| number == next || keeps_newest && number > next);
        next = Some(number + 1);
    }
    Ok((is_right, next))
}

/// Subscribers join while it publishes. From its first item on, each must get all, or the newest.
pub fn topics(cluster: &Cluster, random: &mut Rng) -> Option<()> {
    let workers = cluster.workers();
    let owner = if random.bool() { cluster.leader() } else { random.choice(&workers)?.clone() };
    let topic = TALLY.survive("a new topic", owner.topic::<Vec<u64>>(random.usize(1..16)))?;
    let chosen = random.choose_multiple(&workers, 2).into_iter();
    let listeners: Vec<_> =
        chosen.map(|it| it.spawn(listen::job(topic.clone(), random.bool()))).collect();
    let count = random.u64(1..100);
    let published = (0..count).try_for_each(|number| {
        let item = [number].into_iter().chain(pattern(number, any_len(random) / 8));
        Ok(topic.publish(item.collect())?)
    });
    let is_complete = TALLY.survive("publishing", published.and(topic.close())).is_some();
    for listener in listeners {
        let is_right = |(is_right, next): (bool, Option<u64>)| {
            is_right && (!is_complete || next.is_none_or(|it| it == count))
        };
        TALLY.expect("a topic's items", listener.wait().map(is_right), true);
    }
    Some(())
}

#[task]
fn stall((number, hangs): (u64, bool)) -> u64 {
    let mixed = mix_once(number);
    if hangs {
        std::thread::sleep(Duration::MAX);
    }
    mixed
}

/// An item that hangs must fail. Others may time out too, when their worker is stopped.
pub fn stage_timeouts(cluster: &Cluster, random: &mut Rng) -> Option<()> {
    let timeout = Duration::from_millis(random.u64(5..30));
    let stage = place(stall::stage(), cluster, random).timeout(timeout);
    let pipeline = TALLY.survive("a new timed pipeline", cluster.pipeline().then(stage).start())?;
    let items: Vec<_> = (0..60).map(|_| (numbers(1), random.u8(..30) == 0)).collect();
    let mut resolved = 0;
    for (result, &(number, hangs)) in pipeline.map(items.clone()).zip(&items) {
        match result {
            Err(error) if error.kind() == ErrorKind::TimedOut => TALLY.stopped_job(&error),
            result => {
                TALLY.expect("a timed item", result.map(|it| (it, hangs)), (mix(number), false))
            }
        }
        resolved += 1;
    }
    if TALLY.survive("a timed pipeline", pipeline.finish()).is_some() {
        TALLY.expect("the count of a timed pipeline's items", Ok(resolved), items.len());
    }
    Some(())
}

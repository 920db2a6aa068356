//! Random graphs under random kills, against a model in one process.
//!
//! Merged flows have no order between them. So each item carries the path that it has taken, state is
//! kept for each path and key, and the items of each path are compared.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use ringleader::graph::{Flow, Source};
use ringleader::{Result, Stage};

use crate::common::*;

const ITEMS: u64 = 120;

#[data]
#[derive(Debug, Clone, Copy, PartialEq)]
struct Item {
    path: u64,
    key: u64,
    value: u64,
}

#[data]
struct Sums {
    /// The stage's number, which goes into the paths.
    stage: u64,
    /// The stage crashes on an item whose value leaves this remainder.
    fatal: u64,
    by_path_and_key: BTreeMap<(u64, u64), u64>,
}

#[task(state, checkpoint)]
fn no_sums(stage: u64, fatal: u64) -> Sums {
    Sums { stage, fatal, by_path_and_key: BTreeMap::new() }
}

impl Sums {
    fn is_fatal(&self, item: &Item) -> bool {
        item.value % 97 == self.fatal
    }

    fn step(&mut self, item: Item, is_stateful: bool) -> Vec<Item> {
        let mut value = item.value.wrapping_mul(31).wrapping_add(self.stage) % 1_000_003;
        if is_stateful {
            let sum = self.by_path_and_key.entry((item.path, item.key)).or_default();
            *sum = (*sum * 7 + value) % 1_000_003;
            value = *sum;
        }
        let path = item.path.wrapping_mul(101).wrapping_add(self.stage);
        (0..[1, 1, 0, 2][value as usize % 4])
            .map(|nth| Item { path, key: item.key, value: value + nth })
            .collect()
    }
}

fn step_or_crash(sums: &mut Sums, item: Item, is_stateful: bool) -> Vec<Item> {
    let results = sums.step(item, is_stateful);
    sums.is_fatal(&item).then(crash);
    results
}

#[task]
fn stateful(#[state] sums: &mut Sums, item: Item) -> Vec<Item> {
    step_or_crash(sums, item, true)
}

#[task]
fn stateless(#[state] sums: &mut Sums, item: Item) -> Vec<Item> {
    step_or_crash(sums, item, false)
}

#[task]
fn batched(#[state] sums: &mut Sums, items: Vec<Item>) -> Vec<Item> {
    items.into_iter().flat_map(|item| sums.step(item, true)).collect()
}

#[task]
fn items(path: u64) -> impl Iterator<Item = Item> {
    (0..ITEMS).map(move |value| Item { path, key: value % 5, value })
}

/// Slows the graph down, so that kills find it at work.
#[task]
fn paced(path: u64) -> impl Iterator<Item = Item> {
    items(path).inspect(|_| std::thread::sleep(Duration::from_micros(500)))
}

/// A flow, and what the model says is in it.
#[derive(Clone)]
struct Modelled<'g> {
    flow: Flow<'g, Item>,
    items: Vec<Item>,
    errors: usize,
}

fn add_stage<'g>(
    input: Modelled<'g>,
    number: u64,
    is_checkpointed: bool,
    dice: &mut Dice,
) -> Modelled<'g> {
    let kind = dice.below(4);
    // Nothing is fatal for a batch, whose other items would depend on the timing.
    let fatal = if kind == 3 || dice.below(2) == 0 { u64::MAX } else { dice.below(97) as u64 };
    let (workers, bound, every) =
        (1 + dice.below(3), [1, 3, 64][dice.below(3)], [1, 7, 1000][dice.below(3)]);
    fn set_up<I>(
        stage: Stage<I, Vec<Item>>,
        (number, fatal, bound): (u64, u64, usize),
        every: Option<u64>,
    ) -> Stage<I, Vec<Item>> {
        every
            .into_iter()
            .fold(stage.init(no_sums::job(number, fatal)).bound(bound), Stage::checkpoint_every)
    }
    let (settings, every) = ((number, fatal, bound), is_checkpointed.then_some(every));
    // Its queue is too long to drop anything.
    let flow = if dice.below(5) == 0 { input.flow.drop_oldest(1 << 20) } else { input.flow };
    let is_stateful = kind > 0 && is_checkpointed;
    let flow = match kind {
        _ if !is_stateful => {
            flow.flat_map(set_up(stateless::stage().workers(workers), settings, every))
        }
        1 => flow.flat_map(set_up(stateful::stage(), settings, every)),
        2 => flow.flat_map(set_up(
            stateful::stage().workers(workers).route_by(|it: &Item| it.key),
            settings,
            every,
        )),
        _ => flow.batch(1 + dice.below(9), Duration::from_millis(2)).flat_map(set_up(
            batched::stage(),
            settings,
            every,
        )),
    };
    let mut sums = no_sums(number, fatal);
    let (fatal, good): (Vec<_>, Vec<_>) = input.items.into_iter().partition(|it| sums.is_fatal(it));
    let items = good.into_iter().flat_map(|it| sums.step(it, is_stateful)).collect();
    Modelled { flow, items, errors: input.errors + fatal.len() }
}

fn by_path(items: impl IntoIterator<Item = Item>) -> BTreeMap<u64, Vec<Item>> {
    let mut paths = BTreeMap::<_, Vec<_>>::new();
    items.into_iter().for_each(|item| paths.entry(item.path).or_default().push(item));
    paths
}

/// Without checkpoints the stages have no state that changes, and a kill may cost an item.
fn check(cluster: &Cluster, seed: u64, is_checkpointed: bool) {
    let (graph, mut dice) = (cluster.graph(), Dice(seed));
    let (input, sent) = graph.input::<Item>();
    let mut flows = vec![Modelled { flow: sent, items: items(1000).collect(), errors: 0 }];
    for path in (2..3 + dice.below(2) as u64).map(|nth| 1000 * nth) {
        let flow = graph.source(Source::new(paced::job(path)).resumable());
        flows.push(Modelled { flow, items: items(path).collect(), errors: 0 });
    }
    for number in 1..=3 + dice.below(4) as u64 {
        // A flow that stays in the list as well makes a branch.
        let at = dice.below(flows.len());
        let mut input = flows.swap_remove(at);
        let mut kept = Vec::from_iter((dice.below(3) == 0).then(|| input.clone()));
        if !flows.is_empty() && dice.below(2) == 0 {
            let other = flows.swap_remove(dice.below(flows.len()));
            kept.extend((dice.below(3) == 0).then(|| other.clone()));
            input = Modelled {
                flow: input.flow.merge(other.flow),
                items: [input.items, other.items].concat(),
                errors: input.errors + other.errors,
            };
        }
        flows.push(add_stage(input, number, is_checkpointed, &mut dice));
        flows.extend(kept);
    }
    let outputs: Vec<_> =
        flows.into_iter().map(|it| (it.flow.output(), it.items, it.errors)).collect();
    let (running, is_done) = (graph.start().unwrap(), AtomicBool::new(false));
    let (results, kills) = std::thread::scope(|scope| {
        scope.spawn(move || paced(1000).for_each(|item| input.send(item).unwrap()));
        let readers: Vec<_> = outputs
            .iter()
            .map(|it| scope.spawn(|| it.0.iter().collect::<Vec<Result<_>>>()))
            .collect();
        let killer = scope.spawn(|| {
            // Each stage's kills are parted by an item of its own, or one item could be hit twice.
            let (mut kills, mut finished) = (0, BTreeMap::new());
            while kills < 12 && !is_done.load(Relaxed) {
                let stages = running.status().stages;
                let (at, pause) = (dice.below(stages.len()), dice.below(8000) as u64);
                let victims = stages[at].workers.iter().filter_map(|&id| cluster.worker(id).ok());
                let victims: Vec<_> = victims.filter(|_| dice.below(3) > 0).collect();
                let is_due = finished.get(&at).is_none_or(|&before| {
                    stages[at].workers.len() == 1 && stages[at].finished > before
                });
                for victim in victims.iter().filter(|_| is_due) {
                    let _ = nix::sys::signal::kill(
                        nix::unistd::Pid::from_raw(victim.pid() as i32),
                        Signal::SIGKILL,
                    );
                    until(|| !victim.is_alive());
                    let status = running.status().stages.remove(at);
                    finished.insert(
                        at,
                        if stages[at].workers.len() == 1 { status.finished + 64 } else { u64::MAX },
                    );
                    kills += 1;
                }
                std::thread::sleep(Duration::from_micros(pause));
            }
            kills
        });
        let results: Vec<_> = readers.into_iter().map(|it| it.join().unwrap()).collect();
        is_done.store(true, Relaxed);
        (results, killer.join().unwrap())
    });
    running.finish().unwrap();
    let status = running.status();
    for ((_, items, errors), results) in outputs.into_iter().zip(results) {
        let (good, failed): (Vec<_>, Vec<_>) = results.into_iter().partition(Result::is_ok);
        let (found, expected) = (by_path(good.into_iter().map(Result::unwrap)), by_path(items));
        let signals: Vec<_> = failed.iter().map(|it| signal_of(it.as_ref().unwrap_err())).collect();
        let context = format!("seed {seed}, {kills} kills, {signals:?}\n{}", status.to_mermaid());
        if is_checkpointed || !signals.contains(&Some(libc::SIGKILL)) {
            assert!(found == expected && failed.len() == errors, "{context}");
        }
        for (path, items) in &found {
            let mut rest = expected[path].iter();
            assert!(items.iter().all(|item| rest.any(|it| it == item)), "{context}");
        }
    }
    assert!(status.stages.iter().all(|it| it.failed <= it.deaths), "{status:#?}");
}

fn seeds() -> std::ops::Range<u64> {
    std::env::var("GRAPH_SEEDS").map_or(0..12, |count| 100..100 + count.parse::<u64>().unwrap())
}

#[test]
fn with_checkpoints_the_results_are_those_of_the_model() {
    let cluster = start(0);
    seeds().for_each(|seed| check(&cluster, seed, true));
}

#[test]
fn without_them_a_kill_costs_at_most_one_item() {
    let cluster = start(0);
    seeds().for_each(|seed| check(&cluster, seed, false));
}

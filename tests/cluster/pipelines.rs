//! Stages that hand items straight to each other.

use std::path::{Path, PathBuf};
use std::time::Duration;

use futures::executor::block_on;
use ringleader::{Archived, Pipeline, Result, Topology};

use crate::common::*;

/// It counts the stages that it has been through, in place.
#[data]
struct Item {
    number: u64,
    visits: BufferMut<u8>,
    /// The stage that it crashes, if any.
    poison: u8,
}

fn item(number: u64, poison: u8) -> Item {
    Item { number, visits: BufferMut::zeroed(1).unwrap(), poison }
}

#[task]
fn visit(mut item: Item) -> Item {
    item.visits[0] += 1;
    if item.visits[0] == item.poison {
        crash();
    }
    item
}

#[task]
fn double(n: u64) -> u64 {
    2 * n
}

#[task]
fn if_odd(n: u64) -> Option<u64> {
    (n % 2 == 1).then_some(n)
}

#[task]
fn below(n: u64) -> Vec<u64> {
    (0..n).collect()
}

#[task]
fn describe(parts: &Archived<Vec<u64>>) -> String {
    format!("{parts:?}")
}

#[task]
fn sum(parts: Vec<u64>) -> u64 {
    parts.iter().sum()
}

#[task]
fn spell(n: u64) -> String {
    n.to_string()
}

#[task]
fn pair((n, text): (u64, String)) -> String {
    format!("{n} {text}")
}

#[task]
fn picky(n: u64) -> std::io::Result<u64> {
    match n {
        3 => Err(std::io::Error::other("not three")),
        5 => panic!("not five"),
        7 => Ok(crash()),
        _ => Ok(n),
    }
}

fn all<O>(results: impl Iterator<Item = Result<O>>) -> Vec<O> {
    results.collect::<Result<_>>().unwrap()
}

fn three_stages(cluster: &Cluster, workers: [usize; 3]) -> Pipeline<Item, Item> {
    let [first, second, third] = workers.map(|count| visit::stage().workers(count).bound(4));
    cluster.pipeline().then(first).then(second).then(third).start().unwrap()
}

#[test]
fn items_are_changed_in_place_and_come_out_in_order() {
    let cluster = builder(1).topology(Topology::LeaderOnly).start().unwrap();
    let pipeline = three_stages(&cluster, [2, 3, 1]);
    let mut addresses = Vec::new();
    let items = (0..2000).map(|n| item(n, 0)).inspect(|it| addresses.push(it.visits.as_ptr()));
    let results: Vec<_> = pipeline
        .map(items)
        .map(Result::unwrap)
        .map(|it| (it.number, it.visits[0], it.visits.as_ptr()))
        .collect();
    let is_local = cluster.workers()[0].is_local();
    assert!(results.iter().map(|it| (it.0, it.1)).eq((0..2000).map(|n| (n, 3))));
    assert!(!is_local || results.iter().map(|it| it.2).eq(addresses));
    let status = pipeline.status();
    assert_eq!((status.sent, status.finished, status.dropped), (2000, 2000, 0));
    assert!(status.stages.iter().all(|it| it.finished == 2000 && it.queued == 0 && it.rate > 0.0));
    assert!(
        status.latency.p99 >= status.latency.p50
            && status.latency.p50 > status.stages[1].latency.p50
    );
    until(|| pipeline.status().stages.iter().all(|stage| stage.workers.is_empty()));
    assert_eq!(cluster.workers().len(), 1);
}

#[test]
fn stages_filter_fan_out_fork_and_join() {
    let cluster = start(0);
    for workers in [1, 3] {
        let fan = || {
            cluster
                .pipeline()
                .filter_map(if_odd::stage().workers(workers))
                .flat_map(below::stage().workers(workers).bound(1))
        };
        let flat = fan().then(double::stage().workers(workers)).start().unwrap();
        assert_eq!(all(flat.map(0..6)), [0, 0, 2, 4, 0, 2, 4, 6, 8]);
        let joined = fan()
            .filter_map(if_odd::stage().workers(2))
            .join(describe::stage().workers(workers))
            .start()
            .unwrap();
        assert_eq!(all(joined.map(0..6)), ["[]", "[1]", "[1, 3]"]);
        let nested = fan()
            .flat_map(below::stage())
            .join(sum::stage().workers(workers))
            .join(describe::stage())
            .start()
            .unwrap();
        assert_eq!(all(nested.map([5, 4, 1])), ["[0, 0, 1, 3, 6]", "[0]"]);
        let forked = fan()
            .fork(double::stage().workers(workers), spell::stage(), pair::stage().workers(workers))
            .start()
            .unwrap();
        assert_eq!(all(forked.map([3, 2])), ["0 0", "2 1", "4 2"]);
    }
    let unordered = cluster
        .pipeline()
        .flat_map(below::stage().workers(2))
        .then(double::stage().workers(3))
        .unordered()
        .start()
        .unwrap();
    assert_eq!(all(unordered.map(0..100)).iter().sum::<u64>(), 323_400);
}

#[test]
fn a_join_of_very_many_parts_ends() {
    let cluster = start(0);
    let joined = cluster.pipeline().flat_map(below::stage()).join(sum::stage()).start().unwrap();
    assert_eq!(all(joined.map([70_000])), [70_000 * 69_999 / 2]);
}

#[test]
fn a_failure_takes_the_place_of_its_item() {
    let cluster = start(0);
    let forked =
        cluster.pipeline().fork(picky::stage(), spell::stage(), pair::stage()).start().unwrap();
    let mut results = forked.map(2..9);
    let failures = [
        (ErrorKind::Failed, "not three"),
        (ErrorKind::Panicked, "not five"),
        (ErrorKind::WorkerDied, "SIGABRT"),
    ];
    for (good, (kind, why)) in ["2 2", "4 4", "6 6"].into_iter().zip(failures) {
        assert_eq!(results.next().unwrap().unwrap(), good);
        fails(results.next().unwrap(), kind, &["picky", why]);
    }
    assert_eq!(all(results), ["8 8"]);
    let joined = cluster
        .pipeline()
        .flat_map(below::stage())
        .then(picky::stage().workers(2))
        .join(sum::stage())
        .start()
        .unwrap();
    let kinds: Vec<_> = joined.map([3, 9, 2]).map(|it| it.map_err(|error| error.kind())).collect();
    assert_eq!(kinds, [Ok(3), Err(ErrorKind::Failed), Ok(1)]);
}

#[test]
fn crashes_in_all_stages_at_once_cost_only_their_items() {
    let cluster = start(0);
    for (seed, workers) in [(1, [1, 1, 1]), (2, [2, 3, 2])] {
        let mut dice = Dice(seed);
        let poisons: Vec<_> = (0..400).map(|_| dice.below(24) as u8).collect();
        let pipeline = three_stages(&cluster, workers);
        let results = pipeline.map((0..).zip(&poisons).map(|(n, &poison)| item(n, poison)));
        let outcomes = results.map(|it| {
            it.map(|item| (item.number, item.visits[0])).map_err(|error| signal_of(&error))
        });
        let expected = (0..).zip(&poisons).map(|(n, it)| {
            if (1..=3).contains(it) { Err(Some(libc::SIGABRT)) } else { Ok((n, 3)) }
        });
        assert_eq!(outcomes.collect::<Vec<_>>(), expected.collect::<Vec<_>>());
    }
}

#[test]
fn a_kill_of_each_stage_in_turn_costs_at_most_one_item() {
    let cluster = start(0);
    let pipeline = three_stages(&cluster, [1, 2, 1]);
    let (mut kills, mut lost) = (0, 0);
    for (n, result) in (0..).zip(pipeline.map((0..3000).map(|n| item(n, 0)))) {
        match result {
            Ok(item) => assert_eq!((item.number, item.visits[0]), (n, 3)),
            Err(error) => lost += u64::from(signal_of(&error).unwrap() == libc::SIGKILL),
        }
        if n % 100 == 50 {
            until(|| !pipeline.status().stages[kills % 3].workers.is_empty());
            kill(&cluster.worker(pipeline.status().stages[kills % 3].workers[0]).unwrap());
            kills += 1;
        }
    }
    let status = pipeline.status();
    assert_eq!((status.finished, kills), (3000, 30));
    assert!(lost <= 30 && status.stages.iter().all(|stage| stage.deaths == 10));
}

#[task]
fn gated(gate: Option<PathBuf>) -> u32 {
    gate.map_or(0, |gate| pass(&gate))
}

#[task]
fn many_times(gate: PathBuf) -> Vec<Option<String>> {
    let mut parts = vec![None; 10];
    parts[0] = gate.to_str().map(String::from);
    parts
}

#[task]
fn gated_by_name(gate: Option<String>) -> u32 {
    gated(gate.map(PathBuf::from))
}

#[test]
fn a_death_halfway_through_a_fan_out_gives_one_error_for_the_rest() {
    let (cluster, gate) = (start(0), Gate::new());
    let by_a_job = |worker: &Worker| drop(worker.call(crash::job()));
    for end in [kill as fn(&Worker), by_a_job] {
        let pipeline = cluster
            .pipeline()
            .flat_map(many_times::stage())
            .then(gated_by_name::stage().bound(3))
            .start()
            .unwrap();
        pipeline.send(gate.path()).unwrap();
        pipeline.close();
        let held = gate.arrival();
        until(|| pipeline.status().stages[1].queued == 3);
        end(&cluster.worker(pipeline.status().stages[0].workers[0]).unwrap());
        drop(held);
        assert_eq!(
            pipeline.iter().map(|it| it.is_ok()).collect::<Vec<_>>(),
            [true, true, true, false]
        );
    }
}

#[task]
fn dawdle(n: u64, context: &Context) -> u64 {
    match n {
        1 => until_cancelled(context),
        3 => hang(),
        _ => n,
    }
}

#[test]
fn an_item_that_is_out_of_time_fails_alone() {
    let limit = Duration::from_millis(300);
    let cluster = builder(0).cancel_grace(limit).start().unwrap();
    let pipeline = cluster
        .pipeline()
        .then(dawdle::stage().timeout(limit))
        .then(double::stage())
        .start()
        .unwrap();
    let mut results = pipeline.map(0..5);
    assert_eq!(results.next().unwrap().unwrap(), 0);
    assert!(
        fails(results.next().unwrap(), ErrorKind::TimedOut, &["dawdle", "300ms"])
            .exit_status()
            .is_none()
    );
    assert_eq!(results.next().unwrap().unwrap(), 4);
    fails(results.next().unwrap(), ErrorKind::TimedOut, &["dawdle", "killed"]);
    assert_eq!(all(results), [8]);
}

#[test]
fn a_slow_stage_holds_back_the_source_and_a_live_source_drops_the_oldest() {
    let (cluster, gate) = (start(0), Gate::new());
    let pipeline = cluster.pipeline().then(gated::stage().bound(3)).start().unwrap();
    pipeline.send(Some(gate.path())).unwrap();
    let held = gate.arrival();
    (0..2).for_each(|_| pipeline.try_send(None).unwrap());
    let full = pipeline.try_send(Some("back".into())).unwrap_err();
    assert_eq!((full.kind(), full.into_item()), (ErrorKind::Full, Some(Some("back".into()))));
    assert_eq!(pipeline.send_timeout(None, BRIEF).unwrap_err().kind(), ErrorKind::TimedOut);
    assert_eq!(
        (pipeline.status().stages[0].queued, pipeline.recv_timeout(BRIEF).unwrap()),
        (3, None)
    );
    drop(held);
    assert!(block_on(pipeline.recv_async()).unwrap().unwrap() > 0);
    block_on(pipeline.send_async(None)).unwrap();
    pipeline.close();
    assert_eq!(pipeline.send(None).unwrap_err().kind(), ErrorKind::Closed);
    assert_eq!(all(pipeline.iter()), [0; 3]);
    fails(pipeline.recv_timeout(BRIEF), ErrorKind::Closed, &["ended"]);

    let live = cluster.pipeline().then(double::stage().bound(2)).drop_oldest(3).start().unwrap();
    (0..100).for_each(|n| live.try_send(n).unwrap());
    live.close();
    assert_eq!(all(live.iter()), [0, 2, 194, 196, 198]);
    assert_eq!((live.status().sent, live.status().dropped), (100, 95));
}

#[test]
fn only_an_unordered_pipeline_lets_items_overtake() {
    let (cluster, gate) = (start(0), Gate::new());
    let pipeline =
        cluster.pipeline().then(gated::stage().workers(2).bound(1)).unordered().start().unwrap();
    pipeline.send(Some(gate.path())).unwrap();
    let held = gate.arrival();
    for number in 1..20 {
        pipeline.send(None).unwrap();
        assert_eq!(pipeline.recv_numbered().unwrap().0, number);
    }
    drop(held);
    assert_eq!(pipeline.recv_numbered().unwrap().0, 0);
}

struct Seen(Vec<u64>);

#[task(state)]
fn remember(fails_if_missing: &Path) -> std::io::Result<Seen> {
    std::fs::metadata(fails_if_missing).map(|_| Seen(Vec::new()))
}

/// Returns how many items it has seen, and how many CPUs it may use.
#[task]
fn count_in_order(n: u64, #[state] seen: &mut Seen) -> (usize, u32) {
    assert!(seen.0.last().is_none_or(|&last| last < n));
    seen.0.push(n);
    (seen.0.len(), rustix::thread::sched_getaffinity(None).unwrap().count())
}

#[test]
fn a_single_worker_has_its_state_its_cpu_and_its_items_in_order() {
    let (cluster, log) = (builder(0).threads_per_worker(3).start().unwrap(), Log::new());
    let cpu = rustix::thread::sched_getcpu();
    let counting = count_in_order::stage().init(remember::job(log.path())).pin_workers([cpu]);
    let pipeline =
        cluster.pipeline().then(double::stage().workers(3)).then(counting).start().unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| (0..1000).for_each(|n| pipeline.send(n).unwrap()));
        assert!(
            pipeline.iter().take(1000).map(Result::unwrap).eq((1..=1000).map(|count| (count, 1)))
        );
    });
    let worker = || cluster.worker(pipeline.status().stages[1].workers[0]).unwrap();
    assert_eq!(worker().call(add::job(1, 2)).unwrap(), 3);
    kill(&worker());
    pipeline.send(1000).unwrap();
    assert_eq!(pipeline.recv().unwrap().unwrap(), (1, 1));

    drop(log);
    kill(&worker());
    pipeline.send(1001).unwrap();
    fails(pipeline.recv().unwrap(), ErrorKind::Launch, &["count_in_order", "No such file"]);
    assert!(pipeline.recv().is_none());
    assert_eq!(pipeline.send(0).unwrap_err().kind(), ErrorKind::Launch);
}

#[test]
fn without_replacement_a_death_ends_the_pipeline() {
    let cluster = builder(0).replace_dead_workers(false).start().unwrap();
    let pipeline = cluster.pipeline().then(picky::stage()).start().unwrap();
    [6, 7, 8].into_iter().for_each(|n| drop(pipeline.send(n)));
    let results: Vec<_> = pipeline.iter().map(|it| it.map_err(|error| error.kind())).collect();
    assert_eq!(results[..2], [Ok(6), Err(ErrorKind::WorkerDied)]);
    assert_eq!(pipeline.send(9).unwrap_err().kind(), ErrorKind::Closed);
}

#[test]
fn a_shutdown_finishes_the_items_and_a_drop_ends_the_workers() {
    let cluster = builder(0).shutdown_grace(NEVER).start().unwrap();
    let stuck = cluster.pipeline().then(dawdle::stage()).start().unwrap();
    let worker = cluster.worker(stuck.status().stages[0].workers[0]).unwrap();
    drop(stuck);
    until(|| !worker.is_alive());
    let pipeline = cluster.pipeline().then(double::stage()).then(double::stage()).start().unwrap();
    (0..10).for_each(|n| pipeline.send(n).unwrap());
    cluster.shutdown().unwrap();
    assert!(pipeline.iter().map(Result::unwrap).eq((0..40).step_by(4)));
}

#[task]
fn length(buffer: BufferMut<u8>) -> u64 {
    buffer.len() as u64
}

#[task]
fn either((a, b): (u64, u64)) -> u64 {
    a.max(b)
}

#[test]
fn an_item_that_is_refused_is_an_error_after_the_results_before_it() {
    let cluster = start(0);
    let pipeline = cluster.pipeline().then(double::stage()).start().unwrap();
    let items = (0..4).inspect(|&n| _ = (n == 3).then(|| pipeline.close()));
    let results: Vec<_> = pipeline.map(items).map(|it| it.map_err(|it| it.kind())).collect();
    assert_eq!(results, [Ok(0), Ok(2), Ok(4), Err(ErrorKind::Closed)]);
}

#[test]
fn an_item_that_cannot_be_encoded_is_an_error_in_its_place() {
    struct NoTens;

    impl ringleader::Codec<u8> for NoTens {
        type Error = &'static str;

        fn encode(&value: &u8) -> Result<Vec<u8>, Self::Error> {
            if value % 10 == 0 { Err("a ten") } else { Ok(vec![value]) }
        }

        fn decode(bytes: &[u8]) -> Result<u8, Self::Error> {
            Ok(bytes[0])
        }
    }

    /// The item before each error has no result.
    #[task]
    fn unless_nine(n: ringleader::Coded<u8, NoTens>) -> Option<u8> {
        Some(*n).filter(|it| it % 10 != 9)
    }
    let cluster = start(0);
    let pipeline = cluster.pipeline().filter_map(unless_nine::stage().workers(2)).start().unwrap();
    let results: Vec<_> = pipeline.map((0..=250).map(Into::into)).map(Result::ok).collect();
    let right = (0..=250).filter(|n| n % 10 != 9).map(|n| Some(n).filter(|n| n % 10 != 0));
    assert_eq!(results, right.collect::<Vec<_>>());
}

#[test]
fn an_unfit_pipeline_is_refused() {
    let cluster = start(0);
    fails(cluster.pipeline::<u8>().start(), ErrorKind::Invalid, &["needs a stage"]);
    fails(
        cluster.pipeline().then(double::stage().workers(0)).start(),
        ErrorKind::Invalid,
        &["double", "a worker"],
    );
    fails(
        cluster.pipeline().then(double::stage().bound(0)).start(),
        ErrorKind::Invalid,
        &["`bound`"],
    );
    fails(
        cluster.pipeline().then(double::stage().workers(usize::MAX)).start(),
        ErrorKind::TooLarge,
        &["4096"],
    );
    fails(
        cluster.pipeline().then(double::stage()).join(sum::stage()).start(),
        ErrorKind::Invalid,
        &["`flat_map`"],
    );
    fails(
        cluster.pipeline().then(count_in_order::stage().init(remember::job("/no/such"))).start(),
        ErrorKind::Launch,
        &["remember"],
    );
    let forked =
        cluster.pipeline().fork(length::stage(), length::stage(), either::stage()).start().unwrap();
    fails(
        forked.map([BufferMut::zeroed(1).unwrap()]).next().unwrap(),
        ErrorKind::Invalid,
        &["both branches"],
    );
}

#[test]
fn an_accepted_item_goes_in_though_nobody_waits_on_the_pipeline() {
    let (cluster, gates) = (start(0), [Gate::new(), Gate::new()]);
    let pipeline =
        cluster.pipeline().then(gated::stage().bound(1)).then(widen::stage()).start().unwrap();
    gates.iter().for_each(|gate| pipeline.send(Some(gate.path())).unwrap());
    gates.iter().for_each(|gate| drop(gate.arrival()));
}

#[task]
fn widen(n: u32) -> u64 {
    n.into()
}

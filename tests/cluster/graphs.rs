//! Graphs: their shapes, their sources and their ends.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::time::Duration;

use futures::executor::block_on;
use ringleader::graph::{RunningGraph, Source};
use ringleader::status::{EdgeEnd, StageStatus};
use ringleader::{Receiver, Result};

use crate::common::*;

#[task]
pub fn numbers(from: u64, to: u64) -> impl Iterator<Item = u64> {
    from..to
}

#[task]
pub fn same(n: u64) -> u64 {
    n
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
fn twice(n: u64) -> Vec<u64> {
    vec![n, n]
}

#[task]
fn whole(batch: Vec<u64>) -> Vec<u64> {
    batch
}

#[task]
fn picky(n: u64) -> std::io::Result<u64> {
    match n {
        3 => Err(std::io::Error::other("not three")),
        7 => Ok(crash()),
        _ => Ok(n),
    }
}

/// A file, and the lines that have not been written to it.
pub struct Recorder(PathBuf, Vec<u64>);

#[task(state)]
pub fn recorder(log: &Path) -> Recorder {
    Recorder(log.into(), Vec::new())
}

#[task]
pub fn record(#[state] recorder: &mut Recorder, n: u64) {
    recorder.1.push(n);
}

#[task]
pub fn flush(#[state] recorder: &mut Recorder) -> std::io::Result<()> {
    std::fs::write(&recorder.0, recorder.1.iter().map(|n| format!("{n}\n")).collect::<String>())
}

pub fn recording(log: &Path) -> ringleader::Stage<u64, ()> {
    record::stage().init(recorder::job(log)).finish(flush::job())
}

pub fn all<O>(results: impl Iterator<Item = Result<O>>) -> Vec<O> {
    results.collect::<Result<_>>().unwrap()
}

pub fn kinds<O>(results: impl Iterator<Item = Result<O>>) -> Vec<Result<O, ErrorKind>> {
    results.map(|it| it.map_err(|error| error.kind())).collect()
}

pub fn stage_of(graph: &RunningGraph, name: &str) -> StageStatus {
    graph.status().stages.into_iter().find(|it| it.name == name).unwrap()
}

/// The first living worker of a stage.
pub fn worker_of(cluster: &Cluster, status: impl Fn() -> StageStatus) -> Worker {
    let found = std::cell::Cell::new(None);
    until(|| {
        let worker = status().workers.first().and_then(|&id| cluster.worker(id).ok());
        let is_found = worker.is_some();
        found.set(worker);
        is_found
    });
    found.take().unwrap()
}

#[test]
fn flows_merge_and_branch_and_each_keeps_its_order() {
    let (cluster, log) = (start(0), Log::new());
    for workers in [1, 3] {
        let graph = cluster.graph();
        let (input, sent) = graph.input::<u64>();
        let low = graph.source(numbers::job(0, 500)).then(same::stage().workers(workers));
        let merged = low.merge(sent).merge(graph.source(numbers::job(2000, 2500)));
        let merged = merged.then(same::stage().workers(workers));
        merged.clone().sink(recording(log.path()));
        let odd = merged.clone().filter_map(if_odd::stage().workers(workers)).output();
        let doubled =
            merged.flat_map(twice::stage().workers(workers)).then(double::stage()).output();
        let running = graph.start().unwrap();
        let (odd, doubled) = std::thread::scope(|scope| {
            scope.spawn(move || (1000..1500).for_each(|n| input.send(n).unwrap()));
            let odd = scope.spawn(|| all(odd.iter()));
            let doubled = all(doubled.iter());
            (odd.join().unwrap(), doubled)
        });
        running.finish().unwrap();
        for first in [0, 1000, 2000] {
            let (range, part) = (first..first + 500, |all: &[u64], scale| {
                let own = all.iter().filter(|&&n| n / scale / 1000 == first / 1000);
                own.copied().collect::<Vec<_>>()
            });
            assert!(part(&log.lines(), 1).into_iter().eq(range.clone()));
            assert!(part(&odd, 1).into_iter().eq(range.clone().filter(|n| n % 2 == 1)));
            assert!(part(&doubled, 2).into_iter().eq(range.flat_map(|n| [2 * n; 2])));
        }
        let status = running.status();
        assert_eq!((status.sent, status.finished, status.dropped), (1500, 1500 + 750 + 3000, 0));
        until(|| running.status().stages.iter().all(|it| it.workers.is_empty()));
    }
}

#[test]
fn an_input_or_a_source_can_go_straight_to_an_output() {
    let cluster = start(0);
    let graph = cluster.graph();
    let (input, sent) = graph.input::<u64>();
    let (echo, yielded) = (sent.output(), graph.source(numbers::job(0, 5000)).output());
    assert_eq!(input.send(0).unwrap_err().kind(), ErrorKind::Invalid);
    fails(echo.recv().unwrap(), ErrorKind::Invalid, &["not been started"]);
    let running = graph.start().unwrap();
    let accepted = (0..).take_while(|&n| input.try_send(n).is_ok()).count();
    assert_eq!((accepted, block_on(echo.recv_async()).unwrap().unwrap()), (64, 0));
    block_on(running.finish_async()).unwrap();
    assert!(all(echo.iter()).into_iter().eq(1..64) && all(yielded.iter()).into_iter().eq(0..5000));
    assert_eq!(input.send(0).unwrap_err().kind(), ErrorKind::Closed);
}

#[test]
fn a_loose_end_or_an_unfit_stage_is_refused_by_its_name() {
    let cluster = start(0);
    let refused = |parts: &[&str], build: &dyn Fn(ringleader::graph::Flow<'_, u64>)| {
        let graph = cluster.graph();
        build(graph.source(numbers::job(0, 1)));
        fails(graph.start(), ErrorKind::Invalid, parts);
    };
    refused(&["\"numbers\"", "go nowhere"], &|_| {});
    refused(&["\"left over\"", "go nowhere"], &|flow| {
        let _ = flow.clone().then(same::stage().name("left over"));
        flow.sink(same::stage());
    });
    refused(&["two stages", "\"x\""], &|it| {
        it.then(same::stage().name("x")).sink(double::stage().name("x"))
    });
    refused(&["same", "blank"], &|it| it.sink(same::stage().name(" ")));
    refused(&["whole", "65536 items, not 0"], &|it| it.batch(0, BRIEF).sink(whole::stage()));
    refused(&["whole", "`route_by`"], &|it| {
        it.batch(2, BRIEF).sink(whole::stage().route_by(Vec::len))
    });
    refused(&["same", "state, checkpoint"], &|it| it.sink(same::stage().checkpoint_every(5)));
    fails(cluster.graph().start(), ErrorKind::Invalid, &["needs an input or a source"]);

    let (graph, other) = (cluster.graph(), cluster.graph());
    let (_input, _unused) = other.input::<u64>();
    graph.source(numbers::job(0, 1)).merge(other.source(numbers::job(0, 1))).sink(same::stage());
    fails(graph.start(), ErrorKind::Invalid, &["another graph"]);
    fails(other.start(), ErrorKind::Invalid, &["input 1", "go nowhere"]);
    assert!(cluster.status().workers.is_empty());
}

#[task]
fn with_pid(n: u64) -> (u64, u32) {
    (n, pid())
}

#[task(state)]
fn latest_by_key() -> BTreeMap<u64, u64> {
    BTreeMap::new()
}

#[task]
fn check_order(#[state] latest: &mut BTreeMap<u64, u64>, n: u64) -> (u64, u32) {
    assert!(latest.insert(n % 16, n).is_none_or(|before| before < n));
    with_pid(n)
}

#[test]
fn one_key_always_meets_the_same_worker_in_order() {
    let cluster = start(0);
    let routed =
        || check_order::stage().workers(3).init(latest_by_key::job()).route_by(|n: &u64| n % 16);
    let check = |results: Vec<(u64, u32)>, expected: Vec<u64>| {
        assert!(results.iter().map(|it| it.0).eq(expected));
        let pairs: BTreeSet<_> = results.iter().map(|it| (it.0 % 16, it.1)).collect();
        assert_eq!(pairs.len(), pairs.iter().map(|it| it.0).collect::<BTreeSet<_>>().len());
        assert!(pairs.iter().map(|it| it.1).collect::<BTreeSet<_>>().len() > 1);
    };
    check(
        all(cluster.pipeline().then(routed()).start().unwrap().map(0..2000)),
        (0..2000).collect(),
    );
    let pipeline = cluster.pipeline().filter_map(if_odd::stage().workers(3)).then(routed());
    check(all(pipeline.start().unwrap().map(0..2000)), (1..2000).step_by(2).collect());
    for waiting in [None, Some(2000)] {
        let graph = cluster.graph();
        let flow = graph.source(numbers::job(0, 2000)).then(same::stage().workers(2));
        let output =
            waiting.into_iter().fold(flow, |it, n| it.drop_oldest(n)).then(routed()).output();
        let _running = graph.start().unwrap();
        check(all(output.iter()), (0..2000).collect());
    }
}

#[test]
fn state_that_changes_on_several_workers_without_a_key_gets_a_warning() {
    alone(|| {
        let (transcript, cluster) = (Transcript::of_tracing(), start(0));
        let stage = |name| check_order::stage().name(name).workers(2).init(latest_by_key::job());
        let keyed = stage("keyed").route_by(|n: &u64| *n);
        for stage in [keyed, stage("single").workers(1), stage("split")] {
            cluster.pipeline().then(stage).start().unwrap().finish().unwrap();
        }
        until(|| transcript.text().contains("\"split\" changes its state on 2 workers"));
        assert_eq!(transcript.text().matches("route_by").count(), 1);
    });
}

#[test]
fn a_batch_goes_when_it_is_full_or_old_or_the_last() {
    let cluster = start(0);
    let graph = cluster.graph();
    let (input, sent) = graph.input::<u64>();
    let sent = sent.then(picky::stage().workers(2)).filter_map(if_odd::stage().workers(2));
    let by_count = sent.clone().batch(3, Duration::MAX).then(whole::stage()).output();
    let by_age = sent.batch(1000, BRIEF).flat_map(whole::stage()).output();
    let running = graph.start().unwrap();
    for n in (0..6).chain(8..16) {
        input.send(n).unwrap();
    }
    let failed = ErrorKind::Failed;
    assert_eq!(
        kinds(by_age.iter().take(7)),
        [Ok(1), Err(failed), Ok(5), Ok(9), Ok(11), Ok(13), Ok(15)]
    );
    assert_eq!(kinds(by_count.iter().take(3)), [Ok(vec![1]), Err(failed), Ok(vec![5, 9, 11])]);
    assert_eq!(by_count.recv_timeout(BRIEF).unwrap(), None);
    drop(input);
    assert_eq!(all(by_count.iter()), [[13, 15]]);
    running.finish().unwrap();
}

#[test]
fn a_crash_in_a_batch_costs_that_batch() {
    #[task]
    fn sum_but_seven(batch: Vec<u64>) -> u64 {
        if batch.contains(&7) { crash() } else { batch.iter().sum() }
    }
    let cluster = start(0);
    let graph = cluster.graph();
    let sums =
        graph.source(numbers::job(0, 14)).batch(4, NEVER).then(sum_but_seven::stage()).output();
    let _running = graph.start().unwrap();
    assert_eq!(kinds(sums.iter()), [Ok(6), Err(ErrorKind::WorkerDied), Ok(38), Ok(25)]);
}

#[test]
fn a_branch_that_drops_holds_nobody_back_even_while_it_is_stopped() {
    let (cluster, log) = (start(0), Log::new());
    let graph = cluster.graph();
    let (input, sent) = graph.input::<u64>();
    let flow = sent.then(same::stage());
    flow.clone().drop_oldest(5).sink(recording(log.path()).bound(2));
    let latest = flow.clone().drop_oldest(3).output();
    let main = flow.then(double::stage()).output();
    let running = graph.start().unwrap();
    let recorder = worker_of(&cluster, || stage_of(&running, "record"));
    pause(recorder.pid());
    for n in 0..3000 {
        input.send(n).unwrap();
        assert_eq!(main.recv().unwrap().unwrap(), 2 * n);
    }
    let dropped = || running.status().edges.iter().filter_map(|it| it.dropped).collect::<Vec<_>>();
    assert_eq!((dropped(), running.status().dropped), (vec![2993, 2997], 5990));
    signal(recorder.pid(), Signal::SIGCONT);
    running.finish().unwrap();
    assert_eq!(log.lines(), [0, 1, 2995, 2996, 2997, 2998, 2999]);
    assert_eq!(all(latest.iter()), [2997, 2998, 2999]);
}

#[test]
fn a_tee_gets_every_item_and_finishes_with_the_pipeline() {
    let (cluster, logs) = (start(0), [Log::new(), Log::new()]);
    let pipeline = (cluster.pipeline().tee(recording(logs[0].path())))
        .then(picky::stage().workers(2))
        .tee_or_drop(recording(logs[1].path()), 100)
        .then(double::stage())
        .start()
        .unwrap();
    assert_eq!(kinds(pipeline.map(2..6)), [Ok(4), Err(ErrorKind::Failed), Ok(8), Ok(10)]);
    assert_eq!((logs[0].lines(), logs[1].lines()), (vec![2, 3, 4, 5], vec![2, 4, 5]));
    assert!(pipeline.take_errors().is_empty());
    fails(pipeline.stage("record"), ErrorKind::Invalid, &["2 stages", "Stage::name"]);
    fails(pipeline.stage("nobody"), ErrorKind::Invalid, &["\"nobody\"", "\"picky\""]);
}

#[test]
fn finish_waits_for_the_last_item_and_returns_the_errors_of_its_jobs() {
    let (cluster, log) = (builder(0).cancel_grace(BRIEF).start().unwrap(), Log::new());
    let pipeline = (cluster.pipeline().tee(recording(Path::new("/no/such/file"))))
        .tee(recording(log.path()))
        .then(same::stage().finish(crash::job()))
        .then(double::stage().finish(hang::job().timeout(BRIEF)))
        .start()
        .unwrap();
    (0..10).for_each(|n| pipeline.send(n).unwrap());
    let error = pipeline.finish().unwrap_err();
    assert_mentions(
        format!("{error:#}"),
        &["flush", "No such file", "crash", "SIGABRT", "hang", "20ms"],
    );
    assert!(
        log.lines().into_iter().eq(0..10)
            && all(pipeline.iter()).into_iter().eq((0..20).step_by(2))
    );
}

#[test]
fn the_errors_of_a_sink_are_kept_and_counted() {
    let cluster = start(0);
    let graph = cluster.graph();
    let flow = graph.source(numbers::job(0, 10));
    flow.clone().sink(picky::stage().name("sink"));
    flow.then(picky::stage()).sink(same::stage());
    let running = graph.start().unwrap();
    running.finish().unwrap();
    let errors = running.take_errors();
    let count = |kind| {
        errors.iter().filter(|it| it.kind() == kind && it.to_string().contains("picky")).count()
    };
    assert_eq!((count(ErrorKind::Failed), count(ErrorKind::WorkerDied), errors.len()), (2, 2, 4));
    assert_eq!((stage_of(&running, "sink").failed, stage_of(&running, "same").failed), (2, 0));
    assert!(running.take_errors().is_empty());
}

#[test]
fn a_sources_errors_go_down_the_stream() {
    #[task]
    fn parsed(
        path: &Path,
    ) -> std::io::Result<impl Iterator<Item = Result<u64, std::num::ParseIntError>>> {
        let lines: Vec<_> = std::fs::read_to_string(path)?.lines().map(String::from).collect();
        Ok(lines
            .into_iter()
            .map(|line| if line == "!" { panic!("a bad line") } else { line.parse() }))
    }
    let (cluster, log) = (start(0), Log::new());
    std::fs::write(log.path(), "1\nx\n3\n!\n5\n").unwrap();
    let graph = cluster.graph();
    let [found, missing] = [log.path(), Path::new("/no/such")]
        .map(|it| graph.source(parsed::job(it)).then(double::stage()).output());
    graph.start().unwrap().finish().unwrap();
    assert_eq!(
        kinds(found.iter()),
        [Ok(2), Err(ErrorKind::Failed), Ok(6), Err(ErrorKind::Panicked)]
    );
    fails(missing.recv().unwrap(), ErrorKind::Failed, &["parsed", "No such file"]);
    assert!(missing.recv().is_none());
}

#[test]
fn a_source_that_dies_begins_again_or_goes_on_where_it_was() {
    let cluster = start(0);
    for is_resumable in [false, true] {
        let (graph, source) = (cluster.graph(), Source::new(numbers::job(0, 1000)));
        let source = if is_resumable { source.resumable() } else { source };
        let output = graph.source(source.name("feed")).then(same::stage()).output();
        let running = graph.start().unwrap();
        assert!(all(output.iter().take(10)).into_iter().eq(0..10));
        kill(&worker_of(&cluster, || stage_of(&running, "feed")));
        let rest = kinds(output.iter());
        let before = rest.iter().position(Result::is_err).unwrap_or(rest.len());
        assert!(rest[..before].iter().copied().eq((10..10 + before as u64).map(Ok)));
        if is_resumable {
            assert_eq!((before, output.state_epoch()), (990, 0));
        } else {
            let again = [Err(ErrorKind::WorkerDied)].into_iter().chain((0..1000).map(Ok));
            assert!(rest[before..].iter().copied().eq(again) && output.state_epoch() == 1);
        }
    }
}

#[test]
fn a_source_that_crashes_again_and_again_ends_its_graph() {
    #[task]
    fn doomed() -> impl Iterator<Item = u64> {
        (0..).map(|n| if n == 5 { crash() } else { n })
    }
    let cluster = start(0);
    let graph = cluster.graph();
    let output = graph.source(Source::new(doomed::job()).resumable()).output();
    let running = graph.start().unwrap();
    assert_eq!(all(output.iter().take(5)), [0, 1, 2, 3, 4]);
    fails(output.recv().unwrap(), ErrorKind::WorkerDied, &["doomed", "again and again", "SIGABRT"]);
    assert!(output.recv().is_none() && running.finish().is_err());
}

#[test]
fn a_source_refuses_the_options_of_a_stream() {
    let (cluster, job) = (start(0), || numbers::job(0, 3));
    let deadline = std::time::Instant::now() + NEVER;
    for job in [job().timeout(NEVER), job().deadline(deadline), job().retries(1)] {
        let graph = cluster.graph();
        let _output = graph.source(job).output();
        fails(graph.start(), ErrorKind::Invalid, &["numbers", "a source has no timeout"]);
    }
}

#[test]
fn a_source_runs_on_the_cpu_that_it_is_pinned_to() {
    #[task]
    fn allowed_cpus() -> impl Iterator<Item = Vec<usize>> {
        ringleader_shm::sys::allowed_cpus().into_iter()
    }
    let (cluster, cpu) = (start(0), ringleader_shm::sys::allowed_cpus().unwrap().pop().unwrap());
    let graph = cluster.graph();
    let output = graph.source(Source::new(allowed_cpus::job()).pin_worker(cpu)).output();
    let _running = graph.start().unwrap();
    assert_eq!(output.recv().unwrap().unwrap(), [cpu]);
}

#[test]
fn sources_are_stopped_whether_they_run_wait_or_hang() {
    #[task]
    fn received(items: Receiver<u64>) -> impl Iterator<Item = u64> {
        std::iter::from_fn(move || items.recv().ok())
    }
    #[task]
    fn stuck() -> impl Iterator<Item = u64> {
        [7].into_iter().chain(std::iter::repeat_with(hang))
    }
    let (cluster, log) =
        (builder(0).cancel_grace(Duration::from_secs(2)).start().unwrap(), Log::new());
    let (graph, (sender, receiver)) = (cluster.graph(), cluster.leader().channel(1).unwrap());
    graph
        .source(numbers::job(0, u64::MAX))
        .batch(100, BRIEF)
        .flat_map(whole::stage())
        .sink(recording(log.path()));
    let slow = graph.source(received::job(receiver)).merge(graph.source(stuck::job())).output();
    let running = graph.start().unwrap();
    sender.send(7).unwrap();
    assert_eq!(all(slow.iter().take(2)), [7, 7]);
    until(|| running.status().sent > 1000);
    running.stop_sources();
    running.finish().unwrap();
    assert!(log.lines().into_iter().eq(0..stage_of(&running, "numbers").finished));
    assert!(slow.recv().is_none() && running.take_errors().is_empty());
}

#[test]
fn a_shutdown_stops_the_sources_and_a_drop_ends_the_workers() {
    let (cluster, log) = (builder(0).shutdown_grace(NEVER).start().unwrap(), Log::new());
    let endless = || {
        let graph = cluster.graph();
        let flow = graph.source(numbers::job(0, u64::MAX));
        flow.clone().sink(recording(log.path()));
        drop(flow.clone().output());
        (flow.output(), graph.start().unwrap())
    };
    let (output, running) = endless();
    assert!(all(output.iter().take(500)).into_iter().eq(0..500));
    drop(running);
    fails(output.iter().last().unwrap(), ErrorKind::Closed, &["closed"]);
    until(|| cluster.status().workers.is_empty());
    assert!(log.lines().is_empty());

    let (output, _running) = endless();
    output.recv().unwrap().unwrap();
    cluster.shutdown().unwrap();
    assert_eq!(all(output.iter()), log.lines()[1..]);
}

#[test]
fn a_worker_that_is_stuck_stops_the_source_before_memory_fills() {
    #[task]
    fn blocks() -> impl Iterator<Item = Result<Buffer<u8>>> {
        (0..600).map(|n| new_buffer(MIB / 4, (n == 0).into()))
    }
    #[task(state)]
    fn gate_at(gate: PathBuf) -> PathBuf {
        gate
    }
    #[task]
    #[allow(clippy::ptr_arg, reason = "state is found by its type")]
    fn hold_first(#[state] gate: &PathBuf, block: Buffer<u8>) -> Buffer<u8> {
        (block[0] == 1).then(|| pass(gate));
        block
    }
    let (cluster, gate) = (builder(0).heap_limit(96 * MIB).start().unwrap(), Gate::new());
    let graph = cluster.graph();
    let stage = hold_first::stage().workers(2).bound(1).init(gate_at::job(gate.path()));
    let output = graph.source(blocks::job()).then(stage).output();
    let running = graph.start().unwrap();
    let held = gate.arrival();
    until(|| running.status().sent > 64);
    assert!(output.recv_timeout(10 * BRIEF).unwrap().is_none() && running.status().sent < 300);
    drop(held);
    assert_eq!(output.iter().map(|it| it.unwrap()[0]).filter(|&it| it == 0).count(), 599);
}

#[test]
fn the_status_shows_the_shape_and_where_the_items_wait() {
    #[task]
    fn gated(gate: Option<String>) -> u32 {
        gate.map_or(0, |gate| pass(gate.as_ref()))
    }
    let (cluster, gate) = (builder(0).shutdown_grace(BRIEF).start().unwrap(), Gate::new());
    let graph = cluster.graph();
    let (input, sent) = graph.input::<Option<String>>();
    sent.clone().drop_oldest(9).sink(gated::stage().name("a \"b\" <c>;\n").bound(1));
    let _output = sent.then(gated::stage().name("later")).output();
    let mermaid = "flowchart LR\n    input0([\"input 1\"])\n    stage0[\"a #34;b#34; #60;c#62;#59;#10;\"]\n    \
        stage1[\"later\"]\n    output0([\"output 1\"])\n    input0 -.-> stage0\n    input0 --> stage1\n    \
        stage1 --> output0\n";
    assert_eq!(graph.to_mermaid(), mermaid);
    let running = graph.start().unwrap();
    assert_eq!(running.status().to_mermaid(), mermaid);
    // Workers measure only the jobs that start after the first look.
    cluster.status();

    input.send(gate.path().to_str().map(String::from)).unwrap();
    (0..3).for_each(|_| input.send(None).unwrap());
    let status = running.status();
    let edges: Vec<_> = status.edges.iter().map(|it| (it.to, it.queued, it.dropped)).collect();
    assert_eq!(
        edges,
        [
            (EdgeEnd::Stage(0), 4, Some(0)),
            (EdgeEnd::Stage(1), 4, None),
            (EdgeEnd::Output(0), 0, None)
        ]
    );
    let queued = |id| cluster.status().workers.iter().find(|it| it.id == id).unwrap().queued;
    until(|| queued(status.stages[1].workers[0]) == 3);
}

#[test]
fn the_slowest_stage_is_that_of_the_last_few_seconds() {
    #[task]
    fn nap_first(naps: (u64, u64)) -> u64 {
        std::thread::sleep(Duration::from_millis(naps.0));
        naps.1
    }
    #[task]
    fn nap_second(nap: u64) {
        (nap > 0).then(|| std::thread::sleep(Duration::from_millis(nap)));
    }
    let cluster = builder(0).shutdown_grace(BRIEF).start().unwrap();
    let pipeline =
        cluster.pipeline().then(nap_first::stage()).then(nap_second::stage()).start().unwrap();
    let send = |naps| {
        pipeline.send(naps).unwrap();
        pipeline.recv().unwrap().unwrap();
        pipeline.status()
    };
    (0..300).for_each(|_| drop(send((10, 0))));
    assert_eq!(pipeline.status().slowest, Some(0));
    // Over the whole time, the first stage stays ahead for 60 of these.
    let status = (0..55)
        .map(|_| send((0, 50)))
        .find(|it| it.stages[1].recent.latency.p90 > 2 * BRIEF && it.slowest == Some(1));
    let [first, second] = status.unwrap().stages.try_into().unwrap();
    assert!(
        second.recent.busy > first.recent.busy
            && second.recent.rate > 0.0
            && second.latency.p50 < BRIEF
    );

    // One that is stuck has finished nothing that would show it.
    pipeline.send((3_600_000, 0)).unwrap();
    until(|| pipeline.status().slowest == Some(0) && pipeline.status().stages[0].recent.busy > 0.9);
}

#[test]
fn an_input_that_is_closed_before_the_start_ends_its_flow() {
    let cluster = start(0);
    let graph = cluster.graph();
    let (input, sent) = graph.input::<u64>();
    let output = sent.then(same::stage()).output();
    input.close();
    let _running = graph.start().unwrap();
    assert!(output.recv().is_none());
    assert_eq!(input.send(1).unwrap_err().kind(), ErrorKind::Closed);
}

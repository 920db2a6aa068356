//! Stages whose state outlasts their workers.

use std::path::{Path, PathBuf};
use std::time::Duration;

use ringleader::{Pipeline, Result, Stage};

use super::graphs::{all, kinds, same, worker_of};
use crate::common::*;

#[data]
struct Sum {
    total: u64,
    step: u64,
}

#[task(state, checkpoint)]
fn empty_sum() -> Sum {
    Sum { total: 0, step: 1 }
}

const CRASHES: u64 = 1001;
const FAILS: u64 = 1002;
const PANICS: u64 = 1003;
const HANGS: u64 = 1004;
const GIVES_UP: u64 = 1005;
const KILLS_ITSELF: u64 = 1006;

/// Every item changes the state before it goes wrong.
#[task]
fn add_up(#[state] sum: &mut Sum, n: u64, context: &Context) -> std::io::Result<u64> {
    sum.total += n * sum.step;
    match n {
        CRASHES => _ = crash(),
        FAILS => return Err(std::io::Error::other("it fails")),
        PANICS => panic!("it panics"),
        HANGS => _ = hang(),
        GIVES_UP => _ = until_cancelled(context),
        KILLS_ITSELF => signal(pid(), Signal::SIGKILL),
        _ => {}
    }
    Ok(sum.total)
}

#[task]
fn set_step(#[state] sum: &mut Sum, step: u64) -> u64 {
    std::mem::replace(&mut sum.step, step)
}

fn adding() -> Stage<u64, u64> {
    add_up::stage().init(empty_sum::job())
}

fn through<I, O>(pipeline: &Pipeline<I, O>, item: I) -> Result<O> {
    pipeline.send(item)?;
    pipeline.recv().unwrap()
}

fn kill_stage<I, O>(cluster: &Cluster, pipeline: &Pipeline<I, O>, at: usize) {
    kill(&worker_of(cluster, || pipeline.status().stages.remove(at)));
}

#[test]
fn the_stream_is_what_it_would_have_been_without_the_fatal_items() {
    let cluster = start(0);
    let items = [1, 2, CRASHES, 3, FAILS, PANICS, 4, KILLS_ITSELF, CRASHES, 5];
    let (died, later) = (Err(ErrorKind::WorkerDied), FAILS + PANICS + 10);
    let (failed, panicked) = (Err(ErrorKind::Failed), Err(ErrorKind::Panicked));
    let expected =
        [Ok(1), Ok(3), died, Ok(6), failed, panicked, Ok(later), died, died, Ok(later + 5)];
    for every in [1, 3, 10_000] {
        let stage = adding().checkpoint_every(every);
        let pipeline =
            cluster.pipeline().then(same::stage().workers(2)).then(stage).start().unwrap();
        assert_eq!(kinds(pipeline.map(items)), expected);
        let status = pipeline.status().stages.remove(1);
        assert_eq!((status.deaths, status.failed, pipeline.state_epoch()), (4, 5, 0));
    }
}

#[test]
fn an_item_that_is_killed_for_its_timeout_leaves_no_trace() {
    let cluster = builder(0).cancel_grace(BRIEF).start().unwrap();
    let stage = adding().checkpoint_every(100).timeout(Duration::from_millis(500));
    let pipeline = cluster.pipeline().then(stage).start().unwrap();
    assert_eq!(kinds(pipeline.map([1, HANGS, 2])), [Ok(1), Err(ErrorKind::TimedOut), Ok(3)]);
    assert_eq!(pipeline.status().stages[0].deaths, 1);
}

#[test]
fn an_item_that_gives_up_in_time_is_not_replayed() {
    let cluster = start(0);
    let pipeline = cluster
        .pipeline()
        .then(adding().checkpoint_every(100).timeout(Duration::from_millis(300)))
        .start()
        .unwrap();
    fails(through(&pipeline, GIVES_UP), ErrorKind::TimedOut, &["add_up"]);
    assert_eq!(through(&pipeline, 1).unwrap(), GIVES_UP + 1);
    kill_stage(&cluster, &pipeline, 0);
    assert_eq!(through(&pipeline, 1).unwrap(), GIVES_UP + 2);
}

#[test]
fn kills_from_outside_cost_nothing() {
    #[task]
    fn fold_in(#[state] sum: &mut Sum, n: u64) -> u64 {
        sum.total = sum.total.wrapping_mul(31).wrapping_add(n);
        sum.total
    }
    let cluster = start(0);
    let routed = adding().workers(2).route_by(|n: &u64| n % 7).checkpoint_every(50);
    let pipeline = cluster
        .pipeline()
        .then(routed)
        .then(fold_in::stage().init(empty_sum::job()).checkpoint_every(10_000));
    let pipeline = pipeline.start().unwrap();
    let items = || (0..3000).map(|n| 2000 + n % 100);
    let mut results = Vec::new();
    for result in pipeline.map(items()) {
        results.push(result.unwrap());
        if results.len() % 150 == 0 && results.len() < 2900 {
            kill_stage(&cluster, &pipeline, results.len() / 150 % 2);
        }
    }
    let routed = adding().workers(2).route_by(|n: &u64| n % 7);
    assert!(
        results
            == all(cluster
                .pipeline()
                .then(routed)
                .then(fold_in::stage().init(empty_sum::job()))
                .start()
                .unwrap()
                .map(items()))
    );
}

#[test]
fn an_applied_job_holds_for_replacements() {
    let cluster = start(0);
    for (stage, kept) in
        [(adding(), 0), (adding().checkpoint_every(2), 31), (adding().checkpoint_every(99), 31)]
    {
        let pipeline = cluster.pipeline().then(stage.name("sum")).start().unwrap();
        let sum = pipeline.stage("sum").unwrap();
        assert_eq!(through(&pipeline, 1).unwrap(), 1);
        assert_eq!(sum.apply(set_step::job(10)).unwrap(), [1]);
        assert_eq!([1, 2].map(|n| through(&pipeline, n).unwrap()), [11, 31]);
        kill_stage(&cluster, &pipeline, 0);
        assert_eq!(through(&pipeline, 1).unwrap(), kept + 10);
        kill_stage(&cluster, &pipeline, 0);
        assert_eq!(sum.apply(set_step::job(100)).unwrap(), [10]);
        fails(sum.apply(crash::job()), ErrorKind::WorkerDied, &["crash", "SIGABRT"]);
        assert_eq!(through(&pipeline, 1).unwrap(), if kept > 0 { 141 } else { 100 });
        pipeline.finish().unwrap();
        fails(sum.apply(set_step::job(0)), ErrorKind::Closed, &["last item"]);
    }
}

#[test]
fn a_job_is_applied_on_every_worker_though_they_wait_for_room() {
    let cluster = builder(0).cancel_grace(BRIEF).start().unwrap();
    let graph = cluster.graph();
    let flow = graph.source(super::graphs::numbers::job(2000, u64::MAX));
    let _unread = flow.then(adding().workers(3).route_by(|n: &u64| *n)).output();
    let running = graph.start().unwrap();
    until(|| running.status().finished > 0);
    let stage = running.stage("add_up").unwrap();
    assert_eq!(stage.apply(set_step::job(0)).unwrap(), [1; 3]);
    fails(stage.apply(hang::job().timeout(BRIEF)), ErrorKind::TimedOut, &["hang"]);
    assert_eq!(stage.apply(set_step::job(5)).unwrap(), [0; 3]);
    fails(running.stage("numbers").unwrap().apply(pid::job()), ErrorKind::Invalid, &["source"]);
}

#[test]
fn a_restart_without_a_checkpoint_shows_in_later_stages_and_in_the_results() {
    #[task]
    fn with_epoch(total: u64, context: &Context) -> (u64, u64) {
        (total, context.state_epoch())
    }
    let cluster = start(0);
    let pipeline =
        cluster.pipeline().then(adding()).then(same::stage()).then(with_epoch::stage().workers(2));
    let pipeline = pipeline.start().unwrap();
    let next = || (through(&pipeline, 1).unwrap(), pipeline.state_epoch());
    assert_eq!(next(), ((1, 0), 0));
    kill_stage(&cluster, &pipeline, 1);
    assert_eq!(next(), ((2, 0), 0));
    kill_stage(&cluster, &pipeline, 0);
    assert_eq!([next(), next()], [((1, 1), 1), ((2, 1), 1)]);
    (1..3).for_each(|at| kill_stage(&cluster, &pipeline, at));
    assert_eq!([next(), next()], [((3, 1), 1), ((4, 1), 1)]);
    let [loss] = pipeline.take_errors().try_into().unwrap();
    assert_mentions(&loss, &["\"add_up\"", "without its state", "SIGKILL"]);
}

#[test]
fn a_replay_that_goes_wrong_ends_the_pipeline() {
    /// It works only the first time for each file.
    #[task]
    fn once(#[state] _sum: &mut Sum, (file, crashes): (PathBuf, bool)) -> std::io::Result<()> {
        std::fs::remove_file(file).inspect_err(|_| _ = crashes.then(crash))
    }
    let cluster = start(0);
    for (crashes, kind, cause) in
        [(true, ErrorKind::WorkerDied, "SIGABRT"), (false, ErrorKind::Failed, "No such file")]
    {
        let (log, stage) = (Log::new(), once::stage().init(empty_sum::job()).checkpoint_every(100));
        let pipeline = cluster.pipeline().then(stage).start().unwrap();
        through(&pipeline, (log.path().into(), crashes)).unwrap();
        kill_stage(&cluster, &pipeline, 0);
        let outcome = through(&pipeline, (PathBuf::new(), false));
        fails(pipeline.finish(), kind, &["replay"]);
        fails(outcome, kind, &["once", "replay", cause]);
    }
}

#[test]
fn a_worker_that_always_dies_while_it_saves_its_state_ends_the_pipeline() {
    struct Fatal(bool);
    impl serde::Serialize for Fatal {
        fn serialize<S: serde::Serializer>(&self, _: S) -> std::result::Result<S::Ok, S::Error> {
            self.0.then(crash);
            signal(pid(), Signal::SIGKILL);
            unreachable!()
        }
    }
    impl<'a> serde::Deserialize<'a> for Fatal {
        fn deserialize<D: serde::Deserializer<'a>>(from: D) -> std::result::Result<Self, D::Error> {
            bool::deserialize(from).map(Self)
        }
    }
    #[task(state, checkpoint)]
    fn fatal(crashes: bool) -> ringleader::Serde<Fatal> {
        ringleader::Serde::new(Fatal(crashes))
    }
    let cluster = start(0);
    for (crashes, cause) in [(true, "SIGABRT"), (false, "SIGKILL")] {
        let stage = same::stage().init(fatal::job(crashes)).checkpoint_every(100);
        let outcome = cluster.pipeline().then(stage).start().and_then(|it| through(&it, 1));
        fails(outcome, ErrorKind::WorkerDied, &["cannot save its state", cause]);
    }
}

#[test]
fn an_item_times_out_after_a_job_with_a_longer_timeout() {
    let cluster = builder(0).cancel_grace(BRIEF).start().unwrap();
    let stage = adding().timeout(Duration::from_millis(50));
    let pipeline = cluster.pipeline().then(stage).start().unwrap();
    let job = set_step::job(2).timeout(Duration::from_secs(3600));
    pipeline.stage("add_up").unwrap().apply(job).unwrap();
    fails(through(&pipeline, HANGS), ErrorKind::TimedOut, &["add_up"]);
}

#[test]
fn a_replay_has_the_buffers_as_they_came_and_repeats_outside_effects() {
    #[task]
    fn absorb(
        #[state] sum: &mut Sum,
        (mut buffer, log): (BufferMut<u64>, PathBuf),
    ) -> BufferMut<u64> {
        append(&log, buffer[0]);
        sum.total += buffer[0];
        buffer[0] = sum.total;
        buffer
    }
    let (cluster, log) = (start(0), Log::new());
    let pipeline = cluster
        .pipeline()
        .then(absorb::stage().init(empty_sum::job()).checkpoint_every(9))
        .start()
        .unwrap();
    let next = |n| {
        through(&pipeline, (BufferMut::from_slice(&[n]).unwrap(), log.path().into())).unwrap()[0]
    };
    assert_eq!([next(1), next(2)], [1, 3]);
    for total in [7, 11] {
        kill_stage(&cluster, &pipeline, 0);
        assert_eq!(next(4), total);
    }
    // A checkpoint follows each replay.
    assert_eq!(log.lines(), [1, 2, 1, 2, 4, 4, 4]);
}

#[test]
fn the_memory_for_a_replay_is_bounded() {
    #[task]
    fn weigh(#[state] sum: &mut Sum, block: Buffer<u8>) -> u64 {
        sum.total += block.len() as u64;
        sum.total
    }
    alone(|| {
        let cluster = local(0).start().unwrap();
        let stage = weigh::stage().init(empty_sum::job()).checkpoint_every(u64::MAX);
        let (pipeline, mut most_held) = (cluster.pipeline().then(stage).start().unwrap(), 0);
        for n in 1..=300 {
            assert_eq!(through(&pipeline, new_buffer(MIB, 0).unwrap()).unwrap(), (n * MIB) as u64);
            most_held = most_held.max(held().unwrap());
            (n % 100 == 0).then(|| kill_stage(&cluster, &pipeline, 0));
        }
        assert!((60 * MIB..70 * MIB).contains(&most_held), "{} MiB", most_held / MIB);
    });
}

#[test]
fn the_first_checkpoint_holds_what_the_init_job_has_made() {
    #[task(state, checkpoint)]
    fn sum_from_file(log: &Path) -> Sum {
        Sum { total: 1000 * append(log, 0) as u64, step: 1 }
    }
    let (cluster, log) = (start(0), Log::new());
    let stage = add_up::stage().init(sum_from_file::job(log.path())).checkpoint_every(100);
    let pipeline = cluster.pipeline().then(stage).start().unwrap();
    assert_eq!(
        kinds(pipeline.map([1, CRASHES, 1])),
        [Ok(1001), Err(ErrorKind::WorkerDied), Ok(1002)]
    );
}

#[test]
fn state_that_cannot_be_saved_ends_the_pipeline() {
    #[task(state, checkpoint)]
    fn scratch() -> Result<BufferMut<u8>> {
        BufferMut::zeroed(1)
    }
    let cluster = start(0);
    let started =
        cluster.pipeline().then(same::stage().init(scratch::job()).checkpoint_every(1)).start();
    fails(
        started.and_then(|it| through(&it, 1)),
        ErrorKind::Invalid,
        &["cannot save its state", "`BufferMut`"],
    );
}

#[test]
fn a_stage_that_is_recycled_keeps_its_checkpointed_state() {
    let cluster = builder(0).recycle_after(3).start().unwrap();
    let pipeline =
        cluster.pipeline().then(adding().checkpoint_every(100).allow_recycling()).start().unwrap();
    let first = pipeline.status().stages.remove(0).workers;
    assert!(all(pipeline.map([1; 20])).into_iter().eq(1..=20));
    assert!(pipeline.status().stages[0].workers != first && pipeline.state_epoch() == 0);
}

#[test]
fn joins_batches_and_fan_outs_are_replayed_as_they_were_called() {
    #[task]
    fn below(n: u64) -> Vec<u64> {
        (0..n).collect()
    }
    /// The state depends on how the items were grouped.
    #[task]
    fn fold(#[state] sum: &mut Sum, parts: Vec<u64>) -> Vec<u64> {
        sum.total = sum.total * 10 + parts.len() as u64;
        vec![sum.total; 2]
    }
    let (cluster, folding) =
        (start(0), || fold::stage().init(empty_sum::job()).checkpoint_every(100));
    let pipeline = cluster.pipeline().flat_map(below::stage()).join(folding()).start().unwrap();
    assert_eq!([3, 0, 2].map(|n| through(&pipeline, n).unwrap()[0]), [3, 30, 302]);
    kill_stage(&cluster, &pipeline, 1);
    assert_eq!(through(&pipeline, 1).unwrap()[0], 3021);

    let graph = cluster.graph();
    let (input, sent) = graph.input::<u64>();
    let output = sent.batch(3, BRIEF).flat_map(folding()).output();
    let running = graph.start().unwrap();
    let mut latest = 0;
    for kills in [false, false, true, true] {
        kills.then(|| kill(&worker_of(&cluster, || running.status().stages.remove(0))));
        input.send(0).unwrap();
        latest = latest * 10 + 1;
        assert_eq!(all(output.iter().take(2)), [latest; 2]);
    }
}

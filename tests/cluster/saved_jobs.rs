//! Failed jobs in files, and their replay.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use ringleader::{ClusterBuilder, replay};

use crate::actors::CounterActor;
use crate::common::*;

fn saving(builder: ClusterBuilder) -> (Cluster, Worker, tempfile::TempDir) {
    let folder = tempfile::tempdir().unwrap();
    let builder = builder.cancel_grace(BRIEF).save_failed_jobs(folder.path().join("failed/jobs"));
    let (cluster, worker) = with_worker(builder);
    (cluster, worker, folder)
}

fn files_in(folder: &tempfile::TempDir) -> Vec<PathBuf> {
    let files = fs::read_dir(folder.path().join("failed/jobs")).unwrap();
    files.map(|it| it.unwrap().path()).collect()
}

#[task(state)]
fn set_base(base: u32) -> u32 {
    base
}

#[task(state)]
fn set_factor(factor: u8) -> u8 {
    factor
}

/// In a worker it goes wrong as `how` says. In the leader it logs all that it has been given.
#[task]
fn faulty(
    (how, leader): (String, u32),
    (words, more): (Buffer<u64>, Vec<u64>),
    log: &Path,
    #[state] base: &u32,
    #[state] factor: &u8,
) -> u64 {
    match &*how {
        _ if std::process::id() == leader => {}
        "crash" => _ = crash(),
        "hang" => _ = hang(),
        _ => panic!("as it was told"),
    }
    let sum = words.iter().chain(&more).sum::<u64>();
    append(log, u64::from(*base) + u64::from(*factor) * sum) as u64
}

#[test]
fn a_crash_a_panic_and_a_timeout_are_saved_whole_and_replayed() {
    let (cluster, _, folder) = saving(builder(1).init(set_base::job(7)));
    cluster.broadcast_and_replay(set_factor::job(2))[0].as_ref().unwrap();
    let (log, pool) = (Log::new(), cluster.pool());
    let job = |how: &str| {
        let data = (Buffer::from_slice(&[1; 100_000]).unwrap(), vec![3; 1000]);
        faulty::job((how.into(), std::process::id()), data, log.path())
    };
    let worker = || {
        pool.call(pid::job()).unwrap();
        cluster.workers()[0].clone()
    };
    let errors = [
        fails(pool.call(job("crash").retries(2)), ErrorKind::WorkerDied, &["SIGABRT"]),
        fails(worker().call(job("crash")), ErrorKind::WorkerDied, &["SIGABRT"]),
        fails(worker().spawn(job("panic")).wait(), ErrorKind::Panicked, &["as it was told"]),
        fails(pool.map([job("hang").timeout(BRIEF)]).next().unwrap(), ErrorKind::TimedOut, &[]),
        fails(futures::executor::block_on(pool.call_async(job("panic"))), ErrorKind::Panicked, &[]),
    ];
    for error in &errors {
        let file = error.saved_job().unwrap();
        assert_mentions(error, &[file.to_str().unwrap(), "-faulty.job"]);
        assert_eq!(fs::metadata(file).unwrap().permissions().mode() & 0o777, 0o600);
        replay(file).unwrap();
    }
    assert_eq!(log.lines(), [206_007; 5]);

    fails(pool.keep(job("panic")).unwrap().fetch(), ErrorKind::Panicked, &["is saved in"]);
    assert_eq!(files_in(&folder).len(), 6);
}

/// The same for a stage: 1 crashes, 2 panics, 3 hangs, and 4 returns when it is out of time.
#[task]
fn faulty_item(
    (how, leader, log): (u32, u32, PathBuf),
    context: &Context,
    #[state] base: &u32,
    #[state] factor: &u8,
) -> u32 {
    match how {
        _ if std::process::id() == leader => {
            _ = append(&log, (base + u32::from(*factor) * how).into())
        }
        1 => _ = crash(),
        2 => panic!("as it was told"),
        3 => _ = hang(),
        4 => _ = until_cancelled(context),
        _ => {}
    }
    how
}

#[test]
fn an_item_that_fails_in_a_stage_is_saved_with_the_jobs_that_set_the_stage_up() {
    use ErrorKind::{Panicked, TimedOut, WorkerDied};
    let (cluster, _, folder) =
        saving(builder(1).init(set_factor::job(1)).env("RUST_BACKTRACE", "0"));
    let log = Log::new();
    let kinds_of = |items: &[u32], timeout| -> Vec<_> {
        let stage = faulty_item::stage().init(set_base::job(100)).timeout(timeout);
        let pipeline = cluster.pipeline().then(stage).then(ringleader::stage(|it: u32| it));
        let pipeline = pipeline.start().unwrap();
        pipeline.stage("faulty_item").unwrap().apply(set_factor::job(10)).unwrap();
        let items = items.iter().map(|&how| (how, std::process::id(), log.path().to_owned()));
        let replayed = |error: Error| replay(error.saved_job().unwrap()).map(|()| error.kind());
        pipeline.map(items).map(|it| it.map_err(|it| replayed(it).unwrap())).collect()
    };
    assert_eq!(kinds_of(&[0, 1, 2, 5], NEVER), [Ok(0), Err(WorkerDied), Err(Panicked), Ok(5)]);
    assert_eq!(kinds_of(&[3, 4], BRIEF), [Err(TimedOut); 2]);
    assert_eq!(log.lines(), [110, 120, 130, 140]);
    assert_eq!(files_in(&folder).len(), 4);
}

#[test]
fn a_sinks_batch_is_saved_whole_and_an_item_with_a_mutable_buffer_is_not() {
    #[task]
    fn record(batch: Vec<u32>) {
        assert_ne!(batch, [1, 2, 3]);
        _ = (batch[0] == 4).then(crash);
    }
    let (cluster, _, _folder) = saving(builder(1));
    let graph = cluster.graph();
    let (numbers, flow) = graph.input::<u32>();
    flow.batch(3, NEVER).sink(record::stage());
    let (buffers, flow) = graph.input::<BufferMut<u8>>();
    let output = flow.then(ringleader::stage(|_: BufferMut<u8>| crash())).output();
    let graph = graph.start().unwrap();
    (1..10).for_each(|it| numbers.send(it).unwrap());
    buffers.send(BufferMut::zeroed(9).unwrap()).unwrap();
    fails(output.iter().next().unwrap(), ErrorKind::WorkerDied, &["not saved", "changed in place"]);
    graph.finish().unwrap();
    let [panic, death] = graph.take_errors().try_into().unwrap();
    fails(replay(panic.saved_job().unwrap()), ErrorKind::Panicked, &["left: [1, 2, 3]"]);
    assert!(death.kind() == ErrorKind::WorkerDied && death.saved_job().unwrap().is_file());
}

#[test]
fn a_full_disk_harms_no_job_and_leaves_no_file() {
    in_container(|| {
        let disk = tempfile::tempdir().unwrap().keep();
        shell(&format!("mount -t tmpfs -o size=64k none {disk:?}"));
        let (cluster, worker) = with_worker(local(1).save_failed_jobs(&disk));
        let failure = |len| worker.call(ringleader::job(vec![1_u8; len], |_| -> u8 { panic!() }));
        fails(failure(MIB), ErrorKind::Panicked, &["not saved", "No space left"]);
        assert_eq!(fs::read_dir(&disk).unwrap().count(), 0);
        assert!(failure(100).unwrap_err().saved_job().is_some());
        drop(cluster);
        shell(&format!("umount {disk:?}; rmdir {disk:?}"));
    });
}

#[test]
fn what_has_not_run_or_has_only_failed_is_not_saved() {
    let (_cluster, worker, folder) = saving(builder(1));
    let refusal = ringleader::try_job((), |()| "x".parse::<u8>());
    assert!(fails(worker.call(refusal), ErrorKind::Failed, &[]).saved_job().is_none());
    let running = started(|it| worker.spawn(it), hang::job());
    let queued = worker.spawn(add::job(1, 2));
    kill(&worker);
    assert!(fails(queued.wait(), ErrorKind::WorkerDied, &[]).saved_job().is_none());
    let death = running.wait().unwrap_err();
    assert_eq!(files_in(&folder), [death.saved_job().unwrap()]);
}

#[test]
fn the_error_says_why_a_job_is_not_saved() {
    let (cluster, worker, folder) = saving(builder(1).saved_jobs_limit(100_000));
    let unsaved = |result: ringleader::Result<u64>, why| {
        assert!(fails(result, ErrorKind::Panicked, &["not saved", why]).saved_job().is_none());
    };
    let (sender, _receiver) = cluster.leader().channel::<u8>(1).unwrap();
    unsaved(worker.call(ringleader::job(sender, |_| panic!())), "channel");
    let buffer = BufferMut::<u8>::zeroed(9).unwrap();
    unsaved(worker.call(ringleader::job(buffer, |_| panic!())), "changed in place");
    unsaved(worker.create(CounterActor::new(1)).unwrap().take(1).call(), "actor");
    let large = || worker.call(ringleader::job(vec![0_u8; 60_000], |_| panic!()));
    let file = large().unwrap_err().saved_job().unwrap().to_owned();
    unsaved(large(), "limit of 100000");
    fails(replay(&file), ErrorKind::Panicked, &["explicit panic"]);

    fs::remove_dir_all(folder.path().join("failed")).unwrap();
    fs::write(folder.path().join("failed"), "in the way").unwrap();
    unsaved(large(), "Not a directory");
    let blocked = builder(1).save_failed_jobs(folder.path().join("failed/jobs"));
    fails(blocked.start(), ErrorKind::Invalid, &["cannot save jobs in"]);
}

#[test]
fn a_shutdown_waits_for_a_job_to_be_saved() {
    let (cluster, worker, folder) = saving(builder(1));
    worker.cast(ringleader::job(vec![0_u8; 8 * MIB], |it| assert!(it.is_empty()))).unwrap();
    cluster.shutdown().unwrap();
    assert!(matches!(&files_in(&folder)[..], [file] if file.extension().unwrap() == "job"));
}

#[test]
fn thousands_of_failures_all_end_and_fill_no_more_than_the_limit() {
    let (cluster, _, folder) = saving(builder(2).env("RUST_BACKTRACE", "0").on_output(|_| {}));
    let results = cluster
        .pool()
        .map((0..3000).map(|n| ringleader::job(n, |n: u32| assert!(n.is_multiple_of(2)))));
    let errors: Vec<_> = results.filter_map(Result::err).collect();
    let saved = errors.iter().filter(|it| it.saved_job().is_some()).count();
    assert!(
        errors.len() == 1500 && (1..=1000).contains(&saved) && files_in(&folder).len() == saved
    );
}

type Bytes = Buffer<u8>;

#[task(name = "golden sum")]
fn golden(words: Bytes, expected: u16) {
    assert_eq!(words.iter().map(|&it| u16::from(it)).sum::<u16>(), expected);
}

/// Format 1, with the job `golden([1, 2, 3], expected)`.
fn golden_file(signature: &str, expected: u8) -> Vec<u8> {
    let field = |bytes: &[u8]| [&(bytes.len() as u64).to_le_bytes(), bytes].concat();
    let one = 1_u64.to_le_bytes().to_vec();
    let pieces = [
        b"ringleader job\x01\0".to_vec(),
        field(b"0.8, little-endian, 64-bit pointers, aligned to 8"),
        field(b"an error"),
        one.clone(),
        field(b"golden sum"),
        0xb8b2_7f90_3c8f_069f_u64.to_le_bytes().to_vec(),
        field(signature.as_bytes()),
        field(&[0, 0, 0, 0, expected, 0, 0, 0]),
        one,
        field(&[1, 2, 3]),
    ];
    pieces.concat()
}

const SIGNATURE: &str = "(Bytes, u16) -> ()";

#[test]
fn format_1_opens_and_a_damaged_or_foreign_file_is_refused() {
    let (_cluster, worker, folder) = saving(builder(1));
    let replay_of = |bytes: &[u8]| {
        fs::write(folder.path().join("copy"), bytes).unwrap();
        replay(folder.path().join("copy"))
    };
    let error = worker.call(golden::job(Buffer::from_slice(&[1, 2, 3]).unwrap(), 7)).unwrap_err();
    let (written, whole) =
        (fs::read(error.saved_job().unwrap()).unwrap(), golden_file(SIGNATURE, 7));
    let after_error = whole.windows(8).position(|it| it == b"an error").unwrap() + 8;
    assert!(written.ends_with(&whole[after_error..]), "{}", written.escape_ascii());
    fails(replay_of(&whole), ErrorKind::Panicked, &["left: 6"]);
    replay_of(&golden_file(SIGNATURE, 6)).unwrap();

    for len in 0..whole.len() {
        let why = if len < 14 { "not a saved job" } else { "cut short" };
        fails(replay_of(&whole[..len]), ErrorKind::Invalid, &["cannot replay", why]);
    }
    fails(replay_of(&[&whole[..], b"\n"].concat()), ErrorKind::Invalid, &["damaged"]);
    fails(replay_of(&golden_file("(u8)", 6)), ErrorKind::Refused, &["golden sum", "was `(u8)`"]);
    fails(replay_of(b"ringleader job\x02\0"), ErrorKind::Refused, &["format 2"]);
    fails(replay(folder.path()), ErrorKind::Invalid, &["not a file"]);
}

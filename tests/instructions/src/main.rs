//! Counts the instructions of a call under callgrind, and fails if they are not as recorded here.
//!
//! Only one side runs under callgrind at a time. The other is then so much faster that nothing waits
//! for it, so the least of many batches is exact.

use std::hint::black_box;
use std::path::Path;
use std::process::{Command, ExitCode};
use std::time::Duration;

use ringleader::{Cluster, ClusterBuilder, WaitPolicy, task};
use ringleader_shm::sys::allowed_cpus;

const BATCHES: usize = 200;
const BATCH: u64 = 16;
const IN_FLIGHT: usize = 256;
const HOUR: Duration = Duration::from_secs(3600);
/// Room for other versions of the compiler.
const MARGIN: f64 = 0.15;

/// Instructions for each call, on x86-64.
const RECORDED: [(Side, Load, u64); 5] = [
    (Side::Leader, Load::Alone, 634),
    (Side::Worker, Load::Alone, 511),
    (Side::Leader, Load::Stream, 980),
    (Side::Leader, Load::PoolWithTimeout, 886),
    (Side::Worker, Load::PoolWithTimeout, 527),
];

#[derive(Debug, Clone, Copy)]
enum Side {
    Leader,
    Worker,
}

#[derive(Debug, Clone, Copy)]
enum Load {
    Alone,
    Stream,
    PoolWithTimeout,
}

#[task]
fn add(a: u64, b: u64) -> u64 {
    if a == 0 {
        begin_batch();
    }
    a + b
}

/// Callgrind starts a new count here.
#[inline(never)]
fn begin_batch() {
    black_box(());
}

fn run(load: Load, builder: ClusterBuilder) {
    // A busy machine may put both sides on one CPU. Each would then count a time slice of spinning.
    let [ours, theirs] = *allowed_cpus().unwrap().first_chunk().expect("two CPUs are needed");
    let cluster =
        builder.workers(1).pin_workers([theirs]).wait_policy(WaitPolicy::Spin).start().unwrap();
    ringleader::pin_current_thread(ours).unwrap();
    let (worker, pool) = (&cluster.workers()[0], cluster.pool());
    let depth = if let Load::Stream = load { IN_FLIGHT } else { 0 };
    let mut pending: Vec<_> = (0..depth).map(|_| worker.spawn(add::job(1, 2))).collect();
    let mut oldest = (0..depth).cycle();
    for _ in 0..BATCHES {
        begin_batch();
        for n in 0..BATCH {
            let job = add::job(n, 2);
            let sum = match oldest.next() {
                None if matches!(load, Load::PoolWithTimeout) => {
                    pool.call(job.timeout(HOUR).retries(1))
                }
                None => worker.call(job),
                Some(at) => std::mem::replace(&mut pending[at], worker.spawn(job)).wait(),
            };
            black_box(sum.unwrap());
        }
    }
}

fn count(row: usize, file: &Path) -> u64 {
    let mut arguments =
        ["-q", "--tool=callgrind", "--combine-dumps=yes", "--dump-before=*::begin_batch"]
            .map(String::from)
            .to_vec();
    arguments.push(format!("--callgrind-out-file={}", file.display()));
    arguments.push(std::env::current_exe().unwrap().display().to_string());
    match RECORDED[row] {
        // On a thread of its own, so that the next row does not inherit one CPU.
        (Side::Worker, load, _) => {
            let count = move || run(load, Cluster::builder().program("valgrind").args(arguments));
            std::thread::spawn(count).join().unwrap();
        }
        (Side::Leader, ..) => {
            let status = Command::new("valgrind").args(arguments).arg(row.to_string()).status();
            assert!(status.expect("valgrind 3.20 or later is needed").success());
        }
    }
    let dumps = std::fs::read_to_string(file).unwrap();
    std::fs::remove_file(file).unwrap();
    let totals = dumps.lines().filter_map(|line| line.strip_prefix("totals: "));
    // The first is the start, and the last the end.
    let batches: Vec<u64> =
        totals.skip(1).take(BATCHES - 1).map(|it| it.parse().unwrap()).collect();
    assert_eq!(batches.len(), BATCHES - 1);
    batches.into_iter().min().unwrap() / BATCH
}

fn main() -> ExitCode {
    ringleader::init();
    if let Some(row) = std::env::args().nth(1) {
        run(RECORDED[row.parse::<usize>().unwrap()].1, Cluster::builder());
        return ExitCode::SUCCESS;
    }
    let file = std::env::current_exe().unwrap().with_extension("callgrind");
    let mut code = ExitCode::SUCCESS;
    for (row, (side, load, recorded)) in RECORDED.into_iter().enumerate() {
        let counted = count(row, &file);
        println!("{side:?}, {load:?}: {counted} instructions a call; {recorded} are recorded");
        if cfg!(target_arch = "x86_64") && (counted as f64 / recorded as f64 - 1.0).abs() > MARGIN {
            code = ExitCode::FAILURE;
        }
    }
    code
}

//! Ringleader, with its default settings.

use std::collections::VecDeque;
use std::hint::black_box;
use std::time::{Duration, Instant};

use ringleader::{Buffer, BufferMut, Cluster, ErrorKind, Worker, task};
use rustix::process::{Pid, Signal, kill_process};

use crate::measure::{self, Sample};
use crate::{processes, rpc};

#[task]
pub fn add(a: u64, b: u64) -> u64 {
    a + b
}

#[task]
pub fn length(buffer: Buffer<u8>) -> usize {
    buffer.len()
}

#[task]
fn touch(bytes: &[u8]) -> u64 {
    measure::touch(bytes)
}

#[task]
pub fn work(rounds: u64) -> u64 {
    processes::work(rounds)
}

#[task]
fn refuse() -> Result<u64, std::num::ParseIntError> {
    "x".parse()
}

const MINUTE: Duration = Duration::from_secs(60);

pub fn start(workers: usize) -> (Cluster, Worker) {
    let cluster = Cluster::builder().workers(workers).start().unwrap();
    let worker = cluster.workers()[0].clone();
    (cluster, worker)
}

#[inline]
pub fn call_add(worker: &Worker) {
    assert_eq!(worker.call(add::job(1, 2)).unwrap(), 3);
}

pub fn call(idle_workers: usize) -> Sample {
    let (_cluster, worker) = start(1 + idle_workers);
    measure::latency(|| call_add(&worker))
}

pub fn pool_call() -> Sample {
    let (cluster, _) = start(1);
    let pool = cluster.pool();
    measure::latency(|| assert_eq!(pool.call(add::job(1, 2)).unwrap(), 3))
}

pub fn guarded_pool_call() -> Sample {
    let (cluster, _) = start(1);
    let pool = cluster.pool();
    measure::latency(|| {
        assert_eq!(pool.call(add::job(1, 2).timeout(MINUTE).retries(1)).unwrap(), 3)
    })
}

/// With backtraces off, whatever the environment says.
pub fn failing_call() -> Sample {
    let cluster = Cluster::builder().workers(1).env("RUST_LIB_BACKTRACE", "0").start().unwrap();
    let worker = cluster.workers().remove(0);
    measure::latency(|| {
        assert_eq!(worker.call(refuse::job()).unwrap_err().kind(), ErrorKind::Failed)
    })
}

pub fn keep_and_fetch() -> Sample {
    let (_cluster, worker) = start(1);
    measure::latency(|| assert_eq!(worker.keep(add::job(1, 2)).unwrap().fetch().unwrap(), 3))
}

pub fn pipelined(window: usize) -> Sample {
    let (_cluster, worker) = start(1);
    in_flight(&worker, window)
}

pub fn in_flight(worker: &Worker, window: usize) -> Sample {
    const BATCH: u64 = 1000;
    let mut pending: VecDeque<_> = (1..window).map(|_| worker.spawn(add::job(1, 2))).collect();
    measure::throughput(BATCH, || {
        for _ in 0..BATCH {
            pending.push_back(worker.spawn(add::job(1, 2)));
            assert_eq!(pending.pop_front().unwrap().wait().unwrap(), 3);
        }
    })
}

pub fn buffer(len: usize) -> Sample {
    let (_cluster, worker) = start(1);
    let buffer = BufferMut::<u8>::for_overwrite(len).unwrap().freeze();
    measure::latency(|| assert_eq!(worker.call(length::job(buffer.clone())).unwrap(), len))
}

pub fn bytes(len: usize) -> Sample {
    let (_cluster, worker) = start(1);
    let bytes = vec![1; len];
    measure::latency(|| assert_eq!(worker.call(touch::job(&bytes)).unwrap(), len as u64 / 64))
}

pub fn two_together() -> Sample {
    let (cluster, first) = start(2);
    let second = cluster.workers()[1].clone();
    measure::latency(|| {
        let both = [first.spawn(add::job(1, 2)), second.spawn(add::job(1, 2))];
        both.into_iter().for_each(|pending| assert_eq!(pending.wait().unwrap(), 3));
    })
}

pub fn arrivals(rate: u32) -> Sample {
    let (_cluster, worker) = start(1);
    measure::arrivals(rate, worker.pid(), || call_add(&worker))
}

pub fn first_result() -> Sample {
    measure::durations(|| {
        let began = Instant::now();
        let (_cluster, worker) = start(1);
        call_add(&worker);
        began.elapsed()
    })
}

#[task]
fn hoard(bytes: usize) {
    black_box(vec![1_u8; bytes].leak());
}

/// The worker has `bytes` of private memory.
pub fn kill(bytes: usize) -> Sample {
    measure::some_durations(if bytes == 0 { 30 } else { 3 }, || {
        let (_cluster, worker) = start(1);
        worker.call(hoard::job(bytes)).unwrap();
        let pending = worker.spawn(work::job(u64::MAX));
        processes::settle();
        let began = Instant::now();
        kill_process(Pid::from_raw(worker.pid() as i32).unwrap(), Signal::KILL).unwrap();
        assert_eq!(pending.wait().unwrap_err().kind(), ErrorKind::WorkerDied);
        began.elapsed()
    })
}

#[task]
fn mark(mut buffer: BufferMut<u8>) -> BufferMut<u8> {
    buffer[0] ^= 1;
    buffer
}

fn start_guarded(is_guarded: bool) -> (Cluster, Worker) {
    let builder = Cluster::builder().workers(1);
    let cluster = if is_guarded { builder.guard_memory() } else { builder }.start().unwrap();
    let worker = cluster.workers()[0].clone();
    (cluster, worker)
}

pub fn call_with_guarded_memory() -> Sample {
    let (_cluster, worker) = start_guarded(true);
    measure::latency(|| call_add(&worker))
}

pub fn lent_buffer(is_guarded: bool) -> Sample {
    let (_cluster, worker) = start_guarded(is_guarded);
    let mut buffer = BufferMut::zeroed(1 << 20).ok();
    measure::latency(|| buffer = buffer.take().map(|it| worker.call(mark::job(it)).unwrap()))
}

#[task(state)]
fn load_slowly() {
    std::thread::sleep(Duration::from_millis(300));
}

#[task]
fn crash() {
    kill_process(rustix::process::getpid(), Signal::KILL).unwrap();
}

/// From submitting a job that crashes to the result of the next.
pub fn recovery(has_state_and_standby: bool) -> Sample {
    let builder = Cluster::builder().workers(1);
    let builder =
        if has_state_and_standby { builder.init(load_slowly::job()).standby(1) } else { builder };
    let cluster = builder.start().unwrap();
    let (pool, pause) = (cluster.pool(), if has_state_and_standby { 330 } else { 20 });
    measure::some_durations(5, || {
        std::thread::sleep(Duration::from_millis(pause));
        assert_eq!(pool.call(add::job(1, 2)).unwrap(), 3);
        let began = Instant::now();
        assert_eq!(pool.call(crash::job()).unwrap_err().kind(), ErrorKind::WorkerDied);
        assert_eq!(pool.call(add::job(1, 2)).unwrap(), 3);
        began.elapsed()
    })
}

pub fn saved_pool_call() -> Sample {
    let folder = std::env::temp_dir();
    let cluster = Cluster::builder().workers(1).save_failed_jobs(folder).start().unwrap();
    let pool = cluster.pool();
    measure::latency(|| assert_eq!(pool.call(add::job(1, 2).timeout(MINUTE)).unwrap(), 3))
}

pub fn map(micros: u64, has_timeouts: bool) -> Sample {
    let ((rounds, jobs), (cluster, _)) = (processes::job_size(micros), start(2));
    let pool = cluster.pool();
    measure::throughput(jobs, || {
        let job =
            |_| if has_timeouts { work::job(rounds).timeout(MINUTE) } else { work::job(rounds) };
        let results = pool.map((0..jobs).map(job));
        black_box(results.map(Result::unwrap).collect::<Vec<_>>());
    })
}

pub fn call_async(load: rpc::Load) -> Sample {
    let (_cluster, worker) = start(1);
    let call = async |worker: &Worker| worker.call_async(add::job(1, 2)).await.unwrap();
    rpc::drive(&rpc::runtime(), load, &worker, call)
}

/// The private memory of a worker that has run a job, in bytes.
pub fn idle_memory() -> u64 {
    let (_cluster, worker) = start(1);
    call_add(&worker);
    status_bytes(worker.pid(), "RssAnon:")
}

/// How often the threads of a cluster wake in `time`, once it has come to rest after a call.
pub fn idle_wakeups(time: Duration) -> f64 {
    let (_cluster, worker) = start(1);
    call_add(&worker);
    let [before, after] = [time / 4, time].map(|pause| {
        std::thread::sleep(pause);
        measure::turns(std::process::id()) + measure::turns(worker.pid())
    });
    after - before
}

/// This process's peak memory after a million jobs of one `map`, and after all of them.
pub fn map_memory(jobs: u64) -> [u64; 2] {
    let (cluster, _) = start(2);
    // This resets the peak.
    std::fs::write("/proc/self/clear_refs", "5").unwrap();
    let mut results = cluster.pool().map((0..jobs).map(|n| add::job(n, 1))).zip(1..);
    [1_000_000, usize::MAX].map(|count| {
        results.by_ref().take(count).for_each(|(sum, expected)| assert_eq!(sum.unwrap(), expected));
        status_bytes(std::process::id(), "VmHWM:")
    })
}

fn status_bytes(pid: u32, field: &str) -> u64 {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix(field)).unwrap();
    line.trim().trim_end_matches(" kB").parse::<u64>().unwrap() * 1024
}

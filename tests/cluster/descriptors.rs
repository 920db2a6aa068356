//! Shared memory travels as descriptors, of which sockets and processes have only so many.

use std::fs::File;

use nix::sys::resource::{Resource, setrlimit};
use ringleader::Membership;

use crate::common::*;

/// Each is in a segment of its own, if it is its worker's first.
fn buffers_of_many_segments(cluster: &Cluster, each: usize) -> Vec<Buffer<u8>> {
    #[task]
    fn marked(mark: u8) -> ringleader::Result<Buffer<u8>> {
        let mut buffer = BufferMut::zeroed(4 * MIB)?;
        buffer[0] = mark;
        Ok(buffer.freeze())
    }
    let of = |worker: Worker| (0..each).map(move |_| worker.call(marked::job(1)).unwrap());
    cluster.workers().into_iter().flat_map(of).collect()
}

#[task]
fn sum_of_marks(buffers: Vec<Buffer<u8>>) -> usize {
    buffers.iter().map(|it| usize::from(it[0])).sum()
}

/// Leaves no descriptor free.
#[task]
fn leak_descriptors() -> u32 {
    setrlimit(Resource::RLIMIT_NOFILE, 200, 200).unwrap();
    std::iter::from_fn(|| File::open("/dev/null").ok()).for_each(std::mem::forget);
    std::process::id()
}

#[test]
fn one_job_takes_the_results_of_64_workers() {
    let cluster = local(64).start().unwrap();
    let (buffers, workers) = (buffers_of_many_segments(&cluster, 6), cluster.workers());
    assert_eq!(workers[0].call(sum_of_marks::job(buffers.clone())).unwrap(), 384);
    assert_eq!(workers[0].call(echo_bytes::job(vec![1; 10_000])).unwrap(), [1; 10_000]);

    // The same as many jobs, behind one that reads nothing.
    let gate = Gate::new();
    let (first, open) = (workers[1].spawn(gate.job()), gate.arrival());
    let spawn = |it: &Buffer<u8>| workers[1].spawn(sum_of_marks::job(vec![it.clone()]));
    let queued: Vec<_> = buffers.iter().map(spawn).collect();
    drop((open, first));
    assert_eq!(queued.into_iter().map(|it| it.wait().unwrap()).sum::<usize>(), 384);

    // To a stopped worker, and to the owner of a channel.
    pause(workers[2].pid());
    let waiting = workers[2].spawn(sum_of_marks::job(buffers.clone()));
    signal(workers[2].pid(), Signal::SIGCONT);
    assert_eq!(waiting.wait().unwrap(), 384);
    let (sender, receiver) = workers[3].channel(1).unwrap();
    sender.send(buffers.clone()).unwrap();
    assert_eq!(sum_of_marks(receiver.recv().unwrap()), 384);

    // To a worker that has no room for them, which neither hangs nor is replaced for ever.
    #[task]
    fn tighten() {
        setrlimit(Resource::RLIMIT_NOFILE, 64, 64).unwrap();
    }
    workers[4].call(tighten::job()).unwrap();
    let refused = workers[4].call(sum_of_marks::job(buffers.clone()));
    fails(refused, ErrorKind::OutOfMemory, &["ulimit -n"]);
    assert_eq!(workers[4].call(add::job(1, 2)).unwrap(), 3);

    // Through a bridge, where this executable has one.
    let (_other, worker) = one_worker();
    let small = buffers.iter().map(|it| it.slice(..100)).collect();
    assert_eq!(worker.call(sum_of_marks::job(small)).unwrap(), 384);
}

#[test]
fn a_worker_with_no_free_descriptor_is_replaced_and_its_jobs_move() {
    let (cluster, worker) = one_worker();
    let (changes, log) = (cluster.subscribe(), Log::new());
    worker.call(leak_descriptors::job()).unwrap();
    #[task]
    fn record(log: std::path::PathBuf, line: u64, bytes: &[u8]) -> usize {
        append(&log, line);
        bytes.len()
    }
    let jobs = (0..20).map(|line| record::job(log.path().to_owned(), line, vec![1; 100_000]));
    let pending: Vec<_> = jobs.map(|job| cluster.pool().spawn(job)).collect();
    assert!(pending.into_iter().all(|it| it.wait().unwrap() == 100_000));
    let mut lines = log.lines();
    lines.sort_unstable();
    assert_eq!(lines, (0..20).collect::<Vec<_>>());
    assert!(changes.iter().any(|it| matches!(it, Membership::Left(id) if id == worker.id())));
}

#[test]
fn a_job_for_that_very_worker_names_the_cause() {
    let (cluster, worker) = one_worker();
    worker.call(leak_descriptors::job()).unwrap();
    let refused = worker.call(echo_bytes::job(vec![1; 100_000]));
    fails(refused, ErrorKind::Closed, &["no free descriptor", "ulimit -n", "replaced"]);
    assert_eq!(cluster.pool().call(echo_bytes::job(vec![1; 100_000])).unwrap().len(), 100_000);
}

#[test]
fn a_worker_that_cannot_make_a_result_fails_one_job_and_is_replaced() {
    let (cluster, worker) = one_worker();
    worker.call(leak_descriptors::job()).unwrap();
    fails(cluster.pool().call(filled::job(100_000, 1)), ErrorKind::OutOfMemory, &["ulimit -n"]);
    assert_eq!(cluster.pool().call(filled::job(100_000, 1)).unwrap().len(), 100_000);
}

#[test]
fn a_stage_with_no_free_descriptor_is_replaced_and_loses_no_item() {
    #[task]
    fn length(bytes: Vec<u8>) -> usize {
        if bytes.is_empty() {
            leak_descriptors();
        }
        bytes.len()
    }
    let cluster = builder(1).start().unwrap();
    let pipeline = cluster.pipeline().then(length::stage()).start().unwrap();
    let lengths = [0, 100_000, 100_001, 5, 100_002];
    let results: Vec<_> = pipeline.map(lengths.map(|n| vec![1; n])).map(Result::unwrap).collect();
    assert_eq!(results, lengths);
}

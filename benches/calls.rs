//! Calls to a real worker: by payload size, and with many in flight.

use std::collections::VecDeque;

use criterion::{BenchmarkId, Criterion, Throughput};
use ringleader::{Buffer, Cluster, Worker, task};

#[task]
fn add(a: u64, b: u64) -> u64 {
    a + b
}

/// Reads each cache line.
#[task]
fn read(bytes: &[u8]) -> u64 {
    bytes.iter().step_by(64).map(|&byte| u64::from(byte)).sum()
}

#[task]
fn length(buffer: Buffer<u8>) -> usize {
    buffer.len()
}

fn latency(criterion: &mut Criterion, worker: &Worker) {
    let mut group = criterion.benchmark_group("call");
    group.bench_function("two numbers", |it| it.iter(|| worker.call(add::job(1, 2)).unwrap()));
    for len in [16, 1 << 10, 1 << 12, 1 << 16, 1 << 20, 1 << 24] {
        let bytes = vec![1; len];
        let buffer = Buffer::from_slice(&bytes).unwrap();
        group.bench_function(BenchmarkId::new("slice, read", len), |it| {
            it.iter(|| worker.call(read::job(&bytes)).unwrap());
        });
        group.bench_function(BenchmarkId::new("buffer, untouched", len), |it| {
            it.iter(|| worker.call(length::job(buffer.clone())).unwrap());
        });
    }
}

fn pipelined(criterion: &mut Criterion, worker: &Worker) {
    let mut group = criterion.benchmark_group("in flight");
    group.throughput(Throughput::Elements(1));
    for window in [4, 32, 256] {
        let mut pending: VecDeque<_> = (1..window).map(|_| worker.spawn(add::job(1, 2))).collect();
        group.bench_function(BenchmarkId::from_parameter(window), |it| {
            it.iter(|| {
                pending.push_back(worker.spawn(add::job(1, 2)));
                pending.pop_front().map(|oldest| oldest.wait().unwrap())
            });
        });
        pending.into_iter().for_each(|rest| _ = rest.wait());
    }
}

#[ringleader::main]
fn main() -> ringleader::Result<()> {
    let mut criterion = Criterion::default().configure_from_args();
    let cluster = Cluster::builder().workers(1).start()?;
    latency(&mut criterion, &cluster.workers()[0]);
    pipelined(&mut criterion, &cluster.workers()[0]);
    criterion.final_summary();
    Ok(())
}

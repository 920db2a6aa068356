//! Costs that must not grow with the number of waiters, references or queued jobs.

use std::time::{Duration, Instant};

use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use ringleader::{Cluster, Pending};
use rustix::process::{Pid, Signal, kill_process};
use rustix::time::{ClockId, clock_gettime};

use crate::measure::{self, NOTHING, Sample};
use crate::ours::{add, start};

/// One item after another, each to one of `receivers` futures that wait.
pub fn item_among(receivers: usize) -> Sample {
    let (cluster, _) = start(1);
    let (sender, receiver) = cluster.leader().channel::<u64>(16).unwrap();
    let mut waiting: FuturesUnordered<_> = (0..receivers).map(|_| receiver.recv_async()).collect();
    (0..20).for_each(|_| assert!(waiting.next().now_or_never().is_none()));
    measure::latency(|| {
        sender.send(1).unwrap();
        futures::executor::block_on(waiting.next()).unwrap().unwrap();
        waiting.push(receiver.recv_async());
    })
}

/// The CPU time that the leader spends on the death of a worker which holds none of its references.
pub fn death_among(references: usize) -> Sample {
    let (cluster, worker) = start(1);
    let _kept: Vec<_> = (0..references).map(|_| cluster.leader().put(1_u8).unwrap()).collect();
    // This clock also counts the threads that end meanwhile.
    let used = || Duration::try_from(clock_gettime(ClockId::ProcessCPUTime)).unwrap();
    let before = used();
    kill_process(Pid::from_raw(worker.pid() as i32).unwrap(), Signal::KILL).unwrap();
    std::thread::sleep(Duration::from_millis(300));
    Sample { p50: (used() - before).as_nanos() as f64, ..NOTHING }
}

/// Queues `jobs` while the worker is stopped, and then waits for them all.
pub fn queue_of(jobs: u64) -> Sample {
    let cluster = Cluster::builder().workers(1).queue_limit(1 << 24).start().unwrap();
    let (pool, pid) = (cluster.pool(), Pid::from_raw(cluster.workers()[0].pid() as i32).unwrap());
    kill_process(pid, Signal::STOP).unwrap();
    let began = Instant::now();
    let pending: Vec<_> = (0..jobs).map(|n| pool.spawn(add::job(n, 1))).collect();
    kill_process(pid, Signal::CONT).unwrap();
    assert!(pending.into_iter().map(Pending::wait).map(Result::unwrap).eq(1..=jobs));
    Sample { rate: jobs as f64 / began.elapsed().as_secs_f64(), ..NOTHING }
}

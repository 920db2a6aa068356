//! Prepared workers that take the place of others.

use std::path::Path;

use ringleader::status::{WorkerState, WorkerStatus};
use ringleader::{Actor, Membership, Topology};

use crate::actors::CounterActor;
use crate::common::*;

fn standbys(cluster: &Cluster) -> Vec<WorkerStatus> {
    let workers = cluster.status().workers.into_iter();
    workers.filter(|it| it.state == WorkerState::Standby).collect()
}

/// Their pids, once there are so many.
fn ready(cluster: &Cluster, count: usize) -> Vec<u32> {
    let mut found = Vec::new();
    until(|| {
        found = standbys(cluster);
        found.len() == count
    });
    found.iter().map(|it| it.pid.unwrap()).collect()
}

/// It notes the process in which it is made, and 0 when it is dropped.
struct Loaded(Box<Path>);

impl Drop for Loaded {
    fn drop(&mut self) {
        append(&self.0, 0);
    }
}

#[task(state)]
fn load(log: &Path) -> Loaded {
    append(log, std::process::id().into());
    Loaded(log.into())
}

#[task(state)]
fn set_limit(limit: u16) -> u16 {
    limit
}

#[task]
fn limit_and_pid(#[state] _loaded: &Loaded, #[state] limit: &u16) -> (u16, u32) {
    (*limit, std::process::id())
}

#[test]
fn one_takes_a_dead_workers_place_with_its_state_and_is_replaced() {
    let log = Log::new();
    let (cluster, first) = with_worker(builder(1).standby(1).init(load::job(log.path())));
    let (changes, pool) = (cluster.subscribe(), cluster.pool_of([&first]).unwrap());
    for round in 0..10 {
        let standby = ready(&cluster, 1)[0];
        assert_eq!(cluster.broadcast_and_replay(set_limit::job(round)).len(), 1);
        assert_eq!(cluster.workers().len(), 1);
        fails(cluster.worker(standbys(&cluster)[0].id), ErrorKind::Closed, &["standby"]);
        fails(pool.call(crash::job()), ErrorKind::WorkerDied, &["SIGABRT"]);
        assert_eq!(pool.call(limit_and_pid::job()).unwrap(), (round, standby));
        assert!(matches!(changes.recv().unwrap(), Membership::Died(..)));
        assert!(matches!(changes.recv().unwrap(), Membership::Joined(it) if it.pid() == standby));
    }
    ready(&cluster, 1);
    assert_eq!(cluster.status().workers.iter().map(|it| it.restarts).sum::<u64>(), 10);
    cluster.shutdown().unwrap();
    let (dropped, made): (Vec<u64>, _) = log.lines().into_iter().partition(|&it| it == 0);
    assert_eq!((made.len(), dropped.len()), (12, 2));
}

#[test]
fn they_die_unnoticed_run_out_and_leave_with_the_last_worker() {
    let (cluster, _) = with_worker(builder(1).standby(2));
    let (changes, first) = (cluster.subscribe(), ready(&cluster, 2));
    first.iter().for_each(|&pid| signal(pid, Signal::SIGKILL));
    until(|| ready(&cluster, 2).iter().all(|it| !first.contains(it)));
    assert!(changes.try_recv().is_err());
    let jobs = (0..60).map(|n| if n % 2 == 0 { crash::job() } else { add::job(n, 0) });
    let results = cluster.pool().map(jobs).map(Result::ok);
    assert!(results.eq((0..60).map(|n| (n % 2 == 1).then_some(n))));

    let last = ready(&cluster, 2);
    cluster.remove_workers(cluster.workers()).unwrap();
    until(|| last.iter().all(|&it| has_ended(it)));
}

#[test]
fn they_serve_recycling_and_restarts_and_sleep_meanwhile() {
    let (cluster, worker) = with_worker(builder(1).standby(1).recycle_after(50));
    let standby = ready(&cluster, 1)[0];
    until(|| all_asleep(standby, None));
    until(|| cluster.pool().call(pid::job()).unwrap() != worker.pid());
    assert_eq!(cluster.workers()[0].pid(), standby);

    let counter = cluster.workers()[0].create(CounterActor::new(0).restart(1)).unwrap();
    let next = ready(&cluster, 1)[0];
    kill(&counter.worker());
    assert_eq!((counter.add(1).call().unwrap(), counter.worker().pid()), (1, next));
}

#[task]
fn step(n: u64, #[state] _loaded: &Loaded) -> (u64, u32) {
    (if n == 0 { crash() } else { n }, std::process::id())
}

#[task]
fn pass_on(item: (u64, u32)) -> (u64, u32) {
    item
}

#[test]
fn a_stage_has_its_own_which_end_with_it() {
    let (cluster, log) = (start(1), Log::new());
    let stage = step::stage().init(load::job(log.path())).standby(1);
    let stages = cluster.pipeline().then(ringleader::stage(|n: u64| n)).then(stage);
    let pipeline = stages.then(pass_on::stage()).start().unwrap();
    for _ in 0..5 {
        let standby = ready(&cluster, 1)[0];
        for first in (0..200).step_by(5) {
            (first..first + 5).for_each(|n| pipeline.send(n).map(drop).unwrap());
            (first..first + 5).for_each(|n| {
                assert_eq!(pipeline.recv().unwrap().ok(), (n > 0).then_some((n, standby)))
            });
        }
    }
    let last = ready(&cluster, 1)[0];
    fails(cluster.pool().call(crash::job()), ErrorKind::WorkerDied, &[]);
    assert_ne!(cluster.pool().call(pid::job()).unwrap(), last);
    drop(pipeline);
    until(|| has_ended(last));
}

#[test]
fn one_is_pinned_as_the_worker_whose_place_it_takes() {
    let cpu = *ringleader_shm::sys::allowed_cpus().unwrap().last().unwrap();
    let cluster = local(1).standby(1).pin_workers([cpu]).threads_per_worker(2).start().unwrap();
    let standby = ready(&cluster, 1)[0];
    kill(&cluster.workers()[0]);
    assert_eq!(cluster.pool().call(pid::job()).unwrap(), standby);
    until(|| status_of(standby, "Cpus_allowed_list") == cpu.to_string());
}

#[test]
fn one_that_is_stopped_holds_up_a_broadcast_only_as_long_as_a_start_may_take() {
    let cluster =
        local(1).standby(1).startup_timeout(std::time::Duration::from_secs(3)).start().unwrap();
    let stopped = ready(&cluster, 1)[0];
    pause(stopped);
    assert!(matches!(cluster.broadcast_and_replay(set_limit::job(1))[..], [Ok(())]));
    until(|| has_ended(stopped));
}

#[test]
fn settings_that_cannot_work_are_refused() {
    fails(builder(1).standby(65).start(), ErrorKind::Invalid, &["at most 64"]);
    let pairs = builder(2).standby(1).topology(Topology::pairs([(2, 3)]));
    fails(pairs.start(), ErrorKind::Invalid, &["Pairs"]);
}

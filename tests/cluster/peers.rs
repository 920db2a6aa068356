//! Tasks that call other workers, the leader and themselves.

use std::path::Path;

use ringleader::{Pending, Pool, Result, Topology, WorkerId};

use crate::common::*;

#[task]
fn fibonacci(n: u64, pool: Pool) -> Result<u64> {
    if n < 2 {
        return Ok(n);
    }
    let halves = [1, 2].map(|less| pool.spawn(fibonacci::job(n - less, pool.clone())));
    halves.into_iter().map(Pending::wait).sum()
}

/// Calls along `route`, and returns the pids that it met.
#[task]
fn relay(mut route: Vec<Worker>) -> Result<Vec<u32>> {
    let mut met = route.pop().map_or(Ok(Vec::new()), |next| next.call(relay::job(route)))?;
    met.push(std::process::id());
    Ok(met)
}

pub fn relay_through(route: &[&Worker]) -> Pending<Vec<u32>> {
    route[0].spawn(relay::job(route[1..].iter().rev().copied().cloned().collect()))
}

fn pids(route: &[&Worker]) -> Vec<u32> {
    route.iter().rev().map(|worker| worker.pid()).collect()
}

#[task]
fn members(context: &Context) -> (u64, Vec<u64>, usize) {
    let ids = context.workers().iter().map(|worker| worker.id().get()).collect();
    (context.worker_id().get(), ids, context.local_workers().len())
}

#[task]
fn pid_in(pool: Pool) -> Result<u32> {
    pool.call(pid::job())
}

#[test]
fn recursion_finishes_on_any_number_of_workers_and_threads() {
    for (count, threads) in [(0, 1), (1, 1), (2, 1), (3, 4)] {
        let cluster = staffed(count).threads_per_worker(threads).queue_limit(4).start().unwrap();
        let pool = cluster.pool();
        let jobs = (0..4).map(|_| fibonacci::job(13, pool.clone()));
        assert_eq!(pool.map(jobs).collect::<Result<Vec<_>>>().unwrap(), [233; 4]);
    }
}

#[test]
fn calls_that_cross_and_come_back_finish() {
    for _ in 0..20 {
        let (cluster, [a, b]) = workers();
        let leader = cluster.leader();
        let routes = [
            [&a, &b, &a, &b, &leader, &a],
            [&b, &a, &b, &b, &a, &leader],
            [&leader, &leader, &a, &leader, &b, &a],
        ];
        let pending = routes.map(|route| relay_through(&route));
        for (pending, route) in pending.into_iter().zip(routes) {
            assert_eq!(pending.wait().unwrap(), pids(&route));
        }
    }
}

#[task]
fn fan(to: Worker, back: Worker, levels: u32) -> Result<u64> {
    let calls: Vec<_> = (0..3 * levels.min(1))
        .map(|_| to.spawn(fan::job(back.clone(), to.clone(), levels - 1)))
        .collect();
    calls.into_iter().map(Pending::wait).sum::<Result<u64>>().map(|sum| sum + 1)
}

#[test]
fn a_queue_that_is_full_of_shallow_calls_admits_deeper_ones() {
    let (_cluster, [a, b]) = all_workers(builder(2).queue_limit(1));
    assert_eq!(a.call(fan::job(b, a.clone(), 4)).unwrap(), 1 + 3 + 9 + 27 + 81);
}

#[task]
fn wait_for(other: Worker, gate: &Path, log: &Path) -> Result<usize> {
    other.call(pass::job(gate))?;
    Ok(append(log, 1))
}

#[task]
fn append_on(other: Worker, log: &Path, line: u64) -> Result<usize> {
    other.call(append::job(log, line))
}

#[test]
fn a_waiting_task_lets_in_only_deeper_calls() {
    let ((_cluster, [a, b, c]), gate, log) = (workers(), Gate::new(), Log::new());
    let waiting = a.spawn(wait_for::job(b, gate.path(), log.path()));
    let held = gate.arrival();
    let shallow = a.spawn(log.job(2));
    c.call(append_on::job(a, log.path(), 0)).unwrap();
    drop(held);
    assert_eq!([waiting.wait().unwrap(), shallow.wait().unwrap()], [2, 3]);
    assert_eq!(log.lines(), [0, 1, 2]);
}

#[test]
fn nesting_has_a_limit() {
    let (_cluster, [a]) = workers();
    assert_eq!(relay_through(&[&a; 129]).wait().unwrap().len(), 129);
    let error =
        fails(relay_through(&[&a; 130]).wait(), ErrorKind::Failed, &["nested more than 128"]);
    assert_eq!(error.origin().kind(), ErrorKind::TooLarge);
}

#[test]
fn survivors_agree_on_the_members() {
    let (cluster, [a, b, c]) = all_workers(builder(3).replace_dead_workers(false));
    let beside = cluster.workers().iter().filter(|it| it.is_local()).count();
    assert_eq!(a.call(members::job()).unwrap(), (2, vec![2, 3, 4], beside));
    let changes = cluster.subscribe();
    cluster.add_workers(2).unwrap();
    kill(&b);
    cluster.remove_workers([&c]).unwrap();
    changes.iter().take(4).for_each(drop);
    for (worker, seen) in cluster.workers().iter().zip(cluster.pool().broadcast(members::job())) {
        assert_eq!(seen.unwrap(), (worker.id().get(), vec![2, 5, 6], 3));
    }
    assert_eq!(cluster.leader().call(members::job()).unwrap().1, [2, 5, 6]);
    let error = fails(relay_through(&[&a, &b]).wait(), ErrorKind::Failed, &["worker 3", "SIGKILL"]);
    assert_eq!(error.origin().kind(), ErrorKind::WorkerDied);
    assert_eq!(members(&Context::current()), (1, vec![], 0));
}

#[task]
fn look_up(id: u64, context: &Context) -> Result<[Worker; 4]> {
    Ok([context.worker(id)?, context.this_worker()?, context.caller()?, context.leader()?])
}

#[test]
fn workers_come_back_as_the_same_handles() {
    let (cluster, [a, b]) = workers();
    let expected = [b, a.clone(), cluster.leader(), cluster.leader()];
    assert_eq!(a.call(look_up::job(3)).unwrap(), expected);
    assert_eq!(a.view(look_up::job(3)).unwrap()[0].to_handle().unwrap(), expected[0]);
    fails(a.call(look_up::job(9)), ErrorKind::Failed, &["worker 9", "never had"]);
    let (_other, stranger) = one_worker();
    fails(relay_through(&[&a, &stranger]).wait(), ErrorKind::Invalid, &["its own cluster"]);
}

#[task]
fn crash_on(other: Worker) -> Result<u64> {
    other.call(crash::job())
}

#[task]
fn hang_on(other: Worker) -> Result<u64> {
    other.call(hang::job().timeout(BRIEF))
}

#[task]
fn outlive_a_crash(pool: Pool) -> Result<[u32; 2]> {
    let before = pool.call(pid::job())?;
    let (crashing, behind) = (pool.spawn(crash::job()), pool.spawn(pid::job()));
    assert_eq!(crashing.wait().unwrap_err().kind(), ErrorKind::WorkerDied);
    Ok([before, behind.wait()?])
}

#[test]
fn a_worker_supervises_its_calls_as_the_leader_does() {
    let (cluster, [a, b, c, d]) = all_workers(builder(4).cancel_grace(BRIEF));
    let crashed = fails(a.call(crash_on::job(b.clone())), ErrorKind::Failed, &["crash", "SIGABRT"]);
    assert_eq!((crashed.worker(), crashed.origin().worker()), (Some(a.id()), Some(b.id())));
    assert_eq!(signal_of(crashed.origin()), Some(libc::SIGABRT));
    let hung = fails(a.call(hang_on::job(c.clone())), ErrorKind::Failed, &["timed out", "killed"]);
    assert_eq!(hung.origin().kind(), ErrorKind::TimedOut);
    assert!(!c.is_alive());
    let [before, after] = a.call(outlive_a_crash::job(cluster.pool_of([&d]).unwrap())).unwrap();
    assert!(before == d.pid() && after != before && after != a.pid());
}

#[task]
fn watch_for_orphaning(log: &Path, context: &Context) {
    append(log, 1);
    until(|| context.is_cancelled());
    append(log, 2);
}

#[task]
fn leave_a_job(other: Worker, log: &Path) -> Result<()> {
    other.call(watch_for_orphaning::job(log))
}

#[test]
fn a_job_is_told_to_stop_when_its_caller_dies() {
    let ((_cluster, [a, b]), log) = (workers(), Log::new());
    let _pending = a.spawn(leave_a_job::job(b.clone(), log.path()));
    until(|| log.lines() == [1]);
    kill(&a);
    assert_eq!(b.call(log.job(3)).unwrap(), 3);
}

#[task]
fn cast_on(other: Worker, gate: &Path, log: &Path) -> Result<()> {
    other.cast(pass::job(gate))?;
    other.cast(append::job(log, 1))
}

#[test]
fn a_removed_worker_stays_until_its_own_jobs_have_run() {
    let ((cluster, [a, b]), gate, log) =
        (all_workers(builder(2).shutdown_grace(NEVER)), Gate::new(), Log::new());
    a.call(cast_on::job(b, gate.path(), log.path())).unwrap();
    let (held, removal) = (gate.arrival(), cluster.start_removing([&a]).unwrap());
    removal.wait_timeout(BRIEF).unwrap_err();
    drop(held);
    removal.wait();
    assert_eq!(log.lines(), [1]);
}

#[test]
fn a_shutdown_lets_accepted_jobs_call_each_other() {
    let ((cluster, [a, b]), gate) = (all_workers(builder(2).shutdown_grace(NEVER)), Gate::new());
    let (_first, late) = (a.spawn(gate.job()), relay_through(&[&a, &b, &cluster.leader()]));
    let held = gate.arrival();
    std::thread::scope(|scope| {
        scope.spawn(|| cluster.shutdown().unwrap());
        until(|| b.cast(pid::job()).is_err());
        drop(held);
    });
    assert_eq!(late.wait().unwrap().len(), 3);
}

#[test]
fn workers_have_a_link_of_their_own_and_copy_nothing() {
    let (_cluster, [a, b]) = all_workers(local(2));
    relay_through(&[&a, &b]).wait().unwrap();
    assert_eq!([links_of(a.pid()), links_of(b.pid())], [2, 2]);
    assert!(a.call(same_memory::job(b)).unwrap());
}

#[task]
fn overwrite(mut buffer: BufferMut<u8>) -> BufferMut<u8> {
    buffer.fill(7);
    buffer
}

#[task]
pub fn same_memory(other: Worker) -> Result<bool> {
    let buffer = BufferMut::<u8>::zeroed(MIB)?;
    let address = buffer.as_ptr();
    let back = other.call(overwrite::job(buffer))?;
    Ok(back.as_ptr() == address && back[MIB - 1] == 7)
}

#[test]
fn lazy_links_cost_only_the_pairs_that_have_talked() {
    let cluster = local(64).start().unwrap();
    let all = cluster.workers();
    let costs = || -> Vec<_> {
        cluster
            .pool()
            .broadcast(members::job())
            .into_iter()
            .for_each(|seen| assert_eq!(seen.unwrap().2, 64));
        let descriptors = |pid| std::fs::read_dir(format!("/proc/{pid}/fd")).unwrap().count();
        all.iter().map(|worker| (links_of(worker.pid()), descriptors(worker.pid()))).collect()
    };
    let before = costs();
    assert!(before.iter().all(|&cost| cost == (1, before[0].1) && cost.1 < 16), "{before:?}");
    relay_through(&[&all[0], &all[1], &all[2], &all[1]]).wait().unwrap();
    all[9].call(pid_in::job(cluster.pool())).unwrap();
    let more: Vec<_> = costs().iter().map(|cost| (cost.0 - 1, cost.1 - before[0].1)).collect();
    assert_eq!(more[..3], [(1, 1), (2, 2), (1, 1)]);
    assert_eq!(more[9..11], [(1, 1), (1, 1)], "it chose the next worker");
    assert_eq!(more.iter().filter(|&&more| more == (0, 0)).count(), 59);
}

#[test]
fn eager_links_are_there_before_the_first_job() {
    let (cluster, [a, b, c]) = all_workers(local(3).topology(Topology::AllToAllEager));
    assert_eq!([&a, &b, &c].map(|worker| links_of(worker.pid())), [3; 3]);
    let d = cluster.add_workers(1).unwrap().remove(0);
    assert_eq!([&a, &d].map(|worker| links_of(worker.pid())), [4; 2]);
    relay_through(&[&a, &d, &b, &c, &a]).wait().unwrap();
    assert_eq!([&a, &b, &c, &d].map(|worker| links_of(worker.pid())), [4; 4]);
}

#[test]
fn with_leader_only_workers_reach_the_leader_and_themselves() {
    let (cluster, [a, b]) = all_workers(builder(2).topology(Topology::LeaderOnly));
    let route = [&a, &a, &cluster.leader(), &b];
    assert_eq!(relay_through(&route).wait().unwrap(), pids(&route));
    let refused = ["`LeaderOnly`", "worker 2", "worker 3"];
    let error = fails(relay_through(&[&a, &b]).wait(), ErrorKind::Failed, &refused);
    assert_eq!(error.origin().kind(), ErrorKind::Refused);
    assert_eq!(b.call(pid_in::job(cluster.pool())).unwrap(), b.pid());
    fails(a.call(pid_in::job(b.into())), ErrorKind::Failed, &refused);
}

#[test]
fn pairs_hold_both_ways_and_for_replacements() {
    let (cluster, [a, b, c]) = all_workers(builder(3).topology(Topology::pairs([(2, 3), (4, 3)])));
    relay_through(&[&a, &b, &c, &b, &a]).wait().unwrap();
    fails(relay_through(&[&c, &a]).wait(), ErrorKind::Failed, &["`Pairs`", "worker 4", "worker 2"]);
    kill(&c);
    until(|| cluster.workers().len() == 3);
    let heir = cluster.worker(WorkerId::from(5)).unwrap();
    relay_through(&[&heir, &b, &heir]).wait().unwrap();
    fails(relay_through(&[&a, &heir]).wait(), ErrorKind::Failed, &["`Pairs`"]);
    let crowd = Topology::pairs((3..1004).map(|other| (2, other)));
    fails(builder(1).topology(crowd).start(), ErrorKind::TooLarge, &["worker 2", "1000 pairs"]);
}

#[task(state)]
fn seven() -> u64 {
    7
}

#[task]
fn read_state(again: bool, #[state] value: &u64, context: &Context) -> Result<u64> {
    Ok(value + if again { context.this_worker()?.call(read_state::job(false))? } else { 0 })
}

#[task]
fn change_state(#[state] value: &mut u64, context: &Context) -> Result<u64> {
    *value += 1;
    context.this_worker()?.call(read_state::job(false))
}

#[test]
fn nested_tasks_share_state_but_do_not_alias_it() {
    let (_cluster, [a]) = all_workers(builder(1).init(seven::job()));
    assert_eq!(a.call(read_state::job(true)).unwrap(), 14);
    fails(a.call(change_state::job()), ErrorKind::Failed, &["`u64` is in use"]);
    assert_eq!(a.call(read_state::job(false)).unwrap(), 8);
}

#[task]
fn use_up_descriptors() {
    nix::sys::resource::setrlimit(nix::sys::resource::Resource::RLIMIT_NOFILE, 3, 3).unwrap();
}

#[test]
fn a_link_that_either_side_cannot_make_is_an_error() {
    let (_cluster, [a, b]) = workers();
    b.call(use_up_descriptors::job()).unwrap();
    for route in [[&a, &b], [&b, &a]] {
        fails(relay_through(&route).wait(), ErrorKind::Failed, &["cannot link", "ulimit -n"]);
    }
    assert_eq!(b.call(add::job(1, 2)).unwrap(), 3);
}

/// A recycled worker serves others until its last thread has stopped.
#[task]
fn call_until_refused(other: Worker) -> Result<()> {
    loop {
        other.call(pid::job().retries(1))?;
    }
}

#[test]
fn a_recycled_worker_that_stays_for_a_reference_refuses_other_workers_jobs() {
    let (_cluster, [a, b]) = all_workers(builder(2).recycle_after(3).threads_per_worker(2));
    let slot = b.empty_remote::<u8>().unwrap();
    until(|| b.call(pid::job()).is_err());
    fails(a.call(call_until_refused::job(b)), ErrorKind::Failed, &["no workers"]);
    slot.set(1).unwrap();
}

//! Results that stay on their workers.

use std::path::Path;
use std::sync::Barrier;
use std::time::Duration;

use futures::executor::block_on;
use ringleader::{Archived, Remote, Result, Select, Topology};

use crate::common::*;

#[task]
fn total(bytes: Remote<Vec<u8>>) -> Result<u64> {
    Ok(bytes.view()?.iter().map(|&byte| u64::from(byte)).sum())
}

#[task]
fn plus(a: Remote<u64>, b: Remote<u64>) -> Result<u64> {
    Ok(a.fetch()? + b.fetch()?)
}

#[task]
fn refuse() -> std::io::Result<u64> {
    Err(std::io::Error::other("no luck"))
}

#[task]
fn set_to(slot: Remote<u64>, value: u64) -> Result<()> {
    slot.set(value)
}

fn has_mapped_a_heap(worker: &Worker) -> bool {
    std::fs::read_to_string(format!("/proc/{}/maps", worker.pid()))
        .unwrap()
        .contains("ringleader-heap")
}

#[test]
fn a_value_is_read_in_place_and_never_reaches_the_leader() {
    alone(|| {
        let (cluster, [a, b, c]) = workers();
        let heaps = || {
            std::fs::read_to_string("/proc/self/maps").unwrap().matches("ringleader-heap").count()
        };
        let bytes = a.keep(filled::job(8 * MIB, 2)).unwrap();
        let own = heaps();
        bytes.wait().unwrap();
        assert!(bytes.is_ready() && bytes.owner() == a);
        assert_eq!(b.call(total::job(bytes.clone())).unwrap(), 16 * MIB as u64);
        assert_eq!((heaps(), b.call(held::job()).unwrap()), (own, 0));
        assert!(has_mapped_a_heap(&b) && !has_mapped_a_heap(&c));
        assert!(a.call(held::job()).unwrap() >= 8 * MIB);
        drop(bytes);
        until(|| [a.clone(), cluster.leader()].iter().all(|it| it.call(held::job()).unwrap() == 0));
    });
}

#[test]
fn a_second_fetch_is_local() {
    let (_cluster, [a]) = workers();
    let (fetched, unfetched) =
        (a.keep(filled::job(MIB, 1)).unwrap(), a.keep(add::job(1, 2)).unwrap());
    assert_eq!(fetched.fetch().unwrap().len(), MIB);
    unfetched.wait().unwrap();
    kill(&a);
    assert_eq!(fetched.clone().fetch().unwrap(), vec![1; MIB]);
    assert_eq!(fetched.view().unwrap().as_ptr(), block_on(fetched.view_async()).unwrap().as_ptr());
    fails(unfetched.fetch(), ErrorKind::WorkerDied, &["worker 2", "SIGKILL"]);
}

#[test]
fn a_graph_of_jobs_runs_on_a_pool() {
    for (count, threads) in [(0, 1), (1, 1), (3, 1), (3, 2)] {
        let cluster = staffed(count).threads_per_worker(threads).start().unwrap();
        let pool = cluster.pool();
        let mut last = [0, 1].map(|n| pool.keep(add::job(n, 0)).unwrap());
        for _ in 2..=80 {
            last =
                [last[1].clone(), pool.keep(plus::job(last[0].clone(), last[1].clone())).unwrap()];
        }
        assert_eq!(block_on(last[1].fetch_async()).unwrap(), 23_416_728_348_467_685);
    }
}

#[test]
fn an_upstream_error_reaches_the_end_with_its_origin() {
    let (_cluster, [a, b, c]) = all_workers(builder(3).cancel_grace(BRIEF));
    let downstream = |first: Remote<u64>| {
        let second = b.keep(plus::job(b.put(1).unwrap(), first)).unwrap();
        c.call(plus::job(second.clone(), second))
    };
    let error = fails(
        downstream(a.keep(refuse::job()).unwrap()),
        ErrorKind::Failed,
        &["worker 4", "refuse", "no luck"],
    );
    assert_eq!(
        (error.origin().worker(), error.origin().task()),
        (Some(a.id()), Some(concat!(module_path!(), "::refuse")))
    );
    assert_eq!(error.to_string().matches("no luck").count(), 1);

    let late = a.keep(until_cancelled::job().timeout(BRIEF)).unwrap();
    fails(late.wait(), ErrorKind::TimedOut, &["until_cancelled"]);
    assert_eq!(downstream(late).unwrap_err().origin().kind(), ErrorKind::TimedOut);
}

#[test]
fn a_job_that_kills_its_worker_fails_its_reference() {
    let (_cluster, [a, b, c]) = all_workers(builder(3).cancel_grace(BRIEF));
    fails(
        a.keep(hang::job().timeout(BRIEF)).unwrap().fetch(),
        ErrorKind::TimedOut,
        &["hang", "killed"],
    );
    let crashed = b.keep(crash::job()).unwrap();
    let error = c.call(plus::job(crashed.clone(), crashed)).unwrap_err();
    assert_eq!(
        (error.origin().kind(), error.origin().worker()),
        (ErrorKind::WorkerDied, Some(b.id()))
    );
    fails(b.keep(add::job(1, 2)), ErrorKind::WorkerDied, &["SIGABRT"]);
}

#[test]
fn an_empty_reference_is_set_once_by_anyone() {
    let (cluster, [a, b]) = workers();
    for owner in [&a, &b, &cluster.leader()] {
        let slot = owner.empty_remote::<u64>().unwrap();
        assert!(!slot.is_ready() && slot.wait_timeout(BRIEF).is_none());
        b.call(set_to::job(slot.clone(), 5)).unwrap();
        assert!(slot.wait_timeout(Duration::ZERO).is_some());
        fails(slot.set(6), ErrorKind::Invalid, &["already set"]);
        fails(a.call(set_to::job(slot.clone(), 7)), ErrorKind::Failed, &["already set"]);
        assert_eq!(slot.fetch().unwrap(), 5);
    }
    fails(a.keep(add::job(1, 2)).unwrap().set(4), ErrorKind::Invalid, &["result of a job"]);
}

#[task]
fn exclusive() -> Result<BufferMut<u8>> {
    BufferMut::zeroed(1)
}

#[test]
fn what_a_reference_cannot_do_is_refused() {
    let (_cluster, [a, b]) = all_workers(builder(2).topology(Topology::LeaderOnly));
    fails(a.keep(add::job(1, 2).retries(1)), ErrorKind::Invalid, &["retries"]);
    fails(
        a.keep(exclusive::job()).unwrap().wait(),
        ErrorKind::Invalid,
        &["BufferMut", "exclusive"],
    );
    fails(a.put(exclusive().unwrap()), ErrorKind::Invalid, &["BufferMut"]);
    fails(b.call(total::job(a.put(vec![1]).unwrap())), ErrorKind::Failed, &["`LeaderOnly`"]);
}

#[test]
fn ten_threads_wait_on_one_reference_of_a_busy_owner() {
    let ((_cluster, [a]), gate) = (workers(), Gate::new());
    let (result, slot) = (a.keep(gate.job()).unwrap(), a.empty_remote::<u32>().unwrap());
    let (held, all) = (gate.arrival(), Barrier::new(11));
    std::thread::scope(|scope| {
        for _ in 0..10 {
            scope.spawn(|| {
                assert!(!result.is_ready());
                all.wait();
                assert_eq!(slot.fetch().unwrap(), 1);
                all.wait();
                assert_eq!(result.fetch().unwrap(), a.pid());
            });
        }
        all.wait();
        slot.set(1).unwrap();
        assert_eq!(Select::new().with(&result).with(&slot).wait().unwrap(), 1);
        all.wait();
        drop(held);
    });
}

#[test]
fn waiters_on_an_owner_that_ends_get_worker_died() {
    let (cluster, [a, b, c]) = workers();
    let (killed, removed) = (a.empty_remote::<u64>().unwrap(), c.empty_remote::<u64>().unwrap());
    let waiting = started(|job| b.spawn(job), plus::job(killed.clone(), killed.clone()));
    std::thread::scope(|scope| {
        let here = scope.spawn(|| block_on(killed.wait_async()));
        kill(&a);
        fails(here.join().unwrap(), ErrorKind::WorkerDied, &["SIGKILL"]);
    });
    assert_eq!(waiting.wait().unwrap_err().origin().kind(), ErrorKind::WorkerDied);
    cluster.remove_workers([&c]).unwrap();
    fails(removed.wait(), ErrorKind::WorkerDied, &["worker 4"]);
}

#[task]
fn keep_on(other: Worker, gate: &Path) -> Result<[Remote<u32>; 2]> {
    Ok([other.keep(pass::job(gate))?, other.keep(pid::job())?])
}

#[test]
fn a_reference_fails_if_its_job_loses_its_caller() {
    let ((_cluster, [a, b]), gate) = (workers(), Gate::new());
    let references = a.call(keep_on::job(b, gate.path())).unwrap();
    let _held = gate.arrival();
    kill(&a);
    references.iter().for_each(|it| drop(fails(it.wait(), ErrorKind::WorkerDied, &["worker 2"])));
}

#[task]
fn await_own(later: Remote<Remote<u64>>) -> Result<u64> {
    later.fetch()?.fetch()
}

#[test]
fn a_task_runs_the_job_that_it_waits_for_if_that_is_queued_behind_it() {
    let (cluster, [a]) = workers();
    let later = cluster.leader().empty_remote().unwrap();
    let first = a.spawn(await_own::job(later.clone()));
    later.set(a.keep(add::job(1, 2)).unwrap()).unwrap();
    assert_eq!(first.wait().unwrap(), 3);
}

#[data]
struct Bundle {
    parts: Vec<Remote<u64>>,
}

#[task]
fn sum_in_place(bundle: &Archived<Bundle>) -> Result<u64> {
    bundle.parts.iter().map(|part| part.to_handle()?.fetch()).sum()
}

#[test]
fn references_can_be_in_values_that_are_read_in_place() {
    let (_cluster, [a, b]) = workers();
    let parts = (1..=100).map(|n| a.put(n).unwrap()).collect();
    assert_eq!(b.call(sum_in_place::job(Bundle { parts })).unwrap(), 5050);
}

#[test]
fn a_recycled_worker_stays_until_its_references_are_dropped() {
    let (cluster, [a]) = all_workers(builder(1).recycle_after(1));
    let pool = cluster.pool();
    let kept: Vec<_> =
        (0..5).map(|_| pool.keep(pid::job()).inspect(|it| it.wait().unwrap()).unwrap()).collect();
    assert_ne!(pool.call(pid::job()).unwrap(), a.pid());
    kept.iter().for_each(|it| assert_eq!(it.fetch().unwrap(), it.owner().pid()));
    let last = kept[4].clone();
    drop(kept);
    until(|| !a.is_alive() || last.owner() == a);
    cluster.shutdown().unwrap();
    assert!(!last.owner().is_alive());
}

#[task]
fn pass_on(other: Worker, gate: &Path) -> Result<u64> {
    other.call(pass::job(gate)).map(|_| 1)
}

#[task]
fn double_on(other: Worker, number: Remote<u64>, log: &Path) -> Result<u64> {
    let doubled = other.spawn(plus::job(number.clone(), number));
    append(log, 1);
    doubled.wait()
}

#[test]
fn a_job_does_not_start_above_the_task_whose_result_it_is_given() {
    let ((_cluster, [a, b, c]), gate, log) = (workers(), Gate::new(), Log::new());
    let number = a.keep(pass_on::job(b, gate.path())).unwrap();
    let held = gate.arrival();
    let doubled = c.spawn(double_on::job(a.clone(), number, log.path()));
    until(|| log.lines() == [1] && links_of(a.pid()) == 3);
    until(|| all_asleep(a.pid(), None));
    drop(held);
    assert_eq!(doubled.wait().unwrap(), 2);
}

#[test]
fn a_job_that_is_held_back_does_not_hold_back_the_awaited_one() {
    let (cluster, [a]) = workers();
    let later = cluster.leader().empty_remote().unwrap();
    let first = a.keep(await_own::job(later.clone())).unwrap();
    let doubled = a.spawn(plus::job(first.clone(), first));
    later.set(a.keep(add::job(1, 2)).unwrap()).unwrap();
    assert_eq!(doubled.wait().unwrap(), 6);
}

#[task]
fn put_after(gate: &Path, context: &Context) -> Result<Remote<u32>> {
    context.this_worker()?.put(pass(gate))
}

#[test]
fn a_recycled_worker_stays_for_a_reference_that_any_of_its_threads_makes_last() {
    for _ in 0..8 {
        let ((_cluster, [a]), gate) =
            (all_workers(builder(1).recycle_after(1).threads_per_worker(3)), Gate::new());
        let made = a.spawn(put_after::job(gate.path()));
        let held = gate.arrival();
        until(|| a.call(pid::job()).is_err());
        drop(held);
        let reference = made.wait().unwrap();
        // The harness's two, the first executor, the service thread and the sentinel.
        until(|| !a.is_alive() || threads_of(a.pid()).len() <= 5);
        assert_eq!(reference.fetch().unwrap(), a.pid());
    }
}

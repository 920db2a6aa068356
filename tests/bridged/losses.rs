//! Hosts, bridges and connections that go away.

use std::time::Duration;

use ringleader::{Membership, Remote, Result, Sender};

use crate::common::*;
use crate::stand::{Stand, on};

/// Long enough for the bridges of a busy machine.
pub const SILENCE: Duration = Duration::from_secs(3);

#[track_caller]
pub fn is_lost<T>(result: Result<T>, parts: &[&str]) {
    let error = fails(result, ErrorKind::WorkerDied, parts);
    assert_mentions(&error, &["is lost", "outcome is unknown"]);
    assert!(error.is_outcome_unknown());
}

#[test]
fn a_worker_that_is_lost_while_it_is_being_removed_has_died() {
    let (mut stand, gate) = (Stand::new(&[]), Gate::new());
    let (cluster, worker) = on(stand.host());
    let (changes, running) = (cluster.subscribe(), worker.spawn(gate.job()));
    let _held = gate.arrival();
    let removal = cluster.start_removing([&worker]).unwrap();
    stand.kill();
    is_lost(running.wait(), &[]);
    removal.wait();
    assert!(matches!(changes.recv().unwrap(), Membership::Died(id, _) if id == worker.id()));
}

#[test]
fn a_lost_host_fails_its_calls_and_the_pool_goes_on_and_reconnects() {
    let (mut stand, gate, log) = (Stand::new(&[]), Gate::new(), Log::new());
    let (cluster, [here, far]) = all_workers(local(1).connect(stand.host().name("far")));
    let changes = cluster.subscribe();
    let running = far.spawn(gate.job());
    let queued = cluster.pool_of([&far]).unwrap().spawn(log.job(1));
    let retried = cluster.pool_of([&far]).unwrap().spawn(add::job(1, 2).retries(1));
    let _held = gate.arrival();
    stand.kill();
    is_lost(running.wait(), &["host `far`", "pass"]);
    is_lost(queued.wait(), &["append"]);
    until(|| has_ended(far.pid()));
    assert!(
        !fails(far.call(add::job(1, 2)), ErrorKind::WorkerDied, &["is lost"]).is_outcome_unknown()
    );
    assert!(matches!(changes.recv().unwrap(), Membership::Died(id, _) if id == far.id()));
    assert_eq!(cluster.pool().call(pid::job()).unwrap(), here.pid());
    fails(retried.wait(), ErrorKind::Launch, &["host `far`", "cannot connect"]);

    stand.restart(&[]);
    let Membership::Joined(fresh) = changes.recv().unwrap() else { panic!() };
    assert_eq!(cluster.host_of(&fresh).unwrap(), "far");
    assert_eq!(fresh.call(log.job(2)).unwrap(), 1);
}

#[test]
fn a_cancelled_job_on_a_lost_host_is_not_said_to_be_killed() {
    let (mut stand, gate) = (Stand::new(&[]), Gate::new());
    let (_cluster, worker) = on(stand.host());
    let running = worker.spawn(gate.job());
    let _held = gate.arrival();
    running.cancel();
    stand.kill();
    let error = fails(running.wait(), ErrorKind::Cancelled, &["out of reach"]);
    assert!(error.is_outcome_unknown() && !error.to_string().contains("killed"), "{error}");
}

#[test]
fn a_crash_on_another_host_is_no_unknown_outcome() {
    let stand = Stand::new(&[]);
    let (_cluster, worker) = on(stand.host());
    assert!(
        !fails(worker.call(crash::job()), ErrorKind::WorkerDied, &["SIGABRT"]).is_outcome_unknown()
    );
}

#[test]
fn the_leaders_own_bridge_is_started_again() {
    #[task]
    fn call_through(other: Worker, gate: &std::path::Path) -> Result<u32> {
        other.call(pass::job(gate))
    }
    alone(|| {
        let (stand, gate) = (Stand::new(&[]), Gate::new());
        let (cluster, [here, far]) = all_workers(local(1).connect(stand.host()));
        let (nested, changes) =
            (here.spawn(call_through::job(far.clone(), gate.path())), cluster.subscribe());
        let _held = gate.arrival();
        let queued = far.spawn(add::job(1, 2));
        let hub = children_of(std::process::id())
            .into_iter()
            .find(|it| ![here.pid(), stand.pid()].contains(it));
        signal(hub.unwrap(), Signal::SIGKILL);
        is_lost(queued.wait(), &["the leader's own bridge has ended"]);
        assert!(nested.wait().unwrap_err().origin().is_outcome_unknown());
        until(|| has_ended(far.pid()));
        let Some(Membership::Joined(fresh)) = changes.iter().nth(1) else { panic!() };
        assert_eq!(crate::peers::relay_through(&[&here, &fresh, &here]).wait().unwrap().len(), 3);
    });
}

#[test]
fn a_silent_cut_is_seen_on_both_sides_and_a_long_task_is_none() {
    let (stand, gate) = (Stand::new(&[]), Gate::new());
    let (host, tap) = stand.tapped();
    let (cluster, worker) = on(host.heartbeat_timeout(SILENCE));
    let mut running = worker.spawn(gate.job());
    let _held = gate.arrival();
    assert!(running.wait_timeout(SILENCE * 3 / 2).is_none());

    tap.cut(true);
    is_lost(running.wait(), &["no heartbeat"]);
    until(|| has_ended(worker.pid()) && stand.log().contains("no heartbeat"));
    tap.cut(false);
    until(|| cluster.workers().len() == 1);
    assert_eq!(cluster.pool().call(add::job(1, 2)).unwrap(), 3);
}

#[test]
fn deadlines_hold_while_a_bridge_is_stopped() {
    #[task]
    fn length(bytes: &[u8]) -> usize {
        bytes.len()
    }
    let stand = Stand::new(&[]);
    // A lost host would end the calls too, with another error.
    let host = stand.host().heartbeat_timeout(Duration::from_secs(3600));
    let (cluster, worker) = with_worker(local(0).cancel_grace(BRIEF).connect(host));
    pause(stand.pid());
    let soon = || std::time::Instant::now() + BRIEF;
    for bytes in [vec![0; 8], vec![0; 32 * MIB], vec![0; 8]] {
        fails(worker.call(length::job(&bytes).deadline(soon())), ErrorKind::TimedOut, &[]);
        fails(cluster.pool().call(length::job(&bytes).deadline(soon())), ErrorKind::TimedOut, &[]);
    }
    signal(stand.pid(), Signal::SIGCONT);
    assert_eq!(cluster.pool().call(add::job(1, 2).retries(1)).unwrap(), 3);
}

#[test]
fn altered_traffic_ends_the_link() {
    let stand = Stand::new(&[]);
    let (host, tap) = stand.tapped();
    let (_cluster, worker) = on(host);
    worker.call(add::job(1, 2)).unwrap();
    tap.alter();
    // A heartbeat may take the alteration, and the call come back first.
    let failure = std::iter::repeat_with(|| worker.call(add::job(1, 2))).find(Result::is_err);
    fails(failure.unwrap(), ErrorKind::WorkerDied, &["altered"]);
}

#[test]
fn what_a_lost_host_held_is_given_up_and_what_it_kept_is_lost() {
    #[task]
    fn hoard(value: Remote<Buffer<u8>>, sender: Sender<u8>) -> Result<()> {
        sender.send(1)?;
        std::mem::forget((value, sender));
        Ok(())
    }
    let (mut doomed, other) = (Stand::new(&[]), Stand::new(&[]));
    let (cluster, [here, far, victim]) =
        all_workers(local(1).connect(other.host()).connect(doomed.host()));
    let receivers = [&here, &far].map(|owner| {
        let (value, (sender, receiver)) =
            (owner.keep(new_buffer::job(MIB, 1)).unwrap(), owner.channel(4).unwrap());
        value.wait().unwrap();
        victim.call(hoard::job(value, sender)).unwrap();
        assert_eq!(receiver.recv().unwrap(), 1);
        assert!(owner.call(held::job()).unwrap() >= MIB);
        receiver
    });
    let kept = victim.put(1_u8).unwrap();
    doomed.kill();
    for (owner, receiver) in [&here, &far].into_iter().zip(receivers) {
        fails(receiver.recv(), ErrorKind::WorkerDied, &["a sender", "is lost"]);
        until(|| owner.call(held::job()).unwrap() < MIB);
    }
    fails(kept.fetch(), ErrorKind::WorkerDied, &["is lost"]);
    drop(cluster);
}

#[test]
fn a_pipeline_accounts_for_every_item_when_a_host_is_lost() {
    #[task]
    fn mark((number, log): (u64, std::path::PathBuf)) -> u64 {
        append(&log, number);
        number
    }
    #[task]
    fn keep(item: (u64, std::path::PathBuf)) -> (u64, std::path::PathBuf) {
        item
    }
    #[task]
    fn same(number: u64) -> u64 {
        number
    }
    const ITEMS: u64 = 300;
    for workers in [1, 2] {
        let (mut doomed, other, log) = (Stand::new(&[]), Stand::new(&[]), Log::new());
        let hosts = local(0)
            .connect(doomed.host().workers(0).name("doomed"))
            .connect(other.host().workers(0).name("other"));
        let cluster = hosts.start().unwrap();
        let middle = mark::stage().workers(workers).on(["doomed"]);
        let stages = cluster.pipeline().then(keep::stage().on(["other"])).then(middle);
        let pipeline = stages.then(same::stage().on(["local"])).start().unwrap();
        let (mut seen, mut lost) = (0, 0);
        for (number, result) in
            (0..).zip(pipeline.map((0..ITEMS).map(|n| (n, log.path().to_owned()))))
        {
            if number == ITEMS / 3 {
                doomed.restart(&[]);
            }
            match result {
                Ok(result) => assert_eq!(result, number),
                failure => {
                    is_lost(failure, &["mark"]);
                    lost += 1;
                }
            }
            seen += 1;
        }
        let mut runs = log.lines();
        runs.sort_unstable();
        assert!(runs.windows(2).all(|pair| pair[0] < pair[1]), "an item ran twice");
        assert!(seen == ITEMS && lost <= 8 * workers, "{seen} {lost}");
    }
}

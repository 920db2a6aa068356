//! Workers whose state does not let them go quietly.

use std::sync::mpsc::Receiver;
use std::time::Duration;

use ringleader::{Membership, WorkerId};

use crate::common::*;

const GRACE: Duration = Duration::from_millis(200);

#[data]
#[derive(Clone, Copy)]
enum OnDrop {
    Block,
    BlockOnOneThread,
    Panic,
}

struct Stubborn(OnDrop);

impl Drop for Stubborn {
    fn drop(&mut self) {
        // The first executor thread has a name, and the others have none.
        let is_first_thread = std::thread::current().name().is_some();
        match self.0 {
            OnDrop::BlockOnOneThread if is_first_thread => {}
            OnDrop::Block | OnDrop::BlockOnOneThread => _ = hang(),
            OnDrop::Panic => panic!("cannot flush"),
        }
    }
}

#[task(state)]
fn stubborn(on_drop: OnDrop) -> Stubborn {
    Stubborn(on_drop)
}

#[track_caller]
fn death_of(worker: WorkerId, changes: &Receiver<Membership>) -> Error {
    let end = changes.iter().find(|change| match change {
        Membership::Left(id) | Membership::Died(id, _) => *id == worker,
        _ => false,
    });
    let Some(Membership::Died(_, cause)) = end else { panic!("{end:?}") };
    cause
}

#[test]
fn a_recycled_worker_whose_state_blocks_is_killed_after_the_grace() {
    for (threads, on_drop) in [(1, OnDrop::Block), (2, OnDrop::BlockOnOneThread)] {
        let builder = builder(1).threads_per_worker(threads).init(stubborn::job(on_drop));
        let (cluster, worker) = with_worker(builder.recycle_after(1).shutdown_grace(GRACE));
        let changes = cluster.subscribe();
        let pids: Vec<_> = (0..3).map(|_| cluster.pool().call(pid::job()).unwrap()).collect();
        assert_mentions(death_of(worker.id(), &changes), &["state", "grace of 200ms"]);
        until(|| pids.iter().copied().all(has_ended));
    }
}

#[test]
fn a_recycled_worker_that_cannot_exit_is_killed_after_the_grace() {
    #[task]
    fn block_at_exit() {
        extern "C" fn block() {
            loop {
                std::thread::sleep(NEVER);
            }
        }
        // SAFETY: the function lasts as long as the program.
        assert_eq!(unsafe { libc::atexit(block) }, 0);
    }
    let (cluster, worker) = with_worker(builder(1).recycle_after(1).shutdown_grace(GRACE));
    let changes = cluster.subscribe();
    worker.call(block_at_exit::job()).unwrap();
    assert_mentions(death_of(worker.id(), &changes), &["exit", "grace of 200ms"]);
}

#[test]
fn the_grace_does_not_cut_short_the_jobs_of_a_recycled_worker() {
    let builder = builder(1).threads_per_worker(2).init(stubborn::job(OnDrop::Block));
    let (cluster, worker) = with_worker(builder.recycle_after(1).shutdown_grace(BRIEF));
    let (changes, gate) = (cluster.subscribe(), Gate::new());
    let (held, open) = (worker.spawn(gate.job()), gate.arrival());
    worker.call(pid::job()).unwrap();
    // The replacement's own grace begins later, so by its end the first worker's would be over.
    let Membership::Joined(next) = changes.recv().unwrap() else { panic!() };
    next.call(pid::job()).unwrap();
    death_of(next.id(), &changes);
    drop(open);
    assert_eq!(held.wait().unwrap(), worker.pid());
    assert_mentions(death_of(worker.id(), &changes), &["grace"]);
}

#[test]
fn a_state_that_blocks_or_panics_at_the_end_is_a_death_and_a_warning() {
    alone(|| {
        let transcript = Transcript::of_tracing();
        let endings: [fn(&Cluster); 2] =
            [|it| it.shutdown().unwrap(), |it| it.remove_workers(it.workers()).unwrap()];
        for (on_drop, threads, grace, cause) in [
            (OnDrop::Block, 1, GRACE, "grace of 200ms"),
            (OnDrop::Panic, 1, NEVER, "cannot flush"),
            (OnDrop::Panic, 2, NEVER, "cannot flush"),
        ] {
            for end in endings {
                let builder = builder(1).threads_per_worker(threads).shutdown_grace(grace);
                let (cluster, worker) = with_worker(builder.init(stubborn::job(on_drop)));
                let (changes, seen) = (cluster.subscribe(), transcript.text().len());
                end(&cluster);
                assert_mentions(death_of(worker.id(), &changes), &[cause]);
                drop(cluster);
                assert_mentions(&transcript.text()[seen..], &["WARN", "worker 2", cause]);
            }
        }
    });
}

#[test]
fn such_a_state_in_the_leader_is_a_warning() {
    alone(|| {
        let transcript = Transcript::of_tracing();
        for (on_drop, grace, cause) in
            [(OnDrop::Panic, NEVER, "cannot flush"), (OnDrop::Block, GRACE, "grace of 200ms")]
        {
            drop(local(0).shutdown_grace(grace).init(stubborn::job(on_drop)).start().unwrap());
            assert_mentions(transcript.text(), &["WARN", cause]);
        }
    });
}

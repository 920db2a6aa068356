//! `fork` with no `exec`, in a leader and in a task.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::{Duration, Instant};

use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::{ForkResult, Pid};
use ringleader::heap_usage;

use crate::common::*;

/// The child's pid in the parent, and `None` in the child.
fn fork() -> Option<Pid> {
    // SAFETY: glibc's allocator works in a child, and the tests' other threads hold no lock.
    match unsafe { nix::unistd::fork() }.unwrap() {
        ForkResult::Parent { child } => Some(child),
        ForkResult::Child => None,
    }
}

fn in_child(run: impl FnOnce()) -> Pid {
    fork().unwrap_or_else(|| {
        let has_failed = catch_unwind(AssertUnwindSafe(run)).is_err();
        // SAFETY: it touches no memory.
        unsafe { libc::_exit(has_failed.into()) }
    })
}

fn exit_code(child: Pid) -> i32 {
    match waitpid(child, None).unwrap() {
        WaitStatus::Exited(_, code) => code,
        other => panic!("{other:?}"),
    }
}

#[track_caller]
fn is_refused<T>(result: Result<T, impl Into<Error>>) {
    fails(result.map_err(Into::into), ErrorKind::Invalid, &["inherited through `fork`"]);
}

#[test]
fn forked_children_that_start_clusters_get_their_own_bytes() {
    alone(|| {
        let echo = |byte: u8| {
            let (_cluster, worker) = one_worker();
            for _ in 0..300 {
                let bytes = vec![byte; 100_000];
                assert!(*worker.view(echo_bytes::job(&bytes)).unwrap() == bytes);
            }
        };
        echo(0);
        let children = [1, 2].map(|byte| {
            in_child(|| {
                assert_eq!(heap_usage().unwrap().cached, 0);
                echo(byte);
            })
        });
        echo(3);
        assert_eq!(children.map(exit_code), [0, 0]);
    });
}

#[test]
fn what_a_child_inherits_is_refused_when_used_and_left_alone_when_dropped() {
    #[task]
    fn double(n: u64) -> u64 {
        2 * n
    }
    alone(|| {
        let (cluster, worker) = with_worker(builder(2).name("forked"));
        let (pool, gate) = (cluster.pool(), Gate::new());
        let (made, received) = (new_buffer(MIB, 1).unwrap(), worker.call(new_buffer::job(MIB, 2)));
        let view = worker.view(filled::job(MIB, 3)).unwrap();
        let remote = worker.put(4_u64).unwrap();
        let (sender, receiver) = cluster.leader().channel::<u64>(8).unwrap();
        let (far_sender, far_receiver) = worker.channel::<u64>(8).unwrap();
        sender.send(5).and_then(|()| far_sender.send(5)).unwrap();
        let pipeline = cluster.pipeline().then(double::stage()).start().unwrap();
        pipeline.send(3).unwrap();
        let mut map = pool.map((0..4).map(|n| add::job(n, 0)));
        assert_eq!(map.next().unwrap().unwrap(), 0);
        let (mut direct, open) = (worker.spawn(gate.job()), gate.arrival());
        let mut pooled = pool.spawn(add::job(3, 4));

        let Some(child) = fork() else {
            let has_failed = catch_unwind(AssertUnwindSafe(move || {
                is_refused(worker.call(add::job(1, 2)));
                is_refused(futures::executor::block_on(pool.call_async(add::job(1, 2))));
                is_refused(pool.map([add::job(1, 2)]).next().unwrap());
                is_refused(pool.keep(add::job(1, 2)));
                is_refused(pool.broadcast(add::job(1, 2)).remove(0));
                is_refused(direct.wait_timeout(NEVER).unwrap());
                is_refused(pooled.wait_timeout(NEVER).unwrap());
                assert!(map.count() <= 3);
                is_refused(remote.fetch());
                [&sender, &far_sender].into_iter().for_each(|it| is_refused(it.send(0)));
                [&receiver, &far_receiver].into_iter().for_each(|it| is_refused(it.recv()));
                is_refused(pipeline.send(0));
                is_refused(pipeline.recv().unwrap());
                is_refused(cluster.add_workers(1));
                is_refused(cluster.shutdown());
                assert!(cluster.workers().is_empty() && !worker.is_alive());
                let (_own, own_worker) = one_worker();
                is_refused(own_worker.call(is_all::job(made.clone(), 1)));
                let reading = catch_unwind(AssertUnwindSafe(|| made[0])).unwrap_err();
                assert_mentions(reading.downcast::<String>().unwrap(), &["`fork`"]);
                is_refused(view.into_owned());
                drop(received);
            }));
            // SAFETY: it touches no memory.
            unsafe { libc::_exit(has_failed.is_err().into()) }
        };
        assert_eq!(exit_code(child), 0);

        drop(open);
        assert_eq!(direct.wait().unwrap(), worker.pid());
        assert_eq!(pooled.wait().unwrap(), 7);
        assert_eq!(map.map(Result::unwrap).collect::<Vec<_>>(), [1, 2, 3]);
        // These would reuse the memory of any block that the child had given up.
        let _others = [new_buffer(MIB, 9), worker.call(new_buffer::job(2 * MIB, 9))];
        assert!(is_all(made, 1) && is_all(received.unwrap(), 2) && view.iter().all(|&it| it == 3));
        assert_eq!(remote.fetch().unwrap(), 4);
        assert_eq!([receiver, far_receiver].map(|it| it.recv().unwrap()), [5, 5]);
        assert_eq!(pipeline.recv().unwrap().unwrap(), 6);
        assert_eq!(cluster.workers().len(), 2);
    });
}

/// Returns how the child has ended, which leaves the task in the way that `how` says.
#[task]
fn fork_and_leave(how: u8, context: &Context) -> Result<i32, String> {
    match (fork(), how) {
        (Some(child), _) => Ok(exit_code(child)),
        (None, 0) => Ok(-1),
        (None, 1) => Err("the child fails".into()),
        (None, 2) => panic!("the child panics"),
        (None, _) => {
            is_refused(context.leader());
            Ok(-1)
        }
    }
}

#[test]
fn a_child_that_leaves_its_task_exits_and_runs_no_job() {
    let (_cluster, worker) = one_worker();
    let (log, gate) = (Log::new(), Gate::new());
    let first = worker.spawn(gate.job());
    let forks = [0, 1, 2, 3].map(|how| worker.spawn(fork_and_leave::job(how)));
    let queued: Vec<_> = (0..500).map(|line| worker.spawn(log.job(line))).collect();
    drop(gate.arrival());
    first.wait().unwrap();
    assert_eq!(forks.map(|it| it.wait().unwrap()), [0, 1, 101, 0]);
    queued.into_iter().for_each(|it| _ = it.wait().unwrap());
    assert_eq!(log.lines(), (0..500).collect::<Vec<_>>());
    assert_eq!(worker.keep(fork_and_leave::job(0)).unwrap().fetch().unwrap(), 0);
}

#[test]
fn a_child_that_leaves_a_stage_exits() {
    let cluster = start(1);
    let pipeline = cluster.pipeline().then(fork_and_leave::stage()).start().unwrap();
    assert_eq!(pipeline.map([2, 0, 1]).map(Result::unwrap).collect::<Vec<_>>(), [101, 0, 1]);
}

#[test]
fn workers_end_with_a_leader_whose_fork_lives_on() {
    alone(|| {
        let log = Log::new();
        let leader = in_child(|| {
            let (_cluster, worker) = one_worker();
            let _running = worker.spawn(hang::job());
            let sleeper = in_child(|| std::thread::sleep(Duration::from_secs(60)));
            append(log.path(), worker.pid().into());
            append(log.path(), sleeper.as_raw() as u64);
            hang();
        });
        until(|| std::fs::read_to_string(log.path()).unwrap().matches('\n').count() == 2);
        let [worker, sleeper] = [0, 1].map(|at| log.lines()[at] as u32);
        signal(leader.as_raw() as u32, Signal::SIGKILL);
        let began = Instant::now();
        until(|| has_ended(worker) || began.elapsed() > Duration::from_secs(30));
        let outcome = [worker, sleeper].map(has_ended);
        signal(sleeper, Signal::SIGKILL);
        assert_eq!(outcome, [true, false]);
    });
}

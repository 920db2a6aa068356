//! Processes that may start no more threads.

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::unistd::{Uid, geteuid, setresuid};

use crate::common::*;

/// Runs `test` while this process can start no thread and no process.
pub fn without_threads<T>(test: impl FnOnce() -> T) -> T {
    let (user, (soft, hard)) = (geteuid(), getrlimit(Resource::RLIMIT_NPROC).unwrap());
    // The limit does not bind root.
    let bound = if user.is_root() { Uid::from_raw(65534) } else { user };
    setrlimit(Resource::RLIMIT_NPROC, 0, hard).and(setresuid(bound, bound, user)).unwrap();
    let result = test();
    setresuid(user, user, user).and(setrlimit(Resource::RLIMIT_NPROC, soft, hard)).unwrap();
    result
}

#[task]
fn ask(worker: Worker) -> ringleader::Result<u64> {
    worker.call(add::job(1, 2))
}

#[test]
fn a_call_of_a_leader_that_can_start_no_thread_fails_and_works_once_it_can() {
    alone(|| {
        let (cluster, worker) = one_worker();
        let from_worker = || worker.call(ask::job(cluster.leader()));
        without_threads(|| {
            for _ in 0..2 {
                assert_mentions(from_worker().unwrap_err(), &["cannot start a thread"]);
                fails(ask(cluster.leader()), ErrorKind::Launch, &["cannot start a thread"]);
            }
        });
        assert_eq!([from_worker().unwrap(), ask(cluster.leader()).unwrap()], [3, 3]);
    });
}

#[test]
fn starting_and_replacing_workers_fail_with_the_cause_and_recover() {
    alone(|| {
        let (builder, (cluster, _)) = (local(1), one_worker());
        without_threads(|| {
            assert_mentions(builder.start().unwrap_err(), &["temporarily unavailable"]);
            fails(cluster.pool().call(crash::job()), ErrorKind::WorkerDied, &[]);
            fails(cluster.pool().call(pid::job()), ErrorKind::Launch, &["cannot start a thread"]);
        });
        until(|| !cluster.workers().is_empty());
        assert_eq!(cluster.pool().call(add::job(1, 2)).unwrap(), 3);
    });
}

/// Lets this process map so many more bytes. An executor thread's stack takes 8 MiB.
fn leave_room(bytes: usize) {
    let used: u64 = status_of(pid(), "VmData").parse().unwrap();
    let hard = getrlimit(Resource::RLIMIT_DATA).unwrap().1;
    setrlimit(Resource::RLIMIT_DATA, (used << 10) + bytes as u64, hard).unwrap();
}

#[test]
fn a_leader_that_can_start_only_some_of_its_threads_runs_jobs_on_those() {
    alone(|| {
        let (cluster, worker) = with_worker(builder(1).threads_per_worker(8).shutdown_grace(NEVER));
        let transcript = Transcript::of_tracing();
        leave_room(22 * MIB);
        assert_eq!(worker.call(ask::job(cluster.leader())).unwrap(), 3);
        assert_eq!(ask(cluster.leader()).unwrap(), 3);
        drop(cluster);
        assert_mentions(transcript.text(), &["WARN", "cannot start a thread"]);
    });
}

#[test]
fn an_init_job_whose_thread_cannot_start_fails_the_start() {
    #[task]
    fn prepare() {}
    alone(|| {
        let crowded = |builder: ClusterBuilder| {
            builder.threads_per_worker(64).init(prepare::job()).shutdown_grace(NEVER)
        };
        let (in_worker, in_leader) = (crowded(builder(1)), crowded(local(0)));
        let cause = ["cannot start a thread"];
        fails(in_worker.memory_limit(64 * MIB).start(), ErrorKind::Launch, &cause);
        leave_room(68 * MIB);
        fails(in_leader.start(), ErrorKind::Launch, &cause);
    });
}

//! How many workers, threads and jobs a cluster has, and what it remembers of them.

use std::cell::Cell;
use std::io::Write;

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use ringleader::{Result, Topology};

use crate::common::*;
use crate::peers::relay_through;

#[test]
fn the_4097th_worker_is_refused_before_any_is_started() {
    capped(|| {
        fails(local(4097).start(), ErrorKind::TooLarge, &["4097", "4096"]);
        let (cluster, worker) = one_worker();
        // A count that is allowed gets as far as this limit.
        setrlimit(Resource::RLIMIT_NOFILE, 40, 40).unwrap();
        fails(cluster.add_workers(4096), ErrorKind::TooLarge, &["limit of 4096"]);
        fails(cluster.add_workers(4095), ErrorKind::Launch, &["ulimit -n"]);
        assert_eq!(children_of(std::process::id()), [worker.pid()]);
    });
}

#[test]
fn workers_that_are_still_starting_count_toward_the_limit() {
    capped(|| {
        let gate = Gate::new();
        let wait = ["-c", "read line <\"$0\"", gate.path().to_str().unwrap()].map(String::from);
        let cluster = local(0).program("sh").args(wait).start().unwrap();
        setrlimit(Resource::RLIMIT_NOFILE, 40, 40).unwrap();
        std::thread::scope(|scope| {
            let first = scope.spawn(|| cluster.add_workers(1));
            let held = gate.arrival();
            fails(cluster.add_workers(4096), ErrorKind::TooLarge, &["limit of 4096"]);
            drop(held);
            fails(first.join().unwrap(), ErrorKind::Launch, &["exited before it greeted"]);
        });
        fails(cluster.add_workers(4096), ErrorKind::Launch, &["ulimit -n"]);
    });
}

#[test]
#[ignore = "it starts 4,096 processes, and needs `ulimit -Hn` of 29,000"]
fn a_cluster_has_4096_workers() {
    capped_at(1024, || {
        const WORKERS: usize = 4096;
        let hard = getrlimit(Resource::RLIMIT_NOFILE).unwrap().1;
        assert!(hard >= 6 * WORKERS as u64 + 400, "`ulimit -Hn` is only {hard}");
        let cluster = builder(WORKERS).startup_timeout(NEVER).start().unwrap();
        fails(cluster.add_workers(4097 - WORKERS), ErrorKind::TooLarge, &["limit of 4096"]);
        let sums = cluster.pool().broadcast(add::job(1, 0));
        assert_eq!(sums.into_iter().map(Result::unwrap).sum::<u64>(), WORKERS as u64);
    });
}

#[test]
fn a_worker_has_64_threads() {
    capped(|| {
        fails(local(1).threads_per_worker(65).start(), ErrorKind::Invalid, &["1 to 64", "65"]);
        let (_cluster, worker) = with_worker(local(1).threads_per_worker(64));
        let gates: Vec<_> = (0..64).map(|_| Gate::new()).collect();
        let pending: Vec<_> = gates.iter().map(|gate| worker.spawn(gate.job())).collect();
        drop(gates.iter().map(Gate::arrival).collect::<Vec<_>>());
        assert!(pending.into_iter().all(|it| it.wait().unwrap() == worker.pid()));
    });
}

#[test]
fn a_queue_takes_1024_jobs_and_can_be_set_to_2_to_the_24() {
    capped(|| {
        fails(local(1).queue_limit((1 << 24) + 1).start(), ErrorKind::Invalid, &["16777216"]);
        for (builder, has_room) in [(local(1), false), (local(1).queue_limit(1 << 24), true)] {
            let ((_cluster, worker), gate) = (with_worker(builder), Gate::new());
            let (_first, held) = (worker.spawn(gate.job()), gate.arrival());
            let rest: Vec<_> =
                (1..1024).map(|n| worker.try_spawn(add::job(n, 0)).unwrap()).collect();
            let further = worker.try_spawn(add::job(1, 2)).map_err(Error::from);
            drop(held);
            match has_room {
                true => assert_eq!(further.unwrap().wait().unwrap(), 3),
                false => drop(fails(further, ErrorKind::Full, &["add"])),
            }
            assert!(rest.into_iter().map(|it| it.wait().unwrap()).eq(1..1024));
        }
    });
}

#[test]
fn a_map_reads_4096_jobs_ahead_for_each_worker() {
    capped(|| {
        let (cluster, gate, read) = (start(2), Gate::new(), Cell::new(0));
        let jobs = [gate.job()].into_iter().chain(std::iter::repeat_with(pid::job)).inspect(|_| {
            read.set(read.get() + 1);
            if read.get() == 8192 {
                drop(gate.arrival());
            }
        });
        cluster.pool().map(jobs).next().unwrap().unwrap();
        assert_eq!(read.get(), 8192);
    });
}

#[test]
fn many_threads_lower_the_depth_of_calls() {
    capped(|| {
        for (threads, depth) in [(7, 128), (8, 126), (64, 14)] {
            let (_cluster, worker) = with_worker(local(1).threads_per_worker(threads));
            let nest = |depth: usize| relay_through(&vec![&worker; depth + 1]).wait();
            let why = format!("nested more than {depth} deep");
            let error = fails(nest(depth + 1), ErrorKind::Failed, &[&why]);
            assert_eq!(error.origin().kind(), ErrorKind::TooLarge);
            assert_eq!(nest(depth).unwrap().len(), depth + 1);
        }
    });
}

/// Both go into the worker's greeting.
#[test]
fn a_worker_has_1000_pairs_beside_8_kib_of_artifacts() {
    #[task]
    fn is_empty(artifact: &str, context: &Context) -> Result<bool> {
        Ok(context.artifact(artifact)?.is_empty())
    }
    capped(|| {
        let file = tempfile::NamedTempFile::new().unwrap();
        let path = file.path().canonicalize().unwrap();
        // A space stands between the name and the path.
        let name = "n".repeat(8192 - 1 - path.as_os_str().len());
        let start = |pairs: u64, name: &str| {
            let others = (1..pairs).map(|n| u64::MAX - n).chain([3]);
            let topology = Topology::pairs(others.map(|other| (2, other)));
            local(2).topology(topology).artifact(name, &path).start()
        };
        fails(start(1001, &name), ErrorKind::TooLarge, &["worker 2", "1000 pairs"]);
        fails(start(1000, &format!("{name}n")), ErrorKind::Launch, &["artifacts", "8192 bytes"]);
        let cluster = start(1000, &name).unwrap();
        let [a, b] = cluster.workers().try_into().unwrap();
        assert!(a.call(is_empty::job(&name)).unwrap());
        relay_through(&[&a, &b]).wait().unwrap();
    });
}

#[task]
fn cause_of_end(other: Worker) -> (String, Option<String>) {
    let error = fails(other.call(pid::job()), ErrorKind::WorkerDied, &[]);
    (error.to_string(), error.stderr().map(Into::into))
}

#[task]
fn last_words(text: &str) {
    std::io::stderr().write_all(text.as_bytes()).unwrap();
    crash();
}

#[test]
fn a_death_has_8_kib_of_stderr_and_800_bytes_for_other_workers() {
    capped(|| {
        let (_cluster, [witness, victims @ ..]) =
            all_workers::<5>(local(5).replace_dead_workers(false));
        for (victim, len) in victims.into_iter().zip([800usize, 801, 8192, 8193]) {
            let text = format!("<{}>", "x".repeat(len - 2));
            let last = |most| &text[len.saturating_sub(most)..];
            let error = fails(victim.call(last_words::job(&text)), ErrorKind::WorkerDied, &[]);
            assert_eq!(error.stderr(), Some(last(8192)));
            let (_, stderr) = witness.call(cause_of_end::job(victim)).unwrap();
            assert_eq!(stderr.as_deref(), Some(last(800)));
        }
    });
}

#[test]
#[ignore = "it starts 258 processes"]
fn a_worker_knows_why_the_last_256_have_ended() {
    capped(|| {
        let cluster = local(258).replace_dead_workers(false).start().unwrap();
        let workers = cluster.workers();
        let cause = |at: usize| workers[0].call(cause_of_end::job(workers[at].clone())).unwrap().0;
        workers[1..].iter().for_each(kill);
        // Once it has heard of the last death, it has heard of all.
        assert_mentions(cause(257), &["SIGKILL"]);
        assert_mentions(cause(2), &["SIGKILL"]);
        assert_mentions(cause(1), &["its process has ended"]);
    });
}

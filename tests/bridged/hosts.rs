//! What is different about workers on other hosts.

use std::os::unix::fs::FileExt;

use ringleader::{Host, Pending, Remote, Result};

use crate::behaviour::peers::{relay_through, same_memory};
use crate::common::*;
use crate::stand::{Stand, on};
use crate::tap::contains;

#[test]
fn local_and_remote_workers_share_one_pool() {
    let (first, second) = (Stand::new(&[]), Stand::new(&[]));
    let cluster = local(1).connect(first.host().workers(2).name("first")).start().unwrap();
    let later = cluster.connect(Host::bridge(second.address, &second.key)).unwrap();
    assert_eq!(later.len(), second.host().ping().unwrap().cores);
    assert_eq!(cluster.hosts(), ["first".to_owned(), second.address.to_string()]);
    let added = [cluster.add_workers(1), cluster.add_workers_on("first", 1)]
        .map(|it| it.unwrap().remove(0));
    assert_eq!(added.each_ref().map(|it| cluster.host_of(it).unwrap()), ["local", "first"]);
    assert_eq!(added.each_ref().map(Worker::is_local), [true, false]);
    fails(cluster.add_workers_on("third", 1), ErrorKind::Invalid, &["third", "no host"]);

    let gates: Vec<_> = cluster.workers().iter().map(|_| Gate::new()).collect();
    let pending: Vec<_> = gates.iter().map(|gate| cluster.pool().spawn(gate.job())).collect();
    drop(gates.iter().map(Gate::arrival).collect::<Vec<_>>());
    let mut pids: Vec<_> = pending.into_iter().map(|it| it.wait().unwrap()).collect();
    pids.retain(|&pid| cluster.workers().iter().filter(|it| it.pid() == pid).count() == 1);
    pids.sort_unstable();
    pids.dedup();
    assert_eq!(pids.len(), gates.len());
}

#[test]
fn a_bridge_starts_nothing_by_itself_and_each_clients_workers_end_with_it() {
    let stand = Stand::new(&[]);
    let idle = stand.host().ping().unwrap();
    assert_eq!(
        (idle.version.as_str(), idle.jobs_served, idle.clients),
        (env!("CARGO_PKG_VERSION"), 0, 0)
    );
    assert!(
        idle.target.starts_with(std::env::consts::ARCH)
            && idle.memory > 0
            && !idle.round_trip.is_zero()
    );
    assert!(children_of(stand.pid()).is_empty());

    let ((first, a), (_second, b)) = (on(stand.host()), on(stand.host()));
    assert_ne!(a.call(pid::job()).unwrap(), b.call(pid::job()).unwrap());
    let busy = stand.host().ping().unwrap();
    assert!(busy.clients == 2 && busy.uptime > idle.uptime);
    drop(first);
    assert_eq!(children_of(stand.pid()), [b.pid()]);
    until(|| stand.host().ping().unwrap().clients == 1);
    assert_eq!(stand.host().ping().unwrap().jobs_served, 2);
    assert_eq!(b.call(add::job(1, 2)).unwrap(), 3);
}

#[test]
fn a_cluster_has_a_bridge_only_while_it_has_other_hosts() {
    alone(|| {
        let (stand, cluster) = (Stand::new(&[]), local(1).start().unwrap());
        let children = || children_of(std::process::id()).len();
        assert_eq!(children(), 2);
        cluster.connect(stand.host()).unwrap();
        cluster.connect(stand.host()).unwrap();
        assert_eq!(children(), 3);
        drop(cluster);
        assert_eq!(children(), 1);
    });
}

#[test]
fn clients_that_come_and_go_leave_nothing_in_a_bridge() {
    let stand = Stand::new(&[]);
    let costs = || {
        let maps = std::fs::read_to_string(format!("/proc/{}/maps", stand.pid())).unwrap();
        (
            std::fs::read_dir(format!("/proc/{}/fd", stand.pid())).unwrap().count(),
            maps.matches("memfd").count(),
        )
    };
    let before = costs();
    for _ in 0..5 {
        let cluster = local(1).connect(stand.host().workers(2)).start().unwrap();
        let [here, a, b] = cluster.workers().try_into().unwrap();
        let _kept = (a.put(new_buffer(MIB, 1).unwrap()).unwrap(), here.channel::<u8>(1).unwrap());
        relay_through(&[&a, &here, &b, &a]).wait().unwrap();
    }
    until(|| costs() == before);
}

#[test]
fn workers_of_one_host_share_memory_and_a_buffer_crosses_once() {
    let stand = Stand::new(&[]);
    let (host, tap) = stand.tapped();
    let cluster = local(0).connect(host.workers(3)).start().unwrap();
    let [a, b, _] = cluster.workers().try_into().unwrap();
    assert!(a.call(same_memory::job(b.clone())).unwrap());
    assert!(tap.bytes() < MIB / 8);

    let buffer = new_buffer(4 * MIB, 5).unwrap();
    for _ in 0..3 {
        assert!(
            cluster
                .pool()
                .broadcast(is_all::job(buffer.clone(), 5))
                .into_iter()
                .all(Result::unwrap)
        );
    }
    assert!(b.call(is_all::job(buffer.slice(MIB..2 * MIB), 5)).unwrap());
    assert_eq!(tap.bytes() / MIB, 4);
    // The next one has the same address.
    drop(buffer);
    assert!(a.call(is_all::job(new_buffer(4 * MIB, 6).unwrap(), 6)).unwrap());
    assert_eq!(tap.bytes() / MIB, 8);
}

#[test]
fn a_pool_prefers_the_host_that_has_the_data() {
    #[task]
    fn pid_with(_buffer: Buffer<u8>) -> u32 {
        std::process::id()
    }
    #[task]
    fn pid_beside(_value: Remote<u8>) -> u32 {
        std::process::id()
    }
    let stands = [(); 3].map(|()| Stand::new(&[]));
    let cluster =
        stands.iter().fold(local(0), |it, stand| it.connect(stand.host())).start().unwrap();
    for worker in cluster.workers() {
        let (buffer, value) = (new_buffer(MIB, 1).unwrap(), worker.put(1).unwrap());
        worker.call(pid_with::job(buffer.clone())).unwrap();
        assert_eq!(cluster.pool().call(pid_with::job(buffer)).unwrap(), worker.pid());
        assert_eq!(cluster.pool().call(pid_beside::job(value)).unwrap(), worker.pid());
    }
}

#[test]
fn hosts_talk_directly_or_else_through_the_leaders_bridge() {
    #[task]
    fn send_to(other: Worker) -> Result<bool> {
        other.call(is_all::job(new_buffer(8 * MIB, 1)?, 1))
    }
    // A plain host is not given the way into an encrypted one.
    for (settings, is_direct) in [(&[][..], true), (&["plain"], false)] {
        let (from, to) = (Stand::new(settings), Stand::new(&[]));
        let (host, tap) = from.tapped();
        let host = if is_direct { host } else { host.plain() };
        let (cluster, [a, b]) = all_workers(local(0).connect(host).connect(to.host()));
        assert!(a.call(send_to::job(b.clone())).unwrap());
        assert_eq!(tap.bytes() < MIB, is_direct);
        assert!(b.call(send_to::job(a)).unwrap());
        drop(cluster);
    }
}

#[test]
fn stages_run_on_the_hosts_that_they_are_given() {
    #[task]
    fn sign(mut pids: Vec<u32>) -> Vec<u32> {
        pids.push(std::os::unix::process::parent_id());
        pids
    }
    let stand = Stand::new(&[]);
    let cluster = local(0).connect(stand.host().workers(0).name("far")).start().unwrap();
    let stages = cluster.pipeline().then(sign::stage()).then(sign::stage().on(["local"]));
    let pipeline = stages.then(sign::stage().on(["far"])).start().unwrap();
    pipeline.send(Vec::new()).unwrap();
    assert_eq!(pipeline.recv().unwrap().unwrap(), [stand.pid(), std::process::id(), stand.pid()]);
    fails(
        cluster.pipeline().then(sign::stage().on(["near"])).start(),
        ErrorKind::Invalid,
        &["near", "sign"],
    );
}

/// The first record of one of the rings of the links that this process has, less its stamp.
pub fn first_records(ring: u64) -> Vec<Vec<u8>> {
    let (maps, memory) = (
        std::fs::read_to_string("/proc/self/maps").unwrap(),
        std::fs::File::open("/proc/self/mem").unwrap(),
    );
    let read = |line: &str| {
        let start = u64::from_str_radix(line.split('-').next().unwrap(), 16).unwrap();
        let mut record = vec![0; 256];
        memory.read_exact_at(&mut record, start + 8 * (20992 + 16384 * ring + 1)).unwrap();
        // The header and the body's length, the bytes that concern only the ring, and the body.
        let len = usize::from(u16::from_le_bytes([record[20], record[21]]));
        [&record[..22], &record[24..24 + len]].concat()
    };
    maps.lines().filter(|line| line.contains("ringleader-link")).map(read).collect()
}

#[test]
fn headers_and_bodies_are_the_same_bytes_in_a_ring_and_on_plain_tcp() {
    alone(|| {
        let secret = b"the same bytes on every transport";
        for is_plain in [true, false] {
            let stand = Stand::new(if is_plain { &["plain"] } else { &[] });
            let (host, tap) = stand.tapped();
            let cluster =
                local(1).connect(if is_plain { host.plain() } else { host }).start().unwrap();
            for worker in cluster.workers() {
                assert_eq!(worker.call(echo_bytes::job(secret)).unwrap(), secret);
            }
            // The leader's jobs, and the workers' replies.
            for (way, ring) in [0, 3].into_iter().enumerate() {
                let [one, other] = first_records(ring).try_into().unwrap();
                assert!(one == other && contains(&one, secret));
                assert_eq!(contains(&tap.recordings()[0][way], &one), is_plain);
                assert_eq!(contains(&tap.recordings()[0][way], secret), is_plain);
            }
        }
    });
}

#[test]
fn a_stalled_worker_holds_up_no_other_and_fills_no_bridge() {
    const JOBS: usize = 400;
    let stand = Stand::new(&[]);
    let (_cluster, [slow, fast]) = all_workers(local(0).connect(stand.host().workers(2)));
    pause(slow.pid());
    let large: Vec<_> = (0..JOBS)
        .map(|n| slow.spawn(is_all::job(new_buffer(MIB, n as u8).unwrap(), n as u8)))
        .collect();
    let small: Vec<_> = (0..600).map(|_| slow.spawn(echo_bytes::job([1; 2000]))).collect();
    let megabytes = |field| status_of(stand.pid(), field).parse::<usize>().unwrap() / 1024;
    until(|| megabytes("RssShmem") >= 90);
    for n in 0..500 {
        assert_eq!(fast.call(add::job(n, 1)).unwrap(), n + 1);
    }
    assert!(fast.call(is_all::job(new_buffer(8 * MIB, 1).unwrap(), 1)).unwrap());
    assert!(megabytes("RssShmem") < 110 && megabytes("RssAnon") < 16);
    // It has not left the leader, so it is taken back at once.
    let last = slow.spawn(add::job(1, 2));
    last.cancel();
    fails(last.wait(), ErrorKind::Cancelled, &[]);

    signal(slow.pid(), Signal::SIGCONT);
    assert!(large.into_iter().all(|it| it.wait().unwrap()));
    assert!(small.into_iter().map(Pending::wait).all(|it| it.unwrap().len() == 2000));
    until(|| megabytes("RssShmem") < 8);
}

#[test]
fn results_that_nobody_waits_for_do_not_hold_a_worker_up() {
    let (stand, log) = (Stand::new(&[]), Log::new());
    let (_cluster, worker) = on(stand.host());
    let sizes = [[2000].repeat(500), [8 * MIB].repeat(30)].concat();
    let pending: Vec<_> = sizes.iter().map(|&len| worker.spawn(new_buffer::job(len, 1))).collect();
    let _last = worker.spawn(log.job(1));
    until(|| log.lines() == [1]);
    assert!(pending.into_iter().map(|it| it.wait().unwrap().len()).eq(sizes));
}

#[test]
fn frames_that_only_a_bridge_reads_never_fill_a_lane() {
    #[task]
    fn drop_all(values: Vec<Remote<u8>>) -> usize {
        values.len()
    }
    let (stand, gate) = (Stand::new(&[]), Gate::new());
    let (cluster, worker) = on(stand.host());
    let values: Vec<_> = (0..2000).map(|_| cluster.leader().put(1).unwrap()).collect();
    worker.call(add::job(1, 2)).unwrap();
    assert_eq!(worker.call(drop_all::job(values)).unwrap(), 2000);
    // Each of these is an inspection, and finds a job that has been told to stop already.
    let running = worker.spawn(gate.job());
    let held = gate.arrival();
    assert_eq!((0..3000).map(|_| worker.interrupt()).sum::<usize>(), 1);
    drop(held);
    fails(running.wait(), ErrorKind::Cancelled, &[]);
}

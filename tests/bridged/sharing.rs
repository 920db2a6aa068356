//! One standing worker for many clusters.

use std::os::unix::fs::PermissionsExt;

use ringleader::{Host, Result};

use crate::behaviour::peers::relay_through;
use crate::common::*;
use crate::stand::{Stand, on};

struct Visits(u64);

#[task(state)]
fn begin_at(first: u64) -> Visits {
    Visits(first)
}

#[task]
fn visit(#[state] visits: &mut Visits) -> u64 {
    visits.0 += 1;
    visits.0
}

#[task]
fn swap(buffer: Buffer<u8>) -> Option<Buffer<u8>> {
    static KEPT: std::sync::Mutex<Option<Buffer<u8>>> = std::sync::Mutex::new(None);
    KEPT.lock().unwrap().replace(buffer)
}

/// By its address, and through its socket.
fn ways(stand: &Stand) -> [Host; 2] {
    [stand.host().shared(), Host::socket(stand.path("socket"))]
}

#[test]
fn its_actors_futures_and_streams_belong_to_their_client() {
    use crate::behaviour::actors::CounterActor;
    let (stand, log) = (Stand::new(&["socket"]), Log::new());
    let clients = ways(&stand).map(|host| with_worker(local(0).connect(host)));
    let counters =
        clients.each_ref().map(|it| it.1.create(CounterActor::logging(log.path())).unwrap());
    let slow = counters.each_ref().map(|it| it.add_slowly(3, BRIEF).spawn());
    assert_eq!(slow.map(|it| it.wait().unwrap()), [3, 3]);
    let [(first, _), _second] = clients;
    drop(first);
    until(|| log.lines() == [3]);
    assert_eq!(counters[1].seen().collect::<Result<Vec<_>>>().unwrap(), [3]);
}

#[test]
fn successive_and_simultaneous_clients_share_its_state() {
    let stand = Stand::new(&["socket"]);
    assert!(children_of(stand.pid()).is_empty());
    let client =
        |host| with_worker(local(0).threads_per_worker(2).init(begin_at::job(100)).connect(host));
    for (count, host) in (101..).zip(ways(&stand)) {
        let (cluster, worker) = client(host);
        let changes = cluster.subscribe();
        assert_eq!(worker.call(visit::job()).unwrap(), count);
        drop(cluster);
        assert!(matches!(changes.recv().unwrap(), ringleader::Membership::Left(_)));
    }
    let clients = [ways(&stand), ways(&stand)].concat().into_iter().map(client).collect::<Vec<_>>();
    std::thread::scope(|scope| {
        for (_, worker) in &clients {
            scope.spawn(|| (0..250).try_for_each(|_| worker.call(visit::job()).map(drop)).unwrap());
        }
    });
    assert_eq!(clients[0].1.call(visit::job()).unwrap(), 1103);
    assert_eq!(children_of(stand.pid()), [clients[0].1.pid()]);
    let (_cluster, restarted) =
        with_worker(local(0).init(begin_at::job(5)).connect(stand.host().shared()));
    assert_eq!(restarted.call(visit::job()).unwrap(), 6);
}

#[test]
fn its_socket_is_private_and_leads_to_shared_memory() {
    #[task]
    fn echo(buffer: Buffer<u8>) -> Buffer<u8> {
        buffer
    }
    let mut stand = Stand::new(&["socket"]);
    stand.restart(&["socket"]);
    assert_eq!(stand.path("socket").metadata().unwrap().permissions().mode() & 0o777, 0o600);
    let (cluster, worker) = on(Host::socket(stand.path("socket")));
    let buffer = new_buffer(MIB, 1).unwrap();
    assert_eq!(worker.call(echo::job(buffer.clone())).unwrap().as_ptr(), buffer.as_ptr());
    assert!(worker.is_local());
    fails(cluster.connect(Host::socket(stand.path("socket"))), ErrorKind::Refused, &["already"]);
    fails(
        cluster.connect(Host::socket(stand.path("none"))),
        ErrorKind::Launch,
        &["none", "cannot connect"],
    );
    assert_eq!(worker.call(add::job(1, 2)).unwrap(), 3);
}

#[test]
fn what_it_keeps_outlives_the_client_that_sent_it() {
    let stand = Stand::new(&["socket"]);
    for (round, host) in (0..).zip([ways(&stand), ways(&stand)].concat()) {
        let (_cluster, worker) = on(host);
        let _scribble = new_buffer(MIB, 99).unwrap();
        let kept = worker.call(swap::job(new_buffer(MIB, round).unwrap())).unwrap();
        assert_eq!(kept.map(|it| is_all(it, round - 1)), (round > 0).then_some(true));
    }
}

#[test]
fn it_is_a_full_member_of_each_cluster() -> Result<()> {
    let stand = Stand::new(&["socket"]);
    let clients =
        ways(&stand).map(|host| all_workers(local(1).connect(stand.host()).connect(host)));
    for (cluster, [here, fresh, shared]) in &clients {
        relay_through(&[shared, here, shared, fresh, shared, &cluster.leader(), shared]).wait()?;
        let (sender, receiver) = shared.channel(1)?;
        sender.send(shared.keep(add::job(1, 2))?)?;
        assert_eq!(receiver.recv()?.fetch()?, 3);
    }
    Ok(())
}

#[test]
fn only_a_job_that_must_be_killed_costs_the_others_its_state() {
    let stand = Stand::new(&["socket"]);
    let client = |host| {
        with_worker(
            local(0).cancel_grace(BRIEF).shutdown_grace(BRIEF).init(begin_at::job(0)).connect(host),
        )
    };
    for host in ways(&stand) {
        let ((cluster, bystander), gate) = (client(stand.host().shared()), Gate::new());
        let (leaving, worker) = client(host.clone());
        let abandoned = worker.spawn(gate.job());
        let held = gate.arrival();
        drop(leaving);
        assert!(fails(abandoned.wait(), ErrorKind::Closed, &["shut down"]).is_outcome_unknown());
        drop(held);
        assert_eq!(bystander.call(visit::job()).unwrap(), 1);

        let (_impatient, worker) = client(host);
        fails(worker.call(hang::job().timeout(BRIEF)), ErrorKind::TimedOut, &["killed"]);
        until(|| !bystander.is_alive());
        assert_ne!(cluster.pool().call(pid::job()).unwrap(), bystander.pid());
    }
}

#[test]
fn a_client_that_reads_nothing_holds_up_no_other() {
    alone(|| {
        let (stand, gate) = (Stand::new(&["socket"]), Gate::new());
        let ((_first, stalled), (_second, other)) =
            (on(stand.host().shared()), on(Host::socket(stand.path("socket"))));
        let running = stalled.spawn(gate.job());
        let held = gate.arrival();
        let pending: Vec<_> = (0..300).map(|_| stalled.spawn(filled::job(2000, 1))).collect();
        // Its answer follows those jobs.
        stalled.channel::<()>(0).unwrap();
        let hub =
            children_of(std::process::id()).into_iter().find(|&it| it != stand.pid()).unwrap();
        pause(hub);
        drop(held);
        (0..1000).for_each(|n| assert_eq!(other.call(add::job(n, 1)).unwrap(), n + 1));
        signal(hub, Signal::SIGCONT);
        assert!(running.wait().is_ok() && pending.into_iter().all(|it| it.wait().is_ok()));
    });
}

//! Three hosts in network namespaces, on a switch that the leader is on too.

use ringleader::launcher::Command;
use ringleader::{Membership, Result};

use crate::behaviour::peers::relay_through;
use crate::common::*;
use crate::launchers::host;
use crate::losses::{SILENCE, is_lost};
use crate::stand::Stand;

fn three_hosts() -> ([Stand; 3], Cluster, [Worker; 3]) {
    let stand = |n| {
        Stand::behind(
            &["ip", "netns", "exec", &format!("h{n}")],
            &[&format!("listen=10.9.0.{n}:0")],
        )
    };
    let stands = [1, 2, 3].map(stand);
    let hosts = stands.iter().map(|stand| stand.host().heartbeat_timeout(SILENCE));
    let (cluster, workers) = all_workers(hosts.fold(local(0), ClusterBuilder::connect));
    (stands, cluster, workers)
}

#[task]
fn call_at(other: Worker, gate: &std::path::Path) -> Result<u32> {
    other.call(pass::job(gate))
}

pub fn next_to_join(changes: &std::sync::mpsc::Receiver<Membership>) -> Worker {
    changes
        .iter()
        .find_map(|it| if let Membership::Joined(worker) = it { Some(worker) } else { None })
        .unwrap()
}

#[test]
fn a_host_that_is_cut_off_is_lost_until_it_is_back() {
    among_hosts("3", || {
        let ((_stands, cluster, [a, b, c]), gate) = (three_hosts(), Gate::new());
        relay_through(&[&a, &b, &c, &a, &c, &b, &a]).wait().unwrap();
        let (nested, changes) =
            (a.spawn(call_at::job(c.clone(), gate.path())), cluster.subscribe());
        let _held = gate.arrival();
        let queued = c.spawn(add::job(1, 2));

        shell("ip link set port3 nomaster");
        is_lost(queued.wait(), &["10.9.0.3", "no heartbeat"]);
        assert!(nested.wait().unwrap_err().origin().is_outcome_unknown());
        until(|| has_ended(c.pid()));
        assert_eq!(cluster.workers(), [a.clone(), b.clone()]);
        assert!(
            cluster.pool().map((0..100).map(|n| add::job(n, 1))).map(Result::unwrap).eq(1..=100)
        );

        shell("ip link set port3 master switch");
        relay_through(&[&a, &next_to_join(&changes), &b]).wait().unwrap();
    });
}

#[test]
fn of_two_hosts_that_lose_each_other_one_starts_again_and_is_relayed() {
    among_hosts("3", || {
        let ((_stands, cluster, [a, b, c]), gate) = (three_hosts(), Gate::new());
        let (nested, changes) =
            (a.spawn(call_at::job(b.clone(), gate.path())), cluster.subscribe());
        let held = gate.arrival();

        shell("ip -n h1 route add blackhole 10.9.0.2; ip -n h2 route add blackhole 10.9.0.1");
        let failure = nested.wait().unwrap_err();
        assert_mentions(&failure, &["another host has lost it"]);
        assert!(failure.origin().is_outcome_unknown());
        let fresh = next_to_join(&changes);
        drop(held);
        let survivors: Vec<_> = [&a, &b].into_iter().filter(|it| it.is_alive()).collect();
        assert_eq!(survivors.len(), 1);
        relay_through(&[survivors[0], &fresh, &c, &fresh, survivors[0]]).wait().unwrap();
    });
}

#[test]
fn a_command_launches_into_a_namespace() {
    #[task]
    fn namespace() -> std::io::Result<std::path::PathBuf> {
        std::fs::read_link("/proc/self/ns/net")
    }
    among_hosts("2", || {
        let launch = |name| host(name, Command::new(["ip", "netns", "exec", name]));
        let (_cluster, [a, b]) = all_workers(local(0).connect_all(["h1", "h2"].map(launch)));
        let [first, second] = [&a, &b].map(|it| it.call(namespace::job()).unwrap());
        assert!(first != second && first != namespace().unwrap());
        relay_through(&[&a, &b, &a]).wait().unwrap();
    });
}

//! What the process of a bridge passes on to its workers, and what it takes in its stride.

use ringleader::launcher::Command;
use ringleader::{Bridge, Host, Key};

use crate::behaviour::inheritance::{ask_to_end, working_folder};
use crate::behaviour::thread_limits::without_threads;
use crate::common::*;
use crate::launchers::{bridge, host, own_executable};
use crate::stand::Stand;

#[test]
fn a_bridge_keeps_to_the_folder_in_which_a_session_began() {
    alone(|| {
        let key = Key::generate().unwrap();
        let server = Bridge::builder().listen(0).key(&key).own_program().bind().unwrap();
        let host = Host::bridge(server.address().unwrap(), &key).workers(1);
        std::thread::spawn(move || server.serve());
        let builder = local(0).recycle_after(1).current_dir("cluster");
        let cluster = builder.connect(host.heartbeat_timeout(NEVER)).start().unwrap();
        let folder = std::env::current_dir().unwrap().join("cluster");
        std::env::set_current_dir("/").unwrap();
        for _ in 0..2 {
            assert_eq!(cluster.pool().call(working_folder::job()).unwrap(), folder);
        }
    });
}

#[test]
fn bridges_of_the_cluster_leave_signals_to_the_leader_too() {
    alone(|| {
        let launched = host("box", Command::new(["env"]).program(own_executable()));
        let (cluster, worker) = with_worker(local(0).leave_signals_to_leader().connect(launched));
        let (bridges, gate) = (children_of(pid()), Gate::new());
        assert!(bridges.len() == 2 && bridges.contains(&worker.call(bridge::job()).unwrap()));
        let (held, open) = (worker.spawn(gate.job()), gate.arrival());
        bridges.iter().copied().chain([worker.pid()]).for_each(ask_to_end);
        drop(open);
        assert_eq!(held.wait().unwrap(), worker.pid());
        drop(cluster);
        until(|| bridges.iter().copied().all(has_ended));
    });
}

#[test]
fn a_client_cannot_make_a_standing_bridge_deaf_to_signals() {
    let stand = Stand::new(&[]);
    let _cluster = local(0).leave_signals_to_leader().connect(stand.host()).start().unwrap();
    signal(stand.pid(), Signal::SIGTERM);
    until(|| has_ended(stand.pid()));
}

#[test]
fn a_launched_bridge_learns_how_workers_end_though_it_inherits_an_ignored_sigchld() {
    let launcher = Command::new(["env", "--ignore-signal=CHLD", "bash", "--posix", "-s"]);
    let launched = host("box", launcher.program(own_executable()));
    let (_cluster, worker) = with_worker(local(0).connect(launched));
    fails(worker.call(crash::job()), ErrorKind::WorkerDied, &["SIGABRT"]);
}

#[test]
fn hosts_are_connected_in_turn_by_a_leader_that_can_start_no_thread() {
    alone(|| {
        let stands = [(); 2].map(|()| Stand::new(&[]));
        let cluster = local(0).connect(stands[0].host()).start().unwrap();
        let hosts = ["a", "b"].map(|name| stands[1].host().name(name));
        assert_eq!(without_threads(|| cluster.connect_all(hosts)).unwrap().len(), 2);
    });
}

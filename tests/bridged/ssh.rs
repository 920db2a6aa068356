//! Launching through a real sshd.

use std::time::Duration;

use ringleader::launcher::{MachineFile, Ssh};

use crate::behaviour::peers::relay_through;
use crate::common::*;
use crate::launchers::{AWKWARD, bridge, host, own_executable, surroundings};

fn ssh() -> Ssh {
    Ssh::new().program(own_executable())
}

/// The TCP sockets of a worker's bridge, as `ss` shows them.
fn sockets_of(worker: &Worker) -> Vec<String> {
    let pid = worker.call(bridge::job()).unwrap().to_string();
    let output = std::process::Command::new("nsenter")
        .args(["-n", "-t", &pid, "ss", "-Htanp"])
        .output()
        .unwrap();
    let text = String::from_utf8(output.stdout).unwrap();
    text.lines().filter(|line| line.contains(&format!("pid={pid},"))).map(Into::into).collect()
}

#[test]
fn one_login_starts_each_host_of_a_machine_file() {
    among_hosts("3 sshd", || {
        let file: MachineFile = "2*h1\nroot@h2:24 10.9.0.2:5000\nauto*h3\nH1\nh3".parse().unwrap();
        let launcher =
            Ssh::new().current_dir("~/").store(format!("~/{AWKWARD}")).env("GREETING", AWKWARD);
        let cluster = local(0).connect_all(launcher.hosts(&file)).start().unwrap();
        let on = |name: &str| -> Vec<_> {
            cluster
                .workers()
                .into_iter()
                .filter(|it| cluster.host_of(it).unwrap() == name)
                .collect()
        };
        let [a, b, c] = ["h1", "root@h2:24", "h3"].map(on);
        assert_eq!(
            [a.len(), b.len(), c.len()],
            [3, 1, std::thread::available_parallelism().unwrap().get() + 1]
        );
        assert_eq!(running("/bin/ssh").len(), 3);

        let (copy, folder, greeting) = b[0].call(surroundings::job()).unwrap();
        assert!(
            folder.ends_with("home")
                && copy.starts_with(folder.join(AWKWARD))
                && greeting == AWKWARD
        );
        relay_through(&[&a[0], &b[0], &c[0], &a[1]]).wait().unwrap();
        assert_mentions(
            sockets_of(&b[0]).concat(),
            &["10.9.0.2:5000", "10.9.0.100:", "10.9.0.1:", "10.9.0.3:"],
        );
        drop(cluster);
        assert!(running("/bin/ssh").is_empty() && running("blake3").is_empty());
    });
}

#[test]
fn a_host_that_cannot_be_reached_works_through_ssh_alone() {
    among_hosts("2 sshd", || {
        let hosts = [
            host("hidden1", ssh().tunnel()),
            host("hidden2", ssh()),
            host("h2", ssh().user("root").port(24)),
        ];
        let (_cluster, [here, tunnelled, fallen_back, direct]) =
            all_workers(local(1).connect_all(hosts));
        assert!(sockets_of(&tunnelled).is_empty());
        assert_eq!(
            [&fallen_back, &direct].map(|it| sockets_of(it).concat().contains("ESTAB")),
            [false, true]
        );
        relay_through(&[&tunnelled, &fallen_back, &direct, &here, &tunnelled, &direct])
            .wait()
            .unwrap();
        assert!(
            tunnelled
                .call(is_all::job(fallen_back.call(new_buffer::job(8 * MIB, 1)).unwrap(), 1))
                .unwrap()
        );
    });
}

#[test]
fn ssh_that_fails_or_hangs_gives_its_own_words_in_time() {
    among_hosts("1 sshd", || {
        let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let start = |name: &str, ssh| {
            local(0).startup_timeout(Duration::from_secs(4)).connect(host(name, ssh)).start()
        };
        for (name, launcher, words) in [
            ("h1:23", ssh(), "Permission denied"),
            ("h1:25", ssh(), "Connection refused"),
            (&silent.local_addr().unwrap().to_string(), ssh(), "timed out"),
            ("h1", ssh().args(["-o", "NoSuchOption=1"]), "nosuchoption"),
        ] {
            let error = fails(start(name, launcher), ErrorKind::Launch, &[name, words]);
            assert_eq!(error.exit_status().unwrap().code(), Some(255));
        }
        fails(start("h1", ssh().client("/no/such/ssh")), ErrorKind::Launch, &["/no/such/ssh"]);
        assert!(running("/bin/ssh").is_empty());
    });
}

#[test]
fn no_name_reaches_ssh_as_an_option_or_as_shell() {
    let unused = || ssh().client("/no/such/ssh");
    for name in ["-oProxyCommand=true", "a;b", "a b", "$(true)", "-l@a", "`true`@a", "a:22:22", ""]
    {
        fails(local(0).connect(host(name, unused())).start(), ErrorKind::Invalid, &["expected"]);
    }
    fails(
        local(0).connect(host("a", unused().user("-F"))).start(),
        ErrorKind::Invalid,
        &["a user name"],
    );
}

#[test]
fn thirty_two_hosts_start_behind_one_stock_jump_host() {
    among_hosts("1 sshd", || {
        // Clones of one launcher share their limit, and separate ones do not.
        let shared = ssh();
        for launcher in [&(|| shared.clone()) as &dyn Fn() -> Ssh, &ssh] {
            let hosts = (0..32).map(|n| host(&format!("hidden{n}"), launcher().tunnel()));
            let cluster = local(0).startup_timeout(NEVER).connect_all(hosts).start().unwrap();
            assert_eq!(cluster.workers().len(), 32);
        }
    });
}

#[test]
fn a_dropped_login_is_tried_five_times_and_a_refused_one_once() {
    among_hosts("1 sshd", || {
        let attempts = |name: &str, words| {
            let (log, folder) = (Log::new(), tempfile::tempdir().unwrap());
            let client = folder.path().join("ssh");
            let script = format!("#!/bin/sh\necho 1 >>{:?}; exec ssh \"$@\"", log.path());
            std::fs::write(&client, script).unwrap();
            shell(&format!("chmod +x {client:?}"));
            let start = local(0).connect(host(name, ssh().client(client))).start();
            fails(start, ErrorKind::Launch, &[name, words]);
            log.lines().len()
        };
        let dropping = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let address = dropping.local_addr().unwrap().to_string();
        std::thread::spawn(move || dropping.incoming().take(10).for_each(drop));
        assert_eq!(attempts(&address, "Connection"), 5);
        assert_eq!(attempts("h1:23", "Permission denied"), 1);
        assert_eq!(attempts("h1:25", "Connection refused"), 1);
    });
}

#[test]
fn ssh_leaves_sigterm_to_the_leader_too() {
    among_hosts("1 sshd", || {
        let builder = local(0).leave_signals_to_leader().connect(host("hidden", ssh().tunnel()));
        let ((cluster, worker), gate) = (with_worker(builder), Gate::new());
        let (job, held) = (worker.spawn(gate.job()), gate.arrival());
        // One is for the jump host. No other ssh runs in this PID namespace.
        let clients: [u32; 2] = running("/bin/ssh").try_into().unwrap();
        clients.into_iter().for_each(|pid| signal(pid, Signal::SIGTERM));
        drop(held);
        assert_eq!(job.wait().unwrap(), worker.pid());
        assert_eq!(worker.call(add::job(1, 2)).unwrap(), 3);
        drop(cluster);
        until(|| running("/bin/ssh").is_empty());
    });
}

//! How start-up through ssh grows with the number of hosts. As root:
//!
//! `tests/support/hosts.sh 16 sshd -- cargo bench --offline --bench startup`

use std::process::Command;
use std::time::{Duration, Instant};

use ringleader::launcher::Ssh;
use ringleader::{Cluster, Host};

const HOSTS: usize = 16;
const ROUNDS: usize = 7;

fn start(hosts: usize) -> Duration {
    let (began, ssh) = (Instant::now(), Ssh::new());
    let hosts = (1..=hosts).map(|n| Host::launched(format!("h{n}"), ssh.clone()).workers(1));
    let _cluster = Cluster::builder().connect_all(hosts).start().unwrap();
    began.elapsed()
}

/// False if the kernel cannot.
fn delay_each_host(millis: u32) -> bool {
    (1..=HOSTS).all(|n| {
        let script =
            format!("tc qdisc replace dev port{n} root netem delay {millis}ms limit 100000");
        Command::new("sh").args(["-c", &script]).status().is_ok_and(|it| it.success())
    })
}

#[ringleader::main]
fn main() {
    if std::env::var_os("HOSTS_FOLDER").is_none() {
        return println!("startup: skipped; the top of benches/startup.rs says how to run it");
    }
    // From here on the hosts have the program.
    start(1);
    for millis in [0, 10].into_iter().filter(|&it| it == 0 || delay_each_host(it)) {
        let mut rounds: Vec<_> = (0..ROUNDS).map(|_| (start(1), start(HOSTS))).collect();
        rounds.sort_by(|a, b| a.1.div_duration_f64(a.0).total_cmp(&b.1.div_duration_f64(b.0)));
        let (one, all) = rounds[ROUNDS / 2];
        let ratio = all.div_duration_f64(one);
        println!(
            "{millis} ms away: one host {one:.0?}, {HOSTS} hosts {all:.0?}, {ratio:.1} times as long"
        );
    }
}

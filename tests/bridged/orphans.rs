//! A parent is killed after it has started a child, and before it has tied that child to itself.

#![cfg(debug_assertions)]

use std::net::TcpListener;
use std::process::{Command, Stdio};

use ringleader::{Host, Key};

use crate::common::*;
use crate::stand::Stand;

const CHILD: &str = "FIRST_CHILD";

fn plan(folder: &tempfile::TempDir) -> String {
    format!("RINGLEADER_STOP_AT=ChildStarted:1:{}", folder.path().join("stopped").display())
}

fn name_of(pid: u32) -> String {
    std::fs::read_to_string(format!("/proc/{pid}/comm")).unwrap_or_default()
}

/// The child first gets as far as it can. Were its parent dead by then, even one that had been
/// greeted would fail to answer, and exit.
fn leaves_no_orphan(parent: u32) {
    until(|| state_of(parent) == Some('T'));
    let [child] = children_of(parent).try_into().unwrap();
    until(|| {
        threads_of(child).into_iter().any(|it| name_of(it).starts_with("rl-executor"))
            && all_asleep(child, None)
    });
    // Each kind of child names itself when it is told what it is.
    let name = name_of(child);
    let is_greeted = name.starts_with("rl-") || name.contains(":w");
    if is_greeted {
        signal(child, Signal::SIGKILL);
    }
    signal(parent, Signal::SIGKILL);
    assert!(!is_greeted, "{name} was greeted before it was tied to its parent");
    until(|| has_ended(child));
}

/// It passes at once unless it is started by the next test.
#[test]
fn lead() {
    let Ok(child) = std::env::var(CHILD) else { return };
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let host = Host::bridge(listener.local_addr().unwrap(), &Key::generate().unwrap());
    let _ = if child == "hub" { local(0).connect(host) } else { local(1) }.start();
}

#[test]
fn a_leader_leaves_neither_a_worker_nor_its_own_bridge() {
    watchdog();
    for child in ["worker", "hub"] {
        let (folder, mut command) = (tempfile::tempdir().unwrap(), Command::new("env"));
        command.arg(plan(&folder)).arg(std::env::current_exe().unwrap());
        command.args(["--exact", "orphans::lead"]).env(CHILD, child).stdout(Stdio::null());
        let mut leader = command.spawn().unwrap();
        leaves_no_orphan(leader.id());
        leader.wait().unwrap();
    }
}

#[test]
fn a_bridge_leaves_neither_a_worker_nor_its_shared_one() {
    for is_shared in [false, true] {
        let folder = tempfile::tempdir().unwrap();
        let stand = Stand::behind(&[&plan(&folder)], &["shared"]);
        let host = if is_shared { stand.host().shared() } else { stand.host() };
        let start = std::thread::spawn(|| local(0).connect(host).start().map(drop));
        leaves_no_orphan(stand.pid());
        fails(start.join().unwrap(), ErrorKind::Launch, &["is lost"]);
    }
}

//! The environment variables of the release 0c7c593. More may be added; these keep their meaning.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;
use std::process::Command;

use ringleader::status::named_clusters;
use ringleader::{Host, Key};

use crate::support::*;
use crate::{Running, command, run};

const LEADER: &str = env!("CARGO_BIN_EXE_leader");

/// A program that leaves all to the environment, and prints its workers' hosts.
fn unchanged() -> Command {
    command(LEADER, &["defaults"])
}

/// The same with a machine file of this host, and an `ssh` that only starts a shell.
fn with_machine_file(folder: &Path) -> Command {
    fs::write(folder.join("machines"), "2*127.0.0.1 127.0.0.1\n").unwrap();
    // By another process, or a test that starts one meanwhile could keep it open for writing.
    shell(&format!("cd {folder:?}; printf '#!/bin/sh\\nexec sh\\n' >ssh; chmod +x ssh"));
    let mut leader = unchanged();
    leader.env("PATH", format!("{}:{}", folder.display(), std::env::var("PATH").unwrap()));
    leader.env("HOME", folder).env_remove("XDG_CACHE_HOME");
    leader.env("RINGLEADER_MACHINE_FILE", folder.join("machines"));
    leader
}

#[test]
fn workers_is_a_number_or_one_for_each_cpu() {
    let with = |value| run(unchanged().env("RINGLEADER_WORKERS", value)).1;
    let cpus = std::thread::available_parallelism().unwrap().get();
    let counts = ["1", "3", "auto"].map(|value| with(value).matches("local").count());
    assert_eq!(counts, [1, 3, cpus]);
}

#[test]
fn machine_file_replaces_the_local_workers_unless_workers_is_set() {
    let folder = tempfile::tempdir().unwrap();
    let mut leader = with_machine_file(folder.path());
    assert_eq!(run(&mut leader).1, "127.0.0.1 127.0.0.1\n");
    assert_eq!(run(leader.env("RINGLEADER_WORKERS", "1")).1, "local 127.0.0.1 127.0.0.1\n");
}

#[test]
fn a_launched_host_keeps_programs_in_the_users_cache() {
    let folder = tempfile::tempdir().unwrap();
    let name = blake3::hash(&fs::read(LEADER).unwrap()).to_string();
    let mut leader = with_machine_file(folder.path());
    assert_eq!(run(&mut leader).0, Some(0));
    let copy = folder.path().join(".cache/ringleader/blake3").join(&name);
    assert_eq!(copy.metadata().unwrap().mode() & 0o777, 0o500);

    // A copy that 0c7c593 has left is used as it is.
    let files = folder.path().join("elsewhere/ringleader/blake3");
    shell(&format!("umask 077; mkdir -p {files:?}; install -m 500 {LEADER:?} {files:?}/{name}"));
    fs::remove_file(&copy).unwrap();
    let inode = || files.join(&name).metadata().unwrap().ino();
    let before = inode();
    assert_eq!(run(leader.env("XDG_CACHE_HOME", folder.path().join("elsewhere"))).0, Some(0));
    assert!(inode() == before && !copy.exists());
}

#[test]
fn name_publishes_the_cluster() {
    let name = format!("released {}", std::process::id());
    let (leader, mut lines) = Running::start(unchanged().env("RINGLEADER_NAME", &name));
    lines.next().unwrap();
    let found = named_clusters().unwrap().into_iter().find(|it| it.pid == leader.0.id());
    assert_eq!(found.unwrap().name, Some(name));
}

#[test]
fn trace_names_the_timeline() {
    let file = tempfile::NamedTempFile::new().unwrap();
    assert_eq!(run(unchanged().env("RINGLEADER_TRACE", file.path())).0, Some(0));
    assert_mentions(fs::read_to_string(file).unwrap(), &["start_sleep", "worker 2"]);
}

#[test]
fn startup_timeout_is_in_seconds() {
    let mut leader = command(LEADER, &["never-greeted"]);
    assert_mentions(run(leader.env("RINGLEADER_STARTUP_TIMEOUT", "0.05")).2, &["Launch", "50ms"]);
}

#[test]
fn bridge_and_key_file_make_a_program_a_bridge_for_itself() {
    let (file, key) = (tempfile::NamedTempFile::new().unwrap(), "7a".repeat(32));
    fs::write(&file, key).unwrap();
    fs::set_permissions(&file, PermissionsExt::from_mode(0o600)).unwrap();
    let mut bridge = unchanged();
    bridge.env("RINGLEADER_BRIDGE", "127.0.0.1:0").env("RINGLEADER_KEY_FILE", file.path());
    let (_bridge, mut lines) = Running::start(&mut bridge);
    let address = lines.next().unwrap().strip_prefix("listening on ").unwrap().to_owned();
    let client = ["connect", &address, file.path().to_str().unwrap(), "same-build"];
    assert_eq!(run(&mut command(LEADER, &client)).1, "the leader's build\n");
    assert!(Host::bridge(address, &Key::generate().unwrap()).ping().is_err());
}

#[test]
fn an_empty_variable_is_as_good_as_none() {
    let names = "WORKERS MACHINE_FILE NAME TRACE STARTUP_TIMEOUT BRIDGE KEY_FILE";
    let empty = names.split(' ').map(|name| (format!("RINGLEADER_{name}"), ""));
    assert_eq!(run(unchanged().envs(empty)), run(&mut unchanged()));
}

#[test]
fn a_programs_own_settings_come_first() {
    let mut leader = command(LEADER, &["speak"]);
    assert_eq!(run(leader.env("RINGLEADER_WORKERS", "0")).1, "[worker 2] to stdout\n");
}

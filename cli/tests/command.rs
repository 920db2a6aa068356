//! The command, as its users run it.

#[path = "../../tests/support/programs.rs"]
mod programs;
#[path = "../../tests/support/mod.rs"]
mod support;

use std::path::Path;
use std::process::Command;

use programs::{Running, command, run};
use ringleader::{Cluster, Host, Key, task};
use support::*;

ringleader::init_tests!();

#[task]
fn parent() -> u32 {
    std::os::unix::process::parent_id()
}

fn ringleader(folder: &Path, arguments: &str) -> Command {
    let arguments: Vec<_> = arguments.split(' ').collect();
    let mut command = command(env!("CARGO_BIN_EXE_ringleader"), &arguments);
    command.current_dir(folder).env_remove("RINGLEADER_KEY_FILE");
    command
}

fn stand(command: &mut Command) -> (Running, String) {
    let (bridge, mut lines) = Running::start(command);
    (bridge, lines.next().unwrap().strip_prefix("listening on ").unwrap().into())
}

#[test]
fn a_key_a_bridge_and_a_ping() {
    let folder = tempfile::tempdir().unwrap();
    let run = |arguments: &str| run(&mut ringleader(folder.path(), arguments));
    assert_eq!(
        [run("keygen key").0, run("keygen other").0, run("keygen key").0],
        [Some(0), Some(0), Some(1)]
    );
    let (_bridge, address) =
        stand(&mut ringleader(folder.path(), "bridge --listen 127.0.0.1:0 --key-file key"));
    let (code, facts, _) = run(&format!("ping {address} --key-file key"));
    assert_eq!(code, Some(0));
    assert_mentions(
        facts,
        &["version", "target", "cores", "memory", "load", "uptime", "jobs served  0", "round trip"],
    );
    for (arguments, code, part) in [
        (&*format!("ping {address} --key-file other"), 1, "refused the key"),
        (&format!("ping {address} --key-file key --plain"), 1, "plain TCP"),
        (&format!("bridge --listen {address} --key-file key"), 1, "in use"),
        ("bridge --listen 0 --key-file none", 1, "cannot be read"),
        ("bridge --listen 0", 2, "--key-file"),
        ("bridge --key-file key --accept-programs", 2, "--store"),
        ("bridge --key-file key --accept-programs --store s --program p", 2, "cannot be used with"),
        ("bridge --key-file key --accept-programs --store s --store-limit lots", 2, "a size"),
    ] {
        let (found, _, complaint) = run(arguments);
        assert_eq!(found, Some(code), "{arguments}");
        assert_mentions(complaint, &[part]);
    }
}

#[test]
fn a_bridge_runs_its_own_program_or_the_one_that_it_is_sent() {
    let (folder, key) = (tempfile::tempdir().unwrap(), Key::generate().unwrap());
    key.write_new(folder.path().join("key")).unwrap();
    std::os::unix::fs::symlink(std::env::current_exe().unwrap(), folder.path().join("mine"))
        .unwrap();
    for (options, is_sent) in [("--program mine", false), ("--accept-programs --store store", true)]
    {
        let (bridge, address) = stand(&mut ringleader(
            folder.path(),
            &format!("bridge --listen 0 --key-file key {options}"),
        ));
        let cluster =
            Cluster::builder().connect(Host::bridge(address, &key).workers(1)).start().unwrap();
        assert_eq!(cluster.pool().call(parent::job()).unwrap(), bridge.0.id());
        assert_eq!(
            std::fs::read_dir(folder.path().join("store/blake3")).map_or(0, Iterator::count),
            usize::from(is_sent)
        );
    }
}

#[test]
fn hosts_prints_a_machine_file_as_it_is_understood() {
    let folder = tempfile::tempdir().unwrap();
    let hosts = |text: &str| {
        std::fs::write(folder.path().join("machines"), text).unwrap();
        run(&mut ringleader(folder.path(), "hosts machines"))
    };
    assert_eq!(
        hosts("\u{feff}a\r\n2 * b:22\r\na slots=3"),
        (Some(0), "4*a\n2*b:22\n".into(), String::new())
    );
    let (code, entries, complaint) = hosts("a\nb:port\n");
    assert_eq!((code, &*entries), (Some(1), ""));
    assert_mentions(complaint, &["machines:2: expected a port"]);
}

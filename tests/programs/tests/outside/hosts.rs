//! Programs that stand as bridges by themselves.

use crate::support::*;
use crate::{Running, command, run};

const LEADER: &str = env!("CARGO_BIN_EXE_leader");
const WORDCOUNT: &str = env!("CARGO_BIN_EXE_wordcount");

struct Stand {
    bridge: Running,
    address: String,
    key_file: String,
    _folder: tempfile::TempDir,
}

impl Stand {
    fn new(program: &str) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let key_file = folder.path().join("key").to_str().unwrap().to_owned();
        ringleader::Key::generate().unwrap().write_new(&key_file).unwrap();
        let mut command = command(program, &[]);
        let (bridge, mut lines) = Running::start(
            command.env("RINGLEADER_BRIDGE", "0").env("RINGLEADER_KEY_FILE", &key_file),
        );
        let address = lines.next().unwrap().strip_prefix("listening on ").unwrap().to_owned();
        Self { bridge, address, key_file, _folder: folder }
    }

    fn leader(&self, how: &str) -> std::process::Command {
        command(LEADER, &["connect", &self.address, &self.key_file, how])
    }
}

#[test]
fn wordcount_counts_the_same_with_remote_workers_only() {
    let stand = Stand::new(WORDCOUNT);
    let options = ["--connect", &stand.address, "--key-file", &stand.key_file];
    let (here, there) = (
        run(&mut command(WORDCOUNT, &["../../src"])),
        run(command(WORDCOUNT, &options).arg("../../src")),
    );
    assert_eq!((there.0, there.1.lines().count(), &there.1), (Some(0), 20, &here.1));
    let host =
        ringleader::Host::bridge(&stand.address, &ringleader::Key::read(&stand.key_file).unwrap());
    assert!(host.ping().unwrap().jobs_served > 50);
    assert_eq!(run(&mut command(WORDCOUNT, &options[..2])).0, Some(2));
}

#[test]
fn a_build_with_one_changed_struct_is_refused_at_the_greeting() {
    let disagreeing = Stand::new(env!("CARGO_BIN_EXE_disagreeing"));
    let (code, _, complaint) = run(&mut disagreeing.leader("same-build"));
    assert_eq!(code, Some(1));
    assert_mentions(
        complaint,
        &["Refused", &disagreeing.address, "the build", "disagreeing", LEADER],
    );
    assert_mentions(
        run(&mut disagreeing.leader("other-build")).2,
        &["Refused", "first_x", "y: i32", "y: f32"],
    );
    let agreeing = Stand::new(env!("CARGO_BIN_EXE_agreeing"));
    assert_eq!(run(&mut agreeing.leader("other-build")).1, "another build\n");
}

#[test]
fn nothing_of_a_killed_leader_stays_on_any_host() {
    let stand = Stand::new(LEADER);
    let (leader, lines) = Running::start(&mut stand.leader("linger"));
    let mut pids: Vec<u32> = lines.skip(1).take(2).map(|it| it.parse().unwrap()).collect();
    pids.extend(children_of(leader.0.id()));
    assert_eq!(pids.len(), 3);
    drop(leader);
    until(|| pids.iter().all(|&pid| has_ended(pid)) && children_of(stand.bridge.0.id()).is_empty());
    assert_eq!(run(&mut stand.leader("same-build")).0, Some(0));
}

#[test]
fn what_tasks_have_printed_on_another_host_outlives_an_exit() {
    let stand = Stand::new(LEADER);
    for lines in [1, 1, 1, 100_000] {
        let arguments = ["exit", &lines.to_string(), &stand.address, &stand.key_file];
        let (code, stdout, _) = run(&mut command(LEADER, &arguments));
        assert_eq!((code, stdout.lines().count()), (Some(7), lines + 1));
        assert!(stdout.ends_with("[worker 2] line\n[worker 2] half\n"));
    }
}

#[test]
fn a_program_that_is_asked_to_stand_without_a_key_says_so() {
    let (code, _, complaint) = run(command(LEADER, &[]).env("RINGLEADER_BRIDGE", "0"));
    assert_eq!(code, Some(1));
    assert_mentions(complaint, &["RINGLEADER_KEY_FILE"]);
}

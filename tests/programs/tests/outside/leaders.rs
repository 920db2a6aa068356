//! What concerns a leader's whole process.

use std::io::{Read, Write};
use std::os::unix::process::{CommandExt, ExitStatusExt};

use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;

use crate::support::*;
use crate::{Running, command, run};

const LEADER: &str = env!("CARGO_BIN_EXE_leader");
const AGREEING: &str = env!("CARGO_BIN_EXE_agreeing");
const DISAGREEING: &str = env!("CARGO_BIN_EXE_disagreeing");

/// The files that a process has open or mapped, other than code.
fn named_files(pid: u32) -> String {
    let fds = std::fs::read_dir(format!("/proc/{pid}/fd")).unwrap().flatten();
    let open = fds.filter_map(|fd| Some(std::fs::read_link(fd.path()).ok()?.to_str()?.to_owned()));
    let maps = std::fs::read_to_string(format!("/proc/{pid}/maps")).unwrap();
    let shared = maps
        .lines()
        .filter(|line| line.contains(" rw-s "))
        .filter_map(|it| Some(it[it.find('/')?..].to_owned()));
    let is_named = |name: &String| {
        name.starts_with('/')
            && !name.starts_with("/memfd:")
            && name != "/dev/null"
            && name != LEADER
    };
    open.chain(shared).filter(is_named).collect()
}

#[test]
fn however_the_leader_is_ended_it_goes_quietly_with_all_its_descendants() {
    for ending in [Signal::SIGKILL, Signal::SIGINT, Signal::SIGTERM, Signal::SIGHUP] {
        // A shell may have started the tests with some signals ignored.
        let mut linger = command("env", &["--default-signal", LEADER, "linger"]);
        let (mut leader, lines) = Running::start(linger.process_group(0));
        let pid = leader.0.id();
        // Idle, busy and stopped workers, then their children.
        let mut descendants: Vec<u32> = lines.take(6).map(|line| line.parse().unwrap()).collect();
        pause(descendants[2]);
        // The one that is starting; its leader is by then waiting for the greeting.
        until(|| children_of(pid).len() == 4 && state_of(pid) == Some('S'));
        descendants.extend(children_of(pid));
        assert_eq!([pid, descendants[0]].map(named_files), ["", ""]);

        // As a terminal does: to the group that this test has just made.
        killpg(Pid::from_raw(pid as i32), ending).unwrap();
        assert_eq!(leader.0.wait().unwrap().signal(), Some(ending as i32));
        until(|| descendants.iter().copied().all(has_ended));
        let mut stderr = String::new();
        leader.0.stderr.take().unwrap().read_to_string(&mut stderr).unwrap();
        assert_eq!(stderr, "");
    }
}

#[test]
fn a_program_without_init_is_told_so() {
    let (code, _, stderr) = run(&mut command(LEADER, &["without-init"]));
    assert_eq!(code, Some(1));
    assert_mentions(stderr, &["ringleader::init()", "init_tests!"]);
}

#[test]
fn output_is_prefixed_or_silenced_and_a_failed_cast_is_logged() {
    let (code, stdout, stderr) = run(&mut command(LEADER, &["speak"]));
    assert_eq!((code, stdout.as_str()), (Some(0), "[worker 2] to stdout\n"));
    assert_mentions(
        stderr,
        &["[worker 2] to stderr, unfinished\n", "speak` on worker 2: failed: nobody is listening"],
    );
    assert_eq!(run(&mut command(LEADER, &["silenced"])), (Some(0), String::new(), String::new()));
}

#[test]
fn what_tasks_have_printed_outlives_an_exit() {
    for lines in [1, 1, 1, 100_000] {
        let (code, stdout, _) = run(&mut command(LEADER, &["exit", &lines.to_string()]));
        assert_eq!((code, stdout.lines().count()), (Some(7), lines + 1));
        assert!(stdout.ends_with("[worker 2] line\n[worker 2] half\n"));
    }
}

#[test]
fn an_output_callback_cannot_prevent_an_exit() {
    for case in ["exit-with-stuck-callback", "exit-in-callback"] {
        assert_eq!(run(&mut command(LEADER, &[case])).0, Some(7), "{case}");
    }
}

#[test]
fn progress_keeps_its_prefix_and_spoils_no_other_line() {
    let shown = |turns: &[&str]| run(command(LEADER, &["take-turns"]).args(turns)).1;
    assert_eq!(shown(&["2:\r1", "2:%", "2:\r2%\n"]), "\r[worker 2] 1%\r[worker 2] 2%\n");
    assert_eq!(shown(&["2:1%\r", "2:2%\r"]), "[worker 2] 1%\r[worker 2] 2%\r\n");
    assert_eq!(
        shown(&["2:\r1%", "3:5%\r", "2:\r2%", "3:done\n", "2:\n"]),
        "\r[worker 2] 1%\r[worker 3] 5%\r\r[worker 2] 2%\n[worker 3] done\n[worker 2] \n"
    );
    assert_eq!(shown(&["2:a\r\n\r\n\n"]), "[worker 2] a\r\n[worker 2] \r\n[worker 2] \n");
}

#[test]
fn a_leader_with_closed_stdio_still_works() {
    let script = r#"exec "$0" speak <&- >&- 2>&-"#;
    assert_eq!(run(&mut command("sh", &["-c", script, LEADER])).0, Some(0));
}

#[test]
fn a_cluster_without_workers_says_what_it_cannot_do() {
    assert_mentions(run(&mut command(LEADER, &["local"])).2, &["timeouts cannot be enforced"]);
}

#[test]
fn another_build_is_refused_naming_both() {
    assert_eq!(run(&mut command(LEADER, &["same-build", LEADER])).0, Some(0));
    let (_, _, stderr) = run(&mut command(LEADER, &["same-build", AGREEING]));
    assert_mentions(stderr, &["Refused", "the build is", AGREEING, LEADER]);
}

#[test]
fn other_builds_can_agree_on_tasks_and_a_missing_one_fails_only_its_call() {
    let (_, stdout, _) = run(&mut command(LEADER, &["other-build", AGREEING]));
    assert_mentions(
        stdout,
        &[
            "only_here` on worker 2: the worker's program has no such task\nanother build\nRefused: ",
            "a closure or a generic task needs the same build on both sides",
        ],
    );
    let (_, _, stderr) = run(&mut command(LEADER, &["other-build", DISAGREEING]));
    assert_mentions(
        stderr,
        &["Refused", "first_x", "y: i32}` in the worker", "y: f32}` in the leader"],
    );
}

#[test]
fn a_replacement_is_the_same_build_after_the_file_was_replaced() {
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let path = folder.path().join("program");
    // By another process, or a test that starts one meanwhile could keep the file open for writing.
    let install = |from| assert_eq!(run(command("install", &[from]).arg(&path)).0, Some(0));
    install(LEADER);
    let (mut leader, mut lines) = Running::start(&mut command(&path, &["upgrade"]));
    let worker = lines.next().unwrap().parse().unwrap();
    install(AGREEING);
    signal(worker, Signal::SIGKILL);
    until(|| state_of(worker).is_none());
    writeln!(leader.0.stdin.as_mut().unwrap()).unwrap();
    assert_eq!(lines.next().unwrap(), "the leader's build");
}

//! Watchdogs and process probes, shared by all test executables.

#![allow(dead_code)]

mod watchdog;

use std::io::Write;
use std::process::Command;
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
#[allow(unused_imports, reason = "not every executable needs both")]
pub use watchdog::{watchdog, watchdog_for};

/// Waits for something that has no event to wait on. The watchdog bounds it.
pub fn until(mut is_so: impl FnMut() -> bool) {
    while !is_so() {
        std::thread::sleep(Duration::from_millis(1));
    }
}

/// Signals a process that the test has started.
pub fn signal(pid: u32, signal: Signal) {
    // Zero and below would name whole groups.
    assert!(pid as i32 > 0);
    kill(Pid::from_raw(pid as i32), signal).unwrap();
}

/// The letter that `ps` shows for a process, if it exists.
pub fn state_of(pid: u32) -> Option<char> {
    let stat = std::fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    stat.rsplit_once(") ")?.1.chars().next()
}

/// An orphan may stay a zombie where nothing reaps it.
pub fn has_ended(pid: u32) -> bool {
    matches!(state_of(pid), None | Some('Z' | 'X'))
}

/// Stops a process, and waits until every thread of it has.
pub fn pause(pid: u32) {
    signal(pid, Signal::SIGSTOP);
    until(|| {
        threads_of(pid).into_iter().all(|thread| matches!(state_of(thread), None | Some('T')))
    });
}

pub fn threads_of(pid: u32) -> Vec<u32> {
    let entries = std::fs::read_dir(format!("/proc/{pid}/task")).unwrap().flatten();
    entries.map(|entry| entry.file_name().to_str().unwrap().parse().unwrap()).collect()
}

pub fn all_asleep(pid: u32, except: Option<u32>) -> bool {
    threads_of(pid).into_iter().all(|it| Some(it) == except || state_of(it) == Some('S'))
}

/// Waits for it, since a thread has its name only once it has first had a CPU.
pub fn thread_named(pid: u32, name: &str) -> u32 {
    let mut thread = None;
    until(|| {
        thread = threads_of(pid).into_iter().find(|&it| status_of(it, "Name") == name);
        thread.is_some()
    });
    thread.unwrap()
}

/// A field of a process's `status` file.
pub fn status_of(pid: u32, field: &str) -> String {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    let value = status.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':'));
    value.unwrap().trim().trim_end_matches(" kB").to_owned()
}

#[track_caller]
pub fn assert_mentions(text: impl std::fmt::Display, parts: &[&str]) {
    let text = text.to_string();
    for part in parts {
        assert!(text.contains(part), "{part:?} is missing from:\n{text}");
    }
}

pub fn children_of(parent: u32) -> Vec<u32> {
    let pids = std::fs::read_dir("/proc")
        .unwrap()
        .flatten()
        .filter_map(|it| it.file_name().to_str()?.parse().ok());
    let line = format!("PPid:\t{parent}\n");
    pids.filter(|pid| {
        std::fs::read_to_string(format!("/proc/{pid}/status")).is_ok_and(|it| it.contains(&line))
    })
    .collect()
}

/// Runs the calling test in a process of its own, for what concerns a whole process.
pub fn alone<F: FnOnce()>(test: F) {
    assert!(run_behind(&[], test));
}

/// The same once for each set of variables, which are given as `NAME=value`.
pub fn alone_with_each<F: FnOnce() + Copy>(cases: impl IntoIterator<Item = Vec<String>>, test: F) {
    if std::env::var_os("ALONE").is_some() {
        return alone(test);
    }
    for case in cases {
        assert!(run_behind(&case.iter().map(String::as_str).collect::<Vec<_>>(), test));
    }
}

/// The same among other hosts; `hosts.sh` says what `needs` means. If they cannot be had, the test
/// says that it is skipped, or fails where `HOSTS_ARE_REQUIRED` is set.
pub fn among_hosts<F: FnOnce()>(needs: &str, test: F) {
    let folders = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).ancestors();
    let script =
        folders.map(|it| it.join("tests/support/hosts.sh")).find(|it| it.exists()).unwrap();
    let prefix: Vec<_> =
        [script.to_str().unwrap()].into_iter().chain(needs.split(' ')).chain(["--"]).collect();
    run_as_root(&prefix, &format!("the tools for `hosts.sh {needs}`"), test);
}

/// The same as process 1, with mounts of its own.
pub fn in_container<F: FnOnce()>(test: F) {
    let enter = r#"enter="unshare -mpf --mount-proc --kill-child"; $enter true || exit 77; exec $enter "$@""#;
    run_as_root(&["sh", "-c", enter, "sh"], "namespaces", test);
}

fn run_as_root<F: FnOnce()>(prefix: &[&str], needs: &str, test: F) {
    if !run_behind(prefix, test) {
        let test = std::any::type_name::<F>().trim_end_matches("::{{closure}}");
        let why = format!("{test} is skipped: it needs root, and {needs}");
        assert!(std::env::var_os("HOSTS_ARE_REQUIRED").is_none(), "{why}");
        // Past the harness's capture.
        let _ = writeln!(std::io::stderr(), "{why}");
    }
}

/// False if `prefix` has exited with 77.
fn run_behind<F: FnOnce()>(prefix: &[&str], test: F) -> bool {
    watchdog();
    if std::env::var_os("ALONE").is_some() {
        test();
        return true;
    }
    let path = std::any::type_name::<F>().trim_end_matches("::{{closure}}");
    let mut command = Command::new("env");
    command.args(prefix).arg(std::env::current_exe().unwrap());
    command.args(["--exact", "--include-ignored", "--nocapture", path.split_once("::").unwrap().1]);
    command.env("ALONE", "1");
    let output = command.output().unwrap();
    let text =
        [output.stdout, output.stderr].map(|it| String::from_utf8_lossy(&it).into_owned()).concat();
    let has_run = output.status.code() != Some(77);
    assert!(
        !has_run || output.status.success() && text.contains("1 passed"),
        "{prefix:?}: {}\n{text}",
        output.status
    );
    has_run
}

pub fn shell(script: &str) {
    assert!(Command::new("sh").args(["-ec", script]).status().unwrap().success(), "{script}");
}

/// The processes of this PID namespace whose executables have `part` in their paths.
pub fn running(part: &str) -> Vec<u32> {
    let is_it = |pid: &u32| {
        std::fs::read_link(format!("/proc/{pid}/exe"))
            .is_ok_and(|it| it.to_string_lossy().contains(part))
    };
    let entries = std::fs::read_dir("/proc").unwrap().flatten();
    entries.filter_map(|it| it.file_name().to_str()?.parse().ok()).filter(is_it).collect()
}

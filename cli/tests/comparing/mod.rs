//! `ringleader compare`, on a real criterion executable that `scripted_benchmarks.rs` describes.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use nix::sys::signal::{SigHandler, Signal};
use ringleader::Key;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::programs::{Running, command, run};
use crate::support::*;
use crate::{ringleader, stand};

type Benchmarks<'a> = &'a [(&'a str, &'a str)];

/// A script that runs these benchmarks.
fn script(folder: &Path, side: &str, benchmarks: Benchmarks) -> String {
    let program =
        Path::new(env!("CARGO_BIN_EXE_ringleader")).with_file_name("examples/scripted_benchmarks");
    assert!(program.exists(), "run `cargo build -p ringleader-cli --examples` first");
    let (log, benchmarks) = (folder.join("log"), json!(benchmarks));
    format!(
        "#!/bin/sh\nSIDE={side} LOG={log:?} BENCHMARKS='{benchmarks}' exec {program:?} \"$@\"\n"
    )
}

/// A folder with the executables `old` and `new`, and with `tmp` for temporary files.
fn sides(old: Benchmarks, new: Benchmarks) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    fs::create_dir(folder.path().join("tmp")).unwrap();
    for (side, benchmarks) in [("old", old), ("new", new)] {
        write_executable(&folder.path().join(side), &script(folder.path(), side, benchmarks));
    }
    folder
}

/// Another process writes it: a child that another test is starting would hold our descriptor, and a
/// file that is open for writing cannot be run.
fn write_executable(path: &Path, text: &str) {
    let mut write = command("sh", &["-c", r#"printf %s "$0" >"$1""#, text]);
    assert_eq!(run(write.arg(path)).0, Some(0));
    fs::set_permissions(path, fs::Permissions::from_mode(0o755)).unwrap();
}

fn compare(folder: &TempDir, arguments: &str) -> Command {
    let mut command = ringleader(folder.path(), &format!("compare {arguments}"));
    command.env("TMPDIR", folder.path().join("tmp")).env_remove("CARGO_TARGET_DIR");
    command
}

fn report(command: &mut Command) -> (Option<i32>, Value) {
    let (code, json, complaint) = run(command);
    (code, serde_json::from_str(&json).expect(&complaint))
}

fn column(report: &Value, key: &str) -> Value {
    report["benchmarks"].as_array().unwrap().iter().map(|it| it[key].clone()).collect()
}

fn log(folder: &TempDir) -> Vec<String> {
    let text = fs::read_to_string(folder.path().join("log")).unwrap_or_default();
    text.lines().map(Into::into).collect()
}

/// Waits until a benchmark hangs, and returns the process that it has started.
fn sleeper(folder: &TempDir) -> u32 {
    let find = || log(folder).iter().find_map(|it| it.strip_prefix("sleep ")?.parse().ok());
    until(|| find().is_some());
    find().unwrap()
}

fn assert_no_file_is_left(folder: &TempDir) {
    until(|| fs::read_dir(folder.path().join("tmp")).unwrap().count() == 0);
    assert!(!folder.path().join("target").exists());
}

#[test]
fn each_benchmark_gets_its_verdict_whatever_the_others_do() {
    let folder = sides(
        &[("a/1", "1"), ("a/2", "abort"), ("b/1", "100"), ("b/2", "100"), ("gone/1", "1")],
        &[("a/1", "panic"), ("a/2", "1"), ("b/1", "105"), ("b/2", "90"), ("added/1", "1")],
    );
    let (code, report) = report(&mut compare(&folder, "old new --json --budget 200"));
    assert_eq!(code, Some(1));
    assert_eq!(column(&report, "name"), json!(["a/1", "a/2", "b/1", "b/2"]));
    assert_eq!(column(&report, "verdict"), json!(["failed", "failed", "slower", "faster"]));
    for key in ["ratio", "low", "high"] {
        assert_eq!(column(&report, key), json!([null, null, 1.05, 0.9]));
    }
    let causes = column(&report, "cause");
    assert_mentions(&causes[0], &["new ended with exit status: 101", "cheese"]);
    assert_mentions(&causes[1], &["old ended with", "SIGABRT"]);
    assert_eq!([&report["only_old"][0], &report["only_new"][0]], ["gone/1", "added/1"]);
    assert_no_file_is_left(&folder);
}

#[test]
fn pairs_are_pinned_alike_and_balanced_and_the_table_draws_them() {
    let folder = sides(&[("a/1", "100"), ("b/1", "1")], &[("a/1", "105"), ("b/1", "panic")]);
    let (code, table, progress) =
        run(&mut compare(&folder, "old new ^a --threshold 10% --budget 200"));
    assert_eq!((code, &*progress), (Some(0), "1/1 a/1: same\n"));
    let table = String::from_utf8(table.chars().map(|it| it as u8).collect()).unwrap();
    let expected = "\
BENCHMARK     OLD  NEW/OLD        INTERVAL  PAIRS  -40%        0        +40%  VERDICT
a/1        100 ns    1.050  1.050 to 1.050     20           │    ●│           same

1 same, with a threshold of 10%.
";
    assert_eq!(table, expected);
    let log = log(&folder);
    let pairs = log[log.len() - 40..].as_chunks().0.iter().map(|[first, second]| {
        let [first, second] = [first, second].map(|it| it.split_once(' ').unwrap());
        assert!(first.0 != second.0 && first.1 == second.1 && first.1.starts_with("1 "), "{log:?}");
        first.0
    });
    assert!(Vec::from_iter(pairs).chunks(2).all(|two| two[0] != two[1]), "{log:?}");
}

#[test]
fn odd_names_are_measured_and_stay_text() {
    let long = ["a", "b"].map(|end| format!("long/{}{end}", "x".repeat(100)));
    let names = ["../1", "b/|`<i>\x1b[2J", "-c/.*two\nlines", &long[0], &long[1], "d/1", "d/1"];
    let times = ["1", "2", "3", "4", "5", "6", "7"];
    let folder = sides(&names.map(|it| (it, "1")), &Vec::from_iter(names.into_iter().zip(times)));
    let (code, report) = report(&mut compare(&folder, "old new --json --budget 0.001"));
    assert_eq!(column(&report, "ratio"), json!([1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0]));
    assert_eq!((code, column(&report, "verdict")), (Some(0), json!(vec!["unsure"; 7])));
    assert_eq!(column(&report, "name")[1], names[1]);
    for (format, name) in [
        ("", r"b/|`<i>\u{1b}[2J"),
        (" --markdown", r"| <code>b/&#124;\`\<i\>\\u\{1b\}\[2J</code> | 1 ns | 2.000 | too few"),
    ] {
        let (_, text, progress) =
            run(&mut compare(&folder, &format!("old new ^b --budget 0.001{format}")));
        assert_mentions(&text, &[name]);
        assert!(!(text + &progress).contains('\x1b'));
    }
}

#[test]
fn a_hang_is_killed_with_its_children_and_a_groups_own_times_are_no_hang() {
    let folder = sides(&[("a/1", "hang"), ("b/1", "own times")], &[("a/1", "1"), ("b/1", "100")]);
    let (code, report) = report(&mut compare(&folder, "old new --json --timeout 5 --budget 0.001"));
    assert_eq!((code, column(&report, "ratio")), (Some(1), json!([null, 1.0])));
    assert_eq!(column(&report, "cause")[0], "old did not end within 5 s (--timeout)");
    until(|| has_ended(sleeper(&folder)));
    assert_no_file_is_left(&folder);
}

#[test]
fn ctrl_c_leaves_nothing() {
    let folder = sides(&[("a/1", "1")], &[("a/1", "hang")]);
    let mut command = compare(&folder, "old new --timeout 600");
    // A shell's background jobs ignore it, and the tests may be one.
    // SAFETY: it runs between fork and exec, and only sets a default disposition.
    unsafe {
        command.pre_exec(|| {
            Ok(nix::sys::signal::signal(Signal::SIGINT, SigHandler::SigDfl).map(drop)?)
        })
    };
    let (running, _) = Running::start(&mut command);
    let sleeper = sleeper(&folder);
    assert_eq!(fs::read_dir(folder.path().join("tmp")).unwrap().count(), 1);
    signal(running.0.id(), Signal::SIGINT);
    until(|| has_ended(sleeper));
    assert_no_file_is_left(&folder);
}

#[test]
fn mistakes_are_named() {
    let folder = sides(&[("a/1", "1")], &[("a/1", "1")]);
    write_executable(&folder.path().join("libtest"), "#!/bin/sh\necho 'a/1: benchmark'");
    write_executable(&folder.path().join("crashing"), "#!/bin/sh\nkill -ABRT $$");
    for (arguments, code, part) in [
        ("old libtest", 1, "libtest\" is not a benchmark of criterion 0.5 or later"),
        ("crashing new", 1, "crashing\" ended with signal: 6"),
        ("old missing", 1, "cannot use \"missing\""),
        ("old tmp", 1, "cannot be run"),
        ("old new (", 1, "regular expression"),
        ("old new z", 1, "no criterion benchmark that matches \"z\""),
        ("old new --cpus 100000", 1, "--cpus is 100000"),
        ("old", 2, "expected OLD and NEW"),
        ("--base HEAD old new", 2, "expected OLD and NEW"),
        ("old new --threshold 0", 2, "a percentage"),
        ("old new --budget nan", 2, "seconds"),
    ] {
        let (found, output, complaint) = run(&mut compare(&folder, arguments));
        assert_eq!((found, &*output), (Some(code), ""), "{arguments}");
        assert_mentions(complaint, &[part]);
    }
}

#[test]
fn hosts_share_the_benchmarks_and_take_over_from_one_that_is_lost() {
    let folder = sides(&[("a/1", "1"), ("b/1", "1")], &[("a/1", "2"), ("b/1", "3")]);
    Key::generate().unwrap().write_new(folder.path().join("key")).unwrap();
    let bridge = || {
        let arguments =
            "bridge --listen 127.0.0.1:0 --key-file key --accept-programs --store store";
        stand(&mut ringleader(folder.path(), arguments))
    };
    let ((_kept, kept), (lost, address)) = (bridge(), bridge());
    // The second host hangs in its first measurement, and the first waits for that.
    let gate = format!(
        "#!/bin/sh\ncase $* in *--quick*)\n\
         grep -q 'PPid:.{}$' /proc/$PPID/status && echo sleep $$ >>log && exec sleep 600\n\
         until grep -q sleep log; do sleep 0.01; done\nesac\nexec ./new \"$@\"",
        lost.0.id()
    );
    write_executable(&folder.path().join("gated"), &gate);
    let arguments = format!(
        "old gated --json --budget 0.001 --key-file key --bridge {kept} --bridge {address}"
    );
    let (code, report) = std::thread::scope(|scope| {
        let comparison = scope.spawn(|| report(&mut compare(&folder, &arguments)));
        sleeper(&folder);
        drop(lost);
        comparison.join().unwrap()
    });
    assert_eq!((code, column(&report, "ratio")), (Some(0), json!([2.0, 3.0])));
    assert_eq!(column(&report, "host"), json!([kept, kept]));
}

#[test]
fn a_revision_is_compared_with_the_working_tree_which_is_left_alone() {
    let folder = sides(&[], &[]);
    let write = |file: &str, text: &str| fs::write(folder.path().join(file), text).unwrap();
    let shell = |script: &str| {
        let (code, output, complaint) = run(command("sh", &["-ec", script]).current_dir(&folder));
        assert_eq!(code, Some(0), "{complaint}");
        output
    };
    shell("mkdir benches; git init -q; echo 'fn main() {}' >benches/other.rs");
    write(".gitignore", "target\nlog\nCargo.lock");
    let manifest = r#"
        package = { name = "subject", edition = "2021" }
        bench = [{ name = "scripted", harness = false }, { name = "other", harness = false }]"#;
    write("Cargo.toml", manifest);
    // To build criterion again would take a minute.
    let source = r#"fn main() {
        let mut shell = std::process::Command::new("sh");
        shell.args(["-c", include_str!("script")]).args(std::env::args()).status().unwrap();
    }"#;
    write("benches/scripted.rs", source);
    write("benches/script", &script(folder.path(), "old", &[("a/1", "2")]));
    shell("git add .; git -c user.name=a -c user.email=a@b -c commit.gpgSign=false commit -qm a");
    write("benches/script", &script(folder.path(), "new", &[("a/1", "3"), ("a/2", "1")]));
    let repository = || shell("find .git -type f | sort | xargs cksum");
    let before = repository();

    let (code, report) = report(&mut compare(&folder, "--base HEAD --json --budget 0.001"));
    assert_eq!((code, column(&report, "ratio")), (Some(0), json!([1.5])));
    assert_eq!(report["only_new"], json!(["a/2"]));
    assert_eq!(repository(), before);
    assert_eq!(shell("git status --short"), " M benches/script\n");
    let (code, _, complaint) = run(&mut compare(&folder, "--base nowhere"));
    assert_eq!(code, Some(1));
    assert_mentions(complaint, &["no commit \"nowhere\""]);
}

//! What workers, and the programs that tasks run, get from the process that starts them.

use std::io::Write;
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use nix::sys::signal::{self, SigHandler};
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::{ForkResult, fork};

use crate::common::*;

#[task]
pub fn working_folder() -> std::io::Result<PathBuf> {
    std::env::current_dir()
}

#[test]
fn later_workers_run_in_the_folder_of_the_start() {
    alone(|| {
        let root = tempfile::tempdir().unwrap();
        let first = root.path().canonicalize().unwrap();
        std::env::set_current_dir(&first).unwrap();
        let cluster = builder(1).recycle_after(1).start().unwrap();
        std::env::set_current_dir("/").unwrap();
        for _ in 0..2 {
            assert_eq!(cluster.pool().call(working_folder::job()).unwrap(), first);
        }
        let added = cluster.add_workers(1).unwrap().remove(0);
        assert_eq!(added.call(working_folder::job()).unwrap(), first);
    });
}

#[test]
fn a_folder_that_is_renamed_serves_until_the_leader_leaves_it() {
    alone(|| {
        let root = tempfile::tempdir().unwrap();
        let [first, renamed] = ["a", "b"].map(|it| root.path().canonicalize().unwrap().join(it));
        std::fs::create_dir(&first).and_then(|()| std::env::set_current_dir(&first)).unwrap();
        let cluster = local(1).start().unwrap();
        std::fs::rename(&first, &renamed).unwrap();
        let added = cluster.add_workers(1).unwrap().remove(0);
        assert_eq!(added.call(working_folder::job()).unwrap(), renamed);
        std::env::set_current_dir("/").unwrap();
        fails(
            cluster.add_workers(1),
            ErrorKind::Launch,
            &["working folder", first.to_str().unwrap()],
        );
    });
}

/// Returns the signal that ended the program, and what it printed.
#[task]
pub fn run(words: Vec<String>, input: &str) -> std::io::Result<(Option<i32>, String)> {
    let mut command = Command::new(&words[0]);
    command.args(&words[1..]).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let child = command.spawn()?;
    child.stdin.as_ref().unwrap().write_all(input.as_bytes())?;
    let output = child.wait_with_output()?;
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into();
    Ok((output.status.signal(), text))
}

fn words(words: &[&str]) -> Vec<String> {
    words.iter().map(|&word| word.into()).collect()
}

#[test]
fn a_task_can_wait_for_a_program_though_the_leader_ignores_sigchld() {
    alone(|| {
        // SAFETY: ignoring a signal installs no handler.
        unsafe { signal::signal(signal::SIGCHLD, SigHandler::SigIgn) }.unwrap();
        let (_cluster, worker) = one_worker();
        assert_eq!(worker.call(run::job(words(&["sh"]), "echo hi")).unwrap().1, "hi\n");
    });
}

#[test]
fn inheritable_descriptors_arrive_under_their_numbers() {
    let opener = r#"exec "$@" 3</dev/zero 4</dev/full 6</dev/urandom"#;
    alone_with_each([words(&["sh", "-c", opener, "sh"])], || {
        let (_cluster, worker) = one_worker();
        let script = "cd /proc/$$/fd; readlink 3 4 6";
        let (_, found) = worker.call(run::job(words(&["sh"]), script)).unwrap();
        assert_eq!(found, "/dev/zero\n/dev/full\n/dev/urandom\n");
    });
}

#[test]
fn a_task_finds_the_jobserver_of_make() {
    let maker = r#"printf 'all:\n\t+@$$TEST\n' | TEST="$*" MAKEFLAGS= make -j4 -f -"#;
    alone_with_each([words(&["sh", "-c", maker, "sh"])], || {
        let (_cluster, worker) = one_worker();
        let make = run::job(words(&["make", "-sf", "-"]), "all:\n\t@echo $(MAKEFLAGS)\n");
        let (_, flags) = worker.call(make).unwrap();
        assert!(flags.contains("--jobserver-auth") && !flags.contains("unavailable"), "{flags}");
    });
}

/// Sends SIGTERM and SIGINT, and waits until each has been taken.
pub fn ask_to_end(pid: u32) {
    for ending in [Signal::SIGTERM, Signal::SIGINT] {
        signal(pid, ending);
        until(|| has_ended(pid) || status_of(pid, "ShdPnd").trim_matches('0').is_empty());
    }
}

#[test]
fn workers_can_leave_signals_to_the_leader_and_their_children_do_not() {
    #[task]
    fn forked_child_dies_of_sigterm() -> bool {
        // SAFETY: the child makes only calls that are async-signal-safe.
        match unsafe { fork() }.unwrap() {
            ForkResult::Parent { child } => {
                waitpid(child, None) == Ok(WaitStatus::Signaled(child, signal::SIGTERM, false))
            }
            ForkResult::Child => {
                let _ = signal::raise(signal::SIGTERM);
                // SAFETY: as above.
                unsafe { libc::_exit(0) }
            }
        }
    }
    let (_cluster, [busy, idle]) = all_workers(builder(2).leave_signals_to_leader());
    let gate = Gate::new();
    let (held, open) = (busy.spawn(gate.job()), gate.arrival());
    [&busy, &idle].map(Worker::pid).into_iter().for_each(ask_to_end);
    drop(open);
    assert_eq!(held.wait().unwrap(), busy.pid());
    for (script, ending) in [("kill -TERM $$", Signal::SIGTERM), ("kill -INT $$", Signal::SIGINT)] {
        assert_eq!(idle.call(run::job(words(&["sh"]), script)).unwrap().0, Some(ending as i32));
    }
    assert!(idle.call(forked_child_dies_of_sigterm::job()).unwrap());

    let (_cluster, plain) = one_worker();
    let stuck = started(|job| plain.spawn(job), hang::job());
    signal(plain.pid(), Signal::SIGTERM);
    assert_eq!(signal_of(&stuck.wait().unwrap_err()), Some(Signal::SIGTERM as i32));
}

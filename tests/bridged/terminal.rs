//! Launchers under a leader that has a terminal.

use std::fs::File;
use std::io::{Read, Write};
use std::os::unix::process::CommandExt;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use nix::sys::signal::{SigHandler, SigSet, Signal, signal};
use nix::sys::termios::{LocalFlags, tcgetattr};
use nix::unistd::{Pid, getpgrp, tcgetpgrp, tcsetpgrp};
use ringleader::Host;
use ringleader::launcher::{Command, Ssh};

use crate::common::*;
use crate::launchers::{host, own_executable};

const CTRL_C: &str = "\x03";
const CTRL_Z: &str = "\x1a";

static INTERRUPTED: AtomicBool = AtomicBool::new(false);

/// The user's side of this process's terminal.
struct Terminal(File);

impl Terminal {
    /// It also becomes stdin, and SIGINT is handled as by a program that finishes its jobs first.
    fn new() -> Self {
        extern "C" fn note(_: i32) {
            INTERRUPTED.store(true, SeqCst);
        }
        let pair = nix::pty::openpty(None, None).unwrap();
        nix::unistd::setsid().unwrap();
        rustix::process::ioctl_tiocsctty(&pair.slave).unwrap();
        rustix::stdio::dup2_stdin(&pair.slave).unwrap();
        // SAFETY: the handler only stores to an atomic.
        unsafe {
            signal(Signal::SIGINT, SigHandler::Handler(note)).unwrap();
            signal(Signal::SIGHUP, SigHandler::SigIgn).unwrap();
        }
        Self(pair.master.into())
    }

    fn type_in(&self, keys: &str) {
        (&self.0).write_all(keys.as_bytes()).unwrap();
    }

    /// Types `keys` once `prompt` has been shown, and its launcher has the terminal.
    fn answer(&self, prompt: &str, keys: &str) {
        let (mut shown, mut byte) = (Vec::new(), [0]);
        while !shown.ends_with(prompt.as_bytes()) {
            (&self.0).read_exact(&mut byte).unwrap();
            shown.extend(byte);
        }
        until(|| !self.is_the_leaders());
        self.type_in(keys);
    }

    fn is_the_leaders(&self) -> bool {
        tcgetpgrp(std::io::stdin()).unwrap() == getpgrp()
    }

    fn echoes(&self) -> bool {
        tcgetattr(std::io::stdin()).unwrap().local_flags.contains(LocalFlags::ECHO)
    }

    fn start_while(&self, hosts: Vec<Host>, user: impl FnOnce()) -> ringleader::Result<Cluster> {
        let builder = local(0).connect_all(hosts);
        let starting = std::thread::spawn(|| builder.start());
        user();
        let cluster = starting.join().unwrap();
        assert!(self.is_the_leaders() && self.echoes());
        cluster
    }

    fn assert_jobs_outlive_ctrl_c(&self, cluster: &Cluster) {
        let start = |worker: &Worker| {
            let gate = Gate::new();
            let job = worker.spawn(gate.job());
            (gate.arrival(), job, worker.pid())
        };
        let jobs: Vec<_> = cluster.workers().iter().map(start).collect();
        self.type_in(CTRL_C);
        until(|| INTERRUPTED.load(SeqCst));
        for (held, job, pid) in jobs {
            drop(held);
            assert_eq!(job.wait().unwrap(), pid);
        }
    }
}

/// A launcher that wants a password, as `sudo` does.
fn asking() -> Command {
    let script = r#"stty -echo </dev/tty; printf 'Password: ' >/dev/tty; read -r word </dev/tty
        [ "$word" = sesame ] && exec "$0""#;
    Command::new(["sh", "-c", script]).program(own_executable())
}

#[test]
fn ctrl_c_does_not_reach_a_command_or_its_jobs() {
    alone(|| {
        let terminal = Terminal::new();
        let launcher = Command::new(["env"]).program(own_executable());
        terminal
            .assert_jobs_outlive_ctrl_c(&local(0).connect(host("box", launcher)).start().unwrap());
    });
}

#[test]
fn commands_ask_their_questions_one_at_a_time() {
    alone(|| {
        let terminal = Terminal::new();
        let cluster = terminal.start_while(vec![host("a", asking()), host("b", asking())], || {
            terminal.answer("Password: ", &format!("{CTRL_Z}sesame\n"));
            terminal.answer("Password: ", "sesame\n");
        });
        terminal.assert_jobs_outlive_ctrl_c(&cluster.unwrap());
    });
}

#[test]
fn ctrl_c_at_a_prompt_reaches_the_leader() {
    alone(|| {
        let terminal = Terminal::new();
        let cluster = terminal
            .start_while(vec![host("box", asking())], || terminal.answer("Password: ", CTRL_C));
        fails(cluster, ErrorKind::Launch, &["host `box`", "SIGINT"]);
        until(|| INTERRUPTED.load(SeqCst));
    });
}

#[test]
fn a_leader_in_the_background_warns_and_its_prompt_waits_for_the_foreground() {
    alone(|| {
        let (terminal, log) = (Terminal::new(), Transcript::of_tracing());
        let mut cat = std::process::Command::new("cat");
        let mut other_job =
            cat.stdin(std::process::Stdio::piped()).process_group(0).spawn().unwrap();
        let other_group = Pid::from_raw(other_job.id() as i32);
        tcsetpgrp(std::io::stdin(), other_group).unwrap();
        let cluster = terminal.start_while(vec![host("box", asking())], || {
            until(|| log.text().contains("host `box` has a question"));
            assert_eq!(tcgetpgrp(std::io::stdin()).unwrap(), other_group);
            SigSet::from(Signal::SIGTTOU).thread_block().unwrap();
            tcsetpgrp(std::io::stdin(), getpgrp()).unwrap();
            terminal.answer("Password: ", "sesame\n");
        });
        assert_eq!(cluster.unwrap().workers().len(), 1);
        assert!(other_job.wait().unwrap().success());
    });
}

#[test]
fn ssh_asks_about_a_host_key_and_a_passphrase_and_then_outlives_ctrl_c() {
    among_hosts("2 sshd", || {
        shell(
            r#"cd "$HOSTS_FOLDER"; : >known_hosts; ssh-keygen -q -p -N sesame -f user >/dev/null"#,
        );
        let (terminal, ssh) = (Terminal::new(), Ssh::new().program(own_executable()));
        let cluster = terminal.start_while(vec![host("hidden", ssh.tunnel())], || {
            // First for the jump host.
            for _ in 0..2 {
                terminal.answer("[fingerprint])? ", "yes\n");
                terminal.answer("/user': ", "sesame\n");
            }
        });
        terminal.assert_jobs_outlive_ctrl_c(&cluster.unwrap());
    });
}

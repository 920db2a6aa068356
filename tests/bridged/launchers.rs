//! Hosts that a command, or a launcher of the user's, starts. They are all this machine.

use std::io::{BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpStream};
use std::path::PathBuf;
use std::process::Stdio;
use std::sync::mpsc;
use std::time::Duration;

use ringleader::launcher::{Command, Launch, Launcher, Setup, Shell, Transport};
use ringleader::{Host, Result, WorkerId};

use crate::behaviour::peers::relay_through;
use crate::common::*;
use crate::losses::is_lost;
use crate::namespaces::next_to_join;
use crate::refusals::HARNESS;
use crate::stand::on;

/// Every character that a shell could act on.
pub const AWKWARD: &str = "-a b'c\"d $(exit 1) `exit 1` \\ ; & | * ! = é\n#";

pub fn own_executable() -> PathBuf {
    std::env::current_exe().unwrap()
}

pub fn host(name: &str, launcher: impl Launcher) -> Host {
    Host::launched(name, launcher).workers(1).heartbeat_timeout(NEVER)
}

/// A prefix that runs `script` first. It needs no copy of the program.
fn after(script: &str) -> Command {
    Command::new(["sh", "-c", &format!("{script}\nexec \"$0\"")]).program(own_executable())
}

#[task]
pub fn surroundings() -> std::io::Result<(PathBuf, PathBuf, String)> {
    Ok((
        std::env::current_exe()?,
        std::env::current_dir()?,
        std::env::var("GREETING").unwrap_or_default(),
    ))
}

#[task]
pub fn bridge() -> u32 {
    std::os::unix::process::parent_id()
}

#[test]
fn the_program_is_copied_once_and_no_path_or_value_is_read_as_shell() {
    use std::os::unix::fs::MetadataExt;
    let root = tempfile::tempdir().unwrap();
    let folder = root.path().join(AWKWARD);
    std::fs::create_dir(&folder).unwrap();
    let launcher = Command::new(["env"])
        .current_dir(&folder)
        .store(AWKWARD)
        .env("GREETING", AWKWARD)
        .env("program", "x");
    let run = || {
        let builder = local(0).args([AWKWARD]).artifact("table", "Cargo.toml");
        let cluster = builder.connect(host("box", launcher.clone())).start().unwrap();
        let (copy, working_folder, greeting) = cluster.pool().call(surroundings::job()).unwrap();
        assert!(
            copy.starts_with(folder.join(AWKWARD))
                && working_folder == folder
                && greeting == AWKWARD
        );
        (copy.metadata().unwrap().ino(), copy)
    };
    let (inode, copy) = run();
    assert_eq!(run().0, inode);
    std::fs::remove_file(&copy).and_then(|()| std::fs::copy("/bin/false", &copy)).unwrap();
    assert_eq!(run().1.metadata().unwrap().len(), own_executable().metadata().unwrap().len());
    assert_eq!(std::fs::read_dir(folder.join(AWKWARD)).unwrap().count(), 1);
    let nameless = host("box", after("").env("A B", ""));
    fails(local(0).connect(nameless).start(), ErrorKind::Invalid, &["A B"]);
}

#[test]
fn a_program_for_another_kind_of_host_is_not_copied() {
    let folder = tempfile::tempdir().unwrap();
    let store = folder.path().join("store");
    for (tool, answer, part) in [
        ("uname", "riscv64", "this host is riscv64"),
        ("getconf", "glibc 2.2", "this host has 2.2"),
    ] {
        let fake = format!(
            "mkdir {0}/{tool}; cd {0}/{tool}; echo 'echo {answer}' > {tool}; chmod +x {tool}; PATH=$PWD:$PATH",
            folder.path().display()
        );
        let launcher = Command::new(["sh", "-c", &format!("{fake}; exec \"$0\"")]).store(&store);
        fails(
            local(0).connect(host("old", launcher)).start(),
            ErrorKind::Refused,
            &["host `old`", part],
        );
    }
    assert_eq!(std::fs::read_dir(store.join("blake3")).unwrap().count(), 0);
}

#[test]
fn stray_output_does_not_reach_the_stream() {
    let chatter = "printf 'Welcome\\n@ring'; (for n in $(seq 20000); do printf '@ringleader noise %s' $n || exit; done) 2>&- <&- &";
    let (cluster, [a, b]) =
        all_workers(local(0).connect_all([host("a", after(chatter)), host("b", after(chatter))]));
    let bytes: Vec<_> = b"@ringleader:#\n".iter().copied().cycle().take(3 * MIB).collect();
    for _ in 0..3 {
        assert!(a.call(echo_bytes::job(&bytes)).unwrap() == bytes);
        relay_through(&[&a, &b, &a]).wait().unwrap();
    }
    let bridges = [&a, &b].map(|it| it.call(bridge::job()).unwrap());
    drop(cluster);
    assert!(bridges.into_iter().all(has_ended));
}

#[test]
fn a_host_that_fails_is_named_with_its_launchers_words() {
    let start = |launcher| {
        local(1).startup_timeout(Duration::from_secs(2)).connect(host("pod", launcher)).start()
    };
    let exits = fails(
        start(after("echo 'pod not found' >&2; exit 3")),
        ErrorKind::Launch,
        &["host `pod`", "pod not found"],
    );
    assert_eq!(exits.exit_status().unwrap().code(), Some(3));
    let hangs = fails(
        start(after("echo waiting as $$; exec sleep 1000")),
        ErrorKind::Launch,
        &["start-up timeout", "waiting as"],
    );
    assert!(has_ended(hangs.stderr().unwrap().trim().rsplit(' ').next().unwrap().parse().unwrap()));
    fails(
        start(Command::new(["/no/such/launcher"])),
        ErrorKind::Launch,
        &["host `pod`", "/no/such/launcher"],
    );
    fails(start(after("").program("/no/such/program")), ErrorKind::Launch, &["/no/such/program"]);
    fails(start(after("").current_dir("/no/such/folder")), ErrorKind::Launch, &["/no/such/folder"]);
    fails(
        start(after("").listen(Some("192.0.2.1"), 0)),
        ErrorKind::Launch,
        &["cannot listen", "192.0.2.1"],
    );
    fails(start(Command::new([""; 0])), ErrorKind::Invalid, &["empty"]);
}

#[test]
fn the_user_chooses_between_failing_as_a_whole_and_going_on() {
    alone(|| {
        let hosts = || {
            [
                host("good", after("")),
                host("bad", after("echo no route >&2; exit 1")),
                host("fine", after("")),
            ]
        };
        fails(
            local(1).connect_all(hosts()).start(),
            ErrorKind::Launch,
            &["host `bad`", "no route"],
        );
        assert!(children_of(std::process::id()).is_empty());

        let cluster = local(0).skip_failed_hosts().connect_all(hosts()).start().unwrap();
        let (mut names, [(name, error)]) =
            (cluster.hosts(), cluster.failed_hosts().try_into().unwrap());
        names.sort();
        assert_eq!(
            (names, cluster.workers().len(), &*name),
            (vec!["fine".into(), "good".into()], 2, "bad")
        );
        assert_mentions(error, &["no route"]);
        let [_, bad, _] = hosts();
        fails(local(0).skip_failed_hosts().connect(bad).start(), ErrorKind::Launch, &["no route"]);
    });
}

#[test]
fn hosts_start_in_parallel_up_to_their_limit() {
    let (all, limited) = (Log::new(), Log::new());
    let meet = |log: &Log, count| {
        format!(
            "echo 1 >> {0}; until [ $(wc -l < {0}) -ge {count} ]; do sleep 0.01; done",
            log.path().display()
        )
    };
    // None goes on before all have begun.
    let launcher = after(&meet(&all, 16));
    assert_eq!(
        local(0)
            .connect_all((0..16).map(|n| host(&n.to_string(), launcher.clone())))
            .start()
            .unwrap()
            .hosts()
            .len(),
        16
    );

    let script = format!("{}; echo 0 >> {}", meet(&limited, 2), limited.path().display());
    let launcher = after(&script).max_parallel(2);
    local(0).connect_all((0..6).map(|n| host(&n.to_string(), launcher.clone()))).start().unwrap();
    let under_way = limited.lines().into_iter().scan(0, |sum, begins| {
        *sum += 2 * begins as i64 - 1;
        Some(*sum)
    });
    assert_eq!(under_way.max(), Some(2));
}

#[test]
fn a_launched_host_that_is_lost_is_launched_again() {
    for launcher in [after(""), after("").listen(Some("127.0.0.1"), 0)] {
        let ((cluster, worker), gate) = (on(host("box", launcher)), Gate::new());
        let (first, changes) = (worker.call(bridge::job()).unwrap(), cluster.subscribe());
        let running = worker.spawn(gate.job());
        let _held = gate.arrival();
        signal(first, Signal::SIGKILL);
        is_lost(running.wait(), &["host `box`"]);
        assert_ne!(next_to_join(&changes).call(bridge::job()).unwrap(), first);
    }
}

/// Starts the program itself, and connects through a stream of its own.
struct Recorder(mpsc::Sender<String>);

impl Recorder {
    fn record(&self, event: String) {
        self.0.send(event).unwrap();
    }
}

fn bridge_on_stdio() -> std::process::Command {
    let mut command = std::process::Command::new(own_executable());
    command.args(HARNESS).env("RINGLEADER_BRIDGE", "-");
    command
}

impl Launcher for Recorder {
    fn setup(&self) -> Setup {
        Setup::default().program("unused").listen(Some("127.0.0.1"), 0)
    }

    fn launch(&self, launch: &Launch<'_>) -> Result<Shell> {
        self.record(format!("launch {}", launch.host));
        Shell::spawn(&mut bridge_on_stdio())
    }

    fn connect(&self, host: &str, address: Option<SocketAddr>) -> Result<Transport> {
        self.record(format!("connect {host}"));
        let stream = TcpStream::connect(address.unwrap())?;
        stream.set_nodelay(true)?;
        Ok(Transport::Stream(Box::new(stream.try_clone()?), Box::new(stream)))
    }

    fn kill(&self, host: &str, shell: Shell) {
        let pid = shell.pid().unwrap();
        drop(shell);
        self.record(format!("kill {host} {}", has_ended(pid)));
    }

    fn registered(&self, host: &str, worker: &Worker) {
        self.record(format!("registered {host} {}", worker.id()));
    }

    fn interrupted(&self, host: &str, worker: WorkerId) {
        self.record(format!("interrupted {host} {worker}"));
    }

    fn removed(&self, host: &str, worker: WorkerId) {
        self.record(format!("removed {host} {worker}"));
    }
}

#[test]
fn a_launcher_of_the_users_supplies_the_stream_and_hears_of_its_workers() {
    let (events, heard) = mpsc::channel();
    let (cluster, worker) = on(host("box", Recorder(events)).name("other"));
    assert_eq!(worker.call(add::job(1, 2)).unwrap(), 3);
    worker.interrupt();
    // It does not wait for its hook, which has no order with the next worker's.
    let mut all: Vec<_> = heard.iter().take(4).collect();
    cluster.add_workers(1).unwrap();
    cluster.remove_workers([worker]).unwrap();
    drop(cluster);
    let expected = "launch box, connect box, registered box 2, interrupted box 2, registered box 3, removed box 2, removed box 3, kill box true";
    all.extend(heard.try_iter());
    assert_eq!(all.join(", "), expected);
}

#[test]
fn a_launched_bridge_ends_with_its_stdin_and_when_no_leader_connects() {
    struct Dawdler;
    impl Launcher for Dawdler {
        fn launch(&self, _: &Launch<'_>) -> Result<Shell> {
            Shell::spawn(&mut bridge_on_stdio())
        }

        fn connect(&self, _: &str, _: Option<SocketAddr>) -> Result<Transport> {
            // The leader's own bridge stays.
            until(|| children_of(std::process::id()).into_iter().any(has_ended));
            Ok(Transport::Shell)
        }
    }
    alone(|| {
        let mut child =
            bridge_on_stdio().stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
        lines.find(|line| line.as_ref().unwrap().contains("ready")).unwrap().unwrap();
        child.stdin.take().unwrap().write_all(b"no leader\n").unwrap();
        assert!(child.wait().unwrap().success());

        let late = local(0).startup_timeout(Duration::from_secs(3)).connect(host("box", Dawdler));
        fails(late.start(), ErrorKind::Launch, &["no leader has connected"]);
    });
}

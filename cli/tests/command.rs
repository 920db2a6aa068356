//! The command, as its users run it.

#[path = "../../tests/support/programs.rs"]
mod programs;
#[path = "../../tests/support/mod.rs"]
mod support;

mod comparing;
mod released;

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

#[test]
fn hosts_warns_of_a_file_of_mpich_until_its_format_is_named() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("machines"), "node1:4\n").unwrap();
    let hosts = |arguments, format| {
        run(ringleader(folder.path(), arguments).env("RINGLEADER_MACHINE_FORMAT", format))
    };
    let (code, entries, warning) = hosts("hosts machines", "");
    assert_eq!((code, &*entries), (Some(0), "1*node1:4\n"));
    assert_mentions(warning, &["warning: machines:1:", "MPICH", "--format"]);
    let counted = (Some(0), "4*node1\n".into(), String::new());
    assert_eq!(hosts("hosts machines", "mpich"), counted);
    assert_eq!(hosts("hosts --format mpich machines", "julia"), counted);
    let (code, _, complaint) = hosts("hosts --format pbs machines", "");
    assert_eq!(code, Some(2));
    assert_mentions(complaint, &["mpich, open-mpi, grid-engine, gnu-parallel"]);
}

#[test]
fn a_key_that_others_can_read_is_taken_from_a_pipe() {
    let folder = tempfile::tempdir().unwrap();
    Key::generate().unwrap().write_new(folder.path().join("key")).unwrap();
    let (_bridge, address) =
        stand(&mut ringleader(folder.path(), "bridge --listen 0 --key-file key"));
    let script = r#"chmod 440 key; cat key | "$0" ping "$1" --key-file /dev/stdin"#;
    let mut ping = command("sh", &["-c", script, env!("CARGO_BIN_EXE_ringleader"), &address]);
    let (code, _, complaint) = run(ping.current_dir(folder.path()));
    assert_eq!(code, Some(0), "{complaint}");
}

#[task]
fn wait_to_be_stopped(context: &ringleader::Context) {
    until(|| context.is_cancelled());
}

/// A cluster whose first worker is running a task.
fn busy_cluster(name: &str) -> Cluster {
    watchdog();
    let cluster = Cluster::builder()
        .name(name)
        .workers(2)
        .shutdown_grace(std::time::Duration::ZERO)
        .start()
        .unwrap();
    drop(cluster.workers()[0].spawn(wait_to_be_stopped::job()));
    let is_busy = |it: &ringleader::status::ClusterStatus| {
        it.name.as_deref() == Some(name) && it.workers[0].task.is_some()
    };
    until(|| ringleader::status::named_clusters().unwrap().iter().any(is_busy));
    cluster
}

#[test]
fn ps_lists_named_clusters_and_keeps_their_names_as_text() {
    let ps = |arguments| run(&mut ringleader(Path::new("/"), arguments));
    let name = format!("ps\x1b[2J\n{}", std::process::id());
    let cluster = busy_cluster(&name);
    let (code, text, _) = ps("ps");
    assert!(code == Some(0) && !text.contains('\x1b'));
    assert_mentions(text, &["ps\\u{1b}[2J\\n", "running", "wait_to_be_stopped", "RESTARTS"]);
    let find = || {
        serde_json::from_str::<Vec<serde_json::Value>>(&ps("ps --json").1)
            .unwrap()
            .into_iter()
            .find(|it| it["name"] == *name)
    };
    let workers = &find().unwrap()["workers"];
    assert!(workers[0]["state"] == "running" && workers[1]["pid"] == cluster.workers()[1].pid());
    drop(cluster);
    assert!(find().is_none() && ps("ps").0 == Some(0));
}

#[test]
fn ps_counts_standbys_apart_from_workers() {
    watchdog();
    let name = format!("standby{}", std::process::id());
    let _cluster = Cluster::builder().name(&name).workers(2).standby(1).start().unwrap();
    until(|| {
        let text = run(&mut ringleader(Path::new("/"), "ps")).1;
        text.lines().any(|it| it.starts_with(&name) && it.ends_with("2 workers, 1 standby"))
    });
}

#[test]
fn ps_draws_a_graph_and_shows_the_leader_and_channels() {
    #[task]
    fn same(n: u64) -> u64 {
        n
    }
    watchdog();
    let name = format!("graph{}", std::process::id());
    let cluster = Cluster::builder().name(&name).workers(0).start().unwrap();
    let (sender, _receiver) = cluster.leader().channel::<u64>(7).unwrap();
    (0..3).for_each(|n| sender.send(n).unwrap());
    let graph = cluster.graph();
    let [(input, first), (_idle, second)] = [(); 2].map(|()| graph.input::<u64>());
    let both = first.merge(second);
    both.clone().drop_oldest(4).sink(same::stage().name("side\x1b[2J"));
    let output = both.then(same::stage().name("main")).output();
    let _running = graph.start().unwrap();
    input.send(1).unwrap();
    assert_eq!(output.recv().unwrap().unwrap(), 1);

    let ps = |arguments| run(&mut ringleader(Path::new("/"), arguments)).1;
    let described = || {
        let all = serde_json::from_str::<Vec<serde_json::Value>>(&ps("ps --json")).unwrap();
        all.into_iter().find(|it| it["name"] == *name).unwrap_or_default()
    };
    until(|| described()["pipelines"][0]["stages"][1]["finished"] == 1);
    let json = described();
    assert_eq!(json["pipelines"][0]["stages"][1]["name"], "main");
    assert_eq!(json["leader"]["pid"], std::process::id());
    assert!(json["channels"][0]["len"] == 3 && json["channels"][0]["capacity"] == 7);

    let text = ringleader(Path::new("/"), "ps").output().unwrap().stdout;
    let text = String::from_utf8(text).unwrap();
    let own = &text[text.find(&name).unwrap()..];
    let drawn = own.lines().skip_while(|it| !it.contains("STAGE")).skip(1).take(5);
    let rows = [
        "  ●     input 1",
        "  │ ●   input 2",
        "  ├─┼─■ side\\u{1b}[2J",
        "  ●─╯   main",
        "  ■     output 1",
    ];
    assert_eq!(drawn.zip(rows).filter(|(line, row)| line.starts_with(row)).count(), 5, "{own}");
    assert_mentions(own, &["leader", "3 of 7"]);
}

#[test]
fn top_fits_a_wide_and_a_narrow_terminal() {
    use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
    use std::io::{Read, Write};
    let name = format!("top\x07{}", std::process::id());
    let _cluster = busy_cluster(&name);
    for (ws_col, is_wide) in [(160, true), (40, false)] {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let mut screen = std::fs::File::from(openpt(flags).unwrap());
        let terminal = unlockpt(&screen).and_then(|()| ioctl_tiocgptpeer(&screen, flags)).unwrap();
        rustix::termios::tcsetwinsize(
            &screen,
            rustix::termios::Winsize { ws_row: 10, ws_col, ws_xpixel: 0, ws_ypixel: 0 },
        )
        .unwrap();
        let mut top = command("setsid", &["-wc", env!("CARGO_BIN_EXE_ringleader"), "top", &name]);
        let mut top =
            Running(top.stdin(terminal.try_clone().unwrap()).stdout(terminal).spawn().unwrap());
        let (mut shown, mut bytes) = (String::new(), [0; 4096]);
        while !shown.contains("quit") {
            let len = screen.read(&mut bytes).unwrap();
            shown += &String::from_utf8_lossy(&bytes[..len]);
        }
        assert_mentions(&shown, &["top\\u{7}", "running", "be_stopped"]);
        assert!(shown.contains("SHARED") == is_wide && !shown.contains('\x07'));
        screen.write_all(b"q").unwrap();
        assert!(top.0.wait().unwrap().success());
    }
    assert_mentions(run(&mut ringleader(Path::new("/"), "top")).2, &["needs a terminal"]);
}

#[test]
fn help_version_and_completions() {
    let run = |arguments| run(&mut ringleader(Path::new("/"), arguments));
    assert_eq!(run("--version").1, format!("ringleader {}\n", env!("CARGO_PKG_VERSION")));
    for arguments in ["--help", "completions bash", "completions zsh", "completions fish"] {
        assert_mentions(run(arguments).1, &["keygen", "top", "bench"]);
    }
    assert_eq!(["nothing", "ps --nothing", "completions dos"].map(|it| run(it).0), [Some(2); 3]);
}

//! Bridges for the tests, each in a process of its own.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use ringleader::{Bridge, Host, Key};

use crate::common::{Cluster, NEVER, Worker, local, watchdog, with_worker};
use crate::tap::Tap;

/// A cluster that has only this host, and its first worker.
pub fn on(host: Host) -> (Cluster, Worker) {
    with_worker(local(0).connect(host))
}

const SETTINGS: &str = "BRIDGE_SETTINGS";

/// It ends when it is dropped, and with this process.
pub struct Stand {
    process: Child,
    pub address: SocketAddr,
    pub key: Key,
    folder: tempfile::TempDir,
}

impl Stand {
    /// The settings are the names of the builder's methods, with `=value` where they take one.
    pub fn new(settings: &[&str]) -> Self {
        Self::behind(&[], settings)
    }

    /// The same, started by a command such as `ip netns exec`.
    pub fn behind(prefix: &[&str], settings: &[&str]) -> Self {
        watchdog();
        let (folder, key) = (tempfile::tempdir().unwrap(), Key::generate().unwrap());
        key.write_new(folder.path().join("key")).unwrap();
        let (process, address) = start(folder.path(), prefix, settings);
        Self { process, address, key, folder }
    }

    /// With one worker. Busy tests are not taken for a lost host.
    pub fn host(&self) -> Host {
        Host::bridge(self.address, &self.key).workers(1).heartbeat_timeout(NEVER)
    }

    /// The same host, reached through a tap.
    pub fn tapped(&self) -> (Host, Tap) {
        let tap = Tap::before(self.address);
        (Host::bridge(tap.address, &self.key).workers(1).heartbeat_timeout(NEVER), tap)
    }

    pub fn pid(&self) -> u32 {
        self.process.id()
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn log(&self) -> String {
        std::fs::read_to_string(self.path("log")).unwrap()
    }

    pub fn kill(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }

    /// Starts it again at the same address.
    pub fn restart(&mut self, settings: &[&str]) {
        self.kill();
        let listen = format!("listen={}", self.address);
        self.process = start(self.folder.path(), &[], &[settings, &[&listen]].concat()).0;
    }
}

impl Drop for Stand {
    fn drop(&mut self) {
        self.kill();
    }
}

fn start(folder: &Path, prefix: &[&str], settings: &[&str]) -> (Child, SocketAddr) {
    let log = std::fs::File::options().create(true).append(true).open(folder.join("log")).unwrap();
    let mut command = Command::new("env");
    command.args(prefix).arg(std::env::current_exe().unwrap());
    command.args(["--exact", "--nocapture", "--test-threads=1", "stand::stand_as_a_bridge"]);
    command.env(SETTINGS, [&[folder.to_str().unwrap()], settings].concat().join("\n"));
    let mut child =
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(log).spawn().unwrap();
    let mut lines = BufReader::new(child.stdout.take().unwrap()).lines().map(Result::unwrap);
    let address = lines.find_map(|line| line.split_once("listening on ")?.1.parse().ok());
    (child, address.unwrap_or_else(|| panic!("{:?}", std::fs::read_to_string(folder.join("log")))))
}

/// It passes at once unless it is started by [`Stand`].
#[test]
fn stand_as_a_bridge() {
    let Ok(settings) = std::env::var(SETTINGS) else { return };
    let (folder, settings) = settings.split_once('\n').unwrap_or((&settings, ""));
    let path = |name| Path::new(folder).join(name);
    let mut builder = Bridge::builder().listen(0).key(&Key::read(path("key")).unwrap());
    if !settings.contains("accept_programs") && !settings.contains("no_program") {
        builder = builder.own_program();
    }
    for setting in settings.lines() {
        builder = match setting.split_once('=').unwrap_or((setting, "")) {
            ("listen", address) => builder.listen(address),
            ("plain", _) => builder.plain(),
            ("accept_programs", _) => builder.accept_programs().store(path("store")),
            ("store", _) => builder.store(path("store")),
            ("store_limit", bytes) => builder.store_limit(bytes.parse().unwrap()),
            ("shared", _) => builder.shared(),
            ("socket", _) => builder.socket(path("socket")),
            ("no_program", _) => builder,
            other => panic!("{other:?}"),
        };
    }
    let bridge = builder.bind().unwrap();
    writeln!(std::io::stdout(), "listening on {}", bridge.address().unwrap()).unwrap();
    let folder = folder.to_owned();
    std::thread::spawn(move || {
        let _ = std::io::stdin().read(&mut [0]);
        let _ = std::fs::remove_dir_all(folder);
        std::process::exit(0)
    });
    bridge.serve()
}

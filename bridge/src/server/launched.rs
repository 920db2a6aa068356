//! A bridge that a launcher has started for one leader. It talks on its stdin and stdout.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{IpAddr, Ipv4Addr, SocketAddr, UdpSocket};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use ringleader_shm::sys::{keep_exit_statuses, own_executable, spawn_thread};

use super::state::{Event, ServerState};
use super::{Server, Settings, negotiation};
use crate::launch::{LaunchConfig, STORE_VARIABLE, marks};
use crate::store::Pinned;
use crate::{Error, Key, Result, Store, VERSION, handshake};

/// How long it waits to be told how long to wait.
const FIRST_TIMEOUT: Duration = Duration::from_secs(60);
const MAX_LINE: u64 = 1 << 20;

/// Returns when the leader has gone. The process must then exit, which ends its workers.
pub fn serve_launcher() -> Result<()> {
    keep_exit_statuses()?;
    // From here on, nothing else in this process can read or write the launcher's streams.
    let [input, output] = [io::stdin().as_fd(), io::stdout().as_fd()]
        .map(|it| it.try_clone_to_owned().map(File::from));
    let (input, output) = (BufReader::with_capacity(64 << 10, input?), output?);
    rustix::stdio::dup2_stdin(File::open("/dev/null")?)?;
    rustix::stdio::dup2_stdout(io::stderr())?;
    let (events, incoming) = mpsc::channel();
    spawn_thread("rl-launcher", move || {
        let _ =
            events.send(talk(input, output, &events).map_or_else(Event::Failed, |()| Event::Gone));
    })?;
    let mut timeout = FIRST_TIMEOUT;
    loop {
        timeout = match incoming.recv_timeout(timeout) {
            Ok(Event::Begun(timeout)) => timeout,
            Ok(Event::Connected) => Duration::MAX,
            Ok(Event::Gone) => return Ok(()),
            Ok(Event::Failed(error)) => return Err(error),
            Err(_) => {
                return Err(Error::broken(format!("no leader has connected in {timeout:.0?}")));
            }
        };
    }
}

/// The rest of the next marked line that begins with `word`. `None` at the end of the input.
fn next_line(input: &mut impl BufRead, word: &str) -> Result<Option<String>> {
    let (start, mut line) = (format!("{} {word}", marks::MARK), Vec::new());
    while input.take(MAX_LINE).read_until(b'\n', &mut line)? > 0 {
        if let Some(rest) = line.strip_prefix(start.as_bytes()) {
            return Ok(Some(String::from_utf8_lossy(rest).trim().into()));
        }
        line.clear();
    }
    Ok(None)
}

fn talk(mut input: BufReader<File>, mut output: File, events: &mpsc::Sender<Event>) -> Result<()> {
    output.write_all(marks::line(format_args!("ready {VERSION}")).as_bytes())?;
    let Some(line) = next_line(&mut input, "begin")? else { return Ok(()) };
    let config = LaunchConfig::from_line(&line)?;
    let (store, _own_file) = open_store(&config)?;
    let LaunchConfig { key, is_plain, listen, timeout, .. } = config;
    let listen = listen.map(|(host, port)| (address_for(host, port), key.clone()));
    let settings = Settings {
        listen,
        is_plain,
        program: Some(own_executable()?),
        store,
        ..Settings::default()
    };
    let server = Server::bind_for(settings, Some(events.clone()))?;
    let (server_state, address) = (server.server_state.clone(), server.address());
    let _ = events.send(Event::Begun(timeout));
    if address.is_some() {
        spawn_thread("rl-acceptor", move || server.serve())?;
    }
    let address = address.map_or("nowhere".into(), |it| it.to_string());
    output.write_all(marks::line(format_args!("listening {address}")).as_bytes())?;
    match next_line(&mut input, "stream")? {
        Some(_) => stream(input, output, server_state, key),
        None => Ok(()),
    }
}

/// Also keeps this bridge's own file in it.
fn open_store(config: &LaunchConfig) -> Result<(Option<Store>, Option<Pinned>)> {
    let folder = std::env::var_os(STORE_VARIABLE)
        .filter(|_| config.has_artifacts || config.digest.is_some());
    let store = folder.map(|it| Store::open(it.as_ref(), None)).transpose()?;
    let pinned =
        store.as_ref().zip(config.digest).and_then(|(store, digest)| store.adopt(digest).ok());
    Ok((store, pinned))
}

/// Where the launcher has reached this host, if that is known, and otherwise everywhere.
fn address_for(host: Option<String>, port: u16) -> String {
    let variable =
        |name, nth| std::env::var(name).ok()?.split(' ').nth(nth)?.parse::<IpAddr>().ok();
    // Connecting a datagram socket sends nothing, but chooses its own address.
    let facing = |other: IpAddr| {
        let socket = UdpSocket::bind(if other.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" }).ok()?;
        socket.connect((other, 9)).and_then(|()| socket.local_addr()).ok().map(|it| it.ip())
    };
    // Slurm passes on the variables of the login that it is run from.
    let reached = || {
        variable("SLURM_LAUNCH_NODE_IPADDR", 0)
            .map_or_else(|| variable("SSH_CONNECTION", 2), facing)
    };
    match host {
        Some(host) if host.contains(':') => format!("[{host}]:{port}"),
        Some(host) => format!("{host}:{port}"),
        None => {
            SocketAddr::new(reached().unwrap_or(Ipv4Addr::UNSPECIFIED.into()), port).to_string()
        }
    }
}

/// Serves the leader over the launcher's own streams, until the input ends.
fn stream(
    mut input: BufReader<File>,
    output: File,
    server_state: Arc<ServerState>,
    key: Key,
) -> Result<()> {
    let (mut ours, theirs) = UnixStream::pair()?;
    let outgoing = ours.try_clone()?;
    spawn_thread("rl-launcher", move || drop(marks::pack(outgoing, output)))?;
    spawn_thread("rl-session", move || {
        if let Ok((wire, _)) =
            handshake::answer(theirs.into(), server_state.is_plain, |_| Some(key))
        {
            negotiation::receive(&server_state, wire, &"the leader");
        }
    })?;
    loop {
        let len = match input.fill_buf()? {
            bytes if bytes.is_empty() || ours.write_all(bytes).is_err() => return Ok(()),
            bytes => bytes.len(),
        };
        input.consume(len);
    }
}

//! Launches through the user's own OpenSSH client.

use std::collections::HashMap;
use std::ffi::OsString;
use std::io::IsTerminal;
use std::net::{SocketAddr, TcpStream};
use std::path::PathBuf;
use std::time::Duration;

use ringleader_shm::sys::ignore_sigterm_in;

use super::login::{LOCAL, Login, check_user};
use super::{
    Command, Launch, Launcher, Machine, MachineFile, Setup, Shell, Transport, define_setup,
};
use crate::base::{Error, Result, log};
use crate::hosts::{Count, Host};

const MAX_PARALLEL: usize = 32;
/// What ssh prints, and nothing else, when a server closes the connection before it has spoken.
const DROPPED: [&str; 4] = [
    "kex_exchange_identification: ",
    "ssh_exchange_identification: ",
    "Connection closed by ",
    "Connection reset by ",
];
/// How long a bridge's own address is tried, before the traffic goes through ssh.
const DIRECT_TIMEOUT: Duration = Duration::from_secs(3);

/// One login for each host, which is named as `[user@]host[:port]`. The client's configuration
/// applies, with its aliases, keys and jump hosts.
///
/// The traffic goes directly over TCP, to the address that ssh has reached. If that fails it goes
/// through ssh, with a warning. Without a terminal, ssh may not ask for a password.
///
/// A login that a server drops at once, as sshd does past its `MaxStartups`, is tried up to five
/// times, and from then on no more than eight logins are under way.
#[derive(Debug, Clone)]
#[must_use]
pub struct Ssh {
    client: PathBuf,
    user: Option<String>,
    port: Option<u16>,
    arguments: Vec<OsString>,
    is_tunnel: bool,
    setup: Setup,
}

/// A refused key or password never counts: to repeat that could lock the account.
fn was_dropped(stderr: &str) -> bool {
    let mut lines =
        stderr.lines().filter(|it| !it.starts_with("Warning: Permanently added")).peekable();
    lines.peek().is_some() && lines.all(tells_of_drop)
}

fn tells_of_drop(line: &str) -> bool {
    // The connection, or the client for a jump host, may be gone before ssh has written its own banner.
    let is_unwritten = line.starts_with("banner exchange: ")
        && [": Broken pipe", ": Connection reset by peer"].iter().any(|it| line.ends_with(it));
    is_unwritten || DROPPED.iter().any(|it| line.starts_with(it))
}

impl Default for Ssh {
    fn default() -> Self {
        let setup =
            Setup::default().listen(None, 0).max_parallel(MAX_PARALLEL).retry_if(was_dropped);
        Self {
            client: "ssh".into(),
            user: None,
            port: None,
            arguments: Vec::new(),
            is_tunnel: false,
            setup,
        }
    }
}

impl Ssh {
    /// The `ssh` in `PATH`, with up to 32 logins under way at once.
    pub fn new() -> Self {
        Self::default()
    }

    /// Another client, which must take OpenSSH's options.
    pub fn client(self, path: impl Into<PathBuf>) -> Self {
        Self { client: path.into(), ..self }
    }

    /// The user for hosts that name none.
    pub fn user(self, user: impl Into<String>) -> Self {
        Self { user: Some(user.into()), ..self }
    }

    /// The port for hosts that name none.
    pub fn port(self, port: u16) -> Self {
        Self { port: Some(port), ..self }
    }

    /// Adds options for the client, such as `["-i", "key"]`. They win over ringleader's own.
    pub fn args(mut self, arguments: impl IntoIterator<Item: Into<OsString>>) -> Self {
        self.arguments.extend(arguments.into_iter().map(Into::into));
        self
    }

    /// Sends all traffic through ssh, so that the bridge opens no port. What two such hosts send
    /// each other passes through the leader's bridge.
    pub fn tunnel(self) -> Self {
        Self { is_tunnel: true, ..self }
    }

    define_setup!();

    /// The hosts of a machine file, each with one login. It logs the file's
    /// [warnings](MachineFile::warnings).
    pub fn hosts(&self, file: &MachineFile) -> Vec<Host> {
        file.warnings().iter().for_each(log::warn);
        let (mut hosts, mut places) = (Vec::<Host>::new(), HashMap::new());
        for machine in file.machines() {
            let at = *places.entry(machine.identity()).or_insert_with(|| {
                hosts.push(self.host(machine, file.hint_for(machine)).workers(0));
                hosts.len() - 1
            });
            let Count { fixed, per_cpu } = &mut hosts[at].workers;
            match machine.workers() {
                Some(count) => *fixed += count,
                None => *per_cpu += 1,
            }
        }
        hosts
    }

    fn host(&self, machine: &Machine, hint: Option<String>) -> Host {
        if machine.host() == LOCAL {
            return Host::launched(LOCAL, Command::on_this_host(self.setup.clone()));
        }
        let mut launcher = Self { setup: self.setup.clone().hint(hint), ..self.clone() };
        if let Some((host, port)) = machine.bind_address() {
            launcher = launcher.listen(Some(host), port.unwrap_or(0));
        }
        Host::launched(&machine.login, launcher)
    }
}

impl Launcher for Ssh {
    fn setup(&self) -> Setup {
        if self.is_tunnel { self.setup.clone().without_listener() } else { self.setup.clone() }
    }

    fn launch(&self, launch: &Launch<'_>) -> Result<Shell> {
        let Login { user, place } = Login::parse(launch.host).map_err(Error::invalid)?;
        let user = user
            .map(Ok)
            .or(self.user.as_deref().map(check_user))
            .transpose()
            .map_err(Error::invalid)?;
        let mut command = std::process::Command::new(&self.client);
        // Of two values for one option, ssh takes the first.
        command.args(user.iter().flat_map(|user| ["-l", user]));
        command
            .args(place.port.or(self.port).iter().flat_map(|port| ["-p".into(), port.to_string()]));
        command.args(&self.arguments).args([
            "-T",
            "-x",
            "-o",
            "ClearAllForwardings=yes",
            "-o",
            "RemoteCommand=none",
        ]);
        // It should give up first, and say why.
        let seconds = (launch.timeout.as_secs().min(3600) * 4 / 5).max(1);
        command.args(["-o", &format!("ConnectTimeout={seconds}")]);
        if !std::io::stdin().is_terminal() {
            command.args(["-o", "BatchMode=yes"]);
        }
        // ssh keeps to that. SIGINT stays as it is, for Ctrl-C at a prompt.
        if launch.leaves_signals {
            ignore_sigterm_in(&mut command);
        }
        Shell::spawn(command.args(["--", &place.host, "sh"]))
    }

    fn connect(&self, host: &str, address: Option<SocketAddr>) -> Result<Transport> {
        let Some(address) = address else { return Ok(Transport::Shell) };
        let reach = |address| TcpStream::connect_timeout(&address, DIRECT_TIMEOUT).map(|_| address);
        let reached = match Login::parse(host) {
            Ok(login) if address.ip().is_unspecified() => {
                let found =
                    std::net::ToSocketAddrs::to_socket_addrs(&(login.place.host, address.port()));
                found.and_then(|mut all| {
                    all.find(SocketAddr::is_ipv4)
                        .map_or(Err(std::io::ErrorKind::NotFound.into()), reach)
                })
            }
            _ => reach(address),
        };
        Ok(reached.map(|it| Transport::Tcp(it.to_string())).unwrap_or_else(|cause| {
            log::warn(format_args!("host `{host}` cannot be reached at {address} ({cause}), so its traffic goes through ssh"));
            Transport::Shell
        }))
    }
}

#[cfg(test)]
mod tests {
    use super::was_dropped;

    #[test]
    fn a_banner_that_cannot_be_written_is_a_drop_unless_another_line_gives_a_cause() {
        let banner = |why| format!("banner exchange: Connection to UNKNOWN port 65535: {why}\r\n");
        let reset = "kex_exchange_identification: read: Connection reset by peer\r\n\
                     Connection reset by 10.9.0.1 port 22\r\n";
        let refusal = "me@jump: Permission denied (publickey).\r\n";
        assert!(was_dropped(&[reset, &banner("Broken pipe")].concat()));
        assert!(!was_dropped(&[refusal, &banner("Broken pipe")].concat()));
        assert!(!was_dropped(&banner("invalid format")));
    }
}

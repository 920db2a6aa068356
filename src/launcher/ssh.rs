//! Launches through the user's own OpenSSH client.

use std::collections::HashMap;
use std::ffi::OsString;
use std::io::IsTerminal;
use std::net::{SocketAddr, TcpStream};
use std::path::PathBuf;
use std::time::Duration;

use super::login::{Login, check_user};
use super::{Launch, Launcher, MachineFile, Setup, Shell, Transport, define_setup};
use crate::hosts::Count;
use crate::{Error, Host, Result, log};

const MAX_PARALLEL: usize = 32;
/// How long a bridge's own address is tried, before the traffic goes through ssh.
const DIRECT_TIMEOUT: Duration = Duration::from_secs(3);

/// One login for each host, which is named as `[user@]host[:port]`. The client's configuration
/// applies, with its aliases, keys and jump hosts.
///
/// The traffic goes directly over TCP, to the address that ssh has reached. If that fails it goes
/// through ssh, with a warning. Without a terminal, ssh may not ask for a password.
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

impl Default for Ssh {
    fn default() -> Self {
        let setup = Setup::default().listen(None, 0).max_parallel(MAX_PARALLEL);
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

    /// The hosts of a machine file, each with one login.
    pub fn hosts(&self, file: &MachineFile) -> Vec<Host> {
        let (mut hosts, mut places) = (Vec::<Host>::new(), HashMap::new());
        for machine in file.machines() {
            let at = *places.entry(machine.identity()).or_insert_with(|| {
                let listen = |(host, port): (_, Option<_>)| {
                    self.clone().listen(Some(host), port.unwrap_or(0))
                };
                let launcher = machine.bind_address().map_or_else(|| self.clone(), listen);
                hosts.push(Host::launched(&machine.login, launcher).workers(0));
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

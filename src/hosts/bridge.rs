//! A standing bridge, as a program sets one up.

use std::ffi::OsString;
use std::fmt;
use std::net::SocketAddr;
use std::path::PathBuf;

use ringleader_bridge::Store;
use ringleader_bridge::launch::{ADDRESS_VARIABLE, ON_STDIO};
use ringleader_bridge::server::{Server, Settings};
use ringleader_shm::sys::ForkGuard;
use rustix::fs::Access;

use super::{DEFAULT_PORT, Key};
use crate::base::{Error, Result, log};
use crate::supervisor::Command;

const KEY_VARIABLE: &str = "RINGLEADER_KEY_FILE";

/// Lets clusters on other hosts have workers on this one. `ringleader bridge` runs one, and so does
/// any program that is started with `RINGLEADER_BRIDGE=ADDRESS` and `RINGLEADER_KEY_FILE=FILE`.
///
/// ```no_run
/// use ringleader::{Bridge, Key};
///
/// ringleader::init();
/// let key = Key::read("cluster.key")?;
/// Bridge::builder().listen("0.0.0.0:7464").key(&key).own_program().bind()?.serve();
/// # Ok::<(), ringleader::Error>(())
/// ```
pub struct Bridge(ForkGuard<Server>);

impl Bridge {
    /// The default settings, to change and [bind](BridgeBuilder::bind).
    pub fn builder() -> BridgeBuilder {
        BridgeBuilder::default()
    }

    /// Where it listens, unless that is only a Unix socket.
    pub fn address(&self) -> Option<SocketAddr> {
        self.0.address()
    }

    /// Serves clients until the process ends, which also ends all their workers. It logs to stderr.
    pub fn serve(&self) -> ! {
        self.0.serve()
    }
}

impl fmt::Debug for Bridge {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Bridge").field(&self.address()).finish()
    }
}

/// The settings of a [`Bridge`]. With no program and none accepted, it only answers pings.
#[derive(Debug, Default)]
#[must_use = "it does not listen until `bind` is called"]
pub struct BridgeBuilder {
    address: Option<String>,
    key: Option<Key>,
    is_plain: bool,
    /// The inner `None` is this process's own executable.
    program: Option<Option<PathBuf>>,
    accepts_programs: bool,
    store: Option<PathBuf>,
    store_limit: Option<u64>,
    is_shared: bool,
    socket: Option<PathBuf>,
}

impl BridgeBuilder {
    /// Where it listens. The default host is loopback, and the default port 7464; port 0 is any.
    pub fn listen(mut self, address: impl fmt::Display) -> Self {
        self.address = Some(address.to_string());
        self
    }

    /// The key that its clients must have. Without one it listens only on its [socket](Self::socket).
    pub fn key(mut self, key: &Key) -> Self {
        self.key = Some(key.clone());
        self
    }

    /// Leaves the traffic unencrypted, and open to change on its way. Clients must be set so too.
    pub fn plain(mut self) -> Self {
        self.is_plain = true;
        self
    }

    /// Runs this executable as its clients' workers, and no other.
    pub fn program(mut self, program: impl Into<PathBuf>) -> Self {
        self.program = Some(Some(program.into()));
        self
    }

    /// Like [`program`](Self::program), with the executable of this process.
    pub fn own_program(mut self) -> Self {
        self.program = Some(None);
        self
    }

    /// Runs whatever executable a client sends. It needs a [store](Self::store).
    pub fn accept_programs(mut self) -> Self {
        self.accepts_programs = true;
        self
    }

    /// The folder in which it keeps the programs and artifacts that clients send.
    pub fn store(mut self, folder: impl Into<PathBuf>) -> Self {
        self.store = Some(folder.into());
        self
    }

    /// The most bytes in the store. The default is 10 GiB. The files unused for longest make room.
    pub fn store_limit(mut self, bytes: u64) -> Self {
        self.store_limit = Some(bytes);
        self
    }

    /// Also offers one worker of its program that clients [share](crate::Host::shared).
    pub fn shared(mut self) -> Self {
        self.is_shared = true;
        self
    }

    /// Offers that worker to this user's processes, through a [Unix socket](crate::Host::socket).
    pub fn socket(mut self, path: impl Into<PathBuf>) -> Self {
        self.socket = Some(path.into());
        self
    }

    fn check(&self) -> Result<()> {
        let (has_program, has_store) = (self.program.is_some(), self.store.is_some());
        let why = if self.key.is_none() && (self.address.is_some() || self.socket.is_none()) {
            "a bridge that listens on TCP needs a key"
        } else if self.accepts_programs && has_program {
            "a bridge either has a program of its own or accepts programs"
        } else if self.accepts_programs && !has_store {
            "a bridge that accepts programs needs a store"
        } else if has_store && !(has_program || self.accepts_programs) {
            "a bridge that has a store needs a program, or must accept programs"
        } else if (self.is_shared || self.socket.is_some()) && !has_program {
            "a bridge that has a shared worker needs a program of its own"
        } else {
            return Ok(());
        };
        Err(Error::invalid(why))
    }

    /// Opens its sockets. It starts no process until a client asks for one.
    pub fn bind(self) -> Result<Bridge> {
        self.check()?;
        let (program, arguments) = self.program.map(find_program).transpose()?.unzip();
        let address = super::complete(&self.address.unwrap_or(DEFAULT_PORT.to_string()));

        let settings = Settings {
            listen: self.key.map(|key| (address, key.0)),
            is_plain: self.is_plain,
            program,
            store: self.store.map(|folder| Store::open(&folder, self.store_limit)).transpose()?,
            shared: arguments.filter(|_| self.is_shared || self.socket.is_some()),
            socket: self.socket,
        };
        Ok(Bridge(ForkGuard::new(Server::bind(settings)?)))
    }
}

/// Its file, and the arguments that make it a worker.
fn find_program(program: Option<PathBuf>) -> Result<(PathBuf, Vec<OsString>)> {
    // A bare name is a file in the working folder before it is one in `PATH`.
    let program =
        program.map(|it| if it.is_file() { std::path::Path::new(".").join(it) } else { it });
    let command = Command::new(program, Vec::new(), Vec::new(), None)?;
    let path = command.file().map_or_else(ringleader_shm::sys::own_executable, Ok)?;
    let why = match rustix::fs::access(&path, Access::EXEC_OK) {
        Ok(()) if path.is_file() => return Ok((path, command.arguments)),
        Ok(()) => "it is not a file".into(),
        Err(cause) => std::io::Error::from(cause).to_string(),
    };
    Err(Error::invalid(format!("cannot run {path:?}: {why}")))
}

/// Returns only if the environment does not ask for a bridge, or that fails.
pub(crate) fn stand_if_asked() -> Result<()> {
    let variable = |name| std::env::var_os(name).filter(|value| !value.is_empty());
    let Some(address) = variable(ADDRESS_VARIABLE) else { return Ok(()) };
    if address == ON_STDIO {
        ringleader_bridge::server::serve_launcher()?;
        std::process::exit(0);
    }
    let no_key =
        || Error::invalid(format!("{ADDRESS_VARIABLE} needs {KEY_VARIABLE} to name a key file"));
    let key = Key::read(variable(KEY_VARIABLE).ok_or_else(no_key)?)?;
    let bridge = Bridge::builder().listen(address.display()).key(&key).own_program().bind()?;
    let line = bridge.address().map(|address| format!("listening on {address}\n"));
    log::write_all(rustix::stdio::stdout(), line.unwrap_or_default().as_bytes());
    bridge.serve()
}

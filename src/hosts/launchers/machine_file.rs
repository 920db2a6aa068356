//! Lists of hosts, and how their lines add up.

use std::collections::HashMap;
use std::fmt;
use std::io::Read;
use std::path::Path;
use std::str::FromStr;

use super::hostlist::Expander;
use super::login::{Login, Parsed, Place};
use super::machine_format::{Entry, MachineFormat, Workers};
use crate::base::{Error, ErrorKind, Result};
use crate::supervisor::MAX_WORKERS;

const MAX_BYTES: u64 = 4 << 20;
/// What errors call a file that was given as text.
const UNNAMED: &str = "machine file";

/// The hosts of a file that has a line `[count*][user@]host[:port] [bind_addr[:port]]` or
/// `host slots=count` for each. [`Ssh::hosts`](super::Ssh::hosts) launches them.
///
/// A count is a number or `auto`, for one worker a CPU; the default is one. The numbers of repeated
/// entries add up. `#` begins a comment, and an IPv6 address with a port goes in brackets. In
/// place of a host there may be a list such as `node[01-16],login`. For the files of other tools,
/// name a [`MachineFormat`].
///
/// ```
/// let file: ringleader::launcher::MachineFile = "2*node1\nnode1 # one more".parse()?;
/// assert_eq!(file.to_string(), "3*node1\n");
/// # Ok::<(), ringleader::Error>(())
/// ```
#[derive(Debug, Clone)]
pub struct MachineFile {
    machines: Vec<Machine>,
    warnings: Vec<String>,
    /// The line of each login whose port may have been meant as a count.
    doubts: HashMap<Login, usize>,
    name: String,
}

/// One entry of a [`MachineFile`]. It prints as a line of one.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Machine {
    count: Option<usize>,
    pub(super) login: Login,
    pub(super) bind: Option<Place>,
}

impl Machine {
    /// Its number of workers, or `None` for one a CPU.
    pub fn workers(&self) -> Option<usize> {
        self.count
    }

    /// Its name or address. `:` is this host, without ssh.
    pub fn host(&self) -> &str {
        &self.login.place.host
    }

    /// Who logs in.
    pub fn user(&self) -> Option<&str> {
        self.login.user.as_deref()
    }

    /// The port of its ssh server.
    pub fn port(&self) -> Option<u16> {
        self.login.place.port
    }

    /// The address and the port that its bridge listens on.
    pub fn bind_address(&self) -> Option<(&str, Option<u16>)> {
        self.bind.as_ref().map(|it| (it.host.as_str(), it.port))
    }

    /// Equal for entries that share one login.
    pub(super) fn identity(&self) -> (Login, Option<Place>) {
        let mut login = self.login.clone();
        login.place.host.make_ascii_lowercase();
        (login, self.bind.clone())
    }
}

/// Whether MPICH would read its port as a count, and few ssh servers have that port.
fn is_doubtful(Entry { workers, login, bind }: &Entry) -> bool {
    let is_bare = *workers == Workers::Unstated && login.user.is_none() && bind.is_none();
    is_bare && login.place.port.is_some_and(|port| port < 1024 && port != 22)
}

fn describe_doubt(file: &str, line: usize, login: &Login) -> String {
    let port = login.place.port.unwrap_or_default();
    format!(
        "{file}:{line}: `{login}` is read as one worker, with ssh on port {port}. If {port} is a \
         count, as for MPICH, name the format `mpich` (RINGLEADER_MACHINE_FORMAT, `--format` or \
         `MachineFile::read_as`); if it is a port, write `1*` before the host"
    )
}

/// Adds up the entries of one login.
#[derive(Default)]
struct Totals {
    machines: Vec<Machine>,
    /// Which of them each login adds to.
    places: HashMap<(Login, Option<Place>), usize>,
}

impl Totals {
    fn add(&mut self, Entry { workers, login, bind }: Entry, format: MachineFormat) -> Parsed<()> {
        let count = match workers {
            Workers::Exactly(count) => Some(count),
            Workers::Unstated if matches!(format, MachineFormat::Julia | MachineFormat::Mpich) => {
                Some(1)
            }
            Workers::PerCpu | Workers::Unstated => None,
        };
        let machine = Machine { count, login, bind };
        if workers == Workers::PerCpu {
            self.machines.push(machine);
            return Ok(());
        }
        let at = *self.places.entry(machine.identity()).or_insert(self.machines.len());
        let Some(Machine { count: total, .. }) = self.machines.get_mut(at) else {
            self.machines.push(machine);
            return Ok(());
        };
        *total = match format {
            // It takes a login once, however often that is listed.
            MachineFormat::GnuParallel => count.or(*total),
            // Once a host is repeated, Open MPI counts each bare line as one.
            _ => Some(total.unwrap_or(1) + count.unwrap_or(1)),
        };
        match *total > Some(MAX_WORKERS) {
            true => Err(format!("expected at most {MAX_WORKERS} workers for one host")),
            false => Ok(()),
        }
    }
}

impl MachineFile {
    /// Reads a file with any line ends, in UTF-8 or in UTF-16 with a byte order mark. A mistake is
    /// `Invalid`, and its text gives the file, the line and what was expected.
    pub fn read(path: impl AsRef<Path>) -> Result<Self> {
        Self::read_file(path.as_ref(), None)
    }

    /// The same for a file that was written for another tool.
    pub fn read_as(path: impl AsRef<Path>, format: MachineFormat) -> Result<Self> {
        Self::read_file(path.as_ref(), Some(format))
    }

    /// Reads text that was written for another tool.
    ///
    /// ```
    /// use ringleader::launcher::{MachineFile, MachineFormat};
    ///
    /// let file = MachineFile::parse_as("node[1-2]:4", MachineFormat::Mpich)?;
    /// assert_eq!(file.to_string(), "4*node1\n4*node2\n");
    /// # Ok::<(), ringleader::Error>(())
    /// ```
    pub fn parse_as(text: &str, format: MachineFormat) -> Result<Self> {
        Self::parse(text, UNNAMED, Some(format))
    }

    fn read_file(path: &Path, format: Option<MachineFormat>) -> Result<Self> {
        let mut bytes = Vec::new();
        let name = crate::base::log::printable(path.as_os_str().as_encoded_bytes());
        let read =
            std::fs::File::open(path).and_then(|it| it.take(MAX_BYTES + 1).read_to_end(&mut bytes));
        if read.map_err(|cause| Error::invalid(format!("{name}: cannot read it: {cause}")))? as u64
            > MAX_BYTES
        {
            return Err(Error::new(
                ErrorKind::TooLarge,
                format!("{name}: a machine file has at most 4 MiB"),
            ));
        }
        Self::from_bytes(&bytes, &name, format)
    }

    pub(crate) fn from_bytes(
        bytes: &[u8],
        name: &str,
        format: Option<MachineFormat>,
    ) -> Result<Self> {
        Self::parse(&encoding_rs::UTF_8.decode(bytes).0, name, format)
    }

    fn parse(text: &str, name: &str, named_format: Option<MachineFormat>) -> Result<Self> {
        let (format, mut totals) = (named_format.unwrap_or_default(), Totals::default());
        let (mut lists, mut warnings, mut doubts) =
            (Expander::default(), Vec::new(), HashMap::new());
        for (number, line) in
            (1..).zip(text.lines().flat_map(|it| it.trim_end_matches('\r').split('\r')))
        {
            let mistake = |why| {
                let advice =
                    if line.contains('\0') { "; UTF-16 needs a byte order mark" } else { "" };
                Error::invalid(format!("{name}:{number}: {why}{advice}"))
            };
            for entry in format.entries(line, &mut lists).map_err(mistake)? {
                if named_format.is_none() && is_doubtful(&entry) {
                    // One warning is enough for a whole file of MPICH's.
                    warnings.extend(
                        doubts.is_empty().then(|| describe_doubt(name, number, &entry.login)),
                    );
                    doubts.entry(entry.login.clone()).or_insert(number);
                }
                totals.add(entry, format).map_err(mistake)?;
            }
        }
        match totals.machines.is_empty() {
            true => Err(Error::invalid(format!("{name}: expected a host, but it names none"))),
            false => Ok(Self { machines: totals.machines, warnings, doubts, name: name.into() }),
        }
    }

    /// Its entries, in the order in which they first appear.
    pub fn machines(&self) -> &[Machine] {
        &self.machines
    }

    /// What may have been misread, such as MPICH's `node1:4` when no format was named.
    /// [`Ssh::hosts`](super::Ssh::hosts) logs these.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    /// What to add to the error if `machine`'s login fails.
    pub(super) fn hint_for(&self, machine: &Machine) -> Option<String> {
        self.doubts
            .get(&machine.login)
            .map(|&line| describe_doubt(&self.name, line, &machine.login))
    }
}

/// Files are equal if their entries are, however those were written.
impl PartialEq for MachineFile {
    fn eq(&self, other: &Self) -> bool {
        self.machines == other.machines
    }
}

impl Eq for MachineFile {}

impl FromStr for MachineFile {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Self::parse(text, UNNAMED, None)
    }
}

impl fmt::Display for Machine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}*{}", self.count.map_or("auto".into(), |it| it.to_string()), self.login)?;
        self.bind.iter().try_for_each(|bind| write!(f, " {bind}"))
    }
}

impl fmt::Display for MachineFile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.machines.iter().try_for_each(|machine| writeln!(f, "{machine}"))
    }
}

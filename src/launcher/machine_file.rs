//! Lists of hosts, as Julia and MPI write them.

use std::collections::HashMap;
use std::fmt;
use std::io::Read;
use std::path::Path;
use std::str::FromStr;

use super::login::{Login, Parsed, Place, expected, number};
use crate::launch::MAX_WORKERS;
use crate::{Error, ErrorKind, Result};

const MAX_BYTES: u64 = 4 << 20;

/// The hosts of a file that has a line `[count*][user@]host[:port] [bind_addr[:port]]` or
/// `host slots=count` for each. [`Ssh::hosts`](super::Ssh::hosts) launches them.
///
/// A count is a number or `auto`, for one worker a CPU; the default is one. The numbers of repeated
/// entries add up. `#` begins a comment, and an IPv6 address with a port goes in brackets.
///
/// ```
/// let file: ringleader::launcher::MachineFile = "2*node1\nnode1 # one more".parse()?;
/// assert_eq!(file.to_string(), "3*node1\n");
/// # Ok::<(), ringleader::Error>(())
/// ```
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct MachineFile(Vec<Machine>);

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

    /// Its name or address.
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

    /// `None` for a line that has no entry.
    fn parse(line: &str) -> Parsed<Option<Self>> {
        let text = line.split('#').next().unwrap_or_default().replace('\u{feff}', "");
        let (mut count, rest) = match text.split_once('*') {
            Some((count, rest)) => (Some(count_in(count.trim())?), rest),
            None if text.trim().is_empty() => return Ok(None),
            None => (None, text.as_str()),
        };
        let rest = rest.split('=').map(str::trim).collect::<Vec<_>>().join("=");
        let mut words = rest.split_whitespace();
        let (login, mut bind) = (Login::parse(words.next().unwrap_or_default())?, None);
        for (nth, word) in words.enumerate() {
            let setting =
                word.split_once('=').map(|(name, value)| (name.to_ascii_lowercase(), value));
            match setting.as_ref().map(|(name, value)| (name.as_str(), *value)) {
                Some(("slots", value)) if count.is_none() => count = Some(count_in(value)?),
                Some(("slots", _)) => return expected("only one count", word),
                // It bounds oversubscription, which is never done here.
                Some(("max_slots" | "max-slots", value)) => _ = count_in(value)?,
                // `node1 4` is a count in the wrong place, though a resolver would take it.
                None if nth == 0 && number::<u128>(word).is_none() => {
                    bind = Some(Place::parse(word)?)
                }
                _ => return expected("a bind address, `slots=count` or the end of the line", word),
            }
        }
        Ok(Some(Self { count: count.unwrap_or(Some(1)), login, bind }))
    }
}

fn count_in(text: &str) -> Parsed<Option<usize>> {
    match number(text) {
        _ if text.eq_ignore_ascii_case("auto") => Ok(None),
        Some(count @ 1..=MAX_WORKERS) => Ok(Some(count)),
        _ => expected(&format!("a count from 1 to {MAX_WORKERS} or `auto`"), text),
    }
}

/// UTF-16 is known by its byte order mark, or else by the side on which its zeros are.
fn decode(bytes: &[u8]) -> String {
    let wide = |unit: fn([u8; 2]) -> u16| {
        let (units, odd) = bytes.as_chunks();
        let units = units.iter().copied().map(unit).chain(odd.iter().map(|_| 0xfffd));
        String::from_utf16_lossy(&units.collect::<Vec<_>>())
    };
    match bytes {
        [0xff, 0xfe, ..] | [1..=0xff, 0, ..] => wide(u16::from_le_bytes),
        [0xfe, 0xff, ..] | [0, 1..=0xff, ..] => wide(u16::from_be_bytes),
        _ => String::from_utf8_lossy(bytes).into_owned(),
    }
}

impl MachineFile {
    /// Reads a file in UTF-8 or UTF-16, with any line ends. A mistake is `Invalid`, and its text
    /// gives the file, the line and what was expected.
    pub fn read(path: impl AsRef<Path>) -> Result<Self> {
        let (path, mut bytes) = (path.as_ref(), Vec::new());
        let name = crate::log::printable(path.as_os_str().as_encoded_bytes());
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
        Self::from_bytes(&bytes, &name)
    }

    pub(crate) fn from_bytes(bytes: &[u8], name: &str) -> Result<Self> {
        Self::parse(&decode(bytes), name)
    }

    fn parse(text: &str, name: &str) -> Result<Self> {
        let (mut machines, mut places) = (Vec::<Machine>::new(), HashMap::new());
        for (number, line) in
            (1..).zip(text.lines().flat_map(|it| it.trim_end_matches('\r').split('\r')))
        {
            let mistake = |why| Error::invalid(format!("{name}:{number}: {why}"));
            let Some(machine) = Machine::parse(line).map_err(mistake)? else { continue };
            let at =
                machine.count.map(|_| *places.entry(machine.identity()).or_insert(machines.len()));
            match at.and_then(|at| machines.get_mut(at)?.count.as_mut()).zip(machine.count) {
                Some((sum, more)) if *sum + more <= MAX_WORKERS => *sum += more,
                Some(_) => {
                    return Err(mistake(format!(
                        "expected at most {MAX_WORKERS} workers for one host"
                    )));
                }
                None => machines.push(machine),
            }
        }
        match machines.is_empty() {
            true => Err(Error::invalid(format!("{name}: expected a host, but it names none"))),
            false => Ok(Self(machines)),
        }
    }

    /// Its entries, in the order in which they first appear.
    pub fn machines(&self) -> &[Machine] {
        &self.0
    }
}

impl FromStr for MachineFile {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Self::parse(text, "machine file")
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
        self.0.iter().try_for_each(|machine| writeln!(f, "{machine}"))
    }
}

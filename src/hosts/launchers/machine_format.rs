//! The ways in which other tools write one line of a machine file.

use std::fmt;
use std::str::FromStr;

use super::hostlist::{Expander, split_list};
use super::login::{LOCAL, Login, Parsed, Place, check_user, expected, number, port_in};
use crate::base::{Error, Result};
use crate::supervisor::MAX_WORKERS;

/// Which tool a [`MachineFile`](super::MachineFile) was written for. It cannot be told from the
/// file: `node1:4` has a port for Julia, and a count for MPICH.
///
/// It parses from, and prints as, the name that each variant gives.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Default)]
#[non_exhaustive]
pub enum MachineFormat {
    /// `julia`: `[count*][user@]host[:port] [bind_addr[:port]]` or `host slots=count`. A bare host
    /// has one worker.
    #[default]
    Julia,
    /// `mpich`: `host[:count] [user=name] [ifhn=bind_addr]`. A bare host has one worker.
    Mpich,
    /// `open-mpi`: `[user@]host [slots=count] [port=port]`. A bare host has a worker for each CPU,
    /// or one for each of its lines if it is repeated.
    OpenMpi,
    /// `grid-engine`: `host count [queue [cores]]`, as in `$PE_HOSTFILE`.
    GridEngine,
    /// `gnu-parallel`: `[count/][user@]host[:port]`, as for `--sshloginfile`. A bare host has a
    /// worker for each CPU, and `:` is this host, without ssh.
    GnuParallel,
}

/// How many workers a line asks for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Workers {
    Exactly(usize),
    PerCpu,
    /// Its format decides.
    Unstated,
}

/// What a line says about one host.
pub(super) struct Entry {
    pub workers: Workers,
    pub login: Login,
    pub bind: Option<Place>,
}

impl MachineFormat {
    const ALL: [Self; 5] =
        [Self::Julia, Self::Mpich, Self::OpenMpi, Self::GridEngine, Self::GnuParallel];

    fn name(self) -> &'static str {
        match self {
            Self::Julia => "julia",
            Self::Mpich => "mpich",
            Self::OpenMpi => "open-mpi",
            Self::GridEngine => "grid-engine",
            Self::GnuParallel => "gnu-parallel",
        }
    }

    pub(super) fn entries(self, line: &str, lists: &mut Expander) -> Parsed<Vec<Entry>> {
        // Files that have been joined have byte order marks inside.
        let line = line.replace('\u{feff}', "");
        let text = match self {
            // It writes the port of an IPv6 address as `::1#22`, which must not pass for port 22.
            Self::GnuParallel if !line.trim_start().starts_with('#') => {
                line.split(" #").flat_map(|it| it.split("\t#")).next()
            }
            _ => line.split('#').next(),
        };
        let text = text.unwrap_or_default().split('=').map(str::trim).collect::<Vec<_>>().join("=");
        match self {
            _ if text.is_empty() => Ok(Vec::new()),
            Self::Julia => julia(&text, lists),
            Self::Mpich => mpich(&text, lists),
            Self::OpenMpi => open_mpi(&text, lists),
            Self::GridEngine => grid_engine(&text, lists),
            Self::GnuParallel => {
                let logins = split_list(&text).into_iter().map(|it| gnu_parallel(it.trim(), lists));
                Ok(logins.collect::<Parsed<Vec<_>>>()?.into_iter().flatten().collect())
            }
        }
    }
}

impl FromStr for MachineFormat {
    type Err = Error;

    /// Case, spaces, `-` and `_` do not matter, so `OpenMPI` is understood too.
    fn from_str(text: &str) -> Result<Self> {
        let letters = |text: &str| text.replace([' ', '-', '_'], "").to_ascii_lowercase();
        Self::ALL.into_iter().find(|it| letters(it.name()) == letters(text)).ok_or_else(|| {
            let names = Self::ALL.map(Self::name).join(", ");
            Error::invalid(format!("a machine file's format is one of {names}, not {text:?}"))
        })
    }
}

impl fmt::Display for MachineFormat {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

fn count_in(text: &str) -> Parsed<Workers> {
    match number(text) {
        _ if text.eq_ignore_ascii_case("auto") => Ok(Workers::PerCpu),
        Some(count @ 1..=MAX_WORKERS) => Ok(Workers::Exactly(count)),
        _ => expected(&format!("a count from 1 to {MAX_WORKERS} or `auto`"), text),
    }
}

/// The first word, and the others as `name=value` with the name in lower case, or as they are.
fn words(text: &str) -> (&str, impl Iterator<Item = (Option<String>, &str, &str)>) {
    let mut words = text.split_whitespace();
    let first = words.next().unwrap_or_default();
    let others = words.map(|word| match word.split_once('=') {
        Some((name, value)) => (Some(name.to_ascii_lowercase()), value, word),
        None => (None, word, word),
    });
    (first, others)
}

fn logins(list: &str, lists: &mut Expander) -> Parsed<Vec<Login>> {
    lists.expand(list)?.iter().map(|it| Login::parse(it)).collect()
}

fn entries(logins: Vec<Login>, workers: Workers, bind: Option<Place>) -> Vec<Entry> {
    logins.into_iter().map(|login| Entry { workers, login, bind: bind.clone() }).collect()
}

/// For formats in which `host:4` could only be another format's count.
fn logins_without_ports(list: &str, lists: &mut Expander) -> Parsed<Vec<Login>> {
    let logins = logins(list, lists)?;
    match logins.iter().any(|it| it.place.port.is_some()) {
        true => expected("a host with no `:number` after it", list),
        false => Ok(logins),
    }
}

fn julia(text: &str, lists: &mut Expander) -> Parsed<Vec<Entry>> {
    let (mut workers, rest) = match text.split_once('*') {
        Some((count, rest)) => (count_in(count.trim())?, rest),
        None => (Workers::Unstated, text),
    };
    let ((list, others), mut bind) = (words(rest), None);
    let logins = match list {
        LOCAL if workers != Workers::Unstated => vec![Login::local()],
        _ => logins(list, lists)?,
    };
    for (nth, (name, value, word)) in others.enumerate() {
        match name.as_deref() {
            Some("slots") if workers == Workers::Unstated => workers = count_in(value)?,
            Some("slots") => return expected("only one count", word),
            // It bounds oversubscription, which is never done here.
            Some("max_slots" | "max-slots") => _ = count_in(value)?,
            // `node1 4` is a count in the wrong place, though a resolver would take it.
            None if number::<u128>(word).is_some() => {
                return expected(
                    "a bind address, `slots=count` or, for `host count`, the format `grid-engine`",
                    word,
                );
            }
            None if nth == 0 => bind = Some(Place::parse(word)?),
            _ => return expected("a bind address, `slots=count` or the end of the line", word),
        }
    }
    Ok(entries(logins, workers, bind))
}

fn mpich(text: &str, lists: &mut Expander) -> Parsed<Vec<Entry>> {
    let ((list, others), mut user, mut bind) = (words(text), None, None);
    for (name, value, word) in others {
        match name.as_deref() {
            Some("user") => user = Some(check_user(value)?),
            // A resolver would take it for an address.
            Some("ifhn") if number::<u128>(value).is_some() => {
                return expected("a bind address", value);
            }
            Some("ifhn") => bind = Some(Place::parse(value)?),
            // Pinning is the cluster's setting.
            Some("binding") => {}
            _ => return expected("`user=`, `ifhn=`, `binding=` or the end of the line", word),
        }
    }
    let entry = |name: String| {
        let (host, workers) = match name.rsplit_once(':').filter(|_| !name.ends_with(']')) {
            Some((host, count)) => (host, count_in(count)?),
            None => (name.as_str(), Workers::Unstated),
        };
        let mut login = Login::parse(host)?;
        login.user = user.clone().or(login.user);
        Ok(Entry { workers, login, bind: bind.clone() })
    };
    lists.expand(list)?.into_iter().map(entry).collect()
}

fn open_mpi(text: &str, lists: &mut Expander) -> Parsed<Vec<Entry>> {
    let ((list, others), mut slots, mut max_slots) = (words(text), None, None);
    let mut logins = logins_without_ports(list, lists)?;
    let (mut user, mut port) = (None, None);
    for (name, value, word) in others {
        match name.as_deref() {
            Some("slots" | "count" | "cpu") if slots.is_none() => slots = Some(value),
            Some("slots" | "count" | "cpu") => return expected("only one count", word),
            Some("max_slots" | "max-slots") => max_slots = Some(count_in(value)?),
            Some("username") => user = Some(check_user(value)?),
            Some("port") => port = Some(port_in(value)?),
            _ => return expected("`slots=`, `max_slots=`, `username=` or `port=`", word),
        }
    }
    for login in &mut logins {
        (login.user, login.place.port) = (user.clone().or(login.user.take()), port);
    }
    Ok(match slots {
        // This is how a head node is listed that should run nothing.
        Some("0") => Vec::new(),
        Some(count) => entries(logins, count_in(count)?, None),
        None => entries(logins, max_slots.unwrap_or(Workers::Unstated), None),
    })
}

fn grid_engine(text: &str, lists: &mut Expander) -> Parsed<Vec<Entry>> {
    let (list, mut others) = words(text);
    let logins = logins_without_ports(list, lists)?;
    Ok(entries(logins, count_in(others.next().map_or("", |it| it.2))?, None))
}

/// One of `[@groups/][count/][ssh [options]] [user@]host[:port]`.
fn gnu_parallel(text: &str, lists: &mut Expander) -> Parsed<Vec<Entry>> {
    let text = text.strip_prefix('@').and_then(|it| it.split_once('/')).map_or(text, |it| it.1);
    let (workers, text) = match text.split_once('/') {
        Some((count, rest)) if number::<u128>(count.trim()).is_some() => {
            (count_in(count.trim())?, rest)
        }
        _ => (Workers::Unstated, text),
    };
    if text.rsplit_once('@').is_some_and(|(user, _)| user.contains(':')) {
        return Err("expected a login without a password; let ssh use a key".into());
    }
    let mut command: Vec<_> = text.split_whitespace().collect();
    let mut logins = match command.pop().unwrap_or_default() {
        LOCAL if command.is_empty() => vec![Login::local()],
        other @ ("." | "..") => return expected("a host, not another file of logins", other),
        list => logins(list, lists)?,
    };
    let options = match &command[..] {
        [] => &[],
        ["ssh", options @ ..] => options,
        [other, ..] => return expected("a host, or `ssh` before one", other),
    };
    let (mut user, mut port) = (None, None);
    for option in options.chunks(2) {
        match option {
            ["-p", value] => port = Some(port_in(value)?),
            ["-l", value] => user = Some(check_user(value)?),
            _ => return expected("`-p PORT` or `-l USER`, and the rest in ssh_config", option[0]),
        }
    }
    for Login { user: own_user, place } in &mut logins {
        (*own_user, place.port) = (user.clone().or(own_user.take()), port.or(place.port));
    }
    Ok(entries(logins, workers, None))
}

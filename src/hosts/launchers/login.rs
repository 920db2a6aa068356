//! `[user@]host[:port]`. Its parts hold nothing that a shell or an option parser would act on,
//! because ssh puts them into the commands of its user's configuration.

use std::fmt;
use std::net::Ipv6Addr;

/// In a machine file, this host without ssh.
pub(super) const LOCAL: &str = ":";

/// The text says what was expected.
pub(super) type Parsed<T> = Result<T, String>;

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(super) struct Place {
    pub host: String,
    pub port: Option<u16>,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(super) struct Login {
    pub user: Option<String>,
    pub place: Place,
}

pub(super) fn expected<T>(what: &str, found: &str) -> Parsed<T> {
    match found.chars().take(60).collect::<String>() {
        _ if found.is_empty() => Err(format!("expected {what}, found nothing")),
        start => Err(format!("expected {what}, found {start:?}")),
    }
}

fn is_word(text: &str, others: &str) -> bool {
    let is_allowed = |it: char| it.is_alphanumeric() || "._-".contains(it) || others.contains(it);
    (1..=255).contains(&text.len()) && !text.starts_with('-') && text.chars().all(is_allowed)
}

fn is_ipv6(text: &str) -> bool {
    let (address, zone) = text.split_once('%').unwrap_or((text, "none"));
    address.parse::<Ipv6Addr>().is_ok() && is_word(zone, "")
}

pub(super) fn check_user(user: &str) -> Parsed<String> {
    if is_word(user, "@+") { Ok(user.into()) } else { expected("a user name", user) }
}

/// Digits only: `parse` would also take a sign.
pub(super) fn number<T: std::str::FromStr>(text: &str) -> Option<T> {
    text.parse().ok().filter(|_| text.bytes().all(|byte| byte.is_ascii_digit()))
}

pub(super) fn port_in(text: &str) -> Parsed<u16> {
    number(text).filter(|&it| it > 0).map_or_else(|| expected("a port from 1 to 65535", text), Ok)
}

impl Place {
    pub fn parse(text: &str) -> Parsed<Self> {
        let (host, port) = match text.strip_prefix('[').map(|rest| rest.split_once(']')) {
            Some(Some((host, ""))) if is_ipv6(host) => (host, None),
            Some(Some((host, rest))) if is_ipv6(host) && rest.starts_with(':') => {
                (host, Some(&rest[1..]))
            }
            Some(_) => return expected("an IPv6 address as [address] or [address]:port", text),
            None if is_ipv6(text) => (text, None),
            None => text.split_once(':').map_or((text, None), |(host, port)| (host, Some(port))),
        };
        if !is_ipv6(host) && !is_word(host, "") {
            return expected("a host name or address", host);
        }
        Ok(Self { host: host.into(), port: port.map(port_in).transpose()? })
    }
}

impl Login {
    pub fn local() -> Self {
        Self { user: None, place: Place { host: LOCAL.into(), port: None } }
    }

    pub fn parse(text: &str) -> Parsed<Self> {
        let (user, place) =
            text.rsplit_once('@').map_or((None, text), |(user, place)| (Some(user), place));
        Ok(Self { user: user.map(check_user).transpose()?, place: Place::parse(place)? })
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if is_ipv6(&self.host) { write!(f, "[{}]", self.host) } else { f.write_str(&self.host) }?;
        self.port.iter().try_for_each(|port| write!(f, ":{port}"))
    }
}

impl fmt::Display for Login {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.user.iter().try_for_each(|user| write!(f, "{user}@"))?;
        self.place.fmt(f)
    }
}

//! The first packet each way: a line that every version can read, then `name=value` lines.
//! A bridge appends lines of its own, and the last of each name counts.

use std::collections::BTreeMap;
use std::fmt::{Display, Write};
use std::str::FromStr;

use super::frames::VERSION;
use crate::base::log::printable;
use crate::base::{Error, ErrorKind, Result};

const OPENING: &str = "ringleader protocol ";

#[derive(Debug, Default, Clone)]
pub(crate) struct Handshake(BTreeMap<String, String>);

impl Handshake {
    pub fn with(mut self, name: &str, value: impl Display) -> Self {
        self.0.insert(name.to_owned(), value.to_string().replace('\n', " "));
        self
    }

    pub fn with_some(self, name: &str, value: Option<impl Display>) -> Self {
        match value {
            Some(value) => self.with(name, value),
            None => self,
        }
    }

    pub fn get<T: FromStr>(&self, name: &str) -> Option<T> {
        self.0.get(name)?.parse().ok()
    }

    pub fn require<T: FromStr>(&self, name: &str) -> Result<T> {
        self.get(name).ok_or_else(|| {
            Error::new(ErrorKind::Refused, format!("its greeting has no valid `{name}`"))
        })
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        let mut text = format!("{OPENING}{VERSION}\n");
        for (name, value) in &self.0 {
            let _ = writeln!(text, "{name}={value}");
        }
        text.into_bytes()
    }

    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let text = printable(bytes);
        let mut lines = text.lines();
        let Some(version) = lines.next().and_then(|line| line.strip_prefix(OPENING)) else {
            let start: String = text.chars().take(40).collect();
            return Err(Error::new(
                ErrorKind::Launch,
                format!("it sent {start:?}, not a greeting"),
            ));
        };
        if version != VERSION.to_string() {
            let why = format!("it speaks protocol {version}, and this program speaks {VERSION}");
            return Err(Error::new(ErrorKind::Refused, why));
        }
        let fields = lines.filter_map(|line| line.split_once('='));
        Ok(Self(fields.map(|(name, value)| (name.to_owned(), value.to_owned())).collect()))
    }
}

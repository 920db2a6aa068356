//! Starts a bridge on a host that has nothing but a shell, over that shell's stdin and stdout.
//!
//! | The leader | The host |
//! |---|---|
//! | a script | `needs`, with what the host is, if it lacks the program |
//! | the program | `ready`, from the bridge that the script has become |
//! | `begin`, with the key | `listening`, with its address if it has one |
//! | `stream`, unless it connects to that address | |
//!
//! Neither side writes before it has its answer, so no reader can take bytes that are meant for the
//! next. The bridge ends when its stdin does.

pub(crate) mod marks;
mod script;
mod talk;

use std::ffi::OsString;
use std::time::Duration;

use serde::{Deserialize, Serialize};
pub use talk::{Start, Talk, splice};

use crate::Key;
use crate::store::Digest;

/// The address that makes a program a bridge on its stdin and stdout.
pub const ON_STDIO: &str = "-";
/// Makes a program stand as a bridge at this address. Its workers do not get it.
pub const ADDRESS_VARIABLE: &str = "RINGLEADER_BRIDGE";
/// Tells a launched bridge where its store is.
pub(crate) const STORE_VARIABLE: &str = "RINGLEADER_STORE";

/// How a host's shell starts the bridge.
#[derive(Debug, Clone, Default)]
pub struct Plan {
    /// Where the host has the program, if it is not to be copied.
    pub program: Option<OsString>,
    /// The working folder, if not the shell's.
    pub folder: Option<OsString>,
    /// What is added to the shell's environment.
    pub environment: Vec<(OsString, OsString)>,
    /// Where copies are kept, if not in the user's cache.
    pub store: Option<OsString>,
    /// Where the bridge listens, if it does. With no host it is where the launcher has reached it.
    pub listen: Option<(Option<String>, u16)>,
}

/// What a launched bridge is told, in hexadecimal.
#[derive(Serialize, Deserialize)]
pub(crate) struct LaunchConfig {
    pub key: Key,
    pub is_plain: bool,
    pub listen: Option<(Option<String>, u16)>,
    /// How long it waits for its leader.
    pub timeout: Duration,
    /// Its own, if it has been copied into the store.
    pub digest: Option<Digest>,
    pub has_artifacts: bool,
}

impl LaunchConfig {
    fn to_line(&self) -> String {
        let mut bytes = Vec::new();
        crate::message::encode(self, &mut bytes);
        hex::encode(bytes)
    }

    pub fn from_line(line: &str) -> crate::Result<Self> {
        crate::message::decode(&hex::decode(line).map_err(|_| crate::Error::malformed())?)
    }
}

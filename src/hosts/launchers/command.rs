//! Launches through any command that passes stdin and stdout on.

use std::ffi::OsString;

use super::{Launch, Launcher, Setup, Shell, define_setup};
use crate::base::{Error, Result};

/// A prefix such as `kubectl exec -i POD --`, `docker exec -i NAME` or `ip netns exec NAME`, to
/// which `sh` is appended. The traffic goes through the command itself, unless the bridge is told
/// to [listen](Self::listen). Whatever else is printed is set aside, and quoted in errors.
#[derive(Debug, Clone)]
#[must_use]
pub struct Command {
    prefix: Vec<OsString>,
    setup: Setup,
}

impl Command {
    /// The program and its arguments. No shell reads them.
    pub fn new(prefix: impl IntoIterator<Item: Into<OsString>>) -> Self {
        Self { prefix: prefix.into_iter().map(Into::into).collect(), setup: Setup::default() }
    }

    pub(super) fn on_this_host(setup: Setup) -> Self {
        Self { setup: setup.without_listener(), ..Self::new(["env"]) }
    }

    define_setup!();
}

impl Launcher for Command {
    fn setup(&self) -> Setup {
        self.setup.clone()
    }

    fn launch(&self, _: &Launch<'_>) -> Result<Shell> {
        let (program, arguments) =
            self.prefix.split_first().ok_or_else(|| Error::invalid("its command is empty"))?;
        Shell::spawn(std::process::Command::new(program).args(arguments).arg("sh"))
    }
}

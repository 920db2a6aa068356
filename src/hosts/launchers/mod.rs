//! Puts a program on hosts that have only a shell and its usual tools, through whatever already starts processes
//! there.
//!
//! A [`Launcher`] opens a shell on a host. Ringleader has that shell copy the program, if the host
//! lacks it, and start it as a bridge. The bridge starts the host's workers, and ends with the
//! cluster.
//!
//! ```no_run
//! use ringleader::launcher::{Command, MachineFile, Slurm, Ssh};
//! use ringleader::{Cluster, Host};
//!
//! let cluster = Cluster::builder()
//!     .connect(Host::launched("me@node1", Ssh::new()))
//!     .connect(Host::launched("box", Command::new(["docker", "exec", "-i", "box"])))
//!     .connect_all(Ssh::new().tunnel().hosts(&MachineFile::read("machines")?))
//!     .connect_all(Slurm::new().hosts()?)
//!     .start()?;
//! # Ok::<(), ringleader::Error>(())
//! ```

mod allocation;
mod command;
mod hostlist;
mod login;
mod machine_file;
mod machine_format;
mod slurm;
mod ssh;

pub use command::Command;
pub use machine_file::{Machine, MachineFile};
pub use machine_format::MachineFormat;
pub use slurm::Slurm;
pub use ssh::Ssh;

pub use crate::hosts::launching::{Launch, Launcher, Setup, Shell, Transport};

/// Gives a launcher that has a `setup` the methods of one.
macro_rules! define_setup {
    () => {
        /// See [`Setup::program`].
        pub fn program(self, path: impl Into<std::path::PathBuf>) -> Self {
            Self { setup: self.setup.program(path), ..self }
        }

        /// See [`Setup::current_dir`].
        pub fn current_dir(self, folder: impl Into<std::path::PathBuf>) -> Self {
            Self { setup: self.setup.current_dir(folder), ..self }
        }

        /// See [`Setup::env`].
        pub fn env(self, name: impl Into<OsString>, value: impl Into<OsString>) -> Self {
            Self { setup: self.setup.env(name, value), ..self }
        }

        /// See [`Setup::store`].
        pub fn store(self, folder: impl Into<std::path::PathBuf>) -> Self {
            Self { setup: self.setup.store(folder), ..self }
        }

        /// See [`Setup::listen`].
        pub fn listen(self, host: Option<&str>, port: u16) -> Self {
            Self { setup: self.setup.listen(host, port), ..self }
        }

        /// See [`Setup::max_parallel`].
        pub fn max_parallel(self, launches: usize) -> Self {
            Self { setup: self.setup.max_parallel(launches), ..self }
        }
    };
}
use define_setup;

//! The command that starts a worker.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use ringleader_shm::sys::{Program, Socket, Spawned};

use super::entry;
use crate::node::cannot;
use crate::protocol::greeting::SOCKET_VARIABLE;
use crate::{Error, ErrorKind, Result, WorkerId};

/// The descriptor at which a worker finds its socket.
const SOCKET_FD: i32 = 3;

/// Everything is fixed when the cluster starts, so that a replacement is like the first worker.
#[derive(Debug)]
pub(crate) struct Command {
    /// `None` for this process's own executable.
    program: Option<PathBuf>,
    arguments: Vec<OsString>,
    environment: Vec<OsString>,
    folder: Option<PathBuf>,
    /// The test harness prints a preamble before the worker starts.
    pub is_test: bool,
}

impl Command {
    /// `changes` set or remove variables of this process's environment.
    pub fn new(
        program: Option<PathBuf>,
        user_arguments: Vec<OsString>,
        changes: Vec<(OsString, Option<OsString>)>,
        folder: Option<PathBuf>,
    ) -> Result<Self> {
        let test = if program.is_none() { entry::worker_test()? } else { None };
        let harness = test.into_iter().flat_map(|name| {
            ["--exact", "--nocapture", "--quiet", "--test-threads=1", name, "--"]
                .map(OsString::from)
        });

        let mut variables: BTreeMap<_, _> = std::env::vars_os().collect();
        variables.remove(OsStr::new(SOCKET_VARIABLE));
        for (name, value) in changes {
            if name.is_empty() || name.as_bytes().contains(&b'=') {
                return Err(Error::invalid(format!(
                    "{name:?} cannot name an environment variable"
                )));
            }
            match value {
                Some(value) => variables.insert(name, value),
                None => variables.remove(&name),
            };
        }
        let assign = |(name, value)| [name, value].join(OsStr::new("="));

        let absolute = |path: PathBuf| std::path::absolute(&path).unwrap_or(path);
        let is_path = |program: &Path| program.as_os_str().as_bytes().contains(&b'/');
        Ok(Self {
            program: program.map(|it| if is_path(&it) { absolute(it) } else { it }),
            arguments: harness.chain(user_arguments).collect(),
            environment: variables.into_iter().map(assign).collect(),
            folder: folder.map(absolute),
            is_test: test.is_some(),
        })
    }

    /// A name for `ps` that fits the kernel's 15 bytes.
    pub fn short_name(&self, id: WorkerId) -> String {
        let program = self.program.clone().unwrap_or_else(own_name);
        let name = program.file_name().unwrap_or_default().to_string_lossy();
        let suffix = format!(":w{id}");
        let fitting =
            name.chars().filter(char::is_ascii_graphic).take(15_usize.saturating_sub(suffix.len()));
        fitting.chain(suffix.chars()).collect()
    }

    pub fn spawn(&self, socket: &Socket) -> Result<Spawned> {
        let shown = self.program.clone().unwrap_or_else(own_name);
        let spawn = || {
            let path = self.program.clone().map_or_else(own_executable, Ok)?;
            let place = format!("{SOCKET_VARIABLE}={SOCKET_FD}:{}", socket.inode()?);
            let program = Program {
                path: path.as_os_str(),
                arguments: &[&[shown.clone().into()], self.arguments.as_slice()].concat(),
                environment: &[self.environment.as_slice(), &[place.into()]].concat(),
                folder: self.folder.as_deref(),
                passed: (socket.as_fd(), SOCKET_FD),
            };
            program.spawn()
        };
        spawn().map_err(|cause| match &self.folder {
            Some(folder) if !folder.is_dir() => Error::new(
                ErrorKind::Launch,
                format!("its working folder {folder:?} is not a folder"),
            ),
            _ => cannot(&format!("start {shown:?}"), cause),
        })
    }
}

fn own_name() -> PathBuf {
    std::env::args_os().next().unwrap_or_else(|| "ringleader".into()).into()
}

/// A path to the running executable, even after its file has been replaced or removed.
/// `/proc/self/exe` itself would be valgrind under valgrind.
fn own_executable() -> io::Result<PathBuf> {
    static EXECUTABLE: OnceLock<OwnedFd> = OnceLock::new();
    let fd = match EXECUTABLE.get() {
        Some(fd) => fd,
        None => {
            // Above the descriptors that are overwritten in the child.
            let fd = rustix::io::fcntl_dupfd_cloexec(File::open("/proc/self/exe")?, SOCKET_FD + 1)?;
            EXECUTABLE.get_or_init(|| fd)
        }
    };
    Ok(format!("/proc/self/fd/{}", fd.as_raw_fd()).into())
}

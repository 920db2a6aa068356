//! The command that starts a worker.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use ringleader_shm::sys::{Program, Socket, Spawned, WorkingDir, own_executable};

use crate::base::{Error, ErrorKind, Result, WorkerId, cannot};
use crate::worker::readiness;

/// Everything is fixed when the cluster starts, so that a replacement is like the first worker.
#[derive(Debug, Clone)]
pub(crate) struct Command {
    /// `None` for this process's own executable.
    program: Option<PathBuf>,
    /// All of them, starting with the program's name.
    pub arguments: Vec<OsString>,
    environment: Vec<OsString>,
    base: WorkingDir,
    folder: Option<PathBuf>,
    /// The test harness prints a preamble before the worker starts.
    pub is_test: bool,
    /// The program is known to be no wrapper, and gives up the terminal as this one does.
    pub leaves_terminal: bool,
    /// The program was chosen by `RINGLEADER_PYTHON`, or by its default.
    is_chosen_python: bool,
}

fn absolute(path: PathBuf) -> PathBuf {
    std::path::absolute(&path).unwrap_or(path)
}

/// A bare name is left to be looked up in `PATH`.
fn absolute_if_path(program: PathBuf) -> PathBuf {
    if program.as_os_str().as_bytes().contains(&b'/') { absolute(program) } else { program }
}

impl Command {
    /// `changes` set or remove variables of this process's environment.
    pub fn new(
        program: Option<PathBuf>,
        user_arguments: Vec<OsString>,
        changes: Vec<(OsString, Option<OsString>)>,
        folder: Option<PathBuf>,
    ) -> Result<Self> {
        let test = if program.is_none() { readiness::worker_test()? } else { None };
        let harness = test.into_iter().flat_map(|name| {
            ["--exact", "--nocapture", "--quiet", "--test-threads=1", name, "--"]
                .map(OsString::from)
        });

        let mut variables: BTreeMap<_, _> = std::env::vars_os().collect();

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

        let program = program.map(absolute_if_path);
        let name = program.clone().unwrap_or_else(own_name);
        Ok(Self {
            program,
            arguments: [name.into()].into_iter().chain(harness).chain(user_arguments).collect(),
            environment: variables.into_iter().map(assign).collect(),
            base: WorkingDir::current(),
            folder: folder.map(absolute),
            is_test: test.is_some(),
            leaves_terminal: false,
            is_chosen_python: false,
        })
    }

    /// Like this one, for a Python process that serves as a worker or a fork server.
    #[cfg(feature = "serde")]
    pub fn for_python(&self) -> Self {
        let mut variables = self.environment.iter().map(|it| it.as_bytes());
        let named = variables.find_map(|it| it.strip_prefix(b"RINGLEADER_PYTHON="));
        let python = named.filter(|it| !it.is_empty()).unwrap_or(b"python3");
        let python = absolute_if_path(OsStr::from_bytes(python).into());
        let arguments = vec![python.clone().into(), "-P".into(), "-m".into(), "ringleader".into()];
        let command = Self { program: Some(python), arguments, ..self.clone() };
        Self { is_test: false, leaves_terminal: true, is_chosen_python: true, ..command }
    }

    /// Adds to the error of a program that has not started how another is chosen.
    pub fn explain(&self, error: Error) -> Error {
        if !self.is_chosen_python {
            return error;
        }
        error.during(&format!(
            "cannot use {:?} (RINGLEADER_PYTHON chooses the interpreter, which must have the package `ringleader`)",
            self.arguments[0]
        ))
    }

    /// The file that is started, if it is not this process's own executable.
    #[cfg(feature = "bridge")]
    pub fn file(&self) -> Option<PathBuf> {
        let (program, path) =
            (self.program.as_ref()?, std::env::var_os("PATH").unwrap_or_default());
        let found = std::env::split_paths(&path).map(|it| it.join(program)).find(|it| it.is_file());
        Some(found.unwrap_or_else(|| program.clone()))
    }

    /// A name for `ps` that fits the kernel's 15 bytes.
    pub fn short_name(&self, id: WorkerId) -> String {
        let name = Path::new(&self.arguments[0]).file_name().unwrap_or_default().to_string_lossy();
        let suffix = format!(":w{id}");
        let fitting =
            name.chars().filter(char::is_ascii_graphic).take(15_usize.saturating_sub(suffix.len()));
        fitting.chain(suffix.chars()).collect()
    }

    pub fn spawn(&self, socket: &Socket) -> Result<Spawned> {
        let spawn = || {
            let path = self.program.clone().map_or_else(own_executable, Ok)?;
            let Self { arguments, environment, base, folder, .. } = self;
            let (path, folder) = (path.as_os_str(), folder.as_deref());
            let program = Program { path, arguments, environment, base, folder, socket };
            if self.leaves_terminal { program.spawn_in_session() } else { program.spawn() }
        };
        spawn().map_err(|cause| match &self.folder {
            Some(folder) if !folder.is_dir() => Error::new(
                ErrorKind::Launch,
                format!("its working folder {folder:?} is not a folder"),
            ),
            _ => cannot(&format!("start {:?}", self.arguments[0]), cause),
        })
    }
}

fn own_name() -> PathBuf {
    std::env::args_os().next().unwrap_or_else(|| "ringleader".into()).into()
}

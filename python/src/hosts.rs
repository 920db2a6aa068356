//! Other hosts, for `ringleader/hosts.py`.

use std::ffi::OsString;
use std::path::PathBuf;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use ringleader::launcher::{Command, MachineFile, Slurm, Ssh};
use ringleader::{Host, Key};

fn refusal(error: ringleader::Error) -> PyErr {
    PyValueError::new_err(error.to_string())
}

/// Hosts for an executor's workers. The functions of `ringleader.hosts` make them.
#[pyclass(frozen, module = "ringleader.hosts")]
pub struct Hosts(pub Vec<Host>);

impl Hosts {
    fn one(host: Host, workers: Option<usize>) -> Self {
        Self(vec![workers.into_iter().fold(host, Host::workers)])
    }
}

#[pymethods]
impl Hosts {
    #[staticmethod]
    fn _machine_file(
        path: PathBuf,
        format: Option<&str>,
        python: PathBuf,
        ssh_args: Vec<OsString>,
        tunnel: bool,
    ) -> PyResult<Self> {
        let file = match format {
            Some(format) => format.parse().and_then(|format| MachineFile::read_as(path, format)),
            None => MachineFile::read(path),
        };
        let ssh = Ssh::new().program(python).args(ssh_args);
        Ok(Self(if tunnel { ssh.tunnel() } else { ssh }.hosts(&file.map_err(refusal)?)))
    }

    #[staticmethod]
    fn _slurm(py: Python<'_>, python: PathBuf, srun_args: Vec<OsString>) -> PyResult<Self> {
        py.detach(|| Slurm::new().program(python).args(srun_args).hosts())
            .map(Self)
            .map_err(refusal)
    }

    #[staticmethod]
    fn _command(
        name: &str,
        prefix: Vec<OsString>,
        python: PathBuf,
        workers: Option<usize>,
    ) -> Self {
        Self::one(Host::launched(name, Command::new(prefix).program(python)), workers)
    }

    #[staticmethod]
    fn _bridge(address: &str, key_file: PathBuf, workers: Option<usize>) -> PyResult<Self> {
        Ok(Self::one(Host::bridge(address, &Key::read(key_file).map_err(refusal)?), workers))
    }
}

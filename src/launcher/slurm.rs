//! Launches on the nodes of a Slurm allocation.

use std::ffi::OsString;
use std::process::Command;

use super::login::number;
use super::{Launch, Launcher, Setup, Shell, define_setup};
use crate::log::printable;
use crate::node::cannot;
use crate::{Error, ErrorKind, Host, Result};

const MAX_PARALLEL: usize = 64;
/// These would have `srun` run other than one task, or take its streams elsewhere.
const OVERRIDDEN: [&str; 10] = [
    "SLURM_NTASKS_PER_NODE",
    "SLURM_NTASKS_PER_GPU",
    "SLURM_CPUS_PER_TASK",
    "SLURM_TRES_PER_TASK",
    "SLURM_UNBUFFEREDIO",
    "SLURM_STDINMODE",
    "SLURM_STDOUTMODE",
    "SRUN_INPUT",
    "SRUN_OUTPUT",
    "SRUN_ERROR",
];

/// One step of `srun` for each node, inside the allocation that this process runs in. The steps
/// overlap with any others. The traffic goes directly over TCP.
#[derive(Debug, Clone)]
#[must_use]
pub struct Slurm {
    arguments: Vec<OsString>,
    /// Those of its node.
    cpus: Option<usize>,
    setup: Setup,
}

impl Default for Slurm {
    fn default() -> Self {
        Self {
            arguments: Vec::new(),
            cpus: None,
            setup: Setup::default().listen(None, 0).max_parallel(MAX_PARALLEL),
        }
    }
}

fn variable(name: &str) -> Result<String> {
    let outside = |_| {
        Error::invalid(format!(
            "{name} is not set: Slurm launches only inside `sbatch` or `salloc`"
        ))
    };
    std::env::var(name).map_err(outside)
}

/// Reads a list such as `4(x2),8`.
fn cpus_per_node(text: &str) -> Option<impl Iterator<Item = usize> + use<>> {
    let run = |part: &str| match part.strip_suffix(')').and_then(|it| it.split_once("(x")) {
        Some((cpus, times)) => Some(std::iter::repeat_n(number(cpus)?, number(times)?)),
        None => Some(std::iter::repeat_n(number(part)?, 1)),
    };
    Some(text.trim().split(',').map(run).collect::<Option<Vec<_>>>()?.into_iter().flatten())
}

fn node_names(list: &str) -> Result<Vec<String>> {
    let output = Command::new("scontrol").args(["show", "hostnames", "--", list]).output();
    let output = output.map_err(|cause| cannot("start \"scontrol\"", cause))?;
    let names: Vec<_> = printable(&output.stdout).lines().map(Into::into).collect();
    if !output.status.success() || names.is_empty() {
        let why = format!(
            "scontrol cannot list the nodes {list:?}: {}",
            printable(&output.stderr).trim()
        );
        return Err(Error::new(ErrorKind::Launch, why));
    }
    Ok(names)
}

impl Slurm {
    /// The `srun` in `PATH`, with up to 64 steps starting at once.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds options for `srun`, such as `["--gpus-per-node=1"]`. They win over ringleader's own.
    pub fn args(mut self, arguments: impl IntoIterator<Item: Into<OsString>>) -> Self {
        self.arguments.extend(arguments.into_iter().map(Into::into));
        self
    }

    define_setup!();

    /// The nodes of the allocation, each with a worker for each of its allocated CPUs. Outside an
    /// allocation it is `Invalid`.
    pub fn hosts(&self) -> Result<Vec<Host>> {
        let (names, counts) =
            (node_names(&variable("SLURM_JOB_NODELIST")?)?, variable("SLURM_JOB_CPUS_PER_NODE")?);
        let cpus: Vec<_> =
            cpus_per_node(&counts).into_iter().flatten().take(names.len() + 1).collect();
        if cpus.len() != names.len() {
            let why = format!(
                "SLURM_JOB_CPUS_PER_NODE is {counts:?}, which does not fit {} nodes",
                names.len()
            );
            return Err(Error::invalid(why));
        }
        let host = |(name, cpus)| {
            Host::launched(name, Self { cpus: Some(cpus), ..self.clone() }).workers(cpus)
        };
        Ok(names.into_iter().zip(cpus).map(host).collect())
    }
}

impl Launcher for Slurm {
    fn setup(&self) -> Setup {
        self.setup.clone()
    }

    fn launch(&self, launch: &Launch<'_>) -> Result<Shell> {
        variable("SLURM_JOB_ID")?;
        let mut command = Command::new("srun");
        command.args([
            "--overlap",
            "--nodes=1",
            "--ntasks=1",
            "--cpu-bind=none",
            "--mpi=none",
            "--job-name=ringleader",
        ]);
        command.arg(format!("--nodelist={}", launch.host));
        command.args(self.cpus.map(|cpus| format!("--cpus-per-task={cpus}")));
        OVERRIDDEN.into_iter().fold(&mut command, Command::env_remove);
        Shell::spawn(command.args(&self.arguments).arg("sh"))
    }
}

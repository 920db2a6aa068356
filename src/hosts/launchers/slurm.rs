//! Launches on the nodes of a Slurm allocation.

use std::collections::HashMap;
use std::ffi::OsString;
use std::process::Command;
use std::sync::{Arc, OnceLock};

use super::{Launch, Launcher, Setup, Shell, allocation, define_setup};
use crate::base::{Result, log};
use crate::hosts::Host;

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
/// These would have a step ask for other than its node's GPUs, or bind it to some of them.
const GPU_REQUESTS: [&str; 6] = [
    "SLURM_GPUS",
    "SLURM_GPUS_PER_NODE",
    "SLURM_GPUS_PER_SOCKET",
    "SLURM_GPUS_PER_TASK",
    "SLURM_CPUS_PER_GPU",
    "SLURM_GPU_BIND",
];
/// How the options begin with which the user chooses a step's GPUs.
const GPU_OPTIONS: [&str; 4] = ["-G", "--gpus", "--gres", "--tres-per-task"];

/// One step of `srun` for each node, inside the allocation that this process runs in. The steps
/// overlap with any others, and have all of their node's allocated GPUs. The traffic goes directly
/// over TCP. It needs Slurm 20.11 or later.
#[derive(Debug, Clone)]
#[must_use]
pub struct Slurm {
    arguments: Vec<OsString>,
    /// Those of its node.
    cpus: Option<usize>,
    /// What each node's step asks for. Clones share it, so that Slurm is asked once.
    gpus: Arc<OnceLock<HashMap<String, usize>>>,
    setup: Setup,
}

impl Default for Slurm {
    fn default() -> Self {
        Self {
            arguments: Vec::new(),
            cpus: None,
            gpus: Arc::default(),
            setup: Setup::default().listen(None, 0).max_parallel(MAX_PARALLEL),
        }
    }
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
        let host = |(name, cpus)| {
            Host::launched(name, Self { cpus: Some(cpus), ..self.clone() }).workers(cpus)
        };
        Ok(allocation::nodes()?.into_iter().map(host).collect())
    }

    fn gpus_of(&self, job: &str, node: &str) -> Option<usize> {
        let ask = || {
            allocation::gpus_to_request(job).unwrap_or_else(|error| {
                log::warn(error.during("steps may not get their nodes' GPUs"));
                HashMap::new()
            })
        };
        self.gpus.get_or_init(ask).get(node).copied()
    }

    fn chooses_gpus(&self) -> bool {
        let mut options = self.arguments.iter().filter_map(|it| it.to_str());
        options.any(|option| {
            GPU_OPTIONS.iter().any(|it| option.starts_with(it)) && !option.starts_with("--gres-")
        })
    }
}

impl Launcher for Slurm {
    fn setup(&self) -> Setup {
        self.setup.clone()
    }

    fn launch(&self, launch: &Launch<'_>) -> Result<Shell> {
        let job = allocation::variable("SLURM_JOB_ID")?;
        let mut command = Command::new("srun");
        command.args([
            "--overlap",
            "--nodes=1",
            "--ntasks=1",
            "--cpu-bind=none",
            "--mpi=none",
            // Under `sbatch --export=NONE` a step would have no `PATH`.
            "--export=ALL",
            "--job-name=ringleader",
        ]);
        command.arg(format!("--nodelist={}", launch.host));
        command.args(self.cpus.map(|cpus| format!("--cpus-per-task={cpus}")));
        OVERRIDDEN.into_iter().fold(&mut command, Command::env_remove);
        if let Some(gpus) = self.gpus_of(&job, launch.host) {
            GPU_REQUESTS.into_iter().fold(&mut command, Command::env_remove);
            // Slurm refuses `--gpus-per-node` on a node that has more than the job's average.
            command.args((!self.chooses_gpus()).then(|| format!("--gpus={gpus}")));
        }
        Shell::spawn(command.args(&self.arguments).arg("sh"))
    }
}

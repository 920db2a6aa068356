//! What Slurm says about the allocation that this process runs in.

use std::collections::HashMap;
use std::process::Command;

use super::hostlist::Expander;
use super::login::number;
use crate::base::log::printable;
use crate::base::{Error, ErrorKind, Result, cannot};

pub(super) fn variable(name: &str) -> Result<String> {
    let outside = |_| {
        Error::invalid(format!(
            "{name} is not set: Slurm launches only inside `sbatch` or `salloc`"
        ))
    };
    std::env::var(name).map_err(outside)
}

/// Returns what it prints. `purpose` is for the error.
fn scontrol(arguments: &[&str], purpose: &str) -> Result<String> {
    let output = Command::new("scontrol").args(arguments).output();
    let output = output.map_err(|cause| cannot("start \"scontrol\"", cause))?;
    if !output.status.success() || output.stdout.is_empty() {
        let why = format!("scontrol cannot {purpose}: {}", printable(&output.stderr).trim());
        return Err(Error::new(ErrorKind::Launch, why));
    }
    Ok(printable(&output.stdout))
}

/// Reads a list such as `4(x2),8`.
fn cpus_per_node(text: &str) -> Option<impl Iterator<Item = usize> + use<>> {
    let run = |part: &str| match part.strip_suffix(')').and_then(|it| it.split_once("(x")) {
        Some((cpus, times)) => Some(std::iter::repeat_n(number(cpus)?, number(times)?)),
        None => Some(std::iter::repeat_n(number(part)?, 1)),
    };
    Some(text.trim().split(',').map(run).collect::<Option<Vec<_>>>()?.into_iter().flatten())
}

/// The name of each node, and how many of its CPUs are allocated.
pub(super) fn nodes() -> Result<Vec<(String, usize)>> {
    let list = variable("SLURM_JOB_NODELIST")?;
    let names = scontrol(&["show", "hostnames", "--", &list], &format!("list the nodes {list:?}"))?;
    let (names, counts): (Vec<_>, _) =
        (names.lines().map(String::from).collect(), variable("SLURM_JOB_CPUS_PER_NODE")?);
    let cpus: Vec<_> = cpus_per_node(&counts).into_iter().flatten().take(names.len() + 1).collect();
    if cpus.len() != names.len() {
        let why = format!(
            "SLURM_JOB_CPUS_PER_NODE is {counts:?}, which does not fit {} nodes",
            names.len()
        );
        return Err(Error::invalid(why));
    }
    Ok(names.into_iter().zip(cpus).collect())
}

/// How many GPUs the step on each node must ask for, to get the node's whole share.
///
/// A step inherits its job's request. One for each node fits, and then this is empty. One for the
/// whole job is too large for one node, and one for each task is too small.
pub(super) fn gpus_to_request(job: &str) -> Result<HashMap<String, usize>> {
    let text = scontrol(&["--details", "show", "job", "--", job], "show this job")?;
    // The id of an array's last job shows all of the array.
    let header = format!("JobId={job} ");
    let lines = text.lines().skip_while(|it| !it.starts_with(&header));
    let lines: Vec<_> = lines.take_while(|it| !it.is_empty()).map(str::trim).collect();
    let is_unfit = |line: &&str| {
        ["TresPerJob=", "TresPerTask=", "TresPerSocket="].iter().any(|it| line.starts_with(it))
            && line.contains("gpu")
    };
    let mut gpus = HashMap::new();
    if !lines.iter().any(is_unfit) {
        return Ok(gpus);
    }
    // As in `Nodes=n[1-2] CPU_IDs=0-7 Mem=0 GRES=gpu:a100:2(IDX:0,2),nic:1`.
    for line in lines.iter().filter_map(|it| it.strip_prefix("Nodes=")) {
        let list = line.split(' ').next().unwrap_or_default();
        let resources = line.split_once(" GRES=").map_or("", |it| it.1).split(',');
        let counts = resources.filter_map(|it| it.strip_prefix("gpu:")?.split('(').next());
        let count = counts.filter_map(|it| number::<usize>(it.rsplit(':').next()?)).sum();
        let names = Expander::default().expand(list).map_err(Error::invalid)?;
        gpus.extend(names.into_iter().map(|name| (name, count)).filter(|_| count > 0));
    }
    Ok(gpus)
}

//! Runs a saved job again.

use std::path::Path;
use std::time::Duration;

use super::defaults;
use super::handle::Cluster;
use crate::base::{Error, Result, log};
use crate::client::Pending;
use crate::protocol::saved_job;

const VARIABLE: &str = "RINGLEADER_REPLAY";

/// Runs a [saved job](crate::ClusterBuilder::save_failed_jobs) in this process, after its init jobs,
/// and with no time limit. It returns the job's error; a crash ends the program.
///
/// Any build will do whose tasks have the same names and signatures, so that a fix can be tried and
/// then kept as a test. A closure or a generic task needs the build that has saved it.
///
/// ```no_run
/// # fn main() {
/// ringleader::replay("tests/failures/parse.job").unwrap();
/// # }
/// ```
pub fn replay(file: impl AsRef<Path>) -> Result<()> {
    let file = file.as_ref();
    let read = || match std::fs::metadata(file)?.is_file() {
        true => std::fs::read(file),
        false => Err(std::io::Error::other("it is not a file")),
    };
    let parsed =
        read().map_err(|it| Error::invalid(it.to_string())).and_then(|it| saved_job::parse(&it));
    let (init_jobs, mut job) =
        parsed.map_err(|it| it.during(&format!("cannot replay {file:?}")))?;
    // A debugger may hold it for any time.
    let mut builder = Cluster::builder().workers(0).startup_timeout(Duration::MAX);
    builder.init_jobs = init_jobs.into_iter().map(Ok).collect();
    #[cfg(feature = "bridge")]
    let builder = builder.connect_all([]);
    let cluster = builder.start()?;
    Pending::new(job.task, |_| Ok(()), cluster.leader().submit_with(&mut job, 0)).wait()
}

/// Returns only if the environment names no job.
pub(crate) fn replay_if_asked() {
    let Some(file) = defaults::variable(VARIABLE) else { return };
    replay(file).unwrap_or_else(|error| log::give_up(&error));
    log::warn("the replayed job has succeeded");
    std::process::exit(0)
}

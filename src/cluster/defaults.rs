//! The defaults that the environment sets. An empty variable is as good as none.

use std::ffi::OsString;
use std::time::Duration;

use crate::base::{Error, Result};

pub(super) const WORKERS: &str = "RINGLEADER_WORKERS";
pub(super) const MACHINE_FILE: &str = "RINGLEADER_MACHINE_FILE";
pub(super) const NAME: &str = "RINGLEADER_NAME";
pub(super) const TRACE: &str = "RINGLEADER_TRACE";
const STARTUP_TIMEOUT: &str = "RINGLEADER_STARTUP_TIMEOUT";

pub(super) fn variable(name: &str) -> Option<OsString> {
    std::env::var_os(name).filter(|value| !value.as_encoded_bytes().trim_ascii().is_empty())
}

fn parse<T>(
    name: &str,
    expected: &str,
    default: T,
    read: impl FnOnce(&str) -> Option<T>,
) -> Result<T> {
    let Some(text) = variable(name) else { return Ok(default) };
    let value = text.to_str().map(str::trim).and_then(read);
    value.ok_or_else(|| Error::invalid(format!("{name} must be {expected}, not {text:?}")))
}

pub(super) fn startup_timeout() -> Result<Duration> {
    parse(STARTUP_TIMEOUT, "a positive number of seconds", Duration::from_secs(60), |text| {
        let seconds = text.parse::<f64>().ok().filter(|&seconds| seconds > 0.0)?;
        Some(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX))
    })
}

/// How many start on this host.
pub(super) fn workers(cpus: usize, has_hosts: bool) -> Result<usize> {
    parse(WORKERS, "a number or `auto`", if has_hosts { 0 } else { cpus }, |text| {
        if text.eq_ignore_ascii_case("auto") { Some(cpus) } else { text.parse().ok() }
    })
}

#[cfg(feature = "bridge")]
pub(super) fn hosts() -> Result<Vec<crate::Host>> {
    use crate::launcher::{MachineFile, Ssh};
    const MACHINE_FORMAT: &str = "RINGLEADER_MACHINE_FORMAT";
    let Some(path) = variable(MACHINE_FILE) else { return Ok(Vec::new()) };
    let format = variable(MACHINE_FORMAT).map(|it| it.to_string_lossy().parse()).transpose();
    let file = match format.map_err(|it: Error| it.during(MACHINE_FORMAT))? {
        Some(format) => MachineFile::read_as(path, format),
        None => MachineFile::read(path),
    };
    Ok(Ssh::new().hosts(&file.map_err(|it| it.during(MACHINE_FILE))?))
}

#[cfg(not(feature = "bridge"))]
pub(super) fn refuse_hosts() -> Result<()> {
    let why =
        format!("{MACHINE_FILE} is set, but this program was built without the feature `bridge`");
    variable(MACHINE_FILE).map_or(Ok(()), |_| Err(Error::invalid(why)))
}

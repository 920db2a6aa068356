//! The storm's own processes. They inherit a variable that names its folder, and no other process
//! has that value, so a reused pid is never signalled.

use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};

pub const FOLDER: &str = "STORM_FOLDER";

/// How the name of this process's folder begins.
pub fn prefix() -> String {
    format!("storm-{}-", std::process::id())
}

/// Whether the variable was set by this very process, before it executed itself again.
pub fn is_marked() -> bool {
    folder().file_name().is_some_and(|name| name.as_bytes().starts_with(prefix().as_bytes()))
}

pub fn folder() -> PathBuf {
    std::env::var_os(FOLDER).unwrap_or_default().into()
}

fn is_ours(pid: u32) -> bool {
    let mark = [FOLDER.as_bytes(), b"=", folder().as_os_str().as_bytes()].concat();
    let variables = std::fs::read(format!("/proc/{pid}/environ")).unwrap_or_default();
    pid != std::process::id() && variables.split(|&byte| byte == 0).any(|it| it == mark)
}

/// All that are alive, but for this one.
pub fn all() -> Vec<u32> {
    let entries = std::fs::read_dir("/proc").into_iter().flatten().flatten();
    entries
        .filter_map(|it| it.file_name().to_str()?.parse().ok())
        .filter(|&it| is_ours(it))
        .collect()
}

pub struct Process(OwnedFd);

impl Process {
    pub fn open(pid: u32) -> Option<Self> {
        let handle = pidfd_open(Pid::from_raw(pid.try_into().ok()?)?, PidfdFlags::empty()).ok()?;
        is_ours(pid).then_some(Self(handle))
    }

    /// False if it has ended.
    pub fn signal(&self, signal: Signal) -> bool {
        pidfd_send_signal(&self.0, signal).is_ok()
    }
}

pub fn name_of(pid: u32) -> String {
    std::fs::read_to_string(format!("/proc/{pid}/comm")).unwrap_or_default().trim().into()
}

/// What each of its threads is doing.
pub fn describe(pid: u32) -> String {
    let threads = std::fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    let lines = threads.map(|thread| {
        let read = |name| std::fs::read_to_string(thread.path().join(name)).unwrap_or_default();
        let state = read("stat").rsplit(") ").next().and_then(|it| it.chars().next());
        format!("\n  {} {} {}", read("comm").trim(), state.unwrap_or('?'), read("wchan"))
    });
    format!("process {pid}{}", lines.collect::<String>())
}

//! Which CPUs threads run on.

use std::io;

use rustix::process::{Pid, getpid};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

/// The one that the calling thread runs on.
#[inline]
pub(crate) fn current_cpu() -> usize {
    // There the vDSO lacks this, so `rustix` makes a system call. From 2.35 on, glibc needs none.
    #[cfg(target_arch = "aarch64")]
    // SAFETY: it takes no argument, and touches no memory of ours.
    return unsafe { libc::sched_getcpu() }.max(0) as usize;
    #[cfg(not(target_arch = "aarch64"))]
    rustix::thread::sched_getcpu()
}

/// Those that the calling thread may run on.
pub fn allowed_cpus() -> io::Result<Vec<usize>> {
    let allowed = sched_getaffinity(None)?;
    Ok((0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)).collect())
}

/// Lets the calling thread run only on `cpu`.
pub fn pin_thread(cpu: usize) -> io::Result<()> {
    Ok(sched_setaffinity(None, &only(cpu))?)
}

fn only(cpu: usize) -> CpuSet {
    let mut set = CpuSet::new();
    if cpu < CpuSet::MAX_CPU {
        set.set(cpu);
    }
    set
}

/// Lets this process's threads run only on `cpu`, except for those called `name`.
pub fn pin_threads_but(name: &str, cpu: usize) -> io::Result<()> {
    pin_thread(cpu)?;
    for thread in std::fs::read_dir("/proc/self/task")?.flatten() {
        let id = thread.file_name().to_str().and_then(|it| Pid::from_raw(it.parse().ok()?));
        if std::fs::read_to_string(thread.path().join("comm")).is_ok_and(|it| it.trim_end() != name)
        {
            // It may have ended meanwhile.
            let _ = sched_setaffinity(id, &only(cpu));
        }
    }
    Ok(())
}

/// Gives the main thread, which is the one that `taskset` shows, the calling thread's CPUs.
pub fn pin_main_thread_alike() -> io::Result<()> {
    Ok(sched_setaffinity(Some(getpid()), &sched_getaffinity(None)?)?)
}

/// Moves the calling thread to another of its CPUs, if it has one.
pub(crate) fn leave_cpu() {
    let Ok(allowed) = sched_getaffinity(None) else { return };
    let mut others = allowed;
    others.unset(current_cpu());
    if others.count() > 0 && sched_setaffinity(None, &others).is_ok() {
        let _ = sched_setaffinity(None, &allowed);
    }
}

/// How many threads of this host have wanted a CPU, on average over the last minute.
pub fn load_average() -> f64 {
    rustix::system::sysinfo().loads[0] as f64 / 65536.0
}

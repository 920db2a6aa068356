//! What has happened, and whether the errors have told the truth about it.

use std::collections::{HashMap, HashSet};
use std::fmt::{Debug, Display};
use std::os::unix::process::ExitStatusExt;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{LazyLock, Mutex, MutexGuard};

use ringleader::{Error, ErrorKind, Membership, Result, WorkerId};
use rustix::process::Signal;

use crate::processes::{self, Process};

const MOST_SHOWN: u64 = 20;

pub static TALLY: LazyLock<Tally> = LazyLock::new(Tally::default);

#[derive(Default)]
pub struct Tally {
    values: AtomicU64,
    errors: AtomicU64,
    kills: AtomicU64,
    bridge_kills: AtomicU64,
    stops: AtomicU64,
    violations: AtomicU64,
    fates: Mutex<Fates>,
}

#[derive(Default)]
struct Fates {
    /// With each one's pid, and whether it is local.
    living: HashMap<WorkerId, (u32, bool)>,
    killed: HashSet<u32>,
    dead: HashSet<WorkerId>,
    /// The workers that an error has said are dead, and no news has yet.
    blamed: HashMap<WorkerId, String>,
}

impl Tally {
    fn fates(&self) -> MutexGuard<'_, Fates> {
        self.fates.lock().unwrap()
    }

    pub fn violation(&self, what: impl Display) {
        if self.violations.fetch_add(1, Relaxed) < MOST_SHOWN {
            println!("violation: {what}");
        }
    }

    pub fn kill(&self, pid: u32, is_bridge: bool) {
        self.kills.fetch_add(1, Relaxed);
        self.bridge_kills.fetch_add(is_bridge.into(), Relaxed);
        self.fates().killed.insert(pid);
    }

    pub fn stop(&self) {
        self.stops.fetch_add(1, Relaxed);
    }

    /// A worker may die only of the storm's SIGKILL, or with a bridge.
    pub fn note(&self, change: &Membership) {
        let mut fates = self.fates();
        match change {
            Membership::Joined(it) => drop(fates.living.insert(it.id(), (it.pid(), it.is_local()))),
            Membership::Left(id) => drop(fates.living.remove(id)),
            Membership::Died(id, why) => {
                fates.dead.insert(*id);
                fates.blamed.remove(id);
                let known = fates.living.remove(id);
                let was_killed = known.is_none_or(|it| fates.killed.remove(&it.0));
                let is_explained = match why.exit_status() {
                    Some(status) => was_killed && status.signal() == Some(Signal::KILL.as_raw()),
                    None => known.is_none_or(|it| !it.1) && self.bridge_kills.load(Relaxed) > 0,
                };
                if !is_explained {
                    self.violation(format_args!("worker {id} has died by itself: {why:?}"));
                }
            }
            _ => {}
        }
    }

    /// The value, unless there is an error. Only a death, or a launch that was struck, may cause one.
    pub fn survive<T>(&self, work: &str, result: Result<T>) -> Option<T> {
        result.map_err(|error| self.error(work, &error)).ok()
    }

    fn error(&self, work: &str, error: &Error) {
        self.errors.fetch_add(1, Relaxed);
        let origin = error.origin();
        match (origin.kind(), origin.worker()) {
            (ErrorKind::WorkerDied, Some(id)) => {
                let mut fates = self.fates();
                if !fates.dead.contains(&id) {
                    fates.blamed.insert(id, format!("{work}: {error}"));
                }
            }
            (ErrorKind::WorkerDied | ErrorKind::Launch, _) => {}
            _ => self.violation(format_args!("{work}: no death explains {error:?}")),
        }
    }

    pub fn expect<T: PartialEq + Debug>(&self, work: &str, result: Result<T>, right: T) {
        if let Some(value) = self.survive(work, result) {
            self.values.fetch_add(1, Relaxed);
            if value != right {
                self.violation(format_args!("{work}: {value:?} in place of {right:?}"));
            }
        }
    }

    /// Call when all news has been noted.
    pub fn check_blame(&self) {
        for (id, error) in &self.fates().blamed {
            self.violation(format_args!("worker {id} has not died, but there was {error}"));
        }
        if self.values.load(Relaxed) == 0 {
            self.violation("no job has given a value");
        }
    }

    /// Ends the storm's processes and this one, with the summary.
    pub fn conclude(&self) -> ! {
        for process in processes::all().into_iter().filter_map(Process::open) {
            process.signal(Signal::KILL);
        }
        let _ = std::fs::remove_dir_all(processes::folder());
        let Self { values, errors, kills, bridge_kills, stops, violations, .. } = self;
        println!(
            "storm: {values:?} values, {errors:?} errors, {kills:?} kills ({bridge_kills:?} of \
             bridges), {stops:?} stops, {violations:?} violations"
        );
        std::process::exit((violations.load(Relaxed) > 0).into())
    }
}

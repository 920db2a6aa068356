//! What has happened, and whether the errors have told the truth about it.

use std::collections::{HashMap, HashSet};
use std::fmt::{Debug, Display};
use std::os::unix::process::ExitStatusExt;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, LazyLock, Mutex, MutexGuard};

use ringleader::{Error, ErrorKind, Membership, Result, WorkerId};
use rustix::process::Signal;

use crate::processes::{self, Process};

const MOST_SHOWN: u64 = 20;

pub static TALLY: LazyLock<Tally> = LazyLock::new(Tally::default);

thread_local! {
    /// How many values and errors this thread has had.
    pub static RESULTS: Arc<AtomicU64> = Arc::default();
}

#[derive(Default)]
pub struct Tally {
    values: AtomicU64,
    errors: AtomicU64,
    kills: AtomicU64,
    bridge_kills: AtomicU64,
    stops: AtomicU64,
    stopped_jobs: AtomicU64,
    library_kills: AtomicU64,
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
    /// Those on which a job has failed because it was stopped.
    with_stopped_jobs: HashSet<WorkerId>,
    /// Those that had a job with a timeout from a worker that died. One that this had condemned
    /// kills itself.
    out_of_sight: HashSet<WorkerId>,
    /// Those that were killed for a job whose error is awaited.
    executed: HashMap<WorkerId, Error>,
    /// Those that died of a SIGKILL which neither the storm nor the library has owned up to.
    unexplained: HashMap<WorkerId, Error>,
}

/// The task for whose sake the library says that it has killed a worker.
pub fn killed_for(death: &Error) -> Option<String> {
    let text = death.to_string();
    let path = text.split_once("was killed because `")?.1.split('`').next()?;
    path.rsplit("::").next().map(Into::into)
}

pub fn is_killed_from_outside(death: &Error) -> bool {
    let signal = death.exit_status().and_then(|it| it.signal());
    signal == Some(Signal::KILL.as_raw()) && killed_for(death).is_none()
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

    /// A worker may die only of the storm's SIGKILL, with a bridge, or for a job that was stopped.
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
                let task = killed_for(why);
                self.library_kills.fetch_add(task.is_some().into(), Relaxed);
                match task.as_deref() {
                    // Its host was lost with it, and that may be all that the item's error tells.
                    Some("stall") if why.is_outcome_unknown() => {}
                    Some("dawdle" | "stall") => drop(fates.executed.insert(*id, why.clone())),
                    Some("dawdle_unwatched") => {}
                    Some(_) => self.violation(format_args!("no such job was stopped: {why:?}")),
                    None if was_killed || why.exit_status().is_none() => {}
                    None => drop(fates.unexplained.insert(*id, why.clone())),
                }
                let is_explained = match why.exit_status() {
                    Some(status) => status.signal() == Some(Signal::KILL.as_raw()),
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
        RESULTS.with(|it| it.fetch_add(1, Relaxed));
        result.map_err(|error| self.error(work, &error)).ok()
    }

    fn error(&self, work: &str, error: &Error) {
        self.errors.fetch_add(1, Relaxed);
        let origin = error.origin();
        match (origin.kind(), origin.worker()) {
            (ErrorKind::WorkerDied, Some(id)) => self.blame(id, work, error),
            (ErrorKind::WorkerDied | ErrorKind::Launch, _) => {}
            _ => self.violation(format_args!("{work}: no death explains {error:?}")),
        }
    }

    fn blame(&self, id: WorkerId, work: &str, error: &Error) {
        let mut fates = self.fates();
        if !fates.dead.contains(&id) {
            fates.blamed.insert(id, format!("{work}: {error}"));
        }
    }

    /// A job has failed of the timeout, the deadline or the cancellation that it was given.
    pub fn stopped_job(&self, error: &Error) {
        self.stopped_jobs.fetch_add(1, Relaxed);
        let text = error.to_string();
        if text.contains("goes on running") {
            self.violation(format_args!("the leader runs no job, but there was {error:?}"));
        }
        if text.contains("was killed") && error.exit_status().is_none() {
            self.violation(format_args!("no kill has been seen, but there was {error:?}"));
        }
        let Some(id) = error.worker() else { return };
        self.fates().with_stopped_jobs.insert(id);
        // An unknown outcome alone tells of no death: the worker's bridge may only be stopped.
        if error.exit_status().is_some() || text.contains("went out of reach") {
            self.blame(id, "a stopped job", error);
        }
    }

    pub fn lose_sight_of(&self, id: WorkerId) {
        self.fates().out_of_sight.insert(id);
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
        let Fates { blamed, with_stopped_jobs, out_of_sight, executed, unexplained, .. } =
            &*self.fates();
        let innocent = executed.iter().filter(|it| !with_stopped_jobs.contains(it.0));
        for (id, why) in innocent.chain(unexplained).filter(|it| !out_of_sight.contains(it.0)) {
            self.violation(format_args!("nothing accounts for the end of worker {id}: {why:?}"));
        }
        for (id, error) in blamed {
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
        let Self { stopped_jobs, library_kills, .. } = self;
        println!(
            "storm: {values:?} values, {errors:?} errors, {kills:?} kills ({bridge_kills:?} of \
             bridges), {stops:?} stops, {stopped_jobs:?} stopped jobs ({library_kills:?} with \
             their workers), {violations:?} violations"
        );
        std::process::exit((violations.load(Relaxed) > 0).into())
    }
}

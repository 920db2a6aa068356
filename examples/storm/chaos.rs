//! Kills, stops and resumes processes at random moments.

use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use fastrand::Rng;
use ringleader::{Membership, Worker};
use rustix::process::{PidfdFlags, Signal, getppid, pidfd_open, pidfd_send_signal};

use crate::Result;
use crate::bridges::Bridges;
use crate::processes::{self, Process};
use crate::tally::TALLY;

/// A worker that dies before it has run a job is replaced after a growing pause. Most victims are
/// therefore old enough to have run one, or the storm would soon have none.
const RIPE: Duration = Duration::from_millis(25);

/// Beyond every timeout of the loads, and the time after which a worker counts as silent.
const LONG_STOP: Duration = Duration::from_millis(600);
pub const STOP_LEADER: &str = "--stop-the-leader";
const STOP_LEADER_OF: &str = "STORM_LEADER";

/// A process cannot resume itself, so a child does this to the leader.
pub fn stop_parent() -> Result {
    let parent = getppid().ok_or("it has no parent")?;
    let handle = pidfd_open(parent, PidfdFlags::empty())?;
    // Had the storm ended, the parent would be another process.
    if std::env::var(STOP_LEADER_OF)? == parent.as_raw_pid().to_string() {
        pidfd_send_signal(&handle, Signal::STOP)?;
        std::thread::sleep(LONG_STOP);
        pidfd_send_signal(&handle, Signal::CONT)?;
    }
    Ok(())
}

pub struct Chaos<'a> {
    bridges: &'a mut Bridges,
    changes: &'a Receiver<Membership>,
    workers: Vec<(Worker, Instant)>,
    /// With the time at which to resume each.
    stopped: Vec<(Process, Instant)>,
    random: Rng,
}

impl<'a> Chaos<'a> {
    pub fn new(
        bridges: &'a mut Bridges,
        first: Vec<Worker>,
        changes: &'a Receiver<Membership>,
        random: Rng,
    ) -> Self {
        first.iter().for_each(|worker| TALLY.note(&Membership::Joined(worker.clone())));
        let workers = first.into_iter().map(|worker| (worker, Instant::now())).collect();
        Self { bridges, changes, workers, stopped: Vec::new(), random }
    }

    /// All bridges stand, and nothing is stopped, when it returns.
    pub fn rage(mut self, end: Instant) -> Result {
        while Instant::now() < end || !self.stopped.is_empty() || !self.bridges.are_standing() {
            std::thread::sleep(Duration::from_micros(self.random.u64(..6000)));
            self.follow_the_membership();
            let now = Instant::now();
            for (process, _) in self.stopped.extract_if(.., |it| it.1 <= now) {
                process.signal(Signal::CONT);
            }
            if now < end && self.random.u16(..2000) == 0 {
                let mut stopper = std::process::Command::new(std::env::current_exe()?);
                stopper.arg(STOP_LEADER).env(STOP_LEADER_OF, std::process::id().to_string());
                // Without the storm's mark, nothing stops or kills it halfway.
                stopper.env_remove(processes::FOLDER).status()?;
                TALLY.stop();
            } else if now < end {
                self.strike();
            }
            self.bridges.revive()?;
        }
        Ok(())
    }

    fn follow_the_membership(&mut self) {
        for change in self.changes.try_iter() {
            TALLY.note(&change);
            if let Membership::Joined(worker) = change {
                self.workers.push((worker, Instant::now()));
            }
        }
        self.workers.retain(|it| it.0.is_alive());
    }

    fn victim(&mut self, kills: bool) -> Option<u32> {
        // Bridges, and workers that are starting, too.
        if self.random.u8(..if kills { 50 } else { 3 }) == 0 {
            return self.random.choice(processes::all());
        }
        let ripe = self.workers.iter().filter(|it| it.1.elapsed() > RIPE);
        self.random.choice(ripe.map(|it| it.0.pid()).collect::<Vec<_>>())
    }

    fn strike(&mut self) {
        let kills = self.random.u8(..5) > 0;
        let Some(pid) = self.victim(kills) else { return };
        let Some(process) = Process::open(pid) else { return };
        if kills {
            let is_bridge = self.bridges.note_kill(pid) || processes::name_of(pid) == "rl-bridge";
            process.signal(Signal::KILL).then(|| TALLY.kill(pid, is_bridge));
            self.workers.retain(|it| it.0.pid() != pid);
        } else if process.signal(Signal::STOP) {
            TALLY.stop();
            let is_long = self.random.u8(..50) == 0;
            let pause =
                if is_long { LONG_STOP } else { Duration::from_micros(self.random.u64(..20_000)) };
            self.stopped.push((process, Instant::now() + pause));
        }
    }
}

//! What must be back at its starting level after the storm.

use std::time::{Duration, Instant};

use ringleader::{Cluster, heap_usage};

use crate::tally::TALLY;
use crate::{Result, processes};

const PATIENCE: Duration = Duration::from_secs(10);
const LOOK_EVERY: Duration = Duration::from_millis(100);

#[derive(Debug, PartialEq)]
pub struct Levels {
    processes: usize,
    /// In all of them together.
    descriptors: usize,
    mappings: usize,
    shared_bytes: usize,
}

impl Levels {
    fn now() -> Result<Self> {
        let pids: Vec<_> = [std::process::id()].into_iter().chain(processes::all()).collect();
        let descriptors =
            |pid| std::fs::read_dir(format!("/proc/{pid}/fd")).map_or(0, Iterator::count);
        let mappings = |pid| {
            let all = std::fs::read_to_string(format!("/proc/{pid}/maps")).unwrap_or_default();
            // Guard pages split a mapping, so only those that begin a file are counted.
            all.lines().filter(|it| it.contains("/memfd:") && it.contains(" 00000000 ")).count()
        };
        Ok(Self {
            processes: pids.len(),
            descriptors: pids.iter().map(descriptors).sum(),
            mappings: pids.iter().map(mappings).sum(),
            shared_bytes: heap_usage()?.held,
        })
    }

    /// When they have stopped changing.
    pub fn settled() -> Result<Self> {
        loop {
            let earlier = Self::now()?;
            std::thread::sleep(LOOK_EVERY);
            if earlier == Self::now()? {
                return Ok(earlier);
            }
        }
    }

    pub fn wait_for_return(&self) -> Result {
        if !comes_true(|| Self::now().is_ok_and(|now| now == *self)) {
            TALLY.violation(format_args!("{self:?} have become {:?}", Self::now()?));
        }
        Ok(())
    }
}

fn comes_true(condition: impl Fn() -> bool) -> bool {
    let began = Instant::now();
    while !condition() {
        if began.elapsed() > PATIENCE {
            return false;
        }
        std::thread::sleep(LOOK_EVERY);
    }
    true
}

/// While the workers live, since their end would hide what they have leaked.
pub fn wait_for_empty_heaps(cluster: &Cluster) {
    let held = || {
        let workers = cluster.status().workers.into_iter().map(|it| (it.id, it.shared));
        let leader = (cluster.leader().id(), heap_usage().map_or(0, |it| it.held as u64));
        workers.chain([leader]).filter(|it| it.1 > 0).collect::<Vec<_>>()
    };
    if !comes_true(|| held().is_empty()) {
        TALLY.violation(format_args!("with no work left, members hold bytes: {:?}", held()));
    }
}

//! Limits the time that a leaving worker spends in its user's destructors.
//!
//! The leader cannot time this for a recycled worker, which may rightly stay for its queued jobs
//! and its references. So the worker's service thread does, and asks the leader for the kill.

use std::time::{Duration, Instant};

use crate::base::{Error, ErrorKind};
use crate::runtime::{Node, Timer};

/// Has this worker killed, unless the timer is dropped within the grace. `goal` completes "it had not".
pub(super) fn start(node: &Node, grace: Duration, goal: &'static str) -> Option<Timer> {
    Some(node.schedule(Instant::now().checked_add(grace)?, move |node| {
        let why = format!(
            "the worker was killed because it had not {goal} within the grace of {grace:?}"
        );
        node.ask_leader_to_kill(node.id, &Error::new(ErrorKind::WorkerDied, why));
    }))
}

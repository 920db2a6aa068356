//! Limits the time that a leaving worker spends in its user's destructors.
//!
//! The leader cannot time this for a recycled worker, which may rightly stay for its queued jobs
//! and its references. So the worker's service thread does, and asks the leader for the kill.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::node::Node;
use crate::{Error, ErrorKind};

/// Has this worker killed, unless it is dropped within the grace.
#[must_use]
pub(crate) struct ExitTimer {
    _running: Arc<()>,
}

impl ExitTimer {
    /// `goal` completes "it had not".
    pub fn start(node: &Arc<Node>, grace: Duration, goal: &'static str) -> Self {
        let running = Arc::new(());
        if let Some(end) = Instant::now().checked_add(grace) {
            let (running, me) = (Arc::downgrade(&running), node.clone());
            node.schedule(end, move || {
                if running.strong_count() > 0 {
                    let why = format!(
                        "the worker was killed because it had not {goal} within the grace of {grace:?}"
                    );
                    me.ask_to_be_killed(&Error::new(ErrorKind::WorkerDied, why));
                }
            });
        }
        Self { _running: running }
    }
}

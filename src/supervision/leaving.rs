//! Ends workers: each finishes its queue, and is killed if that outlasts the grace.

use std::sync::Arc;
use std::sync::PoisonError;
use std::time::{Duration, Instant};

use ringleader_shm::lock;

use super::child::Child;
use super::supervisor::{State, Supervisor};
use crate::node::shut_down;
use crate::{Error, ErrorKind, Result, WorkerId};

/// How long killed workers get to disappear. Only one that is stuck in the kernel needs more.
const KILL_TIMEOUT: Duration = Duration::from_secs(30);
/// The least time that the workers' last output gets to be passed on.
const OUTPUT_TIMEOUT: Duration = Duration::from_secs(1);
/// How often a shutdown looks whether the pools have run dry.
const DRAIN_INTERVAL: Duration = Duration::from_micros(500);

fn closed(why: &str) -> Error {
    Error::new(ErrorKind::Closed, why)
}

impl Supervisor {
    /// Begins to remove all of `workers`, or none.
    pub fn dismiss(&self, workers: &[WorkerId]) -> Result<()> {
        let mut state = self.state();
        workers.iter().try_for_each(|&id| state.find(id).map(drop))?;
        workers.iter().for_each(|&id| state.keeper.dismiss(id));
        state.update_pools();
        let peers: Vec<_> = workers.iter().map(|id| state.children[id].peer.clone()).collect();
        drop(state);
        peers.iter().for_each(|peer| peer.stop(closed("the worker was removed")));
        if let Some(grace_end) = Instant::now().checked_add(self.plan.shutdown_grace) {
            let peers: Vec<_> = peers.iter().map(Arc::downgrade).collect();
            self.node.schedule(grace_end, move || {
                let why = closed("the worker was removed before the job had finished");
                peers.iter().filter_map(|peer| peer.upgrade()).for_each(|it| it.kill(why.clone()));
            });
        }
        Ok(())
    }

    /// Waits for `workers` to end. The error names those that have not.
    pub fn wait_until_gone(&self, workers: &[WorkerId], timeout: Duration) -> Result<()> {
        let is_gone = |state: &State, id: &WorkerId| !state.children.contains_key(id);
        self.wait_until(timeout, |state| workers.iter().all(|id| is_gone(state, id)));
        let state = self.state();
        let survivors: Vec<_> = workers.iter().filter(|id| !is_gone(&state, id)).collect();
        let Some(&&first) = survivors.first() else { return Ok(()) };
        let names = survivors.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ");
        let why = format!("not ended after {timeout:?}; the workers still running are {names}");
        Err(Error::new(ErrorKind::TimedOut, why).on_worker(first))
    }

    fn wait_until(&self, timeout: Duration, is_done: impl Fn(&State) -> bool) {
        let waited =
            self.changed.wait_timeout_while(self.state(), timeout, |state| !is_done(state));
        drop(waited.unwrap_or_else(PoisonError::into_inner));
    }

    pub fn shut_down(&self) -> Result<()> {
        let mut is_shut_down = lock(&self.is_shut_down);
        if std::mem::replace(&mut *is_shut_down, true) {
            return Ok(());
        }
        self.node.close();
        let began = Instant::now();
        let grace_left = || self.plan.shutdown_grace.saturating_sub(began.elapsed());
        // Until then, workers that die are still replaced.
        while !lock(&self.node.busy_pools).is_empty() && !grace_left().is_zero() {
            self.node.peers().iter().for_each(|peer| peer.pump_if_ready());
            std::thread::sleep(DRAIN_INTERVAL);
        }

        let mut state = self.state();
        state.is_closing = true;
        state.keeper.dismiss_all();
        state.update_pools();
        let (children, local) = (children_of(&state), state.local.clone());
        drop(state);
        // Pools of one worker are not among the supervisor's.
        let busy_pools = lock(&self.node.busy_pools).clone();
        busy_pools.into_iter().for_each(|(_, pool)| pool.close());
        self.abort.raise();
        for child in &children {
            if child.has_joined() {
                child.peer.stop(shut_down())
            } else {
                child.peer.kill(shut_down())
            }
        }
        drop(children);
        local.iter().for_each(|peer| peer.stop(shut_down()));
        self.wait_until(grace_left(), |state| state.children.is_empty() && state.local.is_none());

        let why = closed("the cluster shut down before the job had finished");
        if let Some(peer) = local {
            peer.kill(why.clone());
            peer.close(why.clone());
        }
        let stragglers = children_of(&self.state());
        stragglers.into_iter().for_each(|child| child.peer.kill(why.clone()));
        self.wait_until(KILL_TIMEOUT, |state| state.children.is_empty() && state.launches == 0);

        let survivors = children_of(&self.state());
        survivors.iter().for_each(|child| drop(child.peer.close(why.clone())));
        self.monitor.stop();
        self.node.stop_service();
        self.output.stop(grace_left().max(OUTPUT_TIMEOUT));
        self.state().subscribers.clear();
        let survivors: Vec<_> = survivors.iter().map(|child| child.peer.id).collect();
        self.wait_until_gone(&survivors, Duration::ZERO).map_err(|it| it.during("after SIGKILL"))
    }
}

fn children_of(state: &State) -> Vec<Arc<Child>> {
    state.children.values().cloned().collect()
}

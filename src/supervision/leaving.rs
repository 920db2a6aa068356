//! Ends workers: each finishes its queue, and is killed if that outlasts the grace.

use std::sync::Arc;
use std::sync::PoisonError;
use std::time::{Duration, Instant};

use ringleader_shm::lock;

use super::child::Child;
use super::supervisor::{State, Supervisor};
use crate::node::{News, Peer, shut_down};
use crate::protocol::Post;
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

/// Kills a worker whose grace has ended. `event` is what began the grace.
fn kill_late(peer: &Peer, event: &str, grace: Duration) {
    peer.pump();
    peer.kill(closed(&match peer.load() {
        0 => format!(
            "{event}, and the worker was killed because it had not exited within the grace of {grace:?}"
        ),
        _ => format!("{event} before the job had finished"),
    }));
}

impl Supervisor {
    /// Begins to remove all of `workers`, or none.
    pub fn dismiss(&self, workers: &[WorkerId]) -> Result<()> {
        let mut state = self.state();
        workers.iter().try_for_each(|&id| state.find(id).map(drop))?;
        workers.iter().for_each(|&id| state.keeper.dismiss(id));
        self.publish(&state, Vec::new());
        let peers = workers.iter().map(|id| state.children[id].peer.clone()).collect();
        drop(state);
        self.send_away(peers);
        Ok(())
    }

    /// Abolishes a pipeline's posts, and begins to remove their holders.
    pub fn abolish(&self, posts: &[Post]) {
        let mut state = self.state();
        // One that has been recycled is leaving already, and may stay for its references.
        let is_recycled =
            |it: &Child| it.has_joined() && state.keeper.post_of(it.peer.id).is_none();
        let holders = (state.children.values())
            .filter(|child| posts.contains(&child.peer.card.post) && !is_recycled(child))
            .map(|child| child.peer.clone())
            .collect();
        for post in posts {
            state.keeper.abolish(*post);
            state.roles.remove(post);
            state.site_of.remove(post);
            state.holders.remove(post);
        }
        self.publish(&state, Vec::new());
        drop(state);
        self.send_away(holders);
    }

    fn send_away(&self, peers: Vec<Arc<Peer>>) {
        peers.iter().for_each(|peer| peer.stop(closed("the worker was removed")));
        let grace = self.plan.settings.shutdown_grace;
        if let Some(grace_end) = Instant::now().checked_add(grace) {
            let peers: Vec<_> = peers.iter().map(Arc::downgrade).collect();
            self.node.schedule(grace_end, move || {
                let stragglers = peers.iter().filter_map(|peer| peer.upgrade());
                stragglers.for_each(|peer| kill_late(&peer, "the worker was removed", grace));
            });
        }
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

    /// Whether all that this process has submitted has ended.
    fn has_run_dry(&self) -> bool {
        let state = self.state();
        let (lodgers, children) = (state.lodgers.clone(), children_of(&state));
        drop(state);
        let busy_lodgers =
            lodgers.iter().filter_map(|it| it.upgrade()).filter(|it| !it.wind_down()).count();
        self.node.peers().iter().for_each(|peer| peer.pump_if_ready());
        let is_busy = |child: &Arc<Child>| child.has_joined() && child.peer.load() > 0;
        busy_lodgers == 0
            && lock(&self.node.busy_pools).is_empty()
            && !children.iter().any(is_busy)
            && self.node.own_peer().load() == 0
    }

    pub fn shut_down(&self) -> Result<()> {
        let mut is_shut_down = lock(&self.is_shut_down);
        if std::mem::replace(&mut *is_shut_down, true) {
            return Ok(());
        }
        self.node.close();
        let (began, grace) = (Instant::now(), self.plan.settings.shutdown_grace);
        let grace_left = || grace.saturating_sub(began.elapsed());
        // Until then, workers that die are still replaced, and all can be called by each other.
        while !self.has_run_dry() && !grace_left().is_zero() {
            std::thread::sleep(DRAIN_INTERVAL);
        }

        let mut state = self.state();
        state.is_closing = true;
        state.keeper.dismiss_all();
        self.publish(&state, vec![News::Closing]);
        let children = children_of(&state);
        drop(state);
        // Pools of one worker do not follow the news.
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
        self.node.stop_executor();
        self.wait_until(grace_left(), |state| {
            state.children.is_empty() && !state.has_local_executor
        });

        let is_lingering = self.state().has_local_executor;
        if is_lingering && self.node.own_peer().load() == 0 && !grace.is_zero() {
            let why = format!("it has not dropped its state within the grace of {grace:?}");
            self.node.warn(closed(&why).on_worker(WorkerId::LEADER));
        }
        let why = closed("the cluster shut down before the job had finished");
        let stragglers = children_of(&self.state());
        stragglers
            .into_iter()
            .for_each(|child| kill_late(&child.peer, "the cluster shut down", grace));
        self.wait_until(KILL_TIMEOUT, |state| state.children.is_empty() && state.launches == 0);

        let survivors = children_of(&self.state());
        survivors.iter().for_each(|child| drop(child.peer.close(why.clone())));
        self.monitor.stop();
        self.node.dissolve(&why);
        self.output.stop(grace_left().max(OUTPUT_TIMEOUT));
        let sites = self.state().sites.clone();
        self.close_all(&sites);
        self.state().subscribers.clear();
        let survivors: Vec<_> = survivors.iter().map(|child| child.peer.id).collect();
        self.wait_until_gone(&survivors, Duration::ZERO).map_err(|it| it.during("after SIGKILL"))
    }
}

fn children_of(state: &State) -> Vec<Arc<Child>> {
    state.children.values().cloned().collect()
}

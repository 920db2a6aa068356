//! Ends workers: each finishes its queue, and is killed if that outlasts the grace.

use std::sync::Arc;
use std::sync::PoisonError;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use ringleader_shm::lock;

use super::child::Child;
use super::state::{State, Supervisor};
use crate::base::{Error, ErrorKind, Result, WorkerId, shut_down};
use crate::connection::Connection;
use crate::protocol::WorkerSlot;
use crate::protocol::membership::MembershipEvent;
use crate::runtime::Node;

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
fn kill_late(node: &Node, worker: &Arc<Connection>, event: &str, grace: Duration) {
    node.drive(worker);
    node.kill(worker, closed(&match worker.load() {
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
        workers.iter().for_each(|&id| state.policy.dismiss(id));
        self.publish(&state, Vec::new());
        let children = workers.iter().map(|id| state.children[id].clone()).collect();
        drop(state);
        self.send_away(children);
        self.dismiss_needless_standbys();
        Ok(())
    }

    pub(super) fn dismiss_needless_standbys(&self) {
        let slots = self.needless_standbys(&self.state());
        if !slots.is_empty() {
            self.abolish(&slots);
        }
    }

    /// Abolishes a pipeline's slots, and begins to remove their holders.
    pub fn abolish(&self, slots: &[WorkerSlot]) {
        let mut state = self.state();
        // One that has been recycled is leaving already, and may stay for its references.
        let is_recycled =
            |it: &Child| it.has_joined() && state.policy.slot_of(it.connection.id).is_none();
        let holders = (state.children.values())
            .filter(|child| {
                slots.contains(&self.node.slot_of(&child.connection)) && !is_recycled(child)
            })
            .cloned()
            .collect();
        for slot in slots {
            state.policy.abolish(*slot);
            state.forget(*slot);
        }
        // A worker may have been added since these standbys were found needless.
        self.start_standbys(&mut state);
        self.publish(&state, Vec::new());
        drop(state);
        self.send_away(holders);
        self.dismiss_needless_standbys();
    }

    fn send_away(&self, children: Vec<Arc<Child>>) {
        let grace = self.plan.settings.shutdown_grace;
        for child in children {
            self.ask_to_exit(&child, closed("the worker was removed"));
            let worker = child.connection.clone();
            let kill = move |node: &Node| kill_late(node, &worker, "the worker was removed", grace);
            *lock(&child.grace) =
                Instant::now().checked_add(grace).map(|end| self.node.schedule(end, kill));
        }
    }

    fn ask_to_exit(&self, child: &Child, why: Error) {
        child.connection.lock().ask_to_exit(why);
        self.node.drive(&child.connection);
    }

    /// Waits for `workers` to end. The error names those that have not.
    pub fn wait_until_gone(&self, workers: &[WorkerId], timeout: Duration) -> Result<()> {
        let is_gone = |state: &State, id: &WorkerId| {
            !state.children.contains_key(id) && !state.unreaped.contains(id)
        };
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
        let starting: Vec<_> =
            self.state().children.iter().filter(|it| !it.1.has_joined()).map(|it| *it.0).collect();
        self.node.connections().iter().for_each(|it| self.node.drive_if_ready(it));
        !self.node.has_open_calls(|it| !starting.contains(&it.id))
    }

    /// `wind_down` is called again and again, and tells whether the pipelines have finished.
    pub fn shut_down(&self, wind_down: impl Fn() -> bool) -> Result<()> {
        let mut is_shut_down = lock(&self.is_shut_down);
        if std::mem::replace(&mut *is_shut_down, true) {
            return Ok(());
        }
        self.node.close();
        let (began, grace) = (Instant::now(), self.plan.settings.shutdown_grace);
        let grace_left = || grace.saturating_sub(began.elapsed());
        // Until then, workers that die are still replaced, and all can be called by each other.
        while !(wind_down() && self.has_run_dry() || grace_left().is_zero()) {
            std::thread::sleep(DRAIN_INTERVAL);
        }

        let mut state = self.state();
        state.is_closing = true;
        state.policy.dismiss_all();
        self.publish(&state, vec![MembershipEvent::Closing]);
        let children = children_of(&state);
        drop(state);
        self.abort.raise();
        for child in &children {
            if child.is_prepared() {
                self.ask_to_exit(child, shut_down());
            } else {
                self.node.kill(&child.connection, shut_down());
            }
        }
        drop(children);
        self.node.local.stop_executor();
        self.wait_until(grace_left(), |state| {
            state.children.is_empty() && !state.has_local_executor
        });

        let is_lingering = self.state().has_local_executor;
        if is_lingering && self.node.own_connection().load() == 0 && !grace.is_zero() {
            let why = format!("it has not dropped its state within the grace of {grace:?}");
            self.node.warn(closed(&why).on_worker(WorkerId::LEADER));
        }
        let why = closed("the cluster shut down before the job had finished");
        let stragglers = children_of(&self.state());
        stragglers.into_iter().for_each(|child| {
            kill_late(&self.node, &child.connection, "the cluster shut down", grace)
        });
        self.wait_until(KILL_TIMEOUT, |state| {
            state.children.is_empty() && state.unreaped.is_empty() && state.launches == 0
        });

        let survivors = children_of(&self.state());
        survivors
            .iter()
            .for_each(|child| drop(self.node.close_connection(&child.connection, why.clone())));
        // Each has a timer that ends this wait.
        while self.node.unsaved_jobs.load(Relaxed) > 0 {
            std::thread::sleep(DRAIN_INTERVAL);
        }
        self.exits.nudge();
        let monitor = lock(&self.monitor).take();
        if let Some(thread) = monitor.filter(|it| it.thread().id() != std::thread::current().id()) {
            let _ = thread.join();
        }
        self.node.dissolve(&why);
        self.output.stop(grace_left().max(OUTPUT_TIMEOUT));
        let sites = self.state().sites.clone();
        self.close_all(&sites);
        self.state().subscribers.clear();
        let survivors: Vec<_> = survivors.iter().map(|child| child.connection.id).collect();
        self.wait_until_gone(&survivors, Duration::ZERO).map_err(|it| it.during("after SIGKILL"))
    }
}

fn children_of(state: &State) -> Vec<Arc<Child>> {
    state.children.values().cloned().collect()
}

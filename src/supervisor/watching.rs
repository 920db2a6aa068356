//! The monitor thread. It notices the ends of workers, and does what the leader's node asks for.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::os::fd::AsFd;
use std::sync::{Arc, Condvar, Mutex};
use std::time::{Duration, Instant};

use ringleader_shm::lock;
use ringleader_shm::sys::{Flag, monotonic_nanos, spawn_thread};
use tracing::Dispatch;

use super::child::Child;
use super::host::Hook;
use super::output::{Destination, Relay};
use super::poller::Poller;
use super::restart_policy::RestartPolicy;
use super::state::{Membership, Plan, State, Supervisor, Watched};
use crate::base::event_queue::EventQueue;
use crate::base::{Error, ErrorKind, Result, WorkerId, cannot, heap};
use crate::connection::ExitReport;
use crate::protocol::membership::MembershipEvent;
use crate::protocol::{MemberInfo, WorkerSlot};
use crate::runtime::{Command, Identity, Node, Role, TraceEntry};
use crate::worker::Executor;

/// How long after the leader's executor has failed to start it is tried again.
const RETRY_PAUSE: Duration = Duration::from_millis(100);
/// While one CPU frees a worker's memory, its callers could wait for milliseconds behind the start of its
/// replacement. So they get this long first.
const CALLERS_TURN: Duration = Duration::from_micros(100);

/// For as long as that fails, so do the jobs that come. Only a peer's first job wakes the service
/// thread, so it is the timer that finds the later ones.
fn start_executor(node: &Arc<Node>) {
    if let Err(error) = Executor::start(node, 0, || {}) {
        node.connections().iter().for_each(|it| it.lock().fail_queued_jobs(&error));
        node.schedule(Instant::now() + RETRY_PAUSE, |node| start_executor(&node.to_arc())).detach();
    }
}

impl State {
    /// The worker of an actor that is alone is not replaced.
    fn end_slot_of_actor(&mut self, worker: WorkerId) {
        if self.roles.get(&WorkerSlot(worker)).is_some_and(|role| !role.is_stage) {
            self.policy.dismiss(worker);
        }
    }
}

impl Supervisor {
    /// Starts the threads, but no worker. It must be [shut down](Self::shut_down).
    pub fn start(plan: Plan, output: Destination, dispatch: Dispatch) -> Result<Arc<Self>> {
        let heap = heap::get()?;
        let identity = Identity {
            cluster: [0, 1].map(|half| RandomState::new().hash_one(half)),
            info: MemberInfo::of_leader(std::process::id(), heap.key()),
            artifacts: plan.artifacts.clone(),
            topology: plan.settings.topology.clone(),
        };
        let failed = |cause| cannot("set up the cluster", cause);
        let (exits, commands) =
            (Poller::new().map_err(failed)?, EventQueue::new().map_err(failed)?);
        exits.add(0, commands.flag.as_fd(), Watched::Commands).map_err(failed)?;
        let abort = Flag::new().map_err(failed)?;
        let output = Relay::start(output, dispatch).map_err(failed)?;
        let role = Role::Leader { commands: commands.clone(), reports: output.reports.clone() };
        let node = Node::new(heap, identity, plan.settings.config, role);
        let node = node.inspect_err(|_| output.stop(Duration::ZERO))?;
        plan.settings.watch(&node);
        let state = State {
            policy: RestartPolicy::new(plan.replaces_the_dead),
            children: BTreeMap::new(),
            unreaped: Default::default(),
            next_id: WorkerId::LEADER.get() + 1,
            launches: 0,
            starting: 0,
            is_closing: false,
            has_local_executor: false,
            roles: BTreeMap::new(),
            standby_slots: Default::default(),
            sites: Vec::new(),
            dealt: 0,
            site_of: BTreeMap::new(),
            holders: BTreeMap::new(),
            replays: BTreeMap::new(),
            next_replay: 0,
            subscribers: Vec::new(),
        };
        let supervisor = Arc::new_cyclic(|me| Self {
            node,
            plan,
            me: me.clone(),
            exits,
            commands,
            monitor: Mutex::default(),
            output,
            abort,
            state: Mutex::new(state),
            changed: Condvar::new(),
            is_shut_down: Mutex::new(false),
        });
        let watcher = supervisor.clone();
        let monitor = spawn_thread("rl-monitor", move || watcher.watch()).map_err(failed);
        let started = monitor.map(|thread| *lock(&supervisor.monitor) = Some(thread));
        if let Err(error) = started
            .and_then(|()| supervisor.node.start_service())
            .and_then(|()| supervisor.start_saving())
        {
            return supervisor.shut_down(|| true).and(Err(error));
        }
        Ok(supervisor)
    }

    fn watch(&self) {
        loop {
            let (ready, is_stopped) = self.exits.wait();
            for watched in ready {
                match watched {
                    Watched::Commands => self.run_commands(),
                    Watched::Hangup(child) => self.hung_up(&child),
                    Watched::Exit(child) => self.exited(&child),
                }
            }
            if is_stopped {
                return;
            }
        }
    }

    fn hung_up(&self, child: &Child) {
        let id = child.connection.id;
        let is_listed = self.state().children.contains_key(&id);
        if is_listed && let Some(end) = child.early_end() {
            self.state().unreaped.insert(id);
            let closed = child.close(&self.node, end);
            std::thread::sleep(CALLERS_TURN);
            self.ended(child, closed);
        }
    }

    fn exited(&self, child: &Child) {
        let (id, end) = (child.connection.id, child.reap());
        let handled = self.state().unreaped.remove(&id);
        match handled {
            true => self.changed.notify_all(),
            false => self.ended(child, child.close(&self.node, end)),
        }
        self.exits.remove(id.get(), child.exit_fd());
        self.exits.forget(Watched::hangup_token(id));
    }

    fn run_commands(&self) {
        self.commands.flag.lower();
        for command in self.commands.take() {
            let child = |id| self.state().children.get(&id).cloned().into_iter();
            match command {
                Command::Kill(id) => child(id).for_each(|it| it.kill()),
                Command::Replace(id) => self.retired(id),
                Command::Interrupted(id) => {
                    child(id).for_each(|it| self.hook(&it.site, Hook::Interrupted(id)))
                }
                Command::Unwatched(id) => child(id).for_each(|it| self.exited(&it)),
                Command::StartExecutor => start_executor(&self.node),
                Command::StartAlone(near, then) => self.start_alone(near, then),
            }
        }
    }

    fn retired(&self, worker: WorkerId) {
        let mut state = self.state();
        state.end_slot_of_actor(worker);
        let order = state.policy.retired(worker);
        self.publish(&state, Vec::new());
        self.fill(order, &mut state);
    }

    fn ended(&self, child: &Child, (exit_report, is_orderly): (ExitReport, bool)) {
        let id = child.connection.id;
        // Its last frames may have asked for a replacement.
        self.run_commands();
        let mut state = self.state();
        let was_leaving = state.policy.slot_of(id).is_none();
        let has_left = was_leaving && is_orderly;
        // A job's error would tell the cause, and whoever gives no grace expects the kill.
        let is_news =
            !exit_report.left_jobs_waiting && !self.plan.settings.shutdown_grace.is_zero();
        if was_leaving && !is_orderly && child.has_joined() && is_news {
            self.node.warn(exit_report.error.clone());
        }
        state.end_slot_of_actor(id);
        let order = state.policy.died(id, &exit_report, Instant::now());
        state.children.remove(&id);
        let slot = self.node.slot_of(&child.connection);
        if !state.policy.has(slot) {
            state.forget(slot);
        }
        let is_host_lost = exit_report.error.is_outcome_unknown();
        let left =
            Error::new(ErrorKind::Closed, "the worker has left").with_exit_of(&exit_report.error);
        let why = if has_left { left.on_worker(id) } else { exit_report.error.clone() };
        self.publish(&state, vec![MembershipEvent::Ended(id, why)]);
        if child.has_joined() {
            self.hook(&child.site, Hook::Removed(id));
            if let Some(trace) = self.node.trace.get().filter(|_| !has_left) {
                trace.push(TraceEntry::Death(
                    id,
                    exit_report.error.message().into(),
                    monotonic_nanos(),
                ));
            }
            state.announce(&match has_left {
                true => Membership::Left(id),
                false => Membership::Died(id, exit_report.error),
            });
        }
        if is_host_lost {
            // Its standbys are lost too, though that may not have been seen yet.
            self.launch(order, &mut state);
        } else {
            self.fill(order, &mut state);
        }
        drop(state);
        if order.is_none() {
            self.dismiss_needless_standbys();
        }
        self.changed.notify_all();
        self.output.ask_for_round();
    }
}

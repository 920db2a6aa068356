//! The workers of a graph: their assignments, their timeouts and their deaths.

use std::collections::BTreeSet;
use std::os::unix::process::ExitStatusExt;
use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};

use ringleader_shm::doorbell::Urgency;
use ringleader_shm::frame::{Header, Payload};
use ringleader_shm::sys::monotonic_nanos;
use rustix::process::Signal;

use super::deaths::Death;
use super::journal::Journal;
use super::recovery::Order;
use super::stage::assignment::Assignment;
use super::stage::frames::{Activity, command, mark, stage_header};
use super::stage::run_stage;
use crate::base::{Error, ErrorKind, Result, WorkerId, shut_down};
use crate::connection::{Connection, Refusal};
use crate::protocol::call::{Route, Stop};
use crate::protocol::completions::{CallId, Completions};
use crate::protocol::membership::SlotState;
use crate::protocol::{failure, flag};
use crate::runtime::Node;

/// How often a stage with a short timeout is looked at.
const SHORTEST_CHECK: Duration = Duration::from_millis(1);

pub(super) struct StageWorker {
    pub peer: Arc<Connection>,
    /// The work that has been told to stop, its timeout, and when its grace ends.
    stopping: Option<(CallId, Duration, Option<Instant>)>,
    /// When the leader last had a frame of it.
    pub heard: Instant,
    /// Its replay is over.
    pub has_begun: bool,
    /// It may have been left asleep until more envelopes come.
    pub is_batching: bool,
    /// It holds back too many envelopes.
    pub is_congested: bool,
    /// How many times a source has asked whether it may go on, and has had no answer.
    pub syncs: u32,
}

impl StageWorker {
    pub fn send(&self, node: &Node, header: Header, payload: &Payload) -> Result<()> {
        let sent = node.send_stream(&self.peer, &header, payload, Urgency::Prompt);
        sent.map(drop).map_err(|it| it.during("cannot send to a stage").on_worker(self.peer.id))
    }

    /// Sends a frame that is only a header, which cannot fail.
    pub fn tell(&self, node: &Node, command: u16, call: u64, task: u64) {
        let _ = self.send(node, stage_header(command, 0, call, task), &Payload::default());
    }

    pub fn send_order(&self, node: &Node, Order { number, job, .. }: &Order) -> Result<()> {
        let marks = if job.options.timeout.is_some() { mark::TIMED } else { 0 };
        self.send(
            node,
            stage_header(command::APPLY, marks, (*number).into(), job.task.id()),
            &job.payload,
        )
    }

    /// How it has ended. All its frames must have been read.
    pub fn death(&self, task: &'static str) -> Death {
        let error = self.peer.lock().end().unwrap_or_else(shut_down).on_worker(self.peer.id);
        let records = self.peer.running_jobs().into_iter().map(|it| CallId(it.call));
        let timeout_of = |call| self.stopping.filter(|it| it.0 == call).map(|it| it.1);
        let explain = |call| match timeout_of(call) {
            Some(timeout) => {
                Stop::Timeout(timeout).error_after_kill(&error).on_worker(self.peer.id)
            }
            None => error.clone(),
        };
        let activities: Vec<_> =
            records.filter_map(|call| Some((Activity::of(call)?, explain(call)))).collect();
        let signal = error.exit_status().and_then(|it| it.signal());
        let is_killed = [Signal::KILL, Signal::TERM].iter().any(|it| Some(it.as_raw()) == signal);
        let is_out_of_time = activities.iter().any(|it| it.1.kind() == ErrorKind::TimedOut);
        let is_from_outside = error.is_outcome_unknown() || is_killed && !is_out_of_time;
        Death { error: error.in_task(task), activities, is_from_outside }
    }

    /// How long it has been in the call that it is making.
    pub fn time_in_call(&self, now: Instant) -> Duration {
        let records = self.peer.running_jobs().into_iter();
        let running = records.filter(|it| CallId(it.call).is_item() && !it.is_paused);
        let time = running.map(|it| match it.started {
            0 => now.saturating_duration_since(self.heard),
            started => Duration::from_nanos(monotonic_nanos().saturating_sub(started)),
        });
        time.max().unwrap_or_default()
    }

    /// Has the records of a worker on another host brought up to date, in a while.
    pub fn refresh_records(&self, node: &Node, now: Instant) {
        if self.peer.is_remote() {
            node.change_calls(&self.peer, |calls| {
                _ = (!calls.awaits_status()).then(|| calls.refresh_status(now))
            });
        }
    }

    /// Stops its work if that is out of time, and returns when to look again. The timeouts are those
    /// of an item and of its next job.
    pub fn check_time(
        &mut self,
        node: &Node,
        task: &'static str,
        (of_item, of_job): (Option<Duration>, Option<(u32, Duration)>),
    ) -> Option<Instant> {
        let (now, shortest) =
            (Instant::now(), of_item.into_iter().chain(of_job.map(|it| it.1)).min()?);
        // What is known of a remote worker is as old as the look before this one.
        let interval = if self.peer.is_remote() { shortest / 4 } else { shortest };
        let next_call = now.checked_add(interval.max(SHORTEST_CHECK));
        self.refresh_records(node, now);
        let timed =
            self.peer.running_jobs().into_iter().filter(|it| !it.is_paused).find_map(|record| {
                let timeout = match Activity::of(CallId(record.call))? {
                    Activity::Job(number) => of_job.filter(|it| it.0 == number)?.1,
                    Activity::Item(_) | Activity::Replay(_) => of_item?,
                    Activity::Restore | Activity::Save => None?,
                };
                Some((CallId(record.call), record.started, timeout))
            });
        let Some((call, started, timeout)) = timed else { return next_call };
        let left =
            timeout.saturating_sub(Duration::from_nanos(monotonic_nanos().saturating_sub(started)));
        if !left.is_zero() {
            return now.checked_add(left).into_iter().chain(next_call).min();
        }
        if self.stopping.is_none_or(|it| it.0 != call) {
            self.stopping = Some((call, timeout, now.checked_add(node.config.cancel_grace)));
            self.peer.lock().cancel_item(call);
        }
        let grace_end = self.stopping?.2;
        if grace_end.is_some_and(|end| end <= now) {
            node.change_calls(&self.peer, |calls| {
                calls.kill_if_running(call, Stop::Timeout(timeout), task, now)
            });
        }
        grace_end.filter(|&end| end > now).into_iter().chain(next_call).min()
    }
}

pub(super) struct StageWorkers {
    /// For each instance, the worker that has its assignment.
    pub assigned: Vec<Option<StageWorker>>,
    /// Those that have left their stages to be recycled. They may live on, and take no envelope.
    pub retired: BTreeSet<WorkerId>,
    /// Where the ends of the assignments arrive.
    pub ends: Arc<Completions>,
    /// It is woken when a worker's frame needs attention.
    pub attendant: Waker,
}

impl StageWorkers {
    pub fn iter(&self) -> impl Iterator<Item = (usize, &StageWorker)> {
        self.assigned.iter().enumerate().filter_map(|(at, it)| Some((at, it.as_ref()?)))
    }

    /// The new holder of an instance's slot. It fails if that will stay empty.
    fn find_holder(
        &self,
        node: &Node,
        journal: &Journal,
        instance: usize,
    ) -> Result<Option<Arc<Connection>>> {
        match node.members(|it| it.state_of(journal.layout.instances[instance].slot)) {
            None if node.members(|it| it.is_closing) => Err(shut_down()),
            None => Err(Error::new(
                ErrorKind::Closed,
                "a worker of the stage is gone, and is not replaced",
            )),
            Some(SlotState::Failed(error)) => Err(error),
            Some(SlotState::Filled(holder)) if self.retired.contains(&holder) => Ok(None),
            Some(SlotState::Filled(holder)) => Ok(node.member(holder).filter(|it| it.is_alive())),
            Some(SlotState::Vacant) => Ok(None),
        }
    }

    /// Gives the instance to the holder of its slot, if there is one, with all that its predecessor
    /// has left. Returns that worker.
    pub fn assign(
        &mut self,
        node: &Node,
        journal: &mut Journal,
        instance: usize,
    ) -> Result<Option<&StageWorker>> {
        let Some(stage) = journal.layout.stage_of(instance) else { return Ok(None) };
        let holder = self
            .find_holder(node, journal, instance)
            .map_err(|it| it.in_task(stage.task.name()))?;
        let Some(peer) = holder else { return Ok(None) };
        let (recovery, outgoing) = (&journal.recoveries[instance], journal.outgoing(instance));
        let assignment = Assignment {
            task: stage.task.id(),
            build: outgoing
                .branches
                .iter()
                .any(|it| it.key.is_some())
                .then(crate::base::build::identity),
            incoming: journal.incoming(instance),
            outgoing,
            timeout: stage.timeout,
            checkpoint_every: stage.checkpoint_every,
            recycle_after: stage.recycling_limits.0,
            recycle_above: stage.recycling_limits.1,
            saves_failures: node.saves_failed_jobs(),
            skipped: if stage.is_resumable { recovery.yielded } else { 0 },
        };
        peer.lock().attend_stream(&self.attendant);
        let mut job = run_stage::job(assignment).encode()?.without_origin();
        let route = Route { flags: flag::STAGE | flag::UNWANTED, ..Route::default() };
        match node.submit(&peer, &mut job, &route, Some((&self.ends, 0))) {
            Ok(_) => {}
            Err(Refusal::Gone(_)) => return Ok(None),
            Err(Refusal::Failed(error)) => return Err(error),
        }
        peer.lock().prefault_stream();
        let worker = StageWorker {
            peer,
            stopping: None,
            heard: Instant::now(),
            has_begun: false,
            is_batching: false,
            is_congested: false,
            syncs: 0,
        };
        recovery.replay(|header, payload| worker.send(node, header, payload))?;
        if let Some(death) = &recovery.death {
            worker.send(
                node,
                stage_header(command::REPLAY, 0, 0, 0),
                &failure::encode_short(death),
            )?;
        }
        let arguments = stage.source_job.as_ref().map(|job| &job.payload);
        worker.send(
            node,
            stage_header(command::BEGIN, 0, 0, 0),
            arguments.unwrap_or(&Payload::default()),
        )?;
        recovery.orders.iter().try_for_each(|order| worker.send_order(node, order))?;
        journal.set_holder(instance, Some(worker.peer.id));
        Ok(Some(self.assigned[instance].insert(worker)))
    }

    /// Ends the assignments, and tells the tasks that are running to stop.
    pub fn dismiss(&self, node: &Node) {
        for (_, worker) in self.iter() {
            worker.tell(node, command::DISMISS, 0, 0);
            let mut locked = worker.peer.lock();
            locked.cancel_item(CallId::ANY_ITEM);
            locked.close_stream();
        }
    }
}

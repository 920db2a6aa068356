//! How a task waits: it can be cancelled, and its thread runs the jobs that the wait depends on.
//!
//! [`Admission`] says which jobs those are. But a task can also depend on a job in ways that nobody
//! here can see, through a file or a channel. So a deeper job that has been refused for long starts
//! anyway. So it is with the thread's futures: they are polled at once only if one of them is deeper.

mod deadlocks;

use std::cell::{Cell, RefCell};
use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};

use ringleader_shm::frame::{Frame, Payload};
use ringleader_shm::lock;
use ringleader_shm::sys::monotonic_nanos;
use smallvec::SmallVec;

use super::futures::has_future_at;
use super::job_source::JobSource;
use super::node::{Node, calling_peer, serve_caller};
use super::resuming::Level;
use super::running::{PROMISES, run_job};
use super::wait::Condition;
use crate::base::Result;
use crate::base::waiters::Place;
use crate::connection::{Connection, Taken};
use crate::protocol::admission::{Admission, Awaited};
use crate::protocol::flag;
use crate::protocol::probes::Edge;
use crate::task::current::{CurrentJob, cancelled_wait};

/// Probes are repeated after ever longer pauses, since a cycle may close later.
const FIRST_PROBE: Duration = Duration::from_micros(100);
const SLOWEST_PROBE: Duration = Duration::from_millis(250);
/// A wait that lasts this long also searches the shallower jobs for those of references.
const SLOW: Duration = Duration::from_millis(10);
/// Only after this long does a cycle start a reference's job, which may need the task beneath it.
/// Until then, another worker in the cycle may end it by starting a deeper job.
const STUCK: Duration = Duration::from_secs(1);
/// A deeper job that has been refused for this long starts anyway.
const OVERDUE: Duration = Duration::from_secs(2);
/// After this long, a wait for a channel or a reference looks for a deadlock.
const SUSPICIOUS: Duration = Duration::from_secs(3);

/// A waiting task that another job is running above.
struct Beneath {
    job: CurrentJob,
    caller: Arc<Connection>,
    awaited: Awaited,
    /// The job above it is unrelated, so its own time does not count.
    is_paused: bool,
}

thread_local! {
    static STACK: RefCell<Vec<Beneath>> = const { RefCell::new(Vec::new()) };
    /// The key of a task that has refused a job while it waited for a channel, and since
    /// when. Such a task often waits again and again.
    static REFUSING: Cell<Option<(u64, Instant)>> = const { Cell::new(None) };
}

enum Step<T> {
    Met(T),
    Cancelled,
    /// A job is in the frame.
    Job,
    /// Futures have been woken.
    Futures,
    /// A job has been refused, for the first time since one ran.
    Refused,
}

struct TaskWait<'a, T> {
    node: &'a Node,
    condition: &'a mut dyn Condition<Output = T>,
    job: CurrentJob,
    /// Its place among the node's waits.
    id: usize,
    admission: Admission,
    source: JobSource,
    frame: Frame,
    place: Place,
    began: Instant,
    is_slow: bool,
    is_stuck: bool,
    has_diagnosed: bool,
    /// Since when a job is refused, when the next probe is due, and the pause before it.
    refusal: Option<(Instant, Instant, Duration)>,
    is_refusing: bool,
}

impl Node {
    /// Waits for `condition`. `None` means that `deadline` has passed. In a task it fails if the job
    /// is cancelled, or the wait can never end.
    #[inline(always)]
    pub fn wait<C: Condition>(
        &self,
        condition: &mut C,
        deadline: Option<Instant>,
    ) -> Result<Option<C::Output>> {
        match self.current_job() {
            None => Ok(self.block_on(condition, deadline)),
            Some(job) => self.wait_in_task(condition, job, deadline),
        }
    }

    /// Waits with no deadline.
    #[inline]
    pub fn wait_for<C: Condition>(&self, mut condition: C) -> Result<C::Output> {
        self.wait(&mut condition, None).map(|it| it.expect("only a deadline ends a wait unmet"))
    }

    #[inline(never)]
    fn wait_in_task<T>(
        &self,
        condition: &mut dyn Condition<Output = T>,
        job: CurrentJob,
        deadline: Option<Instant>,
    ) -> Result<Option<T>> {
        if let Some(output) = condition.poll(self, None) {
            return Ok(Some(output));
        }
        let awaited = condition.awaited();
        if let Awaited::Answer = awaited {
            return self.block_on_until_cancelled(condition, deadline);
        }
        let mut wait = TaskWait::new(self, condition, job, awaited);
        wait.check_promises()?;
        loop {
            let until = deadline.into_iter().chain(wait.next_time()).min();
            match self.block_on(&mut wait, until) {
                Some(Step::Met(output)) => return Ok(Some(output)),
                Some(Step::Cancelled) => return Err(cancelled_wait()),
                Some(Step::Job) => wait.run_job_above(),
                Some(Step::Futures) => wait.resume_futures_above(),
                Some(Step::Refused) | None => wait.on_timer(Instant::now())?,
            }
            if deadline.is_some_and(|deadline| Instant::now() >= deadline) {
                return Ok(wait.condition.poll(self, None));
            }
        }
    }
}

impl<'a, T> TaskWait<'a, T> {
    fn new(
        node: &'a Node,
        condition: &'a mut dyn Condition<Output = T>,
        job: CurrentJob,
        awaited: Awaited,
    ) -> Self {
        let admission = Admission {
            own_id: node.id,
            floor: job.floor,
            admits_all: job.flags & CurrentJob::ADMITS_ALL != 0,
            is_for_actor: job.flags & flag::FOR_ACTOR != 0,
            takes_pinned: node.local.is_on_first_thread(job.level()),
            awaited,
            callees: <_>::default(),
            cycles: Vec::new(),
            promises: PROMISES.with_borrow(Clone::clone),
        };
        let edges =
            admission.awaited.results().iter().map(|&(id, owner)| (owner, Some(id))).collect();
        Self {
            node,
            condition,
            job,
            id: lock(&node.waits).begin(edges, admission.promises.clone()),
            admission,
            source: JobSource::default(),
            frame: Frame::default(),
            place: Place::default(),
            began: Instant::now(),
            is_slow: false,
            is_stuck: false,
            has_diagnosed: false,
            refusal: None,
            is_refusing: false,
        }
    }

    /// The calls that it waits for can move to other workers.
    fn follow_callees(&mut self) {
        let callees = self.condition.connections().iter().map(|it| it.id);
        if matches!(self.admission.awaited, Awaited::Calls)
            && !callees.clone().eq(self.admission.callees.iter().copied())
        {
            self.admission.callees = callees.clone().collect();
            lock(&self.node.waits)
                .set_edges(self.id, callees.map(|id| -> Edge { (id, None) }).collect());
        }
    }

    fn next_time(&self) -> Option<Instant> {
        let is_for_calls = matches!(self.admission.awaited, Awaited::Calls);
        let slow =
            (!self.is_slow && self.job.flags & flag::STAGE == 0).then_some(self.began + SLOW);
        let suspicious = (!self.has_diagnosed && !is_for_calls).then_some(self.began + SUSPICIOUS);
        [slow, suspicious, self.refusal.map(|it| it.1)].into_iter().flatten().min()
    }

    fn on_timer(&mut self, now: Instant) -> Result<()> {
        self.is_slow |= now >= self.began + SLOW;
        if !self.is_stuck && now >= self.began + STUCK {
            self.is_stuck = true;
            lock(&self.node.waits).forget_cycles(self.id);
        }
        if !self.is_refusing {
            self.refusal =
                self.refusal.map(|(since, ..)| (since, now + SLOWEST_PROBE, FIRST_PROBE));
        } else if self.refusal.is_none_or(|(_, due, _)| due <= now) {
            let (since, _, pause) =
                self.refusal.unwrap_or_else(|| (self.first_refusal(now), now, FIRST_PROBE));
            self.refusal = Some((since, now + pause, SLOWEST_PROBE.min(2 * pause)));
            let probes = lock(&self.node.waits).start_probe();
            self.node.send_probes(probes);
            if now - since >= OVERDUE && !self.admission.admits_all {
                self.admit_all();
            }
        }
        if !self.has_diagnosed && now >= self.began + SUSPICIOUS {
            self.has_diagnosed = true;
            self.diagnose()?;
        }
        Ok(())
    }

    fn first_refusal(&self, now: Instant) -> Instant {
        if !self.admission.awaited.is_open() {
            return now;
        }
        let job = self.job.key();
        let since = REFUSING.get().filter(|it| it.0 == job).map_or(now, |it| it.1);
        REFUSING.set(Some((job, since)));
        since
    }

    fn admit_all(&mut self) {
        self.admission.admits_all = true;
        if self.admission.awaited.is_open() {
            CurrentJob::admit_all_from_now();
        }
    }

    /// Runs and answers the job in the frame.
    fn run_job_above(&mut self) {
        let (node, caller, below) = (self.node, self.source.latest().clone(), self.job);
        self.condition.set_aside();
        if self.refusal.is_some_and(|it| it.0.elapsed() >= OVERDUE) {
            self.warn_of_admission();
        }
        let is_descendant = below.flags & flag::STAGE == 0 && self.is_descendant(&caller);
        let header = &mut self.frame.header;
        let is_awaited = header.flags & flag::KEPT != 0 && header.depth < below.floor;
        header.depth = header.depth.max(below.floor);
        let header_flags = header.flags;
        let slot = self.slot_above();
        // Others may want the value of a reference, so its job is not cancelled with the task.
        let is_tied = is_descendant && header_flags & flag::KEPT == 0 && !below.is_future();
        let first_slot = if is_tied { below.first_slot.into() } else { slot };

        let (frame, mut reply) = (&mut self.frame, Payload::default());
        set_aside(below, &self.admission, !is_descendant && !is_awaited, &mut || {
            let outer = serve_caller(Some(node.peer(caller.clone())));
            let outcome =
                run_job((node, &caller), [first_slot, slot], frame, &mut reply, &mut None);
            caller.answer_now(slot, &frame.header, outcome);
            serve_caller(outer);
        });

        lock(&node.waits).forget_cycles(self.id);
        self.admission.cycles.clear();
        (self.refusal, self.is_stuck, self.began) = (None, false, Instant::now());
    }

    /// Whether the job in the frame is, or descends from, an open call that the task has made.
    fn is_descendant(&self, caller: &Connection) -> bool {
        let (node, job) = (self.node, caller.call_from(self.frame.header.call));
        let own_calls: SmallVec<[_; 2]> =
            lock(&node.local.ancestry).lineage(job).filter(|it| it.caller() == node.id).collect();
        let task = node.route_from_here(0, None).parent(node.id);
        own_calls.iter().any(|call| {
            let parent_at = |callee: Arc<Connection>| {
                callee.lock().calls.get(call.call()).map(|it| it.route.parent(node.id))
            };
            node.member(call.callee()).and_then(parent_at) == Some(task)
        })
    }

    fn slot_above(&self) -> usize {
        self.job.level() + self.node.config.threads
    }

    fn resume_futures_above(&mut self) {
        self.condition.set_aside();
        let (below, level) = (self.job, Level { slot: self.slot_above(), depth: self.job.floor });
        self.node.resume_futures_at(level, |depth, poll| {
            set_aside(below, &self.admission, depth < below.floor, poll);
        });
    }
}

/// Whether the job with this [key](CurrentJob::key) waits lower on this thread's stack.
pub(crate) fn is_beneath(job: u64) -> bool {
    STACK.try_with(|stack| stack.borrow().iter().any(|it| it.job.key() == job)) == Ok(true)
}

/// Does something above the waiting task `below`, whose time does not count meanwhile if it `is_paused`.
fn set_aside(below: CurrentJob, admission: &Admission, is_paused: bool, run: &mut dyn FnMut()) {
    let Some(caller) = calling_peer().map(|it| it.connection.clone()) else { return run() };
    let awaited = admission.awaited.clone();
    STACK.with_borrow_mut(|it| it.push(Beneath { job: below, caller, awaited, is_paused }));
    let paused_at = is_paused.then(|| {
        for_each_charged(below, |caller, slot| caller.record_pause(slot));
        monotonic_nanos()
    });
    run();
    if let Some(pause) = paused_at.map(|at| monotonic_nanos() - at) {
        for_each_charged(below, |caller, slot| {
            caller.port().into_iter().for_each(|it| it.record_resume(slot, pause))
        });
    }
    let _beneath = STACK.with_borrow_mut(Vec::pop);
}

/// Visits the records of `top`, the last on the stack, and of the jobs that its time counts for.
fn for_each_charged(top: CurrentJob, visit: impl Fn(&Connection, usize)) {
    STACK.with_borrow(|stack| {
        let charged = stack
            .iter()
            .rev()
            .take_while(|it| it.job.node == top.node && (it.job.slot == top.slot || !it.is_paused));
        charged
            .filter(|it| it.job.flags & flag::STAGE == 0)
            .for_each(|it| visit(&it.caller, it.job.slot.into()));
    });
}

impl<T> Condition for TaskWait<'_, T> {
    type Output = Step<T>;

    fn connections(&self) -> &[Arc<Connection>] {
        self.condition.connections()
    }

    fn callers(&self) -> &[Arc<Connection>] {
        &self.source.callers
    }

    fn poll(&mut self, node: &Node, waker: Option<&Waker>) -> Option<Step<T>> {
        if let Some(output) = self.condition.poll(node, waker) {
            return Some(Step::Met(output));
        } else if waker.is_some() {
            lock(&node.local.job_waiters).register(&mut self.place, waker);
        }
        self.follow_callees();
        if self.source.refresh(node) {
            self.admission.cycles = lock(&node.waits).cycles_of(self.id).to_vec();
            self.admission.cycles.retain(|cycle| self.is_stuck || cycle.reference.is_none());
        }
        // A stage ends with its pipeline.
        if self.job.flags & flag::STAGE == 0 && node.local.cancel_flags.is_cancelled(&self.job) {
            return Some(Step::Cancelled);
        } else if usize::from(self.job.floor) > node.max_depth() {
            self.source.callers = <_>::default();
            return None;
        }
        let looks_at_all = self.is_slow || self.admission.needed_references().next().is_some();
        let only = (if looks_at_all { 0 } else { self.job.floor }, Some(&self.admission));
        let taken = self.source.take(node, only, self.slot_above(), &mut self.frame);
        let has_futures = self.admission.takes_pinned && node.local.wakeups.has_any();
        let admits_futures = || {
            self.admission.admits_all
                || self.job.flags & flag::STAGE != 0
                || has_future_at(self.job.floor)
        };
        self.is_refusing = taken == Taken::Refused || has_futures && !admits_futures();
        if taken == Taken::Nothing && !has_futures {
            REFUSING.set(REFUSING.get().filter(|it| it.0 != self.job.key()));
        }
        match taken {
            Taken::Job => Some(Step::Job),
            _ if has_futures && admits_futures() => Some(Step::Futures),
            _ => (self.is_refusing && self.refusal.is_none()).then_some(Step::Refused),
        }
    }

    fn has_changed(&self, node: &Node) -> bool {
        self.condition.has_changed(node) || self.source.has_changed(node)
    }

    fn shares_cpu(&self) -> bool {
        self.condition.shares_cpu()
    }

    fn wake_threshold(&self) -> u32 {
        self.condition.wake_threshold()
    }

    fn is_in_chain(&self) -> bool {
        self.condition.is_in_chain()
    }
}

impl<T> Drop for TaskWait<'_, T> {
    fn drop(&mut self) {
        lock(&self.node.waits).end(self.id);
        if self.place.is_taken() {
            lock(&self.node.local.job_waiters).leave(&mut self.place);
        }
    }
}

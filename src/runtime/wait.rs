//! How a thread waits for frames: it polls, then yields, then sleeps.

use std::sync::Arc;
use std::task::{Wake, Waker};
use std::thread::Thread;
use std::time::{Duration, Instant};

use ringleader_shm::doorbell::Sleepers;
use ringleader_shm::link::Lane;
use ringleader_shm::wait::{SpinWait, WaitPolicy};
use smallvec::SmallVec;

use super::node::Node;
use crate::base::Result;
use crate::connection::{Connection, Watch};
use crate::protocol::admission::Awaited;
use crate::task::current::check_cancellation;

/// The longest that a finished job can go unnoticed by a thread that waits for a batch.
const BATCH_TIMEOUT: Duration = Duration::from_millis(1);
const CANCELLATION_CHECK: Duration = Duration::from_millis(20);

/// Something to wait for, which frames from some peers bring about.
pub(crate) trait Condition {
    type Output;

    /// Those whose control lanes matter. If they change, the registered waker must be woken.
    fn connections(&self) -> &[Arc<Connection>];

    /// Reads their frames and checks. Until it is met, another thread that brings it about must wake
    /// `waker`.
    fn poll(&mut self, node: &Node, waker: Option<&Waker>) -> Option<Self::Output>;

    /// Whether anything has happened since the last poll. It takes no lock.
    fn has_changed(&self, node: &Node) -> bool;

    /// How many replies each peer may send before a sleeping waiter is woken.
    fn wake_threshold(&self) -> u32 {
        0
    }

    /// Whether those peers wait for others in turn, as the stages of a graph do.
    fn is_in_chain(&self) -> bool {
        false
    }

    /// Whether the very next frame is likely to meet it.
    fn is_next(&self) -> bool {
        true
    }

    /// Whether a peer that could meet it needs this CPU to do so.
    #[inline]
    fn shares_cpu(&self) -> bool {
        self.connections().iter().any(|it| it.shares_cpu())
    }

    /// Like [`Self::connections`], for the jobs lanes.
    #[inline]
    fn callers(&self) -> &[Arc<Connection>] {
        &[]
    }

    fn is_idle_executor(&self) -> bool {
        false
    }

    /// For a task's wait, this decides which jobs may start meanwhile.
    fn awaited(&self) -> Awaited {
        Awaited::Calls
    }

    /// It will not be polled for a while.
    fn set_aside(&mut self) {}
}

impl Node {
    /// Waits for `condition`, until `deadline` if there is one. Unlike [`Self::wait`] it runs no job
    /// meanwhile, and cannot be cancelled.
    #[inline(always)]
    pub fn block_on<C: Condition + ?Sized>(
        &self,
        condition: &mut C,
        deadline: Option<Instant>,
    ) -> Option<C::Output> {
        if let Some(output) = condition.poll(self, None) {
            return Some(output);
        }
        let is_relayed = condition.is_in_chain() || is_remote(condition);
        let mut spin = SpinWait::new(self.config.wait_policy).relayed(is_relayed);
        let may_sleep = self.config.wait_policy != WaitPolicy::Spin;
        // While a batch is made, the workers have more use for this CPU than we do.
        if let threshold @ 1.. = if may_sleep { condition.wake_threshold() } else { 0 } {
            // Stages soon give it back, so a yield will do. A pool's worker would keep it for long.
            let (may_yield, end) = (condition.is_in_chain(), Instant::now() + BATCH_TIMEOUT);
            let end = deadline.map_or(end, |it| it.min(end));
            let has_work = may_yield
                && spin.yield_until(|| condition.has_changed(self) || Instant::now() >= end);
            let output = has_work.then(|| condition.poll(self, None)).flatten();
            let output = output.or_else(|| self.sleep(condition, &mut spin, threshold, Some(end)));
            if output.is_some() {
                if may_yield {
                    spin.finish();
                }
                return output;
            }
        }
        let output = loop {
            let shares_cpu = condition.shares_cpu();
            if spin.watch(shares_cpu, || condition.has_changed(self))
                && let Some(output) = condition.poll(self, None)
            {
                break Some(output);
            }
            if deadline.is_some_and(|deadline| Instant::now() >= deadline) {
                break condition.poll(self, None);
            }
            if !spin.stay_awake(shares_cpu)
                && let Some(output) = self.sleep(condition, &mut spin, 0, deadline)
            {
                break Some(output);
            }
        };
        spin.finish();
        output
    }

    /// For a wait that is short unless a peer is stopped. A cancelled task can still clean up with it.
    pub(super) fn block_on_until_cancelled<C: Condition + ?Sized>(
        &self,
        condition: &mut C,
        deadline: Option<Instant>,
    ) -> Result<Option<C::Output>> {
        loop {
            let check = Instant::now() + CANCELLATION_CHECK;
            let output = self.block_on(condition, Some(deadline.map_or(check, |it| it.min(check))));
            if output.is_some() || deadline.is_some_and(|it| it <= check) {
                return Ok(output);
            }
            check_cancellation()?;
        }
    }

    #[cold]
    fn sleep<C: Condition + ?Sized>(
        &self,
        condition: &mut C,
        spin: &mut SpinWait,
        threshold: u32,
        end: Option<Instant>,
    ) -> Option<C::Output> {
        let timeout = end.map(|end| end.saturating_duration_since(Instant::now()));
        let is_idle_executor = condition.is_idle_executor();
        let Some(parker) = self.parkers.borrow(is_idle_executor) else {
            return self.park(condition, timeout);
        };
        let keep = |list: &[Arc<Connection>]| list.iter().cloned().collect::<SmallVec<[_; 4]>>();
        let (callees, callers) = (keep(condition.connections()), keep(condition.callers()));
        let replies = sleepers(&callees, Lane::Control).map(|it| (it, threshold));
        // A connection that gets its link after this rings every bell.
        let ticket = parker.set(replies.chain(sleepers(&callers, Lane::Jobs).map(|it| (it, 0))));

        let early = condition.poll(self, Some(&Waker::from(parker.clone())));
        if early.is_none()
            && are_same(&callees, condition.connections())
            && are_same(&callers, condition.callers())
        {
            spin.woke_after(parker.sleep(ticket, timeout));
        }

        parker.clear(sleepers(&callees, Lane::Control).chain(sleepers(&callers, Lane::Jobs)));
        // We may have absorbed the ring for a frame that another sleeper waits for.
        callees.iter().for_each(|it| self.drive_if_ready(it));
        if self.config.threads > 1 {
            callers
                .iter()
                .filter(|it| it.is_ready(Lane::Jobs))
                .for_each(|it| it.lock().queue_jobs());
        }
        self.parkers.give_back(is_idle_executor, parker);
        early.or_else(|| condition.poll(self, None))
    }

    /// With every bell taken, a thread leaves the rings to the service thread, as async tasks do.
    fn park<C: Condition + ?Sized>(
        &self,
        condition: &mut C,
        timeout: Option<Duration>,
    ) -> Option<C::Output> {
        struct Unpark(Thread);
        impl Wake for Unpark {
            fn wake(self: Arc<Self>) {
                self.0.unpark();
            }
        }
        let waker = Waker::from(Arc::new(Unpark(std::thread::current())));
        let mut watches = Vec::new();
        self.poll_watched(condition, &mut watches, &waker).or_else(|| {
            // The service thread does not watch for jobs.
            let longest =
                if condition.callers().is_empty() { Duration::MAX } else { BATCH_TIMEOUT };
            std::thread::park_timeout(timeout.map_or(longest, |it| it.min(longest)));
            condition.poll(self, None)
        })
    }

    /// Polls with the service thread watching the condition's connections.
    pub(super) fn poll_watched<C: Condition + ?Sized>(
        &self,
        condition: &mut C,
        watches: &mut Vec<Watch>,
        waker: &Waker,
    ) -> Option<C::Output> {
        loop {
            let output = condition.poll(self, Some(waker));
            if output.is_some() || !Watch::cover(watches, condition.connections()) {
                return output;
            }
        }
    }
}

pub(super) fn is_remote(condition: &(impl Condition + ?Sized)) -> bool {
    condition.connections().iter().chain(condition.callers()).any(|it| it.is_remote())
}

fn sleepers(connections: &[Arc<Connection>], lane: Lane) -> impl Iterator<Item = &Sleepers> {
    connections.iter().filter_map(move |it| Some(it.port()?.sleepers(lane)))
}

fn are_same(before: &[Arc<Connection>], after: &[Arc<Connection>]) -> bool {
    before.iter().map(Arc::as_ptr).eq(after.iter().map(Arc::as_ptr))
}

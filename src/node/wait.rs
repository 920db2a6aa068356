//! The one function through which threads wait for frames.

use std::sync::{Arc, Mutex};
use std::task::{Wake, Waker};
use std::thread::Thread;
use std::time::{Duration, Instant};

use ringleader_shm::doorbell::{Bell, Bells, Sleepers};
use ringleader_shm::link::Lane;
use ringleader_shm::wait::{Vigil, WaitPolicy};
use ringleader_shm::{Alarm, lock};

use smallvec::SmallVec;

use super::{Node, Peer, Watch};
use crate::protocol::ObjectId;

/// The longest that a finished job can go unnoticed by a thread that waits for a batch.
const BATCH_TIMEOUT: Duration = Duration::from_millis(1);

/// Something to wait for, which frames from some peers bring about.
pub(crate) trait Condition {
    type Output;

    /// The peers whose express frames matter. If they change, the registered waker must be woken.
    fn peers(&self) -> &[Arc<Peer>];

    /// Reads the peers' frames and checks. Until it is met, another thread that brings it about
    /// must wake `waker`.
    fn poll(&mut self, waker: Option<&Waker>) -> Option<Self::Output>;

    /// Whether anything has happened since the last poll. It takes no lock.
    fn is_stirred(&self) -> bool;

    /// How many replies each peer may send before a sleeping waiter is woken.
    fn patience(&self) -> u32 {
        0
    }

    /// Whether the very next frame is likely to meet it.
    fn is_next(&self) -> bool {
        true
    }

    /// Whether a peer that could meet it needs this CPU to do so.
    #[inline]
    fn is_crowded(&self) -> bool {
        self.peers().iter().any(|peer| peer.shares_cpu())
    }

    /// Like [`Self::peers`], for jobs.
    #[inline]
    fn callers(&self) -> &[Arc<Peer>] {
        &[]
    }

    fn is_idle_executor(&self) -> bool {
        false
    }

    /// The reference of this process whose job would meet it.
    fn awaited_job(&self) -> Option<ObjectId> {
        None
    }

    /// Whether it is met so soon, whatever any task does, that a task should start no job meanwhile.
    fn is_brief(&self) -> bool {
        false
    }

    /// It will not be polled for a while.
    fn set_aside(&mut self) {}
}

#[deny(clippy::missing_trait_methods)]
impl<C: Condition + ?Sized> Condition for &mut C {
    type Output = C::Output;

    fn peers(&self) -> &[Arc<Peer>] {
        (**self).peers()
    }

    fn poll(&mut self, waker: Option<&Waker>) -> Option<C::Output> {
        (**self).poll(waker)
    }

    fn is_stirred(&self) -> bool {
        (**self).is_stirred()
    }

    fn patience(&self) -> u32 {
        (**self).patience()
    }

    fn is_next(&self) -> bool {
        (**self).is_next()
    }

    fn is_crowded(&self) -> bool {
        (**self).is_crowded()
    }

    fn callers(&self) -> &[Arc<Peer>] {
        (**self).callers()
    }

    fn is_idle_executor(&self) -> bool {
        (**self).is_idle_executor()
    }

    fn awaited_job(&self) -> Option<ObjectId> {
        (**self).awaited_job()
    }

    fn is_brief(&self) -> bool {
        (**self).is_brief()
    }

    fn set_aside(&mut self) {
        (**self).set_aside();
    }
}

impl Node {
    /// Waits for `condition`, until `deadline` if there is one. In a task it runs deeper jobs.
    #[inline(always)]
    pub fn wait<C: Condition>(
        &self,
        mut condition: C,
        deadline: Option<Instant>,
    ) -> Option<C::Output> {
        match self.level() {
            None => self.wait_alone(condition, deadline),
            Some(level) => self.wait_helping(&mut condition, level, deadline),
        }
    }

    /// Like [`Self::wait`], but runs no job.
    #[inline(always)]
    pub fn wait_alone<C: Condition>(
        &self,
        mut condition: C,
        deadline: Option<Instant>,
    ) -> Option<C::Output> {
        if let Some(output) = condition.poll(None) {
            return Some(output);
        }
        let mut vigil = Vigil::new(self.rules.wait_policy).distant(is_distant(&condition));
        let may_sleep = self.rules.wait_policy != WaitPolicy::Spin;
        // While a batch is made, the workers have more use for this CPU than we do.
        if may_sleep && condition.patience() > 0 {
            let end = Instant::now() + BATCH_TIMEOUT;
            let (patience, end) = (condition.patience(), deadline.map_or(end, |it| it.min(end)));
            if let Some(output) = self.sleep(&mut condition, &mut vigil, patience, Some(end)) {
                return Some(output);
            }
        }
        let output = loop {
            let crowded = condition.is_crowded();
            if vigil.watch(crowded, || condition.is_stirred())
                && let Some(output) = condition.poll(None)
            {
                break Some(output);
            }
            if deadline.is_some_and(|deadline| Instant::now() >= deadline) {
                break condition.poll(None);
            }
            if !vigil.stay_awake(crowded)
                && let Some(output) = self.sleep(&mut condition, &mut vigil, 0, deadline)
            {
                break Some(output);
            }
        };
        vigil.finish();
        output
    }

    /// Waits with no deadline.
    #[inline]
    pub fn wait_for<C: Condition>(&self, condition: C) -> C::Output {
        self.wait(condition, None).expect("only a deadline ends a wait unmet")
    }

    #[cold]
    fn sleep<C: Condition>(
        &self,
        condition: &mut C,
        vigil: &mut Vigil,
        patience: u32,
        end: Option<Instant>,
    ) -> Option<C::Output> {
        let timeout = end.map(|end| end.saturating_duration_since(Instant::now()));
        let alarms = &self.alarms.0[usize::from(condition.is_idle_executor())];
        let Some(alarm) = lock(alarms).pop() else { return park(condition, timeout) };
        let keep = |peers: &[Arc<Peer>]| peers.iter().cloned().collect::<SmallVec<[_; 4]>>();
        let (peers, callers) = (keep(condition.peers()), keep(condition.callers()));
        let replies = sleepers(&peers, Lane::Express).map(|it| (it, patience));
        // A peer that gets its link after this rings every bell.
        let ticket = alarm.set(replies.chain(sleepers(&callers, Lane::Jobs).map(|it| (it, 0))));

        let early = condition.poll(Some(&Waker::from(alarm.clone())));
        if early.is_none()
            && same_peers(&peers, condition.peers())
            && same_peers(&callers, condition.callers())
        {
            vigil.woke_after(alarm.sleep(ticket, timeout));
        }

        alarm.clear(sleepers(&peers, Lane::Express).chain(sleepers(&callers, Lane::Jobs)));
        // We may have absorbed the ring for a frame that another sleeper waits for.
        peers.iter().for_each(|peer| peer.pump_if_ready());
        if self.rules.threads > 1 {
            callers
                .iter()
                .filter(|it| it.is_ready(Lane::Jobs))
                .for_each(|it| it.lock().queue_jobs());
        }
        lock(alarms).push(alarm);
        early.or_else(|| condition.poll(None))
    }
}

pub(super) fn is_distant(condition: &impl Condition) -> bool {
    condition.peers().iter().chain(condition.callers()).any(|peer| peer.is_distant())
}

fn sleepers(peers: &[Arc<Peer>], lane: Lane) -> impl Iterator<Item = &Sleepers> {
    peers.iter().filter_map(move |peer| Some(peer.port.get()?.sleepers(lane)))
}

fn same_peers(before: &[Arc<Peer>], after: &[Arc<Peer>]) -> bool {
    before.iter().map(Arc::as_ptr).eq(after.iter().map(Arc::as_ptr))
}

/// With every bell taken, a thread leaves the rings to the service thread, as async tasks do.
fn park<C: Condition>(condition: &mut C, timeout: Option<Duration>) -> Option<C::Output> {
    struct Unpark(Thread);
    impl Wake for Unpark {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }
    let waker = Waker::from(Arc::new(Unpark(std::thread::current())));
    let mut watches = Vec::new();
    poll_watched(condition, &mut watches, &waker).or_else(|| {
        // The service thread does not watch for jobs.
        let longest = if condition.callers().is_empty() { Duration::MAX } else { BATCH_TIMEOUT };
        std::thread::park_timeout(timeout.map_or(longest, |it| it.min(longest)));
        condition.poll(None)
    })
}

/// Polls with the service thread watching the condition's peers.
pub(super) fn poll_watched<C: Condition>(
    condition: &mut C,
    watches: &mut Vec<Watch>,
    waker: &Waker,
) -> Option<C::Output> {
    loop {
        if let Some(output) = condition.poll(Some(waker)) {
            return Some(output);
        }
        if Watch::covers(watches, condition.peers()) {
            return None;
        }
        *watches = condition.peers().iter().map(Watch::new).collect();
    }
}

/// The bells that no thread has borrowed. The second list is for the one idle thread that waits for
/// jobs, because the service thread cannot stand in for it.
pub(super) struct Alarms([Mutex<Vec<Arc<Alarm>>>; 2]);

impl Alarms {
    pub(super) fn new(bells: &Bells) -> Self {
        let alarm = |bell| Arc::new(Alarm::new(bells.clone(), bell));
        let mut express: Vec<_> = Bell::lendable().rev().map(alarm).collect();
        let jobs = express.drain(..1).collect();
        Self([express, jobs].map(Mutex::new))
    }
}

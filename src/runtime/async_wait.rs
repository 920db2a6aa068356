//! The twin of [`Node::wait`] for async tasks.

use std::cell::Cell;
use std::task::{Context, Poll};

use ringleader_shm::OptionalBox;
use ringleader_shm::wait::{SpinWait, WaitPolicy};

use super::node::Node;
use super::stepping_aside::{WakeOnDrop, step_aside};
use super::wait::{Condition, is_remote};
use crate::connection::Watch;

/// A call far back in the queue is mostly answered within so many polls, and reading the clock
/// costs more than one.
const UNTIMED_POLLS: u8 = 3;

impl Node {
    /// [`Self::wait_for`] for async code.
    pub async fn wait_async<C: Condition>(&self, mut condition: C) -> C::Output {
        let mut waiting = AsyncWait::default();
        std::future::poll_fn(|context| match waiting.steps_aside(self, context) {
            // This may be its only poll. A map keeps its wait, and a receiver looks before it waits.
            true => condition.poll(self, None).map_or(Poll::Pending, Poll::Ready),
            false => waiting.poll_now(self, &mut condition, context),
        })
        .await
    }
}

/// One wait of an async task. While staying awake pays, the task asks its runtime to poll it again;
/// after that the service thread wakes it.
#[derive(Default)]
pub(crate) struct AsyncWait {
    spin: Option<SpinWait>,
    watches: OptionalBox<Vec<Watch>>,
    stepped_aside: Option<SteppedAside>,
    /// Those that have stepped aside after it, if it was the first.
    followers: OptionalBox<WakeOnDrop>,
    untimed_polls: u8,
}

thread_local! {
    static WAITS_BEGUN: Cell<u16> = const { Cell::new(0) };
    /// Whether other waits began while the latest one stepped aside. It is set meanwhile, so that those do
    /// not keep the thread.
    static HAS_COMPANY: Cell<bool> = const { Cell::new(false) };
}

/// How many waits this thread had begun when one stepped aside.
struct SteppedAside(u16);

impl Drop for SteppedAside {
    /// Otherwise, of waits that are dropped after one poll, none would ever look again.
    fn drop(&mut self) {
        HAS_COMPANY.set(false);
    }
}

impl AsyncWait {
    /// A future that polls for its reply straight away keeps the others on its thread from making
    /// their calls. So it first lets them run, if that has paid lately, and now and then to see.
    #[inline]
    pub fn steps_aside(&mut self, node: &Node, context: &Context<'_>) -> bool {
        if let Some(begun) = self.stepped_aside.take().map(|it| it.0) {
            HAS_COMPANY.set(WAITS_BEGUN.get() != begun);
            self.followers.clear();
        } else if self.spin.is_none() {
            let begun = WAITS_BEGUN.get().wrapping_add(1);
            WAITS_BEGUN.set(begun);
            if HAS_COMPANY.get() || begun.is_multiple_of(256) {
                HAS_COMPANY.set(true);
                self.stepped_aside = Some(SteppedAside(begun));
                self.followers = step_aside(node, context.waker()).into();
            }
        }
        self.stepped_aside.is_some()
    }

    /// Whether it has not looked yet.
    #[inline]
    pub fn is_new(&self) -> bool {
        self.spin.is_none()
    }

    /// Ends a wait that has been met.
    #[inline]
    pub fn finish(&mut self) {
        self.spin.take().unwrap_or(SpinWait::new(WaitPolicy::Adaptive)).finish();
        *self = Self::default();
    }

    pub fn poll<C: Condition>(
        &mut self,
        node: &Node,
        condition: &mut C,
        context: &Context<'_>,
    ) -> Poll<C::Output> {
        if self.steps_aside(node, context) {
            Poll::Pending
        } else {
            self.poll_now(node, condition, context)
        }
    }

    /// The rest of [`Self::poll`], for a wait that does not [step aside](Self::steps_aside).
    pub fn poll_now<C: Condition>(
        &mut self,
        node: &Node,
        condition: &mut C,
        context: &Context<'_>,
    ) -> Poll<C::Output> {
        let spin = self.spin.get_or_insert_with(|| {
            SpinWait::bounded(node.config.wait_policy).relayed(is_remote(condition))
        });
        let mut output = condition.poll(node, None);
        if output.is_none() && self.watches.as_ref().is_none_or(|it| it.is_empty()) {
            // Other tasks have more use for this thread than a call far back in the queue does.
            let is_next = condition.is_next();
            if !is_next && self.untimed_polls < UNTIMED_POLLS {
                self.untimed_polls += 1;
                context.waker().wake_by_ref();
                return Poll::Pending;
            }
            let shares_cpu = condition.shares_cpu();
            if is_next && spin.watch(shares_cpu, || condition.has_changed(node)) {
                output = condition.poll(node, None);
            }
            let may_go_on = if is_next { SpinWait::stay_awake } else { SpinWait::is_young };
            if output.is_none() && may_go_on(spin, shares_cpu) {
                context.waker().wake_by_ref();
                return Poll::Pending;
            }
        }
        match output.or_else(|| {
            node.poll_watched(condition, self.watches.get_or_insert_default(), context.waker())
        }) {
            None => Poll::Pending,
            Some(output) => {
                self.finish();
                Poll::Ready(output)
            }
        }
    }
}

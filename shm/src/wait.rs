//! Decides how long a thread stays awake before it sleeps.
//!
//! Every fixed policy fails somewhere, so the adaptive one follows four rules:
//!
//! - Stay awake for longer than waking a sleeper takes. Otherwise two peers fall asleep in turn.
//! - Do not poll for a peer that last ran on this CPU. It cannot answer until we give way.
//! - Yield between polls, so that three busy processes share two cores; but stop yielding for a
//!   while when a yield gives away a whole time slice to unrelated work.
//! - After two long waits in a row, sleep at once, until a wait turns out short again.

use std::cell::Cell;
use std::time::{Duration, Instant};

/// How long a thread stays awake for one wait.
const AWAKE: Duration = Duration::from_micros(50);
/// A wait is long when staying awake would not have ended it, even allowing for two wake-ups.
const LONG_WAIT: Duration = Duration::from_micros(150);
/// A yield that takes this long went to something other than a peer's short job.
const COSTLY_YIELD: Duration = Duration::from_micros(500);
const SHORTEST_BAN: Duration = Duration::from_millis(2);
const LONGEST_BAN: Duration = Duration::from_secs(1);
/// Polls between looks at the clock: one or two microseconds.
const POLLS: u32 = 64;

/// How a thread waits for another process.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum WaitPolicy {
    /// Spins, yields or sleeps, whichever has paid off lately.
    #[default]
    Adaptive,
    /// Never sleeps. Use it only when every waiting thread has a core to itself.
    Spin,
    /// Sleeps at once. It uses the least CPU, and each call pays for two wake-ups.
    Sleep,
}

/// What a thread has learnt from its recent waits.
struct Habit {
    long_waits: Cell<u8>,
    /// When the latest ban on yielding ends, and how long it was.
    yield_ban: Cell<Option<(Instant, Duration)>>,
}

thread_local! {
    static HABIT: Habit = const { Habit { long_waits: Cell::new(0), yield_ban: Cell::new(None) } };
}

/// The waking part of one wait.
#[derive(Debug)]
pub struct Vigil {
    policy: WaitPolicy,
    /// Unset while the wait is short enough to need no clock.
    since: Option<Instant>,
}

impl Vigil {
    /// Begins a wait.
    #[inline]
    pub fn new(policy: WaitPolicy) -> Self {
        Self { policy, since: None }
    }

    /// Polls for a microsecond or two, or until `stirred` is true, which it returns.
    /// `crowded` says that the peer shares this CPU.
    #[inline]
    pub fn watch(&self, crowded: bool, stirred: impl Fn() -> bool) -> bool {
        if self.policy == WaitPolicy::Spin || !(crowded || self.prefers_sleep()) {
            for _ in 0..POLLS {
                if stirred() {
                    return true;
                }
                std::hint::spin_loop();
            }
        }
        stirred()
    }

    #[inline]
    fn prefers_sleep(&self) -> bool {
        self.policy == WaitPolicy::Sleep || HABIT.with(|habit| habit.long_waits.get() >= 2)
    }

    /// Like [`Self::stay_awake`], for a waiter that has other work to give the thread to.
    pub fn is_young(&mut self, crowded: bool) -> bool {
        if crowded {
            return self.stay_awake(crowded);
        }
        let now = Instant::now();
        now - *self.since.get_or_insert(now) <= AWAKE && !self.prefers_sleep()
    }

    /// Gives way to other threads where that helps. Returns false when it is time to sleep.
    #[cold]
    pub fn stay_awake(&mut self, crowded: bool) -> bool {
        if self.policy == WaitPolicy::Spin {
            return true;
        }
        let now = Instant::now();
        if now - *self.since.get_or_insert(now) > AWAKE || self.prefers_sleep() {
            return false;
        }
        let ban = HABIT.with(|habit| habit.yield_ban.get());
        if ban.is_some_and(|(until, _)| now < until) {
            return !crowded;
        }
        std::thread::yield_now();
        let after = Instant::now();
        if after - now > COSTLY_YIELD {
            // Soon after the last ban means that the competition is still there.
            let repeated = ban.filter(|&(until, length)| now < until + length.max(after - now));
            let length = repeated.map_or(SHORTEST_BAN, |(_, length)| LONGEST_BAN.min(length * 8));
            HABIT.with(|habit| habit.yield_ban.set(Some((after + length, length))));
        }
        true
    }

    /// Ends the wait and learns from its length.
    #[inline]
    pub fn finish(&mut self) {
        let long = self.since.take().is_some_and(|since| since.elapsed() > LONG_WAIT);
        HABIT.with(|habit| {
            habit.long_waits.set(if long { habit.long_waits.get().saturating_add(1) } else { 0 });
        });
    }
}

//! Decides how long a thread stays awake before it sleeps.
//!
//! Every fixed policy fails somewhere, so the adaptive one follows these rules:
//!
//! - Stay awake for longer than waking a sleeper takes. Otherwise two peers fall asleep in turn.
//! - After two waits in a row that outlasted this, sleep at once, until one turns out short again.
//!   A wait ends when its bell is rung, however long the waking then takes.
//! - A caller whose rare calls find the worker asleep sleeps at once too.
//! - Now and then stay awake for much longer, in case slow wake-ups are all that makes waits long.
//! - Do not poll for a peer that last ran on this CPU. It cannot answer until we give way.
//! - Yield between polls, so that three busy processes share two cores; but stop yielding for a
//!   while when yields give away whole time slices to unrelated work.
//! - While yields find other threads that want this CPU, poll between them only when the wait
//!   is likely to end soon.
//! - The kernel may keep two peers on one CPU, where each call costs two context switches. A worker
//!   or a hub that finds itself there for long moves to another. With more peers than CPUs no place is
//!   free, and each move holds up an item, so it tries ever more rarely.

use std::cell::Cell;
use std::time::{Duration, Instant};

use crate::contention;

/// How long a thread stays awake for one wait.
const AWAKE: Duration = Duration::from_micros(50);
/// The same for a frame that passes through bridges or stages, whose wake-ups would add up.
const AWAKE_FOR_RELAYED: Duration = Duration::from_micros(150);
/// How long it stays awake for one in every `TRIAL_EVERY` long waits.
const TRIAL: Duration = Duration::from_micros(300);
const TRIAL_EVERY: u32 = 64;
/// A yield that takes this long went to something other than a peer's short job.
const COSTLY_YIELD: Duration = Duration::from_micros(500);
/// Calls this far apart are rare.
const RARE: Duration = Duration::from_millis(2);
const SHORTEST_BAN: Duration = Duration::from_millis(2);
const LONGEST_BAN: Duration = Duration::from_secs(1);
/// A move costs about as much as ten calls on a shared CPU.
const MOVE_AFTER: u32 = 128;
/// Every second move doubles that count, until there has been none for a while.
const MOST_DOUBLINGS: u32 = 8;
const MOVES_FORGOTTEN: Duration = Duration::from_secs(1);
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

thread_local! {
    /// How many waits in a row were long.
    static LONG_WAITS: Cell<u32> = const { Cell::new(0) };
    /// When the latest ban on yielding ends, and how long it was.
    static YIELD_BAN: Cell<Option<(Instant, Duration)>> = const { Cell::new(None) };
    /// A running mean of the short waits that were long enough to be timed, in nanoseconds.
    static USUAL_WAIT: Cell<u64> = const { Cell::new(0) };
    /// Sleeps or yields in a row that made way for a peer on this CPU. `None` if the thread may not move.
    static SHARED_CPU_WAITS: Cell<Option<u32>> = const { Cell::new(None) };
    /// How many moves have followed each other closely, and when the latest was.
    static MOVES: Cell<(u32, Option<Instant>)> = const { Cell::new((0, None)) };
    static LATEST_WAKING: Cell<Option<Instant>> = const { Cell::new(None) };
    static IS_IN_CHAIN: Cell<bool> = const { Cell::new(false) };
}

/// Lets waits move the calling thread among the CPUs that it may use. Not for users' own threads.
pub fn allow_moves() {
    SHARED_CPU_WAITS.set(Some(0));
}

/// Like [`allow_moves`], for a stage of a pipeline, whose first waits also count as a trial.
pub fn allow_moves_in_chain() {
    allow_moves();
    IS_IN_CHAIN.set(true);
}

/// Says that the next wait is for a peer that has just had to be woken. If that is rare, the thread
/// sleeps at once: staying awake would gain a tenth of the time, for nearly twice the CPU.
#[cold]
pub fn note_waking_peer() {
    let now = Instant::now();
    if LATEST_WAKING.replace(Some(now)).is_some_and(|latest| now - latest > RARE) {
        LONG_WAITS.set(LONG_WAITS.get().max(2));
    }
}

/// Lets a microsecond or two pass without touching shared memory.
pub fn lag_behind() {
    (0..POLLS).for_each(|_| std::hint::spin_loop());
}

/// Lets a few microseconds pass, or gives them to other threads that want this CPU.
pub fn give_way(policy: WaitPolicy) {
    if SpinWait::new(policy).stay_awake(false) && !contention::is_present() {
        (0..3).for_each(|_| lag_behind());
    }
}

/// For a thread whose work is long or can wait: lets others run first, unless they have lately kept the CPU for long.
pub fn offer_cpu() {
    yield_unless_banned(Instant::now());
}

/// Returns when the thread had its CPU back.
#[inline]
fn yield_unless_banned(now: Instant) -> Option<Instant> {
    let ban = YIELD_BAN.get();
    if ban.is_some_and(|(until, _)| now < until) {
        return None;
    }
    std::thread::yield_now();
    let after = Instant::now();
    contention::note_yield(after - now);
    if after - now > COSTLY_YIELD {
        // One may be a hiccup of the machine. Another soon after means competition.
        let repeated = ban.filter(|&(until, length)| now < until + length.max(2 * (after - now)));
        let length = repeated
            .map_or(Duration::ZERO, |(_, length)| (length * 8).clamp(SHORTEST_BAN, LONGEST_BAN));
        contention::forget();
        YIELD_BAN.set(Some((after + length, length)));
    }
    Some(after)
}

/// In a chain of processes, staying awake helps only if all do. So at ever longer intervals a trial
/// lasts for all of `TRIAL_EVERY` waits, unless one of them outlasts it.
fn is_in_long_trial(long_waits: u32) -> bool {
    let period = long_waits / TRIAL_EVERY;
    match period {
        0 => IS_IN_CHAIN.get(),
        1 | 4 | 16 => true,
        _ => period.is_multiple_of(64),
    }
}

fn count_shared_cpu_wait(shares_cpu: bool) {
    let Some(count) = SHARED_CPU_WAITS.get() else { return };
    let count = if shares_cpu { count + 1 } else { 0 };
    SHARED_CPU_WAITS.set(Some(count));
    if count == 0 || !count.is_multiple_of(MOVE_AFTER) {
        return;
    }
    let (moves, latest) = MOVES.get();
    let moves = if latest.is_some_and(|it| it.elapsed() < MOVES_FORGOTTEN) { moves } else { 0 };
    if count >= MOVE_AFTER << (moves / 2).min(MOST_DOUBLINGS) {
        crate::sys::leave_cpu();
        SHARED_CPU_WAITS.set(Some(0));
        MOVES.set((moves.saturating_add(1), Some(Instant::now())));
    }
}

/// The waking part of one wait.
#[derive(Debug)]
pub struct SpinWait {
    policy: WaitPolicy,
    /// Unset while the wait is short enough to need no clock.
    since: Option<Instant>,
    /// How long the latest wake-up took, in microseconds.
    waking: u32,
    /// It has lasted most of the time that waits have lately taken.
    is_due: bool,
    is_relayed: bool,
}

impl SpinWait {
    /// Begins a wait.
    #[inline]
    pub fn new(policy: WaitPolicy) -> Self {
        Self { policy, since: None, waking: 0, is_due: false, is_relayed: false }
    }

    /// Begins one that ends in sleep even under [`WaitPolicy::Spin`], on a thread with other duties.
    #[inline]
    pub fn bounded(policy: WaitPolicy) -> Self {
        Self::new(if policy == WaitPolicy::Spin { WaitPolicy::Adaptive } else { policy })
    }

    /// Says whether the wait is for a frame that passes through bridges or stages.
    #[inline]
    pub fn relayed(self, is_relayed: bool) -> Self {
        Self { is_relayed, ..self }
    }

    /// Says that it is likely to end soon, so that polling pays even if others want this CPU.
    pub fn expectant(self) -> Self {
        Self { is_due: true, ..self }
    }

    #[inline]
    fn awake(&self) -> Duration {
        if self.is_relayed { AWAKE_FOR_RELAYED } else { AWAKE }
    }

    /// Whether [`Self::watch`] would look more than once.
    #[inline(always)]
    pub fn may_poll(&self, shares_cpu: bool) -> bool {
        self.policy == WaitPolicy::Spin
            || !(shares_cpu
                || contention::is_present() && !self.is_due
                || self.spin_budget().is_zero())
    }

    /// Polls for a microsecond or two, or until `has_work` is true, which it returns.
    /// `shares_cpu` says that the peer shares this CPU.
    #[inline(always)]
    pub fn watch(&self, shares_cpu: bool, has_work: impl Fn() -> bool) -> bool {
        if self.may_poll(shares_cpu) {
            for _ in 0..POLLS {
                if has_work() {
                    return true;
                }
                std::hint::spin_loop();
            }
        }
        has_work()
    }

    #[inline]
    fn spin_budget(&self) -> Duration {
        match LONG_WAITS.get() {
            _ if self.policy == WaitPolicy::Sleep => Duration::ZERO,
            0 | 1 => self.awake(),
            count if count % TRIAL_EVERY == 0 || is_in_long_trial(count) => TRIAL,
            _ => Duration::ZERO,
        }
    }

    fn has_time_at(&mut self, now: Instant) -> bool {
        now - *self.since.get_or_insert(now) < self.spin_budget()
    }

    /// Like [`Self::stay_awake`], for a waiter that has other work to give the thread to.
    pub fn is_young(&mut self, shares_cpu: bool) -> bool {
        if shares_cpu { self.stay_awake(shares_cpu) } else { self.has_time_at(Instant::now()) }
    }

    /// Gives way to other threads where that helps. Returns false when it is time to sleep.
    #[cold]
    pub fn stay_awake(&mut self, shares_cpu: bool) -> bool {
        if self.policy == WaitPolicy::Spin {
            return true;
        }
        let now = Instant::now();
        if !self.has_time_at(now) {
            return false;
        }
        count_shared_cpu_wait(shares_cpu);
        let Some(after) = yield_unless_banned(now) else {
            // Others want this CPU, and a thread that sleeps gets it back sooner.
            return !shares_cpu && !self.is_relayed;
        };
        self.is_due = self
            .since
            .is_some_and(|since| after - since > Duration::from_nanos(USUAL_WAIT.get() / 2));
        true
    }

    /// Stays awake only by yielding, until `has_work`. Returns false when it is time to sleep.
    pub fn yield_until(&mut self, has_work: impl Fn() -> bool) -> bool {
        let may_yield = || YIELD_BAN.get().is_none_or(|(until, _)| until <= Instant::now());
        while may_yield() && self.stay_awake(false) {
            if has_work() {
                return true;
            }
        }
        false
    }

    /// Notes how long ago the bell that has just woken the thread was rung.
    pub fn woke_after(&mut self, waking: Duration) {
        self.waking = waking.as_micros() as u32;
    }

    /// Ends the wait and learns from its length.
    #[inline(always)]
    pub fn finish(&mut self) {
        let count = self.since.take().map_or(0, |since| self.count_after(since.elapsed()));
        // `LocalKey::set` is not inlined into other crates.
        LONG_WAITS.with(|it| it.set(count));
    }

    fn count_after(&self, waited: Duration) -> u32 {
        let count = LONG_WAITS.get();
        match waited.saturating_sub(Duration::from_micros(self.waking.into())) {
            short if short <= self.awake() => {
                USUAL_WAIT.set((USUAL_WAIT.get() * 7 + short.as_nanos() as u64) / 8);
                0
            }
            long if long > TRIAL && is_in_long_trial(count) => {
                (count | (TRIAL_EVERY - 1)).wrapping_add(2)
            }
            _ => count.wrapping_add(1),
        }
    }
}

//! Sleeping until a ring has a record, and waking whoever sleeps.
//!
//! Each process has 32 [`Bells`]: futex words that all its peers map. A thread borrows one to sleep
//! on, and marks it in the [`Sleepers`] word of every ring that it cares about.
//!
//! | The sleeper | The sender |
//! |---|---|
//! | 1. takes a ticket from its bell | 1. publishes a record |
//! | 2. marks its bell, then a fence | 2. a fence |
//! | 3. looks at the ring | 3. reads the marks |
//! | 4. sleeps, unless the bell has rung since the ticket | 4. rings one marked bell |
//! | 5. unmarks, a fence, and drains the ring | |
//!
//! The fences ensure that the sleeper sees the record or the sender sees the mark. Only the sleeper
//! removes its mark, so a sender that is killed or stopped halfway costs no other sender its
//! wake-up. Step 5 is owed even by a thread that is done waiting: it may have absorbed a ring that
//! was meant for another sleeper's record. It also lets a sender skip the system call for as long
//! as the word is unchanged since it last rang.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::time::Duration;

use crate::crash::Point;
use crate::sync::{AtomicU32, AtomicU64, Atomics, fence, futex};

/// A bell has a cache line to itself: a count of rings, then the time of the latest.
const STRIDE: usize = 16;

/// The number of one of a process's bells.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Bell(u8);

impl Bell {
    /// How many bells a process has.
    pub const COUNT: usize = 32;
    /// The service thread's bell. It is rung only when no other one is marked.
    pub const SERVICE: Self = Self(31);

    /// The bells that waiting threads may borrow.
    pub fn lendable() -> impl DoubleEndedIterator<Item = Self> {
        (0..Self::SERVICE.0).map(Self)
    }

    fn bit(self) -> u32 {
        1 << self.0
    }
}

/// Bells that are due to be rung, once the caller has let go of its locks.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[must_use]
pub struct PendingWakes(u32);

impl PendingWakes {
    /// Every bell, for when it is unknown who sleeps.
    pub const ALL: Self = Self(u32::MAX);

    /// Adds a bell.
    #[inline]
    pub fn add(&mut self, bell: Bell) {
        self.0 |= bell.bit();
    }

    /// Adds all of `other`.
    #[inline]
    pub fn merge(&mut self, other: Self) {
        self.0 |= other.0;
    }

    /// Whether there is none.
    #[inline]
    pub fn is_empty(self) -> bool {
        self.0 == 0
    }
}

/// How often a bell had rung when a sleeper last looked.
#[derive(Debug, Clone, Copy)]
pub struct Ticket(u32);

fn micros() -> u32 {
    if cfg!(loom) { 0 } else { (crate::sys::monotonic_nanos() / 1000) as u32 }
}

/// The bells of one process.
#[derive(Clone)]
pub struct Bells(Atomics<AtomicU32>);

impl Bells {
    /// The words that the bells take.
    pub const WORDS: usize = Bell::COUNT * STRIDE;

    /// Lays the bells over `words`.
    pub fn new(words: Atomics<AtomicU32>) -> Self {
        assert!(words.len() >= Self::WORDS);
        Self(words)
    }

    fn word(&self, bell: Bell) -> &AtomicU32 {
        &self.0[usize::from(bell.0) * STRIDE]
    }

    fn time(&self, bell: Bell) -> &AtomicU32 {
        &self.0[usize::from(bell.0) * STRIDE + 1]
    }

    /// Begins a sleep: any later ring ends it.
    pub fn ticket(&self, bell: Bell) -> Ticket {
        // Acquire: [rung]
        Ticket(self.word(bell).load(Acquire))
    }

    /// Sleeps until the bell has rung since `ticket`, and returns how long ago it was rung.
    /// It may return early, with zero.
    pub fn sleep(&self, bell: Bell, ticket: Ticket, timeout: Option<Duration>) -> Duration {
        Point::SleepBegins.pass();
        futex::wait(self.word(bell), ticket.0, timeout);
        Point::SleepEnded.pass();
        let has_rung = self.ticket(bell).0 != ticket.0;
        let ago = has_rung.then(|| micros().wrapping_sub(self.time(bell).load(Relaxed)));
        Duration::from_micros(ago.unwrap_or(0).into())
    }

    /// Rings one bell.
    pub fn ring(&self, bell: Bell) {
        let window = self.0.write_window();
        self.time(bell).store(micros(), Relaxed);
        // Release: [rung]
        self.word(bell).fetch_add(1, Release);
        drop(window);
        Point::BellCounted.pass();
        futex::wake(self.word(bell));
    }

    /// Rings all that are due.
    #[inline]
    pub fn ring_all(&self, PendingWakes(mut bells): PendingWakes) {
        while bells != 0 {
            self.ring(Bell(bells.trailing_zeros() as u8));
            bells &= bells - 1;
        }
    }
}

/// The low half has a bit for each marked bell; the high half counts markings.
const MARKS: usize = 0;
/// How many batchable records may pass before the sleeper wants waking.
const WAKE_THRESHOLD: usize = 1;

/// Who sleeps on one ring, as the consuming process sees it.
#[derive(Clone)]
pub struct Sleepers(Atomics<AtomicU64>);

impl Sleepers {
    /// The words that it takes.
    pub const WORDS: usize = 2;

    /// Lays it over zeroed `words`.
    pub fn new(words: Atomics<AtomicU64>) -> Self {
        assert!(words.len() >= Self::WORDS);
        Self(words)
    }

    /// Asks for `bell` to be rung. The caller must then look at the ring.
    ///
    /// With `wake_threshold`, that many [`Urgency::Batchable`] records pass first. The rest of the
    /// batch may never come, so a sleeper with a threshold needs a timeout.
    pub fn mark(&self, bell: Bell, wake_threshold: u32) {
        let _window = self.0.write_window();
        let mark = |word: u64| Some(word.wrapping_add(1 << 32) | u64::from(bell.bit()));
        let (Ok(before) | Err(before)) = self.0[MARKS].fetch_update(Relaxed, Relaxed, mark);
        Point::SleepMarked.pass();
        if bell != Bell::SERVICE {
            let alone = before as u32 & !Bell::SERVICE.bit() == 0;
            self.0[WAKE_THRESHOLD].store(if alone { wake_threshold.into() } else { 0 }, Relaxed);
        }
        // SeqCst: [sleep]
        fence(SeqCst);
    }

    /// Takes the mark back. The caller must then drain the ring.
    pub fn unmark(&self, bell: Bell) {
        let _window = self.0.write_window();
        // The threshold must not outlast the sleeper whose timeout makes it safe.
        self.0[WAKE_THRESHOLD].store(0, Relaxed);
        self.0[MARKS].fetch_and(!u64::from(bell.bit()), Relaxed);
        // SeqCst: [sleep]
        fence(SeqCst);
    }
}

/// How soon a record must be read.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Urgency {
    /// Nobody waits for it, so nobody is woken.
    Silent,
    /// More will follow, so a sleeper with a threshold may sleep on.
    Batchable,
    /// Whoever waits is woken.
    Prompt,
    /// If nobody waits, the service thread is woken.
    Urgent,
}

impl Urgency {
    /// All of them, by their numbers.
    pub const ALL: [Self; 4] = [Self::Silent, Self::Batchable, Self::Prompt, Self::Urgent];
}

/// The sender's side of [`Sleepers`].
pub struct Notifier {
    sleepers: Sleepers,
    marks_seen: u64,
    /// Records published under `marks_seen` while its bell is still to be rung.
    passed: Option<u64>,
}

impl Notifier {
    /// The only sender to these sleepers.
    pub fn new(sleepers: Sleepers) -> Self {
        Self { sleepers, marks_seen: 0, passed: None }
    }

    /// Call after publishing a record. Returns the bell that must be rung, if any.
    #[inline(always)]
    pub fn published(&mut self, urgency: Urgency) -> Option<Bell> {
        Point::FramePublished.pass();
        if urgency == Urgency::Silent {
            return None;
        }
        // SeqCst: [sleep]
        fence(SeqCst);
        let marks = self.sleepers.0[MARKS].load(Relaxed);
        if marks as u32 == 0 {
            return (urgency == Urgency::Urgent).then_some(Bell::SERVICE);
        }
        if marks != self.marks_seen {
            (self.marks_seen, self.passed) = (marks, Some(0));
        }
        let passed = self.passed.take()?;
        let bell = Bell(marks.trailing_zeros() as u8);
        let may_wait = urgency == Urgency::Batchable && bell != Bell::SERVICE;
        if may_wait && passed < self.sleepers.0[WAKE_THRESHOLD].load(Relaxed) {
            self.passed = Some(passed + 1);
            return None;
        }
        Some(bell)
    }

    /// Call when no more batchable records are about to follow.
    #[inline]
    pub fn end_batch(&mut self) -> Option<Bell> {
        // Without marks, the sleeper has woken by itself.
        self.passed.take().filter(|_| self.sleepers.0[MARKS].load(Relaxed) as u32 != 0)?;
        Some(Bell(self.marks_seen.trailing_zeros() as u8))
    }
}

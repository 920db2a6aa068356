//! Tells from the length of a thread's yields whether other threads want its CPU.
//!
//! A yield that lets another thread run takes longer than one that does not, but how long either
//! takes depends on the machine and its mood. So a long run of slow yields is checked against the
//! kernel's count of switches, and if that refutes it, the bar is raised.

use std::cell::Cell;
use std::time::Duration;

use crate::sys::preemptions;

const LOWEST_BAR: Duration = Duration::from_nanos(1200);
const HIGHEST_BAR: Duration = Duration::from_micros(4);
/// After so many quick yields in a row, the thread has its CPU to itself again.
const QUICK_YIELDS: u8 = 4;
const CHECK_EVERY: u32 = 32;

thread_local! {
    /// A yield that takes this long has let another thread run.
    static BAR: Cell<Duration> = const { Cell::new(LOWEST_BAR) };
    /// How many more quick yields it takes to end the contention.
    static LEFT: Cell<u8> = const { Cell::new(0) };
    /// The slow yields since it began.
    static SLOW: Cell<u32> = const { Cell::new(0) };
    static SWITCHES: Cell<u64> = const { Cell::new(0) };
}

#[inline(always)]
pub fn is_present() -> bool {
    LEFT.get() > 0
}

pub fn forget() {
    LEFT.set(0);
}

pub fn note_yield(length: Duration) {
    if length < BAR.get() {
        return LEFT.set(LEFT.get().saturating_sub(1));
    }
    let slow = if LEFT.replace(QUICK_YIELDS) > 0 { SLOW.get().wrapping_add(1) } else { 1 };
    SLOW.set(slow);
    if slow.is_multiple_of(CHECK_EVERY) {
        let switches = preemptions();
        let recent = switches.wrapping_sub(SWITCHES.replace(switches));
        if slow > CHECK_EVERY && recent < u64::from(CHECK_EVERY / 4) {
            BAR.set(HIGHEST_BAR.min(BAR.get() * 5 / 4));
            forget();
        }
    }
}

//! Times the first look at a ring, for two processes that answer each other at once.
//!
//! A look before the frame is written takes the cache line from the writer, who must fetch it back,
//! so the line crosses between the cores twice. A look just afterwards moves it once. The reader
//! therefore learns how long answers take, and leaves the line alone for that long.

use std::cell::Cell;

/// The longest delay, in pauses of the CPU. A late look costs no more than this.
const LONGEST: u8 = 16;
/// The delay is kept in these parts of a pause.
const PARTS: u8 = 8;

/// How long one ring is left alone after its peer has been sent a frame.
#[derive(Debug, Default)]
pub struct PollDelay(Cell<u8>);

impl PollDelay {
    /// Whether frames have lately come in answer, and soon.
    #[inline(always)]
    pub fn is_steady(&self) -> bool {
        self.0.get() >= PARTS
    }

    /// Lets the time pass in which a look would be early.
    #[inline(always)]
    pub fn hold_back(&self) {
        (0..self.0.get() / PARTS).for_each(|_| std::hint::spin_loop());
    }

    /// A look is early if the frame was not there, but came soon after. The delay settles where half are.
    #[inline(always)]
    pub fn learn(&self, was_early: bool) {
        self.0.set(match was_early {
            true => (self.0.get() + 1).min(LONGEST * PARTS),
            false => self.0.get().saturating_sub(1),
        });
    }
}

//! A ring of records with one producer and one consumer.
//!
//! The ring is an array of 64-byte lines. A record starts on a line with a *stamp*: its position
//! since the ring began, and its length. The producer writes the stamp last, with one release
//! store, so a producer killed halfway leaves nothing to read. The consumer polls the place of the
//! next stamp, so a small record moves between cores as a single cache line.
//!
//! A stamp from an earlier lap has the wrong position. Old *contents* could look like a stamp, so
//! the producer remembers which lines begin with contents, and clears the line after a record
//! before it publishes that record. One line is always kept free for this.
//!
//! Records never wrap: a padding stamp sends the consumer to the first line. The consumer reports
//! its progress eight times a lap, and tells its caller when a blocked producer should be woken.

mod consumer;
mod producer;

use std::sync::atomic::Ordering::{Acquire, Relaxed};

pub use consumer::{Consumer, Lines, Probe};
pub use producer::Producer;

use crate::sync::{AtomicU64, Atomics};

/// The words in a cache line.
pub const LINE: usize = 8;
/// The words that a ring needs beside its lines.
pub const CONTROL_WORDS: usize = 4 * LINE;

/// Lines consumed, as last reported to the producer.
const FREED: usize = 0;
/// Set, and cleared, by a producer that waits for room.
const WANTS_ROOM: usize = 1;

/// The length in a padding stamp.
const PADDING: u32 = u32::MAX;

/// The memory of one ring.
#[derive(Clone)]
pub struct Ring {
    control: Atomics<AtomicU64>,
    words: Atomics<AtomicU64>,
    /// One less than the number of lines.
    mask: usize,
}

impl Ring {
    /// Lays a ring over zeroed memory. The number of lines must be a power of two, at least four.
    pub fn new(control: Atomics<AtomicU64>, words: Atomics<AtomicU64>) -> Self {
        assert!(control.len() >= CONTROL_WORDS);
        assert!(words.len().is_power_of_two() && words.len() >= 4 * LINE);
        Self { control, mask: words.len() / LINE - 1, words }
    }

    /// The most words that one record can hold: a quarter of the ring, less the stamp.
    #[inline]
    pub fn max_record(&self) -> usize {
        (self.lines() / 4).max(2) * LINE - 1
    }

    /// Touches each of its pages, so that no record has to wait for one.
    fn prefault(&self) {
        const SMALLEST_PAGE: usize = 4096;
        let words = self.words.iter().step_by(SMALLEST_PAGE / size_of::<u64>());
        words.for_each(|word| _ = std::hint::black_box(word.load(Relaxed)));
    }

    #[inline]
    fn lines(&self) -> usize {
        self.mask + 1
    }

    #[inline]
    fn line_at(&self, position: u64) -> usize {
        position as usize & self.mask
    }

    #[inline(always)]
    fn line(&self, position: u64) -> &[AtomicU64; LINE] {
        // SAFETY: the number of lines is a power of two, and `line_at` masks with one less.
        unsafe { self.words.as_chunks().0.get_unchecked(self.line_at(position)) }
    }

    #[inline(always)]
    fn first_word(&self, position: u64) -> &AtomicU64 {
        &self.line(position)[0]
    }

    /// The length in the stamp at `position`, if a record has been published there.
    #[inline(always)]
    fn published_at(&self, position: u64) -> Option<u32> {
        length_in(self.first_word(position), position)
    }
}

/// The length in `word`, if that is the stamp of a record at `position`.
#[inline(always)]
fn length_in(word: &AtomicU64, position: u64) -> Option<u32> {
    // Acquire: [record]
    let found = word.load(Acquire);
    (found >> 32 == stamp(position, 0) >> 32).then_some(found as u32)
}

/// The top bit tells a stamp from a cleared word.
#[inline]
fn stamp(position: u64, len: u32) -> u64 {
    1 << 63 | position << 32 | u64::from(len)
}

#[inline]
fn lines_for(record_words: usize) -> usize {
    record_words / LINE + 1
}

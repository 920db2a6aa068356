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

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use crate::crash::Point;
use crate::sync::{AtomicU64, Atomics, fence, prefetch};
use crate::{Error, Result};

/// The words in a cache line.
pub const LINE: usize = 8;
/// The words that a ring needs beside its lines.
pub const CONTROL_WORDS: usize = 4 * LINE;

/// Lines consumed, as last reported to the producer.
const FREED: usize = 0;
/// Set, and cleared, by a producer that waits for room.
const WANTS_ROOM: usize = 1;

/// How many lines ahead the ends fetch, so that a stream of records does not wait for each line.
const WRITE_AHEAD: u64 = 32;
const READ_AHEAD: u64 = 8;

/// The length in a padding stamp.
const PADDING: u32 = u32::MAX;

/// The memory of one ring.
#[derive(Clone)]
pub struct Ring {
    control: Atomics<AtomicU64>,
    words: Atomics<AtomicU64>,
}

impl Ring {
    /// Lays a ring over zeroed memory. The number of lines must be a power of two, at least four.
    pub fn new(control: Atomics<AtomicU64>, words: Atomics<AtomicU64>) -> Self {
        assert!(control.len() >= CONTROL_WORDS);
        assert!(words.len().is_power_of_two() && words.len() >= 4 * LINE);
        Self { control, words }
    }

    /// The most words that one record can hold: a quarter of the ring, less the stamp.
    #[inline]
    pub fn max_record(&self) -> usize {
        (self.lines() / 4).max(2) * LINE - 1
    }

    #[inline]
    fn lines(&self) -> usize {
        self.words.len() / LINE
    }

    #[inline]
    fn line_at(&self, position: u64) -> usize {
        position as usize & (self.lines() - 1)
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
        // Acquire: [record]
        let found = self.first_word(position).load(Acquire);
        (found >> 32 == stamp(position, 0) >> 32).then_some(found as u32)
    }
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

/// The writing end.
pub struct Producer {
    ring: Ring,
    tail: u64,
    freed: u64,
    begins_with_contents: Vec<bool>,
    /// From this position on, no line begins with contents.
    clean_from: u64,
}

impl Producer {
    /// The only producer of a new ring.
    pub fn new(ring: Ring) -> Self {
        Self {
            begins_with_contents: vec![false; ring.lines()],
            ring,
            tail: 0,
            freed: 0,
            clean_from: 0,
        }
    }

    /// Publishes `parts` as one record, or returns false if there is no room for it.
    #[inline(always)]
    pub fn try_push<const N: usize>(&mut self, parts: [&[u64]; N]) -> bool {
        let len = parts.iter().map(|part| part.len()).sum();
        assert!(len <= self.ring.max_record());
        let lines = lines_for(len);
        let to_end = self.ring.lines() - self.ring.line_at(self.tail);
        let padding = if lines > to_end { to_end } else { 0 };
        if !self.has_room(padding + lines) {
            return false;
        }
        if padding > 0 {
            self.publish(padding, PADDING);
        }
        let mut at = self.ring.line_at(self.tail) * LINE + 1;
        for part in parts {
            for (slot, &word) in self.ring.words[at..at + part.len()].iter().zip(part) {
                slot.store(word, Relaxed);
            }
            at += part.len();
        }
        self.publish(lines, len as u32);
        self.write_ahead(lines);
        true
    }

    /// Like [`Self::try_push`], for the first `len` of `words`.
    #[inline(always)]
    pub fn try_push_line(&mut self, words: [u64; LINE - 1], len: usize) -> bool {
        assert!(len < LINE);
        if !self.has_room(1) {
            return false;
        }
        let [first, rest @ ..] = self.ring.line(self.tail);
        for at in 0..LINE - 1 {
            rest[at].store(words[at], Relaxed);
        }
        if self.tail < self.clean_from {
            self.publish(1, len as u32);
        } else {
            Point::FrameWritten.pass();
            // Release: [record]
            first.store(stamp(self.tail, len as u32), Release);
            self.tail += 1;
        }
        self.write_ahead(1);
        true
    }

    /// The same for a record of two lines, whose words are asked for by their places. It also fails
    /// where the record would need padding.
    #[inline(always)]
    pub fn try_push_pair(&mut self, word: impl Fn(usize) -> u64, len: usize) -> bool {
        assert!(lines_for(len) == 2);
        if self.ring.line_at(self.tail + 1) == 0 || !self.has_room(2) {
            return false;
        }
        let ([_, first @ ..], second) = (self.ring.line(self.tail), self.ring.line(self.tail + 1));
        for (at, slot) in first.iter().enumerate() {
            slot.store(word(at), Relaxed);
        }
        for (at, slot) in second.iter().enumerate() {
            slot.store(word(LINE - 1 + at), Relaxed);
        }
        self.publish(2, len as u32);
        self.write_ahead(2);
        true
    }

    #[inline(always)]
    fn write_ahead(&self, lines: usize) {
        let end = self.tail + WRITE_AHEAD;
        if end - self.freed < self.ring.lines() as u64 {
            (1..=lines.min(4) as u64)
                .for_each(|back| prefetch(self.ring.first_word(end - back), true));
        }
    }

    /// The position after the latest record.
    pub fn tail(&self) -> u64 {
        self.tail
    }

    /// The position up to which the consumer has reported its progress.
    #[inline(always)]
    pub fn freed(&mut self) -> u64 {
        // Acquire: [freed]. A peer cannot have consumed more than was written.
        self.freed = self.ring.control[FREED].load(Acquire).min(self.tail);
        self.freed
    }

    /// Says whether the producer waits for room. After saying so, it must try once more.
    pub fn want_room(&mut self, wanted: bool) {
        self.ring.control[WANTS_ROOM].store(wanted.into(), Relaxed);
        // SeqCst: [room] either our next try sees the progress, or the consumer sees the flag.
        fence(SeqCst);
    }

    #[inline(always)]
    fn has_room(&mut self, lines: usize) -> bool {
        let end = self.tail + lines as u64;
        let capacity = self.ring.lines() as u64;
        if end - self.freed >= capacity {
            self.freed();
        }
        end - self.freed < capacity
    }

    #[inline(always)]
    fn publish(&mut self, lines: usize, len: u32) {
        let first = self.ring.line_at(self.tail);
        let next = self.ring.line_at(self.tail + lines as u64);
        self.begins_with_contents[first] = false;
        if lines > 1 {
            self.begins_with_contents[first + 1] = true;
            if lines > 2 {
                self.begins_with_contents[first + 2..first + lines].fill(true);
            }
            self.clean_from = self.tail + (lines + self.ring.lines()) as u64;
        }
        if self.begins_with_contents[next] {
            self.ring.words[next * LINE].store(0, Relaxed);
        }
        Point::FrameWritten.pass();
        // Release: [record]
        self.ring.words[first * LINE].store(stamp(self.tail, len), Release);
        self.tail += lines as u64;
    }
}

/// The reading end.
pub struct Consumer {
    ring: Ring,
    head: u64,
    /// A copy of `head` for probes.
    shown_head: Arc<AtomicU64>,
    /// The head at which it next reports its progress.
    report_at: u64,
    room_made: bool,
}

impl Consumer {
    /// The only consumer of a new ring.
    pub fn new(ring: Ring) -> Self {
        let report_at = (ring.lines() / 8) as u64;
        Self { ring, head: 0, shown_head: Arc::default(), report_at, room_made: false }
    }

    /// A probe of this ring.
    pub fn probe(&self) -> Probe {
        Probe { ring: self.ring.clone(), head: self.shown_head.clone() }
    }

    /// Whether [`pop`](Self::pop) has something to look at.
    #[inline]
    pub fn is_ready(&self) -> bool {
        self.ring.published_at(self.head).is_some()
    }

    /// Lets `read` copy the next record out. After an error the ring is of no further use.
    #[inline(always)]
    pub fn pop<R>(&mut self, read: impl FnOnce(&[AtomicU64]) -> R) -> Result<Option<R>> {
        loop {
            let Some(len) = self.ring.published_at(self.head) else { return Ok(None) };
            let first = self.ring.line_at(self.head);
            if len == PADDING && first > 0 {
                self.advance(self.ring.lines() - first);
                continue;
            }
            let start = first * LINE + 1;
            let record = self.ring.words.get(start..start + len as usize);
            let Some(record) = record.filter(|it| it.len() <= self.ring.max_record()) else {
                return Err(Error::malformed(format!("a frame of {len} words overruns its ring")));
            };
            let value = read(record);
            self.advance(lines_for(len as usize));
            return Ok(Some(value));
        }
    }

    /// The next record's length, and the rest of its first line. If the length is below [`LINE`],
    /// that is all of it, and [`Self::skip`] takes it.
    #[inline(always)]
    pub fn peek_line(&self) -> Option<(usize, &[AtomicU64; LINE - 1])> {
        let [_, rest @ ..] = self.ring.line(self.head);
        self.ring.published_at(self.head).map(|len| (len as usize, rest))
    }

    /// The line after that, for a record of two lines. A record never wraps.
    #[inline(always)]
    pub fn second_line(&self) -> Option<&[AtomicU64; LINE]> {
        (self.ring.line_at(self.head + 1) > 0).then(|| self.ring.line(self.head + 1))
    }

    /// Takes a record of so many lines, which has been peeked at.
    #[inline(always)]
    pub fn skip(&mut self, lines: usize) {
        self.advance(lines);
    }

    /// Fetches a record further on. It pays only while many are waiting: otherwise it takes a line
    /// from the producer just before that writes to it.
    #[inline]
    pub fn read_ahead(&self) {
        prefetch(self.ring.first_word(self.head + READ_AHEAD), false);
        prefetch(self.ring.first_word(self.head + READ_AHEAD + 1), false);
    }

    /// Whether, since the last call, room was made for a producer that waits for it.
    #[inline]
    pub fn take_room_made(&mut self) -> bool {
        std::mem::take(&mut self.room_made)
    }

    #[inline(always)]
    fn advance(&mut self, lines: usize) {
        self.head += lines as u64;
        self.shown_head.store(self.head, Relaxed);
        if self.head >= self.report_at {
            self.report();
        }
    }

    /// Reports its progress now.
    #[cold]
    pub fn report(&mut self) {
        self.report_at = self.head + (self.ring.lines() / 8) as u64;
        self.free_up_to(self.head);
    }

    /// From now on the producer gets room only through [`Self::free_up_to`].
    pub fn stop_reporting(&mut self) {
        self.report_at = u64::MAX;
    }

    /// The position of the next record.
    pub fn head(&self) -> u64 {
        self.head
    }

    /// Lets the producer overwrite what lies before `position`.
    pub fn free_up_to(&mut self, position: u64) {
        // Release: [freed]
        self.ring.control[FREED].store(position.min(self.head), Release);
        // SeqCst: [room]
        fence(SeqCst);
        self.room_made |= self.is_room_wanted();
    }

    /// Whether the producer waits for room.
    pub fn is_room_wanted(&self) -> bool {
        self.ring.control[WANTS_ROOM].load(Relaxed) != 0
    }

    /// Moves past padding, so that [`Self::peek_line`] shows a record.
    pub fn skip_padding(&mut self) {
        let first = self.ring.line_at(self.head);
        if first > 0 && self.ring.published_at(self.head) == Some(PADDING) {
            self.advance(self.ring.lines() - first);
        }
    }
}

/// Lets any thread of the consuming process look for records without taking the [`Consumer`].
pub struct Probe {
    ring: Ring,
    head: Arc<AtomicU64>,
}

impl Probe {
    /// Whether a record seems to be waiting. Another thread may take it first.
    #[inline]
    pub fn is_ready(&self) -> bool {
        let head = self.head.load(Relaxed);
        // If another thread has moved on meanwhile, that line may have been written again.
        self.ring.published_at(head).is_some() || self.head.load(Relaxed) != head
    }
}

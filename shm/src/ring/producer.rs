//! The writing end of a ring.

use std::cell::Cell;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use super::{FREED, LINE, PADDING, Ring, WANTS_ROOM, lines_for, stamp};
use crate::crash::Point;
use crate::sync::{fence, prefetch};

/// How many lines ahead it fetches, so that a stream of records does not wait for each line.
const WRITE_AHEAD: u64 = 32;
/// It fetches each line again this close to it, since a consumer that looks for a lead may have taken it.
const RETAKE_AHEAD: u64 = 3;

/// The writing end.
pub struct Producer {
    ring: Ring,
    tail: u64,
    /// The position up to which it is known to have room.
    room_end: u64,
    begins_with_contents: Vec<bool>,
    /// From this position on, no line begins with contents.
    clean_from: u64,
    /// It has [claimed](Self::claim_line) a line since the latest record, so it writes no stream.
    awaits_answers: Cell<bool>,
}

impl Producer {
    /// The only producer of a new ring.
    pub fn new(ring: Ring) -> Self {
        Self {
            begins_with_contents: vec![false; ring.lines()],
            room_end: ring.lines() as u64 - 1,
            ring,
            tail: 0,
            clean_from: 0,
            awaits_answers: Cell::new(false),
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
        let _window = self.ring.words.write_window();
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

    /// Like [`Self::try_push`], for a record of one line, whose words are asked for by their places. It
    /// also fails in a guarded process.
    #[inline(always)]
    pub fn try_push_line(&mut self, word: impl Fn(usize) -> u64, len: usize) -> bool {
        assert!(len < LINE);
        if !self.has_line() {
            return false;
        }
        let (tail, is_clean) = (self.tail, self.tail >= self.clean_from);
        let [first, rest @ ..] = self.ring.line(tail);
        for (at, slot) in rest.iter().enumerate() {
            slot.store(word(at), Relaxed);
        }
        if is_clean {
            Point::FrameWritten.pass();
            // Release: [record]
            first.store(stamp(tail, len as u32), Release);
            self.tail = tail + 1;
        } else {
            self.publish(1, len as u32);
        }
        self.write_ahead(1);
        true
    }

    /// Whether [`Self::try_push_line`] would succeed.
    #[inline(always)]
    pub(crate) fn has_line(&mut self) -> bool {
        self.has_room(1) && !self.ring.words.is_protected()
    }

    /// Like [`Self::try_push_line`], for a record of two lines. It also fails where that would need padding.
    #[inline(always)]
    pub fn try_push_pair(&mut self, word: impl Fn(usize) -> u64, len: usize) -> bool {
        assert!(lines_for(len) == 2);
        let needs_padding = self.ring.line_at(self.tail + 1) == 0;
        if needs_padding || !self.has_room(2) || self.ring.words.is_protected() {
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
    fn write_ahead(&mut self, lines: usize) {
        let end = self.tail + WRITE_AHEAD;
        // It asks for more room once, as it comes to the end of what it knows of.
        if end <= self.room_end || end - lines as u64 <= self.room_end && self.has_more_room(end) {
            for back in 0..lines.min(4) as u64 {
                prefetch(self.ring.first_word(end - 1 - back), true);
            }
            if !self.awaits_answers.replace(false) {
                prefetch(self.ring.first_word(self.tail + RETAKE_AHEAD), true);
            }
        }
    }

    /// Fetches the line that the next record will start on.
    #[inline(always)]
    pub(crate) fn claim_line(&self) {
        self.awaits_answers.set(true);
        prefetch(self.ring.first_word(self.tail), true);
    }

    /// Maps all of the ring's pages now.
    pub(crate) fn prefault(&self) {
        self.ring.prefault();
    }

    /// The position after the latest record.
    pub fn tail(&self) -> u64 {
        self.tail
    }

    /// The position up to which the consumer has reported its progress.
    pub fn freed(&mut self) -> u64 {
        // Acquire: [freed]. A peer cannot have consumed more than was written.
        let freed = self.ring.control[FREED].load(Acquire).min(self.tail);
        self.room_end = freed + self.ring.lines() as u64 - 1;
        freed
    }

    /// Says whether the producer waits for room. After saying so, it must try once more.
    pub fn want_room(&mut self, wanted: bool) {
        let _window = self.ring.control.write_window();
        self.ring.control[WANTS_ROOM].store(wanted.into(), Relaxed);
        // SeqCst: [room] either our next try sees the progress, or the consumer sees the flag.
        fence(SeqCst);
    }

    #[inline(always)]
    fn has_room(&mut self, lines: usize) -> bool {
        let end = self.tail + lines as u64;
        end <= self.room_end || self.has_more_room(end)
    }

    #[cold]
    fn has_more_room(&mut self, end: u64) -> bool {
        self.freed();
        end <= self.room_end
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

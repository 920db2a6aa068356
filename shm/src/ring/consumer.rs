//! The reading end of a ring.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};

use super::{FREED, LINE, PADDING, Ring, WANTS_ROOM, length_in, lines_for};
use crate::sync::{AtomicU64, fence, prefetch};
use crate::wait::lag_behind;
use crate::{Error, Result};

/// How many lines ahead it fetches, so that a stream of records does not wait for each line.
const READ_AHEAD: u64 = 8;
/// A consumer that reads right behind the producer takes each line from it before it is written,
/// if only through the CPU's own prefetching. So it checks every `STRIDE` lines that the producer
/// leads by `LEAD`, and polls `POLLS_PER_STRIDE` times for each stride that is missing. Each poll takes a
/// line too, so they are a microsecond or two apart.
const LEAD: u64 = 64;
const STRIDE: u64 = 16;
const POLLS_PER_STRIDE: u32 = 8;
/// After a wait in which not even one stride came, so many chances to wait are passed up.
const BACKOFF: u8 = 16;
/// A run of fewer lines is not worth looking ahead for.
const SHORT_RUN: u64 = 2;

/// A record's first line without its stamp, and the line after that unless the ring ends there.
pub type Lines<'a> = (&'a [AtomicU64; LINE - 1], Option<&'a [AtomicU64; LINE]>);

/// The reading end.
pub struct Consumer {
    ring: Ring,
    head: u64,
    /// A copy of `head` for probes.
    shown_head: Arc<AtomicU64>,
    /// The head at which it next reports its progress.
    report_at: u64,
    room_made: bool,
    /// The position after the latest record of several lines.
    long_record_end: u64,
    trail: Trail,
}

/// How a consumer follows a stream.
#[derive(Default)]
struct Trail {
    /// A position that the producer has passed.
    written: u64,
    check_at: u64,
    /// Whether it waits for the producer's lead. It gives up when that has been in vain.
    waits_for_lead: bool,
    /// How often the ring must run dry before it waits again.
    backoff: u8,
}

impl Consumer {
    /// The only consumer of a new ring.
    pub fn new(ring: Ring) -> Self {
        let report_at = (ring.lines() / 8) as u64;
        Self {
            ring,
            head: 0,
            shown_head: Arc::default(),
            report_at,
            room_made: false,
            long_record_end: u64::MAX,
            trail: Trail::default(),
        }
    }

    /// Maps all of the ring's pages now.
    pub(crate) fn prefault(&self) {
        self.ring.prefault();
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
            if len as usize >= LINE {
                self.long_record_end = self.head;
            }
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

    /// Says that a record is due. If the latest had a second line, this one's is fetched with its first.
    #[inline(always)]
    pub fn expect_record(&self) {
        if self.long_record_end == self.head {
            prefetch(self.ring.first_word(self.head + 1), false);
        }
    }

    /// Takes a record of so many lines, which has been peeked at.
    #[inline(always)]
    pub fn skip(&mut self, lines: usize) {
        self.advance(lines);
    }

    /// Fetches a record further on in a stream, if that has been written.
    #[inline(always)]
    pub fn read_ahead(&mut self) {
        if self.head >= self.trail.check_at {
            self.check_lead();
        }
        if self.head + READ_AHEAD < self.trail.written {
            prefetch(self.ring.first_word(self.head + READ_AHEAD), false);
            prefetch(self.ring.first_word(self.head + READ_AHEAD + 1), false);
        }
    }

    /// Lets `read` take one short record after another, until it refuses one. It gets a record's length and
    /// lines, and returns how many of those the record has. Returns whether that was all that the ring held.
    ///
    /// A long run ends where the ring ended when that was found, and is fetched ahead. To follow the producer
    /// any further would take each line from it while it writes there.
    #[inline(always)]
    pub fn read_run(&mut self, mut read: impl FnMut(usize, Lines<'_>) -> Option<usize>) -> bool {
        let (lines, start) = (self.ring.words.as_chunks::<LINE>().0, self.head);
        let line = |position: u64| &lines[position as usize & (lines.len() - 1)];
        let (mut head, mut written, mut end) = (start, start, start + SHORT_RUN);
        let has_drained = loop {
            if head >= end {
                if end != start + SHORT_RUN {
                    break head == end;
                }
                written = self.written_from(head);
                end = written + STRIDE;
            }
            if head + READ_AHEAD < written {
                prefetch(line(head + READ_AHEAD), false);
                prefetch(line(head + READ_AHEAD + 1), false);
            }
            let [stamp, first @ ..] = line(head);
            // A record never wraps.
            let second = || lines.get((head as usize & (lines.len() - 1)) + 1);
            let taken =
                length_in(stamp, head).and_then(|len| read(len as usize, (first, second())));
            let Some(taken) = taken else { break false };
            head += taken as u64;
        };
        self.advance((head - start) as usize);
        has_drained
    }

    /// A position from `head` on that the producer has reached, less than a stride before its latest record.
    fn written_from(&self, head: u64) -> u64 {
        let strides = (head..=head + self.ring.lines() as u64).step_by(STRIDE as usize).skip(1);
        strides.take_while(|&it| self.ring.published_at(it).is_some()).last().unwrap_or(head)
    }

    /// Says that the ring is empty. With `may_poll`, the next [`Self::read_ahead`] then waits a few
    /// microseconds for the producer to get ahead, unless that has lately been in vain.
    #[inline]
    pub fn ran_dry(&mut self, may_poll: bool) {
        let trail = &mut self.trail;
        trail.backoff = trail.backoff.saturating_sub(1);
        trail.waits_for_lead = may_poll && trail.backoff == 0;
        if trail.waits_for_lead {
            trail.check_at = 0;
        }
    }

    #[inline(never)]
    fn check_lead(&mut self) {
        let Self { ring, head, trail, .. } = self;
        let polls = if trail.waits_for_lead { POLLS_PER_STRIDE } else { 0 };
        let is_reached = |position| {
            let is_written = || ring.published_at(position).is_some();
            is_written()
                || (0..polls).any(|_| {
                    lag_behind();
                    is_written()
                })
        };
        trail.written = trail.written.max(*head);
        trail.check_at = *head + STRIDE;
        while trail.written < *head + LEAD {
            if !is_reached(trail.written + STRIDE) {
                if std::mem::take(&mut trail.waits_for_lead) && trail.written == *head {
                    trail.backoff = BACKOFF;
                }
                trail.check_at = trail.check_at.max(trail.written);
                return;
            }
            trail.written += STRIDE;
        }
    }

    /// Whether, since the last call, room was made for a producer that waits for it.
    #[inline]
    pub fn take_room_made(&mut self) -> bool {
        self.room_made && std::mem::take(&mut self.room_made)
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
        let _window = self.ring.control.write_window();
        // Release: [freed]
        self.ring.control[FREED].store(position.min(self.head), Release);
        // SeqCst: [room]
        fence(SeqCst);
        self.room_made |= self.is_room_wanted();
    }

    /// Whether the producer waits for room.
    pub(crate) fn is_room_wanted(&self) -> bool {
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

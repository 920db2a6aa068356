//! A block that another process appends small bodies to. What it has appended outlasts its death.
//!
//! The reader may close it. One word holds the count and that mark, so both ends agree on which body was
//! the last.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::Heap;
use super::words::{Words, origin_of};
use crate::Result;
use crate::frame::{Attachment, INLINE_LIMIT, Payload};
use crate::ring::LINE;
use crate::sync::prefetch;
use crate::sys::is_guarded;

/// These two say where the block was made, by which a copy of it is known.
const SEGMENT: usize = 0;
const OFFSET: usize = 1;
/// How many bodies it has, in the high half, and where they end, or [`CLOSED`].
const END: usize = 2;
const CLOSED: u64 = u32::MAX as u64;
/// A number from the writer.
const NOTE: usize = 3;
/// How many of the first bodies are *short*: they have the usual length, which both ends know.
const SHORT: usize = 4;
/// A short body is its words. Each later one begins with its length in bytes.
const BODIES: usize = 5;
/// The most bytes in a short body.
const LONGEST_SHORT: usize = 16;
/// How many words ahead each end fetches, since the other has had those lines last.
const AHEAD: usize = 128;

/// The end that has made the log, and reads it once the writer has stopped.
pub struct Log {
    words: Words,
    next: usize,
    short_read: u64,
}

impl Log {
    /// The most bytes that a body of `len` takes in a log.
    pub fn size_of_body(len: usize) -> usize {
        8 + len.next_multiple_of(8)
    }

    /// An empty one with room for so many bytes.
    pub fn new(heap: &Arc<Heap>, capacity: usize) -> Result<Self> {
        let mut block = heap.allocate(8 * BODIES + capacity)?;
        let [segment, offset] = origin_of(block.span());
        let head = [segment, offset, BODIES as u64, u64::MAX, u64::MAX];
        block[..8 * BODIES].copy_from_slice(bytemuck::cast_slice(&head));
        let words = Words::new(block.freeze())?;
        Ok(Self { words, next: BODIES, short_read: 0 })
    }

    /// What [`LogWriter::open`] takes.
    pub fn attachment(&self) -> Attachment {
        Attachment::Shared(self.words.bytes.clone())
    }

    /// How many bytes of the heap it takes.
    pub fn size(&self) -> usize {
        self.words.bytes.0.len
    }

    /// How many bodies have been appended.
    pub fn count(&self) -> u64 {
        // Acquire: [appended]
        self.words.get().get(END).map_or(0, |end| end.load(Acquire) >> 32)
    }

    /// Makes [`LogWriter::append_unless_closed`] fail from now on, and returns the count.
    pub fn close(&self) -> u64 {
        // Acquire: [appended]
        self.words.get().get(END).map_or(0, |end| end.fetch_or(CLOSED, Acquire) >> 32)
    }

    /// The writer's latest [note](LogWriter::note).
    pub fn note(&self) -> Option<u64> {
        self.words.get().get(NOTE).map(|it| it.load(Relaxed)).filter(|&it| it != u64::MAX)
    }

    /// Copies out the next of the bodies that have been [counted](Self::count), once the
    /// [short](Self::read_short) ones are read. False if the writer has damaged it.
    #[inline]
    pub fn read(&mut self, into: &mut Payload) -> bool {
        let Some((len, rest)) = self.words.get().get(self.next..).and_then(<[_]>::split_first)
        else {
            return false;
        };
        let len = len.load(Relaxed) as usize;
        let Some(body) = rest.get(..len.div_ceil(8)).filter(|_| len <= INLINE_LIMIT) else {
            return false;
        };
        into.rewind();
        let words = bytemuck::cast_slice_mut::<_, u64>(into.grow_to(len));
        words.iter_mut().zip(body).for_each(|(word, it)| *word = it.load(Relaxed));
        rest.get(AHEAD).inspect(|it| prefetch(*it, false));
        self.next += 1 + body.len();
        true
    }

    /// Fills an empty list with up to `most` short bodies of `usual_len` bytes, the last one first.
    #[inline(always)]
    pub fn read_short(&mut self, usual_len: usize, most: u64, into: &mut Vec<u128>) {
        let (words, step) = (self.words.get(), usual_len.div_ceil(8));
        let short = words
            .get(SHORT)
            .filter(|_| usual_len <= LONGEST_SHORT)
            .map_or(0, |it| it.load(Relaxed));
        let count = short.saturating_sub(self.short_read).min(most) as usize;
        let Some((run, later)) =
            words.get(self.next..).and_then(|it| it.split_at_checked(count * step))
        else {
            return;
        };
        later.iter().take(run.len()).step_by(LINE).for_each(|it| prefetch(it, false));
        into.resize(count, 0);
        for (slot, body) in into.iter_mut().rev().zip(run.chunks_exact(step.max(1))) {
            let word = |at: usize| body.get(at).map_or(0, |it| it.load(Relaxed));
            *slot = bytemuck::cast([word(0), word(1)]);
        }
        (self.next, self.short_read) = (self.next + run.len(), self.short_read + count as u64);
    }
}

/// The end that appends.
pub struct LogWriter {
    words: Words,
    count: u64,
    end: usize,
    is_all_short: bool,
}

impl LogWriter {
    /// `None` unless the attachment is an empty log, and the very memory that its reader has.
    /// A guarded process has none: its tasks could change what it has appended.
    pub fn open(attachment: Attachment) -> Option<Self> {
        let Attachment::Shared(bytes) = attachment else { return None };
        let words = Words::new(bytes).ok().filter(|_| !is_guarded())?;
        let head = words.get().first_chunk::<BODIES>()?.each_ref().map(|it| it.load(Relaxed));
        let is_fit = [head[SEGMENT], head[OFFSET]] == origin_of(&words.bytes.0)
            && head[END] == BODIES as u64;
        is_fit.then_some(Self { words, count: 0, end: BODIES, is_all_short: true })
    }

    /// False if the payload is more than a body in private memory, or there is no room.
    #[inline(always)]
    pub fn append(&mut self, payload: &Payload, usual_len: usize) -> bool {
        let is_written =
            match payload.as_line().filter(|it| it.0 == usual_len && usual_len <= LONGEST_SHORT) {
                Some((_, body)) if self.is_all_short => {
                    self.write_words(&[], &body[..usual_len.div_ceil(8)])
                }
                _ => self.write_after_short(payload),
            };
        if is_written {
            // Release: [appended]
            self.words.get()[END].store(self.end_word(), Release);
        }
        is_written
    }

    /// For a log that may be [closed](Log::close), and has no short bodies. It is slower. After a failure
    /// nothing more can be appended.
    #[inline(always)]
    pub fn append_unless_closed(&mut self, payload: &Payload) -> bool {
        let before = self.end_word();
        // Release: [appended]
        self.write_any(payload)
            && self.words.get()[END]
                .compare_exchange(before, self.end_word(), Release, Relaxed)
                .is_ok()
    }

    #[inline(always)]
    fn end_word(&self) -> u64 {
        self.count << 32 | self.end as u64
    }

    #[inline(never)]
    fn write_after_short(&mut self, payload: &Payload) -> bool {
        if std::mem::take(&mut self.is_all_short) {
            self.words.get().get(SHORT).inspect(|it| it.store(self.count, Relaxed));
        }
        self.write_any(payload)
    }

    #[inline(always)]
    fn write_any(&mut self, payload: &Payload) -> bool {
        let (Err(body), true) = (payload.place(), payload.is_plain()) else { return false };
        self.write_words(&[payload.body().len() as u64], body)
    }

    #[inline(always)]
    fn write_words(&mut self, head: &[u64], body: &[u64]) -> bool {
        let (words, end) = (self.words.get(), self.end + head.len() + body.len());
        let Some(room) = words.get(self.end..end) else { return false };
        let (for_head, for_body) = room.split_at(head.len());
        for_head.iter().zip(head).for_each(|(word, &value)| word.store(value, Relaxed));
        for_body.iter().zip(body).for_each(|(word, &value)| word.store(value, Relaxed));
        words.get(end + AHEAD).inspect(|it| prefetch(*it, true));
        (self.count, self.end) = (self.count + 1, end);
        true
    }

    /// Leaves the reader a number.
    pub fn note(&self, number: u64) {
        self.words.get().get(NOTE).inspect(|it| it.store(number, Relaxed));
    }
}

//! A block that another process appends small bodies to. What it has appended outlasts its death.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::{Bytes, Heap, Span};
use crate::Result;
use crate::frame::{Attachment, INLINE_LIMIT, Payload};
use crate::sys::is_guarded;

/// These two say where the block was made, by which a copy of it is known.
const SEGMENT: usize = 0;
const OFFSET: usize = 1;
/// How many bodies it has, in the high half, and where they end.
const END: usize = 2;
/// A number from the writer.
const NOTE: usize = 3;
/// Each body is its length in bytes, and its words.
const BODIES: usize = 4;

/// A block that is mapped for writing, unless the process is guarded, and is used only through atomics.
struct Words {
    bytes: Bytes,
    start: *const AtomicU64,
}

// SAFETY: `start` points into a mapping that `bytes` keeps alive, and any thread may use it.
unsafe impl Send for Words {}
// SAFETY: it gives out only atomics.
unsafe impl Sync for Words {}

impl Words {
    fn new(bytes: Bytes) -> Result<Self> {
        let start = bytes
            .0
            .block
            .segment
            .address(bytes.0.offset..bytes.0.offset + bytes.0.len, true)?
            .cast();
        Ok(Self { bytes, start })
    }

    /// Empty in a forked child.
    #[inline(always)]
    fn get(&self) -> &[AtomicU64] {
        if self.bytes.0.generation.is_inherited() || !self.start.is_aligned() {
            return &[];
        }
        // SAFETY: the range is mapped and aligned. Both ends of a log use it only through this slice,
        // and a peer is trusted to name no other block as one.
        unsafe { std::slice::from_raw_parts(self.start, self.bytes.0.len / 8) }
    }
}

fn origin_of(span: &Span) -> [u64; 2] {
    [span.block.segment.id.word(), span.offset as u64]
}

/// The end that has made the log, and reads it once the writer has stopped.
pub struct Log {
    words: Words,
    next: usize,
}

impl Log {
    /// The bytes that a body of `len` takes in a log.
    pub fn size_of_body(len: usize) -> usize {
        8 + len.next_multiple_of(8)
    }

    /// An empty one with room for so many bytes.
    pub fn new(heap: &Arc<Heap>, capacity: usize) -> Result<Self> {
        let mut block = heap.allocate(8 * BODIES + capacity)?;
        let [segment, offset] = origin_of(block.span());
        let head = [segment, offset, BODIES as u64, u64::MAX];
        block[..8 * BODIES].copy_from_slice(bytemuck::cast_slice(&head));
        let words = Words::new(block.freeze())?;
        Ok(Self { words, next: BODIES })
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

    /// The writer's latest [note](LogWriter::note).
    pub fn note(&self) -> Option<u64> {
        self.words.get().get(NOTE).map(|it| it.load(Relaxed)).filter(|&it| it != u64::MAX)
    }

    /// Copies out the next of the bodies that have been [counted](Self::count). False if the writer
    /// has damaged it.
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
        self.next += 1 + body.len();
        true
    }

    /// [Reads](Self::read) the next body if it has exactly `len` bytes, of at most 16.
    #[inline(always)]
    pub fn read_short(&mut self, len: usize) -> Option<[u64; 2]> {
        let end = self.next + 1 + len.div_ceil(8);
        let (found, body) = self.words.get().get(self.next..end)?.split_first()?;
        if len > 16 || found.load(Relaxed) != len as u64 {
            return None;
        }
        self.next = end;
        Some([0, 1].map(|at| body.get(at).map_or(0, |it| it.load(Relaxed))))
    }
}

/// The end that appends.
pub struct LogWriter {
    words: Words,
    count: u64,
    end: usize,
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
        is_fit.then_some(Self { words, count: 0, end: BODIES })
    }

    /// False if the payload is more than a body in private memory, or there is no room. A body of
    /// `usual_len` bytes takes no loop, if that is a constant.
    #[inline(always)]
    pub fn append(&mut self, payload: &Payload, usual_len: usize) -> bool {
        let (Err(body), true) = (payload.place(), payload.is_plain()) else { return false };
        match payload.body().len() {
            len if len == usual_len => self.append_words(&body[..usual_len.div_ceil(8)], usual_len),
            len => self.append_words(body, len),
        }
    }

    #[inline(always)]
    fn append_words(&mut self, body: &[u64], body_len: usize) -> bool {
        let (words, end) = (self.words.get(), self.end + 1 + body.len());
        let Some([len, room @ ..]) = words.get(self.end..end) else { return false };
        len.store(body_len as u64, Relaxed);
        room.iter().zip(body).for_each(|(word, &value)| word.store(value, Relaxed));
        (self.count, self.end) = (self.count + 1, end);
        // Release: [appended]
        words[END].store(self.count << 32 | end as u64, Release);
        true
    }

    /// Leaves the reader a number.
    pub fn note(&self, number: u64) {
        self.words.get().get(NOTE).inspect(|it| it.store(number, Relaxed));
    }
}

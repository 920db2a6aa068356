//! A frame as the words of a ring record. `docs/protocol.md` gives the layout.

use std::sync::atomic::Ordering::Relaxed;

use smallvec::SmallVec;

use super::transfer::{Descriptor, DescriptorTransfer, Grants};
use crate::doorbell::Urgency;
use crate::frame::{Attachment, Header, INLINE_LIMIT, LINE_WORDS, Payload, SmallBody};
use crate::ring::{Consumer, LINE, Lines};
use crate::sync::AtomicU64;
use crate::{Error, Result};

/// The most descriptors in a record. A longer list goes into a block.
const INLINE_DESCRIPTORS: usize = 16;
const HEAD_WORDS: usize = 3;

/// In the last byte of the head: the first descriptor is the body.
const BODY_IN_BLOCK: u64 = 1 << 56;
/// In the last byte of the head: the only descriptor is a block that holds the real ones.
const LIST_IN_BLOCK: u64 = 1 << 57;
/// From a bridge: the contents could not be relayed, and the body says why.
const LOST: u64 = 1 << 58;
/// To a bridge: the record before this one went into the other lane.
const TURNS: u64 = 1 << 59;
/// To a bridge: where the urgency is.
const URGENCY_SHIFT: u32 = 60;
/// The only descriptor has its offset and its length in one word.
const PACKED: u64 = 1 << 62;
/// Each of the two has half of that word.
pub const PACKED_LIMIT: u64 = 1 << 32;

pub fn mark_lost(head: &mut [u64; HEAD_WORDS]) {
    head[2] |= LOST;
}

pub fn mark_for_bridge(head: &mut [u64; HEAD_WORDS], urgency: Urgency, turns: bool) {
    head[2] |= (urgency as u64) << URGENCY_SHIFT | if turns { TURNS } else { 0 };
}

/// What [`mark_for_bridge`] has written in the next record.
pub fn peek_marks(receiver: &mut Consumer) -> Option<(Urgency, bool)> {
    receiver.peek_line()?;
    receiver.skip_padding();
    let shape = receiver.peek_line()?.1[2].load(Relaxed);
    Some((Urgency::ALL[(shape >> URGENCY_SHIFT) as usize % 4], shape & TURNS != 0))
}

#[inline]
pub fn head(header: &Header, inline_len: usize) -> [u64; HEAD_WORDS] {
    let shape = u64::from(header.kind)
        | u64::from(header.flags) << 8
        | u64::from(header.depth) << 24
        | (inline_len as u64) << 32;
    [header.call, header.task, shape]
}

/// The length in words of a record with a short body. This is quicker than `div_ceil`, which must not
/// overflow.
#[inline(always)]
fn record_len(body_bytes: usize) -> usize {
    (HEAD_WORDS * 8 + body_bytes + 7) >> 3
}

/// Gives the words of a record by their places, so that they need not be put together in memory first.
#[inline(always)]
pub fn joined<const N: usize>(head: [u64; HEAD_WORDS], body: &[u64; N]) -> impl Fn(usize) -> u64 {
    move |at| if at < HEAD_WORDS { head[at] } else { body[at - HEAD_WORDS] }
}

/// The head, the body and the length of a frame that fits in one line.
#[inline(always)]
pub fn to_line<'a>(
    header: &Header,
    payload: &'a Payload,
) -> Option<([u64; HEAD_WORDS], &'a [u64; LINE_WORDS], usize)> {
    let (len, body) = payload.as_line()?;
    Some((head(header, len), body, record_len(len)))
}

/// The same for two lines.
#[inline(always)]
pub fn to_pair<'a>(
    header: &Header,
    payload: &'a Payload,
) -> Option<([u64; HEAD_WORDS], &'a [u64; 12], usize)> {
    let (len, body) = payload.long_but_small()?;
    Some((head(header, len), bytemuck::cast_ref(body), record_len(len)))
}

/// The words of a frame with one descriptor and one word of body, such as a lone buffer, packed so that they
/// fit in one line. The offset and the length must be below [`PACKED_LIMIT`].
#[inline(always)]
pub fn pack(
    header: &Header,
    [segment, place, offset, len]: Descriptor,
    (body_len, body): (usize, u64),
) -> [u64; LINE - 1] {
    let [call, task, shape] = head(header, body_len);
    [call, task, shape | 1 << 48 | PACKED, segment, place, offset << 32 | len, body]
}

/// The header, the body's length and the body in a record of `len` words, if that is one line and its header
/// is `wanted`.
#[inline(always)]
pub fn from_line(
    (len, line): (usize, &[AtomicU64; LINE - 1]),
    wanted: impl FnOnce(&Header) -> bool,
) -> Option<(Header, usize, [u64; LINE_WORDS])> {
    let [call, task, shape, a, b, c, d] = line;
    let shape = shape.load(Relaxed);
    // With any attachment, this is too large.
    let bytes = (shape >> 32) as usize;
    let header = header_of(call.load(Relaxed), task.load(Relaxed), shape);
    if bytes > LINE_WORDS * 8 || len != record_len(bytes) || !wanted(&header) {
        return None;
    }
    Some((header, bytes, [a.load(Relaxed), b.load(Relaxed), c.load(Relaxed), d.load(Relaxed)]))
}

/// The body's length and the body in a record of `len` words, if that has `head` but for the length, no
/// attachments and at most two lines.
#[inline(always)]
pub fn small_body(
    len: usize,
    ([call, task, shape, first @ ..], second): Lines<'_>,
    head: [u64; HEAD_WORDS],
) -> Option<(usize, SmallBody)> {
    let shape = shape.load(Relaxed);
    let bytes = (shape >> 32) as usize;
    let is_it = call.load(Relaxed) == head[0]
        && task.load(Relaxed) == head[1]
        && shape as u32 == head[2] as u32;
    if !is_it || bytes > size_of::<SmallBody>() || len != record_len(bytes) {
        return None;
    }
    let mut words = [0; LINE_WORDS + LINE];
    for at in 0..LINE_WORDS {
        words[at] = first[at].load(Relaxed);
    }
    if len >= LINE {
        let second = second?;
        for at in 0..LINE {
            words[LINE_WORDS + at] = second[at].load(Relaxed);
        }
    }
    Some((bytes, bytemuck::cast(words)))
}

#[inline(always)]
fn header_of(call: u64, task: u64, shape: u64) -> Header {
    Header { kind: shape as u8, flags: (shape >> 8) as u16, depth: (shape >> 24) as u8, call, task }
}

/// The blocks of one outgoing frame, counted for the peer.
#[derive(Default)]
pub struct Manifest {
    pub descriptors: SmallVec<[Descriptor; 4]>,
    pub grants: Grants,
    shape: u64,
}

impl Manifest {
    /// Fills an empty one where it stands, since it is too large to move for each frame.
    #[inline(always)]
    pub fn fill(&mut self, payload: &Payload, transfer: &mut DescriptorTransfer) -> Result<()> {
        let Self { descriptors, grants, shape } = self;
        payload.check()?;
        if let Some(bytes) = payload.block() {
            descriptors.push(transfer.grant_bytes(bytes, grants)?);
            *shape |= BODY_IN_BLOCK;
        }
        for attachment in payload.attachments() {
            descriptors.push(transfer.grant_attachment(attachment, grants)?);
        }
        if descriptors.len() > INLINE_DESCRIPTORS {
            let list = transfer.heap().copy(bytemuck::cast_slice(descriptors))?;
            descriptors.clear();
            descriptors.push(transfer.grant_bytes(&list.freeze(), grants)?);
            *shape |= LIST_IN_BLOCK;
        }
        Ok(())
    }

    pub fn describe_in(&self, head: &mut [u64; HEAD_WORDS]) {
        head[2] |= self.shape | (self.descriptors.len() as u64) << 48;
    }
}

/// Copies a frame out of its record. `None` if the record is too short to have a header.
#[inline(always)]
pub fn read(
    record: &[AtomicU64],
    payload: &mut Payload,
    transfer: &mut DescriptorTransfer,
) -> Option<Header> {
    let ([call, task, shape], rest) = record.split_first_chunk()?;
    let shape = shape.load(Relaxed);
    let inline_len = usize::from((shape >> 32) as u16);
    let descriptor_words =
        if shape & PACKED == 0 { usize::from((shape >> 48) as u8) * 4 } else { 3 };
    payload.rewind();
    if inline_len <= INLINE_LIMIT && rest.len() == descriptor_words + inline_len.div_ceil(8) {
        let (descriptors, body) = rest.split_at(descriptor_words);
        let words = bytemuck::cast_slice_mut::<_, u64>(payload.grow_to(inline_len));
        for (word, source) in words.iter_mut().zip(body) {
            *word = source.load(Relaxed);
        }
        if let [segment, place, range] = descriptors {
            let [segment, place, range] = [segment, place, range].map(|word| word.load(Relaxed));
            let descriptor = [segment, place, range / PACKED_LIMIT, range % PACKED_LIMIT];
            transfer.accept(descriptor, payload).unwrap_or_else(|it| payload.set_lost(it));
        } else if shape & (TURNS - 1) >> 48 << 48 != 0 {
            read_blocks(shape, descriptors, payload, transfer)
                .unwrap_or_else(|it| payload.set_lost(it));
        }
    } else {
        payload.set_lost(Error::malformed("the lengths in a frame's header do not add up"));
    }
    Some(header_of(call.load(Relaxed), task.load(Relaxed), shape))
}

fn read_blocks(
    shape: u64,
    words: &[AtomicU64],
    payload: &mut Payload,
    transfer: &mut DescriptorTransfer,
) -> Result<()> {
    if shape & LOST != 0 {
        return Err(Error::from_bytes(payload.body()));
    }
    let load = |words: &[AtomicU64; 4]| words.each_ref().map(|word| word.load(Relaxed));
    let mut descriptors = words.as_chunks().0.iter().map(load);
    let has_block_body = shape & BODY_IN_BLOCK != 0;
    if shape & LIST_IN_BLOCK == 0 {
        return accept_all(descriptors, has_block_body, payload, transfer);
    }
    let list = accept_bytes(descriptors.next(), transfer)?;
    let descriptors = bytemuck::try_cast_slice::<u8, Descriptor>(&list)
        .map_err(|_| Error::malformed("a list of attachments is cut short"))?;
    accept_all(descriptors.iter().copied(), has_block_body, payload, transfer)
}

/// Goes on after a failure, because each reference must be taken over in order to be released.
#[inline(always)]
fn accept_all(
    mut descriptors: impl Iterator<Item = Descriptor>,
    has_block_body: bool,
    payload: &mut Payload,
    transfer: &mut DescriptorTransfer,
) -> Result<()> {
    let mut outcome = Ok(());
    if has_block_body {
        outcome = accept_bytes(descriptors.next(), transfer).map(|it| payload.set_block(it));
    }
    for descriptor in descriptors {
        outcome = outcome.and(transfer.accept(descriptor, payload));
    }
    outcome
}

#[inline(never)]
fn accept_bytes(
    descriptor: Option<Descriptor>,
    transfer: &mut DescriptorTransfer,
) -> Result<crate::heap::Bytes> {
    let mut holder = Payload::default();
    descriptor.map(|it| transfer.accept(it, &mut holder)).transpose()?;
    let accepted = holder.pop();
    // This keeps its memory for the next payload.
    holder.clear();
    match accepted {
        Some(Attachment::Shared(bytes)) => Ok(bytes),
        _ => Err(Error::malformed("a frame lacks the block that its header announces")),
    }
}

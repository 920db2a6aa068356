//! Turns blocks into descriptors for one peer, and that peer's descriptors back into blocks.
//!
//! A segment's memfd goes over the link's socket before the first frame that names the segment,
//! so the receiver never has to wait for it.

use std::collections::{BTreeSet, VecDeque};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use smallvec::SmallVec;

use super::files::Files;
use crate::crash::Point;
use crate::doorbell::PendingWakes;
use crate::frame::{Attachment, Payload};
use crate::heap::refcounts::{BlockEntry, BlockRef};
use crate::heap::{
    Block, Bytes, BytesMut, Heap, Inbox, Segment, SegmentId, Span, Token, too_many_holders,
};
use crate::liveness::Key;
use crate::sys::is_guarded;
use crate::{Error, Result};

/// For a block: its segment; the attachment's type, entry and cell; an offset; a length.
pub type Descriptor = [u64; 4];

const SHARED: u64 = 1;
const EXCLUSIVE: u64 = 2;
const TOKEN: u64 = 3;
const FILE: u64 = 4;
const TAG: u64 = 5;
const TAKEN: u64 = 6;
/// Beside the type: the segment's memfd waits in the socket.
const INTRODUCED: u64 = 0x80;
/// Beside the exclusive type: the rest of its last page is unused.
const OWNS_LAST_PAGE: u64 = 0x40;
const TYPE: u64 = 0x3f;

fn exclusive_type(bytes: &BytesMut) -> u64 {
    EXCLUSIVE | if bytes.owns_last_page() { OWNS_LAST_PAGE } else { 0 }
}

#[inline(always)]
fn describe(span: &Span, reference: BlockRef, kind: u64) -> Descriptor {
    let place = u64::from(reference.cell) << 32 | u64::from(reference.entry.0) << 8 | kind;
    [span.block.segment.id.word(), place, span.offset as u64, span.len as u64]
}

/// A reference counted for the peer. Unless it is delivered, dropping it releases the reference.
pub struct Grant {
    reference: Option<(Arc<Segment>, BlockRef)>,
    /// Dropped after the reference, so that a token's owner hears if that was the last.
    token: Option<Token>,
}

/// The grants of one frame.
pub type Grants = SmallVec<[Grant; 2]>;

impl Grant {
    pub fn delivered(&mut self) {
        self.reference = None;
    }
}

impl Drop for Grant {
    fn drop(&mut self) {
        if let Some((segment, reference)) = &self.reference {
            segment.release(*reference);
        }
    }
}

pub struct DescriptorTransfer {
    pub file_queue: Files,
    /// The bells that passing descriptors has made due.
    pub wakes: PendingWakes,
    inbox: Arc<Inbox>,
    peer: Key,
    peer_inbox: Key,
    /// The segments that the peer has, besides its own.
    known: BTreeSet<SegmentId>,
    /// The segment of the latest block that was received. The next is likely to be in it too.
    latest: Weak<Segment>,
    files_sent: u64,
    /// Read from the socket ahead of their frames, by their numbers.
    files: VecDeque<(u64, OwnedFd)>,
}

/// A token that was counted for this end, and has not been accepted, never will be.
impl Drop for DescriptorTransfer {
    fn drop(&mut self) {
        self.inbox.lease.close();
    }
}

impl DescriptorTransfer {
    pub fn new(file_queue: Files, inbox: Inbox, peer: Key, peer_inbox: Key) -> Self {
        let (inbox, known, files) = (Arc::new(inbox), BTreeSet::new(), VecDeque::new());
        Self {
            file_queue,
            wakes: PendingWakes::default(),
            inbox,
            peer,
            peer_inbox,
            known,
            latest: Weak::new(),
            files_sent: 0,
            files,
        }
    }

    pub fn heap(&self) -> &Arc<Heap> {
        &self.inbox.heap
    }

    /// Receives the descriptors that the peer has asked to have received, and sends those that wait.
    pub fn exchange_files(&mut self) {
        if let Some(request) = self.file_queue.take_request() {
            let has_emptied = self.collect_files().is_ok();
            self.file_queue.answer(request, has_emptied, &mut self.wakes);
        }
        self.file_queue.flush(&mut self.wakes, |[id, _]| {
            SegmentId::from_word(id).into_iter().for_each(|id| _ = self.known.remove(&id));
        });
    }

    pub fn peer_has_lease(&self) -> bool {
        self.heap().liveness().is_alive(self.peer_inbox)
    }

    #[inline]
    pub fn grant_attachment(
        &mut self,
        attachment: &Attachment,
        grants: &mut Grants,
    ) -> Result<Descriptor> {
        match attachment {
            Attachment::Shared(bytes) => self.grant_bytes(bytes, grants),
            Attachment::Exclusive(bytes) => {
                bytes.deny_writes();
                self.grant(bytes.span(), exclusive_type(bytes), grants)
            }
            Attachment::Token(token) => {
                let descriptor = self.grant_in_place(token.span(), TOKEN, grants)?;
                Point::TokenGranted.pass();
                grants.last_mut().into_iter().for_each(|it| it.token = Some(token.clone()));
                Ok(descriptor)
            }
            Attachment::File(file) => self.grant_file(file),
            &Attachment::Tag([a, b, c]) => Ok([a, TAG, b, c]),
            Attachment::Taken => Ok([0, TAKEN, 0, 0]),
        }
    }

    /// Counts a buffer for a frame that is sure to be published now, if that needs no file and no copy, and
    /// it ends before `limit` in its segment.
    #[inline(always)]
    pub fn grant_at_once(&mut self, attachment: &Attachment, limit: u64) -> Option<Descriptor> {
        let (span, kind) = match attachment {
            Attachment::Shared(bytes) => (&bytes.0, SHARED),
            Attachment::Exclusive(bytes) => (bytes.span(), exclusive_type(bytes)),
            _ => return None,
        };
        let segment = &span.block.segment;
        let is_ready = ((span.offset + span.len) as u64) < limit
            && !(span.generation.is_inherited() || is_guarded())
            && segment.refcounts.liveness().is(self.heap().liveness())
            && self.peer_has(segment)
            && self.file_queue.awaited() == 0;
        let reference = if is_ready { self.count_for_peer(&span.block) } else { None };
        reference.map(|it| describe(span, it, kind))
    }

    #[inline(always)]
    fn peer_has(&self, segment: &Segment) -> bool {
        segment.id.creator == self.peer || self.known.contains(&segment.id)
    }

    #[inline(always)]
    fn count_for_peer(&self, block: &Block) -> Option<BlockRef> {
        block.segment.refcounts.mark(block.entry(), self.peer);
        let reference = block.segment.refcounts.grant(block.entry(), self.peer_inbox)?;
        Point::BlockGranted.pass();
        Some(reference)
    }

    #[cold]
    fn grant_file(&mut self, file: &OwnedFd) -> Result<Descriptor> {
        self.files_sent += 1;
        let keep = || file.try_clone().map(|it| Arc::new(it) as _);
        self.file_queue.send([0, self.files_sent], file.as_fd(), keep, &mut self.wakes)?;
        Ok([self.files_sent, FILE, 0, 0])
    }

    #[inline]
    pub fn grant_bytes(&mut self, bytes: &Bytes, grants: &mut Grants) -> Result<Descriptor> {
        self.grant(&bytes.0, SHARED, grants)
    }

    #[inline]
    fn grant(&mut self, span: &Span, kind: u64, grants: &mut Grants) -> Result<Descriptor> {
        span.generation.check()?;
        self.grant_in_place(span, kind, grants).or_else(|_| self.grant_copy(span, kind, grants))
    }

    /// For a block whose segment's descriptor is closed or cannot be sent, whose refcount table is full,
    /// that is another cluster's, or that this guarded process can still write to.
    #[cold]
    fn grant_copy(&mut self, span: &Span, kind: u64, grants: &mut Grants) -> Result<Descriptor> {
        let copy = self.heap().copy(span.as_slice())?;
        let kind = if kind == SHARED { SHARED } else { exclusive_type(&copy) };
        self.grant_in_place(&copy.freeze().0, kind, grants)
    }

    fn grant_in_place(
        &mut self,
        span: &Span,
        mut kind: u64,
        grants: &mut Grants,
    ) -> Result<Descriptor> {
        let segment = &span.block.segment;
        if !segment.refcounts.liveness().is(self.heap().liveness()) {
            return Err(Error::malformed("a handle can be used only in its own cluster"));
        }
        if span.block.is_writable.load(Relaxed) {
            return Err(Error::Exhausted("a block cannot be made read-only".into()));
        }
        if !self.peer_has(segment) {
            self.introduce(segment)?;
            Point::SegmentPassed.pass();
            kind |= INTRODUCED;
        }
        let reference = self.count_for_peer(&span.block).ok_or_else(too_many_holders)?;
        grants.push(Grant { reference: Some((segment.clone(), reference)), token: None });
        Ok(describe(span, reference, kind))
    }

    #[cold]
    fn introduce(&mut self, segment: &Segment) -> Result<()> {
        let file = segment.file().ok_or(Error::Exhausted("the segment is closed".into()))?;
        let label = [segment.id.word(), segment.len as u64];
        self.file_queue.send(label, file.as_fd(), || Ok(file.clone()), &mut self.wakes)?;
        self.note_known(segment.id);
        Ok(())
    }

    fn note_known(&mut self, id: SegmentId) {
        self.known.insert(id);
        if self.known.len().is_power_of_two() {
            self.known.retain(|&id| self.inbox.heap.has_segment(id));
        }
    }

    /// Takes over the reference that `descriptor` describes, and attaches it.
    #[inline(always)]
    pub fn accept(&mut self, descriptor: Descriptor, to: &mut Payload) -> Result<()> {
        match descriptor {
            [number, FILE, ..] => to.push(Attachment::File(self.accept_file(number)?)),
            [a, TAG, b, c] => to.push(Attachment::Tag([a, b, c])),
            [_, TAKEN, ..] => to.push(Attachment::Taken),
            [segment, place, offset, len] => self.accept_block(segment, place, offset, len, to)?,
        }
        Ok(())
    }

    #[cold]
    fn accept_file(&mut self, number: u64) -> Result<OwnedFd> {
        let collected = self.collect_files();
        // Those before it belong to frames that were never sent, or could not be read.
        self.files.retain(|file| file.0 >= number);
        if self.files.front().is_some_and(|file| file.0 == number)
            && let Some((_, file)) = self.files.pop_front()
        {
            return Ok(file);
        }
        collected.and(Err(Error::malformed("a frame names a file that was not sent")))
    }

    fn accept_block(
        &mut self,
        segment: u64,
        place: u64,
        offset: u64,
        len: u64,
        to: &mut Payload,
    ) -> Result<()> {
        let is_introduced = place & INTRODUCED != 0;
        let segment = match self.latest.upgrade() {
            Some(latest) if latest.id.word() == segment && !is_introduced => latest,
            _ => self.find(SegmentId::from_word(segment)?, is_introduced)?,
        };
        let holder = self.inbox.lease.key();
        let reference =
            BlockRef { holder, entry: BlockEntry(place as u32 >> 8), cell: (place >> 32) as u32 };
        // Its release will write to that line, which the sender has now. A block that is only read does not
        // wait for it here: a peer that could invent one could as well write to a real one.
        segment.refcounts.prefetch(reference.entry);
        let is_granted = match place & TYPE {
            SHARED => segment.refcounts.has_place_for(reference),
            _ => segment.refcounts.counts(reference),
        };
        if !is_granted {
            return Err(Error::malformed("a frame names a block that was not granted"));
        }
        let block = Block::received(self.inbox.clone(), segment, reference);
        Point::BlockAccepted.pass();
        if place & TYPE == SHARED {
            let (offset, len) = (offset as usize, len as usize);
            to.push_with(|| {
                Span::new(block, offset, len, false).map(|it| Attachment::Shared(Bytes(it)))
            })?;
        } else {
            to.push(self.open(block, place, offset, len)?);
        }
        Ok(())
    }

    /// Makes an attachment of a block that is more than shared bytes.
    #[inline(never)]
    fn open(&self, block: Block, place: u64, offset: u64, len: u64) -> Result<Attachment> {
        if place & TYPE == EXCLUSIVE {
            let own = block.segment.place(block.entry());
            if offset < own.start as u64 || offset.saturating_add(len) > own.end as u64 {
                return Err(Error::malformed("a mutable buffer lies outside its block"));
            }
        }
        let span = |writable| Span::new(block, offset as usize, len as usize, writable);
        match place & TYPE {
            EXCLUSIVE => {
                let (span, owns_last_page) = (span(true)?, place & OWNS_LAST_PAGE != 0);
                if is_guarded() && !span.has_own_pages(owns_last_page) {
                    let copy = self.heap().copy(span.as_slice());
                    return copy.inspect(BytesMut::deny_writes).map(Attachment::Exclusive);
                }
                // SAFETY: it has been made writable. They are bytes of the block that was granted, and
                // its sender is trusted to have given them up as `Link::send` demands.
                Ok(Attachment::Exclusive(unsafe {
                    BytesMut::assume_exclusive(span, owns_last_page)
                }))
            }
            TOKEN => {
                let token = Token::new(self.heap(), &span(false)?)?;
                Point::TokenAccepted.pass();
                Ok(Attachment::Token(token))
            }
            kind => Err(Error::malformed(format!("an attachment has the unknown type {kind}"))),
        }
    }

    #[inline(never)]
    fn find(&mut self, id: SegmentId, is_introduced: bool) -> Result<Arc<Segment>> {
        let is_here = !is_introduced && self.heap().segment(id)?.is_some();
        let collected = if is_here { Ok(()) } else { self.collect_files() };
        let Some(segment) = self.heap().segment(id)? else {
            return collected.and(Err(Error::malformed("a frame names an unknown segment")));
        };
        self.latest = Arc::downgrade(&segment);
        Ok(segment)
    }

    #[cold]
    fn collect_files(&mut self) -> Result<()> {
        while let Some(([id, len], fd)) = self.file_queue.receive()? {
            if id == 0 {
                self.files.push_back((len, fd));
                continue;
            }
            let id = SegmentId::from_word(id)?;
            self.heap().import(id, len as usize, fd)?;
            self.note_known(id);
        }
        Ok(())
    }
}

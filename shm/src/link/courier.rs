//! Turns blocks into descriptors for one peer, and that peer's descriptors back into blocks.
//!
//! A segment's memfd goes over the link's socket before the first frame that names the segment,
//! so the receiver never has to wait for it.

use std::collections::BTreeSet;
use std::os::fd::AsFd;
use std::sync::Arc;

use crate::frame::Attachment;
use crate::heap::ledger::{Card, Hold};
use crate::heap::{Block, Bytes, BytesMut, Heap, Inbox, Segment, SegmentId, Span};
use crate::roster::Key;
use crate::sys::Socket;
use crate::{Error, Result};

/// A segment; the attachment's type, card and cell; an offset; a length.
pub type Descriptor = [u64; 4];

const SHARED: u64 = 1;
const EXCLUSIVE: u64 = 2;
/// Beside the type: the segment's memfd waits in the socket.
const INTRODUCED: u64 = 0x80;

/// A hold counted for the peer. Unless it is delivered, dropping it takes the hold back.
pub struct Grant(Option<(Arc<Segment>, Hold)>);

impl Grant {
    pub fn delivered(mut self) {
        self.0 = None;
    }
}

impl Drop for Grant {
    fn drop(&mut self) {
        if let Some((segment, hold)) = &self.0 {
            segment.ledger.release(*hold);
        }
    }
}

pub struct Courier {
    socket: Socket,
    inbox: Arc<Inbox>,
    peer: Key,
    peer_inbox: Key,
    /// The segments that the peer has, besides its own.
    known: BTreeSet<SegmentId>,
}

impl Courier {
    pub fn new(socket: Socket, inbox: Inbox, peer: Key, peer_inbox: Key) -> Self {
        Self { socket, inbox: Arc::new(inbox), peer, peer_inbox, known: BTreeSet::new() }
    }

    pub fn heap(&self) -> &Arc<Heap> {
        &self.inbox.heap
    }

    pub fn grant_attachment(&mut self, attachment: &Attachment) -> Result<(Descriptor, Grant)> {
        match attachment {
            Attachment::Shared(bytes) => self.grant_bytes(bytes),
            Attachment::Exclusive(bytes) => self.grant(bytes.span(), EXCLUSIVE),
            Attachment::Taken => Err(Error::malformed("an attachment was already taken")),
        }
    }

    pub fn grant_bytes(&mut self, bytes: &Bytes) -> Result<(Descriptor, Grant)> {
        self.grant(&bytes.0, SHARED)
    }

    fn grant(&mut self, span: &Span, kind: u64) -> Result<(Descriptor, Grant)> {
        self.grant_in_place(span, kind).or_else(|_| {
            // Its segment's descriptor is closed or cannot be sent, or its ledger is full.
            let copy = self.heap().copy(span.as_slice())?;
            self.grant_in_place(copy.span(), kind)
        })
    }

    fn grant_in_place(&mut self, span: &Span, mut kind: u64) -> Result<(Descriptor, Grant)> {
        let segment = &span.block.segment;
        if segment.id.maker != self.peer && !self.known.contains(&segment.id) {
            self.introduce(segment)?;
            kind |= INTRODUCED;
        }
        let Some(hold) = segment.ledger.grant(span.block.card(), self.peer_inbox) else {
            return Err(Error::Exhausted("a segment's blocks have too many holders".into()));
        };
        let place = u64::from(hold.cell) << 32 | u64::from(hold.card.0) << 8 | kind;
        let descriptor = [segment.id.word(), place, span.offset as u64, span.len as u64];
        Ok((descriptor, Grant(Some((segment.clone(), hold)))))
    }

    #[cold]
    fn introduce(&mut self, segment: &Segment) -> Result<()> {
        let file = segment.file().ok_or(Error::Exhausted("the segment is closed".into()))?;
        let words = [segment.id.word(), segment.len as u64];
        match self.socket.send(bytemuck::cast_slice(&words), &[file.as_fd()]) {
            // A dead peer is its supervisor's to report, with the cause.
            Err(cause) if !matches!(cause.raw_os_error(), Some(libc::EPIPE | libc::ECONNRESET)) => {
                return Err(Error::denied("pass shared memory to a peer", cause));
            }
            _ => self.note_known(segment.id),
        }
        Ok(())
    }

    fn note_known(&mut self, id: SegmentId) {
        self.known.insert(id);
        if self.known.len().is_power_of_two() {
            self.known.retain(|&id| self.inbox.heap.has_segment(id));
        }
    }

    /// Takes over the hold that `descriptor` describes.
    pub fn accept(&mut self, descriptor: Descriptor) -> Result<Attachment> {
        let [segment, place, offset, len] = descriptor;
        let segment = self.find(SegmentId::from_word(segment)?, place & INTRODUCED != 0)?;
        let holder = self.inbox.seat.key();
        let hold = Hold { holder, card: Card(place as u32 >> 8), cell: (place >> 32) as u32 };
        if !segment.ledger.counts(hold) {
            return Err(Error::malformed("a frame names a block that was not granted"));
        }
        let block = Block::received(self.inbox.clone(), segment, hold);
        let span = |writable| Span::new(block, offset as usize, len as usize, writable);
        match place & 0xff & !INTRODUCED {
            SHARED => Ok(Attachment::Shared(Bytes(span(false)?))),
            EXCLUSIVE => {
                // SAFETY: it is mapped for writing, and by the protocol its sender has given it up.
                Ok(Attachment::Exclusive(unsafe { BytesMut::assume_exclusive(span(true)?) }))
            }
            kind => Err(Error::malformed(format!("an attachment has the unknown type {kind}"))),
        }
    }

    fn find(&mut self, id: SegmentId, introduced: bool) -> Result<Arc<Segment>> {
        if !introduced && let Some(segment) = self.heap().segment(id)? {
            return Ok(segment);
        }
        let collected = self.collect_segments();
        match self.heap().segment(id)? {
            Some(segment) => Ok(segment),
            None => collected.and(Err(Error::malformed("a frame names an unknown segment"))),
        }
    }

    #[cold]
    fn collect_segments(&mut self) -> Result<()> {
        let failed = |cause| Error::denied("receive shared memory from a peer", cause);
        while let Some(mut message) = self.socket.receive().map_err(failed)? {
            let words = bytemuck::try_pod_read_unaligned::<[u64; 2]>(&message.bytes);
            let (Ok([id, len]), Some(fd)) = (words, message.descriptors.pop()) else { break };
            let id = SegmentId::from_word(id)?;
            self.heap().import(id, len as usize, fd)?;
            self.note_known(id);
        }
        Ok(())
    }
}

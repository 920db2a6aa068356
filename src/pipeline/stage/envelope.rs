//! An item on its way through a graph.

use std::borrow::BorrowMut;
use std::sync::Arc;

use ringleader_shm::doorbell::Urgency;
use ringleader_shm::frame::{Attachment, Frame, Header, Payload};

use super::frames::{EnvelopeId, mark};
use super::position::{Part, Position};
use crate::base::slot_queue::Reusable;
use crate::base::{Error, Result};
use crate::connection::Connection;
use crate::protocol::failure;
use crate::runtime::Node;

/// The most sequences of positions that one worker tells apart.
pub(crate) const MAX_SEQUENCES: usize = 1 << 13;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Content {
    /// What is left of an item that was filtered out. It goes on, so that positions have no gaps.
    #[default]
    Nothing,
    Value,
    Error,
    /// The item at this position has gone to another worker of the stage.
    Elsewhere,
    /// An earlier worker at this end of the lane has finished the envelope of this number.
    Finished,
}

/// What few envelopes need.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Notes {
    /// The sender's state epoch, where that has changed.
    pub epoch: u32,
    /// For an edge that drops, whose items the leader routes: the hash of the item's key.
    pub key: u64,
    /// For an error that stands for the rest of a fan-out: the first part that was not sent.
    pub unsent: Option<Part>,
}

/// Envelopes are filled where they stand, and one that is only sent borrows its payload: moving what has
/// just been written stalls the CPU.
#[derive(Default)]
#[repr(align(64))]
pub(crate) struct Envelope<P = Payload> {
    pub payload: P,
    pub position: Position,
    /// As its receiver knows it.
    pub id: EnvelopeId,
    /// Merged streams have no order between them, so each has its own sequence of positions.
    pub sequence: u16,
    pub content: Content,
    /// In its receiver: the sender has had the credit for it.
    pub is_credited: bool,
    pub notes: Option<Box<Notes>>,
}

/// Whether the envelope in a frame [is plain](Envelope::is_plain).
#[inline(always)]
pub(crate) fn has_plain_value(header: &Header) -> bool {
    header.flags & 7 == Content::Value as u16 && header.depth & mark::TAGGED == 0
}

impl Envelope {
    /// Fills a blank one with the contents of a frame, but for its id.
    #[inline(always)]
    pub fn read(&mut self, header: &Header, payload: &mut Payload) -> Result<()> {
        use Content::{Elsewhere, Finished, Nothing, Value};
        const CONTENTS: [Content; 5] = [Nothing, Value, Content::Error, Elsewhere, Finished];
        self.payload.take_from(payload);
        (self.position.item, self.sequence) = (header.call, header.flags >> 3);
        self.content = CONTENTS.get(usize::from(header.flags & 7)).copied().unwrap_or_default();
        if header.depth & mark::TAGGED != 0 { self.read_tags() } else { Ok(()) }
    }

    /// The same for a frame that [has a plain value](has_plain_value).
    #[inline(always)]
    pub fn read_plain(&mut self, Frame { header, payload }: &mut Frame, id: EnvelopeId) {
        self.payload.take_from(payload);
        (self.position.item, self.sequence) = (header.call, header.flags >> 3);
        (self.content, self.id) = (Content::Value, id);
    }

    /// Fills a blank one with the contents of another. With `is_last` it takes the payload, and
    /// otherwise shares it.
    #[inline(always)]
    pub fn copy(&mut self, other: &mut Envelope<&mut Payload>, is_last: bool) {
        match is_last {
            true => self.payload.take_from(other.payload),
            false => self.payload = other.payload.share(),
        }
        self.position.set(&other.position);
        (self.sequence, self.content) = (other.sequence, other.content);
        if other.notes.is_some() {
            self.notes = other.notes.clone();
        }
    }

    #[inline(never)]
    fn read_tags(&mut self) -> Result<()> {
        self.payload.check()?;
        let mut tag = || match self.payload.pop() {
            Some(Attachment::Tag(words)) => Ok(words),
            _ => Err(Error::invalid("an envelope lacks its position")),
        };
        let [counts, key, unsent] = tag()?;
        let part = |_| tag().map(|[index, count, _]| Part { index, count });
        self.position.parts = (0..counts >> 32).map(part).collect::<Result<_>>()?;
        let unsent =
            (unsent > 0).then_some(Part { index: unsent >> 32, count: (unsent as u32).into() });
        let has_notes = counts as u32 > 0 || key > 0 || unsent.is_some();
        self.notes = has_notes.then(|| Box::new(Notes { epoch: counts as u32, key, unsent }));
        Ok(())
    }

    /// Whether it is a value with nothing to say but its number.
    #[inline(always)]
    pub fn is_plain(&self) -> bool {
        self.content == Content::Value && self.notes.is_none() && self.position.parts.is_empty()
    }

    /// The error that it holds.
    pub fn error(&self) -> Error {
        failure::decode(&mut self.payload.share())
    }

    /// About how much memory it keeps in use.
    #[inline]
    pub fn weight(&self) -> usize {
        let private = if self.payload.block().is_none() { self.payload.body().len() } else { 0 };
        size_of::<Self>() + private + self.payload.shared_len()
    }
}

impl<P: BorrowMut<Payload>> Envelope<P> {
    #[inline(always)]
    pub fn new(payload: P, content: Content) -> Self {
        let (position, id) = Default::default();
        Self { payload, position, id, sequence: 0, content, is_credited: false, notes: None }
    }

    /// Sends it in a frame of this kind, marks and `task`. Returns whether that waits for room in the
    /// ring. Its own copy of an exclusive attachment must stay unused.
    #[inline(always)]
    pub fn send(
        &mut self,
        (node, to): (&Node, &Arc<Connection>),
        (kind, marks, task): (u8, u8, u64),
        urgency: Urgency,
    ) -> Result<bool> {
        let (call, flags) = (self.position.item, self.sequence << 3 | self.content as u16);
        if self.position.parts.is_empty() && self.notes.is_none() {
            let header = Header { kind, flags, depth: marks, call, task };
            return node.send_stream(to, &header, self.payload.borrow(), urgency);
        }
        self.send_with_tags(
            (node, to),
            &Header { kind, flags, depth: marks | mark::TAGGED, call, task },
            urgency,
        )
    }

    #[inline(never)]
    fn send_with_tags(
        &mut self,
        (node, to): (&Node, &Arc<Connection>),
        header: &Header,
        urgency: Urgency,
    ) -> Result<bool> {
        let tags = self.push_tags();
        let sent = node.send_stream(to, header, self.payload.borrow(), urgency);
        (0..tags).for_each(|_| drop(self.payload.borrow_mut().pop()));
        sent
    }

    /// For one that could not be sent: makes it an error that needs no room in the heap, and sends that.
    #[cold]
    pub fn send_error(
        &mut self,
        error: &Error,
        to: (&Node, &Arc<Connection>),
        frame: (u8, u8, u64),
    ) -> Result<bool> {
        (self.content, *self.payload.borrow_mut()) = (Content::Error, failure::encode_short(error));
        self.send(to, frame, Urgency::Urgent)
    }

    fn push_tags(&mut self) -> usize {
        let (parts, Notes { epoch, key, unsent }) = (&self.position.parts, self.notes());
        let counts = (parts.len() as u64) << 32 | u64::from(epoch);
        let last = [counts, key, unsent.map_or(0, |part| part.index << 32 | part.count)];
        let tags = parts.iter().rev().map(|part| [part.index, part.count, 0]).chain([last]);
        tags.for_each(|tag| self.payload.borrow_mut().push(Attachment::Tag(tag)));
        parts.len() + 1
    }

    #[inline]
    pub fn notes(&self) -> Notes {
        self.notes.as_deref().copied().unwrap_or_default()
    }

    /// One that tells another worker of a stage not to wait for this position.
    pub fn elsewhere(&self) -> Envelope {
        let (position, sequence) = (self.position.clone(), self.sequence);
        Envelope { position, sequence, content: Content::Elsewhere, ..Envelope::default() }
    }

    pub fn set_error(&mut self, error: &Error) {
        (self.content, *self.payload.borrow_mut()) = (Content::Error, failure::encode(error));
    }
}

impl Reusable for Envelope {
    #[inline(always)]
    fn clear(&mut self) {
        self.payload.clear();
        self.position.parts.clear();
        (self.content, self.is_credited) = (Content::Nothing, false);
        if self.notes.is_some() {
            self.notes = None;
        }
    }
}

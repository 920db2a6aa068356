//! An item on its way through a graph.

use ringleader_shm::frame::{Attachment, Header, Payload};

use super::frames::{EnvelopeId, mark};
use super::position::{Part, Position};
use crate::base::{Error, Result};
use crate::protocol::failure;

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

#[derive(Default)]
pub(crate) struct Envelope {
    pub payload: Payload,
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

impl Envelope {
    /// Takes the contents out of a frame.
    #[inline(always)]
    pub fn read(header: &Header, payload: &mut Payload) -> Result<Self> {
        use Content::{Elsewhere, Finished, Nothing, Value};
        const CONTENTS: [Content; 5] = [Nothing, Value, Content::Error, Elsewhere, Finished];
        let mut envelope = Self {
            payload: std::mem::take(payload),
            position: Position::of(header.call),
            id: EnvelopeId::from_word(header.task),
            sequence: header.flags >> 3,
            content: CONTENTS.get(usize::from(header.flags & 7)).copied().unwrap_or_default(),
            is_credited: false,
            notes: None,
        };
        if header.depth & mark::TAGGED != 0 {
            envelope.read_tags()?;
        }
        Ok(envelope)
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

    /// Gives `send` its frame, whose header has the `kind`, the marks and the `task` of `header`. If
    /// that fails it becomes an error, which `explain` makes of the cause, and is sent as that.
    ///
    /// Its own copy of an exclusive attachment must stay unused.
    #[inline(always)]
    pub fn send<R>(
        &mut self,
        header: Header,
        send: impl Fn(&Header, &Payload) -> Result<R>,
        explain: impl FnOnce(Error) -> Error,
    ) -> Result<R> {
        self.send_as_is(header, &send).or_else(|cause| {
            (self.content, self.payload) = (Content::Error, failure::encode_short(&explain(cause)));
            self.send_as_is(header, &send)
        })
    }

    #[inline(always)]
    pub fn send_as_is<R>(
        &mut self,
        mut header: Header,
        send: impl Fn(&Header, &Payload) -> Result<R>,
    ) -> Result<R> {
        (header.call, header.flags) =
            (self.position.item, self.sequence << 3 | self.content as u16);
        if self.position.parts.is_empty() && self.notes.is_none() {
            return send(&header, &self.payload);
        }
        header.depth |= mark::TAGGED;
        let tags = self.push_tags();
        let sent = send(&header, &self.payload);
        (0..tags).for_each(|_| drop(self.payload.pop()));
        sent
    }

    #[inline(never)]
    fn push_tags(&mut self) -> usize {
        let (parts, Notes { epoch, key, unsent }) = (&self.position.parts, self.notes());
        let counts = (parts.len() as u64) << 32 | u64::from(epoch);
        let last = [counts, key, unsent.map_or(0, |part| part.index << 32 | part.count)];
        let tags = parts.iter().rev().map(|part| [part.index, part.count, 0]).chain([last]);
        tags.for_each(|tag| self.payload.push(Attachment::Tag(tag)));
        parts.len() + 1
    }

    #[inline]
    pub fn notes(&self) -> Notes {
        self.notes.as_deref().copied().unwrap_or_default()
    }

    /// One that tells another worker of a stage not to wait for this position.
    pub fn elsewhere(&self) -> Self {
        let (position, sequence) = (self.position.clone(), self.sequence);
        Self { position, sequence, content: Content::Elsewhere, ..Self::default() }
    }

    /// A copy, less any `BufferMut`.
    pub fn share(&self) -> Self {
        let (payload, position) = (self.payload.share(), self.position.clone());
        Self { payload, position, notes: self.notes.clone(), ..*self }
    }

    pub fn set_error(&mut self, error: &Error) {
        (self.content, self.payload) = (Content::Error, failure::encode(error));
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

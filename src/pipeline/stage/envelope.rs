//! An item on its way through a pipeline.

use std::sync::Arc;

use ringleader_shm::doorbell::Urgency;
use ringleader_shm::frame::{Attachment, Payload};
use rkyv::{Archive, Deserialize, Serialize};
use smallvec::{SmallVec, smallvec};

use crate::base::{Error, Result, WorkerId};
use crate::connection::Connection;
use crate::protocol::completions::CallId;
use crate::protocol::failure;
use crate::protocol::message::Message;
use crate::runtime::Node;

/// There is mostly one.
pub(crate) type Few<T> = SmallVec<[T; 1]>;

/// One of the `count` things that something has fanned out into. A count of zero stands for a
/// single one, of something that had no value.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Archive, Serialize, Deserialize)]
pub(crate) struct Part {
    pub index: u64,
    pub count: u64,
}

/// Where an envelope belongs in the output. Positions sort in that order.
#[derive(
    Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Archive, Serialize, Deserialize,
)]
pub(crate) struct Position {
    /// The number of the item that went in.
    pub item: u64,
    /// One for each fan-out or fork that has not been joined yet.
    pub parts: Vec<Part>,
}

impl Position {
    /// What it is a part of.
    pub fn parent(&self) -> Self {
        Self { item: self.item, parts: self.parts.split_last().map_or(&[][..], |it| it.1).to_vec() }
    }

    pub fn is_within(&self, other: &Self) -> bool {
        self.item == other.item && self.parts.starts_with(&other.parts)
    }

    /// How many envelopes its parent has become.
    pub fn siblings(&self) -> u64 {
        self.parts.last().map_or(1, |part| part.count.max(1))
    }

    /// The next position, less the first parts of fan-outs whose counts are not known yet.
    pub fn successor(mut self) -> Self {
        while let Some(Part { index, count }) = self.parts.pop() {
            if index + 1 < count {
                self.parts.push(Part { index: index + 1, count });
                return self;
            }
        }
        self.item += 1;
        self
    }

    /// Whether it is the very first position within `other`.
    pub fn begins(&self, other: &Self) -> bool {
        self.is_within(other) && self.parts[other.parts.len()..].iter().all(|part| part.index == 0)
    }
}

/// How a stage, or the source, adds to the position of what it works on.
#[derive(Clone, Copy, Default, Archive, Serialize, Deserialize)]
pub(crate) struct Shape {
    pub fans_out: bool,
    /// The stages after it are two branches, which both get each envelope.
    pub forks: bool,
}

impl Shape {
    /// The positions of the envelopes for `count` results of `input`.
    pub fn outputs(self, input: Position, count: u64) -> impl Iterator<Item = Position> {
        let branches = if self.forks { 2 } else { 1 };
        (0..count.max(1) * branches).map(move |nth| {
            let mut position = input.clone();
            position.parts.extend(self.fans_out.then_some(Part { index: nth / branches, count }));
            position.parts.extend(self.forks.then_some(Part { index: nth % branches, count: 2 }));
            position
        })
    }

    /// The other way round: the input, and its count of results.
    pub fn input(self, mut output: Position) -> (Position, u64) {
        self.forks.then(|| output.parts.pop());
        let count =
            self.fans_out.then(|| output.parts.pop()).flatten().map_or(1, |part| part.count);
        (output, count)
    }

    /// The envelopes for what has come of `input`: results, an error, or `None` if it had no value.
    pub fn envelopes(
        self,
        input: Position,
        mut results: Option<Result<Few<Payload>>>,
    ) -> Few<Envelope> {
        if let (false, false, Some(Ok(values))) = (self.fans_out, self.forks, &mut results)
            && let Some(value) = values.pop()
        {
            return smallvec![Envelope::new(input, (Content::Value, value))];
        }
        let can_go =
            |values: Few<Payload>| match self.forks && values.iter().any(Payload::is_exclusive) {
                true => Err(Error::invalid(
                    "a `BufferMut` cannot go to both branches of a fork: freeze it",
                )),
                false => Ok(values),
            };
        let (count, contents) = match results.map(|results| results.and_then(can_go)) {
            None => (0, Vec::new()),
            Some(Err(error)) => (1, vec![(Content::Error, failure::encode(&error))]),
            Some(Ok(values)) => {
                let count = values.len().max(1) as u64;
                let copies =
                    |value: Payload| self.forks.then(|| value.share()).into_iter().chain([value]);
                (
                    count,
                    values.into_iter().flat_map(copies).map(|it| (Content::Value, it)).collect(),
                )
            }
        };
        let contents = contents.into_iter().chain(std::iter::repeat_with(Default::default));
        self.outputs(input, count)
            .zip(contents)
            .map(|(position, it)| Envelope::new(position, it))
            .collect()
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Content {
    #[default]
    Nothing,
    Value,
    Error,
}

pub(crate) struct Envelope {
    pub position: Position,
    pub content: Content,
    pub payload: Payload,
    pub sender: WorkerId,
    /// It rises with each envelope of that sender, by which a second copy is known.
    pub number: u64,
    pub target: WorkerId,
    /// Its sender waits to hear that there is room for another.
    pub wants_credit: bool,
    /// It is the last that its sender makes of one input.
    pub is_last: bool,
}

const NUMBER_BITS: u32 = 48;

impl Envelope {
    /// One that has no sender and no target yet.
    pub fn new(position: Position, (content, payload): (Content, Payload)) -> Self {
        let nobody = WorkerId(0);
        Self {
            position,
            content,
            payload,
            sender: nobody,
            number: 0,
            target: nobody,
            wants_credit: false,
            is_last: false,
        }
    }

    /// The id in a worker's running-job record while it works on this envelope. No call has such an id.
    pub fn record_id(&self) -> CallId {
        CallId(
            1 << 62 | (self.sender.get() << 40 | self.number & ((1 << 40) - 1)) & ((1 << 61) - 1),
        )
    }

    /// Sends it. If that fails it goes as an error instead, which `explain` makes of the cause.
    pub fn send(
        &mut self,
        (node, to): (&Node, &Arc<Connection>),
        message: Message,
        urgency: Urgency,
        explain: impl FnOnce(Error) -> Error,
    ) -> Result<()> {
        self.send_as_is((node, to), message, urgency).or_else(|cause| {
            (self.content, self.payload) = (Content::Error, failure::encode_short(&explain(cause)));
            self.send_as_is((node, to), message, urgency)
        })
    }

    /// Its own copy of an exclusive attachment must stay unused, unless `to` dies before it starts.
    fn send_as_is(
        &mut self,
        (node, to): (&Node, &Arc<Connection>),
        message: Message,
        urgency: Urgency,
    ) -> Result<()> {
        let flags =
            self.content as u64 | u64::from(self.wants_credit) << 2 | u64::from(self.is_last) << 3;
        let marks = (self.position.parts.len() as u64) << 4 | flags;
        let parts = self.position.parts.iter().map(|part| [part.index, part.count, 0]);
        let route = self.sender.get() << 32 | self.target.get();
        let tags = parts.chain([[self.position.item, marks << NUMBER_BITS | self.number, route]]);
        tags.for_each(|tag| self.payload.push(Attachment::Tag(tag)));
        let sent = node.tell(to, message, &mut self.payload, urgency);
        if urgency != Urgency::Silent {
            // This tells the receiver where the sender runs, which it decides by how to wait.
            to.shares_cpu();
        }
        (0..=self.position.parts.len()).for_each(|_| drop(self.payload.pop()));
        sent
    }

    pub fn read(mut payload: Payload) -> Result<Self> {
        payload.check()?;
        let mut tag = || match payload.pop() {
            Some(Attachment::Tag(words)) => Ok(words),
            _ => Err(Error::invalid("an envelope lacks its position")),
        };
        let [item, word, route] = tag()?;
        let marks = word >> NUMBER_BITS;
        let part = |_| tag().map(|[index, count, _]| Part { index, count });
        let mut parts = (0..marks >> 4).map(part).collect::<Result<Vec<_>>>()?;
        parts.reverse();
        Ok(Self {
            position: Position { item, parts },
            content: [Content::Nothing, Content::Value, Content::Error, Content::Error]
                [marks as usize & 3],
            payload,
            sender: WorkerId(route >> 32),
            number: word & ((1 << NUMBER_BITS) - 1),
            target: WorkerId(route & u64::from(u32::MAX)),
            wants_credit: marks & 4 != 0,
            is_last: marks & 8 != 0,
        })
    }
}

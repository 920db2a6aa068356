//! A frame as a message. Its header and its body are the bytes that were in the ring; only what is
//! in the shared heap is described anew.

use std::sync::Arc;

use ringleader_shm::doorbell::Urgency;
use ringleader_shm::frame::{Attachment, Header, INLINE_LIMIT, Payload};
use ringleader_shm::heap::{Bytes, Heap};
use ringleader_shm::link::{Lane, Relayed};
use serde::{Deserialize, Serialize};

use super::exports::Exports;
use super::imports::{Imports, Incoming};
use super::network::Network;
use super::tokens::Tokens;
use crate::message::{self, BlockEvent, Control, HostId, TunnelId, tag};
use crate::{Error, Result};

/// A block up to this size travels in its frame's message.
const SMALL: usize = 16 << 10;
/// So many bytes of one frame's blocks do.
const SMALL_TOTAL: usize = 64 << 10;
const MAX_ATTACHMENTS: usize = 1 << 18;
/// The tunnel, the lane and urgency, the header, and the length of the body.
const HEAD: usize = 8 + 1 + 20 + 2;

#[derive(Serialize, Deserialize)]
enum Piece<'a> {
    Small {
        is_exclusive: bool,
        #[serde(with = "serde_bytes")]
        bytes: &'a [u8],
    },
    /// It comes in chunks. Unless it is exclusive, the receiver keeps it.
    Large {
        is_exclusive: bool,
        id: u64,
        len: usize,
    },
    Kept {
        id: u64,
        offset: usize,
        len: usize,
    },
    Token(#[serde(with = "serde_bytes")] &'a [u8]),
    Tag([u64; 3]),
    Taken,
}

/// What follows the body, unless the frame is plain.
#[derive(Serialize, Deserialize)]
enum Rest<'a> {
    Pieces {
        #[serde(borrow)]
        body: Option<Piece<'a>>,
        attachments: Vec<Piece<'a>>,
    },
    Lost(Vec<u8>),
}

#[inline]
fn write(
    out: &mut Vec<u8>,
    tunnel: TunnelId,
    relayed: &Relayed,
    body: &[u8],
    rest: Option<&Rest<'_>>,
) {
    let Header { kind, flags, depth, call, task } = relayed.header;
    let mut head = [0; HEAD];
    head[..8].copy_from_slice(&tunnel.to_le_bytes());
    head[8] = relayed.lane as u8 | (relayed.urgency as u8) << 1;
    head[9..17].copy_from_slice(&call.to_le_bytes());
    head[17..25].copy_from_slice(&task.to_le_bytes());
    [head[25], head[28]] = [kind, depth];
    head[26..28].copy_from_slice(&flags.to_le_bytes());
    head[29..].copy_from_slice(&(body.len() as u16).to_le_bytes());
    message::write(out, tag::FRAME, |out| {
        out.extend_from_slice(&head);
        out.extend_from_slice(body);
        rest.into_iter().for_each(|rest| message::encode(rest, out));
    });
}

/// A message's tunnel and frame, and its bytes after the body. The body is put in `payload`.
#[inline]
pub fn read<'a>(message: &'a [u8], payload: &mut Payload) -> Option<(TunnelId, Relayed, &'a [u8])> {
    let (tunnel, message) = message.split_first_chunk()?;
    let (&marks, message) = message.split_first()?;
    let (call, message) = message.split_first_chunk()?;
    let (task, message) = message.split_first_chunk()?;
    let (&[kind, a, b, depth, c, d], message) = message.split_first_chunk()?;
    let len = Some(u16::from_le_bytes([c, d]).into()).filter(|&len| len <= INLINE_LIMIT)?;
    let (body, rest) = message.split_at_checked(len)?;
    payload.set_body(body);
    let [tunnel, call, task] = [*tunnel, *call, *task].map(u64::from_le_bytes);
    let header = Header { kind, flags: u16::from_le_bytes([a, b]), depth, call, task };
    let (lane, urgency) =
        (Lane::BOTH[usize::from(marks & 1)], Urgency::ALL[usize::from(marks >> 1 & 3)]);
    Some((tunnel, Relayed { lane, header, urgency }, rest))
}

/// The blocks that go to one host, and those that come from it.
#[derive(Default)]
pub struct Blocks {
    pub exports: Exports,
    pub imports: Imports,
}

/// What the contents of a frame to or from `host` pass through.
pub struct AttachmentTranslator<'a> {
    pub host: HostId,
    pub heap: &'a Arc<Heap>,
    pub blocks: &'a mut Blocks,
    pub tokens: &'a mut Tokens,
    pub network: &'a mut Network,
    /// The most bytes that the other host is asked to keep.
    pub most_kept: usize,
}

#[inline]
pub fn send_plain(
    network: &mut Network,
    host: HostId,
    tunnel: TunnelId,
    relayed: &Relayed,
    body: &[u8],
) {
    network.outbox(host).into_iter().for_each(|out| write(out, tunnel, relayed, body, None));
}

impl AttachmentTranslator<'_> {
    /// Empties the payload.
    pub fn send(&mut self, tunnel: TunnelId, relayed: &Relayed, payload: &mut Payload) {
        let refuse = |why: String| Err(ringleader_shm::Error::TooLarge(why));
        let can_go = payload.check().and_then(|()| match payload.attachments() {
            all if all.len() > MAX_ATTACHMENTS => refuse(format!(
                "at most {MAX_ATTACHMENTS} buffers and handles go to another host at once"
            )),
            all if all.iter().any(|it| matches!(it, Attachment::File(_))) => {
                refuse("a descriptor cannot go to another host".into())
            }
            _ => Ok(()),
        });
        match can_go {
            _ if self.network.is_gone(self.host) => {}
            Ok(()) => self.send_pieces(tunnel, relayed, payload),
            Err(error) => self.write(tunnel, relayed, &[], &Rest::Lost(error.to_bytes())),
        }
        payload.clear();
    }

    fn write(&mut self, tunnel: TunnelId, relayed: &Relayed, body: &[u8], rest: &Rest<'_>) {
        self.network
            .outbox(self.host)
            .into_iter()
            .for_each(|it| write(it, tunnel, relayed, body, Some(rest)));
    }

    fn send_pieces(&mut self, tunnel: TunnelId, relayed: &Relayed, payload: &mut Payload) {
        let attachments = payload.parts().1.map(std::mem::take).unwrap_or_default();
        let freeze = |attachment| match attachment {
            Attachment::Exclusive(bytes) => (Attachment::Shared(bytes.freeze()), true),
            other => (other, false),
        };
        let attachments: Vec<_> = attachments.into_iter().map(freeze).collect();
        self.blocks.exports.sweep(false, self.heap, self.host, self.network);
        let mut room = SMALL_TOTAL;
        let body = payload.block().map(|bytes| self.piece_for(tunnel, bytes, false, &mut room));
        let describe = attachments.iter().map(|(attachment, is_exclusive)| match attachment {
            Attachment::Shared(bytes) => self.piece_for(tunnel, bytes, *is_exclusive, &mut room),
            Attachment::Token(token) => {
                self.tokens.export(token, self.host);
                Piece::Token(token.label())
            }
            Attachment::Tag(words) => Piece::Tag(*words),
            _ => Piece::Taken,
        });
        let inline = if body.is_some() { &[] } else { payload.body() };
        let rest = Rest::Pieces { body, attachments: describe.collect() };
        self.write(tunnel, relayed, inline, &rest);
        self.blocks.exports.trim(self.most_kept, self.host, self.network);
    }

    fn piece_for<'b>(
        &mut self,
        tunnel: TunnelId,
        bytes: &'b Bytes,
        is_exclusive: bool,
        room: &mut usize,
    ) -> Piece<'b> {
        let (exports, len) = (&mut self.blocks.exports, bytes.len());
        let fingerprint = (!is_exclusive).then(|| bytes.fingerprint());
        if let Some((id, offset)) = fingerprint.as_ref().and_then(|it| exports.find(it)) {
            Piece::Kept { id, offset, len }
        } else if len <= SMALL.min(*room) {
            *room -= len;
            Piece::Small { is_exclusive, bytes }
        } else {
            Piece::Large { is_exclusive, id: exports.add(tunnel, bytes.clone(), fingerprint), len }
        }
    }

    /// Takes in the `rest` of a frame whose body is in `payload`.
    pub fn receive(&mut self, rest: &[u8], mut payload: Payload) -> Result<Contents> {
        let (body, attachments) = match message::decode(rest)? {
            Rest::Pieces { body, attachments } => (body, attachments),
            Rest::Lost(error) => {
                payload.set_lost(ringleader_shm::Error::from_bytes(&error));
                return Ok(payload.into());
            }
        };
        let has_block = body.is_some();
        let parts = body.into_iter().chain(attachments).map(|piece| self.part_for(piece));
        Ok(Contents { parts: parts.collect::<Result<_>>()?, payload, has_block })
    }

    fn part_for(&mut self, piece: Piece<'_>) -> Result<Part> {
        Ok(match piece {
            Piece::Small { is_exclusive: true, bytes } => {
                Part::Here(self.heap.copy(bytes).map(Attachment::Exclusive))
            }
            Piece::Small { bytes, .. } => {
                Part::Here(self.heap.copy(bytes).map(|it| Attachment::Shared(it.freeze())))
            }
            Piece::Large { len: 0, .. } => return Err(Error::malformed()),
            Piece::Large { is_exclusive, id, len } => {
                let block = self.blocks.imports.announce(id, len, !is_exclusive, self.heap);
                if block.has_failed() {
                    self.network.tell(self.host, Control::Block(BlockEvent::Unkept(id)));
                }
                if is_exclusive { Part::Exclusive(block) } else { Part::Shared(block, 0, len) }
            }
            Piece::Kept { id, offset, len } => {
                Part::Shared(self.blocks.imports.find(id)?, offset, len)
            }
            Piece::Token(label) => Part::Here(
                self.tokens
                    .import(label, self.host, self.heap, self.network)
                    .map(Attachment::Token),
            ),
            Piece::Tag(words) => Part::Here(Ok(Attachment::Tag(words))),
            Piece::Taken => Part::Here(Ok(Attachment::Taken)),
        })
    }
}

enum Part {
    Here(ringleader_shm::Result<Attachment>),
    Exclusive(Incoming),
    /// With an offset and a length.
    Shared(Incoming, usize, usize),
}

/// A payload whose blocks may still be on their way.
pub struct Contents {
    payload: Payload,
    parts: Vec<Part>,
    /// The first part is the body.
    has_block: bool,
}

impl From<Payload> for Contents {
    fn from(payload: Payload) -> Self {
        Self { payload, parts: Vec::new(), has_block: false }
    }
}

impl Contents {
    pub fn is_whole(&self) -> bool {
        self.parts.iter().rev().all(|part| match part {
            Part::Here(_) => true,
            Part::Exclusive(block) | Part::Shared(block, ..) => block.is_whole(),
        })
    }

    pub fn into_payload(self) -> Payload {
        let Self { mut payload, parts, has_block } = self;
        let attachments = parts.into_iter().map(|part| match part {
            Part::Here(attachment) => attachment,
            Part::Exclusive(block) => block.take().map(Attachment::Exclusive),
            Part::Shared(block, offset, len) => block.share(offset, len).map(Attachment::Shared),
        });
        match attachments.collect::<ringleader_shm::Result<Vec<_>>>() {
            Ok(mut attachments) => {
                if has_block && let Attachment::Shared(body) = attachments.remove(0) {
                    payload.set_block(body);
                }
                payload.attach(attachments);
            }
            Err(error) => payload.set_lost(error),
        }
        payload
    }
}

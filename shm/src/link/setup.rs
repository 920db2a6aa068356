//! Lays out a link's memory and joins its two ends.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, OnceLock};

use super::cursor::CURSORS;
use super::files::{self, Files};
use super::port::{BELL_BYTES, CURSORS_AT, FILES, PeerBells, Port, STATUS_WORDS};
use super::sender::Sender;
use super::transfer::DescriptorTransfer;
use super::{Lane, Link, LinkOffer};
use crate::doorbell::{Bells, Notifier, PendingWakes, Sleepers};
use crate::heap::{Heap, Inbox};
use crate::liveness::{Key, Lease};
use crate::ring::{CONTROL_WORDS, Consumer, LINE, Producer, Ring};
use crate::sync::{AtomicU64, Atomics};
use crate::sys::{MemoryFile, Socket};
use crate::{Error, Result};

const RING_WORDS: usize = if cfg!(loom) { 4 * LINE } else { (128 << 10) / 8 };
/// A ring's control words, then its sleepers.
const LANE_WORDS: usize = 8 * LINE;
const STATUS_AT: usize = 4 * LANE_WORDS;
const RINGS_AT: usize = (STATUS_AT + 2 * STATUS_WORDS).next_multiple_of(512);
const LINK_BYTES: usize = (RINGS_AT + 4 * RING_WORDS) * 8;

/// What all the links of one member of a cluster share.
pub struct Endpoint {
    heap: Arc<Heap>,
    bells: Bells,
    bell_file: MemoryFile,
}

impl Endpoint {
    /// A new endpoint in the process that owns `heap`.
    pub fn new(heap: Arc<Heap>) -> Result<Self> {
        let bell_file = MemoryFile::create("ringleader-bells", BELL_BYTES)?;
        Ok(Self { heap, bells: Bells::new(Atomics::over(bell_file.map_all()?)), bell_file })
    }

    /// This process's heap.
    pub fn heap(&self) -> &Arc<Heap> {
        &self.heap
    }

    /// The bells that this endpoint's threads sleep on.
    pub fn bells(&self) -> &Bells {
        &self.bells
    }

    /// The descriptor of the bells, for a peer's [`Introduction`].
    pub fn bell_file(&self) -> BorrowedFd<'_> {
        self.bell_file.as_fd()
    }

    /// Begins a new link. The peer needs the returned file to [accept](Self::accept) it.
    pub fn offer(&self) -> Result<(HalfLink, MemoryFile)> {
        let file = MemoryFile::create("ringleader-link", LINK_BYTES)?;
        Ok((self.half(&file, 0, self.heap.admit()?)?, file))
    }

    /// Begins the other end of an offered link.
    pub fn accept(&self, file: OwnedFd) -> Result<HalfLink> {
        self.half(&MemoryFile::adopt(file, LINK_BYTES)?, 1, self.heap.admit()?)
    }

    /// Makes a link without waiting for its peer: that process, or else whichever bridge gets the
    /// offer. Frames can be sent at once, and are read when it is [taken up](Self::accept_offer).
    ///
    /// A bridge must [move](Lease::move_under) the offer's lease, which until then lasts only as
    /// long as this end.
    pub fn offer_link(&self, peer: Option<Key>) -> Result<((Link, Port), LinkOffer)> {
        let failed = |cause| Error::denied("make a link", cause);
        let (half, rings) = self.offer()?;
        let (ours, theirs) = Socket::pair().map_err(failed)?;
        let copy = |file: BorrowedFd<'_>| file.try_clone_to_owned().map_err(failed);
        let offer = LinkOffer {
            files: [copy(rings.as_fd())?, theirs.into(), copy(self.bell_file())?],
            offerer_inbox: half.inbox(),
            lease: self.heap.liveness().admit(peer.or(Some(half.inbox())))?,
        };
        // The key of an inbox has made no segment, so a bridge is sent every one.
        let inbox = offer.lease.key();
        Ok((half.complete(ours, peer.unwrap_or(inbox), inbox, OnceLock::new()), offer))
    }

    /// Makes the other end of an offered link. The offerer, if it is known as `peer`, is not sent
    /// its own segments. It needs this end's [bells](Port::learn_bells).
    pub fn accept_offer(&self, offer: LinkOffer, peer: Option<Key>) -> Result<(Link, Port)> {
        let LinkOffer { files: [rings, socket, bells], offerer_inbox, lease } = offer;
        let half = self.half(&MemoryFile::adopt(rings, LINK_BYTES)?, 1, lease)?;
        let process = peer.unwrap_or(offerer_inbox);
        half.join(socket.into(), Introduction { process, inbox: offerer_inbox, bells })
    }

    fn half(&self, file: &MemoryFile, side: usize, lease: Lease) -> Result<HalfLink> {
        let inbox = Inbox { lease, heap: self.heap.clone() };
        Ok(HalfLink { words: Atomics::over(file.map_all()?), side, inbox })
    }
}

/// What one end of a link must learn about the other.
#[derive(Debug)]
pub struct Introduction {
    /// The peer's [`Heap::key`].
    pub process: Key,
    /// The peer's [`HalfLink::inbox`].
    pub inbox: Key,
    /// The peer's [`Endpoint::bell_file`].
    pub bells: OwnedFd,
}

/// One end of a link that does not know its peer yet.
pub struct HalfLink {
    words: Atomics<AtomicU64>,
    side: usize,
    inbox: Inbox,
}

impl HalfLink {
    /// The key under which this end holds what it receives.
    pub fn inbox(&self) -> Key {
        self.inbox.lease.key()
    }

    /// Completes this end.
    pub fn join(self, socket: Socket, peer: Introduction) -> Result<(Link, Port)> {
        Ok(self.complete(socket, peer.process, peer.inbox, PeerBells::open(peer.bells)?.into()))
    }

    fn complete(
        self,
        socket: Socket,
        peer: Key,
        peer_inbox: Key,
        peer_bells: OnceLock<PeerBells>,
    ) -> (Link, Port) {
        let (ours, theirs) = (self.side, 1 - self.side);
        let lanes = Lane::BOTH;
        let receivers = lanes.map(|lane| Consumer::new(self.ring(theirs, lane)));
        let port = Port {
            probes: receivers.each_ref().map(Consumer::probe),
            sleepers: lanes.map(|lane| self.sleepers(theirs, lane)),
            peer_bells,
            cursors: self.part(STATUS_AT + ours * STATUS_WORDS + CURSORS_AT, CURSORS),
            status: self.part(STATUS_AT + ours * STATUS_WORDS, STATUS_WORDS),
            peer_status: self.part(STATUS_AT + theirs * STATUS_WORDS, STATUS_WORDS),
        };
        let sender = |lane| {
            let notifier = Notifier::new(self.sleepers(ours, lane));
            Sender::new(Producer::new(self.ring(ours, lane)), notifier, lane == Lane::Control)
        };
        let [our_words, their_words] = [ours, theirs]
            .map(|side| self.part(STATUS_AT + side * STATUS_WORDS + FILES, files::WORDS));
        let file_queue = Files::new(socket, our_words, their_words);
        let link = Link {
            senders: lanes.map(sender),
            receivers,
            poll_delays: Default::default(),
            remote: None,
            transfer: DescriptorTransfer::new(file_queue, self.inbox, peer, peer_inbox),
            wakes: PendingWakes::default(),
        };
        (link, port)
    }

    fn part(&self, start: usize, len: usize) -> Atomics<AtomicU64> {
        self.words.part(start..start + len)
    }

    fn ring(&self, sender: usize, lane: Lane) -> Ring {
        let index = sender * 2 + lane as usize;
        let control = self.part(index * LANE_WORDS, CONTROL_WORDS);
        Ring::new(control, self.part(RINGS_AT + index * RING_WORDS, RING_WORDS))
    }

    fn sleepers(&self, sender: usize, lane: Lane) -> Sleepers {
        let index = sender * 2 + lane as usize;
        Sleepers::new(self.part(index * LANE_WORDS + CONTROL_WORDS, Sleepers::WORDS))
    }
}

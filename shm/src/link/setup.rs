//! Lays out a link's memory and joins its two ends.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, OnceLock};

use super::courier::Courier;
use super::files::{self, Files};
use super::outlet::Outlet;
use super::port::{BOARD_WORDS, FILES, Port};
use super::{Lane, Link, Proposal};
use crate::doorbell::{Bells, Due, Ringer, Sleepers};
use crate::heap::{Heap, Inbox};
use crate::ring::{CONTROL_WORDS, Consumer, LINE, Producer, Ring};
use crate::roster::{Key, Seat};
use crate::sync::{AtomicU64, Atomics};
use crate::sys::{MemoryFile, Socket};
use crate::{Error, Result};

const BELL_BYTES: usize = Bells::WORDS * 4;
const RING_WORDS: usize = if cfg!(loom) { 4 * LINE } else { (128 << 10) / 8 };
/// A ring's control words, then its sleepers.
const LANE_WORDS: usize = 8 * LINE;
const BOARDS_AT: usize = 4 * LANE_WORDS;
const RINGS_AT: usize = (BOARDS_AT + 2 * BOARD_WORDS).next_multiple_of(512);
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
    /// proposal. Frames can be sent at once, and are read when it is [taken up](Self::take_up).
    ///
    /// A bridge must [move](Seat::move_under) the proposal's seat, which until then lasts only as
    /// long as this end.
    pub fn propose(&self, peer: Option<Key>) -> Result<((Link, Port), Proposal)> {
        let failed = |cause| Error::denied("make a link", cause);
        let (half, rings) = self.offer()?;
        let (ours, theirs) = Socket::pair().map_err(failed)?;
        let copy = |file: BorrowedFd<'_>| file.try_clone_to_owned().map_err(failed);
        let proposal = Proposal {
            files: [copy(rings.as_fd())?, theirs.into(), copy(self.bell_file())?],
            proposer_inbox: half.inbox(),
            seat: self.heap.roster().admit(peer.or(Some(half.inbox())))?,
        };
        // The key of an inbox has made no segment, so a bridge is sent every one.
        let inbox = proposal.seat.key();
        Ok((half.complete(ours, peer.unwrap_or(inbox), inbox, OnceLock::new()), proposal))
    }

    /// Makes the other end of a proposed link. The proposer, if it is known as `peer`, is not sent
    /// its own segments. It needs this end's [bells](Port::learn_bells).
    pub fn take_up(&self, proposal: Proposal, peer: Option<Key>) -> Result<(Link, Port)> {
        let Proposal { files: [rings, socket, bells], proposer_inbox, seat } = proposal;
        let half = self.half(&MemoryFile::adopt(rings, LINK_BYTES)?, 1, seat)?;
        let process = peer.unwrap_or(proposer_inbox);
        half.join(socket.into(), Introduction { process, inbox: proposer_inbox, bells })
    }

    fn half(&self, file: &MemoryFile, side: usize, seat: Seat) -> Result<HalfLink> {
        let inbox = Inbox { seat, heap: self.heap.clone() };
        Ok(HalfLink { words: Atomics::over(file.map_all()?), side, inbox })
    }
}

/// How the other end of a link is woken.
pub(super) enum PeerBells {
    Process(Bells),
    /// An eventfd, because a bridge waits for sockets too.
    Bridge(OwnedFd),
}

impl PeerBells {
    pub fn open(file: OwnedFd) -> Result<Self> {
        if !crate::sys::is_memory_file(&file) {
            return Ok(Self::Bridge(file));
        }
        let words = Atomics::over(MemoryFile::adopt(file, BELL_BYTES)?.map_all()?);
        Ok(Self::Process(Bells::new(words)))
    }

    #[inline]
    pub fn ring_due(&self, due: Due) {
        match self {
            Self::Process(bells) => bells.ring_due(due),
            Self::Bridge(_) if due.is_empty() => {}
            Self::Bridge(eventfd) => drop(rustix::io::write(eventfd, &1_u64.to_ne_bytes())),
        }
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
        self.inbox.seat.key()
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
        let inlets = lanes.map(|lane| Consumer::new(self.ring(theirs, lane)));
        let port = Port {
            probes: inlets.each_ref().map(Consumer::probe),
            sleepers: lanes.map(|lane| self.sleepers(theirs, lane)),
            peer_bells,
            board: self.part(BOARDS_AT + ours * BOARD_WORDS, BOARD_WORDS),
            peer_board: self.part(BOARDS_AT + theirs * BOARD_WORDS, BOARD_WORDS),
        };
        let outlet = |lane| {
            let ringer = Ringer::new(self.sleepers(ours, lane));
            Outlet::new(Producer::new(self.ring(ours, lane)), ringer, lane == Lane::Express)
        };
        let [our_words, their_words] = [ours, theirs]
            .map(|side| self.part(BOARDS_AT + side * BOARD_WORDS + FILES, files::WORDS));
        let transfer = Files::new(socket, our_words, their_words);
        let link = Link {
            outlets: lanes.map(outlet),
            inlets,
            cadences: Default::default(),
            far: None,
            courier: Courier::new(transfer, self.inbox, peer, peer_inbox),
            due: Due::default(),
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

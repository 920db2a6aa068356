//! Links between workers, which are made on first use.
//!
//! The worker that needs a link makes it and can send at once. The far end's descriptors go through
//! the leader. If two workers propose at the same time they get two links, and each calls over its
//! own; a link from a process to itself is two peers as well.

use std::num::NonZeroU32;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Weak};
use std::task::Waker;

use ringleader_shm::doorbell::{Due, Urgency};
use ringleader_shm::frame::{Attachment, Header, Payload};
use ringleader_shm::link::{Link, Port, Proposal};
use ringleader_shm::lock;
use ringleader_shm::roster::{Key, Seat};
use ringleader_shm::sys::allow_descriptors;

use super::session::Session;
use super::{Node, Overseer, Peer, shut_down};
use crate::protocol::{failure, kind, topic};
use crate::{Error, Result, WorkerId};

/// A socket, and a few segments.
const DESCRIPTORS_PER_LINK: u64 = 8;

/// For a process that this one did not start.
pub(super) struct Distant(Weak<Node>, WorkerId);

impl Distant {
    #[allow(clippy::new_ret_no_self)]
    pub fn new(node: &Arc<Node>, id: WorkerId) -> Box<dyn Overseer> {
        Box::new(Self(Arc::downgrade(node), id))
    }
}

impl Overseer for Distant {
    fn can_kill(&self) -> bool {
        self.1 != WorkerId::LEADER
    }

    fn kill(&self, why: &Error) {
        match self.0.upgrade() {
            Some(node) if self.can_kill() => node.tell_leader(topic::KILL, self.1, why),
            Some(node) => node.sever(self.1, why),
            None => {}
        }
    }
}

/// The keys of a proposal travel in the header, so that its seat is freed even if its files are lost.
fn pack(proposal: &Proposal) -> u64 {
    u64::from(proposal.seat.key().0.get()) << 32 | u64::from(proposal.proposer_inbox.0.get())
}

fn unpack(node: &Node, keys: u64) -> Result<(Seat, Key)> {
    let key = |word: u64| NonZeroU32::new(word as u32).map(Key).ok_or_else(malformed);
    Ok((node.endpoint.heap().roster().adopt(key(keys >> 32)?), key(keys)?))
}

fn malformed() -> Error {
    Error::invalid("a frame about a link is malformed")
}

fn pop_file(payload: &mut Payload) -> Result<OwnedFd> {
    payload.check()?;
    match payload.pop() {
        Some(Attachment::File(file)) => Ok(file),
        _ => Err(malformed()),
    }
}

fn cannot_link(error: Error) -> Error {
    error.during("cannot link to it")
}

impl Session<'_> {
    pub(super) fn attach(&mut self, (link, port): (Link, Port)) {
        let node = &self.peer.node;
        self.peer.port.get_or_init(|| port);
        self.state.link = Some(link);
        self.mark_if_watched();
        let mut peers = lock(&node.peers);
        *peers = peers.iter().cloned().chain([self.peer.handle()]).collect();
        drop(peers);
        self.later.wake(node.intake.stir());
    }

    /// For a peer that threads may already be sleeping on.
    fn attach_late(&mut self, link: (Link, Port)) {
        self.attach(link);
        self.later.then(|peer| peer.node.endpoint.bells().ring_due(Due::ALL));
    }

    /// Makes the link, unless it has or had one.
    #[cold]
    pub(super) fn connect(&mut self) -> Result<()> {
        let (peer, node) = (self.peer, &self.peer.node);
        if peer.port.get().is_some() || !peer.is_alive() {
            return Ok(());
        }
        node.allow_for_link();
        let connect = || {
            let (link, proposal) = node.endpoint.propose(peer.card.key)?;
            if peer.is_self() {
                let far = node.endpoint.take_up(proposal, peer.card.key)?;
                link.1.learn_bells(node.copy_bells()?)?;
                Peer::new(node, peer.card, Distant::new(node, peer.id)).lock().attach(far);
                return Ok(link);
            }
            let (keys, mut payload) = (pack(&proposal), Payload::default());
            payload.attach(proposal.files.map(Attachment::File).into());
            let leader = node.member(WorkerId::LEADER).ok_or_else(shut_down)?;
            leader.send_notice(topic::PROPOSAL, peer.id, keys, &payload)?;
            proposal.seat.hand_over();
            Ok(link)
        };
        connect().map(|link| self.attach_late(link)).map_err(cannot_link)
    }

    pub(super) fn complete_link(&mut self, payload: &mut Payload) {
        let Some(port) = self.peer.port.get() else { return };
        match pop_file(payload).and_then(|bells| Ok(port.learn_bells(bells)?)) {
            Ok(()) => self.wake_room_waiters(),
            Err(error) => self.later.then(|peer| peer.node.give_up_link(peer.id, error)),
        }
    }
}

impl Peer {
    /// Makes the link now rather than on first use, and waits until the peer has its end.
    pub fn link_eagerly(self: &Arc<Self>) -> Result<()> {
        self.lock().connect().map_err(|error| error.on_worker(self.id))?;
        self.node.wait_alone(super::Room::at_far_end(self), None);
        Ok(())
    }
}

impl Node {
    fn allow_for_link(&self) {
        allow_descriptors((self.peers().len() as u64 + 1) * DESCRIPTORS_PER_LINK);
    }

    fn copy_bells(&self) -> Result<OwnedFd> {
        let copy = self.endpoint.bell_file().try_clone_to_owned();
        copy.map_err(|cause| {
            super::cannot("copy a descriptor", cause).with_kind(crate::ErrorKind::OutOfMemory)
        })
    }

    pub(super) fn remove_peer(&self, gone: &Peer) {
        let mut peers = lock(&self.peers);
        *peers = peers.iter().filter(|peer| !std::ptr::eq(&***peer, gone)).cloned().collect();
        drop(peers);
        self.intake.stir().for_each(Waker::wake);
    }

    fn tell_leader(self: &Arc<Self>, topic: u8, about: WorkerId, error: &Error) {
        let leader = self.member(WorkerId::LEADER);
        leader.map(|it| it.send_notice(topic, about, 0, &failure::encode_short(error)));
    }

    /// The leader hands a proposal on.
    pub(super) fn pass_proposal(
        self: &Arc<Self>,
        from: &Peer,
        to: WorkerId,
        keys: u64,
        payload: &Payload,
    ) {
        let pass = || {
            let (seat, _) = unpack(self, keys)?;
            // The proposer hears of an end from the news.
            if let Some(to) = self.member(to) {
                to.send_notice(topic::PROPOSAL, from.id, keys, payload)?;
                seat.hand_over();
            }
            Ok(())
        };
        if let Err(error) = pass() {
            let why = failure::encode_short(&cannot_link(error));
            let _ = from.send_notice(topic::SEVERANCE, to, 0, &why);
            self.member(to).map(|to| to.send_notice(topic::SEVERANCE, from.id, 0, &why));
        }
    }

    pub(super) fn take_up(self: &Arc<Self>, from: WorkerId, keys: u64, mut payload: Payload) {
        let mut take_up = || {
            let (seat, proposer_inbox) = unpack(self, keys)?;
            let Some(route) = self.member(from) else { return Ok(()) };
            self.allow_for_link();
            let [bells, socket, rings] = [(); 3].map(|()| pop_file(&mut payload));
            let proposal = Proposal { files: [rings?, socket?, bells?], proposer_inbox, seat };
            let link = self.endpoint.take_up(proposal, route.card.key)?;
            payload.attach(vec![Attachment::File(self.copy_bells()?)]);

            let second = Peer::new(self, route.card, Distant::new(self, from));
            let mut session = route.lock();
            if route.port.get().is_some() {
                drop(session);
                session = second.lock();
            }
            session.attach_late(link);
            session.send(
                &Header { kind: kind::LINKED, ..Header::default() },
                &payload,
                Urgency::Urgent,
            )
        };
        take_up().unwrap_or_else(|error| self.give_up_link(from, error));
    }

    /// The leader tells both ends.
    fn give_up_link(self: &Arc<Self>, other: WorkerId, error: Error) {
        self.tell_leader(topic::SEVERANCE, other, &cannot_link(error));
    }

    /// Closes the links to a member that may be alive, so that any of its jobs may have run.
    /// Handles that arrive later get a new link.
    pub(super) fn sever(self: &Arc<Self>, id: WorkerId, why: &Error) {
        let route = lock(&self.directory).take_route(id);
        for peer in self.peers().iter().filter(|peer| peer.id == id).chain(&route) {
            let mut session = peer.lock();
            session.pump();
            session.drop_inbound();
            let _link = session.state.link.take();
            drop(session);
            peer.close(why.clone());
        }
        self.review_after_death();
    }
}

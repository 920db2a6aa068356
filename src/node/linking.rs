//! Links between workers, which are made on first use.
//!
//! The worker that needs a link makes it and can send at once. The far end's descriptors go through
//! the leader, or through the bridges. If two workers propose at the same time they get two links,
//! and each calls over its own; a link from a process to itself is two peers as well.

use std::os::fd::OwnedFd;
use std::sync::{Arc, Weak};
use std::task::Waker;

use ringleader_shm::doorbell::{Due, Urgency};
use ringleader_shm::frame::{Attachment, Frame, Header, Payload};
use ringleader_shm::link::{Addressing, Link, Port, Proposal, pop_file};
use ringleader_shm::lock;

use ringleader_shm::sys::allow_descriptors;

use super::session::Session;
use super::{Node, Overseer, Peer, shut_down};
use crate::protocol::{Card, failure, kind, topic};
use crate::{Error, ErrorKind, Result, WorkerId};

/// A socket, and a few segments.
const DESCRIPTORS_PER_LINK: u64 = 8;

/// For a process that this one did not start.
pub(super) struct Stranger(Weak<Node>, WorkerId);

impl Stranger {
    #[allow(clippy::new_ret_no_self)]
    pub fn new(node: &Arc<Node>, id: WorkerId) -> Box<dyn Overseer> {
        Box::new(Self(Arc::downgrade(node), id))
    }
}

impl Overseer for Stranger {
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

/// The proposer, and the member that it is for.
fn ends_of(proposal: &Frame) -> [WorkerId; 2] {
    let (from, to) = Addressing::ends(&proposal.header);
    [from, to].map(|id| WorkerId(id.into()))
}

/// A bridge that cannot take a proposal up answers with one that says why.
fn check(proposal: &Frame) -> Result<()> {
    match proposal.header.flags {
        0 => Ok(()),
        _ => Err(ringleader_shm::Error::from_bytes(proposal.payload.body()).into()),
    }
}

fn cannot_link(error: Error) -> Error {
    error.during("cannot link to it")
}

impl Session<'_> {
    pub(super) fn attach(&mut self, (mut link, port): (Link, Port)) {
        if self.peer.is_distant() {
            link.lead_to(self.peer.card.host, &port);
        }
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
            let Card { id, host, key, .. } = peer.card;
            let (link, proposal) = node.endpoint.propose((!peer.is_distant()).then_some(key))?;
            if peer.is_self() {
                let far = node.endpoint.take_up(proposal, Some(key))?;
                link.1.learn_bells(node.copy_bells()?)?;
                Peer::new(node, peer.card, Stranger::new(node, peer.id)).lock().attach(far);
                return Ok(link);
            }
            let addressing =
                Addressing { from: node.id.get() as u32, to: id.get() as u32, host, key };
            let card = node.own_peer().card.to_words();
            let (frame, seat) = proposal.into_frame(addressing, bytemuck::cast_slice(&card));
            let leader = node.member(WorkerId::LEADER).ok_or_else(shut_down)?;
            leader.lock().send(&frame.header, &frame.payload, Urgency::Urgent)?;
            seat.hand_over();
            Ok(link)
        };
        connect().map(|link| self.attach_late(link)).map_err(cannot_link)
    }

    pub(super) fn complete_link(&mut self, payload: &mut Payload) {
        let Some(port) = self.peer.port.get() else { return };
        match pop_file(payload).and_then(|bells| port.learn_bells(bells)) {
            Ok(()) => self.wake_room_waiters(),
            Err(error) => self.later.then(|peer| peer.node.give_up_link(peer.id, error.into())),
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
            super::cannot("copy a descriptor", cause).with_kind(ErrorKind::OutOfMemory)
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
        leader.map(|it| it.send_notice(topic, about, &failure::encode_short(error)));
    }

    /// Has the leader kill this worker, and report `why` as the cause.
    pub fn ask_to_be_killed(self: &Arc<Self>, why: &Error) {
        self.tell_leader(topic::KILL, self.id, why);
    }

    /// The leader hands a proposal on, to a worker or to its bridge.
    pub(super) fn pass_proposal(self: &Arc<Self>, proposal: &Frame) {
        let pass = || {
            check(proposal)?;
            let seat = Proposal::seat_in(&proposal.header, self.endpoint.heap().roster())?;
            // The proposer hears of an end from the news.
            if let Some(to) = self.member(ends_of(proposal)[1]) {
                to.lock().send(&proposal.header, &proposal.payload, Urgency::Urgent)?;
                seat.hand_over();
            }
            Ok(())
        };
        if let Err(error) = pass() {
            self.announce_severance(ends_of(proposal), &failure::encode_short(&cannot_link(error)));
        }
    }

    pub(super) fn announce_severance(self: &Arc<Self>, [a, b]: [WorkerId; 2], why: &Payload) {
        for (end, other) in [(b, a), (a, b)] {
            self.member(end).map(|end| end.send_notice(topic::SEVERANCE, other, why));
        }
    }

    pub(super) fn take_up(self: &Arc<Self>, mut frame: Frame) {
        let [from, _] = ends_of(&frame);
        let mut take_up = || {
            check(&frame)?;
            let seat = Proposal::seat_in(&frame.header, self.endpoint.heap().roster())?;
            self.allow_for_link();
            let proposal = Proposal::from_frame(&mut frame, seat)?;
            // A proposal from another host can be ahead of the news.
            let card = Card::from_words(
                bytemuck::try_cast_slice(frame.payload.body()).unwrap_or_default(),
            )?;
            let route = self.peer_for(card);
            if !route.is_alive() {
                return Ok(());
            }
            let link =
                self.endpoint.take_up(proposal, (!route.is_distant()).then_some(card.key))?;
            let mut payload = Payload::default();
            payload.push(Attachment::File(self.copy_bells()?));
            let second = Peer::new(self, route.card, Stranger::new(self, from));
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

    /// Closes a link whose other end, on another host, is gone. Later handles get a new one.
    pub(super) fn drop_link(self: &Arc<Self>, peer: &Peer) {
        lock(&self.directory).drop_route(peer);
        if peer.is_alive() {
            peer.close(Error::new(
                ErrorKind::WorkerDied,
                "it has given up its link to this worker",
            ));
            self.review_after_death();
        }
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

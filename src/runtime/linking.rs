//! Links between workers, which are made on first use.
//!
//! The worker that needs a link makes it and can send at once. The far end's descriptors go through
//! the leader, or through the bridges, as a *link offer*. If two workers make offers at the same time
//! they get two links, and each calls over its own. A link from a process to itself is two
//! connections as well.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use ringleader_shm::doorbell::{PendingWakes, Urgency};
use ringleader_shm::frame::{Attachment, Frame, Header, Payload};
use ringleader_shm::link::{Addressing, Link, LinkOffer, Port};
use ringleader_shm::lock;
use ringleader_shm::sys::allow_descriptors;

use super::node::Node;
use crate::base::{Error, ErrorKind, Result, WorkerId, cannot, shut_down};
use crate::connection::Connection;
use crate::protocol::{MemberInfo, failure, kind, subject};

/// A socket, and a few segments.
const DESCRIPTORS_PER_LINK: u64 = 8;

/// The member that has made the offer, and the member that it is for.
fn ends_of(offer: &Frame) -> [WorkerId; 2] {
    let (from, to) = Addressing::ends(&offer.header);
    [from, to].map(|id| WorkerId(id.into()))
}

/// A bridge that cannot accept an offer answers with one that says why.
fn check(offer: &Frame) -> Result<()> {
    match offer.header.flags {
        0 => Ok(()),
        _ => Err(ringleader_shm::Error::from_bytes(offer.payload.body()).into()),
    }
}

fn cannot_link(error: Error) -> Error {
    error.during("cannot link to it")
}

/// Sends a control message over a link that exists. `other` is the member that it is for or from.
pub(super) fn send_control(to: &Connection, subject: u16, other: WorkerId, payload: &Payload) {
    let header =
        Header { kind: kind::CONTROL, flags: subject, task: other.get(), ..Header::default() };
    let _ = to.lock().send(&header, payload, Urgency::Urgent);
}

impl Node {
    /// Adds a member that this process has a link to from the start: a child, or the leader.
    pub fn add_linked(&self, info: MemberInfo, link: (Link, Port)) -> Arc<Connection> {
        let connection = Connection::new(&self.local, info, None);
        let mut directory = self.directory();
        directory.members.add(info);
        directory.routes.insert(info.id, connection.clone());
        drop(directory);
        self.attach(&connection, link);
        connection
    }

    fn attach(&self, connection: &Arc<Connection>, link: (Link, Port)) {
        let mut directory = self.directory();
        let mut locked = connection.lock();
        if connection.is_alive() {
            locked.attach(link);
            directory.add_linked(connection);
        }
        drop((locked, directory));
        self.local.notify_executors();
    }

    /// For a connection that threads may already be sleeping on.
    fn attach_late(&self, connection: &Arc<Connection>, link: (Link, Port)) {
        self.attach(connection, link);
        self.endpoint.bells().ring_all(PendingWakes::ALL);
    }

    /// Makes the link, unless the connection has or had one.
    #[inline]
    pub fn ensure_link(&self, connection: &Arc<Connection>) -> Result<()> {
        if connection.port().is_some() {
            Ok(())
        } else {
            self.link(connection).map_err(cannot_link)
        }
    }

    #[cold]
    fn link(&self, connection: &Arc<Connection>) -> Result<()> {
        let _linking = lock(&self.linking);
        if connection.port().is_some() || !connection.is_alive() {
            return Ok(());
        }
        self.allow_for_link();
        let MemberInfo { id, host, key, .. } = connection.info;
        let (link, offer) = self.endpoint.offer_link((!connection.is_remote()).then_some(key))?;
        if connection.is_self() {
            let far = self.endpoint.accept_offer(offer, Some(key))?;
            link.1.learn_bells(self.copy_bells()?)?;
            self.attach(&Connection::new(&self.local, connection.info, None), far);
        } else {
            let addressing =
                Addressing { from: self.id.get() as u32, to: id.get() as u32, host, key };
            let own = self.own_info().to_words();
            let (frame, lease) = offer.into_frame(addressing, bytemuck::cast_slice(&own));
            let leader = self.member(WorkerId::LEADER).ok_or_else(shut_down)?;
            leader.lock().send(&frame.header, &frame.payload, Urgency::Urgent)?;
            lease.hand_over();
        }
        self.attach_late(connection, link);
        Ok(())
    }

    fn allow_for_link(&self) {
        allow_descriptors((self.connections().len() as u64 + 1) * DESCRIPTORS_PER_LINK);
    }

    fn copy_bells(&self) -> Result<OwnedFd> {
        let copy = self.endpoint.bell_file().try_clone_to_owned();
        copy.map_err(|cause| cannot("copy a descriptor", cause).with_kind(ErrorKind::OutOfMemory))
    }

    fn tell_leader(&self, subject: u16, about: WorkerId, error: &Error) {
        if let Some(leader) = self.member(WorkerId::LEADER) {
            send_control(&leader, subject, about, &failure::encode_short(error));
        }
    }

    /// Has the leader kill a worker, which may be this one, and report `why` as the cause.
    pub fn ask_leader_to_kill(&self, worker: WorkerId, why: &Error) {
        self.tell_leader(subject::KILL, worker, why);
    }

    /// The leader hands an offer on, to a worker or to its bridge.
    pub(super) fn pass_offer(&self, offer: &Frame) {
        let pass = || {
            check(offer)?;
            let lease = LinkOffer::lease_in(&offer.header, self.endpoint.heap().liveness())?;
            // If that member has ended, the leader says so anyway.
            if let Some(to) = self.member(ends_of(offer)[1]) {
                to.lock().send(&offer.header, &offer.payload, Urgency::Urgent)?;
                lease.hand_over();
            }
            Ok(())
        };
        if let Err(error) = pass() {
            self.announce_disconnect(ends_of(offer), &failure::encode_short(&cannot_link(error)));
        }
    }

    pub(super) fn announce_disconnect(&self, [a, b]: [WorkerId; 2], why: &Payload) {
        for (end, other) in [(b, a), (a, b)] {
            self.member(end).inspect(|end| send_control(end, subject::DISCONNECT, other, why));
        }
    }

    pub(super) fn accept_offer(&self, mut frame: Frame) {
        let [from, _] = ends_of(&frame);
        let mut accept = || {
            check(&frame)?;
            let lease = LinkOffer::lease_in(&frame.header, self.endpoint.heap().liveness())?;
            self.allow_for_link();
            let offer = LinkOffer::from_frame(&mut frame, lease)?;
            // An offer from another host can be ahead of the leader's events.
            let words = bytemuck::try_cast_slice(frame.payload.body()).unwrap_or_default();
            let route = self.connection_to(MemberInfo::from_words(words)?);
            if !route.is_alive() {
                return Ok(());
            }
            let link = self
                .endpoint
                .accept_offer(offer, (!route.is_remote()).then_some(route.info.key))?;
            let mut payload = Payload::default();
            payload.push(Attachment::File(self.copy_bells()?));
            let _linking = lock(&self.linking);
            let connection = match route.port() {
                Some(_) => {
                    Connection::new(&self.local, route.info, self.check_route(&route.info).err())
                }
                None => route,
            };
            self.attach_late(&connection, link);
            let linked = Header { kind: kind::LINKED, ..Header::default() };
            connection.lock().send(&linked, &payload, Urgency::Urgent)
        };
        accept().unwrap_or_else(|error| self.give_up_link(from, error));
    }

    /// The leader tells both ends.
    pub(super) fn give_up_link(&self, other: WorkerId, error: Error) {
        self.tell_leader(subject::DISCONNECT, other, &cannot_link(error));
    }
}

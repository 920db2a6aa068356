//! Handles control messages, one at a time and in the order of their arrival: changes of the
//! membership, and what workers send to each other through the leader.

use std::sync::Arc;
use std::time::{Duration, Instant};

use ringleader_shm::frame::{Frame, Payload};
use ringleader_shm::liveness::Key;
use ringleader_shm::lock;

use super::linking::send_control;
use super::node::{Control, Node};
use super::objects::send_release;
use crate::base::{Error, ErrorKind, WorkerId};
use crate::connection::{Connection, ExitReport};
use crate::protocol::membership::MembershipEvent;
use crate::protocol::{failure, kind, subject};

/// How often a member of another host that has ended is looked at, until its last frame has come.
const LAST_FRAME_CHECK: Duration = Duration::from_millis(2);
/// After a death, other processes give up what was on its way to them without telling anyone. So
/// the objects that it held are looked at again after this pause, and after ever longer ones.
const FIRST_REVIEW: Duration = Duration::from_millis(2);
const LAST_REVIEW: Duration = Duration::from_secs(3600);

fn send_events(to: &Connection, frames: &[Payload]) {
    frames.iter().for_each(|it| send_control(to, subject::MEMBERSHIP, WorkerId::LEADER, it));
}

impl Node {
    /// Takes in all the events that the leader has sent. Only for users' threads, which hold no lock.
    pub fn catch_up(&self) {
        if self.id != WorkerId::LEADER && !self.is_inherited() {
            self.member(WorkerId::LEADER).inspect(|leader| self.drive(leader));
            self.handle_control_queue();
        }
    }

    /// The leader announces changes. Its supervisor's lock keeps them in order.
    pub fn publish(&self, events: Vec<MembershipEvent>) {
        let frames = MembershipEvent::encode_all(&events);
        // First, so that a worker has the events before any job that follows from them.
        self.connections()
            .iter()
            .filter(|it| !it.is_self())
            .for_each(|it| send_events(it, &frames));
        let _one_at_a_time = lock(&self.control_plane);
        self.apply(events);
    }

    /// Like [`Self::publish`], for new workers, who are also told how things stand.
    pub fn introduce(&self, newcomers: &[Arc<Connection>]) {
        let (all, first_serial) = self.members(|it| (it.snapshot(), it.next_serial()));
        let arrivals: Vec<_> =
            newcomers.iter().map(|it| MembershipEvent::Arrived(it.info)).collect();
        let [all, new] = [&all, &arrivals].map(|events| MembershipEvent::encode_all(events));
        for connection in self.connections().iter().filter(|it| !it.is_self()) {
            send_events(
                connection,
                if connection.info.serial < first_serial { &new } else { &all },
            );
        }
        let _one_at_a_time = lock(&self.control_plane);
        self.apply(arrivals);
    }

    fn apply(&self, events: Vec<MembershipEvent>) {
        let concerns_pools = events.iter().any(|it| !matches!(it, MembershipEvent::Arrived(_)));
        for event in events {
            match event {
                MembershipEvent::Ended(id, why) => self.handle_exit(id, why),
                event => self.directory().members.apply(event),
            }
        }
        if concerns_pools {
            self.count_membership_change();
        }
    }

    fn handle_exit(&self, id: WorkerId, why: Error) {
        let links: Vec<_> = self.connections().iter().filter(|it| it.id == id).cloned().collect();
        links.iter().for_each(|it| self.drive(it));
        if links.iter().any(|it| it.lock().is_still_heard()) {
            let again = move |node: &Self| {
                let _one_at_a_time = lock(&node.control_plane);
                node.apply(vec![MembershipEvent::Ended(id, why)]);
            };
            return self.schedule(Instant::now() + LAST_FRAME_CHECK, again).detach();
        }
        links.iter().for_each(|it| drop(self.close_connection(it, why.clone())));
        let mut directory = self.directory();
        let (info, route) = (directory.members.get(id), directory.routes.remove(&id));
        directory.members.apply(MembershipEvent::Ended(id, why.clone()));
        drop(directory);
        // It may have been made while the others were being closed.
        route.filter(|it| it.is_alive()).map(|it| self.close_connection(&it, why));
        let key = info.filter(|it| it.host == self.identity.info.host).map(|it| it.key);
        key.map_or_else(|| self.endpoint.heap().tidy(), |key| self.endpoint.heap().tidy_after(key));
        self.review_after_death(key);
    }

    /// Records the end of a peer, and ends every call that it has not answered.
    pub fn close_connection(&self, connection: &Arc<Connection>, death: Error) -> ExitReport {
        self.drive(connection);
        let report = connection.lock().close(death);
        self.drive(connection);
        self.directory().remove_linked(connection);
        self.local.notify_executors();
        report
    }

    /// Closes the links to a member that may be alive, so that any of its jobs may have run.
    /// Handles that arrive later get a new link.
    pub(super) fn disconnect(&self, id: WorkerId, why: &Error) {
        let route = self.directory().routes.remove(&id);
        for connection in self.connections().iter().filter(|it| it.id == id).chain(&route) {
            self.drive(connection);
            connection.lock().drop_link(why);
            self.close_connection(connection, why.clone());
        }
        if id == WorkerId::LEADER && id != self.id {
            self.local.stop_executor();
        }
        self.review_after_death(None);
        self.count_membership_change();
    }

    pub(super) fn handle_control_queue(&self) {
        let _one_at_a_time = lock(&self.control_plane);
        while let Some(control) = { lock(&self.control_queue).pop_front() } {
            match control {
                Control::Disconnect(id, why) => self.disconnect(id, &why),
                Control::Frame(from, frame) => match frame.header.kind {
                    kind::CONTROL => self.on_control_message(&from, frame),
                    kind::LINK_OFFER if self.id == WorkerId::LEADER => self.pass_offer(&frame),
                    kind::LINK_OFFER => {
                        self.accept_offer(frame);
                        self.count_membership_change();
                    }
                    _ => self.on_link_dropped(&from),
                },
            }
        }
    }

    fn on_control_message(&self, from: &Arc<Connection>, Frame { header, mut payload }: Frame) {
        let other = WorkerId(header.task);
        let is_passing = self.id == WorkerId::LEADER && other != self.id;
        match header.flags {
            subject::MEMBERSHIP if from.id == WorkerId::LEADER => {
                match MembershipEvent::decode_all(&mut payload) {
                    Ok(events) => self.apply(events),
                    Err(error) => self.kill(from, error.during("cannot read the leader's events")),
                }
            }
            subject::KILL if is_passing => {
                self.member(other).inspect(|it| self.kill(it, failure::decode(&mut payload)));
            }
            subject::DISCONNECT if is_passing => {
                self.announce_disconnect([from.id, other], &payload)
            }
            subject::DISCONNECT => self.disconnect(other, &failure::decode(&mut payload)),
            subject => {
                let why = format!("a control message has the unknown subject {subject}");
                self.warn(Error::invalid(why).on_worker(from.id));
            }
        }
    }

    /// Closes a link whose other end, on another host, is gone. Later handles get a new one.
    fn on_link_dropped(&self, connection: &Arc<Connection>) {
        self.directory().drop_route(connection);
        if connection.is_alive() {
            let why = Error::new(ErrorKind::WorkerDied, "it has given up its link to this worker");
            self.close_connection(connection, why);
            self.review_after_death(None);
        }
        self.count_membership_change();
    }

    /// `process` is the one that has ended, if it was on this host.
    fn review_after_death(&self, process: Option<Key>) {
        if let Some(bridge) = self.way_to_bridge().filter(|_| self.id == WorkerId::LEADER) {
            send_release(&bridge, &[]);
        }
        lock(&self.objects).suspect(process);
        self.schedule_review(Duration::ZERO);
    }

    fn schedule_review(&self, pause: Duration) {
        let mut objects = lock(&self.objects);
        if pause >= LAST_REVIEW {
            objects.suspects.clear();
        }
        let review = move |node: &Self| {
            let suspects = lock(&node.objects).suspects.clone();
            suspects
                .into_iter()
                .for_each(|id| node.with_effects(|effects| node.review(id, effects)));
            // A newer death has begun the reviews anew, if its timer is due already.
            let is_latest =
                lock(&node.objects).review.as_ref().is_none_or(|it| it.time() <= Instant::now());
            if is_latest {
                node.schedule_review(FIRST_REVIEW.max(4 * pause));
            }
        };
        objects.review =
            (!objects.suspects.is_empty()).then(|| self.schedule(Instant::now() + pause, review));
    }
}

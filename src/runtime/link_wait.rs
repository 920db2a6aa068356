//! Waits for one connection to have room, or to have delivered what it was given.

use std::slice;
use std::sync::Arc;
use std::task::Waker;
use std::time::Instant;

use super::node::{Node, Peer};
use super::wait::Condition;
use crate::base::waiters::Place;
use crate::base::{Result, WorkerId};
use crate::connection::Connection;
use crate::protocol::admission::Awaited;
use crate::protocol::placement::Candidate;

#[derive(Clone, Copy)]
enum Goal {
    /// Room in the queue of calls. Each depth has a queue to itself, because the shallower calls may
    /// wait for the deeper.
    Room { depth: u8, is_for_method: bool },
    /// All that has been sent is in the ring.
    Sent,
    /// The peer has its end of the link.
    Linked,
    /// So many status requests have been answered.
    Status(u64),
}

/// It is also met once the goal can never be reached.
pub(crate) struct LinkWait<'a> {
    node: &'a Node,
    connection: &'a Arc<Connection>,
    goal: Goal,
    seen: (u64, usize),
    place: Place,
}

impl<'a> LinkWait<'a> {
    fn new(node: &'a Node, connection: &'a Arc<Connection>, goal: Goal) -> Self {
        Self { node, connection, goal, seen: (0, 0), place: Place::default() }
    }

    pub fn for_room(Peer { node, connection }: &'a Peer, is_for_method: bool) -> Self {
        Self::new(node, connection, Goal::Room { depth: node.depth(), is_for_method })
    }

    pub fn until_sent(node: &'a Node, connection: &'a Arc<Connection>) -> Self {
        Self::new(node, connection, Goal::Sent)
    }
}

impl Condition for LinkWait<'_> {
    type Output = ();

    fn connections(&self) -> &[Arc<Connection>] {
        slice::from_ref(self.connection)
    }

    fn poll(&mut self, node: &Node, waker: Option<&Waker>) -> Option<()> {
        let connection = self.connection;
        node.drive(connection);
        let mut locked = connection.lock();
        self.seen = (connection.version(), connection.load());
        let is_met = match self.goal {
            Goal::Room { depth, is_for_method } => {
                let accepts = connection.accepts() || is_for_method && locked.takes_methods();
                locked.calls.counts_at(depth).open < node.config.queue_limit || !accepts
            }
            Goal::Sent => !locked.has_backlog(),
            Goal::Linked => !locked.has_link() || connection.is_linked(),
            Goal::Status(count) => !locked.has_link() || locked.statuses_received >= count,
        };
        match self.goal {
            _ if is_met => {}
            Goal::Room { .. } => locked.room_waiters.register(&mut self.place, waker),
            _ => locked.link_waiters.register(&mut self.place, waker),
        }
        is_met.then_some(())
    }

    fn has_changed(&self, _: &Node) -> bool {
        self.connection.has_frames()
            || self.seen != (self.connection.version(), self.connection.load())
    }

    fn awaited(&self) -> Awaited {
        if let Goal::Room { .. } = self.goal { Awaited::Calls } else { Awaited::Answer }
    }
}

impl Drop for LinkWait<'_> {
    fn drop(&mut self) {
        if !self.place.is_taken() || self.node.is_inherited() {
            return;
        } else if !matches!(self.goal, Goal::Room { .. }) {
            return self.connection.lock().link_waiters.leave(&mut self.place);
        }
        self.connection.lock().room_waiters.leave(&mut self.place);
        // It passes its turn on, because it may have given up, or its job may be refused.
        self.node.drive(self.connection);
    }
}

impl Node {
    /// Waits until nothing that was sent could be lost with this process. False at the deadline.
    pub fn wait_until_sent(&self, connection: &Arc<Connection>, deadline: Option<Instant>) -> bool {
        !connection.lock().has_backlog()
            || self.block_on(&mut LinkWait::until_sent(self, connection), deadline).is_some()
    }

    /// Waits until nothing that was sent could be lost with this process or its host, and until the
    /// peer's records are at least as new as this call.
    pub fn wait_until_delivered(&self, connection: &Arc<Connection>, deadline: Option<Instant>) {
        if !connection.is_remote() {
            self.wait_until_sent(connection, deadline);
            return;
        }
        let mut locked = connection.lock();
        let count = locked.calls.refresh_status(Instant::now()) as u64 + locked.statuses_received;
        drop(locked);
        self.block_on(&mut LinkWait::new(self, connection, Goal::Status(count)), deadline);
    }

    /// Links this process to the members that were announced before it, and waits for their ends.
    pub fn link_to_existing_peers(&self) -> Result<()> {
        let own = self.own_info().serial;
        let older: Vec<WorkerId> =
            self.members(|it| it.living().filter(|it| it.serial < own).map(|it| it.id).collect());
        for connection in older.into_iter().filter_map(|id| self.member(id)) {
            self.ensure_link(&connection).map_err(|error| error.on_worker(connection.id))?;
            self.block_on(&mut LinkWait::new(self, &connection, Goal::Linked), None);
        }
        Ok(())
    }
}

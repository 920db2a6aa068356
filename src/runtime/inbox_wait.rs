//! Waits for a message of a pipeline.

use std::sync::Arc;
use std::task::Waker;

use super::node::Node;
use super::pool_wait::MembershipWait;
use super::wait::Condition;
use crate::base::waiters::Place;
use crate::connection::{Connection, Connections};
use crate::protocol::inbox::Inbox;

/// Met when there is a message, the inbox is notified, or the membership changes.
pub(crate) struct InboxWait {
    inbox: Arc<Inbox>,
    connections: Connections,
    seen: u64,
    membership: MembershipWait,
    place: Place,
}

impl InboxWait {
    /// It reads the rings of `connections`. `version` is that of the membership which has been seen.
    pub fn new(node: &Node, inbox: &Arc<Inbox>, connections: Connections, version: u64) -> Self {
        let (seen, membership) = (inbox.changes(), MembershipWait::new(node, version));
        Self { inbox: inbox.clone(), connections, seen, membership, place: Place::default() }
    }

    fn has_come(&self) -> bool {
        self.inbox.has_messages() || self.inbox.changes() != self.seen
    }
}

impl Condition for InboxWait {
    type Output = ();

    fn connections(&self) -> &[Arc<Connection>] {
        &self.connections
    }

    fn poll(&mut self, node: &Node, waker: Option<&Waker>) -> Option<()> {
        self.connections.iter().for_each(|it| node.drive_if_ready(it));
        waker.inspect(|waker| self.inbox.register(&mut self.place, waker));
        self.has_come().then_some(()).or_else(|| self.membership.poll(node, waker))
    }

    fn has_changed(&self, node: &Node) -> bool {
        self.has_come()
            || self.connections.iter().any(|it| it.has_frames())
            || self.membership.has_changed(node)
    }
}

impl Drop for InboxWait {
    fn drop(&mut self) {
        self.inbox.leave(&mut self.place);
    }
}

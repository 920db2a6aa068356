//! Sends the frames of a pipeline, and waits for them.

use std::sync::{Arc, Mutex};
use std::task::Waker;

use ringleader_shm::doorbell::Urgency;
use ringleader_shm::frame::{Frame, Header, Payload};
use ringleader_shm::{Changes, lock};
use smallvec::SmallVec;

use super::node::Node;
use super::pool_wait::MembershipWait;
use super::wait::Condition;
use crate::base::Result;
use crate::base::waiters::{Place, Waiters};
use crate::connection::{Connection, Connections};

impl Node {
    /// Sends a frame, making the link if need be. Returns whether it waits for room in the ring.
    #[inline(always)]
    pub fn send_stream(
        &self,
        to: &Arc<Connection>,
        header: &Header,
        payload: &Payload,
        urgency: Urgency,
    ) -> Result<bool> {
        if to.port().is_none() {
            self.ensure_link(to)?;
        }
        let mut locked = to.lock();
        locked.send(header, payload, urgency).map(|()| locked.has_backlog())
    }

    /// Adds all such frames to `into` that the peer has sent so far.
    pub fn take_stream(&self, from: &Arc<Connection>, into: &mut Vec<Frame>) {
        self.drive(from);
        if from.has_stream_frames() {
            from.lock().take_stream(into);
        }
    }
}

/// Tells the threads that wait on a pipeline that another has changed it.
#[derive(Default)]
pub(crate) struct Signal {
    changes: Changes,
    waiters: Mutex<Waiters>,
}

impl Signal {
    /// Waits must be made under a lock that the caller holds. Then it costs nothing while there is none.
    #[inline]
    pub fn notify(self: &Arc<Self>) {
        if Arc::strong_count(self) > 1 {
            self.changes.add();
            let wakers = lock(&self.waiters).drain();
            wakers.for_each(Waker::wake);
        }
    }
}

enum Other {
    Membership(MembershipWait),
    Signal(Arc<Signal>, u64, Place),
}

/// Met when one of its connections has frames of a pipeline, or by one other kind of change.
pub(crate) struct StreamWait {
    connections: Connections,
    places: SmallVec<[Place; 4]>,
    other: Other,
    /// How many frames may come before a sleeper is woken.
    pub wake_threshold: u32,
}

impl StreamWait {
    fn new(connections: Connections, other: Other) -> Self {
        Self { connections, places: SmallVec::new(), other, wake_threshold: 0 }
    }

    /// It is also met when the membership's version is no longer `version`.
    pub fn or_membership(connections: Connections, node: &Node, version: u64) -> Self {
        Self::new(connections, Other::Membership(MembershipWait::new(node, version)))
    }

    pub fn or_signal(connections: Connections, signal: &Arc<Signal>) -> Self {
        let seen = signal.changes.count();
        Self::new(connections, Other::Signal(signal.clone(), seen, Place::default()))
    }
}

impl Condition for StreamWait {
    type Output = ();

    fn connections(&self) -> &[Arc<Connection>] {
        &self.connections
    }

    fn poll(&mut self, node: &Node, waker: Option<&Waker>) -> Option<()> {
        self.connections.iter().for_each(|it| node.drive_if_ready(it));
        if waker.is_some() {
            self.places.resize_with(self.connections.len(), Place::default);
            for (connection, place) in self.connections.iter().zip(&mut self.places) {
                connection.lock().link_waiters.register(place, waker);
            }
        }
        match &mut self.other {
            _ if self.connections.iter().any(|it| it.has_stream_frames()) => Some(()),
            Other::Membership(membership) => membership.poll(node, waker),
            Other::Signal(signal, seen, place) => {
                if waker.is_some() {
                    lock(&signal.waiters).register(place, waker);
                }
                (signal.changes.count() != *seen).then_some(())
            }
        }
    }

    fn has_changed(&self, node: &Node) -> bool {
        self.connections.iter().any(|it| it.has_frames() || it.has_stream_frames())
            || match &self.other {
                Other::Membership(membership) => membership.has_changed(node),
                Other::Signal(signal, seen, _) => signal.changes.is_past(*seen),
            }
    }

    fn wake_threshold(&self) -> u32 {
        self.wake_threshold
    }

    fn is_in_chain(&self) -> bool {
        true
    }
}

impl Drop for StreamWait {
    fn drop(&mut self) {
        if self.connections.iter().any(|it| it.local.generation.is_inherited()) {
            return;
        }
        for (connection, place) in self.connections.iter().zip(&mut self.places) {
            connection.lock().link_waiters.leave(place);
        }
        if let Other::Signal(signal, _, place) = &mut self.other
            && place.is_taken()
        {
            lock(&signal.waiters).leave(place);
        }
    }
}

//! What the handles of references and channels share: a token, and the way to the owner.

use std::sync::Arc;
use std::time::{Duration, Instant};

use ringleader_shm::frame::Payload;
use ringleader_shm::heap::Token;

use super::archived::malformed;
use crate::base::Result;
use crate::protocol::{Label, ObjectId, Role};
use crate::runtime::{Node, Peer, Request};

/// How long an owner has for a request that it answers at once, unless it is stopped.
const RESPONSE_TIME: Duration = Duration::from_secs(1);
/// How much longer than its timeout a wait may last, to hear the owner's last word.
const ALLOWANCE: Duration = Duration::from_millis(200);

/// How long an operation on a reference or a channel may take.
#[derive(Clone, Copy)]
pub(super) struct TimeLimit {
    /// When it stops waiting for an item, a value or room.
    pub deadline: Option<Instant>,
    /// When it stops waiting for the owner.
    pub last: Option<Instant>,
}

impl TimeLimit {
    pub const NONE: Self = Self { deadline: None, last: None };

    pub fn after(timeout: Duration) -> Self {
        let deadline = Instant::now().checked_add(timeout);
        Self { deadline, last: deadline.and_then(|it| it.checked_add(ALLOWANCE)) }
    }

    /// For a request that the owner answers at once.
    pub fn at_once() -> Self {
        Self::until(Some(Instant::now() + RESPONSE_TIME))
    }

    pub fn until(last: Option<Instant>) -> Self {
        Self { deadline: last, last }
    }
}

pub(super) struct Address {
    pub token: Token,
    pub label: Label,
    pub owner: Arc<Peer>,
}

impl Address {
    /// The first handle on something that `owner` will keep.
    pub fn mint(owner: &Arc<Peer>, object: ObjectId, role: Role, capacity: usize) -> Result<Self> {
        let Peer { node, connection } = &**owner;
        node.check_open()?;
        node.check_route(&connection.info)?;
        let (cluster, maker) = (node.identity.cluster, node.own_info());
        let label = Label { cluster, object, role, capacity, owner: connection.info, maker };
        let token = node.endpoint.heap().mint(bytemuck::cast_slice(&label.to_words()))?;
        Ok(Self { token, label, owner: owner.clone() })
    }

    pub fn open(token: Token, roles: &[Role]) -> Result<Self> {
        let label = Label::parse(token.label())?;
        if !roles.contains(&label.role) {
            return Err(malformed());
        }
        Ok(Self { owner: Node::of(label.cluster)?.peer_for(label.owner), token, label })
    }

    #[inline]
    pub fn node(&self) -> &Arc<Node> {
        &self.owner.node
    }

    pub fn request(&self, opcode: u16, payload: &mut Payload) -> Result<Request> {
        self.owner.request(self.label.object, opcode, payload)
    }
}

/// What a [`Select`](crate::Select) needs of a handle.
pub(super) trait Readiness: Sync {
    fn node(&self) -> &Arc<Node>;

    /// Requests `AWAIT` with `flags`. `None` if there is nothing to wait for, not even a response.
    fn ask_if_ready(&self, flags: u16) -> Option<Request>;
}

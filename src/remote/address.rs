//! What the handles of references and channels share: a token, and the way to the owner.

use std::sync::Arc;
use std::time::{Duration, Instant};

use ringleader_shm::frame::Payload;
use ringleader_shm::heap::Token;

use crate::Result;
use crate::handle::archived::malformed;
use crate::node::{Node, Peer, Question};
use crate::protocol::{Label, ObjectId, Role};

/// How long an owner has for a question that it answers at once, unless it is stopped.
const ANSWER_TIME: Duration = Duration::from_secs(1);

/// When to stop waiting for such an answer.
pub(crate) fn answer_deadline() -> Option<Instant> {
    Some(Instant::now() + ANSWER_TIME)
}

pub(crate) struct Address {
    pub token: Token,
    pub label: Label,
    pub owner: Arc<Peer>,
}

impl Address {
    /// The first handle on something that `owner` will keep.
    pub fn mint(owner: &Arc<Peer>, object: ObjectId, role: Role, capacity: usize) -> Result<Self> {
        let node = &owner.node;
        node.check_open()?;
        node.check_route(&owner.card)?;
        let maker = node.own_peer().card;
        let label = Label {
            cluster: node.identity.cluster,
            object,
            role,
            capacity,
            owner: owner.card,
            maker,
        };
        Ok(Self {
            token: node.endpoint.heap().mint(&label.to_bytes())?,
            label,
            owner: owner.clone(),
        })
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

    pub fn ask(&self, verb: u8, payload: &mut Payload) -> Result<Question> {
        self.owner.ask(self.label.object, verb, payload)
    }
}

/// What a [`Select`](crate::Select) needs of a handle.
pub(crate) trait Readiness: Sync {
    fn node(&self) -> &Arc<Node>;

    /// Asks `AWAIT` with `flags`. `None` if there is nothing to wait for, not even an answer.
    fn ask_if_ready(&self, flags: u8) -> Option<Question>;
}

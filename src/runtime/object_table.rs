//! The things that this process keeps for others to send messages to.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound::{Excluded, Unbounded};
use std::sync::{Arc, Mutex, OnceLock};

use ringleader_shm::Lock;
use ringleader_shm::heap::Token;
use ringleader_shm::liveness::Key;

use super::timers::Timer;
use crate::connection::{Connection, Connections, Wakeup, Wakeups};
use crate::protocol::ObjectId;
use crate::protocol::channel::Channel;
use crate::protocol::reference::Reference;
use crate::protocol::topic::Topic;
use crate::task::actors::LifeKey;

#[derive(Clone)]
pub(super) enum Object {
    Reference(Arc<OwnedReference>),
    Channel(Arc<OwnedChannel>),
    Topic(Arc<OwnedTopic>),
}

pub(super) struct OwnedReference {
    /// The owner's own count on the token. When that is the only one, no handle is left.
    pub token: Token,
    pub state: Mutex<Reference<Arc<Connection>>>,
    /// The actor that lives for as long as this reference, and who must then be told.
    pub actor: OnceLock<(LifeKey, Arc<Wakeups>)>,
}

impl Drop for OwnedReference {
    fn drop(&mut self) {
        if let Some((key, wakeups)) = self.actor.take() {
            wakeups.push(Wakeup::Released(key));
        }
    }
}

pub(crate) struct OwnedChannel {
    pub(super) id: ObjectId,
    /// The same for the senders' token and the receivers'.
    pub(super) tokens: [Token; 2],
    pub(super) state: Lock<ChannelState>,
}

pub(crate) struct OwnedTopic {
    /// The same for the token of its handles, and that of its subscriptions.
    pub(super) tokens: [Token; 2],
    pub(super) state: Mutex<Topic<Arc<Connection>>>,
}

pub(super) struct ChannelState {
    pub channel: Channel<Arc<Connection>>,
    /// The other processes that have used it.
    pub clients: Connections,
    /// Senders that have died, of whom the leader has not told yet.
    pub missing: Vec<Key>,
    /// How many items have come since the queue was last found empty.
    pub arrivals: usize,
    /// How often the owner's receivers have offered credit since they last read the rings.
    pub grants: usize,
}

impl Object {
    fn tokens(&self) -> &[Token] {
        match self {
            Self::Reference(reference) => std::slice::from_ref(&reference.token),
            Self::Channel(channel) => &channel.tokens,
            Self::Topic(topic) => &topic.tokens,
        }
    }
}

#[derive(Default)]
pub(super) struct ObjectTable {
    objects: BTreeMap<ObjectId, Object>,
    /// The channels and topics among them.
    queues: BTreeSet<ObjectId>,
    /// Each object under the [groups](Token::group) of its tokens.
    by_group: BTreeSet<((u64, u32), ObjectId)>,
    /// The objects that a process which has died may have held, and the time of their next review.
    pub suspects: BTreeSet<ObjectId>,
    pub review: Option<Timer>,
}

impl ObjectTable {
    pub fn get(&self, id: ObjectId) -> Option<Object> {
        self.objects.get(&id).cloned()
    }

    /// Adds an object, unless there is one of that id. Returns the one that is there now.
    pub fn add(&mut self, id: ObjectId, object: Object) -> Object {
        let object = self.objects.entry(id).or_insert(object);
        self.by_group.extend(object.tokens().iter().map(|token| (token.group(), id)));
        self.queues.extend((!matches!(object, Object::Reference(_))).then_some(id));
        object.clone()
    }

    pub fn remove(&mut self, id: ObjectId) -> Option<Object> {
        let object = self.objects.remove(&id)?;
        object.tokens().iter().for_each(|token| _ = self.by_group.remove(&(token.group(), id)));
        self.suspects.remove(&id);
        self.queues.remove(&id);
        Some(object)
    }

    /// The channels and topics.
    pub fn queues(&self) -> Vec<Object> {
        self.queues.iter().filter_map(|&id| self.get(id)).collect()
    }

    /// Whether others would lose something with this process.
    pub fn holds_data(&self) -> bool {
        !self.by_group.is_empty()
    }

    /// Adds to the suspects what `process` may have held; without one, everything. Only one object of
    /// each segment, and then of each group, is looked at, unless the process has held some of those.
    pub fn suspect(&mut self, process: Option<Key>) {
        let (mut next, mut held_segment) = (self.by_group.first(), None);
        while let Some(&(group @ (segment, _), first)) = next {
            let token = self.objects[&first].tokens().iter().find(|it| it.group() == group);
            let may_hold = |look: fn(&Token, Key) -> bool| {
                process.zip(token).is_none_or(|(process, token)| look(token, process))
            };
            let mut last = (group, ObjectId(u64::MAX));
            if held_segment != Some(segment) && !may_hold(Token::segment_may_be_held_by) {
                last.0 = (segment, u32::MAX);
            } else {
                held_segment = Some(segment);
                if may_hold(Token::may_be_held_by) {
                    let objects = self.by_group.range((group, first)..=last);
                    self.suspects.extend(objects.map(|it| it.1));
                }
            }
            next = self.by_group.range((Excluded(last), Unbounded)).next();
        }
    }
}

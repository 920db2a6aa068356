//! Delivers messages to objects, sends what those answer, and frees them when no handle is left.
//!
//! A message to this process's own object takes the same way as any other, without a link.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use ringleader_shm::doorbell::Urgency;
use ringleader_shm::frame::{Attachment, Header, Payload};
use ringleader_shm::heap::Token;
use ringleader_shm::{Lock, lock};

use super::effects::{Action, Effects};
use super::node::Node;
use super::object_table::{ChannelState, Object, OwnedChannel, OwnedReference, OwnedTopic};
use crate::base::{Error, Result, WorkerId, shut_down};
use crate::codec;
use crate::connection::Connection;
use crate::protocol::channel::{Channel, Item};
use crate::protocol::message::{Message, Outbox, Outgoing, Requester};
use crate::protocol::reference::Reference;
use crate::protocol::topic::{Topic, UNSENT};
use crate::protocol::{Label, ObjectId, Role, code, failure, kind, opcode};

type PeerOutbox = Outbox<Arc<Connection>>;

impl Node {
    /// For an object or a request. Each node counts from a random start.
    pub fn new_number(&self) -> u64 {
        self.next_number.fetch_add(1, Relaxed)
    }

    pub(super) fn object(&self, id: ObjectId) -> Option<Object> {
        lock(&self.objects).get(id)
    }

    fn remove_object(&self, id: ObjectId) {
        let _object = lock(&self.objects).remove(id);
    }

    /// Whether others would lose something with this process.
    pub fn holds_data(&self) -> bool {
        lock(&self.objects).holds_data()
    }

    /// Sends a message or a request, making the link if need be. One for a peer that has ended is
    /// dropped. One for this process empties the payload of what its object keeps.
    pub(super) fn send_message(
        &self,
        to: &Arc<Connection>,
        (header, payload): (Header, &mut Payload),
        urgency: Urgency,
        effects: &mut Effects,
    ) -> Result<()> {
        if !to.is_self() {
            self.ensure_link(to)?;
            return to.lock().send(&header, payload, urgency);
        } else if to.is_alive() {
            self.deliver(to, &header, payload, effects);
        }
        Ok(())
    }

    /// The object's lock must be held, so that its frames keep their order.
    pub(super) fn send_outbox(&self, outbox: PeerOutbox, effects: &mut Effects) {
        for Outgoing { to, header, mut payload, urgency } in outbox.0 {
            let mut locked = to.lock();
            if to.is_self() {
                match header.kind {
                    kind::RESPONSE => locked.on_response(&header, &mut payload),
                    _ => locked.on_publication(&header, &mut payload),
                }
                effects.actions.extend(locked.has_events().then(|| Action::Drive(to.clone())));
            } else if let Err(error) = locked.send(&header, &payload, urgency) {
                // Only a response and a topic's item have payloads that can fail.
                let header = match header.kind {
                    kind::RESPONSE => Header { flags: code::FAILED, ..header },
                    _ => Header { call: header.call | UNSENT, ..header },
                };
                let why = failure::encode_short(&error.during("its owner cannot send it"));
                let _ = locked.send(&header, &why, urgency);
            }
        }
    }

    /// The same for a channel, which may also have copies for a receiver.
    #[inline]
    pub(super) fn send_for_channel(
        &self,
        (id, state): (ObjectId, &mut ChannelState),
        outbox: PeerOutbox,
        effects: &mut Effects,
    ) {
        if !outbox.0.is_empty() {
            self.send_outbox(outbox, effects);
        }
        send_copies(id, state);
        let unread = state.channel.take_unread();
        if !unread.is_empty() {
            effects.actions.push(Action::ReadFor(id, unread));
        }
    }

    /// Handles a message or a request.
    pub(super) fn deliver(
        &self,
        from: &Arc<Connection>,
        header: &Header,
        payload: &mut Payload,
        effects: &mut Effects,
    ) {
        let (message, mut outbox) = (Message::of(header), Outbox::default());
        let outcome = match self.find_or_create(from, message, payload) {
            Ok(Some(Object::Reference(reference))) => {
                let _token = payload.pop();
                let mut state = lock(&reference.state);
                state.handle(from, message, payload, &mut outbox);
                return self.send_outbox(outbox, effects);
            }
            Ok(Some(Object::Channel(channel))) => {
                let state = &mut *channel.state.lock();
                state.channel.handle(from, message, payload, &mut outbox);
                if !from.is_self() && !state.clients.iter().any(|it| Arc::ptr_eq(it, from)) {
                    state.clients = state.clients.iter().chain([from]).cloned().collect();
                    state.channel.restart_own_receivers(&mut outbox);
                }
                payload.rewind();
                return self.send_for_channel((channel.id, state), outbox, effects);
            }
            Ok(Some(Object::Topic(topic))) => {
                let mut state = lock(&topic.state);
                state.handle(from, message, (payload, &topic.tokens[1]), &mut outbox);
                payload.rewind();
                return self.send_outbox(outbox, effects);
            }
            Ok(None) if message.opcode == opcode::MEASURE => codec::to_payload(self.metrics()),
            Ok(None) => Err(shut_down()),
            Err(error) => Err(error),
        };
        if header.kind == kind::REQUEST {
            outbox.give(Requester::new(from, message), code::DONE, outcome);
            self.send_outbox(outbox, effects);
        }
    }

    /// Handles items that were sent on credit.
    pub(super) fn deliver_items(
        &self,
        message: Message,
        items: &mut VecDeque<Item>,
        effects: &mut Effects,
    ) {
        if let Some(Object::Channel(channel)) = self.object(message.object) {
            let (state, mut outbox) = (&mut *channel.state.lock(), Outbox::default());
            state.arrivals += items.len();
            state.channel.append(ObjectId(message.number), items, &mut outbox);
            self.send_for_channel((channel.id, state), outbox, effects);
        }
        items.clear();
    }

    fn find_or_create(
        &self,
        from: &Connection,
        message: Message,
        payload: &Payload,
    ) -> Result<Option<Object>> {
        if let Some(object) = self.object(message.object) {
            return Ok(Some(object));
        }
        let object = match (message.opcode, payload.attachments()) {
            (opcode::OPEN, [Attachment::Token(senders), Attachment::Token(receivers)]) => {
                let Label { role, capacity, .. } = Label::parse(senders.label())?;
                let tokens = [senders.duplicate()?, receivers.duplicate()?];
                if role == Role::Topic {
                    let topic =
                        Arc::new(OwnedTopic { tokens, state: Mutex::new(Topic::new(capacity)) });
                    return Ok(Some(lock(&self.objects).add(message.object, Object::Topic(topic))));
                }
                let channel = Channel::new(message.object, capacity);
                let state = ChannelState {
                    channel,
                    clients: <_>::default(),
                    missing: Vec::new(),
                    arrivals: 0,
                    grants: 0,
                };
                Object::Channel(Arc::new(OwnedChannel {
                    id: message.object,
                    tokens,
                    state: Lock::new(state),
                }))
            }
            // Every message about a reference brings its token, so whichever comes first makes it.
            (_, [.., Attachment::Token(token)]) => {
                // One that has come over a link has a count of its own.
                let token = if from.is_self() { token.duplicate()? } else { token.clone() };
                return Ok(self.reference_for(token)?.map(Object::Reference));
            }
            _ => return payload.check().map(|()| None).map_err(Error::from),
        };
        Ok(Some(lock(&self.objects).add(message.object, object)))
    }

    /// The reference that `token` is for. If that must be made, it keeps the token.
    pub(super) fn reference_for(&self, token: Token) -> Result<Option<Arc<OwnedReference>>> {
        let label = Label::parse(token.label())?;
        if !label.role.is_reference() || label.owner.id != self.id {
            return Ok(None);
        }
        let submitter = (label.role == Role::Result).then(|| self.connection_to(label.maker));
        let state = Mutex::new(Reference::new(submitter));
        let new = Arc::new(OwnedReference { token, state, actor: <_>::default() });
        match lock(&self.objects).add(label.object, Object::Reference(new)) {
            Object::Reference(reference) => Ok(Some(reference)),
            _ => Ok(None),
        }
    }

    /// Some of an object's handles, or some processes, may be gone. Frees it if no handle is left.
    pub(super) fn review(&self, id: ObjectId, effects: &mut Effects) {
        let mut outbox = Outbox::default();
        let is_needed = match self.object(id) {
            Some(Object::Reference(reference)) => {
                let (mut state, has_handles) =
                    (lock(&reference.state), !reference.token.is_alone());
                state.review(has_handles, &mut outbox);
                self.send_outbox(outbox, effects);
                has_handles
            }
            Some(Object::Channel(channel)) => {
                let state = &mut *channel.state.lock();
                // Before the dead are looked for, so that no sender is missed by dying in between.
                let has_handles = channel.tokens.each_ref().map(|token| !token.is_alone());
                state.missing.extend(channel.tokens[0].take_dead_holders());
                state.missing.sort_unstable();
                state.missing.dedup();
                // Once the leader has told of a death, all that the process sent has been read.
                state.missing.retain(|&process| {
                    let end = self.members(|it| it.end_of(process, self.identity.info.host));
                    end.map(|why| state.channel.sender_died(why, has_handles[0])).is_none()
                });
                state.clients = state.clients.iter().filter(|it| it.is_alive()).cloned().collect();
                state.channel.review(has_handles, !state.missing.is_empty(), &mut outbox);
                self.send_for_channel((id, state), outbox, effects);
                has_handles != [false; 2]
            }
            Some(Object::Topic(topic)) => {
                let (mut state, has_handles) = (lock(&topic.state), !topic.tokens[0].is_alone());
                state.review(has_handles, &mut outbox);
                self.send_outbox(outbox, effects);
                has_handles
            }
            None => true,
        };
        if !is_needed {
            self.remove_object(id);
        }
    }

    /// A token may have only one count left on this host: its owner's, or else the bridge's. Returns
    /// who has been told so, and must still be [notified](crate::connection::Locked::notify).
    pub(super) fn release(&self, label: Label, effects: &mut Effects) -> Option<Arc<Connection>> {
        let via = if label.owner.id == self.id {
            self.review(label.object, effects);
            return None;
        } else if label.owner.host != self.identity.info.host {
            self.way_to_bridge()?
        } else {
            // This is not worth a link.
            let direct = self.member(label.owner.id).filter(|it| it.is_linked());
            direct.or_else(|| self.member(WorkerId::LEADER).filter(|it| !it.is_self()))?
        };
        send_release(&via, bytemuck::cast_slice(&label.to_words()));
        Some(via)
    }

    /// A connection whose link leads to this host's bridge, or to the leader, who has such a one.
    pub(super) fn way_to_bridge(&self) -> Option<Arc<Connection>> {
        match self.id {
            WorkerId::LEADER => self.connections().iter().find(|it| it.is_remote()).cloned(),
            _ => self.member(WorkerId::LEADER),
        }
    }
}

#[inline(always)]
pub(super) fn send_copies(channel: ObjectId, state: &mut ChannelState) {
    while let Some((receiver, len, body)) = state.channel.next_copy() {
        receiver.lock().send_copy(channel, len, body);
    }
}

pub(super) fn send_release(via: &Connection, label: &[u8]) {
    let (header, mut payload) =
        (Header { kind: kind::RELEASE, ..Header::default() }, Payload::default());
    payload.set_body(label);
    let _ = via.lock().send(&header, &payload, Urgency::Silent);
}

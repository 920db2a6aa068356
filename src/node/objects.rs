//! The things that this process keeps for others to send messages to.

use std::any::Any;
use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use ringleader_shm::doorbell::Urgency;
use ringleader_shm::frame::{Header, Payload};
use ringleader_shm::lock;

use super::{Effects, Message, Node, Peer, Run};
use crate::protocol::{Label, ObjectId, kind};
use crate::{Result, WorkerId};

/// After a death, other processes give up what was on its way to them without telling anyone. So
/// the objects are looked at again after this pause, and after ever longer ones.
const FIRST_PAUSE: Duration = Duration::from_millis(2);
const LONGEST_PAUSE: Duration = Duration::from_secs(3600);

pub(crate) trait Object: Any + Send + Sync {
    /// It is called under the lock of `from`, in the order in which that peer sent.
    fn handle(&self, from: &Peer, message: Message, payload: &mut Payload, effects: &mut Effects);

    /// Like [`Self::handle`], for a message that others like it may follow. It may take those too.
    fn handle_run(
        &self,
        from: &Peer,
        message: Message,
        payload: &mut Payload,
        _: Run<'_>,
        effects: &mut Effects,
    ) {
        self.handle(from, message, payload, effects);
    }

    /// Some handles or peers may be gone. Returns whether it is still needed.
    fn review(&self, _: &mut Effects) -> bool {
        true
    }

    /// Whether others would lose something with this process.
    fn holds_data(&self) -> bool {
        false
    }
}

pub(super) struct Objects {
    table: Mutex<BTreeMap<ObjectId, Arc<dyn Object>>>,
    next_number: AtomicU64,
    deaths: AtomicU64,
}

impl Objects {
    pub fn new() -> Self {
        let next_number = AtomicU64::new(RandomState::new().hash_one(()));
        Self { table: Mutex::default(), next_number, deaths: AtomicU64::new(0) }
    }
}

impl Node {
    /// For an object or a question. Each node counts from a random start.
    pub fn new_number(&self) -> u64 {
        self.objects.next_number.fetch_add(1, Relaxed)
    }

    /// Adds an object, unless there is one of that id. Returns the one that is there now.
    pub fn add_object(&self, id: ObjectId, object: Arc<dyn Object>) -> Arc<dyn Object> {
        lock(&self.objects.table).entry(id).or_insert_with(|| object.clone()).clone()
    }

    pub fn remove_object(&self, id: ObjectId) {
        let _object = lock(&self.objects.table).remove(&id);
    }

    pub fn object<T: Object>(&self, id: ObjectId) -> Option<Arc<T>> {
        let object: Arc<dyn Any + Send + Sync> = self.any_object(id)?;
        object.downcast().ok()
    }

    fn any_object(&self, id: ObjectId) -> Option<Arc<dyn Object>> {
        lock(&self.objects.table).get(&id).cloned()
    }

    pub(super) fn addressee(
        self: &Arc<Self>,
        message: Message,
        payload: &Payload,
    ) -> Result<Option<Arc<dyn Object>>> {
        if let Some(object) = self.any_object(message.object) {
            return Ok(Some(object));
        }
        Ok((self.hooks.create)(self, message, payload)?
            .map(|it| self.add_object(message.object, it)))
    }

    pub fn holds_data(&self) -> bool {
        lock(&self.objects.table).values().any(|object| object.holds_data())
    }

    /// A token may have only one hold left on this host: its owner's, or else the bridge's.
    pub(super) fn release(self: &Arc<Self>, label: &[u8]) {
        let Ok(Label { object, owner, .. }) = Label::parse(label) else { return };
        if owner.id == self.id {
            return self.review(object);
        }
        if owner.host != self.identity.card.host {
            return send_release(self.way_to_bridge(), label);
        }
        // This is not worth a link.
        let direct =
            self.member(owner.id).filter(|peer| peer.port.get().is_some_and(|it| it.is_taken_up()));
        let leader = || self.member(WorkerId::LEADER).filter(|leader| !leader.is_self());
        send_release(direct.or_else(leader), label);
    }

    fn review(&self, id: ObjectId) {
        let mut effects = Effects::default();
        if self.any_object(id).is_some_and(|object| !object.review(&mut effects)) {
            self.remove_object(id);
        }
        effects.run();
    }

    pub(super) fn review_after_death(self: &Arc<Self>) {
        if self.id == WorkerId::LEADER {
            send_release(self.way_to_bridge(), &[]);
        }
        let death = self.objects.deaths.fetch_add(1, Relaxed) + 1;
        if !lock(&self.objects.table).is_empty() {
            let node = self.clone();
            self.soon(move || node.review_all(death, FIRST_PAUSE));
        }
    }

    fn review_all(self: Arc<Self>, death: u64, pause: Duration) {
        if self.objects.deaths.load(Relaxed) != death {
            return;
        }
        let ids: Vec<_> = lock(&self.objects.table).keys().copied().collect();
        ids.iter().for_each(|&id| self.review(id));
        if pause < LONGEST_PAUSE && !ids.is_empty() {
            self.clone()
                .schedule(Instant::now() + pause, move || self.review_all(death, pause * 4));
        }
    }

    pub(super) fn drop_objects(&self) {
        let _objects = std::mem::take(&mut *lock(&self.objects.table));
    }
}

/// Any lock may be held.
pub(super) fn report_last_handle(label: &[u8]) {
    if let Ok(node) = Label::parse(label).and_then(|label| Node::of(label.cluster)) {
        let label = label.to_vec();
        node.clone().soon(move || node.release(&label));
    }
}

fn send_release(via: Option<Arc<Peer>>, label: &[u8]) {
    let (header, mut payload) =
        (Header { kind: kind::RELEASE, ..Header::default() }, Payload::default());
    payload.set_body(label);
    via.map(|via| via.lock().send(&header, &payload, Urgency::Urgent));
}

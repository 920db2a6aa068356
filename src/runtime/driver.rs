//! The one place that reads a connection's frames and acts on its events.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Waker;

use ringleader_shm::doorbell::Urgency;
use ringleader_shm::frame::{Attachment, Frame, Header, Payload};
use ringleader_shm::heap::Token;
use ringleader_shm::link::kind::DROPPED;
use ringleader_shm::lock;

use super::effects::{Action, Effects};
use super::node::{Command, Control, Node, Role};
use super::object_table::Object;
use super::saving::take_unsaved;
use crate::base::{Error, Result, WorkerId, log};
use crate::connection::{Connection, Event, Reader};
use crate::protocol::call::{Call, CallEvent};
use crate::protocol::calls::Calls;
use crate::protocol::message::{Message, Outbox, Response};
use crate::protocol::probes::Probe;
use crate::protocol::{Label, ObjectId, TraceEvent, code, failure, kind, opcode};

thread_local! {
    /// How many requests from other processes this thread has handled.
    pub(super) static REQUESTS_HANDLED: Cell<u64> = const { Cell::new(0) };
}

impl Node {
    /// Reads the connection's control lane, and does all that follows. When it returns, that also goes
    /// for the frames that another thread had taken. It must follow any change made under the
    /// connection's lock, but for sending a frame.
    pub fn drive(&self, connection: &Arc<Connection>) {
        let mut effects = Effects::default();
        let mut guard = lock(&connection.reader);
        let reader = &mut *guard;
        loop {
            let mut locked = connection.lock();
            let (header, has_more) = (locked.receive(reader), locked.is_dispatching());
            drop(locked);
            for event in reader.call_events.drain(..) {
                self.on_call_event(connection, event, &mut effects);
            }
            for event in reader.events.drain(..) {
                match event {
                    Event::Retiring => self.command(Command::Replace(connection.id)),
                    Event::PutBack(channel, response) => {
                        effects.actions.push(Action::PutBack(
                            connection.clone(),
                            channel,
                            response,
                        ));
                    }
                }
            }
            if let Some(header) = header {
                self.on_frame(connection, header, reader, &mut effects);
            } else if !has_more {
                break;
            }
        }
        reader.payload.rewind();
        drop(guard);
        if self.scheduler.is_waiting.load(Relaxed) {
            self.place_jobs(&mut self.scheduler(), &mut effects);
        }
        self.run_effects(effects);
    }

    /// Drives it, unless its ring is empty or another thread has emptied it.
    #[inline]
    pub fn drive_if_ready(&self, connection: &Arc<Connection>) {
        if connection.has_frames() {
            self.drive(connection);
        }
    }

    /// Changes the calls to a peer, and sends what follows from that.
    pub fn change_calls(&self, connection: &Arc<Connection>, change: impl FnOnce(&mut Calls)) {
        change(&mut connection.lock().calls);
        self.drive(connection);
    }

    /// Follows the end of a call whose caller has read the value itself.
    #[inline(always)]
    pub(super) fn after_value(&self) {
        if self.scheduler.is_waiting.load(Relaxed) {
            self.with_effects(|effects| self.place_jobs(&mut self.scheduler(), effects));
        }
    }

    /// Queues a pool's job that no worker can be sent now.
    pub fn enqueue(&self, call: Call) {
        self.with_effects(|effects| self.push_job(call, effects));
    }

    /// Sends a message, making the link if need be. One for a peer that has ended is dropped.
    ///
    /// The payload's exclusive attachments become the peer's, as those of a job do.
    pub fn tell(
        &self,
        to: &Arc<Connection>,
        message: Message,
        payload: &mut Payload,
        urgency: Urgency,
    ) -> Result<()> {
        self.with_effects(|effects| {
            self.send_message(to, (message.header(kind::MESSAGE), payload), urgency, effects)
        })
    }

    /// Has a peer killed. The calls that it leaves unanswered fail with `why`.
    pub fn kill(&self, connection: &Arc<Connection>, why: Error) {
        self.order_kill(connection, why);
        self.drive(connection);
    }

    fn order_kill(&self, connection: &Connection, why: Error) {
        connection.lock().expect_kill(&why);
        match (&self.role, connection.id) {
            (Role::Worker, WorkerId::LEADER) => log::give_up(&why),
            // Nobody kills a leader, so a member leaves it instead.
            (_, WorkerId::LEADER) => self.queue_control(Control::Disconnect(connection.id, why)),
            (Role::Leader { .. }, worker) => self.command(Command::Kill(worker)),
            (_, worker) => self.ask_leader_to_kill(worker, &why),
        }
    }

    #[inline]
    fn on_call_event(&self, connection: &Arc<Connection>, event: CallEvent, effects: &mut Effects) {
        match event {
            CallEvent::Returned(call, why) => {
                self.reschedule(connection, (*call, why, false), effects)
            }
            CallEvent::Failed(call, why) => {
                self.reschedule(connection, (*call, why, true), effects)
            }
            CallEvent::Kill(why) => self.order_kill(connection, why),
            event => effects.add(event),
        }
    }

    fn on_frame(
        &self,
        from: &Arc<Connection>,
        header: Header,
        reader: &mut Reader,
        effects: &mut Effects,
    ) {
        let payload = &mut reader.payload;
        match header.kind {
            kind::MESSAGE if header.flags == opcode::ITEM => {
                self.deliver_items(Message::of(&header), &mut reader.items, effects);
            }
            kind::MESSAGE => self.deliver(from, &header, payload, effects),
            kind::REQUEST => {
                REQUESTS_HANDLED.set(REQUESTS_HANDLED.get() + 1);
                self.deliver(from, &header, payload, effects);
            }
            kind::RELEASE => {
                let via =
                    Label::parse(payload.body()).ok().and_then(|it| self.release(it, effects));
                via.inspect(|via| via.lock().notify());
            }
            kind::PROBE => self.on_probe(from.id, &header, payload),
            kind::LOG => self.on_log(from, header, std::mem::take(payload)),
            kind::TRACE => {
                TraceEvent::parse(payload.body())
                    .inspect(|&event| self.add_to_timeline(from.info, event));
            }
            kind::LINKED => {
                let linked = from.lock().complete_link(payload);
                linked.unwrap_or_else(|error| self.give_up_link(from.id, error));
            }
            // The leader tells of deaths and of lost hosts, but not of a link that two workers have lost.
            kind::ENDED if header.flags != DROPPED || from.id.min(self.id) == WorkerId::LEADER => {}
            _ => {
                let frame = Frame { header, payload: std::mem::take(payload) };
                self.queue_control(Control::Frame(from.clone(), frame));
            }
        }
    }

    fn on_probe(&self, from: WorkerId, header: &Header, payload: &Payload) {
        let reference = bytemuck::try_pod_read_unaligned(payload.body()).ok().map(ObjectId);
        let probe = Probe { origin: WorkerId(header.task), serial: header.call, reference };
        let object = reference.and_then(|id| self.object(id));
        let has_started =
            matches!(object, Some(Object::Reference(it)) if lock(&it.state).has_started);
        let onward = lock(&self.waits).on_probe(from, probe, has_started);
        onward.map_or_else(|| self.local.notify_executors(), |probes| self.send_probes(probes));
    }

    pub(super) fn send_probes(&self, probes: Vec<(WorkerId, Probe)>) {
        for (to, Probe { origin, serial, reference }) in probes {
            let header =
                Header { kind: kind::PROBE, call: serial, task: origin.get(), ..Header::default() };
            let mut payload = Payload::default();
            reference.inspect(|it| payload.set_body(&it.0.to_le_bytes()));
            // A peer that is stopped is not sent ever more of them.
            if let Some(mut to) =
                self.member(to).as_ref().map(|it| it.lock()).filter(|it| !it.has_backlog())
            {
                let _ = to.send(&header, &payload, Urgency::Urgent);
            }
        }
    }

    /// No lock may be held that `decide` has not released.
    #[inline]
    pub(super) fn with_effects<R>(&self, decide: impl FnOnce(&mut Effects) -> R) -> R {
        let mut effects = Effects::default();
        let result = decide(&mut effects);
        self.run_effects(effects);
        result
    }

    #[inline]
    fn run_effects(&self, effects: Effects) {
        if !effects.is_empty() {
            effects.actions.into_iter().for_each(|action| self.act(action));
            effects.wakers.into_iter().for_each(Waker::wake);
        }
    }

    #[inline(never)]
    fn act(&self, action: Action) {
        match action {
            Action::Drive(connection) => self.drive(&connection),
            Action::ReadFor(channel, unread) => self.read_for_channel(channel, unread),
            Action::PutBack(owner, channel, response) => self.put_back(&owner, channel, response),
            Action::Call(CallEvent::Warn(error)) => self.warn(error),
            Action::Call(CallEvent::FailReference(token, error)) => {
                self.fail_reference(&token, &error)
            }
            Action::Call(CallEvent::Dispose(options)) => drop(options),
            Action::Call(CallEvent::Save(call, error)) => self.save_call(*call, error),
            Action::Call(_) => {}
        }
    }

    /// It drives each client at most once, however many frames they keep sending.
    fn read_for_channel(&self, id: ObjectId, mut unread: Vec<Arc<Connection>>) {
        let (Some(Object::Channel(channel)), mut read) = (self.object(id), Vec::new()) else {
            return;
        };
        while !unread.is_empty() {
            unread.iter().for_each(|it| self.drive(it));
            read.extend(unread.iter().map(|it| it.id));
            self.with_effects(|effects| {
                let (state, mut outbox) = (&mut *channel.state.lock(), Outbox::default());
                state.channel.settle_after_reading(&read, &mut outbox);
                unread = state.channel.take_unread();
                self.send_for_channel((id, state), outbox, effects);
            });
        }
    }

    /// Ends a call once its job has been saved.
    #[cold]
    fn save_call(&self, mut call: Call, error: Error) {
        let node = self.to_arc();
        self.save(take_unsaved(&mut call), error, move |error| {
            let mut events = Vec::new();
            call.fail(error, &mut events);
            node.with_effects(|effects| events.into_iter().for_each(|it| effects.add(it)));
        });
    }

    /// A job's value goes straight to its reference. Its error goes there from its caller, who knows
    /// why a job was stopped.
    fn fail_reference(&self, token: &Token, error: &Error) {
        let Ok(Label { object, owner, .. }) = Label::parse(token.label()) else { return };
        let Some(owner) = self.member(owner.id) else { return };
        let fail = |mut payload: Payload| {
            payload.push(Attachment::Token(token.clone()));
            self.tell(
                &owner,
                Message { object, opcode: opcode::FAIL, number: 0 },
                &mut payload,
                Urgency::Urgent,
            )
        };
        let _ = failure::send(error, fail);
    }

    /// Gives a channel back what a take has got, when nobody is left to receive it.
    pub fn put_back(&self, owner: &Arc<Connection>, channel: ObjectId, response: Result<Response>) {
        let put_back = |code: u16, payload: &mut Payload| {
            let message =
                Message { object: channel, opcode: opcode::PUT_BACK, number: code.into() };
            self.tell(owner, message, payload, Urgency::Urgent)
        };
        let (code, mut payload) = match response {
            Ok(response) => (response.code, response.payload),
            Err(death) => (code::FAILED, failure::encode_short(&death)),
        };
        let _ = put_back(code, &mut payload)
            .or_else(|_| put_back(code::NOT_NOW, &mut Payload::default()));
    }
}

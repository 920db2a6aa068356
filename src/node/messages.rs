//! Messages to objects. Those for this process's own take the same way, without a link.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::task::Waker;

use ringleader_shm::doorbell::Urgency;
use ringleader_shm::frame::{Header, Payload, SmallBody};
use ringleader_shm::link::{Lane, Link};
use ringleader_shm::lock;

use super::session::Session;
use super::{Object, Peer};
use crate::protocol::{ObjectId, code, failure, kind};
use crate::{Error, Result};

#[derive(Debug, Clone, Copy)]
pub(crate) struct Message {
    pub object: ObjectId,
    pub verb: u8,
    /// A question's number, or whatever the verb needs.
    pub number: u64,
}

impl Message {
    fn of(header: &Header) -> Self {
        Self { object: ObjectId(header.task), verb: header.flags, number: header.call }
    }

    #[inline]
    pub(super) fn header(self, kind: u8) -> Header {
        Header { kind, flags: self.verb, depth: 0, call: self.number, task: self.object.0 }
    }
}

pub(super) struct Letter(Header, Payload, Urgency);

thread_local! {
    static QUESTIONS_HANDLED: Cell<u64> = const { Cell::new(0) };
}

/// How many questions from other processes this thread has handled.
pub(super) fn questions_handled() -> u64 {
    QUESTIONS_HANDLED.get()
}

/// What an object has decided under its lock, and must be done with no lock held.
#[derive(Default)]
#[must_use]
pub(crate) struct Effects {
    /// Those whose outboxes have been added to, in that order.
    peers: Vec<Arc<Peer>>,
    wakers: Vec<Waker>,
}

impl Effects {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.peers.is_empty() && self.wakers.is_empty()
    }

    pub fn wake(&mut self, wakers: impl IntoIterator<Item = Waker>) {
        self.wakers.extend(wakers);
    }

    pub fn tell(&mut self, to: &Peer, message: Message, urgency: Urgency) {
        self.post(to, Letter(message.header(kind::MESSAGE), Payload::default(), urgency));
    }

    /// Answers question number `question` with a [code], a number and a payload.
    pub fn answer(&mut self, to: &Peer, question: u64, code: u8, value: u64, payload: Payload) {
        let header =
            Header { kind: kind::ANSWER, flags: code, depth: 0, call: question, task: value };
        self.post(to, Letter(header, payload, Urgency::Prompt));
    }

    /// Answers with nothing but a code.
    pub fn reply(&mut self, to: &Peer, question: u64, code: u8) {
        self.answer(to, question, code, 0, Payload::default());
    }

    pub fn refuse(&mut self, to: &Peer, question: u64, error: &Error) {
        self.answer(to, question, code::FAILED, 0, failure::encode(error));
    }

    fn post(&mut self, to: &Peer, letter: Letter) {
        lock(&to.outbox).push_back(letter);
        if self.peers.last().is_none_or(|last| !std::ptr::eq(&**last, to)) {
            self.peers.push(to.handle());
        }
    }

    #[inline]
    pub fn run(self) {
        if !self.is_empty() {
            self.peers.iter().for_each(|peer| peer.lock().send_outbox());
            self.wakers.into_iter().for_each(Waker::wake);
        }
    }
}

impl Peer {
    /// Sends a message, making the link if need be. One for a peer that has ended is dropped.
    ///
    /// The payload's exclusive attachments become the peer's, as those of a job do.
    pub fn tell(&self, message: Message, payload: &mut Payload, urgency: Urgency) -> Result<()> {
        self.lock().send_message(message.header(kind::MESSAGE), payload, urgency)
    }

    /// Makes sure that the peer reads what it has been sent, though it may not be waiting for it.
    pub fn nudge(&self) {
        let header = Header { kind: kind::NUDGE, ..Header::default() };
        self.lock().signal(Lane::Express, header, Urgency::Urgent);
    }

    /// Reads what the peer has sent, and then sends a message for one unit of `credit`, all under
    /// one lock. `None` if there is no credit, and otherwise whether it waits for room in the ring.
    #[inline(always)]
    pub fn tell_on_credit(
        &self,
        message: Message,
        payload: &Payload,
        credit: &AtomicU64,
    ) -> Result<Option<bool>> {
        let (header, urgency, mut session) =
            (message.header(kind::MESSAGE), Urgency::Prompt, self.lock());
        if let (Some(link), left @ 1..) = (&mut session.state.link, credit.load(Relaxed))
            && !link.is_ready(Lane::Express)
            && (link.try_send_pair(Lane::Express, &header, payload, urgency)
                || link.try_send_line(Lane::Express, &header, payload, urgency))
        {
            credit.store(left - 1, Relaxed);
            return Ok(Some(false));
        }
        drop(session);
        self.pump_and_tell_on_credit(&header, payload, credit)
    }

    #[inline(never)]
    fn pump_and_tell_on_credit(
        &self,
        header: &Header,
        payload: &Payload,
        credit: &AtomicU64,
    ) -> Result<Option<bool>> {
        let mut session = self.lock();
        session.pump();
        let left = credit.load(Relaxed).checked_sub(1).filter(|_| session.state.link.is_some());
        let Some(left) = left else { return Ok(None) };
        session.send(header, payload, Urgency::Prompt)?;
        credit.store(left, Relaxed);
        Ok(Some(session.has_backlog()))
    }
}

impl Session<'_> {
    /// A message to this process empties the payload of what its object keeps.
    pub(super) fn send_message(
        &mut self,
        header: Header,
        payload: &mut Payload,
        urgency: Urgency,
    ) -> Result<()> {
        if self.peer.is_self() && self.state.end.is_none() {
            self.deliver(header, payload);
            return Ok(());
        }
        if self.state.link.is_none() {
            self.connect()?;
        }
        self.send(&header, payload, urgency)
    }

    fn send_outbox(&mut self) {
        while let Some(Letter(header, mut payload, urgency)) =
            { lock(&self.peer.outbox).pop_front() }
        {
            // Only an answer has a payload.
            if let Err(error) = self.send_message(header, &mut payload, urgency) {
                let mut why = failure::encode_short(&error.during("its owner cannot send it"));
                let _ =
                    self.send_message(Header { flags: code::FAILED, ..header }, &mut why, urgency);
            }
        }
    }

    fn addressee(
        &mut self,
        message: Message,
        payload: &Payload,
    ) -> Result<Option<Arc<dyn Object>>> {
        let latest = self.state.addressee.as_ref().filter(|it| it.0 == message.object);
        if let Some(object) = latest.and_then(|it| it.1.upgrade()) {
            return Ok(Some(object));
        }
        let object = self.peer.node.addressee(message, payload)?;
        self.state.addressee = object.as_ref().map(|it| (message.object, Arc::downgrade(it)));
        Ok(object)
    }

    fn run_later(&mut self, effects: Effects) {
        if !effects.is_empty() {
            self.later.then(|_| effects.run());
        }
    }

    /// Handles a message, a question or an answer.
    pub(super) fn deliver(&mut self, header: Header, payload: &mut Payload) {
        if header.kind == kind::ANSWER {
            return self.receive_answer(&header, payload);
        }
        let (message, mut effects) = (Message::of(&header), Effects::default());
        let is_question = header.kind == kind::QUESTION;
        match self.addressee(message, payload) {
            Ok(Some(object)) => object.handle(self.peer, message, payload, &mut effects),
            Ok(None) if is_question => {
                effects.refuse(self.peer, message.number, &super::shut_down())
            }
            Err(error) if is_question => effects.refuse(self.peer, message.number, &error),
            Ok(None) | Err(_) => {}
        }
        if is_question && !self.peer.is_self() {
            QUESTIONS_HANDLED.set(QUESTIONS_HANDLED.get() + 1);
        }
        self.run_later(effects);
    }

    /// Handles a message, and the small ones like it that follow. Returns whether that was all that
    /// the ring held: to look again would be to chase the sender from line to line.
    pub(super) fn deliver_run(&mut self, header: Header, payload: &mut Payload) -> bool {
        let (peer, message, mut effects) = (self.peer, Message::of(&header), Effects::default());
        let mut horizon = 0;
        if let (Ok(Some(object)), Some(link)) =
            (self.addressee(message, payload), &mut self.state.link)
        {
            object.handle_run(
                peer,
                message,
                payload,
                Run { link, header, len: 0, horizon: &mut horizon },
                &mut effects,
            );
        }
        let is_over = |link: &Link| link.position(Lane::Express) == horizon;
        let is_drained =
            self.state.link.as_ref().is_some_and(is_over) || !self.is_ready(Lane::Express);
        self.run_later(effects);
        is_drained
    }
}

/// Equal messages with small bodies from one peer, one after the other.
pub(crate) struct Run<'a> {
    link: &'a mut Link,
    header: Header,
    len: usize,
    /// Where it ends at the latest, once it is long enough to have looked.
    horizon: &'a mut u64,
}

impl Run<'_> {
    /// Copies the next one's body, and returns its length.
    #[inline(always)]
    pub fn next_into(&mut self, body: &mut SmallBody) -> Option<usize> {
        self.len += 1;
        if self.len == 3 {
            *self.horizon = self.link.horizon(Lane::Express);
        } else if self.len > 3 {
            if self.link.position(Lane::Express) == *self.horizon {
                return None;
            }
            self.link.read_ahead(Lane::Express);
        }
        self.link.receive_small(Lane::Express, &self.header, body)
    }
}

//! Messages that are answered.
//!
//! A question wakes nobody at first, because a thread of the owner is often reading that ring
//! anyway. Its asker nudges the owner before it goes to sleep.

use std::slice;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::task::Waker;

use ringleader_shm::doorbell::Urgency;
use ringleader_shm::frame::{Header, Payload};

use ringleader_shm::lock;
use ringleader_shm::wait::WaitPolicy;

use super::session::Session;
use super::{Condition, Message, Peer, Peers, Watch};
use crate::protocol::{ObjectId, code, failure, kind, verb};
use crate::{Error, ErrorKind, Result};

pub(crate) struct Answer {
    /// Any [code] but `FAILED`, which is an error instead.
    pub code: u8,
    pub value: u64,
    pub payload: Payload,
}

/// Takes an answer that its asker no longer waits for. No lock is held.
type Heir = Box<dyn FnOnce(Result<Answer>) + Send>;

enum Stage {
    Waiting(Option<Waker>),
    Answered(Result<Answer>),
    Abandoned(Option<Heir>),
}

pub(super) struct Slot {
    stage: Mutex<Stage>,
    is_answered: AtomicBool,
}

/// An answer to wait for. Dropping it before that withdraws the question.
pub(crate) struct Question {
    owner: Arc<Peer>,
    object: ObjectId,
    pub number: u64,
    slot: Arc<Slot>,
    /// Other peers whose frames may bring the answer about, for a question to this process.
    pub sources: Option<Peers>,
    /// What is done with an answer that comes after the question is dropped.
    pub on_late_answer: Option<Heir>,
    must_nudge: bool,
    is_brief: bool,
    is_withdrawn: bool,
    is_settled: bool,
}

/// What was kept by a process is lost with it, however it ended.
fn lost_with(owner: Error) -> Error {
    match owner.kind() {
        ErrorKind::Closed if owner.ended_worker() => owner.with_kind(ErrorKind::WorkerDied),
        _ => owner,
    }
}

impl Peer {
    /// Sends a question to one of its objects. The payload is treated as by [`Self::tell`].
    pub fn ask(
        self: &Arc<Self>,
        object: ObjectId,
        verb: u8,
        payload: &mut Payload,
    ) -> Result<Question> {
        self.node.check_process()?;
        self.node.check_route(&self.card)?;
        let number = self.node.new_number();
        let slot =
            Arc::new(Slot { stage: Mutex::new(Stage::Waiting(None)), is_answered: false.into() });
        let must_nudge = self.node.rules.wait_policy == WaitPolicy::Adaptive && !self.is_self();
        let mut session = self.lock();
        if let Some(error) = &session.state.end {
            return Err(lost_with(error.clone()));
        }
        let urgency = if must_nudge { Urgency::Prompt } else { Urgency::Urgent };
        let header = Message { object, verb, number }.header(kind::QUESTION);
        session.send_message(header, payload, urgency).map_err(|it| it.on_worker(self.id))?;
        // Even this process's own answer is delivered under this lock.
        session.state.questions.insert(number, slot.clone());
        drop(session);
        Ok(Question {
            owner: self.clone(),
            object,
            number,
            slot,
            sources: None,
            on_late_answer: None,
            must_nudge,
            is_brief: ![verb::AWAIT, verb::READ, verb::TAKE, verb::OFFER].contains(&verb),
            is_withdrawn: false,
            is_settled: false,
        })
    }
}

impl Session<'_> {
    pub(super) fn receive_answer(&mut self, header: &Header, payload: &mut Payload) {
        let Some(slot) = self.state.questions.remove(&header.call) else { return };
        let answer = match header.flags {
            code::FAILED => Err(failure::decode(payload)),
            code => Ok(Answer { code, value: header.task, payload: std::mem::take(payload) }),
        };
        self.fill(&slot, answer);
    }

    fn fill(&mut self, slot: &Slot, answer: Result<Answer>) {
        let mut stage = lock(&slot.stage);
        match &mut *stage {
            Stage::Waiting(waker) => {
                self.later.wake(waker.take());
                *stage = Stage::Answered(answer);
                slot.is_answered.store(true, Relaxed);
            }
            Stage::Abandoned(heir) => {
                if let Some(heir) = heir.take() {
                    self.later.then(|_| heir(answer));
                }
            }
            Stage::Answered(_) => {}
        }
    }

    /// They fail after the calls' callbacks have run, which may know more about the cause.
    pub(super) fn fail_questions(&mut self, error: &Error) {
        let (questions, error) =
            (std::mem::take(&mut self.state.questions), lost_with(error.clone()));
        if !questions.is_empty() {
            self.later.then(move |peer| {
                let mut session = peer.lock();
                questions.values().for_each(|slot| session.fill(slot, Err(error.clone())));
            });
        }
    }
}

impl Question {
    /// Has the owner answer now, with `NOT_NOW` unless it has answered already.
    pub fn withdraw(&mut self) {
        if !std::mem::replace(&mut self.is_withdrawn, true) {
            self.take_back(verb::WITHDRAW);
        }
    }

    fn take_back(&mut self, verb: u8) {
        let message = Message { object: self.object, verb, number: self.number };
        let _ = self.owner.tell(message, &mut Payload::default(), Urgency::Urgent);
        self.must_nudge = false;
    }
}

impl Condition for Question {
    type Output = Result<Answer>;

    #[inline]
    fn peers(&self) -> &[Arc<Peer>] {
        self.sources.as_deref().unwrap_or(slice::from_ref(&self.owner))
    }

    fn poll(&mut self, waker: Option<&Waker>) -> Option<Result<Answer>> {
        if let Err(error) = self.owner.node.check_process() {
            return Some(Err(error));
        }
        self.peers().iter().for_each(|peer| peer.pump_if_ready());
        if waker.is_none() && !self.slot.is_answered.load(Relaxed) {
            return None;
        }
        let stage = std::mem::replace(&mut *lock(&self.slot.stage), Stage::Waiting(waker.cloned()));
        if let Stage::Answered(answer) = stage {
            self.is_settled = true;
            return Some(answer);
        }
        self.set_aside();
        None
    }

    #[inline]
    fn is_stirred(&self) -> bool {
        self.slot.is_answered.load(Relaxed) || self.peers().iter().any(|peer| peer.has_mail())
    }

    fn awaited_job(&self) -> Option<ObjectId> {
        self.owner.is_self().then_some(self.object)
    }

    fn is_brief(&self) -> bool {
        self.is_brief || self.is_withdrawn
    }

    fn set_aside(&mut self) {
        if std::mem::take(&mut self.must_nudge) {
            self.owner.nudge();
        }
    }
}

impl Drop for Question {
    fn drop(&mut self) {
        if self.is_settled || self.owner.node.is_inherited() {
            return;
        }
        if self.on_late_answer.is_some() {
            self.take_back(verb::RETRACT)
        } else {
            self.withdraw()
        }
        let heir = self.on_late_answer.take().map(|heir| {
            // Nobody else may be reading that ring.
            let watch = Watch::new(&self.owner);
            Box::new(move |answer| {
                drop(watch);
                heir(answer);
            }) as Heir
        });
        let mut stage = lock(&self.slot.stage);
        let Stage::Answered(answer) = std::mem::replace(&mut *stage, Stage::Abandoned(None)) else {
            *stage = Stage::Abandoned(heir);
            return;
        };
        drop(stage);
        if let Some(heir) = heir {
            heir(answer);
        }
    }
}

//! A reference, as its owner keeps it.

use ringleader_shm::frame::Payload;

use super::completions::Outcome;
use super::failure;
use super::frames::{code, opcode};
use super::message::{Client, Message, Outbox, Requester, WaitingLine};
use crate::base::{Error, ErrorKind};

pub(crate) struct Reference<C> {
    /// Who has submitted the job that will set it, until it is set.
    submitter: Option<C>,
    /// Whether that job has started, or will never be needed.
    pub has_started: bool,
    outcome: Option<Outcome>,
    waiters: WaitingLine<Requester<C>>,
}

fn answer<C: Client>(outcome: &Outcome, to: Requester<C>, outbox: &mut Outbox<C>) {
    let wants_value = to.opcode == opcode::READ;
    let copy = |value: &Payload| if wants_value { value.share() } else { Payload::default() };
    outbox.give(to, code::DONE, outcome.as_ref().map(copy).map_err(Error::clone));
}

impl<C: Client> Reference<C> {
    pub fn new(submitter: Option<C>) -> Self {
        Self { submitter, has_started: false, outcome: None, waiters: WaitingLine::default() }
    }

    /// False if it has its outcome already.
    pub fn set(&mut self, outcome: Outcome, outbox: &mut Outbox<C>) -> bool {
        if self.outcome.is_some() {
            return false;
        }
        let outcome = self.outcome.insert(outcome);
        (self.submitter, self.has_started) = (None, true);
        while let Some(waiter) = self.waiters.pop() {
            answer(outcome, waiter, outbox);
        }
        true
    }

    fn check_submitter(&mut self, outbox: &mut Outbox<C>) {
        if let Some(dead) = self.submitter.take_if(|submitter| !submitter.is_alive()) {
            let why = "it ended before a job that it had submitted for a reference";
            self.set(Err(Error::new(ErrorKind::WorkerDied, why).on_worker(dead.id())), outbox);
        }
    }

    pub fn handle(
        &mut self,
        from: &C,
        message: Message,
        payload: &mut Payload,
        outbox: &mut Outbox<C>,
    ) {
        let requester = Requester::new(from, message);
        match message.opcode {
            opcode::EXPECT => {}
            opcode::FAIL => _ = self.set(Err(failure::decode(payload)), outbox),
            opcode::SET => {
                let outcome = payload.check().map_err(Error::from).and_then(|()| {
                    let is_first = self.set(Ok(std::mem::take(payload)), outbox);
                    let refusal = || Error::invalid("the reference is already set");
                    is_first.then(Payload::default).ok_or_else(refusal)
                });
                outbox.give(requester, code::DONE, outcome);
            }
            opcode::WITHDRAW => {
                let withdrawn = self.waiters.remove(requester.key());
                withdrawn.into_iter().for_each(|it| outbox.reply(it, code::NOT_NOW));
            }
            _ => {
                self.check_submitter(outbox);
                match &self.outcome {
                    Some(outcome) => answer(outcome, requester, outbox),
                    None if requester.is_impatient => outbox.reply(requester, code::NOT_NOW),
                    None => self.waiters.push(requester.key(), requester),
                }
            }
        }
    }

    /// Some processes may have died. Without `has_handles`, the reference is about to be dropped.
    pub fn review(&mut self, has_handles: bool, outbox: &mut Outbox<C>) {
        self.check_submitter(outbox);
        // Their withdrawals may still be on their way, and would find nothing.
        for waiter in self.waiters.remove_all(|it| !(has_handles && it.client.is_alive())) {
            outbox.reply(waiter, code::NOT_NOW);
        }
    }
}
